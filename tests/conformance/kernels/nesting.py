"""Static tiles around and inside jagged ones, sibling loops, and several top-level loops."""

import helion
import helion.language as hl
import torch

from tests.conformance.case import case, get_spans, map_sequence_rows, stack_per_sequence
from tests.conformance.inputs import make_jagged_inputs


def _subtract_column_means(x, _):
    return x - x.mean(0)


@case(
    lambda gen: (gen.make_rows(40), gen.offsets, gen.make_normal(40)),
    map_sequence_rows(lambda x, _, weight: x * weight),
    "static in jagged",
)
@helion.kernel
def column_tiles_inside(x, offsets, weight):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            for td in hl.tile(x.size(1)):
                out[t, td] = x[t, td] * weight[td][None, :]
    return out


@case(make_jagged_inputs(140), map_sequence_rows(lambda x, _: (x * x).sum(1)), "static in jagged")
@helion.kernel
def row_norms_by_column_tiles(x, offsets):
    out = x.new_zeros([x.size(0)])
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            total = hl.zeros([t], dtype=torch.float32)
            for td in hl.tile(x.size(1)):
                total = total + (x[t, td] * x[t, td]).sum(1)
            out[t] = total
    return out


@case(make_jagged_inputs(40), stack_per_sequence(lambda x, _: x.sum(0)), "jagged in static")
@helion.kernel
def column_tiles_outside(x, offsets):
    out = x.new_zeros([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(out.size(0)):
        for td in hl.tile(x.size(1)):
            total = hl.zeros([td], dtype=torch.float32)
            for t in hl.tile(offsets[b], offsets[b + 1]):
                total = total + x[t, td].sum(0)
            out[b, td] = total
    return out


@case(
    make_jagged_inputs(40, dtype=torch.bfloat16),
    map_sequence_rows(lambda x, _: x.abs()),
    "jagged in static",
)
@helion.kernel
def column_tiles_outermost(x, offsets):
    out = torch.zeros_like(x)
    for td in hl.tile(x.size(1)):
        for b in hl.grid(offsets.size(0) - 1):
            for t in hl.tile(offsets[b], offsets[b + 1]):
                out[t, td] = x[t, td].abs()
    return out


@case(make_jagged_inputs(20), map_sequence_rows(lambda x, _: x - 1), "static in jagged")
@helion.kernel
def one_loop_of_two_tiles(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t, td in hl.tile([offsets[b], 0], [offsets[b + 1], x.size(1)]):
            out[t, td] = x[t, td] - 1
    return out


@case(
    make_jagged_inputs(3, 16),
    map_sequence_rows(lambda x, _: x[:, 0] + 2 * x[:, 1] + 3 * x[:, 2]),
    "static in jagged",
)
@helion.kernel
def unrolled_heads(x, offsets):
    out = x.new_zeros([x.size(0), x.size(2)])
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            total = x[t, 0, :]
            for h in hl.static_range(1, 3):
                total = total + (h + 1) * x[t, h, :]
            out[t, :] = total
    return out


@case(make_jagged_inputs(16), map_sequence_rows(_subtract_column_means), "sibling loops")
@helion.kernel
def subtract_column_means(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        begin, end = offsets[b], offsets[b + 1]
        total = hl.zeros([x.size(1)], dtype=torch.float32)
        for t in hl.tile(begin, end):
            total = total + x[t, :].sum(0)
        for t in hl.tile(begin, end):
            out[t, :] = x[t, :] - total[None, :] / (end - begin)
    return out


@case(
    lambda gen: (gen.make_rows(16), gen.offsets, *make_jagged_inputs(16)(gen.make_other_batch())),
    stack_per_sequence(
        lambda x, s, y, y_offsets: x.sum(0) - y[get_spans(y_offsets)[s.b].rows].sum(0)
    ),
    "sibling loops",
)
@helion.kernel
def accumulate_over_two_batches(x, offsets, y, y_offsets):
    out = x.new_zeros([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(out.size(0)):
        total = hl.zeros([x.size(1)], dtype=torch.float32)
        for tx in hl.tile(offsets[b], offsets[b + 1]):
            total = total + x[tx, :].sum(0)
        for ty in hl.tile(y_offsets[b], y_offsets[b + 1]):
            total = total - y[ty, :].sum(0)
        out[b, :] = total
    return out


def _concatenate_sequences(x, offsets, y, y_offsets):
    out = x.new_zeros(len(x) + len(y), x.size(1))
    for s, other in zip(get_spans(offsets), get_spans(y_offsets), strict=True):
        out[s.begin + other.begin : s.end + other.end] = torch.cat([x[s.rows], y[other.rows]])
    return out


@case(
    lambda gen: (
        *make_jagged_inputs(32, dtype=torch.bfloat16)(gen),
        *make_jagged_inputs(32, dtype=torch.bfloat16)(gen.make_other_batch()),
    ),
    _concatenate_sequences,
    "sibling loops",
    "exact stores",
    "shifted rows",
)
@helion.kernel
def join_sequences(x, offsets, y, y_offsets):
    out = x.new_zeros([x.size(0) + y.size(0), x.size(1)])
    for b in hl.grid(offsets.size(0) - 1):
        for tx in hl.tile(offsets[b], offsets[b + 1]):
            out[tx.index + y_offsets[b], :] = x[tx, :]
        for ty in hl.tile(y_offsets[b], y_offsets[b + 1]):
            out[ty.index + offsets[b + 1], :] = y[ty, :]
    return out


@case(
    make_jagged_inputs(40),
    map_sequence_rows(lambda x, _: x * (x.square().mean(1, keepdim=True) + 1e-3).rsqrt()),
    "sibling loops",
    "static in jagged",
)
@helion.kernel
def rms_norm_by_column_tiles(x, offsets):
    out = torch.zeros_like(x)
    hidden_size = x.size(1)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            total = hl.zeros([t], dtype=torch.float32)
            for td in hl.tile(hidden_size):
                total = total + (x[t, td] ** 2).sum(1)
            scale = torch.rsqrt(total / hidden_size + 1e-3)
            for td in hl.tile(hidden_size):
                out[t, td] = x[t, td] * scale[:, None]
    return out


@case(
    lambda gen: (gen.make_rows(16), gen.offsets, gen.make_normal(21, 16)),
    lambda x, offsets, y: (map_sequence_rows(lambda x, _: x + 1)(x, offsets), y * 2),
    "top-level loops",
    "several results",
)
@helion.kernel
def independent_loops(x, offsets, y):
    first, second = torch.zeros_like(x), torch.empty_like(y)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            first[t, :] = x[t, :] + 1
    for ty in hl.tile(y.size(0)):
        second[ty, :] = y[ty, :] * 2
    return first, second


@case(make_jagged_inputs(16), map_sequence_rows(_subtract_column_means), "top-level loops")
@helion.kernel
def means_then_rows(x, offsets):
    sequences = offsets.size(0) - 1
    means, out = x.new_zeros([sequences, x.size(1)]), torch.zeros_like(x)
    for b in hl.grid(sequences):
        total = hl.zeros([x.size(1)], dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            total = total + x[t, :].sum(0)
        means[b, :] = total / (offsets[b + 1] - offsets[b])
    hl.barrier()
    for c in hl.grid(sequences):
        for u in hl.tile(offsets[c], offsets[c + 1]):
            out[u, :] = x[u, :] - means[c, :][None, :]
    return out


@case(
    make_jagged_inputs(16),
    map_sequence_rows(lambda x, _: x, fill_value=-1),
    "top-level loops",
    "exact stores",
)
@helion.kernel
def fill_then_overwrite(x, offsets):
    out = torch.empty_like(x)
    for row_tile in hl.tile(x.size(0)):
        out[row_tile, :] = hl.full([row_tile, x.size(1)], -1.0, dtype=torch.float32)
    hl.barrier()
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :] = x[t, :]
    return out


@case(
    lambda gen: (gen.make_normal(21, 40), gen.make_normal(21)),
    lambda x, y: x * y[:, None],
    "dense tiles",
)
@helion.kernel
def dense_outer_scale(x, y):
    out = torch.empty_like(x)
    for tm, tn in hl.tile(x.size()):
        out[tm, tn] = x[tm, tn] * y[tm, None]
    return out


@case(lambda gen: (gen.make_normal(21, 40),), lambda x: x.T, "dense tiles")
@helion.kernel
def dense_transpose(x):
    out = x.new_empty([x.size(1), x.size(0)])
    for tm, tn in hl.tile(x.size()):
        out[tn, tm] = x[tm, tn].T
    return out

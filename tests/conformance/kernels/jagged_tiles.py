"""Tiles of sequences: `hl.jagged_tile`, flattened indices, and loops to the maximum length."""

import helion
import helion.language as hl
import torch

from tests.conformance.case import append_row, case, map_sequence_rows, stack_per_sequence
from tests.conformance.inputs import ROW_COUNT, SEQUENCE_COUNT, make_jagged_inputs

_SUMS = stack_per_sequence(lambda x, _: x.sum(0))


@case(make_jagged_inputs(), _SUMS, "jagged_tile", "rank 1")
@helion.kernel
def lane_sums(x, offsets):
    out = x.new_zeros([offsets.size(0) - 1])
    for tb in hl.tile(out.size(0)):
        begins = offsets[tb]
        lengths = offsets[tb.index + 1] - begins
        total = hl.zeros([tb], dtype=torch.float32)
        for t in hl.jagged_tile(lengths):
            total = total + x[begins[:, None] + t.index[None, :]].sum(1)
        out[tb] = total
    return out


@case(
    lambda gen: (gen.make_padded(), gen.lengths),
    lambda x, lengths: torch.stack([x[b, :n].exp().sum() for b, n in enumerate(lengths)]),
    "jagged_tile",
)
@helion.kernel
def padded_exponential_sums(x, lengths):
    out = x.new_zeros([x.size(0)])
    for tb in hl.tile(x.size(0)):
        ends = lengths[tb]
        total = hl.zeros([tb], dtype=torch.float32)
        for t in hl.jagged_tile(ends):
            total = total + torch.exp(x[tb, t]).sum(1)
        out[tb] = total
    return out


@case(
    make_jagged_inputs(),
    stack_per_sequence(lambda x, _: append_row(x - 9, -torch.inf).amax()),
    "jagged_tile",
)
@helion.kernel
def lane_maxima(x, offsets):
    out = x.new_zeros([offsets.size(0) - 1])
    for tb in hl.tile(out.size(0)):
        begins = offsets[tb]
        lengths = offsets[tb.index + 1] - begins
        maximum = hl.full([tb], float("-inf"), dtype=torch.float32)
        for t in hl.jagged_tile(lengths):
            maximum = torch.maximum(maximum, (x[begins[:, None] + t.index[None, :]] - 9).amax(1))
        out[tb] = maximum
    return out


@case(
    lambda gen: (gen.make_rows(), gen.offsets, gen.make_normal(SEQUENCE_COUNT)),
    map_sequence_rows(lambda x, s, scales: x * scales[s.b], fill_value=1),
    "jagged_tile",
    "exact stores",
)
@helion.kernel
def lane_stores(x, offsets, scales):
    out = torch.ones_like(x)
    for tb in hl.tile(scales.size(0)):
        begins = offsets[tb]
        lengths = offsets[tb.index + 1] - begins
        for t in hl.jagged_tile(lengths):
            indices = begins[:, None] + t.index[None, :]
            out[indices] = x[indices] * scales[tb][:, None]
    return out


@case(make_jagged_inputs(24), _SUMS, "jagged_tile", "flattened indices", "jagged in static")
@helion.kernel
def flat_sums(x, offsets):
    hidden_size = x.size(1)
    flat = x.view(-1)
    out = x.new_zeros([offsets.size(0) - 1, hidden_size])
    for tb in hl.tile(out.size(0)):
        begins = offsets[tb]
        lengths = offsets[tb.index + 1] - begins
        for td in hl.tile(hidden_size):
            total = hl.zeros([tb, td], dtype=torch.float32)
            for t in hl.jagged_tile(lengths):
                rows = begins[:, None] + t.index[None, :]
                total = total + flat[rows[:, :, None] * hidden_size + td.index[None, None, :]].sum(
                    1
                )
            out[tb, td] = total
    return out


@case(
    lambda gen: (gen.make_rows(20), gen.offsets, gen.make_integers(0, 21, SEQUENCE_COUNT)),
    stack_per_sequence(
        lambda x, s, hidden_sizes: x.sum(0).where(torch.arange(20) < hidden_sizes[s.b], 0)
    ),
    "jagged_tile",
    "flattened indices",
)
@helion.kernel
def jagged_in_both_axes(x, offsets, hidden_sizes):
    hidden_size = x.size(1)
    flat = x.view(-1)
    out = x.new_zeros([hidden_sizes.size(0), hidden_size])
    for tb in hl.tile(hidden_sizes.size(0)):
        begins = offsets[tb]
        lengths = offsets[tb.index + 1] - begins
        columns = hidden_sizes[tb]
        for td in hl.jagged_tile(columns):
            total = hl.zeros([tb, td], dtype=torch.float32)
            for t in hl.jagged_tile(lengths):
                rows = begins[:, None] + t.index[None, :]
                total = total + flat[rows[:, :, None] * hidden_size + td.index[None, None, :]].sum(
                    1
                )
            out[tb, td] = total
    return out


@case(
    make_jagged_inputs(8),
    map_sequence_rows(lambda x, _: x.softmax(0)),
    "jagged_tile",
    "flattened indices",
    "sibling loops",
)
@helion.kernel
def flat_softmax(x, offsets):
    hidden_size = x.size(1)
    flat = x.view(-1)
    out = torch.zeros_like(flat)
    for tb in hl.tile(offsets.size(0) - 1):
        begins = offsets[tb]
        lengths = offsets[tb.index + 1] - begins
        for td in hl.tile(hidden_size):
            total = hl.zeros([tb, td], dtype=torch.float32)
            for t in hl.jagged_tile(lengths):
                rows = begins[:, None] + t.index[None, :]
                indices = rows[:, :, None] * hidden_size + td.index[None, None, :]
                total = total + torch.exp(flat[indices]).sum(1)
            for t in hl.jagged_tile(lengths):
                rows = begins[:, None] + t.index[None, :]
                indices = rows[:, :, None] * hidden_size + td.index[None, None, :]
                out[indices] = torch.exp(flat[indices]) / total[:, None, :]
    return out.view(x.size())


@case(
    make_jagged_inputs(),
    stack_per_sequence(lambda x, _: x.sum() / max(len(x), 1)),
    "maximum length",
    "extra_mask",
)
@helion.kernel
def masked_means(x, offsets):
    out = x.new_zeros([offsets.size(0) - 1])
    for tb in hl.tile(out.size(0)):
        begins = offsets[tb]
        lengths = offsets[tb.index + 1] - begins
        total = hl.zeros([tb], dtype=torch.float32)
        for t in hl.tile(lengths.amax()):
            in_sequence = t.index[None, :] < lengths[:, None]
            indices = begins[:, None] + t.index[None, :]
            total = total + hl.load(x, [indices], extra_mask=in_sequence).sum(1)
        out[tb] = total / lengths.clamp(min=1)
    return out


@case(
    make_jagged_inputs(8),
    map_sequence_rows(lambda x, _: x + 1),
    "maximum length",
    "extra_mask",
    "flattened indices",
)
@helion.kernel
def masked_flat_increment(x, offsets):
    hidden_size = x.size(1)
    flat = x.view(-1)
    out = torch.zeros_like(flat)
    for tb in hl.tile(offsets.size(0) - 1):
        begins = offsets[tb]
        lengths = offsets[tb.index + 1] - begins
        for t in hl.tile(lengths.amax()):
            in_sequence = (t.index[None, :] < lengths[:, None])[:, :, None]
            rows = begins[:, None] + t.index[None, :]
            for td in hl.tile(hidden_size):
                indices = rows[:, :, None] * hidden_size + td.index[None, None, :]
                hl.store(
                    out,
                    [indices],
                    hl.load(flat, [indices], extra_mask=in_sequence) + 1,
                    extra_mask=in_sequence,
                )
    return out.view(x.size())


@case(
    lambda gen: (gen.make_rows(), gen.offsets, gen.make_normal(SEQUENCE_COUNT, ROW_COUNT)),
    stack_per_sequence(
        lambda x, s, dense: dense[s.b] + torch.cat([x, x.new_zeros(ROW_COUNT - len(x))])
    ),
    "maximum length",
    "extra_mask",
    "sibling loops",
)
@helion.kernel
def add_to_dense(x, offsets, dense):
    out = torch.empty_like(dense)
    for tb in hl.tile(dense.size(0)):
        begins = offsets[tb]
        lengths = offsets[tb.index + 1] - begins
        max_length = lengths.amax()
        for t in hl.tile(max_length):
            in_sequence = t.index[None, :] < lengths[:, None]
            indices = begins[:, None] + t.index[None, :]
            out[tb, t] = dense[tb, t] + hl.load(x, [indices], extra_mask=in_sequence)
        for t in hl.tile(max_length, dense.size(1)):
            out[tb, t] = dense[tb, t]
    return out


@case(
    lambda gen: (gen.make_rows(16), gen.offsets, ROW_COUNT),
    map_sequence_rows(lambda x, *_: -x),
    "maximum length",
)
@helion.kernel
def tile_to_max_length(x, offsets, max_length: int):
    out = torch.zeros_like(x)
    for tb, t in hl.tile([offsets.size(0) - 1, max_length], block_size=[1, None]):
        rows = offsets[tb.begin] + t.index
        in_sequence = (rows < offsets[tb.begin + 1])[:, None]
        values = hl.load(x, [rows, slice(None)], extra_mask=in_sequence)
        hl.store(out, [rows, slice(None)], -values, extra_mask=in_sequence)
    return out


@case(
    make_jagged_inputs(6),
    map_sequence_rows(lambda x, s: x * (s.b + 1)),
    "flattened indices",
    "rank 1",
)
@helion.kernel
def flat_ranges(x, offsets):
    hidden_size = x.size(1)
    flat = x.view(-1)
    out = torch.zeros_like(flat)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b] * hidden_size, offsets[b + 1] * hidden_size):
            out[t] = flat[t] * (b + 1)
    return out.view(x.size())


@case(make_jagged_inputs(16), _SUMS, "flattened indices", "arange")
@helion.kernel
def flat_rows_by_arange(x, offsets):
    hidden_size = hl.specialize(x.size(1))
    flat = x.view(-1)
    out = x.new_zeros([offsets.size(0) - 1, hidden_size])
    for b in hl.grid(out.size(0)):
        total = hl.zeros([hidden_size], dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            total = total + flat[
                t.index[:, None] * hidden_size + hl.arange(hidden_size)[None, :]
            ].sum(0)
        out[b, :] = total
    return out

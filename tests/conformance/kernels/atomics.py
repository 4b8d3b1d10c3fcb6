"""Atomic updates whose results do not depend on their order."""

import helion
import helion.language as hl
import torch

from tests.conformance.case import append_row, case, get_spans, stack_per_sequence
from tests.conformance.inputs import make_jagged_inputs


def _get_sequence_rows(x, offsets):
    return x[offsets[0] : offsets[-1]]


@case(make_jagged_inputs(16), stack_per_sequence(lambda x, _: x.sum(0)), "atomics")
@helion.kernel
def atomic_sequence_sums(x, offsets):
    out = x.new_zeros([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(out.size(0)):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            hl.atomic_add(out, [b, slice(None)], x[t, :].sum(0))
    return out


@case(
    make_jagged_inputs(),
    lambda x, offsets: _get_sequence_rows(x, offsets).sum()[None] + 1,
    "atomics",
    "rank 1",
)
@helion.kernel
def atomic_global_sum(x, offsets):
    out = x.new_ones([1])
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            hl.atomic_add(out, [0], x[t].sum(0))
    return out


@case(
    lambda gen: (gen.make_rows(16), gen.offsets, gen.make_ids(0, 6)),
    lambda x, starts, ids: x.new_zeros(6, 16).index_add(
        0, _get_sequence_rows(ids, starts), _get_sequence_rows(x, starts)
    ),
    "atomics",
    "scatters",
)
@helion.kernel
def scatter_add_rows(x, offsets, ids):
    out = x.new_zeros([6, x.size(1)])
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            hl.atomic_add(out, [ids[t], slice(None)], x[t, :])
    return out


@case(
    lambda gen: (gen.make_ids(0, 10), gen.offsets),
    lambda ids, offsets: _get_sequence_rows(ids, offsets).bincount(minlength=10).int(),
    "atomics",
    "integers",
)
@helion.kernel
def histogram(ids, offsets):
    out = ids.new_zeros([10])
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            hl.atomic_add(out, [ids[t]], hl.full([t], 1, dtype=torch.int32))
    return out


@case(
    make_jagged_inputs(16),
    lambda x, offsets: sum(
        torch.cat([x[s.rows], x.new_zeros(len(x) - s.end + s.begin, 16)])
        for s in get_spans(offsets)
    ),
    "atomics",
    "shifted rows",
)
@helion.kernel
def sum_at_each_position(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b + 1] - offsets[b]):
            hl.atomic_add(out, [t, slice(None)], x[offsets[b] + t.index, :])
    return out


@case(
    lambda gen: (gen.make_integers(-90, -10, gen.tokens, 8), gen.offsets),
    lambda x, starts: (
        append_row(_get_sequence_rows(x, starts), -99).amax(0),
        append_row(-_get_sequence_rows(x, starts), 99).amin(0),
    ),
    "atomics",
    "amax and amin",
)
@helion.kernel
def atomic_extremes(x, offsets):
    high, low = x.new_full([x.size(1)], -99), x.new_full([x.size(1)], 99)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            hl.atomic_max(high, [slice(None)], x[t, :].amax(0))
            hl.atomic_min(low, [slice(None)], (-x[t, :]).amin(0))
    return high, low


@case(
    lambda gen: (gen.make_integers(0, 256, 3, 16),),
    lambda x: (x[0] & x[1] & x[2], x[0] | x[1] | x[2], x[0] ^ x[1] ^ x[2]),
    "atomics",
    "integers",
)
@helion.kernel
def atomic_bits(x):
    and_bits = x.new_full([x.size(1)], -1)
    or_bits, xor_bits = torch.zeros_like(and_bits), torch.zeros_like(and_bits)
    for i in hl.grid(x.size(0)):
        for t in hl.tile(x.size(1)):
            hl.atomic_and(and_bits, [t], x[i, t])
            hl.atomic_or(or_bits, [t], x[i, t])
            hl.atomic_xor(xor_bits, [t], x[i, t])
    return and_bits, or_bits, xor_bits

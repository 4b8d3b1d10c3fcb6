"""`if`, `while`, loop-carried state in loops that store, and stores for empty sequences."""

import helion
import helion.language as hl
import torch

from tests.conformance.case import (
    append_row,
    case,
    get_positions,
    map_sequence_rows,
    stack_per_sequence,
)
from tests.conformance.inputs import make_jagged_inputs


@case(make_jagged_inputs(16), map_sequence_rows(lambda x, _: 2 * x if len(x) > 10 else -x), "if")
@helion.kernel
def branch_around_loops(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        begin, end = offsets[b], offsets[b + 1]
        if end - begin > 10:
            for t in hl.tile(begin, end):
                out[t, :] = 2 * x[t, :]
        else:
            for u in hl.tile(begin, end):
                out[u, :] = -x[u, :]
    return out


@case(
    lambda gen: (gen.make_rows(16), gen.offsets, torch.tensor([0, 1, 2, 0, 1], dtype=torch.int32)),
    map_sequence_rows(lambda x, s, modes: (x + 1, x * x, x)[modes[s.b]]),
    "if",
)
@helion.kernel
def three_way_branch(x, offsets, modes):
    out = torch.zeros_like(x)
    for b in hl.grid(modes.size(0)):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            rows = x[t, :]
            if modes[b] == 0:
                rows = rows + 1
            elif modes[b] == 1:
                rows = rows * rows
            out[t, :] = rows
    return out


@case(
    make_jagged_inputs(16),
    map_sequence_rows(lambda x, s: x if s.b % 2 == 0 else torch.ones_like(x), fill_value=1),
    "if",
    "exact stores",
)
@helion.kernel
def store_under_a_branch(x, offsets):
    out = torch.ones_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            if b % 2 == 0:
                out[t, :] = x[t, :]
    return out


@case(
    make_jagged_inputs(16),
    stack_per_sequence(lambda x, _: append_row(x[-1:], -1)[0]),
    "if",
    "empty sequences",
)
@helion.kernel
def last_row_or_default(x, offsets):
    out = x.new_empty([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(out.size(0)):
        end = offsets[b + 1]
        if end > offsets[b]:
            out[b, :] = x[end - 1, :]
        else:
            out[b, :] = hl.full([x.size(1)], -1.0, dtype=torch.float32)
    return out


@case(
    make_jagged_inputs(16),
    stack_per_sequence(lambda x, _: x.sum(0) + 5),
    "empty sequences",
    "carried state",
)
@helion.kernel
def sum_from_nonzero_initial_value(x, offsets):
    out = x.new_empty([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(out.size(0)):
        total = hl.full([x.size(1)], 5.0, dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            total = total + x[t, :].sum(0)
        out[b, :] = total
    return out


@case(lambda gen: (gen.offsets,), lambda offsets: offsets.diff() + 1, "empty sequences", "integers")
@helion.kernel
def scalar_stores(offsets):
    out = offsets.new_empty([offsets.size(0) - 1])
    for b in hl.grid(out.size(0)):
        out[b] = offsets[b + 1] - offsets[b] + 1
    return out


@case(
    make_jagged_inputs(16),
    lambda *arguments: (
        map_sequence_rows(lambda x, _: x.exp())(*arguments),
        stack_per_sequence(lambda x, _: x.exp().sum(0))(*arguments),
    ),
    "carried state",
    "empty sequences",
    "several results",
)
@helion.kernel
def store_and_accumulate(x, offsets):
    out, totals = torch.zeros_like(x), x.new_empty([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(totals.size(0)):
        total = hl.zeros([x.size(1)], dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            weights = torch.exp(x[t, :])
            out[t, :] = weights
            total = total + weights.sum(0)
        totals[b, :] = total
    return out, totals


def _compute_decayed_sums(x, _):
    distance = get_positions(x) - torch.arange(len(x))
    weights = (0.5 ** distance.to(x.dtype)).tril()
    return weights @ x


@case(
    make_jagged_inputs(16),
    map_sequence_rows(_compute_decayed_sums),
    "carried state",
    "scalar loops",
)
@helion.kernel
def recurrence_row_by_row(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        state = hl.zeros([x.size(1)], dtype=torch.float32)
        for row in hl.grid(offsets[b], offsets[b + 1]):
            state = 0.5 * state + x[row, :]
            out[row, :] = state
    return out


@case(
    lambda gen: (gen.make_normal(21, 16),),
    lambda x: x[::3].sum(0, keepdim=True),
    "scalar loops",
)
@helion.kernel
def every_third_row(x):
    out = x.new_empty([1, x.size(1)])
    for one in hl.grid(1):
        total = hl.zeros([x.size(1)], dtype=torch.float32)
        for row in hl.grid(0, x.size(0), 3):
            total = total + x[row, :]
        out[one, :] = total
    return out


@case(
    lambda gen: (gen.offsets,),
    lambda offsets: (offsets.diff() + 7) // 8 * 1000 + offsets.diff(),
    "carried state",
    "tile attributes",
)
@helion.kernel
def count_tiles_and_rows(offsets):
    out = offsets.new_empty([offsets.size(0) - 1])
    for b in hl.grid(out.size(0)):
        count = hl.zeros([], dtype=torch.int32)
        for t in hl.tile(offsets[b], offsets[b + 1], block_size=8):
            count = count + 1000 + (t.end - t.begin)
        out[b] = count
    return out


@case(
    lambda gen: (gen.make_normal(37, 16),),
    lambda x: torch.stack([part.sum(0) for part in x.split(8)]),
    "tile attributes",
)
@helion.kernel
def sum_of_each_tile(x):
    out = x.new_empty([(x.size(0) + 7) // 8, x.size(1)])
    for t in hl.tile(x.size(0), block_size=8):
        out[t.id, :] = x[t, :].sum(0)
    return out


@case(
    lambda gen: (gen.offsets,),
    lambda offsets: torch.tensor([n.bit_length() for n in offsets.diff().tolist()]).int(),
    "while",
)
@helion.kernel
def bits_of_each_length(offsets):
    out = offsets.new_empty([offsets.size(0) - 1])
    for b in hl.grid(out.size(0)):
        remaining = offsets[b + 1] - offsets[b]
        bits = hl.zeros([], dtype=torch.int32)
        while remaining > 0:
            remaining = remaining // 2
            bits = bits + 1
        out[b] = bits
    return out


@case(
    make_jagged_inputs(16), map_sequence_rows(lambda x, _: x * 0.5 ** ((len(x) + 9) // 10)), "while"
)
@helion.kernel
def while_inside_a_tile(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            rows = x[t, :]
            remaining = offsets[b + 1] - offsets[b]
            while remaining > 0:
                rows = rows * 0.5
                remaining = remaining - 10
            out[t, :] = rows
    return out


@case(make_jagged_inputs(16), stack_per_sequence(lambda x, _: x[::5].sum(0)), "while")
@helion.kernel
def while_that_loads(x, offsets):
    out = x.new_empty([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(out.size(0)):
        row, end = offsets[b], offsets[b + 1]
        total = hl.zeros([x.size(1)], dtype=torch.float32)
        while row < end:
            total = total + x[row, :]
            row = row + 5
        out[b, :] = total
    return out


@case(
    lambda gen: (gen.offsets, gen.make_integers(0, gen.tokens, 6)),
    lambda offsets, rows: torch.searchsorted(offsets, rows, right=True).int(),
    "while",
)
@helion.kernel
def binary_search(offsets, rows):
    out = torch.empty_like(rows)
    entries = offsets.size(0)
    for i in hl.grid(rows.size(0)):
        low = hl.zeros([], dtype=torch.int32)
        high = hl.full([], entries, dtype=torch.int32)
        while low < high:
            middle = (low + high) // 2
            is_before = offsets[middle] <= rows[i]
            low = torch.where(is_before, middle + 1, low)
            high = torch.where(is_before, high, middle)
        out[i] = low
    return out

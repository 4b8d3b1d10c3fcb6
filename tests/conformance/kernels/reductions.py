"""Reductions, arg-reductions and scans, on inputs for which zero padding changes the result."""

import helion
import helion.language as hl
import torch

from tests.conformance.case import append_row, case, map_sequence_rows, stack_per_sequence
from tests.conformance.inputs import make_jagged_inputs


@case(
    make_jagged_inputs(128, dtype=torch.bfloat16),
    stack_per_sequence(lambda x, _: (x.float() + 1).sum(0).to(x.dtype)),
    "sum",
    "bfloat16",
)
@helion.kernel
def sum_after_adding_one(x, offsets):
    out = x.new_empty([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(out.size(0)):
        total = hl.zeros([x.size(1)], dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            total = total + (x[t, :].to(torch.float32) + 1).sum(0)
        out[b, :] = total.to(out.dtype)
    return out


@case(make_jagged_inputs(24), stack_per_sequence(lambda x, _: x.cos().sum()), "sum")
@helion.kernel
def sum_to_a_scalar(x, offsets):
    out = x.new_empty([offsets.size(0) - 1])
    for b in hl.grid(out.size(0)):
        total = hl.zeros([], dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            total = total + torch.cos(x[t, :]).sum(1).sum(0)
        out[b] = total
    return out


@case(
    make_jagged_inputs(16),
    stack_per_sequence(lambda x, _: (x <= 0).sum(0).int()),
    "sum",
    "booleans",
)
@helion.kernel
def count_nonpositive(x, offsets):
    out = offsets.new_empty([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(out.size(0)):
        count = hl.zeros([x.size(1)], dtype=torch.int32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            count = count + (x[t, :] <= 0).to(torch.int32).sum(0).to(torch.int32)
        out[b, :] = count
    return out


@case(
    lambda gen: (gen.make_rows(16) - 9, gen.offsets),
    stack_per_sequence(lambda x, _: append_row(x, -torch.inf).amax(0)),
    "amax and amin",
)
@helion.kernel
def maximum_of_negatives(x, offsets):
    out = x.new_empty([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(out.size(0)):
        maximum = hl.full([x.size(1)], float("-inf"), dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            maximum = torch.maximum(maximum, x[t, :].amax(0))
        out[b, :] = maximum
    return out


@case(
    lambda gen: (gen.make_rows(dtype=torch.bfloat16) + 9, gen.offsets),
    stack_per_sequence(lambda x, _: append_row(x, torch.inf).amin(0)),
    "amax and amin",
    "rank 1",
)
@helion.kernel
def minimum_of_positives(x, offsets):
    out = x.new_empty([offsets.size(0) - 1])
    for b in hl.grid(out.size(0)):
        minimum = hl.full([], float("inf"), dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            minimum = torch.minimum(minimum, x[t].to(torch.float32).amin(0))
        out[b] = minimum.to(out.dtype)
    return out


@case(
    lambda gen: (gen.make_integers(-90, -10, gen.tokens, 8), gen.offsets),
    stack_per_sequence(lambda x, _: (append_row(x, -100).amax(0), append_row(-x, 100).amin(0))),
    "amax and amin",
    "integers",
)
@helion.kernel
def integer_extremes(x, offsets):
    highs = x.new_empty([offsets.size(0) - 1, x.size(1)])
    lows = torch.empty_like(highs)
    for b in hl.grid(highs.size(0)):
        high = hl.full([x.size(1)], -100, dtype=torch.int32)
        low = hl.full([x.size(1)], 100, dtype=torch.int32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            high = torch.maximum(high, x[t, :].amax(0))
            low = torch.minimum(low, (-x[t, :]).amin(0))
        highs[b, :] = high
        lows[b, :] = low
    return highs, lows


@case(
    lambda gen: (1 + gen.make_rows(16) / 8, gen.offsets),
    stack_per_sequence(lambda x, _: x.prod(0)),
    "prod",
)
@helion.kernel
def product_of_rows(x, offsets):
    out = x.new_empty([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(out.size(0)):
        product = hl.full([x.size(1)], 1.0, dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            product = product * x[t, :].prod(0)
        out[b, :] = product
    return out


@case(make_jagged_inputs(24), map_sequence_rows(lambda x, _: x - x.mean(1, keepdim=True)), "mean")
@helion.kernel
def subtract_row_means(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            rows = x[t, :]
            out[t, :] = rows - rows.mean(1, keepdim=True)
    return out


@case(make_jagged_inputs(24), map_sequence_rows(lambda x, _: x.softmax(1)), "softmax")
@helion.kernel
def softmax_of_each_row(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :] = torch.softmax(x[t, :], dim=-1)
    return out


@case(
    make_jagged_inputs(16),
    stack_per_sequence(lambda x, _: x.logsumexp(0)),
    "softmax",
    "empty sequences",
)
@helion.kernel
def online_logsumexp(x, offsets):
    out = x.new_empty([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(out.size(0)):
        row_max = hl.full([x.size(1)], float("-inf"), dtype=torch.float32)
        total = hl.zeros([x.size(1)], dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            rows = x[t, :]
            new_max = torch.maximum(row_max, rows.amax(0))
            total = total * torch.exp(row_max - new_max) + torch.exp(rows - new_max[None, :]).sum(0)
            row_max = new_max
        out[b, :] = row_max + torch.log(total)
    return out


@case(
    lambda gen: (gen.make_rows(24) - 9, gen.offsets),
    map_sequence_rows(lambda x, _: (x.argmax(1).int(), (-x).argmin(1).int())),
    "argmax and argmin",
)
@helion.kernel
def argmax_over_columns(x, offsets):
    argmax, argmin = offsets.new_zeros([x.size(0)]), offsets.new_zeros([x.size(0)])
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            argmax[t] = torch.argmax(x[t, :], dim=1).to(torch.int32)
            argmin[t] = torch.argmin(-x[t, :], dim=1).to(torch.int32)
    return argmax, argmin


@case(
    lambda gen: (gen.make_integers(0, 3, 21, 16).float(),),
    lambda x: x.argmax(1).int(),
    "argmax and argmin",
)
@helion.kernel
def first_of_equal_maxima(x):
    out = torch.empty([x.size(0)], dtype=torch.int32, device=x.device)
    for t in hl.tile(x.size(0)):
        out[t] = x[t, :].argmax(1).to(torch.int32)
    return out


@case(
    lambda gen: (gen.make_rows(16) - 9, gen.offsets),
    stack_per_sequence(lambda x, _: append_row(x, -torch.inf).argmax(0).int()),
    "argmax and argmin",
    "carried state",
)
@helion.kernel
def argmax_over_rows(x, offsets):
    out = offsets.new_empty([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(out.size(0)):
        maximum = hl.full([x.size(1)], float("-inf"), dtype=torch.float32)
        argmax = hl.zeros([x.size(1)], dtype=torch.int32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            rows = x[t, :]
            row_max = rows.amax(0)
            first = torch.where(rows == row_max[None, :], t.index[:, None], 2**30).amin(0)
            argmax = torch.where(row_max > maximum, (first - offsets[b]).to(torch.int32), argmax)
            maximum = torch.maximum(maximum, row_max)
        out[b, :] = argmax
    return out


@case(make_jagged_inputs(24), map_sequence_rows(lambda x, _: x.cumsum(1)), "scans")
@helion.kernel
def cumsum_of_each_row(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :] = torch.cumsum(x[t, :], dim=1)
    return out


@case(make_jagged_inputs(16), map_sequence_rows(lambda x, _: x.cumsum(0)), "scans", "carried state")
@helion.kernel
def running_sums(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        carry = hl.zeros([x.size(1)], dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            rows = x[t, :]
            out[t, :] = carry[None, :] + hl.cumsum(rows, dim=0)
            carry = carry + rows.sum(0)
    return out


@case(lambda gen: (gen.make_normal(21, 16),), lambda x: x.flip(1).cumsum(1).flip(1), "scans")
@helion.kernel
def suffix_sums(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :] = hl.cumsum(x[t, :], dim=1, reverse=True)
    return out


@case(lambda gen: (1 + gen.make_normal(21, 16) / 4,), lambda x: x.cumprod(1), "scans", "prod")
@helion.kernel
def running_products(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :] = hl.cumprod(x[t, :], dim=1)
    return out


def _take_maximum(a, b):
    return torch.maximum(a, b)


@case(lambda gen: (gen.make_normal(21, 16),), lambda x: x.cummax(1).values, "custom combiners")
@helion.kernel
def running_maxima(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :] = hl.associative_scan(_take_maximum, x[t, :], dim=1)
    return out


@case(lambda gen: (gen.make_normal(21, 16) - 9,), lambda x: x.amax(1), "custom combiners")
@helion.kernel
def reduce_with_a_function(x):
    out = x.new_empty([x.size(0)])
    for t in hl.tile(x.size(0)):
        out[t] = hl.reduce(_take_maximum, x[t, :], dim=1, other=float("-inf"))
    return out

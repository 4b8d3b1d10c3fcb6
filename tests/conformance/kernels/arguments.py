"""Scalar, constexpr and callable arguments, int64 offsets, strides, and host code."""

import functools

import helion
import helion.language as hl
import torch

from tests.conformance.case import case, map_sequence_rows, stack_per_sequence
from tests.conformance.inputs import make_jagged_inputs


@case(
    lambda gen: (gen.make_rows(16), gen.offsets, 0.75, -3),
    map_sequence_rows(lambda x, _, scale, shift: x * scale + shift),
    "scalar arguments",
)
@helion.kernel
def scale_and_shift(x, offsets, scale: float, shift: int):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :] = x[t, :] * scale + shift
    return out


@case(
    lambda gen: (gen.make_rows(16), gen.offsets, 18),
    stack_per_sequence(lambda x, _, limit: x[:limit].sum(0)),
    "scalar arguments",
)
@helion.kernel
def bound_from_an_argument(x, offsets, limit: int):
    out = x.new_empty([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(out.size(0)):
        total = hl.zeros([x.size(1)], dtype=torch.float32)
        for t in hl.tile(offsets[b], torch.minimum(offsets[b + 1], offsets[b] + limit)):
            total = total + x[t, :].sum(0)
        out[b, :] = total
    return out


@case(
    lambda gen: (gen.make_rows(16), gen.offsets, "square", 3),
    map_sequence_rows(lambda x, *_: x**8),
    "constexpr arguments",
)
@helion.kernel
def repeat_constexpr_operation(x, offsets, operation: hl.constexpr, repeat_count: hl.constexpr):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            rows = x[t, :]
            for _ in hl.static_range(repeat_count):
                rows = rows * rows if operation == "square" else rows + rows
            out[t, :] = rows
    return out


@case(
    lambda gen: (gen.make_rows(16), gen.offsets, None, gen.make_normal(16)),
    map_sequence_rows(lambda x, _, __, bias: x + bias),
    "constexpr arguments",
)
@helion.kernel
def optional_tensors(x, offsets, weight, bias):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            rows = x[t, :]
            if weight is not None:
                rows = rows * weight[None, :]
            if bias is not None:
                rows = rows + bias[None, :]
            out[t, :] = rows
    return out


def _apply_softsign(x):
    return x / (1 + x.abs())


@case(
    lambda gen: (gen.make_rows(16), gen.offsets, _apply_softsign),
    map_sequence_rows(lambda x, _, function: function(x)),
    "callable arguments",
)
@helion.kernel
def apply_a_function(x, offsets, function):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :] = function(x[t, :])
    return out


@functools.cache
def _make_reciprocal(epsilon):
    return lambda x: 1 / (x * x + epsilon)


@case(
    lambda gen: (gen.make_rows(16), gen.offsets, _make_reciprocal(2.0)),
    stack_per_sequence(lambda x, _, function: function(x).sum(0)),
    "callable arguments",
)
@helion.kernel
def sum_of_a_closure(x, offsets, function):
    out = x.new_empty([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(out.size(0)):
        total = hl.zeros([x.size(1)], dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            total = total + function(x[t, :]).sum(0)
        out[b, :] = total
    return out


@case(
    lambda gen: (gen.make_rows(16), gen.offsets.long()),
    map_sequence_rows(lambda x, _: x / len(x)),
    "int64 offsets",
)
@helion.kernel
def divide_by_int64_length(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        begin, end = offsets[b], offsets[b + 1]
        for t in hl.tile(begin, end):
            out[t, :] = x[t, :] / (end - begin).to(torch.float32)
    return out


@case(
    lambda gen: (gen.make_rows(), gen.offsets.long()),
    stack_per_sequence(lambda x, _: (x * x).sum()),
    "int64 offsets",
    "jagged_tile",
)
@helion.kernel
def int64_lanes(x, offsets):
    out = x.new_empty([offsets.size(0) - 1])
    for tb in hl.tile(out.size(0)):
        begins = offsets[tb]
        lengths = offsets[tb.index + 1] - begins
        total = hl.zeros([tb], dtype=torch.float32)
        for t in hl.jagged_tile(lengths):
            values = x[begins[:, None] + t.index[None, :]]
            total = total + (values * values).sum(1)
        out[tb] = total
    return out


@case(
    lambda gen: (gen.make_rows(40)[:, 3:35:2], gen.offsets, gen.make_rows(16).T.contiguous().T),
    map_sequence_rows(lambda x, s, y: x - y[s.rows]),
    "non-contiguous inputs",
)
@helion.kernel
def strided_and_transposed(x, offsets, y):
    out = x.new_zeros([x.size(0), x.size(1)])
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :] = x[t, :] - y[t, :]
    return out


@case(
    lambda gen: (
        gen.make_rows(16),
        gen.offsets.repeat_interleave(2)[::2],
        gen.make_normal(16).expand(gen.tokens, 16),
    ),
    map_sequence_rows(lambda x, s, y: x * y[s.rows]),
    "non-contiguous inputs",
)
@helion.kernel
def expanded_rows_and_strided_offsets(x, offsets, y):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :] = x[t, :] * y[t, :]
    return out


@case(
    lambda gen: (gen.make_rows(16), gen.offsets, gen.make_normal(gen.tokens, 16)),
    lambda x, offsets, base: base + map_sequence_rows(lambda x, _: x)(x, offsets),
    "host code",
    "exact stores",
)
@helion.kernel
def add_into_a_clone(x, offsets, base):
    out = base.clone()
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :] = out[t, :] + x[t, :]
    return out


@case(
    make_jagged_inputs(2, 8),
    map_sequence_rows(lambda x, _: x - x.amax((1, 2), keepdim=True)),
    "host code",
)
@helion.kernel
def views_in_and_out(x, offsets):
    tokens, heads, hidden_size = x.size()
    merged = x.reshape(tokens, heads * hidden_size)
    out = torch.zeros_like(merged)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :] = merged[t, :] - merged[t, :].amax(1, keepdim=True)
    return out.view(tokens, heads, hidden_size)


@case(
    make_jagged_inputs(16), stack_per_sequence(lambda x, _: x.sum(0) / max(len(x), 1)), "host code"
)
@helion.kernel
def arithmetic_before_and_after(x, offsets):
    begins, lengths = offsets[:-1], offsets[1:] - offsets[:-1]
    assert x.ndim == 2, "x must be [tokens, hidden_size]"
    sums = torch.empty([lengths.size(0), x.size(1)], dtype=x.dtype, device=x.device)
    for b in hl.grid(lengths.size(0)):
        total = hl.zeros([x.size(1)], dtype=torch.float32)
        for t in hl.tile(begins[b], begins[b] + lengths[b]):
            total = total + x[t, :].sum(0)
        sums[b, :] = total
    return sums / lengths.clamp(min=1)[:, None]


@case(
    make_jagged_inputs(16),
    map_sequence_rows(
        lambda x, s: (x.bfloat16(), x.amax(1), torch.full([len(x)], s.b, dtype=torch.int32))
    ),
    "several results",
)
@helion.kernel
def results_of_three_dtypes(x, offsets):
    rounded = torch.zeros_like(x, dtype=torch.bfloat16)
    row_maxima, sequence_ids = x.new_zeros([x.size(0)]), offsets.new_zeros([x.size(0)])
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            rounded[t, :] = x[t, :].to(torch.bfloat16)
            row_maxima[t] = x[t, :].amax(1)
            sequence_ids[t] = hl.zeros([t], dtype=torch.int32) + b
    return rounded, row_maxima, sequence_ids


@case(
    make_jagged_inputs(16), stack_per_sequence(lambda x, _: x.sum(0)), "host code", "carried state"
)
@helion.kernel
def registered_block_size(x, offsets):
    block = hl.register_block_size(x.size(1))
    out = x.new_empty([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(out.size(0)):
        for td in hl.tile(x.size(1), block_size=block):
            total = hl.zeros([td], dtype=torch.float32)
            for t in hl.tile(offsets[b], offsets[b + 1]):
                total += x[t, td].sum(0)
            out[b, td] = total
    return out

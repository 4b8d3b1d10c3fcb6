"""Jagged loads and stores at each rank and dtype, and stores that must not touch adjacent rows."""

import helion
import helion.language as hl
import torch

from tests.conformance.case import case, map_sequence_rows, stack_per_sequence
from tests.conformance.inputs import ROW_COUNT, SEQUENCE_COUNT, make_jagged_inputs


@case(make_jagged_inputs(), map_sequence_rows(lambda x, _: 2 * x + 1), "rank 1")
@helion.kernel
def affine_vector(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t] = 2 * x[t] + 1
    return out


@case(
    make_jagged_inputs(dtype=torch.bfloat16),
    map_sequence_rows(lambda x, _: -x),
    "rank 1",
    "bfloat16",
)
@helion.kernel
def negate_bfloat16_vector(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t] = -x[t]
    return out


@case(make_jagged_inputs(24), map_sequence_rows(lambda x, s: x + s.b), "rank 2")
@helion.kernel
def add_sequence_number(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :] = x[t, :] + b
    return out


@case(
    lambda gen: (
        *make_jagged_inputs(128, dtype=torch.bfloat16)(gen),
        gen.make_normal(SEQUENCE_COUNT, 128).bfloat16(),
    ),
    map_sequence_rows(lambda x, s, bias: x + bias[s.b]),
    "rank 2",
    "bfloat16",
)
@helion.kernel
def add_sequence_bias(x, offsets, bias):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :] = x[t, :] + bias[b, :][None, :]
    return out


@case(make_jagged_inputs(3, 16), map_sequence_rows(lambda x, _: x * x), "rank 3")
@helion.kernel
def square_all_heads(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            rows = x[t, :, :]
            out[t, :, :] = rows * rows
    return out


@case(
    make_jagged_inputs(3, 16, dtype=torch.bfloat16),
    map_sequence_rows(lambda x, _: x.flip(1)),
    "rank 3",
    "bfloat16",
)
@helion.kernel
def reverse_heads(x, offsets):
    out = torch.zeros_like(x)
    heads = x.size(1)
    for b, h in hl.grid([offsets.size(0) - 1, heads]):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, h, :] = x[t, heads - 1 - h, :]
    return out


@case(make_jagged_inputs(2, 3, 8), map_sequence_rows(lambda x, _: x.relu()), "rank 4")
@helion.kernel
def relu_rank_four(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :, :, :] = torch.relu(x[t, :, :, :])
    return out


@case(
    make_jagged_inputs(2, 4, 8, dtype=torch.bfloat16),
    map_sequence_rows(lambda x, _: x[:, 0] - x[:, 1]),
    "rank 4",
)
@helion.kernel
def subtract_halves(x, offsets):
    out = x.new_zeros([x.size(0), x.size(2), x.size(3)])
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :, :] = x[t, 0, :, :] - x[t, 1, :, :]
    return out


@case(
    lambda gen: (gen.make_rows(3, 16).transpose(0, 1).contiguous(), gen.offsets),
    lambda x, offsets: map_sequence_rows(lambda x, _: x + 1)(x.transpose(0, 1), offsets).transpose(
        0, 1
    ),
    "rank 3",
    "jagged axis not first",
)
@helion.kernel
def heads_before_tokens(x, offsets):
    out = torch.zeros_like(x)
    for b, h in hl.grid([offsets.size(0) - 1, x.size(0)]):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[h, t, :] = x[h, t, :] + 1
    return out


@case(
    lambda gen: (gen.make_rows(8).T.contiguous(), gen.offsets),
    lambda x, offsets: map_sequence_rows(lambda x, _: 3 * x)(x.T, offsets).T,
    "rank 2",
    "jagged axis not first",
)
@helion.kernel
def tokens_along_columns(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[:, t] = 3 * x[:, t]
    return out


@case(
    lambda gen: (gen.make_integers(-50, 50, gen.tokens, 8), gen.offsets),
    map_sequence_rows(lambda x, _: x // 3 + x % 5 + (x & 6)),
    "rank 2",
    "integers",
)
@helion.kernel
def integer_arithmetic(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            rows = x[t, :]
            out[t, :] = rows // 3 + rows % 5 + (rows & 6)
    return out


@case(make_jagged_inputs(16), map_sequence_rows(lambda x, _: x > 0), "rank 2", "booleans")
@helion.kernel
def store_signs(x, offsets):
    out = torch.zeros_like(x, dtype=torch.bool)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :] = x[t, :] > 0
    return out


@case(
    make_jagged_inputs(128, dtype=torch.bfloat16),
    map_sequence_rows(lambda x, s: x if s.b % 2 == 0 else torch.full_like(x, 7), fill_value=7),
    "exact stores",
    "bfloat16",
)
@helion.kernel
def copy_even_sequences(x, offsets):
    out = torch.full_like(x, 7.0)
    for pair in hl.grid(offsets.size(0) // 2):
        for t in hl.tile(offsets[2 * pair], offsets[2 * pair + 1]):
            out[t, :] = x[t, :]
    return out


@case(
    make_jagged_inputs(32, dtype=torch.bfloat16),
    map_sequence_rows(lambda x, _: 2 * x, fill_value=1),
    "exact stores",
)
@helion.kernel
def last_sequence_first(x, offsets):
    out = torch.ones_like(x)
    sequences = offsets.size(0) - 1
    for iteration in hl.grid(sequences):
        b = sequences - 1 - iteration
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :] = 2 * x[t, :]
    return out


@case(
    make_jagged_inputs(16),
    map_sequence_rows(lambda x, _: torch.cat([x[:1] * 0, x.diff(dim=0)])),
    "exact stores",
    "shifted rows",
)
@helion.kernel
def first_differences(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b] + 1, offsets[b + 1]):
            out[t, :] = x[t, :] - x[t.index - 1, :]
    return out


def _double_rows_in_place(x, offsets):
    x[offsets[0] : offsets[-1]] *= 2
    return x


@case(
    make_jagged_inputs(32, dtype=torch.bfloat16),
    _double_rows_in_place,
    "exact stores",
    "updated arguments",
)
@helion.kernel
def double_in_place(x, offsets):
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            x[t, :] = 2 * x[t, :]
    return x


@case(
    make_jagged_inputs(32),
    map_sequence_rows(lambda x, _: torch.cat([-x[:, 16:], x[:, :16]], 1)),
    "exact stores",
    "column ranges",
)
@helion.kernel
def rotate_halves(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :16] = -x[t, 16:]
            out[t, 16:] = x[t, :16]
    return out


@case(
    make_jagged_inputs(16),
    stack_per_sequence(lambda x, _: torch.cat([x, x.new_zeros(ROW_COUNT - len(x), 16)])),
    "rank 3",
)
@helion.kernel
def pad_sequences(x, offsets):
    out = x.new_zeros([offsets.size(0) - 1, ROW_COUNT, x.size(1)])
    for b in hl.grid(offsets.size(0) - 1):
        begin = offsets[b]
        for t in hl.tile(offsets[b + 1] - begin):
            out[b, t, :] = x[begin + t.index, :]
    return out


@case(
    lambda gen: (gen.make_rows(16), gen.offsets, gen.make_padded(16)),
    map_sequence_rows(lambda x, s, padded: x + padded[s.b, : len(x)]),
    "shifted rows",
)
@helion.kernel
def add_padded_rows(x, offsets, padded):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        begin = offsets[b]
        for t in hl.tile(begin, offsets[b + 1]):
            out[t, :] = x[t, :] + padded[b, t.index - begin, :]
    return out

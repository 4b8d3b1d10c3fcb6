"""Matmuls with a jagged axis in each position, up to small attention kernels."""

import helion
import helion.language as hl
import torch

from tests.conformance.case import case, get_spans, map_sequence_rows, stack_per_sequence
from tests.conformance.inputs import ROW_COUNT, SEQUENCE_COUNT, make_jagged_inputs


def _make_weighted_inputs(dtype):
    return lambda gen: (
        *make_jagged_inputs(32, dtype=dtype)(gen),
        gen.make_normal(SEQUENCE_COUNT, 32, 16, dtype=dtype),
    )


@case(
    _make_weighted_inputs(torch.bfloat16),
    map_sequence_rows(lambda x, s, w: x @ w[s.b]),
    "matmuls",
    "bfloat16",
)
@helion.kernel
def grouped_matmul(x, offsets, weights):
    out = x.new_zeros([x.size(0), weights.size(2)])
    for b in hl.grid(weights.size(0)):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :] = hl.dot(x[t, :], weights[b, :, :], out_dtype=torch.float32).to(out.dtype)
    return out


@case(
    lambda gen: (gen.make_rows(40), gen.offsets, gen.make_normal(SEQUENCE_COUNT, 40, 24)),
    map_sequence_rows(lambda x, s, weights: x @ weights[s.b]),
    "matmuls",
    "static in jagged",
)
@helion.kernel
def grouped_matmul_in_tiles(x, offsets, weights):
    out = x.new_zeros([x.size(0), weights.size(2)])
    for b in hl.grid(weights.size(0)):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            for tn in hl.tile(weights.size(2)):
                acc = hl.zeros([t, tn], dtype=torch.float32)
                for tk in hl.tile(weights.size(1)):
                    acc = torch.addmm(acc, x[t, tk], weights[b, tk, tn])
                out[t, tn] = acc
    return out


@case(
    make_jagged_inputs(16),
    stack_per_sequence(lambda x, _: (x + 1).T @ x.exp()),
    "matmuls",
    "empty sequences",
)
@helion.kernel
def contract_the_jagged_axis(x, offsets):
    hidden_size = hl.specialize(x.size(1))
    out = x.new_empty([offsets.size(0) - 1, hidden_size, hidden_size])
    for b in hl.grid(out.size(0)):
        acc = hl.zeros([hidden_size, hidden_size], dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            acc = hl.dot((x[t, :] + 1).T, torch.exp(x[t, :]), acc=acc)
        out[b, :, :] = acc
    return out


@case(
    lambda gen: (gen.make_normal(21, 40), gen.make_normal(40, 24)),
    torch.matmul,
    "matmuls",
    "dense tiles",
)
@helion.kernel
def dense_matmul(x, y):
    out = x.new_empty([x.size(0), y.size(1)])
    for tm, tn in hl.tile(out.size()):
        acc = hl.zeros([tm, tn], dtype=torch.float32)
        for tk in hl.tile(x.size(1)):
            acc = acc + x[tm, tk] @ y[tk, tn]
        out[tm, tn] = acc
    return out


@case(
    make_jagged_inputs(16),
    map_sequence_rows(lambda x, _: (x @ x.T).tril() @ x),
    "matmuls",
    "dependent bounds",
)
@helion.kernel
def causal_up_to_the_tile(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for tq in hl.tile(offsets[b], offsets[b + 1]):
            acc = hl.zeros([tq, x.size(1)], dtype=torch.float32)
            for tk in hl.tile(offsets[b], tq.end):
                s = x[tq, :] @ x[tk, :].T
                acc = acc + torch.where(tq.index[:, None] >= tk.index[None, :], s, 0.0) @ x[tk, :]
            out[tq, :] = acc
    return out


@case(
    make_jagged_inputs(16),
    map_sequence_rows(lambda x, _: (x @ x.T).tril().triu(-2) @ x),
    "dependent bounds",
    "windows",
)
@helion.kernel
def window_of_three(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for tq in hl.tile(offsets[b], offsets[b + 1]):
            acc = hl.zeros([tq, x.size(1)], dtype=torch.float32)
            for tk in hl.tile(torch.clamp(offsets[b], min=tq.begin - 2), tq.end):
                distance = tq.index[:, None] - tk.index[None, :]
                s = torch.where((distance >= 0) & (distance < 3), x[tq, :] @ x[tk, :].T, 0.0)
                acc = acc + s @ x[tk, :]
            out[tq, :] = acc
    return out


def _compute_cross_attention(q, s, kv, kv_offsets):
    keys = kv[get_spans(kv_offsets)[s.b].rows]
    return torch.einsum("hij,jhd->ihd", torch.einsum("ihd,jhd->hij", q, keys).softmax(2), keys)


@case(
    lambda gen: (
        gen.make_rows(2, 16),
        gen.offsets,
        *make_jagged_inputs(2, 16)(gen.make_other_batch()),
    ),
    map_sequence_rows(_compute_cross_attention),
    "matmuls",
    "softmax",
    "empty sequences",
)
@helion.kernel
def cross_attention(q, offsets, kv, kv_offsets):
    out = torch.zeros_like(q)
    for b, h in hl.grid([offsets.size(0) - 1, q.size(1)]):
        for tq in hl.tile(offsets[b], offsets[b + 1]):
            row_max = hl.full([tq], float("-inf"), dtype=torch.float32)
            total = hl.zeros([tq], dtype=torch.float32)
            acc = hl.zeros([tq, q.size(2)], dtype=torch.float32)
            for tk in hl.tile(kv_offsets[b], kv_offsets[b + 1]):
                s = q[tq, h, :] @ kv[tk, h, :].T
                new_max = torch.maximum(row_max, s.amax(1))
                p, alpha = torch.exp(s - new_max[:, None]), torch.exp(row_max - new_max)
                total = total * alpha + p.sum(1)
                acc = acc * alpha[:, None] + p @ kv[tk, h, :]
                row_max = new_max
            out[tq, h, :] = acc / torch.where(total == 0, 1.0, total)[:, None]
    return out


@case(
    make_jagged_inputs(16),
    map_sequence_rows(lambda x, _: (x[-2:].sum(0) * x, 2 * x)),
    "windows",
    "carried state",
)
@helion.kernel
def store_in_a_masked_reduction(x, offsets):
    """Most tiles are fully masked in the sum, but their stores to `copy` must still run."""
    out, copy = torch.zeros_like(x), torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        begin, end = offsets[b], offsets[b + 1]
        for tq in hl.tile(begin, end):
            total = hl.zeros([x.size(1)], dtype=torch.float32)
            for tk in hl.tile(begin, end):
                copy[tk, :] = 2 * x[tk, :]
                total = total + torch.where((tk.index >= end - 2)[:, None], x[tk, :], 0.0).sum(0)
            out[tq, :] = total[None, :] * x[tq, :]
    return out, copy


def _compute_causal_logsumexp(q, s, k, k_offsets):
    keys = k[get_spans(k_offsets)[s.b].rows]
    is_unmasked = torch.ones(len(q), len(keys), dtype=torch.bool).tril(len(keys) - len(q))
    return (q @ keys.T).where(is_unmasked, -torch.inf).logsumexp(1)


@case(
    lambda gen: (gen.make_rows(16), gen.offsets, *make_jagged_inputs(16)(gen.make_other_batch())),
    map_sequence_rows(_compute_causal_logsumexp),
    "matmuls",
    "empty sequences",
)
@helion.kernel
def more_queries_than_keys(q, offsets, k, k_offsets):
    out = q.new_zeros([q.size(0)])
    for b in hl.grid(offsets.size(0) - 1):
        q_end, k_end = offsets[b + 1], k_offsets[b + 1]
        for tq in hl.tile(offsets[b], q_end):
            total = hl.zeros([tq], dtype=torch.float32)
            for tk in hl.tile(k_offsets[b], k_end):
                is_unmasked = (tq.index - q_end)[:, None] >= (tk.index - k_end)[None, :]
                weights = torch.exp(q[tq, :] @ k[tk, :].T)
                total = total + torch.where(is_unmasked, weights, 0.0).sum(1)
            out[tq] = torch.log(total)
    return out


def _compute_padded_scores(x, _):
    return torch.nn.functional.pad(x @ x.T, (0, ROW_COUNT - len(x)))


@case(make_jagged_inputs(16), map_sequence_rows(_compute_padded_scores), "matmuls", "exact stores")
@helion.kernel
def store_every_score(x, offsets):
    out = x.new_zeros([x.size(0), ROW_COUNT])
    for b in hl.grid(offsets.size(0) - 1):
        begin, end = offsets[b], offsets[b + 1]
        for tq in hl.tile(begin, end):
            for tk in hl.tile(end - begin):
                out[tq, tk] = x[tq, :] @ x[begin + tk.index, :].T
    return out

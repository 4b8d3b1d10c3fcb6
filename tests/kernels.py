"""Attention kernels in several equivalent forms, each with a plain torch reference."""

import itertools

import helion
import helion.language as hl
import torch


def map_sequences(function, out, q_offsets, kv_offsets):
    """Set the rows of sequence `b` in `out` to `function(b, query_slice, key_slice)`."""
    spans = zip(itertools.pairwise(q_offsets), itertools.pairwise(kv_offsets), strict=True)
    for b, (queries, keys) in enumerate(spans):
        out[slice(*queries)] = function(b, slice(*queries), slice(*keys))
    return out


def make_attention_reference(weights):
    def reference(q, k, v, q_offsets, kv_offsets, scale):
        def compute_attention(_, queries, keys):
            p = weights(torch.einsum("ihd,jhd->hij", q[queries], k[keys]) * scale)
            return torch.einsum("hij,jhd->ihd", p, v[keys])

        return map_sequences(compute_attention, torch.zeros_like(q), q_offsets, kv_offsets)

    return reference


@helion.kernel
def all_heads(q, k, v, q_offsets, kv_offsets, scale: float):
    heads, head_dim = hl.specialize(q.size(1)), hl.specialize(q.size(2))
    out = torch.zeros_like(q)
    for b in hl.grid(q_offsets.size(0) - 1):
        for tq in hl.tile(q_offsets[b], q_offsets[b + 1]):
            q_tile = q[tq, :, :].transpose(0, 1)
            acc = hl.zeros([heads, tq, head_dim], dtype=torch.float32)
            for tk in hl.tile(kv_offsets[b], kv_offsets[b + 1]):
                s = torch.bmm(q_tile, k[tk, :, :].permute(1, 2, 0)) * scale
                acc = acc + torch.bmm(torch.exp(s).to(v.dtype), v[tk, :, :].transpose(0, 1))
            out[tq, :, :] = acc.transpose(0, 1).to(out.dtype)
    return out


@helion.kernel
def heads_outside(q, k, v, q_offsets, kv_offsets, scale: float):
    out = torch.zeros_like(q)
    for h in hl.grid(q.size(1)):
        for b in hl.grid(q_offsets.size(0) - 1):
            for tq in hl.tile(q_offsets[b], q_offsets[b + 1]):
                acc = hl.zeros([tq, q.size(2)], dtype=torch.float32)
                for tk in hl.tile(kv_offsets[b], kv_offsets[b + 1]):
                    p = torch.exp(q[tq, h, :] @ k[tk, h, :].T * scale)
                    acc = torch.addmm(acc, p.to(v.dtype), v[tk, h, :])
                out[tq, h, :] = acc.to(out.dtype)
    return out


@helion.kernel
def heads_inside_transposed(q, k, v, q_offsets, kv_offsets, scale: float):
    out = torch.zeros_like(q)
    for b in hl.grid(q_offsets.size(0) - 1):
        for tq in hl.tile(q_offsets[b], q_offsets[b + 1], block_size=16):
            for h in hl.grid(q.size(1)):
                acc = hl.zeros([q.size(2), tq], dtype=torch.float32)
                for tk in hl.tile(kv_offsets[b], kv_offsets[b + 1]):
                    p = torch.exp(hl.dot(k[tk, h, :], q[tq, h, :].T) * scale)
                    acc = hl.dot(v[tk, h, :].T, p.to(v.dtype), acc=acc)
                out[tq, h, :] = acc.T.to(out.dtype)
    return out


@helion.kernel
def online_softmax(q, k, v, q_offsets, kv_offsets, scale: float):
    heads, head_dim = q.size(1), q.size(2)
    out = torch.zeros_like(q)
    for b in hl.grid(q_offsets.size(0) - 1):
        for tq in hl.tile(q_offsets[b], q_offsets[b + 1]):
            scaled_q = (q[tq, :, :] * scale).transpose(0, 1)
            row_max = hl.full([heads, tq], float("-inf"), dtype=torch.float32)
            row_sum = hl.zeros([heads, tq], dtype=torch.float32)
            acc = hl.zeros([heads, tq, head_dim], dtype=torch.float32)
            for tk in hl.tile(kv_offsets[b], kv_offsets[b + 1]):
                s = hl.dot(scaled_q, k[tk, :, :].permute(1, 2, 0), out_dtype=torch.float32)
                new_max = torch.maximum(row_max, s.amax(-1))
                p = torch.exp(s - new_max[:, :, None])
                alpha = torch.exp(row_max - new_max)
                row_sum = row_sum * alpha + p.sum(-1)
                acc = hl.dot(
                    p.to(v.dtype), v[tk, :, :].transpose(0, 1), acc=acc * alpha[:, :, None]
                )
                row_max = new_max
            acc = acc / torch.where(row_sum > 0, row_sum, 1.0)[:, :, None]
            out[tq, :, :] = acc.transpose(0, 1).to(out.dtype)
    return out


ATTENTION = {
    all_heads: make_attention_reference(torch.exp),
    heads_outside: make_attention_reference(torch.exp),
    heads_inside_transposed: make_attention_reference(torch.exp),
    online_softmax: make_attention_reference(lambda s: s.softmax(-1)),
}

"""Causal softmax attention on jagged sequences, with the mask aligned to the bottom right.

Helion's work list can end an inner loop at a bound of the outer tile, but not at a run-time offset
from it. That bound is exact when `q_offsets` equals `kv_offsets`, and conservative when
`kv_offsets <= q_offsets`. Otherwise these kernels are wrong, so `passes.describe_pass` rejects the
inputs.
"""

import helion.language as hl
import torch
from torch import Tensor

from benchmarks.baselines.helion_tpu import softmax, tiles


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    window_limiter: Tensor | None,
    transposed: hl.constexpr,
) -> tuple[Tensor, Tensor]:
    heads, head_dim = hl.specialize(q.size(1)), hl.specialize(q.size(2))
    out = torch.empty_like(q)
    lse = torch.empty([q.size(0), 1, heads], dtype=torch.float32, device=q.device)
    for sequence in hl.grid(q_offsets.size(0) - 1):
        q_begin = q_offsets[sequence]
        q_end = q_offsets[sequence + 1]
        kv_begin = kv_offsets[sequence]
        kv_end = kv_offsets[sequence + 1]
        for outer in hl.tile(q_begin, q_end):
            queries = tiles.prepare_outer_tile(
                q[outer, :, :], transposed, softmax.get_score_scale(head_dim)
            )
            row_max, row_sum = softmax.init_statistics(heads, outer)
            acc = tiles.init_accumulator(heads, outer, head_dim, transposed, window_limiter)
            for inner in hl.tile(kv_begin, min(kv_end, outer.end)):
                if window_limiter is not None:
                    window_limiter[inner, :, :]
                mask = tiles.make_query_outer_mask(
                    outer.index + (kv_end - q_end), inner.index, transposed
                )
                s = tiles.compute_scores(
                    queries, tiles.swap_rows_and_heads(k[inner, :, :]), transposed
                )
                s = torch.where(mask, s, float("-inf"))
                new_row_max = torch.maximum(row_max, s.amax(tiles.get_inner_axis(transposed)))
                p = torch.exp2(s - tiles.expand_outer(new_row_max, transposed))
                alpha = torch.exp2(row_max - new_row_max)
                row_max = new_row_max
                row_sum = row_sum * alpha + p.sum(tiles.get_inner_axis(transposed))
                acc = acc * tiles.expand_outer(alpha, transposed)
                acc = acc + tiles.compute_weighted_sum(
                    p, tiles.swap_rows_and_heads(v[inner, :, :]), transposed
                )
            acc = acc * tiles.expand_outer(row_sum.reciprocal(), transposed)
            out[outer, :, :] = tiles.to_output_tile(acc, out.dtype, transposed)
            lse[outer, :, :] = softmax.compute_lse_tile(row_max, row_sum)
    return out, lse


def backward_dq(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    window_limiter: Tensor | None,
    transposed: hl.constexpr,
) -> tuple[Tensor, Tensor]:
    """Return dq, and `deltas`, the row sums of `grad_out * out` that `backward_dk_dv` reads."""
    heads, head_dim = hl.specialize(q.size(1)), hl.specialize(q.size(2))
    half_dim = hl.specialize(q.size(2) // 2)
    dq = torch.empty_like(q)
    deltas = torch.empty_like(lse)
    for sequence in hl.grid(q_offsets.size(0) - 1):
        q_begin = q_offsets[sequence]
        q_end = q_offsets[sequence + 1]
        kv_begin = kv_offsets[sequence]
        kv_end = kv_offsets[sequence + 1]
        for outer in hl.tile(q_begin, q_end):
            # With grouping 2, a sum over all of head_dim makes Helion emit an undefined name.
            low = grad_out[outer, :, :half_dim].float() * out[outer, :, :half_dim].float()
            high = grad_out[outer, :, half_dim:].float() * out[outer, :, half_dim:].float()
            delta_tile = (low + high).sum(2).unsqueeze(1)
            deltas[outer, :, :] = delta_tile
            delta = tiles.expand_outer(softmax.to_head_major(delta_tile), transposed)
            log2_lse = tiles.expand_outer(softmax.to_log2_lse(lse[outer, :, :]), transposed)
            queries = tiles.prepare_outer_tile(
                q[outer, :, :], transposed, softmax.get_score_scale(head_dim)
            )
            grad_out_tile = tiles.prepare_outer_tile(grad_out[outer, :, :], transposed)
            acc = tiles.init_accumulator(heads, outer, head_dim, transposed, window_limiter)
            for inner in hl.tile(kv_begin, min(kv_end, outer.end)):
                if window_limiter is not None:
                    window_limiter[inner, :, :]
                mask = tiles.make_query_outer_mask(
                    outer.index + (kv_end - q_end), inner.index, transposed
                )
                keys = tiles.swap_rows_and_heads(k[inner, :, :])
                p = softmax.compute_weights(
                    tiles.compute_scores(queries, keys, transposed), log2_lse, mask
                )
                dp = tiles.compute_scores(
                    grad_out_tile, tiles.swap_rows_and_heads(v[inner, :, :]), transposed
                )
                acc = acc + tiles.compute_weighted_sum(p * (dp - delta), keys, transposed)
            dq[outer, :, :] = tiles.to_output_tile(
                acc, dq.dtype, transposed, softmax.get_gradient_scale(head_dim)
            )
    return dq, deltas


def backward_dk_dv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grad_out: Tensor,
    lse: Tensor,
    deltas: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    window_limiter: Tensor | None,
    transposed: hl.constexpr,
) -> tuple[Tensor, Tensor]:
    """Return dk and dv. The outer loop is over key tiles, and the inner loop over query tiles."""
    heads, head_dim = hl.specialize(q.size(1)), hl.specialize(q.size(2))
    dk = torch.empty_like(k)
    dv = torch.empty_like(v)
    for sequence in hl.grid(q_offsets.size(0) - 1):
        q_begin = q_offsets[sequence]
        q_end = q_offsets[sequence + 1]
        kv_begin = kv_offsets[sequence]
        kv_end = kv_offsets[sequence + 1]
        for outer in hl.tile(kv_begin, kv_end):
            keys = tiles.prepare_outer_tile(
                k[outer, :, :], transposed, softmax.get_score_scale(head_dim)
            )
            values = tiles.prepare_outer_tile(v[outer, :, :], transposed)
            dk_acc = tiles.init_accumulator(heads, outer, head_dim, transposed, window_limiter)
            dv_acc = tiles.init_accumulator(heads, outer, head_dim, transposed, window_limiter)
            for inner in hl.tile(max(q_begin, outer.begin), q_end):
                if window_limiter is not None:
                    window_limiter[inner, :, :]
                mask = tiles.make_key_outer_mask(
                    inner.index + (kv_end - q_end), outer.index, transposed
                )
                queries = tiles.swap_rows_and_heads(q[inner, :, :])
                grad_out_tile = tiles.swap_rows_and_heads(grad_out[inner, :, :])
                log2_lse = tiles.expand_inner(softmax.to_log2_lse(lse[inner, :, :]), transposed)
                delta = tiles.expand_inner(softmax.to_head_major(deltas[inner, :, :]), transposed)
                p = softmax.compute_weights(
                    tiles.compute_scores(keys, queries, transposed), log2_lse, mask
                )
                ds = p * (tiles.compute_scores(values, grad_out_tile, transposed) - delta)
                dk_acc = dk_acc + tiles.compute_weighted_sum(ds, queries, transposed)
                dv_acc = dv_acc + tiles.compute_weighted_sum(p, grad_out_tile, transposed)
            dk[outer, :, :] = tiles.to_output_tile(
                dk_acc, dk.dtype, transposed, softmax.get_gradient_scale(head_dim)
            )
            dv[outer, :, :] = tiles.to_output_tile(dv_acc, dv.dtype, transposed)
    return dk, dv

"""Jagged GDPA, with no mask, on `[tokens, heads, head_dim]` tensors.

`tiles` explains `transposed`, and `launch._make_window_limiter` explains `window_limiter`.
"""

import helion.language as hl
import torch
from torch import Tensor

from benchmarks.baselines.helion_tpu import tiles
from benchmarks.baselines.helion_tpu.activations import (
    compute_weights,
    compute_weights_and_ds,
    get_gradient_scale,
    get_result_scale,
    get_score_scale,
)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    window_limiter: Tensor | None,
    activation: hl.constexpr,
    transposed: hl.constexpr,
) -> Tensor:
    heads, head_dim = hl.specialize(q.size(1)), hl.specialize(q.size(2))
    out = torch.empty_like(q)
    for sequence in hl.grid(q_offsets.size(0) - 1):
        q_begin = q_offsets[sequence]
        q_end = q_offsets[sequence + 1]
        kv_begin = kv_offsets[sequence]
        kv_end = kv_offsets[sequence + 1]
        for outer in hl.tile(q_begin, q_end):
            queries = tiles.prepare_outer_tile(
                q[outer, :, :], transposed, get_score_scale(activation)
            )
            acc = tiles.init_accumulator(heads, outer, head_dim, transposed, window_limiter)
            for inner in hl.tile(kv_begin, kv_end):
                if window_limiter is not None:
                    window_limiter[inner, :, :]
                s = tiles.compute_scores(
                    queries, tiles.swap_rows_and_heads(k[inner, :, :]), transposed
                )
                p = compute_weights(activation, s, None)
                acc = acc + tiles.compute_weighted_sum(
                    p, tiles.swap_rows_and_heads(v[inner, :, :]), transposed
                )
            out[outer, :, :] = tiles.to_output_tile(
                acc, out.dtype, transposed, get_result_scale(activation)
            )
    return out


def backward_dq(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grad_out: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    window_limiter: Tensor | None,
    activation: hl.constexpr,
    transposed: hl.constexpr,
) -> Tensor:
    """Return dq. The outer loop is over query tiles, and the inner loop over key tiles."""
    heads, head_dim = hl.specialize(q.size(1)), hl.specialize(q.size(2))
    dq = torch.empty_like(q)
    for sequence in hl.grid(q_offsets.size(0) - 1):
        q_begin = q_offsets[sequence]
        q_end = q_offsets[sequence + 1]
        kv_begin = kv_offsets[sequence]
        kv_end = kv_offsets[sequence + 1]
        for outer in hl.tile(q_begin, q_end):
            queries = tiles.prepare_outer_tile(
                q[outer, :, :], transposed, get_score_scale(activation)
            )
            grad_out_tile = tiles.prepare_outer_tile(grad_out[outer, :, :], transposed)
            acc = tiles.init_accumulator(heads, outer, head_dim, transposed, window_limiter)
            for inner in hl.tile(kv_begin, kv_end):
                if window_limiter is not None:
                    window_limiter[inner, :, :]
                keys = tiles.swap_rows_and_heads(k[inner, :, :])
                dp = tiles.compute_scores(
                    grad_out_tile, tiles.swap_rows_and_heads(v[inner, :, :]), transposed
                )
                _, ds = compute_weights_and_ds(
                    activation, tiles.compute_scores(queries, keys, transposed), dp, None
                )
                acc = acc + tiles.compute_weighted_sum(ds, keys, transposed)
            dq[outer, :, :] = tiles.to_output_tile(
                acc, dq.dtype, transposed, get_gradient_scale(activation)
            )
    return dq


def backward_dk_dv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grad_out: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    window_limiter: Tensor | None,
    activation: hl.constexpr,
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
            keys = tiles.prepare_outer_tile(k[outer, :, :], transposed, get_score_scale(activation))
            values = tiles.prepare_outer_tile(v[outer, :, :], transposed)
            dk_acc = tiles.init_accumulator(heads, outer, head_dim, transposed, window_limiter)
            dv_acc = tiles.init_accumulator(heads, outer, head_dim, transposed, window_limiter)
            for inner in hl.tile(q_begin, q_end):
                if window_limiter is not None:
                    window_limiter[inner, :, :]
                queries = tiles.swap_rows_and_heads(q[inner, :, :])
                grad_out_tile = tiles.swap_rows_and_heads(grad_out[inner, :, :])
                dp = tiles.compute_scores(values, grad_out_tile, transposed)
                p, ds = compute_weights_and_ds(
                    activation, tiles.compute_scores(keys, queries, transposed), dp, None
                )
                dk_acc = dk_acc + tiles.compute_weighted_sum(ds, queries, transposed)
                dv_acc = dv_acc + tiles.compute_weighted_sum(p, grad_out_tile, transposed)
            dk[outer, :, :] = tiles.to_output_tile(
                dk_acc, dk.dtype, transposed, get_gradient_scale(activation)
            )
            dv[outer, :, :] = tiles.to_output_tile(
                dv_acc, dv.dtype, transposed, get_result_scale(activation)
            )
    return dk, dv

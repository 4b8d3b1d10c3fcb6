"""Self-attention for batches in which every sequence fits in one tile, with no inner loop.

Keys are then prefetched with the queries, one work item ahead, and one kernel computes all three
gradients. `block` sets the tile size, which need not be a power of two. If it is None, the config
sets it.
"""

import helion.language as hl
import torch
from torch import Tensor

from benchmarks.baselines.helion_tpu import softmax, tiles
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
    activation: hl.constexpr,
    causal: hl.constexpr,
    block: hl.constexpr,
    transposed: hl.constexpr,
) -> Tensor:
    out = torch.empty_like(q)
    for sequence in hl.grid(q_offsets.size(0) - 1):
        begin = q_offsets[sequence]
        end = q_offsets[sequence + 1]
        for rows in hl.tile(begin, end, block_size=block):
            mask = (
                tiles.make_query_outer_mask(rows.index, rows.index, transposed) if causal else None
            )
            queries = tiles.prepare_outer_tile(
                q[rows, :, :], transposed, get_score_scale(activation)
            )
            s = tiles.compute_scores(queries, tiles.swap_rows_and_heads(k[rows, :, :]), transposed)
            acc = tiles.compute_weighted_sum(
                compute_weights(activation, s, mask),
                tiles.swap_rows_and_heads(v[rows, :, :]),
                transposed,
            )
            out[rows, :, :] = tiles.to_output_tile(
                acc, out.dtype, transposed, get_result_scale(activation)
            )
    return out


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grad_out: Tensor,
    q_offsets: Tensor,
    activation: hl.constexpr,
    causal: hl.constexpr,
    block: hl.constexpr,
    transposed: hl.constexpr,
) -> tuple[Tensor, Tensor, Tensor]:
    dq = torch.empty_like(q)
    dk = torch.empty_like(k)
    dv = torch.empty_like(v)
    for sequence in hl.grid(q_offsets.size(0) - 1):
        begin = q_offsets[sequence]
        end = q_offsets[sequence + 1]
        for rows in hl.tile(begin, end, block_size=block):
            mask = tiles.make_key_outer_mask(rows.index, rows.index, transposed) if causal else None
            queries = tiles.swap_rows_and_heads(q[rows, :, :])
            grad_out_tile = tiles.swap_rows_and_heads(grad_out[rows, :, :])
            keys = tiles.prepare_outer_tile(k[rows, :, :], transposed, get_score_scale(activation))
            dp = tiles.compute_scores(
                tiles.prepare_outer_tile(v[rows, :, :], transposed), grad_out_tile, transposed
            )
            p, ds = compute_weights_and_ds(
                activation, tiles.compute_scores(keys, queries, transposed), dp, mask
            )
            dq_acc, dk_acc, dv_acc = _compute_gradients(
                p, ds, queries, keys, grad_out_tile, transposed
            )
            dq[rows, :, :] = tiles.to_output_tile(
                dq_acc, dq.dtype, transposed, get_result_scale(activation)
            )
            dk[rows, :, :] = tiles.to_output_tile(
                dk_acc, dk.dtype, transposed, get_gradient_scale(activation)
            )
            dv[rows, :, :] = tiles.to_output_tile(
                dv_acc, dv.dtype, transposed, get_result_scale(activation)
            )
    return dq, dk, dv


def softmax_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    block: hl.constexpr,
    transposed: hl.constexpr,
) -> tuple[Tensor, Tensor]:
    heads, head_dim = hl.specialize(q.size(1)), hl.specialize(q.size(2))
    out = torch.empty_like(q)
    lse = torch.empty([q.size(0), 1, heads], dtype=torch.float32, device=q.device)
    for sequence in hl.grid(q_offsets.size(0) - 1):
        begin = q_offsets[sequence]
        end = q_offsets[sequence + 1]
        for rows in hl.tile(begin, end, block_size=block):
            mask = tiles.make_query_outer_mask(rows.index, rows.index, transposed)
            queries = tiles.prepare_outer_tile(
                q[rows, :, :], transposed, softmax.get_score_scale(head_dim)
            )
            s = tiles.compute_scores(queries, tiles.swap_rows_and_heads(k[rows, :, :]), transposed)
            p, row_max, row_sum = softmax.compute_unnormalized_softmax(
                s, mask, tiles.get_inner_axis(transposed)
            )
            acc = tiles.compute_weighted_sum(
                p, tiles.swap_rows_and_heads(v[rows, :, :]), transposed
            )
            acc = acc * tiles.expand_outer(row_sum.reciprocal(), transposed)
            out[rows, :, :] = tiles.to_output_tile(acc, out.dtype, transposed)
            lse[rows, :, :] = softmax.compute_lse_tile(row_max, row_sum)
    return out, lse


def softmax_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grad_out: Tensor,
    lse: Tensor,
    q_offsets: Tensor,
    block: hl.constexpr,
    transposed: hl.constexpr,
) -> tuple[Tensor, Tensor, Tensor]:
    head_dim = hl.specialize(q.size(2))
    dq = torch.empty_like(q)
    dk = torch.empty_like(k)
    dv = torch.empty_like(v)
    for sequence in hl.grid(q_offsets.size(0) - 1):
        begin = q_offsets[sequence]
        end = q_offsets[sequence + 1]
        for rows in hl.tile(begin, end, block_size=block):
            mask = tiles.make_key_outer_mask(rows.index, rows.index, transposed)
            queries = tiles.swap_rows_and_heads(q[rows, :, :])
            grad_out_tile = tiles.swap_rows_and_heads(grad_out[rows, :, :])
            keys = tiles.prepare_outer_tile(
                k[rows, :, :], transposed, softmax.get_score_scale(head_dim)
            )
            log2_lse = tiles.expand_inner(softmax.to_log2_lse(lse[rows, :, :]), transposed)
            p = softmax.compute_weights(
                tiles.compute_scores(keys, queries, transposed), log2_lse, mask
            )
            dp = tiles.compute_scores(
                tiles.prepare_outer_tile(v[rows, :, :], transposed), grad_out_tile, transposed
            )
            # The tile holds every key, so delta can be computed without reading `out`.
            delta = (p * dp).sum(tiles.get_inner_axis(not transposed))
            ds = p * (dp - tiles.expand_inner(delta, transposed))
            dq_acc, dk_acc, dv_acc = _compute_gradients(
                p, ds, queries, keys, grad_out_tile, transposed
            )
            dq[rows, :, :] = tiles.to_output_tile(dq_acc, dq.dtype, transposed, softmax.get_ln2())
            dk[rows, :, :] = tiles.to_output_tile(
                dk_acc, dk.dtype, transposed, softmax.get_gradient_scale(head_dim)
            )
            dv[rows, :, :] = tiles.to_output_tile(dv_acc, dv.dtype, transposed)
    return dq, dk, dv


def _compute_gradients(
    p: Tensor,
    ds: Tensor,
    queries: Tensor,
    scaled_keys: Tensor,
    grad_out_tile: Tensor,
    transposed: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return dq, dk and dv, with keys as the outer tile. Only dq includes the keys' scale."""
    ds = ds.to(queries.dtype)
    keys = scaled_keys.transpose(1, 2) if transposed else scaled_keys
    return (
        tiles.compute_weighted_sum(ds.transpose(1, 2), keys, transposed),
        tiles.compute_weighted_sum(ds, queries, transposed),
        tiles.compute_weighted_sum(p, grad_out_tile, transposed),
    )

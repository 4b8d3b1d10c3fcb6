"""Jagged attention in the form that is fastest on stock Helion's Triton backend.

Helion makes programs only of the outermost loop, and skips no masked tile. So this form has a grid
over the query tiles of the longest sequence, and ends its key loop at the causal bound.
"""

import helion.language as hl
import torch
from torch import Tensor

from benchmarks.baselines.helion_tpu import activations
from helion_pallas.examples.online_softmax import LOG2E, apply_mask


def _make_mask(last_keys: Tensor, keys: Tensor, is_causal: bool) -> Tensor | None:
    return keys.unsqueeze(0) <= last_keys.unsqueeze(1) if is_causal else None


def attend_on_padded_grid(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    max_q_len: hl.constexpr,
    activation: hl.constexpr,
    is_causal: hl.constexpr,
) -> Tensor:
    """Compute attention on a padded grid. `activation` is "softmax" or a key of `ACTIVATIONS`."""
    out = torch.empty_like(q)
    head_dim = hl.specialize(q.size(2))
    for tq, th, tb in hl.tile(
        [max_q_len, q.size(1), q_offsets.size(0) - 1], block_size=[None, 1, 1]
    ):
        b, h = tb.begin, th.begin
        q_begin, kv_begin = q_offsets[b], kv_offsets[b]
        q_len, kv_len = q_offsets[b + 1] - q_begin, kv_offsets[b + 1] - kv_begin
        if tq.begin < q_len:
            q_rows, is_query = tq.index + q_begin, (tq.index < q_len)[:, None]
            q_tile = hl.load(q, [q_rows, h, slice(None)], extra_mask=is_query)
            row_max = hl.full([tq], -1e30, dtype=torch.float32)
            row_sum = hl.zeros([tq], dtype=torch.float32)
            acc = hl.zeros([tq, head_dim], dtype=torch.float32)
            key_count = kv_len
            if is_causal:
                key_count = torch.minimum(kv_len, kv_len - q_len + tq.begin + tq.block_size)
            for tk in hl.tile(kv_begin, kv_begin + key_count):
                s = hl.dot(q_tile, k[tk, h, :].T, out_dtype=torch.float32)
                mask = _make_mask(tq.index + (kv_begin + kv_len - q_len), tk.index, is_causal)
                if activation == "softmax":
                    s = apply_mask(s * (LOG2E * head_dim**-0.5), mask, float("-inf"))
                    new_max = torch.maximum(row_max, s.amax(1))
                    alpha, p = torch.exp2(row_max - new_max), torch.exp2(s - new_max[:, None])
                    row_max, row_sum = new_max, row_sum * alpha + p.sum(1)
                    acc = acc * alpha[:, None]
                else:
                    s = s * activations.get_score_scale(activation)
                    p = activations.compute_weights(activation, s, mask)
                acc = hl.dot(p.to(v.dtype), v[tk, h, :], acc=acc)
            if activation == "softmax":
                result = acc / torch.where(row_sum > 0, row_sum, 1.0)[:, None]
            else:
                result = acc * activations.get_result_scale(activation)
            hl.store(out, [q_rows, h, slice(None)], result.to(out.dtype), extra_mask=is_query)
    return out

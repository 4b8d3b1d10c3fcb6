"""HSTU's attention with a softmax in place of SiLU, for `hstu_mha(..., num_softmax_heads=heads)`.

The shapes are those of `hstu_attention.py`, and the gradients are derived.
"""

import helion
import helion.language as hl
import torch
from torch import Tensor

from helion_pallas.examples import dropout
from helion_pallas.examples import online_softmax as softmax
from helion_pallas.examples.hstu_mask import load_target_count, make_attention_mask


@helion.kernel(static_shapes=True)
def hstu_softmax_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    num_targets: Tensor | None,
    alpha: float,
    causal: hl.constexpr,
    window: hl.constexpr,
    context_length: hl.constexpr,
    full_attention_length: hl.constexpr,
    seed: Tensor | None,
    dropout_pr: hl.constexpr,
) -> Tensor:
    """Return `softmax(alpha * q @ k.T) @ v` under HSTU's mask. `alpha` is positive."""
    out = torch.zeros_like(v)
    for b, h in hl.grid([seq_offsets.size(0) - 1, q.size(1)]):
        logit_scale = softmax.get_logit_scale(alpha, None)
        begin, end = seq_offsets[b], seq_offsets[b + 1]
        targets_begin = end - begin - load_target_count(b, num_targets)
        for tq in hl.tile(begin, end):
            row_max, row_sum, acc = softmax.make_initial_state(tq, v.size(2))
            for tk in hl.tile(begin, end):
                i, j = (tq.index - begin)[:, None], (tk.index - begin)[None, :]
                mask = make_attention_mask(
                    i, j, targets_begin, causal, window, context_length, full_attention_length
                )
                s = hl.dot(q[tq, h, :], k[tk, h, :].T, out_dtype=torch.float32)
                s = torch.where(mask, s, float("-inf"))
                counters = dropout.get_counters(tq.index, tk.index, h, q.size(1))
                keep = dropout.compute_keep_factors(counters, seed, dropout_pr)
                row_max, row_sum, acc = softmax.update_softmax(
                    row_max, row_sum, acc, s, v[tk, h, :], logit_scale, keep
                )
            out_tile, _ = softmax.normalize_output(row_max, row_sum, acc, logit_scale)
            out[tq, h, :] = out_tile.to(out.dtype)
    return out

"""Online softmax over tiles of keys, shared by the attention kernels.

The state of each query row follows the FlashAttention papers:

    row_max  [queries], float32; the largest score so far (m_i)
    row_sum  [queries], float32; the sum of p = exp(logit_scale * (score - row_max)) (l_i)
    acc      [queries, value head_dim], float32; the sum of p * value

A logit is `logit_scale * score`, and a masked score is -inf. The scale is applied after `row_max`
is subtracted, so the largest score has p = 1 exactly, at any magnitude. Applied before, it could
overflow, or be fused with the subtraction and leave its rounding error in the exponent.
"""

import math
from typing import Any

import helion.language as hl
import torch
from torch import Tensor

# The initial `row_max`. It is finite, so a fully masked tile leaves the state unchanged, with no
# -inf minus -inf. That property also lets the compiler skip such tiles.
FLOAT32_MIN = torch.finfo(torch.float32).min
FLOAT32_TINY = torch.finfo(torch.float32).tiny
LOG2E = math.log2(math.e)


def apply_softcap(qk: Tensor, scale: float, softcap: float | None) -> Tensor:
    """Return the scores of the float32 products `qk`: `tanh(scale * qk / softcap)`, or `qk`."""
    if softcap:
        return torch.tanh(qk * (scale / softcap))
    return qk


def get_logit_scale(scale: float, softcap: float | None) -> Tensor:
    """Return the float32 scalar that turns the scores of `apply_softcap` into logits.

    `scale` must be positive. `arguments.fold_scale_sign` makes it so.
    """
    # The lower bound proves to the compiler that -inf stays -inf, so it can skip masked tiles.
    return hl.full([], softcap or scale, dtype=torch.float32).clamp(min=FLOAT32_TINY)


def apply_mask(x: Tensor, mask: Tensor | None, fill_value: float) -> Tensor:
    """Return `x` with `fill_value` where the boolean `mask` is False. None masks nothing."""
    return x if mask is None else torch.where(mask, x, fill_value)


def compute_scaled_exp(x: Tensor, logit_scale: Tensor) -> Tensor:
    """Return `exp(logit_scale * x)`, by the base-2 exponential that the hardware has."""
    return torch.exp2(x * (logit_scale * LOG2E))


def make_initial_state(tq: hl.Tile, head_dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return `row_max`, `row_sum` and a `[tq, head_dim]` accumulator, before the first key."""
    row_max = hl.full([tq], FLOAT32_MIN, dtype=torch.float32)
    row_sum = hl.zeros([tq], dtype=torch.float32)
    return row_max, row_sum, hl.zeros([tq, head_dim], dtype=torch.float32)


def update_statistics(
    row_max: Tensor, row_sum: Tensor, scores: Tensor, logit_scale: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Add a tile of `[queries, keys]` scores to `row_max` and `row_sum`.

    Returns their new values, the `[queries]` factor `alpha` that rescales earlier sums, and the
    `[queries, keys]` unnormalized probabilities `p`.
    """
    # Helion's Triton backend takes `x[:, None]` in a kernel, but not in a function that it calls.
    new_row_max = torch.maximum(row_max, scores.amax(1))
    alpha = compute_scaled_exp(row_max - new_row_max, logit_scale)
    p = compute_scaled_exp(scores - new_row_max.unsqueeze(1), logit_scale)
    return new_row_max, row_sum * alpha + p.sum(1), alpha, p


def update_softmax(
    row_max: Tensor,
    row_sum: Tensor,
    acc: Tensor,
    scores: Tensor,
    v: Tensor,
    logit_scale: Tensor,
    keep: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the state after `[queries, keys]` scores and their `[keys, head_dim]` values `v`.

    `keep` has the `[queries, keys]` factors of dropout, which apply only to the weights of `v`.
    """
    row_max, row_sum, alpha, p = update_statistics(row_max, row_sum, scores, logit_scale)
    if keep is not None:
        p = p * keep
    acc = hl.dot(p.to(v.dtype), v, acc=acc * alpha.unsqueeze(1))
    return row_max, row_sum, acc


def load_sink(sinks: Tensor | None, h: Any) -> Tensor | None:
    """Return the float32 sink logit of head `h`, or None if there are no `sinks`."""
    return None if sinks is None else hl.load(sinks, [h]).float()


def broadcast_sinks(sinks: Tensor | None, query_count: int) -> Tensor | None:
    """Return the `[heads]` sinks as `[query_count, heads]`, or None.

    The compiler packs heads into the rows of one matmul only if every value that depends on the
    head is also indexed by the query row.
    """
    return None if sinks is None else sinks.expand(query_count, -1)


def load_row_sinks(sinks: Tensor | None, tq: hl.Tile, h: Any) -> Tensor | None:
    """Return the float32 `[tq]` logits of head `h` from the result of `broadcast_sinks`."""
    return None if sinks is None else hl.load(sinks, [tq, h]).float()


def compute_normalizer(
    row_max: Tensor, row_sum: Tensor, logit_scale: Tensor, sink: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the factor that normalizes `p`, and the natural log-sum-exp, both `[queries]`.

    `sink` is the float32 logit of one more key, whose value is zero. A row with no unmasked key
    has a log-sum-exp of -inf, or of `sink`.
    """
    max_logit = row_max * logit_scale
    if sink is None:
        return 1 / torch.where(row_sum > 0, row_sum, 1.0), max_logit + torch.log(row_sum)
    max_logit = torch.where(row_sum > 0, max_logit, FLOAT32_MIN)
    new_max_logit = torch.maximum(max_logit, sink)
    alpha = torch.exp(max_logit - new_max_logit)
    row_sum = row_sum * alpha + torch.exp(sink - new_max_logit)
    return alpha / torch.where(row_sum > 0, row_sum, 1.0), new_max_logit + torch.log(row_sum)


def normalize_output(
    row_max: Tensor, row_sum: Tensor, acc: Tensor, logit_scale: Tensor, sink: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the `[queries, head_dim]` output and its `[queries]` natural log-sum-exp.

    The output of a row with no unmasked key is zero.
    """
    normalizer, lse = compute_normalizer(row_max, row_sum, logit_scale, sink)
    return acc * normalizer.unsqueeze(1), lse


def store_statistics(
    statistics: Tensor, rows: Any, h: Any, delta: Tensor, row_max: Tensor, normalizer: Tensor
) -> None:
    """Store `delta`, `row_max` and `normalizer` of head `h` in `statistics[tokens, 3 * heads]`."""
    hl.store(statistics, [rows, 3 * h], delta)
    hl.store(statistics, [rows, 3 * h + 1], row_max)
    hl.store(statistics, [rows, 3 * h + 2], normalizer)


def load_statistics(statistics: Tensor, rows: Any, h: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `delta`, `row_max` and `normalizer` that `store_statistics` stored."""
    delta, row_max = hl.load(statistics, [rows, 3 * h]), hl.load(statistics, [rows, 3 * h + 1])
    return delta, row_max, hl.load(statistics, [rows, 3 * h + 2])


def recompute_probabilities(
    scores: Tensor, row_max: Tensor, normalizer: Tensor, logit_scale: Tensor
) -> Tensor:
    """Return the softmax of transposed `[keys, queries]` scores, from `[queries]` statistics."""
    # A transposed matmul may round a score to above `row_max`, where the exponential can overflow.
    shifted_scores = (scores - row_max.unsqueeze(0)).clamp(max=0.0)
    return compute_scaled_exp(shifted_scores, logit_scale) * normalizer.unsqueeze(0)


def compute_logit_grad(
    p: Tensor, dp: Tensor, delta: Tensor, scores: Tensor, softcap: float | None, mask: Tensor | None
) -> Tensor:
    """Return `ds`, the gradient of `scale * qk`, which is zero where `mask` is False.

    `dp` is the gradient of the probabilities `p`, and `scores` is the result of `apply_softcap`.
    All three have one shape. `delta`, each query's `sum(grad_out * out)`, broadcasts to it.
    """
    ds = p * (dp - delta)
    if softcap:
        ds = ds * (1 - scores * scores)
    return apply_mask(ds, mask, 0.0)


def append_sink_gradient(
    gradients: tuple[Tensor, ...], sinks: Tensor | None, lse: Tensor, deltas: Tensor
) -> tuple[Tensor, ...]:
    """Return `gradients`, followed by the `[heads]` gradient of `sinks` unless that is None.

    `lse` is `[heads, tokens]`, and `deltas` is `[tokens, heads]`.
    """
    if sinks is None:
        return gradients
    # Rows outside every sequence have a delta of 0, and a sink of -inf has a weight of 0.
    contributes = (deltas != 0) & (float("-inf") < lse.T)
    row_gradients = torch.where(contributes, torch.exp(sinks - lse.T) * deltas, 0.0)
    return *gradients, (-row_gradients.sum(0)).to(sinks.dtype)


def reference(logits: Tensor, mask: Tensor, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the softmax and log-sum-exp of `[..., heads, queries, keys]` logits, in plain torch.

    `mask` is False where a pair is masked, and `sinks` is `[heads]`. A row with no unmasked key
    has probabilities of zero.
    """
    sink = torch.tensor(-torch.inf) if sinks is None else sinks[:, None, None]
    sink = sink.to(logits.dtype).expand(*logits.shape[:-1], 1)
    logits = torch.cat([logits.masked_fill(~mask, -torch.inf), sink], -1)
    is_empty = (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(is_empty, 0)  # Prevents NaN gradients.
    lse = logits.to(torch.promote_types(logits.dtype, torch.float32)).logsumexp(-1, keepdim=True)
    p = logits.softmax(-1).masked_fill(is_empty, 0)
    return p[..., :-1], lse.masked_fill(is_empty, -torch.inf)[..., 0]

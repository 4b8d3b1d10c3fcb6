"""FlashAttention's window mask and ALiBi bias, shared by its training and KV cache kernels."""

from typing import Any

import helion.language as hl
from torch import Tensor

from helion_pallas.examples import online_softmax as softmax


def make_attention_mask(
    relative_position: Tensor, window_left: int | None, window_right: int | None
) -> Tensor | None:
    """Return True where a key is inside its query's window, or None if there is no window.

    `relative_position` is the key's position minus the query's. The window includes both of its
    bounds, and a bound of None is unlimited.
    """
    if window_left is None:
        return None if window_right is None else relative_position <= window_right
    if window_right is None:
        return relative_position >= -window_left
    return (relative_position >= -window_left) & (relative_position <= window_right)


def add_alibi_bias(
    scores: Tensor,
    alibi_slopes: Tensor | None,
    b: Any,
    h: Any,
    relative_position: Tensor,
    logit_scale: Tensor,
) -> Tensor:
    """Return `scores` with the ALiBi bias of sequence `b` and head `h`, if there are slopes."""
    if alibi_slopes is None:
        return scores
    slope = hl.load(alibi_slopes, [b % alibi_slopes.size(0), h]).float() / logit_scale
    # An infinite slope would give NaN at a distance of 0.
    return scores - slope.clamp(max=-softmax.FLOAT32_MIN) * relative_position.abs()

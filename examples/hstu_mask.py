"""HSTU's mask, shared by its SiLU and softmax kernels.

A sequence is context, then history, then targets.
"""

import helion.language as hl
import torch
from torch import Tensor


def compute_rank(position: Tensor, target_rank: Tensor, context_length: int) -> Tensor:
    """Return the rank of each `position`, in which the mask measures distances.

    All context tokens have rank 0, and all targets have `target_rank`.
    """
    if context_length:
        position = (position - (context_length - 1)).clamp(min=0)
    return torch.minimum(position, target_rank)


def make_attention_mask(
    i: Tensor,
    j: Tensor,
    targets_begin: Tensor,
    causal: bool,
    window: int,
    context_length: int,
    full_attention_length: int,
) -> Tensor:
    """Return True where the query at position `i` attends to the key at position `j`.

    A `window` of 0 is unlimited. It does not apply to the targets or to the last
    `full_attention_length` history tokens, unless that length is 0.
    """
    target_rank = targets_begin - max(context_length - 1, 0)
    q_rank = compute_rank(i, target_rank, context_length)
    k_rank = compute_rank(j, target_rank, context_length)
    distance = q_rank - k_rank if causal else (q_rank - k_rank).abs()
    mask = (distance > 0) | (i == j)
    if window:
        is_in_window = distance <= window
        if full_attention_length:
            is_in_window = is_in_window | (q_rank >= target_rank - full_attention_length)
        mask = mask & is_in_window
    if context_length:  # Context tokens attend to everything but the targets.
        mask = mask | ((q_rank == 0) & (k_rank < target_rank))
    return mask


def compute_window_begin(
    i: Tensor, targets_begin: Tensor, window: int, context_length: int
) -> Tensor:
    """Return the position of the first key in the window of query `i`. Earlier keys may be NaN."""
    rank_offset = max(context_length - 1, 0)
    first_rank = compute_rank(i, targets_begin - rank_offset, context_length) - window
    return torch.where(first_rank > 0, first_rank + rank_offset, 0)


def load_target_count(b: int, num_targets: Tensor | None) -> Tensor | int:
    """Return the number of targets in sequence `b`, which is 0 if `num_targets` is None."""
    return 0 if num_targets is None else hl.load(num_targets, [b])

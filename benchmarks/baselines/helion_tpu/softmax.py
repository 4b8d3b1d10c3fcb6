"""Base-2 softmax, and the layout of its row statistics.

In HBM, lse and delta are float32 `[tokens, 1, heads]`. Helion's work list slices only the first
dimension, at arbitrary rows, and a DMA cannot do that to either of the last two dimensions.
"""

import math

import helion.language as hl
import torch
from torch import Tensor

# Finite, so that a fully masked row does not compute `inf - inf`.
_MIN_ROW_MAX = -1e30


def get_ln2() -> float:
    """Return ln 2. Helion would turn a global constant into a run-time argument."""
    return math.log(2)


def get_gradient_scale(head_dim: int) -> float:
    return head_dim**-0.5


def get_score_scale(head_dim: int) -> float:
    return get_gradient_scale(head_dim) / get_ln2()


def init_statistics(heads: int, outer: hl.Tile) -> tuple[Tensor, Tensor]:
    """Return the initial `row_max` and `row_sum`, each `[heads, outer]`.

    `row_sum` starts at 1, so a fully masked row yields 0 / 1. The first unmasked key rescales that
    1 to 0.
    """
    row_max = hl.full([heads, outer], _MIN_ROW_MAX, dtype=torch.float32)
    return row_max, hl.full([heads, outer], 1.0, dtype=torch.float32)


def compute_lse_tile(row_max: Tensor, row_sum: Tensor) -> Tensor:
    """Return the natural log-sum-exp as `[rows, 1, heads]`, with -inf for fully masked rows."""
    lse = torch.where(
        row_max > _MIN_ROW_MAX, (row_max + torch.log2(row_sum)) * get_ln2(), float("-inf")
    )
    return lse.transpose(0, 1).unsqueeze(1)


def to_head_major(tile: Tensor) -> Tensor:
    """Convert statistics from `[rows, 1, heads]` to `[heads, rows]`."""
    return tile.squeeze(1).transpose(0, 1)


def to_log2_lse(lse: Tensor) -> Tensor:
    """Convert a `[rows, 1, heads]` tile of lse to base 2 and to `[heads, rows]`."""
    return to_head_major(lse) * (1 / get_ln2())


def compute_weights(s: Tensor, log2_lse: Tensor, mask: Tensor) -> Tensor:
    """Return the softmax probabilities of base-2 scores `s`, with 0 where `mask` is false."""
    return torch.where(mask, torch.exp2(s - log2_lse), 0.0)


def compute_unnormalized_softmax(
    s: Tensor, mask: Tensor, key_axis: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the unnormalized weights, `row_max` and `row_sum` of scores `s` over all keys."""
    s = torch.where(mask, s, float("-inf"))
    row_max = s.amax(key_axis).clamp(min=_MIN_ROW_MAX)
    p = torch.exp2(s - row_max.unsqueeze(key_axis))
    return p, row_max, p.sum(key_axis)

"""Tile operations that all the baseline kernels share, batched over heads.

A kernel accumulates the results of an *outer* tile while it loops over *inner* tiles. Scores are
`[heads, outer, inner]`, and accumulators are `[heads, outer, head_dim]`. `transposed` swaps the
last two dimensions of both. That avoids matmul results with only 128 columns, which use half of a
256-column MXU, and lays row statistics out along lanes.

Helion builds its work list from a kernel's source text, so loop bounds and array subscripts cannot
move into these functions. For the same reason, each loop bound must be assigned in its own
statement, or Helion builds no work list. So must each output, or Helion also reads it as an input.
"""

import helion.language as hl
import torch
from torch import Tensor


def swap_rows_and_heads(tile: Tensor) -> Tensor:
    """Convert `[rows, heads, head_dim]` to `[heads, rows, head_dim]`, or the reverse."""
    return tile.transpose(0, 1)


def prepare_outer_tile(tile: Tensor, transposed: bool, scale: float = 1) -> Tensor:
    """Lay out `tile` for `compute_scores`. Scaling it is cheaper than scaling the scores."""
    outer = swap_rows_and_heads(tile)
    if scale != 1:
        outer = (outer.float() * scale).to(tile.dtype)
    return outer.transpose(1, 2) if transposed else outer


def to_output_tile(acc: Tensor, dtype: torch.dtype, transposed: bool, scale: float = 1) -> Tensor:
    """Scale accumulator `acc`, and convert it to `[rows, heads, head_dim]` of `dtype`."""
    rows = (acc if scale == 1 else acc * scale).to(dtype)
    return swap_rows_and_heads(rows.transpose(1, 2) if transposed else rows)


def init_accumulator(
    heads: int, outer: hl.Tile, head_dim: int, transposed: bool, window_limiter: Tensor | None
) -> Tensor:
    """Return a float32 accumulator of zeros.

    Helion rejects a `window_limiter` that is never read, so the zero is loaded from it. See
    `launch._make_window_limiter`.
    """
    zero = 0.0 if window_limiter is None else hl.load(window_limiter, [0, 0, 0])
    shape = [heads, head_dim, outer] if transposed else [heads, outer, head_dim]
    return hl.full(shape, zero, dtype=torch.float32)


def compute_scores(outer: Tensor, inner: Tensor, transposed: bool) -> Tensor:
    """Return the float32 dot product of every row of `outer` with every row of `inner`."""
    # With `hl.dot` here, Helion would copy the whole inner array to pad it.
    left, right = (inner, outer) if transposed else (outer, inner.transpose(1, 2))
    return torch.bmm(left, right, torch.float32)


def compute_weighted_sum(weights: Tensor, inner: Tensor, transposed: bool) -> Tensor:
    """Return the float32 sum of the rows of `inner`, weighted by `weights`."""
    weights = weights.to(inner.dtype)
    left, right = (inner.transpose(1, 2), weights) if transposed else (weights, inner)
    return torch.bmm(left, right, torch.float32)


def get_inner_axis(transposed: bool) -> int:
    return -2 if transposed else -1


def expand_outer(values: Tensor, transposed: bool) -> Tensor:
    """Add a unit axis so that `values`, one per outer row, broadcast against scores."""
    return values.unsqueeze(get_inner_axis(transposed))


def expand_inner(values: Tensor, transposed: bool) -> Tensor:
    """Add a unit axis so that `values`, one per inner row, broadcast against scores."""
    return expand_outer(values, not transposed)


def make_query_outer_mask(q_positions: Tensor, k_positions: Tensor, transposed: bool) -> Tensor:
    """Return the causal mask for outer `q_positions` and inner `k_positions`."""
    mask = expand_outer(q_positions, transposed) >= expand_inner(k_positions, transposed)
    return mask.unsqueeze(0)


def make_key_outer_mask(q_positions: Tensor, k_positions: Tensor, transposed: bool) -> Tensor:
    """Return the causal mask for inner `q_positions` and outer `k_positions`."""
    return make_query_outer_mask(q_positions, k_positions, not transposed)

"""Page tables, shared by the serving kernels.

A paged cache is viewed as a flat array of slots, with `page_size` slots in a page. The compiler
recognizes the index arithmetic of `compute_slots`, and moves each page with one DMA.
"""

from collections.abc import Sequence
from typing import Any

import helion.language as hl
import torch
from torch import Tensor


def compute_slots(
    page_table: Tensor,
    sequence: Any,
    positions: Tensor,
    page_size: int,
    page_stride: int | None = None,
) -> Tensor:
    """Return the cache slot of each of `positions` in `sequence`, inside a kernel.

    `page_table` is `[sequences, pages per sequence]`. Consecutive page ids begin `page_stride`
    slots apart, which defaults to `page_size`.
    """
    page_ids = hl.load(page_table, [sequence, positions // page_size])
    return page_ids * (page_size if page_stride is None else page_stride) + positions % page_size


def load_length(lengths: Tensor | None, sequence: Any, max_length: int) -> Any:
    """Return `lengths[sequence]` clamped to `max_length`, or `max_length` if `lengths` is None."""
    if lengths is None:
        return max_length
    return hl.load(lengths, [sequence]).clamp(max=max_length)


def compute_reference_slots(page_ids: Tensor, positions: Tensor, page_size: int) -> Tensor:
    """Return the int64 cache slot of each of `positions`, given one row of a page table."""
    return page_ids[positions // page_size].long() * page_size + positions % page_size


def make_shuffled_page_table(
    lengths: Sequence[int], page_size: int, spare_pages: int = 2
) -> tuple[Tensor, int]:
    """Return a page table for sequences of `lengths`, and the page count of its cache.

    The table is int32 `[sequences, pages per sequence]`, with distinct ids in a seeded random
    order. The cache has `spare_pages` pages that no sequence uses.
    """
    page_counts = torch.tensor([-(-length // page_size) for length in lengths])
    is_used = torch.arange(max(int(page_counts.max()), 1)) < page_counts[:, None]
    page_count = int(page_counts.sum()) + spare_pages
    page_ids = torch.randperm(
        page_count, generator=torch.Generator().manual_seed(0), dtype=torch.int32
    )
    return torch.zeros(is_used.shape, dtype=torch.int32).masked_scatter(
        is_used, page_ids
    ), page_count

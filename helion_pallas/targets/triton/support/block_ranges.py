"""Partition a tile loop into ranges of empty, full and partial blocks."""

import torch
import triton
import triton.language as tl

MASK_BLOCK_SIZE = tl.constexpr(32)


@triton.jit
def count_leading_blocks(
    begin: tl.tensor,
    end: tl.tensor,
    block_size: tl.constexpr,
    predicate: tl.constexpr,
    arguments: tl.tuple,
    expected: tl.constexpr,
) -> tl.tensor:
    """Return the largest count of blocks from `begin` for which `predicate` equals `expected`.

    `predicate` is evaluated on the union of the blocks, in a binary search.
    """
    lower, upper = 0, tl.cdiv(end - begin, block_size)
    middle = 1  # Test the first block first, since the count is usually zero.
    while lower < upper:
        matches = predicate(begin, tl.minimum(begin + middle * block_size, end), *arguments)
        lower = tl.where(matches == expected, middle, lower)
        upper = tl.where(matches == expected, upper, middle - 1)
        middle = (lower + upper + 1) >> 1
    return lower


@triton.jit
def find_next_block_ranges(
    begin: tl.tensor,
    end: tl.tensor,
    size: tl.constexpr,
    is_nonempty: tl.constexpr,
    is_full: tl.constexpr,
    arguments: tl.tuple,
) -> tl.tuple:
    """Skip the empty blocks from `begin`, and return `(full_begin, partial_begin, partial_end)`.

    The blocks from `full_begin` have `size` rows and need no mask. The partial blocks after them
    end before the next empty or full block.
    """
    begin += size * count_leading_blocks(begin, end, size, is_nonempty, arguments, False)
    aligned_end = end - (end - begin) % size
    full_count = count_leading_blocks(begin, aligned_end, size, is_full, arguments, True)
    partial_begin = begin + size * full_count
    partial_end, is_partial = partial_begin, partial_begin < end
    while is_partial:
        block_end = tl.minimum(partial_end + size, end)
        needs_mask = (partial_end >= aligned_end) | ~is_full(partial_end, block_end, *arguments)
        is_partial = is_nonempty(partial_end, block_end, *arguments) & needs_mask
        partial_end = tl.where(is_partial, block_end, partial_end)
        is_partial &= partial_end < end
    return begin, partial_begin, partial_end


def build_summed_area_table(mask: torch.Tensor) -> torch.Tensor:
    """Return two summed-area tables: of mask blocks with a true element, and with a false one."""
    size = MASK_BLOCK_SIZE.value
    padding = 0, -mask.shape[1] % size, 0, -mask.shape[0] % size
    blocks = torch.nn.functional.pad(torch.stack([mask, ~mask]), padding)
    blocks = blocks.unflatten(2, (-1, size)).any(3).unflatten(1, (-1, size)).any(2)
    counts = blocks.cumsum(1, dtype=torch.int32).cumsum(2, dtype=torch.int32)
    return torch.nn.functional.pad(counts, (1, 0, 1, 0))


@triton.jit
def query_block_mask(
    table: tl.tuple, rows: tl.tuple, columns: tl.tuple, full: tl.constexpr
) -> tl.tensor:
    """Return whether any mask element in `rows` by `columns` may be true.

    If `full`, return whether all of them are known to be true.
    """
    counts = table.pointer + table.strides[0] * full
    top = counts + rows[0] // MASK_BLOCK_SIZE * table.strides[1]
    bottom = counts + tl.cdiv(rows[1], MASK_BLOCK_SIZE) * table.strides[1]
    left, right = columns[0] // MASK_BLOCK_SIZE, tl.cdiv(columns[1], MASK_BLOCK_SIZE)
    count = tl.load(bottom + right) - tl.load(bottom + left)
    count -= tl.load(top + right) - tl.load(top + left)
    return count == 0 if full else count > 0

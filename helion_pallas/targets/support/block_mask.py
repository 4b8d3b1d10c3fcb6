"""Any/all queries on rectangles of a boolean matrix, by four scalar loads from a table."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from helion_pallas.targets.support.tiles import Index, Tile

MAX_MASK_BLOCKS = 128  # For each dimension. It keeps a table within 131 KiB of SMEM.


def get_mask_block_grid(size: int) -> tuple[int, int]:
    """Return the mask block size, a power of two, and the block count for a dimension of `size`."""
    min_block_size = -(-size // MAX_MASK_BLOCKS)
    block_size = max(8, 1 << (min_block_size - 1).bit_length())
    return block_size, -(-size // block_size)


def build_summed_area_table(mask: Array) -> Array:
    """Return the flattened `int32[2, row blocks + 1, column blocks + 1]` table of a 2-D `mask`.

    Its two halves count the blocks with a True element, and the blocks with a False element.
    """
    (height, rows), (width, columns) = map(get_mask_block_grid, mask.shape)
    padding = (0, rows * height - mask.shape[0]), (0, columns * width - mask.shape[1])
    blocks = [jnp.pad(x, padding).reshape(rows, height, columns, width) for x in (mask, ~mask)]
    counts = jnp.stack([x.any((1, 3)) for x in blocks]).astype(jnp.int32)
    return jnp.pad(counts.cumsum(1).cumsum(2), ((0, 0), (1, 0), (1, 0))).ravel()


def query_block_mask(
    table: Any, shape: tuple[int, int], rows: Tile, columns: Tile, full: bool
) -> Any:
    """Return whether any element of a rectangle may be True or, if `full`, all certainly are.

    `table` is the `build_summed_area_table` of a mask of `shape`.
    """

    def get_block_range(tile: Tile, size: int) -> tuple[Index, Index, int]:
        """Return the first and the stop block of `tile`, and the table's size on its dimension."""
        block_size, block_count = get_mask_block_grid(size)
        first = lax.clamp(0, lax.div(tile.begin, block_size), block_count)
        stop = lax.clamp(0, lax.div(tile.end + (block_size - 1), block_size), block_count)
        return first, stop, block_count + 1

    top, bottom, height = get_block_range(rows, shape[0])
    left, right, width = get_block_range(columns, shape[1])

    def count_blocks_above(row: Index) -> Index:
        start = (height + row if full else row) * width
        return table[start + right] - table[start + left]

    if full:
        return count_blocks_above(bottom) == count_blocks_above(top)
    return count_blocks_above(bottom) > count_blocks_above(top)

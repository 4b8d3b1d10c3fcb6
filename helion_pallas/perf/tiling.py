"""Mosaic's memory tiling, and the alignment and padding that it imposes on slices of an array.

The hardware rules check the compiler against this module, so it does not use `Chip.get_tile_rows`.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import dtypes

from helion_pallas.chips import LANES, SUBLANES, Chip, round_up
from helion_pallas.perf.scalar_program import View

_VMEM_BANKS = 32


def get_itemsize(dtype: Any) -> int:
    """Return the bytes of one element of `dtype`. Mosaic stores a boolean as an int32."""
    if dtype == jnp.bool_:
        return 4
    if not jnp.issubdtype(dtype, dtypes.extended) and dtypes.itemsize_bits(dtype) < 8:
        raise ValueError(f"cannot count arrays of {dtype}, whose elements are under a byte")
    return dtype.itemsize


def infer_tile_rows(chip: Chip, row_count: int, dtype: Any) -> int:
    """Return the rows in one memory tile of an array whose dimension -2 has size `row_count`.

    This follows `getTilingFactor` in Mosaic's `infer_memref_layout.cc`. XLA enables large tiles by
    default for 8-bit types on every chip, and for 16-bit types from generation 7.
    """
    bit_width = 8 * get_itemsize(dtype)
    if bit_width == 8 and row_count % 32 == 0:
        return 32
    if bit_width == 16 and chip.info.generation >= 7 and row_count % 16 == 0:
        return 16
    tile_rows = max(32 // bit_width, 1)
    while tile_rows < min(row_count, SUBLANES):
        tile_rows *= 2
    return tile_rows


def get_offset_alignments(chip: Chip, shape: Sequence[int], dtype: Any) -> tuple[int, ...]:
    """Return, for each dimension, the required divisor of the offset of a partial slice."""
    element_bytes = get_itemsize(dtype)
    if len(shape) < 2:
        return (LANES * max(4 // element_bytes, 1),) * len(shape)
    # A row of 128 words is contiguous in memory, so it can move alone.
    rows = (
        1 if element_bytes == 4 and shape[-1] == LANES else infer_tile_rows(chip, shape[-2], dtype)
    )
    return (*[1] * (len(shape) - 2), rows, LANES)


def get_size_alignments(chip: Chip, shape: Sequence[int], dtype: Any) -> tuple[int, ...]:
    """Return, for each dimension, the required divisor of the size of a partial slice.

    As in Mosaic's `verifyOffsetAndSizeTileAlignment`, a slice may end inside a large tile, at a
    multiple of `SUBLANES` rows.
    """
    divisors = list(get_offset_alignments(chip, shape, dtype))
    if len(shape) >= 2:
        divisors[-2] = min(divisors[-2], SUBLANES)
    return tuple(divisors)


def get_padded_shape(chip: Chip, shape: Sequence[int], dtype: Any) -> tuple[int, ...]:
    """Return `shape` with its tiled dimensions rounded up to whole memory tiles."""
    if len(shape) < 2:
        return tuple(map(round_up, shape, get_offset_alignments(chip, shape, dtype), strict=True))
    *leading, rows, columns = shape
    tile_rows = infer_tile_rows(chip, rows, dtype)
    return (*leading, round_up(rows, tile_rows), round_up(columns, LANES))


def get_padded_bytes(chip: Chip, shape: Sequence[int], dtype: Any) -> int:
    """Return the bytes that an array occupies, including tile padding."""
    return math.prod(get_padded_shape(chip, shape, dtype)) * get_itemsize(dtype)


def make_padded_size_function(chip: Chip, view: View) -> Callable[[Sequence[int]], int]:
    """Return a function from the sizes of a DMA of `view` to its element count in whole tiles."""
    layout = chip, view.shape, view.dtype
    dimensions = list(
        zip(view.shape, get_padded_shape(*layout), get_offset_alignments(*layout), strict=True)
    )

    def count_padded_elements(sizes: Sequence[int]) -> int:
        element_count = 1
        for size, (length, padded_length, alignment) in zip(sizes, dimensions, strict=True):
            element_count *= padded_length if size == length else round_up(size, alignment)
        return element_count

    return count_padded_elements


def has_same_layout(
    chip: Chip, old_shape: Sequence[int], new_shape: Sequence[int], dtype: Any
) -> bool:
    """Return whether a reshape from `old_shape` to `new_shape` moves no element in tiled memory."""
    *_, old_rows, old_columns = (1, 1, *old_shape)
    *_, new_rows, new_columns = (1, 1, *new_shape)
    if old_rows == new_rows == 1 and old_columns % LANES == new_columns % LANES == 0:
        # Tiles of one 32-bit row are row-major.
        return old_columns == new_columns or get_itemsize(dtype) == 4
    if old_columns != new_columns or old_rows == new_rows:
        return old_columns == new_columns
    old_tile_rows = infer_tile_rows(chip, old_rows, dtype)
    new_tile_rows = infer_tile_rows(chip, new_rows, dtype)
    is_unpadded = old_rows % old_tile_rows == 0 and new_rows % new_tile_rows == 0
    # An array one tile wide is row-major whatever the height of its tiles.
    return is_unpadded and (old_tile_rows == new_tile_rows or old_columns <= LANES)


def is_row_major_by_default(chip: Chip, shape: Sequence[int], dtype: Any) -> bool:
    """Return whether XLA stores an argument or a result of `shape` in row-major order.

    XLA chooses the layout from the type alone. It is assumed to move other dimensions to the two
    tiled positions whenever that takes less padding.
    """
    row_major_bytes = get_padded_bytes(chip, shape, dtype)
    for tiled_axes in itertools.permutations(range(len(shape)), 2):
        leading = [size for axis, size in enumerate(shape) if axis not in tiled_axes]
        permuted_shape = (*leading, *(shape[axis] for axis in tiled_axes))
        if get_padded_bytes(chip, permuted_shape, dtype) < row_major_bytes:
            return False
    return True


def count_bank_conflict_ways(view: View) -> int:
    """Return how many rows of one register of the VMEM slice `view` share a bank.

    Consecutive rows are in consecutive banks, so strides of 8, 16 and 32 give 2, 4 and 8 ways.
    """
    if len(view.extents) < 2:
        return 1
    rows = view.extents[-2]
    row_count = min(rows.size, SUBLANES) if isinstance(rows.size, int) else SUBLANES
    distinct_banks = _VMEM_BANKS // math.gcd(rows.step, _VMEM_BANKS)
    return max(math.ceil(row_count / distinct_banks), 1)

"""The copies that XLA makes where an array's layout is not the one that its consumer needs.

A kernel takes and returns row-major arrays. The arguments and results of a jitted function have
XLA's default layouts.
"""

from typing import Any, NamedTuple

from helion_pallas.chips import Chip
from helion_pallas.perf import tiling
from helion_pallas.perf.scalar_program import OverheadKind, XlaOverhead


class MemoryLayout(NamedTuple):
    """The layout of an array that was stored with the shape and the dtype of `aval`."""

    aval: Any
    is_row_major: bool = True


def get_default_layout(chip: Chip, aval: Any) -> MemoryLayout:
    """Return the layout of an argument or a result of type `aval`."""
    is_row_major = aval.ndim < 2 or tiling.is_row_major_by_default(chip, aval.shape, aval.dtype)
    return MemoryLayout(aval, is_row_major)


def find_layout_copy(chip: Chip, old: MemoryLayout, new: MemoryLayout) -> XlaOverhead | None:
    """Return the copy that converts an array from the layout `old` to `new`, if it needs one.

    A reshape that changes the height of the memory tiles is assumed to be a copy, even if the bytes
    keep their order.
    """
    if old.aval.shape == new.aval.shape and old.is_row_major == new.is_row_major:
        return None
    if not (old.is_row_major and new.is_row_major):
        kind = OverheadKind.TRANSPOSING_COPY
    elif _get_tile_rows(chip, old.aval) != _get_tile_rows(chip, new.aval):
        kind = OverheadKind.RETILING_COPY
    else:
        return None
    return XlaOverhead(kind, _count_bytes(chip, old) + _count_bytes(chip, new), new.aval)


def _get_tile_rows(chip: Chip, aval: Any) -> int:
    row_count = aval.shape[-2] if aval.ndim > 1 else 1
    return tiling.infer_tile_rows(chip, row_count, aval.dtype)


def _count_bytes(chip: Chip, layout: MemoryLayout) -> int:
    """Return the bytes of an array in `layout`. Padding is counted only if it is row-major."""
    aval = layout.aval
    if layout.is_row_major:
        return tiling.get_padded_bytes(chip, aval.shape, aval.dtype)
    return aval.size * aval.dtype.itemsize

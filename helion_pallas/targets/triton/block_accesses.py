"""Find the accesses that can use a TMA descriptor: contiguous matrices with an aligned start."""

from typing import NamedTuple

from helion_pallas.ir.affine import ONE, decompose_affine, get_tile_offset
from helion_pallas.ir.direct import Gather, IndexedAccess
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nodes import Buffer, Dim, Tile, Value
from helion_pallas.targets.kernel_summary import KernelSummary
from helion_pallas.targets.triton.support.descriptors import DESCRIPTOR_ALIGNMENT
from helion_pallas.targets.triton.tiling import Tiling

_MIN_ROWS, _MAX_ROWS, _MIN_ROW_BYTES = 16, 256, 32


class Descriptor(NamedTuple):
    """A TMA descriptor for blocks of `shape`, along `row_axis` and the last axis of `buffer`."""

    buffer: Buffer
    shape: tuple[int, int]
    row_axis: int


def find_block_accesses(summary: KernelSummary, tiling: Tiling) -> dict[IndexedAccess, Descriptor]:
    """Return the descriptor of each access that can have one."""
    matches = {x: _match_descriptor(x, summary, tiling) for x in summary.axis_indices}
    return {access: descriptor for access, descriptor in matches.items() if descriptor}


def _match_descriptor(
    access: IndexedAccess, summary: KernelSummary, tiling: Tiling
) -> Descriptor | None:
    buffer, dims, indices = access.buffer, access.dims, summary.axis_indices[access]
    if access.mask or len(dims) < 2 or not buffer.dtype.is_float:
        return None
    # TMA accesses are not ordered with each other, or with accesses through pointers.
    if buffer in summary.outputs and (
        isinstance(access, Gather) or access.atomic or summary.use_counts[buffer] > 1
    ):
        return None
    *batch_sizes, row_count, column_count = map(tiling.get_padded_size, dims)
    is_packed = any(tiling.group_sizes.get(dim, 1) > 1 for dim in dims)
    if is_packed or any(size > 1 for size in batch_sizes) or any(x.start.shape for x in indices):
        return None
    if not _MIN_ROWS <= row_count <= _MAX_ROWS:
        return None
    if column_count * buffer.dtype.itemsize < _MIN_ROW_BYTES:
        return None
    axes = [index.axis for index in indices]
    if len(dims) - 2 not in axes or axes[-1] != len(dims) - 1:
        return None
    if not _has_addressable_columns(buffer, indices[-1].start, dims[-1], summary, tiling):
        return None
    return Descriptor(buffer, (row_count, column_count), axes.index(len(dims) - 2))


def _has_addressable_columns(
    buffer: Buffer, start: Value, dim: Dim, summary: KernelSummary, tiling: Tiling
) -> bool:
    """Return whether TMA can access the `dim` columns of `buffer` that begin at `start`.

    `start` must be aligned, and any padding of the block must lie past the end of the array.
    """
    terms, block_size = decompose_affine(start), tiling.get_padded_size(dim)
    length, step = dim, block_size
    if isinstance(dim, Tile):
        span, offset = get_static_range(summary.loops[dim]), get_tile_offset(dim, start)
        if not span or offset is None:
            return False
        terms = offset | {ONE: offset.get(ONE, 0) + span.start}
        length, step = len(span), tiling.block_sizes[dim]
    assert isinstance(length, int)
    if step != block_size:
        return False
    if any(scale * buffer.dtype.itemsize % DESCRIPTOR_ALIGNMENT for scale in terms.values()):
        return False
    ends_with_array = terms.keys() <= {ONE} and terms.get(ONE, 0) + length == buffer.shape[-1]
    return length % block_size == 0 or ends_with_array

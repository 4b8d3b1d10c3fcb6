"""Block accesses through the tensor memory accelerator (TMA) of sm_90 and later.

A descriptor views a tensor as planes of rows, in the ragged form of `triton.tools.ragged_tma`: rows
past a given count read as zero and are not stored, so a tail needs no mask.
"""

import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from helion_pallas.targets.triton.support.access import get_pointers
from helion_pallas.targets.triton.support.arithmetic import INTERPRETED

DESCRIPTOR_ALIGNMENT = 16
ROW_LIMIT = tl.constexpr(2**30)


def create_descriptor(
    tensor: torch.Tensor, block_shape: tuple[int, int], row_axis: int
) -> TensorDescriptor | None:
    """Return a descriptor for blocks that extend along `row_axis` and the last axis of `tensor`.

    Returns None if the hardware cannot address `tensor`. Its blocks then go through pointers.
    """
    *strides, column_stride = tensor.stride()
    *sizes, column_count = tensor.shape
    row_stride, row_count = strides.pop(row_axis), sizes.pop(row_axis)
    plane_stride = math.gcd(*strides) or row_stride
    alignment = math.gcd(tensor.data_ptr(), math.gcd(row_stride, plane_stride) * tensor.itemsize)
    if INTERPRETED or column_stride != 1 or alignment % DESCRIPTOR_ALIGNMENT or not tensor.numel():
        return None
    last_plane = sum((size - 1) * x for size, x in zip(sizes, strides, strict=True))
    plane_count = last_plane // (plane_stride or 1) + 1
    if not (0 < row_stride < 2**34 and max(row_count, plane_count) <= ROW_LIMIT.value):
        return None
    # Coordinate 0 is always ROW_LIMIT. Its offset wraps at 2**64 bytes, to -ROW_LIMIT rows.
    shape = [2**31 - 2**16, 2**31 - 2**16, plane_count, ROW_LIMIT.value, column_count]
    strides = [2**34 - row_stride, row_stride, plane_stride, row_stride, 1]
    return TensorDescriptor(tensor, shape, strides, [1, 1, 1, *block_shape])


@triton.jit
def get_coordinates(
    descriptor: tl.tensor_descriptor,
    layout: tl.tuple,
    index: tl.tuple,
    row_axis: tl.constexpr,
    row_count: tl.tensor,
) -> tl.tuple:
    """Return the coordinates that put row `row_count` of a block at the end of the row axis."""
    plane = 0
    if len(index) == 3:
        plane = index[1 - row_axis] * (layout.strides[1 - row_axis] != 0)
    elif len(index) > 3:
        offset = tl.full((), 0, tl.int64)
        for axis in tl.static_range(len(index) - 1):
            offset += tl.cast(index[axis], tl.int64) * (layout.strides[axis] * (axis != row_axis))
        plane = (offset // descriptor.strides[2]).to(tl.int32)
    end_row = index[row_axis] + row_count
    return ROW_LIMIT, end_row, plane, ROW_LIMIT - row_count, index[len(index) - 1]


@triton.jit
def get_masked_pointers(
    layout: tl.tuple, index: tl.tuple, shape: tl.constexpr, row_axis: tl.constexpr, counts: tl.tuple
) -> tl.tuple:
    """Return the pointers of a block, and the mask of its first `counts` rows and columns."""
    axes: tl.constexpr = (row_axis, len(index) - 1)
    rows, columns = tl.arange(0, shape[0]) < counts[0], tl.arange(0, shape[1]) < counts[1]
    return get_pointers(layout, index, shape, axes), rows[:, None] & columns[None, :]


@triton.jit
def load_block(
    descriptor: tl.tensor_descriptor,
    layout: tl.tuple,
    index: tl.tuple,
    shape: tl.constexpr,
    row_axis: tl.constexpr,
    counts: tl.tuple,
) -> tl.tensor:
    """Return the block of `shape` at `index`, which is zero past `counts` rows and columns."""
    if descriptor is None:
        pointers, mask = get_masked_pointers(layout, index, shape, row_axis, counts)
        return tl.load(pointers, mask, 0.0)
    else:
        coordinates = get_coordinates(descriptor, layout, index, row_axis, counts[0])
        return descriptor.load(coordinates).reshape(shape)


@triton.jit
def store_block(
    descriptor: tl.tensor_descriptor,
    layout: tl.tuple,
    index: tl.tuple,
    shape: tl.constexpr,
    row_axis: tl.constexpr,
    counts: tl.tuple,
    block: tl.tensor,
) -> None:
    """Store the first `counts` rows and columns of `block`, which has `shape`, at `index`."""
    if descriptor is None:
        pointers, mask = get_masked_pointers(layout, index, shape, row_axis, counts)
        tl.store(pointers, block, mask)
    else:
        coordinates = get_coordinates(descriptor, layout, index, row_axis, counts[0])
        descriptor.store(coordinates, block.reshape(1, 1, 1, shape[0], shape[1]))

"""Access to tensors with any strides, and to scalars that may be on the host or on the GPU."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from helion_pallas.targets.triton.support.arithmetic import INTERPRETED


class Layout(NamedTuple):
    """A tensor as a kernel argument. `needs_int64` is true if a block spans 2**31 elements."""

    pointer: Any
    strides: tuple[object, ...]
    needs_int64: tl.constexpr


def get_layout(
    tensor: torch.Tensor, block_shape: tuple[int, ...] = (), tiled_axes: tuple[int, ...] = ()
) -> Layout:
    """Return the layout of `tensor`, which a kernel accesses in blocks of at most `block_shape`."""
    return Layout(tensor, *specialize_strides(tensor.stride() or (1,), block_shape, tiled_axes))


def get_table_layout(
    table: torch.Tensor, block_shape: tuple[int, ...] = (), tiled_axes: tuple[int, ...] = ()
) -> Layout:
    """Return the layout of a matrix that is read one row at a time, such as a page table.

    Triton compiles again for an integer that is 1 or a multiple of 16. To avoid that for any table
    width, the row stride is passed as a third entry, `2 * stride + 3`.
    """
    row_stride, column_stride = table.stride()
    strides, needs_int64 = specialize_strides((0, column_stride), block_shape, tiled_axes)
    return Layout(table, (*strides, 2 * row_stride + 3), needs_int64)


@functools.lru_cache(1024)
def specialize_strides(
    strides: tuple[int, ...], block_shape: tuple[int, ...], tiled_axes: tuple[int, ...]
) -> tuple[tuple[object, ...], tl.constexpr]:
    """Return `strides` as kernel arguments, and whether offsets in a block need int64.

    A stride that does not depend on the size of `tiled_axes` is a constant, which saves registers.
    """
    max_constant = min((strides[axis] for axis in tiled_axes), default=1)
    arguments = tuple(tl.constexpr(x) if x <= max_constant else x for x in strides)
    max_offset = sum((size - 1) * x for size, x in zip(block_shape, strides, strict=False))
    return arguments, tl.constexpr(max_offset >= 2**31)


@triton.jit
def get_pointers(
    layout: tl.tuple, index: tl.tuple, shape: tl.constexpr = (), axes: tl.constexpr = ()
) -> tl.tensor:
    """Return the pointers of a block of `shape` that starts at `index`.

    Block axis `i` advances along tensor axis `axes[i]`, or not at all if that is -1. An entry of
    `index` may also be a tensor of gathered indices, which broadcasts to `shape`.
    """
    pointers = layout.pointer
    for axis in tl.static_range(len(index)):
        if len(tl.cast(index[axis], tl.int64).shape) == 0:
            pointers += tl.cast(index[axis], tl.int64) * layout.strides[axis]
    if len(index) == 2 and len(layout.strides) == 3:  # This layout is from `get_table_layout`.
        pointers += tl.cast(index[0], tl.int64) * ((layout.strides[2] >> 1) - 1)
    offsets = tl.full((), 0, tl.int64 if layout.needs_int64 else tl.int32)
    for i in tl.static_range(len(shape)):
        steps = tl.arange(0, shape[i]).to(offsets.dtype)
        offsets = tl.expand_dims(offsets, -1) + steps * (layout.strides[axes[i]] * (axes[i] >= 0))
    pointers += offsets
    for axis in tl.static_range(len(index)):
        if len(tl.cast(index[axis], tl.int64).shape) > 0:
            pointers += tl.cast(index[axis], tl.int64) * layout.strides[axis]
    return pointers


@triton.jit
def broadcast_mask(mask: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """Broadcast `mask` to `shape`. The interpreter would make a scalar comparison an integer."""
    return tl.full(shape, 1, tl.int1) & mask


@triton.jit
def compare_and_swap(
    layout: tl.tuple, pointers: tl.tensor, expected: tl.tensor, value: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Return `tl.atomic_cas` under `mask`. A masked lane leaves the tensor unchanged."""
    expected = tl.where(mask, expected, value).to(pointers.dtype.element_ty)
    if len(expected.shape) > 0:
        value = tl.broadcast_to(value.to(expected.dtype), expected.shape)
    return tl.atomic_cas(tl.where(mask, pointers, layout.pointer), expected, value)


@triton.jit
def dynamic_slice(
    x: tl.tensor, axis: tl.constexpr, positions: tl.tensor, shape: tl.constexpr
) -> tl.tensor:
    """Return the elements of `x` at `positions` along `axis`, which are clamped to its size."""
    index = tl.broadcast_to(tl.minimum(tl.maximum(positions, 0), x.shape[axis] - 1), shape)
    if x.dtype == tl.int1:
        return tl.gather(x.to(tl.int32), index, axis) != 0
    else:
        return tl.gather(x, index, axis)


def bitcast_bytes(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Reinterpret the uint8 tensor `x` as `dtype`. It is copied only if it is misaligned."""
    is_aligned = all(n % dtype.itemsize == 0 for n in (x.storage_offset(), *x.stride()[:-1]))
    return (x if is_aligned and x.stride(-1) == 1 else x.contiguous().clone()).view(dtype)


def sort_rows(x: torch.Tensor) -> torch.Tensor:
    """Return the rows of `x` along its last axis, as a matrix that is stably sorted by column 0."""
    rows = x.flatten(0, -2)
    return rows[rows[:, 0].argsort(stable=True)]


def convert_scalar(x: torch.Tensor | float) -> torch.Tensor | float:
    """Return `x` as a number, unless it is on the GPU, where reading it would synchronize."""
    return x.item() if isinstance(x, torch.Tensor) and x.is_cpu else x


@triton.jit
def load_scalar(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return the result `x` of `convert_scalar`, a number or a pointer, as a value of `dtype`."""
    value = x  # Assignment converts a number to a tensor.
    if value.dtype.is_ptr():
        return tl.load(value).to(dtype)
    else:
        return value.to(dtype)


@triton.jit
def print_text(text: tl.constexpr) -> None:
    if INTERPRETED:  # Its `device_print` prints nothing without a value.
        print(text)
    else:
        tl.device_print(text)

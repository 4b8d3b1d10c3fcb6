"""Any load, store or atomic, in terms of aligned chunks of an array in VMEM.

An access is one `NDSlice`, a range or one position along each axis of the array, for each point
of the axes along which it gathers. A subclass of `VmemArray` finds the chunks that hold a slice.
This module masks and shifts them.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from helion_pallas.targets.pallas.support.conversions import reduce_to_scalar, round_to_dtype
from helion_pallas.targets.pallas.support.heads import get_word_type
from helion_pallas.targets.pallas.support.registers import (
    make_iota,
    replace_size,
    select_element,
    slice_dynamically,
    sum_along_axis,
)
from helion_pallas.targets.support.atomics import COMBINERS
from helion_pallas.targets.support.tiles import Index, Tile

type Dims = Sequence[Tile | int]


class IndexRange(NamedTuple):
    """An index that counts up from `start` along `axis` of the value. `divisor` divides `start`."""

    start: Any
    axis: int
    divisor: int = 1


class AxisSlice(NamedTuple):
    """One axis of an `NDSlice`: `rows` positions from `start`, in `size` elements of the value."""

    start: Index
    rows: Index = 1
    size: int = 0  # 0 for a scalar index.
    divisor: int = 1  # A known divisor of `start`.
    remaining_rows: Index = 1  # From `start` to the end of the tile's loop.
    masked_rows: Index | None = None  # The leading rows that precede the loop's range.


type NDSlice = Sequence[AxisSlice]


def get_dim_size(dim: Tile | int) -> int:
    return dim if isinstance(dim, int) else dim.size


def count_rows(dim: Tile | int) -> Index:
    """Return the rows of `dim` that precede the end of its loop."""
    return get_dim_size(dim) if isinstance(dim, int) or dim.full else dim.end - dim.begin


def count_masked_rows(dim: Tile | int) -> Index | None:
    """Return the number of leading rows of `dim` that precede its loop's range, or None."""
    if isinstance(dim, int) or dim.valid_begin is None:
        return None
    return lax.max(dim.valid_begin - dim.begin, 0)


def get_starts(indices: Sequence[Any]) -> list[Any]:
    return [x.start if isinstance(x, IndexRange) else x for x in indices]


def get_range_axes(indices: Sequence[Any]) -> list[int]:
    """Return the value's axis for each `IndexRange` in `indices`."""
    return [x.axis for x in indices if isinstance(x, IndexRange)]


def build_slices(
    dims: Dims, indices: Sequence[Any], starts: Sequence[Any] | None = None
) -> NDSlice:
    """Return the slice at `indices`. `starts`, each of one element, override their starts."""
    slices = []
    for index, start in zip(
        indices, map(reduce_to_scalar, starts or get_starts(indices)), strict=True
    ):
        if not isinstance(index, IndexRange):
            slices.append(AxisSlice(start))
            continue
        dim = dims[index.axis]
        remaining_rows = dim if isinstance(dim, int) else dim.stop - dim.begin
        sizes = count_rows(dim), get_dim_size(dim), index.divisor, remaining_rows
        slices.append(AxisSlice(start, *sizes, count_masked_rows(dim)))
    return slices


def build_chunk_mask(
    slices: NDSlice,
    origins: Sequence[Index],
    chunk_shape: Sequence[int],
    array_shape: Sequence[int],
) -> Any:
    """Return which elements of the chunk at `origins` are in both `slices` and the array."""
    conditions = []
    for axis, (axis_slice, origin) in enumerate(zip(slices, origins, strict=True)):
        is_static = all(isinstance(x, int) for x in (axis_slice.start, axis_slice.rows, origin))
        stop = (min if is_static else jnp.minimum)(
            axis_slice.start + axis_slice.rows, array_shape[axis]
        )
        if not (is_static and axis_slice.start <= origin and origin + chunk_shape[axis] <= stop):
            positions = make_iota(chunk_shape, axis) if chunk_shape[axis] > 1 else 0
            first = (
                axis_slice.start
                if axis_slice.masked_rows is None
                else axis_slice.start + axis_slice.masked_rows
            )
            conditions.append((positions >= first - origin) & (positions < stop - origin))
    return functools.reduce(operator.and_, conditions) if conditions else True


def reshape_to_slice(x: Any, range_axes: Sequence[int], slices: NDSlice) -> Any:
    """Return `x`, which varies only along `range_axes`, with one axis for each of `slices`."""
    if x is None or not x.ndim:
        return x
    if x.size == 1:
        return reduce_to_scalar(x)
    sizes = iter(x.shape[axis] for axis in range_axes)
    shape = [next(sizes) if axis_slice.size else 1 for axis_slice in slices]
    if sorted(range_axes) != range_axes:
        x = x.transpose(*(axis for axis in range(x.ndim) if axis not in range_axes), *range_axes)
    return x.reshape(shape)


def reshape_from_slice(x: Array, range_axes: Sequence[int], shape: Sequence[int]) -> Array:
    """Return `x` with the value's `shape`: the inverse of `reshape_to_slice`."""
    if x.size == 1:
        return jnp.full(shape, reduce_to_scalar(x))
    if sorted(range_axes) != range_axes:
        x = x.reshape([shape[axis] for axis in range_axes])
        x = x.transpose([*map(range_axes.index, sorted(range_axes))])
    return x.reshape(shape)


class VmemArray:
    """An array of `shape` whose values have `dtype`. Loads outside it give zero.

    `dims` is the shape of an access. Each of `indices` is an `IndexRange`, or an integer or an
    array that broadcasts to `dims`.
    """

    shape: tuple[int, ...]
    dtype: Any

    @property
    def word_type(self) -> Any:
        """The 32-bit type in which elements are masked and shifted."""
        return get_word_type(self.dtype)

    def plan_chunks(self, slices: NDSlice) -> tuple[Sequence[int], Sequence[Index]]:
        """Return the shape of the chunks that hold `slices`, and the offsets in the first one."""
        raise NotImplementedError

    def visit_chunks(self, slices: NDSlice, visit: Callable[..., Any], state: Any) -> Any:
        """Return the state after `state = visit(origins, values, write, state)` for each chunk."""
        raise NotImplementedError

    def load(self, dims: Dims, *indices: Any, mask: Any = None) -> Array:
        value = self.access_elements(dims, indices, [], None, returns_old=True)
        value = value if mask is None else jnp.where(mask, value, 0)
        return self.convert_result(value, dims)

    def convert_result(self, x: Array, dims: Dims) -> Array:
        """Return the loaded words `x` as a value of shape `dims`."""
        x = jnp.broadcast_to(x, [*map(get_dim_size, dims)])
        return x != 0 if self.dtype == jnp.bool_ else x

    def store(
        self,
        dims: Dims,
        *indices: Any,
        value: Any,
        mask: Any = None,
        atomic: str = "",
        expected: Any = None,
        returns_old: bool = False,
    ) -> Any:
        """Write `value` where `mask` is true and, if `expected` is given, the element equals it.

        `atomic` names the function that combines `value` with the element.
        """

        def update_values(old: Array, value: Array, mask: Any, expected: Any) -> Array:
            new = COMBINERS[atomic](old, value) if atomic in COMBINERS else value
            new = new if expected is None else jnp.where(old == expected, new, old)
            return new if mask is None else jnp.where(mask != 0, new, old)

        typed_operands = (value, self.word_type), (mask, jnp.int32), (expected, self.word_type)
        operands = [x if x is None else round_to_dtype(x, dtype) for x, dtype in typed_operands]
        old = self.access_elements(dims, indices, operands, update_values, returns_old)
        return self.convert_result(old, dims) if returns_old else None

    def access_elements(
        self,
        dims: Dims,
        indices: Sequence[Any],
        operands: list[Any],
        update: Any,
        returns_old: bool,
    ) -> Any:
        """Call `access_slice` for each point of the axes along which `indices` are not ranges."""
        starts, range_axes = get_starts(indices), get_range_axes(indices)
        arrays = [x for x in (*starts, *operands) if x is not None and jnp.ndim(x)]
        varying_axes = {axis for x in arrays for axis, size in enumerate(x.shape) if size > 1}
        full_axes = {*range_axes, *varying_axes}
        full_shape = [
            get_dim_size(dim) if axis in full_axes else 1 for axis, dim in enumerate(dims)
        ]

        def loop_over_axes(axes: Sequence[int], shape: Sequence[int], values: Sequence[Any]) -> Any:
            if not axes:
                slices = build_slices(dims, indices, values[: len(starts)])
                slice_operands = [
                    reshape_to_slice(x, range_axes, slices) for x in values[len(starts) :]
                ]
                old = self.access_slice(slices, slice_operands, update, returns_old)
                return reshape_from_slice(old, range_axes, shape) if returns_old else None
            axis = axes[0]

            def access_row(i: Index, result: Any) -> Any:
                row_values = []
                for x in values:
                    is_varying = x is not None and jnp.ndim(x) and x.shape[axis] > 1
                    row_values.append(select_element(x, axis, i) if is_varying else x)
                old = loop_over_axes(axes[1:], replace_size(shape, axis, 1), row_values)
                return jnp.where(make_iota(shape, axis) == i, old, result) if returns_old else None

            return self.loop_over_rows(
                dims[axis], access_row, jnp.zeros(shape, self.word_type) if returns_old else None
            )

        return loop_over_axes(
            sorted(varying_axes - {*range_axes}), full_shape, [*starts, *operands]
        )

    def loop_over_rows(self, dim: Tile | int, body: Callable[[Index, Any], Any], state: Any) -> Any:
        first = count_masked_rows(dim)
        return lax.fori_loop(0 if first is None else first, count_rows(dim), body, state)

    def access_slice(
        self, slices: NDSlice, operands: Sequence[Any], update: Any, returns_old: bool
    ) -> Any:
        """Set `slices` to `update(old, *operands)`, if `update` is given.

        Each array in `operands` has one axis for each of `slices`. With `returns_old`, so has the
        result, which holds the old elements.
        """
        chunk_shape, shifts = self.plan_chunks(slices)

        def shift_to_chunk(x: Any) -> Any:
            for axis in range(0 if x is None else x.ndim):
                if x.shape[axis] > 1:
                    x = slice_dynamically(x, axis, -shifts[axis], chunk_shape[axis])
            return x

        chunk_operands = [shift_to_chunk(x) for x in operands]

        def access_chunk(origins: Sequence[Index], values: Array, write: Any, result: Any) -> Any:
            is_inside = build_chunk_mask(slices, origins, chunk_shape, self.shape)
            values = values.astype(self.word_type)
            if update:
                write(jnp.where(is_inside, update(values, *chunk_operands), values))
            if not returns_old:
                return None
            return values if is_inside is True else jnp.where(is_inside, values, result)

        if not returns_old:
            return self.visit_chunks(slices, access_chunk, None)
        old = self.visit_chunks(slices, access_chunk, jnp.zeros(chunk_shape, self.word_type))
        for axis, axis_slice in enumerate(slices):
            if axis_slice.size > 1:
                old = slice_dynamically(old, axis, shifts[axis], axis_slice.size)
            elif chunk_shape[axis] > 1:  # The other elements are zero.
                old = sum_along_axis(old, axis)
        return old

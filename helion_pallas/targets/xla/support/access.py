"""Loads and stores, which may extend past their array or the end of a tile loop.

An access has a value whose dimensions are `dims`, and one index for each array axis: a `Slice`, a
scalar, or an int32 array that broadcasts to the value. Only the indices on `check_axes` can be out
of bounds, apart from those in the rows of a partial tile that are past the loop's end.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from helion_pallas.targets.support.atomics import COMBINERS
from helion_pallas.targets.support.tiles import Index, Tile

SCATTERS = {"": lax.scatter, "add": lax.scatter_add, "max": lax.scatter_max, "min": lax.scatter_min}


class Slice(NamedTuple):
    """Indices that count up from `start`, a scalar or an array, along `axis` of the value."""

    start: Any
    axis: int


def slice_padded(x: Array, axis: int, start: Index, size: int) -> Array:
    """Return `x[start : start + size]` along `axis`, with zeros outside `x`. XLA fuses the pad."""
    if isinstance(start, int) and 0 <= start <= x.shape[axis] - size:
        return lax.slice_in_dim(x, start, start + size, axis=axis)
    padded = jnp.pad(x, [(size, size) if i == axis else (0, 0) for i in range(x.ndim)])
    return lax.dynamic_slice_in_dim(padded, start + size, size, axis, allow_negative_indices=False)


def select_or_zero(masks: Sequence[Any], x: Array) -> Array:
    return jnp.where(functools.reduce(jnp.logical_and, masks), x, x.dtype.type(0)) if masks else x


class Access:
    """An access as a batch of windows: a slice of shape `sizes` at each point of `starts`.

    A single window is clamped to the array, and `shifts` realigns its contents. In a batch, only a
    `Slice` that is known to be in bounds is part of the window, and the others are gathered.

    Attributes:
        shape: The shape of the value.
        starts: For each array axis, a scalar or an int32 array that broadcasts to `shape`.
        window_axes: The value axis of each array axis that is sliced.
        shifts: For a value axis, how far before its `Slice` the window starts.
        masks: Boolean arrays that broadcast to `shape`. An element is accessed if all are true.
    """

    def __init__(
        self,
        array: Array,
        dims: Sequence[Tile | int],
        indices: Sequence[Any],
        mask: Any,
        check_axes: Sequence[int],
        is_store: bool = False,
    ) -> None:
        self.shape = tuple(dim.height if isinstance(dim, Tile) else dim for dim in dims)
        self.masks = [] if mask is None else [mask]
        tiles = {axis: dim for axis, dim in enumerate(dims) if isinstance(dim, Tile)}
        partial_axes = [axis for axis, tile in tiles.items() if not tile.full]
        for axis, tile in tiles.items():
            if is_store and not tile.full:
                self.masks.append(self.get_iota(axis) < (tile.end - tile.begin) * tile.group)
            if tile.group > 1:  # Each row is one position and one head of a group.
                row, head = divmod(self.get_iota(axis), tile.group)
                first_head = self.get_positions(indices[1]) * tile.group
                indices = indices[0].start + row, first_head + head, *indices[2:]
        slices = {i: index for i, index in enumerate(indices) if isinstance(index, Slice)}
        starts = [slices[i].start if i in slices else index for i, index in enumerate(indices)]
        sliced_size = math.prod(self.shape[index.axis] for index in slices.values())
        self.is_batch = any(jnp.size(start) > 1 for start in starts)
        self.is_batch |= is_store and sliced_size < math.prod(self.shape)
        self.starts: list[Any] = []
        self.sizes = [1] * array.ndim
        self.window_axes: dict[int, int] = {}
        self.shifts: dict[int, Index] = {}
        for i, (start, length) in enumerate(zip(starts, array.shape, strict=True)):
            if jnp.ndim(start) and not self.is_batch:
                start = start.reshape(())
            if i in slices:
                axis = slices[i].axis
                is_exact = not (
                    i in check_axes or axis in partial_axes or self.shape[axis] > length
                )
                is_masked = is_store and any(x.shape[axis] > 1 for x in self.masks if jnp.ndim(x))
                if self.is_batch and (is_masked or not is_exact):
                    start = self.get_positions(slices[i])
                else:
                    self.window_axes[i], self.sizes[i] = axis, min(self.shape[axis], length)
                    if not is_exact:
                        origin = lax.clamp(0, start, length - self.sizes[i])
                        start, self.shifts[axis] = origin, start - origin
            if i in check_axes and i not in self.window_axes:
                self.masks.append((start >= 0) & (start < length))
            self.starts.append(start)

    def get_iota(self, axis: int) -> Array:
        shape = [size if i == axis else 1 for i, size in enumerate(self.shape)]
        return lax.broadcasted_iota(jnp.int32, shape, axis)

    def get_positions(self, index: Any) -> Any:
        return index.start + self.get_iota(index.axis) if isinstance(index, Slice) else index

    def to_window_order(self, x: Any) -> Array:
        """Transpose `x`, which broadcasts to the value, to `[*batch axes, *window axes]`."""
        x = lax.broadcast_to_rank(x, len(self.shape))
        return jnp.moveaxis(x, [*self.window_axes.values()], range(-len(self.window_axes), 0))

    def to_value_order(self, x: Array) -> Array:
        """Invert `to_window_order`. `x` may lack leading axes."""
        x = lax.broadcast_to_rank(x, len(self.shape))
        return jnp.moveaxis(x, range(-len(self.window_axes), 0), [*self.window_axes.values()])

    def get_scalar_axes(self) -> tuple[int, ...]:
        return tuple(i for i in range(len(self.sizes)) if i not in self.window_axes)

    def stack_starts(self, starts: Sequence[Any]) -> Array:
        """Return `starts` as one int32 array of shape `[*batch axes, len(starts)]`."""
        stacked = jnp.stack(jnp.broadcast_arrays(*map(self.to_window_order, starts)), -1)
        return stacked.squeeze(range(-1 - len(self.window_axes), -1))

    def read(self, array: Array) -> Array:
        """Return the elements of `array`, and zero where a mask is false."""
        if self.is_batch:
            rank = len(self.shape)
            window_dims = tuple(range(rank - len(self.window_axes), rank))
            numbers = lax.GatherDimensionNumbers(
                window_dims, self.get_scalar_axes(), tuple(range(array.ndim))
            )
            starts = self.stack_starts(self.starts)
            windows = lax.gather(array, starts, numbers, self.sizes, mode="promise_in_bounds")
        else:
            window = lax.dynamic_slice(array, self.starts, self.sizes, allow_negative_indices=False)
            windows = window.squeeze(self.get_scalar_axes())
        value = self.to_value_order(windows)
        for axis, shift in self.shifts.items():
            value = slice_padded(value, axis, shift, self.shape[axis])
        return jnp.broadcast_to(select_or_zero(self.masks, value), self.shape)

    def write_window(self, array: Array, value: Array) -> Array:
        """Return `array` with `value` in the single window, where all masks are true."""
        mask = select_or_zero(self.masks, jnp.full(self.shape, True))
        for i, axis in self.window_axes.items():
            if axis in self.shifts:
                shift, size = -self.shifts[axis], self.sizes[i]
                value, mask = (slice_padded(x, axis, shift, size) for x in (value, mask))
        value, mask = (self.to_window_order(x).reshape(self.sizes) for x in (value, mask))
        if self.masks or self.shifts:
            old = lax.dynamic_slice(array, self.starts, self.sizes, allow_negative_indices=False)
            value = lax.select(mask, value, old)
        return lax.dynamic_update_slice(array, value, self.starts, allow_negative_indices=False)


def load(
    array: Array,
    dims: Sequence[Tile | int],
    *indices: Any,
    mask: Any = None,
    check_axes: Sequence[int] = (),
) -> Array:
    """Return `array[indices]`, which is zero out of bounds and where `mask` is false."""
    return Access(array, dims, indices, mask, check_axes).read(array)


def store(
    array: Array,
    dims: Sequence[Tile | int],
    *indices: Any,
    value: Any,
    mask: Any = None,
    check_axes: Sequence[int] = (),
    atomic: str = "",
    expected: Any = None,
    return_old: bool = False,
) -> Any:
    """Return `array` after a store of `value`, and with `return_old` the replaced elements too.

    Elements that are out of bounds, in a tail, or where `mask` is false are not written. `atomic`
    is "xchg", "cas" or a key of `COMBINERS`. With `expected`, only equal elements are replaced.
    """
    shape, combine, scatter = array.shape, COMBINERS.get(atomic), SCATTERS.get(atomic)
    array, indices = jnp.atleast_1d(array), indices or (0,)
    access = Access(array, dims, indices, mask, check_axes, is_store=True)
    operands = [jnp.asarray(x, array.dtype) for x in (value, expected) if x is not None]

    def compute_new(old: Array, value: Array, *expected: Array) -> Array:
        if expected:
            return jnp.where(old == expected[0], value, old)
        return combine(old, value) if combine else value

    if not access.is_batch:
        old = access.read(array) if atomic else array
        array = access.write_window(array, compute_new(old, *operands)).reshape(shape)
        return (array, old) if return_old else array
    # A window that starts at -1 is dropped.
    point_shape = [1 if i in access.window_axes.values() else n for i, n in enumerate(access.shape)]
    is_stored = select_or_zero(access.masks, jnp.full(point_shape, True))
    starts = access.stack_starts([jnp.where(is_stored, access.starts[0], -1), *access.starts[1:]])
    operands = [access.to_window_order(x) for x in operands]
    # For a scatter of fp8, XLA on a CPU would convert the whole array to a wider type and back.
    if scatter and not return_old and array.dtype.itemsize > 1:
        window_dims = tuple(range(starts.ndim - 1, len(dims)))
        numbers = lax.ScatterDimensionNumbers(
            window_dims, access.get_scalar_axes(), tuple(range(array.ndim))
        )
        return scatter(array, starts, operands[0], numbers, mode="drop").reshape(shape)

    def update_window(array: Array, point: list[Array]) -> tuple[Array, Array]:
        start, *windows = point
        old = lax.dynamic_slice(array, start, access.sizes)
        new = jnp.where(start[0] >= 0, compute_new(old, *windows), old)
        return lax.dynamic_update_slice(array, new, start), select_or_zero([start[0] >= 0], old)

    points = [starts.reshape(-1, array.ndim), *(x.reshape(-1, *access.sizes) for x in operands)]
    array, old = lax.scan(update_window, array, points)
    array, old = array.reshape(shape), access.to_value_order(old.reshape(operands[0].shape))
    return (array, old) if return_old else array


def scatter_rows(array: Array, destinations: Array, rows: Array) -> Array:
    """Return `array` with row `destinations[i]` set to `rows[i]`, unless that is out of bounds."""
    if array.dtype.itemsize > 1:
        rows = lax.optimization_barrier(rows)  # Fused, their concatenation takes a slow path.
        return array.at[destinations].set(rows, mode="drop", wrap_negative_indices=False)
    is_outside = (destinations < 0) | (destinations >= len(array))
    order = is_outside.argsort()

    def update_row(i: Index, array: Array) -> Array:
        return lax.dynamic_update_index_in_dim(array, rows[order[i]], destinations[order[i]], 0)

    return lax.fori_loop(0, (~is_outside).sum(), update_row, array)

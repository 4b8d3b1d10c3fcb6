"""Operations on values in vector registers, in the forms that Mosaic accepts."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from helion_pallas.targets.pallas.support.conversions import reduce_to_scalar, round_to_dtype
from helion_pallas.targets.pallas.support.heads import WORD_LANES, Ref, get_packing
from helion_pallas.targets.support.tiles import Index


def get_granularities(rank: int, dtype: Any) -> tuple[int, ...]:
    """Return the number that must divide an offset along each axis of an array of `dtype`."""
    return (*[1] * rank, 8 * get_packing(dtype), WORD_LANES)[-rank:] if rank else ()


def make_iota(shape: Sequence[int], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, tuple(shape), axis)


def replace_size(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def wrap_index(index: Index, size: int) -> Index:
    return index & (size - 1) if size.bit_count() == 1 else index % size


def sum_along_axis(x: Array, axis: int) -> Array:
    """Return the sum of `x` along `axis`, which stays as a unit axis unless `x` is a vector."""
    return jnp.sum(x, axis, keepdims=True) if x.ndim > 1 else reduce_to_scalar(x)


def select_element(x: Array, axis: int, index: Index) -> Array:
    """Return element `index` of `x` along `axis`, with the shape that `sum_along_axis` gives."""
    return sum_along_axis(jnp.where(make_iota(x.shape, axis) == index, x, 0), axis)


def pad_with_zeros(x: Array, axis: int, length: int) -> Array:
    """Return `x`, with zeros appended along `axis` if it is shorter than `length`."""
    if length <= x.shape[axis]:
        return x
    margin = jnp.zeros(replace_size(x.shape, axis, length - x.shape[axis]), x.dtype)
    return jnp.concatenate([x, margin], axis)


def slice_dynamically(x: Array, axis: int, start: Index, size: int) -> Array:
    """Return `size` elements of `x` along `axis`, from `start`. Any outside `x` is arbitrary."""
    if x.dtype == jnp.bool_:
        return slice_dynamically(jnp.where(x, 1, 0), axis, start, size) != 0
    if isinstance(start, int) and 0 <= start <= x.shape[axis] - size:
        return lax.slice_in_dim(x, start, start + size, axis=axis)
    if x.ndim == 1:
        return slice_dynamically(x[None], 1, start, size)[0]
    granularity = get_granularities(x.ndim, x.dtype)[axis]
    length = pl.cdiv(max(x.shape[axis], size), granularity) * granularity
    x = pad_with_zeros(x, axis, length)
    shift = wrap_index(-start, length)
    if not isinstance(shift, int) or shift:
        x = pltpu.roll(x, shift, axis)
    return lax.slice_in_dim(x, 0, size, axis=axis)


def take_along_lanes(table: Array, index: Array) -> Array:
    """Return `table[i, index[i, j]]` for each `i` and `j`, or zero if the index is out of range.

    Either operand may have one row. The hardware permutes only the 128 lanes of one register.
    """
    if table.dtype == jnp.bool_:
        return take_along_lanes(jnp.where(table, 1, 0), index) != 0
    row_count, column_count = max(table.shape[0], index.shape[0]), index.shape[1]
    padded_row_count = pl.cdiv(row_count, 8) * 8

    def split_into_registers(x: Array) -> list[Array]:
        x = pad_with_zeros(x, 1, pl.cdiv(x.shape[1], WORD_LANES) * WORD_LANES)
        if x.shape[0] == 1:
            x = jnp.broadcast_to(x, (padded_row_count, x.shape[1]))
        x = pad_with_zeros(x, 0, padded_row_count)
        return [x[:, lane : lane + WORD_LANES] for lane in range(0, x.shape[1], WORD_LANES)]

    table_parts, results = split_into_registers(table), []
    for index_part in split_into_registers(index):
        lanes, part_numbers = index_part & (WORD_LANES - 1), index_part >> 7
        result = jnp.zeros(index_part.shape, table.dtype)
        for number, table_part in enumerate(table_parts):
            entries = jnp.take_along_axis(table_part, lanes, 1, mode="promise_in_bounds")
            result = lax.select(part_numbers == number, entries, result)
        results.append(result)
    return jnp.concatenate(results, 1)[:row_count, :column_count]


def load_scratch(scratch: Ref, index: Index, shape: tuple[int, ...]) -> Array:
    """Return the value of `shape` that `store_scratch` wrote to `scratch[index]`."""
    if not shape:
        return reduce_to_scalar(scratch[index])
    if len(shape) > 1:
        return scratch[index, *map(slice, shape)]
    return scratch[index, : shape[0]][:, 0] if scratch.shape[2] == 1 else scratch[index][0]


def store_scratch(scratch: Ref, index: Index, value: Any) -> None:
    """Write `value` to the start of `scratch[index]`, which holds a vector as a row or a column."""
    value = round_to_dtype(value, scratch.dtype)
    if value.ndim == 0:
        value = jnp.full((1, 1), value)
    elif value.ndim == 1:
        value = value[:, None] if scratch.shape[2] == 1 else value[None, :]
    scratch[index, *map(slice, value.shape)] = value

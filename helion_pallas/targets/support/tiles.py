"""Divide a range of rows into compute tiles, and mask and multiply the values of a tile."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

type Index = Any  # A Python int, or a traced int32 scalar.


class Span(NamedTuple):
    start: Index
    rows: Index

    @property
    def stop(self) -> Index:
        return self.start + self.rows


class Tile(NamedTuple):
    """Rows `begin` to `end` of a loop, held in `size` rows of a buffer from row `offset`."""

    begin: Index
    end: Index
    offset: Index
    size: int
    full: bool = False  # Known at trace time to need no mask, for its tail or otherwise.
    group: int = 1  # Heads that share the tile, each with a row of its own for each position.
    by_head: bool = False  # Whether the rows are head-major, and not position-major.
    accumulator_slot: Index = 0  # In the paged pipeline, the slot of its work item's state.
    stop: Index = 0  # Under the direct schedule, the end of the tile's loop.
    valid_begin: Index | None = None  # If its loop starts early for alignment, the true start.
    min_rows: int = 0  # A static, exclusive lower bound on the tile's row count.

    @property
    def height(self) -> int:
        return self.size * self.group

    @staticmethod
    def from_span(span: Span, first: Index, size: Index, offset: Index = 0) -> Tile:
        end = span.start + lax.min(first + size, span.rows)
        return Tile(span.start + first, end, offset + first, size)

    def make_positions(self, shape: tuple[int, ...], axis: int) -> Array:
        if self.size == 1:
            return jnp.full(shape, self.begin)
        rows = lax.broadcasted_iota(jnp.int32, shape, axis)
        if self.group > 1:
            rows = lax.rem(rows, self.size) if self.by_head else lax.div(rows, self.group)
        return self.begin + rows


type TilePredicate = Callable[[Tile], Any]


def count_blocks(rows: Index, size: int) -> Index:
    return lax.div(rows + (size - 1), size)


def for_each_tile[State](
    span: Span,
    offset: Index,
    tile_sizes: tuple[int, ...],
    body: Callable[[Tile, State], State],
    state: State,
) -> State:
    """Cover `span` with tiles of the sizes `tile_sizes`, which are in decreasing order."""
    covered = count_blocks(span.rows, tile_sizes[-1]) * tile_sizes[-1]
    row_count: Index = 0
    for size in tile_sizes:
        count = lax.div(covered - row_count, size)

        def run_tile(i: Index, state: State, first: Index = row_count, size: int = size) -> State:
            return body(Tile.from_span(span, first + i * size, size, offset), state)

        state = lax.fori_loop(0, count, run_tile, state)
        row_count += count * size
    return state


def cover_nonempty_rows[State](
    span: Span,
    offset: Index,
    tile_sizes: tuple[int, ...],
    body: Callable[[Tile, State], State],
    state: State,
    is_nonempty: TilePredicate | None = None,
    is_full: TilePredicate | None = None,
) -> State:
    """Cover the non-empty rows of `span`, to a multiple of the smallest of `tile_sizes`.

    The largest size takes only tiles that are whole and `is_full`, so it needs no masks.
    """
    granularity = tile_sizes[-1]
    variants = [(tile_sizes[0], True), *((size, False) for size in tile_sizes[1:] or tile_sizes)]

    def run_tile(size: int, full: bool, row_count: Index, state: State) -> tuple[Index, State]:
        return row_count + size, body(
            Tile.from_span(span, row_count, size, offset)._replace(full=full), state
        )

    def skip_empty_rows(row_count: Index, state: State) -> tuple[Index, State]:
        assert is_nonempty
        rest = Span(span.start + row_count + granularity, span.rows - row_count - granularity)
        return row_count + granularity * (
            1 + count_empty_blocks(rest, granularity, is_nonempty)
        ), state

    def can_use_size(size: int, full: bool, row_count: Index) -> Any:
        fits = row_count + (size if full else size - granularity + 1) <= span.rows
        if is_nonempty:
            fits &= is_nonempty(Tile.from_span(span, row_count + size - granularity, granularity))
        return fits & is_full(Tile.from_span(span, row_count, size)) if full and is_full else fits

    def run_next_tile(progress: tuple[Index, State]) -> tuple[Index, State]:
        row_count = progress[0]
        branches: list[Any] = [functools.partial(run_tile, *variant) for variant in variants]
        choice: Index = len(variants) - 1
        for number in reversed(range(choice)):
            choice = lax.select(can_use_size(*variants[number], row_count), number, choice)
        if is_nonempty:
            choice = lax.select(
                is_nonempty(Tile.from_span(span, row_count, granularity)), choice, len(variants)
            )
            branches.append(skip_empty_rows)
        return lax.switch(choice, branches, *progress)

    return lax.while_loop(lambda progress: progress[0] < span.rows, run_next_tile, (0, state))[1]


def count_empty_blocks(span: Span, granularity: int, is_nonempty: TilePredicate) -> Index:
    """Return the count of empty blocks of `granularity` rows that start `span`, by bisection."""

    def halve_range(bounds: tuple[Index, Index]) -> tuple[Index, Index]:
        lower, upper = bounds
        middle = (lower + upper + 1) >> 1
        has_nonempty_rows = is_nonempty(Tile.from_span(span, 0, middle * granularity))
        return lax.select(has_nonempty_rows, lower, middle), lax.select(
            has_nonempty_rows, middle - 1, upper
        )

    bounds = jnp.int32(0), count_blocks(span.rows, granularity)
    return lax.while_loop(lambda bounds: bounds[0] < bounds[1], halve_range, bounds)[0]


def mask_tail(x: Array, tile: Tile, axis: int, fill: float) -> Array:
    """Return `x` with `fill` in the rows of `tile`, along `axis`, that are outside its loop."""
    if tile.full:
        return x
    first = tile.begin if tile.valid_begin is None else lax.max(tile.valid_begin, tile.begin)

    def mask_rows(start: int, stop: int) -> Array:
        part = lax.slice_in_dim(x, start, stop, axis=axis)
        rows = lax.broadcasted_iota(jnp.int32, part.shape, axis)
        if tile.valid_begin is None:
            inside = rows < tile.end - (tile.begin + start if start else tile.begin)
        else:  # One unsigned comparison tests both ends.
            distances = lax.bitcast_convert_type(rows + (tile.begin + start - first), jnp.uint32)
            inside = distances < jnp.uint32(tile.end - first)
        return lax.select(inside, part, jnp.full_like(part, fill))

    # The registers between the first rows and the last ones need no mask.
    granularity = 128 if axis == x.ndim - 1 else 32
    head_stop = 0 if tile.valid_begin is None else granularity
    tail_start = tile.min_rows // granularity * granularity
    if tail_start <= head_stop or x.ndim == 1:
        return mask_rows(0, x.shape[axis])
    parts = [
        lax.slice_in_dim(x, head_stop, tail_start, axis=axis),
        mask_rows(tail_start, tile.size),
    ]
    return lax.concatenate([mask_rows(0, head_stop), *parts] if head_stop else parts, axis)


def bitcast_from_bytes(x: Array, dtype: Any) -> Array:
    size = jnp.dtype(dtype).itemsize
    return lax.bitcast_convert_type(x.reshape(*x.shape[:-1], -1, size) if size > 1 else x, dtype)


def matmul(lhs: Array, rhs: Array, transpose_rhs: bool = False, rounded: bool = False) -> Array:
    """Return `lhs @ rhs` in float32. Float32 operands keep all their bits unless `rounded`."""
    if rounded:
        lhs, rhs = lhs.astype(jnp.bfloat16), rhs.astype(jnp.bfloat16)
    *batch, rows, columns = range(lhs.ndim)
    dimensions = ((columns,), (columns if transpose_rhs else rows,)), (batch, batch)
    precision = lax.Precision.HIGHEST if lhs.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot_general(lhs, rhs, dimensions, precision, jnp.float32)

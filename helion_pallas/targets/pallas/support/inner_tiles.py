"""The choice of inner tiles for one outer tile, from the block predicates of the kernel's mask."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from helion_pallas.targets.support.tiles import (
    Index,
    Span,
    Tile,
    TilePredicate,
    count_blocks,
    count_empty_blocks,
)


def for_each_nonempty_tile(
    span: Span,
    offset: Index,
    tile_sizes: tuple[int, ...],
    body: Callable[[Tile], None],
    is_nonempty: TilePredicate | None,
    is_full: TilePredicate | None,
) -> None:
    """Call `body` on tiles that cover the nonempty rows of `span`.

    The largest of `tile_sizes` is used only for full tiles, which need no mask. Empty rows are
    skipped in multiples of the smallest. The test of the next tile is in the current tile's basic
    block, where vector work hides its latency.
    """
    full_size, min_size = tile_sizes[0], tile_sizes[-1]
    partial_sizes = tile_sizes[1:] or tile_sizes

    def has_nonempty_end(position: Index, size: int) -> Any:
        """Return whether the last `min_size` rows of a tile of `size` rows need computing."""
        last = position + (size - min_size)
        if is_nonempty is None:
            return last < span.rows
        return (last < span.rows) & is_nonempty(Tile.from_span(span, last, min_size))

    def test_full_tile(position: Index) -> tuple[Index, Index]:
        is_usable = position + full_size <= span.rows
        if is_full is not None:
            is_usable &= is_full(Tile.from_span(span, position, full_size))
        elif is_nonempty is not None:
            is_usable &= has_nonempty_end(position, min_size)
            is_usable &= has_nonempty_end(position, full_size)
        return position, jnp.int32(is_usable)

    def run_full_tile(state: tuple[Index, Index]) -> tuple[Index, Index]:
        position, _ = state
        body(Tile.from_span(span, position, full_size, offset)._replace(full=True))
        return test_full_tile(position + full_size)

    def run_partial_tile(size: int, position: Index) -> Index:
        body(Tile.from_span(span, position, size, offset))
        position += size
        if is_nonempty is None:
            return position
        return lax.select(
            is_nonempty(Tile.from_span(span, position, span.rows)), position, span.rows
        )

    def skip_empty_tiles(position: Index) -> Index:
        assert is_nonempty is not None
        position += min_size
        remaining = Span(span.start + position, span.rows - position)
        return position + min_size * count_empty_blocks(remaining, min_size, is_nonempty)

    def run_partial_tile_or_skip(position: Index) -> Index:
        branches: list[Any] = [functools.partial(run_partial_tile, size) for size in partial_sizes]
        choice: Index = len(branches) - 1
        for index in reversed(range(len(branches) - 1)):
            choice = lax.select(has_nonempty_end(position, partial_sizes[index]), index, choice)
        if is_nonempty is not None:
            choice = lax.select(has_nonempty_end(position, min_size), choice, len(branches))
            branches.append(skip_empty_tiles)
        return lax.switch(choice, branches, position)

    def run_tiles(position: Index) -> Index:
        state = test_full_tile(position)
        position, _ = lax.while_loop(lambda state: state[1] > 0, run_full_tile, state)
        return lax.cond(position < span.rows, run_partial_tile_or_skip, lambda x: x, position)

    lax.while_loop(lambda position: position < span.rows, run_tiles, jnp.int32(0))


def count_needed_rows(span: Span, min_size: int, is_nonempty: TilePredicate | None) -> Index:
    """Return the rows of a short `span` without the empty tiles of `min_size` at its end."""
    row_count = count_blocks(span.rows, min_size) * min_size
    if is_nonempty is None:
        return row_count

    def has_empty_end(row_count: Index) -> Any:
        return (row_count > 0) & ~is_nonempty(Tile.from_span(span, row_count - min_size, min_size))

    return lax.while_loop(has_empty_end, lambda row_count: row_count - min_size, row_count)

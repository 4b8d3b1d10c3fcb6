"""Loops and branches. A `body` takes the tuple of loop-carried values, and returns the next."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from helion_pallas.targets.support.addresses import clamp_span
from helion_pallas.targets.support.tiles import Index, Tile, TilePredicate, cover_nonempty_rows

type TileBody = Callable[[Tile, Any], Any]


def run_if(condition: Any, body: Callable[[Any], Any], state: Any) -> Any:
    """Run `body` 0 or 1 times. In a `lax.cond`, XLA would copy the arrays that it updates."""
    return lax.fori_loop(0, jnp.int32(condition), lambda _, state: body(state), state)


def run_tile_loop(
    begin: Index,
    end: Index,
    sizes: Sequence[tuple[int, int]],
    body: TileBody,
    state: Any,
    group: int = 1,
    is_nonempty: TilePredicate | None = None,
) -> Any:
    """Cover `[begin, end)` with tiles, and run `body` on each one that `is_nonempty` accepts.

    Each `(size, min_rows)` of `sizes` is one loop, which runs while `min_rows` rows remain. Its
    tiles are full if the two are equal. A tile has `group` rows for each position.
    """
    is_static = isinstance(begin, int) and isinstance(end, int)
    row_count = end - begin if is_static else clamp_span(begin, end).rows
    for size, min_rows in sizes:
        spare_rows = row_count - min_rows + size
        count = max(spare_rows, 0) // size if is_static else lax.div(lax.max(spare_rows, 0), size)

        def run_step(
            i: Index, state: Any, first: Index = begin, size: int = size, min_rows: int = min_rows
        ) -> Any:
            start, is_full = first + i * size, min_rows == size
            stop = start + size if is_full else lax.min(start + size, end)
            tile = Tile(start, stop, 0, size, is_full, group)
            if is_nonempty:
                return run_if(is_nonempty(tile), lambda state: body(tile, state), state)
            return body(tile, state)

        state = lax.fori_loop(0, count, run_step, state)
        begin, row_count = begin + count * size, row_count - count * size
    return state


def run_block_sparse_loop(
    begin: Index,
    end: Index,
    sizes: tuple[int, ...],
    body: TileBody,
    state: Any,
    unmasked_body: TileBody | None = None,
    is_nonempty: TilePredicate | None = None,
    is_full: TilePredicate | None = None,
) -> Any:
    """Run `body` on the non-empty tiles of `[begin, end)`, or `unmasked_body` on the full ones."""

    def run_step(tile: Tile, state: Any) -> Any:
        return unmasked_body(tile, state) if unmasked_body and tile.full else body(tile, state)

    return cover_nonempty_rows(
        clamp_span(begin, end), 0, sizes, run_step, state, is_nonempty, is_full
    )

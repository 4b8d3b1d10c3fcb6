"""The loops of a scheduled kernel. A body takes the loop-carried values, and returns new ones."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from helion_pallas.targets.pallas.support.conversions import round_to_dtype
from helion_pallas.targets.support.tiles import Index, Tile, TilePredicate, count_blocks

type Body = Callable[..., Any]


def run_with_state(
    run_loop: Callable[..., Any], inits: Sequence[Any], body: Body, test: Body | None = None
) -> tuple[Array, ...]:
    """Return the final state of `run_loop(state, step)`, where the state starts as `inits`.

    Booleans are carried as int32, since a TPU cannot carry them. `step(state, *index)` calls
    `body`. If `test` is given, `run_loop` gets a third argument, which applies it to the state.
    """
    inits = [jnp.asarray(x) for x in inits]

    def pack_state(values: Sequence[Any]) -> tuple[Array, ...]:
        dtypes = (jnp.int32 if init.dtype == bool else init.dtype for init in inits)
        return tuple(map(round_to_dtype, values, dtypes, strict=True))

    def unpack_state(state: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(x != 0 if y.dtype == bool else x for x, y in zip(state, inits, strict=True))

    def run_step(state: Sequence[Array], *index: Any) -> tuple[Array, ...]:
        return pack_state(body(*index, *unpack_state(state)) or ())

    tests = [lambda state: test(*unpack_state(state))] if test else []
    return unpack_state(run_loop(pack_state(inits), run_step, *tests))


def run_range_loop(
    begin: Index, end: Index, body: Body, *inits: Any, unroll: int | None = None
) -> tuple[Array, ...]:
    """Return the state after `state = body(i, *state)` for each `i` in `[begin, end)`."""

    def run_loop(state: Any, step: Body) -> Any:
        if isinstance(begin, int) and isinstance(end, int) and end - begin == 1:
            return step(state, begin)
        return lax.fori_loop(begin, end, lambda i, state: step(state, i), state, unroll=unroll)

    return run_with_state(run_loop, inits, body)


def run_tile_loop(
    begin: Index,
    end: Index,
    size: int,
    body: Body,
    *inits: Any,
    tail_step: int | None = None,
    valid_begin: Index | None = None,
    is_nonempty: TilePredicate | None = None,
    is_full: bool = False,
    stop: Index | None = None,
) -> tuple[Array, ...]:
    """Return the state after `state = body(tile, *state)` for each tile of `[begin, end)`.

    Tiles have `size` rows, but the last has the smallest multiple of `tail_step` that holds it.
    Rows before `valid_begin` are masked. A tile is skipped unless it satisfies `is_nonempty`.
    For a non-empty part of a longer loop, `stop` is that loop's end. If `is_full`, no tile is
    partial.
    """
    step = tail_step or size
    is_static = isinstance(begin, int) and isinstance(end, int)
    is_full |= is_static and (end - begin) % size == 0 and valid_begin is None

    def run_tile(first: Index, tile_size: int, *state: Any) -> Any:
        last = first + size
        if not is_full:
            last = min(last, end) if is_static and isinstance(last, int) else lax.min(last, end)
        tile = Tile(
            first,
            last,
            0,
            tile_size,
            is_full,
            stop=end if stop is None else stop,
            valid_begin=valid_begin,
        )
        tile = tile._replace(min_rows=tile_size - step)
        if is_nonempty is None:
            return body(tile, *state)
        return run_if(is_nonempty(tile), functools.partial(body, tile), *state)

    def run_numbered_tile(number: Index, *state: Any) -> Any:
        return run_tile(begin + number * size, size, *state)

    if is_static and step == size:
        return run_range_loop(0, -((begin - end) // size), run_numbered_tile, *inits)
    step_count = count_blocks(end - begin, step)
    if stop is None:  # For an empty loop, `end - begin` may overflow.
        step_count = lax.select(jnp.less(begin, end), step_count, 0)
    if step == size:
        return run_range_loop(0, step_count, run_numbered_tile, *inits)
    steps_per_tile = size // step
    tile_count = lax.div(step_count, steps_per_tile)
    state = run_range_loop(0, tile_count, run_numbered_tile, *inits)

    def switch_on_tail(packed_state: Any, run_tail: Body) -> Any:
        tails = [lambda x, rows=rows: run_tail(x, rows) for rows in range(step, size, step)]
        return lax.switch(lax.rem(step_count, steps_per_tile), [lambda x: x, *tails], packed_state)

    return run_with_state(
        switch_on_tail, state, functools.partial(run_tile, begin + tile_count * size)
    )


def run_by_length(
    begin: Index,
    end: Index,
    size: int,
    run_one_tile: Callable[[Tile], None],
    run_any_length: Callable[[], None],
    tail_step: int,
    valid_begin: Index | None = None,
) -> None:
    """Call `run_one_tile` if `[begin, end)` fits one tile, and otherwise `run_any_length`.

    The tile is formed as in `run_tile_loop`.
    """
    step_count = lax.select(begin < end, count_blocks(end - begin, tail_step), 0)
    branches = [run_any_length]
    for rows in range(tail_step, size + 1, tail_step):
        tile = Tile(
            begin, end, 0, rows, stop=end, valid_begin=valid_begin, min_rows=rows - tail_step
        )
        branches.append(functools.partial(run_one_tile, tile))
    lax.switch(lax.select(step_count < len(branches), step_count, 0), branches)


def run_while_loop(test: Body, body: Body, *inits: Any) -> tuple[Array, ...]:
    def run_loop(state: Any, step: Body, test_state: Body) -> Any:
        return lax.while_loop(test_state, step, state)

    return run_with_state(run_loop, inits, body, test)


def run_if(condition: Any, body: Body, *inits: Any) -> tuple[Array, ...]:
    def run_branch(state: Any, step: Body) -> Any:
        return lax.cond(condition, step, lambda unchanged: unchanged, state)

    return run_with_state(run_branch, inits, body)


def run_segmented_loop(
    begin: Index,
    end: Index,
    size: int,
    body: Callable[..., Any],
    *inits: Any,
    segment_size: int,
    acquire: Callable[[Tile], None],
    skips_segments: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    """Run `run_tile_loop` with `options`, and call `acquire` before each segment of the range.

    If `skips_segments`, a segment that does not satisfy `options["is_nonempty"]` is not acquired.
    """
    is_static = isinstance(begin, int) and isinstance(end, int)

    def run_segment(segment: Tile, *state: Any) -> Any:
        acquire(segment)
        is_full = is_static and (end - begin) % size == 0
        return run_tile_loop(
            segment.begin, segment.end, size, body, *state, is_full=is_full, stop=end, **options
        )

    return run_tile_loop(
        begin,
        end,
        segment_size,
        run_segment,
        *inits,
        valid_begin=options.get("valid_begin"),
        is_nonempty=options["is_nonempty"] if skips_segments else None,
    )

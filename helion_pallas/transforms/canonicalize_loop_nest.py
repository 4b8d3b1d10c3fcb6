"""Interchange and collapse a kernel's loops into the canonical nest that `ir.nest` describes.

Iterations of the loops that enclose a store are independent, so they may be reordered. Grid loops
that determine row indices collapse into the sequence loop, which is outermost. The other grid loops
collapse into the head loop, inside the outer tile loop, so that one DMA serves all heads.
"""

import math
from collections.abc import Sequence

from helion_pallas.errors import NotPipelinable
from helion_pallas.ir import build
from helion_pallas.ir.gathers import find_paged_indices
from helion_pallas.ir.graph import (
    find_accesses,
    find_nodes,
    replace_effects,
    substitute_nodes,
    walk_nodes,
)
from helion_pallas.ir.indices import MAX_INDEX, get_static_range, match_tile_offset
from helion_pallas.ir.nodes import Dot, Kernel, Loop, Node, Reduce, Store, Tile, Value

_ACCUMULATE_HINT = "Accumulate in a variable, and store it after the inner loop."


def canonicalize_loop_nest(kernel: Kernel) -> Kernel:
    """Return `kernel` as a canonical nest, or raise `NotPipelinable` if it has no such form."""
    enclosing_loops, stores = _split_perfect_nest(kernel)
    outer = _find_outer_tile_loop(enclosing_loops, stores)
    inner_loops = _find_inner_tile_loops(outer, enclosing_loops, stores)
    _check_rows_are_independent(outer, stores)

    row_variables = _find_row_variables([outer, *inner_loops], stores)
    grid_loops = [loop for loop in enclosing_loops if loop is not outer]
    sequence_loops = [loop for loop in grid_loops if loop.index in row_variables]
    head_loops = [loop for loop in grid_loops if loop.index not in row_variables]
    sequence_loop, sequence_indices = _collapse_loops(sequence_loops, "b")
    head_loop, head_indices = _collapse_loops(head_loops, "h")

    head_loop = head_loop.replace(effects=stores)
    outer = outer.replace(effects=(head_loop,))
    sequence_loop = sequence_loop.replace(effects=(outer,))
    return replace_effects(
        kernel, substitute_nodes([sequence_loop], sequence_indices | head_indices)
    )


def _find_row_variables(tile_loops: Sequence[Loop], stores: Sequence[Store]) -> set[Node]:
    """Return the variables in row offsets, in gather indices and in the bounds of `tile_loops`."""
    variables: set[Node] = set()
    for access in find_accesses(stores):
        if access.index and (tile_offset := match_tile_offset(access.index[0])):
            _, offset = tile_offset
            variables |= offset.free
    for loop in tile_loops:
        variables |= loop.begin.free | loop.end.free
    for gather in find_paged_indices(stores):
        variables |= gather.index.free
    return variables


def _split_perfect_nest(kernel: Kernel) -> tuple[list[Loop], tuple[Store, ...]]:
    """Return the loops that enclose the stores of `kernel`, outermost first, and those stores."""
    enclosing_loops: list[Loop] = []
    effects = kernel.effects
    while loops := [effect for effect in effects if isinstance(effect, Loop)]:
        loop = loops[-1]
        if len(effects) > 1 or loop.iter_args:
            raise NotPipelinable(
                "A loop that stores cannot have loop-carried values, or other stores outside it.",
                loop.location,
                f"{_ACCUMULATE_HINT} Give unrelated stores a top-level loop each.",
            )
        enclosing_loops.append(loop)
        effects = loop.effects
    return enclosing_loops, tuple(effect for effect in effects if isinstance(effect, Store))


def _find_outer_tile_loop(enclosing_loops: Sequence[Loop], stores: Sequence[Store]) -> Loop:
    tile_loops = [loop for loop in enclosing_loops if isinstance(loop.index, Tile)]
    if len(tile_loops) > 1:
        raise NotPipelinable(
            "This store is inside two tile loops.",
            stores[0].location,
            f"{_ACCUMULATE_HINT} Index heads with `hl.grid` or `:`, and features with `:`.",
        )
    if not tile_loops:
        raise NotPipelinable(
            "This store is outside every tile loop.",
            stores[0].location,
            "Store rows from a tile loop: `for t in hl.tile(begin, end): out[t, h, :] = ...`.",
        )
    return tile_loops[0]


def _find_inner_tile_loops(
    outer: Loop, enclosing_loops: Sequence[Loop], stores: Sequence[Store]
) -> list[Loop]:
    """Return the tile loops that `stores` depend on, or raise `NotPipelinable`."""
    loops_in_bounds = find_nodes(Loop, (outer.begin, outer.end))
    candidates = [*find_nodes(Loop, stores), *loops_in_bounds]
    inner_loops = [loop for loop in candidates if isinstance(loop.index, Tile)]
    for loop in inner_loops:
        if loop in loops_in_bounds or any(other.index in loop.free for other in inner_loops):
            raise NotPipelinable(
                "Tile loops inside the outer tile loop must follow one another.",
                loop.location,
                "Fuse the two loops, or give each a top-level loop.",
            )
        if not loop.free <= {enclosing.index for enclosing in enclosing_loops}:
            raise NotPipelinable(
                "This tile loop is inside a loop that has loop-carried values.",
                loop.location,
                "Interchange the two loops, so that the `hl.grid` loop is the inner one.",
            )
        if outer.index not in loop.free:
            raise NotPipelinable(
                f"This loop does not depend on `{outer.index.name}`, the tile that is stored.",
                loop.location,
                "Give it a top-level loop of its own, and store its result.",
            )
        if outer.index in loop.begin.free | loop.end.free:
            raise NotPipelinable(
                "The bounds of this loop depend on the outer tile, and no mask implies them.",
                loop.location,
                "Loop over the whole sequence, and mask with `torch.where` on the tiles' indices.",
            )
    return inner_loops


def _check_rows_are_independent(outer: Loop, stores: Sequence[Store]) -> None:
    """Raise `NotPipelinable` if a value in `stores` reduces over the tile of `outer`."""
    for node in walk_nodes(stores):
        match node:
            case Reduce(_, value, axis):
                reduced_dim = value.shape[axis]
            case Dot(lhs):
                reduced_dim = lhs.shape[-1]
            case _:
                continue
        if reduced_dim is outer.index:
            raise NotPipelinable(
                f"This reduces over `{outer.index.name}`, the tile that is stored.",
                node.location,
                "Reduce over the sequence in an inner tile loop.",
            )


def _collapse_loops(loops: Sequence[Loop], default_name: str) -> tuple[Loop, dict[Node, Node]]:
    """Collapse the grid loops `loops` into one loop from 0, with an empty body.

    Returns that loop, and each original index as an expression of its index. That index is named
    `default_name`, unless there is exactly one loop to take a name from.
    """
    ranges = []
    for loop in loops:
        loop_range = get_static_range(loop)
        if loop_range is None:
            raise NotPipelinable(
                "An `hl.grid` loop around a store needs bounds that are known at compile time.",
                loop.location,
                "Compute the bounds from shapes, or use `hl.tile` for a range of rows.",
            )
        ranges.append(loop_range)
    trip_counts = [len(loop_range) for loop_range in ranges]
    if (trip_count := math.prod(trip_counts)) > MAX_INDEX:
        raise NotPipelinable(
            f"These `hl.grid` loops have {trip_count:,} iterations, too many for one int32 index.",
            loops[0].location,
            "Use `hl.tile` for one of them.",
        )
    flat_index = build.create_index_variable(
        loops[0].index.name if len(loops) == 1 else default_name
    )
    indices: dict[Node, Node] = {}
    for depth, loop in enumerate(loops):
        stride = math.prod(trip_counts[depth + 1 :])
        index: Value = build.apply("floor_divide", flat_index, max(stride, 1))
        if depth > 0:
            index = build.apply("remainder", index, max(trip_counts[depth], 1))
        index = build.apply("add", index, ranges[depth].start)
        indices[loop.index] = index.replace(name=loop.index.name)
    location = loops[0].location if loops else None
    return build.build_loop(flat_index, trip_count, location=location), indices

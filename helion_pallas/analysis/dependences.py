"""Classify each loop by the dependences between its iterations, as MLIR's iterator types do.

Every statement about a loop holds for fixed values of the indices of the loops that enclose it.
"""

import enum
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from helion_pallas.analysis.combiners import infer_combiner
from helion_pallas.ir.affine import ONE, Terms, decompose_affine, flatten_operands, match_iota
from helion_pallas.ir.direct import Scatter, TileSize, find_all_accesses, has_prints, is_write
from helion_pallas.ir.gathers import split_index_mask
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.nodes import (
    Const,
    Elementwise,
    Iota,
    Kernel,
    Loop,
    Node,
    TileBound,
    TileIndex,
    Value,
)


class IteratorType(enum.Enum):
    """The orders in which the iterations of a loop may run."""

    PARALLEL = "parallel"
    """Any order. Iterations may be concurrent given hardware atomics or disjoint accesses."""
    REDUCTION = "reduction"
    """Any partition into ranges, whose states the loop's `infer_combiner` merges."""
    SEQUENTIAL = "sequential"
    """Only the order of the source. This includes every `if` and `while`."""


def infer_iterator_types(kernel: Kernel) -> dict[Node, IteratorType]:
    """Return the iterator type of each loop in `kernel`, keyed by the loop's `index`.

    The outermost `kernel.grid_rank` loops are parallel by declaration, unless their iterations may
    share an element of an atomic whose order is observable, such as a shared counter or a lock.
    Equal expressions are recognized only if they are one node, so `simplify` should run first.
    """
    declared_loops = find_declared_parallel_loops(kernel)
    iterator_types: dict[Node, IteratorType] = {}
    for loop in find_nodes(Loop, kernel.effects):
        iterator_types[loop.index] = _classify_loop(loop, loop in declared_loops)
    return iterator_types


def find_declared_parallel_loops(kernel: Kernel) -> list[Loop]:
    """Return the outermost `kernel.grid_rank` loops of `kernel`, outermost first."""
    loops: list[Loop] = []
    effects = kernel.effects
    while len(loops) < kernel.grid_rank and len(effects) == 1 and isinstance(effects[0], Loop):
        loops.append(effects[0])
        effects = effects[0].effects
    return loops


def has_disjoint_accesses(loop: Loop) -> bool:
    """Return whether no iteration of `loop` can access an element that another one writes.

    A print counts as a write that all iterations share.
    """
    if has_prints(loop.body):
        return False
    inner_loops: dict[Node, Loop] = {inner.index: inner for inner in find_nodes(Loop, loop.body)}
    accesses = find_all_accesses(loop.body)
    written_buffers = {access.buffer for access in accesses if is_write(access)}
    footprints = {}
    for access in accesses:
        if access.buffer in written_buffers:
            footprints[access] = [_compute_footprint(x, loop, inner_loops) for x in access.index]
    for write, other in itertools.product(filter(is_write, footprints), footprints):
        if write.buffer is not other.buffer:
            continue
        if not any(map(_separates_iterations, footprints[write], footprints[other], strict=True)):
            return False
    return True


def _classify_loop(loop: Loop, is_declared_parallel: bool) -> IteratorType:
    if loop.condition is not None:
        return IteratorType.SEQUENTIAL
    if loop.yields != loop.iter_args:
        if not loop.effects and infer_combiner(loop) is not None:
            return IteratorType.REDUCTION
        return IteratorType.SEQUENTIAL
    is_ordered = has_prints([loop]) or any(map(_is_order_observable, find_nodes(Scatter, [loop])))
    if is_declared_parallel and not is_ordered:
        return IteratorType.PARALLEL
    return IteratorType.PARALLEL if has_disjoint_accesses(loop) else IteratorType.SEQUENTIAL


def _is_order_observable(scatter: Scatter) -> bool:
    return scatter.old_value is not None or scatter.atomic in ("xchg", "cas")


class _Footprint(NamedTuple):
    """The indices of an access along one axis: `stride * iteration + base + [lower, upper]`.

    `iteration` is an integer that is different in each iteration, and `base` is loop-invariant.
    """

    counter: str | None
    """What `iteration` counts: "position", "tile", or None if `stride` is 0."""
    stride: int
    base: Terms
    lower: int
    upper: int


def _separates_iterations(first: _Footprint | None, second: _Footprint | None) -> bool:
    """Return whether `first` and `second` share no index when their iterations differ."""
    if first is None or second is None:
        return False
    if (first.counter, first.stride, first.base) != (second.counter, second.stride, second.base):
        return False
    if first.stride == 0:
        return first.upper < second.lower or second.upper < first.lower
    return max(first.upper - second.lower, second.upper - first.lower) < abs(first.stride)


def _compute_footprint(
    index: Value, loop: Loop, inner_loops: Mapping[Node, Loop]
) -> _Footprint | None:
    """Return the footprint of `index` in one iteration of `loop`, or None if it is not affine."""
    counter = None
    base = Counter[Value]()
    stride = lower = upper = 0
    pending_terms = list(decompose_affine(split_index_mask(index)[0]).items())
    while pending_terms:
        term, coefficient = pending_terms.pop()
        term = match_iota(term) or term
        if term is ONE:
            lower += coefficient
            upper += coefficient
        elif term_counter := _match_iteration_counter(term, loop, inner_loops):
            # A second counter term could select another row of the same tile, as in
            # `i[:, None] + i[None]`.
            if counter is not None:
                return None
            counter, stride = term_counter, coefficient
        elif not term.shape and term.free <= loop.free:
            base[term] += coefficient
        elif term_range := _match_range(term, inner_loops):
            begin, length = term_range
            pending_terms += [(x, coefficient * scale) for x, scale in begin.items()]
            lower += min(coefficient * (length - 1), 0)
            upper += max(coefficient * (length - 1), 0)
        else:
            return None
    return _Footprint(counter, stride, dict(base), lower, upper)


def _match_iteration_counter(
    term: Value, loop: Loop, inner_loops: Mapping[Node, Loop]
) -> str | None:
    """Return "position" or "tile" if `term` differs in each iteration of `loop`, else None.

    The string names what `term` counts: the loop's positions, or its tiles.
    """
    match term:
        case TileIndex(tile) | TileBound(tile, "begin") if tile is loop.index:
            return "position"
        case Elementwise("floor_divide", (TileBound(tile, "begin"), size)) if tile is loop.index:
            is_tile_size = isinstance(size, TileSize) and size.tile is tile
            is_fixed_size = isinstance(size, Const) and size.value == tile.fixed_size
            return "tile" if is_tile_size or is_fixed_size else None
    inner_loop = _get_indexing_loop(term, inner_loops)
    if inner_loop is not None:
        for bounds in _iterate_bounds(inner_loop):
            match bounds:
                case TileBound(first, "begin"), TileBound(last, "end"):
                    if first is last is loop.index:
                        return "position"
    return "position" if term is loop.index else None


def _match_range(term: Value, inner_loops: Mapping[Node, Loop]) -> tuple[Terms, int] | None:
    """Return `(begin, length)` if `term` is in `[begin, begin + length)` for a static `length`."""
    if isinstance(term, Iota):
        return {}, max(term.size, 1)
    inner_loop = _get_indexing_loop(term, inner_loops)
    if inner_loop is None:
        return None
    for begin, end in _iterate_bounds(inner_loop):
        length = decompose_affine(Elementwise("subtract", (end, begin)))
        if length.keys() == {ONE}:
            return decompose_affine(begin), max(length[ONE], 1)
    return None


def _get_indexing_loop(term: Value, loops: Mapping[Node, Loop]) -> Loop | None:
    """Return the loop in `loops` whose index, `tile.index` or `tile.begin` is `term`, or None."""
    match term:
        case TileIndex(tile) | TileBound(tile, "begin"):
            return loops.get(tile)
    return loops.get(term)


def _iterate_bounds(loop: Loop) -> Iterator[tuple[Value, Value]]:
    """Yield `(begin, end)` pairs that contain the range of `loop`, such as its unclamped bounds."""
    return itertools.product(
        flatten_operands("maximum", loop.begin), flatten_operands("minimum", loop.end)
    )

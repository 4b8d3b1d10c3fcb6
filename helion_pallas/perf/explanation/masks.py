"""Find the masks that make a matmul or a load unnecessary, and the iterations that they keep."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from helion_pallas.analysis.value_ranges import TRUE, compute_condition_range
from helion_pallas.ir import build
from helion_pallas.ir.affine import analyze_contiguity
from helion_pallas.ir.direct import Gather
from helion_pallas.ir.graph import find_nodes, substitute_nodes, walk_nodes
from helion_pallas.ir.nodes import (
    Buffer,
    Const,
    Dot,
    Kernel,
    Loop,
    Node,
    Tile,
    TileBound,
    Type,
    Value,
    Var,
)
from helion_pallas.ir.ops import DType
from helion_pallas.perf.explanation.iterations import (
    MAX_BATCH_SIZE,
    IterationBatch,
    IterationSpace,
    count_static_elements,
    get_batch_size,
    get_free_variables,
    get_header_variables,
)
from helion_pallas.transforms.analyze_masks import infer_facts, split_conjunction
from helion_pallas.transforms.simplify import simplify_nodes

_MAX_UNSPLIT_ROWS = 8  # The mask of a range this short is evaluated row by row.
_NODE_WORK = 400  # For one node of one mask, in the units of `WorkBudget`.
# A key of `IterationBatch.indices`, for an iteration's position in the batch before any bisection.
_POSITION = build.create_index_variable("position")


def find_conditions(kernel: Kernel, space: IterationSpace) -> dict[Node, tuple[Value, ...]]:
    """Return, for each `Dot` and `Gather`, the conditions without which it affects no result.

    A condition is a boolean value that `space` can evaluate, so it never depends on floats.
    """
    nodes = list(walk_nodes(kernel.effects))
    masks: dict[Value, None] = {}
    for node in nodes:
        if isinstance(node, Value) and node.dtype.is_float and not isinstance(node, Gather):
            operands = [x for x in node.get_operands() if isinstance(x, Value)]
            masks |= dict.fromkeys(x for x in operands if x.dtype is DType.BOOL)
    conditions: dict[Node, tuple[Value, ...]] = defaultdict(tuple)
    for mask in masks:
        for masked_value in (False, True):
            space.budget.consume_work(_NODE_WORK * len(nodes))
            conjuncts = tuple(
                x if value else build.apply("invert", x)
                for x, value in split_conjunction(mask, not masked_value)
                if space.can_evaluate(x)
            )
            live_nodes = _find_live_nodes(kernel, space, mask, masked_value)
            for node in nodes:
                if isinstance(node, Dot | Gather) and node not in live_nodes:
                    conditions[node] += conjuncts
    return conditions


def _find_live_nodes(kernel: Kernel, space: IterationSpace, mask: Value, value: bool) -> set[Node]:
    """Return the nodes that affect a result in an iteration where all of `mask` equals `value`."""
    facts = infer_facts(kernel.effects, {mask: float(value)})

    def get_live_operands(node: Node) -> Iterable[Node]:
        if (fact := facts.get(node)) is None:
            return node.get_operands()
        return [fact] if isinstance(fact, Node) else []

    # A loop-carried value reaches later iterations, where `mask` may differ.
    roots = [*kernel.effects, *space.get_enclosing_loops([mask]), *mask.get_operands()]
    return {mask, *walk_nodes(roots, operands=get_live_operands)}


class IterationRanges(NamedTuple):
    """The iterations in `batch`, each with the rows `[begin, end)` of one more loop."""

    batch: IterationBatch
    begin: np.ndarray
    end: np.ndarray

    def take(self, selection: np.ndarray) -> IterationRanges:
        return IterationRanges(
            self.batch.take(selection), self.begin[selection], self.end[selection]
        )


class _RangeLoad(NamedTuple):
    """A `load` whose `axis` a range of rows indexes, with scalars that bound it over the range."""

    load: Gather
    axis: int
    lower: Var
    upper: Var

    def build_bounded_value(self) -> Value:
        """Return a value to which interval arithmetic gives the bounds `lower` and `upper`."""
        is_nonzero = build.cast_value(self.load, DType.BOOL)
        if self.load.dtype is not DType.BOOL:
            return build.apply("where", is_nonzero, self.lower, self.upper)
        return build.apply(
            "bitwise_or", self.lower, build.apply("bitwise_and", self.upper, is_nonzero)
        )


class UnmaskedIterations:
    """The iterations of the nest `loops` in which all `conditions` hold.

    The rows of one tile loop, `range_loop`, are not enumerated. They are kept as ranges, which are
    bisected until interval arithmetic decides the conditions.

    Args:
        used_variables: If not None, the loop indices that the caller reads. Each of their values
            then occurs at least once, but not necessarily once for each iteration.
    """

    def __init__(
        self,
        space: IterationSpace,
        loops: Sequence[Loop],
        conditions: Sequence[Value],
        used_variables: frozenset[Node] | None = None,
    ) -> None:
        self._space, self._loops = space, loops
        self._used_variables = get_free_variables(conditions) | (used_variables or frozenset())
        self.range_loop = _choose_range_loop(loops, conditions, used_variables or frozenset())
        self._tile = self.range_loop.index if self.range_loop else Tile()
        self._needs_one_range = used_variables is not None and self._tile not in used_variables
        self._invariants = _create_invariant_variables(conditions, self._tile)
        replacements = {x: build.broadcast_to(v, x.shape) for x, v in self._invariants.items()}
        self._conditions = substitute_nodes(conditions, replacements)
        is_full: Value = TRUE
        is_nonempty: Value = TRUE
        self._range_loads = [*_find_range_loads(self._conditions, self._tile)]
        bounded_loads = {x.load: x.build_bounded_value() for x in self._range_loads}
        for condition in substitute_nodes(self._conditions, bounded_loads):
            bounds = compute_condition_range(condition, lambda x: isinstance(x, Var | Const))
            is_full = build.apply("bitwise_and", is_full, bounds.lower)
            is_nonempty = build.apply("bitwise_and", is_nonempty, bounds.upper)
        self._predicates = simplify_nodes([is_full, is_nonempty])

    def __iter__(self) -> Iterator[IterationRanges]:
        """Yield the unmasked ranges.

        Each `weight` includes the unmasked fraction of static axes.
        """
        space, loop = self._space, self.range_loop
        used_variables = self._used_variables | (get_header_variables(loop) if loop else set())
        for batch in space.iterate_batches(
            [x for x in self._loops if x is not loop], used_variables
        ):
            zeros = np.zeros(len(batch.weight), np.int64)
            begin, end = space.get_bounds(loop, batch) if loop else (zeros, zeros + 1)
            indices = batch.indices | {_POSITION: np.arange(len(zeros))}
            for value, variable in self._invariants.items():
                evaluated = space.evaluate(value, batch.indices).reshape(-1)
                indices[variable] = np.broadcast_to(evaluated, zeros.shape)
            ranges = IterationRanges(batch._replace(indices=indices), begin, end)
            yield from self._bisect_ranges(ranges.take(begin < end), np.zeros(len(zeros), bool))

    def _bisect_ranges(
        self, ranges: IterationRanges, is_finished: np.ndarray
    ) -> Iterator[IterationRanges]:
        """Yield the unmasked parts of `ranges`, bisecting each range that is partly masked.

        `is_finished` marks the iterations of the batch that need no further range.
        """
        batch, begin, end = ranges
        if not len(begin):
            return
        self._space.budget.consume_array_operation(len(begin) * (8 + 2 * len(batch.indices)))
        indices, ends = batch.indices | {self._tile: begin}, {self._tile: end}
        for load, axis, lower, upper in self._range_loads:
            bounds = self._space.get_value_bounds(load, axis, indices, end - begin)
            indices[lower], indices[upper] = bounds
        is_full, is_nonempty = (
            np.broadcast_to(self._space.evaluate(x, indices, ends), begin.shape)
            for x in self._predicates
        )
        if is_full.any():
            yield ranges.take(np.flatnonzero(is_full))
        positions = batch.indices[_POSITION]
        is_finished[positions[is_full & self._needs_one_range]] = True
        is_partial = is_nonempty & ~is_full & ~is_finished[positions]
        is_short = end - begin <= _MAX_UNSPLIT_ROWS
        yield from self._evaluate_rows(ranges.take(np.flatnonzero(is_partial & is_short)))
        partial = np.flatnonzero(is_partial & ~is_short)
        for start in range(0, len(partial), MAX_BATCH_SIZE // 2):
            halves = ranges.take(partial[start : start + MAX_BATCH_SIZE // 2].repeat(2))
            middle = (halves.begin[::2] + halves.end[::2]) // 2
            halves.end[::2], halves.begin[1::2] = middle, middle
            yield from self._bisect_ranges(halves, is_finished)

    def _evaluate_rows(self, ranges: IterationRanges) -> Iterator[IterationRanges]:
        """Yield each row of `ranges` that has an unmasked element, as a range of its own."""
        space, batch_size = self._space, get_batch_size(self._conditions)
        for batch in space.expand_ranges(ranges.batch, self._tile, *ranges[1:], batch_size):
            # Conditions of one shape are conjuncts of one mask.
            masks_by_shape = defaultdict(list)
            for condition in self._conditions:
                masks_by_shape[condition.shape].append(space.evaluate(condition, batch.indices))
            weight, row = batch.weight, batch.indices[self._tile]
            for masks in masks_by_shape.values():
                mask = functools.reduce(np.logical_and, masks)
                weight = weight * mask.mean(tuple(range(mask.ndim - 1)))
            rows = IterationRanges(batch._replace(weight=weight), row, row + 1)
            yield rows.take(np.flatnonzero(weight))


def _choose_range_loop(
    loops: Sequence[Loop], conditions: Sequence[Value], used_variables: frozenset[Node]
) -> Loop | None:
    """Return the tile loop along which interval arithmetic can best decide `conditions`."""
    excluded = {bound.tile for bound in find_nodes(TileBound, conditions)}
    excluded_variables = frozenset().union(excluded, *map(get_header_variables, loops))
    gathered = get_free_variables(find_nodes(Gather, conditions))
    masked = get_free_variables(conditions)

    def get_priority(loop: Loop) -> tuple[bool, ...]:
        is_unused = loop.index not in used_variables
        return loop.index in masked, loop.index not in gathered, is_unused == bool(conditions)

    candidates = [
        x for x in loops if isinstance(x.index, Tile) and x.index not in excluded_variables
    ]
    return max(reversed(candidates), key=get_priority, default=None)


def _find_range_loads(conditions: Sequence[Value], tile: Node) -> Iterator[_RangeLoad]:
    for load in find_nodes(Gather, conditions):
        axes = [axis for axis, index in enumerate(load.index) if tile in index.free]
        if len(axes) != 1 or load.mask or load.dtype not in (DType.BOOL, DType.INT32):
            continue
        is_contiguous = analyze_contiguity(load)[axes[0]].axis is not None
        if is_contiguous and count_static_elements(load.shape) == 1:
            yield _RangeLoad(load, axes[0], Var(Type(load.dtype)), Var(Type(load.dtype)))


def _create_invariant_variables(conditions: Sequence[Value], tile: Node) -> dict[Value, Var]:
    """Return a new variable for each maximal scalar in `conditions` that is invariant in `tile`."""

    def is_invariant(node: Node) -> bool:
        if not isinstance(node, Value) or isinstance(node, Buffer | Const):
            return False
        return tile not in node.free and count_static_elements(node.shape) == 1

    nodes = walk_nodes(conditions, stop=is_invariant)
    return {x: Var(Type(x.dtype)) for x in nodes if isinstance(x, Value) and is_invariant(x)}

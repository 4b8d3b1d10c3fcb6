"""The roofline bound of a program: the minimum work that its loops and masks require.

It is computed from the loops as they are written, so no schedule, config or tile size affects it.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from helion_pallas.config import Config
from helion_pallas.ir.affine import get_varying_axes
from helion_pallas.ir.direct import Gather, IndexedAccess, Scatter
from helion_pallas.ir.graph import find_nodes, walk_nodes
from helion_pallas.ir.host import Argument, Launch, LaunchResult, Program
from helion_pallas.ir.nodes import Buffer, Dot, Loop, Node, Tile, TileIndex, Value
from helion_pallas.perf.explanation.iterations import (
    IterationBatch,
    IterationSpace,
    UnknownWorkError,
    count_static_elements,
    get_batch_size,
    get_free_variables,
    is_in_bounds,
)
from helion_pallas.perf.explanation.masks import (
    IterationRanges,
    UnmaskedIterations,
    find_conditions,
)
from helion_pallas.perf.work_budget import WorkBudget, WorkLimitError
from helion_pallas.targets import xla
from helion_pallas.transforms.convert_accesses import convert_to_gather_scatter
from helion_pallas.transforms.simplify import simplify
from helion_pallas.transforms.split_int64 import split_int64

ROOFLINE_WORK_LIMIT = 100_000_000  # In the units of `WorkBudget`.
# An array smaller than this fraction of the results' bytes is counted in full, without analysis.
_NEGLIGIBLE_FRACTION = 1e-4
_SORT_WORK_FACTOR = 30  # A sort's work, as a multiple of an elementwise operation's.


class Floor(NamedTuple):
    """The roofline bound of a call: its compulsory HBM bytes and its useful matmul FLOPs."""

    bytes: int
    flops: int


class Roofline:
    """Accumulates the roofline bounds of the programs that one call runs.

    Attributes:
        floor: The sum of their bounds, or None if one is unknown.
        error: The reason why `floor` is None, or an empty string.
        array_bytes: The compulsory bytes of each kernel operand that holds an argument, by name.
    """

    def __init__(self) -> None:
        self.floor: Floor | None = Floor(0, 0)
        self.error = ""
        self.array_bytes: Counter[str] = Counter()
        self._budget = WorkBudget(ROOFLINE_WORK_LIMIT)

    def set_unknown(self, error: str) -> None:
        self.floor, self.error = None, self.error or error
        self.array_bytes.clear()

    def add_program(self, program: Program, values: Sequence[np.ndarray | None]) -> None:
        """Add the bound of `program`, which no scheduling pass has changed.

        `values` has the value of each of its arguments, or None if that is unknown.
        """
        if self.floor is None:
            return
        try:
            floor = self._compute_floor(split_int64(program), values)
        except UnknownWorkError as error:
            self.set_unknown(str(error))
        except WorkLimitError:
            self.set_unknown("its masks and indices have too many elements to evaluate")
        else:
            self.floor = Floor(self.floor.bytes + floor.bytes, self.floor.flops + floor.flops)

    def _compute_floor(self, program: Program, values: Sequence[np.ndarray | None]) -> Floor:
        pairs = zip(program.arguments, values, strict=True)
        host = _HostEvaluator(program, {x: value for x, value in pairs if value is not None})
        argument_bytes: Counter[Argument] = Counter()
        updated = program.updated.values()
        results = [x for i, x in enumerate(program.results) if i not in updated]
        result_bytes, flops = sum(map(_count_bytes, results)), 0
        for launch in find_nodes(Launch, program.results):
            analysis = _LaunchAnalysis(launch, host, self._budget)
            flops += analysis.count_flops()
            fractions: dict[Value, float] = {}
            for buffer, fraction in analysis.get_accessed_fractions(
                _NEGLIGIBLE_FRACTION * result_bytes
            ):
                fractions[launch.get_operand(buffer)] = fraction
                self.array_bytes[buffer.name] += round(fraction * _count_bytes(buffer))
            argument_bytes |= _count_argument_bytes(fractions)
        accessed_bytes = sum(min(size, _count_bytes(x)) for x, size in argument_bytes.items())
        return Floor(result_bytes + accessed_bytes, flops)


def _count_bytes(array: Value) -> int:
    return math.prod(array.type.static_shape) * array.dtype.itemsize


def _count_argument_bytes(fractions: Mapping[Value, float]) -> Counter[Argument]:
    """Return the accessed bytes of each argument, from the accessed `fractions` of host values."""

    def get_sources(node: Node) -> Iterable[Node]:
        if isinstance(node, LaunchResult):
            return [node.launch.get_operand(node.buffer)]
        return node.get_operands()

    sizes: Counter[Argument] = Counter()
    for value, fraction in fractions.items():
        for source in walk_nodes([value], operands=get_sources):
            if isinstance(source, Argument) and source.shape:
                sizes[source] += round(fraction * min(_count_bytes(value), _count_bytes(source)))
    return sizes


class _HostEvaluator:
    """Computes the integer arrays of host code, by running it on the `xla` target."""

    def __init__(self, program: Program, arguments: Mapping[Argument, np.ndarray]) -> None:
        self._program, self._arguments = program, arguments
        self.get_value = functools.cache(self._compute_value)

    def _compute_value(self, array: Value) -> np.ndarray:
        if array in self._arguments:
            return self._arguments[array]  # type: ignore[index]
        if launches := find_nodes(Launch, [array]):
            line = launches[-1].kernel.location.line
            raise UnknownWorkError(f"it depends on what the loop at line {line} stores")
        sources = tuple(find_nodes(Argument, [array]))
        if unknown := [x.name for x in sources if x not in self._arguments]:
            raise UnknownWorkError(f"it depends on the values in `{unknown[0]}`")
        subprogram = self._program._replace(
            arguments=sources, results=(array,), returns_tuple=False, updated={}
        )
        module, scope = xla.emit(subprogram, Config(), is_paged=False), {"__name__": "generated"}
        exec(module.source, scope)
        function: Any = scope[module.entry]
        return np.asarray(jax.jit(function)(*(self._arguments[x] for x in sources)))


class _AccessPattern(NamedTuple):
    """An access's `indices` on some axes of its array, in the iterations of `loops`.

    It executes where its own `mask` is true, and is needed where all `conditions` hold.
    """

    indices: tuple[Value, ...]
    mask: Value | None
    conditions: tuple[Value, ...]
    loops: tuple[Loop, ...]


class _LaunchAnalysis:
    """Computes the useful FLOPs and the accessed array elements of one launch."""

    def __init__(self, launch: Launch, host: _HostEvaluator, budget: WorkBudget) -> None:
        self._launch = launch
        kernel = simplify(convert_to_gather_scatter(simplify(launch.kernel)))
        self._space = IterationSpace(
            kernel, lambda buffer: host.get_value(launch.get_operand(buffer)), budget
        )
        self._conditions = find_conditions(kernel, self._space)
        self._get_accessed_fraction = functools.cache(self._compute_accessed_fraction)
        self._enclosing_loops: dict[Node, tuple[Loop, ...]] = {}
        self._record_enclosing_loops(kernel.effects, ())

    def _record_enclosing_loops(
        self, roots: Iterable[Node], enclosing_loops: tuple[Loop, ...]
    ) -> None:
        """Record, for each node under `roots`, the loops and branches that enclose it."""

        def get_unconditional_operands(node: Node) -> Iterable[Node]:
            if isinstance(node, Loop):
                return node.begin, node.end, *node.init_args, *filter(None, [node.condition])
            return node.get_operands()

        nodes = [
            x
            for x in walk_nodes(roots, operands=get_unconditional_operands)
            if x not in self._enclosing_loops
        ]
        self._enclosing_loops |= dict.fromkeys(nodes, enclosing_loops)
        for node in nodes:
            if isinstance(node, Loop):
                self._record_enclosing_loops(node.body, (*enclosing_loops, node))

    def count_flops(self) -> int:
        space, count_iterations = self._space, functools.cache(self._count_iterations)
        total = 0.0
        for dot, enclosing_loops in self._enclosing_loops.items():
            if not isinstance(dot, Dot):
                continue
            branches = [loop for loop in enclosing_loops if loop.condition]
            loops = space.get_enclosing_loops([*branches, dot])
            conditions = tuple(
                x for x in self._conditions[dot] if {*space.get_enclosing_loops([x])} <= {*loops}
            )
            dims = (*dot.lhs.shape, dot.shape[-1])
            flops: float = 2 * count_static_elements(dims)
            for loop in loops:
                # The matmul runs once for all the rows of a tile that is not among its dimensions.
                if isinstance(loop.index, Tile) and loop.index not in dims:
                    flops /= loop.index.fixed_size or 1
            total += flops * count_iterations(loops, conditions)
        return round(total)

    def _count_iterations(self, loops: Sequence[Loop], conditions: Sequence[Value]) -> float:
        iterations = UnmaskedIterations(self._space, loops, conditions)
        return sum(float(np.sum(batch.weight * (end - begin))) for batch, begin, end in iterations)

    def get_accessed_fractions(self, min_bytes: float) -> Iterator[tuple[Buffer, float]]:
        """Yield `(buffer, accessed fraction)` for each operand that is derived from an argument.

        The fraction is 1 for an operand under `min_bytes`.
        """
        accesses_by_array: dict[Value, list[IndexedAccess]] = defaultdict(list)
        for node in self._enclosing_loops:
            if isinstance(node, Gather | Scatter) and _count_bytes(node.buffer):
                accesses_by_array[self._launch.get_operand(node.buffer)].append(node)
        for array, accesses in accesses_by_array.items():
            if not _count_argument_bytes({array: 1}):
                continue
            shape, fraction = accesses[0].buffer.type.static_shape, 1.0
            is_negligible = _count_bytes(array) < min_bytes
            for group in [] if is_negligible else self._group_dependent_axes(accesses):
                axes = [axis for axis in range(len(shape)) if axis in group]
                patterns = tuple(self._get_access_pattern(x, axes, group) for x in accesses)
                fraction *= self._get_accessed_fraction(tuple(shape[x] for x in axes), patterns)
            yield accesses[0].buffer, fraction

    def _group_dependent_axes(self, accesses: Sequence[IndexedAccess]) -> list[set[Any]]:
        """Partition the array's axes into groups that share no loop, slice, mask or condition.

        Each group can then be enumerated separately. A group holds its axis numbers, each access
        whose mask depends on them, and each condition that does.
        """
        get_loops = self._space.get_enclosing_loops
        dependency_sets: list[set[Any]] = []
        for access in accesses:
            labelled_values: list[tuple[Any, Value]] = list(enumerate(access.index))
            if access.mask:
                labelled_values.append((access, access.mask))
            for label, value in labelled_values:
                slices = ((access, axis) for axis in get_varying_axes(value))
                dependency_sets.append({label, *slices, *get_loops([value])})
            dependency_sets += [{x, *get_loops([x])} for x in self._conditions[access]]
        groups: list[set[Any]] = []
        for dependencies in dependency_sets:
            merged = dependencies.union(*(group for group in groups if group & dependencies))
            groups = [*(group for group in groups if not group & dependencies), merged]
        return [group for group in groups if any(isinstance(x, int) for x in group)]

    def _get_access_pattern(
        self, access: IndexedAccess, axes: Sequence[int], group: set[Any]
    ) -> _AccessPattern:
        index = tuple(access.index[axis] for axis in axes)
        mask = access.mask if access in group else None
        conditions = tuple(x for x in self._conditions[access] if x in group)
        nodes = [*self._enclosing_loops[access], *index, *filter(None, [mask]), *conditions]
        return _AccessPattern(index, mask, conditions, self._space.get_enclosing_loops(nodes))

    def _compute_accessed_fraction(
        self, shape: tuple[int, ...], patterns: Sequence[_AccessPattern]
    ) -> float:
        """Return the fraction of the positions in `shape` that `patterns` touch."""
        space = self._space
        space.budget.consume_array_operation(math.prod(shape))
        is_accessed = np.zeros(shape, bool)
        for pattern in patterns:
            values = [*pattern.indices, *filter(None, [pattern.mask])]
            for batch in self._iterate_distinct(pattern, values):
                evaluated = np.broadcast_arrays(*(space.evaluate(x, batch.indices) for x in values))
                space.budget.consume_array_operation(4 * len(values) * evaluated[0].size)
                positions, masks = evaluated[: len(shape)], evaluated[len(shape) :]
                is_valid = np.logical_and.reduce([is_in_bounds(positions, shape), *masks])
                is_accessed[*(x[is_valid] for x in positions)] = True
        return np.count_nonzero(is_accessed) / is_accessed.size

    def _iterate_distinct(
        self, pattern: _AccessPattern, values: Sequence[Value]
    ) -> Iterator[IterationBatch]:
        """Yield the iterations that need `pattern`, skipping most that repeat the same `values`."""
        space, variables = self._space, get_free_variables(values)
        row_tiles = {x.tile for x in find_nodes(TileIndex, values)}
        iterations = UnmaskedIterations(space, pattern.loops, pattern.conditions, variables)
        range_variable = iterations.range_loop.index if iterations.range_loop else Tile()
        for ranges in iterations:
            indices = ranges.batch.indices
            if not len(ranges.begin):
                continue
            keys = [
                space.get_tile_bounds(x, indices)[0]
                if isinstance(x, Tile) and x not in row_tiles
                else indices[x]
                for x in variables
                if x in indices and x is not range_variable
            ]
            if range_variable not in variables:
                ranges = ranges._replace(begin=0 * ranges.begin, end=0 * ranges.end + 1)
            space.budget.consume_array_operation(_SORT_WORK_FACTOR * len(ranges.begin))
            batch, begin, end = _merge_ranges(ranges, keys)
            yield from space.expand_ranges(
                batch, range_variable, begin, end, get_batch_size(values)
            )


def _merge_ranges(ranges: IterationRanges, keys: Sequence[np.ndarray]) -> IterationRanges:
    """Return the union of the `ranges` that have equal `keys`, as disjoint ranges."""
    order = np.lexsort([ranges.begin, *keys])
    begin, end = ranges.begin[order], ranges.end[order]
    has_new_key = np.zeros(len(order), bool)
    for key in keys:
        has_new_key[1:] |= np.diff(key[order]) != 0
    # With this offset, the ranges of each key come after all those of the previous key.
    offset = has_new_key.cumsum() * (end.max() - begin.min() + 1)
    covered_end = np.maximum.accumulate(end + offset)
    is_first = np.append(True, (begin + offset)[1:] > covered_end[:-1])
    merged_end = (covered_end - offset)[np.append(is_first[1:], True)]
    return IterationRanges(ranges.batch.take(order[is_first]), begin[is_first], merged_end)

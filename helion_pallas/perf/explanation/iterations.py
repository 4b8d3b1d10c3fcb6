"""Enumerate the iterations of a kernel's loops, and evaluate its index arithmetic at each.

Every tile has one row, although the bounds of a tile with a fixed `block_size` are its real ones.
An evaluated value has shape `[*value.shape, iteration_count]`.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from helion_pallas.ir.direct import Gather, TileSize
from helion_pallas.ir.graph import find_nodes, walk_nodes
from helion_pallas.ir.indices import get_numpy_function
from helion_pallas.ir.nodes import (
    Broadcast,
    Buffer,
    Cast,
    Iota,
    Kernel,
    Loop,
    Node,
    Permute,
    Shape,
    Tile,
    TileBound,
    TileIndex,
    Value,
)
from helion_pallas.ir.ops import DType
from helion_pallas.perf.work_budget import WorkBudget

MAX_BATCH_SIZE = 1 << 16
_GATHER_WORK_FACTOR = 4  # A gather's work, as a multiple of an elementwise operation's.


class UnknownWorkError(Exception):
    """The amount of work depends on a value that is known only when the kernel runs."""


class IterationBatch(NamedTuple):
    """A batch of loop iterations. Every array has shape `[iteration_count]`."""

    indices: dict[Node, np.ndarray]
    """The index of each loop."""
    weight: np.ndarray
    """The product of the trip counts of the loops that are not enumerated."""

    def take(self, selection: Any) -> IterationBatch:
        return IterationBatch(
            {k: x[selection] for k, x in self.indices.items()}, self.weight[selection]
        )


class IterationSpace:
    """The loops of `kernel`. `get_buffer_value` returns the value of one of its buffers."""

    def __init__(
        self, kernel: Kernel, get_buffer_value: Callable[[Buffer], np.ndarray], budget: WorkBudget
    ) -> None:
        self.budget = budget
        self._get_change_counts = functools.cache(self._count_changes)
        self._location, self._get_buffer_value = kernel.location, get_buffer_value
        self._loop_by_variable = {
            x: loop for loop in find_nodes(Loop, kernel.effects) for x in loop.binds
        }

    def get_enclosing_loops(self, nodes: Iterable[Node]) -> tuple[Loop, ...]:
        """Return the loops among `nodes` and the loops that they depend on, outermost first."""

        def get_outer_loops(node: Node) -> list[Loop]:
            free = get_header_variables(node) if isinstance(node, Loop) else node.free
            return [loop for variable, loop in self._loop_by_variable.items() if variable in free]

        return tuple(x for x in walk_nodes(nodes, operands=get_outer_loops) if isinstance(x, Loop))

    def iterate_batches(
        self,
        loops: Sequence[Loop],
        used_variables: frozenset[Node],
        batch_size: int = MAX_BATCH_SIZE,
    ) -> Iterator[IterationBatch]:
        """Yield the iterations of the nest `loops`, at most `batch_size` at a time.

        Only loops whose indices are in `used_variables` are enumerated. The others add to `weight`.
        """
        if not loops:
            yield IterationBatch({}, np.ones(1, np.int64))
            return
        *outer_loops, loop = loops
        for batch in self.iterate_batches(
            outer_loops, used_variables | get_header_variables(loop), batch_size
        ):
            begin, end = self.get_bounds(loop, batch)
            if loop.index in used_variables:
                yield from self.expand_ranges(batch, loop.index, begin, end, batch_size)
            else:
                yield batch._replace(weight=batch.weight * (end - begin)).take(begin < end)

    def expand_ranges(
        self,
        batch: IterationBatch,
        variable: Node,
        begin: np.ndarray,
        end: np.ndarray,
        batch_size: int,
    ) -> Iterator[IterationBatch]:
        """Yield each iteration in `batch` once for each value of `variable` in `[begin, end)`."""
        trip_counts = np.maximum(end - begin, 0)
        cumulative_counts = np.cumsum(trip_counts)
        offsets = end - cumulative_counts
        for first in range(0, trip_counts.sum(), batch_size):
            flat_indices = np.arange(first, min(first + batch_size, cumulative_counts[-1]))
            self.budget.consume_array_operation(len(flat_indices) * (8 + len(batch.indices)))
            parent_indices = np.searchsorted(cumulative_counts, flat_indices, side="right")
            expanded = batch.take(parent_indices)
            expanded.indices[variable] = offsets[parent_indices] + flat_indices
            yield expanded

    def can_evaluate(self, value: Value) -> bool:
        """Return whether `value` depends only on loop indices and on known arrays."""
        loops = self._loop_by_variable.values()
        indices: dict[Node, np.ndarray] = {loop.index: np.zeros(1, np.int64) for loop in loops}
        try:
            self.evaluate(value, indices)
        except UnknownWorkError:
            return False
        return True

    def get_value_bounds(
        self, load: Gather, axis: int, indices: Mapping[Node, np.ndarray], row_count: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Bound `load` over `row_count` consecutive elements along `axis`, from the loop `indices`.

        The bounds are exact where those elements are equal, as most are in a mask or segment ids.
        """
        change_counts, lower, upper = self._get_change_counts(load.buffer, axis)
        self.budget.consume_array_operation(4 * _GATHER_WORK_FACTOR * len(row_count))
        first = [self.evaluate(x, indices).reshape(-1) for x in load.index]
        last = [*first[:axis], first[axis] + row_count - 1, *first[axis + 1 :]]
        shape = change_counts.shape
        is_constant = is_in_bounds(first, shape) & is_in_bounds(last, shape)
        first_count, last_count = (
            change_counts.take(np.ravel_multi_index(x, shape, mode="clip")) for x in (first, last)
        )
        is_constant &= first_count == last_count
        value = self.evaluate(load, indices).reshape(-1)
        return np.where(is_constant, value, lower), np.where(is_constant, value, upper)

    def _count_changes(self, buffer: Buffer, axis: int) -> tuple[np.ndarray, Any, Any]:
        """Return the running count of value changes in `buffer` along `axis`, and its min and max.

        The minimum and the maximum include 0, which an out-of-bounds load gives.
        """
        array = self._get_buffer_value(buffer)
        self.budget.consume_array_operation(3 * array.size)
        is_changed = array != np.roll(array, 1, axis)
        change_counts = is_changed.cumsum(axis, np.min_scalar_type(array.shape[axis]))
        return change_counts, array.min(initial=0), array.max(initial=0)

    def get_tile_bounds(self, tile: Tile, indices: Mapping[Node, np.ndarray]) -> tuple[Any, Any]:
        """Return the begin and the end of the tile that contains the row `indices[tile]`."""
        row, size, loop = indices[tile], tile.fixed_size, self._loop_by_variable[tile]
        if not size:
            return row, row + 1
        begin = row - (row - self.evaluate(loop.begin, indices)) % size
        return begin, np.minimum(begin + size, self.evaluate(loop.end, indices))

    def get_bounds(self, loop: Loop, batch: IterationBatch) -> list[np.ndarray]:
        """Return the begin and the end of `loop` at each iteration in `batch`.

        They are equal where the condition of an `if` is false. A `while` raises `UnknownWorkError`.
        """
        begin, end = (
            self.evaluate(x, batch.indices).astype(np.int64) for x in (loop.begin, loop.end)
        )
        if loop.condition:
            end = np.where(self.evaluate(loop.condition, batch.indices), end, begin)
        return [np.broadcast_to(x, batch.weight.shape) for x in (begin, end)]

    def evaluate(
        self, value: Value, indices: Mapping[Node, np.ndarray], ends: Mapping[Any, np.ndarray] = {}
    ) -> np.ndarray:
        """Return `value` at the loop `indices`.

        A tile that has an entry in `ends` spans several rows, and only its bounds are evaluated.
        """
        values: dict[Node, Any] = dict(indices)
        for node in walk_nodes([value], stop=lambda x: x in indices or isinstance(x, Loop)):
            if node in indices or isinstance(node, Tile | Buffer):
                continue
            if (
                not isinstance(node, Value)
                or (result := self._evaluate_node(node, values, ends)) is None
            ):
                location = node.location or value.location or self._location
                raise UnknownWorkError(f"it depends on what line {location.line} computes")
            values[node] = np.array(result, copy=None, ndmin=len(node.shape) + 1)
            work_factor = _GATHER_WORK_FACTOR if isinstance(node, Gather) else 1
            self.budget.consume_array_operation(work_factor * values[node].size)
        return values[value]

    def _evaluate_node(
        self, node: Value, values: Mapping[Node, Any], ends: Mapping[Any, Any]
    ) -> Any:
        match node:
            case TileIndex(tile):
                return values[tile]
            case TileBound(tile, edge):
                is_range = tile in ends
                begin, end = (
                    (values[tile], ends[tile]) if is_range else self.get_tile_bounds(tile, values)
                )
                return begin if edge == "begin" else end
            case TileSize(tile):
                return tile.fixed_size or 1
            case Iota(size):
                return np.arange(size)[:, None]
            case Broadcast(source):
                return values[source]
            case Cast(source, DType.INT8 | DType.UINT8 | DType.INT16 as dtype):
                return values[source].astype(dtype.value)
            case Permute(source, axes):
                kept_axes = [axis for axis in axes if axis is not None]
                dropped_axes = [axis for axis in range(len(source.shape)) if axis not in kept_axes]
                sizes = [1 if axis is None else values[source].shape[axis] for axis in (*axes, -1)]
                return values[source].transpose(*kept_axes, *dropped_axes, -1).reshape(sizes)
            case Gather(buffer, index, mask):
                table, positions = self._get_buffer_value(buffer), [values[x] for x in index]
                clipped = [x.clip(0, n - 1) for x, n in zip(positions, table.shape, strict=True)]
                is_valid = is_in_bounds(positions, table.shape) & (values[mask] if mask else True)
                return np.where(is_valid, table[*clipped], np.zeros((), table.dtype))
        if (function := get_numpy_function(node)) is None:
            return None
        with np.errstate(all="ignore"):
            return function(*(values[x] for x in node.get_operands()))


def count_static_elements(shape: Shape) -> int:
    """Return the number of elements in `shape` when every tile has one row."""
    return math.prod(size for size in shape if isinstance(size, int))


def get_batch_size(values: Iterable[Value]) -> int:
    """Return the iterations in one evaluation of `values`, which bounds its memory."""
    max_elements = max((count_static_elements(x.shape) for x in values), default=1)
    return max(16 * MAX_BATCH_SIZE // max(16, max_elements), 1)


def is_in_bounds(positions: Sequence[np.ndarray], shape: Sequence[int]) -> Any:
    """Return a mask of the `positions`, one array for each axis, that are inside `shape`."""
    comparisons = ((x >= 0) & (x < size) for x, size in zip(positions, shape, strict=True))
    return functools.reduce(np.logical_and, comparisons, True)


def get_free_variables(values: Iterable[Node]) -> frozenset[Node]:
    return frozenset().union(*(x.free for x in values))


def get_header_variables(loop: Loop) -> frozenset[Node]:
    """Return the outer variables that the bounds and the condition of `loop` depend on."""
    return get_free_variables(filter(None, [loop.begin, loop.end, loop.condition])) - loop.binds

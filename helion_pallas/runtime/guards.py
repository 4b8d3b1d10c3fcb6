"""Derive the conditions under which an access or a loop affects a kernel's results.

A read that is out of bounds is valid if its value is never used, as in
`offsets[b - 1] if b > 0 else 0`. Each path from a node to a store gives one conjunction of guards.
A path with a guard that the host cannot evaluate is omitted, so a valid call is never rejected.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from helion_pallas.ir.direct import Bind, Gather, IndexedAccess, Scatter
from helion_pallas.ir.graph import find_nodes, walk_nodes
from helion_pallas.ir.nodes import (
    Access,
    Broadcast,
    Cast,
    Const,
    Dot,
    Elementwise,
    Load,
    Loop,
    LoopResult,
    Node,
    Permute,
    Reduce,
    Store,
    Value,
    Var,
)
from helion_pallas.ir.ops import DType
from helion_pallas.runtime.scalarize import Coordinates, Scalarizer, get_access_shape, split_access

type Guard = Value | None
"""A boolean scalar, or None if the host cannot evaluate it."""

_MAX_PATHS_PER_ELEMENT = 16


class _Use(NamedTuple):
    node: Node
    coordinates: Coordinates = ()
    guards: Sequence[Guard] = ()


class GuardAnalysis:
    """Finds the conditions under which a node of `scalarizer.launch` affects a store."""

    def __init__(self, scalarizer: Scalarizer) -> None:
        self._scalarizer = scalarizer

    @functools.cached_property
    def _consumers(self) -> dict[Node, list[Node]]:
        consumers = defaultdict(list)
        for node in walk_nodes(self._scalarizer.launch.kernel.effects):
            for operand in dict.fromkeys(node.get_operands()):
                consumers[operand].append(node)
        return consumers

    def find_guards(self, origin: Node, coordinates: Coordinates = ()) -> list[list[Value]]:
        """Return conjunctions of guards that each imply that `origin` is used at `coordinates`."""
        conjunctions: list[list[Value]] = []
        visited: dict[tuple[Node, Coordinates], list[set[Guard]]] = defaultdict(list)
        queue = deque([_Use(origin, coordinates)])
        while queue:
            node, coordinates, guards = queue.popleft()
            paths, guard_set = visited[node, coordinates], set(guards)
            is_redundant = any(path <= guard_set for path in paths)
            if None in guard_set or is_redundant or len(paths) == _MAX_PATHS_PER_ELEMENT:
                continue
            paths.append(guard_set)
            if node in self._scalarizer.launch.kernel.effects:
                conjunctions.append([*filter(None, dict.fromkeys(guards))])
            for consumer in self._consumers.get(node, ()):
                for use in self._list_uses(origin, node, coordinates, consumer):
                    queue.append(use._replace(guards=(*guards, *use.guards)))
        return conjunctions

    def _list_uses(
        self, origin: Node, node: Node, coordinates: Coordinates, consumer: Node
    ) -> Iterator[_Use]:
        """Yield the elements of `consumer` that use the element of `node` at `coordinates`."""
        match consumer:
            case Loop():
                yield from self._list_loop_uses(origin, node, coordinates, consumer)
            case Bind(variable, value) if node is value:
                yield _Use(variable, coordinates)
            case Load() | Store() | Gather() | Scatter():
                yield from self._list_access_uses(node, coordinates, consumer)
            case LoopResult(loop) if loop.effects:
                pass
            case Permute(_, axes):
                zero = self._scalarizer.to_value(0)
                yield _Use(consumer, tuple(zero if x is None else coordinates[x] for x in axes))
            case Reduce(_, _, axis):
                yield _Use(consumer, (*coordinates[:axis], *coordinates[axis + 1 :]))
            case Dot(lhs, rhs):
                *batch, row, column = coordinates
                *_, any_row, any_column = self._scalarizer.get_coordinates(consumer.shape, consumer)
                if node is lhs:
                    guards = self._list_nonzero_guards(rhs, (*batch, column, any_column))
                    yield _Use(consumer, (*batch, row, any_column), guards)
                if node is rhs:
                    guards = self._list_nonzero_guards(lhs, (*batch, any_row, row))
                    yield _Use(consumer, (*batch, any_row, column), guards)
            case Value():
                coordinates = self._broadcast_coordinates(node, coordinates, consumer)
                for position, operand in enumerate(consumer.get_operands()):
                    if operand is node:
                        guards = self._list_operand_guards(origin, consumer, position, coordinates)
                        yield _Use(consumer, coordinates, guards)

    def _broadcast_coordinates(
        self, node: Node, coordinates: Coordinates, consumer: Value | Store | Scatter
    ) -> Coordinates:
        """Return `coordinates` in `consumer`, with a variable for each axis that `node` lacks."""
        shape = consumer.shape if isinstance(consumer, Value) else consumer.value.shape
        result = [*self._scalarizer.get_coordinates(shape, consumer)]
        if isinstance(node, Value) and len(node.shape) == len(shape):
            for axis, dim in enumerate(shape):
                if node.shape[axis] == dim:
                    result[axis] = coordinates[axis]
        return tuple(result)

    def _list_loop_uses(
        self, origin: Node, node: Node, coordinates: Coordinates, loop: Loop
    ) -> Iterator[_Use]:
        scalarizer = self._scalarizer
        guards = [scalarizer.find_element(loop.condition)] if loop.condition else []
        # The range of an inner loop is checked even where this loop is empty.
        if not isinstance(origin, Loop):
            variable = scalarizer.get_loop_variable(loop.index)
            bounds = scalarizer.ranges.get(variable)
            guards.append(bounds and scalarizer.apply_op("less", *bounds))
        if node in (loop.begin, loop.end, loop.condition):
            yield _Use(loop)
        if node in loop.effects:
            yield _Use(loop, (), guards)
        for values, value_guards in ((loop.init_args, []), (loop.yields, guards)):
            for position in (i for i, value in enumerate(values) if value is node):
                consumers = self._consumers.get(loop, ())
                results = [
                    x for x in consumers if isinstance(x, LoopResult) and x.position == position
                ]
                yield from (_Use(result, coordinates, value_guards) for result in results)
                if not results:
                    yield _Use(loop, (), value_guards)

    def _list_access_uses(
        self, node: Node, coordinates: Coordinates, access: Access | IndexedAccess
    ) -> Iterator[_Use]:
        candidates = []
        if isinstance(access, Load | Store) and node in access.index:
            any_element = self._scalarizer.get_coordinates(get_access_shape(access), access)
            start = 0
            for index in access.index:
                end = start + len(index.shape)
                if index is node:
                    candidates.append((*any_element[:start], *coordinates, *any_element[end:]))
                start = end
        else:
            candidates.append(self._broadcast_coordinates(node, coordinates, access))
        for element in candidates:
            _, masks = split_access(access, element)
            guards = [
                self._scalarizer.find_element(*mask)
                for mask in masks
                if node not in walk_nodes(mask[:1])
            ]
            yield _Use(access, element if isinstance(access, Value) else (), guards)

    def _list_operand_guards(
        self, origin: Node, consumer: Value, position: int, coordinates: Coordinates
    ) -> list[Guard]:
        scalarizer = self._scalarizer
        match consumer:
            case Elementwise("where", (condition, *_)) if position:
                if guard := scalarizer.find_element(condition, coordinates):
                    return [guard if position == 1 else scalarizer.apply_op("invert", guard)]
                return [None] if _may_guard(condition, origin) else []
            case Elementwise("bitwise_or", args) if consumer.dtype is DType.BOOL:
                other = scalarizer.find_element(args[1 - position], coordinates)
                return [scalarizer.apply_op("invert", other)] if other else []
            case Elementwise("multiply" | "bitwise_and", args):
                return self._list_nonzero_guards(args[1 - position], coordinates)
        return []

    def _list_nonzero_guards(self, factor: Value, coordinates: Coordinates) -> list[Guard]:
        """Return the masks that zero `factor`, directly or through the `exp` of a softmax."""
        scalarizer, guards = self._scalarizer, list[Guard]()
        stack, visited = [(factor, coordinates)], set()
        while stack:
            value, coordinates = element = stack.pop()
            if element in visited:
                continue
            visited.add(element)
            match value:
                case _ if value.dtype is DType.BOOL:
                    guards.append(scalarizer.find_element(value, coordinates))
                case Elementwise(
                    "where", (condition, source, Const(fill) | Broadcast(Const(fill)))
                ) if fill <= 0:
                    stack += [(condition, coordinates), (source, coordinates)]
                case Elementwise(
                    "where", (condition, Const(fill) | Broadcast(Const(fill)), source)
                ) if fill <= 0:
                    is_masked = scalarizer.find_element(condition, coordinates)
                    guards.append(is_masked and scalarizer.apply_op("invert", is_masked))
                    stack.append((source, coordinates))
                case Elementwise("multiply", args):
                    stack += [(x, coordinates) for x in args]
                case Elementwise("exp" | "exp2" | "subtract" | "divide", (source, *_)) | Cast(
                    source
                ):
                    stack.append((source, coordinates))
                case Permute(source) if coordinates:
                    coordinates = coordinates[: len(value.shape)]
                    stack.append((source, scalarizer.get_view_coordinates(value, coordinates)))
        return [*filter(None, guards)]


def _may_guard(condition: Value, origin: Node) -> bool:
    """Return whether `condition`, which the host cannot evaluate, may be a guard of `origin`.

    It is not a guard if it tests only a tile's bounds, or a result of the loop that contains
    `origin`, such as the sum of a softmax. A loop has no such guard: its range is always checked.
    """
    reads_data = any(isinstance(x, Load | Gather | Var) for x in walk_nodes([condition]))
    is_own_result = any(x.loop.index in origin.free for x in find_nodes(LoopResult, [condition]))
    return reads_data and not is_own_result and not isinstance(origin, Loop)

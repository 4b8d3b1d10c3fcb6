"""Rebuild a graph so that it computes only a slice of one axis of its roots."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from helion_pallas.ir.direct import Bind, DynamicSlice, Gather, Scatter
from helion_pallas.ir.graph import find_nodes, walk_nodes
from helion_pallas.ir.nodes import (
    BlockSparsity,
    BoundaryMask,
    Broadcast,
    Cast,
    Dot,
    Elementwise,
    Iota,
    Loop,
    LoopResult,
    Node,
    Permute,
    Reduce,
    TileIndex,
    Type,
    Value,
    Var,
)

type Slice = tuple[Node, int | None]
"""A node and its sliced axis. The axis is None if the whole node is computed."""

_STATE_FIELDS = ("iter_args", "init_args", "yields", "unmasked_yields")
_SLICEABLE = (Iota, TileIndex, Var, LoopResult, Elementwise, Cast, Broadcast, Permute, Reduce, Dot)


class AxisSlices:
    """Finds which axis of each node must be sliced, to compute only a slice of `roots`.

    `axes` maps scatters and variables to their sliced axes. Any other variable that needs a slice
    is added to it.

    `slices` lists the resulting `(node, axis)` pairs, operands first. A node may have several.
    """

    def __init__(self, roots: Iterable[Slice], axes: Mapping[Node, int]) -> None:
        self._roots, self.axes = [*roots], dict(axes)
        loops = find_nodes(Loop, [node for node, _ in self._roots])
        self._states = {x: loop.iter_args for loop in loops for x in (loop, loop.sparsity)}
        while True:
            walk: Any = walk_nodes
            self.slices: list[Slice] = [*walk(self._roots, operands=self._get_operands)]
            variables = {x: i for x, i in self.slices if isinstance(x, Var) and i is not None}
            if variables.keys() <= self.axes.keys():
                break
            self.axes = variables | self.axes

    def is_consistent(self) -> bool:
        """Return whether each slice can be computed, and each variable has only one."""
        for node, axis in self.slices:
            if isinstance(node, Var) and axis != self.axes.get(node):
                return False
            if isinstance(node, DynamicSlice) and axis == node.axis:
                return False
            kinds = (*_SLICEABLE, Gather, BoundaryMask, DynamicSlice)
            if axis is not None and not isinstance(node, kinds):
                return False
        return True

    def rebuild_roots(self, positions: Value) -> list[Any]:
        """Return the roots, computed only at the vector of `positions` along the sliced axis."""
        rebuilt: dict[Slice, Node] = {}
        for node, axis in self.slices:
            if isinstance(node, Iota | TileIndex) and axis is not None:
                rebuilt[node, axis] = positions
                continue
            changes: dict[str, Any] = {}
            for field, slices in self._get_operands_by_field(node, axis).items():
                operands = [rebuilt.get(x, x[0]) for x in slices]
                is_tuple = isinstance(getattr(node, field), tuple)
                changes[field] = tuple(operands) if is_tuple else operands[0]
            if axis is not None and isinstance(node, Var | Broadcast | Gather):
                shape = (*node.shape[:axis], *positions.shape, *node.shape[axis + 1 :])
                changes |= (
                    {"declared": Type(node.dtype, shape)}
                    if isinstance(node, Var)
                    else {"dims": shape}
                )
            is_unchanged = all(getattr(node, field) == x for field, x in changes.items())
            rebuilt[node, axis] = node if is_unchanged else node.replace(**changes)
        return [rebuilt[root] for root in self._roots]

    def _get_operands(self, node_slice: Slice) -> Iterator[Slice]:
        node, axis = node_slice
        if isinstance(node, LoopResult):
            yield node.loop.iter_args[node.position], axis
        for slices in self._get_operands_by_field(node, axis).values():
            yield from slices

    def _get_operands_by_field(self, node: Node, axis: int | None) -> dict[str, list[Slice]]:
        operands: dict[str, list[Slice]] = {}
        for field, value in node.get_attributes().items():
            items = value if isinstance(value, tuple) else (value,)
            if field != "dims" and items and isinstance(items[0], Node):
                operands[field] = [
                    (x, self._get_operand_axis(node, axis, field, position, x))
                    for position, x in enumerate(items)
                ]
        return operands

    def _get_operand_axis(
        self, node: Node, axis: int | None, field: str, position: int, operand: Node
    ) -> int | None:
        """Return the sliced axis of `operand`, which is item `position` of `field` of `node`."""
        if field == "buffer" or not (isinstance(operand, Value) and operand.shape):
            return None
        match node:
            case Loop() | BlockSparsity() if field in _STATE_FIELDS:
                return self.axes.get(self._states[node][position])
            case Bind(variable):
                return self.axes.get(variable)
            case Scatter():
                axis = self.axes.get(node)
            case Permute(_, source_axes) if axis is not None:
                axis = source_axes[axis]
            case Reduce(_, _, reduced_axis) if axis is not None:
                axis += axis >= reduced_axis
            case Dot() if axis == len(node.shape) - (1 if field == "lhs" else 2):
                return None
        return None if axis is None or operand.shape[axis] == 1 else axis

"""Compute a transposed block of scores directly, from transposed operands."""

from collections.abc import Mapping
from typing import Any

from helion_pallas.ir.graph import rewrite, walk_nodes
from helion_pallas.ir.nodes import Broadcast, Cast, Dot, Elementwise, Node, Permute, Tile, Value


def sink_transposes[N: Node](roots: tuple[N, ...], row_tile: Node | None) -> tuple[N, ...]:
    """Move each transpose of a block of scores in `roots` to the operands of that block.

    A block of scores has shape `[tile, tile]`. A matmul whose left operand has `row_tile` as its
    columns is rewritten to share that transpose. If `row_tile` is None, the columns of a block of
    scores may also be static.
    """
    transposes: dict[Node, Value] = {}

    def transpose_value(root: Value) -> Value:
        for node in walk_nodes([root], lambda x: x in transposes or not _is_elementwise(x)):
            if node not in transposes:
                transposes[node] = _transpose_node(node, transposes)
        return transposes[root]

    def is_score_block(value: Value) -> bool:
        if row_tile is not None:
            return all(isinstance(dim, Tile) for dim in value.shape)
        sources = walk_nodes([value], lambda x: not _is_elementwise(x))
        return any(isinstance(x, Dot) for x in sources)

    def sink_transpose(node: Node) -> Node:
        match node:
            case Permute(value, (1, 0)) if len(value.shape) == 2 and is_score_block(value):
                return transpose_value(value)
            case Dot(lhs) if lhs.shape[1:] == (row_tile,) and isinstance(lhs.shape[0], Tile):
                if isinstance(node.shape[1], int):
                    return node.replace(lhs=Permute(transpose_value(lhs), (1, 0)))
        return node

    return rewrite(roots, sink_transpose)


def _is_elementwise(node: Node) -> bool:
    return isinstance(node, Elementwise | Cast | Broadcast) and bool(node.shape)


def _transpose_node(node: Any, transposes: Mapping[Node, Value]) -> Value:
    """Return the transpose of `node`. `transposes` has those of an elementwise node's operands."""
    match node:
        case _ if not isinstance(node, Value) or not node.shape:
            return node
        case Dot(lhs, rhs):
            return node.replace(lhs=_swap_axes(rhs), rhs=_swap_axes(lhs))
        case _ if not _is_elementwise(node):
            return _swap_axes(node)
        case Broadcast(source, dims):
            return node.replace(value=transposes[source], dims=dims[::-1])
    return node.map_operands(transposes.__getitem__)


def _swap_axes(matrix: Value) -> Value:
    if isinstance(matrix, Permute):
        return Permute(matrix.value, matrix.axes[::-1])
    return Permute(matrix, (1, 0))

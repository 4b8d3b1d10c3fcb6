"""Compute each `[outer tile, n]` matrix as its transpose, so that outer rows lie along lanes.

`p @ v` becomes `v.T @ p.T`, whose weights fill a 256-wide MXU even when `head_dim` is 128. A row
statistic becomes a vector along lanes, and a reduction over the inner tile is no longer cross-lane.
"""

from helion_pallas.ir.graph import Rule, replace_effects, transform_nodes
from helion_pallas.ir.nest import AttentionLoopNest
from helion_pallas.ir.nodes import (
    BoundaryMask,
    Broadcast,
    Cast,
    Dot,
    Elementwise,
    Kernel,
    Loop,
    LoopResult,
    Node,
    Permute,
    Reduce,
    Type,
    Value,
    Var,
)
from helion_pallas.transforms.simplify import simplify


def transpose_tiles(kernel: Kernel) -> Kernel:
    """Return `kernel` with each `[outer tile, n]` matrix computed as its transpose.

    Each becomes a transposed view of that transpose, and adjacent views cancel.
    """
    outer_tile = AttentionLoopNest.from_kernel(kernel).outer.index

    def should_transpose(node: Node) -> bool:
        return isinstance(node, Value) and len(node.shape) == 2 and node.shape[0] is outer_tile

    def rebuild_node(node: Node, get_rebuilt: Rule) -> Node:
        def get_transposed(operand: Node) -> Node:
            rebuilt = get_rebuilt(operand)
            if should_transpose(operand) and isinstance(rebuilt, Value):
                return _transpose_value(rebuilt)
            return rebuilt

        match node:
            case Loop(sparsity=block_sparsity):
                if block_sparsity is not None:
                    block_sparsity = block_sparsity.map_operands(get_transposed)
                return node.map_operands(get_transposed).replace(sparsity=block_sparsity)
            case Reduce(_, value, 1) if should_transpose(value):
                return node.replace(value=get_transposed(value), axis=0)
            case Var() if should_transpose(node):
                variable = node.replace(declared=Type(node.dtype, node.shape[::-1]))
                return _build_transposed_view(variable)
            case LoopResult() if should_transpose(node):
                return _build_transposed_view(node.map_operands(get_rebuilt))
            case Elementwise() | Cast() | Broadcast() | BoundaryMask() | Dot() if should_transpose(
                node
            ):
                return _build_transposed_view(_transpose_operands(node.map_operands(get_rebuilt)))
        return node.map_operands(get_rebuilt)

    return simplify(replace_effects(kernel, transform_nodes(kernel.effects, rebuild_node)))


def _build_transposed_view(value: Value) -> Value:
    return Permute(value, (1, 0), location=value.location)


def _transpose_value(value: Value) -> Value:
    """Return the transpose of `value`, a matrix or a scalar, without a relayout if possible."""
    if not value.shape:
        return value
    match value:
        case Permute(source, (1, 0)) if len(source.shape) == 2:
            return source
        # A row or column is cheaper to compute in the transposed layout than to transpose.
        case Elementwise() | Cast() | Broadcast() if 1 in value.shape:
            return _transpose_operands(value)
    return _build_transposed_view(value)


def _transpose_operands(value: Value) -> Value:
    """Return the transpose of `value`, as the same operation on transposed operands."""
    match value:
        case Dot(lhs, rhs):
            return value.replace(lhs=_transpose_value(rhs), rhs=_transpose_value(lhs))
        case Broadcast(source, dims):
            return value.replace(value=_transpose_value(source), dims=dims[::-1])
        case BoundaryMask(source, axis):
            return value.replace(value=_transpose_value(source), axis=1 - axis)
        case Elementwise(_, args):
            return value.replace(args=tuple(map(_transpose_value, args)))
    assert isinstance(value, Cast)
    return value.replace(value=_transpose_value(value.value))

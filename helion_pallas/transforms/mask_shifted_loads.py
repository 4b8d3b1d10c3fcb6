"""Mask each load of shifted rows that a select guards, as in `where(is_first, 0, x[t.index - 1])`.

The range of a tile loop is clamped so that its unmasked accesses are in bounds. That would skip the
iteration that the select guards, so the load is masked instead, and reads zero out of bounds.
"""

from collections.abc import Iterable

from helion_pallas.ir import build
from helion_pallas.ir.affine import ONE, decompose_affine
from helion_pallas.ir.gathers import mask_index
from helion_pallas.ir.graph import Rule, replace_effects, transform_nodes, walk_nodes
from helion_pallas.ir.indices import match_tile_offset
from helion_pallas.ir.nodes import Elementwise, Kernel, Load, Node, Value


def mask_shifted_loads(kernel: Kernel) -> Kernel:
    unguarded = set(walk_nodes(kernel.effects, operands=_get_unguarded_operands))

    def rebuild_node(node: Node, get_rebuilt: Rule) -> Node:
        rebuilt = node.map_operands(get_rebuilt)
        if node in unguarded or not isinstance(rebuilt, Load):
            return rebuilt
        index = tuple(map(_mask_if_shifted, rebuilt.index))
        return rebuilt if index == rebuilt.index else rebuilt.replace(index=index)

    return replace_effects(kernel, transform_nodes(kernel.effects, rebuild_node))


def _get_unguarded_operands(node: Node) -> Iterable[Node]:
    """Return the operands of `node`, except the two branches of a `where`."""
    return (
        node.args[:1]
        if isinstance(node, Elementwise) and node.op == "where"
        else node.get_operands()
    )


def _mask_if_shifted(index: Value) -> Value:
    if match_tile_offset(index) and ONE in decompose_affine(index):
        return mask_index(index, build.apply("greater_equal", index, 0))
    return index

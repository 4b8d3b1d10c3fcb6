"""Pack the query heads that share a KV head into the rows of one matmul (grouped-query attention).

Afterwards each index of the outer tile has `Loop.q_heads_per_kv_head` rows, one for each head of a
group, and the head loop iterates over groups. An access through the outer tile covers all heads of
its group. One decode query then fills that many rows, and its keys are loaded into the matmul unit
once.
"""

import math

from helion_pallas.ir import build
from helion_pallas.ir.graph import Rule, replace_effects, transform_nodes, walk_nodes
from helion_pallas.ir.indices import match_tile_offset
from helion_pallas.ir.nest import AttentionLoopNest, get_trip_count
from helion_pallas.ir.nodes import Const, Elementwise, Kernel, Load, Node, Store
from helion_pallas.ir.ops import DType
from helion_pallas.transforms.simplify import simplify


def pack_gqa(kernel: Kernel, max_group_size: int) -> Kernel:
    """Pack the heads of `kernel` into the largest valid groups of at most `max_group_size`.

    Returns `kernel` itself if it uses the head index other than as `head // constant` or as the
    head axis of an access through the outer tile.
    """
    nest = AttentionLoopNest.from_kernel(kernel)
    head = nest.heads.index
    head_count = get_trip_count(nest.heads)
    if nest.inner is None or max_group_size == 1:
        return kernel
    group_size_multiples = {head_count}
    for node in walk_nodes(nest.stores):
        match node:
            case Elementwise("floor_divide", (index, Const(int(divisor)))) if (
                index is head and divisor > 0
            ):
                group_size_multiples.add(divisor)
            case Load() | Store() if any(nest.outer.index in index.shape for index in node.index):
                if not _covers_all_heads(node, nest):
                    return kernel
            case _ if head in node.get_operands():
                return kernel
    common_divisor = math.gcd(*group_size_multiples)
    group_size = max(size for size in range(1, max_group_size + 1) if common_divisor % size == 0)

    def pack_node(node: Node, get_rebuilt: Rule) -> Node:
        rebuilt = node.map_operands(get_rebuilt)
        if node is nest.heads:
            return rebuilt.replace(end=build.make_const(head_count // group_size, DType.INT32))
        if node is nest.outer:
            return rebuilt.replace(q_heads_per_kv_head=group_size)
        match rebuilt:
            case Elementwise("floor_divide", (index, Const(divisor))) if index is head:
                return build.apply("floor_divide", index, int(divisor) // group_size)
        return rebuilt

    return simplify(replace_effects(kernel, transform_nodes(kernel.effects, pack_node)))


def _covers_all_heads(access: Load | Store, nest: AttentionLoopNest) -> bool:
    """Return whether `access` is `array[tile, head, ...]`, and the head loop spans axis 1."""
    row_index, *other_indices = access.index
    return (
        match_tile_offset(row_index) is not None
        and other_indices[:1] == [nest.heads.index]
        and access.buffer.shape[1] == get_trip_count(nest.heads)
        and not any(index.free for index in other_indices[1:])
    )

"""Specialize a kernel's stores for an inner loop whose trip count is 0 or 1.

The specialized stores keep no loop-carried state in memory, and the loop's initial values fold
into their arithmetic.
"""

from helion_pallas.ir import build
from helion_pallas.ir.graph import find_nodes, rewrite, substitute_nodes
from helion_pallas.ir.nest import AttentionLoopNest
from helion_pallas.ir.nodes import Broadcast, Const, Elementwise, LoopResult, Node, Store
from helion_pallas.transforms.simplify import simplify_nodes


def specialize_trip_count(trip_count: int, nest: AttentionLoopNest) -> tuple[Store, ...]:
    """Return the stores of `nest`, with its inner loop unrolled `trip_count` times (0 or 1).

    For a `trip_count` of 1, the inner tile is a free variable of the stores.
    """
    inner = nest.inner
    if inner is None:
        return nest.stores
    final_values = inner.init_args
    if trip_count == 1:
        final_values = substitute_nodes(
            inner.yields, dict(zip(inner.iter_args, inner.init_args, strict=True))
        )
    results = [result for result in find_nodes(LoopResult, nest.stores) if result.loop is inner]
    stores = substitute_nodes(
        nest.stores, {result: final_values[result.position] for result in results}
    )
    return simplify_nodes(rewrite(stores, _fold_zero_accumulator))


def _fold_zero_accumulator(node: Node) -> Node:
    """Fold `zeros * x` and `zeros + x`. Like `analyze_masks`, this assumes that `x` is finite."""
    match node:
        case Elementwise(
            "multiply", (Broadcast(Const(0)) as zero, _) | (_, Broadcast(Const(0)) as zero)
        ):
            return Broadcast(zero.value, node.shape, name=node.name, location=node.location)
        case Elementwise("add", (Broadcast(Const(0)), other) | (other, Broadcast(Const(0)))):
            return build.broadcast_to(other, node.shape)
    return node

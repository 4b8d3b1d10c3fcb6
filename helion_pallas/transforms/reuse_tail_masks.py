"""Replace every use of a computed value that has a `BoundaryMask` by the masked value.

`mask_tails` masks the operands of each reduction separately. A softmax's probabilities are then
computed twice if they feed both a sum and a product: from masked scores, and from unmasked ones.
"""

from collections.abc import Iterable

from helion_pallas.ir.graph import Rule, find_nodes, transform_nodes
from helion_pallas.ir.nodes import BoundaryMask, Dot, Elementwise, Node
from helion_pallas.transforms.simplify import simplify_nodes


def reuse_tail_masks[N: Node](roots: Iterable[N]) -> tuple[N, ...]:
    """Return `roots` with each use of a tail-masked value replaced by the masked value.

    The two values differ only in a tile's tail, on which no unmasked use depends. Only masks of
    -inf are reused: they are the ones that `mask_tails` moves across other operations.
    """
    roots = tuple(roots)
    masks_by_value: dict[Node, BoundaryMask] = {
        mask.value: mask
        for mask in find_nodes(BoundaryMask, roots)
        if mask.fill == float("-inf") and isinstance(mask.value, Elementwise | Dot)
    }

    def rebuild_node(node: Node, get_rebuilt: Rule) -> Node:
        if node in masks_by_value:
            return masks_by_value[node].replace(value=node.map_operands(get_rebuilt))
        if isinstance(node, BoundaryMask) and masks_by_value.get(node.value) is node:
            return get_rebuilt(node.value)
        return node.map_operands(get_rebuilt)

    return simplify_nodes(transform_nodes(roots, rebuild_node))

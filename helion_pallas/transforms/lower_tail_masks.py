"""Lower each `BoundaryMask` to a select on the tile's indices, or remove it for a full tile."""

import functools
from collections.abc import Iterable

from helion_pallas.ir import build
from helion_pallas.ir.graph import rewrite
from helion_pallas.ir.nodes import (
    BoundaryMask,
    Const,
    Elementwise,
    Node,
    Permute,
    Shape,
    Tile,
    TileBound,
    TileIndex,
    Value,
)


def lower_tail_masks[N: Node](roots: Iterable[N]) -> tuple[N, ...]:
    """Replace each `BoundaryMask` under `roots` by `where(tile.index < tile.end, value, fill)`.

    The comparison is shared, so it is computed once for all heads. If `value` is itself a select
    with the same `fill`, the two conditions are combined in one select.
    """

    @functools.cache
    def build_bounds_mask(tile: Tile, shape: Shape, tile_axis: int) -> Value:
        axes = tuple(0 if axis == tile_axis else None for axis in range(len(shape)))
        indices = build.broadcast_to(Permute(TileIndex(tile), axes), shape)
        return build.apply("less", indices, TileBound(tile, "end")).replace(name="inside")

    def lower_node(node: Node) -> Node:
        if not isinstance(node, BoundaryMask):
            return node
        mask = build_bounds_mask(node.tile, node.shape, node.axis)
        value = node.value
        match value:
            case Elementwise("where", (condition, true_value, Const(fill))) if fill == node.fill:
                mask = build.apply("bitwise_and", condition, mask)
                value = true_value
        select = build.apply("where", mask, value, build.make_const(node.fill, node.dtype))
        return select.replace(name=node.value.name, location=node.value.location)

    return rewrite(roots, lower_node)


def remove_tail_masks[N: Node](roots: Iterable[N]) -> tuple[N, ...]:
    """Replace each `BoundaryMask` under `roots` by its operand. Valid only for full tiles."""
    return rewrite(roots, lambda node: node.value if isinstance(node, BoundaryMask) else node)

"""Decide whether a kernel's result can depend on the size of a tile, other than by rounding."""

import functools

from helion_pallas.analysis.dependences import has_disjoint_accesses
from helion_pallas.ir.direct import Bind, DynamicSlice, Scatter, TileSize
from helion_pallas.ir.graph import get_non_sparsity_operands, walk_nodes
from helion_pallas.ir.indices import is_const
from helion_pallas.ir.nodes import (
    Const,
    Dot,
    Effect,
    Elementwise,
    Loop,
    Node,
    Reduce,
    TileBound,
    Value,
)


def is_tile_size_observable(loop: Loop) -> bool:
    """Return whether the result of the tile loop `loop` may depend on its tile size.

    It does not if the loop computes each row independently, or only sums over its rows.
    """
    terms: list[Node] = []
    for variable, result in zip(loop.iter_args, loop.yields, strict=True):
        match result:
            case Elementwise("add", (first, term)) if first is variable:
                term = _strip_invariant_masks(term, loop)
            case _:
                return True
        match term:
            case Dot() | Reduce("sum") if _combines_rows(term, loop):
                terms += term.get_operands()
            case _:
                return True
    if loop.effects and not has_disjoint_accesses(loop):
        return True
    is_invariant = functools.partial(_is_tile_id, loop)
    for node in walk_nodes([*terms, *loop.effects], is_invariant, get_non_sparsity_operands):
        if node in loop.iter_args or _combines_rows(node, loop):
            return True
        is_rowwise_store = isinstance(node, Scatter) and loop.index in node.dims
        if isinstance(node, Effect) and not (is_rowwise_store or isinstance(node, Loop | Bind)):
            return True
    return False


def _is_tile_id(loop: Loop, node: Node) -> bool:
    """Return whether `node` is `tile.id`, which is the same in each part of a subdivided tile."""
    match node:
        case Elementwise("floor_divide", (TileBound(tile, "begin"), Const(int(size)))):
            is_aligned = (
                is_const(loop.begin, 0) and size.bit_count() == loop.q_heads_per_kv_head == 1
            )
            return tile is loop.index and size == tile.fixed_size and is_aligned
    return False


def _strip_invariant_masks(term: Value, loop: Loop) -> Value:
    """Return `x` if `term` is `where(mask, x, 0)` for a `mask` that `loop` does not change."""
    match term:
        case Elementwise("where", (mask, source, Const(0))) if mask.free.isdisjoint(loop.binds):
            return _strip_invariant_masks(source, loop)
    return term


def _combines_rows(node: Node, loop: Loop) -> bool:
    """Return whether a row of `node` can depend on which other rows are in its tile of `loop`."""
    match node:
        case Reduce(_, value, axis) | DynamicSlice(value, axis) if value.shape[axis] is loop.index:
            return True
        case DynamicSlice(dim=dim):
            return dim is loop.index
        case Dot(lhs) if lhs.shape[-1] is loop.index:
            return True
        case TileBound(tile) | TileSize(tile):
            return tile is loop.index
    return isinstance(node, Value) and node.shape.count(loop.index) > 1

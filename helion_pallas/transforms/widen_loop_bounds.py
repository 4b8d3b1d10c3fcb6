"""Remove the dependence of an inner loop's bounds on an outer tile, where its mask implies them.

A causal loop may end at `tq.end`, or run over all keys. If the mask empties every block beyond the
bound, the two forms are equal. This pass rewrites the first as the second, from which
`analyze_masks` derives the bound again.
"""

import math

from helion_pallas.ir import build
from helion_pallas.ir.affine import ONE, decompose_affine
from helion_pallas.ir.graph import (
    find_nodes,
    replace_effects,
    rewrite,
    substitute_nodes,
    walk_nodes,
)
from helion_pallas.ir.nodes import (
    Const,
    Elementwise,
    Kernel,
    Loop,
    Node,
    Tile,
    TileBound,
    Value,
)
from helion_pallas.transforms.analyze_masks import derive_block_sparsity
from helion_pallas.transforms.simplify import simplify_nodes


def widen_loop_bounds(kernel: Kernel) -> Kernel:
    """Widen each tile loop to the union of its ranges over the outer tiles.

    A loop of `kernel` is widened only if that adds only empty blocks.
    """
    loops: dict[Node, Loop] = {loop.index: loop for loop in find_nodes(Loop, kernel.effects)}

    def widen_loop(node: Node) -> Node:
        if not isinstance(node, Loop) or not _can_widen(node):
            return node

        def is_invariant(value: Node) -> bool:
            is_scalar = isinstance(value, Value) and not value.shape
            return is_scalar and not _find_tiles(value) and value.free <= node.free

        sparsity = derive_block_sparsity(node, is_invariant)
        if sparsity is None:
            return node
        widener = _BoundWidener(node, sparsity.is_nonempty_block, loops)
        end = widener.widen_bound(node.end, "end")
        # From an earlier start, a row could reach an empty block while its maximum is still -inf.
        if _has_infinite_initial_value(node):
            return node.replace(end=end)
        return node.replace(begin=widener.widen_bound(node.begin, "begin"), end=end)

    return replace_effects(kernel, rewrite(kernel.effects, widen_loop))


def _can_widen(loop: Loop) -> bool:
    """Return whether `loop` has bounds to widen, and a result that its tiling does not affect."""
    if not isinstance(loop.index, Tile) or loop.index.fixed_size or loop.effects:
        return False
    if not (_find_tiles(loop.begin) or _find_tiles(loop.end)):
        return False
    return all(bound.tile is not loop.index for bound in find_nodes(TileBound, loop.yields))


def _find_tiles(node: Node) -> list[Tile]:
    return [variable for variable in node.free if isinstance(variable, Tile)]


def _has_infinite_initial_value(loop: Loop) -> bool:
    return any(math.isinf(constant.value) for constant in find_nodes(Const, loop.init_args))


class _BoundWidener:
    """Widens the bounds of `loop`, whose block predicate is `is_nonempty_block`."""

    def __init__(self, loop: Loop, is_nonempty_block: Value, loops: dict[Node, Loop]) -> None:
        self._loop = loop
        self._is_nonempty_block = is_nonempty_block
        self._loops = loops

    def widen_bound(self, bound: Value, edge: str) -> Value:
        """Return the extreme of `bound` over the outer tiles, or `bound` if that is not safe.

        `edge` is "begin" for a lower bound, and "end" for an upper one.
        """
        tightening_op = "maximum" if edge == "begin" else "minimum"
        if isinstance(bound, Elementwise) and bound.op == tightening_op:
            return bound.replace(args=tuple(self.widen_bound(arg, edge) for arg in bound.args))
        varying_terms = [item for item in decompose_affine(bound).items() if _find_tiles(item[0])]
        match varying_terms:
            case [(TileBound(tile, tile_edge) as term, 1)] if tile_edge == edge:
                if self._is_empty_beyond(bound, edge):
                    extreme = getattr(self._loops[tile], edge)
                    return substitute_nodes([bound], {term: extreme})[0]
        return bound

    def _is_empty_beyond(self, bound: Value, edge: str) -> bool:
        """Return whether every block beyond `bound` is provably empty."""
        adjacent_edges = {
            node: bound
            for node in walk_nodes([self._is_nonempty_block])
            if isinstance(node, TileBound) and node.tile is self._loop.index and node.edge != edge
        }
        condition = substitute_nodes([self._is_nonempty_block], adjacent_edges)
        return _is_always_false(*simplify_nodes(condition))


def _is_always_false(condition: Value) -> bool:
    """Return whether `condition` has a conjunct that affine arithmetic proves false."""
    match condition:
        case Const(value):
            return not value
        case Elementwise("bitwise_and", args):
            return any(map(_is_always_false, args))
        case Elementwise("greater" | "greater_equal" as op, (lhs, rhs)):
            difference = decompose_affine(build.apply("subtract", lhs, rhs))
            least_true_difference = 1 if op == "greater" else 0
            return difference.keys() <= {ONE} and difference.get(ONE, 0) < least_true_difference
    return False

"""Reject a gradient of a result that depends on a tile size that the kernel does not fix.

The forward and the backward choose such a size independently, so they would describe different
functions. A loop with a sequential state is taken not to depend on it.
"""

from collections.abc import Container, Iterable

from helion_pallas.errors import CompileError
from helion_pallas.ir.direct import Scatter
from helion_pallas.ir.graph import walk_nodes
from helion_pallas.ir.nodes import (
    Broadcast,
    Cast,
    Dot,
    Elementwise,
    Loop,
    LoopResult,
    Node,
    Permute,
    Reduce,
    Store,
    Tile,
    Value,
)


def check_tiling_independence(loop: Loop, active: Container[Node]) -> None:
    """Raise `CompileError` if an `active` value of the independent `loop` depends on its tiling.

    A sum over the tile may reach a loop-carried sum or an atomic, and only linearly.
    """
    tile = loop.index
    if not isinstance(tile, Tile) or tile.fixed_size:
        return
    partial_sums: set[Node] = set()
    partial_values: set[Node] = set()
    for node in walk_nodes(loop.body, lambda x: tile not in x.free):
        if tile not in node.free:
            continue
        operands = list(node.get_operands())
        if isinstance(node, Store | Scatter):
            is_atomic = isinstance(node, Scatter) and node.atomic
            if node.value in partial_values and node.value in active and not is_atomic:
                raise _create_error(node, tile)
        elif isinstance(node, Value) and node.dtype.is_float:
            if not partial_sums.isdisjoint(operands):
                if not _is_linear(node, partial_sums, operands) and node in active:
                    raise _create_error(node, tile)
                partial_sums.add(node)
            if _get_reduced_dim(node) is tile or not partial_values.isdisjoint(operands):
                partial_values.add(node)
            if _get_reduced_dim(node) is tile and getattr(node, "op", "sum") == "sum":
                partial_sums.add(node)


def _get_reduced_dim(node: Value) -> object:
    match node:
        case Reduce(_, value, axis):
            return value.shape[axis]
        case Dot(lhs):
            return lhs.shape[-1]
    return None


def _is_linear(node: Value, partial_sums: Container[Node], operands: Iterable[Node]) -> bool:
    """Return whether `node` is linear in its `operands` that are `partial_sums`."""
    is_partial = [operand in partial_sums for operand in operands]
    match node:
        case Elementwise("multiply") | Dot():
            return sum(is_partial) == 1
        case Elementwise("divide"):
            return not is_partial[1]
        case Elementwise(op):
            return op in ("add", "subtract", "negative", "where")
        case Reduce(op):
            return op == "sum"
    return isinstance(node, Cast | Permute | Broadcast | LoopResult) or sum(is_partial) == 1


def _create_error(node: Node, tile: Tile) -> CompileError:
    return CompileError(
        f"This depends on a reduction over one tile of `{tile.name}`, and so on the size of that "
        "tile, which the compiler chooses. It has no defined gradient.",
        node.location,
        "Pass `block_size` to `hl.tile`, or finish the reduction in a loop-carried variable first.",
    )

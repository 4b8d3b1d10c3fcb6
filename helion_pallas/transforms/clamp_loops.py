"""Clamp the run-time bounds of each tile loop to the arrays that it indexes.

Only the direct schedule runs this pass. The pipelined emitters clamp their own ranges.
"""

from helion_pallas.ir import build
from helion_pallas.ir.graph import find_loop_accesses, replace_effects, rewrite
from helion_pallas.ir.indices import get_static_range, is_const, match_tile_offset
from helion_pallas.ir.nodes import Const, Kernel, Loop, Node, Tile, Value
from helion_pallas.ir.ops import DType

_ZERO = build.make_const(0, DType.INT32)


def clamp_loops(kernel: Kernel) -> Kernel:
    return replace_effects(kernel, rewrite(kernel.effects, _clamp_loop))


def _clamp_loop(node: Node) -> Node:
    if not (isinstance(node, Loop) and isinstance(node.index, Tile)) or get_static_range(node):
        return node
    begin, end = node.begin, node.end
    for offset, size in _find_size_limits(node).items():
        # A constant lower bound is kept, since it proves that the tiles are aligned.
        if not isinstance(begin, Const):
            begin = build.apply("maximum", begin, build.apply("negative", offset))
        end = build.apply("minimum", end, build.apply("subtract", size, offset))
    return node.replace(begin=begin, end=end)


def _find_size_limits(loop: Loop) -> dict[Value, int]:
    """Map each `offset` to the smallest size of an axis indexed by `tile.index + offset`."""
    limits: dict[Value, int] = {}
    for access in find_loop_accesses(loop):
        for index, size in zip(access.index, access.buffer.type.static_shape, strict=True):
            tile_offset = match_tile_offset(index)
            if tile_offset is None:
                continue
            tile, offset = tile_offset
            if tile is loop.index and offset.free <= loop.free:
                key = _ZERO if is_const(offset, 0) else offset
                limits[key] = min(size, limits.get(key, size))
    return limits

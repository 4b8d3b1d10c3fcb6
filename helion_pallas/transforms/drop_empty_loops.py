"""Remove loops whose trip count is zero at compile time, since an empty array cannot be sliced."""

import math

from helion_pallas.ir.graph import find_accesses, replace_effects, rewrite
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nodes import Effect, Kernel, Loop, LoopResult, Node


def drop_empty_loops(kernel: Kernel) -> Kernel:
    """Remove each zero-trip loop from `kernel`, and replace its results by its initial values."""
    effects = rewrite(kernel.effects, _remove_empty_loops)
    return replace_effects(kernel, filter(_has_side_effects, effects))


def _remove_empty_loops(node: Node) -> Node:
    match node:
        case LoopResult(loop, index) if _has_zero_trips(loop):
            return loop.init_args[index]
        case Loop(effects=effects) if not all(map(_has_side_effects, effects)):
            return node.replace(effects=tuple(filter(_has_side_effects, effects)))
    return node


def _has_side_effects(effect: Effect) -> bool:
    if isinstance(effect, Loop):
        return bool(effect.effects) and not _has_zero_trips(effect)
    return True


def _has_zero_trips(loop: Loop) -> bool:
    """Return whether the range of `loop` is empty, or its tile indexes an empty array."""
    if get_static_range(loop) == range(0):
        return True
    for access in find_accesses(loop.body):
        is_empty = math.prod(access.buffer.type.static_shape) == 0
        if is_empty and any(loop.index in index.shape for index in access.index):
            return True
    return False

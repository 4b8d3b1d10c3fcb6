"""Remove each gather and scatter whose array or whose own shape has no elements."""

from helion_pallas.ir import build
from helion_pallas.ir.direct import Bind, Gather, Scatter
from helion_pallas.ir.graph import replace_effects, rewrite
from helion_pallas.ir.nodes import Kernel, Loop, Node, Value, Var


def drop_empty_accesses(kernel: Kernel) -> Kernel:
    """Remove the empty accesses in `kernel`. Each value that one would read becomes zeros."""
    return replace_effects(kernel, rewrite(kernel.effects, _remove_empty_access))


def _remove_empty_access(node: Node) -> Node:
    match node:
        case Gather() if _is_empty_access(node):
            return _build_zeros_like(node)
        case Scatter(old_value=Var() as old_value) if _is_empty_access(node):
            return Bind(old_value, _build_zeros_like(old_value))
        case Loop(effects=effects) if any(map(_is_empty_access, effects)):
            kept_effects = tuple(effect for effect in effects if not _is_empty_access(effect))
            return node.replace(effects=kept_effects)
    return node


def _is_empty_access(node: Node) -> bool:
    return isinstance(node, Gather | Scatter) and 0 in (*node.buffer.shape, *node.dims)


def _build_zeros_like(value: Value) -> Value:
    return build.broadcast_to(build.make_const(0, value.dtype), value.shape)

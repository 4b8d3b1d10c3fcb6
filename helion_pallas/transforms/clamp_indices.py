"""Keep each scalar load index in bounds, and each gather index from overflowing.

A scalar index that depends only on shapes is checked at compile time. One that depends on data is
clamped at run time.
"""

from typing import Any

from helion_pallas.ir import build
from helion_pallas.ir.gathers import find_paged_indices
from helion_pallas.ir.graph import Rule, find_nodes, replace_effects, transform_nodes, walk_nodes
from helion_pallas.ir.indices import build_grid_points, evaluate_scalar, get_grid_ranges
from helion_pallas.ir.nodes import Const, Elementwise, Kernel, Load, Node, Store, Value


def clamp_indices(kernel: Kernel) -> Kernel:
    """Clamp the indices in `kernel`, or raise `ValueError` if a load is always out of bounds."""
    ranges = get_grid_ranges(kernel.effects)
    # `offsets[b - 1] if b > 0 else 0` reads out of bounds only where the value is not used.
    unconditional_nodes = set(walk_nodes(kernel.effects, stop=_is_scalar_select))
    gather_indices = {gather.index for gather in find_paged_indices(kernel.effects)}

    def is_in_bounds(load: Load, axis: int) -> bool:
        """Return whether the index of `load` on `axis` needs no clamp."""
        index = load.index[axis]
        size = load.buffer.type.static_shape[axis]
        if index.shape:  # The emitters mask an index that is not a scalar.
            return True
        values = evaluate_scalar(index, build_grid_points([index], ranges))
        if values is None:
            if size == 0:
                raise _build_bounds_error(kernel, load, axis, 0)
            return False
        invalid_values = values[(values < 0) | (values >= size)].tolist()
        if invalid_values and load in unconditional_nodes:
            raise _build_bounds_error(kernel, load, axis, invalid_values[0])
        return not invalid_values

    def clamp_access(node: Node, get_rebuilt: Rule) -> Node:
        rebuilt = node.map_operands(get_rebuilt)
        if not isinstance(node, Load | Store):
            return rebuilt
        indices = []
        for axis, old_index in enumerate(node.index):
            index: Any = get_rebuilt(old_index)
            if old_index in gather_indices:
                index = _saturate_products(index)
            if isinstance(node, Load) and not is_in_bounds(node, axis):
                index = _clamp_index(index, node.buffer.type.static_shape[axis])
            indices.append(index)
        return rebuilt.replace(index=tuple(indices))

    return replace_effects(kernel, transform_nodes(kernel.effects, clamp_access))


def _build_bounds_error(kernel: Kernel, load: Load, axis: int, index: int) -> ValueError:
    location = load.location or kernel.location
    return ValueError(
        f"`{load.buffer.name}` has shape {list(load.buffer.shape)}, but line {location.line} "
        f"of {kernel.name} reads position {index} of axis {axis}: {location.text}"
    )


def _saturate_products(index: Value) -> Value:
    """Clamp the page ids in `index`, so that `page_id * page_size` cannot overflow int32.

    An invalid id could otherwise wrap around to a valid row. Only the additive terms of `index`
    change, since a product inside a hash is meant to wrap.
    """
    match index:
        case Elementwise("add" | "subtract", args):
            return index.replace(args=tuple(map(_saturate_products, args)))
        case Elementwise("where", (condition, *branches)):
            return index.replace(args=(condition, *map(_saturate_products, branches)))
        case Elementwise("multiply", (ids, Const(int(stride))) | (Const(int(stride)), ids)) if (
            stride > 1 and ids.shape and find_nodes(Load, [ids])
        ):
            limit = 2**31 // stride - 2
            lower_bounded = build.apply("maximum", _saturate_products(ids), -limit)
            clamped = build.apply("minimum", lower_bounded, limit)
            return index.replace(args=(clamped, build.make_const(stride, ids.dtype)))
    return index


def _is_scalar_select(node: Node) -> bool:
    return isinstance(node, Elementwise) and node.op == "where" and not node.args[0].shape


def _clamp_index(index: Value, size: int) -> Value:
    return build.apply("minimum", build.apply("maximum", index, 0), size - 1)

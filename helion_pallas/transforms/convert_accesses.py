"""Convert between the two forms of memory access.

A block access (`Load`, `Store`) has an independent index for each axis, and covers their Cartesian
product. A gather or scatter (`Gather`, `Scatter`) has indices that broadcast together, and a mask.
"""

from helion_pallas.ir import build
from helion_pallas.ir.affine import get_varying_axes
from helion_pallas.ir.direct import Bind, Gather, IndexedAccess, Scatter, expand_to_rank
from helion_pallas.ir.gathers import split_index_mask
from helion_pallas.ir.graph import find_nodes, replace_effects, rewrite
from helion_pallas.ir.nodes import Access, Kernel, Load, Node, Permute, Store, Value


def convert_to_gather_scatter(kernel: Kernel) -> Kernel:
    """Replace each block access in `kernel` by the equivalent gather or scatter."""

    def convert_node(node: Node) -> Node:
        if not isinstance(node, Load | Store):
            return node
        gather = build_gather(node)
        if isinstance(node, Load):
            return gather
        return Scatter(gather.buffer, gather.index, gather.mask, node.value, location=node.location)

    return replace_effects(kernel, rewrite(kernel.effects, convert_node))


def build_gather(access: Access) -> Gather:
    """Build the gather that reads the elements that `access` covers."""
    dims = tuple(dim for index in access.index for dim in index.shape)
    indices: list[Value] = []
    mask: Value | None = None
    axis = 0
    for index in access.index:
        unmasked_index, index_mask = split_index_mask(index)
        if unmasked_index is not index and index_mask.shape == unmasked_index.shape == index.shape:
            index = unmasked_index
            index_mask = expand_to_rank(index_mask, axis, len(dims))
            mask = index_mask if mask is None else build.apply("bitwise_and", mask, index_mask)
        indices.append(expand_to_rank(index, axis, len(dims)))
        axis += len(index.shape)
    return Gather(
        access.buffer, tuple(indices), mask, dims, name=access.name, location=access.location
    )


def convert_to_block_access(kernel: Kernel) -> Kernel:
    """Replace each gather and scatter in `kernel` that has an equivalent block access.

    It must have no mask, not be atomic, and not use a buffer that is both read and written. Each
    index must vary along at most one axis, and those axes must be in order.
    """
    bound_values = [binding.value for binding in find_nodes(Bind, kernel.effects)]
    read_write_buffers = {value.buffer for value in bound_values if isinstance(value, Gather)}

    def convert_node(node: Node) -> Node:
        if not isinstance(node, Gather | Scatter) or node.mask or node.buffer in read_write_buffers:
            return node
        if isinstance(node, Scatter) and node.atomic:
            return node
        is_separable = all(len(get_varying_axes(index)) <= 1 for index in node.index)
        indexed_axes = [axis for index in node.index for axis in get_varying_axes(index)]
        non_unit_axes = [axis for axis, dim in enumerate(node.dims) if dim != 1]
        if not is_separable or indexed_axes != non_unit_axes:
            return node
        return _build_block_access(node, indexed_axes)

    return replace_effects(kernel, rewrite(kernel.effects, convert_node))


def _build_block_access(access: IndexedAccess, indexed_axes: list[int]) -> Node:
    """Build `access` as a block access. Its indices vary along `indexed_axes` of its shape."""
    indices = tuple(
        Permute(index, tuple(get_varying_axes(index))) if index.shape else index
        for index in access.index
    )
    if isinstance(access, Scatter):
        value = Permute(access.value, tuple(indexed_axes))
        return Store(access.buffer, indices, value, location=access.location)
    load = Load(access.buffer, indices, name=access.name, location=access.location)
    load_axes = {axis: load_axis for load_axis, axis in enumerate(indexed_axes)}
    return Permute(load, tuple(load_axes.get(axis) for axis in range(len(access.dims))))

"""Lower a gather from a short axis to a contiguous load of that axis and a permutation of lanes."""

from helion_pallas.ir import build
from helion_pallas.ir.affine import analyze_contiguity, get_varying_axes
from helion_pallas.ir.direct import Gather, expand_to_rank, find_indexed_accesses, is_write
from helion_pallas.ir.graph import replace_effects, rewrite
from helion_pallas.ir.nodes import Dim, Iota, Kernel, Node, Permute, Value
from helion_pallas.ir.on_chip import TakeAlongLanes

# A lookup takes one permutation and one select for each 128 entries.
_MAX_ENTRY_COUNT = 2048


def lower_lookups(kernel: Kernel) -> Kernel:
    """Rewrite each vector or matrix gather that has data-dependent indices on one short axis."""
    written_buffers = {x.buffer for x in find_indexed_accesses(kernel.effects) if is_write(x)}

    def lower_node(node: Node) -> Node:
        if isinstance(node, Gather) and node.buffer not in written_buffers:
            return _lower_gather(node) or node
        return node

    return replace_effects(kernel, rewrite(kernel.effects, lower_node))


def _lower_gather(gather: Gather) -> Value | None:
    axis_indices = analyze_contiguity(gather)
    gathered_axes = [axis for axis, index in enumerate(axis_indices) if index.start.shape]
    if len(gather.dims) not in (1, 2) or len(gathered_axes) != 1:
        return None
    (gathered_axis,) = gathered_axes
    entry_count = gather.buffer.type.static_shape[gathered_axis]
    other_indices = [x for axis, x in enumerate(gather.index) if axis != gathered_axis]
    other_axes = {axis for index in other_indices for axis in get_varying_axes(index)}
    if entry_count > _MAX_ENTRY_COUNT or len(gather.dims) - 1 in other_axes:
        return None

    row_dim: Dim = gather.dims[0] if other_axes else 1
    table_index = [expand_to_rank(x, 0, 2) for x in gather.index]
    table_index[gathered_axis] = expand_to_rank(Iota(entry_count), 1, 2)
    table = gather.replace(
        index=tuple(table_index), mask=None, dims=(row_dim, entry_count), name=""
    )
    index = build.add_leading_axes(gather.index[gathered_axis], 2)
    value: Value = TakeAlongLanes(table, index, location=gather.location)
    if len(gather.dims) == 1:
        value = Permute(value, (1,))
    if gather.mask:
        value = build.apply("where", gather.mask, value, build.make_const(0, value.dtype))
    value = build.broadcast_to(build.cast_value(value, gather.dtype), gather.dims)
    return value.replace(name=gather.name, location=gather.location)

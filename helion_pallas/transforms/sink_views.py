"""Sink host-side slices and bitcasts into the kernel, so that they apply only to gathered rows.

In torch these are views. XLA would materialize each one as a copy of the whole array.
"""

from helion_pallas.ir.gathers import get_gathered_axes
from helion_pallas.ir.graph import find_accesses, replace_effects, rewrite
from helion_pallas.ir.host import Launch, Program, Slice, replace_kernel
from helion_pallas.ir.indices import build_range_index, match_static_slice
from helion_pallas.ir.nodes import Access, Bitcast, Buffer, Const, Load, Node, Permute, Value
from helion_pallas.transforms.simplify import simplify


def sink_views(program: Program, min_row_size: int = 1) -> Program:
    """Sink the views of each gathered array whose last axis has at least `min_row_size` items."""

    def rewrite_node(node: Node) -> Node:
        return _sink_into_launch(node, min_row_size) if isinstance(node, Launch) else node

    return program._replace(results=rewrite(program.results, rewrite_node))


def _sink_into_launch(launch: Launch, min_row_size: int) -> Launch:
    operands = dict(zip(launch.buffers, launch.inputs, strict=True))
    all_accesses = find_accesses(launch.kernel.effects)

    def is_sinkable(buffer: Buffer) -> bool:
        """Return whether each access to `buffer` loads a static column range of gathered rows."""
        base, _ = _get_base_array(operands[buffer])
        if len(buffer.shape) <= 1 or base.type.static_shape[-1] < min_row_size:
            return False
        return all(
            _get_column_range(access) and get_gathered_axes(access) == [0]
            for access in all_accesses
            if access.buffer is buffer
        )

    sinkable_buffers = set(filter(is_sinkable, operands))
    base_buffers: dict[Value, Buffer] = {}

    def redirect_load(node: Node) -> Node:
        if not (isinstance(node, Load) and node.buffer in sinkable_buffers):
            return node
        columns = _get_column_range(node)
        base, first_column = _get_base_array(operands[node.buffer])
        if not columns or base is operands[node.buffer]:
            return node
        if base not in base_buffers:
            base_buffers[base] = Buffer(base.type, name=base.name or node.buffer.name)
        itemsize_ratio = node.dtype.itemsize // base.dtype.itemsize
        start = first_column + columns.start * itemsize_ratio
        stop = first_column + columns.stop * itemsize_ratio
        index = (*node.index[:-1], build_range_index(range(start, stop)))
        value: Value = Load(base_buffers[base], index, location=node.location)
        if node.dtype is not base.dtype:
            value = Bitcast(value, node.dtype, location=node.location)
        return Permute(value, tuple(range(len(node.shape))), name=node.name, location=node.location)

    kernel = replace_effects(launch.kernel, rewrite(launch.kernel.effects, redirect_load))
    if not base_buffers:
        return launch
    operands |= {buffer: base for base, buffer in base_buffers.items()}
    return replace_kernel(launch, simplify(kernel), operands)


def _get_base_array(value: Value) -> tuple[Value, int]:
    """Return the array that `value` is a bitcast or column slice of, and its first column there."""
    if isinstance(value, Bitcast):
        value = value.value
    if isinstance(value, Slice) and value.axis == len(value.shape) - 1 and value.span.step == 1:
        return value.value, value.span.start
    return value, 0


def _get_column_range(access: Access) -> range | None:
    """Return the range that `access` loads on its last axis, or None if it is not a static load."""
    if not isinstance(access, Load):
        return None
    index = access.index[-1]
    if isinstance(index, Const):
        return range(int(index.value), int(index.value) + 1)
    return match_static_slice(index)

"""Rewrite an access to all heads, `q[tile, :, :]`, as `q[tile, h, :]` in a loop over `h`.

The head axis is propagated from each access through the whole kernel. If no operation combines
different heads, that axis is removed from every value and a loop replaces it. A tile of heads,
`q[tile, head_tile, :]`, is removed in the same way, and its loop becomes a grid loop.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

from helion_pallas.errors import NotPipelinable
from helion_pallas.ir import build
from helion_pallas.ir.graph import Rule, find_accesses, replace_effects, transform_nodes, walk_nodes
from helion_pallas.ir.indices import match_tile_offset
from helion_pallas.ir.nodes import (
    Bitcast,
    Broadcast,
    Cast,
    Dot,
    Elementwise,
    Iota,
    Kernel,
    Load,
    Loop,
    LoopResult,
    Node,
    Permute,
    Reduce,
    Store,
    Tile,
    TileIndex,
    Type,
    Value,
    Var,
)
from helion_pallas.ir.ops import DType

# A value, and the number of one of its axes.
type Axis = tuple[Value, int]
# A pipeline moves every head of a token. A larger row keeps its tile of heads, to fit VMEM.
_MAX_ROW_ELEMENTS = 128 * 128


def split_heads(kernel: Kernel) -> Kernel:
    """Return `kernel` with a loop over heads, or raise `NotPipelinable` if it combines heads."""
    head_axes = _find_head_axes(kernel)
    if not head_axes:
        return kernel
    head_tile = _find_head_tile(head_axes, kernel)
    head_count = None if head_tile else _infer_head_count(head_axes, kernel)
    head = build.create_index_variable("h")

    def renumber_axis(value: Value, axis: int) -> int:
        """Return the number that `axis` of `value` has after the head axis is removed."""
        if value in head_axes and head_axes[value] < axis:
            return axis - 1
        return axis

    def drop_head_entry[T](value: Value, entries: tuple[T, ...]) -> tuple[T, ...]:
        """Return `entries`, one for each axis of `value`, without that of the head axis."""
        return tuple(entry for axis, entry in enumerate(entries) if axis != head_axes.get(value))

    def remove_head_axis(node: Node, get_rebuilt: Rule) -> Node:
        match node:
            case Iota(size) if node in head_axes:
                return head if size == head_count else build.make_const(0, DType.INT32)
            case TileIndex(tile) if tile is head_tile:
                return head
            case Loop(index) if index is head_tile:
                return node.map_operands(get_rebuilt).replace(index=head)
            case Var() if node in head_axes:
                return node.replace(declared=Type(node.dtype, drop_head_entry(node, node.shape)))
            case Broadcast(value, dims):
                return node.replace(value=get_rebuilt(value), dims=drop_head_entry(node, dims))
            case Permute(value, axes):
                new_axes = tuple(
                    None if axis is None else renumber_axis(value, axis)
                    for axis in drop_head_entry(node, axes)
                )
                return node.replace(value=get_rebuilt(value), axes=new_axes)
            case Reduce(_, value, axis):
                if head_axes.get(value) == axis:
                    raise _build_mixed_heads_error(node, kernel)
                return node.replace(value=get_rebuilt(value), axis=renumber_axis(value, axis))
            case Dot(lhs, rhs):
                batch_rank = len(lhs.shape) - 2
                if any(head_axes.get(operand, -1) >= batch_rank for operand in (lhs, rhs)):
                    raise _build_mixed_heads_error(node, kernel)
        return node.map_operands(get_rebuilt)

    effects = transform_nodes(kernel.effects, remove_head_axis)
    if head_count is None:
        return replace_effects(kernel, effects)
    return replace_effects(
        kernel, [build.build_loop(head, head_count, effects=effects, location=kernel.location)]
    )


def _find_head_axes(kernel: Kernel) -> dict[Node, int]:
    """Map each value in `kernel` that has a head axis to the number of that axis."""
    equivalent_axes: dict[Axis, list[Axis]] = defaultdict(list)
    for node in walk_nodes(kernel.effects):
        for first, second in _find_equivalent_axes(node):
            equivalent_axes[first].append(second)
            equivalent_axes[second].append(first)
    worklist = [
        (access.index[1], 0)
        for access in find_accesses(kernel.effects)
        if len(access.index) == 3 and match_tile_offset(access.index[0]) and access.index[1].shape
    ]
    head_axes: dict[Node, int] = {}
    while worklist:
        value, axis = worklist.pop()
        if value not in head_axes:
            head_axes[value] = axis
            worklist += equivalent_axes[value, axis]
        elif head_axes[value] != axis:
            raise _build_mixed_heads_error(value, kernel)
    return head_axes


def _find_head_tile(head_axes: dict[Node, int], kernel: Kernel) -> Tile | None:
    """Return the tile that is every head axis, if there is one and it has no other use."""
    dims = {value.shape[axis] for value, axis in head_axes.items() if isinstance(value, Value)}
    dims.discard(1)
    if len(dims) != 1 or not isinstance(tile := dims.pop(), Tile):
        return None
    for access in find_accesses(kernel.effects):
        if math.prod(access.buffer.type.static_shape[1:]) > _MAX_ROW_ELEMENTS:
            return None
    for node in walk_nodes(kernel.effects):
        if isinstance(node, Loop):
            if node.index is tile and node.iter_args:
                return None
        elif isinstance(node, Value) and tile in node.shape:
            if node.shape.count(tile) > 1 or head_axes.get(node) != node.shape.index(tile):
                return None
        elif tile in node.get_operands():
            return None
    return tile


def _pair_axes(value: Value, *others: Value) -> Iterator[tuple[Axis, Axis]]:
    """Pair each axis of each of `others` with the axis of `value` that has the same number."""
    for other in others:
        for axis in range(len(other.shape)):
            yield (value, axis), (other, axis)


def _find_equivalent_axes(node: Node) -> Iterator[tuple[Axis, Axis]]:
    """Yield the pairs of axes, of `node` and its operands, that are the same dimension."""
    match node:
        case Elementwise(_, args):
            yield from _pair_axes(node, *args)
        case Cast(value) | Bitcast(value) | Broadcast(value):
            yield from _pair_axes(node, value)
        case LoopResult(loop, index):
            yield from _pair_axes(node, loop.iter_args[index])
        case Loop():
            for versions in zip(node.iter_args, node.init_args, node.yields, strict=True):
                yield from _pair_axes(*versions)
        case Permute(value, axes):
            for axis, source_axis in enumerate(axes):
                if source_axis is not None:
                    yield (node, axis), (value, source_axis)
        case Reduce(_, value, reduced_axis):
            for axis in range(len(node.shape)):
                source_axis = axis if axis < reduced_axis else axis + 1
                yield (node, axis), (value, source_axis)
        case Dot(lhs, rhs):
            *batch_axes, row_axis, column_axis = range(len(node.shape))
            for axis in (*batch_axes, row_axis):
                yield (node, axis), (lhs, axis)
            for axis in (*batch_axes, column_axis):
                yield (node, axis), (rhs, axis)
        case Load() | Store():
            block = node.value if isinstance(node, Store) else node
            index_axes = [(index, axis) for index in node.index for axis in range(len(index.shape))]
            for axis, index_axis in enumerate(index_axes):
                yield (block, axis), index_axis


def _infer_head_count(head_axes: dict[Node, int], kernel: Kernel) -> int:
    """Return the common size of `head_axes`. An axis of size 1 broadcasts to any size."""
    head_count = 1
    for value, axis in head_axes.items():
        assert isinstance(value, Value)
        size = value.shape[axis]
        if size == 1:
            continue
        if not isinstance(size, int) or head_count not in (1, size):
            raise NotPipelinable(
                "Every `:` on the head axis in a kernel must cover the same number of heads.",
                value.location or kernel.location,
                "Loop with `for h in hl.grid(heads)`, and index each tensor with `h` or `h // g`.",
            )
        head_count = size
    return head_count


def _build_mixed_heads_error(node: Node, kernel: Kernel) -> NotPipelinable:
    return NotPipelinable(
        "This mixes values of different heads (axis 1 of a `[tokens, heads, head_dim]` tensor).",
        node.location or kernel.location,
        "Make heads the batch axis with `.transpose(0, 1)`, or accumulate over "
        "`for h in hl.grid(heads)`.",
    )

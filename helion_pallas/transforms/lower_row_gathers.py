"""Rewrite a gather of whole rows as a contiguous access to a `GatheredRows` buffer.

`table[indices[t], :]` becomes `rows[t, :]`. The new access has a block map like any other, so its
rows are prefetched, with one DMA for each row or each page.
"""

from collections.abc import Callable

from helion_pallas.analysis.loop_tree import LoopTree
from helion_pallas.ir import build
from helion_pallas.ir.affine import decompose_affine, get_varying_axes
from helion_pallas.ir.direct import Gather, TileSize, expand_to_rank, is_write
from helion_pallas.ir.graph import Rule, replace_effects, transform_nodes, walk_nodes
from helion_pallas.ir.host import Launch, Reshape
from helion_pallas.ir.nodes import (
    Broadcast,
    Buffer,
    Cast,
    Const,
    Elementwise,
    Iota,
    Node,
    Permute,
    Reduce,
    Tile,
    TileBound,
    TileIndex,
    Type,
    Value,
    Var,
)
from helion_pallas.ir.on_chip import GatheredRows
from helion_pallas.transforms.simplify import simplify_nodes

_MAX_POSITION = 2**29
# A page that is a multiple of this is aligned to the memory tiles of every dtype.
SUBLANE_ALIGNMENT = 32


def lower_row_gathers(launch: Launch, get_group_size: Callable[[Buffer], int]) -> Launch:
    """Return `launch` with each gather of rows, whose indices are a function of a tile, rewritten.

    `get_group_size` gives the fewest rows of a buffer's dimension -2 that a DMA can move.
    """
    tree = LoopTree(launch.kernel)
    written_buffers = {access.buffer for access in tree.axis_indices if is_write(access)}
    operands = dict(zip(launch.buffers, launch.inputs, strict=True))

    def lower_node(old: Node, get_rebuilt: Rule) -> Node:
        new = old.map_operands(get_rebuilt)
        if not isinstance(old, Gather) or old.buffer in written_buffers:
            return new
        assert isinstance(new, Gather)
        axes = [axis for axis, x in enumerate(tree.axis_indices[old]) if x.start.shape]
        if len(axes) != 1 or axes[0] == len(old.index) - 1:
            return new
        rows = _build_gathered_rows(tree, old, axes[0])
        if rows is None:
            return new
        if axes[0] < len(old.index) - 2 or rows[0].page_size % SUBLANE_ALIGNMENT == 0:
            return _load_rows(new, *rows)
        if (group_size := get_group_size(old.buffer)) == 1:
            return _load_rows(new, rows[0].replace(page_size=1), rows[1])
        if old.buffer.type.static_shape[-2] % group_size or len(old.dims) != 2:
            return new
        grouped = _group_rows(new, rows[0], group_size)
        operands[grouped.source] = Reshape(operands[old.buffer], grouped.source.type.static_shape)
        return _load_from_groups(new, grouped, rows[1], group_size)

    effects = transform_nodes(launch.kernel.effects, lower_node)
    kernel = replace_effects(launch.kernel, effects)
    return launch.replace(kernel=kernel, buffers=tuple(operands), inputs=tuple(operands.values()))


def find_page_size(row: Value, position: Node) -> int:
    """Return `n` if `row` is `position % n` plus a multiple of `n` that is fixed for each page."""
    terms = decompose_affine(row)
    for term, coefficient in terms.items():
        match term:
            case Elementwise("remainder", (dividend, Const(int(size)))) if dividend is position:
                others = {x: n for x, n in terms.items() if x is not term}

                def is_page(node: Node, size: int = size) -> bool:
                    match node:
                        case Elementwise("floor_divide", (dividend, Const(divisor))):
                            return dividend is position and divisor == size
                    return False

                is_aligned = size > 0 and all(n % size == 0 for n in others.values())
                if coefficient == 1 and is_aligned and position not in walk_nodes(others, is_page):
                    return size
    return 1


def _build_gathered_rows(
    tree: LoopTree, gather: Gather, axis: int
) -> tuple[GatheredRows, list[Value]] | None:
    """Return the rows that `gather` takes along `axis`, and the values of their `variables`."""
    index = gather.index[axis]
    value_axes = get_varying_axes(index)
    tile = gather.dims[min(value_axes)] if len(value_axes) == 1 else None
    if not isinstance(tile, Tile) or any(tile in x.free for x in gather.index if x is not index):
        return None

    def is_key(node: Node) -> bool:
        return isinstance(node, Var | TileBound | TileSize)

    nodes = list(walk_nodes([index], stop=lambda x: is_key(x) or isinstance(x, TileIndex)))
    keys = [node for node in nodes if isinstance(node, Value) and is_key(node)]
    allowed = Buffer | Const | Elementwise | Cast | Permute | Broadcast | Gather | TileIndex | Tile
    if not all(is_key(node) or isinstance(node, allowed) for node in nodes):
        return None
    values = [*keys, expand_to_rank(TileIndex(tile), min(value_axes), len(gather.dims))]
    intervals = [tree.get_interval(value) for value in values]
    if any(x.lower < 0 or x.upper > _MAX_POSITION for x in intervals) or any(
        tile in x.free for x in keys
    ):
        return None

    variables = [build.create_index_variable(x.name or "key") for x in keys]
    position = build.create_index_variable("position")

    def build_element(node: Node, get_rebuilt: Rule) -> Node:
        match node:
            case _ if node in keys:
                return variables[keys.index(node)]
            case TileIndex():
                return position
            case Permute(value) | Broadcast(value):
                return get_rebuilt(value)
            case Gather(_, index, mask):
                scalars = tuple(map(get_rebuilt, index))
                return node.replace(
                    index=scalars, mask=mask and get_rebuilt(mask), dims=(), name=""
                )
        return node.map_operands(get_rebuilt)

    (row,) = simplify_nodes(transform_nodes([index], build_element, stop=is_key))
    shape = list(gather.buffer.type.static_shape)
    page_size = find_page_size(row, position)
    if shape[axis] % page_size:
        page_size = 1
    # An axis no longer than its alignment would have no range in a block map.
    shape[axis] = max(intervals[-1].upper + 1, 2 * SUBLANE_ALIGNMENT)
    declared = Type(gather.dtype, (*(x.upper + 2 for x in intervals[:-1]), *shape))
    rows = GatheredRows(
        declared,
        row,
        (*variables, position),
        len(keys) + axis,
        page_size,
        source=gather.buffer,
        name=gather.buffer.name,
    )
    return rows, values


def _load_rows(gather: Gather, rows: GatheredRows, values: list[Value]) -> Value:
    *keys, positions = values
    index = [*keys, *gather.index]
    mask = _build_mask(gather, rows.axis - len(keys))
    index[rows.axis] = positions
    return gather.replace(buffer=rows, index=tuple(index), mask=mask)


def _build_mask(gather: Gather, axis: int) -> Value:
    """Return the mask of `gather`, restricted to the rows that are inside its buffer's `axis`."""
    row, row_count = gather.index[axis], gather.buffer.type.static_shape[axis]
    mask = build.apply(
        "bitwise_and", build.apply("greater_equal", row, 0), build.apply("less", row, row_count)
    )
    return build.apply("bitwise_and", mask, gather.mask) if gather.mask else mask


def _group_rows(gather: Gather, rows: GatheredRows, group_size: int) -> GatheredRows:
    """Return `rows` with the aligned group of `group_size` rows in place of each row."""
    *leading, row_count, width = gather.buffer.type.static_shape
    source_type = Type(gather.dtype, (*leading, row_count // group_size, group_size, width))
    return rows.replace(
        declared=Type(gather.dtype, (*rows.shape[:-1], group_size, width)),
        row=build.apply("right_shift", rows.row, group_size.bit_length() - 1),
        page_size=1,
        source=gather.buffer.replace(declared=source_type),
    )


def _load_from_groups(
    gather: Gather, rows: GatheredRows, values: list[Value], group_size: int
) -> Value:
    """Build the matrix `gather`, by loading the group of each row and selecting the row in it."""

    def add_group_axis(value: Value) -> Value:
        return Permute(value, (0, None, 1)) if value.shape else value

    *leading, row, columns = gather.index
    offsets = expand_to_rank(Iota(group_size), 1, 3)
    index = (
        *map(add_group_axis, [*values[:-1], *leading, values[-1]]),
        offsets,
        add_group_axis(columns),
    )
    dims = gather.dims[0], group_size, gather.dims[1]
    groups = gather.replace(buffer=rows, index=index, mask=None, dims=dims, name="")
    is_selected = build.apply(
        "equal", offsets, add_group_axis(build.apply("bitwise_and", row, group_size - 1))
    )
    is_selected = build.apply(
        "bitwise_and", is_selected, add_group_axis(_build_mask(gather, len(leading)))
    )
    selected = build.apply("where", is_selected, build.cast_value(groups, gather.dtype.widened), 0)
    value = build.cast_value(Reduce("sum", selected, 1), gather.dtype, implicit=True)
    return value.replace(name=gather.name, location=gather.location)

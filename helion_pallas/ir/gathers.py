"""Analysis of data-dependent row indices, to find the contiguous pages that they access.

`table[b, i // 16] * 16 + i % 16` loads one table entry for every 16 positions, which then index
consecutive rows. Each such page can be one DMA. An index tensor is the case of a page size of 1.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from helion_pallas.ir import build
from helion_pallas.ir.graph import Rule, find_accesses, find_nodes, transform_nodes, walk_nodes
from helion_pallas.ir.host import DirectLaunch, Launch, Program
from helion_pallas.ir.indices import match_page_index, match_tile_offset
from helion_pallas.ir.nodes import (
    Access,
    Broadcast,
    Const,
    Elementwise,
    Load,
    Node,
    Permute,
    Store,
    Tile,
    TileIndex,
    Value,
    Var,
)
from helion_pallas.ir.ops import DType

_MASKED_INDEX = -1


@dataclass(frozen=True)
class PagedIndex:
    """An `int32[tile]` row index of the form `first_row(i // page_size) + i % page_size`.

    `i` is `tile.index + shift`, and `shift` is an int32 scalar.
    """

    index: Value
    tile: Tile
    shift: Value
    page_size: int
    parts: tuple[Value, ...]
    """The subexpressions of `index` for the page number and, if any, the offset in the page."""

    def build_first_row(self, page: Var) -> Value:
        """Return the index of the first row of page number `page`, as an int32 scalar."""
        zero = build.make_const(0, DType.INT32)
        return extract_scalar_expression(
            self.index, dict(zip(self.parts, (page, zero), strict=False))
        )

    @property
    def page_count(self) -> int | None:
        """The size of the smallest table axis that the page number indexes, or None if none."""
        axis_sizes = []
        for load in find_nodes(Load, [self.index]):
            for index, size in zip(load.index, load.buffer.type.static_shape, strict=True):
                if index in self.parts[:1]:
                    axis_sizes.append(size)
        return min(axis_sizes, default=None)

    @property
    def alignment(self) -> int:
        """A common divisor of `page_size` and the first row of every page."""
        first_row = self.build_first_row(build.create_index_variable("page"))
        return math.gcd(self.page_size, _get_divisor(first_row))


def match_paged_index(index: Value) -> PagedIndex | None:
    """Return `index` as a `PagedIndex`, or None for a scalar, a slice or a contiguous range."""
    if (
        len(index.shape) != 1
        or not isinstance(tile := index.shape[0], Tile)
        or match_tile_offset(index)
    ):
        return None
    terms = list(_iterate_summands(index))
    for term in terms:
        match term:
            case Elementwise("remainder", (positions, Const(int(size)))) if size > 1 and (
                rows := match_tile_offset(positions)
            ):
                pages = [
                    x for x in find_nodes(Elementwise, [index]) if _is_quotient(x, positions, size)
                ]
                other_terms = [x for x in terms if x is not term]
                is_paged = len(pages) == 1 and len(other_terms) == len(terms) - 1
                if is_paged and tile not in walk_nodes(other_terms, pages.__contains__):
                    return PagedIndex(index, tile, rows[1], size, (pages[0], term))
    ranges = [x for x in walk_nodes([index], _is_range) if _is_range(x)]
    match ranges:
        case [Value() as positions] if rows := match_tile_offset(positions):
            return PagedIndex(index, tile, rows[1], 1, (positions,))
    return PagedIndex(
        index, tile, build.make_const(0, DType.INT32), 1, (*find_nodes(TileIndex, [index]),)[:1]
    )


def get_gathered_axes(access: Access) -> list[int]:
    """Return the buffer axes that `access` indexes with a `PagedIndex`."""
    return [axis for axis, index in enumerate(access.index) if match_paged_index(index)]


def find_paged_indices(roots: Iterable[Node]) -> list[PagedIndex]:
    """Return the paged indices of the accesses under `roots`, except page table lookups."""
    indices = dict.fromkeys(index for access in find_accesses(roots) for index in access.index)
    return [
        paged_index
        for x in indices
        if not match_page_index(x) and (paged_index := match_paged_index(x))
    ]


def is_scatter(store: Store) -> bool:
    """Return whether `store` has a gathered axis."""
    return bool(get_gathered_axes(store))


def is_paged(program: Program) -> bool:
    """Return whether any pipelined launch of `program` has a paged index."""
    launches = (x for x in find_nodes(Launch, program.results) if not isinstance(x, DirectLaunch))
    return any(find_paged_indices(launch.kernel.effects) for launch in launches)


def mask_index(index: Value, mask: Value) -> Value:
    """Return `index`, with the out-of-bounds index -1 where the boolean `mask` is false."""
    return build.apply("where", mask, index, _MASKED_INDEX)


def split_index_mask(index: Value) -> tuple[Value, Value]:
    """Return `(index, mask)`, inverting `mask_index`. The mask of any other index is true."""
    match index:
        case Elementwise("where", (mask, rows, Const(value))) if value == _MASKED_INDEX:
            return rows, mask
    return index, build.make_const(True, DType.BOOL)


def extract_scalar_expression(value: Value, elements: dict[Value, Value]) -> Value:
    """Return the scalar expression for one element of the elementwise computation `value`.

    `elements` maps array subexpressions of `value` to their scalar at that element.
    """

    def build_element(node: Node, get_rebuilt: Rule) -> Node:
        if node in elements:
            return elements[node]
        return (
            get_rebuilt(node.value)
            if isinstance(node, Permute | Broadcast)
            else node.map_operands(get_rebuilt)
        )

    return transform_nodes([value], build_element)[0]


def _is_range(node: Node) -> bool:
    return isinstance(node, Value) and match_tile_offset(node) is not None


def _iterate_summands(value: Value) -> Iterator[Value]:
    if isinstance(value, Elementwise) and value.op == "add":
        for arg in value.args:
            yield from _iterate_summands(arg)
    else:
        yield value


def _is_quotient(node: Elementwise, dividend: Value, divisor: int) -> bool:
    match node:
        case Elementwise("floor_divide", (x, Const(n))):
            return x is dividend and n == divisor
    return False


def _get_divisor(value: Value) -> int:
    match value:
        case Const(n):
            return int(n)
        case Elementwise("add" | "subtract", args):
            return math.gcd(*map(_get_divisor, args))
        case Elementwise("multiply", args):
            return math.prod(map(_get_divisor, args))
    return 1

"""Make the gradient of a gather parallel, with an inverted index from destinations to iterations.

Iterations that gather through an index table may share a destination, so they cannot add to its
gradient concurrently. An inspector launch records the key of each destination and the iteration
that accesses it, and the host sorts those entries by key. The backward then has a parallel loop
over the keys, and inside it a sum over the recorded iterations, in their original order.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from helion_pallas.ir import build
from helion_pallas.ir.affine import (
    analyze_contiguity,
    decompose_affine,
    get_divisibility,
    get_varying_axes,
)
from helion_pallas.ir.axis_slices import AxisSlices
from helion_pallas.ir.build import apply
from helion_pallas.ir.direct import Gather, expand_to_rank
from helion_pallas.ir.graph import find_nodes, rewrite, substitute_nodes, walk_nodes
from helion_pallas.ir.host import SearchSorted, SortRows
from helion_pallas.ir.indices import get_static_range, linearize_index
from helion_pallas.ir.nodes import (
    BoundaryMask,
    Buffer,
    Dot,
    Effect,
    Iota,
    Load,
    Loop,
    Node,
    Reduce,
    Shape,
    Tile,
    TileBound,
    TileIndex,
    Type,
    Value,
    Var,
)
from helion_pallas.ir.ops import DType
from helion_pallas.transforms.autodiff.analysis import KernelAnalysis
from helion_pallas.transforms.autodiff.cotangents import mask_value, permute_array
from helion_pallas.transforms.autodiff.scopes import (
    Nest,
    build_grid_loop,
    build_nest,
    get_grid_index,
    get_header,
    get_header_variables,
    get_indices,
    substitute_variables,
)
from helion_pallas.transforms.autodiff.scratch import ScratchAllocator, Slot
from helion_pallas.transforms.autodiff.sites import AccessSite, Accumulate
from helion_pallas.transforms.convert_accesses import build_gather
from helion_pallas.transforms.simplify import simplify_nodes
from helion_pallas.transforms.vectorize_loops import vectorize_nodes

_NO_KEY = -1
_ENTRIES_PER_TILE = 16  # Most keys have few entries, but one may have most of them.


class _KeyAxis(NamedTuple):
    """An axis of a buffer, which is accessed in `block_count` blocks of `block_size` elements."""

    start: Value
    block_size: int
    block_count: int
    block_axis: int | None
    """The axis of the access that runs along a block, unless a block is one element."""


@dataclasses.dataclass
class Keys:
    """The part of the index of an access that may repeat between iterations, or within one."""

    axes: dict[int, _KeyAxis]
    """The key axes, by their axis number in the buffer."""
    loops: Nest
    """The loops that the keys depend on."""
    row_axes: list[int]
    """The axes of the access along which the keys vary."""
    row_shape: Shape
    mask: Value | None
    """The mask of the access, if it has one value for each key."""

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(axis.block_count for axis in self.axes.values())

    @property
    def block_loops(self) -> list[Loop]:
        """The tile loops with one key for a whole tile."""
        return [
            x for x in self.loops if isinstance(x.index, Tile) and x.index not in self.row_shape
        ]


class InvertedIndex(NamedTuple):
    """The iterations that access each key.

    An entry is a key, a position in each loop, and a position along each static row axis.
    """

    inspector: tuple[Effect, ...]
    """The loop nest that stores `entries`."""
    entries: Buffer
    sorted_entries: Buffer
    bounds: Buffer
    """The range of each key in `sorted_entries`, with shape `[*key counts, 2]`."""

    def build_initial_entries(self) -> Value:
        return build.broadcast_to(build.make_const(_NO_KEY, DType.INT32), self.entries.shape)

    def build_operands(self, entries: Value) -> dict[Buffer, Value]:
        """Return the host values of `sorted_entries` and `bounds`, given that of `entries`."""
        rows = SortRows(entries, name="sorted_entries")
        shape = self.bounds.type.static_shape
        *digits, edge = (expand_to_rank(Iota(n), i, len(shape)) for i, n in enumerate(shape))
        queries = apply("add", linearize_index(digits, shape[:-1]), edge)
        return {self.sorted_entries: rows, self.bounds: SearchSorted(rows, queries, name="bounds")}


def group_by_keys(
    nests: Mapping[Accumulate, Nest], analysis: KernelAnalysis
) -> list[tuple[Keys, list[Accumulate]]]:
    """Return the accumulations in `nests` that would be serial, grouped by their `Keys`."""
    groups: dict[Hashable, tuple[Keys, list[Accumulate]]] = {}
    accesses = simplify_nodes([accumulation.access for accumulation in nests])
    for (accumulation, nest), access in zip(nests.items(), accesses, strict=True):
        duplicated_axes = {*analysis.ownership.find_duplicated_axes(accumulation.site)}
        is_serial = duplicated_axes or _has_serial_loop(accumulation.site, analysis)
        if is_serial and (keys := _find_keys(access, nest, duplicated_axes)):
            indices = (access.index[i] for i in keys.axes)
            signature = nest, keys.counts, access.free, access.mask, *indices
            groups.setdefault(signature, (keys, []))[1].append(accumulation)
    return [*groups.values()]


def _has_serial_loop(site: AccessSite, analysis: KernelAnalysis) -> bool:
    """Return whether iterations share destinations, and partial sums cannot separate them."""
    element_count = math.prod(site.access.buffer.type.static_shape)
    for depth, loop in enumerate(site.nest):
        if loop.index not in site.access.free:
            continue
        if not analysis.are_separated([(site, False)], site.nest[: depth + 1]):
            if isinstance(loop.index, Tile) or loop.index not in analysis.top_level_indices:
                return True
            element_count *= len(get_static_range(loop) or ())
    return not analysis.allocator.fits_budget(element_count)


def invert_accumulations(
    keys: Keys, accumulations: Sequence[Accumulate], nest: Nest, allocator: ScratchAllocator
) -> tuple[InvertedIndex, list[Accumulate]] | None:
    """Return the inverted index of `keys`, and `accumulations` rewritten to loop over it.

    Returns None if the index cannot be built, or if looping over its rows would be slow.
    """
    other_loops = [get_header(loop) for loop in nest if loop not in keys.loops]
    values = [
        mask_value(x.value, x.access.mask) if x.access.mask else x.value for x in accumulations
    ]
    if keys.row_axes and _needs_tiles(values, other_loops, accumulations[0].access):
        return None
    if (index := _build_index(keys, allocator)) is None:
        return None
    key_loops = [build_grid_loop("key", n, location=nest[0].location) for n in keys.counts]
    key_indices = [*map(get_grid_index, key_loops)]
    begin, end = (Load(index.bounds, (*key_indices, _make_index(i))) for i in (0, 1))
    entry_loop = Loop(build.create_index_variable("entry"), begin, end)
    positions = {
        field: Load(index.sorted_entries, (get_grid_index(entry_loop), _make_index(column)))
        for column, field in enumerate(_list_fields(keys), 1)
    }

    values = _substitute_keys(values, keys, key_indices)
    for axis, dim in zip(keys.row_axes, keys.row_shape, strict=True):
        values = _select_row(values, axis, positions[dim if isinstance(dim, Tile) else axis])
    if not values or any(x.free.intersection(keys.row_shape) for x in (*values, *other_loops)):
        return None
    block_loops = [_select_tile(loop, positions[loop.index]) for loop in keys.block_loops]
    begins = {
        bound: positions[bound.tile]
        for bound in find_nodes(TileBound, values)
        if bound.edge == "begin" and bound.tile in positions
    }
    variables = {x: position for x, position in positions.items() if isinstance(x, Var)}
    values = [*substitute_variables(substitute_nodes(values, begins), variables)]
    inner_loops = [_substitute_header(x, variables) for x in (*block_loops, *other_loops)]

    has_scalar_use = any(entry_loop.index in get_header_variables(x) for x in inner_loops)
    if not (has_scalar_use or any(isinstance(x, Dot | Loop) for x in walk_nodes(values))):
        entry_loop, values = _vectorize_sum(entry_loop, values)
    inverted = []
    for accumulation, value in zip(accumulations, values, strict=True):
        access = _build_access(accumulation.access, keys, key_indices)
        site = AccessSite(access, (*key_loops, entry_loop, *inner_loops))
        inverted.append(accumulation.replace(access=access, value=value, site=site))
    return index, inverted


def _build_index(keys: Keys, allocator: ScratchAllocator) -> InvertedIndex | None:
    """Return the inverted index of `keys`, or None if their iterations have no layout."""
    entry = _build_entry(keys)
    if (slot := _allocate_entry(entry, keys, allocator)) is None:
        return None
    *sizes, column_count = slot.load.buffer.type.static_shape
    # A size that equals an operand's axis size varies with that axis at run time.
    fixed_sizes = [axis.block_count for axis in keys.axes.values() if axis.block_size > 1]
    if max(sizes) != math.prod(sizes):
        fixed_sizes.append(math.prod(sizes))
    allocator.fixed_sizes |= {2, *fixed_sizes}
    return InvertedIndex(
        build_nest(keys.loops, [slot.build_store(entry)]),
        slot.load.buffer,
        Buffer(Type(DType.INT32, (math.prod(sizes), column_count)), name="sorted_entries"),
        Buffer(Type(DType.INT32, (*keys.counts, 2)), name="bounds"),
    )


def _allocate_entry(entry: Value, keys: Keys, allocator: ScratchAllocator) -> Slot | None:
    match keys.block_loops:
        case []:
            return allocator.allocate_slots([entry], keys.loops).get(entry)
        case [Loop(Tile(int(size)) as tile) as loop]:
            offset = apply("subtract", TileBound(tile, "begin"), loop.begin)
            step = apply("floor_divide", offset, size)
            others = tuple(x for x in keys.loops if x is not loop)
            return allocator.allocate_checkpoints(entry, others, loop, step, size)
    return None


def _find_keys(access: Gather, nest: Nest, duplicated_axes: set[int]) -> Keys | None:
    """Return the keys of `access`: indices that read a table or vary along `duplicated_axes`."""
    candidates = dict(enumerate(_list_key_axes(access)))
    axes = {
        i: x
        for i, x in candidates.items()
        if _reads_varying_table(x.start) or get_varying_axes(x.start) & duplicated_axes
    }
    while True:
        variables = set().union(*(x.start.free for x in axes.values()))
        for loop in reversed(nest):
            variables |= get_header_variables(loop) if loop.index in variables else set()
        row_axes = set().union(*(get_varying_axes(x.start) for x in axes.values()))
        dependent_axes = {
            i: x
            for i, x in candidates.items()
            if i in axes or x.start.free & variables or get_varying_axes(x.start) & row_axes
        }
        if len(dependent_axes) == len(axes):
            break
        axes = dependent_axes
    loops = tuple(loop for loop in nest if loop.index in variables)
    key_count = math.prod(x.block_count for x in axes.values())
    if not (axes and 0 < key_count < DType.INT32.limits[1]) or any(x.condition for x in loops):
        return None
    mask = access.mask
    if mask and not (mask.free <= get_indices(loops) and get_varying_axes(mask) <= row_axes):
        mask = None
    row_shape = tuple(access.dims[axis] for axis in sorted(row_axes))
    return Keys(axes, loops, sorted(row_axes), row_shape, mask)


def _list_key_axes(access: Gather) -> Iterator[_KeyAxis]:
    """Yield each axis of the buffer of `access`, in aligned blocks or else in elements."""
    sizes = access.buffer.type.static_shape
    for index, size, (start, axis) in zip(
        access.index, sizes, analyze_contiguity(access), strict=True
    ):
        dim = None if axis is None else access.dims[axis]
        divisor = get_divisibility(start, {})
        if isinstance(dim, int) and divisor % dim == 0 and _reads_varying_table(start):
            yield _KeyAxis(start, dim, math.ceil(size / dim), axis)
        else:
            yield _KeyAxis(index, 1, size, None)


def _reads_varying_table(index: Value) -> bool:
    return any(access.free or access.shape for access in find_nodes(Load | Gather, [index]))  # type: ignore[arg-type]


def _needs_tiles(values: Sequence[Value], other_loops: Sequence[Loop], access: Gather) -> bool:
    """Return whether `values` are sums of matmuls over tiles, which would be slow row by row."""
    summed_loops = [x for x in other_loops if x.index not in access.free]
    loops = (*summed_loops, *find_nodes(Loop, values))
    return bool(find_nodes(Dot, values)) and any(isinstance(x.index, Tile) for x in loops)


def _list_fields(keys: Keys) -> list[Node | int]:
    """Return the loop indices and static row axes whose positions follow the key in an entry."""
    static_axes = zip(keys.row_axes, keys.row_shape, strict=True)
    return [*(x.index for x in keys.loops), *(i for i, dim in static_axes if isinstance(dim, int))]


def _build_entry(keys: Keys) -> Value:
    """Return the entries of one iteration, with shape `[*keys.row_shape, columns]`."""
    rank = len(keys.row_shape) + 1

    def align_rows(value: Value) -> Value:
        return permute_array(value, [*keys.row_axes, None])

    def get_position(field: Node | int) -> Value:
        match field:
            case int(axis):
                axis = keys.row_axes.index(axis)
                return expand_to_rank(build.build_local_positions(keys.row_shape[axis]), axis, rank)
            case Tile() if field in keys.row_shape:
                return expand_to_rank(TileIndex(field), keys.row_shape.index(field), rank)
            case Tile():
                return TileBound(field, "begin")
        assert isinstance(field, Var)
        return field

    digits = [apply("floor_divide", align_rows(x.start), x.block_size) for x in keys.axes.values()]
    conditions = [align_rows(keys.mask)] if keys.mask else []
    for digit, count in zip(digits, keys.counts, strict=True):
        conditions += apply("greater_equal", digit, 0), apply("less", digit, count)
    is_valid = functools.reduce(functools.partial(apply, "bitwise_and"), conditions)
    entry = apply("where", is_valid, linearize_index(digits, keys.counts), _NO_KEY)
    fields = _list_fields(keys)
    columns = expand_to_rank(Iota(1 + len(fields)), rank - 1, rank)
    for column, field in enumerate(fields, 1):
        entry = apply("where", apply("equal", columns, column), get_position(field), entry)
    return build.broadcast_to(entry, (*keys.row_shape, 1 + len(fields))).replace(name="entries")


def _substitute_keys(
    values: Sequence[Value], keys: Keys, key_indices: Sequence[Var]
) -> list[Value]:
    """Replace in `values` each scalar that equals a digit of the key, so that loads are hoisted."""
    roots = simplify_nodes([*(axis.start for axis in keys.axes.values()), *values])
    digits = {}
    for start, axis, digit in zip(roots, keys.axes.values(), key_indices, strict=False):
        match [*decompose_affine(start).items()]:
            case [(term, axis.block_size)] if term.free and not term.shape:
                digits[term] = digit
    return [*substitute_nodes(roots[len(keys.axes) :], digits)]


def _select_row(values: Sequence[Value], axis: int, position: Value) -> list[Value]:
    """Return the row of each of `values` at `position` along `axis`.

    The list is empty if one of them cannot be computed for a single row.
    """
    slices = AxisSlices([(value, axis) for value in _convert_loads(values)], {})
    has_tail_mask = any(isinstance(x, BoundaryMask) and x.axis == i for x, i in slices.slices)
    if has_tail_mask or not slices.is_consistent():
        return []
    return slices.rebuild_roots(build.broadcast_to(position, (1,)))


def _select_tile(loop: Loop, begin: Value) -> Loop:
    """Return the header of a loop over only the tile of `loop` that starts at `begin`."""
    assert isinstance(loop.index, Tile) and loop.index.fixed_size
    end = apply("minimum", apply("add", begin, loop.index.fixed_size), loop.end)
    return get_header(loop).replace(begin=begin, end=end)


def _substitute_header(loop: Loop, variables: Mapping[Var, Value]) -> Loop:
    """Return `loop` with its own index, and `variables` replaced in its bounds and condition."""
    header = [loop.begin, loop.end, *filter(None, [loop.condition])]
    begin, end, *condition = substitute_variables(header, variables)
    return loop.replace(begin=begin, end=end, condition=condition[0] if condition else None)


def _vectorize_sum(loop: Loop, values: Sequence[Value]) -> tuple[Loop, list[Value]]:
    """Return the grid loop `loop` as a tile loop, and the sum of each of `values` over a tile."""
    tile = Tile(_ENTRIES_PER_TILE, name=loop.index.name)
    rows = vectorize_nodes(_convert_loads(values), get_grid_index(loop), tile)
    pairs = zip(rows, values, strict=True)
    sums: list[Value] = [
        Reduce("sum", build.broadcast_to(x, (tile, *y.shape)), 0) for x, y in pairs
    ]
    return loop.replace(index=tile), sums


def _build_access(access: Gather, keys: Keys, key_indices: Sequence[Var]) -> Gather:
    """Return the part of `access` whose key has the digits `key_indices`."""
    index = [*access.index]
    for (position, axis), digit in zip(keys.axes.items(), key_indices, strict=True):
        index[position] = digit
        if axis.block_axis is not None:
            offsets = expand_to_rank(Iota(axis.block_size), axis.block_axis, len(access.dims))
            index[position] = apply("add", apply("multiply", digit, axis.block_size), offsets)
    dims = tuple(1 if axis in keys.row_axes else dim for axis, dim in enumerate(access.dims))
    return access.replace(index=tuple(index), mask=None, dims=dims)


def _convert_loads(values: Sequence[Value]) -> tuple[Value, ...]:
    return rewrite(values, lambda node: build_gather(node) if isinstance(node, Load) else node)


def _make_index(position: int) -> Value:
    return build.make_const(position, DType.INT32)

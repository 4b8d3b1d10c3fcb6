"""Search for the loop order, tile sizes and block maps with the lowest estimated cost."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from helion_pallas.analysis.loop_tree import LoopTree
from helion_pallas.chips import LANES, SUBLANES, round_up
from helion_pallas.config import Config
from helion_pallas.ir import build
from helion_pallas.ir.affine import get_divisibility
from helion_pallas.ir.direct import DynamicSlice, IndexedAccess, TileSize, is_write
from helion_pallas.ir.graph import get_non_sparsity_operands, walk_nodes
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nodes import (
    Buffer,
    Dot,
    Kernel,
    Loop,
    Reduce,
    Tile,
    TileBound,
    Value,
)
from helion_pallas.ir.on_chip import GatheredRows
from helion_pallas.schedule.allocation import allocate_blocks
from helion_pallas.schedule.block_maps import BlockMap, BlockMapAnalysis, Mode
from helion_pallas.schedule.cost import Cost, CostFunction
from helion_pallas.schedule.nest import Alignment, Hardware, NestSchedule, Tiling
from helion_pallas.transforms.interchange_loops import list_loop_orders

_MAX_TILE_SIZE = 2**17
_MAX_SEGMENT_SIZE = 2**20
# The number of sizes that the last tile of a loop can have.
_TAIL_SIZE_COUNTS = (1, 2, 4)
# The bytes that an input prefetches, as multiples of those that just hide the latency of a DMA.
_LATENCY_MARGINS = (0.25, 1, 2, 6, 16)
# A write-back keeps one number in scalar memory for each column of blocks.
_MAX_COLUMN_COUNT = 4096
# Other loop orders are not searched if the estimate is below this, as the search would take longer
# than it saves.
_MIN_CYCLES_TO_REORDER = 20_000

type _Point = tuple[int, ...]
"""The index of the chosen option of each variable."""


class _Start(NamedTuple):
    """A starting point of the search."""

    tile_size: int
    length_multiple: int
    """The size of a segment, as a multiple of its loop's mean length."""
    map_depth: int
    """The level of each block map, counted outward from the innermost, which has depth 1."""


_STARTS = _Start(256, 0, 1), _Start(1024, 2, 1), _Start(1024, 2, 2), _Start(2048, 0, 1)


def schedule_nest(
    kernel: Kernel, hardware: Hardware, tables: Collection[Buffer], config: Config
) -> tuple[NestSchedule, Cost]:
    """Return the best schedule of `kernel` that `config` allows, and its cost.

    Scalar reads of `tables` are made from scalar memory, and get no block map.
    """
    results = []
    for reordered in list_loop_orders(kernel):
        if not can_prefetch_gathers(tree := LoopTree(reordered), hardware, tables):
            continue
        results.append(_Search(tree, hardware, tables, config).find_best_schedule())
        if results[0][1].score < _MIN_CYCLES_TO_REORDER:
            break
    return min(results, key=lambda result: result[1].score)


def can_prefetch_gathers(tree: LoopTree, hardware: Hardware, tables: Collection[Buffer]) -> bool:
    """Return whether each access to a `GatheredRows` buffer has a block map, as it must."""
    analysis = BlockMapAnalysis(tree, tables, hardware.get_alignments)
    gathers = (x for x in tree.axis_indices if isinstance(x.buffer, GatheredRows))
    return all(analysis.list_block_maps([gather]) for gather in gathers)


def is_table_read(access: IndexedAccess, tables: Collection[Buffer]) -> bool:
    return access.buffer in tables and not any(index.shape for index in access.index)


class _RangeOptions(NamedTuple):
    """The choices for `loops`, which are siblings over one range and share a tiling."""

    loops: Sequence[Loop]
    sizes: Sequence[int]
    tail_size_counts: Sequence[int]
    segment_sizes: Sequence[int]
    granularity: int
    """A required divisor of the tile size, unless the loop has only one tile."""
    alignment: Alignment | None
    mean_length: float
    can_be_versioned: bool


class _Search:
    """A local search over the tilings and block maps of one loop order."""

    def __init__(
        self, tree: LoopTree, hardware: Hardware, tables: Collection[Buffer], config: Config
    ) -> None:
        self._tree, self._hardware, self._config = tree, hardware, config
        self._cost_function = CostFunction(tree, config.matmul_precision == "bfloat16")
        self._accesses = [x for x in tree.axis_indices if not is_table_read(x, tables)]
        self._analysis = analysis = BlockMapAnalysis(tree, tables, hardware.get_alignments)
        self._groups = [
            group
            for buffer in dict.fromkeys(x.buffer for x in self._accesses)
            for group in analysis.group_accesses([x for x in self._accesses if x.buffer is buffer])
        ]
        self._map_options = [self._list_map_options(group) for group in self._groups]
        siblings: dict[Hashable, list[Loop]] = {}
        for loop in tree.loops.values():
            if isinstance(loop.index, Tile):
                siblings.setdefault(analysis.get_range_key(loop), []).append(loop)
        self._range_options = [self._list_range_options(loops) for loops in siblings.values()]
        self._variables: list[Sequence[Any]] = []
        for options in self._range_options:
            self._variables += options.sizes, options.tail_size_counts, options.segment_sizes
        self._variables += [*self._map_options, _LATENCY_MARGINS]
        self._evaluate_point = functools.cache(self._build_schedule)

    def find_best_schedule(self) -> tuple[NestSchedule, Cost]:
        """Run a local search from each of `_STARTS`, and return the best result."""
        results = [self._find_local_minimum(self._build_start(_STARTS[0]))]
        if results[0][1].score >= _MIN_CYCLES_TO_REORDER:
            results += [self._find_local_minimum(self._build_start(start)) for start in _STARTS[1:]]
        return min(results, key=lambda result: result[1].score)

    def _build_start(self, start: _Start) -> _Point:
        point = []
        for options in self._range_options:
            size_limit = min(start.tile_size, 2 * options.mean_length)
            segment_size = start.length_multiple * options.mean_length
            point += [
                sum(x < size_limit for x in options.sizes[:-1]),
                len(options.tail_size_counts) - 1 if start.length_multiple else 0,
                sum(x < segment_size for x in options.segment_sizes[:-1]),
            ]
        for maps in self._map_options:
            leveled = [index for index, x in enumerate(maps) if x and x.levels] or [len(maps) - 1]
            point.append(leveled[-min(start.map_depth, len(leveled))])
        return *point, 0

    def _find_local_minimum(self, point: _Point) -> tuple[NestSchedule, Cost]:
        """Return the schedule and cost at the local minimum that a search from `point` finds."""
        while True:
            previous = point
            for variable, values in enumerate(self._variables):
                moves = ({variable: option} for option in range(len(values)))
                point = self._take_best_move(point, moves)
            if point == previous:
                point = self._take_best_move(point, self._list_paired_moves(point))
            if point == previous:
                return self._evaluate_point(point)

    def _take_best_move(self, point: _Point, moves: Iterable[dict[int, int]]) -> _Point:
        neighbors = [tuple(move.get(i, x) for i, x in enumerate(point)) for move in moves]
        return min([point, *neighbors], key=lambda x: self._evaluate_point(x)[1].score)

    def _list_paired_moves(self, point: _Point) -> Iterator[dict[int, int]]:
        """Yield moves that change two variables of `point`, to trade memory between them."""
        steps = [
            (variable, option)
            for variable, values in enumerate(self._variables)
            for option in (point[variable] - 1, point[variable] + 1)
            if 0 <= option < len(values)
        ]
        if self._evaluate_point(point)[1].score < _MIN_CYCLES_TO_REORDER:
            return
        yield from (dict(pair) for pair in itertools.combinations(steps, 2))
        # A whole array may fit in memory only if the segments become much shorter.
        first_map_variable = 3 * len(self._range_options)
        whole_arrays = [
            (variable, option)
            for variable, maps in enumerate(self._map_options, first_map_variable)
            for option, block_map in enumerate(maps)
            if block_map and not block_map.levels and option != point[variable]
        ]
        shorter_segments = [
            (variable, option)
            for variable in range(2, first_map_variable, 3)
            for option in range(point[variable])
        ]
        yield from (dict(pair) for pair in itertools.product(whole_arrays, shorter_segments))

    def _build_schedule(self, point: _Point) -> tuple[NestSchedule, Cost]:
        choices = iter([values[i] for values, i in zip(self._variables, point, strict=True)])
        tilings: dict[Any, Tiling] = {}
        for options in self._range_options:
            size, tail_size_count, segment_size = itertools.islice(choices, 3)
            is_divisible = size % (tail_size_count * options.granularity) == 0
            has_tail_sizes = is_divisible and tail_size_count > 1
            tiling = Tiling(
                size,
                size // tail_size_count if is_divisible else size,
                round_up(max(segment_size, 1), size),
                options.alignment if size % options.granularity == 0 else None,
                options.can_be_versioned and has_tail_sizes and options.mean_length <= size,
            )
            tilings |= dict.fromkeys((loop.index for loop in options.loops), tiling)
        schedule = NestSchedule(self._tree, self._hardware, tilings)
        counts = self._cost_function.count_iterations(schedule)

        block_maps: list[BlockMap] = []
        cached_accesses: list[IndexedAccess] = []
        for group, block_map in zip(self._groups, choices, strict=False):
            if block_map is None or not _can_write_back(block_map, schedule):
                cached_accesses += group
            else:
                block_maps.append(block_map)
        hardware = self._hardware
        in_flight_bytes = next(choices) * hardware.dma_latency_cycles * hardware.bytes_per_cycle
        max_merge_rows = min(self._config.fetch_sizes or [_MAX_SEGMENT_SIZE])
        pairs = [
            allocate_blocks(schedule, x, counts, max_merge_rows, in_flight_bytes)
            for x in _share_whole_arrays(block_maps)
        ]
        schedule = dataclasses.replace(
            schedule, allocations=[x for x, _ in pairs], cached_accesses=cached_accesses
        )
        unroll_factors = self._cost_function.choose_unroll_factors(schedule)
        schedule = dataclasses.replace(schedule, unroll_factors=unroll_factors)
        return schedule, self._cost_function.evaluate_schedule(
            schedule, counts, [x for _, x in pairs]
        )

    def _list_map_options(self, group: Sequence[IndexedAccess]) -> list[BlockMap | None]:
        """Return the block maps that can cover `group`, after None, which stands for the cache."""
        if isinstance(group[0].buffer, GatheredRows):
            return [*self._analysis.list_block_maps(group)]
        whole_array, *block_maps = self._analysis.list_block_maps(group)
        if self._config.fetch_sizes and any(x.free for x in group):
            return [*block_maps[-1:]] or [None]
        return [None, whole_array, *block_maps]

    def _list_range_options(self, loops: Sequence[Loop]) -> _RangeOptions:
        loop, config = loops[0], self._config
        tiles = {x.index for x in loops}
        assert isinstance(loop.index, Tile)
        is_inner = any(isinstance(x, Tile) for x in loop.free)
        max_length = max(self._cost_function.lengths[x][1] or _MAX_TILE_SIZE for x in tiles)
        granularity = self._compute_granularity(tiles)
        static_range = get_static_range(loop)
        given_size = loop.index.fixed_size or (config.block_sizes and config.block_sizes[is_inner])
        sizes = [given_size] if given_size else _list_sizes(static_range, max_length, granularity)

        users = list(walk_nodes(self._tree.kernel.effects, operands=get_non_sparsity_operands))
        has_observable_size = any(_observes_size(node, tiles) for node in users)
        has_observable_begin = has_observable_size or any(
            _observes_begin(node, tiles, bool(loop.index.fixed_size)) for node in users
        )
        is_rigid = has_observable_size or static_range is not None

        segment_sizes = _list_powers_of_two(1, min(max_length + granularity, _MAX_SEGMENT_SIZE))
        segment_sizes = [x for x in segment_sizes if x >= min(sizes[0], segment_sizes[-1])]
        if static_range:
            segment_sizes[-1] = len(static_range)
        if config.fetch_sizes:
            segment_sizes = [max(config.fetch_sizes[is_inner], config.resident_rows or 0)]
        elif config.resident_rows:
            segment_sizes = [config.resident_rows]
        alignment = None
        if not has_observable_begin and static_range is None:
            alignment = self._choose_alignment(tiles)
        tail_size_counts = (1,) if is_rigid else _TAIL_SIZE_COUNTS
        return _RangeOptions(
            loops,
            sizes,
            tail_size_counts,
            segment_sizes,
            granularity,
            alignment,
            self._cost_function.lengths[loop.index][0],
            self._can_be_versioned(loops),
        )

    def _can_be_versioned(self, loops: Sequence[Loop]) -> bool:
        """Return whether the loop around `loops` can test their length before it runs its body."""
        path = self._tree.get_path(loops[0])
        if not path or path[-1].iter_args or any(loop.sparsity for loop in loops):
            return False
        siblings = [x for x in self._tree.loops.values() if self._tree.get_path(x) == path]
        is_only_range = all(x in loops or get_static_range(x) is not None for x in siblings)
        return is_only_range and all(
            map(self._analysis.is_prefetchable, [loops[0].begin, loops[0].end])
        )

    def _list_tiled_axes(self, tiles: Collection[Any]) -> Iterator[tuple[IndexedAccess, int]]:
        """Yield each access and buffer axis whose index is the rows of one of `tiles`."""
        for access in self._accesses:
            for axis in range(len(access.index)):
                tile_rows = self._tree.match_tile_rows(access, axis)
                if tile_rows and tile_rows[0].index in tiles:
                    yield access, axis

    def _compute_granularity(self, tiles: Collection[Any]) -> int:
        """Return the size that fills whole registers, in the largest array and in any matmul."""
        granularities = [1]
        axes = list(self._list_tiled_axes(tiles))
        if axes:
            access, axis = max(axes, key=lambda x: _rank_access(x[0]))
            granularities.append(self._hardware.get_alignments(access.buffer)[axis])
        for node in self._tree.nodes:
            if isinstance(node, Dot) and any(x in tiles for x in node.rhs.shape[-2:]):
                granularities.append(LANES)
            elif isinstance(node, Value) and any(x in tiles for x in node.shape[-2:]):
                granularities.append(SUBLANES)
        return max(granularities)

    def _choose_alignment(self, tiles: Collection[Any]) -> Alignment | None:
        """Return the alignment that suits the largest array, if `tiles` run along its sublanes."""
        axes = list(self._list_tiled_axes(tiles))
        if not axes:
            return None
        access, axis = max(axes, key=lambda x: _rank_access(x[0]))
        tile_rows = self._tree.match_tile_rows(access, axis)
        assert tile_rows is not None
        loop, offset = tile_rows
        if axis != len(access.index) - 2 or not offset.free <= loop.free:
            return None
        if not self._analysis.is_prefetchable(offset):
            return None
        granularity = self._hardware.get_alignments(access.buffer)[axis]
        first_row = build.apply("add", loop.begin, offset)
        return (
            Alignment(offset, granularity)
            if get_divisibility(first_row, {}) % granularity
            else None
        )


def _rank_access(access: IndexedAccess) -> tuple[int, bool]:
    """Return a key that orders accesses by their importance: larger ones first, and then stores."""
    tile_count = sum(isinstance(dim, Tile) for dim in access.dims)
    static_size = math.prod(dim for dim in access.dims if isinstance(dim, int))
    return static_size * LANES**tile_count, is_write(access)


def _list_powers_of_two(smallest: int, largest: int) -> list[int]:
    """Return the powers of two from `smallest` to the first that is at least `largest`."""
    exponents = range((smallest - 1).bit_length(), max(largest - 1, smallest - 1).bit_length() + 1)
    return [1 << exponent for exponent in exponents]


def _list_sizes(static_range: range | None, max_length: int, granularity: int) -> list[int]:
    """Return the candidate tile sizes of a loop. `static_range` is None for run-time bounds."""
    sizes = _list_powers_of_two(granularity, min(max_length, _MAX_TILE_SIZE))
    if not static_range:
        return sizes
    length = len(static_range)
    divisors = [length // n for n in range(1, 17) if length % (n * granularity) == 0]
    return sorted({length, *divisors, *(size for size in sizes if size < length)})


def _observes_size(node: Any, tiles: Collection[Any]) -> bool:
    """Return whether the result of `node` depends on the allocated size of one of `tiles`."""
    if isinstance(node, DynamicSlice):
        return node.dim in tiles or node.value.shape[node.axis] in tiles
    return isinstance(node, TileSize) and node.tile in tiles


def _observes_begin(node: Any, tiles: Collection[Any], has_fixed_size: bool) -> bool:
    """Return whether the result of `node` depends on where one of `tiles` begins.

    If `has_fixed_size`, so does a reduction over a tile, since the source may rely on that size.
    """
    match node:
        case TileBound(tile, edge):
            return tile in tiles and (edge == "begin" or has_fixed_size)
        case Reduce(_, value, axis):
            return has_fixed_size and value.shape[axis] in tiles
        case Dot(lhs):
            return has_fixed_size and lhs.shape[-1] in tiles
    return False


def _can_write_back(block_map: BlockMap, schedule: NestSchedule) -> bool:
    """Return whether the tile sizes of `schedule` keep each output's column count within limits."""
    if block_map.mode is Mode.READ:
        return True
    alignments = schedule.hardware.get_alignments(block_map.buffer)
    column_count = 1
    for axis, axis_range in list(block_map.ranges.items())[1:]:
        size, length = (
            schedule.get_size(axis_range.tile or 1),
            block_map.buffer.type.static_shape[axis],
        )
        if size % alignments[axis] and size < length:
            return False
        column_count *= math.ceil(length / size)
    return column_count <= _MAX_COLUMN_COUNT


def _share_whole_arrays(block_maps: Sequence[BlockMap]) -> list[BlockMap]:
    """Return `block_maps` with one map for each buffer that stays whole in on-chip memory."""
    whole_maps: dict[Buffer, BlockMap] = {}
    for block_map in block_maps:
        if not block_map.levels:
            shared = whole_maps.get(block_map.buffer)
            accesses = (*(shared.accesses if shared else ()), *block_map.accesses)
            whole_maps[block_map.buffer] = dataclasses.replace(block_map, accesses=accesses)
    return [*whole_maps.values(), *(x for x in block_maps if x.levels)]

"""Block maps: the part of an array that each iteration of a loop needs in on-chip memory.

A block map is a `BlockSpec` with run-time sizes. It belongs to one loop, its *level*. The block
covers every access in one iteration of that loop, and its position is a function of loop indices
and scalar tables alone, so the blocks of later iterations can be fetched ahead of time.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from helion_pallas.analysis.loop_tree import LoopTree
from helion_pallas.ir.affine import ONE, build_affine_sum, decompose_affine, match_iota
from helion_pallas.ir.direct import (
    Gather,
    IndexedAccess,
    Scatter,
    TileSize,
    find_indexed_accesses,
    is_write,
)
from helion_pallas.ir.graph import walk_nodes
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nodes import (
    Buffer,
    Cast,
    Const,
    Elementwise,
    Loop,
    Node,
    Tile,
    TileBound,
    TileIndex,
    Value,
)
from helion_pallas.ir.on_chip import GatheredRows

# Accesses whose constant offsets round to the same multiple of this share a block, as in a stencil.
_HALO_RANGE = 128
# Positions are clamped to this magnitude, so that adding a block's size cannot overflow.
MAX_POSITION = 2**30


class Mode(enum.Enum):
    """The access mode of a block: read, write or both."""

    READ = "read"
    WRITE = "write"
    """The kernel's stores cover the block, so the earlier contents are not needed."""
    ACCUMULATE = "accumulate"
    """The kernel reads the block and writes it, or writes only a part of it."""


class AxisRange(NamedTuple):
    """The range of a block along one axis.

    It is `[base + lower, base + upper)`, or with a tile `[base + tile.begin + lower, base +
    tile.end + upper)`. `base` is an affine sum of scalars, as `(term, coefficient)` pairs.
    """

    base: tuple[tuple[Value, int], ...]
    tile: Tile | None
    lower: int
    upper: int

    @property
    def free(self) -> frozenset[Node]:
        """The loop indices that the range depends on."""
        nodes = [*(term for term, _ in self.base), *filter(None, [self.tile])]
        return frozenset().union(*(node.free for node in nodes))

    @functools.lru_cache(1024)  # noqa: B019
    def build_bounds(self) -> tuple[Value, Value]:
        """Return the start and the stop, as int32 scalars."""
        start, stop = dict(self.base), dict(self.base)
        if self.tile:
            start[TileBound(self.tile, "begin")] = stop[TileBound(self.tile, "end")] = 1
        return build_affine_sum(start | {ONE: self.lower}), build_affine_sum(
            stop | {ONE: self.upper}
        )


@dataclasses.dataclass(frozen=True, eq=False)
class BlockMap:
    """The block of `buffer` that covers `accesses`."""

    buffer: Buffer
    accesses: tuple[IndexedAccess, ...]
    levels: tuple[Loop, ...]
    """The loop whose iterations take a block, or sibling loops over one range. If empty, the whole
    array stays in on-chip memory."""
    ranges: dict[int, AxisRange]
    """The block's range along each axis that it slices, for the first of `levels`. It spans every
    other axis. The first entry is the *stream axis*, along which adjacent blocks share one DMA."""
    is_segmented: bool
    """Whether a block covers a *segment* of consecutive tiles of its level, and not one tile."""
    mode: Mode

    @property
    def stream_axis(self) -> int:
        return next(iter(self.ranges))


class BlockMapAnalysis:
    """Derives block maps for the accesses of `tree`.

    `tables` are the buffers that scalar code can read. `get_alignments` gives the number that must
    divide a DMA's offset along each axis of a buffer.
    """

    def __init__(
        self,
        tree: LoopTree,
        tables: Collection[Buffer],
        get_alignments: Callable[[Buffer], Sequence[int]],
    ) -> None:
        self._tree, self._tables, self._get_alignments = tree, tables, get_alignments

    def is_prefetchable(self, value: Value) -> bool:
        """Return whether `value` is a scalar function of loop indices and `tables` alone."""
        for node in walk_nodes([value], stop=lambda node: isinstance(node, TileBound | TileSize)):
            match node:
                case Buffer():
                    is_known = node in self._tables
                case Const() | Elementwise() | Cast() | Gather() | TileBound() | TileSize():
                    is_known = not node.shape
                case _:
                    is_known = node in self._tree.loops
            if not is_known:
                return False
        return True

    def get_range_key(self, loop: Loop) -> Hashable:
        """Return a key that is equal for sibling tile loops over one range."""
        if not isinstance(loop.index, Tile):
            return loop.index
        parents = tuple(parent.index for parent in self._tree.get_path(loop))
        return parents, loop.begin, loop.end, loop.index.fixed_size

    def group_accesses(self, accesses: Sequence[IndexedAccess]) -> list[list[IndexedAccess]]:
        """Partition the `accesses` of one buffer into groups that can share a block.

        All accesses to a buffer that the kernel writes are one group, which keeps them coherent.
        """
        if any(map(is_write, accesses)):
            return [list(accesses)]
        groups: dict[Hashable, list[IndexedAccess]] = {}
        for access in accesses:
            innermost_key = list(self._map_access(access))[-1]
            groups.setdefault(innermost_key, []).append(access)
        return list(groups.values())

    def list_block_maps(self, accesses: Sequence[IndexedAccess]) -> list[BlockMap]:
        """Return a block map for each level that covers all `accesses`, outermost first."""
        maps_by_access = [self._map_access(access) for access in accesses]
        block_maps = []
        for key in maps_by_access[0]:
            if all(key in maps for maps in maps_by_access):
                block_map = self._merge_maps([maps[key] for maps in maps_by_access])
                if self._can_transfer(block_map):
                    block_maps.append(block_map)
        return block_maps

    def _can_transfer(self, block_map: BlockMap) -> bool:
        buffer = block_map.buffer
        if not isinstance(buffer, GatheredRows):
            return block_map.mode is Mode.READ or self._has_disjoint_columns(block_map)
        key_ranges = [block_map.ranges.get(axis) for axis in range(len(buffer.variables) - 1)]
        has_one_key = all(x and (x.lower + 1, x.tile) == (x.upper, None) for x in key_ranges)
        tables = {access.buffer for access in find_indexed_accesses([buffer.row])}
        is_streamed = block_map.is_segmented and block_map.stream_axis == buffer.axis
        return is_streamed and has_one_key and tables.issubset(self._tables)

    def _map_access(self, access: IndexedAccess) -> dict[Hashable, BlockMap]:
        """Return a block map of `access` for each level. Maps with equal keys can be merged."""
        mode = Mode.ACCUMULATE if is_write(access) else Mode.READ
        block_maps: dict[Hashable, BlockMap] = {
            (): BlockMap(access.buffer, (access,), (), {}, False, mode)
        }
        outer_indices: set[Node] = set()
        for loop in self._tree.get_path(access):
            if not self._can_run_ahead(loop):
                break
            outer_indices.add(loop.index)
            ranges = self._compute_ranges(access, outer_indices)
            moving_axes = [axis for axis, x in ranges.items() if loop.index in x.free]
            if not moving_axes:
                continue
            stream = ranges[moving_axes[0]]
            is_segmented = len(moving_axes) == 1 and stream.tile is loop.index
            is_segmented &= loop.index not in stream._replace(tile=None).free
            ranges = {moving_axes[0]: stream} | ranges
            range_keys = tuple(
                (
                    axis,
                    frozenset(x.base),
                    x.tile is loop.index or x.tile,
                    round(x.lower / _HALO_RANGE),
                )
                for axis, x in ranges.items()
            )
            key = self.get_range_key(loop) if is_segmented else loop.index, range_keys
            block_maps[key] = BlockMap(
                access.buffer, (access,), (loop,), ranges, is_segmented, mode
            )
        return block_maps

    def _can_run_ahead(self, loop: Loop) -> bool:
        """Return whether the iterations of `loop` are known before any of them runs."""
        conditions = [loop.condition, loop.sparsity.is_nonempty_block if loop.sparsity else None]
        if loop.condition and get_static_range(loop) != range(1):
            return False
        return all(map(self.is_prefetchable, [loop.begin, loop.end, *filter(None, conditions)]))

    def _compute_ranges(
        self, access: IndexedAccess, outer_indices: set[Node]
    ) -> dict[int, AxisRange]:
        """Return the ranges that `access` covers while `outer_indices` are constant."""
        ranges = {}
        for axis, size in enumerate(access.buffer.type.static_shape):
            base: dict[Value, int] = {}
            tile = None
            lower = upper = 0
            for term, coefficient in decompose_affine(access.index[axis]).items():
                is_outer = term is not ONE and term.free <= outer_indices
                iota = match_iota(term)
                if is_outer and isinstance(iota, TileIndex) and coefficient == 1 and tile is None:
                    tile = iota.tile
                elif is_outer and self.is_prefetchable(term):
                    base[term] = coefficient
                else:
                    bounds = [coefficient * x for x in self._tree.get_interval(term)]
                    lower, upper = lower + min(bounds), upper + max(bounds)
            is_small = size <= self._get_alignments(access.buffer)[axis]
            if upper + 1 - lower < size < MAX_POSITION and not is_small:
                ranges[axis] = AxisRange(tuple(base.items()), tile, lower, upper + (tile is None))
        return ranges

    def _merge_maps(self, block_maps: Sequence[BlockMap]) -> BlockMap:
        first = block_maps[0]
        ranges = {}
        for axis, axis_range in first.ranges.items():
            lower = min(x.ranges[axis].lower for x in block_maps)
            upper = max(x.ranges[axis].upper for x in block_maps)
            ranges[axis] = axis_range._replace(lower=lower, upper=upper)
        merged = dataclasses.replace(
            first,
            accesses=tuple(access for x in block_maps for access in x.accesses),
            levels=tuple(dict.fromkeys(level for x in block_maps for level in x.levels)),
            ranges=ranges,
        )
        if all(x.mode is Mode.READ for x in block_maps):
            return merged
        is_covered = all(self._covers_block(access, merged) for access in merged.accesses)
        return dataclasses.replace(merged, mode=Mode.WRITE if is_covered else Mode.ACCUMULATE)

    def _covers_block(self, access: IndexedAccess, block_map: BlockMap) -> bool:
        """Return whether `access` is a plain store that writes every element of each block."""
        if not isinstance(access, Scatter) or access.mask or access.atomic:
            return False
        path = self._tree.get_path(access)
        level_depths = [path.index(x) + 1 for x in block_map.levels if x in path]
        inner_loops = path[max(level_depths, default=0) :]
        if any(x.condition or x.sparsity or not get_static_range(x) for x in inner_loops):
            return False
        unused_loops: dict[Node | None, Loop] = {loop.index: loop for loop in inner_loops}
        for axis, (start, value_axis) in enumerate(self._tree.axis_indices[access]):
            size = access.buffer.type.static_shape[axis]
            dim = 1 if value_axis is None else access.dims[value_axis]
            if start.shape:
                return False
            if axis_range := block_map.ranges.get(axis):
                is_tile = isinstance(dim, Tile)
                if axis_range.upper - axis_range.lower != (0 if is_tile else dim):
                    return False
                if not start.free.isdisjoint(loop.index for loop in inner_loops):
                    return False
            elif dim != size or decompose_affine(start):
                loop = unused_loops.pop(_get_sole_index(access.index[axis]), None)
                if loop is None or get_static_range(loop) != range(size):
                    return False
        return True

    def _has_disjoint_columns(self, block_map: BlockMap) -> bool:
        """Return whether blocks lie on a fixed, aligned grid along all axes but the stream axis.

        A write-back can then record its progress with one number for each grid position.
        """
        alignments = self._get_alignments(block_map.buffer)
        for axis, axis_range in list(block_map.ranges.items())[1:]:
            size = block_map.buffer.type.static_shape[axis]
            if tile := axis_range.tile:
                is_aligned = (tile.fixed_size or 0) % alignments[axis] == 0
                is_whole = get_static_range(self._tree.loops[tile]) == range(size)
                if not (is_aligned and is_whole and axis_range == AxisRange((), tile, 0, 0)):
                    return False
            elif (
                alignments[axis] > 1
                or axis_range.upper - axis_range.lower != 1
                or not all(self._tree.is_in_bounds(x, axis) for x in block_map.accesses)
            ):
                return False
        return True


def _get_sole_index(index: Value) -> Node | None:
    """Return the loop index that `index` is, or whose `tile.index` it is, or None."""
    match list(decompose_affine(index).items()):
        case [(term, 1)]:
            iota = match_iota(term)
            return iota.tile if isinstance(iota, TileIndex) else term
    return None

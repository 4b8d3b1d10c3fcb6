"""Size the slots of a block map, and estimate the DMAs that fill them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from helion_pallas.chips import round_up
from helion_pallas.ir.direct import IndexedAccess
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nodes import Loop, Node, Tile
from helion_pallas.ir.on_chip import GatheredRows
from helion_pallas.schedule.block_maps import AxisRange, BlockMap, Mode
from helion_pallas.schedule.nest import Allocation, NestSchedule

# Adjacent blocks are merged into one DMA of up to this fraction of the array, within these limits
# in bytes. A smaller DMA is mostly latency. A larger one delays the start and the end of the
# kernel, since no work overlaps the first or the last DMA.
_MERGE_FRACTION = 1 / 32
_MIN_MERGE_BYTES, _MAX_MERGE_BYTES = 256 << 10, 1 << 20
_MAX_SLOT_COUNT = 16
# The longest sequences of a batch are assumed to be this multiple of the mean.
_LENGTH_SPREAD = 4
_STALL_FRACTION = 0.4


class LoopCounts(NamedTuple):
    """The mean work of one execution of a loop."""

    length: float
    trip_count: float
    padded_length: float
    """The rows of all its tiles, with those that are masked."""


class Transfers(NamedTuple):
    """The estimated DMAs of one allocation in one call."""

    byte_count: float
    dma_count: float
    request_count: float
    """The number of blocks and pages that iterations request, before any is merged or reused."""
    dma_bytes: float
    stall_bytes: float
    """The bytes that no computation overlaps, besides those of the first or the last DMA."""


def allocate_blocks(
    schedule: NestSchedule,
    block_map: BlockMap,
    counts: Mapping[Node, LoopCounts],
    max_merge_rows: int,
    in_flight_bytes: float,
) -> tuple[Allocation, Transfers]:
    """Return the slots of `block_map` under the tilings of `schedule`, and its DMAs.

    `counts` has an entry for each loop index. Merged blocks span at most `max_merge_rows`.
    There are enough slots to keep `in_flight_bytes` in flight.
    """
    buffer, hardware = block_map.buffer, schedule.hardware
    array_shape = buffer.type.static_shape
    shape = [_compute_slot_extent(schedule, block_map, axis) for axis in range(len(array_shape))]
    array_bytes = hardware.get_block_bytes(buffer, array_shape)
    if not block_map.levels:
        transfers = Transfers(array_bytes, 1, 0, array_bytes, 0)
        return Allocation(block_map, 1, tuple(shape), 0), transfers

    mean_shape: list[float] = list(array_shape)
    for axis, axis_range in block_map.ranges.items():
        mean_shape[axis] = axis_range.upper - axis_range.lower
        if axis_range.tile:
            tile_counts = counts[axis_range.tile]
            mean_shape[axis] += tile_counts.length / tile_counts.trip_count
        if axis != block_map.stream_axis:
            mean_shape[axis] += _count_extra_rows(schedule, block_map, axis)
    stream_axis, level = block_map.stream_axis, block_map.levels[0]
    stream, granularity = (
        block_map.ranges[stream_axis],
        hardware.get_alignments(buffer)[stream_axis],
    )
    request_rows = mean_shape[stream_axis]
    mean_shape[stream_axis] = granularity
    row_bytes = hardware.get_block_bytes(buffer, mean_shape) / granularity

    merge_limit = 0
    if stream.tile or _is_contiguous(stream, level):
        merge_bytes = min(max(array_bytes * _MERGE_FRACTION, _MIN_MERGE_BYTES), _MAX_MERGE_BYTES)
        merge_limit = min(int(merge_bytes / row_bytes), array_shape[stream_axis], max_merge_rows)
    if block_map.is_segmented and any(
        isinstance(x, Tile) for x in level.end.free - level.begin.free
    ):
        # The range may grow from one execution to the next, as a causal one does.
        merge_limit = max(merge_limit, _get_segment_size(schedule, level))
    shape[stream_axis] = _compute_slot_extent(schedule, block_map, stream_axis, merge_limit)

    level_counts = counts[level.index]
    path = schedule.tree.get_path(level)
    requests_per_pass = level_counts.trip_count
    resident_fraction = float(level_counts.trip_count <= 1)
    if block_map.is_segmented:
        segment_size = _get_segment_size(schedule, level)
        requests_per_pass, resident_fraction = _count_segments(level, level_counts, segment_size)
        request_rows = level_counts.length / requests_per_pass + stream.upper - stream.lower
    has_moving_columns = any(
        counts[index].trip_count > 1
        for axis_range in list(block_map.ranges.values())[1:]
        for index in axis_range.free
    )
    dma_rows = max(request_rows, 0 if has_moving_columns else merge_limit)
    extra_rows = _count_extra_rows(schedule, block_map, stream_axis)
    pass_rows = requests_per_pass * request_rows * (1 + extra_rows / dma_rows)

    pass_count = len(block_map.levels) * math.prod(counts[x.index].trip_count for x in path)
    reuse_count = _count_reuses(schedule, block_map, counts)
    fetched_passes = pass_count * (resident_fraction / reuse_count + 1 - resident_fraction)
    byte_count = fetched_passes * pass_rows * row_bytes
    dma_bytes = (dma_rows + extra_rows) * row_bytes

    slot_count = 2
    if block_map.mode is Mode.READ or dma_bytes < in_flight_bytes / 2:
        slot_count = min(1 + math.ceil(in_flight_bytes / dma_bytes), _MAX_SLOT_COUNT)
    # The last block of a run-time range may be too short to hide the DMA of the next one.
    stall_bytes = 0.0
    tiles = [x.tile for x in block_map.ranges.values() if x.tile]
    ragged_tiles = [x for x in tiles if not get_static_range(schedule.tree.loops[x])]
    if ragged_tiles:
        short_block_count = fetched_passes * (1 - resident_fraction)
        if ragged_tiles[0] is not level.index:
            short_block_count = pass_count / counts[ragged_tiles[0]].trip_count
        is_cheap = 16 * dma_bytes < hardware.memory_bytes
        slot_count = max(slot_count, 3 if is_cheap else 2)
        if slot_count == 2:
            stall_bytes = short_block_count * dma_bytes * _STALL_FRACTION
    request_count = pass_count * requests_per_pass
    if isinstance(buffer, GatheredRows):
        request_count += byte_count / row_bytes / buffer.page_size
    transfers = Transfers(
        byte_count,
        max(byte_count / dma_bytes, 1),
        request_count,
        dma_bytes,
        stall_bytes,
    )
    return Allocation(block_map, slot_count, tuple(shape), merge_limit), transfers


def _count_extra_rows(schedule: NestSchedule, block_map: BlockMap, axis: int) -> int:
    """Return the mean number of rows along `axis` that a DMA moves only to be aligned."""
    axis_range, granularity = (
        block_map.ranges[axis],
        schedule.hardware.get_alignments(block_map.buffer)[axis],
    )
    is_ragged = axis_range.tile and schedule.tilings[axis_range.tile].alignment
    return (
        granularity - 1
        if is_ragged or schedule.get_divisor(axis_range.build_bounds()[0]) % granularity
        else 0
    )


def _get_segment_size(schedule: NestSchedule, level: Loop) -> int:
    assert isinstance(level.index, Tile)
    return schedule.tilings[level.index].segment_size


def _is_contiguous(stream: AxisRange, level: Loop) -> bool:
    """Return whether each block along `stream` starts within or just after the previous one."""
    stride = sum(coefficient for term, coefficient in stream.base if term is level.index)
    return 0 < stride <= stream.upper - stream.lower


def _count_segments(level: Loop, counts: LoopCounts, segment_size: int) -> tuple[float, float]:
    """Return the mean segment count of `level`, and the fraction of rows in one-segment loops."""
    if get_static_range(level):
        return math.ceil(counts.length / segment_size), float(counts.length <= segment_size)
    resident_fraction = min(segment_size / (_LENGTH_SPREAD * counts.length), 1) ** 0.5
    return max(counts.length / segment_size + 0.5, 1), resident_fraction


def _count_reuses(
    schedule: NestSchedule, block_map: BlockMap, counts: Mapping[Node, LoopCounts]
) -> float:
    """Return how many consecutive runs of the loops of `block_map` use the same blocks."""
    level = block_map.levels[0]
    indices = frozenset().union(level.begin.free, *(x.free for x in block_map.ranges.values()))
    reuse_count = float(len(block_map.levels))
    for loop in reversed(schedule.tree.get_path(level)):
        trip_count = counts[loop.index].trip_count
        if loop.index in indices and (trip_count > 1 or not get_static_range(loop)):
            break
        reuse_count *= trip_count
    return reuse_count


def _compute_slot_extent(
    schedule: NestSchedule, block_map: BlockMap, axis: int, merge_limit: int = 0
) -> int:
    """Return the size of a slot along `axis`. It holds the masked rows of partial tiles too."""
    size = block_map.buffer.type.static_shape[axis]
    granularity = schedule.hardware.get_alignments(block_map.buffer)[axis]
    axis_range = block_map.ranges.get(axis)
    if axis_range is None:
        overhangs = [_compute_overhang(schedule, access, axis) for access in block_map.accesses]
        if (granularity > 1 and size <= granularity) or all(x is None for x in overhangs):
            return size
        return round_up(size + max(x or 0 for x in overhangs), granularity)

    extent = axis_range.upper - axis_range.lower
    overhang = 0
    if tile := axis_range.tile:
        tiling, is_stream_axis = schedule.tilings[tile], axis == block_map.stream_axis
        extent += tiling.segment_size if is_stream_axis and block_map.is_segmented else tiling.size
        overhang = tiling.tail_step if is_stream_axis and schedule.has_partial_tiles(tile) else 0
    overhang += _count_extra_rows(schedule, block_map, axis)
    return round_up(max(extent, merge_limit) + overhang, granularity)


def _compute_overhang(schedule: NestSchedule, access: IndexedAccess, axis: int) -> int | None:
    """Return how far a tile of `access` can pass the end of `axis`, or None if it starts at 0."""
    start, value_axis = schedule.tree.axis_indices[access][axis]
    dim = 1 if value_axis is None else access.dims[value_axis]
    if isinstance(dim, Tile) and schedule.has_partial_tiles(dim):
        return schedule.tilings[dim].tail_step
    return None if schedule.get_divisor(start) == 0 else 0

"""Size the cache of each array that has an access which no block map covers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from helion_pallas.chips import Chip, round_up
from helion_pallas.config import Config
from helion_pallas.ir.affine import decompose_affine
from helion_pallas.ir.direct import IndexedAccess, is_write
from helion_pallas.ir.host import Launch, is_constant_or_uninitialized
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nodes import Buffer, Loop, TileBound, Type
from helion_pallas.schedule.cost import MIN_CACHE_LINES
from helion_pallas.schedule.nest import NestSchedule
from helion_pallas.targets.pallas.support.registers import get_granularities

# The counts are primes, so that no stride maps a loop onto a few slots. Each slot takes a
# semaphore.
_SLOT_COUNTS = (61, 59, 53, 47, 43, 41, 37, 31, 29, 23, 19, 17, 13, 11, 7, MIN_CACHE_LINES)
# A DMA of fewer bytes is mostly latency.
_MIN_LINE_BYTES = 128 << 10
# No work overlaps the last write-backs, so a cache stays well below the capacity of VMEM.
_MAX_CACHE_BYTES = 16 << 20
_MAX_BITMAP_LINE_COUNT = 2**18


@dataclass(frozen=True)
class CachePlan:
    """A direct-mapped cache of `slot_count` lines of `buffer`, which has type `operand` in HBM."""

    buffer: Buffer
    operand: Type
    line_shape: tuple[int, ...]
    stream_axis: int | None = None
    """The axis that the innermost loop advances along, on which the next lines are prefetched."""
    slot_count: int = 1
    starts_uninitialized: bool = False

    @property
    def line_counts(self) -> list[int]:
        """The number of lines along each axis."""
        pairs = zip(self.operand.static_shape, self.line_shape, strict=True)
        return [math.ceil(length / size) for length, size in pairs]

    def get_vmem_bytes(self, chip: Chip) -> int:
        return self.slot_count * chip.get_padded_bytes(self.line_shape, self.operand.dtype.itemsize)


def plan_caches(
    schedule: NestSchedule,
    launch: Launch,
    get_operand_type: Callable[[Buffer], Type],
    chip: Chip,
    config: Config,
    free_bytes: int,
) -> dict[Buffer, CachePlan]:
    """Return a cache for each buffer in `schedule.cached_accesses`. They share `free_bytes`."""
    buffers = dict.fromkeys(access.buffer for access in schedule.cached_accesses)
    caches = {}
    for buffer in buffers:
        accesses = [x for x in schedule.cached_accesses if x.buffer is buffer]
        budget_bytes = min(free_bytes // len(buffers), _MAX_CACHE_BYTES)
        cache = _plan_lines(schedule, accesses, get_operand_type(buffer), chip, config)
        slot_limit = budget_bytes // cache.get_vmem_bytes(chip)
        if config.resident_rows:
            line_rows = cache.line_shape[cache.stream_axis or 0]
            slot_limit = min(slot_limit, math.ceil(config.resident_rows / line_rows))
        axis, line_count = cache.stream_axis, math.prod(cache.line_counts)
        stride = 1 if axis is None else math.prod(cache.line_counts[axis + 1 :])
        slot_counts = [count for count in _SLOT_COUNTS if stride % count]
        slot_count = next((count for count in slot_counts if count <= slot_limit), slot_counts[-1])
        starts_uninitialized = any(map(is_write, accesses)) and line_count <= _MAX_BITMAP_LINE_COUNT
        starts_uninitialized &= is_constant_or_uninitialized(launch.get_operand(buffer))
        caches[buffer] = replace(
            cache, slot_count=min(slot_count, line_count), starts_uninitialized=starts_uninitialized
        )
    return caches


def _plan_lines(
    schedule: NestSchedule,
    accesses: Sequence[IndexedAccess],
    operand: Type,
    chip: Chip,
    config: Config,
) -> CachePlan:
    """Return a cache of one line, which is as large as any of `accesses`, or an efficient DMA."""
    buffer, shape = accesses[0].buffer, operand.static_shape
    added_axis_count = len(shape) - len(buffer.shape)
    steps = get_granularities(len(shape), operand.dtype.value)
    line_shape = list(steps)
    for access in accesses:
        for axis, index in enumerate(schedule.tree.axis_indices[access], added_axis_count):
            size = 1 if index.axis is None else schedule.get_size(access.dims[index.axis])
            line_shape[axis] = max(line_shape[axis], round_up(size, steps[axis]))
    line_shape = list(map(min, line_shape, shape, strict=True))
    largest_access = max(accesses, key=lambda x: math.prod(map(schedule.get_size, x.dims)))
    moves = _list_moving_axes(schedule, largest_access)
    if not moves:
        return CachePlan(buffer, operand, tuple(line_shape))

    buffer_axis, loop = max(moves, key=lambda move: len(schedule.tree.get_path(move[1])))
    axis = buffer_axis + added_axis_count
    # A longer line would include the padding after a sequence that has a row of its own.
    is_dense = get_static_range(loop) is not None or math.prod(shape[:axis]) == 1
    while is_dense and not config.fetch_sizes and line_shape[axis] < shape[axis]:
        if chip.get_padded_bytes(line_shape, operand.dtype.itemsize) >= _MIN_LINE_BYTES:
            break
        line_shape[axis] *= 2
    return CachePlan(buffer, operand, tuple(line_shape), axis)


def _list_moving_axes(schedule: NestSchedule, access: IndexedAccess) -> list[tuple[int, Loop]]:
    """Return `(axis, loop)` for each loop that advances `access` along an axis.

    The list is empty for a gather.
    """
    moves = []
    for axis, (start, value_axis) in enumerate(schedule.tree.axis_indices[access]):
        size = 1 if value_axis is None else schedule.get_size(access.dims[value_axis])
        if start.shape:
            return []
        for term, coefficient in decompose_affine(start).items():
            loop = schedule.tree.loops.get(term.tile if isinstance(term, TileBound) else term)
            if loop and coefficient > 0 and size < access.buffer.type.static_shape[axis]:
                moves.append((axis, loop))
    return moves

"""Prefetch the blocks of any loop nest, with a cursor that runs ahead of the computation."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from helion_pallas.targets.pallas.support.block_buffers import (
    BlockBuffer,
    Bounds,
    align_down,
    align_up,
)
from helion_pallas.targets.pallas.support.heads import Ref
from helion_pallas.targets.support.tiles import Index, Tile

# The start of a block that holds nothing. It is beyond every position, and its stop is 0.
EMPTY_START = 2**30 + 2**29
INT32_MAX = 2**31 - 1


def clamp_position(position: Index) -> Index:
    """Clamp `position` to a range that cannot overflow. It stays out of bounds if it was."""
    return lax.clamp(-(2**30), position, 2**30)


class CursorLoop(NamedTuple):
    """One loop of the nest that a cursor walks."""

    get_range: Callable[..., tuple[Index, Index]]  # Takes the indices of the enclosing loops.
    tile_size: int | None = None  # None for a loop over integers.
    has_index: bool = True  # False for a condition or a repetition, which no address uses.


class Cursor(NamedTuple):
    """An iteration of a nest: the position and the end of each loop, outermost first.

    If a loop is empty, the cursor stays on it for one step, in which the loops inside it are empty.
    """

    positions: list[Index]
    ends: list[Index]


def advance_cursor(cursor: Cursor, loops: Sequence[CursorLoop]) -> tuple[Cursor, list[Any]]:
    """Return the step after `cursor`, and the index of each of `loops` there. It has no branch."""
    advanced: list[tuple[Index, Any]] = []
    restarts: Any = None
    for depth in reversed(range(len(loops))):
        position, size = cursor.positions[depth], loops[depth].tile_size
        following = lax.min(position, INT32_MAX - size) + size if size else position + 1
        position = following if restarts is None else lax.select(restarts, following, position)
        if depth:
            is_last = following >= cursor.ends[depth]
            restarts = is_last if restarts is None else restarts & is_last
        advanced.insert(0, (position, restarts))

    positions: list[Index] = []
    ends: list[Index] = []
    indices: list[Any] = []
    for depth, (loop, (position, restarts)) in enumerate(zip(loops, advanced, strict=True)):
        begin, end = map(jnp.int32, loop.get_range(*indices))
        if depth:
            position = lax.select(restarts, begin, position)
            end = lax.select(positions[-1] < ends[-1], end, -INT32_MAX)
        positions.append(position)
        ends.append(end)
        if size := loop.tile_size:
            indices.append(Tile(position, lax.min(position + size, end), 0, size))
        elif loop.has_index:
            indices.append(position)
    return Cursor(positions, ends), indices


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SlotTable:
    """The bounds of the block in each slot, and the slot that is in use, in SMEM."""

    starts: Ref  # [axis, slot]
    stops: Ref
    current_slot: Ref

    @staticmethod
    def allocate(axis_count: int, slot_count: int) -> SlotTable:
        starts, stops = (pltpu.SMEM((axis_count, slot_count), jnp.int32) for _ in range(2))
        return SlotTable(starts, stops, pltpu.SMEM((1,), jnp.int32))

    def get_bounds(self, slot: Index) -> Bounds:
        return [(self.starts[i, slot], self.stops[i, slot]) for i in range(self.starts.shape[0])]

    def set_bounds(self, slot: Index, bounds: Bounds) -> None:
        for i, (start, stop) in enumerate(bounds):
            self.starts[i, slot], self.stops[i, slot] = start, stop

    def clear_slot(self, slot: Index) -> None:
        self.set_bounds(slot, [(EMPTY_START, 0)] * self.starts.shape[0])


def has_same_columns(block: Bounds, request: Bounds) -> Any:
    """Return whether `block` starts with `request` and holds it, along each axis but the first."""
    pairs = zip(block[1:], request[1:], strict=True)
    conditions = [
        (start == other_start) & (other_stop <= stop)
        for (start, stop), (other_start, other_stop) in pairs
    ]
    return functools.reduce(operator.and_, conditions) if conditions else True


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PrefetchState:
    """An `InputPipeline`'s SMEM. `table` has one more entry, for the block at the cursor."""

    table: SlotTable
    positions: Ref
    ends: Ref

    @staticmethod
    def allocate(axis_count: int, slot_count: int, loop_count: int) -> PrefetchState:
        positions, ends = (pltpu.SMEM((loop_count,), jnp.int32) for _ in range(2))
        return PrefetchState(SlotTable.allocate(axis_count, slot_count + 1), positions, ends)


class Pipeline:
    """Moves the blocks of some arrays. `start_pipelines` runs its prologue."""

    prologue_length = 0

    def prefetch_block(self, step: Index) -> None:
        """Start the DMAs of step `step`, in `[0, prologue_length)`, of the prologue."""

    def prepare_slots(self) -> None:
        """Finish the prologue."""

    def finish_dmas(self) -> None:
        """Write back the remaining blocks, and wait for every DMA."""


def start_pipelines(*pipelines: Pipeline) -> None:
    """Fill the slots of `pipelines`, with the first block of each ahead of any second block."""

    @pl.loop(0, max(pipeline.prologue_length for pipeline in pipelines))
    def _(step: Index) -> None:
        for pipeline in (x for x in pipelines if x.prologue_length):
            pl.when(step < pipeline.prologue_length)(
                functools.partial(pipeline.prefetch_block, step)
            )

    for pipeline in pipelines:
        pipeline.prepare_slots()


class InputPipeline(Pipeline):
    """Keeps every free slot of `buffers` filled with the blocks that the nest `loops` needs next.

    `get_block` takes the indices of an iteration and returns its block, a *request*. Consecutive
    requests share a slot if the slot holds them already, or if they extend it along the first
    block axis to at most `merge_limit` rows. Short sequences therefore share a DMA, and a block
    that several passes or outer iterations read is fetched once.
    """

    def __init__(
        self,
        buffers: Sequence[BlockBuffer],
        state: PrefetchState,
        loops: Sequence[CursorLoop],
        get_block: Callable[..., Bounds],
        merge_limit: int = 0,
    ) -> None:
        self.buffers, self.state, self.table = buffers, state, state.table
        self.loops, self.get_block, self.merge_limit = loops, get_block, merge_limit
        self.slot_count = self.prologue_length = self.cursor_entry = buffers[0].slots.values.shape[
            0
        ]

        begin, end = loops[0].get_range()
        positions = [begin - (loops[0].tile_size or 1), *[0] * len(loops[1:])]
        self.save_cursor(Cursor(positions, [end, *[0] * len(loops[1:])]))
        self.table.clear_slot(self.cursor_entry)
        self.table.current_slot[0] = 0

    def save_cursor(self, cursor: Cursor) -> None:
        for depth, (position, end) in enumerate(zip(*cursor, strict=True)):
            self.state.positions[depth], self.state.ends[depth] = position, end

    def prefetch_block(self, step: Index) -> None:
        """Fetch the block at the cursor into slot `step`. The first block is an empty one."""
        block = self.table.get_bounds(self.cursor_entry)
        (start, first_stop), *columns = block
        # A DMA moves whole aligned row groups, so the block holds all of its first and last groups.
        granularity = min(x.granularities[x.block_axes[0]] for x in self.buffers)
        start, first_stop = align_down(start, granularity), align_up(first_stop, granularity)

        stop_limit = lax.max(first_stop, start + self.merge_limit)

        def merge_next_request(state: tuple[Cursor, Index, Bounds, Index]) -> Any:
            (cursor, indices), stop = advance_cursor(state[0], self.loops), state[1]
            request = [(jnp.int32(x), jnp.int32(y)) for x, y in self.get_block(*indices)]
            request_start, request_stop = request[0]
            fits = (start <= request_start) & (request_start <= stop) & (request_stop <= stop_limit)
            if columns:
                fits &= has_same_columns(block, request)
            is_request = cursor.positions[-1] < cursor.ends[-1]
            stop = lax.select(is_request & fits, lax.max(stop, request_stop), stop)
            continues = (fits | ~is_request) & (cursor.positions[0] < cursor.ends[0])
            return cursor, stop, request, jnp.int32(continues)

        depths = range(len(self.loops))
        cursor = Cursor(
            [self.state.positions[i] for i in depths], [self.state.ends[i] for i in depths]
        )
        has_block = cursor.positions[0] < cursor.ends[0]
        cursor, stop, request, _ = lax.while_loop(
            lambda state: state[3] != 0,
            merge_next_request,
            (cursor, first_stop, block, jnp.int32(has_block)),
        )
        self.save_cursor(cursor)
        self.table.set_bounds(self.cursor_entry, request)
        block = [
            (lax.select(has_block, start, EMPTY_START), lax.select(has_block, stop, 0)),
            *columns,
        ]
        self.table.set_bounds(step, block)
        for buffer in self.buffers:
            buffer.start_dmas(step, block)

    def acquire_block(self, *indices: Any) -> None:
        """Make the block of the iteration `indices` the one that `buffers` access."""
        request, table = self.get_block(*indices), self.table
        released_slot = table.current_slot[0]
        block = table.get_bounds(released_slot)
        is_held = (block[0][0] <= request[0][0]) & (request[0][1] <= block[0][1])
        if request[1:]:
            is_held &= has_same_columns(block, request)

        @pl.when(~is_held)
        def _() -> None:
            self.prefetch_block(released_slot)
            slot = lax.select(released_slot == self.slot_count - 1, 0, released_slot + 1)
            table.current_slot[0] = slot
            for buffer in self.buffers:
                buffer.wait_for_dmas(slot, table.get_bounds(slot))

        slot = table.current_slot[0]
        for buffer in self.buffers:
            buffer.select_slot(slot, [table.starts[0, slot], *(start for start, _ in request[1:])])


class ResidentPipeline(Pipeline):
    """Keeps a whole array in `buffer` for the duration of the kernel.

    The array is read at the start if `is_read`, and otherwise starts as `fill`, if that is given.
    It is written at the end if `is_written`.
    """

    def __init__(
        self,
        buffer: BlockBuffer,
        is_read: bool = True,
        is_written: bool = False,
        fill: float | None = None,
    ) -> None:
        self.buffer, self.is_read, self.is_written, self.fill = buffer, is_read, is_written, fill
        if is_read:
            buffer.start_dmas(0, [])

    def prepare_slots(self) -> None:
        if self.is_read:
            self.buffer.wait_for_dmas(0, [])
        elif self.fill is not None:
            axis = next((a for a, n in enumerate(self.buffer.extents[:-1]) if n > 1), 0)
            self.buffer.fill_rows(0, axis, 0, self.buffer.extents[axis], self.fill)

    def finish_dmas(self) -> None:
        if self.is_written:
            self.buffer.start_dmas(0, [], is_write=True)
            self.buffer.wait_for_dmas(0, [], is_write=True)

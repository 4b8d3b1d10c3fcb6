"""Write back the blocks of an output while the next ones are computed."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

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
from helion_pallas.targets.pallas.support.prefetch import (
    EMPTY_START,
    Pipeline,
    SlotTable,
    has_same_columns,
)
from helion_pallas.targets.pallas.support.registers import make_iota
from helion_pallas.targets.support.tiles import Index, Tile, count_blocks


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WriteBackState:
    """An `OutputPipeline`'s SMEM, and its copies of the aligned row groups that blocks share."""

    table: SlotTable
    written_rows: Ref  # For each column of blocks, the aligned row from which it is unwritten.
    boundaries: Ref | None  # [entry, *group shape]: the last group of a column's latest block.
    boundary_tags: Ref | None  # [2, entry]: the column and the first row of that group.

    @staticmethod
    def allocate(
        axis_count: int,
        slot_count: int,
        column_count: int,
        boundaries: tuple[int, ...] = (),
        dtype: Any = None,
    ) -> WriteBackState:
        return WriteBackState(
            SlotTable.allocate(axis_count, slot_count),
            pltpu.SMEM((column_count,), jnp.int32),
            pltpu.VMEM(boundaries, dtype) if boundaries else None,
            pltpu.SMEM((2, boundaries[0]), jnp.int32) if boundaries else None,
        )


class OutputPipeline(Pipeline):
    """Collects adjacent requests in one slot, while the others are written back.

    Along the first block axis, *rows*, a block is any range. Along the others it is one
    *column* of a grid with `column_sizes`. With `starts_uninitialized`, the array has no contents
    yet, so rows past those already written need no read, and rows that no block covers get `fill`.
    """

    def __init__(
        self,
        buffer: BlockBuffer,
        state: WriteBackState,
        get_block: Callable[..., Bounds],
        column_sizes: Sequence[int] = (),
        merge_limit: int = 0,
        starts_uninitialized: bool = False,
        fill: float | None = None,
    ) -> None:
        self.buffer, self.state, self.table, self.get_block = buffer, state, state.table, get_block
        self.column_sizes, self.merge_limit = column_sizes, merge_limit
        self.starts_uninitialized, self.fill = starts_uninitialized, fill
        self.slot_count = buffer.slots.values.shape[0]
        self.axis, *column_axes = buffer.block_axes
        self.granularity = buffer.granularities[self.axis]
        self.row_count = align_up(buffer.shape[self.axis], self.granularity)
        pairs = zip(column_axes, column_sizes, strict=True)
        self.column_counts = [pl.cdiv(buffer.shape[axis], size) for axis, size in pairs]

    def prepare_slots(self) -> None:
        self.table.current_slot[0] = 0
        pl.loop(0, self.slot_count)(self.table.clear_slot)

        @pl.loop(0, math.prod(self.column_counts))
        def _(column: Index) -> None:
            self.state.written_rows[column] = 0 if self.starts_uninitialized else self.row_count

        if (tags := self.state.boundary_tags) is not None:
            pl.loop(0, tags.shape[1])(lambda entry: tags.__setitem__((0, entry), -1))

    def get_column(self, block: Bounds) -> Index:
        """Return the number of the column of `block`."""
        column: Index = 0
        for (start, _), size, count in zip(
            block[1:], self.column_sizes, self.column_counts, strict=True
        ):
            column = column * count + lax.div(start, size)
        return column

    def acquire_block(self, *indices: Any) -> None:
        """Make the block of the iteration `indices` the one that `buffer` accesses."""
        table, is_overwritten = self.table, self.buffer.is_overwritten
        request = self.get_block(*map(exclude_masked_rows, indices))
        (request_start, request_stop), *columns = request
        if not is_overwritten:
            request_start = align_down(request_start, self.granularity)
            request_stop = align_up(request_stop, self.granularity)
        block = table.get_bounds(table.current_slot[0])
        start, stop = block[0]
        if is_overwritten:
            is_merged = (request_start == stop) & (start < stop)
            is_merged &= request_stop <= start + self.merge_limit
        else:
            is_merged = (start <= request_start) & (request_start <= stop)
            is_merged &= (request_stop <= lax.max(stop, start + self.merge_limit)) | (
                request_start == start
            )
        if columns:
            is_merged &= has_same_columns(block, request)

        @pl.when(~is_merged)
        def _() -> None:
            self.flush_slot()
            table.set_bounds(table.current_slot[0], [(request_start, request_start), *columns])

        slot = table.current_slot[0]
        if is_overwritten:
            table.stops[0, slot] = request_stop
        else:
            pl.when(request_stop > table.stops[0, slot])(
                lambda: self.extend_slot(slot, request_stop)
            )
        self.buffer.select_slot(slot, [table.starts[0, slot], *(start for start, _ in columns)])

    def extend_slot(self, slot: Index, new_stop: Index) -> None:
        """Extend the block in `slot` to the row `new_stop`, with the array's current contents."""
        buffer, block = self.buffer, self.table.get_bounds(slot)
        (start, stop), *columns = block
        self.table.stops[0, slot] = new_stop
        if self.starts_uninitialized:
            buffer.fill_rows(slot, self.axis, stop - start, new_stop - start, self.fill or 0)
        read_stop = lax.min(new_stop, self.state.written_rows[self.get_column(block)])

        @pl.when(stop < read_stop)
        def _() -> None:
            self.read_rows(slot, buffer.slots.values.at[slot], [(stop, read_stop), *columns], start)

    def read_rows(self, slot: Index, target: Ref, bounds: Bounds, origin: Index) -> None:
        """Copy `bounds` to `target`, whose first row is `origin`, after every earlier write."""
        self.wait_for_other_slots(slot)
        semaphore = self.buffer.slots.semaphores.at[slot]

        def copy_slices(hbm_slices: list[Any], vmem_slices: list[Any]) -> None:
            for dma in self.buffer.list_dmas(target, semaphore, hbm_slices, vmem_slices):
                dma.start()
                dma.wait()

        self.buffer.visit_slices(bounds, copy_slices, first_origin=origin)

    def wait_for_slot(self, slot: Index) -> None:
        """Wait for the write-back of `slot`, if one is in flight, and mark the slot as empty."""
        self.buffer.wait_for_dmas(slot, self.table.get_bounds(slot), is_write=True)
        self.table.starts[0, slot], self.table.stops[0, slot] = EMPTY_START, 0

    def wait_for_other_slots(self, slot: Index) -> None:
        pl.loop(1, self.slot_count)(
            lambda i: self.wait_for_slot(lax.rem(slot + i, self.slot_count))
        )

    def flush_slot(self) -> None:
        """Start to write back the current slot, and switch to the next once that is free."""
        slot = self.table.current_slot[0]
        block = self.table.get_bounds(slot)
        (start, stop), *columns = block

        @pl.when(start < stop)
        def _() -> None:
            column = self.get_column(block)
            written_rows = self.state.written_rows[column]
            if self.state.boundaries is not None:
                self.merge_boundaries(slot, block, column)
            first_row = align_down(start, self.granularity)
            # Two writes to the same rows must not be in flight together.
            pl.when(first_row < written_rows)(lambda: self.wait_for_other_slots(slot))
            self.buffer.start_dmas(slot, block, is_write=True)
            next_slot = lax.rem(slot + 1, self.slot_count)
            self.wait_for_slot(next_slot)
            self.fill_gap(next_slot, [(written_rows, lax.min(first_row, self.row_count)), *columns])
            last_row = lax.min(align_up(stop, self.granularity), self.row_count)
            self.state.written_rows[column] = lax.max(written_rows, last_row)
            self.table.current_slot[0] = next_slot

    def merge_boundaries(self, slot: Index, block: Bounds, column: Index) -> None:
        """Restore the rows that are outside `block`, but in the same aligned row group."""
        boundaries, tags, granularity = (
            self.state.boundaries,
            self.state.boundary_tags,
            self.granularity,
        )
        assert boundaries is not None and tags is not None
        (start, stop), *columns = block
        entry, origin = lax.rem(column, boundaries.shape[0]), align_down(start, granularity)
        boundary = boundaries.at[entry]

        @pl.loop(0, 2)
        def _(end_index: Index) -> None:
            row = lax.select(end_index == 0, origin, align_down(stop - 1, granularity))
            rows = self.buffer.get_rows(
                self.buffer.slots.values.at[slot], self.axis, row - origin, granularity
            )
            is_saved = (tags[0, entry] == column) & (tags[1, entry] == row)
            is_partial = (row < start) | (row + granularity > stop)

            @pl.when(is_partial & ~is_saved)
            def _() -> None:
                boundary[...] = jnp.full(boundary.shape, self.fill or 0, boundary.dtype)

                @pl.when(row < self.state.written_rows[column])
                def _() -> None:
                    self.read_rows(slot, boundary, [(row, row + granularity), *columns], row)

            positions = row + make_iota(rows.shape, self.axis)
            new, old = (x[...].astype(self.buffer.word_type) for x in (rows, boundary))
            merged = jnp.where((positions >= start) & (positions < stop), new, old)
            rows[...] = boundary[...] = merged.astype(boundary.dtype)
            tags[0, entry], tags[1, entry] = column, row

    def fill_gap(self, slot: Index, gap: Bounds) -> None:
        """Write `fill` to `gap`, whose rows are aligned, from the free `slot`, and wait."""
        (start, stop), *columns = gap
        if (fill := self.fill) is None:
            return
        extent = self.buffer.extents[self.axis]

        def get_piece(i: Index) -> Bounds:
            return [(start + i * extent, lax.min(start + (i + 1) * extent, stop)), *columns]

        @pl.when(start < stop)
        def _() -> None:
            self.buffer.fill_rows(slot, self.axis, 0, lax.min(stop - start, extent), fill)
            for_each_piece = pl.loop(0, count_blocks(stop - start, extent))
            for_each_piece(lambda i: self.buffer.start_dmas(slot, get_piece(i), is_write=True))
            for_each_piece(lambda i: self.buffer.wait_for_dmas(slot, get_piece(i), is_write=True))

    def finish_dmas(self) -> None:
        self.flush_slot()
        free_slot = self.table.current_slot[0]

        @pl.loop(0, math.prod(self.column_counts) if self.fill is not None else 0)
        def _(column: Index) -> None:
            gap: list[tuple[Index, Index]] = []
            remainder = column
            for size, count in zip(self.column_sizes[::-1], self.column_counts[::-1], strict=True):
                start, remainder = lax.rem(remainder, count) * size, lax.div(remainder, count)
                gap.insert(0, (start, start + size))
            self.fill_gap(free_slot, [(self.state.written_rows[column], self.row_count), *gap])

        self.wait_for_other_slots(free_slot)


def exclude_masked_rows(index: Any) -> Any:
    """Return the loop index `index`, without the rows of a tile that precede its loop's range."""
    if isinstance(index, Tile) and index.valid_begin is not None:
        return index._replace(begin=lax.max(index.begin, index.valid_begin))
    return index

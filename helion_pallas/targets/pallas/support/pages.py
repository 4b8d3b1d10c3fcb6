"""DMAs that follow a page table or a list of indices, with one wait for all those of a step."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from helion_pallas.targets.pallas.support.heads import STATIC, Ref
from helion_pallas.targets.pallas.support.row_operands import get_zero_offset
from helion_pallas.targets.support.tiles import Index, Tile, count_blocks

STEP_SLOTS = 3  # With two, the DMA queue would be empty for the latency of a DMA in each step.
UNROLLED_PAGES = 4  # The unroll factor of the loop over pages, unless all sequences are short.
DESCRIPTOR_WORDS = 2
DESCRIPTOR_TILE = 1024  # The elements in a memory tile of a one-dimensional int32 array.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StepBuffer:
    """VMEM for the DMAs of `STEP_SLOTS` steps. They copy whole *units* of `unit_rows` rows."""

    vmem: Ref  # `[slot, column, unit, *unit_shape]`. A strided load needs columns of 128 lanes.
    semaphores: Ref  # `[slot]`
    pending_units: Ref  # int32 `[slot]`: the units in flight.
    active_slot: Ref  # int32 `[1]`: the slot of the latest `wait`.
    unit_rows: int = dataclasses.field(metadata=STATIC)
    padding: int = dataclasses.field(metadata=STATIC)  # Unused entries on the first axis of a unit.

    @staticmethod
    def allocate(
        row_count: int,
        unit_shape: tuple[int, ...],
        dtype: Any,
        unit_rows: int = 1,
        column_count: int = 1,
        padding: int = 0,
    ) -> StepBuffer:
        padded_shape = (unit_shape[0] + padding, *unit_shape[1:-1], unit_shape[-1] // column_count)
        return StepBuffer(
            pltpu.VMEM((STEP_SLOTS, column_count, row_count // unit_rows, *padded_shape), dtype),
            pltpu.SemaphoreType.DMA((STEP_SLOTS,)),
            pltpu.SMEM((STEP_SLOTS,), jnp.int32),
            pltpu.SMEM((1,), jnp.int32),
            unit_rows,
            padding,
        )

    def reset(self) -> None:
        for slot in range(STEP_SLOTS):
            self.pending_units[slot] = 0

    def count_units(self, row_count: Index) -> Index:
        return row_count if self.unit_rows == 1 else count_blocks(row_count, self.unit_rows)

    def get_unit(self, row: Index) -> Index:
        return row if self.unit_rows == 1 else lax.div(row, self.unit_rows)

    def get_active_rows(self, offset: Index, row_count: int, column: int = 0) -> Ref:
        """Return `row_count` rows from row `offset` of the active slot, as `[unit, ...]`."""
        units = pl.ds(self.get_unit(offset), row_count // self.unit_rows)
        return self.vmem.at[self.active_slot[0], column, units]

    def _get_dma_view(self, slot: Index, column: Any, first_unit: Index, unit_count: Index) -> Ref:
        unpadded = pl.ds(0, self.vmem.shape[3] - self.padding)
        return self.vmem.at[slot, column, pl.ds(first_unit, unit_count), unpadded]

    def start_unit_copy(
        self, hbm: Ref, units: Any, slot: Index, vmem_unit: Index, is_store: bool = False
    ) -> None:
        """Start copying the `pl.ds` slice `units` of `hbm`. The caller updates `pending_units`."""
        _, column_count, *_, lane_count = self.vmem.shape
        for column in range(column_count):
            hbm_view = hbm.at[units, ..., pl.ds(column * lane_count, lane_count)]
            vmem_view = self._get_dma_view(slot, column, vmem_unit, units.size)
            source, destination = (vmem_view, hbm_view) if is_store else (hbm_view, vmem_view)
            pltpu.make_async_copy(source, destination, self.semaphores.at[slot]).start()

    def start_row_copy(
        self, hbm: Ref, row: Index, row_count: Index, slot: Index, offset: Index, is_store: bool
    ) -> None:
        """Start copying `row_count > 0` rows between `row` of `hbm` and `offset` of `slot`."""
        unit_count = self.count_units(row_count)
        self.pending_units[slot] += unit_count
        units = pl.ds(self.get_unit(row), unit_count)
        self.start_unit_copy(hbm, units, slot, self.get_unit(offset), is_store)

    def zero_unit(self, slot: Index, unit: Index) -> None:
        """Fill `unit` of `slot` with zeros, and remove it from the count of pending units."""
        self.pending_units[slot] -= 1
        for column in range(self.vmem.shape[1]):
            self.vmem[slot, column, unit] = jnp.zeros(self.vmem.shape[3:], self.vmem.dtype)

    def wait(self, slot: Index) -> None:
        """Wait for all the DMAs of `slot`, and make it the active slot."""
        unit_count = self.pending_units[slot]
        self.pending_units[slot], self.active_slot[0] = 0, slot

        @pl.when(unit_count > 0)
        def _() -> None:
            view = self._get_dma_view(slot, slice(None), 0, unit_count)
            pltpu.make_async_copy(view, view, self.semaphores.at[slot]).wait()


def build_dma_descriptors(
    get_first_row: Callable[..., Index],
    shape: tuple[int, int],
    page_size: int,
    row_count: int,
    unit_rows: int,
    *tables: Array,
) -> Array:
    """Return a flat int32 array of `(first_unit, page_count)` for `shape`, `(sequences, pages)`.

    `first_unit` is -1 for a page outside the `row_count` rows of the array. A positive `page_count`
    counts the pages from this one that are adjacent, or that are all outside. A negative one counts
    the *isolated* pages from this one, which are whole and need a DMA each.

    `get_first_row` takes a sequence, a page and their element of each of `tables`, which broadcast
    to `shape`. XLA runs this on whole vectors, which is faster than a kernel's scalar loop.
    """
    pages = lax.broadcasted_iota(jnp.int32, shape, 1)
    elements = [jnp.broadcast_to(table, shape) for table in tables]
    map_pages = jax.vmap(get_first_row, (None, 0, *[0] * len(tables)))
    first_rows = jax.vmap(map_pages)(lax.iota(jnp.int32, shape[0]), pages, *elements)
    first_rows = jnp.where((first_rows >= 0) & (first_rows < row_count), first_rows, -1)
    next_rows = jnp.roll(first_rows, -1, 1)
    joins_next = jnp.where(first_rows < 0, next_rows < 0, next_rows == first_rows + page_size)
    joins_next &= pages + 1 < shape[1]
    is_whole = (first_rows >= 0) & (first_rows <= row_count - page_size)
    is_isolated = is_whole & ~joins_next & ~jnp.roll(joins_next, 1, 1)
    continues = jnp.where(is_isolated, jnp.roll(is_isolated, -1, 1), joins_next)
    page_counts = lax.cummin(jnp.where(continues, shape[1] - 1, pages), 1, reverse=True) + 1 - pages
    page_counts = jnp.where(is_isolated, -page_counts, page_counts)
    return jnp.stack([first_rows // unit_rows, page_counts], 2).ravel()


def pad_to_descriptor_tiles(descriptors: Array) -> Array:
    return jnp.pad(descriptors, (0, -descriptors.size % DESCRIPTOR_TILE))


class DescriptorBuffer(NamedTuple):
    """SMEM for the descriptors of two steps, where all of them do not fit. A block has a slot."""

    words: Ref  # int32 `[slot * slot_words]`
    semaphores: Ref  # `[slot]`
    offsets: Ref  # int32 `[slot]`: a word's index in `words`, minus its index in HBM.
    tile_counts: Ref  # int32 `[slot]`

    @staticmethod
    def allocate(batch_size: int, slot_words: int) -> DescriptorBuffer:
        words = pltpu.SMEM((2 * batch_size * slot_words,), jnp.int32)
        per_slot = pltpu.SMEM((2 * batch_size,), jnp.int32)
        return DescriptorBuffer(words, pltpu.SemaphoreType.DMA(per_slot.shape), per_slot, per_slot)

    def _make_tile_copy(self, hbm: Ref, slot: Index, hbm_word: Index, smem_word: Index) -> Any:
        source = hbm.at[pl.ds(pl.multiple_of(hbm_word, DESCRIPTOR_TILE), DESCRIPTOR_TILE)]
        target = self.words.at[pl.ds(pl.multiple_of(smem_word, DESCRIPTOR_TILE), DESCRIPTOR_TILE)]
        return pltpu.make_async_copy(source, target, self.semaphores.at[slot])

    def start_copy(self, hbm: Ref, slot: Index, begin: Index, end: Index) -> None:
        """Start loading words `begin` to `end`. A DMA group also uses its other blocks' slots."""
        begin &= -DESCRIPTOR_TILE
        offset = slot * (self.words.shape[0] // self.semaphores.shape[0]) - begin
        tile_count = count_blocks(end - begin, DESCRIPTOR_TILE)
        self.offsets[slot], self.tile_counts[slot] = offset, tile_count

        @pl.loop(0, tile_count)
        def _(tile: Index) -> None:
            word = begin + tile * DESCRIPTOR_TILE
            self._make_tile_copy(hbm, slot, word, word + offset).start()

    def wait(self, hbm: Ref, slot: Index) -> None:
        @pl.loop(0, self.tile_counts[slot])
        def _(tile: Index) -> None:
            self._make_tile_copy(hbm, slot, jnp.int32(0), jnp.int32(0)).wait()


class PagedGather(NamedTuple):
    """The arrays that are read through one page table. They have equal unit sizes and counts."""

    operands: Sequence[tuple[Ref, Any]]  # Each array in HBM, with its buffer.
    descriptors: Ref  # From `build_dma_descriptors`. In HBM if there is a `descriptor_buffer`.
    page_size: int
    pages_per_sequence: int  # 0 if all sequences share one row of the table.
    get_offset: Callable[[Index], Index] = get_zero_offset  # From a sequence to its first position.
    descriptor_buffer: DescriptorBuffer | None = None

    def _get_positions(self, sequence: Index, tile: Tile) -> tuple[Index, Index]:
        if self.get_offset is get_zero_offset:
            return tile.begin, tile.end
        offset = self.get_offset(sequence)
        return tile.begin + offset, tile.end + offset

    def prefetch_descriptors(self, sequence: Index, tile: Tile, descriptor_slot: Index) -> None:
        assert self.descriptor_buffer
        begin, end = self._get_positions(sequence, tile)
        pages = lax.div(begin, self.page_size), count_blocks(end, self.page_size)
        words = (DESCRIPTOR_WORDS * (sequence * self.pages_per_sequence + page) for page in pages)
        self.descriptor_buffer.start_copy(self.descriptors, descriptor_slot, *words)

    def start_copies(
        self, sequence: Index, tile: Tile, slot: Index, descriptor_slot: Index = 0
    ) -> None:
        """Start the DMAs of the rows of `tile` into `slot`. Out-of-bounds rows become zeros."""
        words, first_word = (
            self.descriptors,
            sequence * (DESCRIPTOR_WORDS * self.pages_per_sequence),
        )
        if self.descriptor_buffer:
            self.descriptor_buffer.wait(self.descriptors, descriptor_slot)
            words = self.descriptor_buffer.words
            first_word += self.descriptor_buffer.offsets[descriptor_slot]
        buffers = [buffer.staging for _, buffer in self.operands]
        page_units, hbm_units = self.page_size // buffers[0].unit_rows, self.operands[0][0].shape[0]
        begin, end = self._get_positions(sequence, tile)
        begin, end = buffers[0].get_unit(begin), buffers[0].count_units(end)
        vmem_offset = buffers[0].get_unit(tile.offset) - begin

        def start_copy(hbm_unit: Index, unit_count: Index, vmem_unit: Index) -> None:
            for hbm, buffer in self.operands:
                buffer.staging.start_unit_copy(hbm, pl.ds(hbm_unit, unit_count), slot, vmem_unit)

        def copy_pages(count: int, _: Index, state: tuple[Index, Index]) -> tuple[Index, Index]:
            """Start a DMA for each of `count` whole pages, once all their addresses are known."""
            (word, vmem_unit), addresses = state, []
            for _ in range(count):
                addresses.append((words[word], vmem_unit))
                word, vmem_unit = word + DESCRIPTOR_WORDS, vmem_unit + page_units
            for hbm_unit, page_vmem_unit in addresses:
                start_copy(hbm_unit, page_units, page_vmem_unit)
            return word, vmem_unit

        def copy_next_pages(unit: Index) -> Index:
            page: Index = lax.div(unit, page_units) if page_units > 1 else unit
            skipped_units: Index = lax.rem(unit, page_units) if page_units > 1 else 0
            word, vmem_unit = first_word + DESCRIPTOR_WORDS * page, vmem_offset + unit
            page_count = words[word + 1]

            def copy_isolated_pages() -> Index:
                unit_count = lax.min(page_count * -page_units, end - unit)
                whole_pages = unit_count if page_units == 1 else lax.div(unit_count, page_units)
                state = word, vmem_unit
                if not 0 < self.pages_per_sequence < UNROLLED_PAGES**2:
                    trip_count = lax.div(whole_pages, UNROLLED_PAGES)
                    state = lax.fori_loop(0, trip_count, partial(copy_pages, UNROLLED_PAGES), state)
                    whole_pages = lax.rem(whole_pages, UNROLLED_PAGES)
                last_word, last_unit = lax.fori_loop(0, whole_pages, partial(copy_pages, 1), state)
                if page_units > 1:
                    remainder = lax.rem(unit_count, page_units)
                    pl.when(remainder > 0)(
                        lambda: start_copy(words[last_word], remainder, last_unit)
                    )
                return unit + unit_count

            def copy_adjacent_pages() -> Index:
                unit_count = lax.min(
                    lax.max(page_count, 1) * page_units - skipped_units, end - unit
                )
                hbm_unit = words[word] + skipped_units
                valid_count = lax.clamp(0, hbm_units - hbm_unit, unit_count)
                valid_count = lax.select(words[word] < 0, 0, valid_count)
                pl.when(valid_count > 0)(lambda: start_copy(hbm_unit, valid_count, vmem_unit))

                @pl.loop(vmem_unit + valid_count, vmem_unit + unit_count)
                def _(invalid_unit: Index) -> None:
                    for buffer in buffers:
                        buffer.zero_unit(slot, invalid_unit)

                return unit + unit_count

            is_isolated = page_count < 0
            if page_units > 1:
                is_isolated &= skipped_units == 0
            return lax.cond(is_isolated, copy_isolated_pages, copy_adjacent_pages)

        for buffer in buffers:
            buffer.pending_units[slot] += end - begin
        lax.while_loop(lambda unit: unit < end, copy_next_pages, begin)

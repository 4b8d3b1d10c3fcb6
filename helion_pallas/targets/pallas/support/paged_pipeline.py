"""The pipeline of a paged kernel: schedule one step, load the next two, and compute the oldest."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from helion_pallas.targets.pallas.support.block_scheduler import (
    HAS_BLOCKS,
    Block,
    BlockKind,
    BlockScheduler,
    WorkItems,
)
from helion_pallas.targets.pallas.support.heads import Ref
from helion_pallas.targets.pallas.support.pages import STEP_SLOTS, PagedGather
from helion_pallas.targets.pallas.support.row_operands import fill_rows, get_zero_offset
from helion_pallas.targets.pallas.support.steps import TilePairPredicate
from helion_pallas.targets.pallas.support.work_list import TileFunction
from helion_pallas.targets.support.tiles import Index, Span

FILL_BUFFER_ROWS = 64
MAX_FUSED_EPILOGUE_WORDS = 2**14


class ContiguousOperand(NamedTuple):
    """An array whose row for a position is `position + get_offset(sequence)`."""

    hbm: Ref
    buffer: Any  # A class of `paged_buffers`.
    get_offset: Callable[..., Index] = get_zero_offset

    def start_copy(self, block: Block, slot: Index, is_store: bool) -> None:
        get_offset = partial(self.get_offset, block.sequence)
        for row, row_count, vmem_row in self.buffer.get_dma_ranges(block, get_offset):
            self.buffer.staging.start_row_copy(self.hbm, row, row_count, slot, vmem_row, is_store)


@dataclasses.dataclass(frozen=True)
class PagedPipeline:
    """Runs a list of `items`. Without an `epilogue`, `body` takes one tile and stores its rows.

    Operands of the outer tile move once for each work item, and the others once for each block.
    """

    scheduler: BlockScheduler
    items: WorkItems
    body: TileFunction
    unmasked_body: TileFunction | None = None  # `body` without masks, for a step of full blocks.
    is_full_block: TilePairPredicate | None = None
    prologue: TileFunction | None = None
    epilogue: TileFunction | None = None
    item_loads: Sequence[ContiguousOperand] = ()
    item_stores: Sequence[ContiguousOperand] = ()
    block_loads: Sequence[ContiguousOperand] = ()
    block_stores: Sequence[ContiguousOperand] = ()
    gathers: Sequence[PagedGather] = ()
    resident_loads: Sequence[tuple[Ref, Any]] = ()  # Each array in HBM, with its `ResidentBuffer`.

    def run(self, first_item: Index) -> None:
        for hbm, buffer in self.resident_loads:
            buffer.make_copy(hbm).start()
        self.scheduler.reset(first_item)
        for buffer in self._get_buffers():
            buffer.staging.reset()
        stages = [self._start_loads]
        if any(gather.descriptor_buffer for gather in self.gathers):
            stages.insert(0, self._prefetch_descriptors)

        def advance_pipeline(state: tuple[Index, ...]) -> tuple[Index, ...]:
            """Run one step. `flags[age]` belongs to step `step - 1 - age`, and is 0 if idle."""
            step, *flags = state
            for age, stage in enumerate(stages):
                pl.when(flags[age] > 0)(partial(stage, step - 1 - age))
            schedule = partial(self.scheduler.schedule_step, self.items, step, self._is_full)
            return step + 1, self._compute_step(step - len(flags), flags[-1], schedule), *flags[:-1]

        def has_work(state: tuple[Index, ...]) -> Any:
            step, *flags = state
            return (step == 0) | (sum(flags[1:], flags[0]) > 0)

        lax.while_loop(has_work, advance_pipeline, (jnp.int32(0),) * (len(stages) + STEP_SLOTS))
        for operand in (*self.item_stores, *self.block_stores):
            pl.loop(0, STEP_SLOTS)(operand.buffer.staging.wait)

    def _get_block_inputs(self) -> list[Any]:
        gathered = (buffer for gather in self.gathers for _, buffer in gather.operands)
        return [*(operand.buffer for operand in self.block_loads), *gathered]

    def _get_buffers(self) -> list[Any]:
        operands = *self.item_stores, *self.block_stores, *self.item_loads
        return [*(operand.buffer for operand in operands), *self._get_block_inputs()]

    def _for_each_block(self, step: Index, kind: BlockKind | None) -> Callable[..., None]:
        return partial(self.scheduler.for_each_block, self.items, step, kind)

    def _is_full(self, block: Block) -> Any:
        if not self.unmasked_body:
            return False
        is_full = block.end - block.begin == block.config.block_size
        if self.is_full_block:
            is_full &= self.is_full_block(block.sequence, block.outer, block.inner)
        return is_full

    def _get_descriptor_slot(self, step: Index, block: Block) -> Index:
        return (step & 1) * self.scheduler.config.batch_size + block.batch_index

    def _prefetch_descriptors(self, step: Index) -> None:
        @self._for_each_block(step, BlockKind.FIRST_IN_DMA_GROUP)
        def _(block: Block) -> None:
            descriptor_slot = self._get_descriptor_slot(step, block)
            for gather in self.gathers:
                if gather.descriptor_buffer:
                    gather.prefetch_descriptors(block.sequence, block.inner, descriptor_slot)

    def _start_loads(self, step: Index) -> None:
        slot = lax.rem(step, STEP_SLOTS)

        def load_item(block: Block) -> None:
            for operand in self.item_loads:
                operand.start_copy(block, slot, is_store=False)

        if self.item_loads:
            self._for_each_block(step, BlockKind.FIRST_IN_ITEM)(load_item)

        @self._for_each_block(step, BlockKind.FIRST_IN_DMA_GROUP)
        def _load_dma_group(block: Block) -> None:
            for gather in self.gathers:
                if gather.descriptor_buffer:
                    descriptor_slot = self._get_descriptor_slot(step, block)
                    gather.start_copies(block.sequence, block.inner, slot, descriptor_slot)
                else:
                    gather.start_copies(block.sequence, block.inner, slot)
            for operand in self.block_loads:
                operand.start_copy(block, slot, is_store=False)

    def _compute_step(self, step: Index, flags: Index, schedule: Callable[[], Index]) -> Index:
        """Compute `step`, and return the result of `schedule`, which schedules a later one.

        The whole batch and `schedule` form one basic block. The blocks therefore hide each other's
        latencies, and the scalar instructions of `schedule` issue beside the vector ones.
        """
        slot, config = lax.rem(step, STEP_SLOTS), self.scheduler.config

        def compute_batch(body: TileFunction, is_full: bool) -> Index:
            @self._for_each_block(step, None)
            def _(block: Block) -> None:
                inner = block.inner._replace(full=is_full)
                for buffer in self._get_block_inputs():
                    buffer.unpack(inner)
                if self.epilogue:
                    is_empty = block.begin == block.end
                    accumulator = lax.select(is_empty, config.batch_size, block.accumulator)
                    body(block.sequence, block._replace(accumulator=accumulator).outer, inner)
                else:
                    body(block.sequence, inner)
                for operand in self.block_stores:
                    operand.buffer.pack(inner)
                if self._has_fused_epilogue:
                    self._run_epilogue(block)

            return schedule()

        pl.when(flags > 0)(partial(self._begin_step, step, slot))
        branches: list[Callable[[], Index]] = [schedule, partial(compute_batch, self.body, False)]
        branch_index = flags & HAS_BLOCKS
        if self.unmasked_body:
            branches.append(partial(compute_batch, self.unmasked_body, True))
            branch_index = lax.select(flags == HAS_BLOCKS, 2, branch_index)
        scheduled_flags = lax.switch(branch_index, branches)
        pl.when(flags > 0)(partial(self._start_stores, step, slot))
        return scheduled_flags

    def _begin_step(self, step: Index, slot: Index) -> None:
        for buffer in self._get_buffers():
            buffer.staging.wait(slot)
        for hbm, buffer in self.resident_loads:
            pl.when(step == 0)(buffer.make_copy(hbm).wait)
        if not (self.item_loads or self.prologue):
            return

        @self._for_each_block(step, BlockKind.FIRST_IN_ITEM)
        def _(block: Block) -> None:
            for operand in self.item_loads:
                operand.buffer.unpack(block)
            if self.prologue:
                self.prologue(block.sequence, block.outer)

    @property
    def _has_fused_epilogue(self) -> bool:
        """Whether the epilogue follows every block. A small one costs less than a branch."""
        tiles = (operand.buffer.grouped.packed_ref for operand in self.item_stores)
        word_count = sum(math.prod(tile.shape) for tile in tiles)
        return word_count // self.scheduler.config.accumulator_count <= MAX_FUSED_EPILOGUE_WORDS

    def _run_epilogue(self, block: Block) -> None:
        if self.epilogue:
            self.epilogue(block.sequence, block.outer)
        for operand in self.item_stores:
            operand.buffer.pack(block)

    def _start_stores(self, step: Index, slot: Index) -> None:
        kind = BlockKind.LAST_IN_ITEM if self.epilogue else BlockKind.FIRST_IN_DMA_GROUP

        @self._for_each_block(step, kind)
        def _(block: Block) -> None:
            if not self._has_fused_epilogue:
                self._run_epilogue(block)
            for operand in (*self.item_stores, *self.block_stores):
                operand.start_copy(block, slot, is_store=True)


def fill_unwritten_rows(
    hbm: Ref, value: float, sequence_count: int, get_rows: Callable[[Index], tuple[Span, Index]]
) -> None:
    """Write `value` to the rows of `hbm` that no sequence stores, before any of them does.

    `get_rows(sequence)` returns the sequence's positions, and the offset from those to its rows.
    If sequences overlap, work items may be dropped, so all rows are then filled.
    """

    def fill_gaps(fill_buffer: Ref, semaphore: Ref) -> None:
        def fill_before(sequence: Index, state: tuple[Index, Index]) -> tuple[Index, Index]:
            covered_end, has_overlap = state
            span, offset = get_rows(sequence)
            begin = lax.select(span.rows > 0, span.start + offset, covered_end)
            fill_rows(hbm, fill_buffer, semaphore, value, covered_end, begin)
            return begin + span.rows, has_overlap | jnp.int32(begin < covered_end)

        covered_end, has_overlap = lax.fori_loop(0, sequence_count, fill_before, (0, 0))
        begin = lax.select(has_overlap > 0, 0, covered_end)
        fill_rows(hbm, fill_buffer, semaphore, value, begin, hbm.shape[0])

    fill_buffer = pltpu.VMEM((FILL_BUFFER_ROWS, *hbm.shape[1:]), hbm.dtype)
    pl.run_scoped(fill_gaps, fill_buffer, pltpu.SemaphoreType.DMA)

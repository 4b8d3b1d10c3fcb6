"""The work-list pipeline, which computes each step while it copies in the next step's inputs."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from helion_pallas.targets.pallas.support.core_partition import partition_steps
from helion_pallas.targets.pallas.support.heads import Ref
from helion_pallas.targets.pallas.support.inner_tiles import (
    count_needed_rows,
    for_each_nonempty_tile,
)
from helion_pallas.targets.pallas.support.matrix_blocks import MatrixBlockBuffer
from helion_pallas.targets.pallas.support.row_operands import RowOperand
from helion_pallas.targets.pallas.support.steps import (
    Step,
    Steps,
    TileLoop,
    TilePairPredicate,
    select_tree,
)
from helion_pallas.targets.support.tiles import Index, Span, Tile, TilePredicate, for_each_tile

# Unrolled heads overlap matmuls with vector work. These constants limit the code size.
MAX_UNROLLED_ELEMENTS = 2**22
MAX_UNROLLED_HEADS = 8

# Takes a sequence, an outer tile and, inside the inner loop, an inner tile.
type TileFunction = Callable[..., None]


def for_each_head(head_count: int, *tiles: Tile) -> Callable[[Callable[[Index], None]], None]:
    """Return a `pl.loop` over the heads, unrolled by a factor that suits the sizes of `tiles`."""
    limit = min(MAX_UNROLLED_HEADS, MAX_UNROLLED_ELEMENTS // (tiles[0].height * tiles[-1].size))
    unroll = max((n for n in range(1, limit + 1) if head_count % n == 0), default=1)
    return pl.loop(0, head_count, unroll=unroll)


class OutputState(NamedTuple):
    """The state of one output between steps.

    Attributes:
        rows_in_flight: The row counts of `copy_out` two steps ago, and one step ago.
        written_rows: Every row before this index has been stored or filled.
    """

    rows_in_flight: tuple[Index, Index]
    written_rows: Index


class PipelineState(NamedTuple):
    """A `step` and its pipeline `slot`. `is_cache_miss` is 1 if it copies its inner block in."""

    step: Step
    slot: Index
    is_cache_miss: Index
    outputs: list[OutputState]


@dataclasses.dataclass(frozen=True)
class WorkList:
    """A kernel's functions, and the pipeline that calls them for each of `steps`.

    Attributes:
        zero_trip_body: All the work of an outer tile whose inner loop changes nothing.
        single_trip_body: All the work of an outer tile for which one inner tile is enough.
        single_trip_sizes: The sizes of that inner tile, in ascending order.
        prologue, body, epilogue: The work before, in and after the inner loop, with state in VMEM.
        unmasked_body: `body` without masks, for tiles of which `is_full_block` is true.
        cache_tags: `int32[cache slots]` in SMEM: the inner block in each slot of the inner inputs'
            head-major buffers. The cache is direct-mapped, so a sequence that fits is read once.
        matrices: The HBM ref and the buffer of each matrix that both tiles index.
    """

    steps: Steps
    zero_trip_body: TileFunction
    single_trip_body: TileFunction | None = None
    single_trip_sizes: tuple[int, ...] = ()
    prologue: TileFunction | None = None
    body: TileFunction | None = None
    unmasked_body: TileFunction | None = None
    epilogue: TileFunction | None = None
    is_full_block: TilePairPredicate | None = None
    cache_tags: Ref | None = None
    matrices: Sequence[tuple[Ref, MatrixBlockBuffer]] = ()

    def run(self) -> None:
        """Run every step on one core."""
        self.run_steps([jnp.int32(0)] * len(self.steps.outer.outputs), is_last_core=True)

    def run_on_core(self, core: Index) -> None:
        """Run the steps of `core`, which is 0 or 1."""
        steps, written_rows = partition_steps(self.steps, core)
        dataclasses.replace(self, steps=steps).run_steps(written_rows, is_last_core=core == 1)

    def run_steps(self, written_rows: Sequence[Index], is_last_core: Any) -> None:
        """Run `steps`, and fill the gaps of each output from its entry of `written_rows` on."""
        steps, zero = self.steps, jnp.int32(0)
        if (cache_tags := self.cache_tags) is not None:

            @pl.loop(0, cache_tags.shape[0])
            def _(cache_slot: Index) -> None:
                cache_tags[cache_slot] = -1

        outputs = [OutputState((zero, zero), row) for row in written_rows]
        state = PipelineState(steps.make_initial_step(), zero, zero, outputs)
        state = lax.while_loop(lambda state: steps.is_in_range(state.step), self.run_step, state)
        for operand, output in zip(steps.outer.outputs, state.outputs, strict=True):
            fill_stop = lax.select(is_last_core, operand.hbm_ref.shape[0], 0)
            operand.fill_gap(output.written_rows, fill_stop)
            operand.wait_out(output.rows_in_flight[0], state.slot)
            operand.wait_out(output.rows_in_flight[1], 1 - state.slot)

    def run_step(self, state: PipelineState) -> PipelineState:
        """Compute `state.step`, and return the state of the next step."""
        outer, step = self.steps.outer, state.step
        next_step = self.steps.advance(step)
        is_cache_miss = self.reserve_cache_slot(next_step)
        next_state = PipelineState(next_step, 1 - state.slot, is_cache_miss, [])
        self.copy_in(next_state)
        self.wait_in(state)
        for operand, output in zip(outer.outputs, state.outputs, strict=True):
            operand.wait_out(output.rows_in_flight[0], state.slot)

        @pl.loop(step.group.first, step.group.stop)
        def _(sequence: Index) -> None:
            SequenceStep(self, state, sequence).run()

        is_last = self.steps.is_last_inner_step(step)
        for operand, output in zip(outer.outputs, state.outputs, strict=True):
            rows = outer.get_dma_rows(step.group.outer, operand, step.outer_block, is_last)
            operand.copy_out(rows, state.slot)
            start, stop = select_tree(rows.rows > 0, (rows.start, rows.stop), (0, 0))
            operand.fill_gap(output.written_rows, start)
            rows_in_flight = output.rows_in_flight[1], rows.rows
            written_rows = lax.max(output.written_rows, stop)
            next_state.outputs.append(OutputState(rows_in_flight, written_rows))
        return next_state

    def get_cache_slot(self, step: Step) -> Index:
        if self.cache_tags is None:
            return 0
        return lax.rem(step.inner_block, self.cache_tags.shape[0])

    def reserve_cache_slot(self, step: Step) -> Index:
        """Tag the cache slot of `step` with its inner block, and return 1 if that is a miss."""
        if self.cache_tags is None:
            return jnp.int32(0)
        cache_slot, tag = self.get_cache_slot(step), step.group.block_tag_base + step.inner_block
        is_miss = self.cache_tags[cache_slot] != tag
        self.cache_tags[cache_slot] = tag
        return jnp.int32(is_miss)

    def has_inner_rows(self, step: Step) -> Any:
        return self.steps.inner.get_block(step.group.inner[0], step.inner_block).rows > 0

    def list_input_rows(self, state: PipelineState) -> list[tuple[RowOperand, Span]]:
        """Return each input, with the rows of it that are copied in for `state.step`."""
        step, outer, inner = state.step, self.steps.outer, self.steps.inner
        is_first, has_inner_rows = step.inner_step == 0, self.has_inner_rows(step)
        inputs = []
        for operand in outer.inputs:
            is_needed = is_first if operand.is_read_by_zero_trip else is_first & has_inner_rows
            rows = outer.get_dma_rows(step.group.outer, operand, step.outer_block, is_needed)
            inputs.append((operand, rows))
        for operand in inner.inputs:
            is_needed = state.is_cache_miss > 0
            rows = inner.get_dma_rows(step.group.inner, operand, step.inner_block, is_needed)
            inputs.append((operand, rows))
        return inputs

    def copy_in(self, state: PipelineState) -> None:
        for operand, rows in self.list_input_rows(state):
            operand.copy_in(rows, state.slot)
        if not self.matrices:
            return
        steps, step = self.steps, state.step

        @pl.when(self.has_inner_rows(step))
        def _() -> None:
            _, outer_span, _ = steps.get_first_spans(step.group)
            # Both loops start at 0, but the second core may start at a later outer block.
            row = steps.outer.get_block(outer_span, step.outer_block).start
            column = step.inner_block * steps.inner.dma_block_size
            for hbm_ref, buffer in self.matrices:
                buffer.copy_in(hbm_ref, row, column, state.slot)

    def wait_in(self, state: PipelineState) -> None:
        for operand, rows in self.list_input_rows(state):
            operand.wait_in(rows.rows, state.slot)
        for _, buffer in self.matrices:
            pl.when(self.has_inner_rows(state.step))(partial(buffer.wait_in, state.slot))


class SequenceStep:
    """One sequence's part of a step. The sequences of a group share DMAs, but never a tile."""

    def __init__(self, work_list: WorkList, state: PipelineState, sequence: Index) -> None:
        self.work_list, self.state, self.sequence = work_list, state, sequence
        self.outer, self.inner = work_list.steps.outer, work_list.steps.inner
        outer_span, self.inner_span = work_list.steps.get_spans(sequence)
        self.outer_rows = self.outer.get_block(outer_span, state.step.outer_block)
        self.inner_rows = self.inner.get_block(self.inner_span, state.step.inner_block)
        self.inner_offset = work_list.get_cache_slot(state.step) * self.inner.dma_block_size

    def run(self) -> None:
        outer, inner, work_list = self.outer, self.inner, self.work_list
        if work_list.body is None:
            self.for_each_outer_tile(outer.tile_sizes, True, self.run_zero_trip)
            return
        missed_rows = lax.select(self.state.is_cache_miss > 0, self.inner_rows.rows, 0)
        for_each_tile(
            Span(self.inner_rows.start, missed_rows),
            self.inner_offset,
            (inner.relayout_size,),
            lambda tile, _: self.relayout(inner, inner.inputs, tile),
            None,
        )
        is_short = self.inner_rows.rows == 0
        tile_sizes: tuple[int, ...] = (outer.relayout_size,)
        run_tile = self.run_zero_trip
        if work_list.single_trip_sizes:
            is_short |= self.inner_span.rows <= work_list.single_trip_sizes[-1]
            tile_sizes, run_tile = outer.tile_sizes, self.run_single_trip
        run_without_state = partial(self.for_each_outer_tile, tile_sizes, True, run_tile)
        lax.cond(is_short, run_without_state, self.run_with_state)

    def run_with_state(self) -> None:
        work_list, outer, step = self.work_list, self.outer, self.state.step
        small_tiles = (outer.relayout_size,)
        run_prologue = partial(self.run_function, work_list.prologue, outer.inputs, ())
        run_epilogue = partial(self.run_function, work_list.epilogue, (), outer.outputs)
        is_last = work_list.steps.is_last_inner_step(step)
        self.for_each_outer_tile(small_tiles, step.inner_step == 0, run_prologue)
        self.for_each_outer_tile(outer.tile_sizes, True, self.run_inner_loop)
        self.for_each_outer_tile(small_tiles, is_last, run_epilogue)

    def run_inner_loop(self, outer_tile: Tile) -> None:
        work_list = self.work_list

        def run_body(inner_tile: Tile) -> None:
            body = work_list.unmasked_body if inner_tile.full else work_list.body
            self.run_function(body, (), (), outer_tile, inner_tile)

        for_each_nonempty_tile(
            self.inner_rows,
            self.inner_offset,
            self.inner.tile_sizes,
            run_body,
            self.bind_predicate(work_list.steps.is_nonempty_block, outer_tile),
            self.bind_predicate(work_list.is_full_block, outer_tile),
        )

    def run_zero_trip(self, outer_tile: Tile) -> None:
        inputs = [operand for operand in self.outer.inputs if operand.is_read_by_zero_trip]
        self.run_function(self.work_list.zero_trip_body, inputs, self.outer.outputs, outer_tile)

    def run_single_trip(self, outer_tile: Tile) -> None:
        """Run the smallest inner tile that covers the range, fused with its relayouts."""
        work_list, outer = self.work_list, self.outer
        is_nonempty = self.bind_predicate(work_list.steps.is_nonempty_block, outer_tile)
        row_count = count_needed_rows(self.inner_rows, self.inner.tile_sizes[-1], is_nonempty)
        run_body = partial(
            self.run_function, work_list.single_trip_body, outer.inputs, outer.outputs, outer_tile
        )
        branches = [partial(self.run_zero_trip, outer_tile)]
        choice: Index = 0
        previous_size = 0
        for size in work_list.single_trip_sizes:
            choice = lax.select(row_count > previous_size, len(branches), choice)
            branches.append(partial(self._call_with_inner_tile, run_body, size))
            previous_size = size
        lax.switch(choice, branches)

    def _call_with_inner_tile(self, function: Callable[[Tile], None], size: int) -> None:
        function(Tile.from_span(self.inner_rows, 0, size, self.inner_offset))

    def run_function(
        self,
        function: TileFunction | None,
        inputs: Sequence[RowOperand],
        outputs: Sequence[RowOperand],
        outer_tile: Tile,
        *inner_tile: Tile,
    ) -> None:
        """Call `function`, after the relayout of `inputs` and before that of `outputs`."""
        assert function is not None
        self.relayout(self.outer, inputs, outer_tile)
        function(self.sequence, outer_tile, *inner_tile)
        self.relayout(self.outer, outputs, outer_tile, merge=True)

    def relayout(
        self, loop: TileLoop, operands: Sequence[RowOperand], tile: Tile, merge: bool = False
    ) -> None:
        """Copy `tile` of each of `operands` out of its pipeline slot or, if `merge`, into it."""
        step = self.state.step
        extents, block_index = step.group.outer, step.outer_block
        if loop is self.inner:
            extents, block_index = step.group.inner, step.inner_block
        for operand in operands:
            slot_start = loop.get_extent(extents, operand).start + block_index * loop.dma_block_size
            row = tile.begin + operand.get_offset(self.sequence) - slot_start
            operand.buffers.relayout(self.state.slot, row, tile, merge)

    def for_each_outer_tile(
        self, tile_sizes: tuple[int, ...], condition: Any, body: Callable[[Tile], None]
    ) -> None:
        """Call `body` on tiles that cover the outer rows, if `condition` is true."""
        rows = self.outer_rows
        if condition is not True:
            rows = Span(rows.start, lax.select(condition, rows.rows, 0))
        for_each_tile(rows, 0, tile_sizes, lambda tile, _: body(tile), None)

    def bind_predicate(
        self, predicate: TilePairPredicate | None, outer_tile: Tile
    ) -> TilePredicate | None:
        if predicate is None:
            return None
        return partial(predicate, self.sequence, outer_tile)

"""The work items of a paged kernel, and the scheduler that divides them into steps.

A *work item* is one outer tile, with the range of inner positions that its mask leaves. A *block*
is at most `block_size` of those positions. Each step computes a *batch* of `batch_size` blocks.
Records in SMEM have one int32 array for each field, so a field's address is the record's index.
"""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from helion_pallas.targets.pallas.support.heads import STATIC, Ref
from helion_pallas.targets.pallas.support.steps import TilePairPredicate
from helion_pallas.targets.support.tiles import (
    Index,
    Span,
    Tile,
    count_blocks,
    count_empty_blocks,
)

NULL_ITEM = 0  # The index of an empty work item, which ends every list and links to itself.
SCHEDULED_STEPS = 8  # The steps in the ring buffer: a power of two above the pipeline's depth.
# The bits of a step's flags.
HAS_BLOCKS = 1
NEEDS_MASK = 2


class BlockConfig(NamedTuple):
    """The static sizes for the work items whose outer tile has at most `tile_size` positions."""

    tile_size: int
    group_size: int  # The query heads that share a tile. Each has a row for every position.
    block_size: int
    batch_size: int

    @property
    def accumulator_rows(self) -> int:
        return pl.cdiv(self.tile_size * self.group_size, 8) * 8

    @property
    def accumulator_count(self) -> int:
        """A work item holds an accumulator until its last block. Empty blocks use the last one."""
        return self.batch_size + 1


class WorkItems(NamedTuple):
    """One linked list of work items for each outer tile size, in int32 `[entry_count]` arrays.

    Entry 0 is `NULL_ITEM`, and entry `1 + i` is the head of list `i`. Work items follow those.
    """

    sequence: Ref
    outer_begin: Ref
    outer_end: Ref
    inner_begin: Ref
    inner_end: Ref
    next_item: Ref

    @staticmethod
    def allocate(entry_count: int) -> WorkItems:
        return WorkItems(*(pltpu.SMEM((entry_count,), jnp.int32) for _ in WorkItems._fields))

    def get_first_item(self, list_index: int) -> Index:
        return self.next_item[1 + list_index]

    def store_item(self, item: Index, sequence: Index, outer: Tile, inner: Span) -> None:
        self.sequence[item], self.next_item[item] = sequence, NULL_ITEM
        self.outer_begin[item], self.outer_end[item] = outer.begin, outer.end
        self.inner_begin[item], self.inner_end[item] = inner.start, inner.stop

    def build_lists(
        self,
        sequence_count: int,
        get_spans: Callable[[Index], tuple[Span, Span]],
        tile_sizes: Sequence[int],
        is_nonempty_block: TilePairPredicate | None = None,
        alignment: int = 1,
    ) -> None:
        """Append each outer tile to the list of the smallest of `tile_sizes` that holds it.

        `get_spans` returns a sequence's outer and inner positions. `tile_sizes` is ascending. Tiles
        that exceed the capacity are dropped, which requires sequences that overlap.
        """
        heads = [jnp.int32(1 + i) for i in range(len(tile_sizes))]
        for entry in (NULL_ITEM, *heads):
            self.store_item(entry, 0, Tile(0, 0, 0, 0), Span(0, 0))

        def add_sequence(sequence: Index, state: tuple[Index, list[Index]]) -> Any:
            first_item, tails = state
            outer, inner = get_spans(sequence)

            def add_tile(item: Index, tails: list[Index]) -> list[Index]:
                tile = Tile.from_span(outer, (item - first_item) * tile_sizes[-1], tile_sizes[-1])
                unmasked = inner
                if is_nonempty_block:
                    is_nonempty = partial(is_nonempty_block, sequence, tile)
                    unmasked = trim_masked_rows(inner, is_nonempty, alignment)
                self.store_item(item, sequence, tile, unmasked)
                exceeded = [jnp.int32(tile.end - tile.begin > size) for size in tile_sizes[:-1]]
                list_index = sum(exceeded, jnp.int32(0))
                self.next_item[lax.select_n(list_index, *tails)] = item
                return [lax.select(list_index == i, item, tail) for i, tail in enumerate(tails)]

            tile_count = count_blocks(outer.rows, tile_sizes[-1])
            end_item = lax.min(first_item + tile_count, self.sequence.shape[0])
            return end_item, lax.fori_loop(first_item, end_item, add_tile, tails)

        lax.fori_loop(0, sequence_count, add_sequence, (heads[-1] + 1, heads))


def trim_masked_rows(span: Span, is_nonempty: Callable[[Tile], Any], alignment: int) -> Span:
    """Return `span` without the masked rows at its ends. Its start moves by `alignment` rows."""

    def is_mirror_nonempty(tile: Tile) -> Any:
        pivot = span.start + span.stop
        return is_nonempty(tile._replace(begin=pivot - tile.end, end=pivot - tile.begin))

    def count_leading_masked_rows(predicate: Callable[[Tile], Any]) -> Index:
        bisect = partial(count_empty_blocks, span, 1, predicate)
        return lax.cond(predicate(Tile.from_span(span, 0, 1)), lambda: 0, bisect)

    leading, trailing = map(count_leading_masked_rows, (is_nonempty, is_mirror_nonempty))
    is_empty = leading + trailing >= span.rows
    leading -= lax.rem(leading, alignment)
    return Span(span.start + leading, lax.select(is_empty, 0, span.rows - leading - trailing))


class BlockKind(enum.IntEnum):
    """The blocks of a step that need more than the loop body. Each kind is listed in SMEM."""

    FIRST_IN_ITEM = 0
    FIRST_IN_DMA_GROUP = 1  # A DMA group is a step's consecutive blocks of one work item.
    LAST_IN_ITEM = 2


class Block(NamedTuple):
    """Positions `begin` to `end` of work item `item`. The range may be empty."""

    items: WorkItems
    config: BlockConfig
    item: Index
    begin: Index
    end: Index
    batch_index: Index
    accumulator: Index

    @property
    def sequence(self) -> Index:
        return self.items.sequence[self.item]

    @property
    def outer(self) -> Tile:
        tile_size, group_size, *_ = self.config
        # The rows of a tile must keep whole registers together, by position or else by head.
        by_head = tile_size > 1 and group_size % 8 != 0
        bounds = self.items.outer_begin[self.item], self.items.outer_end[self.item]
        offset = self.accumulator * self.config.accumulator_rows
        return Tile(*bounds, offset, tile_size, False, group_size, by_head, self.accumulator)

    @property
    def inner(self) -> Tile:
        size = self.config.block_size
        return Tile(
            self.begin, self.end, self.batch_index * size, size, accumulator_slot=self.accumulator
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BlockScheduler:
    """Assigns blocks to batch indices. A cursor finishes a work item, then takes the next one.

    The *batched* scheduler has a cursor for each batch index. The *stacked* one has a single cursor
    for the whole batch, so one long work item fills it.
    """

    # `[SCHEDULED_STEPS * batch_size]`: each block's work item, positions and accumulator.
    block_item: Ref
    block_begin: Ref
    block_end: Ref
    block_accumulator: Ref
    dma_group_end: Ref  # For a block that is `FIRST_IN_DMA_GROUP`: the group's end position.
    listed_blocks: list[Ref]  # For each `BlockKind`: the batch indices of those blocks in a step.
    list_ends: list[Ref]  # For each `BlockKind`: `[SCHEDULED_STEPS]` indices into `listed_blocks`.
    # `[batch_size]`: each cursor's work item or `NULL_ITEM`, next position and accumulator.
    cursor_item: Ref
    cursor_position: Ref
    cursor_accumulator: Ref
    unassigned_item: Ref  # `[1]`: the first work item that no cursor has taken.
    config: BlockConfig = dataclasses.field(metadata=STATIC)
    is_stacked: bool = dataclasses.field(metadata=STATIC)

    @staticmethod
    def allocate(config: BlockConfig, is_stacked: bool) -> BlockScheduler:
        blocks, steps, cursors, scalar = (
            pltpu.SMEM((size,), jnp.int32)
            for size in (SCHEDULED_STEPS * config.batch_size, SCHEDULED_STEPS, config.batch_size, 1)
        )
        lists = [blocks] * len(BlockKind), [steps] * len(BlockKind)
        arrays: list[Ref] = [*[blocks] * 5, *lists, *[cursors] * 3, scalar]
        return BlockScheduler(*arrays, config=config, is_stacked=is_stacked)  # type: ignore[misc]

    def reset(self, first_item: Index) -> None:
        self.unassigned_item[0] = first_item

        @pl.loop(0, 1 if self.is_stacked else self.config.batch_size)
        def _(cursor: Index) -> None:
            self.cursor_item[cursor], self.cursor_position[cursor] = NULL_ITEM, 0
            self.cursor_accumulator[cursor] = cursor

    def _get_first_record(self, step: Index) -> Index:
        return (step & SCHEDULED_STEPS - 1) * self.config.batch_size

    def for_each_block(
        self, items: WorkItems, step: Index, kind: BlockKind | None, visit: Callable[[Block], None]
    ) -> None:
        """Call `visit` on the blocks of `step` of one `kind`, or on all, unrolled, if it is None.

        The positions of a `FIRST_IN_DMA_GROUP` block are those of its whole group.
        """
        first_record = self._get_first_record(step)
        ends = self.dma_group_end if kind is BlockKind.FIRST_IN_DMA_GROUP else self.block_end

        def visit_block(batch_index: Index) -> None:
            record = first_record + batch_index
            item, accumulator = self.block_item[record], self.block_accumulator[record]
            bounds = self.block_begin[record], ends[record]
            visit(Block(items, self.config, item, *bounds, batch_index, accumulator))

        if kind is None:
            pl.loop(0, self.config.batch_size, unroll=True)(visit_block)
        else:
            list_end = self.list_ends[kind][step & SCHEDULED_STEPS - 1]
            pl.loop(first_record, list_end)(lambda i: visit_block(self.listed_blocks[kind][i]))

    def schedule_step(
        self, items: WorkItems, step: Index, is_full: Callable[[Block], Any]
    ) -> Index:
        """Choose the blocks of `step` without a branch, and return its flags, or 0 if idle."""
        first_record, batch_size = self._get_first_record(step), self.config.batch_size

        def schedule_block(batch_index: Index, state: Any) -> Any:
            unassigned_item, are_all_full, dma_group_record, list_ends = state
            cursor, record = 0 if self.is_stacked else batch_index, first_record + batch_index
            item, accumulator = self.cursor_item[cursor], self.cursor_accumulator[cursor]
            is_first = item == NULL_ITEM
            item = lax.select(is_first, unassigned_item, item)
            unassigned_item = lax.select(is_first, items.next_item[item], unassigned_item)
            begin = lax.select(is_first, items.inner_begin[item], self.cursor_position[cursor])
            item_end = items.inner_end[item]
            end = lax.min(begin + self.config.block_size, item_end)
            is_last = end == item_end
            self.cursor_item[cursor] = lax.select(is_last, NULL_ITEM, item)
            self.cursor_position[cursor] = end
            self.block_item[record], self.block_accumulator[record] = item, accumulator
            self.block_begin[record], self.block_end[record] = begin, end

            starts_dma_group = begin < end
            if self.is_stacked:
                self.cursor_accumulator[0] = lax.rem(accumulator + jnp.int32(is_last), batch_size)
                is_boundary = is_first | (batch_index == 0)
                starts_dma_group &= is_boundary
                record = lax.select(is_boundary, record, dma_group_record)
            self.dma_group_end[record] = end

            # Every list gets the block, but keeps it only if the list's end then moves past it.
            for listed_blocks, list_end in zip(self.listed_blocks, list_ends, strict=True):
                listed_blocks[list_end] = batch_index
            exists = item != NULL_ITEM
            kinds = exists & is_first, starts_dma_group, exists & is_last
            list_ends = [
                x + jnp.int32(is_kind) for x, is_kind in zip(list_ends, kinds, strict=True)
            ]
            block = Block(items, self.config, item, begin, end, batch_index, accumulator)
            return unassigned_item, are_all_full & jnp.int32(is_full(block)), record, list_ends

        initial = (
            self.unassigned_item[0],
            jnp.int32(1),
            first_record,
            [first_record] * len(BlockKind),
        )
        final = lax.fori_loop(0, batch_size, schedule_block, initial, unroll=True)
        self.unassigned_item[0], are_all_full, _, list_ends = final
        for ends_by_step, list_end in zip(self.list_ends, list_ends, strict=True):
            ends_by_step[step & SCHEDULED_STEPS - 1] = list_end
        # A block that is not in a DMA group belongs to an empty work item, and so is its first.
        is_idle = lax.max(*list_ends[:2]) == first_record
        return lax.select(is_idle, 0, lax.select(are_all_full > 0, 0, NEEDS_MASK) | HAS_BLOCKS)

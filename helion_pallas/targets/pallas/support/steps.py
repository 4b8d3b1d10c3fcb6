"""The steps of a pipeline: one flat list over (sequence group, outer block, inner block).

No table holds the list. A few scalar operations derive each step from the previous one, so SMEM
does not limit its length.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from helion_pallas.targets.pallas.support.row_operands import RowOperand, get_zero_offset
from helion_pallas.targets.support.tiles import (
    Index,
    Span,
    Tile,
    count_blocks,
    count_empty_blocks,
)

# Takes a sequence, an outer tile and an inner tile, and returns a boolean scalar.
type TilePairPredicate = Callable[[Index, Tile, Tile], Any]
# Rows of HBM: one span for each of a loop's `offset_functions`.
type Extents = tuple[Span, ...]


def select_tree[T](condition: Any, if_true: T, if_false: T) -> T:
    """Return `lax.select` of each pair of leaves of two pytrees of scalars."""
    return jax.tree.map(lambda a, b: lax.select(condition, a, b), if_true, if_false)


@dataclasses.dataclass(frozen=True)
class TileLoop:
    """An `hl.tile` loop, with the operands that it indexes.

    Attributes:
        get_bounds: Returns the loop's begin and end for a sequence.
        dma_block_size: The maximum rows of one DMA.
        tile_sizes: The row counts of compute tiles, in descending order.
        relayout_size: The rows of one relayout outside a compute tile.
    """

    get_bounds: Callable[[Index], tuple[Index, Index]]
    dma_block_size: int
    tile_sizes: tuple[int, ...]
    relayout_size: int
    inputs: Sequence[RowOperand] = ()
    outputs: Sequence[RowOperand] = ()

    @functools.cached_property
    def offset_functions(self) -> list[Callable[[Index], Index]]:
        """The distinct `get_offset` functions of the operands. There is at least one."""
        functions = [operand.get_offset for operand in (*self.inputs, *self.outputs)]
        return list(dict.fromkeys(functions)) or [get_zero_offset]

    def get_span(self, sequence: Index) -> Span:
        """Return the loop's range in `sequence`, clamped so that no access leaves its array."""
        begin, end = map(jnp.int32, self.get_bounds(sequence))
        limits = [(x.get_offset, x.hbm_ref.shape[0]) for x in (*self.inputs, *self.outputs)]
        for get_offset, row_count in dict.fromkeys(limits):
            first = -get_offset(sequence)
            begin, end = lax.max(begin, first), lax.min(end, first + row_count)
        return Span(begin, lax.select(begin < end, end - begin, 0))

    def get_block(self, span: Span, block_index: Index) -> Span:
        """Return the rows of `span` in DMA block `block_index`, which are none past its end."""
        offset = block_index * self.dma_block_size
        return Span(span.start + offset, lax.clamp(0, span.rows - offset, self.dma_block_size))

    def count_dma_blocks(self, extents: Extents) -> Index:
        """Return the number of DMA blocks that cover `extents`, which is at least 1."""
        return lax.max(count_blocks(extents[0].rows, self.dma_block_size), 1)

    def extend(self, extents: Extents, span: Span, sequence: Index) -> tuple[Extents, Any]:
        """Return `extents` extended by `span` of `sequence`, and whether one DMA can move each.

        That requires each extent to be contiguous, and to fit in one DMA block.
        """
        new_extents, is_exact = [], True
        has_no_rows = span.rows == 0
        for get_offset, extent in zip(self.offset_functions, extents, strict=True):
            start = span.start + get_offset(sequence)
            is_first, stop = extent.rows == 0, extent.stop
            if any(output.get_offset is get_offset for output in self.outputs):
                is_contiguous = start == stop
            else:  # Inputs may overlap.
                is_contiguous = (extent.start <= start) & (start <= stop)
            union = Span(extent.start, lax.max(extent.rows, start + span.rows - extent.start))
            union = select_tree(is_first, Span(start, span.rows), union)
            union = select_tree(has_no_rows, extent, union)
            is_exact &= is_contiguous | is_first | has_no_rows
            is_exact &= union.rows <= self.dma_block_size
            new_extents.append(union)
        return tuple(new_extents), is_exact

    def get_extent(self, extents: Extents, operand: RowOperand) -> Span:
        return extents[self.offset_functions.index(operand.get_offset)]

    def get_dma_rows(
        self, extents: Extents, operand: RowOperand, block_index: Index, is_needed: Any
    ) -> Span:
        """Return the HBM rows of `operand` in block `block_index`, or none unless `is_needed`."""
        block = self.get_block(self.get_extent(extents, operand), block_index)
        return Span(block.start, lax.select(is_needed, block.rows, 0))


class SequenceGroup(NamedTuple):
    """Sequences `first` to `stop`: one of any length, or several that share one DMA block.

    `block_tag_base` plus the index of an inner block identifies that block among all groups.
    """

    first: Index
    stop: Index
    outer: Extents
    inner: Extents
    block_tag_base: Index


class Step(NamedTuple):
    """One outer and one inner DMA block of `group`. Each other field is an int32 scalar.

    Attributes:
        inner_step: The number of earlier steps of this outer block.
        next_inner_block: The next inner block that is not skipped.
    """

    group: SequenceGroup
    outer_block: Index
    inner_block: Index
    inner_step: Index
    next_inner_block: Index


@dataclasses.dataclass(frozen=True)
class Steps:
    """The steps of sequences `first_sequence` to `stop_sequence`.

    Where `is_nonempty_block` is false, the inner loop changes nothing, and is skipped.
    """

    stop_sequence: Index
    outer: TileLoop
    inner: TileLoop = TileLoop(lambda sequence: (0, 0), 1, (), 1)
    is_nonempty_block: TilePairPredicate | None = None
    first_sequence: Index = 0

    def make_initial_step(self) -> Step:
        """Return an empty step, from which `advance` gives the first."""
        zero = jnp.int32(0)
        group = self._make_empty_group(jnp.int32(self.first_sequence), zero)
        return Step(group, zero, zero, zero, zero + 1)

    def is_in_range(self, step: Step) -> Any:
        return step.group.first < self.stop_sequence

    def is_last_inner_step(self, step: Step) -> Any:
        return step.next_inner_block >= self.inner.count_dma_blocks(step.group.inner)

    def get_spans(self, sequence: Index) -> tuple[Span, Span]:
        """Return the outer and the inner range. The inner is empty if the outer is."""
        outer, inner = self.outer.get_span(sequence), self.inner.get_span(sequence)
        return outer, Span(inner.start, lax.select(outer.rows > 0, inner.rows, 0))

    def get_first_spans(self, group: SequenceGroup) -> tuple[Index, Span, Span]:
        """Return the first sequence of `group`, clamped to a valid index, and its ranges."""
        sequence = lax.min(group.first, self.stop_sequence - 1)
        return sequence, *self.get_spans(sequence)

    def advance(self, step: Step) -> Step:
        """Return the step after `step`."""
        is_new_block = self.is_last_inner_step(step)
        is_last_block = step.outer_block + 1 == self.outer.count_dma_blocks(step.group.outer)
        is_new_group = is_new_block & is_last_block
        group = self._advance_group(step.group, is_new_group)
        outer_block = lax.select(is_new_group, 0, step.outer_block + jnp.int32(is_new_block))
        skip_empty_blocks = self._make_block_skipper(group, outer_block)
        inner_block = skip_empty_blocks(lax.select(is_new_block, 0, step.next_inner_block))
        inner_step = lax.select(is_new_block, 0, step.inner_step + 1)
        return Step(group, outer_block, inner_block, inner_step, skip_empty_blocks(inner_block + 1))

    def _make_empty_group(self, first: Index, block_tag_base: Index) -> SequenceGroup:
        empty = Span(jnp.int32(0), jnp.int32(0))
        outer = (empty,) * len(self.outer.offset_functions)
        inner = (empty,) * len(self.inner.offset_functions)
        return SequenceGroup(first, first, outer, inner, block_tag_base)

    def _advance_group(self, previous: SequenceGroup, is_new_group: Any) -> SequenceGroup:
        """Return the longest group after `previous` if `is_new_group`, and otherwise `previous`."""

        def can_grow(state: tuple[SequenceGroup, Index]) -> Any:
            group, is_open = state
            return (is_open > 0) & (group.stop < self.stop_sequence)

        def add_sequence(state: tuple[SequenceGroup, Index]) -> tuple[SequenceGroup, Index]:
            group, _ = state
            sequence = group.stop
            outer_span, inner_span = self.get_spans(sequence)
            outer, outer_fits = self.outer.extend(group.outer, outer_span, sequence)
            inner, inner_fits = self.inner.extend(group.inner, inner_span, sequence)
            is_empty = group.outer[0].rows == 0
            first = lax.select(is_empty, sequence, group.first)
            is_added = is_empty | (outer_fits & inner_fits)
            extended = SequenceGroup(first, sequence + 1, outer, inner, group.block_tag_base)
            return select_tree(is_added, extended, group), jnp.int32(is_added)

        tag_base = previous.block_tag_base + self.inner.count_dma_blocks(previous.inner) + 1
        group = select_tree(is_new_group, self._make_empty_group(previous.stop, tag_base), previous)
        return lax.while_loop(can_grow, add_sequence, (group, jnp.int32(is_new_group)))[0]

    def _make_block_skipper(
        self, group: SequenceGroup, outer_block: Index
    ) -> Callable[[Index], Index]:
        """Return a function from an inner block's index to the first nonempty block from there."""
        if self.is_nonempty_block is None:
            return lambda block_index: block_index
        sequence, outer, inner = self.get_first_spans(group)
        outer_size, inner_size = self.outer.dma_block_size, self.inner.dma_block_size
        outer_tile = Tile.from_span(outer, outer_block * outer_size, outer_size)
        is_nonempty = functools.partial(self.is_nonempty_block, sequence, outer_tile)

        def skip_empty_blocks(block_index: Index) -> Index:
            offset = block_index * inner_size
            # A group of several sequences has one block, which is never skipped.
            row_count = lax.select(group.stop - group.first == 1, inner.rows - offset, 0)
            remaining = Span(inner.start + offset, row_count)
            return block_index + count_empty_blocks(remaining, inner_size, is_nonempty)

        return skip_empty_blocks

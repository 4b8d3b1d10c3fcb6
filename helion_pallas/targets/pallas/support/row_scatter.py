"""A scatter of whole rows by DMAs from HBM to HBM, such as the update of a KV cache."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from helion_pallas.targets.pallas.support.heads import Ref
from helion_pallas.targets.support.tiles import Index, Span


def load_table_element(table: Ref, shape: tuple[int, ...], *index: Index) -> Index:
    """Return element `index` of the flattened `table` of `shape`, or 0 if it is out of bounds."""
    flat_index, is_in_bounds = 0, True
    for position, size in zip(index, shape, strict=True):
        flat_index = flat_index * size + position
        is_in_bounds &= (position >= 0) & (position < size)
    return jnp.where(is_in_bounds, table[lax.select(is_in_bounds, flat_index, 0)], 0)


def scatter_rows(
    source: Ref,
    target: Ref,
    semaphore: Ref,
    sequence_count: int,
    get_rows: Callable[[Index], tuple[Span, Index, Index]],
    get_destination: Callable[[Index, Index], Index],
    page_size: int,
) -> None:
    """Copy rows of `source` to `target` with one DMA for each page, and drop those out of bounds.

    `get_rows(sequence)` returns the sequence's positions, the offset from a position to its row of
    `source`, and the offset to its position in the pages. `get_destination(sequence, position)`
    returns a row of `target`, and is contiguous within a page of `page_size` rows.
    """

    def copy_sequence(sequence: Index, pending_rows: Index) -> Index:
        span, source_offset, page_offset = get_rows(sequence)

        def copy_page(state: tuple[Index, Index]) -> tuple[Index, Index]:
            position, pending_rows = state
            row_count: Index = 1
            if page_size > 1:
                rows_left_in_page = page_size - (position + page_offset) % page_size
                row_count = lax.min(rows_left_in_page, span.stop - position)
            destination = get_destination(sequence, position)
            begin = lax.max(destination, 0)
            end = lax.min(destination, target.shape[0] - row_count) + row_count

            @pl.when(begin < end)
            def _() -> None:
                rows = source.at[pl.ds(position + source_offset + begin - destination, end - begin)]
                pltpu.make_async_copy(rows, target.at[pl.ds(begin, end - begin)], semaphore).start()

            return position + row_count, pending_rows + lax.max(end, begin) - begin

        initial = span.start, pending_rows
        return lax.while_loop(lambda state: state[0] < span.stop, copy_page, initial)[1]

    def wait_for_rows(pending_rows: Index) -> Index:
        """Wait for the pending rows, which exceed those of `source` only if sequences overlap."""
        row_count = lax.min(pending_rows, source.shape[0])
        rows = source.at[pl.ds(0, row_count)]
        pltpu.make_async_copy(rows, rows, semaphore).wait()
        return pending_rows - row_count

    pending_rows = lax.fori_loop(0, sequence_count, copy_sequence, 0)
    lax.while_loop(lambda row_count: row_count > 0, wait_for_rows, pending_rows)

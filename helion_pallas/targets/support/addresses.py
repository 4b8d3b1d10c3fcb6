"""Index arithmetic on loop bounds, tables and the destinations of a row scatter."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from helion_pallas.targets.support.tiles import Index, Span


def clamp_span(begin: Index, end: Index, *arrays: tuple[Index, int]) -> Span:
    """Return the positions from `begin` to `end` for which `position + offset` is in bounds.

    `arrays` holds the `(offset, row_count)` of each array that the loop indexes.
    """
    begin, end = jnp.int32(begin), jnp.int32(end)
    for offset, row_count in arrays:
        begin, end = lax.max(begin, -offset), lax.min(end, row_count - offset)
    return Span(begin, lax.select(begin < end, end - begin, 0))


def load_element(table: Array, *index: Index) -> Array:
    """Return `table[index]`, or 0 if `index` is negative or out of bounds."""
    return jnp.asarray(table).at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def compute_segment_ids(starts: Array, lengths: Array, size: int) -> tuple[Array, Array]:
    """Return `(segment_ids, is_covered)`, both `[size]`, for segments of int32 `[segments]` bounds.

    A row's segment is the nonempty one that starts nearest before it. `is_covered` is whether that
    segment extends to the row.
    """
    segments, rows = lax.iota(jnp.int32, len(starts)), lax.iota(jnp.int32, size)
    nonempty_starts = jnp.where(lengths > 0, starts, size)
    segment_by_start = jnp.full(size, -1).at[nonempty_starts].max(segments, mode="drop")
    nearest_starts = lax.cummax(jnp.where(segment_by_start >= 0, rows, 0))
    segment_ids = segment_by_start[nearest_starts]
    return segment_ids.clip(0), (segment_ids >= 0) & (rows - nearest_starts < lengths[segment_ids])


def compute_slot_mapping(
    sequence_count: int,
    row_count: int,
    get_rows: Callable[[Index], tuple[Span, Index]],
    get_destination: Callable[[Index, Index], Index],
) -> Array:
    """Return the int32 `[row_count]` destinations of a scatter, with -1 for a row of no sequence.

    `get_rows(sequence)` returns the sequence's positions, and the offset from a position to its
    source row. `get_destination` takes a sequence and a position.
    """
    spans, offsets = jax.vmap(get_rows)(lax.iota(jnp.int32, sequence_count))
    sequences, is_covered = compute_segment_ids(spans.start + offsets, spans.rows, row_count)
    positions = lax.iota(jnp.int32, row_count) - offsets[sequences]
    return jnp.where(is_covered, jax.vmap(get_destination)(sequences, positions), -1)

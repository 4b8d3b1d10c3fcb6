"""The ranges that the loops of an attention nest index, and checks that they are contiguous."""

import numpy as np

from helion_pallas.errors import NotPipelinable
from helion_pallas.ir import build
from helion_pallas.ir.gathers import get_gathered_axes, is_scatter
from helion_pallas.ir.graph import find_accesses
from helion_pallas.ir.indices import (
    build_grid_points,
    evaluate_scalar,
    get_grid_ranges,
    get_static_range,
    match_page_index,
    match_static_slice,
    match_tile_offset,
)
from helion_pallas.ir.nest import AttentionLoopNest, get_trip_count
from helion_pallas.ir.nodes import Access, Loop, Store, Value
from helion_pallas.transforms.lower_scatters import match_row_copy

MAX_PAGED_POSITION = 2**30  # Sums of the positions in a page table must fit int32.


def require_sliceable(nest: AttentionLoopNest) -> None:
    """Raise `NotPipelinable` unless each index in `nest` is a scalar or a contiguous range.

    Each access may also have one gathered axis. Stores must be disjoint.
    """
    for access in find_accesses([nest.sequences]):
        gathered = get_gathered_axes(access)[:1]
        for axis, index in enumerate(access.index):
            size = access.buffer.type.static_shape[axis]
            if rows := match_page_index(index):
                is_range = rows[1].free <= {nest.sequences.index}
            elif axis in gathered:
                is_range = True
            else:
                span = match_static_slice(index)
                is_range = span is not None and span.start >= 0 and span.stop <= size
            if index.shape and not is_range:
                raise _build_range_error(access)
    for store in nest.stores:
        _require_disjoint_store(store, nest)
        if any(map(is_scatter, nest.stores)):
            match_row_copy(store, nest)


def _build_range_error(access: Access) -> NotPipelinable:
    return NotPipelinable(
        f"The part of `{access.buffer.name}` taken along each axis must be one contiguous range: "
        "a position, a tile's rows, or a slice with no step. One axis may be gathered.",
        access.location,
        "Index with a number, `:`, a tile, or `tile.index + shift` for a shift that is fixed for "
        "the sequence.",
    )


def _require_disjoint_store(store: Store, nest: AttentionLoopNest) -> None:
    name = store.buffer.name
    if store.value.shape.count(nest.outer.index) != 1:
        raise NotPipelinable(
            f"This store must have `{nest.outer.index.name}` on exactly one axis of `{name}`, or "
            "the result would depend on the block size.",
            store.location,
            f"Write `{name}[{nest.outer.index.name}, ...]`.",
        )
    ranges, shape = get_grid_ranges([nest.sequences]), store.buffer.type.static_shape
    for axis, (index, size) in enumerate(zip(store.index, shape, strict=True)):
        if index.shape:
            continue
        positions = evaluate_scalar(index, build_grid_points([index], ranges))
        if positions is None or not np.isin(positions, np.arange(size)).all():
            raise NotPipelinable(
                f"This store can index outside axis {axis} of `{name}`, which has size {size}.",
                store.location,
                "Compute the position from `hl.grid` indices alone, and keep it in range.",
            )


def list_indexed_axes(loop: Loop) -> list[tuple[Value, int]]:
    """Return the offset and the length, in positions, of each array axis that `loop` indexes."""
    ranges = (
        (rows[1], min(size * rows[2], max(size, MAX_PAGED_POSITION)))
        for access in find_accesses(loop.body)
        for index, size in zip(access.index, access.buffer.type.static_shape, strict=True)
        if (rows := match_page_index(index)) and rows[0] is loop.index
    )
    return list(dict.fromkeys(ranges))


def get_static_length(loop: Loop, nest: AttentionLoopNest) -> int | None:
    """Return the length of `loop` if it is static and equal for every sequence, or None."""
    length = build.apply("subtract", loop.end, loop.begin)
    lengths = evaluate_scalar(
        length, build_grid_points([length], get_grid_ranges([nest.sequences]))
    )
    return None if lengths is None or np.ptp(lengths) else max(int(lengths.max()), 0)


def get_max_length(loop: Loop, nest: AttentionLoopNest) -> int:
    """Return an upper bound on the length of `loop`, from the arrays that it indexes."""
    return get_static_length(loop, nest) or min(
        (rows for _, rows in list_indexed_axes(loop)), default=MAX_PAGED_POSITION
    )


def list_stored_sizes(nest: AttentionLoopNest) -> list[int]:
    """Return the output axis sizes whose product bounds the total rows of the outer loop.

    The bound holds if stores are disjoint.
    """
    store = nest.stores[0]
    if is_scatter(store):
        return [match_row_copy(store, nest).buffer.type.static_shape[0]]
    axes = zip(store.index, store.buffer.type.static_shape, strict=True)
    return [size for x, size in axes if match_tile_offset(x) or nest.sequences.index in x.free]


def estimate_mean_length(loop: Loop, nest: AttentionLoopNest) -> int:
    """Return the mean length of `loop` over the sequences, which the shapes imply."""
    if span := get_static_range(loop):
        return len(span)
    longest = max((rows for _, rows in list_indexed_axes(loop)), default=1)
    return longest // max(get_trip_count(nest.sequences), 1)

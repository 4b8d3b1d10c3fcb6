"""Find the outputs that need no initial fill, because a store overwrites all or most of them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from helion_pallas.ir.affine import build_affine_sum, decompose_affine, get_tile_offset
from helion_pallas.ir.build import apply
from helion_pallas.ir.direct import Scatter
from helion_pallas.ir.host import Launch, get_fill_value
from helion_pallas.ir.indices import build_grid_points, evaluate_scalar, get_static_range
from helion_pallas.ir.nodes import Buffer, Const, Effect, Loop, Node, Tile, Value
from helion_pallas.targets.kernel_summary import KernelSummary
from helion_pallas.targets.triton.grid import Grid, is_vectorizable

_MAX_ENUMERATED_INDICES = 2**20


class RowFill(NamedTuple):
    """The outputs in which each sequence stores whole rows, at `loop.index + offset`."""

    loop: Loop
    offset: Value
    values: dict[Buffer, Const]
    """For each output, the value with which the scheduler fills its other rows."""


def plan_fills(
    launch: Launch, summary: KernelSummary, grid: Grid
) -> tuple[set[Buffer], RowFill | None]:
    """Return the constant-filled outputs that can start uninitialized, and which rows to fill."""
    buffers: set[Buffer] = set()
    row_fill = None
    for store, loops in _find_stores(launch.kernel.effects, ()):
        value = get_fill_value(launch.get_operand(store.buffer))
        if value is None or store.mask or store.atomic or summary.use_counts[store.buffer] > 1:
            continue
        if _covers_axes(store, loops, summary, first_axis=0):
            buffers.add(store.buffer)
        elif rows := _match_rows(store, loops, summary, grid):
            row_fill = row_fill or RowFill(*rows, {})
            difference = decompose_affine(apply("subtract", rows[1], row_fill.offset))
            if rows[0] is row_fill.loop and not difference:
                row_fill.values[store.buffer] = value
                buffers.add(store.buffer)
    return buffers, row_fill


def _find_stores(
    effects: Iterable[Effect], loops: tuple[Loop, ...]
) -> Iterator[tuple[Scatter, tuple[Loop, ...]]]:
    """Yield each store that no iteration skips, with the loops that enclose it."""
    for effect in effects:
        if isinstance(effect, Scatter):
            yield effect, loops
        elif isinstance(effect, Loop) and not (effect.condition or effect.sparsity):
            yield from _find_stores(effect.effects, (*loops, effect))


def _match_rows(
    store: Scatter, loops: Sequence[Loop], summary: KernelSummary, grid: Grid
) -> tuple[Loop, Value] | None:
    """Return `(loop, offset)` if `store` writes whole rows at `loop.index + offset`."""
    match summary.axis_indices[store]:
        case [(start, int(axis)), *_] if isinstance(tile := store.dims[axis], Tile):
            terms = get_tile_offset(tile, start)
        case _:
            return None
    if terms is None:
        return None
    loop, offset = summary.loops[tile], build_affine_sum(terms)
    scalars = loop.begin, loop.end, offset
    if not is_vectorizable(scalars, grid.sequence_loops):
        return None
    row_variables = frozenset[Node]().union(*(x.free for x in scalars))
    if any(not x.free.isdisjoint({tile, *row_variables}) for x in store.index[1:]):
        return None
    other_loops = [x for x in loops if x is not loop]
    return (loop, offset) if _covers_axes(store, other_loops, summary, first_axis=1) else None


def _covers_axes(
    store: Scatter, loops: Sequence[Loop], summary: KernelSummary, first_axis: int
) -> bool:
    """Return whether `loops` make `store` write every index of the axes from `first_axis` on.

    `store` has no mask, so its indices are in bounds, and it is enough to count them.
    """
    ranges: dict[Node, range] = {x.index: span for x in loops if (span := get_static_range(x))}
    if len(ranges) < len(loops):
        return False
    outermost_index = next(iter(ranges), None)
    scalars, scalar_sizes = [], []
    sizes = store.buffer.type.static_shape[first_axis:]
    for (start, axis), size in zip(summary.axis_indices[store][first_axis:], sizes, strict=True):
        if axis is not None:
            dim = store.dims[axis]
            if len(ranges.pop(dim, ()) if isinstance(dim, Tile) else range(dim)) != size:
                return False
        elif start.shape or (outermost_index in start.free and start is not outermost_index):
            return False  # The outermost trip count may differ at run time.
        else:
            scalars.append(start)
            scalar_sizes.append(size)
    points = build_grid_points(scalars, ranges)
    if math.prod(x.size for x in points.values()) > _MAX_ENUMERATED_INDICES:
        return False
    indices = [x for scalar in scalars if (x := evaluate_scalar(scalar, points)) is not None]
    if len(indices) < len(scalars):
        return False
    index_count = np.unique(np.ravel_multi_index(indices, scalar_sizes)).size if scalars else 1
    group_size = math.prod(loop.q_heads_per_kv_head for loop in summary.get_enclosing_loops(store))
    return index_count * group_size == math.prod(scalar_sizes)

"""Verify that the extra iterations of a padded grid write nothing inside the actual arrays."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from helion_pallas.ir import build
from helion_pallas.ir.direct import Scatter
from helion_pallas.ir.gathers import extract_scalar_expression
from helion_pallas.ir.graph import find_nodes, walk_nodes
from helion_pallas.ir.host import Launch
from helion_pallas.ir.indices import build_grid_points, evaluate_scalar, get_grid_ranges, is_branch
from helion_pallas.ir.nodes import (
    Buffer,
    Cast,
    Const,
    Effect,
    Elementwise,
    Load,
    Loop,
    Node,
    Store,
    Tile,
    TileIndex,
    Value,
    Var,
)
from helion_pallas.runtime.host_tables import Evaluator, Tables, UndecidableError
from helion_pallas.runtime.scalarize import Scalarizer


@dataclass(frozen=True)
class WriteCheck:
    """Checks that one store changes no actual element in the extra iterations of its launch."""

    conditions: Sequence[Evaluator]
    """At each iteration, any one of these implies that the write changes no actual element."""

    def is_satisfied(self, padded_tables: Tables) -> bool:
        is_harmless = np.asarray(False)
        for condition in self.conditions:
            with contextlib.suppress(UndecidableError), np.errstate(all="ignore"):
                is_harmless = is_harmless | condition.compute_value({}, padded_tables)
            if is_harmless.all():
                return True
        return False


def build_write_checks(actual_launches: Mapping[Launch, Launch]) -> list[WriteCheck] | None:
    """Return a check for each write of a padded grid, or None if padding may not terminate.

    `actual_launches` maps each launch of the bucket to the same launch at the actual sizes.
    """
    checks = []
    for launch, actual in actual_launches.items():
        (grid,), ranges = launch.kernel.effects, get_grid_ranges(launch.kernel.effects)
        assert isinstance(grid, Loop)
        actual_range = get_grid_ranges(actual.kernel.effects).get(grid.index)
        if actual_range is None or actual_range == ranges[grid.index]:
            continue
        if any(loop.condition and not is_branch(loop) for loop in find_nodes(Loop, [grid])):
            return None
        ranges[grid.index] = range(actual_range.stop, ranges[grid.index].stop)
        actual_buffers = dict(zip(launch.buffers, actual.buffers, strict=True))
        scalarizer = Scalarizer(launch)
        for write, loops in _find_writes(grid.effects, ()):
            shape = actual_buffers[write.buffer].type.static_shape
            checks.append(_build_write_check(scalarizer, write, loops, shape, dict(ranges)))
    return checks


def _find_writes(
    effects: Sequence[Effect], loops: tuple[Loop, ...]
) -> Iterator[tuple[Store | Scatter, tuple[Loop, ...]]]:
    """Yield each store and scatter in `effects`, with its enclosing loops."""
    for effect in effects:
        if isinstance(effect, Loop):
            yield from _find_writes(effect.effects, (*loops, effect))
        elif isinstance(effect, Store | Scatter):
            yield effect, loops


def _build_write_check(
    scalarizer: Scalarizer,
    write: Store | Scatter,
    loops: Sequence[Loop],
    actual_shape: tuple[int, ...],
    ranges: dict[Node, range],
) -> WriteCheck:
    conditions = [build.apply("greater_equal", loop.begin, loop.end) for loop in loops]
    # A tile loop whose length depends on no table has its rows enumerated.
    row_by_tile: dict[Node, Value] = {}
    for loop in (x for x in loops if isinstance(x.index, Tile)):
        length = build.apply("subtract", loop.end, loop.begin)
        if (lengths := evaluate_scalar(length, build_grid_points([length], ranges))) is not None:
            row_count = int(lengths.max(initial=1))
            ranges[step := scalarizer.get_variable(loop, 0, row_count)] = range(row_count)
            row_by_tile[loop.index] = build.apply("add", loop.begin, step)
    for index, size in sorted(zip(write.index, actual_shape, strict=True), key=_get_index_rank):
        if (position := _convert_to_scalar(index, row_by_tile)) is not None:
            conditions.append(_build_out_of_bounds_test(position, size))
    conditions = [_exclude_out_of_bounds_loads(x) for x in conditions if x.free <= ranges.keys()]
    points: dict[Node, np.ndarray] = {
        scalarizer.get_element(variable): values
        for variable, values in build_grid_points(conditions, ranges).items()
    }
    elements = filter(None, map(scalarizer.find_element, conditions))
    return WriteCheck([Evaluator(element, points) for element in elements])


def _get_index_rank(axis: tuple[Value, int]) -> int:
    return len(axis[0].shape)


def _convert_to_scalar(index: Value, row_by_tile: Mapping[Node, Value]) -> Value | None:
    """Return the element of `index` at the rows `row_by_tile`, or None if it is not elementwise."""
    if not index.shape:
        return index
    rows: dict[Value, Value] = {}
    for node in walk_nodes([index]):
        if isinstance(node, TileIndex) and node.tile in row_by_tile:
            rows[node] = row_by_tile[node.tile]
        elif not isinstance(node, Buffer | Cast | Const | Load | Elementwise | Tile | Var):
            return None
    position = extract_scalar_expression(index, rows)
    return None if position.shape else position


def _build_out_of_bounds_test(position: Value, size: int) -> Value:
    is_below, is_above = (
        build.apply("less", position, 0),
        build.apply("greater_equal", position, size),
    )
    return build.apply("bitwise_or", is_below, is_above)


def _exclude_out_of_bounds_loads(condition: Value) -> Value:
    """Return `condition`, made false where it loads out of bounds, since targets differ there."""
    for load in find_nodes(Load, [condition]):
        for index, size in zip(load.index, load.buffer.type.static_shape, strict=True):
            if not index.shape:
                is_inside = build.apply("invert", _build_out_of_bounds_test(index, size))
                condition = build.apply("bitwise_and", condition, is_inside)
    return condition

"""Check the integer arguments that are on the host against the loops and accesses that use them.

The checks are derived from the kernel, so every kernel has them. An argument that is traced or on
a device cannot be read without a stall; there the generated code clamps instead.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from helion_pallas.ir.affine import ONE, decompose_affine
from helion_pallas.ir.direct import find_all_accesses
from helion_pallas.ir.graph import find_loop_accesses, find_nodes, walk_nodes
from helion_pallas.ir.host import Concat, CumSum, Launch, Program, Reshape, Slice
from helion_pallas.ir.indices import is_const, match_page_index
from helion_pallas.ir.nodes import Buffer, Cast, Const, Elementwise, Load, Loop, Node, Tile, Value
from helion_pallas.runtime.arguments import copy_host_contents
from helion_pallas.runtime.check_search import Check, CheckGroup, group_checks
from helion_pallas.runtime.guards import GuardAnalysis
from helion_pallas.runtime.host_tables import Point, Table, Tables, UndecidableError
from helion_pallas.runtime.index_checks import (
    OverlapCheck,
    build_index_check,
    build_overlap_checks,
    describe_axis,
)
from helion_pallas.runtime.scalarize import Scalarizer


class TiledAxis(NamedTuple):
    """An axis of an array, indexed by `(tile.index + shift) // page_size`."""

    buffer: Buffer
    shift: Value
    rows: int
    axis: int
    page_size: int

    @property
    def position_count(self) -> int:
        return self.rows * self.page_size

    def __str__(self) -> str:
        if self.page_size > 1:
            return f"the {self.position_count} positions that the page table covers"
        return describe_axis(self.buffer.name, self.axis, self.rows)


@dataclass(frozen=True)
class TileRange:
    """A tile loop that is under no `if` or `while`, with the axes that it indexes."""

    axes: tuple[TiledAxis, ...]
    checked_shifts: frozenset[Value]

    def is_decidable(self, shift: Value) -> bool:
        """Return whether the arguments determine the rows at `shift`, which are then checked."""
        return shift in self.checked_shifts


class OffsetChecks:
    """The host checks of all the offsets, lengths and indices that `program` reads."""

    def __init__(self, program: Program) -> None:
        self.ranges: list[TileRange] = []
        self._checks: list[CheckGroup | OverlapCheck] = []
        for launch in find_nodes(Launch, program.results):
            builder = _CheckBuilder(launch)
            self._checks += builder.build_checks()
            self.ranges += builder.tile_ranges
        # The arguments that the last valid call read, and their contents.
        self._last_valid_call: tuple[list[str], object] = [], None

    def check_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Run the checks on `arguments`, unless their tables equal those of the last valid call.

        The layers of a model pass the same tables, which are then checked only once.
        """
        names, valid_contents = self._last_valid_call
        contents = [copy_host_contents(arguments[name]) for name in names]
        if contents == valid_contents:
            return
        tables = Tables(arguments)
        with np.errstate(all="ignore"):
            for check in self._checks:
                check.check_tables(tables)
        if not tables.host_arguments.keys() <= set(names):
            names = [*dict.fromkeys([*names, *tables.host_arguments])]
            contents = [copy_host_contents(arguments[name]) for name in names]
        self._last_valid_call = names, contents


class _CheckBuilder:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._scalarizer = Scalarizer(launch)
        self._analysis = GuardAnalysis(self._scalarizer)
        self._checked_axes: set[tuple[Node, int]] = set()
        self.tile_ranges: list[TileRange] = []

    def build_checks(self) -> list[CheckGroup | OverlapCheck]:
        """Return the launch's checks. Loop ranges come first, as they bound the index checks."""
        scalarizer, effects = self._scalarizer, self._launch.kernel.effects
        loops = find_nodes(Loop, effects)
        checks = [check for loop in loops for check in self._build_loop_checks(loop)]
        index_checks = [
            build_index_check(scalarizer, self._analysis, access, axis, size)
            for access in find_all_accesses(effects)
            if access.index
            for axis, size in enumerate(access.buffer.type.static_shape)
            if (access, axis) not in self._checked_axes
        ]
        return [
            *group_checks([*checks, *filter(None, index_checks)], scalarizer),
            *(check for loop in loops for check in build_overlap_checks(scalarizer, loop)),
        ]

    def _build_loop_checks(self, loop: Loop) -> Iterator[Check]:
        scalarizer = self._scalarizer
        axes = self._find_tiled_axes(loop)
        is_unconditional = loop in scalarizer.unconditional_nodes
        shifts: dict[Value, Value] = {}
        try:
            bounds = scalarizer.get_loop_bounds(loop)
        except UndecidableError:
            pass
        else:
            for (access, _), axis in axes.items():
                shift = scalarizer.find_element(axis.shift)
                if shift is None or loop.index in axis.shift.free:
                    continue
                # A range that reads no table is checked only if it depends on grid indices alone.
                variables = loop.begin.free | loop.end.free | axis.shift.free
                is_static = is_unconditional and not any(isinstance(x, Tile) for x in variables)
                if is_static or scalarizer.reads_tables(*bounds, shift):
                    shifts[axis.shift] = shift
                    self._checked_axes.add((access, axis.axis))
            checked_axes = [(x, shifts[x.shift]) for x in axes.values() if x.shift in shifts]
            yield from self._build_range_checks(loop, *bounds, checked_axes)
        if is_unconditional and isinstance(loop.index, Tile):
            self.tile_ranges.append(TileRange(tuple(axes.values()), frozenset(shifts)))

    def _find_tiled_axes(self, loop: Loop) -> dict[tuple[Node, int], TiledAxis]:
        axes: dict[tuple[Node, int], TiledAxis] = {}
        for access in find_loop_accesses(loop):
            for axis, index in enumerate(access.index):
                if (rows := match_page_index(index)) and rows[0] is loop.index:
                    size = access.buffer.type.static_shape[axis]
                    axes[access, axis] = TiledAxis(access.buffer, rows[1], size, axis, rows[2])
        return axes

    def _build_range_checks(
        self, loop: Loop, begin: Value, end: Value, axes: list[tuple[TiledAxis, Value]]
    ) -> Iterator[Check]:
        apply, ranges = self._scalarizer.apply_op, self._scalarizer.ranges
        find_guards = functools.cache(functools.partial(self._analysis.find_guards, loop))
        offsets = _find_bounding_offsets(begin, end)
        terms = [*_list_length_terms(apply("subtract", end, begin))]
        added = [load for load, factor in terms if factor > 0]
        subtracted = [load for load, factor in terms if factor < 0]
        pairs = [x for x in itertools.product(subtracted, added) if _are_adjacent(*x)]
        for first, second in dict.fromkeys([*filter(None, [offsets]), *pairs]):
            format_message = functools.partial(_format_decrease, first, second)
            yield Check([apply("less", second, first)], ranges, find_guards, format_message)
        for length in added:
            if len(terms) == 1 and self._is_summed(length):
                format_message = functools.partial(_format_negative_length, length)
                yield Check([apply("less", length, 0)], ranges, find_guards, format_message)

        distinct_axes = {(shift, x.position_count): x for x, shift in reversed(axes)}
        for (shift, position_count), axis in reversed(distinct_axes.items()):
            # An empty range accesses nothing, but its offsets must still be valid. If `shift` is
            # not 0, offsets limit the accessed rows only where they are the loop's bounds.
            candidates = {(begin, end): apply("less", begin, end)}
            if offsets and (offsets == (begin, end) or is_const(shift, 0)):
                candidates[offsets] = self._scalarizer.to_value(True)
            for bounds, is_relevant in reversed(candidates.items()):
                first_row, end_row = (apply("add", bound, shift) for bound in bounds)
                is_outside = self._scalarizer.build_bounds_test(
                    first_row, end_row, position_count + 1
                )
                format_message = functools.partial(_format_range, loop, axis, first_row, end_row)
                condition = apply("bitwise_and", is_relevant, is_outside)
                yield Check([condition], ranges, find_guards, format_message)

    def _is_summed(self, length: Load) -> bool:
        """Return whether the host takes a cumulative sum of the table that `length` reads."""
        assert isinstance(length.buffer, Table)
        operands = [x.value for x in find_nodes(CumSum, self._launch.inputs)]
        sources = walk_nodes(operands, stop=_changes_values)
        return length.buffer.source.operation in sources


def _changes_values(node: Node) -> bool:
    return not isinstance(node, Cast | Reshape | Slice | Concat)


def _list_length_terms(length: Value, scale: int = 1) -> Iterator[tuple[Load, int]]:
    """Yield each table load that the loop length `length` is monotonic in, with its factor."""
    for term, factor in decompose_affine(length).items():
        match term:
            case Load():
                yield term, scale * factor
            case Elementwise("minimum", operands):
                for operand in operands:
                    yield from _list_length_terms(operand, scale * factor)
            case Elementwise("floor_divide", (dividend, Const(divisor))) if divisor > 0:
                yield from _list_length_terms(dividend, scale * factor)


def _find_bounding_offsets(begin: Value, end: Value) -> tuple[Value, Value] | None:
    """Return the loads `offsets[i]` in `begin` and `offsets[i + 1]` in `end`, or None.

    At least one of the loads must be the bound itself.

    A sliding window may have clipped either end of the sequence.
    """
    for first, second in itertools.product(find_nodes(Load, [begin]), find_nodes(Load, [end])):
        if (first is begin or second is end) and _are_adjacent(first, second):
            return first, second
    return None


def _are_adjacent(first: Load, second: Load) -> bool:
    """Return whether `first` and `second` load consecutive offsets, as `x[i]` and `x[i + 1]` do.

    The two entries of a matrix row such as `[begin, end]` do not count.
    """
    if first.buffer is not second.buffer:
        return False
    match [x for x in zip(first.index, second.index, strict=True) if x[0] is not x[1]]:
        case [(index, next_index)] if len(first.index) == 1 or index.free:
            return decompose_affine(Elementwise("subtract", (next_index, index))) == {ONE: 1}
    return False


def _describe_value(value: Value, point: Point) -> str:
    return ", with ".join(point.list_entries(value))


def _format_decrease(first: Value, second: Value, point: Point) -> str:
    before, after = (_describe_value(x, point) or point.compute_value(x) for x in (first, second))
    return f"offsets must not decrease, but {after} follows {before}"


def _format_negative_length(length: Value, point: Point) -> str:
    return f"lengths must not be negative, but {_describe_value(length, point)}"


def _format_range(
    loop: Loop, axis: TiledAxis, first_row: Value, end_row: Value, point: Point
) -> str:
    row = first_row if point.compute_value(first_row) < 0 else end_row
    source = f"line {loop.location.line}" if loop.location else "a constant bound"
    return (
        f"{_describe_value(row, point) or source} puts a tile loop at row "
        f"{point.compute_value(row)}, outside {axis}"
    )

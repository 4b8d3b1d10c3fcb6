"""Check the indices of gathers and scatters that follow from integer arguments on the host."""

import functools
from collections.abc import Iterator

import numpy as np

from helion_pallas.ir.affine import decompose_affine
from helion_pallas.ir.direct import IndexedAccess
from helion_pallas.ir.gathers import match_paged_index
from helion_pallas.ir.graph import find_loop_accesses, find_nodes
from helion_pallas.ir.host import DirectLaunch
from helion_pallas.ir.indices import match_page_index, match_tile_offset
from helion_pallas.ir.nodes import Access, Const, Elementwise, Load, Loop, Node, Store, Value
from helion_pallas.runtime.check_search import Check, IterationSpace
from helion_pallas.runtime.guards import GuardAnalysis
from helion_pallas.runtime.host_tables import Evaluator, Point, Tables, UndecidableError
from helion_pallas.runtime.scalarize import (
    Ranges,
    Scalarizer,
    get_access_shape,
    sort_variables,
    split_access,
)


def build_index_check(
    scalarizer: Scalarizer,
    analysis: GuardAnalysis,
    access: Access | IndexedAccess,
    axis: int,
    size: int,
) -> Check | None:
    """Build a check that the index of `access` along `axis` is in `[0, size)` where it is used.

    Returns None if the index is not checked on the host.
    """
    coordinates = scalarizer.get_coordinates(get_access_shape(access))
    indices, mask_elements = split_access(access, coordinates)
    index = scalarizer.find_element(*indices[axis])
    if index is None or not (scalarizer.reads_tables(index) or _is_tile_gather(access, axis)):
        return None
    masks = [*filter(None, (scalarizer.find_element(*mask) for mask in mask_elements))]
    if len(masks) < len(mask_elements):
        return None

    replacements, range_overrides = _split_into_pages(scalarizer, index)
    paged_index = scalarizer.substitute_nodes(index, replacements)
    low, high = (scalarizer.get_extreme(paged_index, is_maximum) for is_maximum in (False, True))
    may_fail = scalarizer.build_bounds_test(low, high, size)
    variables = frozenset(sort_variables(may_fail.free, scalarizer.ranges))
    for mask in (scalarizer.substitute_nodes(x, replacements) for x in masks):
        if mask.free <= variables:
            may_fail = scalarizer.apply_op("bitwise_and", may_fail, mask)

    def format_message(point: Point) -> str:
        bounds = [x for v in sort_variables(index.free, scalarizer.ranges) for x in ranges[v]]
        is_linear = any(term in ranges for term in decompose_affine(index))
        entries = point.list_entries(index)
        if is_linear or not entries:
            entries = point.list_entries(index, *bounds)
        location = f" at line {access.location.line}" if access.location else ""
        return (
            f"{', with '.join(entries) or 'an expression'} gives index {point.compute_value(index)}"
            f"{location}, outside {describe_axis(access.buffer.name, axis, size)}"
        )

    ranges = scalarizer.ranges
    conditions = [may_fail, *masks, scalarizer.build_bounds_test(index, index, size)]
    element = coordinates if isinstance(access, Value) else ()
    find_guards = functools.partial(analysis.find_guards, access, element)
    return Check(conditions, ranges, find_guards, format_message, range_overrides)


def describe_axis(name: str, axis: int, size: int) -> str:
    return f"the {size} rows of `{name}`" + (f" along axis {axis}" if axis else "")


def _is_tile_gather(access: Access | IndexedAccess, axis: int) -> bool:
    """Return whether `access` gathers rows along `axis`, other than from a page table.

    Such an index is checked even if it depends on no argument.
    """
    index = access.index[axis]
    return (
        isinstance(access, Load | Store)
        and bool(match_paged_index(index))
        and not match_page_index(index)
    )


def _split_into_pages(scalarizer: Scalarizer, index: Value) -> tuple[dict[Node, Value], Ranges]:
    """Return variables that replace `position // n` and `position % n` in `index`, and ranges.

    A check then needs one lookup for each page of `n` rows. The ranges restrict the position's loop
    variable to the rows of one page.
    """
    apply = scalarizer.apply_op
    for quotient in find_nodes(Elementwise, [index]):
        match quotient:
            case Elementwise("floor_divide", (position, Const(int(size)))) if (
                size > 1 and position.free
            ):
                variable = sort_variables(position.free, scalarizer.ranges)[-1]
            case _:
                continue
        terms = dict(decompose_affine(position))
        if terms.pop(variable, 0) != 1 or any(variable in term.free for term in terms):
            continue
        shift = scalarizer.substitute_nodes(position, {variable: scalarizer.to_value(0)})
        begin, end = scalarizer.ranges[variable]
        first_page = apply("floor_divide", apply("add", begin, shift), size)
        end_page = apply("floor_divide", apply("add", apply("add", end, shift), size - 1), size)
        page = scalarizer.get_variable("page", first_page, end_page)
        offset = scalarizer.get_variable("offset in page", 0, size)
        replacements: dict[Node, Value] = {
            quotient: page,
            apply("remainder", position, size): offset,
        }
        paged_index = scalarizer.substitute_nodes(index, replacements)
        if variable not in sort_variables(paged_index.free, scalarizer.ranges):
            page_begin = apply("subtract", apply("multiply", page, size), shift)
            page_end = apply("add", page_begin, size)
            rows = apply("maximum", begin, page_begin), apply("minimum", end, page_end)
            return replacements, {variable: rows}
    return {}, {}


class OverlapCheck:
    """Checks that the source row ranges `[begin, end)` of a scatter into `name` are disjoint.

    A pipelined scatter has one destination for each source row, so no two sequences may share a
    row.
    """

    def __init__(
        self, name: str, begin: Value, end: Value, variables: frozenset[Node], ranges: Ranges
    ) -> None:
        self._name = name
        self._space = IterationSpace(sort_variables(variables, ranges), ranges)
        self._bounds = Evaluator(begin), Evaluator(end)

    def check_tables(self, tables: Tables) -> None:
        batches = []
        try:
            for points in self._space.iterate_batches({}, tables):
                bounds = (bound.compute_value(points, tables) for bound in self._bounds)
                batches.append(np.broadcast_arrays(*bounds, *points.values())[:2])
        except UndecidableError:
            return
        if not batches:
            return
        begins, ends = np.concatenate(batches, axis=1)
        is_nonempty = begins < ends
        begins, ends = np.sort(begins[is_nonempty]), np.sort(ends[is_nonempty])
        if len(shared_rows := begins[1:][ends[:-1] > begins[1:]]):
            raise ValueError(
                f"two sequences copy row {shared_rows[0]} to `{self._name}`; "
                "the rows that they store must not overlap"
            )


def build_overlap_checks(scalarizer: Scalarizer, loop: Loop) -> Iterator[OverlapCheck]:
    if isinstance(scalarizer.launch, DirectLaunch):
        return
    signatures = set()
    for store in find_loop_accesses(loop):
        match store:
            case Store(_, (index, *_), Load(_, (source_index, *_))) if index.shape == (loop.index,):
                source_rows = match_tile_offset(source_index)
            case _:
                continue
        if not (source_rows and _is_tile_gather(store, 0)):
            continue
        try:
            shift = scalarizer.get_element(source_rows[1])
            begin, end = (
                scalarizer.apply_op("add", x, shift) for x in scalarizer.get_loop_bounds(loop)
            )
        except UndecidableError:
            continue
        outer_variables = frozenset(map(scalarizer.get_loop_variable, index.free - {loop.index}))
        variables = begin.free | end.free | outer_variables
        if variables and variables <= scalarizer.ranges.keys():
            if (begin, end, variables) not in signatures:
                yield OverlapCheck(store.buffer.name, begin, end, variables, scalarizer.ranges)
            signatures.add((begin, end, variables))

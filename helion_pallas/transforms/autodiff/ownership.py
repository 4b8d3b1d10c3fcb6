"""Infer which loop indices, and which positions in a block, an accessed element determines.

If an element determines a loop's index, at most one iteration of that loop accesses the element:
the iteration owns it. The rows `offsets[b]` to `offsets[b + 1]` determine `b`, since offsets do not
decrease.
"""

import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from helion_pallas.ir import build
from helion_pallas.ir.affine import (
    ONE,
    build_affine_sum,
    decompose_affine,
    get_varying_axes,
    match_iota,
)
from helion_pallas.ir.direct import Gather
from helion_pallas.ir.graph import find_nodes, walk_nodes
from helion_pallas.ir.indices import get_static_range, is_branch
from helion_pallas.ir.nodes import (
    Const,
    Elementwise,
    Iota,
    Load,
    Loop,
    Node,
    Tile,
    TileBound,
    TileIndex,
    Value,
)
from helion_pallas.transforms.autodiff.scopes import (
    Nest,
    get_header_variables,
    get_indices,
    substitute_variables,
)
from helion_pallas.transforms.autodiff.sites import AccessSite
from helion_pallas.transforms.simplify import simplify_nodes

type Unknown = Node | int
"""A variable, or an axis of the accessed block."""


class Ownership:
    """The ownership analysis of the accesses of one kernel."""

    def __init__(self, stores: Iterable[AccessSite], top_level_indices: frozenset[Node]) -> None:
        """Create the analysis for a kernel with the non-atomic `stores`.

        The source declares the iterations of the loops with `top_level_indices` independent. So
        two of them store to different rows, even if only run-time data says so.
        """
        self._top_level_indices = top_level_indices
        self._stored_ranges = {
            _get_range_key(loop, shift)
            for site in stores
            for loop, shift, _ in list_row_indices(site)
            if find_nodes(Load, [loop.begin, shift])
        }

    def find_owners(
        self, site: AccessSite, fixed: Iterable[Node] = (), is_store: bool = False
    ) -> dict[Unknown, Hashable]:
        """Return the indices that an accessed element of `site` determines, given those in `fixed`.

        Each index maps to a *witness*, a key that says how it is determined. If two accesses to a
        buffer have equal witnesses for a loop index, then different iterations of that loop access
        different elements through them.
        """
        solved: dict[Unknown, Hashable] = dict.fromkeys(fixed)
        while True:
            count = len(solved)
            for axis, index in enumerate(site.access.index):
                for unknown, witness in self._solve_index(index, site.nest, solved, is_store):
                    solved.setdefault(unknown, (axis, witness))
            for loop in site.nest:
                for unknown in _solve_header(loop, solved):
                    solved.setdefault(unknown, loop.condition)
            if len(solved) == count:
                return solved

    def find_duplicated_axes(self, site: AccessSite) -> list[int]:
        """Return the axes along which one block of `site` may access an element twice."""
        solved = self.find_owners(site, site.access.free)
        return [axis for axis in sorted(get_varying_axes(site.access)) if axis not in solved]

    def is_injective(self, site: AccessSite, is_store: bool = False) -> bool:
        """Return whether all iterations of `site` together access no element twice."""
        solved = self.find_owners(site, is_store=is_store)
        return solved.keys() >= get_indices(site.nest) | get_varying_axes(site.access)

    def _solve_index(
        self, index: Value, nest: Nest, solved: dict[Unknown, Hashable], is_store: bool
    ) -> Iterator[tuple[Unknown, Hashable]]:
        """Yield the unknowns that the value of `index` determines, with their witnesses."""
        loops: dict[Node, Loop] = {loop.index: loop for loop in nest}
        terms = decompose_affine(index)
        witness = frozenset((match_iota(x) or x, n) for x, n in terms.items())
        unknown_terms = {x: n for x, n in terms.items() if not _get_unknowns(x) <= solved.keys()}
        if is_store:  # As in torch, each row of a scatter is taken to have its own destination.
            for term in (x for x in unknown_terms if find_nodes(Load | Gather, [x])):  # type: ignore[arg-type]
                trusted = _get_unknowns(term) if term.shape else term.free & self._top_level_indices
                yield from ((unknown, witness) for unknown in trusted)
        # The terms are the digits of a mixed-radix number, if each one's range is below the next.
        digits = sorted(unknown_terms, key=lambda term: abs(unknown_terms[term]))
        span = 0
        for term in digits:
            counter = _match_counter(term, loops)
            if counter is None or abs(unknown_terms[term]) <= span:
                break
            if term is not digits[-1]:
                if counter.length is None:
                    break
                span += abs(unknown_terms[term]) * (counter.length - 1)
        else:
            for term in digits:
                yield from ((axis, witness) for axis in get_varying_axes(term))
                counter = _match_counter(term, loops)
                loop = counter and counter.loop
                if loop and (not term.shape or get_header_variables(loop) <= solved.keys()):
                    yield loop.index, witness
        for loop, shift in _match_rows(index, nest):
            if owner := self.find_range_owner(loop, shift, nest, solved.keys()):
                yield owner

    def find_range_owner(
        self, loop: Loop, shift: Value, nest: Nest, solved: Iterable[Unknown]
    ) -> tuple[Node, Hashable] | None:
        """Return the index in `nest` that a row of `loop`, plus `shift`, determines, and a witness.

        It is the only index outside `solved` that a range around those rows depends on.
        """
        loops: dict[Node, Loop] = {x.index: x for x in nest}
        key = _get_range_key(loop, shift)
        unknowns = (loop.begin.free | loop.end.free | shift.free).difference(solved)
        if key in self._stored_ranges and len(unknowns) == 1:
            (variable,) = unknowns
            if variable in self._top_level_indices and not isinstance(variable, Tile):
                return variable, key[0]
        begins = _list_outer_bounds(loop.begin, "begin", loops)
        ends = _list_outer_bounds(loop.end, "end", loops)
        for begin, end in itertools.product(begins, ends):
            lower, upper = (_add_terms(bound, shift) for bound in (begin, end))
            match [*(lower.free | upper.free).difference(solved)]:
                case [variable] if variable in loops and _are_disjoint(lower, upper, variable):
                    return variable, frozenset(decompose_affine(lower).items())
        return None


class _Counter(NamedTuple):
    """A term that takes different values, from a range of `length`, in each row of `loop`."""

    loop: Loop | None
    length: int | None


def _match_counter(term: Value, loops: dict[Node, Loop]) -> _Counter | None:
    match match_iota(term) or term:
        case Iota(size):
            return _Counter(None, size)
        case TileIndex(tile) | TileBound(tile, "begin") if tile in loops:
            loop = loops[tile]
        case Elementwise("floor_divide", (TileBound(tile, "begin"), Const(size))) if (
            tile in loops and size == tile.fixed_size and get_static_range(loops[tile])
        ):
            return _Counter(loops[tile], None)
        case _ if term in loops:
            loop = loops[term]
        case _:
            return None
    span = get_static_range(loop)
    return _Counter(loop, None if span is None else len(span))


def _get_unknowns(term: Value) -> set[Unknown]:
    return {*term.free, *get_varying_axes(term)}


def _solve_header(loop: Loop, solved: dict[Unknown, Hashable]) -> Iterator[Node]:
    """Yield the indices that are determined because the body of `loop` runs."""
    span = get_static_range(loop)
    if span is not None and len(span) <= 1:
        yield loop.index
    match loop.condition:
        case Elementwise("equal", (variable, value)) if is_branch(loop):
            if variable.free == {variable} and value.free <= solved.keys():
                yield variable


def _match_rows(index: Value, nest: Nest) -> Iterator[tuple[Loop, Value]]:
    """Yield `(loop, shift)` if `index` is the position of a loop in `nest` plus a scalar."""
    terms = decompose_affine(index)
    for depth, loop in enumerate(nest):
        positions = [x for x in terms if loop.index in x.free]
        if len(positions) != 1 or terms[positions[0]] != 1 or loop.condition is not None:
            continue
        shift = build_affine_sum({x: n for x, n in terms.items() if x is not positions[0]})
        is_position = positions[0] is loop.index or isinstance(match_iota(positions[0]), TileIndex)
        if is_position and not shift.shape and shift.free <= get_indices(nest[:depth]):
            yield loop, shift


def list_row_indices(site: AccessSite) -> Iterator[tuple[Loop, Value, int]]:
    """Yield `(loop, shift, size)` for each axis of `size` that a loop's rows index in `site`."""
    if site.access.mask is None:
        for index, size in zip(
            site.access.index, site.access.buffer.type.static_shape, strict=True
        ):
            for loop, shift in _match_rows(index, site.nest):
                yield loop, shift, size


def _add_terms(bound: Value, shift: Value) -> Value:
    return build_affine_sum(decompose_affine(build.apply("add", bound, shift)))


def _get_range_key(loop: Loop, shift: Value) -> tuple[Hashable, ...]:
    bounds = (_add_terms(bound, shift) for bound in (loop.begin, loop.end))
    return tuple(frozenset(decompose_affine(bound).items()) for bound in bounds)


def _list_outer_bounds(bound: Value, edge: str, loops: dict[Node, Loop]) -> list[Value]:
    """Return lower limits of `bound` if `edge` is "begin", and otherwise upper limits."""
    options = []
    for term, coefficient in decompose_affine(bound).items():
        limits = [term]
        match term:
            case _ if coefficient < 0:
                pass
            case Elementwise(op, args) if op == ("maximum" if edge == "begin" else "minimum"):
                limits = [x for arg in args for x in _list_outer_bounds(arg, edge, loops)]
            case TileBound(tile) if tile in loops:
                limits = _list_outer_bounds(getattr(loops[tile], edge), edge, loops)
            case Elementwise("where") if edge == "begin" and _is_nonnegative(term):
                limits = [build.make_const(0, term.dtype)]
        options.append([build.apply("multiply", limit, coefficient) for limit in limits])
    return [build_affine_sum(dict.fromkeys(terms, 1)) for terms in itertools.product(*options)]


def _is_nonnegative(value: Value) -> bool:
    match value:
        case Elementwise("where", (Elementwise("greater", (x, Const(0))), y, Const(0))):
            difference = decompose_affine(build.apply("subtract", y, x))
            return difference.keys() <= {ONE} and difference.get(ONE, 0) >= 0
    return False


def _are_disjoint(lower: Value, upper: Value, variable: Node) -> bool:
    """Return whether the ranges `[lower, upper)` are disjoint for all values of `variable`."""
    if isinstance(variable, Tile) or variable not in lower.free:
        return False
    assert isinstance(variable, Value)
    for term, coefficient in decompose_affine(lower).items():
        is_offset = isinstance(term, Load | Gather) and not any(
            isinstance(x, Load | Gather) for x in walk_nodes(term.index)
        )
        if variable in term.free and (coefficient < 0 or not (term is variable or is_offset)):
            return False
    (next_lower,) = substitute_variables([lower], {variable: build.apply("add", variable, 1)})
    gap = decompose_affine(*simplify_nodes([build.apply("subtract", next_lower, upper)]))
    return gap.keys() <= {ONE} and gap.get(ONE, 0) >= 0

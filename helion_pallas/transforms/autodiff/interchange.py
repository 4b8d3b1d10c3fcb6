"""Interchange loops so that each element of a gradient is computed by one outer iteration.

An `Accumulate` under independent loops may run in any order. The loops that its index depends on go
outside, and the others become sums inside. For attention this gives one nest for `dq`, and one for
`dk` and `dv` in which the key loop is the outer one.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from helion_pallas.ir.build import apply
from helion_pallas.ir.direct import Gather
from helion_pallas.ir.graph import find_nodes, rewrite, substitute_nodes, walk_nodes
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nodes import (
    Const,
    Dot,
    Effect,
    Elementwise,
    Loop,
    LoopResult,
    Node,
    Reduce,
    Tile,
    Type,
    Value,
    Var,
)
from helion_pallas.ir.ops import DType
from helion_pallas.transforms.autodiff.analysis import KernelAnalysis
from helion_pallas.transforms.autodiff.cotangents import (
    Cotangent,
    add_cotangents,
    build_zeros,
)
from helion_pallas.transforms.autodiff.inverted_index import (
    InvertedIndex,
    group_by_keys,
    invert_accumulations,
)
from helion_pallas.transforms.autodiff.scopes import (
    Nest,
    bind_results,
    build_grid_loop,
    build_nest,
    get_grid_index,
    get_header,
    get_header_variables,
    get_indices,
    rebind_loops,
    substitute_variables,
)
from helion_pallas.transforms.autodiff.sites import AccessSite, Accumulate
from helion_pallas.transforms.autodiff.transpose import sink_transposes
from helion_pallas.transforms.simplify import simplify_nodes

_MAX_PARTIAL_SUMS = 128
_MIN_ROWS_PER_PARTIAL_SUM = 64


@dataclass
class _Group:
    """The `effects` of each iteration of `outer_loops`. Each sums its value over `summed_loops`."""

    outer_loops: Nest
    summed_loops: Nest
    effects: list[Effect]
    is_interchanged: bool = False
    fused_effects: list[Accumulate] = dataclasses.field(default_factory=list)
    """Accumulations that run in each iteration of `summed_loops`, and are not summed over them."""

    @property
    def roots(self) -> list[Effect]:
        return [*self.effects, *self.fused_effects]

    def set_roots(self, roots: Sequence[Any]) -> None:
        count = len(self.effects)
        self.effects, self.fused_effects = [*roots[:count]], [*roots[count:]]


def interchange_loops(
    effects: Sequence[Effect], analysis: KernelAnalysis, ordered_buffers: Sequence[Node]
) -> tuple[list[InvertedIndex], list[Effect]]:
    """Return the inverted indexes and the loop nests, one for each launch, of a backward."""
    by_nest: dict[tuple[Nest, tuple[Node, ...]], list[Accumulate]] = {}
    unordered = _find_unordered_accumulations(effects, ())
    moved = {x: nest for x, nest in unordered if x.access.buffer not in ordered_buffers}
    # After `rebind_loops`, no loop inside a value shares its index with a loop of the nest.
    nests = dict(zip(rebind_loops(moved), moved.values(), strict=True))
    indexes, scheduled = _invert_gathers(nests, analysis)
    for accumulation, nest in nests.items():
        key = nest, _find_outer_indices(accumulation, nest, analysis)
        by_nest.setdefault(key, []).append(accumulation)

    def remove_moved(node: Node) -> Node:
        if not isinstance(node, Loop):
            return node
        kept = (x for x in node.effects if x not in moved and not _is_empty_loop(x))
        return node.replace(effects=tuple(kept)) if node.effects else node

    ordered_nests = [x for x in rewrite(effects, remove_moved) if not _is_empty_loop(x)]
    groups: dict[Nest, list[_Group]] = {}
    for (nest, indices), accumulations in by_nest.items():
        groups.setdefault(nest, []).append(_create_group(nest, indices, accumulations))
    for nest, siblings in groups.items():
        for group in _fuse_groups(siblings) if analysis.options.fuses_loops else siblings:
            scheduled += _schedule_group(group, nest, analysis)
    merged = _merge_groups([_sum_over_loops(group) for group in scheduled])
    unordered_nests = [nest for group in merged for nest in _build_group_nest(group)]
    return indexes, [*unordered_nests, *ordered_nests]


def _invert_gathers(
    nests: dict[Accumulate, Nest], analysis: KernelAnalysis
) -> tuple[list[InvertedIndex], list[_Group]]:
    """Remove from `nests` the accumulations that an inverted index makes parallel.

    Returns those indexes, and the groups that replace the accumulations.
    """
    indexes, groups = [], []
    for keys, accumulations in (
        group_by_keys(nests, analysis) if analysis.options.is_parallel else ()
    ):
        nest = nests[accumulations[0]]
        group = _Group((), nest, [*accumulations])
        prefix = nest[: max((nest.index(x) + 1 for x in keys.block_loops), default=0)]
        row_groups = _precompute_rows(group, prefix, analysis)
        if inverted := invert_accumulations(keys, group.effects, nest, analysis.allocator):  # type: ignore[arg-type]
            index, replacements = inverted
            nest = replacements[0].site.nest
            indices = _find_outer_indices(replacements[0], nest, analysis)
            group = _create_group(nest, indices, sink_transposes(tuple(replacements), None))
            group.is_interchanged = True
            indexes.append(index)
            groups += [*row_groups, group]
            for accumulation in accumulations:
                del nests[accumulation]
    return indexes, groups


def _is_empty_loop(effect: Effect) -> bool:
    return isinstance(effect, Loop) and not effect.effects


def _find_unordered_accumulations(
    effects: Sequence[Effect], nest: Nest
) -> Iterator[tuple[Accumulate, Nest]]:
    """Yield the accumulations that depend only on the indices of loops in forward order."""
    indices = get_indices(nest)
    for effect in effects:
        if isinstance(effect, Loop) and get_header_variables(effect) <= indices:
            yield from _find_unordered_accumulations(effect.effects, (*nest, effect))
        elif isinstance(effect, Accumulate):
            is_in_forward_order = indices == get_indices(effect.site.nest)
            if is_in_forward_order and effect.free <= indices:
                yield effect, nest


def _find_outer_indices(
    accumulation: Accumulate, nest: Nest, analysis: KernelAnalysis
) -> tuple[Node, ...]:
    """Return the indices of the loops of `nest` that stay outside `accumulation`."""
    access = accumulation.access
    indices = set(access.free)
    if analysis.options.is_parallel:  # Each of these iterations gets its own partial sum.
        element_count = math.prod(access.buffer.type.static_shape)
        for loop in nest:
            if loop.index not in analysis.top_level_indices or isinstance(loop.index, Tile):
                break
            if loop.index not in indices:
                element_count *= len(get_static_range(loop) or ())
                if not analysis.allocator.fits_budget(element_count):
                    break
                indices.add(loop.index)
    for loop in reversed(nest):
        if loop.index in indices:
            indices |= get_header_variables(loop)
    for loop in nest:
        if loop.condition is not None and loop.condition.free <= indices:
            indices.add(loop.index)
    return tuple(loop.index for loop in nest if loop.index in indices)


def _create_group(nest: Nest, indices: Sequence[Node], effects: Sequence[Accumulate]) -> _Group:
    """Return the group of `effects` in which the loops of `nest` with `indices` are outside."""
    outer_loops = tuple(loop for loop in nest if loop.index in indices)
    summed_loops = tuple(loop for loop in nest if loop.index not in indices)
    prefix = _get_prefix(nest, outer_loops)
    is_interchanged = any(isinstance(x.index, Tile) and x in summed_loops for x in prefix)
    return _Group(outer_loops, summed_loops, [*effects], is_interchanged)


def _get_prefix(nest: Nest, outer_loops: Nest) -> Nest:
    """Return the loops of `nest` that enclose the innermost tile loop of `outer_loops`."""
    tile_depths = [i for i, x in enumerate(nest) if isinstance(x.index, Tile) and x in outer_loops]
    return nest[: max(tile_depths, default=0)]


def _fuse_groups(groups: Sequence[_Group]) -> list[_Group]:
    """Return `groups`, with each one fused into an interchanged group that shares a matmul.

    Its gradients then accumulate in memory. For attention this needs five matmuls instead of seven.
    """
    fused = [*groups]
    for group in groups:
        matmuls = set(find_nodes(Dot, group.effects))
        for other in (x for x in groups if x.is_interchanged and not group.is_interchanged):
            if not matmuls.isdisjoint(find_nodes(Dot, other.effects)):
                other.fused_effects += [x for x in group.effects if isinstance(x, Accumulate)]
                fused = [x for x in fused if x is not group]
                break
    return fused


def _schedule_group(group: _Group, nest: Nest, analysis: KernelAnalysis) -> list[_Group]:
    """Return the groups that must run before `group`, then `group`. It comes from `nest`."""
    groups = [group]
    if group.is_interchanged:
        prefix = _get_prefix(nest, group.outer_loops)
        groups = [*_precompute_rows(group, prefix, analysis), group]
        group.set_roots(sink_transposes(tuple(group.roots), nest[len(prefix)].index))
    _split_grouped_heads(group)
    if analysis.options.is_parallel and not group.outer_loops:
        _split_into_partial_sums(group, analysis)
    return groups


def _precompute_rows(group: _Group, prefix: Nest, analysis: KernelAnalysis) -> list[_Group]:
    """Return a group that stores the row statistics of `group`, and make `group` load them.

    They depend only on the loops of `prefix`, so after the interchange they would be recomputed.
    """
    indices, summed_indices = get_indices(prefix), get_indices(group.summed_loops)

    def is_row_statistic(node: Node) -> bool:
        if not isinstance(node, Value) or not node.dtype.is_float or not node.free <= indices:
            return False
        is_vector = len(node.shape) == 1 and isinstance(node.shape[0], Tile)
        return bool(node.free & summed_indices) and (is_vector or isinstance(node, LoopResult))

    values = [x for x in walk_nodes(group.roots, is_row_statistic) if is_row_statistic(x)]
    if not any(isinstance(node, Reduce | Loop) for node in walk_nodes(values)):
        return []
    slots = analysis.allocator.allocate_slots(values, prefix)  # type: ignore[arg-type]
    loads = {value: slot.build_load(value.name) for value, slot in slots.items()}
    group.set_roots(substitute_nodes(group.roots, loads))
    stores: list[Effect] = [slot.build_store(value) for value, slot in slots.items()]
    return [_Group(prefix, (), stores)] if stores else []


def _split_grouped_heads(group: _Group) -> None:
    """If `group` indexes with `h // n`, make that an outer loop, and sum over `h % n`."""
    accesses = [effect.access for effect in group.effects if isinstance(effect, Accumulate)]
    for quotient in find_nodes(Elementwise, accesses):
        match quotient:
            case Elementwise("floor_divide", (Var() as head, Const(int(size)))) if size > 1:
                loops = [loop for loop in group.outer_loops if loop.index is head]
            case _:
                continue
        span = get_static_range(loops[0]) if loops else None
        if not span or span.start or span.stop % size:
            continue
        headers = [x for loop in group.outer_loops for x in (loop.begin, loop.end, loop.condition)]
        if head in walk_nodes([*accesses, *filter(None, headers)], {quotient}.__contains__):
            continue
        outer = build_grid_loop(f"kv_{head.name}", span.stop // size, location=loops[0].location)
        member = build_grid_loop("group_member", size, location=loops[0].location)
        position = apply(
            "add", apply("multiply", get_grid_index(outer), size), get_grid_index(member)
        )
        outer_loops = [outer if loop.index is head else loop for loop in group.outer_loops]
        summed_loops = [*group.summed_loops]
        depends_on_head = any(head in get_header_variables(loop) for loop in summed_loops)
        summed_loops.insert(0 if depends_on_head else len(summed_loops), member)
        roots = [*map(get_header, (*outer_loops, *summed_loops)), *group.roots]
        roots = [*substitute_nodes(roots, {quotient: outer.index})]
        indices = [loop.index for loop in (*outer_loops, *summed_loops)]
        roots = [*substitute_variables(roots, {head: position})]
        new_loops = [x.replace(index=i) for i, x in zip(indices, roots, strict=False)]
        group.outer_loops = tuple(new_loops[: len(outer_loops)])  # type: ignore[arg-type]
        group.summed_loops = tuple(new_loops[len(outer_loops) : len(indices)])  # type: ignore[arg-type]
        group.set_roots(roots[len(indices) :])
        return


def _split_into_partial_sums(group: _Group, analysis: KernelAnalysis) -> None:
    """Give `group` an outer loop over ranges of its first tile loop, one for each partial sum."""
    loop = group.summed_loops[0]
    span = get_static_range(loop)
    if not (isinstance(loop.index, Tile) and span):
        return
    alignment = loop.index.fixed_size or _MIN_ROWS_PER_PARTIAL_SUM
    row_count = math.ceil(len(span) / _MAX_PARTIAL_SUMS / alignment) * alignment
    part_count = math.ceil(len(span) / row_count)
    analysis.allocator.fixed_sizes.add(part_count)
    parts = build_grid_loop("part", part_count, location=loop.location)
    begin = apply("add", apply("multiply", get_grid_index(parts), row_count), span.start)
    end = apply("minimum", apply("add", begin, row_count), span.stop)
    group.outer_loops = (parts,)
    group.summed_loops = (loop.replace(begin=begin, end=end), *group.summed_loops[1:])


def _sum_over_loops(group: _Group) -> _Group:
    """Return `group` with its `summed_loops` inside the values of its effects."""
    if not group.summed_loops:
        return group
    accumulations = [effect for effect in group.effects if isinstance(effect, Accumulate)]

    nest = (*group.outer_loops, *group.summed_loops)

    def build_sums(loops: Nest, init_args: Sequence[Value], effects: list[Effect]) -> list[Value]:
        """Return the sums over `loops`, and append the effects of those loops to `effects`."""
        if not loops:
            effects += (x.replace(site=AccessSite(x.access, nest)) for x in group.fused_effects)
            return [apply("add", x, y.value) for x, y in zip(init_args, accumulations, strict=True)]
        variables = tuple(
            Var(Type(DType.FLOAT32, x.value.shape), name=f"grad_{x.access.buffer.name}_sum")
            for x in accumulations
        )
        body: list[Effect] = []
        yields = tuple(build_sums(loops[1:], variables, body))
        loop = loops[0].replace(
            iter_args=variables, init_args=tuple(init_args), yields=yields, effects=tuple(body)
        )
        return bind_results(loop, effects)

    effects: list[Effect] = []
    zeros = [build_zeros(accumulation.value.shape) for accumulation in accumulations]
    sums = build_sums(group.summed_loops, zeros, effects)
    effects += (x.replace(value=y) for x, y in zip(accumulations, sums, strict=True))
    return _Group(group.outer_loops, (), effects, group.is_interchanged)


def _merge_groups(groups: Sequence[_Group]) -> list[_Group]:
    """Merge the groups with equal outer loops. Those that were interchanged come last, unmerged."""
    merged: list[_Group] = []
    for group in (x for x in groups if not x.is_interchanged):
        for other in merged:
            if (indices := _match_loops(group.outer_loops, other.outer_loops)) is not None:
                other.effects += substitute_variables(group.effects, indices)
                break
        else:
            merged.append(group)
    return [*merged, *(group for group in groups if group.is_interchanged)]


def _match_loops(nest: Nest, other_nest: Nest) -> dict[Node, Node] | None:
    """Map the indices of `nest` to those of `other_nest`, if the two have the same iterations."""
    if len(nest) != len(other_nest):
        return None
    indices: dict[Node, Node] = {}
    for loop, other in zip(nest, other_nest, strict=True):
        kinds = [(type(x.index), getattr(x.index, "fixed_size", None)) for x in (loop, other)]
        header, other_header = simplify_nodes(
            [*substitute_variables([get_header(loop)], indices), get_header(other)]
        )
        bounds = [(x.begin, x.end, x.condition) for x in (header, other_header)]
        if kinds[0] != kinds[1] or bounds[0] != bounds[1]:
            return None
        if loop.index is not other.index:
            indices[loop.index] = other.index
    return indices


def _build_group_nest(group: _Group) -> tuple[Effect, ...]:
    """Return the loop nest of `group`, with one accumulation for each distinct access."""
    headers = [*map(get_header, group.outer_loops)]
    simplified = simplify_nodes([*headers, *group.effects])
    nest: Nest = simplified[: len(headers)]  # type: ignore[assignment]
    effects: list[Effect] = []
    cotangents: dict[Gather, list[Cotangent]] = {}
    for effect in simplified[len(headers) :]:
        if isinstance(effect, Accumulate):
            cotangents.setdefault(effect.access, []).append(
                Cotangent(effect.value, (), effect.scales)
            )
        else:
            effects.append(effect)
    for access, terms in cotangents.items():
        total = add_cotangents(terms)
        site = AccessSite(access, nest)
        effects.append(
            Accumulate(access, total.value, total.scales, site=site, location=access.location)
        )
    return build_nest(nest or [build_grid_loop("once", 1)], effects)

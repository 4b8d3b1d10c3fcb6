"""Passes that keep every access in bounds, by clamping a loop or else by masking the access.

A module also runs on smaller arrays than it was compiled for. `runtime.equivalence` allows that
only for an axis that is indexed by a tile, or by scalars that it proves to be in bounds. So only
the axes that a tile indexes need a `RuntimeSize`.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from helion_pallas.analysis.integer_ranges import INT32_RANGE, Interval
from helion_pallas.ir.affine import (
    ONE,
    Terms,
    build_affine_sum,
    decompose_affine,
    flatten_operands,
    match_iota,
)
from helion_pallas.ir.build import apply
from helion_pallas.ir.direct import Gather, Scatter, find_all_accesses
from helion_pallas.ir.graph import (
    Rule,
    find_nodes,
    replace_effects,
    rewrite,
    transform_nodes,
    walk_nodes,
)
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nodes import (
    Broadcast,
    Const,
    Elementwise,
    Iota,
    Kernel,
    Load,
    Loop,
    Node,
    Permute,
    Store,
    Tile,
    TileBound,
    TileIndex,
    Type,
    Value,
    declare_node,
)
from helion_pallas.ir.ops import DType
from helion_pallas.targets.nest_ranges import MAX_PAGED_POSITION
from helion_pallas.targets.triton.grid import find_body_nodes
from helion_pallas.transforms.simplify import simplify_nodes

_MONOTONIC_OPS = ("add", "subtract", "multiply", "minimum", "maximum")


@declare_node
class RuntimeSize(Value):
    """The run-time size, as an int32 scalar, of the axes whose compiled size is `size`."""

    size: int

    def _infer_type(self) -> Type:
        return Type(DType.INT32)


class TiledIndex(NamedTuple):
    """The index `(tile.index + offset) // page_size`, where `offset` is a scalar."""

    tile: Tile
    offset: Value
    page_size: int


def match_tiled_index(index: Value) -> TiledIndex | None:
    """Return `index` as a `TiledIndex`, ignoring its unit axes, or None."""
    match index:
        case Permute(source):
            return match_tiled_index(source)
        case Elementwise("floor_divide", (positions, Const(int(page_size)))) if page_size > 0:
            inner = match_tiled_index(positions)
            return inner and inner._replace(page_size=inner.page_size * page_size)
    terms = decompose_affine(index)
    match [(match_iota(term), scale) for term, scale in terms.items() if term.shape]:
        case [(TileIndex(tile), 1)]:
            offset = build_affine_sum({x: scale for x, scale in terms.items() if not x.shape})
            return None if tile in offset.free else TiledIndex(tile, offset, 1)
    return None


def clamp_to_runtime_sizes(kernel: Kernel) -> Kernel:
    """Clamp each tile loop to the run-time sizes of the axes that it indexes.

    This covers each `Load` and `Store`, and each other access that `clamp_loops` has covered.
    """
    bounds = _Bounds(kernel)

    def find_limits(loop: Loop) -> Iterator[tuple[TiledIndex, int, bool]]:
        for access in find_body_nodes(loop):
            if not isinstance(access, Load | Store | Gather | Scatter):
                continue
            for index, size in zip(access.index, access.buffer.type.static_shape, strict=True):
                tiled = match_tiled_index(index)
                if not (tiled and tiled.tile is loop.index and tiled.offset.free <= loop.free):
                    continue
                is_block_access = isinstance(access, Load | Store)
                size_terms: Terms = {ONE: size}
                is_clamped = size_terms in _shift_bounds("minimum", loop.end, tiled.offset)
                if (is_block_access or is_clamped) and not all(bounds.prove_bounds(index, size)):
                    yield tiled, size, is_block_access

    def clamp_loop(loop: Node) -> Node:
        if not isinstance(loop, Loop) or not isinstance(loop.index, Tile):
            return loop
        begins, ends = [loop.begin], [loop.end]
        for (_, offset, page_size), size, is_block_access in find_limits(loop):
            limit: Value = RuntimeSize(size)
            if page_size > 1:
                limit = apply(
                    "multiply", apply("minimum", limit, MAX_PAGED_POSITION // page_size), page_size
                )
            ends.append(apply("subtract", limit, offset))
            if is_block_access:
                begins.append(apply("subtract", 0, offset))
        begin = _reduce_values("maximum", simplify_nodes(begins))
        return loop.replace(begin=begin, end=_reduce_values("minimum", simplify_nodes(ends)))

    return replace_effects(kernel, rewrite(kernel.effects, clamp_loop))


def mask_out_of_bounds_accesses(kernel: Kernel) -> Kernel:
    """Add to the mask of each gather and scatter the bounds checks that cannot be proved."""
    bounds = _Bounds(kernel)

    @functools.cache
    def build_checks(index: Value, size: int, proofs: tuple[bool, bool]) -> Value:
        if isinstance(index, Permute):
            return Permute(build_checks(index.value, size, proofs), index.axes)
        limit = RuntimeSize(size) if match_tiled_index(index) else size
        checks = apply("greater_equal", index, 0), apply("less", index, limit)
        unproved = [x for x, is_proved in zip(checks, proofs, strict=True) if not is_proved]
        return _reduce_values("bitwise_and", unproved)

    def mask_access(node: Node, get_rebuilt: Rule) -> Node:
        access = node.map_operands(get_rebuilt)
        if not (isinstance(node, Gather | Scatter) and isinstance(access, Gather | Scatter)):
            return access
        masks = [access.mask] if access.mask else []
        for axis, size in enumerate(access.buffer.type.static_shape):
            proofs = bounds.prove_bounds(node.index[axis], size)
            if not all(proofs):
                masks.append(build_checks(access.index[axis], size, proofs))
        return access.replace(mask=_reduce_values("bitwise_and", masks)) if masks else access

    return replace_effects(kernel, transform_nodes(kernel.effects, mask_access))


def _reduce_values(op: str, values: Iterable[Value]) -> Value:
    """Combine the distinct `values` with the idempotent operation `op`."""
    return functools.reduce(functools.partial(apply, op), dict.fromkeys(values))


def _shift_bounds(op: str, bound: Value, offset: Value) -> Iterator[Terms]:
    """Yield the affine terms of `x + offset` for each `x` in `bound = op(x, ...)`."""
    for operand in flatten_operands(op, bound):
        if isinstance(operand, Elementwise) and operand.op == "negative":
            yield decompose_affine(apply("subtract", offset, *operand.args))
        else:
            yield decompose_affine(apply("add", operand, offset))


class _Bounds:
    """Proves indices of a kernel to be in bounds, from static intervals and from clamped loops."""

    def __init__(self, kernel: Kernel) -> None:
        self.loops: dict[Node, Loop] = {x.index: x for x in find_nodes(Loop, kernel.effects)}
        self._intervals: dict[Node, Interval] = {}

    def prove_bounds(self, index: Value, size: int) -> tuple[bool, bool]:
        """Return whether `index` is always at least 0, and whether it is always below `size`."""
        lower, upper = self._get_interval(index)
        if (tiled := match_tiled_index(index)) is None:
            return lower >= 0, upper < size
        loop = self.loops[tiled.tile]
        is_nonnegative = lower >= 0 or {} in _shift_bounds("maximum", loop.begin, tiled.offset)
        for terms in _shift_bounds("minimum", loop.end, tiled.offset):
            match [*terms.items()]:
                case [(limit, tiled.page_size)]:
                    operands = flatten_operands("minimum", limit)
                    if any(isinstance(x, RuntimeSize) and x.size == size for x in operands):
                        return is_nonnegative, True
        # The host checks a range against the run-time size only if static loops determine it.
        scalars = loop.begin, loop.end, tiled.offset
        outer_loops = [self.loops.get(variable) for x in scalars for variable in x.free]
        is_static = all(x and get_static_range(x) for x in outer_loops)
        return is_nonnegative, upper < size and is_static and not find_all_accesses(scalars)

    def _get_interval(self, value: Node) -> Interval:
        def is_leaf(node: Node) -> bool:
            return node in self._intervals or not isinstance(node, Elementwise)

        for node in walk_nodes([value], is_leaf):
            if node not in self._intervals:
                interval = self._compute_interval(node)
                fits_int32 = INT32_RANGE.contains_interval(interval)
                self._intervals[node] = interval if fits_int32 else INT32_RANGE
        return self._intervals[value]

    def _compute_interval(self, node: Node) -> Interval:
        match node:
            case Value() if node.dtype is not DType.INT32:
                return INT32_RANGE
            case Const(number):
                return Interval(int(number), int(number))
            case Iota(size):
                return Interval(0, size - 1)
            case (
                Permute(source) | Broadcast(source) | TileIndex(source) | TileBound(source, "begin")
            ):
                return self._get_interval(source)
            case Elementwise("remainder", (_, Const(divisor))) if divisor > 0:
                return Interval(0, int(divisor) - 1)
            case Elementwise("floor_divide", (dividend, Const(divisor))) if divisor > 0:
                return Interval(*(x // int(divisor) for x in self._get_interval(dividend)))
            case Elementwise(op, args) if op in _MONOTONIC_OPS:
                corners = getattr(np, op).outer(*map(self._get_interval, args))
                return Interval(int(corners.min()), int(corners.max()))
        if loop := self.loops.get(node):
            begin, end = map(self._get_interval, (loop.begin, loop.end))
            return Interval(begin.lower, end.upper - 1)
        return INT32_RANGE

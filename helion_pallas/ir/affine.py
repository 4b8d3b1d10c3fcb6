"""Affine decomposition of indices, and contiguity analysis of gathers and scatters."""

import functools
import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from helion_pallas.ir import build
from helion_pallas.ir.direct import IndexedAccess
from helion_pallas.ir.nodes import (
    Broadcast,
    Const,
    Elementwise,
    Iota,
    Node,
    Permute,
    Tile,
    TileBound,
    TileIndex,
    Value,
)
from helion_pallas.ir.ops import DType

ONE = build.make_const(1, DType.INT32)

type Terms = dict[Value, int]
"""An affine sum, as the coefficient of each term. The constant is the coefficient of `ONE`."""


@functools.lru_cache(4096)
def decompose_affine(index: Value) -> Terms:
    """Return the integer `index` as an affine sum. A non-affine subexpression is one term."""
    match index:
        case Const(number):
            return {ONE: int(number)} if number else {}
        case Elementwise("add" | "subtract" as op, (x, y)):
            coefficients = Counter(decompose_affine(x))
            if op == "add":
                coefficients.update(decompose_affine(y))
            else:
                coefficients.subtract(decompose_affine(y))
            return {term: coefficient for term, coefficient in coefficients.items() if coefficient}
        case Elementwise("negative", (x,)):
            return {term: -coefficient for term, coefficient in decompose_affine(x).items()}
        case Elementwise("multiply", (x, y)):
            for scale, other in ((decompose_affine(x), y), (decompose_affine(y), x)):
                if scale.keys() == {ONE}:
                    return {term: n * scale[ONE] for term, n in decompose_affine(other).items()}
        case Broadcast(value):
            return decompose_affine(value)
        case Permute(value, axes):
            return {
                Permute(x, axes) if x.shape else x: n for x, n in decompose_affine(value).items()
            }
    return {index: 1}


def build_affine_sum(terms: Mapping[Value, int]) -> Value:
    """Return the sum of each term times its coefficient: the inverse of `decompose_affine`."""
    summands: list[Value] = []
    for term, coefficient in terms.items():
        if not coefficient:
            continue
        if term is ONE:
            summands.append(build.make_const(coefficient, DType.INT32))
        elif coefficient == 1:
            summands.append(term)
        else:
            summands.append(build.apply("multiply", term, coefficient))
    add = functools.partial(build.apply, "add")
    return functools.reduce(add, summands) if summands else build.make_const(0, DType.INT32)


def flatten_operands(op: str, value: Value) -> list[Value]:
    """Return the operands of a tree of `op` nodes, such as `[a, b, c]` for `min(min(a, b), c)`."""
    if isinstance(value, Elementwise) and value.op == op:
        return [operand for arg in value.args for operand in flatten_operands(op, arg)]
    return [value]


def get_varying_axes(value: Value) -> set[int]:
    """Return the axes of `value` whose dimension is not 1."""
    return {axis for axis, dim in enumerate(value.shape) if dim != 1}


def match_iota(term: Value) -> TileIndex | Iota | None:
    """Return the `TileIndex` or `Iota` that `term` is, ignoring `Permute` nodes, or None."""
    while isinstance(term, Permute):
        term = term.value
    return term if isinstance(term, TileIndex | Iota) else None


def get_divisibility(value: Value, tile_divisors: Mapping[Node, int]) -> int:
    """Return an integer that divides `value`, given a divisor of each tile's `begin`."""
    divisors = []
    for term, coefficient in decompose_affine(value).items():
        if isinstance(term, TileBound) and term.edge == "begin":
            divisors.append(coefficient * tile_divisors.get(term.tile, 1))
        else:
            divisors.append(coefficient)
    return math.gcd(*divisors)


def get_tile_offset(tile: Tile, start: Value) -> Terms | None:
    """Return the terms of `start - tile.begin`, or None if they depend on `tile`."""
    tile_terms = {x: n for x, n in decompose_affine(start).items() if tile in x.free}
    match [*tile_terms.items()]:
        case [(TileBound(_, "begin"), 1)]:
            return {x: n for x, n in decompose_affine(start).items() if x not in tile_terms}
    return None


class AxisIndex(NamedTuple):
    """The index of a gather or scatter along one buffer axis: `start` plus an optional iota."""

    start: Value
    """The first index. It may vary along the result's gathered, non-contiguous axes."""
    axis: int | None
    """The result axis along which the index increases by 1, or None if it is only `start`."""


def analyze_contiguity(access: IndexedAccess) -> list[AxisIndex]:
    """Return an `AxisIndex` for each axis of the buffer of `access`."""
    sums = [decompose_affine(index) for index in access.index]
    use_counts = Counter(
        axis for terms in sums for term in terms for axis in get_varying_axes(term)
    )
    axis_indices = []
    for terms in sums:
        contiguous_terms = {
            axis: term
            for term, coefficient in terms.items()
            for axis in get_varying_axes(term)
            if coefficient == 1 and use_counts[axis] == 1 and match_iota(term)
        }
        axis, start_terms = max(contiguous_terms, default=None), dict(terms)
        if axis is not None:
            del start_terms[contiguous_terms[axis]]
            if isinstance(iota := match_iota(contiguous_terms[axis]), TileIndex):
                start_terms = {TileBound(iota.tile, "begin"): 1} | start_terms
        axis_indices.append(AxisIndex(build_affine_sum(start_terms), axis))
    return axis_indices

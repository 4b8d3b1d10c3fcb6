"""Constant bounds on an index, from the bounds of the loops that enclose it."""

import math
from collections import Counter
from collections.abc import Mapping

from helion_pallas.ir import build
from helion_pallas.ir.affine import ONE, decompose_affine, flatten_operands, match_iota
from helion_pallas.ir.nodes import (
    Const,
    Elementwise,
    Iota,
    Loop,
    Node,
    Permute,
    TileBound,
    TileIndex,
    Value,
)


def is_in_bounds(index: Value, size: int, loops: Mapping[Node, Loop]) -> bool:
    """Return whether `index` is provably in `[0, size)`, except in the tail of a tile."""
    lower, upper = compute_bounds(index, loops)
    return lower >= 0 and upper < size


def compute_bounds(value: Value, loops: Mapping[Node, Loop]) -> tuple[float, float]:
    """Return inclusive bounds on the int32 `value`, which may be infinite.

    `loops` maps each index variable to its loop, with inner loops first.
    """
    terms = decompose_affine(value)
    negated_terms = {term: -coefficient for term, coefficient in terms.items()}
    lower, upper = -_compute_maximum(negated_terms, loops), _compute_maximum(terms, loops)
    may_wrap_around = [*terms.values()] != [1] and not -(2**31) <= lower <= upper < 2**31
    return (-math.inf, math.inf) if may_wrap_around else (lower, upper)


def _compute_maximum(terms: Mapping[Value, int], loops: Mapping[Node, Loop]) -> float:
    """Return an upper bound on an affine sum, by replacing loop indices with their bounds."""
    terms = {term: coefficient for term, coefficient in terms.items() if coefficient}
    terms_by_index = {_match_loop_index(term): term for term in terms}
    loop = next((loop for index, loop in loops.items() if index in terms_by_index), None)
    if loop is None:
        return sum(n * _bound_term(term, loops)[n > 0] for term, n in terms.items())
    coefficient = terms.pop(terms_by_index[loop.index])
    if coefficient > 0:
        bounds = [build.apply("subtract", x, 1) for x in flatten_operands("minimum", loop.end)]
    else:
        bounds = list(flatten_operands("maximum", loop.begin))
    maxima = []
    for bound in bounds:
        substituted = Counter(terms)
        substituted.update({x: n * coefficient for x, n in decompose_affine(bound).items()})
        maxima.append(_compute_maximum(substituted, loops))
    return min(maxima)


def _match_loop_index(term: Value) -> Node:
    """Return the tile whose positions `term` holds, or otherwise `term` itself."""
    if isinstance(term, TileBound) and term.edge == "begin":
        return term.tile
    iota = match_iota(term)
    return iota.tile if isinstance(iota, TileIndex) else term


def _bound_term(term: Value, loops: Mapping[Node, Loop]) -> tuple[float, float]:
    """Return bounds on a term that is neither affine nor a loop index."""
    match term:
        case Const() if term is ONE:
            return 1, 1
        case Iota(size):
            return 0, size - 1
        case Permute(value):
            return compute_bounds(value, loops)
        case Elementwise("minimum" | "maximum" as op, args):
            lowers, uppers = zip(*(compute_bounds(arg, loops) for arg in args), strict=True)
            return (min(lowers), min(uppers)) if op == "minimum" else (max(lowers), max(uppers))
        case Elementwise("floor_divide", (dividend, Const(int(divisor)))) if divisor > 0:
            lower, upper = compute_bounds(dividend, loops)
            if math.isfinite(upper - lower):
                return lower // divisor, upper // divisor
        case Elementwise("remainder", (_, Const(int(divisor)))) if divisor > 0:
            return 0, divisor - 1
    return -math.inf, math.inf

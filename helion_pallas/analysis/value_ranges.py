"""Symbolic interval arithmetic over a block. The bounds are scalar IR, evaluated at run time."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from helion_pallas.ir import build
from helion_pallas.ir.build import apply
from helion_pallas.ir.graph import walk_nodes
from helion_pallas.ir.nodes import (
    BlockMaskQuery,
    Broadcast,
    Cast,
    Const,
    Elementwise,
    Iota,
    Load,
    Node,
    Permute,
    TileBound,
    TileIndex,
    Value,
)
from helion_pallas.ir.ops import DType


class Range(NamedTuple):
    """Scalars that bound every element of a value, inclusively.

    For a boolean, `lower` is true only if all elements are, and `upper` is false only if none is.
    """

    lower: Value
    upper: Value


FALSE = build.make_const(False, DType.BOOL)
TRUE = build.make_const(True, DType.BOOL)
_UNKNOWN_CONDITION = Range(FALSE, TRUE)


def compute_condition_range(condition: Value, is_invariant: Callable[[Node], bool]) -> Range:
    """Bound `condition` in terms of tile bounds and of the scalars that `is_invariant` accepts."""
    ranges: dict[Node, Range | None] = {}
    for node in walk_nodes(
        [condition], stop=lambda node: is_invariant(node) or isinstance(node, Load)
    ):
        if not isinstance(node, Value):
            continue
        bounds = Range(node, node) if is_invariant(node) else _compute_range(node, ranges.get)
        if bounds is None and node.dtype is DType.BOOL:
            bounds = _UNKNOWN_CONDITION
        ranges[node] = bounds
    return ranges[condition] or _UNKNOWN_CONDITION


def _compute_range(node: Value, get_range: Callable[[Node], Range | None]) -> Range | None:
    """Return the range of `node` from those of its operands, or None if it is unknown."""
    if node.dtype.is_float:
        return None
    match node:
        case TileIndex(tile):
            return Range(TileBound(tile, "begin"), apply("subtract", TileBound(tile, "end"), 1))
        case Iota(size):
            return Range(build.make_const(0, DType.INT32), build.make_const(size - 1, DType.INT32))
        case Permute(value) | Broadcast(value):
            return get_range(value)
        case Cast(value, DType.INT32) if value.dtype is DType.BOOL and (bounds := get_range(value)):
            return Range(*(build.cast_value(bound, DType.INT32) for bound in bounds))
        case Load(mask, (TileIndex(rows), TileIndex(columns))) if mask.dtype is DType.BOOL:
            all_set = BlockMaskQuery(mask, rows, columns, full=True)
            any_set = BlockMaskQuery(mask, rows, columns, full=False)
            return Range(all_set, any_set)
        case Elementwise(op, args) if not args[-1].dtype.is_float:
            operands = [bounds for arg in args if (bounds := get_range(arg))]
            if len(operands) != len(args):
                return None
            if args[-1].dtype is DType.BOOL:
                return _compute_boolean_range(op, operands)
            return _compute_integer_range(op, operands)
    return None


def _apply_monotonic(op: str, a: Range, b: Range) -> Range:
    """Return the range of `op(a, b)`, where `op` is non-decreasing in both operands."""
    return Range(apply(op, a.lower, b.lower), apply(op, a.upper, b.upper))


def _apply_mixed_monotonic(op: str, a: Range, b: Range) -> Range:
    """Return the range of `op(a, b)`, for an `op` non-decreasing in `a`, non-increasing in `b`."""
    return Range(apply(op, a.lower, b.upper), apply(op, a.upper, b.lower))


def _invert_range(a: Range) -> Range:
    return Range(apply("invert", a.upper), apply("invert", a.lower))


def _compute_hull(values: Iterable[Value]) -> Range:
    """Return the smallest range that contains all the scalars in `values`."""
    first, *others = values
    lower = upper = first
    for value in others:
        lower = apply("minimum", lower, value)
        upper = apply("maximum", upper, value)
    return Range(lower, upper)


def _compute_boolean_range(op: str, operands: list[Range]) -> Range | None:
    match op, operands:
        case "invert", [a]:
            return _invert_range(a)
        case "bitwise_and" | "bitwise_or", [a, b]:
            return _apply_monotonic(op, a, b)
        case "where", [condition, a, b]:
            true_branch = _apply_monotonic("bitwise_and", condition, a)
            false_branch = _apply_monotonic("bitwise_and", _invert_range(condition), b)
            return _apply_monotonic("bitwise_or", true_branch, false_branch)
    return None


def _compute_integer_range(op: str, operands: list[Range]) -> Range | None:
    match op, operands:
        case "add" | "minimum" | "maximum", [a, b]:
            return _apply_monotonic(op, a, b)
        case "subtract" | "greater" | "greater_equal", [a, b]:
            return _apply_mixed_monotonic(op, a, b)
        case "less" | "less_equal", [a, b]:
            return _apply_mixed_monotonic(op.replace("less", "greater"), b, a)
        case "equal" | "not_equal", [a, b]:
            greater_equal = _apply_mixed_monotonic("greater_equal", a, b)
            less_equal = _apply_mixed_monotonic("greater_equal", b, a)
            equal = _apply_monotonic("bitwise_and", greater_equal, less_equal)
            return equal if op == "equal" else _invert_range(equal)
        case "negative", [a]:
            return Range(apply(op, a.upper), apply(op, a.lower))
        case "abs", [a]:
            distance_below_zero = apply("maximum", apply("negative", a.upper), 0)
            upper = apply("maximum", a.upper, apply("negative", a.lower))
            return Range(apply("maximum", a.lower, distance_below_zero), upper)
        case "multiply", [a, b]:
            # `dict.fromkeys` drops the duplicate bound of an invariant scalar.
            products = [apply(op, x, y) for x in dict.fromkeys(a) for y in dict.fromkeys(b)]
            return _compute_hull(products)
        case "floor_divide", [a, Range(Const(divisor)) as b] if b.lower is b.upper and divisor > 0:
            return _apply_monotonic(op, a, b)
        case "where", [condition, a, b]:
            hull = _compute_hull([*a, *b])
            bounds = []
            for true_bound, false_bound, hull_bound in zip(a, b, hull, strict=True):
                unless_all_true = apply("where", condition.upper, hull_bound, false_bound)
                bounds.append(apply("where", condition.lower, true_bound, unless_all_true))
            return Range(*bounds)
    return None

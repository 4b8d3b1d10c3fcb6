"""Rules for the ATen operations that reduce or rearrange a value. Importing registers them."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from helion_pallas.frontend import data_movement
from helion_pallas.frontend.aten import (
    RULES,
    Rule,
    UnknownOperation,
    Unsupported,
    check_index_limit,
    rule,
)
from helion_pallas.ir import build
from helion_pallas.ir.build import Operand, apply
from helion_pallas.ir.direct import build_dynamic_slice, expand_to_rank
from helion_pallas.ir.indices import build_range_index
from helion_pallas.ir.nodes import Dim, Permute, Reduce, Tile, Type, Value
from helion_pallas.ir.ops import DType, get_identity

type Dims = int | Sequence[int] | None


def normalize_axes(x: Value, dim: Dims) -> list[int]:
    """Return the sorted, non-negative axes of `x` that `dim` names. None or [] names all."""
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return sorted({axis % len(x.shape) for axis in dims}) if x.shape else []


def insert_unit_axes(value: Value, axes: Sequence[int]) -> Value:
    """Return `value` with new axes of size 1, which are the `axes` of the result."""
    source_axes = iter(range(len(value.shape)))
    rank = len(value.shape) + len(axes)
    return Permute(
        value, tuple(None if axis in axes else next(source_axes) for axis in range(rank))
    )


def _reduce_axes(op: str, x: Value, dim: Dims, keepdim: bool) -> Value:
    """Reduce `x` over `dim` with `op`: "sum", "max", "min" or "multiply"."""
    axes = normalize_axes(x, dim)
    value = build.cast_value(x, build.promote_dtypes([x, 0]).widened)
    for axis in reversed(axes):
        if op == "multiply":
            (value,) = data_movement.build_reduce(_build_combiner(op), [value], axis)
        else:
            value = Reduce(op, value, axis)
    return insert_unit_axes(value, axes) if keepdim else value


def _build_combiner(op: str) -> data_movement.Combine:
    return lambda left, right: [apply(op, *left, *right)]


def _count_elements(x: Value, dim: Dims) -> Operand:
    """Return the number of in-bounds elements that a reduction of `x` over `dim` combines."""
    extents = [build.get_extent(x.shape[axis]) for axis in normalize_axes(x, dim)]
    return functools.reduce(lambda a, b: apply("multiply", a, b), extents or [1])


def _widen_to_accumulator(x: Value, result: Type) -> Value:
    """Convert `x` to the type that torch accumulates in, if that is wider."""
    if result.dtype is DType.INT64:
        return build.cast_value(x, DType.INT64)
    return (
        x if x.dtype.is_float or not result.dtype.is_float else build.cast_value(x, DType.FLOAT32)
    )


def _build_reduction_rule(op: str) -> Rule:
    def reduce_value(
        result: Type, x: Value, dim: Dims = None, keepdim: bool = False, **_: Any
    ) -> Value:
        return _reduce_axes(op, _widen_to_accumulator(x, result), dim, keepdim)

    return reduce_value


def _build_boolean_reduction_rule(op: str) -> Rule:
    """Return the rule for `any` if `op` is "max", or for `all` if it is "min"."""

    def reduce_value(_: Type, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        return apply("greater", _reduce_axes(op, build.cast_value(x, DType.BOOL), dim, keepdim), 0)

    return reduce_value


def _build_arg_reduction_rule(op: str) -> Rule:
    """Return the rule for `argmax` or `argmin`, where `op` is "max" or "min"."""

    def find_index(_: Type, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        """Return the first extremum's index within the tile. NaN is an extremum, as in torch."""
        axes = normalize_axes(x, dim)
        check_index_limit(
            math.prod(size for axis in axes if isinstance(size := x.shape[axis], int)),
            f"The element count of this `arg{op}`",
            "Reduce one axis at a time.",
        )
        flat_index: Operand = 0
        for axis in axes:
            flat_index = apply("multiply", flat_index, build.get_extent(x.shape[axis]))
            flat_index = apply("add", flat_index, data_movement.build_iota(x, axis))
        is_extremum = apply("equal", x, _reduce_axes(op, x, dim, keepdim=True))
        if x.dtype.is_float:
            is_extremum = apply("bitwise_or", is_extremum, apply("not_equal", x, x))
        candidates = apply("where", is_extremum, flat_index, get_identity("min", DType.INT32))
        return _reduce_axes("min", candidates, dim, keepdim)

    return find_index


def _build_extremum_rule(op: str) -> Rule:
    """Return the rule for all overloads of `torch.max` or `torch.min`, which `op` names."""

    def find_extremum(result: Type, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Value):
            return apply(f"{op}imum", x, dim)
        extremum = _reduce_axes(op, x, dim, keepdim)
        if dim is None:
            return extremum
        return extremum, _build_arg_reduction_rule(op)(result, x, dim, keepdim)

    return find_extremum


def _build_scan_rule(op: str) -> Rule:
    def scan_value(result: Type, x: Value, dim: int, **_: Any) -> Value:
        values = [build.cast_value(x, result.dtype.widened)]
        axis = dim % len(x.shape)
        return data_movement.build_scan(_build_combiner(op), values, axis, reverse=False)[0]

    return scan_value


RULES |= {
    "sum": _build_reduction_rule("sum"),
    "amax": _build_reduction_rule("max"),
    "amin": _build_reduction_rule("min"),
    "prod": _build_reduction_rule("multiply"),
    "any": _build_boolean_reduction_rule("max"),
    "all": _build_boolean_reduction_rule("min"),
    "argmax": _build_arg_reduction_rule("max"),
    "argmin": _build_arg_reduction_rule("min"),
    "max": _build_extremum_rule("max"),
    "min": _build_extremum_rule("min"),
    "cumsum": _build_scan_rule("add"),
    "cumprod": _build_scan_rule("multiply"),
}


@rule("mean")
def _compute_mean(_: Type, x: Value, dim: Dims = None, keepdim: bool = False, **__: Any) -> Value:
    return apply("divide", _reduce_axes("sum", x, dim, keepdim), _count_elements(x, dim))


@rule("var")
def _compute_variance(
    result: Type, x: Value, dim: Dims = None, correction: Any = None, keepdim: bool = False
) -> Value:
    deviation = apply("subtract", x, _compute_mean(result, x, dim, keepdim=True))
    count = apply("subtract", _count_elements(x, dim), 1 if correction is None else correction)
    sum_of_squares = _reduce_axes("sum", apply("multiply", deviation, deviation), dim, keepdim)
    return apply("divide", sum_of_squares, apply("maximum", count, 0))


@rule("std")
def _compute_standard_deviation(result: Type, *args: Any, **kwargs: Any) -> Value:
    return apply("sqrt", _compute_variance(result, *args, **kwargs))


@rule("var_mean")
def _compute_variance_and_mean(result: Type, x: Value, dim: Dims = None, **options: Any) -> Any:
    keepdim = options.get("keepdim", False)
    return _compute_variance(result, x, dim, **options), _compute_mean(result, x, dim, keepdim)


@rule("mv")
def _multiply_matrix_vector(_: Type, matrix: Value, vector: Value) -> Value:
    return _reduce_axes("sum", apply("multiply", matrix, vector), -1, keepdim=False)


@rule("gather")
def _gather_elements(_: Type, x: Value, dim: int, index: Value, **__: Any) -> Value:
    axis = dim % len(x.shape)
    if any(a != b for i, (a, b) in enumerate(zip(x.shape, index.shape, strict=True)) if i != axis):
        raise Unsupported(
            "The index of `gather` must have the value's size on every other axis.",
            "Expand it, or index the tensor itself, as in `x[rows[:, None], columns]`.",
        )
    return data_movement.build_gather(x, axis, index)


@rule("flip")
def _flip_axes(_: Type, x: Value, dims: Sequence[int]) -> Value:
    for axis in normalize_axes(x, dims):
        last_index = apply("subtract", build.get_extent(x.shape[axis]), 1)
        x = data_movement.build_gather(
            x, axis, apply("subtract", last_index, data_movement.build_iota(x, axis))
        )
    return x


def _sort_by_rank(x: Value, dim: int, descending: bool, count: Dim) -> tuple[Value, Value]:
    """Return the first `count` values of `x` in stable sorted order along `dim`, and their indices.

    The rank of an element is the number of elements that precede it, so the cost is quadratic.
    """
    axis = dim % len(x.shape)
    element = data_movement.insert_axis(x, axis + 1)
    other_element = data_movement.insert_axis(x, axis)
    element_index = data_movement.build_iota(element, axis)
    other_index = data_movement.build_iota(other_element, axis + 1)
    low, high = (element, other_element) if descending else (other_element, element)

    def is_less(a: Value, b: Value) -> Value:
        """Return `a < b`, where NaN is the largest value, as in torch."""
        only_b_is_nan = apply("bitwise_and", apply("not_equal", b, b), apply("equal", a, a))
        return apply("bitwise_or", apply("less", a, b), only_b_is_nan)

    precedes_in_tie = apply(
        "bitwise_and",
        apply("less", other_index, element_index),
        apply("invert", is_less(high, low)),
    )
    rank = _reduce_axes(
        "sum", apply("bitwise_or", is_less(low, high), precedes_in_tie), axis + 1, True
    )
    output_indices = expand_to_rank(
        build.build_local_positions(count), axis + 1, len(element.shape)
    )
    has_rank = apply("equal", rank, output_indices)
    sorted_values = data_movement.build_select(element, axis, has_rank)
    return sorted_values, data_movement.build_select(element_index, axis, has_rank)


@rule("sort")
def _sort_values(_: Type, x: Value, dim: int = -1, descending: bool = False, **__: Any) -> Any:
    return _sort_by_rank(x, dim, descending, x.shape[dim])


@rule("topk")
def _select_top_k(_: Type, x: Value, k: int, dim: int = -1, largest: bool = True, *__: Any) -> Any:
    return _sort_by_rank(x, dim, largest, k)


@rule("roll")
def _roll_axes(_: Type, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    if not dims and len(x.shape) > 1:
        raise UnknownOperation("roll over all axes")
    for shift, dim in zip(shifts, dims or [0], strict=True):
        axis = dim % len(x.shape)
        indices = data_movement.build_iota(x, axis)
        extent = build.get_extent(x.shape[axis])
        offset = apply("remainder", shift, extent)
        wrapped = build_dynamic_slice(x, axis, apply("subtract", extent, offset))
        shifted = build_dynamic_slice(x, axis, apply("subtract", 0, offset))
        x = apply("where", apply("less", indices, offset), wrapped, shifted)
    return x


@rule("cat")
def _concatenate_parts(result: Type, parts: Sequence[Value], dim: int = 0) -> Value:
    axis = dim % len(result.shape)
    if any(isinstance(part.shape[axis], Tile) for part in parts):
        raise Unsupported(
            "`cat` along a tile's axis is not supported.", "Store each part with its own index."
        )
    return data_movement.build_concatenate(
        [build.cast_value(part, result.dtype) for part in parts], axis
    )


@rule("stack")
def _stack_parts(result: Type, parts: Sequence[Value], dim: int = 0) -> Value:
    axis = dim % len(result.shape)
    return _concatenate_parts(
        result, [data_movement.insert_axis(part, axis) for part in parts], axis
    )


@rule("join")
def _join_parts(result: Type, *parts: Value) -> Value:
    """Return `hl.join(*parts)`, which stacks `parts` along a new last axis."""
    return _stack_parts(result, [build.broadcast_to(part, result.shape[:-1]) for part in parts], -1)


@rule("select")
def _select_index(_: Type, x: Value, dim: int, index: int) -> Value:
    axis = dim % len(x.shape)
    normalized_index = apply("add", build.get_extent(x.shape[axis]), index) if index < 0 else index
    return data_movement.extract_element(x, axis, normalized_index)


@rule("slice")
def _slice_value(result: Type, x: Value, dim: int = 0, *bounds: Any) -> Value:
    return x if result.shape == x.shape else _slice_axis(x, dim, *bounds)


def _slice_axis(x: Value, dim: int, *bounds: Any) -> Value:
    """Return `x` indexed with `slice(*bounds)` along `dim`."""
    axis, size = dim % len(x.shape), x.shape[dim]
    if isinstance(size, Tile) or not all(isinstance(bound, int | None) for bound in bounds):
        raise Unsupported(
            "A value can be sliced only with fixed bounds, along an axis of fixed size.",
            "Select with `torch.where` on `tile.index` or `hl.arange`.",
        )
    indices = range(size)[slice(*bounds, *[None] * (3 - len(bounds)))]
    if indices.step == 1:
        return build_dynamic_slice(x, axis, indices.start, len(indices))
    return data_movement.build_gather(
        x, axis, expand_to_rank(build_range_index(indices), axis, len(x.shape))
    )


@rule("split", "split_with_sizes")
def _split_value(_: Type, x: Value, sizes: Any = None, dim: int = 0) -> Any:
    if sizes is None:  # This is `hl.split`, the inverse of `hl.join`.
        return tuple(data_movement.extract_element(x, len(x.shape) - 1, i) for i in range(2))
    size = length if isinstance(length := x.shape[dim], int) else 1
    starts = (
        range(0, size, sizes) if isinstance(sizes, int) else itertools.accumulate([0, *sizes[:-1]])
    )
    bounds = itertools.pairwise([*starts, None])
    return tuple(_slice_axis(x, dim, *pair) for pair in bounds)


@rule("view", "reshape", "_unsafe_view", "squeeze")
def _reshape_value(result: Type, x: Value, *_: Any) -> Value:
    if result.dtype is not x.dtype:
        raise Unsupported(
            "Inside a device loop, a value cannot be viewed as another dtype.",
            "View the tensor in host code, before the loop. That copies nothing.",
        )
    if x.shape == result.shape:
        return x
    kept_axes = tuple(axis for axis, dim in enumerate(x.shape) if dim != 1)
    first_axis, old, new = data_movement.find_changed_dims(x.shape, result.shape)
    if old or new:
        old_sizes, new_sizes = ([*map(data_movement.get_fixed_size, dims)] for dims in (old, new))
        x = _replace_dims(Permute(x, kept_axes), first_axis, old_sizes)
        x = data_movement.build_reshape(x, first_axis, old_sizes, new_sizes)
        x = _replace_dims(x, first_axis, new)
        kept_axes = tuple(range(len(x.shape)))
    axes = iter(kept_axes)
    return Permute(x, tuple(None if dim == 1 else next(axes) for dim in result.shape))


def _replace_dims(value: Value, first_axis: int, dims: Sequence[Dim]) -> Value:
    """Return `value` with its dimensions from `first_axis` on replaced by `dims`.

    Each replacement exchanges a tile and an integer of the same size.
    """
    for axis, dim in enumerate(dims, first_axis):
        if value.shape[axis] != dim:
            value = build_dynamic_slice(value, axis, 0, dim)
    return value

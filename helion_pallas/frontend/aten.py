"""The table of rules that translate ATen operations to IR, for both host and device code."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from helion_pallas.errors import CompileError, Location
from helion_pallas.ir import build
from helion_pallas.ir.build import Operand, apply
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.indices import MAX_INDEX
from helion_pallas.ir.nodes import (
    Const,
    Declared,
    Detach,
    Dot,
    Elementwise,
    Permute,
    Type,
    Value,
    use_location,
)
from helion_pallas.ir.ops import DType

DTYPES = {getattr(torch, dtype.value): dtype for dtype in DType}
_FLOAT32_PRECISION = 24
_MAX_CONTRACTION_TILE = 8192


class Unsupported(Exception):
    """Raised with the arguments `(problem, suggestion)` where the source location is unknown.

    `attribute_to_location` converts it to a `CompileError`.
    """


@contextmanager
def attribute_to_location(location: Location) -> Iterator[None]:
    """Give `location` to the nodes built in this context, and to any `Unsupported` error."""
    try:
        with use_location(location):
            yield
    except Unsupported as error:
        problem, suggestion = error.args
        raise CompileError(problem, location, suggestion) from None


class UnknownOperation(Unsupported):
    """The operation `name` has no rule."""

    def __init__(self, name: str) -> None:
        suggestion = "Write it with the operations listed in docs/language.md."
        super().__init__(f"`{name}` is not supported.", suggestion)


def check_index_limit(number: int, description: str, suggestion: str) -> None:
    """Raise `Unsupported` if `number`, which `description` names, cannot be an int32 index."""
    if abs(number) > MAX_INDEX:
        raise Unsupported(
            f"{description} is {number:,}. The maximum magnitude is {MAX_INDEX:,}.", suggestion
        )


def convert_torch_dtype(dtype: torch.dtype) -> DType:
    if dtype not in DTYPES:
        raise Unsupported(f"{dtype} is not supported.", "Use float32, or a signed integer type.")
    return DTYPES[dtype]


# A rule receives the result's `Type`, followed by the arguments of the ATen operation.
type Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def translate_operation(name: str, result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the IR for the ATen operation `name` applied to `args` and `kwargs`.

    `result` is the `Type` that torch infers, or a sequence of types for an operation with several
    results. The return value is a `Value`, or a tuple of values, with those types.
    """
    if name not in RULES:
        raise UnknownOperation(name)
    if isinstance(result, Type):
        return _convert_to_type(RULES[name](result, *args, **kwargs), result)
    values = RULES[name](result[0], *args, **kwargs)
    return tuple(map(_convert_to_type, values, result, strict=True))


def _convert_to_type(value: Operand, result: Type) -> Value:
    """Cast and broadcast `value` to the dtype and shape of `result`."""
    if (
        result.dtype.is_storage_only
        and isinstance(value, Elementwise)
        and not result.dtype.is_float
    ):
        value = _wrap_integer(build.cast_value(value, DType.INT32), result.dtype)
    return build.broadcast_to(build.cast_value(value, result.dtype, implicit=True), result.shape)


def _wrap_integer(value: Value, dtype: DType) -> Value:
    """Wrap an int32 `value` to the range of the narrower `dtype`, as overflow in `dtype` would."""
    limits = torch.iinfo(getattr(torch, dtype.value))
    low_bits = apply("bitwise_and", apply("subtract", value, limits.min), limits.max - limits.min)
    return apply("add", low_bits, limits.min)


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Return a decorator that registers a rule for the ATen operations `names`."""

    def register_rule(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register_rule


def scale_value(x: Operand, factor: Operand) -> Operand:
    """Return `x * factor`, omitting a multiplication by 1."""
    return x if factor == 1 else apply("multiply", x, factor)


@rule("_to_copy", "convert_element_type")
def _convert_dtype(result: Type, x: Operand, *_: Any, **__: Any) -> Operand:
    if result.dtype is DType.FLOAT8_E4M3 and build.get_dtype(x) is not result.dtype:
        x = _saturate_float8(x)
    return build.cast_value(x, result.dtype)


def _saturate_float8(x: Operand) -> Operand:
    """Clamp `x` to the range of float8_e4m3fn. Torch saturates, where XLA gives NaN."""
    limit = torch.finfo(torch.float8_e4m3fn).max
    match x:
        case Elementwise("minimum", (Elementwise("maximum", (_, Const(lower))), Const(upper))):
            if -limit <= lower <= upper <= limit:
                return x
    return apply("minimum", apply("maximum", x, -limit), limit)


@rule("clone", "alias", "expand", "_mask_to", "view_of", "lift_fresh")
def _forward_input(_: Type, x: Operand, *__: Any, **___: Any) -> Operand:
    return x


@rule("detach")
def _detach_value(result: Type, x: Value) -> Operand:
    return Detach(x, x.dtype) if result.dtype.is_float and find_nodes(Declared, [x]) else x


@rule("copy", "fill")
def _forward_source(_: Type, __: Any, value: Operand, *___: Any) -> Operand:
    return value


@rule("broadcast_in_dim")
def _broadcast_in_dim(result: Type, x: Value, _: Any, axes: Sequence[int]) -> Operand:
    return Permute(x, tuple(axes.index(a) if a in axes else None for a in range(len(result.shape))))


@rule("scalar_tensor", "_constant_tensor")
def _build_scalar(_: Type, value: Operand, *__: Any, **___: Any) -> Operand:
    return value


@rule("full", "full_like")
def _build_full(_: Type, __: Any, value: Operand, *___: Any, **____: Any) -> Operand:
    return value


@rule("new_full")
def _build_new_full(_: Type, __: Any, ___: Any, value: Operand, **____: Any) -> Operand:
    return value


RULES |= dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), lambda *_, **__: 0)
RULES |= dict.fromkeys(("empty", "empty_like", "new_empty"), RULES["zeros"])
RULES |= dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_, **__: 1)


def _build_sequence(result: Type, start: Operand, step: Operand) -> Operand:
    """Return `start + i * step` for each index `i` of the one axis of `result`."""
    steps = scale_value(
        build.cast_value(build.build_local_positions(*result.shape), result.dtype.widened), step
    )
    return steps if start == 0 else apply("add", steps, start)


@rule("iota")
def _build_iota(result: Type, _: Any, start: Operand, step: Operand, **__: Any) -> Operand:
    return _build_sequence(result, start, step)


@rule("arange")
def _build_arange(result: Type, *bounds: Operand, **_: Any) -> Operand:
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    return _build_sequence(result, start, step)


@rule("permute")
def _permute_axes(_: Type, x: Value, order: Sequence[int]) -> Operand:
    return Permute(x, tuple(axis % len(order) for axis in order))


@rule("transpose", "t")
def _transpose_axes(_: Type, x: Value, first: int = 0, second: int = -1) -> Operand:
    order = list(range(len(x.shape)))
    order[first], order[second] = order[second], order[first]
    return Permute(x, tuple(order))


@rule("unsqueeze")
def _insert_unit_axis(result: Type, x: Value, axis: int) -> Operand:
    order: list[int | None] = list(range(len(x.shape)))
    order.insert(axis % len(result.shape), None)
    return Permute(x, tuple(order))


@rule("subscript")
def _build_subscript(_: Type, x: Value, index: Sequence[Any]) -> Operand:
    if any(item not in (None, slice(None)) for item in index):
        raise _create_subscript_error()
    axes = iter(range(len(x.shape)))
    return Permute(x, (*(None if item is None else next(axes) for item in index), *axes))


def _create_subscript_error() -> Unsupported:
    return Unsupported(
        "Inside a device loop, a value can be indexed only with `:` and `None`.",
        "Slice the tensor in host code, or select with `torch.where` on `hl.arange`.",
    )


@rule("mm", "bmm", "dot")
def _build_matmul(
    _: Type, lhs: Value, rhs: Value, acc: Value | None = None, __: Any = None
) -> Operand:
    if len(lhs.shape) == len(rhs.shape) == 1:
        return RULES["mv"](_, lhs, rhs)
    dtype = build.promote_dtypes([lhs, rhs])
    is_int8 = lhs.dtype is rhs.dtype is DType.INT8
    if not (dtype.is_float or is_int8) or len(lhs.shape) < 2 or lhs.shape[:-2] != rhs.shape[:-2]:
        raise Unsupported(
            f"A matmul of {lhs.type} and {rhs.type} is not supported.",
            "Multiply two matrices of floats or of int8, or two equal batches of them.",
        )
    if is_int8:
        product = _build_int8_matmul(lhs, rhs)
    else:
        product = Dot(build.cast_value(lhs, dtype), build.cast_value(rhs, dtype))
    return product if acc is None else apply("add", acc, product)


def _build_int8_matmul(lhs: Value, rhs: Value) -> Value:
    """Return the int32 matmul of the int8 values `lhs` [..., m, k] and `rhs` [..., k, n].

    `lhs` is split into groups of bits small enough for each float32 accumulation to be exact.
    """
    contraction_size = lhs.shape[-1] if isinstance(lhs.shape[-1], int) else _MAX_CONTRACTION_TILE
    digit_bits = max(_FLOAT32_PRECISION - 7 - (contraction_size - 1).bit_length(), 1)
    terms = []
    for shift in range(0, 8, digit_bits):
        digits = apply("right_shift", lhs, shift)
        if shift + digit_bits < 8:
            digits = apply("bitwise_and", digits, 2**digit_bits - 1)
        product = Dot(
            build.cast_value(digits, DType.BFLOAT16), build.cast_value(rhs, DType.BFLOAT16)
        )
        terms.append(apply("left_shift", build.cast_value(product, DType.INT32), shift))
    return functools.reduce(functools.partial(apply, "add"), terms)


@rule("addmm", "baddbmm")
def _add_matmul(
    result: Type, acc: Value, lhs: Value, rhs: Value, beta: Operand = 1, alpha: Operand = 1
) -> Operand:
    product = scale_value(_build_matmul(result, lhs, rhs), alpha)
    return product if beta == 0 else apply("add", scale_value(acc, beta), product)

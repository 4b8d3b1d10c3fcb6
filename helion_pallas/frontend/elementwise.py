"""Rules for the elementwise ATen operations. Importing this module registers them.

Each rule receives the result's `Type`, followed by the arguments of the ATen operation, and matches
torch's result on every input.
"""

import functools
import math

import torch

from helion_pallas.frontend.aten import RULES, Rule, Unsupported, rule, scale_value
from helion_pallas.ir import build
from helion_pallas.ir.build import Operand, apply
from helion_pallas.ir.nodes import Type, Value
from helion_pallas.ir.ops import DType

_SAME_NAME = (
    "abs exp exp2 log log1p tanh sqrt rsqrt erf sigmoid sin cos remainder "
    "bitwise_and bitwise_or bitwise_xor where"
)
_RENAMED = {
    "neg": "negative",
    "bitwise_not": "invert",
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "__xor__": "bitwise_xor",
}
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_BOOLEAN_EQUIVALENTS = {
    "add": "bitwise_or",
    "maximum": "bitwise_or",
    "multiply": "bitwise_and",
    "minimum": "bitwise_and",
}


def _apply_arithmetic(op: str, *operands: Operand) -> Value:
    """Return `apply(op, *operands)`, using the logical form of `op` if all are booleans."""
    is_boolean = build.promote_dtypes(operands) is DType.BOOL
    return apply(_BOOLEAN_EQUIVALENTS.get(op, op) if is_boolean else op, *operands)


def _apply_with_derivative(op: str, derivative: str, *operands: Operand) -> Value:
    """Return `_apply_arithmetic(op, *operands)`, with its `Elementwise.derivative` field set."""
    return _apply_arithmetic(op, *operands).replace(derivative=derivative)


def _build_direct_rule(op: str) -> Rule:
    return lambda _, *operands: _apply_arithmetic(op, *operands)


def _build_logical_rule(op: str) -> Rule:
    return lambda _, *operands: apply(op, *(build.cast_value(x, DType.BOOL) for x in operands))


def _build_comparison_rule(op: str) -> Rule:
    def compare_values(_: Type, *operands: Operand) -> Value:
        dtypes = {x.dtype for x in operands if isinstance(x, Value) and x.shape}
        if len(dtypes) == 1 and (dtype := dtypes.pop()).itemsize <= 2 and dtype is not DType.BOOL:
            operands = tuple(_convert_scalar(x, dtype) for x in operands)
        elif build.promote_dtypes(operands) is DType.BOOL:  # Triton's booleans are signed.
            operands = tuple(build.cast_value(x, DType.INT32) for x in operands)
        return apply(op, *operands)

    return compare_values


def _convert_scalar(operand: Operand, dtype: DType) -> Operand:
    """Convert a scalar to the narrow `dtype` of the array it is compared with, as torch does."""
    if build.get_dtype(operand).is_float and not dtype.is_float:
        return operand
    if isinstance(operand, Value):
        return build.cast_value(operand, dtype)
    if not dtype.is_float:
        return int(build.make_const(operand, dtype).value)
    return torch.tensor(operand, dtype=getattr(torch, dtype.value), device="cpu").item()


def _build_rounding_rule(op: str) -> Rule:
    return lambda result, x: apply(op, x) if result.dtype.is_float else x


def _build_shift_rule(op: str) -> Rule:
    def shift_bits(result: Type, x: Operand, count: Operand) -> Value:
        """Shift out all bits if `count` is out of range (undefined in Triton and Mosaic)."""
        x = build.cast_value(x, result.dtype.widened)
        last_bit = 8 * x.dtype.itemsize - 1
        if isinstance(count, int) and 0 <= count <= last_bit:
            return apply(op, x, count)
        is_valid = apply("equal", apply("bitwise_and", count, ~last_bit), 0)
        shifted = apply(op, x, apply("bitwise_and", count, last_bit))
        return apply(
            "where", is_valid, shifted, 0 if op == "left_shift" else apply(op, x, last_bit)
        )

    return shift_bits


RULES |= {name: _build_direct_rule(name) for name in _SAME_NAME.split()}
RULES |= {name: _build_direct_rule(op) for name, op in _RENAMED.items()}
RULES |= {name: _build_comparison_rule(op) for name, op in _COMPARISONS.items()}
RULES |= {
    "mul": _build_direct_rule("multiply"),
    "minimum": _build_direct_rule("minimum"),
    "maximum": _build_direct_rule("maximum"),
    "clamp_min": lambda result, x, limit: _clamp_value(result, x, min=limit),
    "clamp_max": lambda result, x, limit: _clamp_value(result, x, max=limit),
    **dict.fromkeys(("__lshift__", "bitwise_left_shift"), _build_shift_rule("left_shift")),
    **dict.fromkeys(("__rshift__", "bitwise_right_shift"), _build_shift_rule("right_shift")),
    "floor": _build_rounding_rule("floor"),
    "ceil": _build_rounding_rule("ceil"),
    "logical_and": _build_logical_rule("bitwise_and"),
    "logical_or": _build_logical_rule("bitwise_or"),
    "logical_xor": _build_logical_rule("bitwise_xor"),
    "logical_not": _build_logical_rule("invert"),
    "isnan": lambda _, x: apply("not_equal", x, x),
    "isinf": lambda _, x: apply(
        "equal", apply("abs", build.cast_value(x, DType.FLOAT32)), math.inf
    ),
    "reciprocal": lambda _, x: apply("divide", 1.0, x),
    "masked_fill": lambda _, x, mask, fill: apply("where", mask, fill, x),
}


# Arithmetic.


@rule("add")
def _add_scaled(_: Type, x: Operand, y: Operand, alpha: Operand = 1) -> Operand:
    return _apply_arithmetic("add", x, scale_value(y, alpha))


@rule("sub")
def _subtract_scaled(_: Type, x: Operand, y: Operand, alpha: Operand = 1) -> Operand:
    return apply("subtract", x, scale_value(y, alpha))


@rule("rsub")
def _subtract_reversed(result: Type, x: Operand, y: Operand, alpha: Operand = 1) -> Operand:
    return _subtract_scaled(result, y, x, alpha)


@rule("sign")
def _compute_sign(result: Type, x: Operand) -> Operand:
    """Return the sign of `x`, or 0 if `x` is NaN."""
    if not result.dtype.is_float:
        return x if result.dtype is DType.BOOL else apply("sign", x)
    return apply("where", apply("less", x, 0), -1.0, apply("where", apply("greater", x, 0), 1.0, 0))


@rule("clamp")
def _clamp_value(
    _: Type, x: Operand, min: Operand | None = None, max: Operand | None = None
) -> Operand:
    for op, limit in (("maximum", min), ("minimum", max)):
        if limit is not None:
            # Where `x` equals a scalar limit, its derivative is 0. A tensor limit gets half of the
            # gradient.
            is_tensor = isinstance(limit, Value) and limit.shape
            x = _apply_with_derivative(op, "" if is_tensor else "second_on_tie", x, limit)
    return x


@rule("pow")
def _compute_power(result: Type, x: Operand, exponent: Operand) -> Operand:
    is_number = isinstance(exponent, int | float)
    if is_number and (exponent in (1, 2, 3, 4) or not result.dtype.is_float):
        factor = build.cast_value(x, result.dtype.widened)
        return _multiply_repeatedly(factor, int(exponent))  # type: ignore[arg-type]
    if is_number and exponent in (0.5, -0.5):  # These differ from a power at -inf.
        return apply("sqrt" if exponent == 0.5 else "rsqrt", x)
    if result.dtype.is_float:
        return apply("power", x, exponent)
    if isinstance(x, int) and x == 2:
        return RULES["__lshift__"](result, 1, exponent)
    raise Unsupported(
        "An integer power needs a constant exponent, or the base 2.",
        "Convert the base to float32, or multiply in a loop.",
    )


def _multiply_repeatedly(factor: Value, exponent: int) -> Operand:
    """Return `factor ** exponent` by repeated squaring."""
    if exponent < 2:
        return factor if exponent else 1
    root = _multiply_repeatedly(factor, exponent // 2)
    square = apply("multiply", root, root)
    return apply("multiply", square, factor) if exponent % 2 else square


# Division and rounding.


@rule("div")
def _divide_values(
    result: Type, x: Operand, y: Operand, rounding_mode: str | None = None
) -> Operand:
    if rounding_mode is None:
        return apply("divide", x, y)
    if rounding_mode == "floor":
        return _divide_rounding_down(result, x, y)
    if result.dtype.is_float:
        return _truncate_value(result, build.cast_value(apply("divide", x, y), result.dtype))
    return apply("add", apply("floor_divide", x, y), _is_rounded_away_from_zero(x, y))


@rule("floor_divide")
def _divide_rounding_down(result: Type, x: Operand, y: Operand) -> Operand:
    quotient = apply("floor_divide", x, y)
    if not result.dtype.is_float or (isinstance(y, int | float) and y):
        return quotient
    return apply("where", apply("equal", y, 0), apply("divide", x, y), quotient)


def _is_rounded_away_from_zero(x: Operand, y: Operand) -> Value:
    """Return whether `x // y` is below the truncated quotient of two integers."""
    signs_differ = apply("less", apply("bitwise_xor", x, y), 0)
    return apply("bitwise_and", signs_differ, apply("not_equal", apply("remainder", x, y), 0))


@rule("fmod")
def _compute_truncated_remainder(result: Type, x: Operand, y: Operand) -> Operand:
    if not result.dtype.is_float:
        correction = apply("where", _is_rounded_away_from_zero(x, y), y, 0)
        return apply("subtract", apply("remainder", x, y), correction)
    x, y = (build.cast_value(operand, DType.FLOAT32) for operand in (x, y))
    magnitude = apply("remainder", _apply_with_derivative("abs", "sign_bit", x), apply("abs", y))
    return apply("where", apply("less", x, 0), apply("negative", magnitude), magnitude)


@rule("trunc")
def _truncate_value(result: Type, x: Operand) -> Operand:
    if not result.dtype.is_float:
        return x
    return apply("where", apply("less", x, 0), apply("ceil", x), apply("floor", x))


@rule("round")
def _round_half_to_even(result: Type, x: Value, decimals: int = 0) -> Operand:
    if not result.dtype.is_float:
        return x
    scale_op, unscale_op = ("multiply", "divide") if decimals >= 0 else ("divide", "multiply")
    scaled = apply(scale_op, x, 10.0 ** abs(decimals))
    lower = apply("floor", scaled)
    fraction = apply("subtract", scaled, lower)
    is_even = apply("equal", scale_value(apply("floor", scale_value(lower, 0.5)), 2), lower)
    is_odd_tie = apply("bitwise_and", apply("equal", fraction, 0.5), apply("invert", is_even))
    rounds_up = apply("bitwise_or", apply("greater", fraction, 0.5), is_odd_tie)
    rounded = apply("where", rounds_up, apply("add", lower, 1), lower)
    return apply(unscale_op, rounded, 10.0 ** abs(decimals))


# Exponentials, logarithms and trigonometry.


@rule("expm1")
def _compute_expm1(_: Type, x: Operand) -> Operand:
    """Return `tanh(x / 2) * (exp(x) + 1)`, which has no cancellation near zero."""
    return apply("multiply", apply("tanh", scale_value(x, 0.5)), apply("add", apply("exp", x), 1))


@rule("cosh")
def _compute_cosh(_: Type, x: Operand) -> Operand:
    """Compute `cosh(x)` from `exp(|x| / 2)`, which is finite wherever the result is."""
    root = apply("exp", scale_value(apply("abs", build.cast_value(x, DType.FLOAT32)), 0.5))
    larger = apply("multiply", scale_value(root, 0.5), root)
    return apply("add", larger, apply("divide", 0.25, larger))


@rule("sinh")
def _compute_sinh(result: Type, x: Operand) -> Operand:
    return apply("multiply", apply("tanh", x), _compute_cosh(result, x))


def _build_logarithm_rule(base: int) -> Rule:
    def compute_logarithm(_: Type, x: Operand) -> Operand:
        """Return the logarithm of `x`. It is exact at each power of `base` up to `2 ** 32`."""
        estimate = scale_value(apply("log", x), 1 / math.log(base))
        nearest = apply("floor", apply("add", estimate, 0.5))
        max_exponent = int(math.log(2**32, base) + 1e-9)
        exponent = build.cast_value(_clamp_value(_, nearest, 0, max_exponent), DType.INT32)
        factors = (
            apply("where", apply("bitwise_and", exponent, 1 << bit), float(base ** (1 << bit)), 1.0)
            for bit in range(max_exponent.bit_length())
        )
        power = functools.reduce(functools.partial(apply, "multiply"), factors)
        logarithm = apply("where", apply("equal", x, power), nearest, estimate)
        return logarithm.replace(derivative="false_branch")

    return compute_logarithm


@rule("atan2", "atan")
def _compute_angle(_: Type, y: Operand, x: Operand = 1.0) -> Operand:
    """Return `atan2(y, x)`.

    A linear estimate in the first octant is refined twice. Each refinement cubes the error.
    """
    y, x = (build.cast_value(operand, DType.FLOAT32) for operand in (y, x))
    height, width = (_apply_with_derivative("abs", "sign_bit", side) for side in (y, x))
    smaller = _apply_with_derivative("minimum", "first_on_tie", height, width)
    larger = _apply_with_derivative("maximum", "second_on_tie", height, width)
    # Where the two are equal, the quotient could be 0 / 0 or inf / inf.
    diagonal_slope = apply("where", apply("equal", larger, 0), 0.0, 1.0)
    slope = apply(
        "where", apply("equal", height, width), diagonal_slope, apply("divide", smaller, larger)
    ).replace(derivative="false_branch")
    angle = scale_value(slope, math.pi / 4)
    for _step in range(2):
        cos, sin = apply("cos", angle), apply("sin", angle)
        opposite = apply("subtract", apply("multiply", slope, cos), sin)
        adjacent = apply("add", cos, apply("multiply", slope, sin))
        angle = apply("add", angle, apply("divide", opposite, adjacent))
    is_steep = apply("greater", height, width)
    angle = apply("where", is_steep, apply("subtract", math.pi / 2, angle), angle)
    angle = apply("where", _has_sign_bit(x), apply("subtract", math.pi, angle), angle)
    return apply("where", _has_sign_bit(y), apply("negative", angle), angle)


def _has_sign_bit(x: Value) -> Value:
    """Return whether `x` is negative or -0.0."""
    return apply("less", apply("minimum", x, apply("divide", 1.0, x)), 0)


def _compute_complement(x: Operand) -> Operand:
    """Return `sqrt(1 - x * x)`, without cancellation near 1."""
    return apply("sqrt", apply("multiply", apply("subtract", 1.0, x), apply("add", 1.0, x)))


RULES |= {
    "asin": lambda result, x: _compute_angle(result, x, _compute_complement(x)),
    "acos": lambda result, x: _compute_angle(result, _compute_complement(x), x),
    "log2": _build_logarithm_rule(2),
    "log10": _build_logarithm_rule(10),
    "tan": lambda _, x: apply("divide", apply("sin", x), apply("cos", x)),
}


# Activations.


@rule("relu")
def _compute_relu(_: Type, x: Operand) -> Operand:
    return apply("maximum", x, 0).replace(derivative="second_on_tie")


@rule("silu")
def _compute_silu(_: Type, x: Operand) -> Operand:
    return apply("multiply", x, apply("sigmoid", x))


def _apply_gate(x: Operand, gate: Operand) -> Operand:
    """Return `x * (1 + gate) / 2`."""
    return apply("multiply", apply("multiply", 0.5, x), apply("add", 1.0, gate))


@rule("_gelu_erf")
def _compute_gelu(_: Type, x: Operand) -> Operand:
    return _apply_gate(x, apply("erf", apply("multiply", x, math.sqrt(0.5))))


@rule("_gelu_tanh_approx")
def _compute_gelu_tanh(_: Type, x: Operand) -> Operand:
    slope = math.sqrt(2 / math.pi)
    series = apply("add", slope, apply("multiply", 0.044715 * slope, apply("multiply", x, x)))
    return _apply_gate(x, apply("tanh", apply("multiply", x, series)))

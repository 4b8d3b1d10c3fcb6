"""The VJP rule of each value node of a kernel. Host code shares them.

At a point where an operation has no derivative, its rule gives what torch autograd gives.
"""

import math
from collections.abc import Callable
from typing import Any

from helion_pallas.ir import build
from helion_pallas.ir.affine import get_varying_axes
from helion_pallas.ir.build import apply
from helion_pallas.ir.direct import DynamicSlice, build_dynamic_slice, expand_to_rank
from helion_pallas.ir.graph import walk_nodes
from helion_pallas.ir.nodes import (
    Broadcast,
    Cast,
    Const,
    Detach,
    Dot,
    Elementwise,
    Node,
    Permute,
    Reduce,
    Value,
)
from helion_pallas.ir.ops import DType
from helion_pallas.transforms.autodiff.cotangents import Cotangent, mask_value

type Rule = Callable[[Any, Cotangent, int], Cotangent]
"""Maps a node, its cotangent and an operand's index to the cotangent of that operand."""

_PIECEWISE_CONSTANT_OPS = ("sign", "floor", "ceil", "floor_divide")


def get_differentiable_operands(node: Node) -> dict[int, Value]:
    """Return the operands in which the value `node` has a nonzero derivative, by index."""
    if not isinstance(node, Value) or not node.dtype.is_float or isinstance(node, Detach):
        return {}
    operands = dict(enumerate(node.get_operands()))
    if isinstance(node, Elementwise):
        if node.op in _PIECEWISE_CONSTANT_OPS:
            return {}
        if node.derivative == "false_branch":
            return {2: node.args[2]}
    return {i: x for i, x in operands.items() if isinstance(x, Value) and x.dtype.is_float}


def _multiply_factors(*factors: build.Operand) -> Value:
    first, second, *others = factors
    product = apply("multiply", first, second)
    return _multiply_factors(product, *others) if others else product


def _divide_by(cotangent: Cotangent, divisor: Value) -> Cotangent:
    if isinstance(divisor, Const) and divisor.value:
        return cotangent.multiply_by(1 / divisor.value)
    return cotangent.replace_value(apply("divide", cotangent.value, divisor))


def _differentiate_multiply(node: Elementwise, cotangent: Cotangent, index: int) -> Cotangent:
    factor = node.args[1 - index]
    if factor.shape and _may_be_infinite(factor):
        # The scale of a masked score has the derivative -inf, and that score has no cotangent.
        cotangent = cotangent.add_mask(apply("not_equal", cotangent.value, 0))
    return cotangent.multiply_by(factor)


def _may_be_infinite(value: Value) -> bool:
    """Return whether `value` is linear in an infinite constant, such as that of a mask."""

    def is_leaf(node: Node) -> bool:
        if isinstance(node, Elementwise):
            return node.op not in ("where", "add", "subtract", "multiply", "negative")
        return not isinstance(node, Cast | Permute | Broadcast)

    return any(isinstance(x, Const) and math.isinf(x.value) for x in walk_nodes([value], is_leaf))


def _differentiate_divide(node: Elementwise, cotangent: Cotangent, index: int) -> Cotangent:
    if index == 1:
        cotangent = cotangent.multiply_by(node).multiply_by(-1)
    return _divide_by(cotangent, node.args[1])


def _differentiate_power(node: Elementwise, cotangent: Cotangent, index: int) -> Cotangent:
    base, exponent = node.args
    if index == 0:
        slope = _multiply_factors(exponent, apply("power", base, apply("subtract", exponent, 1)))
        return cotangent.multiply_by(apply("where", apply("equal", exponent, 0), 0.0, slope))
    is_flat = apply("bitwise_and", apply("equal", base, 0), apply("greater_equal", exponent, 0))
    return cotangent.multiply_by(
        apply("where", is_flat, 0.0, _multiply_factors(node, apply("log", base)))
    )


def _differentiate_remainder(node: Elementwise, cotangent: Cotangent, index: int) -> Cotangent:
    if index == 0:
        return cotangent
    return cotangent.multiply_by(apply("floor_divide", *node.args)).multiply_by(-1)


def _differentiate_abs(node: Elementwise, cotangent: Cotangent, _: int) -> Cotangent:
    (x,) = node.args
    if node.derivative == "sign_bit":
        is_negative = apply("less", apply("minimum", x, apply("divide", 1.0, x)), 0)
        return cotangent.multiply_by(apply("where", is_negative, -1.0, 1.0))
    is_positive = build.cast_value(apply("greater", x, 0), DType.FLOAT32)
    return cotangent.multiply_by(apply("where", apply("less", x, 0), -1.0, is_positive))


def _differentiate_extremum(node: Elementwise, cotangent: Cotangent, index: int) -> Cotangent:
    operand, other = node.args[index], node.args[1 - index]
    loses = apply("less" if node.op == "maximum" else "greater", operand, other)
    is_tie = apply("equal", operand, other)
    match node.derivative, index:
        case ("first_on_tie", 1) | ("second_on_tie", 0):
            loses = apply("bitwise_or", loses, is_tie)
        case "", _:
            cotangent = cotangent.multiply_by(apply("where", is_tie, 0.5, 1.0))
    return cotangent.add_mask(apply("invert", loses))


def _differentiate_where(node: Elementwise, cotangent: Cotangent, index: int) -> Cotangent:
    if node.derivative == "false_branch":
        return cotangent
    condition = node.args[0]
    return cotangent.add_mask(condition if index == 1 else apply("invert", condition))


def _build_unary_rule(get_factors: Callable[[Value, Value], tuple[build.Operand, ...]]) -> Rule:
    """Return the rule whose derivative is the product of `get_factors(operand, result)`."""

    def differentiate_node(node: Elementwise, cotangent: Cotangent, _: int) -> Cotangent:
        for factor in get_factors(node.args[0], node):
            cotangent = cotangent.multiply_by(factor)
        return cotangent

    return differentiate_node


ELEMENTWISE_RULES: dict[str, Rule] = {
    "add": lambda node, cotangent, index: cotangent,
    "subtract": lambda node, cotangent, index: cotangent.multiply_by(-1) if index else cotangent,
    "multiply": _differentiate_multiply,
    "divide": _differentiate_divide,
    "power": _differentiate_power,
    "remainder": _differentiate_remainder,
    "abs": _differentiate_abs,
    "maximum": _differentiate_extremum,
    "minimum": _differentiate_extremum,
    "where": _differentiate_where,
    "log": lambda node, cotangent, _: _divide_by(cotangent, node.args[0]),
    "log1p": lambda node, cotangent, _: _divide_by(cotangent, apply("add", node.args[0], 1)),
    "sqrt": lambda node, cotangent, _: _divide_by(cotangent, node).multiply_by(0.5),
    "negative": _build_unary_rule(lambda x, y: (-1,)),
    "exp": _build_unary_rule(lambda x, y: (y,)),
    "exp2": _build_unary_rule(lambda x, y: (y, math.log(2))),
    "tanh": _build_unary_rule(lambda x, y: (apply("subtract", 1, _multiply_factors(y, y)),)),
    "sigmoid": _build_unary_rule(lambda x, y: (y, apply("subtract", 1, y))),
    "rsqrt": _build_unary_rule(lambda x, y: (_multiply_factors(y, y, y), -0.5)),
    "erf": _build_unary_rule(
        lambda x, y: (
            apply("exp", apply("negative", _multiply_factors(x, x))),
            2 / math.sqrt(math.pi),
        )
    ),
    "sin": _build_unary_rule(lambda x, y: (apply("cos", x),)),
    "cos": _build_unary_rule(lambda x, y: (apply("sin", x), -1)),
}


def _differentiate_elementwise(node: Elementwise, cotangent: Cotangent, index: int) -> Cotangent:
    result = ELEMENTWISE_RULES[node.op](node, cotangent, index)
    return result.sum_to_shape(node.shape, node.args[index].shape)


def _differentiate_permute(node: Permute, cotangent: Cotangent, _: int) -> Cotangent:
    source_axes = range(len(node.value.shape))
    return cotangent.permute_axes(
        [node.axes.index(x) if x in node.axes else None for x in source_axes]
    )


def _differentiate_reduce(node: Reduce, cotangent: Cotangent, _: int) -> Cotangent:
    """Broadcast `cotangent`. The elements that attain a maximum or a minimum share it equally."""
    rank = len(node.value.shape)
    if node.op == "sum":
        return cotangent.insert_axes(rank, [node.axis])
    extremum = Cotangent(node).insert_axes(rank, [node.axis]).value
    is_extremum = apply("equal", node.value, extremum)
    tie_count = Reduce("sum", build.cast_value(is_extremum, DType.FLOAT32), node.axis)
    return _divide_by(cotangent, tie_count).insert_axes(rank, [node.axis]).add_mask(is_extremum)


def transpose_matrices(value: Value) -> Value:
    """Return `value` with its last two axes exchanged."""
    *batch_axes, rows, columns = range(len(value.shape))
    return Permute(value, (*batch_axes, columns, rows))


def _differentiate_dot(node: Dot, cotangent: Cotangent, index: int) -> Cotangent:
    """Multiply `cotangent`, rounded to the operands' dtype, by the other operand."""
    other = node.rhs if index == 0 else node.lhs
    contracted_axis = len(node.shape) - 1 - index
    kept_axis = len(node.shape) - 2 + index
    for mask in cotangent.masks:
        # Zero times NaN is NaN, so a mask of whole rows or columns applies to both operands.
        varying_axes = get_varying_axes(mask)
        if contracted_axis in varying_axes and kept_axis not in varying_axes:
            other = build.cast_value(mask_value(other, mask), other.dtype)
    match cotangent.value:
        # Scaling the rows after the matmul leaves its operand exact, where it would be rounded.
        case Elementwise("multiply" | "divide" as op, (Cast(source), factor)) if (
            source.dtype is other.dtype and contracted_axis not in get_varying_axes(factor)
        ):
            product = _differentiate_dot(node, cotangent.replace_value(source), index)
            return product.replace_value(apply(op, product.value, factor))
    cotangent = cotangent.apply_masks(lambda mask: contracted_axis in get_varying_axes(mask))
    if other.dtype is cotangent.value.dtype or other.dtype is not DType.FLOAT16:
        value = cotangent.value
    else:  # Without its scales, the value could leave the narrow range of float16.
        value = (cotangent := cotangent.apply_scales()).value
    value = build.broadcast_to(build.cast_value(value, other.dtype), node.shape)
    if index == 0:
        return cotangent.replace_value(Dot(value, transpose_matrices(other)))
    if isinstance(node.rhs, Permute) and node.rhs.axes == transpose_matrices(node).axes:  # type: ignore[attr-defined]
        # For `x @ y.T`, compute the cotangent of `y`, so that the two transposes cancel.
        return cotangent.replace_value(transpose_matrices(Dot(transpose_matrices(value), other)))
    return cotangent.replace_value(Dot(transpose_matrices(other), value))


def _differentiate_dynamic_slice(node: DynamicSlice, cotangent: Cotangent, _: int) -> Cotangent:
    """Shift `cotangent` back, and mask the elements that the slice does not take."""
    cotangent = cotangent.apply_masks(lambda mask: node.axis in get_varying_axes(mask))
    source_dim = node.value.shape[node.axis]
    value = build.broadcast_to(build.cast_value(cotangent.value, DType.FLOAT32), node.shape)
    shifted = build_dynamic_slice(value, node.axis, apply("negative", node.start), source_dim)
    positions = apply("subtract", build.build_local_positions(source_dim), node.start)
    is_taken = apply(
        "bitwise_and",
        apply("greater_equal", positions, 0),
        apply("less", positions, build.get_extent(node.dim)),
    )
    mask = expand_to_rank(is_taken, node.axis, len(node.shape))
    return cotangent.replace_value(shifted).add_mask(mask)


RULES: dict[type[Node], Rule] = {
    Elementwise: _differentiate_elementwise,
    Cast: lambda node, cotangent, _: cotangent,
    Broadcast: lambda node, cotangent, _: cotangent.sum_to_shape(node.shape, node.value.shape),
    Permute: _differentiate_permute,
    Reduce: _differentiate_reduce,
    Dot: _differentiate_dot,
    DynamicSlice: _differentiate_dynamic_slice,
}

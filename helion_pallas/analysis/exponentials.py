"""Match the exponentials of a softmax: `exp(x - maximum)`, or `exp((x - maximum) * factor)`."""

from typing import NamedTuple

from helion_pallas.ir import build
from helion_pallas.ir.nodes import Const, Elementwise, Node, Value


class ShiftedExponential(NamedTuple):
    """`op((operand - shift) * factor)`. `factor` is a positive scalar, or None for 1."""

    op: str
    operand: Value
    shift: Value
    factor: Value | None


def is_positive(node: Node) -> bool:
    """Return whether `node` is a scalar that is provably greater than zero, unless it is NaN."""
    match node:
        case Const(value):
            return value > 0
        case Elementwise("maximum", args) if not node.shape:
            return any(is_positive(arg) for arg in args)
        # A factor of at least 1 cannot cause an underflow to 0.
        case Elementwise("multiply", (x, Const(value))) if value >= 1:
            return is_positive(x)
    return False


def match_shifted_exponential(node: Node) -> ShiftedExponential | None:
    """Return the parts of `node`, or None if it is not a shifted exponential."""
    match node:
        case Elementwise("exp" | "exp2" as op, (Elementwise("subtract", (operand, shift)),)):
            return ShiftedExponential(op, operand, shift, None)
        case Elementwise(
            "exp" | "exp2" as op,
            (Elementwise("multiply", (Elementwise("subtract", (operand, shift)), factor)),),
        ) if is_positive(factor):
            return ShiftedExponential(op, operand, shift, factor)
    return None


def build_exponential(op: str, exponent: Value, factor: Value | None) -> Value:
    """Build `op(exponent * factor)`, where a `factor` of None stands for 1."""
    if factor is not None:
        exponent = build.apply("multiply", exponent, factor)
    return build.apply(op, exponent)

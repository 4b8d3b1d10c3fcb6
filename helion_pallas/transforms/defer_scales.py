"""Move a constant factor from a matmul's `[tile, tile]` left operand to its smaller result.

Only powers of two move, such as the 0.5 in GELU, so rounding does not change.
"""

import math

from helion_pallas.ir import build
from helion_pallas.ir.graph import replace_effects, rewrite
from helion_pallas.ir.nodes import (
    BoundaryMask,
    Cast,
    Const,
    Dot,
    Elementwise,
    Kernel,
    Node,
    Tile,
    Value,
)
from helion_pallas.ir.ops import DType

# The exponents are small, because moving a larger factor could overflow or underflow.
_MOVABLE_FACTORS = {math.ldexp(1, exponent) for exponent in range(-4, 5)}


def defer_scales(kernel: Kernel) -> Kernel:
    return replace_effects(kernel, rewrite(kernel.effects, _defer_matmul_scale))


def _defer_matmul_scale(node: Node) -> Node:
    if isinstance(node, Dot) and all(isinstance(dim, Tile) for dim in node.lhs.shape):
        factor, unscaled = _extract_factor(node.lhs)
        if factor != 1:
            return build.apply("multiply", node.replace(lhs=unscaled), factor)
    return node


def _extract_factor(value: Value) -> tuple[float, Value]:
    """Return `(factor, unscaled)` such that `value` equals `factor * unscaled`."""
    # Without its factor, a value could overflow the narrow range of float16.
    if value.dtype not in (DType.FLOAT32, DType.BFLOAT16):
        return 1, value
    match value:
        case Elementwise("multiply", (Const(constant), operand) | (operand, Const(constant))) if (
            constant in _MOVABLE_FACTORS
        ):
            factor, unscaled = _extract_factor(operand)
            return constant * factor, unscaled
        case Elementwise("multiply", (lhs, rhs)):
            lhs_factor, unscaled_lhs = _extract_factor(lhs)
            rhs_factor, unscaled_rhs = _extract_factor(rhs)
            if unscaled_lhs is not lhs or unscaled_rhs is not rhs:
                return lhs_factor * rhs_factor, value.replace(args=(unscaled_lhs, unscaled_rhs))
        case Elementwise("where", (condition, operand, Const(0) as zero)):
            factor, unscaled = _extract_factor(operand)
            if unscaled is not operand:
                return factor, value.replace(args=(condition, unscaled, zero))
        case Cast(operand) | BoundaryMask(operand, _, 0):
            factor, unscaled = _extract_factor(operand)
            if unscaled is not operand:
                return factor, value.replace(value=unscaled)
    return 1, value

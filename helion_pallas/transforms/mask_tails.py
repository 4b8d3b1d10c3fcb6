"""Mask the tail of a partial tile, its rows past the loop's end, in each reduction over the tile.

Those rows may hold another sequence's data or NaN. They are masked with a select, never with a
multiplication, and in both operands of a matmul, because 0 * NaN is NaN.
"""

import math
from typing import Any

from helion_pallas.analysis.exponentials import build_exponential, match_shifted_exponential
from helion_pallas.ir import build
from helion_pallas.ir.direct import Print
from helion_pallas.ir.graph import replace_effects, rewrite
from helion_pallas.ir.nodes import (
    BoundaryMask,
    Cast,
    Dot,
    Elementwise,
    Kernel,
    Node,
    Permute,
    Reduce,
    Tile,
    Value,
)
from helion_pallas.ir.ops import DType, get_identity


def mask_tails(kernel: Kernel) -> Kernel:
    return replace_effects(kernel, rewrite(kernel.effects, _mask_operands))


def _mask_operands(node: Node) -> Node:
    match node:
        case Dot(lhs, rhs) if isinstance(lhs.shape[-1], Tile):
            last_axis = len(lhs.shape) - 1
            masked_lhs = _mask_tail(lhs, last_axis, 0)
            masked_rhs = _mask_tail(rhs, last_axis - 1, 0)
            return node.replace(lhs=masked_lhs, rhs=masked_rhs)
        case Reduce(op, value, axis) if isinstance(value.shape[axis], Tile):
            return node.replace(value=_mask_tail(value, axis, get_identity(op, value.dtype)))
        case Print():
            return node.map_operands(_mask_all_tails)
    return node


def _mask_all_tails(value: Any) -> Value:
    for axis, dim in enumerate(value.shape):
        if isinstance(dim, Tile):
            value = BoundaryMask(value, axis, 0)
    return value


def _mask_tail(value: Value, axis: int, fill: float) -> Value:
    """Return `value` with `fill` in the tail of the tile on `axis`."""
    match value:
        # Mask before a transpose, so that the transpose can still be fused into the matmul.
        case Permute(source, axes) if (source_axis := axes[axis]) is not None:
            return value.replace(value=_mask_tail(source, source_axis, fill))
        # Mask before a narrowing cast, since masks have the layout of 32-bit values.
        case Cast(source, DType.BFLOAT16 | DType.FLOAT16) if source.dtype is DType.FLOAT32:
            return value.replace(value=_mask_tail(source, axis, fill))
        case Elementwise() if fill == 0 and (masked := _mask_before_exponential(value, axis)):
            return masked
    return BoundaryMask(value, axis, fill)


def _mask_before_exponential(value: Value, axis: int) -> Value | None:
    """Return `value` with zeros in the tail of the tile on `axis`, by masking its scores to -inf.

    A softmax masks the same scores for their maximum, so this costs no further select. Returns
    None unless `value` is a shifted exponential whose shift is constant along `axis`.
    """
    parts = match_shifted_exponential(value)
    if parts is None or parts.operand.shape != value.shape:
        return None
    if parts.shift.shape[axis : axis + 1] != (1,):
        return None
    exponent = build.apply("subtract", BoundaryMask(parts.operand, axis, -math.inf), parts.shift)
    masked = build_exponential(parts.op, exponent, parts.factor)
    return masked.replace(name=value.name, location=value.location)

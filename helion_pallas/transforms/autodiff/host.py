"""The VJP rules of the nodes that only host code has."""

from helion_pallas.ir import build
from helion_pallas.ir.build import apply
from helion_pallas.ir.host import Concat, CumSum, Reshape, Slice, reshape_array
from helion_pallas.ir.nodes import Dot, Elementwise, Node, Reduce, Value
from helion_pallas.ir.ops import DType
from helion_pallas.transforms.autodiff.cotangents import Cotangent, build_zeros
from helion_pallas.transforms.autodiff.rules import RULES, Rule

_LINEAR_OPS = ("add", "subtract", "negative", "where")


def build_array(cotangent: Cotangent, primal: Value) -> Value:
    """Return `cotangent` as an array with the shape of `primal`, in the dtype that it has."""
    return build.broadcast_to(cotangent.apply_scales().apply_masks().value, primal.shape)


def _differentiate_reshape(node: Reshape, cotangent: Cotangent, _: int) -> Cotangent:
    return Cotangent(reshape_array(build_array(cotangent, node), node.value.type.static_shape))


def _pad_with_zeros(value: Value, axis: int, before: int, after: int) -> Value:
    def build_padding(size: int) -> list[Value]:
        shape = (*value.shape[:axis], size, *value.shape[axis + 1 :])
        return [build_zeros(shape, value.dtype)] if size else []

    parts = (*build_padding(before), value, *build_padding(after))
    return Concat(parts, axis) if len(parts) > 1 else value


def _differentiate_slice(node: Slice, cotangent: Cotangent, _: int) -> Cotangent:
    value, axis, span = build_array(cotangent, node), node.axis, node.span
    if not span:
        return Cotangent(build.make_const(0, DType.FLOAT32))
    if span.step > 1:
        shape = node.type.static_shape
        leading, trailing = shape[:axis], shape[axis + 1 :]
        value = reshape_array(value, (*leading, len(span), 1, *trailing))
        value = _pad_with_zeros(value, axis + 1, 0, span.step - 1)
        value = reshape_array(value, (*leading, len(span) * span.step, *trailing))
        value = Slice(value, axis, range(span[-1] + 1 - span.start))
    size = node.value.type.static_shape[axis]
    return Cotangent(_pad_with_zeros(value, axis, span.start, size - span[-1] - 1))


def _differentiate_concat(node: Concat, cotangent: Cotangent, index: int) -> Cotangent:
    sizes = [part.type.static_shape[node.axis] for part in node.parts]
    span = range(sum(sizes[:index]), sum(sizes[: index + 1]))
    return Cotangent(Slice(build_array(cotangent, node), node.axis, span))


def _differentiate_cumsum(node: CumSum, cotangent: Cotangent, _: int) -> Cotangent:
    """Return the suffix sums of `cotangent`, as its total minus the sums of earlier elements."""
    value = cotangent.build_value(node.shape)
    total = Cotangent(Reduce("sum", value, node.axis)).insert_axes(len(node.shape), [node.axis])
    earlier = apply("subtract", CumSum(value, node.axis), value)
    return Cotangent(apply("subtract", total.value, earlier))


def _differentiate_elementwise(node: Elementwise, cotangent: Cotangent, index: int) -> Cotangent:
    """Return the cotangent of operand `index` of `node`, masked where `cotangent` is zero.

    The mask is needed because rows that no kernel reads may be NaN.
    """
    if node.op not in _LINEAR_OPS:
        cotangent = cotangent.add_mask(apply("not_equal", cotangent.value, 0))
    return RULES[Elementwise](node, cotangent, index)


def _differentiate_dot(node: Dot, cotangent: Cotangent, index: int) -> Cotangent:
    """Return the cotangent of operand `index` of the matmul `node`.

    A row of the other operand may be NaN, so it is masked where all of its cotangent is zero.
    """
    rank, value = len(node.shape), cotangent.build_value(node.shape)
    if 0 in node.shape:
        return Cotangent(build.make_const(0, DType.FLOAT32))
    axis = rank - 2 + index
    is_used = apply("not_equal", Reduce("max", apply("abs", value), axis), 0)
    mask = Cotangent(is_used).insert_axes(rank, [axis]).value
    return RULES[Dot](node, Cotangent(value, (mask,)), index)


HOST_RULES: dict[type[Node], Rule] = RULES | {
    Reshape: _differentiate_reshape,
    Slice: _differentiate_slice,
    Concat: _differentiate_concat,
    CumSum: _differentiate_cumsum,
    Elementwise: _differentiate_elementwise,
    Dot: _differentiate_dot,
}

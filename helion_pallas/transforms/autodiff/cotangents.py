"""Cotangents, whose masks and constant factors are applied as late as possible.

A mask that is applied after the derivatives of elementwise operations keeps a NaN or an infinity in
a masked element out of every gradient. A factor that is applied after a sum costs less.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from helion_pallas.ir import build
from helion_pallas.ir.affine import get_varying_axes
from helion_pallas.ir.build import Operand, apply
from helion_pallas.ir.graph import walk_nodes
from helion_pallas.ir.nodes import Elementwise, Loop, Permute, Reduce, Shape, Value
from helion_pallas.ir.ops import DType

_FINITE_OPS = ("add", "subtract", "multiply", "negative", "minimum", "maximum")


class Cotangent(NamedTuple):
    """The cotangent `where(all(masks), value * prod(scales), 0)` of a primal value.

    `value` and each of `masks` is a scalar, or has the primal's rank and broadcasts to its shape.
    Each of `scales` is a scalar that `is_uniform_scale` accepts.
    """

    value: Value
    masks: tuple[Value, ...] = ()
    scales: tuple[Value, ...] = ()

    def replace_value(self, value: Value) -> Cotangent:
        return self._replace(value=value)

    def add_mask(self, mask: Value) -> Cotangent:
        return self if mask in self.masks else self._replace(masks=(*self.masks, mask))

    def multiply_by(self, factor: Operand) -> Cotangent:
        factor = build.cast_value(factor, DType.FLOAT32)
        if is_uniform_scale(factor):
            return self._replace(scales=(*self.scales, factor))
        return self.replace_value(apply("multiply", self.value, factor))

    def apply_masks(self, should_apply: Callable[[Value], object] = lambda _: True) -> Cotangent:
        """Return an equal cotangent whose `value` has the masks that pass `should_apply`."""
        value = self.value
        for mask in filter(should_apply, self.masks):
            value = mask_value(value, mask)
        return self._replace(value=value, masks=tuple(x for x in self.masks if not should_apply(x)))

    def apply_scales(self) -> Cotangent:
        return self._replace(value=scale_value(self.value, self.scales), scales=())

    def permute_axes(self, axes: Sequence[int | None]) -> Cotangent:
        """Return the cotangent with the `axes` of a `Permute` applied to its value and masks."""
        masks = tuple(permute_array(mask, axes) for mask in self.masks)
        return Cotangent(permute_array(self.value, axes), masks, self.scales)

    def sum_axes(self, shape: Shape, axes: Sequence[int]) -> Cotangent:
        """Return the cotangent summed over `axes`, which are removed. `shape` is the primal's."""
        if not axes:
            return self
        masked = self.apply_masks(lambda mask: get_varying_axes(mask).intersection(axes))
        value = build.broadcast_to(build.cast_value(masked.value, DType.FLOAT32), shape)
        for axis in sorted(axes, reverse=True):
            value = Reduce("sum", value, axis)
        kept_axes = [axis for axis in range(len(shape)) if axis not in axes]
        masks = tuple(permute_array(mask, kept_axes) for mask in masked.masks)
        return Cotangent(value, masks, self.scales)

    def sum_to_shape(self, shape: Shape, operand_shape: Shape) -> Cotangent:
        """Return the cotangent of a value of `operand_shape` that is broadcast to `shape`."""
        if not operand_shape:
            return self.sum_axes(shape, range(len(shape)))
        axes = [axis for axis, dim in enumerate(shape) if dim != operand_shape[axis]]
        return self.sum_axes(shape, axes).insert_axes(len(shape), axes) if axes else self

    def insert_axes(self, rank: int, axes: Sequence[int]) -> Cotangent:
        """Return the cotangent with `rank` axes, of which `axes` are new unit axes."""
        source_axes = iter(range(rank))
        return self.permute_axes([None if x in axes else next(source_axes) for x in range(rank)])

    def build_value(self, shape: Shape, dtype: DType = DType.FLOAT32) -> Value:
        """Return the cotangent as one value of `shape` and `dtype`."""
        value = self.apply_scales().apply_masks().value
        return build.broadcast_to(build.cast_value(value, dtype), shape)


def add_cotangents(cotangents: Sequence[Cotangent]) -> Cotangent:
    """Return the sum of `cotangents`. The masks and scales that all of them share stay deferred."""
    first, *others = cotangents
    if not others:
        return first
    masks = tuple(mask for mask in first.masks if all(mask in other.masks for other in others))
    shared_scales = functools.reduce(Counter.__and__, (Counter(x.scales) for x in cotangents))
    terms = []
    for cotangent in cotangents:
        own_scales = tuple((Counter(cotangent.scales) - shared_scales).elements())
        term = cotangent._replace(scales=own_scales).apply_scales()
        terms.append(term.apply_masks(lambda mask: mask not in masks).value)
    total = functools.reduce(functools.partial(apply, "add"), terms)
    return Cotangent(total, masks, tuple(shared_scales.elements()))


def is_uniform_scale(value: Value) -> bool:
    """Return whether `value` is a scalar that is equal in all iterations, and finite.

    The scalar arguments that it is computed from are assumed to be finite.
    """
    if value.shape or value.free:
        return False
    for node in walk_nodes([value]):
        if isinstance(node, Loop | Reduce):
            return False
        if isinstance(node, Elementwise) and node.dtype.is_float and node.op not in _FINITE_OPS:
            return False
    return True


def scale_value(value: Value, scales: Sequence[Value]) -> Value:
    if not scales:
        return value
    return apply("multiply", value, functools.reduce(functools.partial(apply, "multiply"), scales))


def mask_value(value: Value, mask: Value) -> Value:
    """Return `value` in float32, with zero where `mask` is false."""
    return apply("where", mask, build.cast_value(value, DType.FLOAT32), 0.0)


def permute_array(value: Value, axes: Sequence[int | None]) -> Value:
    """Return `Permute(value, axes)`, or `value` if it is a scalar."""
    return Permute(value, tuple(axes)) if value.shape else value


def build_zeros(shape: Shape, dtype: DType = DType.FLOAT32) -> Value:
    return build.broadcast_to(build.make_const(0, dtype), shape)

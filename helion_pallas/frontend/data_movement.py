"""Build data movement operations from dynamic slices, selects and sums."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import cast

from helion_pallas.frontend.aten import UnknownOperation
from helion_pallas.ir import build
from helion_pallas.ir.build import Operand, apply
from helion_pallas.ir.direct import build_dynamic_slice, expand_to_rank
from helion_pallas.ir.nodes import Loop, LoopResult, Permute, Reduce, Shape, Tile, Value, Var
from helion_pallas.ir.ops import DType

type Combine = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]

MAX_SLICES = 32
"""A reshape with a major axis longer than this uses a one-hot gather, of quadratic cost."""


def build_iota(value: Value, axis: int) -> Value:
    """Return the int32 index of each element of `value` along `axis`. Other axes have size 1."""
    return expand_to_rank(build.build_local_positions(value.shape[axis]), axis, len(value.shape))


def insert_axis(value: Value, axis: int) -> Value:
    """Return `value` with a new axis of size 1 at `axis`."""
    return Permute(value, (*range(axis), None, *range(axis, len(value.shape))))


def build_select(value: Value, axis: int, one_hot_mask: Value) -> Value:
    """Remove `axis` from `value`, keeping the element where the boolean `one_hot_mask` is true.

    A `where` precedes the sum, so NaNs in the other elements do not propagate.
    """
    widened = build.cast_value(value, build.promote_dtypes([value, 0]).widened)
    return build.cast_value(
        Reduce("sum", apply("where", one_hot_mask, widened, 0), axis), value.dtype
    )


def extract_element(value: Value, axis: int, index: Operand) -> Value:
    """Return `value.select(axis, index)`, where `index` broadcasts to the shape of `value`."""
    if isinstance(value, Permute) and not getattr(index, "shape", ()):
        source_axis = value.axes[axis]
        if source_axis is not None:
            # Select before the transpose, which then moves fewer elements or none.
            remaining_axes = tuple(
                other - 1 if other is not None and other > source_axis else other
                for other in value.axes
                if other != source_axis
            )
            return Permute(extract_element(value.value, source_axis, index), remaining_axes)
    return build_select(value, axis, apply("equal", build_iota(value, axis), index))


def build_gather(value: Value, axis: int, index: Value) -> Value:
    """Return `torch.gather(value, axis, index)`. Each result element is a sum over `axis`."""
    source = insert_axis(value, axis + 1)
    one_hot_mask = apply("equal", build_iota(source, axis), insert_axis(index, axis))
    return build_select(source, axis, one_hot_mask)


def build_concatenate(parts: Sequence[Value], axis: int) -> Value:
    """Return `torch.cat(parts, axis)`. The size of each part along `axis` must be an integer."""
    sizes = [cast(int, part.shape[axis]) for part in parts]
    indices = expand_to_rank(build.build_local_positions(sum(sizes)), axis, len(parts[0].shape))
    result: Value | None = None
    offset = 0
    for part, size in zip(parts, sizes, strict=True):
        shifted = part if size == 1 else build_dynamic_slice(part, axis, -offset, sum(sizes))
        if result:
            result = apply("where", apply("less", indices, offset), result, shifted)
        else:
            result = shifted
        offset += size
    assert result
    return result


def find_changed_dims[T](old: Sequence[T], new: Sequence[T]) -> tuple[int, list[T], list[T]]:
    """Ignoring unit axes, return the first axis that differs and both shapes' differing parts."""
    old, new = ([dim for dim in shape if dim != 1] for shape in (old, new))
    first_axis = 0
    while old and new and old[0] == new[0]:
        old, new, first_axis = old[1:], new[1:], first_axis + 1
    while old and new and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
    return first_axis, old, new


def get_fixed_size(dim: object) -> int:
    """Return the compile-time size of `dim`, or raise `UnknownOperation` if it has none."""
    size = dim.fixed_size if isinstance(dim, Tile) else dim
    if not isinstance(size, int):
        raise UnknownOperation("reshape of an axis whose size is unknown at compile time")
    return size


def build_reshape(value: Value, axis: int, old: Sequence[int], new: Sequence[int]) -> Value:
    """Reshape the axes with the sizes `old`, which begin at `axis`, to the sizes `new`."""
    if not new:
        return Permute(value, (*range(axis), *range(axis + len(old), len(value.shape))))
    if not old:
        value = insert_axis(value, axis)
    for _ in old[1:]:
        value = _merge_axes(value, axis)
    for position, size in enumerate(new[:-1]):
        value = _split_axis(value, axis + position, size, math.prod(new[position + 1 :]))
    return value


def _merge_axes(value: Value, axis: int) -> Value:
    """Reshape [..., major, minor, ...] to [..., major * minor, ...], where `major` is at `axis`."""
    major, minor = cast(tuple[int, int], value.shape[axis : axis + 2])
    if major <= MAX_SLICES:
        return build_concatenate([extract_element(value, axis, i) for i in range(major)], axis)
    flat = expand_to_rank(build.build_local_positions(major * minor), axis, len(value.shape))
    rows = build_gather(value, axis, apply("floor_divide", flat, minor))
    return extract_element(rows, axis + 1, apply("remainder", flat, minor))


def _split_axis(value: Value, axis: int, major: int, minor: int) -> Value:
    """Reshape [..., major * minor, ...] to [..., major, minor, ...], where `major` is at `axis`."""
    if major <= MAX_SLICES:
        pieces = (build_dynamic_slice(value, axis, i * minor, minor) for i in range(major))
        return build_concatenate([insert_axis(piece, axis) for piece in pieces], axis)
    rank = len(value.shape) + 1
    rows, columns = (
        expand_to_rank(build.build_local_positions(n), axis + i, rank)
        for i, n in enumerate((major, minor))
    )
    flat = apply("add", apply("multiply", rows, minor), columns)
    return build_gather(insert_axis(value, axis + 1), axis, flat)


def build_scan(combine: Combine, values: Sequence[Value], axis: int, reverse: bool) -> list[Value]:
    """Return the inclusive scan of `values` along `axis`, with the same shapes and dtypes.

    This is the Hillis-Steele scan: step `i` combines elements at a distance of `2 ** i`.
    """
    shape: Shape = values[0].shape
    indices = build_iota(values[0], axis)
    extent = build.get_extent(shape[axis])
    init_args = [build.cast_value(x, x.dtype.widened) for x in values]

    def combine_at_distance(partial: Sequence[Value], distance: build.Operand) -> list[Value]:
        start = build.cast_value(distance, DType.INT32) if reverse else apply("negative", distance)
        source_index = apply("add", indices, start)
        if reverse:
            is_in_bounds = apply("less", source_index, extent)
        else:
            is_in_bounds = apply("greater_equal", source_index, 0)
        combined = combine([build_dynamic_slice(x, axis, start) for x in partial], partial)
        return [
            apply("where", is_in_bounds, build.cast_value(new, old.dtype), old)
            for new, old in zip(combined, partial, strict=True)
        ]

    # With a size that the source fixes, the steps are straight-line code with constant shifts.
    dim = shape[axis]
    if isinstance(dim, Tile) and dim.fixed_size:
        results = init_args
        for step in range((dim.fixed_size - 1).bit_length()):
            results = combine_at_distance(results, 2**step)
        pairs = zip(results, values, strict=True)
        return [build.cast_value(result, x.dtype, implicit=True) for result, x in pairs]

    distance = build.create_index_variable("distance")
    partial = [Var(x.type, name="partial") for x in init_args]
    yields = combine_at_distance(partial, distance)
    build_int32 = functools.partial(build.make_const, dtype=DType.INT32)
    loop = Loop(
        build.create_index_variable("step"),
        build_int32(0),
        build_int32(31),
        (*partial, distance),
        (*init_args, build_int32(1)),
        (*yields, apply("multiply", distance, 2)),
        condition=apply("less", distance, extent),
    )
    return [
        build.cast_value(LoopResult(loop, i), x.dtype, implicit=True) for i, x in enumerate(values)
    ]


def build_reduce(combine: Combine, values: Sequence[Value], axis: int) -> list[Value]:
    """Reduce `values` over `axis` with `combine`. It takes the scan's last element.

    `combine` therefore needs no identity element.
    """
    last_index = apply("subtract", build.get_extent(values[0].shape[axis]), 1)
    return [
        extract_element(x, axis, last_index)
        for x in build_scan(combine, values, axis, reverse=False)
    ]

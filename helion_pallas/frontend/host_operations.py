"""Rules for host code only: allocations, views and concatenations of whole tensors."""

import math
from collections.abc import Sequence
from typing import Any

from helion_pallas.frontend import aten
from helion_pallas.frontend.aten import Unsupported
from helion_pallas.ir import build
from helion_pallas.ir.host import Concat, CumSum, Reshape, Slice, Uninitialized, reshape_array
from helion_pallas.ir.nodes import Bitcast, Broadcast, Type, Value
from helion_pallas.ir.ops import DType

# Host code rejects these operations. Their rules are designed for tiles, and would have quadratic
# cost on a whole tensor.
_DEVICE_ONLY = {
    "cumprod",
    "prod",
    "gather",
    "flip",
    "roll",
    "sort",
    "topk",
    "split",
    "split_with_sizes",
}


def translate_host_operation(
    name: str, result: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Return the IR for the ATen operation `name` in host code.

    The parameters are those of `aten.translate_operation`.
    """
    if name in _DEVICE_ONLY:
        raise aten.UnknownOperation(name)
    shape = result.static_shape if isinstance(result, Type) else ()
    match name:
        case "empty" | "empty_like" | "new_empty" | "empty_strided":
            return Uninitialized(result)
        case "view" if result.dtype is not args[0].dtype:
            return _build_bitcast(args[0], result.dtype)
        case "view" | "_unsafe_view" | "reshape" | "squeeze" | "unsqueeze":
            return reshape_array(args[0], shape)
        case "slice" | "select":
            return reshape_array(_build_slice(name, *args), shape)
        case "cat" | "stack":
            axis = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % len(shape)
            parts = [build.cast_value(part, result.dtype) for part in args[0]]
            if name == "stack":
                parts = [reshape_array(x, (*shape[:axis], 1, *shape[axis + 1 :])) for x in parts]
            return Concat(tuple(parts), axis)
        case "cumsum":
            return CumSum(build.cast_value(args[0], result.dtype), args[1] % len(shape))
        case "constant_pad_nd":
            return _build_pad(*args)
    return aten.translate_operation(name, result, args, kwargs)


def replace_slice(view: Value, update: Value, element_count: int) -> Value | None:
    """Return the array that `view` is a slice of, with that slice replaced by `update`.

    The array has `element_count` elements. Returns None unless `view` derives from it by reshapes
    and slices with step 1.
    """
    if math.prod(view.type.static_shape) == element_count:
        return update
    match view:
        case Reshape(source):
            return replace_slice(
                source, reshape_array(update, source.type.static_shape), element_count
            )
        case Slice(source, axis, indices) if indices.step == 1:
            prefix = range(indices.start)
            suffix = range(indices.stop, source.type.static_shape[axis])
            before = [Slice(source, axis, prefix)] if prefix else []
            after = [Slice(source, axis, suffix)] if suffix else []
            return replace_slice(source, Concat((*before, update, *after), axis), element_count)
    return None


def _build_bitcast(value: Value, dtype: DType) -> Value:
    if value.dtype is not DType.UINT8 or dtype is DType.BOOL:
        raise Unsupported(
            f"A view of {value.dtype.value} as {dtype.value} is not supported.",
            "Only uint8 can be viewed as another type of number. Convert the rest with `to`.",
        )
    return Bitcast(value, dtype)


def _build_slice(name: str, operand: Value, axis: int, *bounds: Any) -> Value:
    """Return the `Slice` for the ATen operation `name`, which is "slice" or "select"."""
    axis %= len(operand.shape)
    all_indices = range(operand.type.static_shape[axis])
    if name == "select":
        return Slice(operand, axis, range(all_indices[bounds[0]], all_indices[bounds[0]] + 1))
    indices = all_indices[slice(*bounds, *[None] * (3 - len(bounds)))]
    return operand if indices == all_indices else Slice(operand, axis, indices)


def _build_pad(value: Value, amounts: Sequence[int], fill: float = 0) -> Value:
    """Pad `value` with `fill`. `amounts` has a (before, after) pair per axis, last axis first."""
    if min(amounts, default=0) < 0:
        raise Unsupported("Negative padding is not supported.", "Take a slice.")
    for index, amount in enumerate(amounts):
        shape = value.shape
        axis = len(shape) - 1 - index // 2
        padding = Broadcast(
            build.make_const(fill, value.dtype), (*shape[:axis], amount, *shape[axis + 1 :])
        )
        if amount:
            value = Concat((value, padding) if index % 2 else (padding, value), axis)
    return value

"""The runtime functions of a scalar program for integer vectors and for the contents of buffers.

A gather's indices pass through VMEM and vector operations before they reach a DMA or a branch. Such
a vector, like a buffer, is a float64 array that has NaN in each element whose value is unknown.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from helion_pallas.perf import index_math, scalars
from helion_pallas.perf.jaxprs import get_aval
from helion_pallas.perf.scalars import UNKNOWN
from helion_pallas.perf.work_budget import WorkBudget

_DATA_MOVEMENT = {"broadcast_in_dim", "concatenate", "reshape", "slice", "squeeze", "transpose"}
REDUCTIONS = {"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"}
_COMPARISONS = {"eq", "ge", "gt", "le", "lt", "ne"}
# This weight keeps the buffers of one simulation under 1 GB.
_ALLOCATION_WORK_PER_ELEMENT = 4
_JAX_CALL_WORK = 3000


class Region(NamedTuple):
    """A strided slice of a buffer of `shape`. Each field has one entry for each dimension."""

    shape: Sequence[int]
    starts: Sequence[int]
    sizes: Sequence[int]
    steps: Sequence[int]


def create_buffer(budget: WorkBudget, array: np.ndarray | None, size: int) -> memoryview:
    """Return `array` as a flat buffer of `size` elements, of which the masked ones are unknown.

    Every element is unknown if `array` is None. A `memoryview` has faster element accesses.
    """
    budget.consume_work(_ALLOCATION_WORK_PER_ELEMENT * size)
    if array is None:
        return np.full(size, np.nan).data
    return np.ma.filled(array.astype(np.float64), np.nan).flatten().data


def load_element(buffer: Any, index: int) -> int:
    """Return `buffer[index]`, or `UNKNOWN` if `index` is unknown or out of bounds."""
    if index is UNKNOWN or not 0 <= index < len(buffer):
        return UNKNOWN
    element = buffer[index]
    return int(element) if element == element else UNKNOWN


def store_element(budget: WorkBudget, buffer: Any, index: int, value: int) -> None:
    """Set `buffer[index]` to `value`. An unknown `index` invalidates every element."""
    if index is UNKNOWN:
        invalidate_buffer(budget, buffer)
    elif 0 <= index < len(buffer):
        buffer[index] = math.nan if value is UNKNOWN else value
    else:
        raise IndexError(f"a store to index {index} is out of bounds for size {len(buffer)}")


def invalidate_buffer(budget: WorkBudget, buffer: memoryview) -> None:
    budget.consume_array_operation(len(buffer))
    np.asarray(buffer).fill(np.nan)


def load_region(budget: WorkBudget, buffer: memoryview, region: Region) -> Any:
    """Return a copy of `region` of `buffer`. Elements that are out of bounds are unknown."""
    if (view := _get_in_bounds_view(buffer, region)) is None:
        return UNKNOWN
    budget.consume_array_operation(math.prod(region.sizes))
    if view.shape == region.sizes:
        return view.copy()
    values = np.full(region.sizes, np.nan)
    values[*map(slice, view.shape)] = view
    return values


def store_region(budget: WorkBudget, buffer: memoryview, region: Region, values: Any) -> None:
    """Store `values` in `region` of `buffer`. An unknown region invalidates every element."""
    if (view := _get_in_bounds_view(buffer, region)) is None:
        invalidate_buffer(budget, buffer)
        return
    budget.consume_array_operation(view.size)
    if values is UNKNOWN or values.size != math.prod(region.sizes):
        view.fill(np.nan)
    else:
        view[...] = values.reshape(region.sizes)[*map(slice, view.shape)]


def _get_in_bounds_view(buffer: memoryview, region: Region) -> np.ndarray | None:
    """Return a view of `region`, or None if a start or a size is unknown or negative.

    A DMA may extend into its array's tile padding, which has no elements and is left out.
    """
    offset, stride = 0, buffer.itemsize * len(buffer)
    sizes, strides = [], []
    for length, start, size, step in zip(*region, strict=True):
        if start is UNKNOWN or size is UNKNOWN or start < 0 or size < 0:
            return None
        if start >= length:
            return np.empty([0] * len(region.shape))
        stride //= length
        offset += start * stride
        sizes.append(min(size, (length - 1 - start) // step + 1) if step else size)
        strides.append(step * stride)
    return np.ndarray(sizes, np.float64, buffer, offset, strides)


def can_evaluate(eqn: JaxprEqn) -> bool:
    """Return whether `make_vector_function` supports `eqn`, whose operands are integers."""
    name = eqn.primitive.name
    if name == "roll":
        return eqn.params["stride"] is None
    if name == "select_n":
        return len(eqn.invars) == 3
    if name == "reshape":
        return eqn.params["dimensions"] is None
    if name == "bitcast_convert_type":
        return get_aval(eqn.invars[0]).shape == get_aval(eqn.outvars[0]).shape
    is_elementwise = scalars.get_expression_template(eqn) is not None
    return is_elementwise or name in ("iota", *_DATA_MOVEMENT, *REDUCTIONS)


def make_vector_function(eqn: JaxprEqn) -> Callable[..., Any]:
    """Return a function of a `WorkBudget` and the operands of `eqn` that evaluates `eqn`.

    A result with one element is a Python scalar. The function caches its last result, since
    operations on constants and loop invariants are not hoisted.
    """
    shapes = [get_aval(x).shape for x in eqn.invars]
    result_aval = get_aval(eqn.outvars[0])
    element_count = max(map(math.prod, (*shapes, result_aval.shape)))
    scalar_type = bool if result_aval.dtype == np.bool_ else int
    last_operands: Sequence[Any] | None = None
    last_result: Any = UNKNOWN

    def evaluate_equation(budget: WorkBudget, *operands: Any) -> Any:
        nonlocal last_operands, last_result
        if last_operands is not None and all(
            map(_is_same_value, operands, last_operands, strict=True)
        ):
            return last_result
        budget.consume_array_operation(element_count)
        arrays = [_to_array(x, shape) for x, shape in zip(operands, shapes, strict=True)]
        result = _evaluate_on_arrays(eqn, arrays, budget)
        if result.size == 1:
            element = result.item()
            result = UNKNOWN if math.isnan(element) else scalar_type(element)
        last_operands, last_result = operands, result
        return result

    return evaluate_equation


def _is_same_value(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) is int and a == b)


def _to_array(value: Any, shape: Sequence[int]) -> Any:
    if isinstance(value, np.ndarray):
        return value if value.shape == shape else value.reshape(shape)
    element = np.float64(math.nan if value is UNKNOWN else value)
    return np.full(shape, element) if shape else element


def _evaluate_on_arrays(eqn: JaxprEqn, operands: Sequence[np.ndarray], budget: WorkBudget) -> Any:
    name = eqn.primitive.name
    if name in _DATA_MOVEMENT:
        return index_math.evaluate_with_numpy(eqn, operands)
    match name, operands:
        case "roll", [x, shift]:
            return x + shift if np.isnan(shift) else np.roll(x, int(shift), eqn.params["axis"])
        case "select_n", [selector, false_value, true_value]:
            return np.where(selector, true_value, false_value) + 0 * selector
        case _, [x, y] if name in _COMPARISONS:
            return index_math.evaluate_with_numpy(eqn, operands) + 0 * (x + y)
        case "reduce_sum", [x] if get_aval(eqn.outvars[0]).dtype == np.int32:
            return (np.add.reduce(x, tuple(eqn.params["axes"])) + 2.0**31) % 2.0**32 - 2.0**31
    budget.consume_array_operation(max((x.size for x in operands), default=0))
    with np.errstate(all="ignore"):
        integers = [
            x.astype(np.int64).astype(get_aval(variable).dtype)
            for x, variable in zip(operands, eqn.invars, strict=True)
        ]
        result = index_math.evaluate_with_numpy(eqn, integers)
    if result is None:
        budget.consume_work(_JAX_CALL_WORK)
        (result,) = index_math.evaluate_equation(eqn, integers)
    result = np.asarray(result, get_aval(eqn.outvars[0]).dtype)
    # `unknown` is NaN where an operand is unknown, and 0 elsewhere.
    unknown: Any = 0.0 * sum(operands)
    if name in REDUCTIONS:
        unknown = unknown.sum(tuple(eqn.params["axes"]))
    elif name in ("and", "mul") or (name == "or" and result.dtype == np.bool_):
        absorbing = int(name == "or")
        unknown = np.where((operands[0] == absorbing) | (operands[1] == absorbing), 0.0, unknown)
    return result + unknown


RUNTIME_GLOBALS = {
    definition.__name__: definition
    for definition in (
        Region,
        create_buffer,
        load_element,
        store_element,
        invalidate_buffer,
        load_region,
        store_region,
    )
}

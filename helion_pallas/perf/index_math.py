"""Evaluate the integer operations outside kernels, which build work lists and page tables."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from helion_pallas.perf.jaxprs import get_aval

_ELEMENTWISE = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "sign": np.sign,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_REDUCTIONS: dict[str, np.ufunc] = {
    "reduce_max": np.maximum,
    "reduce_min": np.minimum,
    "reduce_and": np.bitwise_and,
    "reduce_or": np.bitwise_or,
}


def evaluate_equation(eqn: JaxprEqn, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the results of `eqn` applied to `operands`.

    Common primitives are evaluated with NumPy, because XLA would compile each new equation.
    """
    with np.errstate(all="ignore"):
        result = evaluate_with_numpy(eqn, operands)
        if result is not None:
            return [np.asarray(result, get_aval(eqn.outvars[0]).dtype)]
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return [np.asarray(x) for x in (results if eqn.primitive.multiple_results else [results])]


def evaluate_with_numpy(eqn: JaxprEqn, operands: Sequence[np.ndarray]) -> Any:
    """Return the result of `eqn`, or None if its primitive has no NumPy rule."""
    name, params = eqn.primitive.name, eqn.params
    elementwise: Callable[..., Any] | None = _ELEMENTWISE.get(name)
    if elementwise is not None:
        return elementwise(*operands)
    match name, operands:
        case "select_n", [selector, *cases]:
            return np.choose(selector, cases, mode="clip")
        case "convert_element_type", [x] if x.dtype.kind in "biu":
            return x.astype(params["new_dtype"])
        case "rem", [a, b] if a.dtype.kind in "iu" and b.all():
            return np.fmod(a, b)
        case "div", [a, b] if a.dtype.kind in "iu" and b.all():
            return (a - np.fmod(a, b)) // b
        case "reshape" | "squeeze", [x] if name == "squeeze" or params["dimensions"] is None:
            return x.reshape(get_aval(eqn.outvars[0]).shape)
        case "broadcast_in_dim", [x]:
            return _broadcast_in_dim(x, params["shape"], params["broadcast_dimensions"])
        case "iota", []:
            shape, axis = params["shape"], params["dimension"]
            return _broadcast_in_dim(np.arange(shape[axis]), shape, [axis])
        case "slice", [x]:
            strides = params["strides"] or [1] * x.ndim
            starts, limits = params["start_indices"], params["limit_indices"]
            return x[tuple(map(slice, starts, limits, strides, strict=True))]
        case "concatenate", _:
            return np.concatenate(operands, params["dimension"])
        case "transpose", [x]:
            return x.transpose(params["permutation"])
        case _, [x] if name in _REDUCTIONS and x.size:
            return _REDUCTIONS[name].reduce(x, tuple(params["axes"]))
        case "reduce_sum", [x]:
            return x.sum(tuple(params["axes"]), dtype=x.dtype)
        case "cumsum", [x] if not params["reverse"]:
            return x.cumsum(params["axis"], dtype=x.dtype)
    return None


def _broadcast_in_dim(x: np.ndarray, shape: Sequence[int], axes: Sequence[int]) -> np.ndarray:
    new_axes = [axis for axis in range(len(shape)) if axis not in axes]
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)

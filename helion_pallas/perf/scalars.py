"""Python expression templates for JAX's scalar integer primitives, and their runtime functions.

A template is a format string in which `{0}`, `{1}` and so on are the operands.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from jax.extend.core import JaxprEqn

from helion_pallas.perf.jaxprs import get_aval


class UnknownValueError(Exception):
    """`UNKNOWN` was used as a branch condition, a loop bound or an index."""


class Unknown:
    """The type of `UNKNOWN`, the value of untracked data. Arithmetic on it returns `UNKNOWN`.

    Kernels may compute on uninitialised SMEM elements and then discard the result with a select. So
    only a conversion to `bool` or `int` raises `UnknownValueError`.
    """

    def _propagate(self, *_: object) -> Any:
        return self

    def _raise_error(self) -> NoReturn:
        raise UnknownValueError

    def _propagate_unless_zero(self, other: object) -> Any:
        return other if other is not self and other == 0 else self

    def _propagate_unless_true(self, other: object) -> Any:
        return True if other is True else self

    __add__ = __radd__ = __sub__ = __rsub__ = __xor__ = __rxor__ = _propagate
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __pow__ = _propagate
    __neg__ = __abs__ = __invert__ = _propagate
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _propagate
    __mul__ = __rmul__ = __and__ = __rand__ = _propagate_unless_zero
    __or__ = __ror__ = _propagate_unless_true
    __bool__ = __index__ = _raise_error


UNKNOWN: Any = Unknown()


def divide_truncating(a: int, b: int) -> int:
    """Return `a / b` rounded toward zero, as `lax.div` does, or `UNKNOWN` if `b` is 0."""
    if a is UNKNOWN or b is UNKNOWN or b == 0:
        return UNKNOWN
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def select_case(cases: Sequence[int], index: int) -> int:
    """Return `cases[index]`, or `UNKNOWN` if `index` is unknown or out of bounds."""
    return UNKNOWN if index is UNKNOWN or not 0 <= index < len(cases) else cases[index]


RUNTIME_GLOBALS = {
    "UNKNOWN": UNKNOWN,
    "divide_truncating": divide_truncating,
    "select_case": select_case,
}

SELECT = "UNKNOWN if {0} is UNKNOWN else {2} if {0} else {1}"
MINIMUM = "UNKNOWN if {0} is UNKNOWN or {1} is UNKNOWN else {0} if {0} < {1} else {1}"
MAXIMUM = "UNKNOWN if {0} is UNKNOWN or {1} is UNKNOWN else {0} if {0} > {1} else {1}"

_NON_OVERFLOWING_TEMPLATES = {
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "min": MINIMUM,
    "max": MAXIMUM,
    "clamp": "UNKNOWN if ({0} + {1} + {2}) is UNKNOWN else min(max({1}, {0}), {2})",
    "sign": "({0} > 0) - ({0} < 0)",
    "div": "divide_truncating({0}, {1})",
    "rem": "{0} - {1} * divide_truncating({0}, {1})",
}
_OVERFLOWING_TEMPLATES = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "abs": "abs({0})",
    "not": "~{0}",
    "square": "{0} * {0}",
    "convert_element_type": "{0} + 0",
    "bitcast_convert_type": "{0}",
}


def get_expression_template(eqn: JaxprEqn) -> str | None:
    """Return the template of the scalar integer equation `eqn`, or None if it has no rule."""
    name = eqn.primitive.name
    dtype = get_aval(eqn.outvars[0]).dtype
    if name in _NON_OVERFLOWING_TEMPLATES:
        return _NON_OVERFLOWING_TEMPLATES[name]
    if name == "select_n":
        cases = "".join(f"{{{index}}}, " for index in range(1, len(eqn.invars)))
        return SELECT if len(eqn.invars) == 3 else f"select_case([{cases}], {{0}})"
    if dtype == np.bool_:
        return {"not": "{0} ^ True", "convert_element_type": "{0} != 0"}.get(name)
    bit_width = 8 * dtype.itemsize
    mask = (1 << bit_width) - 1
    # A shift by a negative amount acts as a shift by the whole width.
    clamped_amount = f"{{1}} if 0 <= {{1}} < {bit_width} else {bit_width}"
    amount = f"(UNKNOWN if {{1}} is UNKNOWN else {clamped_amount})"
    signed_operand = _wrap_to_bit_width("{0}", bit_width, signed=True)
    unwrapped = _OVERFLOWING_TEMPLATES | {
        "integer_pow": f"{{0}} ** {eqn.params.get('y')}",
        "shift_left": f"{{0}} << {amount}",
        "shift_right_logical": f"({{0}} & {mask}) >> {amount}",
        "shift_right_arithmetic": f"({signed_operand}) >> {amount}",
        "population_count": f"UNKNOWN if {{0}} is UNKNOWN else ({{0}} & {mask}).bit_count()",
        "clz": f"UNKNOWN if {{0}} is UNKNOWN else {bit_width} - ({{0}} & {mask}).bit_length()",
    }
    if name not in unwrapped:
        return None
    return _wrap_to_bit_width(unwrapped[name], bit_width, signed=dtype.kind == "i")


def get_add_template(dtype: np.dtype) -> str:
    """Return the template of an addition that wraps around as `dtype` does."""
    return _wrap_to_bit_width(
        _OVERFLOWING_TEMPLATES["add"], 8 * dtype.itemsize, signed=dtype.kind == "i"
    )


def _wrap_to_bit_width(expression: str, bit_width: int, *, signed: bool) -> str:
    """Return code that reduces `expression` to an integer of `bit_width` bits."""
    mask = (1 << bit_width) - 1
    if not signed:
        return f"({expression}) & {mask}"
    sign_bit = 1 << (bit_width - 1)
    # The range test is faster than the wrap, since CPython specialises integers below 2**30.
    limit = min(sign_bit, (1 << 30) - 1)
    is_in_range = f"(result := {expression}) is UNKNOWN or -{limit} < result < {limit}"
    return f"result if {is_in_range} else (result + {sign_bit} & {mask}) - {sign_bit}"

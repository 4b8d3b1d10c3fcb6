"""Helpers that read jaxpr equations, both inside and outside kernels."""

from collections.abc import Sequence
from typing import Any

from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn

# Primitives that only call a jaxpr on their operands, and the parameter that holds it.
_CALLEE_PARAMETERS = {
    "jit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


def get_aval(atom: Any) -> ShapedArray:
    """Return the abstract value of `atom`, a jaxpr variable or literal that holds an array."""
    return atom.aval


def get_callee(eqn: JaxprEqn) -> Jaxpr | None:
    """Return the jaxpr that `eqn` calls, or None if its primitive is not a plain call."""
    name = eqn.primitive.name
    return eqn.params[_CALLEE_PARAMETERS[name]] if name in _CALLEE_PARAMETERS else None


def split_scan_operands[T](
    eqn: JaxprEqn, operands: Sequence[T]
) -> tuple[list[T], list[T], list[T]]:
    """Split the `operands` of a scan into constants, initial carries and scanned arrays."""
    constant_count, carry_count, _ = (len(group) for group in eqn.params["ft_in"].unpack())
    return _split_in_three(operands, constant_count, carry_count)


def split_while_operands[T](
    eqn: JaxprEqn, operands: Sequence[T]
) -> tuple[list[T], list[T], list[T]]:
    """Split the `operands` of a while into test constants, body constants and carries."""
    return _split_in_three(operands, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])


def get_tpu_branch_index(eqn: JaxprEqn) -> int:
    """Return the value on a TPU of the `platform_index` equation `eqn`."""
    choices = enumerate(eqn.params["platforms"])
    return next(index for index, names in choices if names is None or "tpu" in names)


def _split_in_three[T](
    items: Sequence[T], first_count: int, second_count: int
) -> tuple[list[T], list[T], list[T]]:
    second_end = first_count + second_count
    return list(items[:first_count]), list(items[first_count:second_end]), list(items[second_end:])

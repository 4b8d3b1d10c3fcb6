"""Extract a JAX function's backward pass, to count, model or time it without the forward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp


def build_backward(
    function: Callable[..., Any], primals: Sequence[Any], *other_args: Any
) -> tuple[Callable[..., Any], list[Any]]:
    """Return the VJP of `function(*primals, *other_args)`, and the arguments to call it with.

    The floating-point residuals become abstract arguments, so the forward pass is dead code.
    Integer residuals are recomputed from `other_args`, because control flow depends on their
    values.
    """

    def run_forward(
        primals: Sequence[Any], other_args: Sequence[Any]
    ) -> tuple[Any, list[Any], Any]:
        out, vjp = jax.vjp(lambda *primals: function(*primals, *other_args), *primals)
        return out, *jax.tree.flatten(vjp)

    def is_float_array(x: Any) -> bool:
        return bool(getattr(x, "shape", ())) and jnp.issubdtype(x.dtype, jnp.floating)

    def get_float_residuals(primals: Sequence[Any]) -> Any:
        out, residuals, _ = run_forward(primals, other_args)
        return out, [x for x in residuals if is_float_array(x)]

    def run_backward(grad_out: Any, float_residuals: list[Any], *other_args: Any) -> Any:
        zeros = [jnp.zeros(x.shape, x.dtype) for x in primals]
        _, residuals, tree = run_forward(zeros, other_args)
        remaining = iter(float_residuals)
        leaves = [next(remaining) if is_float_array(x) else x for x in residuals]
        vjp_function = tree.unflatten(leaves)
        return vjp_function(grad_out)

    return run_backward, [*jax.eval_shape(get_float_residuals, primals), *other_args]

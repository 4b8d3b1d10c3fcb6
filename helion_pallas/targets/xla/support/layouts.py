"""Matmuls, layout constraints and forced fusions for modules of the `xla` target."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import must_fuse_call

from helion_pallas.targets.support.tiles import matmul


def batch_matmul(lhs: Array, rhs: Array, may_swap: bool = False, **options: Any) -> Array:
    """Return `matmul(lhs, rhs, **options)`, where a first batch axis of size 1 broadcasts.

    On a CPU, XLA repacks the second operand. So with `may_swap`, the product of `[..., M, K]` and
    the transpose of `[..., N, K]` is computed as `(rhs @ lhs.T).T` if M is much less than N.
    """
    if lhs.ndim > 2 and 1 in (len(lhs), len(rhs)):
        multiply: Any = functools.partial(batch_matmul, may_swap=may_swap, **options)
        if len(lhs) > 1:
            return jax.vmap(multiply, (0, None))(lhs, rhs[0])
        if len(rhs) > 1:
            return jax.vmap(multiply, (None, 0))(lhs[0], rhs)
        return multiply(lhs[0], rhs[0])[None]
    multiply = functools.partial(matmul, **options)
    if not (may_swap and 1 < lhs.shape[-2] <= rhs.shape[-2] // 4):
        return multiply(lhs, rhs)

    def multiply_swapped(lhs: Array, rhs: Array) -> Array:
        return lax.optimization_barrier(multiply(rhs, lhs)).mT  # Stops XLA undoing the swap.

    return lax.platform_dependent(lhs, rhs, cpu=multiply_swapped, default=multiply)


def constrain_column_major(x: Array) -> Array:
    """Return `x`, laid out in memory with its last two axes swapped."""
    *batch, rows, columns = range(x.ndim)
    return with_layout_constraint(x, Layout((*batch, columns, rows)))


def constrain_row_major(x: Array) -> Array:
    """Return `x`, row-major on a CPU. XLA might move a unit axis of a cache, and copy it back."""
    layout = Layout(tuple(range(x.ndim)))
    return lax.platform_dependent(
        x, cpu=lambda x: with_layout_constraint(x, layout), default=lambda x: x
    )


def call_in_one_fusion(function: Callable[[], Any]) -> Any:
    return must_fuse_call(function.__name__)(function)()

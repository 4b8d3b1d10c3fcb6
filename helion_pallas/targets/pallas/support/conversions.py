"""Conversions between dtypes, and scalar operations, on values that are held in 32 bits."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from helion_pallas.targets.pallas.support.heads import get_word_type
from helion_pallas.targets.support.tiles import matmul


def round_to_dtype(x: Any, dtype: Any) -> Array:
    """Return `x` converted to `dtype`, and then widened to 32 bits unless it is boolean."""
    x = jnp.asarray(x)
    if dtype == jnp.bool_:
        return x != 0
    if x.dtype == jnp.bool_:
        x = jnp.where(x, 1, 0)
    x = x.astype(get_word_type(dtype))
    if dtype in (jnp.float16, jnp.bfloat16):
        return round_mantissa(x, dtype)
    if dtype in (jnp.int8, jnp.uint8, jnp.int16):
        lower, upper = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
        return ((x - lower) & (upper - lower)) + lower
    return x.astype(dtype).astype(x.dtype)


def round_mantissa(x: Array, dtype: Any) -> Array:
    """Round the float32 `x` to nearest even in `dtype`. A TPU has no float16 or narrow scalars."""
    if dtype == jnp.bfloat16 and x.ndim > 1:
        return x.astype(dtype).astype(x.dtype)
    dropped_bit_count = 23 - jnp.finfo(dtype).nmant
    bits = lax.bitcast_convert_type(x, jnp.int32)
    below_half, is_odd = (1 << (dropped_bit_count - 1)) - 1, (bits >> dropped_bit_count) & 1
    bits = (bits + below_half + is_odd) & -(1 << dropped_bit_count)
    nearest = lax.bitcast_convert_type(bits, jnp.float32)
    nearest = jnp.where(jnp.abs(nearest) > float(jnp.finfo(dtype).max), x * jnp.inf, nearest)
    return jnp.where(x == x, nearest, x)


def reduce_to_scalar(x: Any, reduce: Callable[..., Array] = jnp.sum) -> Any:
    """Return `reduce` of all of `x`, through a matrix: Mosaic reduces vectors only to vectors."""
    if not jnp.ndim(x):
        return x
    return reduce(x.reshape(1, -1), axis=1)[0]


def apply_on_vector_unit(function: Callable[..., Array], *scalars: Any) -> Array:
    """Return `function(*scalars)`. A TPU's scalar unit lacks most functions of floats."""
    return function(*(jnp.full((1, 1), x, jnp.float32) for x in scalars))[0, 0]


def select_booleans(condition: Any, true_value: Any, false_value: Any) -> Array:
    """Return `where(condition, true_value, false_value)`, which a TPU lacks for booleans."""
    if_true = jnp.logical_and(condition, true_value)
    return if_true | jnp.logical_and(jnp.logical_not(condition), false_value)


def batched_matmul(lhs: Array, rhs: Array, **options: bool) -> Array:
    """Return `matmul` of operands with any number of batch axes. A TPU takes at most one."""
    *batch, _, _ = lhs.shape
    if len(batch) < 2:
        return matmul(lhs, rhs, **options)
    lhs, rhs = (x.reshape(math.prod(batch), *x.shape[-2:]) for x in (lhs, rhs))
    product = matmul(lhs, rhs, **options)
    return product.reshape(*batch, *product.shape[1:])

"""Convert int64 arguments and results to and from the int32 arrays that generated code uses."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from helion_pallas.ir.ops import DType


def narrow_to_int32(array: Any, is_truncated: bool) -> Any:
    """Convert an int64 NumPy or JAX `array` to int32, by truncation if `is_truncated`.

    Otherwise each element is clamped to the range of int32.
    """
    with jax.enable_x64(True):
        return (array if is_truncated else array.clip(*DType.INT32.limits)).astype(np.int32)


def split_into_words(array: Any) -> Any:
    """Return an integer NumPy or JAX array as int32 `[*array.shape, 2]`, low word first."""
    if isinstance(array, np.ndarray):
        return np.asarray(array, np.int64)[..., None].view(np.int32)
    with jax.enable_x64(True):
        return jnp.stack([array, array >> 32], axis=-1).astype(np.int32)


def restore_int64_array(array: jax.Array, is_split: bool) -> jax.Array:
    """Convert the int32 `array` back to the int64 result that a JAX caller receives.

    If `is_split`, its last axis holds the low and high words. Otherwise every element fits 32 bits,
    and the result stays int32 unless JAX is in x64 mode.
    """
    if not is_split:
        return array.astype(jax.dtypes.canonicalize_dtype(np.int64))
    with jax.enable_x64(True):
        low, high = array[..., 0].astype(np.uint32), array[..., 1]
        return high.astype(np.int64) << 32 | low.astype(np.int64)


def restore_int64_tensor(tensor: torch.Tensor, is_split: bool) -> torch.Tensor:
    """Convert the int32 `tensor` to int64. If `is_split`, its last axis holds the two words."""
    return tensor.view(torch.int64).squeeze(-1).detach() if is_split else tensor.long()

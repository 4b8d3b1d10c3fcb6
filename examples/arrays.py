"""Array operations for the wrappers, on both torch tensors and JAX arrays.

For torch, each result is built on the device of its operands, with no copy from the host and no
synchronization, so a call can be captured in a CUDA graph.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from helion_pallas.examples.arguments import get_dtype_name, require_dtype


def make_range(like: Any, count: int, step: int = 1) -> Any:
    """Return the int32 values `0, step, ..., (count - 1) * step`, for use with the array `like`.

    For a JAX array the result is NumPy, which a trace embeds as a constant.
    """
    if not isinstance(like, Tensor):
        return np.arange(count, dtype=np.int32) * step
    if step == 0:
        return torch.zeros(count, dtype=torch.int32, device=like.device)
    return torch.arange(0, count * step, step, dtype=torch.int32, device=like.device)


def get_array_module(array: Any) -> Any:
    """Return `torch` for a tensor, and otherwise `jax.numpy`."""
    return torch if isinstance(array, Tensor) else jnp


def convert_like(array: Any, like: Any) -> Any:
    """Return `array` in the framework and on the device of `like`, uncopied if it is already."""
    if isinstance(like, Tensor):
        return torch.as_tensor(array, device=like.device)
    return jnp.asarray(array)


def cast_array(array: Any, dtype_name: str) -> Any:
    """Return `array` converted to the dtype called `dtype_name`."""
    if isinstance(array, Tensor):
        return array.to(getattr(torch, dtype_name))
    return array.astype(dtype_name)


def view_bytes(array: Any) -> Any:
    """Return the bits of `array` as uint8. Its last axis grows by the size of an element."""
    if get_dtype_name(array.dtype) == "uint8":
        return array
    return array.view(torch.uint8 if isinstance(array, Tensor) else np.uint8)


def compute_positions(x: Any, first_rows: Any, first_positions: Any, step: int = 1) -> Any:
    """Return the position of each row of `x`, whose sequences begin at the sorted `first_rows`.

    Row `first_rows[b] + i` is at `first_positions[b] + step * i`.
    """
    rows, first_rows, first_positions = (
        convert_like(table, x) for table in (make_range(x, len(x)), first_rows, first_positions)
    )
    sequence_ids = get_array_module(x).searchsorted(first_rows[1:], rows, side="right")
    return first_positions[sequence_ids] + step * (rows - first_rows[sequence_ids])


def require_destination(out: Any, like: Any, shape: Sequence[int], dtype_name: str) -> None:
    """Require the argument `out` to be None, or a tensor that can hold a result for `like`."""
    if out is None:
        return
    if not (isinstance(out, Tensor) and isinstance(like, Tensor)):
        raise ValueError("`out` needs torch tensors, since a JAX array cannot be written in place")
    require_dtype("out", out, dtype_name)
    if list(out.shape) != list(shape):
        raise ValueError(f"`out` must have shape {list(shape)}; got {list(out.shape)}")

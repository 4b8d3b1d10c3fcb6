"""Host functions for a module that launches its kernels from JAX, through jax-triton."""

from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
import triton
from jax import lax
from jax.interpreters.partial_eval import dce_rules

from helion_pallas.targets.triton.support.block_ranges import MASK_BLOCK_SIZE
from helion_pallas.targets.triton.support.work_list import get_work_list_shape


def launch_kernel(
    kernel: triton.JITFunction, grid: tuple[int, ...], *arguments: Any, **options: Any
) -> None:
    """Launch `kernel` with the compiler `options`. It may write the `arguments` that are refs."""
    if 0 in grid:
        return
    # The rule of jax-triton 0.4.1 lacks a parameter that JAX 0.12 passes. JAX's default is correct.
    dce_rules.pop(jax_triton.triton_lib.triton_kernel_call_p, None)
    capability = options.pop("compute_capability")
    jax_triton.triton_call(
        *arguments,
        kernel=kernel,
        out_type=(),
        grid=grid,
        name=kernel.__name__,
        compute_capability=capability,
        backend_options=options,
    )


def allocate_work_list_ref(tile_count: int, sequence_count: int, chunk_count: int) -> Any:
    shape = get_work_list_shape(tile_count, sequence_count, chunk_count)
    return jax.new_ref(lax.empty(shape, jnp.int32))


def build_mask_table(mask: jax.Array) -> jax.Array:
    """Return the table that `query_block_mask` reads, for the 2-D `mask`."""
    size = MASK_BLOCK_SIZE.value
    padding = (0, 0), (0, -mask.shape[0] % size), (0, -mask.shape[1] % size)
    padded = jnp.pad(jnp.stack([mask, ~mask]), padding)
    blocks = padded.reshape(2, padded.shape[1] // size, size, padded.shape[2] // size, size)
    counts = blocks.any((2, 4)).astype(jnp.int32).cumsum(1).cumsum(2)
    return jnp.pad(counts, ((0, 0), (1, 0), (1, 0)))


def sort_array_rows(x: jax.Array) -> jax.Array:
    """Return the rows of `x` along its last axis, as a matrix that is stably sorted by column 0."""
    rows = x.reshape(-1, x.shape[-1])
    return rows[jnp.argsort(rows[:, 0], stable=True)]


def bitcast_from_bytes(x: jax.Array, dtype: Any) -> jax.Array:
    return x.view(dtype)

"""Run generated code for JAX callers, with the rules for `vmap` and `shard_map` that it lacks."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from helion_pallas.jax_internals import check_vma
from helion_pallas.runtime.arguments import Arguments, copy_numpy_arrays, get_tracers
from helion_pallas.runtime.gradients import Forward, Gradients, call_under_jax


def call_under_transforms(
    forward: Forward, gradients: Gradients, arguments: Arguments, updated: Collection[str]
) -> Any:
    # JAX reads a NumPy array asynchronously, and a traced function keeps a reference to it.
    arguments = copy_numpy_arrays(arguments)
    if updated:
        forward = functools.partial(_run_with_distinct_buffers, forward, updated)
    if not (traced := get_tracers(arguments)):
        return forward(arguments)
    # Under `shard_map`, a result varies over each mesh axis that any argument does. Casting first
    # makes JAX sum the gradient of a replicated argument over the devices.
    axes = frozenset[str]().union(*map(_get_varying_axes, traced.values()))
    cast = {name: _cast_to_varying(x, axes) for name, x in traced.items()}

    def run_forward(forward: Forward, arguments: Arguments) -> tuple[Any, ...]:
        # Each batch element has its own trip counts, so the elements run sequentially.
        @jax.custom_batching.sequential_vmap
        def run_element(arrays: dict[str, Any]) -> tuple[Any, ...]:
            with check_vma(False):  # The code has no collectives to check.
                results = forward({**arguments, **jax.tree.map(_drop_varying_axes, arrays)})
            return tuple(_cast_to_varying(x, axes) for x in results)

        arrays = get_tracers(arguments)  # Empty under an eager `jax.grad`.
        return run_element(arrays) if arrays else forward(arguments)

    def run_with_vjp(arrays: dict[str, Any]) -> tuple[Any, ...]:
        return call_under_jax(forward, run_forward, gradients, {**arguments, **arrays}, updated)

    # An eager `shard_map` cannot run a custom VJP that takes symbolic zeros.
    is_sharded = jax.sharding.get_abstract_mesh().manual_axes
    return (jax.jit(run_with_vjp) if is_sharded else run_with_vjp)(cast)


def _run_with_distinct_buffers(
    forward: Forward, updated: Collection[str], arguments: Arguments
) -> tuple[Any, ...]:
    """Call `forward`, first copying each `updated` array that is passed twice, as it is donated."""
    distinct = dict(arguments)
    for name in updated:
        array = distinct[name]
        if sum(x is array for x in distinct.values()) > 1:
            distinct[name] = jnp.copy(array)
    return forward(distinct)


def _get_varying_axes(x: jax.Array) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def _drop_varying_axes(x: jax.Array) -> jax.Array:
    """Return `x` without its varying mesh axes. `shard_map`'s check of them must be disabled.

    With the check disabled, any operation drops them. Lowering fails if only some values have them.
    """
    return jnp.squeeze(jnp.expand_dims(x, 0), 0) if _get_varying_axes(x) else x


def _cast_to_varying(x: jax.Array, axes: frozenset[str]) -> jax.Array:
    return jax.lax.pcast(x, tuple(axes - _get_varying_axes(x)), to="varying")

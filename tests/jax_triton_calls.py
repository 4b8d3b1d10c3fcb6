"""Every example as a JAX training step, for the tests of Triton kernels on JAX arrays.

As a program, it lowers the named examples, or all of them, for CUDA. That needs no GPU.
"""

import sys

import jax
import numpy as np

from tests.calls import CALLS, DERIVED_GRADIENTS, KERNELS, TRAINING, compute_cubic_loss
from tests.serving import copy_to_jax


def create_step(call, target):
    """Return a jitted function of `(floats, tables)`, for the results and any gradients."""

    def compute_loss(floats, tables):
        results = call.bind_target(target)(*floats, *tables)
        return compute_cubic_loss(results), results

    if any(call is CALLS[name] for name in (*TRAINING, *DERIVED_GRADIENTS)):
        return jax.jit(jax.grad(compute_loss, has_aux=True))
    return jax.jit(lambda floats, tables: compute_loss(floats, tables)[1])


def create_arguments(call):
    return copy_to_jax(call.make_floats()), copy_to_jax(call.tables)


def assert_step_matches_xla(call, target):
    """Compare the results and gradients of `call` on `target` with those of `xla` on the CPU."""
    actual = create_step(call, target)(*create_arguments(call))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = create_step(call, "xla")(*create_arguments(call))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), actual, expected)


def count_cuda_launches(call, target):
    traced = create_step(call, target).trace(*create_arguments(call))
    return traced.lower(lowering_platforms=("cuda",)).as_text().count("@triton_kernel_call")


if __name__ == "__main__":
    for name in sys.argv[1:] or KERNELS:
        print(name, count_cuda_launches(CALLS[name], "triton"), flush=True)

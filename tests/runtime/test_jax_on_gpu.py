"""Triton kernels on JAX arrays, on a real GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import helion_pallas as hp
from tests.calls import CALLS
from tests.jax_triton_calls import assert_step_matches_xla, count_cuda_launches
from tests.runtime.test_jax_triton import scale_rows

pytestmark = [
    pytest.mark.jax,
    pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX has no GPU"),
]


def test_auto_selects_triton():
    assert count_cuda_launches(CALLS["sum"], "auto") > 0


def test_an_eager_call_updates_its_argument():
    updated = hp.compile(scale_rows)(jnp.ones((5, 3)), jnp.array([1, 3]), 2.0)
    np.testing.assert_array_equal(updated[:, 0], [1, 2, 2, 1, 1])


@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients_match_xla(name):
    assert_step_matches_xla(CALLS[name], "auto")

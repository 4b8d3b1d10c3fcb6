"""The checks behind `make mosaic`, and the kernel forms that the examples do not use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import helion_pallas as hp
from helion_pallas.chips import CHIPS
from tests import kernels
from tools.mosaic.check import MOSAIC_PYTHON, check_kernels

pytestmark = pytest.mark.skipif(
    not MOSAIC_PYTHON.exists(), reason="`make test` builds its environment"
)


def check_body(body, dtype):
    def kernel(x, out):
        out[...] = body(x)

    out = jax.ShapeDtypeStruct((32, 128), dtype)
    (result,) = check_kernels(
        pl.pallas_call(kernel, out), jax.ShapeDtypeStruct((64, 128), dtype), chip=CHIPS["v6e"]
    )
    return result


def test_vector_operations_are_counted_by_register():
    result = check_body(lambda x: x[:32] + x[32:], jnp.float32)
    assert result.vector_operations == {"tpu.load": 8, "arith.addf": 4, "tpu.store": 4}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(
    "relayout",
    [lambda x: jnp.swapaxes(x[...], 0, 1), lambda x: x[:, 3, :]],
    ids=["transpose", "select head"],
)
def test_modelled_relayout_costs_match_mosaics_counts(relayout, dtype):
    def kernel(x, out):
        out[...] = relayout(x)

    x = jax.ShapeDtypeStruct((128, 8, 128), dtype)
    call = pl.pallas_call(kernel, jax.eval_shape(relayout, x))
    (result,) = check_kernels(call, x, chip=CHIPS["v6e"])
    modelled = hp.estimate(call, x).vector_operations
    assert modelled == pytest.approx(result.vector_operations.total(), rel=0.2)


def test_a_rejection_is_reported():
    assert "32-bit" in check_body(lambda x: x[pl.ds(0, 32, 2), :], jnp.bfloat16).rejection


@pytest.mark.parametrize("kernel", kernels.ATTENTION, ids=lambda kernel: kernel.name)
@pytest.mark.one_case
def test_other_kernel_forms_pass(kernel):
    x, offsets = jax.ShapeDtypeStruct((200, 2, 128), jnp.bfloat16), np.array([0, 200], np.int32)
    arguments = (x, x, x, offsets, offsets, 0.5)
    (result,) = check_kernels(hp.compile(kernel, "tpu:v5e"), *arguments, chip=CHIPS["v5e"])
    assert result.rejection is None

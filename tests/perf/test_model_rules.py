"""Rules of the cost model that the published timings of tokamax's kernels depend on."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import helion_pallas as hp
from benchmarks.inputs.serving_mixes import make_abstract_array
from helion_pallas.chips import CHIPS


def estimate_mxu_seconds(lhs_dtype, rhs_dtype, chip):
    result_dtype = jnp.int32 if lhs_dtype == jnp.int8 else jnp.float32

    def kernel(lhs, rhs, out):
        out[...] = lax.dot(lhs[...], rhs[...], preferred_element_type=result_dtype)

    call = pl.pallas_call(kernel, make_abstract_array(1024, 256, dtype=result_dtype))
    lhs = make_abstract_array(1024, 256, dtype=lhs_dtype)
    rhs = make_abstract_array(256, 256, dtype=rhs_dtype)
    return hp.estimate(call, lhs, rhs, chip=chip).mxu_seconds


@pytest.mark.parametrize(
    ("lhs_dtype", "rhs_dtype", "chip", "expected_speedup"),
    [
        (jnp.float8_e4m3fn, jnp.float8_e4m3fn, "7x", 2),
        (jnp.bfloat16, jnp.float8_e4m3fn, "7x", 1),
        (jnp.float8_e4m3fn, jnp.float8_e4m3fn, "v6e", 1),
        (jnp.int8, jnp.int8, "v6e", 2),
        (jnp.int8, jnp.int8, "7x", 1),
    ],
)
def test_mxu_rate_depends_on_the_operand_types(lhs_dtype, rhs_dtype, chip, expected_speedup):
    bfloat16_seconds = estimate_mxu_seconds(jnp.bfloat16, jnp.bfloat16, chip)
    speedup = bfloat16_seconds / estimate_mxu_seconds(lhs_dtype, rhs_dtype, chip)
    assert speedup == pytest.approx(expected_speedup, rel=0.01)


def test_load_with_stride_zero_is_a_broadcast():
    def kernel(row, out):
        out[...] = row[pl.ds(0, 512, 0), :]

    call = pl.pallas_call(kernel, make_abstract_array(512, 128, dtype=jnp.float32))
    row = make_abstract_array(1, 128, dtype=jnp.float32)
    estimate = hp.estimate(call, row)
    assert estimate.vector_operations == 512 // 8  # The stores.
    assert "bank conflicts" not in estimate.parts


def test_inverse_transposes_cancel():
    def transpose_twice(x, permutation):
        return x.transpose(1, 2, 0).transpose(permutation)

    x = make_abstract_array(256, 256, 256)
    assert hp.count(lambda x: transpose_twice(x, (2, 0, 1)), x).hbm_bytes == 0
    assert hp.count(lambda x: transpose_twice(x, (1, 2, 0)), x).hbm_bytes == 2 * 2 * 256**3


def test_trace_sees_both_cores_of_a_v5p():
    with CHIPS["v5p"].as_default():
        assert pltpu.get_tpu_info().num_cores == 2


def test_small_float_constants_are_evaluated():
    def double_if_any_is_large(sizes, x):
        counts, _ = jnp.histogram(sizes, bins=2, range=(0, 10))
        return lax.cond(counts[1] > 0, lambda: 2 * x, lambda: x)

    x = make_abstract_array(1024, 1024)
    small, large = (hp.count(double_if_any_is_large, np.array([1, n]), x) for n in (2, 9))
    assert large.hbm_bytes - small.hbm_bytes == 2 * 2 * 1024**2


def test_reads_of_a_long_associative_scan_are_merged():
    def compute_running_maximum(x):
        return lax.associative_scan(jnp.maximum, x)

    assert hp.count(compute_running_maximum, make_abstract_array(8192)).hbm_bytes >= 2 * 2 * 8192


def test_a_large_loop_carried_value_costs_as_much_as_one_in_vmem():
    def carry_value(out):
        out[...] = lax.fori_loop(0, 100, lambda _, x: x + 1, out[...])

    def update_ref(out):
        pl.loop(0, 100)(lambda _: out.__setitem__(..., out[...] + 1))

    out = make_abstract_array(2048, 1024, dtype="float32")
    carried, stored = (hp.estimate(pl.pallas_call(f, out)) for f in (carry_value, update_ref))
    assert carried.seconds == pytest.approx(stored.seconds, rel=0.05)

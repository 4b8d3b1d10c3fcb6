"""The cost model, on kernels small enough to reason about and on published timings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import helion_pallas as hp
from benchmarks.inputs.length_mixes import make_abstract_arguments, make_length_mixes
from benchmarks.inputs.training_kernels import KERNELS
from helion_pallas.perf.model import MACHINES

V6E = MACHINES["v6e"]


def estimate_copy_seconds(dma_count, overlapped):
    """Model `dma_count` DMAs of 4 MiB in all, with their waits at the end if `overlapped`."""
    rows = 1024 // dma_count

    def kernel(x, out, buffer, semaphore):
        slices = [pl.ds(i * rows, rows) for i in range(dma_count)]
        dmas = [
            pltpu.make_async_copy(x.at[row_slice], buffer.at[row_slice], semaphore)
            for row_slice in slices
        ]
        for dma in dmas:
            dma.start()
            if not overlapped:
                dma.wait()
        if overlapped:
            for dma in dmas:
                dma.wait()

    x, in_hbm = jax.ShapeDtypeStruct((1024, 8, 128), jnp.float32), pl.BlockSpec(memory_space=pl.ANY)
    scratch = [pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA]
    call = pl.pallas_call(kernel, x, in_specs=[in_hbm], out_specs=in_hbm, scratch_shapes=scratch)
    parts = hp.estimate(call, x).parts
    return sum(parts.values()) - parts["launches"] - parts["instruction fetches"]


@pytest.mark.parametrize(("overlapped", "latencies"), [(True, 1), (False, 8)])
def test_only_exposed_waits_cost_their_latency(overlapped, latencies):
    expected = 2**22 / V6E.dma_bytes_per_second + latencies * V6E.dma_latency_seconds
    assert estimate_copy_seconds(8, overlapped) == pytest.approx(expected, rel=1e-6)


def estimate_mxu_seconds(width, chip):
    def kernel(p, v, out):
        out[...] = jnp.dot(p[...], v[...], preferred_element_type=jnp.float32)

    p, v = (jax.ShapeDtypeStruct((512, n), jnp.bfloat16) for n in (512, width))
    out = jax.ShapeDtypeStruct((512, width), jnp.float32)
    return hp.estimate(pl.pallas_call(kernel, out), p, v, chip=chip).mxu_seconds


def test_a_narrow_result_wastes_half_of_a_wide_mxu():
    peak_seconds = 2 * 512 * 512 * 256 / V6E.chip.info.bf16_ops_per_second
    assert (
        estimate_mxu_seconds(256, "v6e")
        == estimate_mxu_seconds(128, "v6e")
        == pytest.approx(peak_seconds)
    )
    assert estimate_mxu_seconds(256, "v5e") == pytest.approx(2 * estimate_mxu_seconds(128, "v5e"))


def test_xla_time_is_that_of_its_hbm_traffic():
    x = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    seconds = V6E.xla_operation_seconds + 2 * 4 * 4096**2 / V6E.xla_bytes_per_second
    assert hp.estimate(jnp.transpose, x).parts == {"XLA outside kernels": pytest.approx(seconds)}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.slow
def test_modelled_time_exceeds_counted_time(name):
    function, arguments = KERNELS[name].build_call(
        "forward", make_abstract_arguments(*make_length_mixes()["under 150"])
    )
    estimate, counts = hp.estimate(function, *arguments), hp.count(function, *arguments)
    assert counts.seconds < estimate.seconds == pytest.approx(sum(estimate.parts.values()))


def test_transposing_fills_the_mxu():
    offsets = np.array([0, 1024], np.int32)
    run = functools.partial(KERNELS["gdpa"].function, target="tpu:v6e")
    untransposed, default = (
        hp.estimate(
            functools.partial(run, config=config), *make_abstract_arguments(offsets, offsets)
        )
        for config in (hp.Config(transpose=False), None)
    )
    # The scores' matmul still uses half of the MXU, since its contracted size is 128.
    assert default.mxu_seconds < 0.85 * untransposed.mxu_seconds

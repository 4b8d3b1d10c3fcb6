"""For each performance hazard, a small kernel that has it and a similar one that does not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import helion_pallas as hp
from helion_pallas.perf import check_hardware_rules
from helion_pallas.perf.model import MACHINES

V6E = MACHINES["v6e"]
HBM = pl.BlockSpec(memory_space=pl.ANY)
SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)


def make_abstract_array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def find_hazards(function, *arguments):
    assert check_hardware_rules(function, *arguments) == []
    return check_hardware_rules(function, *arguments, include_hazards=True)


def assert_one_hazard(phrase, function, *arguments):
    (hazard,) = find_hazards(function, *arguments)
    assert phrase in hazard
    assert "test_hazards.py" in hazard


def build_strided_load(stride, row_count=512):
    def kernel(x, out):
        out[...] = x[pl.ds(0, row_count, stride), :]

    call = pl.pallas_call(kernel, make_abstract_array(row_count, 128))
    return call, make_abstract_array(512 * stride, 128)


@pytest.mark.parametrize(("stride", "ways"), [(8, 2), (16, 4), (24, 2), (32, 8)])
def test_bank_conflicts_take_one_cycle_for_each_way(stride, ways):
    call = build_strided_load(stride)
    assert_one_hazard(f"{ways}-way VMEM bank conflicts", *call)
    register_count = 512 // 8
    # Without the conflicts, the stores take one cycle for each register.
    expected = (ways - 1) * register_count / V6E.clock_hertz
    assert hp.estimate(*call).parts["bank conflicts"] == pytest.approx(expected)


@pytest.mark.parametrize(("stride", "row_count"), [(1, 512), (4, 512), (9, 512), (8, 4)])
def test_strides_without_bank_conflicts(stride, row_count):
    call = build_strided_load(stride, row_count)
    assert find_hazards(*call) == []
    assert "bank conflicts" not in hp.estimate(*call).parts


def build_row_copies(has_bounds_checks=False, is_hbm_to_hbm=False, table_size=8):
    """Return a call that starts 64 DMAs of 64 KiB each, and its arguments."""
    x = make_abstract_array(64, 128, 128)

    def kernel(table, x, out, buffer, semaphore):
        destination = out if is_hbm_to_hbm else buffer

        @pl.loop(0, table[0])
        def start_dma(row):
            pltpu.async_copy(x.at[row], destination.at[row], semaphore)

        pltpu.make_async_copy(x, destination, semaphore).wait()

    call = pl.pallas_call(
        kernel,
        x,
        in_specs=[SMEM, HBM],
        out_specs=HBM,
        scratch_shapes=[pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA],
        compiler_params=pltpu.CompilerParams(disable_bounds_checks=not has_bounds_checks),
    )
    return call, np.full(table_size, 64, np.int32), x


def test_dmas_without_hazards():
    assert find_hazards(*build_row_copies()) == []
    parts = hp.estimate(*build_row_copies()).parts
    assert not {"DMA bounds checks", "SMEM over budget"} & set(parts)


def test_bounds_checks_are_charged_for_each_dma():
    call = build_row_copies(has_bounds_checks=True)
    assert_one_hazard("disable_bounds_checks", *call)
    expected = hp.count(*call).dmas * V6E.bounds_check_cycles / V6E.clock_hertz
    assert hp.estimate(*call).parts["DMA bounds checks"] == pytest.approx(expected)


def test_hbm_to_hbm_dma_is_charged_in_both_directions():
    call = build_row_copies(is_hbm_to_hbm=True)
    assert_one_hazard("from HBM to HBM", *call)
    extra_seconds = hp.estimate(*call).seconds - hp.estimate(*build_row_copies()).seconds
    assert extra_seconds == pytest.approx(2**22 / V6E.dma_bytes_per_second)


def test_smem_above_the_budget():
    assert find_hazards(*build_row_copies(table_size=580 * 256)) == []
    call = build_row_copies(table_size=640 * 256)
    assert_one_hazard("scalar register spills go to HBM", *call)
    assert hp.estimate(*call).parts["SMEM over budget"] > 0


def build_repeated_matmul(unroll):
    def kernel(x, out):
        @pl.loop(0, 64, unroll=unroll)
        def add_product(_):
            out[...] += jnp.dot(x[...], x[...], preferred_element_type=jnp.float32)

    call = pl.pallas_call(kernel, make_abstract_array(1024, 1024), grid=(2,))
    return call, make_abstract_array(1024, 1024, dtype=jnp.bfloat16)


def test_code_that_exceeds_instruction_memory():
    looped, unrolled = build_repeated_matmul(False), build_repeated_matmul(True)
    assert find_hazards(*looped) == []
    assert_one_hazard("of instruction memory", *unrolled)
    assert hp.estimate(*unrolled).seconds > 1.7 * hp.estimate(*looped).seconds


INDEX_OPERATIONS = {
    "gathers": lambda indices: indices[indices],
    "scatters": lambda indices: indices.at[indices].set(1),
    "sorts": lambda indices: jnp.sort(indices),
    "cumulative reduction": lambda indices: lax.cummin(indices),
}


@pytest.mark.parametrize("phrase", INDEX_OPERATIONS)
def test_index_operations_outside_kernels(phrase):
    function = INDEX_OPERATIONS[phrase]
    small, large = (np.arange(size, dtype=np.int32) for size in (256, 1 << 19))
    assert find_hazards(function, small) == []
    assert_one_hazard(phrase, function, large)
    assert set(hp.estimate(function, large).parts) == {"XLA index arithmetic"}
    assert hp.estimate(function, large).seconds > 5 * hp.estimate(function, small).seconds


def test_fused_index_arithmetic_is_one_operation():
    seconds = hp.estimate(lambda x: (x + 1) * 2 - x, np.arange(8, dtype=np.int32)).seconds
    assert seconds == pytest.approx(V6E.xla_operation_seconds, rel=0.01)


def test_index_loop_is_charged_for_each_iteration():
    def estimate_loop_seconds(trip_count):
        def run_loop(x):
            return lax.fori_loop(0, trip_count, lambda _, carry: carry * 3, x)

        return hp.estimate(run_loop, np.arange(8, dtype=np.int32)).seconds

    assert estimate_loop_seconds(20) == pytest.approx(10 * estimate_loop_seconds(2))


def read_first_page(cache):
    def kernel(page, out):
        out[...] = jnp.full(out.shape, page[...].astype(jnp.float32).sum())

    first_page = pl.BlockSpec((1, *cache.shape[1:]), lambda _: (0,) * cache.ndim)
    out = make_abstract_array(8, 128)
    return pl.pallas_call(kernel, out, grid=(1,), in_specs=[first_page])(cache)


def test_argument_whose_default_layout_is_not_row_major():
    padded, narrow = (make_abstract_array(1024, 64, n, dtype=jnp.bfloat16) for n in (640, 576))
    assert find_hazards(read_first_page, padded) == []
    assert_one_hazard("not row-major", read_first_page, narrow)
    copied_bytes = 2 * (narrow.size + padded.size)
    expected = V6E.xla_operation_seconds + copied_bytes / V6E.xla_bytes_per_second
    parts = hp.estimate(read_first_page, narrow).parts
    assert parts["XLA layout copies"] == pytest.approx(expected)


def test_result_whose_default_layout_is_not_row_major():
    def kernel(out):
        pass

    call = pl.pallas_call(kernel, make_abstract_array(1 << 16, 8, 64), out_specs=HBM)
    (hazard,) = find_hazards(lambda: call())
    assert "for a result" in hazard
    assert "not row-major" in hazard


def test_reshape_that_changes_the_memory_tiles():
    cache = make_abstract_array(512, 64, 8, 2, 128, dtype=jnp.bfloat16)
    assert find_hazards(lambda x: read_first_page(x.reshape(-1, 8, 2, 128)), cache) == []

    def read_merged_heads(x):
        return read_first_page(x.reshape(-1, 16, 128))

    assert_one_hazard("a reshape changes its memory tiles", read_merged_heads, cache)
    assert hp.estimate(read_merged_heads, cache).parts["XLA layout copies"] > 0

"""The serving baselines, and the features of `count` that their kernels depend on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from benchmarks.baselines.baseline import get_kernel_seconds
from benchmarks.baselines.registry import BASELINES, build_tuned_call, get_unsupported_reason
from benchmarks.inputs.serving_mixes import MIXES
from helion_pallas.chips import get_chip
from helion_pallas.perf import check_hardware_rules, count, estimate

TOKENS = int(MIXES["short decodes"].kv_lens.sum())


@pytest.mark.parametrize("mix", MIXES.values(), ids=MIXES)
def test_sequences_share_no_page(mix):
    page_count, table = mix.make_page_table(64)
    used = np.concatenate([row[: -(-n // 64)] for row, n in zip(table, mix.kv_lens, strict=True)])
    assert len(np.unique(used)) == len(used)
    assert used.max() < page_count
    assert table.sum() == used.sum()


def test_page_table_larger_than_smem_is_reported_as_unsupported():
    key = "jax rpa", "one long context", "7x"
    assert build_tuned_call(*key) is None
    assert "SMEM" in get_unsupported_reason(*key)
    assert get_unsupported_reason("jax rpa", "short decodes", "7x") is None


def test_batched_rpa_reads_each_token_once_after_a_kernel_that_schedules():
    setting = {"pages": 2, "batch": 2, "tokens_along_lanes": False}
    function, arguments = BASELINES["batched rpa"].build_call(
        "short decodes", get_chip("7x"), **setting
    )
    counts = count(function, *arguments, chip="7x")
    assert counts.read_bytes == pytest.approx(TOKENS * 2 * 8 * 128 * 2, rel=0.02)
    modelled = estimate(function, *arguments, chip="7x")
    xla_seconds = modelled.parts["XLA index arithmetic"]
    assert sum(modelled.kernels.values()) + xla_seconds == pytest.approx(modelled.seconds)
    assert counts.seconds < get_kernel_seconds(modelled) < modelled.seconds


@pytest.mark.parametrize(
    ("baseline", "flops_per_token"),
    [("mla", 2 * 128 * (576 + 512)), ("indexer, pages of 128", 2 * 64 * 128)],
)
def test_baseline_flops_match_its_case(baseline, flops_per_token):
    setting = {"pages": 1, "batch": 1, "buffers": 2}
    function, arguments = BASELINES[baseline].build_call("short decodes", get_chip("7x"), **setting)
    assert 1 <= count(function, *arguments, chip="7x").flops / (TOKENS * flops_per_token) < 1.3


def test_smem_values_are_tracked_when_a_dma_spans_two_kernels():
    smem, hbm, semaphore = (
        pl.BlockSpec(memory_space=space) for space in (pltpu.SMEM, pltpu.HBM, pltpu.SEMAPHORE)
    )

    def start_copy(source, table, dma_semaphore):
        pltpu.make_async_copy(source, table, dma_semaphore).start()

    def wait_and_multiply(source, table, dma_semaphore, out):
        pltpu.make_async_copy(source, table, dma_semaphore).wait()

        @pl.loop(0, table[3])
        def _(_):
            out[...] = out[...] @ out[...]

    def run_kernels(source):
        table_and_semaphore = pl.pallas_call(
            start_copy,
            (pltpu.SMEM((128,), jnp.int32), pltpu.SemaphoreType.DMA),
            in_specs=[hbm],
            out_specs=(smem, semaphore),
        )(source)
        out = jax.ShapeDtypeStruct((128, 128), jnp.float32)
        return pl.pallas_call(wait_and_multiply, out, in_specs=[hbm, smem, semaphore])(
            source, *table_and_semaphore
        )

    source = np.arange(128, dtype=np.int32)
    counts = count(run_kernels, source)
    assert (counts.flops, counts.table_bytes, counts.smem_bytes) == (3 * 2 * 128**3, 512, 512)
    assert check_hardware_rules(run_kernels, source) == []

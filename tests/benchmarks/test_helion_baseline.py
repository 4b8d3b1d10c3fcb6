"""The Helion TPU baseline matches the reference, and its counts match analytically derived
values.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from benchmarks.baselines.helion_tpu import (
    Setting,
    best_settings,
    build_pass_function,
    count_best_settings,
    describe_pass,
)
from benchmarks.inputs.length_mixes import make_length_mixes
from benchmarks.inputs.training_kernels import DIRECTIONS, KERNELS
from helion_pallas.chips import CHIPS
from tests.batches import make_ragged_rows, run_with_gradients, to_jax

ROW_BYTES = 8 * 128 * 2
PAIR_FLOPS = 2 * 8 * 128
SMALL_TILES = Setting("emit_pipeline", 1, 128, 128)
LARGE_TILES = Setting("emit_pipeline", 2, 128, 128)
RESIDENT = Setting("fitted unroll", 1, 128, 128)


def count_baseline(direction, lengths, settings, **options):
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    x = jax.ShapeDtypeStruct((sum(lengths), 8, 128), jnp.bfloat16)
    return count_best_settings(direction, x, x, x, offsets, offsets, settings=settings, **options)


def count_transferred_rows(counts):
    return (counts.hbm_bytes - counts.table_bytes) / ROW_BYTES


def test_forward_rereads_keys_for_each_query_tile():
    counts = count_baseline("forward", [256, 256], [SMALL_TILES]).counts
    # Queries and the output once; keys and values once for each of two query tiles.
    assert count_transferred_rows(counts) == 512 * (1 + 1 + 2 * 2)
    assert counts.flops == 2 * PAIR_FLOPS * 2 * 256 * 256
    assert (counts.outside_bytes, counts.kernels) == (0, 1)


@pytest.mark.slow
def test_fastest_setting_is_selected():
    result = count_baseline("forward", [256, 256], [SMALL_TILES, LARGE_TILES])
    assert result.settings == [LARGE_TILES]
    assert count_transferred_rows(result.counts) == 512 * 4
    assert result.min_hbm_bytes == result.counts.hbm_bytes


@pytest.mark.slow
def test_min_hbm_bytes_may_come_from_a_slower_setting():
    narrow = Setting("emit_pipeline", 2, 1024, 16)
    result = count_baseline("forward", [2048], [narrow, Setting("emit_pipeline", 2, 512, 128)])
    assert count_transferred_rows(result.counts) == 2048 * (2 + 2 * 2)
    assert result.min_hbm_bytes // ROW_BYTES == 2048 * 4


def test_backward_sums_two_kernels():
    result = count_baseline("backward", [256, 256], [LARGE_TILES])
    # dq moves four arrays and runs two matmuls; dk and dv move six and run four.
    assert count_transferred_rows(result.counts) == 512 * (4 + 6)
    assert result.counts.flops == (2 + 4) * PAIR_FLOPS * 2 * 256 * 256
    assert result.counts.kernels == 2


@pytest.mark.slow
def test_setting_is_rejected_if_a_sequence_exceeds_its_resident_window():
    assert count_baseline("forward", [4096], [RESIDENT]).settings == [RESIDENT]
    # This chip has half the VMEM.
    with pytest.raises(ValueError, match="4096 rows overflow its resident window"):
        count_baseline("forward", [4096], [RESIDENT], chip="7x")


@pytest.mark.slow
def test_settings_that_overflow_vmem_are_skipped():
    oversized = Setting("emit_pipeline", 2, 8192, 128)
    assert count_baseline("forward", [16384], [oversized, LARGE_TILES]).settings == [LARGE_TILES]
    with pytest.raises(ValueError, match=r"(?s)no setting can run forward.*(VMEM|vmem)"):
        count_baseline("forward", [16384], [oversized])


def test_settings_that_helion_rejects_are_skipped():
    with pytest.raises(ValueError, match="Helion rejects the setting"):
        count_baseline("forward", [16384], [Setting("fitted unroll", 1, 128, 16384)])


def test_every_benchmark_case_has_its_settings():
    cases = itertools.product(("v6e", "7x"), KERNELS, DIRECTIONS, make_length_mixes())
    assert set(best_settings.load_settings()) == set(cases)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("gdpa", Setting("single tile", 1, 48)),
        ("hstu", Setting("fitted unroll", 2, 16, 16, transposed=True)),
        ("varlen", Setting("emit_pipeline", 1, 16, 16, transposed=True)),
    ],
    ids=str,
)
@pytest.mark.slow
def test_baseline_matches_the_reference(name, setting):
    (q, offsets), (k, _), (v, _) = (
        make_ragged_rows([5, 40], 2, 128, seed=seed) for seed in range(3)
    )
    expected = run_with_gradients(KERNELS[name].reference, (q, k, v), offsets, offsets, grad_out=k)
    tensors = {"q": q, "k": k, "v": v, "grad_out": k, "q_offsets": offsets, "kv_offsets": offsets}
    arrays = {key: to_jax(x) for key, x in tensors.items()}
    shape = jax.ShapeDtypeStruct(q.shape, jnp.float32)
    for direction in DIRECTIONS:
        attention_pass = describe_pass(
            name, direction, shape, shape, shape, offsets.numpy(), offsets.numpy()
        )
        stages = attention_pass.plans[1 if setting.loop == "single tile" else 0]
        run = jax.jit(build_pass_function(attention_pass, [setting] * len(stages), "v6e"))
        with pltpu.force_tpu_interpret_mode(), CHIPS["v6e"].as_default():
            arrays |= zip(
                attention_pass.results, run(*map(arrays.get, attention_pass.arguments)), strict=True
            )
    for key, expected_array in zip(("out", "dq", "dk", "dv"), expected, strict=True):
        np.testing.assert_allclose(
            arrays[key], expected_array, atol=1e-5 * float(expected_array.abs().max())
        )

"""Exact counts of the serving kernels' memory traffic and FLOPs, at production sizes."""

import re
from functools import partial

import jax
import numpy as np
import pytest

import helion_pallas as hp
from benchmarks.inputs import serving_calls as calls
from benchmarks.inputs.serving_calls import FP8
from benchmarks.inputs.serving_mixes import MIXES, Mix
from helion_pallas.chips import CHIPS
from helion_pallas.examples.ragged_paged_attention import ragged_paged_attention
from helion_pallas.perf import check_hardware_rules

SHORT_DECODES, LONG_CONTEXT = MIXES["short decodes"], MIXES["one long context"]
FOUR_DECODES = Mix(np.ones(4, np.int32), np.array([1024, 700, 256, 1], np.int32))


def count_call(call, **options):
    return hp.count(partial(call.function, target="tpu:v6e", **options), *call.arguments)


@pytest.mark.parametrize(
    "build_call",
    [
        pytest.param(partial(calls.build_paged_attention, SHORT_DECODES), id="attention"),
        pytest.param(
            partial(calls.build_paged_attention, LONG_CONTEXT, FP8),
            id="fp8 attention, streamed table",
        ),
        pytest.param(partial(calls.build_extend_attention, SHORT_DECODES), id="extend"),
        pytest.param(partial(calls.build_dense_mla, SHORT_DECODES, (576,)), id="dense MLA"),
        pytest.param(partial(calls.build_sparse_mla, (2, 288)), id="sparse MLA"),
        pytest.param(partial(calls.build_mqa_logits, SHORT_DECODES, "bfloat16", True), id="logits"),
    ],
)
@pytest.mark.one_case
def test_decode_traffic_is_near_compulsory_and_obeys_hardware_rules(build_call):
    call = build_call()
    assert 1 <= count_call(call).hbm_bytes / call.min_cost.bytes <= 1.05
    assert check_hardware_rules(partial(call.function, target="tpu:v6e"), *call.arguments) == []


@pytest.mark.ci_only
def test_adjacent_pages_share_a_dma_and_masked_indices_have_none():
    call = calls.build_dense_mla(FOUR_DECODES, (576,), page_size=16)
    q, cache, table, lengths, value_dim = call.arguments
    sequential_table = np.arange(table.size, dtype=np.int32).reshape(table.shape)
    one_lane = hp.Config(lanes=1, block_sizes=(8, 256))
    scattered_dmas, adjacent_dmas = (
        count_call(call._replace(arguments=(q, cache, x, lengths, value_dim)), config=one_lane).dmas
        for x in (sequential_table * 2, sequential_table)
    )
    assert scattered_dmas - adjacent_dmas == (64 + 44 + 16 + 1) - (4 + 3 + 1 + 1)

    call = calls.build_sparse_mla((2, 288))
    q, cache, indices = call.arguments
    unmasked, half_masked = (
        count_call(call._replace(arguments=(q, cache, x)))
        for x in (indices, np.where(np.arange(calls.TOP_K) % 2, indices, -1))
    )
    assert unmasked.read_bytes - half_masked.read_bytes == indices.size // 2 * 576 * 2


@pytest.mark.slow
def test_sliding_window_fetches_only_unmasked_keys():
    call = calls.build_paged_attention(FOUR_DECODES)
    unwindowed, windowed = count_call(call), count_call(call, sliding_window=100)
    assert unwindowed.read_bytes - windowed.read_bytes == (924 + 600 + 156) * 2 * 8 * 128 * 2


def test_stacked_scheduler_uses_lanes_that_batched_leaves_idle():
    call = calls.build_dense_mla(
        Mix(FOUR_DECODES.q_lens, np.array([2048, 256, 256, 256], np.int32)), (576,)
    )
    batched, stacked = (
        count_call(call, config=hp.Config(scheduler=x, lanes=4, block_sizes=(8, 256))).flops
        for x in ("batched", "stacked")
    )
    step = 4 * 2 * 256 * calls.MLA_HEADS * (576 + 512)
    assert (batched, stacked) == (8 * step, 3 * step)


@pytest.mark.slow
def test_decode_in_a_mixed_batch_is_not_padded_to_the_prefill_tile():
    one_lane = hp.Config(lanes=1)
    one_decode_flops, two_decode_flops = (
        count_call(
            calls.build_paged_attention(Mix(*np.array(lengths, np.int32))), config=one_lane
        ).flops
        for lengths in ([[1, 64], [256, 64]], [[1, 1, 64], [256, 256, 64]])
    )
    assert two_decode_flops - one_decode_flops == 4 * 256 * calls.HEADS * calls.HEAD_DIM


def test_layers_under_one_jit_share_their_dma_descriptors():
    call = calls.build_mqa_logits(FOUR_DECODES, "bfloat16", True)
    q, cache, weights, lengths, table, *other_args = call.arguments

    def run_layers(caches, q, weights, lengths, table):
        run = partial(call.function, target="interpret")
        return [run(q, x, weights, lengths, table, *other_args) for x in caches]

    compiled = jax.jit(run_layers).lower([cache] * 2, q, weights, lengths, table).compile()
    descriptor_scans = re.findall(
        rf"s32\[4,{table.shape[1]}\]\S* reduce-window\(", compiled.as_text()
    )
    assert len(descriptor_scans) == 1


@pytest.mark.parametrize(
    "build_call",
    [
        pytest.param(
            partial(calls.build_paged_attention, FOUR_DECODES, "float32"), id="float32 attention"
        ),
        pytest.param(partial(calls.build_paged_attention, FOUR_DECODES, FP8), id="fp8 attention"),
        pytest.param(partial(calls.build_dense_mla, FOUR_DECODES, (1, 656)), id="fp8 MLA"),
        pytest.param(partial(calls.build_mqa_logits, FOUR_DECODES, FP8, False), id="fp8 logits"),
        pytest.param(partial(calls.build_extend_attention, FOUR_DECODES), id="extend"),
    ],
)
@pytest.mark.one_case
@pytest.mark.ci_only
def test_xla_copies_no_cache(build_call):
    call = build_call()
    arrays = [x for x in call.arguments if hasattr(x, "shape")]
    run = partial(call.function, target="xla")
    cache = [3] if call.function is ragged_paged_attention else []
    step = jax.jit(lambda *x: run(*x, *call.arguments[len(arrays) :]), donate_argnums=cache)
    memory = step.lower(*arrays).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 8


@pytest.mark.slow
def test_streamed_page_tables_fit_the_smem_budget():
    counts = count_call(calls.build_mqa_logits(LONG_CONTEXT, FP8, is_native=True))
    assert counts.smem_bytes <= CHIPS["v6e"].smem_budget_bytes

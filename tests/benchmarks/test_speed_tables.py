"""The rows that compare our kernels with hand-written baselines, and the rooflines in them."""

import numpy as np
import pytest

import helion_pallas as hp
from benchmarks import modelled_speed, serving_speed, workload_speed
from benchmarks.baselines.registry import BASELINES, SERVING_BASELINES, build_tuned_call
from benchmarks.inputs.length_mixes import make_length_mixes
from benchmarks.inputs.training_kernels import KERNELS
from benchmarks.inputs.workloads import block_sparse_attention
from helion_pallas.chips import get_chip
from helion_pallas.perf import Estimate, work_budget

WORKLOADS = workload_speed.make_workloads()


def test_every_baseline_is_in_a_table():
    names = {name for name, x in BASELINES.items() if WORKLOADS.keys() & set(x.cases)}
    assert BASELINES.keys() - names == {*SERVING_BASELINES, "splash", "jagged_hstu"}


@pytest.mark.parametrize("case", ["gmm, 128 experts", "tgmm, 128 experts"])
def test_grouped_matmul_roofline_equals_the_counts_of_one_tile_per_group(case):
    setting = {"tile_m": 16_384, "tile_k": 4096, "tile_n": 14_336}
    function, arguments = BASELINES["megablox"].build_call(case, get_chip("v6e"), **setting)
    counts, min_cost = hp.count(function, *arguments), WORKLOADS[case].min_cost
    assert counts.hbm_bytes == pytest.approx(min_cost.bytes, rel=1e-4)
    assert counts.flops == 128 * min_cost.flops  # Each group multiplies the whole tile.


def test_block_sparse_roofline_omits_only_the_masked_half_of_diagonal_blocks():
    function, arguments = build_tuned_call("moba", block_sparse_attention.CASE, "v6e")
    masked_pairs = 8 * 256 * (128 * 127 // 2)
    useful_flops = WORKLOADS[block_sparse_attention.CASE].min_cost.flops
    assert hp.count(function, *arguments).flops == useful_flops + 4 * 128 * masked_pairs


def test_workload_over_the_work_limit_is_reported(monkeypatch):
    monkeypatch.setattr(work_budget, "SIMULATION_WORK_LIMIT", 1000)
    result = workload_speed.estimate_our_seconds(WORKLOADS["gmm, 8 experts"], "v6e")
    assert result == "too long to simulate"


def test_serving_baseline_pays_for_its_schedule_except_in_the_kernel_ratio(monkeypatch):
    kernels = {"attention": 300e-6, "attention_schedule": 50e-6}
    monkeypatch.setattr(hp, "estimate", lambda *_, chip: Estimate(chip, 400e-6, {}, 0, 0, kernels))
    ours = Estimate("v6e", 200e-6, {}, 0, 0, {"attention": 100e-6})
    cells = serving_speed.format_baseline("jax rpa", "long decodes", ours)
    assert cells == ["400", "2.00", "3.00"]


@pytest.mark.slow
def test_jagged_hstu_moves_the_compulsory_bytes_on_short_sequences():
    offsets = make_length_mixes()["under 150"][0]
    cells = modelled_speed.compare_with_hand_written(
        "jagged_hstu", "forward, under 150", "v6e", KERNELS["hstu"], "forward", offsets
    )
    megabytes = np.array(cells[4:6], float)
    np.testing.assert_allclose(megabytes, 4 * int(offsets[-1]) * 8 * 128 * 2 / 1e6, rtol=0.01)

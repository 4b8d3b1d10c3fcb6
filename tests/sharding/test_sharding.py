"""Sharding plans. Tests that need several devices run in a subprocess."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import helion_pallas as hp

ROOT = Path(__file__).parents[2]


def make_offsets(lengths):
    return np.r_[0, np.cumsum(lengths)].astype(int)


@pytest.mark.parametrize("sequences", [48, 128, 1024])
@pytest.mark.parametrize("sigma", [0.25, 0.5, 1.0, 1.5])
def test_the_maximum_load_of_eight_devices_is_near_the_mean(sequences, sigma):
    for seed in range(25):
        lengths = np.random.default_rng(seed).lognormal(np.log(200), sigma, sequences).astype(int)
        plan = hp.balance(make_offsets(lengths), devices=8)
        device_lengths = np.diff(plan.rows[0].offsets.reshape(8, -1)).astype(np.int64)
        work = (device_lengths**2).sum(1)
        assert work.tolist() == plan.work.tolist() and work.sum() == (lengths**2).sum()
        assert work.max() <= 1.1 * work.mean() or work.max() == lengths.max() ** 2


def test_swaps_improve_on_longest_first():
    work = [3, 3, 2, 2, 2]  # Longest-first assignment gives loads of 7 and 5.
    assert hp.balance(make_offsets([1] * 5), devices=2, work=work).work.tolist() == [6, 6]


@pytest.mark.parametrize("lengths", [[5, 0, 9, 1, 0, 3], [4], [0, 0], []], ids=str)
def test_collect_inverts_deal(lengths):
    offsets = make_offsets(lengths) + 2
    x = np.arange(1.0, offsets[-1] + 4, dtype=np.float32)
    expected = np.where((x > 2) & (x <= offsets[-1]), x, 0)
    plan = hp.balance(offsets, devices=3)
    for shards in (plan.rows[0], hp.split_keys(offsets, devices=3)):
        np.testing.assert_array_equal(shards.collect(shards.deal(x), len(x)), expected)
        np.testing.assert_array_equal(jax.jit(hp.Shards.deal)(shards, x), shards.deal(x))
    device_lengths = np.diff(plan.rows[0].offsets.reshape(3, -1))
    np.testing.assert_array_equal(plan.sequences.deal(np.diff(offsets)), device_lengths.ravel())


def test_capacities_fix_the_shapes():
    plan = hp.balance([0, 3, 9], [0, 20, 21], devices=4, max_rows=32, max_sequences=5)
    assert [(len(x.sources), len(x.offsets)) for x in plan.rows] == [(128, 24)] * 2
    assert plan.work.tolist() == [60, 6, 0, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hp.balance([0, 5, 3], devices=2), "has 3 at position 2"),
        (lambda: hp.balance([0, 5], [0, 1, 2], devices=2), r"one length; got \[2, 3\]"),
        (lambda: hp.balance([0.0, 5.0], devices=2), "integers"),
        (lambda: hp.balance([0, 5], devices=0), "`devices` must be a positive int"),
        (lambda: hp.balance([0, 5], devices=2, work=[np.nan]), "`work` must be 1 finite"),
        (lambda: hp.balance([0, 5], devices=2, max_rows=4), "`max_rows` is 4, .* needs 5"),
        (lambda: hp.split_keys([-1, 5], devices=2), "has -1 at position 0"),
        (lambda: hp.split_keys([0, 5], devices=2).deal(np.ones(4)), "reach row 5, .* has 4"),
        (lambda: hp.split_keys([0, 4], devices=2).collect(np.ones(5), 4), "hold 4 rows; got 5"),
        (lambda: jax.jit(lambda x: hp.split_keys(x, devices=2))(np.arange(2)), "outside jax.jit"),
        (lambda: hp.merge_by_lse(np.ones((3, 2, 8)), np.ones((2, 3)), "x"), r"shape \[3, 2\]"),
    ],
)
def test_invalid_input_is_reported(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def start_process(*arguments, devices):
    settings = {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(
        [sys.executable, "-m", *arguments],
        cwd=ROOT,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_processes(*processes):
    try:
        for process in processes:
            output, _ = process.communicate(timeout=1100)
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.kill()


@pytest.mark.timeout(1200)
@pytest.mark.slow
def test_on_eight_devices(request):
    options = ["--thorough"] * request.config.option.thorough
    wait_for_processes(
        start_process("pytest", "-q", "tests/sharding/on_eight_devices.py", *options, devices=8)
    )


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_in_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    wait_for_processes(
        *(
            start_process("tests.sharding.in_two_processes", address, rank, devices=2)
            for rank in "01"
        )
    )

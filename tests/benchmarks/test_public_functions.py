"""`benchmarks.public_functions` covers every example function, and its implementations agree."""

import inspect
import itertools
from importlib import import_module
from pathlib import Path

import jax
import pytest
import torch

from benchmarks import public_functions
from benchmarks.cpu import timing


def test_every_function_that_takes_a_config_has_a_row():
    timed = {name.partition(",")[0] for name in public_functions.FUNCTIONS}
    timed.add("flash_attn_split_keys")  # Varlen attention, on each of several devices.
    for file in (Path(__file__).parents[2] / "examples").glob("*.py"):
        if "@helion.kernel" in file.read_text(encoding="utf-8"):
            module = import_module(f"helion_pallas.examples.{file.stem}")
            for name, function in inspect.getmembers(module, inspect.isfunction):
                takes_config = "config" in inspect.signature(function).parameters
                assert name in timed or name.startswith("_") or not takes_config


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "jagged_sum" else pytest.mark.slow)
        for name in public_functions.FUNCTIONS
    ],
)
def test_implementations_agree(name):
    case = public_functions.FUNCTIONS[name](public_functions.make_small_batch())
    implementations = public_functions.compile_implementations(case)
    assert implementations.keys() == {timing.OURS_JAX, timing.OURS_TORCH, timing.TORCH_LOOP}

    def get_results(run):
        """Return the result tensors with infinities as 0, as the benchmark compares them."""
        tensors = map(torch.from_dlpack, jax.tree.leaves(run()))
        return [x.float().nan_to_num(nan=torch.nan, posinf=0, neginf=0) for x in tensors]

    expected_results = get_results(implementations[timing.TORCH_LOOP][0])
    for run in itertools.chain(*implementations.values()):
        for actual, expected in zip(get_results(run), expected_results, strict=True):
            tolerance = 1e-4 * float(expected.abs().max())
            torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def test_row_has_a_time_for_each_implementation(monkeypatch):
    monkeypatch.setattr(timing, "COOLDOWN_SECONDS", 0)
    name, *cells = public_functions.measure_row("jagged_sum", [public_functions.make_small_batch])
    assert name == "jagged_sum"
    assert [float(cell) > 0 for cell in cells] == [True] * 5


@pytest.mark.parametrize("wrong_value", [1.01, torch.nan])
def test_benchmark_rejects_an_implementation_that_disagrees(wrong_value):
    implementations = {
        "correct": [lambda: torch.ones(2)],
        "wrong": [lambda: torch.tensor([1, wrong_value])],
    }
    with pytest.raises(AssertionError, match="wrong differs from correct"):
        timing.run_benchmark(implementations, tolerance=1e-4)


def test_unknown_function_name_is_rejected(capfd):
    with pytest.raises(SystemExit):
        public_functions.main(["no such"])
    assert "no function has 'no such'" in capfd.readouterr().err

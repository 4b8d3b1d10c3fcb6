"""The `helion-pallas` command on a user's file. `test_tutorial.py` covers more valid uses."""

import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import helion_pallas as hp
from helion_pallas.command import main

KERNEL = """\
import itertools

import helion
import helion.language as hl
import torch

from sibling import HEAD_DIM

print("loading")


@helion.kernel
def double_rows(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :, :] = x[t, :, :] * 2
    return out


def sample(lengths):
    offsets = torch.tensor([0, *itertools.accumulate(lengths)])
    return double_rows, torch.ones(sum(lengths), 1, HEAD_DIM), offsets


def sample_padded(lengths, padding):
    return double_rows, torch.ones(sum(lengths) + sum(padding), 1, HEAD_DIM), sample(lengths)[2]


def sample_decreasing():
    return double_rows, torch.ones(8, 1, HEAD_DIM), torch.tensor([0, 5, 2])


def sample_broken():
    return double_rows, torch.ones(-1)


def sample_missing_kernel():
    return sample([1])[1:]


def sample_missing_argument():
    return sample([1])[:2]


def sample_failing_assertion():
    def function(x, target, config):
        assert len(x) == 2, "expected two rows"

    return function, torch.ones(3)


def sample_float64_input():
    return double_rows, torch.ones(1, 1, HEAD_DIM).double(), torch.tensor([0, 1])


if __name__ == "__main__":
    raise SystemExit("not for the command to run")
"""


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("kernel.py").write_text(KERNEL)
    Path("sibling.py").write_text("HEAD_DIM = 128")
    Path("typo.py").write_text("def sample(:")
    Path("lengths.txt").write_text("3\n0\n5\n")
    Path("batch.csv").write_text("used,padding\n3,1\n5,1\n")


def run_command(line):
    main(line.split())


def test_each_lengths_option_is_one_parameter(capfd):
    lengths = "--lengths batch.csv:used --lengths batch.csv:padding"
    run_command(f"explain kernel.py:sample_padded {lengths} --target tpu:7x")
    out, err = capfd.readouterr()
    assert out.startswith("double_rows on a TPU 7x")
    assert "[2, 1, 128]  kernel.py:17  out[t, :, :] = x[t, :, :] * 2" in out
    assert "batch.csv:used: 2 lengths from 3 to 5, 8 in all" in err


def test_emit_prints_only_a_module_that_runs(capfd):
    run_command("emit kernel.py --lengths lengths.txt --target xla")
    Path("generated.py").write_text(capfd.readouterr().out)
    double_rows = jax.jit(runpy.run_path("generated.py")["double_rows"])
    assert (double_rows(np.ones((8, 1, 128), "float32"), np.array([0, 3, 3, 8])) == 2).all()


def test_a_tuning_supplies_the_target_and_config(capfd):
    config = hp.Config(block_sizes=(16, 16))
    hp.Tuning("double_rows", "tpu:v5e", "modelled", config, 1, 2).save("tuning.json")
    run_command("bench kernel.py --lengths lengths.txt --tuning tuning.json")
    default, tuned = capfd.readouterr().out.splitlines()
    assert default.startswith("double_rows on tpu:v5e") and "(modelled) with the default" in default
    assert f"(modelled) with {config}" in tuned
    run_command("bench kernel.py --lengths lengths.txt --tuning tuning.json --target xla")
    out, err = capfd.readouterr()
    assert out.count("(measured)") == 2 and "was tuned for tpu:v5e" in err


def test_an_example_is_found_by_name(capfd):
    run_command("emit jagged_gdpa --lengths lengths.txt")
    assert "q: bfloat16[8, 8, 128]" in capfd.readouterr().out


@pytest.mark.parametrize("option", ["emit -o", "tune -o", "explain --trace", "explain --picture"])
def test_nothing_is_replaced_without_force(option):
    Path("old.svg").write_text("mine")
    with pytest.raises(SystemExit, match=r"old\.svg: it exists\. Pass --force"):
        run_command(f"{option} old.svg kernel.py --lengths lengths.txt")
    assert Path("old.svg").read_text() == "mine"


def test_force_replaces_an_output():
    Path("old.py").write_text("mine")
    run_command("emit kernel.py --lengths lengths.txt -o old.py --force")
    assert "pallas_call" in Path("old.py").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("emit absent.py", "absent.py does not exist"),
        ("emit lengths.txt", "lengths.txt is not a .py file"),
        ("emit harness", "neither a .py file nor one of block_sparse_attention, blocked_attention"),
        ("emit sibling.py", "needs a plain function `sample`"),
        ("emit kernel.py:double_rows", "needs a plain function"),
        ("emit kernel.py", "missing a required argument: 'lengths'"),
        ("emit typo.py", "def sample(:"),
        ("emit kernel.py:sample_broken", "line 35, in sample_broken"),
        ("emit kernel.py:sample_missing_kernel", "must return the kernel, uncompiled, and then"),
        ("emit kernel.py:sample_missing_argument", "missing a required argument: 'offsets'"),
        ("emit kernel.py --lengths absent.txt", "absent.txt: No such file"),
        ("emit kernel.py --lengths batch.csv", "'batch.csv:used' or 'batch.csv:padding'"),
        ("emit kernel.py --lengths lengths.txt --lengths batch.csv:1", "has 2 lengths, but"),
        ("emit kernel.py --tuning lengths.txt", "cannot be read as a tuning"),
        ("emit kernel.py -o kernel.py --force", "kernel.py is named twice"),
        ("emit kernel.py -o . --force", "it is a directory"),
        ("emit kernel.py -o absent/out.py", "absent: there is no such directory"),
        ("explain kernel.py --picture a.bmp", "must end in .png or .svg or .pdf"),
        ("explain kernel.py:sample_failing_assertion", "AssertionError: expected two rows"),
        ("explain kernel.py:sample_float64_input", "float64"),
        ("explain kernel.py:sample_decreasing", "offsets must not decrease"),
        ("explain kernel.py:sample_decreasing --target xla", "only a TPU is modelled"),
        ("bench kernel.py:sample_decreasing --target tpu", "found no TPU"),
    ],
)
def test_invalid_input_exits_with_a_message(line, message):
    with pytest.raises(SystemExit) as exit:
        run_command(line)
    assert message in str(exit.value)
    assert "site-packages" not in str(exit.value)

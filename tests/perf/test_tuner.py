"""The search for a config, and the file format of its result."""

import functools
import json
import os

import pytest
import torch

import helion_pallas as hp
from benchmarks.inputs.length_mixes import make_abstract_arguments
from helion_pallas.examples.harness import make_offsets
from helion_pallas.examples.jagged_gdpa import jagged_gdpa
from helion_pallas.perf.local_search import run_local_search
from tests.batches import make_ragged_rows
from tests.frontend.test_language import map_rows

# As the first release wrote it. Every later one must open it.
VERSION_1 = """{
  "format": "helion_pallas tuning",
  "version": 1,
  "function": "jagged_gdpa",
  "target": "tpu:v6e",
  "method": "modelled",
  "config": {
    "block_sizes": [512, 256],
    "fetch_sizes": [1024, 512],
    "resident_rows": 4096,
    "transpose": true,
    "matmul_precision": "bfloat16",
    "constrain_layout": true,
    "force_fusion": true,
    "num_warps": null,
    "num_stages": null
  },
  "seconds": 0.001,
  "default_seconds": 0.00125
}"""
CONFIG = hp.Config(
    block_sizes=(512, 256),
    fetch_sizes=(1024, 512),
    resident_rows=4096,
    transpose=True,
    matmul_precision="bfloat16",
    constrain_layout=True,
    force_fusion=True,
)
TUNING = hp.Tuning("jagged_gdpa", "tpu:v6e", "modelled", CONFIG, 0.001, 0.00125)


def test_local_search_finds_a_minimum_and_evaluates_each_point_once():
    evaluated = []

    def get_cost(x):
        evaluated.append(x)
        return abs(x - 5)

    costs = run_local_search([0], lambda x: (x - 1, x + 1), get_cost)
    assert min(costs, key=costs.get) == 5
    assert sorted(evaluated) == list(range(-1, 7))


@pytest.mark.slow
def test_tuning_improves_a_slow_config_and_keeps_its_precision():
    sequence_offsets = make_offsets([600, 1000]).numpy()
    arguments = make_abstract_arguments(sequence_offsets, sequence_offsets, heads=1)
    slow_config = hp.Config(block_sizes=(128, 256), matmul_precision="bfloat16")
    tuning = hp.tune(jagged_gdpa, *arguments, target="tpu:7x", config=slow_config, qk_scale=0.5)
    assert (tuning.function, tuning.target, tuning.method) == ("jagged_gdpa", "tpu:7x", "modelled")
    assert tuning.seconds < tuning.default_seconds
    assert tuning.config.matmul_precision == "bfloat16"
    tuned = functools.partial(jagged_gdpa, qk_scale=0.5, config=tuning.config)
    assert hp.estimate(tuned, *arguments, chip="7x").seconds == tuning.seconds


def test_arrays_on_this_machine_are_timed():
    x, sequence_offsets = make_ragged_rows([20, 9], 1, 8)
    initial_config = hp.Config(block_sizes=(8, 8))
    tuning = hp.tune(map_rows, x, sequence_offsets, torch.exp, config=initial_config)
    assert (tuning.function, tuning.target, tuning.method) == ("map_rows", "xla", "measured")
    out = hp.compile(map_rows, config=tuning.config)(x, sequence_offsets, torch.exp)
    torch.testing.assert_close(out, x.exp())


def test_invalid_arguments_and_initial_configs_raise():
    sequence_offsets = make_offsets([100]).numpy()
    arguments = make_abstract_arguments(sequence_offsets, sequence_offsets)
    with pytest.raises(ValueError, match="pass arrays and not their shapes"):
        hp.tune(jagged_gdpa, *arguments, target="xla")
    with pytest.raises(hp.CompileError, match="`tq` has block size 8"):
        hp.tune(jagged_gdpa, *arguments, config=hp.Config(block_sizes=(8, 128)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_loads_every_field(encoding, tmp_path):
    file = tmp_path / "gdpa.json"
    file.write_text(VERSION_1, encoding, newline="\r\n")
    assert hp.Tuning.load(file) == TUNING


def test_saving_replaces_an_earlier_tuning(tmp_path):
    file = tmp_path / "gdpa.json"
    hp.Tuning("other", "xla", "measured", hp.Config(), 1, 1).save(file)
    TUNING.save(str(file))
    expected = json.loads(VERSION_1)
    expected["config"] |= dict.fromkeys(["scheduler", "lanes", "tma"])  # A file may omit these.
    assert json.loads(file.read_text()) == expected
    assert list(tmp_path.iterdir()) == [file]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("no space left")

    file = tmp_path / "gdpa.json"
    file.write_text(VERSION_1)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        hp.Tuning("other", "xla", "measured", hp.Config(), 1, 1).save(file)
    assert (file.read_text(), list(tmp_path.iterdir())) == (VERSION_1, [file])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (VERSION_1[:100], "line 5"),
        ("[1, 2]", 'no "format"'),
        (VERSION_1.replace('"version": 1', '"version": 2'), "its version is 2"),
        (VERSION_1.replace("[512, 256]", "[512]"), "block_sizes must be two"),
        (VERSION_1.replace('"transpose"', '"transposed"'), "'transposed'"),
        (VERSION_1.replace('"config"', '"settings"'), 'no "config"'),
        (VERSION_1.replace("0.001,", '"fast",'), "seconds must be a positive number"),
    ],
    ids=lambda x: x if len(x) < 40 else "",
)
def test_a_damaged_file_is_reported_and_kept(text, cause, tmp_path):
    file = tmp_path / "gdpa.json"
    file.write_text(text)
    with pytest.raises(ValueError, match=rf"gdpa\.json cannot be read.*{cause}"):
        hp.Tuning.load(file)
    with pytest.raises(FileExistsError, match=r"gdpa\.json"):
        TUNING.save(file)
    assert file.read_text() == text

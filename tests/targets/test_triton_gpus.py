"""What differs between NVIDIA GPUs: TMA descriptors, float8, and the size of shared memory."""

import os
import subprocess
import sys

import helion
import helion.language as hl
import pytest
import torch

import helion_pallas as hp
from benchmarks.gpu_resources import GPUS
from helion_pallas.chips import Gpu
from helion_pallas.examples import jagged_gdpa as gdpa
from helion_pallas.perf.trial import Trial
from helion_pallas.runtime import target
from tests.batches import make_ragged_rows
from tests.serving import FP8, make_int32, make_normal

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TMA = hp.Config(tma=True)


@helion.kernel
def negate_rows(x, offsets, first_column: hl.constexpr, last_column: hl.constexpr):
    out = torch.ones_like(x)
    for i, j, b in hl.grid([x.size(0), x.size(1), offsets.size(0) - 1]):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[i, j, t, first_column:last_column] = -x[i, j, t, first_column:last_column]
    return out


@pytest.mark.parametrize(
    ("columns", "descriptor_count"),
    [((0, 40), 2), ((8, 24), 2), ((16, 40), 2), ((0, 24), 0), ((3, 19), 0)],
    ids=["whole", "aligned block", "padded past the array", "padded inside it", "unaligned"],
)
@pytest.mark.ci_only
def test_descriptors_move_only_the_rows_and_columns_of_a_block(columns, descriptor_count):
    offsets, rows = make_int32([2, 70, 70, 75]).to(DEVICE), slice(2, 75)
    negate, storage = hp.compile(negate_rows, "triton", TMA), make_normal(3, 2, 80, 44, seed=0)
    storage = storage.to(DEVICE)
    layouts = (
        storage[..., 4:].contiguous(),
        storage[..., 4:].transpose(0, 1).contiguous().transpose(0, 1),
        storage[:1, :, :, 4:].expand(3, -1, -1, -1),
        storage[..., 1:41],  # Not aligned, so it has no descriptor at run time.
    )
    for x in layouts:
        expected = torch.ones_like(x)
        expected[:, :, rows, slice(*columns)] = -x[:, :, rows, slice(*columns)]
        assert torch.equal(negate(x, offsets, *columns), expected)
    host_code = negate.source(x, offsets, *columns).partition("@triton.jit")[0]
    assert host_code.count("create_descriptor(") == descriptor_count


@helion.kernel
def scale_float8(x, scale: float):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t] = (x[t].float() * scale).to(x.dtype)
    return out


def test_sm_80_converts_every_float8_value_in_software(monkeypatch):
    monkeypatch.setattr(target, "describe_gpu", lambda _: Gpu(capability=80))
    x = torch.arange(256, device=DEVICE).byte().view(FP8)
    scale = hp.compile(scale_float8, "triton", hp.Config(num_stages=1))
    assert "decode_float8_e4m3(tl.load" in scale.source(x, 0.3)
    expected = (x.float() * 0.3).to(FP8).float()
    torch.testing.assert_close(scale(x, 0.3).float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("error", [0, 1])
def test_tuning_keeps_descriptors_only_if_results_agree(error, monkeypatch):
    def add_error(x, target, config):
        return x + error * bool(config.tma)

    monkeypatch.setattr(Trial, "get_seconds", lambda _, config: 1 if config.tma else 2)
    tuning = hp.tune(add_error, torch.ones(3), target="triton")
    assert bool(tuning.config.tma) == (error == 0)


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_a_tiling_whose_binary_exceeds_shared_memory_is_replaced(monkeypatch):
    gpu = Gpu(shared_bytes=40 << 10, device_index=0)
    monkeypatch.setattr(target, "describe_gpu", lambda _: gpu)
    x, offsets = make_ragged_rows([700, 3], 2, 128, torch.bfloat16)
    out = gdpa.jagged_gdpa(*[x.cuda()] * 3, offsets, offsets, config=hp.Config(num_warps=4))
    expected = gdpa.reference(*[x.float()] * 3, offsets, offsets)
    assert (out.cpu() - expected).norm() < 0.01 * expected.norm()


def count_resources(*arguments):
    """Return the rows that `benchmarks.gpu_resources` prints, as dicts keyed by its header."""
    command = [sys.executable, "-m", "benchmarks.gpu_resources", *map(str, arguments)]
    text = subprocess.check_output(command, text=True, env=os.environ | {"TRITON_INTERPRET": "0"})
    header, _, *rows = (x.strip("| ").split(" | ") for x in text.splitlines() if x.startswith("|"))
    return [dict(zip(header, row, strict=True)) for row in rows]


# One mix of lengths for each tiling of the training kernels.
EXAMPLES = "^(?!delta_rule|.*: (log-normal|long queries|short|prefill))"
SPILLS = pytest.mark.xfail(reason="its forward kernel spills", raises=AssertionError, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "pattern"),
    [(89, "^dense_mla"), *((capability, EXAMPLES) for capability in GPUS if capability != 90)],
)
@pytest.mark.timeout(900)
def test_examples_fit_the_shared_memory_of_other_gpus(capability, pattern):
    rows = count_resources(pattern, "--capability", capability)
    assert max(int(row["Shared KiB"]) for row in rows) <= GPUS[capability].shared_bytes >> 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loads", "pattern"),
    [
        ("tma", "^varlen: 1,500"),
        ("tma", EXAMPLES),
        ("pointer", EXAMPLES),
        pytest.param("pointer", "^delta_rule", marks=SPILLS),
    ],
)
@pytest.mark.timeout(900)
def test_examples_use_wgmma_and_do_not_spill_on_an_h100(loads, pattern):
    rows = count_resources(pattern, "--loads", loads)
    assert any(row["Loads"] == "TMA" for row in rows) == (loads == "tma")
    for row in rows:
        assert int(row["Shared KiB"]) <= 227, row
        assert row["Matmul"] in ("none", "wgmma"), row
        assert row["Pass"] == "backward" or row["Spilled bytes"] == "0", row
        assert int(row["Programs"]) >= 132, row

"""Quick tests of `make gpu-check`. A dry run with `--rehearse` covers the remaining code."""

import os
import signal
import sys

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from benchmarks import gpu_check
from benchmarks.baselines.gpu_attention import make_document_mask
from helion_pallas.examples.harness import make_offsets


@pytest.fixture(autouse=True)
def preserve_signal_handlers(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)


def test_exits_with_usage_error_without_a_gpu(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main([])
    assert "torch finds no GPU" in capfd.readouterr().err
    assert not os.listdir(tmp_path)


def test_existing_report_is_not_overwritten(tmp_path, capfd):
    (tmp_path / "old.md").write_text("kept")
    with pytest.raises(SystemExit):
        gpu_check.main(["--rehearse", "--report", str(tmp_path / "old.md")])
    assert "old.md exists" in capfd.readouterr().err
    assert (tmp_path / "old.md").read_text() == "kept"


@pytest.mark.ci_only
def test_next_part_runs_after_a_timeout(tmp_path, monkeypatch):
    (tmp_path / "sleeper.py").write_text("import time; print('begun'); time.sleep(60)")
    modules = {"tests": ["sleeper"], "benchmark": ["platform"]}
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(gpu_check, "build_module_arguments", lambda part, *_: modules[part])
    with pytest.raises(SystemExit, match="Failed cases: 1"):
        gpu_check.main(["--rehearse", "--tests-seconds=1", f"--report={tmp_path / 'report.md'}"])
    heading, tests, benchmark = (tmp_path / "report.md").read_text().split("\n## ")
    assert "This is a dry run, with no GPU figures" in heading
    assert f"Python {sys.version_info.major}." in heading
    assert "**TIMED OUT** after 1 s" in tests
    assert "Passed in" in benchmark


def test_document_mask_matches_create_block_mask():
    """Uncompiled FlexAttention ignores the block indices, so a dry run cannot check them."""
    q_lens, kv_lens = [300, 0, 5, 400, 130], [500, 9, 0, 270, 130]
    causal = (torch.ones(q, k).tril(k - q) for q, k in zip(q_lens, kv_lens, strict=True))
    expected = torch.block_diag(*causal).bool()
    mask = make_document_mask(make_offsets(q_lens), make_offsets(kv_lens))
    rows, columns = map(torch.arange, expected.shape)
    assert torch.equal(mask.mask_mod(0, 0, rows[:, None], columns), expected)
    expected_mask = create_block_mask(mask.mask_mod, None, None, *expected.shape, device="cpu")
    assert torch.equal(mask.to_dense(), expected_mask.to_dense())
    assert expected_mask.full_kv_num_blocks.any()
    assert torch.equal(mask.full_kv_num_blocks, expected_mask.full_kv_num_blocks)
    assert torch.equal(mask.full_kv_indices, expected_mask.full_kv_indices)

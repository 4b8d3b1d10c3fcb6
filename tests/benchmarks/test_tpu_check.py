"""Dry runs of `make tpu-check` in JAX's interpreter."""

import pytest

from benchmarks import tpu_check


def run_dry_run(report, *examples):
    options = ["--rehearse", "--passes", "forward", "--report", str(report)]
    tpu_check.main([*options, "--examples", *examples])


@pytest.mark.slow
def test_report_has_measured_and_modelled_times(tmp_path):
    run_dry_run(tmp_path / "report.md", "hstu")
    text = (tmp_path / "report.md").read_text()
    assert "Measured on JAX's interpreter" in text
    assert "| Ours, measured | Ours, modelled | Baseline, measured | Baseline, modelled |" in text
    (row,) = (line.split("|")[4:-1] for line in text.splitlines() if "| forward |" in line)
    assert [float(cell.strip(" x").replace(",", "")) > 0 for cell in row] == [True] * 6


def test_failure_is_reported_and_remaining_cases_run(tmp_path, monkeypatch):
    def raise_compile_error(*_):
        raise RuntimeError("Mosaic failed to compile")

    monkeypatch.setattr(tpu_check, "check_accuracy", raise_compile_error)
    monkeypatch.setattr(tpu_check, "compare_times", lambda *_: ["timed"])
    with pytest.raises(SystemExit, match="Failed cases: 1"):
        run_dry_run(tmp_path / "report.md", "gdpa")
    text = (tmp_path / "report.md").read_text()
    assert "| gdpa | forward | tiny | timed |" in text
    assert "gdpa: RuntimeError: Mosaic failed to compile" in text


def test_exits_without_a_tpu_or_if_the_report_exists(tmp_path, capfd):
    (tmp_path / "old.md").write_text("kept")
    for start in (lambda: tpu_check.main([]), lambda: run_dry_run(tmp_path / "old.md", "gdpa")):
        with pytest.raises(SystemExit):
            start()
    errors = capfd.readouterr().err
    assert "JAX finds no TPU" in errors
    assert "old.md exists" in errors
    assert (tmp_path / "old.md").read_text() == "kept"

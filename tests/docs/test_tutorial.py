"""Run the tutorial's code blocks in order, except the first, which creates the environment."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from helion_pallas.command import main

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text(encoding="utf-8")


def run_command_line(line):
    """Run a shell line, in this process if that avoids importing torch and JAX again."""
    match shlex.split(line):
        case ["helion-pallas", *arguments]:
            main(arguments)
        case ["python", script]:
            runpy.run_path(script, run_name="__main__")
        case _:
            subprocess.run(line.replace("python", sys.executable, 1), shell=True, check=True)


@pytest.mark.parametrize(
    "is_whole", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["untuned", "whole"]
)
@pytest.mark.ci_only
def test_the_tutorial_runs(is_whole, tmp_path, monkeypatch, capfd):
    """The output must also match the output on the page."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "attention", raising=False)
    page = PAGE if is_whole else PAGE[: PAGE.index("## 4. Tune it")]
    printed = ""
    for language, text in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)[1:]:
        if language == "python":
            Path(text.split()[1]).write_text(text, encoding="utf-8")
        elif language == "sh":
            for line in text.splitlines():
                run_command_line(line)
            printed = capfd.readouterr().out
        elif is_whole:
            assert text in printed
    assert Path("timeline.png").exists()

"""A mutant, which is one deliberate fault in the source, and the runner of its test."""

import contextlib
import importlib.util
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[2]
_COPIED_DIRECTORIES = ("helion_pallas", "examples", "benchmarks", "tests", "tools")


class Mutant(NamedTuple):
    """The replacement of the text `old` by `new` in `file`. `fault` describes its effect."""

    file: str
    """A path relative to `helion_pallas/`."""
    fault: str
    old: str
    new: str
    test: str
    """A pytest node id relative to `tests/`. It must fail when the mutant is applied."""

    def __str__(self) -> str:
        return f"{self.file}: {self.fault}"

    def get_path(self, root_directory: Path) -> Path:
        return root_directory / "helion_pallas" / self.file

    def matches_source(self, root_directory: Path) -> bool:
        """Return whether `file`, under `root_directory`, contains `old` exactly once."""
        path = self.get_path(root_directory)
        return path.exists() and path.read_text(encoding="utf-8").count(self.old) == 1

    @contextlib.contextmanager
    def apply_temporarily(self, root_directory: Path) -> Iterator[None]:
        original = self.get_path(root_directory).read_text(encoding="utf-8")
        _write_source(self.get_path(root_directory), original.replace(self.old, self.new))
        yield
        _write_source(self.get_path(root_directory), original)


def _write_source(path: Path, text: str) -> None:
    """Write `text` to `path` and delete its bytecode.

    Python would reuse stale bytecode if the file's size and its mtime in seconds were unchanged.
    """
    path.write_text(text, encoding="utf-8")
    Path(importlib.util.cache_from_source(path)).unlink(missing_ok=True)


def copy_tree(root_directory: Path) -> None:
    for name in _COPIED_DIRECTORIES:
        shutil.copytree(ROOT / name, root_directory / name, symlinks=True)
    shutil.copy(ROOT / "pyproject.toml", root_directory)


def run_tests(root_directory: Path, tests: Sequence[str], log: Path) -> None:
    """Run `tests` with output to `log`, and exit with pytest's status.

    The calling process must not have imported the compiler yet.
    """
    os.chdir(root_directory)
    sys.dont_write_bytecode = False  # The next mutant then has only one file to compile.
    with log.open("wb") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    options = [
        "-qx",
        "--tb=line",
        "-p",
        "no:cacheprovider",
        f"--basetemp={root_directory / 'scratch'}",
    ]
    sys.exit(pytest.main([*options, *(f"tests/{test}" for test in tests)]))

"""Fail if a mutant survives its test or does not match the source, or if a pass has no mutant."""

import argparse
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from tools.mutants.autodiff import AUTODIFF
from tools.mutants.masks import MASKS
from tools.mutants.mutant import ROOT, Mutant, copy_tree, run_tests
from tools.mutants.passes import PASSES

MUTANTS = [*PASSES, *MASKS, *AUTODIFF]
# Imported once, and shared by the process of every mutant.
_PRELOADED_MODULES = ["pytest", "torch", "jax.experimental.pallas.tpu", "helion"]


def find_coverage_errors() -> Iterator[str]:
    """Yield a message for each pass with no mutant, and each mutant that matches no source."""
    covered = {mutant.get_path(ROOT) for mutant in MUTANTS}
    for package in ("analysis", "transforms"):
        for path in sorted((ROOT / "helion_pallas" / package).rglob("[!_]*.py")):
            if path not in covered:
                yield f"{path.relative_to(ROOT)} has no mutant"
    for mutant in MUTANTS:
        if not mutant.matches_source(ROOT):
            yield f"{mutant}: the file must contain {mutant.old!r} exactly once"


def run_pytest(root_directory: Path, tests: Sequence[str]) -> tuple[int, str]:
    """Run `tests` in a new process, and return pytest's exit status and output."""
    context, log = multiprocessing.get_context("forkserver"), root_directory / "pytest.log"
    context.set_forkserver_preload(_PRELOADED_MODULES)
    process = context.Process(target=run_tests, args=(root_directory, tests, log))
    process.start()
    process.join()
    return process.exitcode or 0, log.read_text(encoding="utf-8", errors="replace")


def is_killed(mutant: Mutant, root_directory: Path, verbose: bool) -> bool:
    """Apply `mutant`, run its test, print the outcome, and return whether the test failed."""
    with mutant.apply_temporarily(root_directory):
        status, output = run_pytest(root_directory, [mutant.test])
    # Without a mask, Triton's interpreter can crash. A test that cannot start proves nothing.
    killed = status == pytest.ExitCode.TESTS_FAILED or status < 0
    print(f"{'killed  ' if killed else 'SURVIVED'} {mutant}", flush=True)
    if verbose or not killed:
        print(output, flush=True)
    return killed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.mutants", description=__doc__)
    parser.add_argument("words", nargs="*", help="only mutants whose names contain one of these")
    parser.add_argument("--verbose", action="store_true", help="show how each test fails")
    options = parser.parse_args()
    selected = [x for x in MUTANTS if any(word in str(x) for word in options.words or [""])]
    if not selected:
        parser.error("no mutant has such a name")
    if errors := list(find_coverage_errors()):
        sys.exit("\n".join(errors))

    # Triton reads this when Helion imports it, before the tests can set it.
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as directory:
        root_directory = Path(directory)
        copy_tree(root_directory)
        status, output = run_pytest(root_directory, list(dict.fromkeys(x.test for x in selected)))
        if status:
            sys.exit(f"{output}\nThe tests must pass before any mutant is applied.")
        killed = sum(is_killed(mutant, root_directory, options.verbose) for mutant in selected)
    print(f"{killed} killed, {len(selected) - killed} survived")
    sys.exit(killed < len(selected))


if __name__ == "__main__":
    main()

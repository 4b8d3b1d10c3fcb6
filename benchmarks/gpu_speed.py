"""Measure the `triton` target and its baselines on this GPU, and print a Markdown table.

A baseline is reported only if its result matches ours, at its fastest setting. Cases compile
concurrently, one per process, and are then timed sequentially. TRITON_INTERPRET=1 selects a dry run
at tiny sizes.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from multiprocessing.pool import AsyncResult
from typing import Any

import torch

from benchmarks.common.markdown import format_table
from benchmarks.common.reports import format_code_block
from benchmarks.gpu.cases import HEADER, IS_DRY_RUN, METHOD, ON_GPU, Case, make_problems

# Two fractions of a group's timeout. After the first, no baseline starts to compile. By the second,
# timing must start.
_BASELINE_DEADLINE_FRACTION, _PREPARE_DEADLINE_FRACTION = 0.45, 0.7
_GPU_BYTES_PER_CASE = 4 * 2**30

_prepared_cases: list[Case] = []  # In a worker process, holds its case between its two tasks.


def _prepare_case(case: Case, deadline: float) -> list[str]:
    _prepared_cases.append(case)
    skipped = case.prepare(deadline)
    torch.cuda.empty_cache()
    return skipped


def _measure_prepared_case() -> list[list[str]]:
    return list(_prepared_cases.pop().measure_rows())


class Diagnostics:
    """Messages about skipped baselines and failed cases, for the end of the report."""

    def __init__(self) -> None:
        self.skipped: list[str] = []
        self.failures: list[str] = []

    def wait_for_result(self, case: Case, task: AsyncResult[Any], deadline: float) -> Any:
        """Return the result of `task`, or record a failure and return None after `deadline`.

        An exception in `task` is also recorded as a failure.
        """
        try:
            return task.get(max(deadline - time.time(), 0))
        except multiprocessing.TimeoutError:
            self.failures.append(f"{case}: TIMED OUT")
        except Exception as error:
            self.failures.append(f"{case}: FAILED: {error!r:.1000}")
        return None


def measure_group(
    group: Sequence[Case], timeout: float, diagnostics: Diagnostics
) -> Iterator[list[str]]:
    """Compile the cases of `group` concurrently, then time each, all within `timeout` seconds.

    Yield each table row.
    """
    start_time = time.time()
    # torch's default check for a GPU would stop the fork server's workers from using CUDA.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([Case.__module__])
    with contextlib.ExitStack() as stack:
        workers = {case: stack.enter_context(context.Pool(1)) for case in group}
        baseline_deadline = start_time + _BASELINE_DEADLINE_FRACTION * timeout
        tasks = {
            case: x.apply_async(_prepare_case, (case, baseline_deadline))
            for case, x in workers.items()
        }
        for case, task in tasks.items():
            skipped = diagnostics.wait_for_result(
                case, task, start_time + _PREPARE_DEADLINE_FRACTION * timeout
            )
            if skipped is None:
                # The worker must not use the GPU while another case is timed.
                workers.pop(case).terminate()
            else:
                diagnostics.skipped += (f"{case}: {x}" for x in dict.fromkeys(skipped))
        for case, worker in workers.items():
            rows = diagnostics.wait_for_result(
                case, worker.apply_async(_measure_prepared_case), start_time + timeout
            )
            worker.terminate()
            yield from rows or ()


def generate_report(
    cases: Sequence[Case], deadline: float, processes: int, diagnostics: Diagnostics
) -> Iterator[str]:
    """Measure `cases` before `deadline`, and yield the report's Markdown lines."""
    if ON_GPU:
        gpu = torch.cuda.get_device_properties(0)
        processes = max(min(processes, gpu.total_memory // _GPU_BYTES_PER_CASE), 1)
        yield f"Measured on {gpu.name}, with torch {torch.__version__}. {METHOD}"
    else:
        yield "A dry run in Triton's interpreter, with no GPU figures: each reads `ran`."
    group_count = math.ceil(len(cases) / processes)
    rows = (
        row
        for index in range(group_count)
        # Neighbouring cases have similar sizes, so a strided group needs the least memory.
        for row in measure_group(
            cases[index::group_count], (deadline - time.time()) / (group_count - index), diagnostics
        )
    )
    yield from format_table(HEADER, rows)
    for title, lines in (
        ("Baselines skipped", diagnostics.skipped),
        ("Not measured", diagnostics.failures),
    ):
        if lines:
            yield f"\n{title}:"
            yield format_code_block("\n".join(lines))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_speed", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex that selects cases by name")
    parser.add_argument("--seconds", type=float, default=1800, help="the total timeout")
    parser.add_argument("--processes", type=int, default=os.cpu_count() or 1)
    options = parser.parse_args(argv)
    if not (ON_GPU or IS_DRY_RUN):
        print("torch finds no GPU, so there is nothing to measure.")
        return
    diagnostics = Diagnostics()
    cases = [Case(name) for name in make_problems() if re.search(options.pattern, name)]
    deadline = time.time() + options.seconds
    for line in generate_report(cases, deadline, options.processes, diagnostics):
        print(line, flush=True)
    if diagnostics.failures:
        sys.exit(1)


if __name__ == "__main__":
    main()

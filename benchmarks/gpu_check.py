"""On a GPU, run the tests and the benchmark of the `triton` target, and write a report.

Each part has a timeout, and together they take under 10 minutes. `--rehearse` does a dry run: the
same steps in Triton's interpreter, at tiny sizes, on any machine.
"""

import contextlib
import importlib.metadata
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.common import reports

PARTS = ("tests", "benchmark")
DEFAULT_TIMEOUTS = {"tests": 190.0, "benchmark": 360.0}
_IMPORT_SECONDS, _SHUTDOWN_SECONDS = 20, 10
_ROOT = Path(__file__).parents[1]
_LIBRARIES = ("torch", "triton", "helion", "jax", "numpy")


def build_environment(is_dry_run: bool) -> dict[str, str]:
    """Return the environment variables of the test and benchmark subprocesses."""
    environment = {
        **os.environ,
        "PYTHONUNBUFFERED": "1",
        "TRITON_INTERPRET": str(int(is_dry_run)),
        "JAX_PLATFORMS": "cpu",  # JAX would otherwise preallocate most of the GPU's memory.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # There is already one process per core.
    }
    if is_dry_run:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


class ProcessResult(NamedTuple):
    stdout: str
    stderr: str
    status: int | None
    """The exit status, or None after a timeout."""


def run_with_timeout(command: Sequence[str], timeout: float, env: dict[str, str]) -> ProcessResult:
    """Run `command` for at most `timeout` seconds, then kill its process group."""
    # A shell's background jobs ignore SIGINT, and the subprocess would inherit that disposition.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Lets `finally` kill the subprocess.
    with (
        tempfile.TemporaryFile("w+", errors="replace") as stdout_file,
        tempfile.TemporaryFile("w+", errors="replace") as stderr_file,
    ):
        process = subprocess.Popen(
            command, cwd=_ROOT, env=env, stdout=stdout_file, stderr=stderr_file, process_group=0
        )
        status = None
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then prints its partial results.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SHUTDOWN_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        stdout_file.seek(0)
        stderr_file.seek(0)
        return ProcessResult(stdout_file.read().strip(), stderr_file.read().strip(), status)


def build_module_arguments(
    part: str, timeout: float, process_count: int, is_dry_run: bool
) -> list[str]:
    """Return the arguments of `python -m` that run `part` within `timeout` seconds."""
    if part == "benchmark":
        # The benchmark enforces a shorter timeout itself, so it can list the cases that time out.
        inner_timeout = max(timeout - _IMPORT_SECONDS, timeout / 2)
        return [
            "benchmarks.gpu_speed",
            f"--seconds={inner_timeout:g}",
            f"--processes={process_count}",
        ]
    # The interpreter would take many minutes to run every test.
    test_filter = ["-k", "TestExamples"] if is_dry_run else []
    output_options = "--tb=line", "--disable-warnings", "--color=no"
    return ["pytest", "--triton", "-n", str(process_count), *test_filter, *output_options]


def generate_heading(is_dry_run: bool) -> Iterator[str]:
    """Yield the report's title, hardware and library versions."""
    host = f"{os.cpu_count()} {platform.machine()} cores"
    if is_dry_run:
        yield "# GPU check: dry run\n\n**This is a dry run, with no GPU figures.**"
        yield f"It ran a few tests and tiny sizes in Triton's interpreter, on {host}."
    else:
        gpu = torch.cuda.get_device_properties(0)
        details = f"sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        yield f"# GPU check\n\nOn {gpu.name} ({details}, CUDA {torch.version.cuda}), with {host}."
    versions = (f"{name} {importlib.metadata.version(name)}" for name in _LIBRARIES)
    yield f"Python {platform.python_version()}, {', '.join(versions)}."


def generate_report(
    timeouts: dict[str, float], process_count: int, is_dry_run: bool, failures: list[str]
) -> Iterator[str]:
    """Run each part in `timeouts`, and yield the report's Markdown lines.

    A part that fails or times out is appended to `failures`, and the remaining parts still run.
    """
    yield from generate_heading(is_dry_run)
    env = build_environment(is_dry_run)
    for part, timeout in timeouts.items():
        module_args = build_module_arguments(part, timeout, process_count, is_dry_run)
        yield f"\n## {part.title()}\n\n`python -m {' '.join(module_args)}`"
        start_time = time.monotonic()
        stdout_text, stderr_text, status = run_with_timeout(
            [sys.executable, "-m", *module_args], timeout, env
        )
        yield reports.format_code_block(stdout_text) if part == "tests" else f"\n{stdout_text}"
        if status is None:
            yield f"\n**TIMED OUT** after {timeout:g} s. The output above is incomplete."
        else:
            summary = f"**FAILED**, with exit status {status}," if status else "Passed"
            yield f"\n{summary} in {time.monotonic() - start_time:.0f} s."
        if status != 0:
            failures.append(part)
            if stderr_text:
                stderr_tail = reports.format_code_block(stderr_text[-2000:])
                yield f"\nThe end of its standard error:\n{stderr_tail}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = reports.create_parser("gpu_check", __doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    for part, timeout in DEFAULT_TIMEOUTS.items():
        help_text = f"timeout of the {part} part (default: {timeout:g})"
        parser.add_argument(f"--{part}-seconds", type=float, default=timeout, help=help_text)
    cores = min(os.cpu_count() or 1, 16)  # Each process takes some of the GPU's memory.
    parser.add_argument("--processes", type=int, default=cores, help=f"(default: {cores})")
    options = parser.parse_args(argv)
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no GPU. To try the steps without one, use --rehearse.")
    reports.require_new_file(parser, options.report)
    timeouts = {part: getattr(options, f"{part}_seconds") for part in options.parts}
    if not min(options.processes, *timeouts.values()) > 0:
        parser.error("--processes and the timeouts must be positive")
    failures: list[str] = []
    lines = generate_report(timeouts, options.processes, options.rehearse, failures)
    reports.write_report(options.report, lines, failures)


if __name__ == "__main__":
    main()

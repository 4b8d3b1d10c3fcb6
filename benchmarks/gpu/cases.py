"""Check and time one problem beside its baselines, for `benchmarks.gpu_speed`.

Cases compile concurrently in `prepare`. Each has exclusive use of the GPU in `measure_rows`.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import torch
import triton
from torch import Tensor

from benchmarks.baselines.gpu_attention import FORWARD_ONLY
from benchmarks.gpu import problems
from benchmarks.gpu.problems import Problem, build_pass

IS_DRY_RUN = triton.knobs.runtime.interpret
ON_GPU = torch.cuda.is_available() and not IS_DRY_RUN
DEVICE = "cuda" if ON_GPU else "cpu"
METHOD = (
    "Times are medians in microseconds, with L2 cleared. Kernel time is between CUDA events, with "
    "the host ahead of the GPU. Wall time runs from the call until the GPU is idle. TFLOP/s counts "
    "useful FLOPs, and bandwidth is compulsory bytes over those of a copy in the same time. Each "
    "baseline has its kernel time, and in brackets the multiple of ours."
)
HEADER = "Case", "Pass", "Kernel", "Wall", "TFLOP/s", "Bandwidth", "Baselines"

_TOLERANCE = 0.02  # Relative to the largest absolute value of the expected result.
_SAMPLE_COUNT = 2**22
_RUN_COUNT, _CLEARS_PER_RUN, _CLEARED_BYTES = 9, 8, 2**28


@functools.cache
def make_problems() -> dict[str, Problem]:
    if not ON_GPU:
        return problems.make_tiny_problems()
    return problems.make_examples() | problems.make_workloads()


def measure_microseconds(call: Callable[[], object], is_wall_time: bool = False) -> float:
    """Return the median kernel time or wall time of `call`. A dry run only calls it."""
    call()
    if not ON_GPU:
        return 1.0
    scratch, times = torch.empty(_CLEARED_BYTES, dtype=torch.uint8, device=DEVICE), []
    for _ in range(_RUN_COUNT):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(_CLEARS_PER_RUN):  # Clear the cache. Meanwhile the host enqueues `call`.
            scratch.zero_()
        if is_wall_time:
            torch.cuda.synchronize()
        start_time = time.perf_counter()
        start.record()
        call()
        end.record()
        end.synchronize()
        wall_seconds = time.perf_counter() - start_time
        times.append(1e6 * wall_seconds if is_wall_time else 1e3 * start.elapsed_time(end))
    return statistics.median(times)


def measure_copy_rate() -> float:
    """Return the bytes that a large copy reads and writes in a microsecond."""
    source, copy = make_random_tensor((2, 2**28 if ON_GPU else 1), torch.bfloat16)
    return 2 * source.nbytes / measure_microseconds(lambda: copy.copy_(source))


def format_measurement(value: float, format_spec: str = ",.0f") -> str:
    """Format `value`. In a dry run return "ran", so no interpreter time is read as a GPU time."""
    return format(value, format_spec) if ON_GPU else "ran"


def make_random_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if dtype.itemsize == 1:  # These bytes are small and finite, as float8 and as parts of a scale.
        return torch.randint(64, shape, dtype=torch.uint8, device=DEVICE).view(dtype)
    return torch.empty(shape, dtype=dtype, device=DEVICE).normal_(0, 0.3)


def sample_elements(results: Sequence[Tensor]) -> list[Tensor]:
    """Return at most `_SAMPLE_COUNT` evenly spaced elements of each of `results`, as float32."""
    return [x.flatten()[:: x.numel() // _SAMPLE_COUNT | 1].float().clone() for x in results]


def assert_close(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Raise `ValueError` if an error in the samples `actual` exceeds the relative `_TOLERANCE`."""
    for x, y in zip(actual, expected, strict=True):
        if not (error := (x - y).abs().max() / y.abs().max()) <= _TOLERANCE:
            raise ValueError(f"the relative error {float(error):.3g} exceeds {_TOLERANCE}")


class Case:
    """The benchmark of the problem called `name`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._baselines: list[tuple[str, str, Callable[..., Any]]] = []

    def __str__(self) -> str:
        return self.name

    def _make_inputs(self) -> tuple[Problem, Callable[..., Any], list[Any]]:
        """Return the problem, our function and seeded tensors, rebuilt each time to save memory."""
        problem = make_problems()[self.name]
        torch.manual_seed(0)
        with torch.device(DEVICE):
            tensors = problem.make_tensors(make_random_tensor)
        return problem, functools.partial(problem.function, target="triton"), tensors

    def prepare(self, deadline: float) -> list[str]:
        """Compile the case, and return a message for each baseline that was skipped.

        No baseline starts to compile after `deadline`, a `time.time()` value.
        """
        problem, ours, tensors = self._make_inputs()
        expected = {
            x: sample_elements(build_pass(ours, tensors, x)()) for x in problem.costs_by_pass
        }
        skipped = []
        for label, function in problem.generate_baselines(*tensors):
            for direction in ("forward",) if label in FORWARD_ONLY else problem.costs_by_pass:
                torch.cuda.empty_cache()  # Other cases are being prepared on the same GPU.
                try:
                    if time.time() > deadline:
                        raise TimeoutError("the deadline passed before compilation started")
                    actual = sample_elements(build_pass(function, tensors, direction)())
                    assert_close(actual, expected[direction])
                    self._baselines.append((direction, label, function))
                except Exception as error:
                    skipped.append(f"{label}, {direction}: {error!r:.200}")
        return skipped

    def measure_rows(self) -> Iterator[list[str]]:
        """Time the prepared case, and yield a table row for each pass."""
        problem, ours, tensors = self._make_inputs()
        if problem.reference:  # It may need tens of GB, so it cannot run in `prepare`.
            actual = sample_elements(build_pass(ours, tensors, "forward")())
            with torch.device(DEVICE):
                expected = jax.tree.leaves(problem.reference(*tensors))[:1]
            assert_close(actual, sample_elements(expected))
        copy_rate = measure_copy_rate()
        for direction, cost in problem.costs_by_pass.items():
            call = build_pass(ours, tensors, direction)
            kernel_us, wall_us = measure_microseconds(call), measure_microseconds(call, True)
            min_us: dict[str, float] = {}
            for _, label, function in (x for x in self._baselines if x[0] == direction):
                elapsed_us = measure_microseconds(build_pass(function, tensors, direction))
                min_us[label] = min(elapsed_us, min_us.get(label, elapsed_us))
            baselines = (
                f"{label} {format_measurement(x)} ({format_measurement(x / kernel_us, '.2f')})"
                for label, x in min_us.items()
            )
            yield [
                self.name,
                direction,
                *map(format_measurement, (kernel_us, wall_us, cost.flops / kernel_us / 1e6)),
                format_measurement(cost.bytes / kernel_us / copy_rate, ".0%"),
                "; ".join(baselines),
            ]

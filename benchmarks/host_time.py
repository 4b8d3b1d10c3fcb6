"""Measure the host time of each example's public function, with no GPU.

On `triton`, launches are stubbed out and tensors are on the CPU. The torch operations around a
launch, such as allocations and copies, do run. On `xla`, the time is what a call adds to its
jitted functions. Times are the calling thread's CPU time.

The exit status is 1 if a new batch in a known size class compiles anything.
"""

import argparse
import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import create_function_from_signature

from benchmarks.common.markdown import print_table
from benchmarks.inputs.example_calls import CALLS, TRAINING_CALLS, Batch, Call
from helion_pallas.runtime import triton_executable
from helion_pallas.runtime.executable import Executable
from helion_pallas.runtime.loading import EvictableJit

WARM_BATCH = Batch(sequence_count=3, token_count=9, table_width=2)
# The first of these batches compiles a size class, which the others reuse.
NEW_BATCHES = (
    *(Batch(5, 40, 3), Batch(5, 41, 3), Batch(5, 48, 3)),
    *(Batch(6, 48, 3), Batch(16, 48, 3), Batch(15, 48, 7), Batch(15, 48, 16)),
)
_WARMUP_CALL_COUNT, _CALLS_PER_ROUND = 8, 9


@contextlib.contextmanager
def stub_launches(launch: Callable[..., None] = lambda *_, **__: None) -> Iterator[None]:
    """Let `triton` take CPU tensors, and call `launch` in place of each kernel's `run`."""
    with (
        mock.patch.object(triton.JITFunction, "run", launch),
        mock.patch.object(InterpretedFunction, "run", launch),
        mock.patch.object(triton_executable, "get_device", lambda _: torch.device("cpu")),
    ):
        yield


def measure_microseconds(*functions: Callable[[], object], round_count: int = 30) -> list[float]:
    """Return the median time of a call of each of `functions`, in its fastest round."""
    for function in functions * _WARMUP_CALL_COUNT:
        function()
    medians: list[list[float]] = [[] for _ in functions]
    for _ in range(round_count):
        for function, function_medians in zip(functions, medians, strict=True):
            samples = [_measure_seconds(function) for _ in range(_CALLS_PER_ROUND)]
            function_medians.append(statistics.median(samples))
    return [1e6 * min(x) for x in medians]


def _measure_seconds(function: Callable[[], object]) -> float:
    start = time.thread_time()
    function()
    return time.thread_time() - start


def measure_triton_calls(call: Call) -> list[float]:
    """Return the microseconds of a warm call, with its tables as on the GPU and on the host."""
    call = functools.partial(call, target="triton")
    with stub_launches():
        (on_host,) = measure_microseconds(call)
        # No guard compares `is_cpu`, so `no_grad` stops this call from reusing the replay above.
        with mock.patch.object(torch.Tensor, "is_cpu", False), torch.no_grad():
            (on_device,) = measure_microseconds(call)
    return [on_device, on_host]


def measure_training_step(call: Call) -> list[float]:
    """Return the microseconds of a forward pass that requires gradients, and of its backward."""
    leaves = [x.requires_grad_() for x in call.args if torch.is_tensor(x) and x.is_floating_point()]
    call = functools.partial(call, target="triton")
    with stub_launches():
        out = call()
        gradient = torch.ones_like(out)
        run_backward = functools.partial(torch.autograd.grad, out, leaves, gradient, True)
        return measure_microseconds(call, run_backward)


def measure_xla_overhead(call: Call) -> list[float]:
    """Return the microseconds that a warm call adds to its jitted functions.

    The first figure is a call with those stubbed out. The second is the difference between a real
    call and the bare functions on the same memory.
    """
    call = functools.partial(call, target="xla")
    jitted_calls, results = {}, {}

    def record_jitted_call(function: EvictableJit, *arrays: Any) -> Any:
        jitted_calls[function] = functools.partial(function.select_function(arrays), *arrays)
        results[function] = jax.block_until_ready(jitted_calls[function]())
        return results[function]

    def call_jitted() -> None:
        for jitted_call in jitted_calls.values():
            result = jitted_call()
            (result[0] if isinstance(result, tuple) else result).block_until_ready()

    measure_microseconds(call, round_count=1)  # A repeated shape gets its own program.
    with mock.patch.object(EvictableJit, "__call__", record_jitted_call):
        call()
    with mock.patch.object(EvictableJit, "__call__", lambda function, *_: results[function]):
        (stubbed,) = measure_microseconds(call)
    total, bare = measure_microseconds(call, call_jitted)
    return [stubbed, total - bare]


@functools.cache
def _create_binder(kernel: Any) -> Callable[..., Any]:
    """Return Triton's function from the arguments of `kernel` to its specialization."""
    kernel = triton.JITFunction(kernel.fn, **kernel.kwargs) if hasattr(kernel, "kwargs") else kernel
    backend = make_backend(GPUTarget("cuda", 90, 32))
    return create_function_from_signature(kernel.signature, kernel.params, backend)


def measure_new_batches(build_call: Callable[[Batch], Call]) -> tuple[float, int, int]:
    """Return the median milliseconds of a call on a new batch, and two counts.

    The counts are the programs and the Triton binaries that those calls compile.
    """
    launches: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []

    def find_specializations() -> set[tuple[Any, str]]:
        return {(x, str(_create_binder(x)(*args, **kwargs)[1])) for x, args, kwargs in launches}

    first, *others = (functools.partial(build_call(x), target="triton") for x in NEW_BATCHES)
    with stub_launches(lambda kernel, *args, **kwargs: launches.append((kernel, args, kwargs))):
        build_call(WARM_BATCH)(target="triton")
        first()
        known_specializations = find_specializations()
        with mock.patch.object(
            Executable, "__init__", autospec=True, side_effect=Executable.__init__
        ) as spy:
            seconds = statistics.median(map(_measure_seconds, others))
    return 1e3 * seconds, spy.call_count, len(find_specializations() - known_specializations)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--functions", nargs="+", choices=CALLS, default=CALLS, metavar="NAME")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    options = parser.parse_args(argv)
    print(f"Measured with torch {torch.__version__} and JAX {jax.__version__}. Counts are counted.")
    for table in options.tables:
        TABLES[table](options.functions)


def print_triton_table(names: Sequence[str]) -> None:
    def generate_row(name: str) -> list[str]:
        times = [f"{x:.0f}" for x in measure_triton_calls(CALLS[name](WARM_BATCH))]
        if name not in TRAINING_CALLS:
            return [f"`{name}`", *times, "", ""]
        training_times = measure_training_step(CALLS[name](WARM_BATCH))
        return [f"`{name}`", *times, *(f"{x:.0f}" for x in training_times)]

    header = ["Tables on the GPU", "Tables on the host", "With `requires_grad`", "Backward"]
    print_table(["Warm call on `triton`, µs", *header], map(generate_row, names))


def print_xla_table(names: Sequence[str]) -> None:
    def generate_row(name: str) -> list[str]:
        return [f"`{name}`", *(f"{x:.0f}" for x in measure_xla_overhead(CALLS[name](WARM_BATCH)))]

    header = ["Warm call on `xla`, µs", "Jitted function stubbed out", "Over the jitted function"]
    print_table(header, map(generate_row, names))


def print_batch_table(names: Sequence[str]) -> None:
    results = {name: measure_new_batches(CALLS[name]) for name in names}
    print_table(
        ["New batch on `triton`", "First call, ms", "New programs", "New Triton binaries"],
        ([f"`{name}`", f"{x[0]:.1f}", *map(str, x[1:])] for name, x in results.items()),
    )
    if compiling := [name for name, (_, *counts) in results.items() if any(counts)]:
        sys.exit(f"A new batch compiles: {', '.join(compiling)}")


TABLES = {"triton": print_triton_table, "xla": print_xla_table, "batches": print_batch_table}

if __name__ == "__main__":
    main()

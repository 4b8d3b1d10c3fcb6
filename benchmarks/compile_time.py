"""Measure the first compile and the first estimate, excluding imports, each in a new process.

Also measure how code generation time scales with kernel size.
"""

import multiprocessing
import os
import platform
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import jax
import numpy as np

import helion_pallas as hp
from benchmarks.inputs.length_mixes import make_abstract_arguments
from benchmarks.inputs.synthetic_kernels import ARGUMENTS, BODIES, generate_kernel
from benchmarks.inputs.training_kernels import KERNELS
from helion_pallas.examples import harness, train_jagged
from helion_pallas.examples.jagged_gdpa import jagged_gdpa, make_demo_batch
from helion_pallas.runtime.disk_cache import DIRECTORY_VARIABLE


def measure_first_compile(target: str) -> float:
    """Return the seconds to compile GDPA for `target`. For a TPU, stop at Mosaic's input module."""
    arguments = harness.to_abstract_arguments(make_demo_batch())
    function = jax.jit(lambda *xs: jagged_gdpa(*xs, activation="fast_gelu", target=target))
    start_time = time.perf_counter()
    if target.startswith("tpu"):
        jax.export.export(function, platforms=["tpu"])(*arguments)
    else:
        function.lower(*arguments).compile()
    return time.perf_counter() - start_time


def measure_first_estimate(name: str) -> float:
    """Return the seconds that `hp.estimate` takes on the forward pass of `KERNELS[name]`."""
    offsets = np.arange(257, dtype=np.int32) * 4000
    function, arguments = KERNELS[name].build_call(
        "forward", make_abstract_arguments(offsets, offsets)
    )
    start_time = time.perf_counter()
    hp.estimate(function, *arguments)
    return time.perf_counter() - start_time


def measure_code_generation(structure: str, size: int) -> list[float]:
    """Return the CPU seconds to generate a synthetic kernel's source for xla, TPU and Triton.

    The first time includes Helion's trace, which the other two targets reuse.
    """
    with tempfile.TemporaryDirectory() as directory:
        kernel = generate_kernel(structure, size, Path(directory))
        seconds = []
        for target in ("xla", "tpu:v6e", "triton"):
            start_time = time.process_time()
            hp.compile(kernel, target).source(*ARGUMENTS)
            seconds.append(time.process_time() - start_time)
    return seconds


def _print_scaling() -> None:
    print("CPU seconds to source, for n loops or 8n operations: trace and xla + TPU + Triton")
    for structure in BODIES:
        measure_code_generation(structure, 1)  # Warm-up.
        for size in (4, 8, 16, 32):
            times = " + ".join(f"{x:.2f}" for x in measure_code_generation(structure, size))
            print(f"  {structure:<16} n = {size:<3} {times}")


def _measure_in_new_processes(measure: Callable[[str], float], cases: Iterable[str]) -> None:
    for case in cases:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(f"  {case:<10} {pool.apply(measure, [case]):.1f} s")


def measure_first_step(_: str) -> float:
    """Return the CPU seconds of the first training step of `train_jagged`."""
    batches = train_jagged.generate_batches(sequence_count=16)
    start_time = time.process_time()
    next(train_jagged.train_model(train_jagged.compute_attention, batches))
    return time.process_time() - start_time


def main() -> None:
    print("\nCPU seconds of the first training step, with one disk cache:")
    with tempfile.TemporaryDirectory() as directory:
        os.environ[DIRECTORY_VARIABLE] = directory
        _measure_in_new_processes(measure_first_step, ("first", "second"))
    os.environ[DIRECTORY_VARIABLE] = ""
    print(f"\nGDPA's first compile, measured on {os.cpu_count()} {platform.machine()} cores:")
    _measure_in_new_processes(measure_first_compile, ("tpu:v6e", "interpret", "xla"))
    print("`hp.estimate` of 256 sequences of 4,000 tokens, compile included:")
    _measure_in_new_processes(measure_first_estimate, KERNELS)
    _print_scaling()


if __name__ == "__main__":
    main()

"""Compile the examples and workloads for NVIDIA GPUs without one, and count their resources."""

import argparse
import contextlib
import functools
import math
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import helion_pallas as hp
from benchmarks.common.markdown import print_table
from benchmarks.gpu import problems
from helion_pallas.chips import Gpu
from helion_pallas.runtime import target, triton_executable

# The limits of the A100, L40S, H100 and B200, from NVIDIA's tuning guides. A negative
# `device_index` selects no device.
GPUS = {
    capability: Gpu(shared_kib << 10, multiprocessors, capability, device_index=-1)
    for capability, shared_kib, multiprocessors in (
        (80, 163, 108),
        (89, 99, 142),
        (90, 227, 132),
        (100, 227, 148),
    )
}
LOADS = {"default": None, "pointer": False, "tma": True}


class _OfflineDriver(NamedTuple):
    """The subset of Triton's driver interface that compilation needs."""

    capability: int

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps a kernel's binaries by device.

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


class CompiledLaunch(NamedTuple):
    binary: Any
    program_count: int


@contextlib.contextmanager
def compile_launches(gpu: Gpu = GPUS[90]) -> Iterator[list[CompiledLaunch]]:
    """Yield a list of the kernels launched in this context, compiled for `gpu` but not run.

    Calls must pass CPU tensors and `target="triton"`.
    """
    launches: list[CompiledLaunch] = []
    run = triton.JITFunction.run

    def compile_only(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        # Skip the tile scheduler, which is slow to compile and uses few resources.
        if "num_warps" not in kwargs:
            return None
        binary = run(kernel, *args, grid=grid, warmup=True, **kwargs)
        if not warmup:
            launches.append(CompiledLaunch(binary, math.prod(grid)))
        return binary

    triton.runtime.driver.set_active(_OfflineDriver(gpu.capability))
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(triton_executable, "get_device", return_value=torch.device("cpu")),
        mock.patch.object(target, "describe_gpu", return_value=gpu),
    ):
        yield launches


def get_resource_usage(binary: Any) -> list[str]:
    """Return the registers, spilled bytes, shared KiB, matmul instruction and kind of loads."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    ptx = binary.asm["ptx"]
    matmuls = [x for x in ("wgmma", "tcgen05.mma", "mma.sync") if x in ptx]
    loads = "TMA" if "cp.async.bulk.tensor" in ptx else "cp.async" if "cp.async" in ptx else "ld"
    shared_kib = math.ceil(binary.metadata.shared / 1024)
    return [usage["REG"], usage["STACK"], str(shared_kib), ", ".join(matmuls) or "none", loads]


def generate_rows(
    problem: problems.Problem, gpu: Gpu, config: hp.Config, is_forward_only: bool
) -> Iterator[list[str]]:
    """Yield the pass, name, programs and resources of each kernel that `problem` launches."""
    # The pages of uninitialized tensors are never committed to memory.
    tensors = problem.make_tensors(lambda shape, dtype: torch.empty(shape, dtype=dtype))
    function = functools.partial(problem.function, target="triton", config=config)
    for direction in ("forward",) if is_forward_only else problem.costs_by_pass:
        with compile_launches(gpu) as launches:
            run_pass = problems.build_pass(function, tensors, direction)
            launches.clear()
            run_pass()
        for binary, program_count in launches:
            name = f"`{binary.name.removesuffix('_kernel')}`"
            yield [direction, name, str(program_count), *get_resource_usage(binary)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex that selects cases by name")
    parser.add_argument("--capability", type=int, choices=GPUS, default=90)
    parser.add_argument("--loads", choices=LOADS, default="default")
    parser.add_argument("--forward", action="store_true", help="skip the backward kernels")
    parser.add_argument("--workloads", action="store_true", help="in place of the examples")
    options = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("Triton cannot compile while TRITON_INTERPRET is set")
    gpu, config = GPUS[options.capability], hp.Config(tma=LOADS[options.loads])
    cases = problems.make_workloads() if options.workloads else problems.make_examples()
    print(f"Counted for sm_{gpu.capability} with Triton {triton.__version__}.")
    resources = "Registers", "Spilled bytes", "Shared KiB", "Matmul", "Loads"
    rows = (
        [name, *row]
        for name, problem in cases.items()
        if re.search(options.pattern, name)
        for row in generate_rows(problem, gpu, config, options.forward)
    )
    print_table(["Case", "Pass", "Kernel", "Programs", *resources], rows)


if __name__ == "__main__":
    main()

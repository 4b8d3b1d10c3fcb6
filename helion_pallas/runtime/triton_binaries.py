"""Compile the kernels of a Triton module without launching them, to check their shared memory."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from helion_pallas.chips import Gpu
from helion_pallas.config import Config
from helion_pallas.ir.host import Argument, Program
from helion_pallas.runtime.loading import load_function
from helion_pallas.targets.module import Module
from helion_pallas.targets.triton.module import emit

type Emit = Callable[[Program, Gpu, Config, Sequence[str]], Module]


def emit_within_shared_memory(
    program: Program, gpu: Gpu, config: Config, emit_module: Emit = emit
) -> Module:
    """Return `emit_module`'s result for `program`, with the best tilings whose binaries fit `gpu`.

    Without a device to compile for, the tilings only fit by estimate.
    """
    rejected: list[str] = []
    if gpu.device_index is None or triton.knobs.runtime.interpret:
        return emit_module(program, gpu, config, rejected)
    while True:
        module = emit(program, gpu, config, rejected)
        with torch.cuda.device(gpu.device_index):
            shared_bytes = _measure_shared_bytes(module, program)
        oversized = [name for name, size in shared_bytes.items() if size > gpu.shared_bytes]
        if not oversized:
            return module if emit_module is emit else emit_module(program, gpu, config, rejected)
        rejected += oversized


def _measure_shared_bytes(module: Module, program: Program) -> dict[str, int]:
    """Return the shared memory bytes of each kernel in `module`, by name.

    Each is compiled for contiguous arguments, and its launches then reuse Triton's cached binary.
    """
    function = load_function(module)
    shared_bytes: dict[str, int] = {}
    stubs = {
        name: _CompilingStub(value, shared_bytes)
        for name, value in function.__globals__.items()
        if isinstance(value, triton.JITFunction)
    }
    namespace = function.__globals__ | stubs
    compile_kernels = types.FunctionType(function.__code__, namespace, None, function.__defaults__)
    compile_kernels(*map(_create_meta_argument, program.arguments))
    return shared_bytes


class _CompilingStub:
    """Replaces `kernel` in host code. A launch compiles it, and adds it to `shared_bytes`."""

    def __init__(self, kernel: Any, shared_bytes: dict[str, int]) -> None:
        self._kernel, self._shared_bytes = kernel, shared_bytes

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def compile_kernel(*args: Any, **options: Any) -> None:
            if "num_warps" in options:  # A tile scheduler has no tiling to change.
                binary = self._kernel.warmup(*args, grid=grid, **options)
                self._shared_bytes[self._kernel.__name__] = binary.metadata.shared

        return compile_kernel


def _create_meta_argument(argument: Argument) -> torch.Tensor | float:
    if not argument.shape:
        return 1.0 if argument.dtype.is_float else 1
    dtype = getattr(torch, argument.dtype.value)
    return torch.empty(argument.type.static_shape, dtype=dtype, device="meta")

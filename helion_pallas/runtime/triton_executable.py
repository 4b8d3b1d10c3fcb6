"""Execution through Triton: on CUDA tensors, or on CPU tensors under Triton's interpreter."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import triton

from helion_pallas import pipelines
from helion_pallas.config import Config
from helion_pallas.ir.host import Program
from helion_pallas.runtime.call_cache import cache_calls_by_identity
from helion_pallas.runtime.executable import Executable
from helion_pallas.runtime.loading import load_function
from helion_pallas.runtime.recording import (
    record_call,
    record_check,
    record_generated_code,
    record_guards,
    record_launch,
)
from helion_pallas.runtime.snapshot import Guard
from helion_pallas.runtime.target import Target
from helion_pallas.runtime.triton_binaries import emit_within_shared_memory
from helion_pallas.targets.module import Module

_INT32 = torch.iinfo(torch.int32)


class TritonExecutable(Executable):
    """An executable for the `triton` target and torch tensors."""

    def __init__(self, program: Program, target: Target, config: Config) -> None:
        super().__init__(program, target, config)
        self._dtypes = {x.name: getattr(torch, x.dtype.value) for x in self.program.arguments}
        self._scalars = {x.name for x in self.program.arguments if not x.shape}

    def emit_module(
        self, traced_program: Program, target: Target, config: Config
    ) -> tuple[Program, Module]:
        assert target.gpu
        program = pipelines.optimize_for_triton(traced_program)
        return program, emit_within_shared_memory(program, target.gpu, config)

    @functools.cached_property
    def function(self) -> Any:
        """The entry point of the generated module, whose launches a recording can see."""
        function = load_function(self.module)
        for value in function.__globals__.values():
            if isinstance(value, triton.runtime.KernelInterface):
                vars(value)["run"] = functools.partial(_launch_kernel, value)
        return function

    def run_on_jax(self, arguments: Mapping[str, Any]) -> Any:
        raise ValueError("target 'triton' needs a torch tensor or a JAX array among the arguments")

    def run_on_torch(self, arguments: Mapping[str, Any]) -> tuple[torch.Tensor, ...]:
        return self._run_program(**{name: arguments[name] for name in self._dtypes})

    def _run_on_device(self, device: torch.device, arguments: Mapping[str, Any]) -> Any:
        with torch.cuda.device(device):
            return self._run_program(**arguments)

    @cache_calls_by_identity
    def _run_program(self, /, **arguments: Any) -> tuple[torch.Tensor, ...]:
        device = get_device(arguments)
        record_guards([], self)  # Keep `self` alive, since its module is unloaded with it.
        if device.type == "cuda":
            current_index = torch.cuda.current_device()
            record_guards([Guard(torch.cuda.current_device, (), current_index)])
            if device.index != current_index:
                return record_call(self._run_on_device, device, arguments)
        record_check(self.checks.check_arguments, arguments)
        values = {name: self._convert_argument(name, x, device) for name, x in arguments.items()}
        results = record_generated_code(self.function, *values.values())
        results = [*results] if self.program.returns_tuple else [results]
        for name, index in self.program.updated.items():
            if values[name] is not arguments[name]:  # The kernel updated a narrowed or GPU copy.
                arguments[name].copy_(results[index])
            results[index] = arguments[name]
        for index in self.program.int64_result_indices:
            results[index] = results[index].long()
        return tuple(results)

    def _convert_argument(self, name: str, value: Any, device: torch.device) -> Any:
        dtype = self._dtypes[name]
        if type(value) in (int, float) and dtype.is_floating_point:
            return float(value)
        if type(value) is int and (dtype is torch.int64 or _INT32.min <= value <= _INT32.max):
            return value
        value = torch.as_tensor(value)
        if name not in self._scalars and value.device != device:
            value = record_call(copy_to_device, name, value, device)
        is_narrowed = value.dtype is torch.int64 and dtype is torch.int32
        if is_narrowed and name not in self.program.truncated_arguments:
            value = value.clamp(_INT32.min, _INT32.max)
        return value if value.dtype is dtype else value.to(dtype)


def _launch_kernel(kernel: Any, /, *args: Any, **options: Any) -> Any:
    run = type(kernel).run
    record_guards([Guard(getattr, (type(kernel), "run"), run)])  # A profiler may patch `run`.
    return record_launch(run, kernel, *args, **options)


def copy_to_device(name: str, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Start a copy of the CPU argument `name` to the current CUDA `device`, without waiting."""
    if not torch.cuda.is_current_stream_capturing():
        # The caller may overwrite `tensor` before the stream reaches the copy.
        staging = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return staging.copy_(tensor).to(device, non_blocking=True)
    if not (tensor.is_pinned() and tensor.is_contiguous()):
        raise ValueError(
            f"`{name}` is on the CPU, so a CUDA graph can read it only if it is contiguous and "
            f"pinned. Pass it on {device}, or in pinned memory that outlives the graph."
        )
    return tensor.to(device, non_blocking=True)


def get_device(arguments: Mapping[str, Any]) -> torch.device:
    """Return the device of the first CUDA tensor in `arguments`, or the CPU in the interpreter.

    Raises `ValueError` if a tensor is on another device, unless it is a CPU tensor that is 0-D or
    not floating-point, such as offsets. The caller copies those to the device.
    """
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    first_cuda_name = next((name for name, x in tensors.items() if x.is_cuda), None)
    if first_cuda_name is None:
        if not triton.knobs.runtime.interpret:
            raise ValueError(
                "target 'triton' needs CUDA tensors. To check a kernel on the CPU, set "
                "TRITON_INTERPRET=1 before Python starts."
            )
        return torch.device("cpu")
    device = tensors[first_cuda_name].device
    for name, x in tensors.items():
        if x.device != device and not (x.is_cpu and (not x.is_floating_point() or x.ndim == 0)):
            raise ValueError(f"`{name}` is on {x.device}, but `{first_cuda_name}` is on {device}")
    return device

"""A kernel compiled for one target, config and set of argument shapes."""

import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental.pallas import tpu as pltpu

from helion_pallas import frontend, pipelines
from helion_pallas.analysis.index_limits import check_indexed_axes, check_traced_program
from helion_pallas.config import Config
from helion_pallas.errors import PerformanceWarning
from helion_pallas.ir.gathers import is_paged
from helion_pallas.ir.graph import replace_effects, rewrite
from helion_pallas.ir.host import Launch, Program
from helion_pallas.ir.nodes import Detach, Node
from helion_pallas.ir.printer import format_ir
from helion_pallas.runtime.arguments import (
    Spec,
    convert_to_numpy,
    convert_to_trace_arguments,
    to_jax,
    to_torch,
)
from helion_pallas.runtime.cache import MAX_CACHED_PROGRAMS, bound_torch_caches
from helion_pallas.runtime.int64 import restore_int64_array, restore_int64_tensor
from helion_pallas.runtime.loading import EvictableJit, load_function
from helion_pallas.runtime.offsets import OffsetChecks
from helion_pallas.runtime.persistence import EmissionResult, load_or_emit_module
from helion_pallas.runtime.recording import record_call
from helion_pallas.runtime.target import Target
from helion_pallas.runtime.updates import has_only_row_scatters, scatter_rows, split_at_cache_update
from helion_pallas.targets import pallas, xla
from helion_pallas.targets.module import Module
from helion_pallas.targets.schedule_choice import choose_schedules
from helion_pallas.transforms.canonicalize_accesses import canonicalize_accesses
from helion_pallas.transforms.lower_scatters import lower_scatters
from helion_pallas.transforms.narrow_int64 import is_int64, narrow_int64
from helion_pallas.transforms.split_int64 import split_int64

_interpreter_lock = threading.RLock()


class Executable:
    """A program and its generated module. A subclass emits and calls the code for a target.

    `source_program` is the input, from which gradients are derived. `traced_program` has its loops
    in source order, and `program` is the result of the passes.
    """

    runtime_sizes: Any = None
    """For a copy that runs at other sizes than it was compiled for, its `RuntimeSizes`."""

    def __init__(self, program: Program, target: Target, config: Config) -> None:
        self.source_program, self.target, self.config = program, target, config
        self.traced_program, (self.program, self.module) = self.schedule_program(program)
        for schedule in self.module.schedules:
            for message, location in schedule.warnings:
                warnings.warn_explicit(message, PerformanceWarning, location.file, location.line)
        self.source = self.module.source
        self.derivatives: dict[tuple[str, ...], Any] = {}

    def schedule_program(self, program: Program) -> EmissionResult:
        emit = functools.partial(self.emit_module, target=self.target, config=self.config)
        return choose_schedules(_remove_detach(program), emit)

    @functools.cached_property
    def checks(self) -> OffsetChecks:
        return OffsetChecks(self.traced_program)

    def compile_program(self, program: Program, is_checked: bool = False) -> Self:
        """Return an executable of `program`, which is derived from this executable's program.

        It has this executable's host checks if `is_checked`, and otherwise none.
        """
        executable = type(self)(program, self.target, self.config)
        executable.checks = OffsetChecks(
            self.traced_program if is_checked else program._replace(results=())
        )
        return executable

    def format_ir(self) -> str:
        """Return the IR after the shared passes, and then each kernel that the target scheduled."""
        scheduled_kernels = [f"\n# Scheduled:\n{x.ir}" for x in self.module.schedules if x.ir]
        return "".join([format_ir(self.program), *scheduled_kernels])

    @functools.cached_property
    def function(self) -> Any:
        """The entry point of the generated module, loaded on first use."""
        return load_function(self.module)

    def emit_module(
        self, traced_program: Program, target: Target, config: Config
    ) -> tuple[Program, Module]:
        """Optimize `traced_program`, and return the result and its generated module."""
        raise NotImplementedError

    def run_on_jax(self, arguments: Mapping[str, Any]) -> tuple[jax.Array, ...]:
        """Check and run the program on `arguments`, keyed by parameter name. Returns JAX arrays."""
        raise NotImplementedError

    def run_on_torch(self, arguments: Mapping[str, Any]) -> tuple[torch.Tensor, ...]:
        """Check and run the program on `arguments`, keyed by parameter name. Returns tensors."""
        raise NotImplementedError


class JaxExecutable(Executable):
    """An executable for the Pallas and `xla` targets, which run under `jax.jit`."""

    def __init__(self, program: Program, target: Target, config: Config) -> None:
        super().__init__(program, target, config)
        self._dtypes = {x.name: jnp.dtype(x.dtype.value) for x in self.traced_program.arguments}
        donated = [i for i, name in enumerate(self._dtypes) if name in self.program.updated]
        self._function = EvictableJit(self.module, donated, is_persistent=target.is_xla)
        self._is_pallas = target.chip is not None
        self._real_chip = None if target.interpret else target.chip

    def schedule_program(self, program: Program) -> EmissionResult:
        schedule = functools.partial(super().schedule_program, program)
        if not self.target.is_xla:
            return schedule()
        return load_or_emit_module(program, self.config, schedule)

    def emit_module(
        self, traced_program: Program, target: Target, config: Config
    ) -> tuple[Program, Module]:
        program = _optimize_program(traced_program)
        if target.chip:
            return program, pallas.emit(
                program,
                traced_program,
                target.chip,
                config,
                target.interpret,
                is_paged(traced_program),
            )
        return program, xla.emit(program, config, is_paged(traced_program))

    def run_on_jax(self, arguments: Mapping[str, Any]) -> tuple[jax.Array, ...]:
        return self._restore_int64(self._check_and_launch(arguments), restore_int64_array)

    def _restore_int64[T](
        self, results: tuple[T, ...], restore: Callable[[T, bool], T]
    ) -> tuple[T, ...]:
        if not (indices := self.program.int64_result_indices):
            return results
        return tuple(
            restore(x, is_int64(self.traced_program.results[i])) if i in indices else x
            for i, x in enumerate(results)
        )

    def _to_torch(
        self, results: Iterable[jax.Array], arguments: Mapping[str, Any]
    ) -> tuple[torch.Tensor, ...]:
        return self._restore_int64(to_torch(results, arguments.values()), restore_int64_tensor)

    def _check_and_launch(self, arguments: Mapping[str, Any]) -> tuple[jax.Array, ...]:
        values = self.convert_arguments(arguments)
        if self._is_pallas or self.program.updated:
            self.checks.check_arguments(arguments)
            return self.launch_program(values)
        # The generated code clamps indices, so it can start first and overlap with the checks.
        results = self.launch_program(values)
        self.checks.check_arguments(arguments)
        return results

    def run_on_torch(self, arguments: Mapping[str, Any]) -> tuple[torch.Tensor, ...]:
        return record_call(self._run_on_torch, arguments)

    def _run_on_torch(self, arguments: Mapping[str, Any]) -> tuple[torch.Tensor, ...]:
        if not self.program.updated:
            return self._to_torch(self._check_and_launch(arguments), arguments)
        values = self.convert_arguments(arguments)
        self.checks.check_arguments(arguments)
        return self.launch_for_torch(values, arguments)

    def launch_for_torch(
        self, values: Mapping[str, Any], arguments: Mapping[str, Any]
    ) -> tuple[torch.Tensor, ...]:
        """Run on `values`, the result of `convert_arguments`, and update `arguments` in place.

        Updated tensors must be contiguous, which `run_with_updates` ensures.
        """
        updated = {i: arguments[name] for name, i in self.program.updated.items()}
        if self._split_functions is None:
            results = self._to_torch(self.launch_program(values), arguments)
            for i, argument in updated.items():
                unpadded = results[i][*map(slice, argument.shape)]
                argument.detach().copy_(unpadded)
            return tuple(updated.get(i, result) for i, result in enumerate(results))
        names, compute_rows, compute_results = self._split_functions
        with jax.enable_x64(False):
            # The operands are copied, since one may be an argument that a scatter changes.
            operands = [np.array(x) for x in compute_rows(*values.values())]
            pairs = itertools.batched(operands, 2, strict=True)
            for name, (destinations, rows) in zip(names, pairs, strict=True):
                scatter_rows(convert_to_numpy(name, arguments[name]), destinations, rows)
            values = {**values, **{x: to_jax(x, arguments[x], self._dtypes[x]) for x in names}}
            other_results = iter(to_torch(compute_results(*values.values()), arguments.values()))
        indices = range(len(self.program.results))
        results = tuple(updated[i] if i in updated else next(other_results) for i in indices)
        return self._restore_int64(results, restore_int64_tensor)

    @functools.cached_property
    def _split_functions(self) -> tuple[list[str], Any, Any] | None:
        """The program split at its row scatters, or None if it is not split.

        The tuple has the names of the updated arguments, the function that computes the new rows,
        and the function that computes the results.
        """
        if self._is_pallas or not (self.program.updated and has_only_row_scatters(self.program)):
            return None
        updates, names, remainder = split_at_cache_update(self.program)
        compute_rows, compute_results = (
            EvictableJit(xla.emit(x, self.config, is_paged=True), is_persistent=True)
            for x in (updates, remainder)
        )
        return names, compute_rows, compute_results

    def convert_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the program's arguments as JAX inputs of the compiled dtypes, keyed by name."""
        truncated = self.program.truncated_arguments
        return {
            name: to_jax(name, arguments[name], dtype, name in truncated)
            for name, dtype in self._dtypes.items()
        }

    def launch_program(self, values: Mapping[str, Any]) -> tuple[jax.Array, ...]:
        """Run on `values`, the result of `convert_arguments`, without input checks."""
        if self._real_chip is None or pltpu.is_tpu_device():
            return self._call_function(values)
        if not any(isinstance(value, jax.core.Tracer) for value in values.values()):
            raise ValueError(
                f"no TPU is attached, so code for {self._real_chip.name} can be traced, exported "
                "and counted, but not run. Run it with target='interpret'."
            )
        with self._real_chip.as_default():
            return self._call_function(values)

    def _call_function(self, values: Mapping[str, Any]) -> tuple[jax.Array, ...]:
        with jax.enable_x64(False):
            results = self._function(*values.values())
        return results if self.program.returns_tuple else (results,)


def run_exclusively[T](target: Target, run: Callable[..., T], *arguments: Any) -> T:
    """Return `run(*arguments)`, under a lock if `target` is interpreted.

    All interpreted calls share one simulated memory.
    """
    if not target.interpret:
        return run(*arguments)
    with _interpreter_lock:
        return jax.block_until_ready(run(*arguments))


def _remove_detach(program: Program) -> Program:
    def remove_node(node: Node) -> Node:
        if isinstance(node, Launch):
            effects = rewrite(node.kernel.effects, remove_node)
            if effects != node.kernel.effects:
                return node.replace(kernel=replace_effects(node.kernel, effects))
        return node.value if isinstance(node, Detach) else node

    return program._replace(results=rewrite(program.results, remove_node))


# Tracing and optimization do not depend on the target or config, so their results are shared.
@functools.lru_cache(MAX_CACHED_PROGRAMS)
def trace_program(source: frontend.KernelSource, specs: tuple[Spec, ...]) -> Program:
    specs_by_name = dict(zip(source.signature.parameters, specs, strict=True))
    with bound_torch_caches():
        program = frontend.trace_kernel(source, convert_to_trace_arguments(specs_by_name))
    check_traced_program(program)
    program = canonicalize_accesses(narrow_int64(program))
    check_indexed_axes(program)
    return program


@functools.lru_cache(MAX_CACHED_PROGRAMS)
def _optimize_program(program: Program) -> Program:
    return lower_scatters(pipelines.optimize_program(split_int64(program)))

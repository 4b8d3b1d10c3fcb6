"""Dispatch a call to a program, for one fingerprint of the Python values that tracing reads."""

import contextlib
import contextvars
import copy
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import torch

from helion_pallas import frontend
from helion_pallas.config import Config
from helion_pallas.errors import CompileError
from helion_pallas.runtime import torch_transforms
from helion_pallas.runtime.aliasing import Aliases, find_aliases
from helion_pallas.runtime.arguments import (
    Arguments,
    Spec,
    StaticArgument,
    append_captured_arrays,
    create_spec,
    get_dispatch_key,
    is_torch_call,
    select_returned_results,
)
from helion_pallas.runtime.buckets import BucketedCall, Buckets
from helion_pallas.runtime.cache import MAX_CACHED_PROGRAMS, LruCache
from helion_pallas.runtime.custom_ops import CustomOps
from helion_pallas.runtime.derived_gradients import ComputeGradients, DerivedGradients
from helion_pallas.runtime.executable import (
    Executable,
    JaxExecutable,
    run_exclusively,
    trace_program,
)
from helion_pallas.runtime.gradients import Gradients, call_under_torch
from helion_pallas.runtime.in_place import run_with_updates
from helion_pallas.runtime.jax_transforms import call_under_transforms
from helion_pallas.runtime.meta_tensors import TRACED_TENSORS, convert_to_meta
from helion_pallas.runtime.nested import NestedTensor, call_on_values, require_packed
from helion_pallas.runtime.recording import (
    discard_recording,
    get_recording,
    record_guards,
    record_overlap_check,
)
from helion_pallas.runtime.snapshot import Fingerprint, Guard, Snapshot
from helion_pallas.runtime.target import Target, resolve_target
from helion_pallas.torch_internals import is_fake, temporarily_clear_interpreter_stack

_source_lock = threading.Lock()
_sources = LruCache[Hashable, frontend.KernelSource]()
# The kernel and arguments of the call in progress. A bucket is compiled exactly during a later
# call, and must trace that call's values.
_current_call = contextvars.ContextVar[tuple["PinnedKernel", Arguments]]("current_call")


class _Plan(NamedTuple):
    """How to run every call with the same dispatch keys."""

    runner: Any
    """An executable, or the wrapper that `Buckets.plan_call` returns."""
    initial_runner: Any
    """A copy of `runner` that has counted no calls, so its next call compiles nothing."""
    target: Target
    is_torch: bool


class Specialization:
    """The plans, buckets and custom ops of a kernel for one fingerprint, target and config."""

    def __init__(
        self,
        kernel: object,
        fingerprint: Fingerprint,
        target: str,
        config: Config,
        gradients: Gradients | None,
        aliases: Aliases = (),
        captured_indices: tuple[int, ...] = (),
    ) -> None:
        """Create the specialization. `gradients` is the user's backward, or None to derive it."""
        self.source = _get_source(kernel, fingerprint, aliases, captured_indices)
        self.target, self.config, self.gradients = target, config, gradients
        self.plans: dict[Hashable, _Plan] = {}
        op_identity = (target, config), fingerprint.get_all_constants()
        self.ops = CustomOps(self.source, op_identity)
        self._kernel, self._fingerprint = kernel, fingerprint
        self._buckets: dict[Target, Buckets] = {}
        self._built_specs: set[Hashable] = set()
        self._aliased: dict[Aliases, Specialization] = {}
        self._captured_indices = captured_indices
        self._capturing: Specialization | None = None

    def get_capturing(self) -> Specialization:
        """Return the specialization that has a parameter for each captured array found so far."""
        capturing = self._capturing
        return self if capturing is None or capturing.source.is_stale else capturing

    def set_captures(self, indices: Iterable[int]) -> None:
        self._capturing = self._create_variant(self.gradients, (), tuple(sorted(indices)))

    def _create_variant(
        self, gradients: Gradients | None, aliases: Aliases, captured_indices: tuple[int, ...]
    ) -> Specialization:
        identity = self._kernel, self._fingerprint, self.target, self.config
        return Specialization(*identity, gradients, aliases, captured_indices)

    def get_aliased(self, aliases: Aliases) -> Specialization:
        """Return the specialization for calls in which the argument pairs `aliases` share memory.

        It has no gradients, since backward kernels assume distinct arguments.
        """
        aliased = self._aliased.get(aliases)
        if aliased is None or aliased.source.is_stale:
            gradients = Gradients(f"{self.source.name} with aliased arguments", {}, ())
            aliased = self._create_variant(gradients, aliases, self._captured_indices)
            self._aliased[aliases] = aliased
        return aliased

    def get_buckets(self, target: Target) -> Buckets:
        if len(self._built_specs) >= MAX_CACHED_PROGRAMS:  # Buckets keep references to programs.
            self._built_specs.clear()
            self._buckets.clear()
        if target not in self._buckets:
            self._buckets[target] = Buckets(self.source, not target.gpu)
        return self._buckets[target]

    def build_executable(self, target: Target, specs: Mapping[str, Spec]) -> Executable:
        with _isolate_tracing():
            self._built_specs.add(hash(tuple(specs.values())))
            return build_executable(self.source, tuple(specs.values()), target, self.config)


class PinnedKernel(NamedTuple):
    """A specialization, and the snapshot of one caller's values that selected it."""

    specialization: Specialization
    snapshot: Snapshot
    can_trace: bool = True
    """False if the values have changed since `snapshot`, so only existing programs are correct."""

    @property
    def parameters(self) -> Sequence[str]:
        return list(self.specialization.source.signature.parameters)

    def is_current(self) -> bool:
        return self.snapshot.is_current() and not self.specialization.source.is_stale

    def record_guards(self) -> None:
        """Limit the replay that is being recorded, if any, to the values of `snapshot`."""
        if get_recording() is None:
            return
        if self.snapshot.get_arrays() or not self.is_current():
            discard_recording()  # A replay would keep the arrays alive, or never apply.
        is_fresh = Guard(getattr, (self.specialization.source, "is_stale"), False)
        record_guards([*self.snapshot.get_guards(), is_fresh])

    def pin_values(self, arguments: Arguments) -> PinnedKernel:
        return self

    def __call__(self, /, **arguments: Any) -> Any:
        """Run the kernel on `arguments` with the snapshot's values, even if they have changed.

        A backward pass or a compiled graph calls this after the forward call has returned.
        """
        ordered = {name: arguments[name] for name in self.parameters}
        pinned = self._replace(can_trace=self.snapshot.has_current_values())
        return pinned.apply_with_captures(PinnedKernel.call_kernel, ordered)

    def apply_with_captures[T](
        self, method: Callable[[PinnedKernel, Arguments], T], arguments: Arguments
    ) -> T:
        """Call `method` with an extra argument for each captured array that the kernel reads."""
        if not (arrays := self.snapshot.get_arrays()):
            return method(self, arguments)
        # A trace reads the current objects, which a backward pass may find replaced.
        current_arrays = self.snapshot.refresh_values().get_arrays() if self.can_trace else arrays
        index_by_id = {id(array): index for index, array in enumerate(current_arrays)}
        while True:
            capturing = self.specialization.get_capturing()
            indices = capturing.source.captured_parameters
            captured = {name: arrays[index] for name, index in indices.items()}
            current = {name: current_arrays[index] for name, index in indices.items()}
            pinned = self._replace(specialization=capturing)
            try:
                with frontend.captured_arrays.set(current):
                    return method(pinned, append_captured_arrays(arguments, captured))
            except frontend.CapturedArrayError as error:
                index = index_by_id.get(id(error.array))
                if index is None or index in indices.values():
                    raise
                self.specialization.set_captures([*indices.values(), index])

    def call_kernel(self, arguments: Arguments, transform: str | None = None) -> Any:
        """Run the kernel on `arguments`, keyed by parameter name.

        `transform` names the `torch.func` transform that has unwrapped `arguments`, if any.
        """
        specialization = self.specialization
        if transform is None and torch_transforms.is_active(arguments):
            return torch_transforms.call_under_transforms(
                self.call_kernel, self.get_gradients(), arguments
            )
        torch_transforms.reject_tangents(specialization.source.name, arguments)
        with _current_call.set((self, arguments)):
            if not any(map(_is_traced_or_nested, map(type, arguments.values()))):
                return self._run_plan(self._get_plan(arguments), arguments, transform)
            if any(isinstance(x, NestedTensor) for x in arguments.values()):
                return call_on_values(specialization.source, self.call_kernel, arguments)
            if not is_torch_call(arguments):
                return self._run_plan(self._create_plan(arguments), arguments, transform)
            arguments = specialization.ops.normalize_arguments(arguments)
            with _isolate_tracing():
                updated = self.find_updated(convert_to_meta(arguments))
            aliased = self._check_updates(updated, arguments, transform)
            return (
                aliased.call_kernel(arguments)
                if aliased
                else specialization.ops.call_op(self, arguments)
            )

    def precompile_call(self, arguments: Arguments) -> None:
        """Compile for a later call with `arguments`, unless the pinned values have changed."""
        if any(map(is_fake, arguments.values())) or not self.snapshot.has_current_values():
            return
        # If the later call is invalid, it raises the same error itself.
        with contextlib.suppress(CompileError, ValueError):
            self.apply_with_captures(PinnedKernel._prepare_plan, arguments)

    def _prepare_plan(self, arguments: Arguments) -> None:
        with _current_call.set((self, arguments)):
            if is_torch_call(arguments):
                self._get_plan(arguments)
            else:
                self._create_plan(arguments)

    def build_exact(self, arguments: Arguments) -> Executable:
        with _current_call.set((self, arguments)):
            return self.specialization.build_executable(*self._create_specs(arguments))

    def build_exact_later(self, arguments: Arguments) -> Executable:
        """Return `build_exact(arguments)` in a backward pass. Python values may have changed."""
        return self._replace(can_trace=self.snapshot.has_current_values()).build_exact(arguments)

    def find_runner(self, arguments: Arguments) -> Any:
        """Return the runner of an earlier call with `arguments`, for its backward pass."""
        pinned = self._replace(can_trace=self.snapshot.has_current_values())
        with _current_call.set((pinned, arguments)):
            if is_torch_call(arguments):
                return pinned._get_plan(arguments).runner
            return pinned._create_plan(arguments).runner

    def get_gradients(
        self, runner: Any = None, compute: ComputeGradients | None = None
    ) -> Gradients:
        """Return the supplied gradients, or else those derived for one call."""
        specialization = self.specialization
        return specialization.gradients or DerivedGradients(
            specialization.source.name, self, runner, compute
        )

    def compute_gradients(
        self, arguments: Arguments, requested: Sequence[str], cotangents: Sequence[Any]
    ) -> list[Any]:
        """Return the derived gradients called `requested`, from `arguments` and no residuals."""
        types = {name: (arguments[name].shape, arguments[name].dtype) for name in requested}
        return [*self.get_gradients().compute_gradients(types, arguments, cotangents).values()]

    def find_updated(self, arguments: Arguments) -> list[str]:
        """Return the names of the arguments that the kernel updates in place."""
        return [*self.build_exact(arguments).program.updated]

    def get_custom_op(self, arguments: Arguments) -> tuple[Any, tuple[Any, ...]]:
        return self.specialization.ops.get_op_and_operands(self, arguments)

    def _create_specs(self, arguments: Arguments) -> tuple[Target, dict[str, Spec]]:
        source = self.specialization.source
        specs = {name: create_spec(source, name, x) for name, x in arguments.items()}
        return resolve_target(self.specialization.target, list(arguments.values())), specs

    def _get_plan(self, arguments: Arguments) -> _Plan:
        source, plans = self.specialization.source, self.specialization.plans
        try:
            key = tuple([get_dispatch_key(source, name, x) for name, x in arguments.items()])
        except RuntimeError:  # The strided layout of nested tensors has no shape.
            require_packed(**arguments)
            raise
        plan = plans.get(key)
        if plan is None:
            with _isolate_tracing():
                if len(plans) >= MAX_CACHED_PROGRAMS:
                    plans.clear()
                plan = plans[key] = plans.get(key) or self._create_plan(arguments)
        return plan

    def _create_plan(self, arguments: Arguments) -> _Plan:
        target, specs = self._create_specs(arguments)
        build_program = functools.partial(self.specialization.build_executable, target)
        is_torch = is_torch_call(arguments)
        # Buckets cannot see which sizes of a captured array the kernel reads.
        if not (is_torch and self.can_trace) or self.specialization.source.captured_parameters:
            executable = build_program(specs)
            return _Plan(executable, executable, target, is_torch)
        runner = self.specialization.get_buckets(target).plan_call(specs, build_program)
        return _Plan(runner, _copy_runner(runner), target, is_torch)

    def _run_plan(self, plan: _Plan, arguments: Arguments, transform: str | None) -> Any:
        runner = plan.runner if self.can_trace else _copy_runner(plan.initial_runner)
        if isinstance(runner, BucketedCall) and isinstance(runner.current_call, Executable):
            runner = runner.current_call
        if not isinstance(runner, Executable) or plan.target.interpret:
            discard_recording()  # This call may compile or take a lock, so it cannot be replayed.
        self.record_guards()
        program, gradients = runner.program, self.get_gradients(runner)
        call: Callable[..., tuple[Any, ...]]
        if plan.is_torch:
            forward, call = runner.run_on_torch, call_under_torch
            if program.updated:
                if aliased := self._check_updates(program.updated, arguments, transform):
                    return aliased.call_kernel(arguments)
                forward = functools.partial(run_with_updates, forward, program.updated)
        else:
            forward, call = runner.run_on_jax, call_under_transforms
        results = run_exclusively(plan.target, call, forward, gradients, arguments, program.updated)
        return select_returned_results(program, results, plan.is_torch)

    def _check_updates(
        self,
        updated: Sequence[str] | Mapping[str, int],
        arguments: Arguments,
        transform: str | None,
    ) -> PinnedKernel | None:
        """Validate the `updated` arguments. If one is aliased, return the kernel for that case."""
        source = self.specialization.source
        if transform and updated:
            raise NotImplementedError(
                f"{transform} does not support {source.name}, which updates "
                f"`{next(iter(updated))}` in place. Store into a `clone()` and return that."
            )
        find = functools.partial(find_aliases, arguments, updated)
        tensors = [arguments[name] for name in updated]
        if source.aliases or not (aliases := record_overlap_check(find, tensors)):
            return None
        discard_recording()
        for alias, original in aliases:
            pair = arguments[alias], arguments[original]
            if pair[0] is pair[1]:
                continue
            if torch.is_grad_enabled() and (pair[0].requires_grad or pair[1].requires_grad):
                raise ValueError(
                    f"`{original}` is updated in place and shares its memory with `{alias}`, a "
                    "different tensor in the autograd graph. Pass the same tensor twice, or a copy."
                )
            if not isinstance(pair[0], TRACED_TENSORS):
                torch.autograd.graph.increment_version(pair[0])
        return self._replace(specialization=self.specialization.get_aliased(aliases))


def _copy_runner(runner: Any) -> Any:
    return runner if isinstance(runner, Executable) else copy.copy(runner)


@contextlib.contextmanager
def _isolate_tracing() -> Iterator[None]:
    discard_recording()
    with frontend.use_tracing_context(), temporarily_clear_interpreter_stack():
        yield


@functools.cache
def _is_traced_or_nested(kind: type) -> bool:
    """Return whether an argument of type `kind` is traced or nested, and not a plain array."""
    return issubclass(kind, (jax.core.Tracer, NestedTensor, *TRACED_TENSORS))


def _get_source(
    kernel: object, fingerprint: Fingerprint, aliases: Aliases, captured_indices: tuple[int, ...]
) -> frontend.KernelSource:
    """Return the cached source of `kernel`, through which all targets and configs share traces."""
    key = kernel, fingerprint, aliases, captured_indices
    with _source_lock:
        source = _sources.get(key)
        if source is None or source.is_stale:
            source = _sources.put(key, frontend.KernelSource(kernel, aliases, captured_indices))
        return source


@functools.lru_cache(MAX_CACHED_PROGRAMS)
def build_executable(
    source: frontend.KernelSource, specs: tuple[Spec, ...], target: Target, config: Config
) -> Executable:
    """Compile `source` for `specs`, with the static argument values of the current call."""
    pinned, arguments = _current_call.get()
    if not pinned.can_trace:
        raise RuntimeError(
            f"{source.name} must be compiled for new shapes, but a global, a closure variable or "
            "an attribute that it reads has changed since its forward pass or its graph was "
            "traced. Keep the value until the backward pass ends, or pass it as an argument."
        )
    specs = tuple(
        spec.replace_value(arguments[name]) if isinstance(spec, StaticArgument) else spec
        for name, spec in zip(source.signature.parameters, specs, strict=True)
    )
    try:
        program = trace_program(source, specs)
        if not target.gpu:
            return JaxExecutable(program, target, config)
        # Triton and jax-triton may not be installed.
        if target.is_jax_triton:
            from helion_pallas.runtime.jax_triton_executable import JaxTritonExecutable

            return JaxTritonExecutable(program, target, config)
        from helion_pallas.runtime.triton_executable import TritonExecutable

        return TritonExecutable(program, target, config)
    except CompileError as error:
        if not source.aliases:
            raise
        alias, original = source.aliases[0]
        raise ValueError(
            f"`{original}` is updated in place and is the same tensor as `{alias}`. Pass a copy, "
            f"since {source.name} cannot be compiled for one tensor: {error}"
        ) from error
    finally:
        if not pinned.snapshot.has_current_values():
            source.is_stale = True

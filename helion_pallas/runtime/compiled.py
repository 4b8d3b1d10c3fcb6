"""`hp.compile`, and the callable that it returns."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch.compiler import is_dynamo_compiling

from helion_pallas import frontend
from helion_pallas.config import Config
from helion_pallas.runtime import dynamo
from helion_pallas.runtime.arguments import Arguments, get_object_arguments
from helion_pallas.runtime.cache import MAX_CACHED_PROGRAMS, LruCache
from helion_pallas.runtime.call_cache import cache_calls_by_identity
from helion_pallas.runtime.executable import Executable
from helion_pallas.runtime.gradients import Differentiable, Gradients
from helion_pallas.runtime.snapshot import Fingerprint, Snapshot
from helion_pallas.runtime.specialization import PinnedKernel, Specialization
from helion_pallas.runtime.target import validate_target

# Each entry keeps its object arguments alive, and a lambda expression adds one at every call.
_MAX_CACHED_SNAPSHOTS = 128


def compile(kernel: object, target: str = "auto", config: Config | None = None) -> CompiledKernel:
    """Return a callable that runs `kernel`, a `@helion.kernel` or an `hp.differentiable`.

    Each new set of shapes is compiled when it is first seen, except that torch calls which differ
    only in their token counts share a few programs. Programs are shared between calls of
    `compile`, so there is no need to keep the result.
    """
    if is_dynamo_compiling():
        return dynamo.trace_compile(compile, kernel, target, config)
    validate_target(target)
    if config is not None and not isinstance(config, Config):
        raise TypeError(
            f"config must be an hp.Config; got {type(config).__module__}.{type(config).__name__}"
        )
    return _get_compiled_kernel(kernel, target, config)


class CompiledKernel:
    """The callable that `hp.compile` returns.

    It returns torch tensors for torch arguments, and JAX arrays for JAX arguments.
    """

    def __init__(self, kernel: object, target: str, config: Config | None) -> None:
        has_derived_gradients = not isinstance(kernel, Differentiable)
        if not isinstance(kernel, Differentiable):
            kernel = Differentiable(kernel, {}, ())
        source = frontend.KernelSource(kernel.forward)
        self._kernel, self._function = kernel.forward, source.function
        self._target, self._config = target, config or Config()
        self._backward = {
            k: _get_compiled_kernel(b, target, config) for k, b in kernel.backward.items()
        }
        self._gradients: Gradients | None = None
        if not has_derived_gradients:
            self._gradients = Gradients(source.name, self._backward, kernel.results)
        self.parameters: Sequence[str] = list(source.signature.parameters)
        self._specializations = LruCache[Fingerprint, Specialization]()
        self._without_objects: PinnedKernel | None = None
        self._by_object_ids = LruCache[Hashable, PinnedKernel](_MAX_CACHED_SNAPSHOTS)
        self._call_cached = cache_calls_by_identity(self._call_kernel)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return dynamo.trace_call(dynamo.create_handle(self), *args, **kwargs)
        return self._call_cached(*args, **kwargs)

    def _call_kernel(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = self._bind_arguments(args, kwargs)
        return self.pin_values(arguments).apply_with_captures(PinnedKernel.call_kernel, arguments)

    def custom_op(self, *args: Any, **kwargs: Any) -> tuple[Any, tuple[Any, ...]]:
        """Return the custom op for this call under `torch.compile`, and its operands."""
        arguments = self._bind_arguments(args, kwargs)
        return self.pin_values(arguments).apply_with_captures(PinnedKernel.get_custom_op, arguments)

    def source(self, *args: Any, **kwargs: Any) -> str:
        """Return the source of the generated module, which runs without this package.

        Only the shapes and dtypes of array arguments are needed.
        """
        return self._build_exact(self._bind_arguments(args, kwargs)).source

    def ir(self, *args: Any, **kwargs: Any) -> str:
        """Return the text of the IR for these arguments, after the shared passes."""
        return self._build_exact(self._bind_arguments(args, kwargs)).format_ir()

    def _build_exact(self, arguments: Arguments) -> Executable:
        return self.pin_values(arguments).apply_with_captures(PinnedKernel.build_exact, arguments)

    def pin_values(self, arguments: Arguments) -> PinnedKernel:
        """Return the kernel for the current values of its globals and object arguments."""
        if not (objects := get_object_arguments(arguments)):
            return self._pin_function()
        key = (*objects, *map(id, objects.values()))
        pinned = self._by_object_ids.get(key)
        if pinned is None or not pinned.is_current():
            parent = self._pin_function().snapshot
            pinned = self._pin_snapshot(Snapshot(objects.items(), parent))
            # An entry must not keep the arrays of past calls alive.
            if len(pinned.snapshot.get_arrays()) == len(parent.get_arrays()):
                self._by_object_ids.put(key, pinned)
        return pinned

    def take_snapshots(self, objects: Sequence[object]) -> list[Snapshot]:
        """Return a snapshot for each forward and backward kernel, given the arguments `objects`."""
        kernels = (self, *self._backward.values())
        return [Snapshot(objects, kernel._pin_function().snapshot) for kernel in kernels]

    def _pin_function(self) -> PinnedKernel:
        """Return the kernel for the current values of its globals, ignoring object arguments."""
        pinned = self._without_objects
        if pinned is None or not pinned.is_current():
            pinned = self._without_objects = self._pin_snapshot(Snapshot([self._function]))
        return pinned

    def _pin_snapshot(self, snapshot: Snapshot) -> PinnedKernel:
        """Return the cached or new specialization for `snapshot`, paired with `snapshot`."""
        fingerprint = snapshot.fingerprint
        specialization = self._specializations.get(fingerprint)
        if specialization is None or specialization.source.is_stale:
            specialization = Specialization(
                self._kernel, fingerprint, self._target, self._config, self._gradients
            )
            self._specializations.put(fingerprint, specialization)
        return PinnedKernel(specialization, snapshot)

    def _bind_arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        if not kwargs and len(args) == len(self.parameters):
            return dict(zip(self.parameters, args, strict=True))
        bound = self._pin_function().specialization.source.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments


_get_compiled_kernel = functools.lru_cache(MAX_CACHED_PROGRAMS)(CompiledKernel)

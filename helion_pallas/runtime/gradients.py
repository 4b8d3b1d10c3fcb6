"""Pair a forward kernel with its backward kernels, for both `jax.grad` and torch autograd."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Protocol, cast

import jax
import jax.numpy as jnp
import torch
from jax.custom_derivatives import SymbolicZero

from helion_pallas.frontend import KernelSource, flatten_results
from helion_pallas.runtime.arguments import Arguments, copy_numpy_arrays, get_tracers
from helion_pallas.runtime.call_cache import cache_calls_by_identity
from helion_pallas.runtime.in_place import RecordUpdate, require_recordable_update
from helion_pallas.runtime.recording import get_recording, record_call


@dataclass(frozen=True, eq=False)
class Differentiable:
    forward: object
    backward: Mapping[tuple[str, ...], object]
    results: tuple[str, ...]


def differentiable(
    forward: object,
    backward: Mapping[str | tuple[str, ...], object],
    results: Sequence[str] = ("out",),
) -> Differentiable:
    """Return a kernel with gradients, to pass to `hp.compile`.

    Args:
        forward: A Helion kernel.
        backward: Maps parameters of `forward` to the Helion kernel that returns their gradients,
            in that order. Only the kernels whose gradients are requested run.
        results: Names for what `forward` returns.

    A backward kernel gets its arguments by name. It can ask for any parameter of `forward`, for a
    result such as `out`, and for that result's gradient, `grad_out`. A parameter that `forward`
    updates in place has its value from before the update.
    """
    source = KernelSource(forward)
    parameters = list(source.signature.parameters)
    available = [*parameters, *results, *(f"grad_{name}" for name in results)]
    if len(set(available)) < len(available):
        raise ValueError(f"results {list(results)} clash with the parameters of {source.name}")
    kernels = {(k,) if isinstance(k, str) else tuple(k): kernel for k, kernel in backward.items()}
    for names, kernel in kernels.items():
        if unknown := [name for name in names if name not in parameters]:
            raise ValueError(f"`{unknown[0]}` is not a parameter of {source.name}")
        backward_source = KernelSource(kernel)
        backward_parameters = backward_source.signature.parameters
        if unknown := [name for name in backward_parameters if name not in available]:
            raise ValueError(
                f"{backward_source.name} takes `{unknown[0]}`, which is none of: "
                f"{', '.join(available)}"
            )
    return Differentiable(forward, kernels, tuple(results))


class BackwardKernel(Protocol):
    @property
    def parameters(self) -> Sequence[str]: ...

    def __call__(self, /, **arguments: Any) -> Any: ...

    def pin_values(self, arguments: Arguments) -> PinnedBackwardKernel:
        """Return the kernel specialized to the current values of its globals and closures."""


class PinnedBackwardKernel(BackwardKernel, Protocol):
    def precompile_call(self, arguments: Arguments) -> None:
        """Compile for `arguments` now, as the pinned values may change before the backward pass."""

    def record_guards(self) -> None:
        """Add guards on the pinned Python values to the replay that is being recorded."""


class Gradients:
    """The compiled backward kernels of the kernel called `name`. There may be none."""

    accepts_missing_cotangents = False
    """Whether the cotangent of an unused result may be None, and need not be zeros."""

    def __init__(
        self, name: str, kernels: Mapping[tuple[str, ...], BackwardKernel], results: tuple[str, ...]
    ) -> None:
        self.name, self.kernels, self.results = name, kernels, results

    def extend_forward(self, forward: Forward, requested: Sequence[str], is_torch: bool) -> Forward:
        """Return `forward`, extended to return extra residuals for the `requested` gradients."""
        return forward

    def split_results(self, outputs: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Split the `outputs` of an extended forward into the results and the extra residuals."""
        return tuple(outputs), {}

    @functools.cached_property
    def supported_gradients(self) -> frozenset[str]:
        return frozenset(name for names in self.kernels for name in names)

    @functools.cached_property
    def residual_names(self) -> frozenset[str]:
        """The names of the forward arguments and results that the backward kernels read."""
        return frozenset(name for kernel in self.kernels.values() for name in kernel.parameters)

    def format_missing_gradient(self, name: str) -> str:
        return (
            f"{self.name} has no gradient for `{name}`. Give it a backward kernel with "
            "hp.differentiable, or stop the gradient."
        )

    def get_residuals(self, arguments: Arguments, results: Sequence[Any]) -> dict[str, Any]:
        if self.kernels and len(results) != len(self.results):
            raise ValueError(
                f"{self.name} returns {len(results)} tensors, but results={self.results}"
            )
        values = {**arguments, **dict(zip(self.results, results, strict=False))}
        return {name: x for name, x in values.items() if name in self.residual_names}

    def pin_values(self, arguments: Arguments, requested: Collection[str]) -> Gradients:
        """Return the kernels for the `requested` gradients, pinned to the current Python values."""
        kernels = {
            names: kernel.pin_values({x: arguments[x] for x in kernel.parameters if x in arguments})
            for names, kernel in self._select_kernels(requested).items()
        }
        return Gradients(self.name, kernels, self.results)

    def record_guards(self) -> None:
        """Add guards on the values that `pin_values` pinned to the replay being recorded."""
        for kernel in self.kernels.values():
            cast(PinnedBackwardKernel, kernel).record_guards()

    def precompile_call(
        self, requested: Collection[str], residuals: Arguments, results: Sequence[Any]
    ) -> None:
        for kernel in self._select_kernels(requested).values():
            values = self._add_cotangents(residuals, results)  # Only shapes and dtypes matter.
            arguments = {name: values[name] for name in kernel.parameters}
            kernel.pin_values(arguments).precompile_call(arguments)

    def compute_gradients(
        self, requested: Mapping[str, ArrayType], residuals: Arguments, cotangents: Sequence[Any]
    ) -> dict[str, Any]:
        """Run the backward kernels, and return the gradient of each argument in `requested`.

        `requested` maps the name of each such argument to its shape and dtype.
        """
        for name in requested:
            if name not in self.supported_gradients:
                raise NotImplementedError(self.format_missing_gradient(name))
        gradients: dict[str, Any] = {}
        for names, kernel in self._select_kernels(requested).items():
            values = self._add_cotangents(residuals, cotangents)
            returned = flatten_results(kernel(**{name: values[name] for name in kernel.parameters}))
            actual = dict(zip(names, map(_get_array_type, returned), strict=False))
            has_wrong_type = any(requested.get(name, x) != x for name, x in actual.items())
            if len(returned) != len(names) or has_wrong_type:
                raise ValueError(f"the gradients of {names} must have their shapes and dtypes")
            gradients |= zip(names, returned, strict=True)
        return {name: gradients[name] for name in requested}

    def _select_kernels(self, requested: Collection[str]) -> dict[tuple[str, ...], BackwardKernel]:
        return {
            names: kernel
            for names, kernel in self.kernels.items()
            if any(name in requested for name in names)
        }

    def _add_cotangents(self, residuals: Arguments, cotangents: Sequence[Any]) -> dict[str, Any]:
        pairs = zip(self.results, cotangents, strict=True)
        return {**residuals, **{f"grad_{name}": cotangent for name, cotangent in pairs}}


type ArrayType = tuple[tuple[int, ...], Any]
type Forward = Callable[[Arguments], tuple[Any, ...]]


def _get_array_type(array: Any) -> ArrayType:
    return tuple(array.shape), array.dtype


def call_under_jax(
    forward: Forward,
    call: Callable[[Forward, Arguments], tuple[Any, ...]],
    gradients: Gradients,
    arguments: Arguments,
    updated: Collection[str],
) -> tuple[Any, ...]:
    """Return `call(forward, arguments)`, with `gradients` as its custom VJP."""
    traced = get_tracers(arguments)
    untraced = {name: x for name, x in arguments.items() if name not in traced}
    types = {name: _get_array_type(x) for name, x in traced.items()}
    pinned = gradients.pin_values(arguments, traced)

    def run_forward(arrays: dict[str, Any]) -> tuple[Any, ...]:
        return call(forward, untraced | arrays)

    def run_and_save(primals: dict[str, Any]) -> tuple[Any, Any]:
        arrays = {name: primal.value for name, primal in primals.items()}
        # As the keys of a dict, the names reach the backward pass without being traced.
        requested = {
            name: None
            for name, primal in primals.items()
            if primal.perturbed and jnp.issubdtype(arrays[name].dtype, jnp.floating)
        }
        # Updated arrays are donated, so the backward pass reads copies.
        copied_names = [name for name in updated if name in pinned.residual_names]
        copies = {name: jnp.copy((untraced | arrays)[name]) for name in copied_names}
        extended = pinned.extend_forward(forward, [*requested], is_torch=False)
        results, extra_residuals = pinned.split_results(call(extended, untraced | arrays))
        residuals = pinned.get_residuals(arrays | copies | extra_residuals, results)
        pinned.precompile_call(requested, untraced | residuals, results)
        return results, (requested, residuals)

    def run_backward(saved: Any, cotangents: Sequence[Any]) -> tuple[Any]:
        names, residuals = saved
        dense = [*cotangents]
        for index, cotangent in enumerate(cotangents):
            if isinstance(cotangent, SymbolicZero):
                is_omitted = pinned.accepts_missing_cotangents
                dense[index] = None if is_omitted else jnp.zeros(cotangent.shape, cotangent.dtype)
        requested = {name: types[name] for name in names}
        return (
            dict.fromkeys(types) | pinned.compute_gradients(requested, untraced | residuals, dense),
        )

    function = jax.custom_vjp(run_forward)
    function.defvjp(run_and_save, run_backward, symbolic_zeros=True)
    return function(traced)


def call_under_torch(
    forward: Forward,
    gradients: Gradients,
    arguments: Arguments,
    updated: Mapping[str, int] = MappingProxyType({}),
) -> tuple[Any, ...]:
    """Call `forward` on `arguments`, and register `gradients` with autograd if it is needed.

    `updated` maps each argument that `forward` updates in place to its result index.
    """
    if not (
        torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in arguments.values())
    ):
        return forward(arguments)
    requested = [name for name, x in arguments.items() if getattr(x, "requires_grad", False)]
    call = _AutogradCall(gradients.extend_forward(forward, requested, True), gradients, updated)
    results = record_call(call.apply_function, arguments)
    if get_recording():
        assert call.backward
        call.backward.prepare_replays()
    return results


@dataclass(eq=False)
class _AutogradCall:
    """A forward call that autograd records. All replays of the call share its `backward`."""

    forward: Forward
    gradients: Gradients
    updated: Mapping[str, int]
    backward: _Backward | None = None

    def apply_function(self, arguments: Arguments) -> tuple[Any, ...]:
        inputs = dict(arguments)
        for name in self.updated:
            if arguments[name].is_floating_point():
                require_recordable_update(name, arguments[name])
            if name in self.gradients.residual_names:
                inputs[name] = arguments[name].clone()
        outputs = [*_KernelFunction.apply(self, arguments, *inputs.values())]
        for name, index in self.updated.items():
            if outputs[index].requires_grad:
                RecordUpdate.apply(arguments[name], outputs[index])
            outputs[index] = arguments[name]
        return tuple(outputs)

    def run_forward(self, arguments: Arguments) -> list[Any]:
        results, gradients = [*self.forward(arguments)], self.gradients
        for index in self.updated.values():
            # `RecordUpdate` increments the version counter, which would invalidate a saved alias.
            is_saved = not gradients.residual_names.isdisjoint(gradients.results[index : index + 1])
            results[index] = results[index].clone() if is_saved else results[index].detach()
        return results


class _KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _AutogradCall, arguments: Arguments, *inputs: Any) -> Any:
        """Run `call` on `arguments`, save the residuals in `ctx`, and return the results.

        `inputs` has the values of `arguments`, with a copy of each updated one that is a residual.
        """
        results, extra_residuals = call.gradients.split_results(call.run_forward(arguments))
        ctx.input_names = tuple(arguments)
        values = dict(zip(arguments, inputs, strict=True)) | extra_residuals
        call.backward = call.backward or _Backward(call.gradients, values, results)
        call.backward.save_tensors(ctx, values, results)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        needs_gradient = ctx.needs_input_grad[2:]
        gradients = compute_input_gradients(ctx, ctx.input_names, needs_gradient, cotangents)
        return None, None, *gradients


class _Backward:
    """Everything that the backward pass of a call needs, except the saved tensors."""

    def __init__(self, gradients: Gradients, arguments: Arguments, results: Sequence[Any]) -> None:
        inputs = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        requested = [name for name, x in inputs.items() if x.requires_grad]
        self._input_types = {name: (_get_array_type(x), x.device) for name, x in inputs.items()}
        self.gradients = gradients.pin_values(arguments, requested)
        residuals = self.gradients.get_residuals(arguments, results)
        others = {name: x for name, x in residuals.items() if not isinstance(x, torch.Tensor)}
        self._saved_names = [name for name in residuals if name not in others]
        # A NumPy array has no version counter, and the caller may overwrite it.
        self._other_residuals = copy_numpy_arrays(others)
        self.gradients.precompile_call(requested, residuals, results)
        self._compute_cached: Callable[..., Any] | None = None

    def prepare_replays(self) -> None:
        """Guard the forward replay on the backward kernels' values, and cache backward calls."""
        self.gradients.record_guards()
        self._compute_cached = cache_calls_by_identity(self._compute_gradients)

    def save_tensors(self, ctx: Any, arguments: Arguments, results: Sequence[Any]) -> None:
        ctx.backward_pass = self
        ctx.set_materialize_grads(not self.gradients.accepts_missing_cotangents)
        residuals = self.gradients.get_residuals(arguments, results)
        ctx.save_for_backward(*map(residuals.get, self._saved_names))

    def compute_gradients(self, ctx: Any, requested: Sequence[str], cotangents: Any) -> Any:
        """Return the gradient of each of `requested`, by name."""
        if missing := [x for x in requested if x not in self.gradients.supported_gradients]:
            return {name: self._raise_when_run(name, cotangents) for name in missing}
        compute = self._compute_cached or self._compute_gradients
        return compute(tuple(requested), ctx.saved_tensors, tuple(cotangents))

    def _compute_gradients(
        self, requested: Sequence[str], saved: Sequence[torch.Tensor], cotangents: Sequence[Any]
    ) -> Any:
        residuals = self._other_residuals | dict(zip(self._saved_names, saved, strict=True))
        types = {name: self._input_types[name][0] for name in requested}
        return self.gradients.compute_gradients(types, residuals, cotangents)

    def _raise_when_run(self, name: str, cotangents: Sequence[Any]) -> torch.Tensor:
        array_type, device = self._input_types[name]
        message = self.gradients.format_missing_gradient(name)
        return _raise_missing_gradient([*cotangents], *array_type, device, message)


def save_for_backward(
    ctx: Any, gradients: Gradients, arguments: Arguments, results: Sequence[Any]
) -> None:
    """Store in torch's `ctx` what `compute_input_gradients` needs."""
    _Backward(gradients, arguments, results).save_tensors(ctx, arguments, results)


def compute_input_gradients(
    ctx: Any, names: Sequence[str], needs_gradient: Sequence[bool], cotangents: Sequence[Any]
) -> tuple[Any, ...]:
    """Return the gradient of each of `names`, or None where `needs_gradient` is false."""
    requested = [*itertools.compress(names, needs_gradient)]
    return tuple(map(ctx.backward_pass.compute_gradients(ctx, requested, cotangents).get, names))


@torch.library.custom_op("helion_pallas::no_gradient", mutates_args=())
def _raise_missing_gradient(
    cotangents: list[torch.Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    message: str,
) -> torch.Tensor:
    """Raise `message` at run time, as `torch.compile` traces backward passes that may not run."""
    raise NotImplementedError(message)


@_raise_missing_gradient.register_fake
def _create_fake_gradient(
    _: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device, __: str
) -> Any:
    return torch.empty(shape, dtype=dtype, device=device)

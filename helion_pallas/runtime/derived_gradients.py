"""The gradients of a kernel without backward kernels, for both torch autograd and `jax.grad`.

A forward call that can run the derived forward keeps its residuals. Otherwise, as under
`torch.compile`, the backward recomputes them from the arguments.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from helion_pallas.runtime import jax_transforms, torch_transforms
from helion_pallas.runtime.arguments import Arguments, is_torch_call
from helion_pallas.runtime.buckets import BucketedCall
from helion_pallas.runtime.derivatives import get_derivative
from helion_pallas.runtime.executable import Executable, run_exclusively
from helion_pallas.runtime.gradients import ArrayType, Forward, Gradients, call_under_torch
from helion_pallas.runtime.padding import PaddedCall
from helion_pallas.runtime.runtime_sizes import bind_derived_sizes

_RESIDUAL_PREFIX = "residual "  # No parameter has a space in its name.

type Runner = Executable | BucketedCall
type ComputeGradients = Callable[[Arguments, Sequence[str], Sequence[Any]], Sequence[Any]]
"""Maps the forward's arguments, the requested names and the cotangents to the gradients."""


class Primal(Protocol):
    """A kernel whose globals are pinned to their values in a forward call."""

    @property
    def parameters(self) -> Sequence[str]: ...

    def find_runner(self, arguments: Arguments) -> Runner: ...

    def build_exact_later(self, arguments: Arguments) -> Executable: ...


class DerivedGradients(Gradients):
    """The derived gradients of one call of `primal`, the kernel called `name`."""

    accepts_missing_cotangents = True

    def __init__(
        self,
        name: str,
        primal: Primal,
        runner: Runner | None = None,
        compute: ComputeGradients | None = None,
    ) -> None:
        """Create the gradients of one call.

        `runner` is what ran the forward, if that is known. `compute`, if given, is called in place
        of the derived backward.
        """
        super().__init__(name, {}, ())
        self._primal, self._runner, self._compute = primal, runner, compute
        self._call: Executable | PaddedCall | None = None
        self._forward_requested: Sequence[str] = ()

    @functools.cached_property
    def supported_gradients(self) -> frozenset[str]:
        return frozenset(self._primal.parameters)

    @functools.cached_property
    def residual_names(self) -> frozenset[str]:
        return self.supported_gradients

    def pin_values(self, arguments: Arguments, requested: Collection[str]) -> Gradients:
        return self

    def precompile_call(
        self, requested: Collection[str], residuals: Arguments, results: Sequence[Any]
    ) -> None:
        """Do nothing, since the backward is derived from the program and reads no Python value."""

    def extend_forward(self, forward: Forward, requested: Sequence[str], is_torch: bool) -> Forward:
        runner = self._runner
        if runner is None or runner.program.updated or not requested:
            return forward
        if is_torch:  # The residuals cover all of `requested`, even if a backward pass needs fewer.
            self._forward_requested = requested

        def run_exact(executable: Executable, arguments: Arguments) -> tuple[Any, ...]:
            derivative = get_derivative(executable, requested)
            saving = derivative.forward and bind_derived_sizes(
                derivative.forward, executable, derivative
            )
            if derivative.forward and not saving:
                return run_exact(self._primal.build_exact_later(arguments), arguments)
            self._call, saving = executable, saving or executable
            return saving.run_on_torch(arguments) if is_torch else saving.run_on_jax(arguments)

        def run_padded(call: PaddedCall, arguments: Arguments) -> tuple[Any, ...] | None:
            self._call, saving = call, get_derivative(call.executable, requested).forward
            return (call.extend_results(saving) if saving else call).try_run(arguments)

        if isinstance(runner, Executable):
            return functools.partial(run_exact, runner)
        return functools.partial(runner.dispatch_call, run_padded, run_exact)

    def split_results(self, outputs: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        count = len(self._runner.program.results if self._runner else outputs)
        residuals = {f"{_RESIDUAL_PREFIX}{i:04}": x for i, x in enumerate(outputs[count:])}
        return tuple(outputs[:count]), residuals

    def get_residuals(self, arguments: Arguments, results: Sequence[Any]) -> dict[str, Any]:
        return dict(arguments)

    def compute_gradients(
        self, requested: Mapping[str, ArrayType], residuals: Arguments, cotangents: Sequence[Any]
    ) -> dict[str, Any]:
        names = [*(self._forward_requested or requested)]
        if self._compute is not None:
            return dict(zip(names, self._compute(residuals, names, cotangents), strict=True))
        cotangents_by_name = {f"cotangent {i}": x for i, x in enumerate(cotangents)}
        values = {**residuals, **cotangents_by_name}
        is_torch = is_torch_call(values)

        def run_backward(values: Arguments) -> tuple[Any, ...]:
            arguments = {name: values[name] for name in self._primal.parameters}
            saved = [
                values[name] for name in sorted(residuals) if name.startswith(_RESIDUAL_PREFIX)
            ]
            given = [values[name] for name in cotangents_by_name]
            gradients = self._run_backward(arguments, names, saved, given, is_torch)
            pairs = zip(gradients, (arguments[name] for name in names), strict=True)
            return tuple(x.to(like) if is_torch else x.astype(like.dtype) for x, like in pairs)

        # The backward is not differentiable. With `no_gradients`, a request for its gradient raises
        # an error.
        no_gradients = Gradients(f"The derived backward of {self.name}", {}, ())
        if not is_torch:
            gradients = jax_transforms.call_under_transforms(run_backward, no_gradients, values, ())
        elif torch_transforms.is_active(values):
            gradients = torch_transforms.call_under_transforms(
                lambda unwrapped, _: run_backward(unwrapped), no_gradients, values
            )
        else:
            gradients = call_under_torch(run_backward, no_gradients, values)
        return {name: x for name, x in zip(names, gradients, strict=True) if name in requested}

    def _run_backward(
        self,
        arguments: Arguments,
        requested: Sequence[str],
        residuals: Sequence[Any],
        cotangents: Sequence[Any],
        is_torch: bool,
    ) -> Sequence[Any]:
        """Return the `requested` gradients, on the program that ran the forward if possible."""
        call = self._call or self._runner or self._primal.find_runner(arguments)
        call = call.current_call if isinstance(call, BucketedCall) else call
        step = _BackwardStep(arguments, requested, residuals, cotangents, is_torch)
        gradients = step.run_padded(call) if isinstance(call, PaddedCall) else step.run_exact(call)
        if gradients is None:
            gradients = step._replace(residuals=()).run_exact(
                self._primal.build_exact_later(arguments)
            )
        assert gradients is not None
        return gradients


class _BackwardStep(NamedTuple):
    """The inputs of one backward pass, with methods that return its gradients.

    A method returns None if a bucket's program cannot run the pass.
    """

    arguments: Arguments
    requested: Sequence[str]
    residuals: Sequence[Any]
    cotangents: Sequence[Any]
    is_torch: bool

    def _prepare_call(self, primal: Executable) -> tuple[Executable, Arguments]:
        derivative = get_derivative(primal, self.requested)
        backward = derivative.get_backward(self.cotangents, bool(self.residuals))
        return backward, derivative.bind_backward_arguments(
            backward, self.arguments, self.residuals, self.cotangents
        )

    def run_exact(self, primal: Executable) -> Sequence[Any] | None:
        backward, values = self._prepare_call(primal)
        bound = bind_derived_sizes(backward, primal, get_derivative(primal, self.requested))
        if bound is None:
            return None
        run = bound.run_on_torch if self.is_torch else bound.run_on_jax
        return run_exclusively(primal.target, run, values)

    def run_padded(self, call: PaddedCall) -> Sequence[torch.Tensor] | None:
        backward, values = self._prepare_call(call.executable)
        run = functools.partial(call.try_run_backward, backward, self.requested)
        return run_exclusively(backward.target, run, values)

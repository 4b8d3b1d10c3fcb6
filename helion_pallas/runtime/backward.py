"""`hp.backward`: the derived backward of a kernel, as a function of its own."""

from collections.abc import Sequence
from typing import Any

import jax
import torch

from helion_pallas.config import Config
from helion_pallas.frontend import KernelSource
from helion_pallas.runtime.arguments import Arguments
from helion_pallas.runtime.compiled import compile
from helion_pallas.runtime.derivatives import get_derivative
from helion_pallas.runtime.executable import Executable
from helion_pallas.runtime.specialization import PinnedKernel


def backward(kernel: object, wrt: str | Sequence[str]) -> Backward:
    """Return the derived backward of the Helion `kernel`, for its parameters called `wrt`.

    Autograd and `jax.grad` derive it themselves. This function is for reading it, and for passing
    it to `hp.explain` or `hp.tune`.
    """
    return Backward(kernel, (wrt,) if isinstance(wrt, str) else tuple(wrt))


class Backward:
    """A callable that maps a kernel's arguments and cotangents to a tuple of gradients.

    It takes all arguments of the kernel by position, then one cotangent or None for each result.
    Its program starts with any forward launches whose results it needs.
    """

    def __init__(self, kernel: object, wrt: tuple[str, ...]) -> None:
        source = KernelSource(kernel)
        self._kernel, self._wrt, self._parameters = kernel, wrt, [*source.signature.parameters]
        if not wrt or len(set(wrt)) < len(wrt) or not set(wrt) <= set(self._parameters):
            raise ValueError(
                f"`wrt` must name distinct parameters of {source.name}, which are "
                f"{', '.join(self._parameters)}; got {list(wrt)}"
            )
        self.__name__ = f"{source.name}_backward"

    def __call__(self, *args: Any, target: str = "auto", config: Config | None = None) -> Any:
        def run_backward(pinned: PinnedKernel, arguments: Arguments) -> tuple[Any, ...]:
            cotangents = args[len(self._parameters) :]
            self._check_call(pinned.build_exact(arguments), arguments, cotangents)
            with torch.no_grad():
                return tuple(pinned.compute_gradients(arguments, self._wrt, cotangents))

        return self._apply_pinned(run_backward, args, target, config)

    def source(self, *args: Any, target: str = "auto", config: Config | None = None) -> str:
        """Return the source of the generated module. Arrays need only shapes and dtypes."""
        return self._build_backward(args, target, config).source

    def ir(self, *args: Any, target: str = "auto", config: Config | None = None) -> str:
        """Return the text of the IR, after the shared passes."""
        return self._build_backward(args, target, config).format_ir()

    def _build_backward(
        self, args: Sequence[Any], target: str, config: Config | None
    ) -> Executable:
        def build_backward(pinned: PinnedKernel, arguments: Arguments) -> Executable:
            primal, cotangents = pinned.build_exact(arguments), args[len(self._parameters) :]
            self._check_call(primal, arguments, cotangents)
            return get_derivative(primal, self._wrt).get_backward(cotangents, has_residuals=False)

        return self._apply_pinned(build_backward, args, target, config)

    def _apply_pinned(
        self, method: Any, args: Sequence[Any], target: str, config: Config | None
    ) -> Any:
        if len(args) <= len(self._parameters):
            raise TypeError(
                f"{self.__name__} takes {', '.join(self._parameters)}, and then a cotangent for "
                f"each result; got {len(args)} arguments"
            )
        arguments = dict(zip(self._parameters, args, strict=False))
        pinned = compile(self._kernel, target, config).pin_values(arguments)
        return pinned.apply_with_captures(method, arguments)

    def _check_call(
        self, primal: Executable, arguments: Arguments, cotangents: Sequence[Any]
    ) -> None:
        program = primal.source_program
        float_names = {argument.name for argument in program.arguments if argument.dtype.is_float}
        for name in self._wrt:
            if name not in float_names or not hasattr(arguments[name], "shape"):
                raise ValueError(
                    f"`{name}` has no gradient, since it is not a floating-point array"
                )
        expected = [list(result.shape) for result in program.results]
        actual = [x if x is None else list(jax.numpy.shape(x)) for x in cotangents]
        pairs = zip(actual, expected, strict=False)
        if len(actual) != len(expected) or any(x not in (None, shape) for x, shape in pairs):
            raise ValueError(f"the cotangents must have the shapes {expected}; got {actual}")
        if not any(isinstance(x, jax.ShapeDtypeStruct) for x in arguments.values()):
            primal.checks.check_arguments(arguments)

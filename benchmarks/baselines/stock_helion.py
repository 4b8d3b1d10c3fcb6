"""Run an example's function with stock Helion substituted for this compiler."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import helion
import triton
import triton.language as tl
from torch._inductor.runtime.triton_compat import libdevice

import helion_pallas as hp
from helion_pallas.runtime.gradients import Differentiable, Gradients, call_under_torch
from helion_pallas.runtime.recording import discard_recording


def patch_libdevice_for_interpreter() -> contextlib.AbstractContextManager[object]:
    """Return a context that replaces libdevice functions, which return None in the interpreter."""
    if not triton.knobs.runtime.interpret:
        return contextlib.nullcontext()
    return mock.patch.multiple(
        libdevice,
        exp=lambda x: tl.exp(x),
        exp2=lambda x: tl.exp2(x),
        erf=lambda x: tl.erf(x),
        log=lambda x: tl.log(x),
        rsqrt=lambda x: tl.rsqrt(x),
        tanh=lambda x: 2 / (1 + tl.exp(-2 * x)) - 1,
    )


class StockKernel:
    """A substitute for the result of `hp.compile`, which runs each kernel on stock Helion.

    Only the autograd integration is ours. `rebuild` creates a Helion kernel with the settings to
    use.
    """

    def __init__(self, kernel: Any, rebuild: Callable[[Any], Any]) -> None:
        if not isinstance(kernel, Differentiable):
            kernel = Differentiable(kernel, {}, ())
        self._kernel = rebuild(kernel.forward)
        backward = {names: StockKernel(x, rebuild) for names, x in kernel.backward.items()}
        self._gradients = Gradients(self._kernel.name, backward, kernel.results)
        self.parameters = list(self._kernel.signature.parameters)

    def pin_values(self, arguments: Any) -> StockKernel:
        return self

    def precompile_call(self, arguments: Any) -> None:
        """Do nothing: stock Helion compiles on the first call."""

    def record_guards(self) -> None:
        """Discard the current recording, since stock Helion does not use our call cache."""
        discard_recording()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.record_guards()

        def run_forward(arguments: Any) -> tuple[Any, ...]:
            with patch_libdevice_for_interpreter():
                returned = self._kernel(*arguments.values())
            return returned if isinstance(returned, tuple) else (returned,)

        arguments = self._kernel.signature.bind(*args, **kwargs).arguments
        results = call_under_torch(run_forward, self._gradients, arguments)
        return results if len(results) > 1 else results[0]


def wrap_with_stock_helion(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """Return `function` with `hp.compile` replaced by `helion.kernel(**settings)`."""

    def rebuild(kernel: Any) -> Any:
        return helion.kernel(kernel.fn, static_shapes=True, **settings)

    @functools.cache
    def compile_kernel(kernel: Any, *_: object) -> StockKernel:
        return StockKernel(kernel, rebuild)

    def call_function(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(hp, "compile", compile_kernel):
            return function(*args, **kwargs)

    return call_function

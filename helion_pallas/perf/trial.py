"""One call of a kernel on one target, whose time is measured or modelled for any config."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import helion
import jax
import torch
from jax.experimental.pallas import tpu as pltpu

from helion_pallas import runtime
from helion_pallas.config import Config
from helion_pallas.perf.benchmark import measure_seconds
from helion_pallas.perf.model import estimate
from helion_pallas.runtime.gradients import Differentiable
from helion_pallas.runtime.target import resolve_target, validate_target


class Trial:
    """The call `function(*args, **kwargs)` on `target`.

    `function` is a Helion kernel, or a function that takes `target` and `config` by keyword.

    Attributes:
        target: The resolved target: `tpu:<chip>`, `triton` or `xla`.
        method: `measured` if the call can run on `target`, and otherwise `modelled`.
    """

    def __init__(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], target: str
    ) -> None:
        validate_target(target)
        leaves = jax.tree.leaves((args, kwargs))
        has_values = not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves)
        resolved = resolve_target(
            "interpret" if target == "auto" and not has_values else target, leaves
        )
        self.chip = chip = resolved.chip
        if chip:
            self.target = f"tpu:{chip.name}"
        else:
            self.target = "triton" if resolved.gpu else "xla"
        if not (chip or has_values):
            raise ValueError(
                f"target {self.target!r} is timed, so pass arrays and not their shapes"
            )
        is_timed = not chip or (has_values and not resolved.interpret and pltpu.is_tpu_device())
        self.method: Literal["measured", "modelled"] = "measured" if is_timed else "modelled"
        self.name, self._call = _to_named_function(function)
        self.arguments = args, kwargs

    def run(self, config: Config, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Return the function's result for `args` and `kwargs`, compiled with `config`."""
        return self._call(*args, **kwargs, target=self.target, config=config)

    def get_seconds(self, config: Config) -> float:
        """Return the time of the call with `config`, measured or modelled as `method` says."""
        run = functools.partial(self.run, config)
        if self.chip and self.method == "modelled":
            return estimate(run, *self.arguments, chip=self.chip.name).seconds
        return measure_seconds(functools.partial(run, *self.arguments))

    def have_equal_results(self, first: Config, second: Config) -> bool:
        """Return whether two configs give the same torch results and updates, up to rounding."""
        pairs = zip(self._run_on_copies(first), self._run_on_copies(second), strict=True)
        return all(itertools.starmap(_are_close, pairs))

    def _run_on_copies(self, config: Config) -> list[torch.Tensor]:
        """Return the tensors that a call on copies of the arguments takes and returns."""
        arguments = jax.tree.map(lambda x: x.clone() if torch.is_tensor(x) else x, self.arguments)
        with torch.random.fork_rng():
            leaves = jax.tree.leaves((self.run(config, *arguments), arguments))
        return [*filter(torch.is_tensor, leaves)]


def _are_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    tolerance = 8 * torch.finfo(expected.dtype).eps
    actual, expected = actual.detach().float(), expected.detach().float()
    magnitude = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * magnitude, equal_nan=True)


def get_helion_kernel(function: Any) -> helion.Kernel | None:
    """Return `function` if it is a Helion kernel, or its forward kernel, or else None."""
    kernel = function.forward if isinstance(function, Differentiable) else function
    return kernel if isinstance(kernel, helion.Kernel) else None


def _to_named_function(function: Any) -> tuple[str, Callable[..., Any]]:
    if (kernel := get_helion_kernel(function)) is None:
        unwrapped = function.func if isinstance(function, functools.partial) else function
        return getattr(unwrapped, "__name__", type(unwrapped).__name__), function

    def call_kernel(*args: Any, target: str, config: Config, **kwargs: Any) -> Any:
        return runtime.compile(function, target, config)(*args, **kwargs)

    return kernel.name, call_kernel

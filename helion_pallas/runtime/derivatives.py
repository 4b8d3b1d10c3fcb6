"""Compile the forward and the backward that automatic differentiation derives from a program."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from helion_pallas.runtime.arguments import Arguments
from helion_pallas.runtime.executable import Executable
from helion_pallas.runtime.target import Target
from helion_pallas.transforms.autodiff import Differentiation, TargetOptions


class Derivative:
    """The executables that differentiate `primal` in its arguments called `requested`."""

    def __init__(self, primal: Executable, requested: tuple[str, ...]) -> None:
        self._primal, self._requested = primal, requested
        self._backwards: dict[tuple[tuple[int, ...], bool], Executable] = {}

    @functools.cached_property
    def differentiation(self) -> Differentiation:
        primal = self._primal
        return Differentiation(primal.source_program, self._requested, get_options(primal.target))

    @functools.cached_property
    def forward(self) -> Executable | None:
        """The executable that also returns the residuals, or None if there are none."""
        try:
            program = self.differentiation.build_forward()
            if program is self._primal.source_program:
                return None
            return self._primal.compile_program(program, is_checked=True)
        except Exception:
            # The forward pass must run even if differentiation fails. A backward pass raises the
            # same exception again.
            return None

    def get_backward(self, cotangents: Sequence[Any], has_residuals: bool) -> Executable:
        """Return the backward for `cotangents`, one for each result, of which some may be None."""
        results = self._primal.source_program.results
        indices = tuple(
            index
            for index, (result, cotangent) in enumerate(zip(results, cotangents, strict=True))
            if cotangent is not None and result.dtype.is_float
        )
        if (indices, has_residuals) not in self._backwards:
            program = self.differentiation.build_backward(indices, has_residuals)
            self._backwards[indices, has_residuals] = self._primal.compile_program(program)
        return self._backwards[indices, has_residuals]

    def bind_backward_arguments(
        self,
        backward: Executable,
        arguments: Arguments,
        residuals: Sequence[Any],
        cotangents: Sequence[Any],
    ) -> Mapping[str, Any]:
        """Return the arguments of `backward` by name. `arguments` are those of the forward."""
        program = self._primal.source_program
        pairs = zip(program.results, cotangents, strict=True)
        values = [
            *(arguments[argument.name] for argument in program.arguments),
            *residuals,
            *(x for result, x in pairs if x is not None and result.dtype.is_float),
        ]
        names = (argument.name for argument in backward.source_program.arguments)
        return dict(zip(names, values, strict=True))


def get_options(target: Target) -> TargetOptions:
    """Return the differentiation options for `target`.

    `fuses_loops` is always false: accumulating in memory has not been found faster on any target.
    """
    return TargetOptions(is_parallel=bool(target.gpu), fuses_loops=False)


def get_derivative(primal: Executable, requested: Sequence[str]) -> Derivative:
    """Return the cached derivative of `primal` in its arguments called `requested`."""
    key = tuple(requested)
    return primal.derivatives.get(key) or primal.derivatives.setdefault(
        key, Derivative(primal, key)
    )

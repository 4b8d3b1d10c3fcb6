"""Arrays that a kernel accesses through a global, a closure or a container.

Each one whose contents a trace reads becomes an extra parameter of the program. The trace finds
them one at a time: it raises `CapturedArrayError`, and the runtime retries with that parameter.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import jax
import torch
from torch.overrides import TorchFunctionMode

from helion_pallas.errors import CompileError
from helion_pallas.frontend.source import KernelSource
from helion_pallas.torch_internals import tree_map, unset_fake_temporarily

captured_arrays = ContextVar[Mapping[str, object]]("captured_arrays")
"""The current array for each of `KernelSource.captured_parameters`."""


class CapturedArrayError(CompileError):
    """The trace read `array`, which is not yet a parameter of the program."""

    array: object


class CaptureSubstitution(TorchFunctionMode):
    """Replaces each captured array with the host argument of its parameter."""

    def __init__(self, source: KernelSource, host_arguments: Mapping[str, Any]) -> None:
        super().__init__()
        originals = dict(source.aliases)
        self._replacements = {
            id(captured_arrays.get()[name]): host_arguments[originals.get(name, name)]
            for name in source.captured_parameters
        }

    def substitute_array(self, value: Any) -> Any:
        """Return the host argument for `value` if it is a captured array, else `value`."""
        return self._replacements.get(id(value), value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(self.substitute_array, (args, kwargs))
        return func(*args, **(kwargs or {}))


def convert_array_to_meta(value: Any) -> Any:
    """Return a meta tensor like `value` if it is a torch or JAX array with data, else `value`."""
    if isinstance(value, jax.Array):
        dtype = getattr(torch, value.dtype.name)
    elif isinstance(value, torch.Tensor) and not value.is_meta:
        dtype = value.dtype
    else:
        return value
    with unset_fake_temporarily():
        return torch.empty(value.shape, dtype=dtype, device="meta")

"""Tensors without data: the fake tensors that torch traces with, and meta tensors for host code."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from helion_pallas.torch_internals import FakeTensor, FunctionalTensor

TRACED_TENSORS = (FakeTensor, FunctionalTensor)


def convert_to_meta(arguments: Mapping[str, Any], keep_symbols: bool = False) -> dict[str, Any]:
    """Return `arguments` with each array as a meta tensor.

    A symbolic size becomes its value in this call, unless `keep_symbols` is true.
    """

    def convert_argument(x: Any) -> Any:
        if isinstance(x, torch.Tensor | np.ndarray):
            shape = x.shape if keep_symbols else [*map(optimization_hint, x.shape)]
            dtype = x.dtype if isinstance(x, torch.Tensor) else getattr(torch, x.dtype.name)
            return torch.empty(shape, dtype=dtype, device="meta")
        # Only device loops read symbolic scalars, so their values do not matter.
        return {torch.SymInt: 1, torch.SymFloat: 1.0}.get(type(x), x)

    return {name: convert_argument(x) for name, x in arguments.items()}


def pack_results(results: Any, returned: Any) -> Any:
    """Return `results` in the structure of `returned`, inverting `frontend.flatten_results`."""
    remaining = iter(results)
    if not isinstance(returned, tuple | list):
        return next(remaining, None)
    return tuple(None if item is None else next(remaining) for item in returned)

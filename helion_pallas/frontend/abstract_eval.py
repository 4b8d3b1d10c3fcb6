"""Infer a kernel's output shapes and dtypes from its host code. Sizes may be symbolic."""

import functools
from collections.abc import Mapping
from typing import Any

import helion.language as hl
import torch

from helion_pallas.frontend.host import Recorder
from helion_pallas.frontend.host_function import build_host_function
from helion_pallas.frontend.source import KernelSource


class _ShapeOnlyRecorder(Recorder):
    """Ignores device loops. It is never entered as a dispatch mode, so it records nothing."""

    def get_loop_ranges(self, *_: Any, **__: Any) -> None:
        pass

    def record_launch(self, _: Any) -> None:
        pass


@functools.lru_cache
def _build_shape_function(source: KernelSource) -> Any:
    return build_host_function(source, _ShapeOnlyRecorder(source, {}))


def infer_output_shapes(source: KernelSource, arguments: Mapping[str, Any]) -> Any:
    """Run the host code on `arguments`, whose tensors are on the meta device.

    Returns the kernel's return value, with a meta tensor for each output.
    """
    unwrapped = {
        name: x.value if isinstance(x, hl.constexpr) else x for name, x in arguments.items()
    }
    with torch.device("meta"):
        return _build_shape_function(source)(**unwrapped)

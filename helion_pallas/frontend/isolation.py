"""Isolate this package's traces from torch's tracers, other threads and other users of Helion.

Helion is patched only while one of this package's traces runs. The patches are visible to every
thread, so each one keeps Helion's behavior outside the thread that is tracing.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from helion._compiler import device_ir
from helion._compiler._dynamo.variables import HelionKernelVariable
from helion._compiler.compile_environment import CompileEnvironment
from helion.language import random_ops

from helion_pallas.frontend.captures import convert_array_to_meta
from helion_pallas.frontend.philox import trace_philox
from helion_pallas.torch_internals import compile_lock, disable_current_modes, tracing

BACKEND_NAME = "helion_pallas"


@contextlib.contextmanager
def use_tracing_context() -> Iterator[None]:
    """Hold the compile lock, and suspend torch's active tracing context and dispatch modes."""
    # Reuse torch.compile's lock, which Helion takes, since a second lock could deadlock with it. In
    # inference mode, torch would not decompose operations such as `pad`.
    with compile_lock, tracing(None), disable_current_modes(), torch.inference_mode(False):
        yield


@contextlib.contextmanager
def patch_helion() -> Iterator[None]:
    """Adapt Helion's tracer to the backend `BACKEND_NAME`, and restore it on exit."""
    with compile_lock, contextlib.ExitStack() as patches:
        # Helion's trace replaces `torch.matmul` in all threads with one that rejects most ranks.
        for name in ("torch_matmul_replacement", "tensor_matmul_replacement"):
            matmul = _build_dispatcher(getattr(device_ir, name), torch.matmul)
            patches.enter_context(mock.patch.object(device_ir, name, matmul))

        philox = _build_dispatcher(trace_philox, random_ops._philox_uint32x4)
        patches.enter_context(mock.patch.object(random_ops, "_philox_uint32x4", philox))

        original_to_fake = CompileEnvironment.to_fake

        def convert_to_fake(environment: CompileEnvironment, value: object, origin: Any) -> object:
            """Put a captured array on the meta device, where the arguments are."""
            if environment.backend.name == BACKEND_NAME:
                value = convert_array_to_meta(value)
            return original_to_fake(environment, value, origin)

        patches.enter_context(mock.patch.object(CompileEnvironment, "to_fake", convert_to_fake))
        yield


def treat_kernels_as_constants() -> contextlib.AbstractContextManager[object]:
    """Return a context in which Dynamo can pass a Helion kernel to a function that it evaluates."""
    return mock.patch.object(
        HelionKernelVariable, "as_python_constant", lambda variable: variable._kernel
    )


def _build_dispatcher(replacement: Callable[..., Any], original: Callable[..., Any]) -> Any:
    """Return a function that calls `replacement` in this package's traces, else `original`."""

    def call_function(*args: Any, **kwargs: Any) -> Any:
        function = replacement if _is_tracing_thread() else original
        return function(*args, **kwargs)

    return call_function


def _is_tracing_thread() -> bool:
    """Return whether the current thread is in one of this package's traces."""
    if not CompileEnvironment.has_current():
        return False
    return CompileEnvironment.current().backend.name == BACKEND_NAME

"""Make a call opaque to Dynamo, which must not trace the compiler's own Python code.

Dynamo records one call. Torch then runs that on fake tensors, which reach the custom op. A graph
cannot hold arbitrary objects, so they are passed as string handles.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from helion_pallas.config import Config
from helion_pallas.frontend import treat_kernels_as_constants
from helion_pallas.runtime.bytecode import Accessor
from helion_pallas.runtime.custom_ops import copy_numpy_operand
from helion_pallas.runtime.snapshot import Snapshot
from helion_pallas.torch_internals import (
    GlobalStateSource,
    Guard,
    InstructionTranslator,
    install_guard,
)

_PENDING_WRITE_MESSAGE = (
    "The compiled function assigns to a Python value that a helion_pallas kernel reads. Dynamo "
    "applies that assignment only after the graph has run. Pass the value as an argument."
)


@dataclass(eq=False)
class _Reference:
    value: Any


_references: weakref.WeakValueDictionary[str, _Reference] = weakref.WeakValueDictionary()


@torch.compiler.assume_constant_result
def create_handle(value: object) -> str:
    """Return a string handle to `value`, valid until Dynamo discards the code being compiled."""
    handle = str(id(value))
    reference = _references.setdefault(handle, _Reference(value))
    InstructionTranslator.current_tx().output.install_global("__helion_pallas_handle", reference)
    return handle


@torch.compiler.assume_constant_result
def _allow_kernel_arguments() -> bool:
    """Let Helion kernels be passed to `create_handle` until Dynamo has traced the current frame."""
    patch = contextlib.ExitStack()
    patch.enter_context(treat_kernels_as_constants())
    InstructionTranslator.current_tx().output.add_cleanup_hook(patch.close)
    return True


def trace_compile(compile: Callable[..., Any], kernel: Any, target: str, config: Any) -> Any:
    """Return the result of `hp.compile` while Dynamo traces.

    `config` is passed by its fields, since Dynamo cannot pass on one that traced code created.
    """
    fields = tuple(vars(config).items()) if isinstance(config, Config) else config

    def call_kernel(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():  # The function has outlived the trace.
            return compile(kernel, target, config)(*args, **kwargs)
        _allow_kernel_arguments()
        return trace_call(_compile_to_handle(compile, kernel, target, fields), *args, **kwargs)

    return call_kernel


@torch.compiler.assume_constant_result
def _compile_to_handle(compile: Any, kernel: Any, target: str, fields: Any) -> str:
    config = Config(**dict(fields)) if isinstance(fields, tuple) else fields
    return create_handle(compile(kernel, target, config))


def trace_call(handle: str, /, *args: Any, **kwargs: Any) -> Any:
    """Record one call of the compiled kernel that `handle` refers to in Dynamo's graph."""
    if not is_dynamo_compiling():  # After a graph break, Dynamo may skip this frame.
        return _call_eagerly(handle, args, kwargs)
    positional = [_encode_argument(x) for x in args]
    named = {name: _encode_argument(x) for name, x in kwargs.items()}
    object_handles = [x[0] for x in (*positional, *named.values()) if isinstance(x, list)]
    if not _guard_python_values(handle, *object_handles):
        return _call_eagerly(handle, args, kwargs)
    return _call_in_graph(handle, positional, named)


@torch.compiler.disable(reason=_PENDING_WRITE_MESSAGE)
def _call_eagerly(handle: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return _references[handle].value(*args, **kwargs)


@torch.compiler.assume_constant_result
def _guard_python_values(handle: str, *object_handles: str) -> bool:
    """Make Dynamo guard on the Python values that the kernel `handle` reads.

    Returns False if the code being traced has assigned to one of those values.
    """
    objects = [_references[x].value for x in object_handles]
    snapshots = _references[handle].value.take_snapshots(objects)

    def add_guard(builder: Any, guard: Guard) -> None:
        builder.guard_manager.root.add_lambda_guard(
            lambda _: all(map(Snapshot.has_current_values, snapshots)),
            ["the Python values that a helion_pallas kernel reads are unchanged"],
            guard.user_stack,
        )

    install_guard(Guard(GlobalStateSource(), add_guard))
    locations = (location for snapshot in snapshots for location in snapshot.get_locations())
    return not any(_has_pending_write(*location) for location in locations)


def _has_pending_write(owner: object, accessor: Accessor | None) -> bool:
    translator = InstructionTranslator.current_tx()
    side_effects = translator.output.side_effects
    variable = side_effects.id_to_variable.get(id(owner))
    if accessor is not None and accessor.is_attribute:
        variables = [variable]
    elif variable is not None and side_effects.is_modified(variable):
        return True
    elif accessor is not None and isinstance(owner, dict):
        # Dynamo records the assignment of a global on its module, or on a placeholder object.
        holders: list[object] = [sys.modules.get(owner.get("__name__", ""))]
        if owner is translator.output.global_scope:
            holders.append(translator.symbolic_globals.get(accessor.key))
        variables = [side_effects.id_to_variable.get(id(holder)) for holder in holders]
    else:
        return False
    return any(x and side_effects.has_pending_mutation_of_attr(x, accessor.key) for x in variables)


@torch.compiler.allow_in_graph
def _call_in_graph(handle: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    named = {name: _decode_argument(x) for name, x in kwargs.items()}
    return _references[handle].value(*map(_decode_argument, args), **named)


def _encode_argument(x: Any) -> Any:
    """Return `x` as a graph operand: `(tensor,)` for a NumPy array, `[handle]` for an object."""
    if isinstance(x, np.ndarray):
        return (torch.as_tensor(x),)
    if x is None or isinstance(x, (torch.Tensor, int, float, str, torch.dtype)):
        return x
    _allow_kernel_arguments()
    id(x)  # This makes Dynamo guard on the identity of `x`, not only on a function's code.
    return [create_handle(x)]


def _decode_argument(x: Any) -> Any:
    """Invert `_encode_argument`. A NumPy array becomes a copy, as a tensor."""
    if isinstance(x, tuple):
        return copy_numpy_operand(x[0])
    return _references[x[0]].value if isinstance(x, list) else x

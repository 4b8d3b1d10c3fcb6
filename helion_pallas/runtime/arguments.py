"""Argument specs for the compiler, and conversion of arrays between torch and JAX."""

import functools
import itertools
import types
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from helion_pallas.frontend import (
    SYMBOLIC_SCALARS,
    ArraySpec,
    KernelSource,
    ScalarSpec,
    can_lift_closure,
)
from helion_pallas.ir.build import get_dtype
from helion_pallas.ir.host import Program
from helion_pallas.ir.nodes import Type
from helion_pallas.ir.ops import DType
from helion_pallas.jax_internals import export_dlpack
from helion_pallas.runtime.int64 import narrow_to_int32, split_into_words
from helion_pallas.runtime.meta_tensors import TRACED_TENSORS
from helion_pallas.runtime.snapshot import CONSTANT_TYPES, Snapshot
from helion_pallas.torch_internals import are_functorch_transforms_active, import_dlpack

_HOST_ARRAYS = (torch.Tensor, np.ndarray)
_ARRAYS = (*_HOST_ARRAYS, jax.Array, jax.ShapeDtypeStruct)
_DTYPES = {dtype.value: dtype for dtype in DType}
# `Tensor.numpy` rejects some of these dtypes, so they convert as integers of the same size.
_NARROW_FLOATS = {
    getattr(torch, x.value): (getattr(torch, f"int{8 * x.itemsize}"), jnp.dtype(x.value))
    for x in DType
    if x.is_float and x.itemsize < 4
}
_INT64 = np.iinfo(np.int64)
_MAX_LISTED_ELEMENTS = 64  # Beyond this, `tolist` is slower than a copy through NumPy.
_MAX_COPIED_BYTES = 2**20  # Copying a larger array would take longer than checking it again.


@dataclass(frozen=True)
class StaticArgument:
    """An argument whose value is compiled into the program."""

    value: Any = field(compare=False)
    key: tuple[object, ...] | None
    """What the cache compares. None for an object, which the `Snapshot` fingerprint covers."""

    def replace_value(self, value: Any) -> StaticArgument:
        """Return this spec for `value`, an equivalent object from a later call.

        The original object may have been modified since.
        """
        return StaticArgument(value, None) if self.key is None else self


type Arguments = Mapping[str, Any]
type Spec = ArraySpec | ScalarSpec | StaticArgument


def create_spec(source: KernelSource, name: str, value: Any) -> Spec:
    """Return the properties of the argument `value` that a compiled program depends on."""
    is_static = name in source.compile_time_parameters
    if isinstance(value, jax.Array) and value.ndim == 0 and value.weak_type and is_static:
        raise ValueError(
            f"`{name}` must be a Python number, since {source.name} needs its value at compile "
            "time. Under jax.jit, list it in static_argnames."
        )
    if isinstance(value, _ARRAYS):
        dtype_name = str(value.dtype).removeprefix("torch.")
        if dtype_name not in _DTYPES:
            raise ValueError(
                f"`{name}` is {dtype_name}, which is not supported. Convert it to one of "
                f"{', '.join(x.value for x in DType)}."
            )
        if value.shape == () and not is_static:
            return ScalarSpec(_DTYPES[dtype_name].widened)
        if any(map(jax.export.is_symbolic_dim, value.shape)):
            raise ValueError(f"`{name}` has symbolic shape {value.shape}; sizes must be known")
        return ArraySpec(Type(_DTYPES[dtype_name], tuple(map(int, value.shape))))
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) is int and not _INT64.min <= value <= _INT64.max:
        raise ValueError(f"`{name}` is {value}, which does not fit in 64 bits")
    expects_float = source.signature.parameters[name].annotation in (float, "float")
    if expects_float and not isinstance(value, int | float):
        raise ValueError(f"`{name}` must be a number; got {value!r}")
    if type(value) in (int, float) and not is_static:
        return ScalarSpec(DType.FLOAT32 if expects_float else get_dtype(value))
    kind: type = type(value)
    if not _is_object_type(kind):
        return StaticArgument(value, (kind, repr(value)))
    return StaticArgument(value, None)


def get_dispatch_key(source: KernelSource, name: str, value: Any) -> object:
    """Return a key that determines the spec and device of `value`, and is faster to hash."""
    kind: type = type(value)
    is_static = name in source.compile_time_parameters
    if kind is float and not is_static:
        return float
    if kind in (str, bool, types.NoneType) or (kind is int and is_static):
        return kind, value
    if isinstance(value, _HOST_ARRAYS):
        return kind, value.shape, value.dtype, value.device
    if isinstance(value, jax.Array):
        return value.aval, value.sharding
    return object if _is_object_type(kind) else create_spec(source, name, value)


def convert_to_trace_arguments(specs: Mapping[str, Spec]) -> dict[str, Any]:
    """Convert `specs` to the arguments that the frontend traces with, keyed by name."""

    def convert_spec(spec: Spec) -> Any:
        if not isinstance(spec, StaticArgument):
            return spec
        return hl.constexpr(spec.value) if _is_constant_callable(spec.value) else spec.value

    return {name: convert_spec(spec) for name, spec in specs.items()}


def _is_constant_callable(value: object) -> bool:
    """Return whether Helion should treat the callable `value` as a compile-time constant.

    Otherwise Helion lifts its globals and closure to kernel inputs. That works only for plain
    functions and a few captured types, but it is how Helion finds a captured tensor.
    """
    if isinstance(value, types.FunctionType):
        return not (Snapshot([value]).get_arrays() and can_lift_closure(value))
    return callable(value) and not isinstance(value, helion.Kernel)


def get_object_arguments(arguments: Arguments) -> dict[str, Any]:
    """Return the function, container and other object arguments, for a `Snapshot` to capture."""
    is_object = map(_is_object_type, map(type, arguments.values()))
    return dict(itertools.compress(arguments.items(), is_object))


@functools.lru_cache
def _is_object_type(kind: type) -> bool:
    data_types = (*_ARRAYS, jax.core.Tracer, np.generic, *SYMBOLIC_SCALARS)
    return kind not in CONSTANT_TYPES and not issubclass(kind, data_types)


def get_tracers(arguments: Arguments) -> dict[str, Any]:
    """Return the entries of `arguments` that are JAX tracers."""
    return {name: x for name, x in arguments.items() if isinstance(x, jax.core.Tracer)}


def copy_numpy_arrays(arguments: Arguments) -> dict[str, Any]:
    return {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in arguments.items()}


def is_torch_call(arguments: Mapping[str, Any]) -> bool:
    """Return whether `arguments` include a torch tensor, so that the results are torch tensors.

    NumPy arrays are valid with either framework. Raises `ValueError` for a mix of torch and JAX.
    """
    tensors = [name for name, x in arguments.items() if isinstance(x, torch.Tensor)]
    arrays = [name for name, x in arguments.items() if isinstance(x, jax.Array)]
    if tensors and arrays:
        raise ValueError(
            f"`{tensors[0]}` is a torch tensor but `{arrays[0]}` is a JAX array; use one framework"
        )
    return bool(tensors)


def to_jax(name: str, value: Any, dtype: np.dtype, is_truncated: bool = False) -> Any:
    """Convert the argument `value` to an input of `jax.jit` with `dtype`.

    A torch tensor becomes a NumPy view, whose memory XLA reads in place if it is contiguous. For
    `dtype` int64, the result is int32 with a trailing axis that holds the two words.
    """
    if type(value) is float:
        return dtype.type(value)
    if isinstance(value, torch.Tensor):
        value = convert_to_numpy(name, value)
    elif not isinstance(value, jax.Array):
        value = np.asarray(value)
    if dtype == _INT64.dtype:
        return split_into_words(value)
    if value.dtype == dtype:
        return value
    if value.dtype == np.int64 and dtype == np.int32:
        return narrow_to_int32(value, is_truncated)
    return value.astype(dtype)


def convert_to_numpy(name: str, value: torch.Tensor) -> np.ndarray:
    """Return a view of the CPU tensor `value`, the argument called `name`."""
    if not value.is_cpu:
        raise ValueError(
            f"`{name}` is on {value.device}, but this target takes torch tensors on the CPU. "
            "For CUDA tensors, use 'triton'."
        )
    value = value.detach() if value.requires_grad else value
    narrow = _NARROW_FLOATS.get(value.dtype)
    return value.view(narrow[0]).numpy().view(narrow[1]) if narrow else value.numpy()


def append_captured_arrays(arguments: Arguments, captured: Arguments) -> dict[str, Any]:
    """Return `arguments` followed by the `captured` arrays.

    In a JAX call, such as `hp.explain` makes, a captured tensor is passed as a NumPy array.
    """
    is_jax_call = any(isinstance(x, jax.Array) for x in arguments.values())
    appended = dict(arguments)
    for name, array in captured.items():
        needs_conversion = is_jax_call and isinstance(array, torch.Tensor)
        appended[name] = convert_to_numpy(name, array) if needs_conversion else array
    return appended


def to_torch(arrays: Iterable[jax.Array], arguments: Collection[Any]) -> tuple[torch.Tensor, ...]:
    """Convert `arrays` to tensors, copying only those that alias an argument or another result."""
    used_addresses = set()
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            used_addresses.add(argument.data_ptr())
        elif isinstance(argument, np.ndarray):
            used_addresses.add(argument.ctypes.data)
    tensors = []
    for array in arrays:
        on_cpu = array if _is_on_cpu(array) else jax.device_put(array, jax.devices("cpu")[0])
        tensor = import_dlpack(export_dlpack(on_cpu))
        tensors.append(tensor.clone() if tensor.data_ptr() in used_addresses else tensor)
        used_addresses.add(tensor.data_ptr())
    return tuple(tensors)


def select_returned_results(program: Program, results: Sequence[Any], is_torch: bool) -> Any:
    """Return `results` in the structure that the caller receives.

    Torch callers receive what the source returns. JAX callers also receive the updated arguments.
    """
    if is_torch and program.returned_results is not None:
        if isinstance(program.returned_results, int):
            return results[program.returned_results]
        return _insert_nones(results[program.returned_results], program.none_indices) or None
    return _insert_nones(results, program.none_indices) if program.returns_tuple else results[0]


def _insert_nones(results: Sequence[Any], indices: Sequence[int]) -> tuple[Any, ...]:
    items = [*results]
    for index in indices:
        items.insert(index, None)
    return tuple(items)


def on_host(array: Any) -> np.ndarray | None:
    """Return `array` as a NumPy array, or None if it is traced or on an accelerator."""
    if isinstance(array, torch.Tensor):
        if is_dynamo_compiling() or isinstance(array, TRACED_TENSORS):
            return None
        return array.numpy() if array.is_cpu and not are_functorch_transforms_active() else None
    if isinstance(array, jax.core.Tracer) or is_dynamo_compiling():
        return None
    if isinstance(array, jax.Array):
        is_addressable = _is_on_cpu(array) and (
            array.is_fully_addressable or array.is_fully_replicated
        )
        return np.asarray(array) if is_addressable else None
    return np.asarray(array)


def copy_host_contents(array: Any) -> object:
    """Return a comparable copy of the contents of `array`, or None if it is not on the host.

    For an array that is too large to copy, the result is a new object, which equals no other.
    """
    is_plain = type(array) is torch.Tensor and not are_functorch_transforms_active()
    if is_plain and array.is_cpu and 0 < array.numel() <= _MAX_LISTED_ELEMENTS:
        return array.tolist()
    if (values := on_host(array)) is None:
        return None
    if values.nbytes > _MAX_COPIED_BYTES:
        return object()
    return values.shape, values.dtype, values.tobytes()


def _is_on_cpu(array: jax.Array) -> bool:
    return next(iter(array.devices())).platform == "cpu"

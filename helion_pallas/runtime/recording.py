"""Record the tensor operations of one call, so that `replay` can repeat them for other tensors.

While a call is recorded, torch reports each operation to the `Recording`. A read of a tensor's
shape, strides, dtype or device needs no step, since the guard compares those. A read of its
contents invalidates the recording. Code that torch cannot see, such as a launch or a host check,
goes through `record_call`.
"""

import dataclasses
import enum
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from helion_pallas.runtime.snapshot import CONSTANT_TYPES, Guard
from helion_pallas.torch_internals import (
    DispatchKey,
    GlobalStateGuard,
    TensorGuards,
    TorchDispatchMode,
    are_functorch_transforms_active,
    has_dispatch_kernel,
)

PLAIN_TENSOR_TYPES = frozenset({Tensor, torch.nn.Parameter})
_METADATA_READS = frozenset(
    {
        *("shape", "size", "ndim", "dim", "numel", "__len__", "stride", "is_contiguous"),
        *("dtype", "itemsize", "element_size", "nbytes", "is_floating_point", "requires_grad"),
        *("device", "is_cpu", "is_cuda", "is_meta", "is_nested", "layout"),
    }
)
# These operations have no side effect, and return a view or a copy of their first operand.
_VIEW_OPERATIONS = frozenset(
    {
        *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "detach"),
        *("permute", "transpose", "T", "narrow", "__getitem__", "contiguous", "to", "as_tensor"),
        *("swapaxes", "movedim", "select", "mT"),
    }
)
# These functions read a tensor's contents or autograd state, but run no ATen operation with a tag
# in `_UNREPEATABLE_TAGS`.
_UNGUARDED_READS = frozenset(
    {"tensor_split", "_pack_padded_sequence", "_pad_packed_sequence", "grad", "_base"}
)
_UNREPEATABLE_TAGS = frozenset(
    {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
)
_ADDRESS_ALIGNMENT = 16
"""Generated code may depend on a tensor's address only modulo this."""


class StepKind(enum.Enum):
    VIEW = enum.auto()
    """A torch operation whose result shares memory with its first operand."""
    OPERATION = enum.auto()
    """Any other torch operation, or a call for its effect."""
    LAUNCH = enum.auto()
    """A call that uses only the address and the dtype of each tensor."""
    CALL = enum.auto()
    """A call that returns tensors, such as that of a jitted function."""


@dataclasses.dataclass(eq=False)
class Variable:
    """A tensor of the recorded call: an argument, or a result of `step`."""

    name: str
    tensor: Tensor
    step: Step | None = None

    def get_base(self) -> Variable | None:
        """Return the variable that this one is a view of, if any."""
        return self.step.args[0] if self.step and self.step.kind is StepKind.VIEW else None


@dataclasses.dataclass(eq=False)
class Step:
    """A call, with a `Variable` in place of each tensor."""

    kind: StepKind
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None


class Fields(NamedTuple):
    """A dataclass instance that holds tensors, such as a Triton tensor descriptor."""

    kind: type
    values: dict[str, Any]


class _ThreadState(threading.local):
    recording: Recording | None = None


_thread_state = _ThreadState()


class Recording(TorchFunctionMode):
    """The steps and guards of a call whose tensor arguments are `tensors`."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.is_valid = True
        self.global_state = GlobalStateGuard()
        self._stream = _get_current_stream()
        self.steps: list[Step] = []
        self.guards: list[Guard] = []
        self.argument_reads: dict[tuple[Variable, Callable[[Tensor], int]], int] = {}
        """For each `(argument, reader)` that the call depends on, the value that was read."""
        self.references: list[object] = []
        """Objects that must outlive the replay."""
        self.updated: list[Variable] = []
        """The arguments whose overlap with the others has been checked."""
        self.is_in_generated_code = False
        self.result: Any = None
        self._variables: dict[int, Variable] = {}
        self.arguments = [self._define_variable(x, None) for x in tensors]
        # The call may change an argument's `requires_grad`, so the guard is built before it.
        distinct_tensors = [x.tensor for x in self._variables.values() if self.is_valid]
        self.tensor_guards = TensorGuards(
            *distinct_tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )

    def record_function(self, function: Callable[[], Any]) -> Any:
        """Return `function()`, after which `is_valid` says whether a replay can repeat it."""
        self.resume_recording()
        try:
            result = function()
            self.is_valid &= _thread_state.recording is self
        finally:
            self.pause_recording()
        self.result = self._replace_tensors(result, self._get_variable)
        self.is_valid &= {*map(type, find_leaves(self.result))} <= {Variable, *CONSTANT_TYPES}
        # If no launch or call was recorded, `function` may have launched kernels that the recording
        # did not see.
        self.is_valid &= any(x.kind in (StepKind.LAUNCH, StepKind.CALL) for x in self.steps)
        return result

    def release_tensors(self) -> None:
        """Free the tensors now, since variables and steps refer to each other."""
        for variable in self._variables.values():
            del variable.tensor

    def find_aliased_arguments(self, tensor: Tensor) -> list[Variable]:
        return [x for x in self.arguments if _have_same_storage(x.tensor, tensor)]

    def forbid_attributes(self) -> None:
        """Require that tensor arguments have no Python attributes, as torch cannot report reads."""
        for argument in self.arguments:
            self.is_valid &= not _count_attributes(argument.tensor)
            self.argument_reads[argument, _count_attributes] = 0

    def resume_recording(self) -> None:
        _thread_state.recording = self.__enter__()

    def pause_recording(self) -> None:
        if _thread_state.recording is self:
            _thread_state.recording = None
            self.__exit__(None, None, None)

    def __torch_function__(
        self,
        func: Any,
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        is_address_read = name == "data_ptr" and not self.is_in_generated_code
        if is_address_read or name in _UNGUARDED_READS or are_functorch_transforms_active():
            self.is_valid = False
        if not self.is_valid:
            return func(*args, **kwargs)
        operand = args[0] if args else None
        if name in _METADATA_READS:
            self.is_valid = id(operand) in self._variables or func is torch.device
            return func(*args, **kwargs)
        if name in ("data_ptr", "storage_offset"):  # Torch aligns the tensors that it allocates.
            read: Any = _get_misalignment if name == "data_ptr" else Tensor.storage_offset
            for argument in self.find_aliased_arguments(args[0]):
                self.argument_reads[argument, read] = read(argument.tensor)
            return func(*args)
        with _DataDependenceCheck(self):
            result = func(*args, **kwargs)
        items = result if isinstance(result, tuple | list) else [result]
        if name != "__setitem__" and not all(isinstance(x, Tensor) for x in items):
            self.is_valid = False
        elif name not in _VIEW_OPERATIONS or not _have_same_storage(operand, result):
            self.add_step(StepKind.OPERATION, func, args, kwargs, result)
        elif result is not operand:
            self.add_step(StepKind.VIEW, func, args, kwargs, result)
        return result

    def add_step(
        self,
        kind: StepKind,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        result: Any,
    ) -> None:
        # A replay does not enter the contexts of the call, such as `torch.no_grad` or a stream.
        self.is_valid &= self.global_state.check() and _get_current_stream() == self._stream
        step = Step(kind, function, *self._replace_tensors((args, kwargs), self._get_variable))
        step.result = self._replace_tensors(result, lambda x: self._define_variable(x, step))
        self.steps.append(step)

    def _define_variable(self, tensor: Tensor, step: Step | None) -> Variable:
        self.is_valid &= type(tensor) in PLAIN_TENSOR_TYPES and tensor.layout is torch.strided
        self.is_valid &= not tensor.is_nested
        variable = Variable(f"tensor_{len(self._variables)}", tensor, step)
        return self._variables.setdefault(id(tensor), variable)

    def _get_variable(self, tensor: Tensor) -> Variable:
        self.is_valid &= id(tensor) in self._variables  # A global tensor may be replaced.
        return self._define_variable(tensor, None)

    def _replace_tensors(self, value: Any, replace: Callable[[Tensor], Variable]) -> Any:
        """Return a copy of the containers in `value`, with a variable for each tensor."""
        kind = type(value)
        if isinstance(value, Tensor):
            return replace(value)
        if kind is dict:
            return {key: self._replace_tensors(x, replace) for key, x in value.items()}
        if isinstance(value, tuple | list):
            items = [self._replace_tensors(x, replace) for x in value]
            if all(new is old for new, old in zip(items, value, strict=True)) and kind is not list:
                return value
            return kind(*items) if hasattr(kind, "_fields") else kind(items)
        if isinstance(value, np.ndarray):
            self.is_valid = False
        elif dataclasses.is_dataclass(kind):
            fields = getattr(value, "__dict__", {})
            if any(isinstance(x, Tensor) for x in fields.values()):
                return Fields(kind, self._replace_tensors(fields, replace))
        return value


class _DataDependenceCheck(TorchDispatchMode):
    """A dispatch mode that invalidates `recording` if tensor contents determine a number or shape.

    It also invalidates it for an in-place change of shape, and for any custom operator, since the
    tags of those may be incomplete.
    """

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        key = DispatchKey.CompositeImplicitAutograd
        if func.namespace != "aten":
            is_static = False
        elif has_dispatch_kernel(func.name(), key):
            with self:  # Only its decomposition has tags, and inference mode does not apply that.
                return func._op_dk(key, *args, **kwargs or {})
        elif func is torch.ops.aten.index.Tensor:  # It is tagged as data-dependent only for masks.
            is_static = all(x is None or x.dtype in (torch.int32, torch.int64) for x in args[1])
        else:
            is_static = _UNREPEATABLE_TAGS.isdisjoint(func.tags)
        self._recording.is_valid &= is_static
        return func(*args, **kwargs or {})


def _have_same_storage(operand: object, result: Tensor) -> bool:
    return isinstance(operand, Tensor) and operand.untyped_storage() is result.untyped_storage()


def _get_current_stream() -> torch.cuda.Stream | None:
    return torch.cuda.current_stream() if torch.cuda.is_initialized() else None


def _count_attributes(tensor: Tensor) -> int:
    return len(vars(tensor))


def _get_misalignment(tensor: Tensor) -> int:
    return tensor.data_ptr() % _ADDRESS_ALIGNMENT


def get_recording() -> Recording | None:
    return _thread_state.recording


def discard_recording() -> None:
    """End this thread's recording, if any, since a replay could not repeat what follows."""
    if recording := _thread_state.recording:
        recording.pause_recording()


def record_guards(guards: Iterable[Guard], reference: object = None) -> None:
    """Add `guards` to this thread's recording, if any, and make it keep `reference` alive."""
    if recording := _thread_state.recording:
        recording.guards += guards
        recording.references.append(reference)


def _record_step[T](
    kind: StepKind | None, function: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    """Return `function(*args, **kwargs)`, and record the call as a single step of `kind`.

    If `kind` is None, the call is not recorded, so a replay omits it.
    """
    if (recording := _thread_state.recording) is None:
        return function(*args, **kwargs)
    recording.pause_recording()
    result = function(*args, **kwargs)
    if kind is not None:
        recording.add_step(kind, function, args, kwargs, result if kind is StepKind.CALL else None)
    recording.resume_recording()
    return result


def record_call[T](function: Callable[..., T], /, *args: Any) -> T:
    """Return `function(*args)`, and record the call as a single step.

    The shapes and strides of the result must depend only on those of `args`.
    """
    return _record_step(StepKind.CALL, function, *args)


def record_generated_code[T](function: Callable[..., T], /, *args: Any) -> T:
    """Return `function(*args)`, and record each of its operations.

    `function` is generated code, which uses a tensor's address only to test its alignment.
    """
    if (recording := _thread_state.recording) is None:
        return function(*args)
    recording.is_in_generated_code = True
    try:
        return function(*args)
    finally:
        recording.is_in_generated_code = False


def record_effect(function: Callable[..., None], /, *args: Any) -> None:
    _record_step(StepKind.OPERATION, function, *args)


def record_launch(launch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return `launch(*args, **kwargs)`, and record the call as a kernel launch.

    `launch` must use only the address and dtype of each tensor.
    """
    return _record_step(StepKind.LAUNCH, launch, *args, **kwargs)


def record_check(check: Callable[..., None], /, *args: Any) -> None:
    """Call `check(*args)`.

    If `args` has a CPU tensor, record the call so that replays repeat it.
    """
    if _thread_state.recording is None:
        return check(*args)
    has_cpu_tensor = any(isinstance(x, Tensor) and x.is_cpu for x in find_leaves(args))
    return _record_step(StepKind.OPERATION if has_cpu_tensor else None, check, *args)


def record_overlap_check[T](check: Callable[[], T], updated: Iterable[Tensor]) -> T:
    """Return `check()`, and make replays guard on which tensors overlap one of `updated`."""
    if (recording := _thread_state.recording) is None:
        return check()

    def check_and_guard() -> T:
        result = check()
        recording.updated += [x for y in updated for x in recording.find_aliased_arguments(y)]
        return result

    return _record_step(None, check_and_guard)


def find_leaves(value: Any) -> Iterator[Any]:
    """Yield the items of the nested tuples, lists and dicts in `value`."""
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from find_leaves(item)
    else:
        yield value

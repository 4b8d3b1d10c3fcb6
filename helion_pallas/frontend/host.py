"""Run a kernel's host code on meta tensors, and record what it does as a program."""

import ast
import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import helion.language as hl
import torch

from helion_pallas.errors import CompileError, Location
from helion_pallas.frontend import aten
from helion_pallas.frontend.aten import Unsupported, attribute_to_location
from helion_pallas.frontend.binding import bind_kernel
from helion_pallas.frontend.captures import (
    CapturedArrayError,
    CaptureSubstitution,
    convert_array_to_meta,
)
from helion_pallas.frontend.decompose import decompose_baddbmm, get_op_name, lower_operation
from helion_pallas.frontend.device import DeviceLoopTranslator
from helion_pallas.frontend.host_function import RECORDER_NAME, build_host_function
from helion_pallas.frontend.host_operations import replace_slice, translate_host_operation
from helion_pallas.frontend.indexing import StridedView
from helion_pallas.frontend.source import ArraySpec, KernelSource, ScalarSpec
from helion_pallas.ir import build
from helion_pallas.ir.build import Operand
from helion_pallas.ir.direct import Print, find_all_accesses, is_write
from helion_pallas.ir.graph import find_nodes, walk_nodes
from helion_pallas.ir.host import (
    Argument,
    Launch,
    LaunchResult,
    Program,
    reshape_array,
    strip_reshapes,
)
from helion_pallas.ir.nodes import Buffer, Kernel, Load, Loop, Node, Type, Value
from helion_pallas.ir.ops import DType
from helion_pallas.torch_internals import (
    TorchDispatchMode,
    disable_current_modes,
    tree_leaves,
    tree_map,
    tree_map_only,
)

_DEFAULT_BLOCK_SIZE = 128


def trace_kernel(source: KernelSource, arguments: Mapping[str, object]) -> Program:
    """Trace the kernel `source` to a `Program`.

    `arguments` maps each parameter name to an `ArraySpec`, a `ScalarSpec` or a compile-time value.
    Raises `CompileError` at the source line of an unsupported construct.
    """
    _check_traceable(source)
    recorder = Recorder(source, arguments)
    recorder.trace_device_loops(arguments)
    with recorder:
        returned = build_host_function(source, recorder)(**recorder.host_arguments)
    results = [*map(recorder.captures.substitute_array, flatten_results(returned))]
    end_location = source.get_location(source.definition.body[-1].lineno)
    if not all(isinstance(result, torch.Tensor) for result in results):
        raise CompileError(
            "A kernel must return a tensor, a tuple of tensors, or nothing.",
            end_location,
            "Allocate the result in host code, store into it, and return it.",
        )
    is_tuple = isinstance(returned, tuple | list)
    returned_results = None
    unreturned = [x for x in recorder.get_written_arguments() if not any(x is y for y in results)]
    if unreturned:
        returned_results = 0 if isinstance(returned, torch.Tensor) else slice(len(results))
        is_tuple = True
        results = [*results, *unreturned]
    elif not results:
        raise CompileError(
            "This kernel neither returns a tensor nor changes an argument.",
            end_location,
            "Return the tensor that it stores into.",
        )
    with attribute_to_location(end_location):
        values = tuple(map(recorder.get_value, results))
        updated = recorder.find_updated_arguments(results, values)
    _check_prints_run(recorder.launches, values)
    int64_result_indices = frozenset(i for i, x in enumerate(values) if x.dtype is DType.INT64)
    returned_items = returned if isinstance(returned, tuple | list) else ()
    return Program(
        source.name,
        recorder.arguments,
        values,
        is_tuple,
        source.location,
        updated,
        returned_results,
        int64_result_indices,
        none_indices=tuple(i for i, x in enumerate(returned_items) if x is None),
    )


def _check_traceable(source: KernelSource) -> None:
    """Reject calls for which Helion's tracer fails or loses the source location."""
    for call in (x for x in ast.walk(source.definition) if isinstance(x, ast.Call)):
        callee = source.resolve_global(call.func)
        location = source.get_location(call.lineno)
        if callee is hl.jagged_tile and not all(isinstance(x, ast.Name) for x in call.args):
            raise CompileError(
                "`hl.jagged_tile` takes a variable, not an expression.",
                location,
                "Assign the lengths to a variable on the line before.",
            )


def _check_prints_run(launches: Sequence[Launch], results: Sequence[Value]) -> None:
    """Reject a print in one of `launches` that is removed because no result depends on it."""
    live_launches = find_nodes(Launch, results)
    for launch in launches:
        if launch not in live_launches and (prints := find_nodes(Print, launch.kernel.effects)):
            raise CompileError(
                "This print would never run, since its loop stores nothing that a result needs.",
                prints[0].location,
                "Move it to a loop that stores into a result.",
            )


def flatten_results(returned: Any) -> list[Any]:
    """Return the items of a kernel's return value, except those that are None."""
    items = returned if isinstance(returned, tuple | list) else [returned]
    return [item for item in items if item is not None]


@dataclass
class _TensorRecord:
    """A host tensor and its IR value."""

    tensor: torch.Tensor  # The reference prevents reuse of its id.
    value: Value
    last_write: Value | None
    """The most recent write to the storage of `tensor` when `value` was recorded."""


class Recorder(TorchDispatchMode):
    """Records the IR value of each tensor in host code, and a `Launch` for each device loop."""

    def __init__(self, source: KernelSource, arguments: Mapping[str, object]) -> None:
        super().__init__()
        self._source = source
        self._tensor_records: dict[int, _TensorRecord] = {}
        self._writes: dict[torch.UntypedStorage, Value] = {}
        self._argument_storages: dict[torch.UntypedStorage, Argument] = {}
        self.launches: list[Launch] = []
        self._block_sizes: list[int] = []
        self._buffers: dict[int, tuple[Buffer, Any]] = {}
        self.views: dict[Buffer, StridedView] = {}

        self.arguments: tuple[Argument, ...] = ()
        self.host_arguments = {
            name: self._declare_argument(name, x) for name, x in arguments.items()
        }

    @functools.cached_property
    def captures(self) -> CaptureSubstitution:
        return CaptureSubstitution(self._source, self.host_arguments)

    def trace_device_loops(self, arguments: Mapping[str, object]) -> None:
        """Trace the device loops with Helion. This must precede `record_launch`."""
        example_arguments = [
            _create_example_argument(self.host_arguments[name], spec)
            for name, spec in arguments.items()
            if name not in self._source.captured_parameters
        ]
        try:
            self._bound_kernel = bind_kernel(self._source, example_arguments)
        except CompileError as error:
            # Helion cannot merge int32 with int64 after a branch, so retry with int64 tensors.
            if "torch.int64" not in error.problem:
                raise
            widened = tree_map_only(torch.Tensor, _widen_int32, example_arguments)
            self._bound_kernel = bind_kernel(self._source, widened)

    def _declare_argument(self, name: str, spec: object) -> object:
        """Return the value that host code receives for the parameter `name`."""
        if not isinstance(spec, ArraySpec | ScalarSpec):
            return spec.value if isinstance(spec, hl.constexpr) else spec
        argument = Argument(
            spec.type if isinstance(spec, ArraySpec) else Type(spec.dtype), name=name
        )
        self.arguments += (argument,)
        if isinstance(spec, ScalarSpec):
            return argument
        dtype = getattr(torch, argument.dtype.value)
        tensor = torch.empty(argument.type.static_shape, dtype=dtype, device="meta")
        self._record_value(tensor, argument)
        self._argument_storages[tensor.untyped_storage()] = argument
        return tensor

    def _record_value(self, tensor: torch.Tensor, value: Value) -> None:
        last_write = self._writes.get(tensor.untyped_storage())
        self._tensor_records[id(tensor)] = _TensorRecord(tensor, value, last_write)

    def get_value(self, tensor: torch.Tensor) -> Value:
        """Return the current IR value of `tensor`, including the writes to its storage."""
        if id(tensor) not in self._tensor_records:
            error = CapturedArrayError(
                "This tensor is neither an argument nor computed from one.",
                self._get_caller_location(),
                "Pass it to the kernel as an argument of its own.",
            )
            error.array = tensor
            raise error
        record = self._tensor_records[id(tensor)]
        last_write = self._writes.get(tensor.untyped_storage())
        if last_write is None or last_write is record.last_write:
            return record.value
        if not _covers_storage(tensor) or record.value.dtype is not last_write.dtype:
            raise Unsupported(
                "This slice or transpose was taken before a device loop wrote to its tensor.",
                "Take it after the loop.",
            )
        return reshape_array(last_write, tuple(tensor.shape))

    def find_updated_arguments(
        self, results: Sequence[torch.Tensor], values: Sequence[Value]
    ) -> dict[str, int]:
        """Map the name of each argument that a device loop writes to its index in `results`."""
        updated = {}
        for storage, argument in self._argument_storages.items():
            if (last_write := self._writes.get(storage)) is None:
                continue
            result_indices = [
                i for i, x in enumerate(results) if x is self.host_arguments[argument.name]
            ]
            if _reads_overwritten_version(last_write, values):
                raise Unsupported(
                    f"`{argument.name}` is changed in place, but its earlier contents are used.",
                    "Write to it first and read it afterwards, or store into a `clone()`.",
                )
            updated[argument.name] = result_indices[0]
        return updated

    def get_written_arguments(self) -> list[Any]:
        """Return the argument tensors that device loops have written."""
        pairs = self._argument_storages.items()
        return [self.host_arguments[x.name] for storage, x in pairs if storage in self._writes]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.baddbmm.dtype:
            with self:
                return decompose_baddbmm(*args, **kwargs)
        if "device" in kwargs:  # Every new tensor goes on the arguments' device, the meta device.
            kwargs = kwargs | {"device": torch.device("meta")}
        with attribute_to_location(self._get_caller_location()):
            if get_op_name(op) == "_local_scalar_dense":
                raise Unsupported(
                    "Host code cannot read a tensor's contents, which shapes must not depend on.",
                    "Pass the number as an argument, or read it in the device loop.",
                )
            if get_op_name(op) == "lift_fresh" and args[0].is_cpu and args[0].ndim == 0:
                self._record_value(
                    args[0], build.make_const(args[0].item(), _get_tensor_type(args[0]).dtype)
                )
            operands, options = tree_map_only(torch.Tensor, self.get_value, (args, kwargs))
            try:
                returned = op(*args, **kwargs)
            except NotImplementedError:  # The size of its result depends on data.
                raise aten.UnknownOperation(get_op_name(op)) from None
            if not any(isinstance(x, torch.Tensor) for x in tree_leaves(returned)):
                return returned  # A function of dtypes and shapes, such as `promote_types`.
            result = tree_map_only(torch.Tensor, _get_tensor_type, returned)
            options.pop("out", None)
            values = lower_operation(op, result, operands, options, translate_host_operation)
            if op._schema.is_mutable:
                self._record_mutation(returned, values, "out" in kwargs)
        for tensor, value in zip(tree_leaves(returned), tree_leaves(values), strict=True):
            self._record_value(tensor, value)
        return returned

    def _record_mutation(self, tensor: torch.Tensor, new_value: Value, has_out: bool) -> None:
        """Record an in-place host operation that sets `tensor` to `new_value`."""
        storage = tensor.untyped_storage()
        updated_base = replace_slice(
            self.get_value(tensor), new_value, storage.nbytes() // tensor.itemsize
        )
        is_row_major = sorted(tensor.stride(), reverse=True) == [*tensor.stride()]
        if (
            has_out
            or updated_base is None
            or not is_row_major
            or storage in self._argument_storages
        ):
            raise Unsupported(
                "Host code can change only a tensor that it created, or a contiguous slice of one.",
                "Compute a new tensor, with `torch.cat` or `torch.where`, or store in a loop.",
            )
        self._writes[storage] = updated_base

    def _get_caller_location(self) -> Location:
        """Return the location of the line of host code that is executing."""
        frame = inspect.currentframe()
        while frame and frame.f_globals.get(RECORDER_NAME) is not self:
            frame = frame.f_back
        return self._source.get_location(frame.f_lineno) if frame else self._source.location

    # Methods that `build_host_function` calls by name. The first three have Helion's names.

    @staticmethod
    def specialize(value: Any) -> Any:
        return value

    def register_block_size(self, first: int, second: int | None = None) -> int:
        """Return a block size for `hl.register_block_size(max)` or `(min, max)`."""
        min_size, max_size = (1, first) if second is None else (first, second)
        next_power_of_two = 1 << max(max_size - 1, 0).bit_length()
        self._block_sizes.append(max(min_size, min(next_power_of_two, _DEFAULT_BLOCK_SIZE)))
        return self._block_sizes[-1]

    @staticmethod
    def register_tunable(name: str, fragment: Any) -> Any:
        return fragment.default()

    def get_loop_ranges(
        self, is_tile: bool, first: Any, second: Any = None, step: Any = None, **keywords: Any
    ) -> Any:
        """Return one range per axis of `hl.tile(...)` if `is_tile`, else of `hl.grid(...)`."""

        def expand_per_axis(bound: Any, default: Any) -> list[Any]:
            items = bound if isinstance(bound, Sequence) else [bound] * len(ends)
            return [default if item is None else item for item in items]

        second = keywords.get("end_or_none", second)
        ends = first if second is None else second
        ends = list(ends) if isinstance(ends, Sequence) else [ends]
        begins = expand_per_axis(None if second is None else first, 0)
        steps = expand_per_axis(None if is_tile else keywords.get("step", step), 1)
        if not all(isinstance(bound, int) for bound in begins + ends + steps):
            raise CompileError(
                "A top-level loop needs plain integer bounds.",
                self._get_caller_location(),
                "Take its bounds from shapes. Loops inside it can take theirs from tensors.",
            )
        return [*map(range, begins, ends, steps, strict=True)]

    def record_launch(self, bounds: Sequence[range]) -> None:
        """Translate the next device loop over `bounds`, and record the buffers that it writes."""
        frame = inspect.currentframe()
        assert frame and frame.f_back
        namespace = dict(frame.f_back.f_locals)
        location = self._get_caller_location()
        self._buffers = {}
        self.views = {}
        with disable_current_modes(), attribute_to_location(location):
            translator = DeviceLoopTranslator(
                self._source, self._bound_kernel, self, namespace, self._block_sizes
            )
            loop = translator.translate_top_level_loop(len(self.launches), bounds, location)
            if self._record_written_views(loop):
                loop = translator.translate_top_level_loop(len(self.launches), bounds, location)
            tensors = {
                buffer: tensor
                for buffer, tensor in self._buffers.values()
                if buffer not in self.views
            }
            operands = []
            for buffer, tensor in tensors.items():
                if isinstance(tensor, Value):
                    operands.append(tensor)
                else:
                    operands.append(reshape_array(self.get_value(tensor), buffer.type.static_shape))
        kernel = Kernel(self._source.name, (loop,), location, len(bounds))
        launch = Launch(kernel, tuple(tensors), tuple(operands), location=location)
        self.launches.append(launch)
        for buffer in dict.fromkeys(x.buffer for x in find_all_accesses([loop]) if is_write(x)):
            storage = tensors[buffer].untyped_storage()
            in_place = storage in self._argument_storages
            self._writes[storage] = LaunchResult(launch, buffer, in_place, name=buffer.name)

    def _record_written_views(self, loop: Loop) -> bool:
        """Add to `views` each buffer that `loop` writes through a partial view or an alias.

        Such a buffer is accessed through its flattened base tensor. Returns whether there are any.
        """
        tensors = {x: y for x, y in self._buffers.values() if isinstance(y, torch.Tensor)}
        accesses = find_all_accesses([loop])
        accessed_buffers = [
            x for x in dict.fromkeys(access.buffer for access in accesses) if x in tensors
        ]
        for store in filter(is_write, accesses):
            tensor = tensors[store.buffer]
            base = tensor if tensor._base is None else tensor._base
            aliases = [
                x
                for x in accessed_buffers
                if tensors[x].untyped_storage() is tensor.untyped_storage()
            ]
            is_unaliased = (
                aliases == [store.buffer] and _covers_storage(tensor) and tensor.dtype is base.dtype
            )
            if is_unaliased or store.buffer in self.views:
                continue
            has_mixed_dtypes = any(tensors[x].dtype is not base.dtype for x in aliases)
            if not _covers_storage(base) or has_mixed_dtypes:
                raise CompileError(
                    f"This loop writes `{store.buffer.name}`, whose memory is also viewed as "
                    "another dtype, or was not allocated contiguous.",
                    store.location,
                    "Store into a contiguous tensor, and take the view after the loop.",
                )
            flat_buffer = Buffer(
                Type(store.buffer.dtype, (base.numel(),)), name=f"{store.buffer.name}_flat"
            )
            self._buffers[id(flat_buffer)] = flat_buffer, base
            for x in aliases:
                self.views[x] = StridedView(
                    flat_buffer, int(tensors[x].storage_offset()), tensors[x].stride()
                )
        return bool(self.views)

    # The `Host` protocol of device code.

    def get_buffer(self, name: str, tensor: Any) -> Buffer:
        """Return the current launch's `Buffer` for `tensor`, creating it with `name` if needed."""
        tensor = self.captures.substitute_array(tensor)
        if id(tensor) not in self._buffers:
            value = tensor if isinstance(tensor, Argument) else self.get_value(tensor)
            self._buffers[id(tensor)] = (Buffer(value.type, name=name), tensor)
        return self._buffers[id(tensor)][0]

    def get_scalar(self, value: Any) -> Operand:
        """Return a load of `value` if it is a run-time scalar argument, else `value`."""
        if isinstance(value, Argument):
            return Load(self.get_buffer(value.name, value), ())
        return value


def _get_tensor_type(tensor: torch.Tensor) -> Type:
    return Type(aten.convert_torch_dtype(tensor.dtype), tuple(tensor.shape))


def _widen_int32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.long() if tensor.dtype is torch.int32 else tensor


def _create_example_argument(host_argument: object, spec: object) -> object:
    """Return the example value with which Helion traces an argument."""
    if isinstance(spec, ScalarSpec):  # Helion makes it symbolic, so the value is arbitrary.
        return {DType.FLOAT32: 1.0, DType.INT32: 1, DType.INT64: 1, DType.BOOL: True}[spec.dtype]
    if isinstance(spec, hl.constexpr | bool | int | float):
        return hl.constexpr(host_argument)
    return tree_map(convert_array_to_meta, host_argument)


def _reads_overwritten_version(last_version: Value, results: Sequence[Value]) -> bool:
    """Return whether `results` need a version of an array that precedes `last_version`.

    The launch that overwrites a version in place does not count as a use of it.
    """
    next_writer: dict[Node, Launch] = {}
    while isinstance(last_version, LaunchResult):
        previous_version = strip_reshapes(last_version.launch.get_operand(last_version.buffer))
        next_writer[previous_version] = last_version.launch
        last_version = previous_version

    def get_used_operands(node: Node) -> list[Node]:
        if not isinstance(node, Launch):
            return [node.launch] if isinstance(node, LaunchResult) else [*node.get_operands()]
        replaced = [x for x in node.inputs if next_writer.get(strip_reshapes(x)) is node]
        others = [x for x in node.inputs if x not in replaced[:1]]
        return [*others, *(y for x in replaced for y in strip_reshapes(x).get_operands())]

    return any(node in next_writer for node in walk_nodes(results, operands=get_used_operands))


def _covers_storage(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is contiguous and covers its entire storage."""
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()

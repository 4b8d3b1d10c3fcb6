"""IR nodes of host code, which operates on whole arrays and launches the kernels."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from helion_pallas.errors import Location, NotPipelinable
from helion_pallas.ir.graph import find_accesses
from helion_pallas.ir.nodes import (
    Broadcast,
    Buffer,
    Const,
    Declared,
    Kernel,
    Node,
    Type,
    Value,
    declare_node,
)
from helion_pallas.ir.ops import DType


@declare_node
class Argument(Declared):
    """An argument of the program: an array, or a scalar whose value is known only at run time."""


@declare_node
class Uninitialized(Declared):
    """The result of `torch.empty`."""


@declare_node
class Reshape(Value):
    """`value` reshaped in row-major order to `dims`, which has the same element count."""

    value: Value
    dims: tuple[int, ...]

    def _infer_type(self) -> Type:
        size = math.prod(self.value.type.static_shape)
        self.check_invariant(size == math.prod(self.dims), "dims must preserve the element count")
        return Type(self.value.dtype, self.dims)


@declare_node
class Slice(Value):
    """The elements of `value` at the static indices `span` along `axis`."""

    value: Value
    axis: int
    span: range

    def _infer_type(self) -> Type:
        shape = list(self.value.shape)
        shape[self.axis] = len(self.span)
        return Type(self.value.dtype, tuple(shape))


@declare_node
class Concat(Value):
    """The concatenation of `parts` along `axis`."""

    parts: tuple[Value, ...]
    axis: int

    def _infer_type(self) -> Type:
        shape = list(self.parts[0].shape)
        shape[self.axis] = sum(part.type.static_shape[self.axis] for part in self.parts)
        return Type(self.parts[0].dtype, tuple(shape))


@declare_node
class CumSum(Value):
    """The inclusive cumulative sum of `value` along `axis`, with the type of `value`."""

    value: Value
    axis: int

    def _infer_type(self) -> Type:
        return self.value.type


@declare_node
class SortRows(Value):
    """The rows of `value` along its last axis, as a matrix that is stably sorted by column 0."""

    value: Value

    def _infer_type(self) -> Type:
        *sizes, column_count = self.value.type.static_shape
        return Type(self.value.dtype, (math.prod(sizes), column_count))


@declare_node
class SearchSorted(Value):
    """For each of `queries`, the int32 number of the sorted `rows` whose column 0 is below it."""

    rows: Value
    queries: Value

    def _infer_type(self) -> Type:
        return Type(DType.INT32, self.queries.shape)


@declare_node
class ScatterRows(Value):
    """`target`, with row `destinations[i]` set to `rows[i]`. The result has the type of `target`.

    `destinations` is an integer vector. Rows with an out-of-bounds destination are dropped.
    """

    target: Value
    destinations: Value
    rows: Value

    def _infer_type(self) -> Type:
        return self.target.type


@declare_node
class Launch(Node):
    """A call of `kernel`, with the host value `inputs[i]` bound to `buffers[i]`."""

    kernel: Kernel
    buffers: tuple[Buffer, ...]
    inputs: tuple[Value, ...]

    def get_operand(self, buffer: Buffer) -> Value:
        """Return the host value that is bound to `buffer`."""
        return self.inputs[self.buffers.index(buffer)]


@declare_node
class ScatterIndexLaunch(Launch):
    """A launch that computes only the destinations of a `ScatterRows`. See `lower_scatters`."""


@declare_node
class DirectLaunch(Launch):
    """A launch whose loops run in source order. `reason` says why it is not pipelined."""

    reason: NotPipelinable


@declare_node
class LaunchResult(Value):
    """The value of `buffer` after `launch` has run, with the type of `buffer`."""

    launch: Launch
    buffer: Buffer
    in_place: bool = False
    """Whether the launch writes directly to the memory of a program argument."""

    def _infer_type(self) -> Type:
        return self.buffer.type


class Program(NamedTuple):
    """The IR of a whole Helion function, specialized to one set of argument shapes."""

    name: str
    arguments: tuple[Argument, ...]
    results: tuple[Value, ...]
    returns_tuple: bool
    location: Location
    updated: Mapping[str, int]
    """For each argument that is updated in place, by name, its index in `results`."""
    returned_results: int | slice | None = None
    """The index or slice of `results` that the source returns. The rest are updated arguments."""
    int64_result_indices: frozenset[int] = frozenset()
    """The indices of the results that are int64 in the source, even if `narrow_int64` narrows them.
    """
    truncated_arguments: frozenset[str] = frozenset()
    """The int64 arguments that are truncated to int32. Other narrowed arguments are saturated."""
    none_indices: tuple[int, ...] = ()
    """The indices of None in the returned tuple. These items are not in `results`."""

    def __hash__(self) -> int:
        return hash(self.results)


def replace_kernel(launch: Launch, kernel: Kernel, operands: Mapping[Buffer, Value]) -> Launch:
    """Return `launch` with `kernel`, and with the entries of `operands` that `kernel` accesses."""
    used_buffers = tuple(dict.fromkeys(access.buffer for access in find_accesses(kernel.effects)))
    return launch.replace(
        kernel=kernel, buffers=used_buffers, inputs=tuple(operands[x] for x in used_buffers)
    )


def strip_reshapes(value: Value) -> Value:
    """Return the array that `value` is a reshape of, or `value` if it is not a `Reshape`."""
    return strip_reshapes(value.value) if isinstance(value, Reshape) else value


def get_fill_value(array: Value) -> Const | None:
    """Return the constant that fills `array`, or None if it is not a broadcast constant."""
    match strip_reshapes(array):
        case Broadcast(Const() as constant):
            return constant
    return None


def is_constant_or_uninitialized(array: Value) -> bool:
    """Return whether `array` has no data that a kernel that writes it must receive as an input."""
    return bool(get_fill_value(array)) or isinstance(strip_reshapes(array), Uninitialized)


def restore_row_shape(view: Value) -> Value:
    """Reshape the rows of `view` to the trailing dimensions of its source array, if they match.

    A TPU tiles the last two axes in memory, so a reshape that changes them is a copy.
    """
    row_count, *row_shape = view.type.static_shape
    source_shape = strip_reshapes(view).type.static_shape
    suffixes = [source_shape[-count:] for count in (2, 3) if len(source_shape) > count]
    if len(row_shape) == 1:
        suffixes = [x for x in suffixes if len(x) == 2]
    else:
        suffixes = [x for x in suffixes if [*x[-1:]] == row_shape[1:]]
    matching_shapes = (x for x in suffixes if math.prod(x) == math.prod(row_shape))
    return reshape_array(view, (row_count, *next(matching_shapes, row_shape)))


def reshape_array(value: Value, shape: tuple[int, ...]) -> Value:
    """Return `value` with `shape`, using at most one `Reshape`."""
    value = strip_reshapes(value)
    return value if value.shape == shape else Reshape(value, shape)

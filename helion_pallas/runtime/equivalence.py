"""Prove that the program of a bucket computes the same as the exact program of a call.

The proof is made for each set of shapes, without a trace by Helion.

1. Host code runs at both sizes. It must perform the same operations, and pass its device loops the
   same constants. The kernels then differ only in their trip counts and the shapes of their arrays.
2. The exact program's iterations must stay inside the call's sizes on every axis that differs. A
   scalar index is bounded here. The range of a tile loop is checked on each call.

`padding` and `runtime_sizes` complete the proof for their way of running the bucket's program.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from helion_pallas.frontend import HostTrace
from helion_pallas.ir import build
from helion_pallas.ir.direct import find_all_accesses
from helion_pallas.ir.graph import (
    find_nodes,
    replace_effects,
    substitute_nodes,
    walk_nodes,
    walk_unconditional,
)
from helion_pallas.ir.host import (
    Argument,
    Concat,
    CumSum,
    Launch,
    LaunchResult,
    Program,
    Reshape,
    Slice,
    Uninitialized,
    reshape_array,
)
from helion_pallas.ir.indices import (
    build_grid_points,
    evaluate_scalar,
    get_grid_ranges,
    get_static_range,
    match_page_index,
)
from helion_pallas.ir.nodes import (
    Bitcast,
    Broadcast,
    Buffer,
    Cast,
    Const,
    Dot,
    Elementwise,
    Iota,
    Load,
    Loop,
    Node,
    Permute,
    Reduce,
    Store,
    Type,
    Value,
    Var,
)
from helion_pallas.runtime.offsets import OffsetChecks

# Host operations that are determined by their operands and their result type.
_PARAMETERLESS_NODES = (Cast, Bitcast, Broadcast, Iota, Uninitialized, Dot, Reshape)


@dataclass(frozen=True)
class HostTracePair:
    """The host code of a call and of its bucket, which perform the same operations."""

    actual: HostTrace
    bucket: HostTrace
    bucket_values: Mapping[Value, Value]
    """The counterpart of each host value of `actual`."""


@dataclass(frozen=True)
class Proof:
    """The result of `prove_equivalence` for the call and the bucket in `host_traces`."""

    host_traces: HostTracePair
    actual_launches: Mapping[Launch, Launch]
    """Each launch of the bucket's program, with the call's trip count and shapes."""
    checks: OffsetChecks
    """The host checks of the exact program."""


def have_equal_constants(first: HostTrace, second: HostTrace) -> bool:
    return (
        first.tensors.keys() == second.tensors.keys()
        and first.trip_counts.keys() == second.trip_counts.keys()
        and _are_identical(first.constants, second.constants)
    )


def match_host_traces(actual: HostTrace, bucket: HostTrace) -> HostTracePair | None:
    """Pair the host values of `actual` and `bucket`, or return None: step 1 of the proof."""
    actual_nodes, bucket_nodes = find_nodes(Value, actual.roots), find_nodes(Value, bucket.roots)
    if not have_equal_constants(actual, bucket) or len(actual_nodes) != len(bucket_nodes):
        return None
    if any(count > bucket.trip_counts[loop] for loop, count in actual.trip_counts.items()):
        return None
    counterparts: dict[Value, Value] = dict(zip(actual_nodes, bucket_nodes, strict=True))
    if [counterparts[root] for root in actual.roots] != bucket.roots:
        return None
    for node, other in counterparts.items():
        operands = [counterparts[x] for x in node.get_operands() if isinstance(x, Value)]
        if operands != [*other.get_operands()] or not _is_same_operation(node, other):
            return None
        if isinstance(node, Elementwise | Broadcast) and not _has_same_broadcasts(node, other):
            return None
    return HostTracePair(actual, bucket, counterparts)


def prove_equivalence(host_traces: HostTracePair, program: Program) -> Proof | None:
    """Prove that the launches are equivalent, or return None: step 2 of the proof.

    `program` is the bucket's program, before any pass.
    """
    actual_launches = {}
    for launch in find_nodes(Launch, program.results):
        actual = _resize_launch(launch, host_traces)
        if actual is None or not _are_indices_bounded(actual, launch):
            return None
        actual_launches[launch] = actual
    results = tuple(LaunchResult(x, x.buffers[0]) for x in actual_launches.values() if x.buffers)
    checks = OffsetChecks(program._replace(results=results))
    bucket_shapes = {
        buffer: bucket_buffer.shape
        for launch, actual in actual_launches.items()
        for buffer, bucket_buffer in zip(actual.buffers, launch.buffers, strict=True)
    }
    for check in checks.ranges:
        for tiled_axis in check.axes:
            is_resized = tiled_axis.rows != bucket_shapes[tiled_axis.buffer][tiled_axis.axis]
            if is_resized and not check.is_decidable(tiled_axis.shift):
                return None
    return Proof(host_traces, actual_launches, checks)


def _are_identical(first: object, second: object) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_identical, first, second, strict=True))
    is_literal = isinstance(first, int | float | str | range)
    return first is second or (is_literal and repr(first) == repr(second))


def _is_same_operation(actual: Value, bucket: Value) -> bool:
    if (type(actual), actual.dtype) != (type(bucket), bucket.dtype):
        return False
    if len(actual.shape) != len(bucket.shape):
        return False
    match actual, bucket:
        case Argument(), Argument():
            return actual.name == bucket.name
        case (
            (Const(a), Const(b)) | (Elementwise(a), Elementwise(b)) | (Permute(_, a), Permute(_, b))
        ):
            return _are_identical(a, b)
        case (Concat(_, a), Concat(_, b)) | (CumSum(_, a), CumSum(_, b)):
            return a == b
        case Reduce(op, _, axis), Reduce(other_op, _, other_axis):
            return (op, axis) == (other_op, other_axis)
        case Slice(_, axis, span), Slice(_, other_axis, other):
            return (axis, span.start, span.step) == (other_axis, other.start, other.step)
    return isinstance(actual, _PARAMETERLESS_NODES)


def _has_same_broadcasts(actual: Value, bucket: Value) -> bool:
    """Return whether each axis that `actual` broadcasts from size 1 has size 1 in `bucket`."""
    for operand, bucket_operand in zip(actual.get_operands(), bucket.get_operands(), strict=True):
        assert isinstance(operand, Value) and isinstance(bucket_operand, Value)
        axes = zip(actual.shape, operand.shape, bucket_operand.shape, strict=False)
        if any(size != result_size and size != other for result_size, size, other in axes):
            return False
    return True


def _resize_launch(launch: Launch, host_traces: HostTracePair) -> Launch | None:
    """Return `launch` at the actual sizes of `host_traces`, or None if it cannot be resized.

    An operand that depends on another launch is replaced by an uninitialized array.
    """
    location, actual, bucket = launch.kernel.location, host_traces.actual, host_traces.bucket
    buffers: dict[Buffer, Buffer] = {}
    inputs: list[Value] = []
    for buffer, value in zip(launch.buffers, launch.inputs, strict=True):
        shape: tuple[int, ...] | None = ()
        actual_value = value  # A scalar argument is the same at any sizes.
        if (key := (location, buffer.name)) in actual.tensors:
            actual_value = actual.tensors[key]
            shape = _get_actual_shape(buffer, actual_value, bucket.tensors[key])
        if shape is None or len(shape) != len(buffer.shape):
            return None
        actual_type = Type(buffer.dtype, shape)
        buffers[buffer] = buffer if shape == buffer.shape else buffer.replace(declared=actual_type)
        is_written = any(map(_is_launch_result, walk_nodes([value], _is_launch_result)))
        inputs.append(
            Uninitialized(actual_type) if is_written else reshape_array(actual_value, shape)
        )
    (loop,) = substitute_nodes(launch.kernel.effects, buffers)
    assert isinstance(loop, Loop)
    if actual.trip_counts[location] != bucket.trip_counts[location]:
        span = get_static_range(loop)
        if not (isinstance(loop.index, Var) and span and len(span) == bucket.trip_counts[location]):
            return None
        end = build.make_const(span.start + actual.trip_counts[location], loop.end.dtype)
        loop = loop.replace(end=end)
    kernel = replace_effects(launch.kernel, [loop])
    return launch.replace(kernel=kernel, buffers=tuple(buffers.values()), inputs=tuple(inputs))


def _is_launch_result(node: Node) -> bool:
    return isinstance(node, LaunchResult)


def _get_actual_shape(buffer: Buffer, actual: Value, bucket: Value) -> tuple[int, ...] | None:
    """Return the shape of `buffer` at the sizes of `actual`, or None if it has none.

    `buffer` has the shape of `bucket`, whose first axis `delinearize_indices` may have split.
    """
    if actual.shape == bucket.shape:
        return buffer.type.static_shape
    split_count = len(buffer.shape) - len(bucket.shape)
    rows, *inner_sizes = buffer.type.static_shape[: split_count + 1]
    actual_size, *trailing_sizes = actual.type.static_shape
    actual_rows, remainder = divmod(actual_size * rows, bucket.type.static_shape[0] or 1)
    return None if remainder else (actual_rows, *inner_sizes, *trailing_sizes)


def _are_indices_bounded(actual: Launch, bucket: Launch) -> bool:
    """Return whether each index on a resized axis is in bounds, or is a checked tile's index."""
    effects = actual.kernel.effects
    bucket_buffers = dict(zip(actual.buffers, bucket.buffers, strict=True))
    checked_accesses = {x for x in walk_unconditional(effects) if isinstance(x, Load | Store)}
    loop_ends = {loop.index: loop.end for loop in find_nodes(Loop, effects)}
    ranges = get_grid_ranges(effects)
    for access in find_all_accesses(effects):
        bucket_shape = bucket_buffers[access.buffer].type.static_shape
        axes = zip(access.index, access.buffer.type.static_shape, bucket_shape, strict=True)
        for index, size, bucket_size in axes:
            if size == bucket_size:
                continue
            if not 0 < size < bucket_size:
                return False
            if index.shape:
                page_index = match_page_index(index)
                if not page_index or access not in checked_accesses:
                    return False
                loop_end = loop_ends[page_index[0]]
                if size == 1 and isinstance(loop_end, Const) and loop_end.value > 1:
                    return False  # The exact program broadcasts this axis.
            else:
                # A constant of at least `bucket_size - size` may be a normalized negative index.
                limit = min(size, bucket_size - size) if isinstance(index, Const) else size
                upper_bound = _get_upper_bound(index, ranges)
                if upper_bound is None or upper_bound >= limit:
                    return False
    return True


def _get_upper_bound(index: Value, ranges: Mapping[Node, range]) -> int | None:
    """Return an upper bound on the scalar `index` over the grid `ranges`, or None.

    The bound holds for any contents of the arrays that `index` reads.
    """
    if (values := evaluate_scalar(index, build_grid_points([index], ranges))) is not None:
        return int(values.max(initial=-1))
    match index:
        case Elementwise("minimum", operands):
            bounds = (_get_upper_bound(operand, ranges) for operand in operands)
            return min((bound for bound in bounds if bound is not None), default=None)
    return None

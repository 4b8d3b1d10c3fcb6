"""Lower float16, which a TPU lacks, to int16 bit patterns and float32 arithmetic.

Arrays reach a kernel as int16, so its DMAs move the same bytes as for bfloat16. The kernel decodes
each value to float32 where it computes, and encodes it where the source converts to float16. Both
conversions are exact, and are built from ordinary elementwise nodes.
"""

import functools
import math

import numpy as np

from helion_pallas.errors import NotPipelinable
from helion_pallas.ir.build import apply, cast_value, make_const
from helion_pallas.ir.direct import Scatter
from helion_pallas.ir.graph import Rule, find_nodes, replace_effects, transform_nodes, walk_nodes
from helion_pallas.ir.host import (
    DirectLaunch,
    Launch,
    LaunchResult,
    Program,
    Reshape,
    ScatterIndexLaunch,
    ScatterRows,
    Uninitialized,
)
from helion_pallas.ir.nodes import (
    Bitcast,
    BoundaryMask,
    Broadcast,
    Cast,
    Const,
    Declared,
    Dot,
    Elementwise,
    Node,
    Permute,
    Reduce,
    Type,
    Value,
    declare_node,
)
from helion_pallas.ir.ops import DType

_MANTISSA_BITS = 10
_SMALLEST_SUBNORMAL = 2.0**-24
_INFINITY_BITS, _NAN_BITS, _MAGNITUDE_MASK = 0x7C00, 0x7E00, 0x7FFF


@declare_node
class Reinterpret(Value):
    """A host array with its bits read as `to`, a type of the same size."""

    value: Value
    to: DType

    def _infer_type(self) -> Type:
        return Type(self.to, self.value.shape)


def lower_float16(program: Program) -> Program:
    """Return `program` with no float16 value inside any Pallas kernel."""
    launches = [x for x in find_nodes(Launch, program.results) if _uses_float16(x)]
    for launch in launches:
        scatters = find_nodes(Scatter, launch.kernel.effects)
        if any(scatter.atomic and scatter.buffer.dtype is DType.FLOAT16 for scatter in scatters):
            # Atomics cannot add bit patterns, so the direct schedule holds such arrays as float32.
            if all(isinstance(x, DirectLaunch) for x in launches):
                return program
            raise NotPipelinable("This kernel has an atomic on float16.", launch.location)
    lowered_buffers: dict[Node, Node] = {}

    def lower_host_node(old: Node, get_new: Rule) -> Node:
        if isinstance(old, LaunchResult) and old.launch in launches:
            launch, buffer = get_new(old.launch), lowered_buffers[old.buffer]
            return _reinterpret_array(old.replace(launch=launch, buffer=buffer), old.dtype)
        new = old.map_operands(get_new)
        if isinstance(new, Launch) and old in launches:
            unlowered = [x for x in new.buffers if x not in lowered_buffers]
            lowered_buffers.update(zip(unlowered, map(_retype_as_int16, unlowered), strict=True))
            return _lower_launch(new, lowered_buffers)
        if isinstance(new, ScatterRows) and new.dtype is DType.FLOAT16:
            bits = new.replace(target=_get_bits(new.target), rows=_get_bits(new.rows))
            return _reinterpret_array(bits, DType.FLOAT16)
        return new

    return program._replace(results=transform_nodes(program.results, lower_host_node))


def _is_float16(value: Node) -> bool:
    return isinstance(value, Value) and value.dtype is DType.FLOAT16


def _uses_float16(launch: Launch) -> bool:
    is_pallas_kernel = not isinstance(launch, ScatterIndexLaunch)
    return is_pallas_kernel and any(
        map(_is_float16, walk_nodes([*launch.kernel.effects, *launch.buffers]))
    )


def _retype_as_int16(value: Value) -> Value:
    """Return a float16 constant or declared value as int16. Other values are unchanged."""
    match value:
        case Const(number, DType.FLOAT16):
            with np.errstate(over="ignore"):
                return make_const(np.float16(number).view(np.int16).item(), DType.INT16)
        case Declared() if _is_float16(value):
            return value.replace(declared=Type(DType.INT16, value.shape))
    return value


def _reinterpret_array(array: Value, dtype: DType) -> Value:
    return array if array.dtype is dtype else Reinterpret(array, dtype, location=array.location)


def _get_bits(array: Value) -> Value:
    """Return a float16 host array as int16, keeping reshapes and constant fills outermost."""
    match array:
        case _ if not _is_float16(array):
            return array
        case Reinterpret(bits):
            return bits
        case Reshape(value) | Broadcast(Const() as value):
            return array.replace(value=_get_bits(value))
        case Const() | Uninitialized():
            return _retype_as_int16(array)
    return _reinterpret_array(array, DType.INT16)


def _lower_launch(launch: Launch, lowered_buffers: dict[Node, Node]) -> Launch:
    def lower_node(old: Node, get_new: Rule) -> Node:
        def widen_operand(operand: Node) -> Value:
            new_operand = get_new(operand)
            assert isinstance(new_operand, Value)
            return decode_before_views(new_operand) if _is_float16(operand) else new_operand

        match old:
            case _ if old in lowered_buffers:
                return lowered_buffers[old]
            case Const() | Declared() if _is_float16(old):
                return _retype_as_int16(old).map_operands(get_new)
            case Bitcast(value, DType.FLOAT16):
                return old.replace(value=get_new(value), to=DType.INT16)
            case Cast(value, DType.FLOAT16):
                return _encode_float16(cast_value(widen_operand(value), DType.FLOAT32))
            case Cast(value, to) if _is_float16(value):
                return cast_value(widen_operand(value), to)
            case BoundaryMask(_, _, 0):
                pass  # Zero has the same bits in both types.
            case Elementwise() | Dot() | Reduce() | BoundaryMask() if any(
                map(_is_float16, old.get_operands())
            ):
                result = old.map_operands(widen_operand)
                return _encode_float16(result) if _is_float16(old) else result
        return old.map_operands(get_new)

    @functools.cache
    def decode_before_views(bits: Value) -> Value:
        """Decode to float32 before any view or mask, since a TPU applies those to 32-bit values."""
        match bits:
            case Permute(value) | Broadcast(value) | BoundaryMask(value, _, 0):
                return bits.replace(value=decode_before_views(value))
            case Const(number):
                return make_const(np.int16(number).view(np.float16).item(), DType.FLOAT32)
        return _decode_float16(bits)

    return launch.replace(
        kernel=replace_effects(launch.kernel, transform_nodes(launch.kernel.effects, lower_node)),
        buffers=tuple(lowered_buffers[buffer] for buffer in launch.buffers),
        inputs=tuple(map(_get_bits, launch.inputs)),
    )


def _decode_float16(bits: Value) -> Value:
    """Build the float32 value of the int16 bit pattern `bits`."""
    bits = cast_value(bits, DType.INT32)
    magnitude_bits = apply("bitwise_and", bits, _MAGNITUDE_MASK)
    # The magnitude is significand * 2**shift subnormal units. Subnormals have a shift of 0.
    exponent = apply("right_shift", magnitude_bits, _MANTISSA_BITS)
    shift = apply("maximum", apply("subtract", exponent, 1), 0)
    significand = apply("subtract", magnitude_bits, apply("left_shift", shift, _MANTISSA_BITS))
    unit = apply("multiply", apply("left_shift", 1, shift), _SMALLEST_SUBNORMAL)
    special = apply("where", apply("equal", magnitude_bits, _INFINITY_BITS), math.inf, math.nan)
    is_finite = apply("less", magnitude_bits, _INFINITY_BITS)
    magnitude = apply("where", is_finite, apply("multiply", significand, unit), special)
    return apply("multiply", magnitude, apply("where", apply("less", bits, 0), -1.0, 1.0))


def _encode_float16(value: Value) -> Value:
    """Build the int16 bit pattern of the float32 `value`, rounded to nearest even."""
    magnitude = apply("minimum", apply("abs", value), 2.0**16)  # This rounds to infinity.
    significand = apply("multiply", magnitude, 1 / _SMALLEST_SUBNORMAL)
    bits: Value = make_const(0, DType.INT32)
    for shift in (16, 8, 4, 2, 1):  # A binary search for the exponent.
        is_large = apply("greater_equal", significand, 2.0 ** (_MANTISSA_BITS + shift))
        significand = apply("multiply", significand, apply("where", is_large, 2.0**-shift, 1.0))
        bits = apply("add", bits, apply("where", is_large, shift << _MANTISSA_BITS, 0))
    truncated = cast_value(significand, DType.INT32)
    fraction = apply("subtract", significand, truncated)
    tie_increment = apply("bitwise_and", truncated, 1)
    increment = apply("where", apply("greater", fraction, 0.5), 1, 0)
    increment = apply("where", apply("equal", fraction, 0.5), tie_increment, increment)
    bits = apply("add", bits, apply("add", truncated, increment))
    bits = apply("where", apply("equal", value, value), bits, _NAN_BITS)
    # The reciprocal distinguishes -0.0 from 0.0.
    is_negative = apply("less", apply("add", value, apply("divide", 1.0, value)), 0.0)
    return cast_value(apply("add", bits, apply("where", is_negative, -(2**15), 0)), DType.INT16)

"""Node builders that insert the casts and unit axes that the nodes' type rules require."""

from collections.abc import Sequence
from typing import Any

from helion_pallas.ir.nodes import (
    Broadcast,
    Cast,
    Const,
    Dim,
    Elementwise,
    IndexCast,
    Iota,
    Loop,
    Permute,
    Shape,
    Tile,
    TileBound,
    TileIndex,
    Type,
    Value,
    Var,
)
from helion_pallas.ir.ops import ELEMENTWISE, DType

type Operand = Value | bool | int | float

_PROMOTION_ORDER = (
    DType.BOOL,
    DType.INT32,
    DType.INT64,
    DType.FLOAT16,
    DType.BFLOAT16,
    DType.FLOAT32,
)
# Each storage-only dtype is promoted to one that represents all its values exactly.
_PROMOTED = {x: DType.BFLOAT16 if x.is_float else DType.INT32 for x in DType if x.is_storage_only}


def make_const(value: bool | int | float, dtype: DType) -> Const:
    """Return `value` as a scalar of `dtype`. An integer that does not fit wraps around."""
    if dtype.is_float or dtype is DType.BOOL:
        return Const(float(value) if dtype.is_float else bool(value), dtype)
    lower, upper = dtype.limits
    return Const((int(value) - lower) % (upper - lower + 1) + lower, dtype)


def create_index_variable(name: str) -> Var:
    """Return a new int32 scalar variable called `name`."""
    return Var(Type(DType.INT32), name=name)


def build_loop(index: Var | Tile, end: Operand, **fields: Any) -> Loop:
    """Return a loop of `index` from 0 to `end`, with the further `fields` of `Loop`."""
    return Loop(index, make_const(0, DType.INT32), cast_value(end, DType.INT32), **fields)


def build_local_positions(dim: Dim) -> Value:
    """Return the vector 0, 1, 2, ... of type `int32[dim]`."""
    if isinstance(dim, Tile):
        return apply("subtract", TileIndex(dim), TileBound(dim, "begin"))
    return Iota(dim)


def get_extent(dim: Dim) -> Operand:
    """Return the size of `dim`. For a tile it is `tile.end - tile.begin`, an int32 scalar."""
    if isinstance(dim, Tile):
        return apply("subtract", TileBound(dim, "end"), TileBound(dim, "begin"))
    return dim


def ceil_divide(count: Operand, size: Operand) -> Value:
    return apply("floor_divide", apply("add", count, apply("subtract", size, 1)), size)


def get_dtype(operand: Operand) -> DType:
    """Return the dtype of a value, or the default dtype of a Python scalar."""
    if isinstance(operand, Value):
        return operand.dtype
    lower, upper = DType.INT32.limits
    if type(operand) is int and not lower <= operand <= upper:
        return DType.INT64
    return {bool: DType.BOOL, int: DType.INT32, float: DType.FLOAT32}[type(operand)]


def promote_dtypes(operands: Sequence[Operand]) -> DType:
    """Return the promoted dtype. As in torch, an int64 scalar does not widen an int32 array."""
    dtypes = {_PROMOTED.get(dtype, dtype) for dtype in map(get_dtype, operands)}
    arrays = [x for x in operands if isinstance(x, Value) and x.shape]
    array_dtypes = {_PROMOTED.get(x.dtype, x.dtype) for x in arrays}
    if DType.INT32 in array_dtypes and DType.INT64 not in array_dtypes:
        dtypes.discard(DType.INT64)
    if dtypes >= {DType.FLOAT16, DType.BFLOAT16}:
        return DType.FLOAT32
    return max(dtypes, key=_PROMOTION_ORDER.index)


def cast_value(operand: Operand, dtype: DType, implicit: bool = False) -> Value:
    """Return `operand` as a value of `dtype`, with a `Cast` only if its dtype differs."""
    if not isinstance(operand, Value):
        return make_const(operand, dtype)
    return operand if operand.dtype is dtype else Cast(operand, dtype, implicit)


def cast_to_index(operand: Operand) -> Value:
    """Return `operand` as int32, for a use where a value that does not fit is out of range."""
    if isinstance(operand, Value) and operand.dtype is DType.INT64:
        return IndexCast(operand, DType.INT32, implicit=True)
    return cast_value(operand, DType.INT32)


def add_leading_axes(value: Value, rank: int) -> Value:
    """Prepend unit axes to `value` until it has `rank` axes. A scalar is returned unchanged."""
    missing_count = rank - len(value.shape)
    if not value.shape or not missing_count:
        return value
    return Permute(value, (None,) * missing_count + tuple(range(len(value.shape))))


def broadcast_to(value: Value, shape: Shape) -> Value:
    """Return `value` broadcast to `shape`, with trailing axes aligned as in NumPy."""
    value = add_leading_axes(value, len(shape))
    return value if value.shape == shape else Broadcast(value, shape)


def apply(op: str, *operands: Operand) -> Value:
    """Return the elementwise `op` of `operands`, after dtype promotion and rank broadcasting.

    Floating-point arithmetic is computed in float32.
    """
    kind = ELEMENTWISE[op].kind
    condition_count = 1 if kind == "select" else 0
    dtype = promote_dtypes(operands[condition_count:])
    if kind == "float":
        dtype = DType.FLOAT32
    elif kind != "select":
        dtype = dtype.widened
    args = [cast_value(x, DType.BOOL) for x in operands[:condition_count]]
    args += [_promote_operand(x, dtype) for x in operands[condition_count:]]
    rank = max(len(arg.shape) for arg in args)
    return Elementwise(op, tuple(add_leading_axes(arg, rank) for arg in args))


def _promote_operand(operand: Operand, dtype: DType) -> Value:
    is_narrowed = isinstance(operand, Value) and (operand.dtype, dtype) == (
        DType.INT64,
        DType.INT32,
    )
    return cast_value(operand, dtype, implicit=is_narrowed)

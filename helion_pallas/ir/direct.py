"""IR nodes that only the direct schedule supports: arbitrary accesses in program order."""

from collections.abc import Iterable

from helion_pallas.ir import build
from helion_pallas.ir.graph import walk_nodes
from helion_pallas.ir.nodes import (
    Access,
    Buffer,
    Dim,
    Effect,
    Load,
    Node,
    Permute,
    Shape,
    Store,
    Tile,
    Type,
    Value,
    Var,
    broadcast_shapes,
    declare_node,
)
from helion_pallas.ir.ops import ATOMICS, DType


@declare_node
class Gather(Value):
    """A masked load of one element of `buffer` for each point of the result shape `dims`.

    `index` has one int32 value per buffer axis. These and the optional boolean `mask` broadcast to
    `dims`. The result has the buffer's dtype. It is zero where `mask` is false and where an index
    is out of bounds. Past the end of a tile loop it is unspecified, and no memory is accessed.
    """

    buffer: Buffer
    index: tuple[Value, ...]
    mask: Value | None
    dims: Shape

    def _infer_type(self) -> Type:
        self.check_invariant(
            len(self.index) == len(self.buffer.shape), "index must have one entry per buffer axis"
        )
        self.check_invariant(
            all(i.dtype is DType.INT32 for i in self.index), "indices must be int32"
        )
        shapes = [x.shape for x in (*self.index, *filter(None, [self.mask]))]
        self.check_invariant(
            broadcast_shapes([*shapes, self.dims]) == self.dims, "shapes must broadcast"
        )
        return Type(self.buffer.dtype, self.dims)


@declare_node
class Scatter(Effect):
    """A masked, optionally atomic store of `value`, with `index` and `mask` as in `Gather`.

    `value` has the buffer's dtype. Elements that are masked, out of bounds or past the end of a
    tile loop are not written.
    """

    buffer: Buffer
    index: tuple[Value, ...]
    mask: Value | None
    value: Value
    atomic: str | None = None
    """The read-modify-write operation, from `ATOMICS`. Duplicate indices all take effect."""
    expected: Value | None = None
    """For the "cas" atomic, the value that an element must equal to be overwritten."""
    old_value: Var | None = None
    """For an atomic, the variable that receives each element's value before the update."""

    def __post_init__(self) -> None:
        load = Gather(self.buffer, self.index, self.mask, self.dims)
        self.check_invariant(self.value.type == load.type, "value must have the type of the access")
        self.check_invariant(self.atomic in (None, *ATOMICS), f"unknown atomic {self.atomic!r}")
        super().__post_init__()

    @property
    def dims(self) -> Shape:
        return self.value.shape

    @property
    def defines(self) -> tuple[Var, ...]:
        return (self.old_value,) if self.old_value else ()


@declare_node
class Bind(Effect):
    """Evaluates `value` in program order, and binds it to `variable`, which has the same type.

    `value` is a `Gather` from a buffer that the kernel also writes, or a `LoopResult`.
    """

    variable: Var
    value: Value

    def __post_init__(self) -> None:
        self.check_invariant(
            self.variable.type == self.value.type, "variable and value must have one type"
        )
        super().__post_init__()

    @property
    def defines(self) -> tuple[Var, ...]:
        return (self.variable,)


@declare_node
class Print(Effect):
    """Prints one line: the user's text `prefix`, and then any `value`."""

    prefix: str
    value: Value | None = None
    high_word: Value | None = None
    """If `split_int64` has replaced an int64 `value` by its low word, the high word."""


@declare_node
class DynamicSlice(Value):
    """The slice of `value` along `axis` with length `dim`, from the run-time index `start`.

    Element `i` is element `start + i` of `value`, and is unspecified if that is out of bounds.
    """

    value: Value
    axis: int
    start: Value
    dim: Dim

    def _infer_type(self) -> Type:
        shape = self.value.shape
        return Type(self.value.dtype, (*shape[: self.axis], self.dim, *shape[self.axis + 1 :]))


@declare_node
class TileSize(Value):
    """The number of rows in a full tile of `tile`, as an int32 scalar."""

    tile: Tile

    def _infer_type(self) -> Type:
        return Type(DType.INT32)


type IndexedAccess = Gather | Scatter


def find_indexed_accesses(roots: Iterable[Node]) -> list[IndexedAccess]:
    """Return the `Gather` and `Scatter` nodes that are reachable from `roots`."""
    return [node for node in walk_nodes(roots) if isinstance(node, Gather | Scatter)]


def find_all_accesses(roots: Iterable[Node]) -> list[Access | IndexedAccess]:
    """Return the `Load`, `Store`, `Gather` and `Scatter` nodes that are reachable from `roots`."""
    return [node for node in walk_nodes(roots) if isinstance(node, Load | Store | Gather | Scatter)]


def has_prints(roots: Iterable[Node]) -> bool:
    """Return whether a `Print` is reachable from the device nodes `roots`."""
    return any(isinstance(node, Print) for node in walk_nodes(roots))


def is_write(access: Access | IndexedAccess) -> bool:
    return not isinstance(access, Load | Gather)


def expand_to_rank(value: Value, first_axis: int, rank: int) -> Value:
    """Add unit axes to `value` so that it has `rank` axes and its own start at `first_axis`.

    A scalar is returned unchanged.
    """
    if len(value.shape) in (0, rank):
        return value
    trailing_count = rank - first_axis - len(value.shape)
    return Permute(
        value, (*[None] * first_axis, *range(len(value.shape)), *[None] * trailing_count)
    )


def build_dynamic_slice(
    value: Value, axis: int, start: build.Operand, dim: Dim | None = None
) -> Value:
    """Return `dim` elements (default: the axis size) of `value` along `axis`, from `start`."""
    return DynamicSlice(value, axis, build.cast_value(start, DType.INT32), dim or value.shape[axis])

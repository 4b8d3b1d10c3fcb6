"""The nodes of the IR.

A program is a graph of immutable nodes that point at their operands. Values are pure and belong
to no block: a value can be computed in any scope that binds its free variables. Only the effects of
a loop are ordered. Nodes compare by identity. Each constructor infers the node's type, and raises
`IRError` if the operands are ill-typed.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self, cast, dataclass_transform

from helion_pallas.errors import Location
from helion_pallas.ir.ops import ELEMENTWISE, REDUCTIONS, DType


class IRError(Exception):
    """A malformed graph. It indicates a bug in the compiler, not in the user's kernel."""


_location: ContextVar[Location | None] = ContextVar("location", default=None)


@contextmanager
def use_location(location: Location) -> Iterator[None]:
    """Make `location` the source location of every node that is built in this context."""
    token = _location.set(location)
    try:
        yield
    finally:
        _location.reset(token)


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
def declare_node[T](cls: type[T]) -> type[T]:
    """Declare `cls` as an IR node: a frozen dataclass that compares by identity."""
    return dataclass(frozen=True, eq=False, repr=False)(cls)


@declare_node
class Node:
    """The base class of IR nodes. Fields that hold nodes, or tuples of them, are operands."""

    name: str = field(default="", kw_only=True)
    """The name of the variable in the user's source, or "" if there is none."""
    location: Location | None = field(default_factory=_location.get, kw_only=True)
    free: frozenset[Node] = field(init=False)
    """The free variables: the `Tile` and `Var` nodes that this node uses and does not bind."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "free", self._compute_free_variables())

    def _compute_free_variables(self) -> frozenset[Node]:
        return frozenset().union(*(operand.free for operand in self.get_operands()))

    def get_attributes(self) -> dict[str, Any]:
        """Return the positional fields by name, operands included."""
        names: tuple[str, ...] = self.__match_args__
        return {name: getattr(self, name) for name in names}

    def get_operands(self) -> tuple[Node, ...]:
        """Return the nodes that this node's positional fields refer to."""
        return self._operands

    @functools.cached_property
    def _operands(self) -> tuple[Node, ...]:
        return tuple(
            item
            for value in self.get_attributes().values()
            for item in (value if isinstance(value, tuple) else (value,))
            if isinstance(item, Node)
        )

    def map_operands(self, function: Callable[[Node], Node]) -> Self:
        """Return a copy with `function` applied to each operand, or `self` if none changes."""
        if all(function(operand) is operand for operand in self.get_operands()):
            return self

        def map_field(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(map_field, value))
            return function(value) if isinstance(value, Node) else value

        return self.replace(
            **{name: map_field(value) for name, value in self.get_attributes().items()}
        )

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the fields in `changes` replaced, and its type inferred again."""
        return dataclasses.replace(self, **changes)

    def check_invariant(self, condition: bool, message: str) -> None:
        """Raise an `IRError` with this node and `message` unless `condition` is true."""
        if not condition:
            raise IRError(f"{self!r}: {message}")

    def __repr__(self) -> str:
        suffix = f" at line {self.location.line}" if self.location else ""
        return f"<{self.__class__.__name__} {self.name}".rstrip() + f"{suffix}>"


@declare_node
class Tile(Node):
    """The index of an `hl.tile` loop. In a shape, it is a dimension of the tile's size.

    The target chooses the size unless `fixed_size` is set. In a partial tile, the rows past the
    loop's end have unspecified values, which may be NaN.
    """

    fixed_size: int | None = None

    def _compute_free_variables(self) -> frozenset[Node]:
        return frozenset((self,))


type Dim = int | Tile
type Shape = tuple[Dim, ...]


@dataclass(frozen=True)
class Type:
    """The dtype and shape of a value. Each dimension is a static size or a `Tile`."""

    dtype: DType
    shape: Shape = ()

    @property
    def static_shape(self) -> tuple[int, ...]:
        """The shape as integers. Raises `IRError` if a dimension is a `Tile`."""
        sizes = tuple(dim for dim in self.shape if isinstance(dim, int))
        if len(sizes) != len(self.shape):
            raise IRError(f"{self} has no static shape: a dimension is a tile")
        return sizes

    def __str__(self) -> str:
        dims = ", ".join(dim.name if isinstance(dim, Tile) else str(dim) for dim in self.shape)
        return f"{self.dtype.value}[{dims}]" if self.shape else self.dtype.value


@declare_node
class Value(Node):
    """A node without side effects that produces a scalar or an array of type `type`."""

    type: Type = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "type", self._infer_type())
        super().__post_init__()

    def _infer_type(self) -> Type:
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype


@declare_node
class Declared(Value):
    """A value that is defined outside the expression, with the explicit type `declared`."""

    declared: Type

    def _infer_type(self) -> Type:
        return self.declared


@declare_node
class Var(Declared):
    """A variable: an `hl.grid` index, a loop-carried value, or the result of an effect."""

    def _compute_free_variables(self) -> frozenset[Node]:
        return frozenset((self, *(dim for dim in self.shape if isinstance(dim, Tile))))


@declare_node
class Buffer(Declared):
    """An array in main memory that a kernel accesses. A scalar argument has rank 0."""


@declare_node
class Const(Value):
    """The scalar constant `value`, of dtype `element`."""

    value: bool | int | float
    element: DType

    def _infer_type(self) -> Type:
        return Type(self.element)


@declare_node
class Iota(Value):
    """The vector 0, 1, ..., `size` - 1, of type `int32[size]`. As an index it is `:`."""

    size: int

    def _infer_type(self) -> Type:
        return Type(DType.INT32, (self.size,))


@declare_node
class TileIndex(Value):
    """`tile.index`: the loop position of each row of `tile`, of type `int32[tile]`."""

    tile: Tile

    def _infer_type(self) -> Type:
        return Type(DType.INT32, (self.tile,))


@declare_node
class TileBound(Value):
    """The int32 scalar `tile.begin` or `tile.end`, for an `edge` of "begin" or "end"."""

    tile: Tile
    edge: str

    def _infer_type(self) -> Type:
        self.check_invariant(self.edge in ("begin", "end"), "edge must be 'begin' or 'end'")
        return Type(DType.INT32)


@declare_node
class Broadcast(Value):
    """`value`, a scalar or an array of the same rank, broadcast to the shape `dims`."""

    value: Value
    dims: Shape

    def _infer_type(self) -> Type:
        self.check_invariant(
            broadcast_shapes([self.value.shape, self.dims]) == self.dims, "shapes must broadcast"
        )
        return Type(self.value.dtype, self.dims)


@declare_node
class Elementwise(Value):
    """The operation `op`, a key of `ELEMENTWISE`, applied to each element of `args`.

    The operands are scalars or have equal rank, and the result has their broadcast shape. They
    share a dtype, apart from the boolean condition of `where`. The result has that dtype, or bool
    for a comparison.
    """

    op: str
    args: tuple[Value, ...]
    derivative: str = field(default="", kw_only=True)
    """Selects the derivative of the torch operation that this node is part of, where they differ.

    A `maximum` or `minimum` may have "first_on_tie" or "second_on_tie", an `abs` "sign_bit", and a
    `where` whose branches are equal where it is true "false_branch".
    """

    def _infer_type(self) -> Type:
        signature = ELEMENTWISE[self.op]
        self.check_invariant(
            len(self.args) == signature.arity, f"{self.op} has arity {signature.arity}"
        )
        dtypes = [arg.dtype for arg in self.args]
        if signature.kind == "select":
            self.check_invariant(dtypes.pop(0) is DType.BOOL, "the condition must be boolean")
        self.check_invariant(len(set(dtypes)) == 1, f"the operands of {self.op} must share a dtype")
        self.check_invariant(
            signature.kind != "float" or dtypes[0].is_float, f"{self.op} requires floats"
        )
        shape = broadcast_shapes([arg.shape for arg in self.args])
        self.check_invariant(shape is not None, "shapes must broadcast")
        return Type(DType.BOOL if signature.kind == "comparison" else dtypes[0], shape or ())


@declare_node
class Cast(Value):
    """`value` converted to the dtype `to`, with the same shape."""

    value: Value
    to: DType
    implicit: bool = False
    """Whether torch's type rules imply the conversion, in which case passes may omit it."""

    def _infer_type(self) -> Type:
        return Type(self.to, self.value.shape)


@declare_node
class IndexCast(Cast):
    """An int64 index or loop bound cast to int32. A value that does not fit is out of range."""


@declare_node
class Detach(Cast):
    """`value` itself, through which no gradient flows. It is removed before the passes run."""


@declare_node
class Bitcast(Value):
    """`value`, of type `uint8[..., N]`, reinterpreted as the little-endian dtype `to`.

    The result has the shape `[..., N // to.itemsize]`.
    """

    value: Value
    to: DType

    def _infer_type(self) -> Type:
        self.check_invariant(self.value.dtype is DType.UINT8, "value must have dtype uint8")
        *leading, last = self.value.shape
        return Type(self.to, (*leading, cast(int, last) // self.to.itemsize))


@declare_node
class Permute(Value):
    """`value` with its axes reordered, and unit axes added or dropped.

    Result axis `i` is axis `axes[i]` of `value`, or a new unit axis if `axes[i]` is None.
    """

    value: Value
    axes: tuple[int | None, ...]

    def _infer_type(self) -> Type:
        source = self.value.shape
        for axis, dim in enumerate(source):
            use_count = self.axes.count(axis)
            self.check_invariant(
                use_count == 1 or (use_count, dim) == (0, 1), "only unit axes can be dropped"
            )
        return Type(self.value.dtype, tuple(1 if a is None else source[a] for a in self.axes))


@declare_node
class Reduce(Value):
    """The "sum", "max" or "min" (`op`) of `value` along `axis`, which the result omits."""

    op: str
    value: Value
    axis: int

    def _infer_type(self) -> Type:
        shape = self.value.shape
        self.check_invariant(self.op in REDUCTIONS, f"op must be one of {REDUCTIONS}")
        self.check_invariant(0 <= self.axis < len(shape), f"axis {self.axis} is out of range")
        return Type(self.value.dtype, shape[: self.axis] + shape[self.axis + 1 :])


@declare_node
class Dot(Value):
    """The matmul `[..., M, K] @ [..., K, N]` of operands of one dtype: `float32[..., M, N]`."""

    lhs: Value
    rhs: Value

    def _infer_type(self) -> Type:
        lhs, rhs = self.lhs.shape, self.rhs.shape
        self.check_invariant(
            len(lhs) == len(rhs) >= 2 and lhs[:-2] == rhs[:-2], "batch dimensions must match"
        )
        self.check_invariant(lhs[-1] == rhs[-2], "contracted dimensions must match")
        self.check_invariant(self.lhs.dtype is self.rhs.dtype, "lhs and rhs must share a dtype")
        return Type(DType.FLOAT32, (*lhs[:-1], rhs[-1]))


@declare_node
class BoundaryMask(Value):
    """`value`, with `fill` in the rows of a partial tile that are past the loop's end.

    Dimension `axis` of `value` is the `Tile`. The result has the type of `value`.
    """

    value: Value
    axis: int
    fill: int | float

    def _infer_type(self) -> Type:
        self.check_invariant(
            isinstance(self.value.shape[self.axis], Tile), "the masked axis must be a tile"
        )
        return self.value.type

    @property
    def tile(self) -> Tile:
        return cast(Tile, self.value.shape[self.axis])


@declare_node
class Load(Value):
    """The elements of `buffer` at the outer product of `index`, one int32 value per axis.

    The result has the buffer's dtype, and its shape is the concatenation of the index shapes. A
    gathered position that is out of bounds loads zero, and a store to one is dropped.
    """

    buffer: Buffer
    index: tuple[Value, ...]

    def _infer_type(self) -> Type:
        return _infer_access_type(self)


@declare_node
class Effect(Node):
    """A statement in a loop body. Effects run in program order, whereas values are unordered."""

    @property
    def defines(self) -> tuple[Var, ...]:
        """The variables that this effect binds for the rest of the loop body."""
        return ()

    def _compute_free_variables(self) -> frozenset[Node]:
        return super()._compute_free_variables().difference(self.defines)


@declare_node
class Store(Effect):
    """Writes `value` to `buffer[index]`. `value` has the type of the corresponding `Load`.

    Rows of a partial tile that are past the loop's end are not written.
    """

    buffer: Buffer
    index: tuple[Value, ...]
    value: Value

    def __post_init__(self) -> None:
        self.check_invariant(
            self.value.type == _infer_access_type(self), "value must have the type of the access"
        )
        super().__post_init__()


type Access = Load | Store


def _infer_access_type(access: Access) -> Type:
    access.check_invariant(
        len(access.index) == len(access.buffer.shape), "index must have one entry per buffer axis"
    )
    access.check_invariant(
        all(i.dtype is DType.INT32 for i in access.index), "indices must be int32"
    )
    return Type(access.buffer.dtype, tuple(dim for i in access.index for dim in i.shape))


@declare_node
class BlockMaskQuery(Value):
    """A boolean scalar that summarizes the block `mask[rows, columns]` of a 2-D boolean array.

    If `full` is false, a false result guarantees that no element is set. If `full` is true, a true
    result guarantees that every element is set.
    """

    mask: Buffer
    rows: Tile
    columns: Tile
    full: bool

    def _infer_type(self) -> Type:
        self.check_invariant(
            self.mask.dtype is DType.BOOL and len(self.mask.shape) == 2,
            "mask must be a 2-D boolean array",
        )
        return Type(DType.BOOL)


@declare_node
class BlockSparsity(Node):
    """The predicates with which a tile loop skips empty blocks and the mask of full blocks.

    The predicates are valid for any non-empty row ranges of the tiles.
    """

    is_nonempty_block: Value
    """A boolean scalar. If false, the iteration leaves the loop-carried values unchanged."""
    is_full_block: Value
    """A boolean scalar. If true, `unmasked_yields` equal the loop's `yields`."""
    unmasked_yields: tuple[Value, ...]
    """The loop's `yields`, computed without the mask."""

    def __post_init__(self) -> None:
        self.check_invariant(
            self.is_nonempty_block.type == self.is_full_block.type == Type(DType.BOOL),
            "the block predicates must be boolean scalars",
        )
        super().__post_init__()


@declare_node
class Loop(Effect):
    """A loop over `[begin, end)`, two int32 scalars. It is tiled if `index` is a `Tile`.

    As in MLIR's `scf.for`, `iter_args[i]` starts as `init_args[i]` and becomes `yields[i]` after
    each iteration, and all three have one type. A loop without `effects` is reachable only through
    its `LoopResult` nodes.
    """

    index: Var | Tile
    begin: Value
    end: Value
    iter_args: tuple[Var, ...] = ()
    init_args: tuple[Value, ...] = ()
    yields: tuple[Value, ...] = ()
    effects: tuple[Effect, ...] = ()
    sparsity: BlockSparsity | None = None
    q_heads_per_kv_head: int = 1
    """The number of query heads, and so of rows, that `pack_gqa` packs into each tile position."""
    condition: Value | None = None
    """A boolean scalar that ends the loop once false: a `while`, or with one iteration an `if`."""

    def __post_init__(self) -> None:
        self.check_invariant(
            self.begin.type == self.end.type == Type(DType.INT32),
            "begin and end must be int32 scalars",
        )
        arg_types = [value.type for value in self.iter_args]
        init_types = [value.type for value in self.init_args]
        yield_types = [value.type for value in self.yields]
        self.check_invariant(
            arg_types == init_types == yield_types,
            "iter_args, init_args and yields must have equal types",
        )
        super().__post_init__()

    @property
    def binds(self) -> frozenset[Node]:
        """The variables that the loop binds: `index`, `iter_args` and those its effects define."""
        defined = [variable for effect in self.effects for variable in effect.defines]
        return frozenset((self.index, *self.iter_args, *defined))

    @property
    def body(self) -> tuple[Node, ...]:
        """The root nodes that each iteration evaluates."""
        return (*self.effects, *self.yields, *filter(None, [self.sparsity, self.condition]))

    def _compute_free_variables(self) -> frozenset[Node]:
        body_variables = frozenset().union(*(item.free for item in self.body)) - self.binds
        return body_variables.union(
            *(item.free for item in (self.begin, self.end, *self.init_args))
        )


@declare_node
class LoopResult(Value):
    """The value of `loop.iter_args[position]` after the last iteration."""

    loop: Loop
    position: int

    def _infer_type(self) -> Type:
        return self.loop.iter_args[self.position].type


@dataclass(frozen=True, eq=False)
class Kernel:
    """One top-level device loop, which is the unit that kernel passes rewrite."""

    name: str
    effects: tuple[Effect, ...]
    location: Location
    grid_rank: int = 1
    """The number of outermost loops whose iterations the source declares independent."""


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape | None:
    """Return the broadcast of `shapes`, which are `()` or of equal rank, or None on a mismatch."""
    shapes = [shape for shape in shapes if shape]
    if len({len(shape) for shape in shapes}) > 1:
        return None
    sizes = [set(dims) - {1} for dims in zip(*shapes, strict=True)]
    if any(len(size) > 1 for size in sizes):
        return None
    return tuple(size.pop() if size else 1 for size in sizes)

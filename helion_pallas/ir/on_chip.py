"""IR nodes that scheduling introduces for data in registers and on-chip memory."""

from dataclasses import field

from helion_pallas.ir.nodes import Buffer, Effect, Node, Type, Value, Var, declare_node
from helion_pallas.ir.ops import DType


@declare_node
class Scratch(Node):
    """An array in on-chip memory of `count` values of type `element`, which may have tile axes."""

    count: int
    element: Type


@declare_node
class ScratchLoad(Value):
    """The value `scratch[index]`, for an int32 scalar `index`. Only a `Bind` may evaluate it."""

    scratch: Scratch
    index: Value

    def _infer_type(self) -> Type:
        return self.scratch.element


@declare_node
class ScratchStore(Effect):
    """Writes `value` to `scratch[index]`."""

    scratch: Scratch
    index: Value
    value: Value

    def __post_init__(self) -> None:
        self.check_invariant(
            self.value.type == self.scratch.element, "value must have the scratch's element type"
        )
        super().__post_init__()


@declare_node
class TakeAlongLanes(Value):
    """The matrix `result[i, j] = table[i, index[i, j]]`, or zero if the index is out of range.

    `table` is `[rows, entries]` and `index` is `int32[rows, columns]`. Either may have 1 row.
    """

    table: Value
    index: Value

    def _infer_type(self) -> Type:
        self.check_invariant(self.index.dtype is DType.INT32, "index must be int32")
        (table_rows, _), (index_rows, columns) = self.table.shape, self.index.shape
        return Type(self.table.dtype, (index_rows if table_rows == 1 else table_rows, columns))


@declare_node
class GatheredRows(Buffer):
    """A read-only view of `source`, whose blocks exist only in on-chip memory.

    It has a leading axis for each of `variables` but the last, and then the axes of `source`. The
    last variable is the index along `axis`, where the view has row `row` of `source`, an int32
    scalar function of `variables`. The contents of a row outside `source` are unspecified.
    """

    row: Value
    variables: tuple[Var, ...]
    axis: int
    page_size: int
    """Each aligned range of this many positions maps to consecutive, aligned rows of `source`."""
    source: Buffer = field(kw_only=True)

    def _compute_free_variables(self) -> frozenset[Node]:
        return frozenset()


def get_source(buffer: Buffer) -> Buffer:
    """Return the array in main memory that holds the elements of `buffer`."""
    return buffer.source if isinstance(buffer, GatheredRows) else buffer

"""Evaluate scalar expressions over integer arguments in NumPy, and name the entries they read.

Every integer is evaluated as int64, so an overflow of 32 bits cannot hide an invalid value.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from helion_pallas.ir.graph import walk_nodes
from helion_pallas.ir.host import Argument, Concat, CumSum
from helion_pallas.ir.nodes import (
    Bitcast,
    Buffer,
    Cast,
    Const,
    Elementwise,
    Load,
    Node,
    Reduce,
    Value,
    Var,
    declare_node,
)
from helion_pallas.ir.ops import DType
from helion_pallas.runtime.arguments import on_host

type Points = Mapping[Node, Any]
"""The values of loop variables, as arrays with one element for each iteration."""
type TableOperation = Argument | Bitcast | Concat | CumSum | Reduce


class UndecidableError(Exception):
    """Raised for a value that the integer arguments on the host do not determine."""


class TableOperand(NamedTuple):
    """A host array, as an expression for its element at `coordinates`."""

    element: Evaluator
    coordinates: tuple[Var, ...]
    shape: tuple[int, ...]

    def compute_array(self, tables: Tables) -> np.ndarray:
        axes = np.indices(self.shape, sparse=True)
        elements = self.element.compute_value(
            dict(zip(self.coordinates, axes, strict=True)), tables
        )
        return np.broadcast_arrays(elements, *axes)[0]

    def describe_entries(self, index: Sequence[int], tables: Tables) -> list[str]:
        point = Point(dict(zip(self.coordinates, index, strict=True)), tables)
        return point.list_entries(self.element.value)


@dataclass(frozen=True, eq=False)
class TableSource:
    """The host `operation` that computes a `Table`, and its array `operands`."""

    operation: TableOperation
    operands: tuple[TableOperand, ...] = ()


@declare_node
class Table(Buffer):
    """An array on the host: an argument, or the result of an operation that is not elementwise."""

    source: TableSource


class Tables:
    """The contents of each table in one call, computed on first use."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = arguments
        self._arrays: dict[Table, np.ndarray] = {}
        self.host_arguments: dict[str, np.ndarray | None] = {}
        """The arguments that have been read. One that is traced or on a device is None."""

    def read_table(self, table: Table) -> np.ndarray:
        if table not in self._arrays:
            self._arrays[table] = self._compute_array(table.source)
        return self._arrays[table]

    def _compute_array(self, source: TableSource) -> np.ndarray:
        operands = [operand.compute_array(self) for operand in source.operands]
        match source.operation:
            case Concat(_, axis):
                return np.concatenate(operands, axis)
            case CumSum(_, axis):
                return operands[0].cumsum(axis)
            case Reduce(op, _, axis):
                return np.asarray(getattr(np, op)(operands[0], axis))
            case Bitcast(_, to):
                return np.ascontiguousarray(operands[0], np.uint8).view(to.value)
        name = source.operation.name
        if name not in self.host_arguments:
            self.host_arguments[name] = on_host(self._arguments[name])
        if (array := self.host_arguments[name]) is None:
            raise UndecidableError
        return array

    def describe_entries(self, table: Table, index: Sequence[int]) -> list[str]:
        """Format the argument entries that `table[index]` depends on, such as `offsets[3] = 7`."""
        array, operands = self.read_table(table), table.source.operands
        index = [min(max(i, 0), size - 1) for i, size in zip(index, array.shape, strict=True)]
        value = array[*index].item()
        match table.source.operation:
            case Concat(_, axis):
                for operand in operands:
                    if index[axis] < operand.shape[axis]:
                        break
                    index[axis] -= operand.shape[axis]
                return operand.describe_entries(index, self)
            case Bitcast(_, to):
                entries = operands[0].describe_entries([*index[:-1], index[-1] * to.itemsize], self)
                return [f"{entry} (the first byte of {value})" for entry in entries]
            case CumSum():
                entries = operands[0].describe_entries(index, self)
                return [f"{entry} (cumulative sum {value})" for entry in entries]
            case Reduce(op, _, axis):
                terms = np.moveaxis(operands[0].compute_array(self), axis, -1)[*index]
                index.insert(axis, int(terms.argmin() if op == "min" else terms.argmax()))
                entries = operands[0].describe_entries(index, self)
                return [f"{entry} ({op} {value})" for entry in entries]
        return [f"{table.name}{index or ''} = {value}"]


class Evaluator:
    """The scalar expression `value`, compiled to a flat list of NumPy calls.

    The constructor precomputes each subexpression that depends only on constants and
    `fixed_points`.
    """

    def __init__(self, value: Value, fixed_points: Points | None = None) -> None:
        self.value = value
        self._constants: dict[Node, Any] = dict(fixed_points or {})
        self._tables: list[Table] = []
        self._steps: list[tuple[Node, Callable[..., Any], list[Node]]] = []
        for step in walk_nodes([value]):
            if isinstance(step, Table):
                self._tables.append(step)
            elif not isinstance(step, Var):
                function, operands = _get_numpy_function(step), [*step.get_operands()]
                if all(operand in self._constants for operand in operands):
                    with np.errstate(all="ignore"):
                        self._constants[step] = function(*map(self._constants.get, operands))
                else:
                    self._steps.append((step, function, operands))

    def compute_value(self, points: Points, tables: Tables) -> Any:
        values = {**self._constants, **points}
        for table in self._tables:
            values[table] = tables.read_table(table)
        for step, function, operands in self._steps:
            values[step] = function(*map(values.__getitem__, operands))
        return values[self.value]


class Point(NamedTuple):
    """The values of the loop variables at one iteration, for formatting an error message."""

    variables: Points
    tables: Tables

    def compute_value(self, value: Value) -> Any:
        return np.asarray(Evaluator(value).compute_value(self.variables, self.tables)).item()

    def list_entries(self, *values: Value) -> list[str]:
        """Return a description of each argument entry that `values` depend on."""
        loads = (
            x for x in walk_nodes(values, operands=self._get_used_operands) if isinstance(x, Load)
        )
        return [*dict.fromkeys(entry for load in loads for entry in self._describe_load(load))]

    def _get_used_operands(self, value: Node) -> Iterator[Node]:
        match value:
            case Elementwise("where", (condition, if_true, if_false)):
                yield if_true if self.compute_value(condition) else if_false
            case Elementwise() | Cast():
                yield from value.get_operands()

    def _describe_load(self, load: Load) -> list[str]:
        assert isinstance(load.buffer, Table)
        return self.tables.describe_entries(load.buffer, [*map(self.compute_value, load.index)])


def _get_numpy_function(value: Node) -> Callable[..., Any]:
    assert isinstance(value, Value)
    dtype = value.dtype.value if value.dtype.is_float or value.dtype is DType.BOOL else np.int64
    match value:
        case Const(number):
            return lambda: np.asarray(number, dtype)
        case Elementwise(op):
            return getattr(np, op)
        case Cast(_, to):
            return lambda operand: np.asarray(operand).astype(to.value).astype(dtype, copy=False)
        case Load(_, (_,)):
            return lambda table, index: table.take(index, mode="clip").astype(dtype, copy=False)
        case Load(_, ()):
            return lambda table: table.astype(dtype, copy=False)

    def load_elements(table: np.ndarray, *index: Any) -> Any:
        flat_index = np.ravel_multi_index(index, table.shape, mode="clip")
        return table.take(flat_index).astype(dtype, copy=False)

    return load_elements

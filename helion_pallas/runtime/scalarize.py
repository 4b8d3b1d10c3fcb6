"""Express one element of a kernel's value as a scalar function of loop variables and tables.

Host code is inlined down to the arguments, so the result does not depend on whether the kernel or
the host computed a value. Equal expressions are the same node, and every integer has type int32.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from helion_pallas.ir import build
from helion_pallas.ir.affine import decompose_affine
from helion_pallas.ir.direct import Gather, IndexedAccess, Scatter, TileSize
from helion_pallas.ir.gathers import split_index_mask
from helion_pallas.ir.graph import (
    find_nodes,
    rewrite,
    substitute_nodes,
    walk_nodes,
    walk_unconditional,
)
from helion_pallas.ir.host import (
    Argument,
    Concat,
    CumSum,
    DirectLaunch,
    Launch,
    Reshape,
    Slice,
    Uninitialized,
)
from helion_pallas.ir.nodes import (
    Access,
    Bitcast,
    Broadcast,
    Cast,
    Const,
    Elementwise,
    Iota,
    Load,
    Loop,
    Node,
    Permute,
    Reduce,
    Shape,
    Tile,
    TileBound,
    TileIndex,
    Type,
    Value,
    Var,
)
from helion_pallas.ir.ops import DType
from helion_pallas.runtime.host_tables import (
    Evaluator,
    Point,
    Table,
    TableOperand,
    TableOperation,
    Tables,
    TableSource,
    UndecidableError,
)

type Coordinates = tuple[Value, ...]
"""A scalar for each axis of a value. Along a tile, it is the position in the loop's range."""
type Element = tuple[Value, Coordinates]
type Ranges = Mapping[Node, tuple[Value, Value]]
"""The begin and end of each loop variable."""

_MIN_SATURATION_LIMIT = 2**29


class Scalarizer:
    """Builds scalar expressions for the elements of the values in `launch`.

    A method that takes a node of `launch` raises `UndecidableError` if the node has no scalar form.
    """

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.ranges: dict[Node, tuple[Value, Value]] = {}
        self._nodes: dict[tuple[object, ...], Value] = {}
        self._variables: dict[object, Var] = {}
        self._tables: dict[Value, Table] = {}
        self._elements: dict[Element, Value | None] = {}
        loops = find_nodes(Loop, launch.kernel.effects)
        self._loops: dict[Node, Loop] = {loop.index: loop for loop in loops}
        self.unconditional_nodes = set(walk_unconditional(launch.kernel.effects))
        self._branches = [(x.condition, set(walk_nodes(x.body))) for x in loops if x.condition]

    # Scalar expressions.

    def apply_op(self, op: str, *operands: build.Operand) -> Value:
        return self._intern_value(Elementwise(op, tuple(map(self.to_value, operands))))

    def to_value(self, operand: build.Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        return self._intern_value(Const(operand, _get_scalar_dtype(build.get_dtype(operand))))

    def substitute_nodes(self, value: Value, replacements: Mapping[Node, Value]) -> Value:
        def rebuild_node(node: Node) -> Node:
            return self._intern_value(node) if isinstance(node, Elementwise | Cast | Load) else node

        return rewrite(substitute_nodes([value], replacements), rebuild_node)[0]

    def _intern_value(self, value: Value) -> Value:
        """Return the one node that stands for every expression equal to the simplified `value`."""
        match value:
            case Elementwise() | Cast() if all(isinstance(x, Const) for x in value.get_operands()):
                value = Const(Point({}, Tables({})).compute_value(value), value.dtype)
            case (
                Elementwise("add" | "subtract", (x, Const(0)))
                | Elementwise("add", (Const(0), x))
                | Elementwise("multiply" | "floor_divide", (x, Const(1)))
                | Elementwise("bitwise_and", (Const(True), x))
            ) if not x.dtype.is_float and (value.op == "bitwise_and") == (x.dtype is DType.BOOL):
                return x
        return self._nodes.setdefault((type(value), *value.get_attributes().values()), value)

    def build_bounds_test(self, low: Value, high: Value, size: int) -> Value:
        """Build the boolean scalar `low < 0 or high >= size`."""
        is_below, is_above = (
            self.apply_op("less", low, 0),
            self.apply_op("greater_equal", high, size),
        )
        return self.apply_op("bitwise_or", is_below, is_above)

    # Loop variables.

    def get_variable(self, key: object, begin: build.Operand, end: build.Operand) -> Var:
        """Return the variable that `key` identifies, whose range is `[begin, end)`."""
        key = key, begin, end
        if key not in self._variables:
            variable = build.create_index_variable("")
            self.ranges[variable] = self.to_value(begin), self.to_value(end)
            self._variables.setdefault(key, variable)
        return self._variables[key]

    def get_loop_variable(self, index: Node) -> Var:
        """Return the variable for the loop `index`.

        A tile's variable ranges over the loop's rows.
        """
        if index not in self._variables:
            loop = self._loops.get(index)
            try:
                if loop is None:
                    raise UndecidableError
                begin, end = self.get_loop_bounds(loop)
            except UndecidableError:  # `get_element` rejects any use of a variable with no range.
                return self._variables.setdefault(index, build.create_index_variable(index.name))
            if not isinstance(end, Const) and loop not in self.unconditional_nodes:
                # In a branch that is not taken, the bounds may be arbitrarily far apart.
                for condition in (x for x, body in self._branches if loop in body):
                    if is_taken := self.find_element(condition):
                        end = self.apply_op("where", is_taken, end, begin)
            self._variables.setdefault(index, self.get_variable(index, begin, end))
        return self._variables[index]

    def get_loop_bounds(self, loop: Loop) -> tuple[Value, Value]:
        """Return the scalar begin and end of `loop`.

        An enclosing tile whose size is not fixed is treated as having one row.
        """
        tile_bounds: dict[Node, Value] = {
            x: build.apply("add", self.get_loop_variable(x.tile), int(x.edge == "end"))
            for x in find_nodes(TileBound, [loop.begin, loop.end])
            if x.tile.fixed_size is None and x.tile in loop.free
        }
        begin, end = substitute_nodes([loop.begin, loop.end], tile_bounds)
        if isinstance(end, Reduce) and end.op == "max" and isinstance(end.value.shape[0], Tile):
            end = end.value  # The loop reaches at least the end of each row of that tile.
        return self.get_element(begin), self.get_element(end, self.get_coordinates(end.shape))

    def get_coordinates(self, shape: Shape, key: object = None) -> Coordinates:
        """Return a variable for each axis of `shape`.

        A tile's axis gets its loop variable. A static axis gets a variable that is unique to `key`.
        """
        return tuple(
            self.get_loop_variable(dim)
            if isinstance(dim, Tile)
            else self.get_variable((key, axis), 0, dim)
            for axis, dim in enumerate(shape)
        )

    def get_extreme(self, index: Value, is_maximum: bool) -> Value:
        """Return an upper bound on `index` if `is_maximum`, and otherwise a lower bound.

        Each variable that `index` is linear in is replaced by one end of its range.
        """
        for variable in reversed(sort_variables(index.free, self.ranges)):
            terms = dict(decompose_affine(index))
            factor = terms.pop(variable, 0)
            other_variables = frozenset().union(*(term.free for term in terms))
            if factor and variable not in sort_variables(other_variables, self.ranges):
                begin, end = self.ranges[variable]
                endpoint = (
                    self.apply_op("subtract", end, 1) if (factor > 0) == is_maximum else begin
                )
                index = self.substitute_nodes(index, {variable: endpoint})
        return index

    def reads_tables(self, *values: Value) -> bool:
        """Return whether `values`, or the ranges of their variables, depend on an argument."""
        variables = sort_variables(frozenset().union(*(x.free for x in values)), self.ranges)
        return bool(find_nodes(Table, [*values, *(x for v in variables for x in self.ranges[v])]))

    # Elements.

    def find_element(self, value: Value, coordinates: Coordinates = ()) -> Value | None:
        """Return `get_element(value, coordinates)`, or None if `value` has no scalar form."""
        try:
            return self.get_element(value, coordinates)
        except UndecidableError:
            return None

    def get_element(self, value: Value, coordinates: Coordinates = ()) -> Value:
        """Return the scalar element of `value` at `coordinates`, broadcasting its unit axes."""
        pairs = zip(value.shape, coordinates, strict=False)
        key = value, tuple(self.to_value(0) if dim == 1 else x for dim, x in pairs)
        if key not in self._elements:
            try:
                element = self._build_element(*key)
                self._elements[key] = element if element.free <= self.ranges.keys() else None
            except UndecidableError, RecursionError:
                self._elements[key] = None
        if (result := self._elements[key]) is None:
            raise UndecidableError
        return result

    def _build_element(self, value: Value, coordinates: Coordinates) -> Value:
        if value.dtype.is_float and value.dtype is not DType.FLOAT32:
            raise UndecidableError
        match value:
            case Const(number, dtype):
                return self._intern_value(Const(number, _get_scalar_dtype(dtype)))
            case Var() if value in self.ranges:
                return value
            case Var() if value in self._loops:
                return self.get_loop_variable(value)
            case Iota() | TileIndex():
                return coordinates[0]
            case TileSize(Tile(int(size))):
                return self.to_value(size)
            case TileBound(Tile(int(size)) as tile, edge):
                return self._build_tile_bound(tile, size, edge)
            case Broadcast(source):
                return self.get_element(source, coordinates)
            case Permute(source):
                return self.get_element(source, self.get_view_coordinates(value, coordinates))
            case Elementwise(op, args) if hasattr(np, op):
                operands = [self.get_element(x, coordinates) for x in args]
                if op == "right_shift" and value.dtype is DType.INT32:
                    operands[0] = self._wrap_to_int32(operands[0])
                return self.apply_op(op, *operands)
            case Cast():
                return self._build_cast(value, coordinates)
            case Load() | Gather():
                return self._build_load(value, coordinates)
            case Slice(source, axis, span):
                index = self.apply_op("multiply", coordinates[axis], span.step)
                index = self.apply_op("add", index, span.start)
                return self.get_element(
                    source, (*coordinates[:axis], index, *coordinates[axis + 1 :])
                )
            case Reshape(source):
                return self.get_element(source, self._get_reshape_coordinates(value, coordinates))
            case Argument() | Bitcast() | Concat() | CumSum() | Reduce() if not value.free:
                return self._intern_value(Load(self._get_table(value), coordinates))
        raise UndecidableError

    def get_view_coordinates(self, view: Permute, coordinates: Coordinates) -> Coordinates:
        """Return the coordinates in the operand of `view` that correspond to `coordinates`."""
        by_axis = dict(zip(view.axes, coordinates, strict=True))
        return tuple(by_axis.get(axis, self.to_value(0)) for axis in range(len(view.value.shape)))

    def _get_reshape_coordinates(self, reshape: Reshape, coordinates: Coordinates) -> Coordinates:
        shape = reshape.value.type.static_shape
        flat_index = self.to_value(0)
        for index, size in zip(coordinates, reshape.dims, strict=True):
            flat_index = self.apply_op("add", self.apply_op("multiply", flat_index, size), index)
        source_coordinates = []
        for axis, size in enumerate(shape):
            index = self.apply_op("floor_divide", flat_index, math.prod(shape[axis + 1 :]))
            is_outermost = math.prod(shape[:axis]) == 1
            source_coordinates.append(
                index if is_outermost else self.apply_op("remainder", index, size)
            )
        return tuple(source_coordinates)

    def _build_tile_bound(self, tile: Tile, size: int, edge: str) -> Value:
        position = self.get_loop_variable(tile)
        begin, end = self.get_loop_bounds(self._loops[tile])
        offset = self.apply_op("remainder", self.apply_op("subtract", position, begin), size)
        first = self.apply_op("subtract", position, offset)
        if edge == "begin":
            return first
        return self.apply_op("minimum", self.apply_op("add", first, size), end)

    def _wrap_to_int32(self, value: Value) -> Value:
        """Wrap `value` to int32, since a multiplicative hash overflows before it shifts right."""
        return (
            self._intern_value(Cast(value, DType.INT32))
            if isinstance(value, Elementwise)
            else value
        )

    def _build_cast(self, cast: Cast, coordinates: Coordinates) -> Value:
        source, dtype = cast.value, _get_scalar_dtype(cast.to)
        match source:  # Saturating an int64 to 32 bits would hide the caller's value.
            case Elementwise(
                "minimum", (Elementwise("maximum", (wide, Const(low))), Const(high))
            ) if dtype is DType.INT32 and min(-low, high) >= _MIN_SATURATION_LIMIT:
                source = wide
        element = self.get_element(source, coordinates)
        if cast.to.is_storage_only:
            element = Cast(element, cast.to)
        return element if element.dtype is dtype else self._intern_value(Cast(element, dtype))

    def _build_load(self, load: Load | Gather, coordinates: Coordinates) -> Value:
        shape = load.buffer.type.static_shape
        zero = self._intern_value(build.make_const(0, _get_scalar_dtype(load.dtype)))
        if 0 in shape:
            return zero
        indices, masks = split_access(load, coordinates)
        index = tuple(self.get_element(*x) for x in indices)
        element = self.get_element(self.launch.get_operand(load.buffer), index)
        for mask in masks:
            element = self.apply_op("where", self.get_element(*mask), element, zero)
        if not isinstance(self.launch, DirectLaunch):
            return element
        # The direct schedule reads zero outside an array, as in `ends[b - 1]` for `b = 0`.
        for position, size in zip(index, shape, strict=True):
            low, high = (self.get_extreme(position, is_maximum) for is_maximum in (False, True))
            if self.build_bounds_test(low, high, size) is self.to_value(True):
                is_outside = self.build_bounds_test(position, position, size)
                element = self.apply_op("where", is_outside, zero, element)
        return element

    def _get_table(self, value: TableOperation) -> Table:
        if value not in self._tables:
            if isinstance(value, Argument | Bitcast) and value.dtype.is_float:
                raise UndecidableError
            arrays = [x for x in value.get_operands() if isinstance(x, Value) and 0 not in x.shape]
            if 0 in value.shape or not (arrays or isinstance(value, Argument)):
                raise UndecidableError
            source = TableSource(value, tuple(map(self._build_table_operand, arrays)))
            table_type = Type(_get_scalar_dtype(value.dtype), value.shape)
            self._tables.setdefault(value, Table(table_type, source, name=value.name))
        return self._tables[value]

    def _build_table_operand(self, array: Value) -> TableOperand:
        shape = array.type.static_shape
        variables = tuple(self.get_variable((array, i), 0, size) for i, size in enumerate(shape))
        # Host code that fills `torch.empty` in parts concatenates slices that it later replaces.
        if all(isinstance(x, Slice | Reshape | Uninitialized) for x in walk_nodes([array])):
            array = build.make_const(0, array.dtype)
        return TableOperand(Evaluator(self.get_element(array, variables)), variables, shape)


def split_access(
    access: Access | IndexedAccess, coordinates: Coordinates
) -> tuple[list[Element], list[Element]]:
    """Return the per-axis indices and the masks of the element of `access` at `coordinates`."""
    if isinstance(access, Gather | Scatter):
        masks = [(access.mask, coordinates)] if access.mask else []
        return [(index, coordinates) for index in access.index], masks
    indices, masks = [], []
    for index in access.index:
        rank = len(index.shape)
        rows, mask = split_index_mask(index)
        indices.append((rows, coordinates[:rank]))
        if rows is not index:
            masks.append((mask, coordinates[:rank]))
        coordinates = coordinates[rank:]
    return indices, masks


def get_access_shape(access: Access | IndexedAccess) -> Shape:
    return access.shape if isinstance(access, Value) else access.value.shape


def sort_variables(variables: Iterable[Node], ranges: Ranges) -> list[Var]:
    """Return `variables` and the variables that their ranges depend on, outermost first."""
    creation_order = [*ranges]

    def get_dependencies(variable: Node) -> list[Node]:
        begin, end = ranges[variable]
        return sorted(begin.free | end.free, key=creation_order.index)

    roots = sorted(variables, key=creation_order.index)
    return [x for x in walk_nodes(roots, operands=get_dependencies) if isinstance(x, Var)]


def _get_scalar_dtype(dtype: DType) -> DType:
    return dtype if dtype.is_float or dtype is DType.BOOL else DType.INT32

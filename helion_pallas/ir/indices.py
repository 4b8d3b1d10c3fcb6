"""Pattern matching, construction and NumPy evaluation of index expressions."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from helion_pallas.ir import build
from helion_pallas.ir.graph import find_nodes, walk_nodes
from helion_pallas.ir.nodes import (
    Cast,
    Const,
    Elementwise,
    Iota,
    Load,
    Loop,
    Node,
    Tile,
    TileIndex,
    Value,
)
from helion_pallas.ir.ops import DType

type Bindings = Mapping[Any, NDArray[Any]]

# The limit on an indexed axis, a loop bound and a trip count. Indices are int32, and the margin
# lets generated code add a tile size to any of these.
MAX_INDEX = 2**31 - 2**24


def match_tile_offset(index: Value) -> tuple[Tile, Value] | None:
    """Return `(tile, offset)` if `index` is `tile.index + offset` for a scalar `offset`."""
    match index:
        case TileIndex(tile):
            return tile, build.make_const(0, DType.INT32)
        case Elementwise("add" | "subtract" as op, (rows, term)) if not term.shape:
            pass
        case Elementwise("add" as op, (term, rows)) if not term.shape:
            pass
        case _:
            return None
    tile_offset = match_tile_offset(rows)
    if tile_offset is None:
        return None
    tile, offset = tile_offset
    return tile, term if op == "add" and is_const(offset, 0) else build.apply(op, offset, term)


def match_page_index(index: Value) -> tuple[Tile, Value, int] | None:
    """Return `(tile, offset, page_size)` if `index` is `(tile.index + offset) // page_size`.

    An index without the division matches with a `page_size` of 1.
    """
    match index:
        case Elementwise("floor_divide", (positions, Const(int(page_size)))) if page_size > 0:
            return (*rows, page_size) if (rows := match_tile_offset(positions)) else None
    return (*rows, 1) if (rows := match_tile_offset(index)) else None


def match_static_slice(index: Value) -> range | None:
    """Return the range of `index` if it is a static slice such as `:` or `16:32`, or None."""
    match index:
        case Iota(size):
            return range(size)
        case Elementwise("add", (Iota(size), Const(start))):
            return range(int(start), int(start) + size)
    return None


def build_range_index(span: range) -> Value:
    """Return the indices in `span`, as a value of type `int32[len(span)]`."""
    positions: Value = Iota(len(span))
    if span.step != 1:
        positions = build.apply("multiply", positions, span.step)
    return build.apply("add", positions, span.start) if span.start else positions


def linearize_index(index: Sequence[Value], shape: Sequence[int]) -> Value:
    """Return the row-major flat index of `index`, one value per axis, in an array of `shape`."""
    flat = index[0] if index else build.make_const(0, DType.INT32)
    for position, size in zip(index[1:], shape[1:], strict=True):
        flat = build.apply("add", build.apply("multiply", flat, size), position)
    return flat


def is_const(value: Node, number: float) -> bool:
    return isinstance(value, Const) and value.value == number


def get_static_range(loop: Loop) -> range | None:
    """Return the range of `loop`, or None unless both its bounds are constants."""
    if isinstance(loop.begin, Const) and isinstance(loop.end, Const):
        return range(int(loop.begin.value), int(loop.end.value))
    return None


def is_branch(loop: Loop) -> bool:
    """Return whether `loop` is an `if`: a loop with a condition and one iteration."""
    return loop.condition is not None and get_static_range(loop) == range(1)


def get_grid_ranges(roots: Iterable[Node]) -> dict[Node, range]:
    """Return the range of each `hl.grid` index under `roots` whose loop has constant bounds."""
    loops = [loop for loop in find_nodes(Loop, roots) if not isinstance(loop.index, Tile)]
    return {loop.index: span for loop in loops if (span := get_static_range(loop)) is not None}


def build_grid_points(values: Iterable[Value], ranges: Mapping[Node, range]) -> Bindings:
    """Return an open mesh, as from `np.ix_`, over the indices in `ranges` that `values` use."""
    used = frozenset().union(*(value.free for value in values))
    indices = [index for index in ranges if index in used]
    axes = np.ix_(*(np.arange(ranges[index].start, ranges[index].stop) for index in indices))
    return dict(zip(indices, axes, strict=True))


def evaluate_scalar(value: Value, bindings: Bindings) -> NDArray[Any] | None:
    """Evaluate the scalar `value` at every point of `bindings`, whose arrays broadcast together.

    Returns None if `value` depends on an unbound node or on an operation that NumPy lacks.
    """
    node_values: dict[Node, Any] = dict(bindings)
    with np.errstate(all="ignore"):
        for node, function, operands in _list_evaluation_steps(value, frozenset(bindings)):
            if function is None:
                return None
            node_values[node] = function(*map(node_values.__getitem__, operands))
    return np.asarray(node_values[value])


@functools.lru_cache(1024)  # Host checks evaluate the same `value` on every call.
def _list_evaluation_steps(
    value: Value, bound: frozenset[Node]
) -> list[tuple[Node, Any, list[Node]]]:
    nodes = walk_nodes([value], stop=bound.__contains__)
    return [(x, get_numpy_function(x), [*x.get_operands()]) for x in nodes if x not in bound]


def get_numpy_function(node: Node) -> Callable[..., Any] | None:
    """Return the NumPy function that computes `node` from its operands' values, or None."""
    match node:
        case Const(number):
            return lambda: np.asarray(number)
        case Elementwise(op):
            return getattr(np, op, None)
        case Cast(_, to) if to in (DType.BOOL, DType.INT32, DType.FLOAT32):
            return lambda operand: np.asarray(operand).astype(to.value)
        case Load(buffer, index) if 0 not in buffer.shape:
            return _load_clamped if len(index) != 1 else lambda table, i: table.take(i, mode="clip")
    return None


def _load_clamped(table: NDArray[Any], *index: Any) -> Any:
    return table.take(np.ravel_multi_index(index, table.shape, mode="clip"))

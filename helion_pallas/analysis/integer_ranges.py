"""Static bounds on every integer value of a program, host code and kernels together.

Besides interval arithmetic, the analysis uses one fact about valid calls: a loop bound or an
unmasked index fits 32 bits. Such a value is a *position*, and so are sums and differences of
positions. This is what shows that int64 offsets need only one word.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from helion_pallas.ir.direct import Bind, DynamicSlice, Gather, Scatter, TileSize
from helion_pallas.ir.graph import find_nodes, walk_nodes, walk_unconditional
from helion_pallas.ir.host import (
    Concat,
    CumSum,
    Launch,
    LaunchResult,
    Reshape,
    Slice,
    Uninitialized,
)
from helion_pallas.ir.indices import MAX_INDEX
from helion_pallas.ir.nodes import (
    Broadcast,
    Cast,
    Const,
    Declared,
    Elementwise,
    Iota,
    Load,
    Loop,
    LoopResult,
    Node,
    Permute,
    Reduce,
    Store,
    TileBound,
    TileIndex,
    Value,
)
from helion_pallas.ir.ops import DType


class Interval(NamedTuple):
    """Inclusive bounds on every element of an integer value."""

    lower: int
    upper: int

    def contains_interval(self, other: Interval) -> bool:
        return self.lower <= other.lower and other.upper <= self.upper

    def clamp_interval(self, other: Interval) -> Interval:
        """Return `other`, with both of its bounds clamped to this interval."""
        return Interval(*(min(max(bound, self.lower), self.upper) for bound in other))


INT32_RANGE = Interval(*DType.INT32.limits)
# This range excludes both limits of int32, so comparing a position with a saturated value is exact.
POSITION_RANGE = Interval(INT32_RANGE.lower + 1, INT32_RANGE.upper - 1)
_MAX_POSITION_CONSTANT = 2**24
# Programs are shared between array sizes, so no bound may depend on the length of an axis.
_AXIS_LENGTHS = Interval(0, INT32_RANGE.upper)
_ADDITIVE_OPS = ("add", "subtract", "negative", "abs", "minimum", "maximum", "where")

# The nodes that only move the elements of their `value` operand.
DATA_MOVEMENT = (Permute, Broadcast, DynamicSlice, Reshape, Slice)


class ProgramGraph:
    """The nodes of host code and of all kernels, each after the nodes that its value depends on.

    Attributes:
        nodes: The nodes in topological order.
        sources: For a buffer, its contents at launch. For a variable, its initial value.
        yields: For a loop-carried variable, its value after an iteration.
        stores: For a buffer, the stores and atomics that write it.
    """

    def __init__(self, results: Sequence[Value]) -> None:
        self.sources: dict[Node, Value] = {}
        self.yields: dict[Node, Value] = {}
        self.stores: dict[Node, list[Store | Scatter]] = {}
        for launch in find_nodes(Launch, results):
            self.sources |= zip(launch.buffers, launch.inputs, strict=True)
            for node in walk_nodes(launch.kernel.effects):
                self._record_bindings(node)
        self.nodes = list(walk_nodes(results, operands=self._get_dependences))

    def _record_bindings(self, node: Node) -> None:
        match node:
            case Loop():
                self.sources |= zip(node.iter_args, node.init_args, strict=True)
                self.yields |= zip(node.iter_args, node.yields, strict=True)
            case Bind(variable, value):
                self.sources[variable] = value
            case Store(buffer) | Scatter(buffer):
                self.stores.setdefault(buffer, []).append(node)
                self.sources |= dict.fromkeys(node.defines, buffer)

    def _get_dependences(self, node: Node) -> Iterable[Node]:
        if isinstance(node, Launch):
            return (*node.get_operands(), *node.kernel.effects)
        return [self.sources[node]] if node in self.sources else node.get_operands()


def compute_ranges(graph: ProgramGraph) -> dict[Node, Interval]:
    """Return an interval for each integer or boolean value in `graph`.

    The interval of a buffer includes the values that are stored to it.
    """
    positions = _find_positions(graph)
    # Loop-carried variables and written buffers start from their initial range. One that grows
    # is widened to its new range once, and then to the range of its dtype.
    assumed: dict[Node, Interval] = {}
    widening_counts = Counter[Node]()
    while True:
        ranges: dict[Node, Interval] = {}
        for node in graph.nodes:
            if isinstance(node, Value) and not node.dtype.is_float:
                interval = assumed.get(node) or _compute_range(node, graph, ranges)
                if not _get_dtype_range(node).contains_interval(interval):
                    interval = _get_dtype_range(node)
                ranges[node] = (
                    POSITION_RANGE.clamp_interval(interval) if node in positions else interval
                )
        grown = _find_grown_ranges(graph, ranges)
        if not grown:
            return ranges
        widening_counts.update(grown.keys())
        for value, interval in grown.items():
            assumed[value] = interval if widening_counts[value] == 1 else _get_dtype_range(value)


def _find_grown_ranges(
    graph: ProgramGraph, ranges: Mapping[Node, Interval]
) -> dict[Value, Interval]:
    """Return the required range of each variable and buffer that is assigned outside its range."""
    grown = {}
    for node in (*graph.yields, *graph.stores):
        if not (isinstance(node, Value) and node in ranges):
            continue
        assigned = [ranges[graph.yields[node]]] if node in graph.yields else []
        for store in graph.stores.get(node, ()):
            is_combined = getattr(store, "atomic", None) in ("add", "and", "or", "xor")
            assigned.append(_get_dtype_range(node) if is_combined else ranges[store.value])
        if not ranges[node].contains_interval(required := _compute_hull([ranges[node], *assigned])):
            grown[node] = required
    return grown


def _get_dtype_range(value: Value) -> Interval:
    return Interval(*value.dtype.limits)


def _compute_hull(intervals: Iterable[Iterable[int]]) -> Interval:
    bounds = [bound for interval in intervals for bound in interval]
    return Interval(min(bounds), max(bounds))


def _compute_range(node: Value, graph: ProgramGraph, ranges: Mapping[Node, Interval]) -> Interval:
    """Return the range of `node` if nothing overflows, given the `ranges` of its operands."""
    match node:
        case _ if node in graph.sources:
            return ranges[graph.sources[node]]
        case Const(number):
            return Interval(int(number), int(number))
        case Uninitialized():
            return Interval(0, 0)
        case Iota():
            return Interval(0, POSITION_RANGE.upper)
        case Load(buffer) | Gather(buffer):  # An element outside the array reads as zero.
            return _compute_hull([ranges[buffer], [0]])
        case LaunchResult(_, buffer):
            return ranges[buffer]
        case LoopResult(loop, position):
            return ranges[loop.iter_args[position]]
        case Concat(parts):
            return _compute_hull(ranges[part] for part in parts)
        case Reduce("sum", value) | CumSum(value):
            return _multiply_ranges(ranges[value], _AXIS_LENGTHS)
        case Cast(value) | Reduce(_, value) if value in ranges:
            return ranges[value]
        case Elementwise(op, args) if node.dtype is not DType.BOOL:
            interval = _compute_elementwise_range(op, [ranges[x] for x in args])
            return interval or _get_dtype_range(node)
        case _ if isinstance(node, DATA_MOVEMENT):
            return ranges[node.value]
    return _get_dtype_range(node)


def _multiply_ranges(a: Interval, b: Interval) -> Interval:
    return _compute_hull([x * y for x in a] for y in b)


def _compute_elementwise_range(op: str, operands: Sequence[Interval]) -> Interval | None:
    """Return the range of `op` on `operands` if nothing overflows, or None if it is unknown."""
    match op, operands:
        case "add", [a, b]:
            return Interval(a.lower + b.lower, a.upper + b.upper)
        case "subtract", [a, b]:
            return Interval(a.lower - b.upper, a.upper - b.lower)
        case "multiply", [a, b]:
            return _multiply_ranges(a, b)
        case "negative", [a]:
            return Interval(-a.upper, -a.lower)
        case "invert", [a]:
            return Interval(~a.upper, ~a.lower)
        case "abs", [a]:
            return Interval(0, max(-a.lower, a.upper))
        case "sign", _:
            return Interval(-1, 1)
        case "minimum", [a, b]:
            return Interval(min(a.lower, b.lower), min(a.upper, b.upper))
        case "maximum", [a, b]:
            return Interval(max(a.lower, b.lower), max(a.upper, b.upper))
        case "where", [_, a, b]:
            return _compute_hull([a, b])
        case "floor_divide", [a, b] if b.lower > 0:
            return _compute_hull([x // y for x in a] for y in b)
        case "floor_divide", [a, _]:
            return _compute_hull([a, [-a.lower, -a.upper]])
        case "remainder", [_, b]:
            return Interval(min(b.lower + 1, 0), max(b.upper - 1, 0))
        case "bitwise_and", _ if any(x.lower >= 0 for x in operands):
            return Interval(0, min(x.upper for x in operands if x.lower >= 0))
        case "bitwise_and" | "bitwise_or" | "bitwise_xor", _:
            lower, upper = _compute_hull(operands)
            limit = 1 << max(upper, ~lower).bit_length()
            return Interval(-limit if lower < 0 else 0, limit - 1)
        case "left_shift", [a, b] if Interval(0, 63).contains_interval(b):
            return _compute_hull([x << y for x in a] for y in b)
        case "right_shift", [a, b]:
            counts = b if Interval(0, 63).contains_interval(b) else Interval(0, 63)
            return _compute_hull([x >> y for x in a] for y in counts)
    return None


def _find_positions(graph: ProgramGraph) -> set[Node]:
    """Return the values that fit 32 bits in every valid call."""
    numbers = _number_values(graph.nodes)
    position_numbers = {numbers[node.index] for node in graph.nodes if isinstance(node, Loop)}
    bounds_and_indices = [
        x
        for node in graph.nodes
        if isinstance(node, Launch)
        for x in _find_bounds_and_indices(node)
    ]

    def is_position(node: Node) -> bool:
        return numbers[node] in position_numbers

    previous_count = -1
    while len(position_numbers) != previous_count:
        previous_count = len(position_numbers)
        for node in graph.nodes:
            if _is_built_from_positions(node, is_position):
                position_numbers.add(numbers[node])
        for value in bounds_and_indices:
            # If a position has one term that is not known to be a position, that term is one too.
            while not isinstance(value, Declared):
                position_numbers.add(numbers[value])
                terms = _get_linear_terms(value)
                unknown = terms if len(terms) == 1 else [x for x in terms if not is_position(x)]
                if len(unknown) != 1:
                    break
                (value,) = unknown
    return set(filter(is_position, graph.nodes))


def _number_values(nodes: Iterable[Node]) -> dict[Node, int]:
    """Return the value number of each node. Equal expressions, such as two loads, share one."""
    numbers: dict[Node, int] = {}
    table: dict[object, int] = {}

    def encode_attribute(attribute: object) -> object:
        if isinstance(attribute, tuple):
            return tuple(map(encode_attribute, attribute))
        return numbers[attribute] if isinstance(attribute, Node) else (attribute,)

    for node in nodes:
        key: object = node
        if isinstance(node, Value) and not isinstance(node, Declared):
            key = type(node), encode_attribute(tuple(node.get_attributes().values()))
        numbers[node] = table.setdefault(key, len(table))
    return numbers


def _find_bounds_and_indices(launch: Launch) -> Iterable[Value]:
    """Yield the loop bounds, and the indices of unmasked accesses outside `if` and `while`."""
    for node in walk_nodes(launch.kernel.effects):
        if isinstance(node, Loop):
            yield from (node.begin, node.end)
    for node in walk_unconditional(launch.kernel.effects):
        if isinstance(node, Load | Store) or (isinstance(node, Gather | Scatter) and not node.mask):
            # An index into a longer axis may overflow, until `delinearize_indices` splits it.
            axes = zip(node.index, node.buffer.type.static_shape, strict=True)
            yield from (index for index, size in axes if size <= MAX_INDEX)


def _get_linear_terms(value: Value) -> Sequence[Value]:
    match value:
        case Elementwise("add" | "subtract" | "negative", args):
            return args
        case Elementwise("multiply", (term, Const(factor)) | (Const(factor), term)) if factor:
            return [term]
        case Cast(term, to, implicit) if not term.dtype.is_float:
            return [term] if implicit or to is DType.INT64 else []
        case Permute(term) | Broadcast(term) | Reduce("max", term):
            return [term]
    return []


def _is_built_from_positions(node: Node, is_position: Callable[[Node], bool]) -> bool:
    match node:
        case Value() if node.dtype.is_float:
            return False
        case TileIndex() | TileBound() | TileSize() | Iota():
            return True
        case Const(number):
            return abs(number) <= _MAX_POSITION_CONSTANT
        case Value() if node.dtype.itemsize < 4:
            return True
        case Elementwise(op, args) if op in _ADDITIVE_OPS:
            return all(is_position(x) for x in args if x.dtype is not DType.BOOL)
        case Elementwise("floor_divide", (operand, _)) | Elementwise("remainder", (_, operand)):
            return is_position(operand)
        case Cast(value) | Permute(value) | Broadcast(value) | Reduce("max" | "min", value):
            return is_position(value)
    return False

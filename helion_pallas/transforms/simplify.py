"""Constant folding, algebraic simplification and common subexpression elimination."""

import itertools
from collections.abc import Iterable

from helion_pallas.ir import build
from helion_pallas.ir.graph import (
    Rule,
    find_nodes,
    replace_effects,
    substitute_nodes,
    transform_nodes,
    walk_nodes,
)
from helion_pallas.ir.indices import evaluate_scalar, get_static_range, is_const
from helion_pallas.ir.nodes import (
    Broadcast,
    Cast,
    Const,
    Declared,
    Elementwise,
    Iota,
    Kernel,
    Loop,
    LoopResult,
    Node,
    Permute,
    TileIndex,
    Value,
    Var,
)
from helion_pallas.ir.ops import ELEMENTWISE, DType

# Adding a constant below this magnitude to an index does not overflow int32.
_MAX_COMPARISON_CONSTANT = 2**30
# A longer expression, such as a hash, costs more to recompute along another axis than to relayout.
_MAX_INDEX_NODES = 64


def simplify(kernel: Kernel) -> Kernel:
    return replace_effects(kernel, simplify_nodes(kernel.effects))


def simplify_nodes[N: Node](roots: Iterable[N]) -> tuple[N, ...]:
    """Return `roots` simplified to a fixed point, with equal expressions as one node."""
    values_by_key: dict[tuple[object, ...], Value] = {}
    simplified_nodes: set[Node] = set()

    def simplify_node(node: Node, get_simplified: Rule) -> Node:
        if node in simplified_nodes:
            return node
        node = node.map_operands(get_simplified)
        if isinstance(node, Value) and not isinstance(node, Declared):
            key = _compute_key(node)
            if key not in values_by_key:
                replacement = _simplify_value(node)
                if replacement is None:
                    values_by_key[key] = node
                else:
                    (values_by_key[key],) = simplify_graph([_copy_debug_info(replacement, node)])
            node = values_by_key[key]
        simplified_nodes.add(node)
        return node

    def simplify_graph[M: Node](nodes: Iterable[M]) -> tuple[M, ...]:
        return transform_nodes(nodes, simplify_node, stop=simplified_nodes.__contains__)

    return simplify_graph(roots)


def _compute_key(node: Value) -> tuple[object, ...]:
    """Return a hashable key that is equal for nodes that compute the same value."""
    match node:
        case Elementwise("add" | "multiply" as op, args):
            return op, frozenset(args)
        case Elementwise(op, args):
            return op, args, node.derivative
        case Const(value, dtype):
            return repr(value), dtype  # 0.0 == -0.0, but their reprs differ.
        case Broadcast():  # A broadcast costs nothing, so two accumulators keep their own names.
            return Broadcast, node.name, *node.get_attributes().values()
    return type(node), *node.get_attributes().values()


def _simplify_value(node: Value) -> Value | None:
    """Return the result of the first rewrite rule that matches `node`, or None."""
    match node:
        case Elementwise(_, args) if all(isinstance(arg, Const) for arg in args):
            return _fold_constant(node)
        case Cast(Const()):
            return _fold_constant(node)
        case Elementwise("bitwise_and" | "bitwise_or" | "invert") if node.dtype is DType.BOOL:
            return _simplify_boolean(node)
        case Elementwise(
            "where", (Const(condition) | Broadcast(Const(condition)), true_value, false_value)
        ):
            return build.broadcast_to(true_value if condition else false_value, node.shape)
        case Elementwise("multiply" | "divide", (x, Const(1))) | Elementwise(
            "multiply", (Const(1), x)
        ):
            return x
        # Only for integers: on floats, adding 0.0 changes -0.0 and flooring changes fractions.
        case Elementwise("add" | "subtract", (x, y)) if node.dtype is DType.INT32 and is_const(
            y, 0
        ):
            return x
        case Elementwise("add", (x, y)) if node.dtype is DType.INT32 and is_const(x, 0):
            return y
        case Elementwise("floor_divide", (x, y)) if node.dtype is DType.INT32 and is_const(y, 1):
            return x
        # `column - row < c` becomes `column < row + c`, which needs no matrix of differences.
        case Elementwise(
            op, (Elementwise("subtract", (x, y)) as difference, Const(limit) as bound)
        ) if (
            ELEMENTWISE[op].kind == "comparison"
            and difference.dtype is DType.INT32
            and difference.shape not in (x.shape, y.shape)
            and abs(limit) < _MAX_COMPARISON_CONSTANT
            and _is_index_arithmetic(difference)
        ):
            return build.apply(op, x, build.apply("add", y, bound))
        # An implicit rounding is dropped, so arithmetic stays in float32 between explicit casts.
        case Cast(Cast(source, DType.BFLOAT16 | DType.FLOAT16, implicit=True), DType.FLOAT32):
            return build.cast_value(source, DType.FLOAT32)
        case Broadcast(value, dims) if value.shape == dims:
            return value
        case Permute():
            return _simplify_view(node)
        case LoopResult(Loop(Var()) as loop, index) if _is_unrollable_once(loop):
            initial_values: dict[Node, Value] = {loop.index: loop.begin}
            initial_values.update(zip(loop.iter_args, loop.init_args, strict=True))
            return substitute_nodes([loop.yields[index]], initial_values)[0]
    return None


def _is_unrollable_once(loop: Loop) -> bool:
    """Return whether `loop` has one iteration, and no effect, condition or nested loop."""
    loop_range = get_static_range(loop)
    if loop_range is None or len(loop_range) != 1:
        return False
    return not (loop.effects or loop.condition or find_nodes(Loop, loop.yields))


def _simplify_boolean(node: Elementwise) -> Value | None:
    match node.op, node.args:
        case "invert", (Elementwise("invert", (x,)),):
            return x
        case "invert", (Broadcast(Const(value), dims),):
            return Broadcast(build.make_const(not value, DType.BOOL), dims)
        case op, (Const(value) | Broadcast(Const(value)) as constant, x) | (
            x,
            Const(value) | Broadcast(Const(value)) as constant,
        ):
            absorbing_value = op == "bitwise_or"
            return build.broadcast_to(constant if value == absorbing_value else x, node.shape)
    return None


def _simplify_view(view: Permute) -> Value | None:
    value, axes = view.value, view.axes
    if axes == tuple(range(len(value.shape))):
        return value
    if not value.shape:
        return Broadcast(value, view.shape)
    match value:
        case Permute(source, inner_axes):
            return Permute(
                source, tuple(None if axis is None else inner_axes[axis] for axis in axes)
            )
        case Broadcast(scalar) if not scalar.shape:
            return Broadcast(scalar, view.shape)
        # Indices can be generated along any axis, whereas moving them to it is a relayout.
        case Elementwise() | Cast() if _is_index_arithmetic(value):
            views: dict[Node, Node] = {}
            for operand in value.get_operands():
                if isinstance(operand, Value) and operand.shape:
                    views[operand] = Permute(operand, axes)
            return value.map_operands(lambda operand: views.get(operand, operand)).replace(name="")
    return None


def _is_index_arithmetic(value: Value) -> bool:
    """Return whether `value` is a short elementwise expression of iotas and scalars."""

    def is_leaf(node: Node) -> bool:
        return isinstance(node, Iota | TileIndex) or (isinstance(node, Value) and not node.shape)

    nodes = list(itertools.islice(walk_nodes([value], is_leaf), _MAX_INDEX_NODES))
    if value not in nodes:  # `walk_nodes` yields `value` last, so the expression is too long.
        return False
    return all(is_leaf(node) or isinstance(node, Elementwise | Cast | Permute) for node in nodes)


def _fold_constant(node: Value) -> Value | None:
    number = evaluate_scalar(node, {})
    return None if number is None else build.make_const(number.item(), node.dtype)


def _copy_debug_info(replacement: Value, original: Value) -> Value:
    """Return `replacement` with the name and location of `original`, if it has no location."""
    if replacement.location or isinstance(replacement, Declared):
        return replacement
    return replacement.replace(name=original.name, location=original.location)

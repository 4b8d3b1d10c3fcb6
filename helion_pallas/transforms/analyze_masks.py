"""Derive block sparsity from the masks in a kernel's inner loop.

A kernel masks with `torch.where` in a loop over all keys. For each mask, this pass assumes that it
masks out the whole block, and checks whether the iteration then leaves every loop-carried value
unchanged. If so, interval arithmetic on the tile bounds gives two scalar predicates: whether the
block can have an unmasked element (non-empty), and whether all its elements are unmasked (full).
"""

import math
from collections.abc import Callable, Iterable, Iterator

from helion_pallas.analysis.exponentials import is_positive
from helion_pallas.analysis.value_ranges import FALSE, TRUE, compute_condition_range
from helion_pallas.ir import build
from helion_pallas.ir.direct import Bind, Gather, Scatter
from helion_pallas.ir.graph import replace_effects, rewrite, substitute_nodes, walk_nodes
from helion_pallas.ir.nest import AttentionLoopNest
from helion_pallas.ir.nodes import (
    BlockSparsity,
    BoundaryMask,
    Broadcast,
    Cast,
    Const,
    Dot,
    Elementwise,
    Kernel,
    Loop,
    LoopResult,
    Node,
    Permute,
    Reduce,
    Tile,
    Value,
)
from helion_pallas.ir.ops import DType, get_identity
from helion_pallas.transforms.simplify import simplify_nodes

# The result of constant propagation for a value: the number in every element, or an equal value.
type Fact = float | Node


def analyze_masks(kernel: Kernel) -> Kernel:
    """Attach the block predicates and an unmasked body to the inner loop of `kernel`."""
    nest = AttentionLoopNest.from_kernel(kernel)
    inner = nest.inner
    if inner is None:
        return kernel

    def is_invariant(node: Node) -> bool:
        """Return whether `node` is a scalar that depends on no head and no tile."""
        return isinstance(node, Value) and not node.shape and node.free <= {nest.sequences.index}

    sparsity = derive_block_sparsity(inner, is_invariant)
    if sparsity is None:
        return kernel
    loop = inner.replace(sparsity=sparsity)
    return replace_effects(kernel, substitute_nodes(kernel.effects, {inner: loop}))


def analyze_masks_of_each_loop(kernel: Kernel) -> Kernel:
    """Attach block predicates to each tile loop of `kernel`, a nest of any depth."""

    def analyze_loop(loop: Node) -> Node:
        if not isinstance(loop, Loop) or not isinstance(loop.index, Tile):
            return loop

        def is_invariant(node: Node) -> bool:
            return isinstance(node, Value) and not node.shape and node.free <= loop.free

        sparsity = derive_block_sparsity(loop, is_invariant)
        if sparsity is None:
            return loop
        has_inner_loop = any(
            isinstance(x, Loop) and x.free & loop.binds for x in walk_nodes(loop.body)
        )
        if loop.effects or has_inner_loop:
            sparsity = sparsity.replace(is_full_block=FALSE, unmasked_yields=loop.yields)
        return loop.replace(sparsity=sparsity)

    return replace_effects(kernel, rewrite(kernel.effects, analyze_loop))


def derive_block_sparsity(
    inner: Loop, is_invariant: Callable[[Node], bool]
) -> BlockSparsity | None:
    """Return the block predicates of the tile loop `inner`, or None if its masks give none.

    The predicates use tile bounds, and the scalars that `is_invariant` accepts.
    """

    def build_may_equal(mask: Value, value: bool) -> Value:
        """Build a scalar that is false only if no element of `mask` equals `value`."""
        bounds = compute_condition_range(mask, is_invariant)
        return bounds.upper if value else build.apply("invert", bounds.lower)

    nonempty_conditions = []
    full_conditions = []
    full_block_values = {}
    for mask in _find_masks(inner):
        for masked_value in (False, True):
            if not _is_identity_iteration(inner, {mask: float(masked_value)}):
                continue
            nonempty_conditions.append(build_may_equal(mask, not masked_value))
            for conjunct, value in split_conjunction(mask, not masked_value):
                may_differ = build_may_equal(conjunct, not value)
                (all_equal,) = simplify_nodes([build.apply("invert", may_differ)])
                if isinstance(all_equal, Const) and not all_equal.value:
                    continue
                full_conditions.append(all_equal)
                constant = TRUE if value else FALSE
                full_block_values[conjunct] = build.broadcast_to(constant, conjunct.shape)

    is_nonempty_block, is_full_block = simplify_nodes(
        [_build_conjunction(nonempty_conditions), _build_conjunction(full_conditions)]
    )
    if not full_block_values and isinstance(is_nonempty_block, Const) and is_nonempty_block.value:
        return None
    unmasked_yields = _rebind_copied_loops(substitute_nodes(inner.yields, full_block_values), inner)
    return BlockSparsity(is_nonempty_block, is_full_block, unmasked_yields)


def _build_conjunction(conditions: list[Value]) -> Value:
    conjunction: Value = TRUE
    for condition in conditions:
        conjunction = build.apply("bitwise_and", conjunction, condition)
    return conjunction


def _find_masks(inner: Loop) -> list[Value]:
    """Return the boolean operands of numeric values in `inner` that have its tile as an axis."""
    masks = []
    for node in walk_nodes([*inner.yields, *inner.effects], lambda x: inner.index not in x.free):
        if not isinstance(node, Value) or node.dtype is DType.BOOL:
            continue
        for operand in node.get_operands():
            if not isinstance(operand, Value) or operand.dtype is not DType.BOOL:
                continue
            # The bounds of a tile of a nested loop are not in scope in the predicates.
            tiles = {x for x in operand.free if isinstance(x, Tile)}
            is_in_scope = tiles <= inner.free | {inner.index}
            if inner.index in operand.shape and is_in_scope and operand not in masks:
                masks.append(operand)
    return masks


def split_conjunction(mask: Value, value: bool) -> Iterator[tuple[Value, bool]]:
    """Yield the (operand, required value) pairs that must all hold for `mask` to equal `value`.

    The tile bounds may decide some of these conjuncts and not others.
    """
    match mask:
        case Elementwise("invert", (operand,)):
            yield from split_conjunction(operand, not value)
        case Elementwise(op, args) if op == ("bitwise_and" if value else "bitwise_or"):
            for operand in args:
                yield from split_conjunction(operand, value)
        case _:
            yield mask, value


def _rebind_copied_loops(body: tuple[Value, ...], inner: Loop) -> tuple[Value, ...]:
    """Give new variables to each loop in `body` that is not also in `inner`.

    Such a loop is a modified copy of one in `inner`, and only one loop may bind a variable.
    """
    shared_nodes = set(walk_nodes(inner.yields))
    new_variables = {}
    for node in walk_nodes(body):
        if isinstance(node, Loop) and node not in shared_nodes:
            for variable in node.binds:
                new_variables[variable] = variable.replace()
    return substitute_nodes(body, new_variables)


def _is_identity_iteration(loop: Loop, assumptions: dict[Node, Fact]) -> bool:
    """Return whether, under `assumptions`, `loop` changes no loop-carried value and no array."""
    facts = infer_facts([*loop.yields, *loop.effects], assumptions)
    pairs = zip(loop.iter_args, loop.yields, strict=True)
    if not all(facts.get(new, new) is old for old, new in pairs):
        return False
    loads: dict[Fact, Gather] = {}
    for effect in loop.effects:
        match effect:
            case Bind(variable, Gather() as load):
                loads[variable] = load
            case Scatter(atomic="add", old_value=None) if facts.get(effect.value) == 0:
                pass
            case Scatter(atomic=None) if load_fact := loads.get(facts.get(effect.value, 0.0)):
                # The store must write back the elements that this iteration loaded.
                address = load_fact.buffer, load_fact.index, load_fact.mask
                if address != (effect.buffer, effect.index, effect.mask):
                    return False
            case _:
                return False
    return True


def infer_facts(roots: Iterable[Node], assumptions: dict[Node, Fact]) -> dict[Node, Fact]:
    """Return `assumptions`, and the facts that follow from them for the nodes under `roots`."""
    facts = dict(assumptions)

    def get_fact(node: Node) -> Fact:
        return facts.get(node, node)

    for node in walk_nodes(roots, stop=assumptions.__contains__):
        if node not in assumptions and (fact := _infer_fact(node, get_fact)) is not None:
            facts[node] = fact
    return facts


def _infer_fact(node: Node, get_fact: Callable[[Node], Fact]) -> Fact | None:
    """Return the fact for `node` that follows from those of its operands, or None.

    Two rules assume finite values, which IEEE arithmetic does not: zero times any value is zero,
    and a running maximum is finite.
    """
    match node:
        case Const(value):
            return float(value)
        case Cast(value) if get_fact(value) in (0, 1):
            return get_fact(value)
        case Cast(value) if node.dtype.is_float and get_fact(value) == -math.inf:
            return -math.inf
        case Permute(value) | Broadcast(value) if isinstance(get_fact(value), float):
            return get_fact(value)
        case BoundaryMask(value, _, fill) if get_fact(value) == fill:
            return float(fill)
        case Reduce(op, value) if get_fact(value) == get_identity(op, node.dtype):
            return get_fact(value)
        case Dot(lhs, rhs) if 0 in (get_fact(lhs), get_fact(rhs)):
            return 0.0
        case LoopResult(loop, index) if get_fact(loop.yields[index]) is loop.iter_args[index]:
            return get_fact(loop.init_args[index])
        case Elementwise("multiply", (x, factor)) if get_fact(x) == -math.inf and is_positive(
            factor
        ):
            return -math.inf
        case Elementwise(op, args):
            fact = _infer_elementwise_fact(op, [get_fact(arg) for arg in args])
            # `node` does not equal an operand that it broadcasts to a larger shape.
            if isinstance(fact, Value) and fact.shape != node.shape:
                return None
            return fact
    return None


def _infer_elementwise_fact(op: str, operands: list[Fact]) -> Fact | None:
    match op, operands:
        case "where", [float(condition), true_value, false_value]:
            return true_value if condition else false_value
        case "add" | "subtract", [x, 0]:
            return x
        case "add", [0, x]:
            return x
        case "multiply", [0, _] | [_, 0]:
            return 0.0
        case "multiply", [x, 1] | [1, x]:
            return x
        case "divide" | "negative" | "tanh", [0, *_]:
            return 0.0
        case "maximum", [x, y] if -math.inf in (x, y):
            return y if x == -math.inf else x
        case "minimum", [x, y] if math.inf in (x, y):
            return y if x == math.inf else x
        case "subtract", [Node() as x, y] if x is y:
            return 0.0
        case "subtract", [x, Node()] if x == -math.inf:
            return x
        case "add", [Node(), x] | [x, Node()] if x == -math.inf:
            return x
        case "exp" | "exp2", [x] if x in (0, -math.inf):
            return 1.0 if x == 0 else 0.0
    return None

"""Split loops into sums, maxima and minima, whose iterations can be differentiated in any order.

An online softmax becomes two loops: its maximum, and sums of terms that are relative to the final
maximum. The backward then needs only the final state.
"""

import functools
from collections.abc import Callable, Collection, Container

from helion_pallas.ir import build
from helion_pallas.ir.build import apply
from helion_pallas.ir.direct import Scatter
from helion_pallas.ir.graph import find_nodes, rewrite, substitute_nodes, walk_nodes
from helion_pallas.ir.nodes import (
    Cast,
    Dot,
    Elementwise,
    Loop,
    LoopResult,
    Node,
    Reduce,
    Store,
    Type,
    Value,
    Var,
)
from helion_pallas.ir.ops import DType, get_identity
from helion_pallas.transforms.analyze_masks import infer_facts
from helion_pallas.transforms.autodiff.cotangents import Cotangent, mask_value
from helion_pallas.transforms.autodiff.scopes import (
    build_result,
    find_state_dependences,
    prune_loop,
)
from helion_pallas.transforms.autodiff.shift_invariance import (
    INVARIANT,
    Kind,
    create_unit_shift,
    decide_guard,
    infer_changes,
)
from helion_pallas.transforms.simplify import simplify_nodes

_COMBINING_OPS = {"sum": ("add", "subtract"), "max": ("maximum",), "min": ("minimum",)}
# A recomputed value may differ from the forward's by rounding. Within this ratio, it is a tie.
_TIE_TOLERANCE = 2.0**-20
_EXACT_OPS = ("add", "subtract", "negative", "abs", "maximum", "minimum", "where")

type Combine = Callable[[str, Value, Value], Value]


class _NoMatch(Exception):
    """A loop-carried value is not updated by the expected operations."""


def _rebuild_update(
    value: Value, variable: Var, ops: Collection[str], base: Value, combine: Combine
) -> Value:
    """Rebuild `value`, a chain of `ops` that starts at `variable`, or raise `_NoMatch`.

    The new chain starts at `base`. Each step becomes `combine(op, chain so far, other operand)`.
    """

    def rebuild_operand(operand: Value) -> Value:
        return _rebuild_update(operand, variable, ops, base, combine)

    match value:
        case _ if value is variable:
            return base
        case Cast(source) if type(value) is Cast and value.dtype.is_float and source.dtype.is_float:
            return rebuild_operand(source)
        case Elementwise("where", (condition, *branches)) if variable not in condition.free:
            return apply("where", condition, *map(rebuild_operand, branches))
        case Elementwise(op, (chain, term)) if op in ops and variable not in term.free:
            return combine(op, rebuild_operand(chain), term)
        case Elementwise(op, (term, chain)) if op in ops and op != "subtract":
            if variable not in term.free:
                return combine(op, rebuild_operand(chain), term)
        case LoopResult(loop, position) if _starts_from(loop, position, variable):
            inner = loop.iter_args[position]
            init = build.broadcast_to(rebuild_operand(loop.init_args[position]), value.shape)
            state = Var(init.type, name=inner.name)
            inner_ops = [op for op in ops if op != "multiply"]
            update = _rebuild_update(loop.yields[position], inner, inner_ops, state, combine)
            return LoopResult(_build_loop(loop, {state: (init, update)}), 0)
    raise _NoMatch


def _starts_from(loop: Loop, position: int, variable: Var) -> bool:
    """Return whether state `position` of `loop` depends on `variable` only by its initial value."""
    if loop.condition is not None or loop.effects:
        return False
    if variable in loop.yields[position].free | loop.begin.free | loop.end.free:
        return False
    return find_state_dependences(loop, [loop.iter_args[position]]) == [position]


def _build_loop(header: Loop, updates: dict[Var, tuple[Value, Value]]) -> Loop:
    """Return a loop over the range of `header`. `updates` has each variable's init and yield."""

    def convert_value(value: Value, variable: Var) -> Value:
        return build.broadcast_to(build.cast_value(value, variable.dtype), variable.shape)

    return header.replace(
        iter_args=tuple(updates),
        init_args=tuple(convert_value(init, x) for x, (init, _) in updates.items()),
        yields=tuple(convert_value(update, x) for x, (_, update) in updates.items()),
        effects=(),
    )


def _is_reduced_by(loop: Loop, variable: Var, reduction: str) -> bool:
    """Return whether `loop` combines `variable` with terms that depend on no loop-carried value."""
    update = loop.yields[loop.iter_args.index(variable)]
    try:
        rebuilt = _rebuild_update(update, variable, _COMBINING_OPS[reduction], variable, apply)
    except _NoMatch:
        return False
    return rebuilt.free.intersection(loop.iter_args) == {variable}


def match_reduction(loop: Loop) -> str | None:
    """Return "sum", "max" or "min" if each loop-carried value of `loop` is that reduction."""
    if loop.condition is not None or loop.effects:
        return None
    for reduction in _COMBINING_OPS if len(loop.iter_args) == 1 else ["sum"]:
        if all(_is_reduced_by(loop, variable, reduction) for variable in loop.iter_args):
            return reduction
    return None


def split_reductions[N: Node](roots: tuple[N, ...]) -> tuple[N, ...]:
    """Give the sums, and each maximum and minimum, of every loop without effects their own loop.

    The new loops keep the variables of the original, which identify equal results.
    """
    split_loop = functools.cache(_split_loop)

    def split_result(node: Node) -> Node:
        if not isinstance(node, LoopResult) or node.loop.effects or node.loop.condition:
            return node
        return split_loop(node.loop)[node.loop.iter_args[node.position]]

    return rewrite(roots, split_result)


def _split_loop(loop: Loop) -> dict[Var, Value]:
    """Return an equivalent of the final value of each loop-carried variable of `loop`."""
    condition, body = _match_conditional_body(loop)
    results: dict[Var, Value] = {}
    for variable in loop.iter_args:
        is_extremum = any(_is_reduced_by(loop, variable, x) for x in ("max", "min"))
        is_separate = find_state_dependences(loop, [variable]) == [loop.iter_args.index(variable)]
        if is_extremum and is_separate and not _is_reduced_by(loop, variable, "sum"):
            results[variable] = build_result(prune_loop(loop, [variable]), variable)
    extrema = dict(results)
    sums: dict[Var, tuple[Value, Value]] = {}
    for position, variable in enumerate(loop.iter_args):
        if variable in extrema or not variable.dtype.is_float:
            continue
        if _is_reduced_by(loop, variable, "sum"):
            sums[variable] = loop.init_args[position], loop.yields[position]
            continue
        for extremum, final_value in extrema.items():
            if rescaled := _match_rescaled_sum(body, variable, extremum, final_value):
                init, term = rescaled
                sums[variable] = init, apply("add", variable, mask_value(term, condition))
    sum_loop = _build_loop(loop, sums)
    if sum_loop.free.isdisjoint(loop.iter_args):
        results |= {variable: build_result(sum_loop, variable) for variable in sums}
    others = [variable for variable in loop.iter_args if variable not in results]
    sequential_loop = prune_loop(loop, others)
    return results | {variable: build_result(sequential_loop, variable) for variable in others}


def _match_conditional_body(loop: Loop) -> tuple[Value, Loop]:
    """Return the condition of an `if` around the whole body of `loop`, and `loop` without it."""
    conditions, yields = set(), []
    for variable, update in zip(loop.iter_args, loop.yields, strict=True):
        match update:
            case Elementwise("where", (condition, new, old)) if old is variable:
                conditions.add(condition)
                yields.append(new)
    if len(conditions) == 1 and len(yields) == len(loop.yields):
        (condition,) = conditions
        has_same_types = [x.type for x in yields] == [x.type for x in loop.yields]
        if not condition.shape and condition.free.isdisjoint(loop.iter_args) and has_same_types:
            return condition, loop.replace(yields=tuple(yields))
    return build.make_const(True, DType.BOOL), loop


def _match_rescaled_sum(
    loop: Loop, variable: Var, extremum: Var, final_extremum: Value
) -> tuple[Value, Value] | None:
    """Match the update `variable * exp(old - new) + term`, where `term` has the factor `exp(-new)`.

    `old` and `new` are `extremum` before and after an iteration. Returns the initial value and the
    term, both relative to `final_extremum`, or None.
    """
    zero = build.make_const(0, DType.FLOAT32)
    factors: list[Value] = []

    def extract_factor(op: str, chain: Value, operand: Value) -> Value:
        if op != "multiply":
            return operand if chain is zero and op == "add" else apply(op, chain, operand)
        if chain is not zero:
            raise _NoMatch
        factors.append(operand)
        return zero

    position, extremum_position = map(loop.iter_args.index, (variable, extremum))
    new_extremum = loop.yields[extremum_position]
    update = loop.yields[position]
    try:
        term = _rebuild_update(
            update, variable, ("add", "subtract", "multiply"), zero, extract_factor
        )
    except _NoMatch:
        return None
    uses = sum(x is variable for node in walk_nodes([update]) for x in node.get_operands())
    if len(factors) != 1 or uses != 1:
        return None
    (factor,) = factors
    if not _is_rescaling(factor, term, extremum, new_extremum):
        return None
    (term,) = substitute_nodes([term], dict.fromkeys((extremum, new_extremum), final_extremum))
    # Where the extremum is still infinite, the factor is 1 and not NaN.
    identity = get_identity(match_reduction(prune_loop(loop, [extremum])) or "max", DType.FLOAT32)
    is_empty = apply("equal", final_extremum, identity)
    old, new = (
        build.cast_value(apply("where", is_empty, 0.0, x), x.dtype)
        for x in (loop.init_args[extremum_position], final_extremum)
    )
    (factor,) = substitute_nodes([factor], {extremum: old, new_extremum: new})
    if factor.free & loop.binds or not term.free.isdisjoint(loop.iter_args):
        return None
    init = loop.init_args[position]
    return init if infer_facts([init], {}).get(init) == 0 else apply("multiply", init, factor), term


def _is_rescaling(factor: Value, term: Value, old: Var, new: Value) -> bool:
    """Return whether `factor` is `exp(k * (old - new))`, and `term` scales as `exp(-k * new)`."""
    by_old = infer_changes([factor, term], {old: create_unit_shift(old), new: INVARIANT})
    by_new = infer_changes([factor, term], {old: INVARIANT, new: create_unit_shift(new)})
    scale = by_new[factor]
    if scale.kind is not Kind.SCALED or not by_old[term].is_invariant:
        return False
    if not (scale.matches(by_new[term]) and scale.matches(by_old[factor].multiply_coefficient(-1))):
        return False
    guards: dict[Node, Node] = {old: new, new: new}
    for node in walk_nodes([factor], guards.__contains__):
        if isinstance(node, Value) and (is_true := decide_guard(node, by_new)) is not None:
            guards[node] = build.broadcast_to(build.make_const(is_true, DType.BOOL), node.shape)
    (unit_factor,) = simplify_nodes(substitute_nodes([factor], guards))
    return infer_facts([unit_factor], {}).get(unit_factor) == 1


def find_shift_invariant_extrema(roots: tuple[Node, ...], outputs: Container[Node]) -> set[Node]:
    """Return the maxima and minima on which nothing that `roots` store to `outputs` depends."""
    invariant: set[Node] = set()
    stores = (node for node in walk_nodes(roots) if isinstance(node, Store | Scatter))
    ignored_stores = [store for store in stores if store.buffer not in outputs]
    for node in reversed(find_nodes(Value, roots)):
        match node:
            case Reduce("max" | "min") | LoopResult() if node.dtype.is_float:
                if isinstance(node, LoopResult) and match_reduction(node.loop) in (None, "sum"):
                    continue
                assumptions = dict.fromkeys([*invariant, *ignored_stores], INVARIANT)
                changes = infer_changes(roots, assumptions | {node: create_unit_shift(node)})
                if all(changes[root].is_invariant for root in roots):
                    invariant.add(node)
    return invariant


def build_tie_sums(loop: Loop, reduction: str) -> tuple[Value, Value]:
    """Return the sum and the count of the elements that attain the "max" or "min" of `loop`.

    Their quotient equals the result of `loop`, and has its derivative.
    """
    extremum = build_result(loop, loop.iter_args[0])

    def sum_ties(term: Value, should_count: bool) -> Value:
        selector = Cotangent(extremum)
        axes: list[int] = []
        while True:
            source = term.value if type(term) is Cast and term.value.dtype.is_float else term
            is_reduced = isinstance(source, Reduce) and source.op == reduction
            if not is_reduced or (not axes and source.shape != extremum.shape):
                break
            assert isinstance(source, Reduce)
            term = source.value
            selector = selector.insert_axes(len(term.shape), [source.axis])
            axes.append(source.axis)
        is_tie = _build_tie_test(term, selector.value)
        total = mask_value(build.make_const(1, DType.FLOAT32) if should_count else term, is_tie)
        for axis in reversed(axes):
            total = Reduce("sum", total, axis)
        return total

    def build_sum(should_count: bool) -> Value:
        state = Var(
            Type(DType.FLOAT32, extremum.shape), name="tie_count" if should_count else "tie"
        )
        update = _rebuild_update(
            loop.yields[0],
            loop.iter_args[0],
            _COMBINING_OPS[reduction],
            state,
            lambda _, chain, term: apply("add", chain, sum_ties(term, should_count)),
        )
        init = sum_ties(loop.init_args[0], should_count)
        return LoopResult(_build_loop(loop, {state: (init, update)}), 0)

    return build_sum(should_count=False), build_sum(should_count=True)


def _build_tie_test(value: Value, extremum: Value) -> Value:
    is_equal = apply("equal", value, extremum)
    is_exact = not any(
        isinstance(node, Dot | Reduce)
        or (isinstance(node, Elementwise) and node.dtype.is_float and node.op not in _EXACT_OPS)
        for node in walk_nodes([value])
    )
    if is_exact:
        return is_equal
    distance = apply("abs", apply("subtract", value, extremum))
    is_near = apply("less", distance, apply("multiply", apply("abs", extremum), _TIE_TOLERANCE))
    return apply("bitwise_or", is_equal, is_near)

"""Infer how values change when one value, such as the running maximum of a softmax, is shifted.

Let each element of that value grow by its own amount `c`. Another value is then invariant, shifted
by `coefficient * c`, scaled by `exp(coefficient * c)`, or changed in an unknown way. If everything
that a kernel stores is invariant, the maximum has a cotangent of zero.
"""

import enum
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from helion_pallas.ir.direct import Bind
from helion_pallas.ir.graph import walk_nodes
from helion_pallas.ir.nodes import (
    Broadcast,
    Cast,
    Const,
    Dot,
    Elementwise,
    Loop,
    LoopResult,
    Node,
    Permute,
    Reduce,
    Value,
    Var,
)

type Monomial = frozenset[tuple[Node, int]]
"""A product of powers of nodes."""
type Polynomial = dict[Monomial, float]

_ONE: Monomial = frozenset()
_RELATIVE_TOLERANCE = 1e-6  # Constants such as log2(e) may be rounded to float32.


class Kind(enum.Enum):
    INVARIANT = enum.auto()
    SHIFTED = enum.auto()
    SCALED = enum.auto()
    UNKNOWN = enum.auto()
    ZERO = enum.auto()
    """The constant 0, which is invariant and also has any scale."""
    INFINITE = enum.auto()
    """An infinite constant, which is invariant and also has any shift."""


class Change(NamedTuple):
    """How a value changes. `axes` are its axes along which the amount `c` varies."""

    kind: Kind
    coefficient: Polynomial = {}  # noqa: RUF012
    axes: tuple[int, ...] = ()

    @property
    def is_invariant(self) -> bool:
        return self.kind in (Kind.INVARIANT, Kind.ZERO, Kind.INFINITE)

    def matches(self, other: Change) -> bool:
        if self.is_invariant or other.is_invariant:
            return self.is_invariant and other.is_invariant
        difference = _add_polynomials(self.coefficient, other.coefficient, -1)
        has_same_form = (self.kind, self.axes) == (other.kind, other.axes)
        return has_same_form and not difference and self.kind is not Kind.UNKNOWN

    def multiply_coefficient(self, factor: float) -> Change:
        return self._replace(coefficient={x: n * factor for x, n in self.coefficient.items()})


INVARIANT = Change(Kind.INVARIANT)
_UNKNOWN = Change(Kind.UNKNOWN)


def create_unit_shift(value: Value) -> Change:
    """Return the change of `value` when it is the value that is shifted."""
    return Change(Kind.SHIFTED, {_ONE: 1.0}, tuple(i for i, x in enumerate(value.shape) if x != 1))


def infer_changes(roots: Iterable[Node], assumptions: Mapping[Node, Change]) -> dict[Node, Change]:
    """Return `assumptions`, and the change of each node that `roots` evaluate outside loops.

    An effect is invariant if everything that it stores is. The entry of a loop-carried variable is
    the change of its final value.
    """
    changes = dict(assumptions)
    for node in walk_nodes(roots, lambda node: node in changes or isinstance(node, Loop)):
        if node in changes:
            continue
        match node:
            case Loop():
                changes.update(infer_changes([node.begin, node.end, *node.init_args], changes))
                changes.update(_infer_loop_changes(node, changes, assumptions))
            case LoopResult(loop, position):
                changes[node] = changes[_LoopOutput(loop, position)]  # type: ignore[index]
            case Bind(variable, value):
                changes[variable], changes[node] = changes[value], INVARIANT
            case _:
                changes[node] = _infer_change(node, changes)
    return changes


class _LoopOutput(NamedTuple):
    loop: Loop
    position: int


def _infer_loop_changes(
    loop: Loop, changes: Mapping[Node, Change], assumptions: Mapping[Node, Change]
) -> dict[Node, Change]:
    """Return the changes of `loop` and its outputs, at a fixed point over its iterations."""
    outside = {x: y for x, y in changes.items() if x in assumptions or _is_outside(x, loop)}
    states = [changes[init] for init in loop.init_args]
    while True:
        body = infer_changes(loop.body, outside | dict(zip(loop.iter_args, states, strict=True)))
        joined = [_join_changes(x, body[y]) for x, y in zip(states, loop.yields, strict=True)]
        joined = [_UNKNOWN if _varies_in_loop(x, loop) else x for x in joined]
        if [x.kind for x in joined] == [x.kind for x in states]:
            break
        states = joined
    controls = [loop.begin, loop.end, *filter(None, [loop.condition])]
    if not all((changes.get(x) or body[x]).is_invariant for x in controls):
        states = [_UNKNOWN] * len(states)
        body[loop] = _UNKNOWN
    is_invariant = loop not in body and all(body[x].is_invariant for x in loop.effects)
    outputs: dict[Node, Change] = {_LoopOutput(loop, i): x for i, x in enumerate(states)}  # type: ignore[misc]
    return outputs | {loop: INVARIANT if is_invariant else _UNKNOWN}


def _is_outside(key: object, loop: Loop) -> bool:
    node = key.loop if isinstance(key, _LoopOutput) else key
    return isinstance(node, Node) and node.free.isdisjoint(loop.binds)


def _varies_in_loop(change: Change, loop: Loop) -> bool:
    return any(node.free & loop.binds for x in change.coefficient for node, _ in x)


def _infer_change(node: Node, changes: Mapping[Node, Change]) -> Change:
    if isinstance(node, Const) and (node.value == 0 or math.isinf(node.value)):
        return Change(Kind.INFINITE if node.value else Kind.ZERO)
    operands = [changes[operand] for operand in node.get_operands()]
    if isinstance(node, Broadcast | Cast) and node.dtype.is_float:
        return operands[0]
    if all(operand.is_invariant for operand in operands):
        return INVARIANT
    change = operands[0]
    match node:
        case Permute(_, axes):
            return change._replace(axes=tuple(map(axes.index, change.axes)))
        case Reduce("sum", _, axis) if change.kind is Kind.SCALED and axis not in change.axes:
            return change._replace(axes=tuple(x - (x > axis) for x in change.axes))
        case Dot():
            last_axis = len(node.shape) - 1
            if last_axis not in change.axes and last_axis - 1 not in operands[1].axes:
                return _combine_changes(Kind.SCALED, change, operands[1], 1)
        case Elementwise():
            return _infer_elementwise_change(node, operands, changes)
    return _UNKNOWN


def _infer_elementwise_change(
    node: Elementwise, operands: list[Change], changes: Mapping[Node, Change]
) -> Change:
    first, last = operands[0], operands[-1]
    match node.op:
        case "where" if first.is_invariant:
            return _join_changes(operands[1], last)
        case "where" if (is_true := decide_guard(node.args[0], changes)) is not None:
            return operands[1] if is_true else last
        case "add" | "subtract" if Kind.SCALED in (first.kind, last.kind):
            return _join_changes(first, last)
        case "add" | "subtract":
            return _combine_changes(Kind.SHIFTED, first, last, 1 if node.op == "add" else -1)
        case "multiply" | "divide":
            sign = 1 if node.op == "multiply" else -1
            if first.kind is Kind.SHIFTED and last.is_invariant:
                return _multiply_shift(first, node.args[1], sign)
            if last.kind is Kind.SHIFTED and first.is_invariant and sign == 1:
                return _multiply_shift(last, node.args[0], sign)
            return _combine_changes(Kind.SCALED, first, last, sign)
        case "negative":
            return first.multiply_coefficient(-1) if first.kind is Kind.SHIFTED else first
        case "exp" | "exp2" if first.kind is Kind.SHIFTED:
            factor = 1 if node.op == "exp" else math.log(2)
            return first.multiply_coefficient(factor)._replace(kind=Kind.SCALED)
        case "log" if first.kind is Kind.SCALED:
            return first._replace(kind=Kind.SHIFTED)
        case "maximum" | "minimum":
            return _infer_extremum_change(node, first, last)
    return _UNKNOWN


def _infer_extremum_change(node: Elementwise, first: Change, last: Change) -> Change:
    match node:
        # The sum of a softmax has a term of 1, so a lower limit on it protects only an empty row.
        case Elementwise("maximum", (x, Const(limit))) if first.kind is Kind.SCALED:
            return first if limit < 1e-3 and _is_sum_of_exponentials(x) else _UNKNOWN
    if Kind.UNKNOWN in (first.kind, last.kind) or Kind.SCALED in (first.kind, last.kind):
        return _UNKNOWN
    # The shift is that of either operand, so `node` stands for an unknown coefficient.
    axes = create_unit_shift(node).axes
    if all(operand.is_invariant or operand.axes == axes for operand in (first, last)):
        return Change(Kind.SHIFTED, {frozenset({(node, 1)}): 1.0}, axes)
    return _UNKNOWN


def _join_changes(first: Change, second: Change) -> Change:
    """Return the change of a value that is selected from two others."""
    if first.kind is second.kind and first.matches(second):
        return first
    for constant, other in ((first, second), (second, first)):
        if (constant.kind, other.kind) in ((Kind.ZERO, Kind.SCALED), (Kind.INFINITE, Kind.SHIFTED)):
            return other
    return INVARIANT if first.is_invariant and second.is_invariant else _UNKNOWN


def _combine_changes(kind: Kind, first: Change, second: Change, sign: int) -> Change:
    """Return the change of a sum of shifted values, or of a product of scaled ones."""
    varying = [change for change in (first, second) if not change.is_invariant]
    if any((change.kind, change.axes) != (kind, varying[0].axes) for change in varying):
        return _UNKNOWN
    coefficient = _add_polynomials(first.coefficient, second.coefficient, sign)
    return Change(kind, coefficient, varying[0].axes) if coefficient else INVARIANT


def _add_polynomials(first: Polynomial, second: Polynomial, sign: int) -> Polynomial:
    pairs = {x: (first.get(x, 0.0), sign * second.get(x, 0.0)) for x in first | second}
    return {
        monomial: a + b
        for monomial, (a, b) in pairs.items()
        if not math.isclose(a, -b, rel_tol=_RELATIVE_TOLERANCE)
    }


def _multiply_shift(change: Change, factor: Value, exponent: int) -> Change:
    """Return the change of a shifted value times `factor ** exponent`, for an invariant scalar."""
    match factor:
        case Const(number) if number and math.isfinite(number):
            return change.multiply_coefficient(number**exponent)
        case Elementwise("multiply" | "divide" as op, (x, y)):
            partial = _multiply_shift(change, x, exponent)
            return _multiply_shift(partial, y, exponent if op == "multiply" else -exponent)
    if factor.shape or isinstance(factor, Const):
        return _UNKNOWN
    coefficient = {}
    for monomial, number in change.coefficient.items():
        powers = Counter(dict(monomial))
        powers[factor] += exponent
        coefficient[frozenset(x for x in powers.items() if x[1])] = number
    return change._replace(coefficient=coefficient)


def decide_guard(condition: Value, changes: Mapping[Node, Change]) -> bool | None:
    """Return the value of `condition` in a row with a finite maximum, or None if it is unknown.

    No element attains the maximum of any other row, so its cotangent does not matter there.
    """
    match condition:
        case Permute(source) | Broadcast(source):
            return decide_guard(source, changes)
        case Elementwise("invert", (source,)):
            is_true = decide_guard(source, changes)
            return None if is_true is None else not is_true
        case Elementwise("equal" | "not_equal" as op, (_, Const(limit))) if math.isinf(limit):
            return op == "not_equal"
        case Elementwise("greater", (_, Const(limit))) if limit == -math.inf:
            return True
        case Elementwise("greater" | "not_equal" | "equal" | "less_equal" as op, (x, Const(0))):
            if changes.get(x, _UNKNOWN).kind is Kind.SCALED and _is_sum_of_exponentials(x):
                return op in ("greater", "not_equal")
    return None


def _is_sum_of_exponentials(value: Value, states: frozenset[Node] = frozenset()) -> bool:
    """Return whether `value` is a sum of exponentials, if the loop-carried `states` are."""
    match value:
        case Elementwise("exp" | "exp2") | Const(0):
            return True
        case Elementwise("add" | "multiply" | "where", args):
            return all(_is_sum_of_exponentials(x, states) for x in args[-2:])
        case Cast(source) | Permute(source) | Broadcast(source) | Reduce("sum", source):
            return _is_sum_of_exponentials(source, states)
        case LoopResult(loop, position):
            inner_states = states | {loop.iter_args[position]}
            values = loop.init_args[position], loop.yields[position]
            return all(_is_sum_of_exponentials(x, inner_states) for x in values)
    return isinstance(value, Var) and value in states

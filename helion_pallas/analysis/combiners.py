"""Infer the combiner that merges a loop's states over two ranges into its state over both.

A combiner exists if each loop-carried value is a running maximum, a sum, or a sum whose terms are
proportional to `exp(-maximum)` and that is rescaled when the maximum grows, as in online softmax.
"""

from collections.abc import Mapping
from typing import NamedTuple

from helion_pallas.analysis.exponentials import build_exponential, match_shifted_exponential
from helion_pallas.ir import build
from helion_pallas.ir.graph import walk_nodes
from helion_pallas.ir.nodes import (
    BoundaryMask,
    Cast,
    Const,
    Dot,
    Elementwise,
    Loop,
    Node,
    Permute,
    Reduce,
    Value,
    Var,
)


class ExponentialScale(NamedTuple):
    """The scale `op(-maximum * factor)`. `factor` is a positive scalar, or None for 1."""

    op: str
    maximum: Value
    factor: Value | None


class Combiner(NamedTuple):
    """The role of each loop-carried variable that a loop updates.

    Attributes:
        running_maxima: For each running maximum, the value that an iteration yields for it.
        sums: For each sum, the scale that its terms are proportional to, or None if it has none.
    """

    running_maxima: dict[Var, Value]
    sums: dict[Var, ExponentialScale | None]

    def combine_states(self, other_state: Mapping[Var, Value]) -> dict[Var, Value]:
        """Build the combination of each loop-carried variable with its value in `other_state`."""
        combined: dict[Var, Value] = {}
        for variable in self.running_maxima:
            combined[variable] = build.apply("maximum", variable, other_state[variable])
        maximum_by_yield = {value: variable for variable, value in self.running_maxima.items()}
        for variable, scale in self.sums.items():
            lhs: Value = variable
            rhs = other_state[variable]
            if scale is not None:
                maximum = maximum_by_yield[scale.maximum]
                lhs = _rescale_sum(lhs, scale, maximum, combined[maximum])
                rhs = _rescale_sum(rhs, scale, other_state[maximum], combined[maximum])
            combined[variable] = build.apply("add", lhs, rhs)
        return combined


def _rescale_sum(
    value: Value, scale: ExponentialScale, old_maximum: Value, new_maximum: Value
) -> Value:
    """Build `value`, a sum relative to `old_maximum`, as a sum relative to `new_maximum`."""
    # If the maxima start at -inf and both ranges are empty, their difference would be NaN.
    is_unchanged = build.apply("equal", old_maximum, new_maximum)
    difference = build.apply("subtract", old_maximum, new_maximum)
    exponent = build.apply("where", is_unchanged, 0.0, difference)
    alpha = build_exponential(scale.op, exponent, scale.factor)
    unit_axes = [None] * (len(value.shape) - 1)
    return build.apply("multiply", value, Permute(alpha, (0, *unit_axes)))


def infer_combiner(loop: Loop) -> Combiner | None:
    """Return the combiner of `loop`, or None if a loop-carried value matches no known form."""
    yields = {
        old: new for old, new in zip(loop.iter_args, loop.yields, strict=True) if new is not old
    }
    state: frozenset[Node] = frozenset(yields)
    combiner = Combiner({}, {})
    for variable, value in yields.items():
        match value:
            case Elementwise("maximum", (old, term)) if old is variable and term.free.isdisjoint(
                state
            ):
                combiner.running_maxima[variable] = value
    for variable, value in yields.items():
        if variable in combiner.running_maxima:
            continue
        match value:
            case Elementwise("add", (old, term)) if old is variable and term.free.isdisjoint(state):
                combiner.sums[variable] = None
            case Elementwise("add", (Elementwise("multiply", (old, alpha)), term)) if (
                old is variable
            ):
                scale = _match_rescale_factor(alpha, combiner.running_maxima)
                if scale is None or _infer_scale(term, state) != scale:
                    return None
                if scale.factor is not None and not scale.factor.free.isdisjoint(loop.binds):
                    return None
                combiner.sums[variable] = scale
            case _:
                return None
    return combiner


def _strip_column_view(value: Value) -> Value:
    """Return `vector` if `value` is `vector[:, None]`, and otherwise `value`."""
    if isinstance(value, Permute) and value.axes == (0, None):
        return value.value
    return value


def _match_rescale_factor(
    alpha: Value, running_maxima: Mapping[Var, Value]
) -> ExponentialScale | None:
    """Match `alpha` to `exp(old - new)`, where `new` updates the running row maximum `old`."""
    match match_shifted_exponential(_strip_column_view(alpha)):
        case (op, Var() as old, new, factor):
            if running_maxima.get(old) is new and len(old.shape) == 1:
                return ExponentialScale(op, new, factor)
    return None


def _infer_scale(term: Value, state: frozenset[Node]) -> ExponentialScale | None:
    """Return the scale through which alone `term` depends on the variables in `state`, or None."""

    def is_independent(node: Node) -> bool:
        return node.free.isdisjoint(state)

    scales: dict[Node, ExponentialScale | None] = {}
    for node in walk_nodes([term]):
        scales[node] = None
        if is_independent(node):
            continue
        parts = match_shifted_exponential(node)
        if parts is not None and is_independent(parts.operand):
            scales[node] = ExponentialScale(parts.op, _strip_column_view(parts.shift), parts.factor)
            continue
        match node:
            case Cast(operand) if node.dtype.is_float:
                scales[node] = scales[operand]
            case BoundaryMask(operand, _, 0) | Reduce("sum", operand, 1):
                scales[node] = scales[operand]
            case Reduce("sum", operand, 0):
                match scales[operand]:
                    case ExponentialScale(op, Permute(column_maximum, (None, 0)), factor):
                        scales[node] = ExponentialScale(op, column_maximum, factor)
            case Dot(lhs, rhs) | Elementwise("multiply", (lhs, rhs)) if is_independent(rhs):
                scales[node] = scales[lhs]
            case Elementwise("where", (mask, operand, Const(0))) if is_independent(mask):
                scales[node] = scales[operand]
    return scales[term]

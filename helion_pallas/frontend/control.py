"""Build the `Loop` nodes that represent `for`, `while` and `if` statements."""

from collections.abc import Sequence
from typing import Any

from helion_pallas.frontend.aten import Unsupported, check_index_limit
from helion_pallas.ir import build
from helion_pallas.ir.build import Operand, apply
from helion_pallas.ir.direct import Bind, build_dynamic_slice, expand_to_rank
from helion_pallas.ir.indices import evaluate_scalar
from helion_pallas.ir.nodes import Const, Effect, Loop, LoopResult, Permute, Tile, Type, Value, Var
from helion_pallas.ir.ops import DType

type Effects = list[Effect]
type Header = tuple[Tile | Var, Value, Value]  # A loop's index, begin and end.

_MAX_TRIP_COUNT = 2**31 - 1
_NESTED_LOOP_HINT = "Loop over rows and columns separately, or split the work into several calls."


def _convert_to_scalar(operand: Operand, dtype: DType, description: str) -> Value:
    """Cast a one-element `operand` to a scalar of `dtype`. `description` names it in the error."""
    value = build.cast_value(operand, dtype)
    if any(dim != 1 for dim in value.shape):
        raise Unsupported(
            f"{description} must be a single number.",
            "Loop with `hl.grid`, so that `offsets[b]` is a scalar, or reduce it with `amax`.",
        )
    return Permute(value, ()) if value.shape else value


def build_bound(operand: Operand) -> Value:
    """Convert a one-element `operand` to an int32 scalar."""
    if isinstance(operand, int):
        check_index_limit(operand, "This loop bound", _NESTED_LOOP_HINT)
    return _convert_to_scalar(build.cast_to_index(operand), DType.INT32, "A loop bound")


def check_trip_count(headers: Sequence[Header]) -> None:
    """Raise `Unsupported` if a top-level loop with `headers` has too many iterations to index."""
    trip_count = 1
    for index, begin, end in headers:
        step = index.fixed_size if isinstance(index, Tile) else 1
        if step and isinstance(begin, Const) and isinstance(end, Const):
            trip_count *= len(range(int(begin.value), int(end.value), step))
    check_index_limit(trip_count, "The trip count of this loop", "Use `hl.tile` with larger tiles.")


def build_condition(operand: Operand) -> Value:
    """Convert a one-element `operand` to a boolean scalar."""
    return _convert_to_scalar(operand, DType.BOOL, "A condition")


def build_for_header(
    name: str, begin: Value, end: Value, step: Operand | None
) -> tuple[Header, Value]:
    """Return the header of `hl.grid(begin, end, step)` and the int32 value of its variable."""
    if step is None or step == 1:
        index = build.create_index_variable(name)
        return (index, begin, end), index
    iteration = build.create_index_variable(f"{name}_trip")
    stride = build_bound(step)
    trip_count = apply("negative", apply("floor_divide", apply("subtract", begin, end), stride))
    static_trip_count = evaluate_scalar(trip_count, {})
    loop_variable = apply("add", begin, apply("multiply", iteration, stride)).replace(name=name)
    if static_trip_count is not None:
        trip_count = build_bound(static_trip_count.item())
    return (iteration, build_bound(0), trip_count), loop_variable


def bind_in_program_order(value: Value, effects: Effects, name: str) -> Var:
    """Append to `effects` a `Bind` that evaluates `value` there, and return its variable."""
    variable = Var(value.type, name=name)
    effects.append(Bind(variable, value))
    return variable


def build_yield(variable: Var, output: Operand) -> Value:
    """Convert the loop body's `output` to the dtype and shape of the loop-carried `variable`."""
    value = build.add_leading_axes(build.cast_value(output, variable.dtype), len(variable.shape))
    # On an axis with a registered block size, out-of-bounds rows keep their previous values.
    for axis, (dim, size) in enumerate(zip(value.shape, variable.shape, strict=False)):
        if isinstance(dim, Tile) and dim.fixed_size == size:
            row_index = expand_to_rank(build.build_local_positions(size), axis, len(value.shape))
            is_in_bounds = apply("less", row_index, build.get_extent(dim))
            value = apply(
                "where", is_in_bounds, build_dynamic_slice(value, axis, 0, size), variable
            )
    return build.broadcast_to(value, variable.shape)


def build_loop_nest(
    headers: Sequence[Header],
    iter_args: Sequence[Var],
    init_args: Sequence[Value],
    yields: Sequence[Value],
    effects: Effects,
) -> Loop:
    """Return a loop nest with one loop for each of `headers`, outermost first.

    `effects` and `yields` belong to the innermost loop, and `init_args` to the outermost.
    """
    if len(headers) > 1:
        outer_iter_args = [variable.replace() for variable in iter_args]
        inner_loop = build_loop_nest(headers[1:], iter_args, outer_iter_args, yields, effects)
        effects = []
        iter_args = outer_iter_args
        yields = bind_loop_results(inner_loop, effects)
    return Loop(*headers[0], tuple(iter_args), tuple(init_args), tuple(yields), tuple(effects))


def bind_loop_results(loop: Loop, effects: Effects) -> list[Value]:
    """Return the final values of `loop.iter_args`. Append `loop` to `effects` if it has any."""
    values: list[Value] = [LoopResult(loop, i, name=x.name) for i, x in enumerate(loop.iter_args)]
    if not loop.effects:
        return values
    effects.append(loop)
    return [bind_in_program_order(value, effects, value.name) for value in values]


def build_while(
    initial_condition: Value,
    next_condition: Value,
    iter_args: Sequence[Var],
    init_args: Sequence[Value],
    yields: Sequence[Value],
    body: Effects,
) -> Loop:
    """Return a `while` loop that tests `initial_condition`, then `next_condition` after `body`.

    `next_condition` is appended to `body` as an effect. This prevents hoisting the loop out of an
    `if`, outside which it might not terminate.
    """
    should_continue = Var(Type(DType.BOOL), name="should_continue")
    next_condition = bind_in_program_order(next_condition, body, "next_condition")
    return Loop(
        build.create_index_variable("trip"),
        build_bound(0),
        build.make_const(_MAX_TRIP_COUNT, DType.INT32),
        (*iter_args, should_continue),
        (*init_args, initial_condition),
        (*yields, next_condition),
        tuple(body),
        condition=should_continue,
    )


def build_if(
    predicate: Value, body: Effects, outputs: Sequence[Any], effects: Effects
) -> Sequence[Any]:
    """Append to `effects` one branch of an `if`, which runs `body` if `predicate` is true.

    Returns `outputs`, with each value that depends on a variable of `body` replaced by one that is
    valid after the branch.
    """
    static_predicate = evaluate_scalar(predicate, {})
    if static_predicate is not None or not body:
        if static_predicate:
            effects += body
        return outputs
    body_variables = {variable for effect in body for variable in effect.defines}
    body_outputs = [
        *dict.fromkeys(x for x in outputs if isinstance(x, Value) and x.free & body_variables)
    ]
    iter_args = tuple(Var(x.type, name=x.name or "state") for x in body_outputs)
    zeros = tuple(build.broadcast_to(build.make_const(0, x.dtype), x.shape) for x in body_outputs)
    header = build.create_index_variable("once"), build_bound(0), build_bound(1)
    loop = Loop(*header, iter_args, zeros, tuple(body_outputs), tuple(body), condition=predicate)
    replacements = dict(zip(body_outputs, bind_loop_results(loop, effects), strict=True))
    return [replacements.get(x, x) if isinstance(x, Value) else x for x in outputs]

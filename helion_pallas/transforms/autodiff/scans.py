"""Run a sequential loop in reverse, with its state restored before each iteration.

The state comes from checkpoints, one for each iteration, which an earlier launch stores. If they
have no layout, each iteration replays the loop from its start instead.
"""

from collections.abc import Callable, Mapping, Sequence

from helion_pallas.ir import build
from helion_pallas.ir.build import apply
from helion_pallas.ir.indices import is_branch
from helion_pallas.ir.nodes import Effect, Kernel, Loop, LoopResult, Node, Tile, Type, Value, Var
from helion_pallas.ir.ops import DType
from helion_pallas.transforms.autodiff.analysis import KernelAnalysis
from helion_pallas.transforms.autodiff.residuals import PrimalResolver
from helion_pallas.transforms.autodiff.scopes import (
    Nest,
    bind_results,
    build_grid_loop,
    build_nest,
    build_result,
    get_grid_index,
    prune_loop,
    replace_index,
    substitute_variables,
)
from helion_pallas.transforms.clamp_loops import clamp_loops

_DEFAULT_CHUNK_SIZE = 64


class ScanReverser:
    """Reverses the sequential loops of one kernel.

    Attributes:
        checkpoint_nests: The loop nests that store the checkpoints, one for each launch.
    """

    def __init__(self, analysis: KernelAnalysis, resolver: PrimalResolver) -> None:
        self._analysis, self._resolver = analysis, resolver
        self.checkpoint_nests: list[Effect] = []

    def reverse_loop(self, loop: Loop, nest: Nest, backward: Loop) -> Loop:
        """Return a loop that runs the body of `backward` for each iteration of `loop`, last first.

        `nest` encloses `loop`. `backward` has the header of `loop`, and may use its `iter_args`.
        """
        (backward,) = self._resolver.resolve_nodes([backward])
        states = [variable for variable in loop.iter_args if variable in backward.free]
        if is_branch(loop):
            init_args = self._resolver.resolve_nodes(
                loop.init_args[loop.iter_args.index(x)] for x in states
            )
            return substitute_variables([backward], dict(zip(states, init_args, strict=True)))[0]
        iterations = self._count_iterations(loop)
        steps = build_grid_loop("reverse_step", iterations.count)
        self._analysis.reversed_indices.add(steps.index)
        step = apply("subtract", apply("subtract", iterations.count, 1), get_grid_index(steps))
        values: Mapping[Var, Value] = {}
        if states:
            (forward,) = self._resolver.resolve_nodes([prune_loop(loop, states)])
            checkpoints = self._save_checkpoints(loop, forward, nest, states, iterations, step)
            values = checkpoints or _replay_loop(forward, states, iterations, step)
        (backward,) = substitute_variables([backward.replace(condition=None)], values)
        return iterations.build_steps(backward, steps, step)

    def _count_iterations(self, loop: Loop) -> _Iterations:
        if loop.condition is not None:
            counter = Var(Type(DType.INT32), name="trip_count")
            forward = prune_loop(loop, [])
            forward = forward.replace(
                iter_args=(*forward.iter_args, counter),
                init_args=(*forward.init_args, loop.begin),
                yields=(*forward.yields, apply("add", counter, 1)),
            )
            (end,) = self._resolver.resolve_nodes([build_result(forward, counter)])
            return _Iterations(loop.begin, end, None)
        (clamped,) = clamp_loops(Kernel("", (loop,), self._analysis.kernel.location)).effects
        assert isinstance(clamped, Loop)
        begin, end = self._resolver.resolve_nodes([clamped.begin, clamped.end])
        if isinstance(loop.index, Tile):
            return _Iterations(begin, end, loop.index.fixed_size or _DEFAULT_CHUNK_SIZE)
        return _Iterations(begin, end, None)

    def _save_checkpoints(
        self,
        loop: Loop,
        forward: Loop,
        nest: Nest,
        states: Sequence[Var],
        iterations: _Iterations,
        step: Value,
    ) -> dict[Var, Value] | None:
        """Return a load of each of `states` before iteration `step`, or None if one has no slot.

        `forward` is the part of `loop` that computes `states`.
        """
        if forward.condition is not None:
            return None
        steps = build_grid_loop("step", iterations.count)
        slots = {}
        for state in states:
            slot = self._analysis.allocator.allocate_checkpoints(
                state,
                nest,
                loop,
                get_grid_index(steps),
                iterations.tile_size or 1,
            )
            if slot is None:
                return None
            slots[state] = slot

        def build_stores(variables: Mapping[Var, Var]) -> list[Effect]:
            return [slot.build_store(variables[state]) for state, slot in slots.items()]

        saving_loop = iterations.build_steps(forward, steps, get_grid_index(steps), build_stores)
        (saving_nest,) = self._resolver.resolve_nodes(build_nest(nest, [saving_loop]))
        if saving_nest.free:
            return None
        self.checkpoint_nests.append(saving_nest)
        loads = self._resolver.resolve_nodes(slot.build_load(x.name) for x, slot in slots.items())
        return dict(zip(slots, substitute_variables(loads, {steps.index: step}), strict=True))


class _Iterations:
    """The iterations of a loop over `[begin, end)`. `tile_size` is None unless it is tiled."""

    def __init__(self, begin: Value, end: Value, tile_size: int | None) -> None:
        self.begin, self.end, self.tile_size = begin, end, tile_size
        self.count = build.ceil_divide(apply("subtract", end, begin), tile_size or 1)

    def get_position(self, step: Value) -> Value:
        """Return the first position of iteration `step`."""
        return apply("add", self.begin, apply("multiply", step, self.tile_size or 1))

    def restrict_loop(self, loop: Loop, begin: Value, end: Value) -> Loop:
        """Return a copy of `loop` over `[begin, end)`, with tiles of `tile_size`."""
        index = loop.index.replace()
        if isinstance(index, Tile):
            index = index.replace(fixed_size=self.tile_size)
        return replace_index(loop.replace(begin=begin, end=end, condition=None), index)

    def build_steps(
        self,
        loop: Loop,
        steps: Loop,
        step: Value,
        build_stores: Callable[[Mapping[Var, Var]], list[Effect]] = lambda _: [],
    ) -> Loop:
        """Return the loop `steps`, with the state of `loop` and its iteration `step` as the body.

        `build_stores` takes a map from each variable of `loop` to that of `steps`, and returns
        effects to run at the start of the body.
        """
        position = self.get_position(step)
        if self.tile_size is None:
            body = loop.replace(index=steps.index, begin=steps.begin, end=steps.end)
            stores = build_stores({variable: variable for variable in loop.iter_args})
            body = body.replace(effects=(*stores, *body.effects))
            return _substitute_in_body(body, {loop.index: position})
        state = {variable: variable.replace() for variable in loop.iter_args}
        effects = build_stores(state)
        end = apply("minimum", apply("add", position, self.tile_size), self.end)
        chunk = self.restrict_loop(loop.replace(init_args=tuple(state.values())), position, end)
        results = bind_results(chunk, effects)
        return steps.replace(
            iter_args=tuple(state.values()),
            init_args=loop.init_args,
            yields=tuple(results),
            effects=tuple(effects),
        )


def _substitute_in_body(loop: Loop, replacements: Mapping[Node, Node]) -> Loop:
    body = substitute_variables([*loop.yields, *loop.effects], replacements)
    return loop.replace(yields=body[: len(loop.yields)], effects=body[len(loop.yields) :])


def _replay_loop(
    forward: Loop, states: Sequence[Var], iterations: _Iterations, step: Value
) -> dict[Var, Value]:
    """Return each of `states` before iteration `step` of `forward`, by recomputing earlier ones."""
    forward = prune_loop(forward.replace(condition=None), states)
    prefix = iterations.restrict_loop(forward, iterations.begin, iterations.get_position(step))
    return {x: LoopResult(prefix, forward.iter_args.index(x), name=x.name) for x in states}

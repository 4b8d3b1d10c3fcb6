"""Bring a kernel into the form that the reverse sweep differentiates."""

from helion_pallas.ir.build import apply, cast_value
from helion_pallas.ir.direct import Bind, Gather, Print, find_all_accesses, has_prints, is_write
from helion_pallas.ir.graph import replace_effects, rewrite, substitute_nodes
from helion_pallas.ir.host import Launch, Program
from helion_pallas.ir.indices import is_branch
from helion_pallas.ir.nodes import Buffer, Effect, Kernel, Loop, LoopResult, Node
from helion_pallas.transforms.autodiff.reductions import split_reductions
from helion_pallas.transforms.simplify import simplify
from helion_pallas.transforms.widen_loop_bounds import widen_loop_bounds


def normalize_kernel(kernel: Kernel) -> Kernel:
    """Return an equivalent of `kernel` with as few ordered effects as possible.

    Its loops keep their variables, which identify their results in `kernel`.
    """
    kernel = simplify(_convert_effects_to_values(kernel))
    kernel = simplify(widen_loop_bounds(kernel))  # This needs each loop to have its own index.
    return simplify(replace_effects(kernel, split_reductions(kernel.effects)))


def remove_prints(program: Program) -> Program:
    """Return `program` without its prints, or itself if it has none."""

    def remove_from_node(node: Node) -> Node:
        if isinstance(node, Loop):
            return node.replace(effects=tuple(x for x in node.effects if not isinstance(x, Print)))
        if isinstance(node, Launch) and has_prints(node.kernel.effects):
            kernel = replace_effects(node.kernel, rewrite(node.kernel.effects, remove_from_node))
            return node.replace(kernel=_convert_effects_to_values(kernel))
        return node

    results = rewrite(program.results, remove_from_node)
    return program if results == program.results else program._replace(results=results)


def _convert_effects_to_values(kernel: Kernel) -> Kernel:
    written = {access.buffer for access in find_all_accesses(kernel.effects) if is_write(access)}

    def normalize_loop(node: Node) -> Node:
        if not isinstance(node, Loop):
            return node
        if is_branch(node):
            node = _guard_while_loops(node)
        while (simpler := _convert_effect_to_value(node, written)) is not None:
            node = simpler
        return node

    return replace_effects(kernel, rewrite(kernel.effects, normalize_loop))


def _guard_while_loops(branch: Loop) -> Loop:
    """Make each `while` in `branch` test the branch condition too, so it ends if hoisted."""

    def guard_loop(node: Node) -> Node:
        if not isinstance(node, Loop) or node.condition not in node.iter_args:
            return node
        assert branch.condition is not None
        init_args = (
            apply("bitwise_and", init, branch.condition) if variable is node.condition else init
            for variable, init in zip(node.iter_args, node.init_args, strict=True)
        )
        return node.replace(init_args=tuple(init_args))

    return rewrite([branch], guard_loop)[0]


def _convert_effect_to_value(loop: Loop, written: set[Buffer]) -> Loop | None:
    """Return `loop` with one effect, or part of one, turned into a value. None if there is none."""
    for effect in loop.effects:
        others = tuple(other for other in loop.effects if other is not effect)
        match effect:
            case Bind(_, Gather(buffer)) if buffer in written:
                pass
            case Bind(_, LoopResult(inner)) if inner.effects:
                pass
            case Bind(variable, value):
                return substitute_nodes([loop.replace(effects=others)], {variable: value})[0]
            case Loop(effects=()):
                return loop.replace(effects=others)
            case Loop(iter_args=(_, *_)) if _has_separate_state(effect):
                return _split_state_from_effects(loop, effect)
    return None


def _has_separate_state(loop: Loop) -> bool:
    """Return whether the effects of `loop` and its loop-carried values are independent."""
    defined = {variable for effect in loop.effects for variable in effect.defines}
    controls = [*loop.effects, *filter(None, [loop.condition])]
    if any(not node.free.isdisjoint(loop.iter_args) for node in controls):
        return False
    return all(value.free.isdisjoint(defined) for value in loop.yields)


def _split_state_from_effects(outer: Loop, loop: Loop) -> Loop:
    """Return `outer` with its effect `loop` as one loop for the state and one for the effects."""
    state_loop = loop.replace(effects=())
    effects: list[Effect] = []
    for effect in outer.effects:
        match effect:
            case Bind(_, LoopResult(inner, position)) if inner is loop:
                value = LoopResult(state_loop, position, name=effect.variable.name)
                if loop.condition is not None:
                    selected = apply(
                        "where", loop.condition, loop.yields[position], loop.init_args[position]
                    )
                    effects.append(effect.replace(value=cast_value(selected, value.dtype)))
                else:
                    effects.append(effect.replace(value=value))
            case _ if effect is loop:
                effects.append(loop.replace(iter_args=(), init_args=(), yields=()))
            case _:
                effects.append(effect)
    return outer.replace(effects=tuple(effects))

"""Move an update of memory, such as `dq[tq] += ...`, out of an outer loop that it serializes.

The update gets a kernel of its own, in which the two loops are interchanged and its block is
carried in registers. Both kernels then have a parallel loop, but compute shared values twice. Each
element is updated in the same order as before.
"""

from helion_pallas.analysis.dependences import has_disjoint_accesses
from helion_pallas.ir.direct import Bind, Gather, Scatter, find_all_accesses, has_prints
from helion_pallas.ir.graph import replace_effects, substitute_nodes
from helion_pallas.ir.nodes import Effect, Kernel, Loop, LoopResult, Node


def fission_update(kernel: Kernel, outer: Loop) -> tuple[Kernel, Kernel] | None:
    """Return `kernel` without an update in a loop inside `outer`, and the kernel of that update.

    `outer` is perfectly nested in `kernel`. Returns None unless it is parallel without the update.
    """
    if outer.iter_args or outer.condition or outer.sparsity or has_prints([outer]):
        return None
    for inner in outer.effects:
        if not isinstance(inner, Loop) or inner.condition is not None:
            continue
        match inner.effects:
            case [Bind(_, Gather() as load) as binding, Scatter(atomic=None) as store]:
                accesses = [x for x in find_all_accesses(kernel.effects) if x.buffer is load.buffer]
            case _:
                continue
        if accesses != [load, store] or not _is_interchangeable(outer, inner, binding, store):
            continue
        remainder, update = (
            _remove_effects(outer, inner),
            _interchange_loops(outer, inner, binding, store),
        )
        if remainder.effects and has_disjoint_accesses(remainder) and has_disjoint_accesses(update):
            first, second = (
                substitute_nodes(kernel.effects, {outer: x}) for x in (remainder, update)
            )
            return replace_effects(kernel, first), replace_effects(kernel, second)
    return None


def _is_interchangeable(outer: Loop, inner: Loop, binding: Bind, store: Scatter) -> bool:
    """Return whether `store` overwrites what `binding` loads, and nothing else uses `binding`."""
    load = binding.value
    assert isinstance(load, Gather)
    if (load.index, load.mask, load.dims) != (store.index, None, store.dims) or store.mask:
        return False
    if any(binding.variable in x.free for x in inner.yields):
        return False
    is_invariant = outer.binds.isdisjoint(load.free | inner.begin.free | inner.end.free)
    other_variables = (outer.binds | inner.binds) - {outer.index, inner.index, binding.variable}
    return is_invariant and other_variables.isdisjoint(store.free | load.free)


def _remove_effects(outer: Loop, inner: Loop) -> Loop:
    """Return `outer` without the effects of `inner`, whose results become plain values."""
    reduction = inner.replace(effects=(), sparsity=None)
    results: dict[Node, Node] = {}
    effects: list[Effect] = []
    for effect in outer.effects:
        match effect:
            case Bind(variable, LoopResult(loop) as result) if loop is inner:
                results[variable] = result.replace(loop=reduction)
            case _ if effect is not inner:
                effects.append(effect)
    # The initial state of `inner` cannot use its results, so one substitution is enough.
    return outer.replace(effects=substitute_nodes(effects, results))


def _interchange_loops(outer: Loop, inner: Loop, binding: Bind, store: Scatter) -> Loop:
    initial = binding.variable.replace()
    reduction = outer.replace(
        iter_args=(binding.variable,), init_args=(initial,), yields=(store.value,), effects=()
    )
    effects = binding.replace(variable=initial), store.replace(value=LoopResult(reduction, 0))
    return inner.replace(iter_args=(), init_args=(), yields=(), effects=effects, sparsity=None)

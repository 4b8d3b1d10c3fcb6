"""Hoist loop-invariant arithmetic out of the inner loop, so that it runs once per outer tile.

A hoisted value, such as `q * scale`, becomes a loop-carried value that is yielded unchanged. Loads,
views and index arithmetic are not hoisted, since recomputing them costs no more than reloading.
"""

from helion_pallas.ir.graph import replace_effects, substitute_nodes, walk_nodes
from helion_pallas.ir.nest import AttentionLoopNest
from helion_pallas.ir.nodes import Cast, Dot, Elementwise, Kernel, Load, Node, Reduce, Value, Var
from helion_pallas.ir.ops import DType


def hoist_invariants(kernel: Kernel) -> Kernel:
    nest = AttentionLoopNest.from_kernel(kernel)
    inner = nest.inner
    if inner is None:
        return kernel
    enclosing_indices = {nest.sequences.index, nest.outer.index, nest.heads.index}

    def should_hoist(node: Node) -> bool:
        return (
            isinstance(node, Value)
            and node.free <= enclosing_indices
            and node.dtype is not DType.BOOL
            and node.shape[:1] == (nest.outer.index,)
            and all(isinstance(size, int) for size in node.shape[1:])
            and len(node.shape) <= 2
            and _is_arithmetic_on_loads(node)
        )

    variables: dict[Node, Node] = {}
    for node in walk_nodes(inner.yields, stop=should_hoist):
        if isinstance(node, Value) and should_hoist(node):
            variables[node] = Var(node.type, name=node.name or "hoisted")
    if not variables:
        return kernel
    loop = inner.replace(
        iter_args=(*inner.iter_args, *variables.values()),
        init_args=(*inner.init_args, *variables.keys()),
        yields=(*substitute_nodes(inner.yields, variables), *variables.values()),
    )
    return replace_effects(kernel, substitute_nodes(kernel.effects, {inner: loop}))


def _is_arithmetic_on_loads(value: Value) -> bool:
    """Return whether `value`, ignoring casts, is arithmetic that depends on a non-scalar load."""
    while isinstance(value, Cast):
        value = value.value
    loads = (node for node in walk_nodes([value]) if isinstance(node, Load))
    return isinstance(value, Elementwise | Dot | Reduce) and any(load.shape for load in loads)

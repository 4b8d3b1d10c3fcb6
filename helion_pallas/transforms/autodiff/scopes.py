"""Capture-avoiding substitution, and the construction and pruning of loops.

A backward loop reuses the index of its forward loop, and may contain a copy of that loop. So until
`rebind_loops` has run, several loops can bind one variable, and the innermost binding applies.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from helion_pallas.ir import build
from helion_pallas.ir.direct import Bind
from helion_pallas.ir.graph import walk_nodes
from helion_pallas.ir.nodes import Effect, Loop, LoopResult, Node, Tile, Type, Value, Var

type Nest = tuple[Loop, ...]
"""The loops that enclose a node, outermost first."""


class _Scope:
    """Rebuilds the nodes that use a key of `replacements`, and leaves the others to `parent`."""

    def __init__(self, replacements: Mapping[Any, Node], parent: _Scope | None = None) -> None:
        self._variables = frozenset(replacements)
        self._parent = parent
        self._rebuilt: dict[Node, Node] = dict(replacements)

    def rebuild_node(self, root: Node) -> Any:
        def is_leaf(node: Node) -> bool:
            return node in self._rebuilt or isinstance(node, Loop) or self._is_outside(node)

        for node in walk_nodes([root], is_leaf):
            if node in self._rebuilt:
                continue
            if self._is_outside(node):
                self._rebuilt[node] = self._parent.rebuild_node(node) if self._parent else node
            elif isinstance(node, Loop):
                self._rebuilt[node] = self.rebuild_loop(node, node.index.replace())
            else:
                self._rebuilt[node] = node.map_operands(self._rebuilt.__getitem__)
        return self._rebuilt[root]

    def _is_outside(self, node: Node) -> bool:
        defined = node.defines if isinstance(node, Effect) else ()
        return self._variables.isdisjoint(node.free) and self._variables.isdisjoint(defined)

    def rebuild_loop(self, loop: Loop, index: Var | Tile) -> Loop:
        """Return `loop` with the new `index`, and with new copies of its other variables."""
        replacements: dict[Node, Node] = {loop.index: index}
        for variable in loop.binds - {loop.index}:
            assert isinstance(variable, Var)
            shape = tuple(
                dim if isinstance(dim, int) else replacements.get(dim) or self.rebuild_node(dim)
                for dim in variable.shape
            )
            replacements[variable] = variable.replace(declared=Type(variable.dtype, shape))  # type: ignore[arg-type]
        body = _Scope(replacements, self)
        return loop.replace(
            index=index,
            begin=self.rebuild_node(loop.begin),
            end=self.rebuild_node(loop.end),
            iter_args=tuple(map(body.rebuild_node, loop.iter_args)),
            init_args=tuple(map(self.rebuild_node, loop.init_args)),
            yields=tuple(map(body.rebuild_node, loop.yields)),
            effects=tuple(map(body.rebuild_node, loop.effects)),
            condition=loop.condition and body.rebuild_node(loop.condition),
        )


class _RootScope(_Scope):
    def _is_outside(self, node: Node) -> bool:
        return False


def substitute_variables[N: Node](
    roots: Iterable[N], replacements: Mapping[Any, Node]
) -> tuple[N, ...]:
    """Return `roots` with each free variable that is a key of `replacements` replaced."""
    return tuple(map(_Scope(replacements).rebuild_node, roots))


def rebind_loops[N: Node](roots: Iterable[N]) -> tuple[N, ...]:
    """Return `roots` with new variables for every loop, so that each has one binding."""
    return tuple(map(_RootScope({}).rebuild_node, roots))


def replace_index(loop: Loop, index: Var | Tile) -> Loop:
    """Return a copy of `loop` that has `index`, and shares no variable with `loop`."""
    return _Scope({}).rebuild_loop(loop, index)


def build_nest(nest: Sequence[Loop], effects: Iterable[Effect]) -> tuple[Effect, ...]:
    """Return `effects` inside loops with the indices, bounds and conditions of `nest`."""
    effects = tuple(effects)
    for loop in reversed(nest):
        effects = (get_header(loop).replace(effects=effects),)
    return effects


def get_header(loop: Loop) -> Loop:
    """Return a loop with only the index, the bounds and the condition of `loop`."""
    return loop.replace(iter_args=(), init_args=(), yields=(), effects=())


def bind_results(loop: Loop, effects: list[Effect]) -> list[Value]:
    """Return the final state of `loop`. If it has effects, append it to `effects`."""
    results = [LoopResult(loop, i, name=x.name) for i, x in enumerate(loop.iter_args)]
    if not loop.effects:
        return [*results]
    variables = [Var(result.type, name=result.name) for result in results]
    effects += [loop, *map(Bind, variables, results, strict=True)]
    return [*variables]


def build_grid_loop(name: str, trip_count: build.Operand, **fields: Any) -> Loop:
    """Return a loop from 0 to `trip_count` with a new index called `name`."""
    return build.build_loop(build.create_index_variable(name), trip_count, **fields)


def get_grid_index(loop: Loop) -> Var:
    """Return the index of the `hl.grid` loop `loop`."""
    assert isinstance(loop.index, Var)
    return loop.index


def get_indices(nest: Iterable[Loop]) -> frozenset[Node]:
    return frozenset(loop.index for loop in nest)


def get_header_variables(loop: Loop) -> frozenset[Node]:
    """Return the variables that the bounds and the condition of `loop` use."""
    return loop.begin.free | loop.end.free | (loop.condition.free if loop.condition else set())


def find_state_dependences(loop: Loop, variables: Iterable[Node]) -> list[int]:
    """Return the positions of the `iter_args` that are in `variables`, or that those depend on."""
    required = set(variables)
    while True:
        positions = [i for i, variable in enumerate(loop.iter_args) if variable in required]
        used = required.union(*(loop.yields[i].free for i in positions))
        if used == required:
            return positions
        required = used


def select_state(loop: Loop, positions: Sequence[int]) -> Loop:
    """Return `loop` without effects, and with only the loop-carried values at `positions`."""

    def select_values[V: Value](values: Sequence[V]) -> tuple[V, ...]:
        return tuple(values[i] for i in positions)

    return loop.replace(
        iter_args=select_values(loop.iter_args),
        init_args=select_values(loop.init_args),
        yields=select_values(loop.yields),
        effects=(),
    )


def prune_loop(loop: Loop, variables: Iterable[Node]) -> Loop:
    """Return the loop without effects that computes the loop-carried `variables` of `loop`."""
    required = {*variables, *(loop.condition.free if loop.condition else ())}
    return select_state(loop, find_state_dependences(loop, required))


def build_result(loop: Loop, variable: Var) -> Value:
    """Return the final value of the loop-carried `variable` of `loop`."""
    return LoopResult(loop, loop.iter_args.index(variable), name=variable.name)

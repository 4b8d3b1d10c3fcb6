"""Traversal, rewriting and scheduling of the node graph."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from helion_pallas.ir.nodes import Access, BlockSparsity, Effect, Kernel, Load, Loop, Node, Store

type Rule = Callable[[Node], Node]
type Operands = Callable[[Node], Iterable[Node]]


def walk_nodes(
    roots: Iterable[Node],
    stop: Callable[[Node], bool] = lambda _: False,
    operands: Operands = Node.get_operands,
) -> Iterator[Node]:
    """Yield each node that is reachable from `roots` once, after its operands.

    A node for which `stop` is true is yielded, but its operands are not visited.
    """
    visited: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            yield node
        elif node not in visited:
            visited.add(node)
            stack.append((node, True))
            if not stop(node):
                stack += [(x, False) for x in reversed([*operands(node)]) if x not in visited]


def find_nodes[N: Node](kind: type[N], roots: Iterable[Node]) -> list[N]:
    """Return the nodes of class `kind` that are reachable from `roots`, operands first."""
    return [node for node in walk_nodes(roots) if isinstance(node, kind)]


def get_non_sparsity_operands(node: Node) -> Iterable[Node]:
    """Return the operands of `node`, or none for block predicates, which hold at any tile size."""
    return () if isinstance(node, BlockSparsity) else node.get_operands()


def find_accesses(roots: Iterable[Node]) -> list[Access]:
    """Return the `Load` and `Store` nodes that are reachable from `roots`."""
    return [node for node in walk_nodes(roots) if isinstance(node, Load | Store)]


def walk_unconditional(roots: Iterable[Node]) -> Iterator[Node]:
    """Yield the nodes reachable from `roots`, without entering an `if` or a `while`."""
    return walk_nodes(roots, _is_conditional)


def find_loop_accesses(loop: Loop) -> list[Access]:
    """Return the unconditional loads and stores in `loop` that depend on its index."""

    def is_invariant_or_conditional(node: Node) -> bool:
        return loop.index not in node.free or _is_conditional(node)

    nodes = walk_nodes(loop.body, is_invariant_or_conditional)
    return [x for x in nodes if isinstance(x, Load | Store) and loop.index in x.free]


def _is_conditional(node: Node) -> bool:
    return isinstance(node, Loop) and node.condition is not None


def rewrite[N: Node](roots: Iterable[N], rule: Rule) -> tuple[N, ...]:
    """Return `roots` with `rule` applied to every node, operands first.

    `rule` receives a node with rewritten operands, and returns it or its replacement.
    """
    return transform_nodes(roots, lambda node, get_rebuilt: rule(node.map_operands(get_rebuilt)))


def substitute_nodes[N: Node](
    roots: Iterable[N], replacements: Mapping[Any, Node]
) -> tuple[N, ...]:
    """Return `roots` with each key of `replacements` replaced by its value."""
    return transform_nodes(
        roots,
        lambda node, get_rebuilt: replacements.get(node) or node.map_operands(get_rebuilt),
        stop=replacements.__contains__,
    )


def transform_nodes[N: Node](
    roots: Iterable[N],
    build: Callable[[Node, Rule], Node],
    stop: Callable[[Node], bool] = lambda _: False,
) -> tuple[N, ...]:
    """Return `roots` with each node replaced by `build(node, get_rebuilt)`, operands first.

    `node` is the original, and `get_rebuilt` maps its operands to their replacements. The operands
    of a node for which `stop` is true are not visited.
    """
    roots = tuple(roots)
    rebuilt: dict[Node, Node] = {}
    for node in walk_nodes(roots, stop):
        rebuilt[node] = build(node, rebuilt.__getitem__)
    return tuple(rebuilt[root] for root in roots)  # type: ignore[misc]


def replace_effects(kernel: Kernel, effects: Iterable[Effect]) -> Kernel:
    """Return a copy of `kernel` whose body is `effects`."""
    return dataclasses.replace(kernel, effects=tuple(effects))


def order_block_nodes(
    roots: Iterable[Node],
    computed: Iterable[Node],
    bound: frozenset[Node],
    operands: Operands = Node.get_operands,
) -> list[Node]:
    """Return the nodes that a block must compute for `roots`, in dependency order.

    `computed` are the nodes that are already available, and `bound` the variables in scope.
    Loop-invariant values of a nested loop are hoisted before that loop.
    """
    roots = tuple(roots)
    available = set(computed)
    return [
        node
        for node in walk_nodes(roots, available.__contains__, operands)
        if node not in available and node.free <= bound and (node in roots or not _has_effect(node))
    ]


def _has_effect(node: Node) -> bool:
    return bool(node.effects) if isinstance(node, Loop) else isinstance(node, Effect)

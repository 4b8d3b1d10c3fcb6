"""Activity analysis: find the values of a kernel that depend differentiably on given buffers."""

from collections.abc import Container, Iterable, Iterator

from helion_pallas.ir.direct import Bind, Gather, Scatter
from helion_pallas.ir.graph import walk_nodes
from helion_pallas.ir.nodes import Load, Loop, LoopResult, Node, Store
from helion_pallas.transforms.autodiff.rules import get_differentiable_operands


def find_active_nodes(
    roots: Iterable[Node], sources: Iterable[Node], constants: Container[Node] = ()
) -> set[Node]:
    """Return `sources`, and the values and buffers under `roots` that vary with them.

    Nothing varies through a value in `constants`.
    """
    edges = [
        (source, user)
        for node in walk_nodes(roots)
        for source, user in _list_dependences(node)
        if user not in constants
    ]
    active: set[Node] = set(sources)
    count = 0
    while count != len(active):
        count = len(active)
        for source, user in edges:
            if source in active:
                active.add(user)
    return active


def _list_dependences(node: Node) -> Iterator[tuple[Node, Node]]:
    """Yield each `(source, user)` for which `node` makes `user` a function of `source`."""
    match node:
        case Load(buffer) | Gather(buffer):
            yield buffer, node
        case Store() | Scatter():
            yield node.value, node.buffer
            for variable in node.defines:
                yield node.buffer, variable
        case Bind(variable, value):
            yield value, variable
        case Loop():
            yield from zip(node.init_args, node.iter_args, strict=True)
            yield from zip(node.yields, node.iter_args, strict=True)
        case LoopResult(loop, position):
            yield loop.iter_args[position], node
        case _:
            for operand in get_differentiable_operands(node).values():
                yield operand, node

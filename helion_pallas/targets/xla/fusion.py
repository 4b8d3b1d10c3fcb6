"""Find the nodes that `Config.force_fusion` fuses: the elementwise work between two matmuls."""

from collections.abc import Iterable

from helion_pallas.ir.graph import find_nodes, walk_nodes
from helion_pallas.ir.nodes import BoundaryMask, Cast, Dot, Elementwise, Node, Permute, Value

_ELEMENTWISE = Elementwise | Cast | BoundaryMask


def find_fusions(roots: Iterable[Node]) -> dict[Node, list[Node]]:
    """Map each matmul operand that is an elementwise function of matmuls to its fused nodes."""
    fusions: dict[Node, list[Node]] = {}
    for dot in find_nodes(Dot, roots):
        for operand in (dot.lhs, dot.rhs):
            while isinstance(operand, Cast | BoundaryMask | Permute):
                operand = operand.value
            if isinstance(operand, Elementwise) and (members := _find_members(operand)):
                fusions[operand] = members
    return fusions


def _find_members(value: Value) -> list[Node]:
    """Return the matmuls that reach `value` through elementwise nodes only, and those nodes."""
    members: list[Node] = []
    for node in walk_nodes([value], stop=lambda node: not isinstance(node, _ELEMENTWISE)):
        uses_member = any(operand in members for operand in node.get_operands())
        if isinstance(node, Dot) or (isinstance(node, _ELEMENTWISE) and uses_member):
            members.append(node)
    return members

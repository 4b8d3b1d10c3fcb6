"""List the accesses of a kernel with their enclosing loops, and the accumulations of a backward."""

from collections.abc import Iterable, Iterator
from dataclasses import field
from typing import NamedTuple

from helion_pallas.ir.direct import Gather, Scatter
from helion_pallas.ir.graph import walk_nodes
from helion_pallas.ir.nodes import Effect, Load, Loop, Node, Store, Value, declare_node
from helion_pallas.transforms.autodiff.scopes import Nest
from helion_pallas.transforms.convert_accesses import build_gather

type AnyAccess = Load | Store | Gather | Scatter


class AccessSite(NamedTuple):
    """An access, as a gather of the same elements, and the loops that enclose it."""

    access: Gather
    nest: Nest


@declare_node
class Accumulate(Effect):
    """Adds `value * prod(scales)` to the gradient of the elements that `access` reads.

    `value` is float32 and has the shape of `access`. `site` is the access in the forward kernel,
    before any loop is reversed. `launches` replaces this node by stores.
    """

    access: Gather
    value: Value
    scales: tuple[Value, ...]
    site: AccessSite = field(kw_only=True)


def convert_to_gather(access: AnyAccess) -> Gather:
    """Return the gather of the elements that `access` reads or writes."""
    if isinstance(access, Scatter):
        return Gather(access.buffer, access.index, access.mask, access.dims)
    return access if isinstance(access, Gather) else build_gather(access)


def list_sites(roots: Iterable[Node], nest: Nest = ()) -> Iterator[tuple[AnyAccess, AccessSite]]:
    """Yield each access under `roots`, once for each loop that uses it. `nest` encloses them."""
    for node in walk_nodes(roots, lambda node: isinstance(node, Loop)):
        if isinstance(node, Loop):
            yield from list_sites([node.begin, node.end, *node.init_args], nest)
            yield from list_sites(node.body, (*nest, node))
        elif isinstance(node, Load | Store | Gather | Scatter):
            yield node, AccessSite(convert_to_gather(node), nest)

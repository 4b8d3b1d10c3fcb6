"""The analyses of one forward launch that all its backward passes share."""

from collections.abc import Collection, Container, Iterable
from typing import NamedTuple

from helion_pallas.analysis.dependences import find_declared_parallel_loops
from helion_pallas.ir.direct import Scatter, is_write
from helion_pallas.ir.nodes import Buffer, Kernel, Node
from helion_pallas.transforms.autodiff.activity import find_active_nodes
from helion_pallas.transforms.autodiff.normalize import normalize_kernel
from helion_pallas.transforms.autodiff.ownership import Ownership
from helion_pallas.transforms.autodiff.residuals import Residuals
from helion_pallas.transforms.autodiff.scopes import Nest, get_indices
from helion_pallas.transforms.autodiff.scratch import ScratchAllocator
from helion_pallas.transforms.autodiff.sites import AccessSite, list_sites


class TargetOptions(NamedTuple):
    """The properties of a target that select the form of a backward."""

    is_parallel: bool
    """Whether the iterations of the top-level loops run concurrently."""
    fuses_loops: bool
    """Whether accumulating a gradient in memory is faster than computing a matmul twice."""


class KernelAnalysis:
    """The analysis results for a kernel whose `active_inputs` need gradients.

    Attributes:
        kernel: The normalized kernel.
        top_level_indices: The indices of the top-level loops.
        reversed_indices: The indices of the backward loops that run in reverse order.
    """

    def __init__(
        self, kernel: Kernel, active_inputs: Collection[Buffer], options: TargetOptions
    ) -> None:
        self.active_inputs, self.options = active_inputs, options
        self.kernel = normalize_kernel(kernel)
        self._top_level_loops = find_declared_parallel_loops(self.kernel)
        self.top_level_indices = get_indices(self._top_level_loops)
        self.reversed_indices: set[Node] = set()
        self._sites = list(list_sites(self.kernel.effects))
        stores = [site for access, site in self._sites if _is_overwrite(access)]
        self.ownership = Ownership(stores, self.top_level_indices)
        all_sites = [site for _, site in self._sites]
        self.allocator = ScratchAllocator(all_sites, self.ownership, options.is_parallel)
        self.residuals = Residuals(kernel, self.allocator)

    def is_innermost_top_level(self, nest: Nest) -> bool:
        return nest[-1] is self._top_level_loops[-1]

    def find_ordered_buffers(self, outputs: Container[Buffer]) -> list[Buffer]:
        """Return the written buffers whose cotangents the backward must update in reverse order.

        `outputs` are the buffers that have cotangents. One whose elements each have a single source
        needs no order, since the backward only reads its cotangent.
        """
        active = find_active_nodes(self.kernel.effects, self.active_inputs)
        written = dict.fromkeys(x.buffer for x, _ in self._sites if is_write(x))
        ordered = []
        for buffer in filter(active.__contains__, written):
            sites = [(access, site) for access, site in self._sites if access.buffer is buffer]
            overwrites = [site for access, site in sites if _is_overwrite(access)]
            if not all(is_write(access) for access, _ in sites):
                ordered.append(buffer)
            elif overwrites and buffer in outputs:
                is_only_source = len(sites) == 1 and buffer not in self.active_inputs
                if not (
                    is_only_source and self.ownership.is_injective(overwrites[0], is_store=True)
                ):
                    ordered.append(buffer)
        return ordered

    def has_independent_iterations(self, nest: Nest, buffers: Iterable[Buffer]) -> bool:
        """Return whether no two iterations of `nest[-1]` share an element of `buffers`."""
        return all(
            self.are_separated(
                [
                    (site, _is_overwrite(access))
                    for access, site in self._sites
                    if access.buffer is buffer and nest[-1] in site.nest
                ],
                nest,
            )
            for buffer in buffers
        )

    def are_separated(self, sites: Iterable[tuple[AccessSite, bool]], nest: Nest) -> bool:
        """Return whether distinct iterations of `nest[-1]` access disjoint elements in `sites`.

        Each entry of `sites` is an access site and whether it is a store.
        """
        index, fixed = nest[-1].index, get_indices(nest[:-1])
        witnesses = set()
        for site, is_store in sites:
            owners = self.ownership.find_owners(site, fixed)
            if index not in owners and is_store:
                owners = self.ownership.find_owners(site, fixed, is_store)
            if index not in owners:
                return False
            witnesses.add(owners[index])
        return len(witnesses) <= 1


def _is_overwrite(access: Node) -> bool:
    return is_write(access) and not (isinstance(access, Scatter) and access.atomic)  # type: ignore[arg-type]

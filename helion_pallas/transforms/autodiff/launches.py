"""Lower the backward loop nests of one launch to launches with deterministic gradient stores."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from helion_pallas.ir import build
from helion_pallas.ir.direct import Gather, Scatter, find_all_accesses, is_write
from helion_pallas.ir.graph import find_nodes, rewrite, substitute_nodes
from helion_pallas.ir.host import Launch, LaunchResult, Uninitialized, reshape_array
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nodes import (
    Buffer,
    Effect,
    Kernel,
    Loop,
    Node,
    Reduce,
    Tile,
    Type,
    Value,
    use_location,
)
from helion_pallas.ir.ops import DType
from helion_pallas.transforms.autodiff.analysis import KernelAnalysis
from helion_pallas.transforms.autodiff.cotangents import build_zeros, scale_value
from helion_pallas.transforms.autodiff.inverted_index import InvertedIndex
from helion_pallas.transforms.autodiff.scatter_add import build_addition
from helion_pallas.transforms.autodiff.scopes import (
    Nest,
    build_grid_loop,
    get_grid_index,
    rebind_loops,
)
from helion_pallas.transforms.autodiff.sites import AccessSite, Accumulate
from helion_pallas.transforms.convert_accesses import convert_to_block_access
from helion_pallas.transforms.simplify import simplify

# With more launches than this, a gradient is accumulated in one array and not summed on the host.
_MAX_SEPARATE_ARRAYS = 3


class LaunchBuilder:
    """Builds the backward launches of one forward launch.

    Attributes:
        operands: The current host value of each buffer.
        gradients: For each buffer of the forward, the host values whose sum is its gradient.
    """

    def __init__(
        self,
        analysis: KernelAnalysis,
        operands: Mapping[Buffer, Value],
        ordered_buffers: Mapping[Buffer, Buffer],
    ) -> None:
        """Create the builder.

        `ordered_buffers` maps written buffers to their mutable cotangents.
        """
        self._analysis, self._ordered_buffers = analysis, ordered_buffers
        self.operands = dict(operands)
        self.gradients: dict[Buffer, list[Value]] = defaultdict(list)
        self._launch_counts = Counter[Buffer]()

    def add_launches(self, nests: Sequence[Effect]) -> None:
        """Add a launch for each of `nests`, in order."""
        for nest in nests:
            self._launch_counts.update({x.access.buffer for x in find_nodes(Accumulate, [nest])})
        for nest in nests:
            assert isinstance(nest, Loop)
            self._add_launch(nest)

    def add_inverted_index(self, index: InvertedIndex) -> None:
        """Add the launch and the host operations that compute the buffers of `index`."""
        self.operands[index.entries] = index.build_initial_entries()
        self.add_launches(index.inspector)
        self.operands |= index.build_operands(self.operands[index.entries])

    def _add_launch(self, root: Loop) -> None:
        accumulations: dict[Buffer, list[Accumulate]] = defaultdict(list)
        for accumulation in find_nodes(Accumulate, [root]):
            accumulations[accumulation.access.buffer].append(accumulation)
        grid, partial_loops = self._find_grid(root, accumulations)
        targets = {
            buffer: self._create_target(buffer, group, partial_loops.get(buffer, ()))
            for buffer, group in accumulations.items()
        }

        def lower_accumulations(node: Node) -> Node:
            if not isinstance(node, Loop) or not node.effects:
                return node
            effects: list[Effect] = []
            for effect in node.effects:
                if isinstance(effect, Accumulate):
                    effects += targets[effect.access.buffer].lower_accumulation(effect)
                else:
                    effects.append(effect)
            return node.replace(effects=tuple(effects))

        effects: tuple[Effect, ...] = rewrite([root], lower_accumulations)
        if not grid:
            effects = (build_grid_loop("once", 1, effects=effects, location=root.location),)
        self._launch_effects(effects, max(len(grid), 1))
        for buffer, target in targets.items():
            if buffer not in self._ordered_buffers:
                gradient = self.operands[target.buffer]
                for _ in target.partial_loops:
                    gradient = Reduce("sum", gradient, 0)
                self.gradients[buffer].append(reshape_array(gradient, buffer.type.static_shape))

    def _find_grid(
        self, root: Loop, accumulations: Mapping[Buffer, list[Accumulate]]
    ) -> tuple[Nest, dict[Buffer, Nest]]:
        """Return the outermost parallel loops, and those of them that need partial sums."""
        analysis = self._analysis
        grid: Nest = ()
        partial_loops: dict[Buffer, Nest] = {}
        effects: tuple[Effect, ...] = (root,)
        while len(effects) == 1 and isinstance(loop := effects[0], Loop):
            if loop.iter_args or loop.condition or get_static_range(loop) is None:
                break
            if loop.index in analysis.reversed_indices:
                break
            shared = {}
            for buffer, group in accumulations.items():
                sites = [(accumulation.site, False) for accumulation in group]
                if buffer in self._ordered_buffers or analysis.are_separated(sites, (*grid, loop)):
                    continue
                shared[buffer] = (*partial_loops.get(buffer, ()), loop)
            if shared and not self._can_split_sums(shared, loop):
                break
            partial_loops |= shared
            grid, effects = (*grid, loop), loop.effects
        return grid, partial_loops

    def _can_split_sums(self, partial_loops: Mapping[Buffer, Nest], loop: Loop) -> bool:
        if not self._analysis.options.is_parallel or isinstance(loop.index, Tile):
            return False
        return all(
            self._analysis.allocator.fits_budget(math.prod(_get_partial_shape(buffer, loops)))
            for buffer, loops in partial_loops.items()
        )

    def _create_target(
        self, buffer: Buffer, accumulations: Sequence[Accumulate], partial_loops: Nest
    ) -> _GradientBuffer:
        """Return the array for `accumulations`, which are all those of one launch to `buffer`."""
        analysis = self._analysis
        if buffer in self._ordered_buffers:
            return _GradientBuffer(self._ordered_buffers[buffer], (), False, analysis)
        shape = _get_partial_shape(buffer, partial_loops)
        target = _GradientBuffer(
            Buffer(Type(DType.FLOAT32, shape), name=f"grad_{buffer.name}"),
            partial_loops,
            False,
            analysis,
        )
        launch_count = self._launch_counts[buffer]
        if launch_count > _MAX_SEPARATE_ARRAYS and self.gradients[buffer] and not partial_loops:
            self.operands[target.buffer] = reshape_array(self.gradients[buffer].pop(), shape)
            return target
        site = accumulations[0].site
        site = AccessSite(target.convert_access(site.access), site.nest)
        if len(accumulations) == 1 and analysis.ownership.is_injective(site):
            target.is_stored_once = True
            if launch_count == 1 and not partial_loops and not buffer.dtype.is_storage_only:
                target.buffer = target.buffer.replace(declared=Type(buffer.dtype, shape))
        self.operands[target.buffer] = build_zeros(shape, target.buffer.dtype)
        return target

    def _launch_effects(self, effects: tuple[Effect, ...], grid_rank: int) -> None:
        """Add a launch of `effects`, and record the new value of each buffer that it writes."""
        forward = self._analysis.kernel
        kernel = Kernel(
            f"{forward.name}_backward", rebind_loops(effects), forward.location, grid_rank
        )
        kernel = simplify(convert_to_block_access(simplify(kernel)))
        accesses = find_all_accesses(kernel.effects)
        # Passes over a whole program identify a launch's buffers by node, so none is shared.
        copies = {access.buffer: access.buffer.replace() for access in accesses}
        launch = Launch(
            Kernel(
                kernel.name, substitute_nodes(kernel.effects, copies), kernel.location, grid_rank
            ),
            tuple(copies.values()),
            tuple(self.operands.get(buffer) or Uninitialized(buffer.type) for buffer in copies),
            location=forward.location,
        )
        for buffer in {access.buffer for access in accesses if is_write(access)}:
            self.operands[buffer] = LaunchResult(launch, copies[buffer], name=buffer.name)


def _get_partial_shape(buffer: Buffer, loops: Nest) -> tuple[int, ...]:
    trip_counts = (len(get_static_range(loop) or ()) for loop in loops)
    return (*trip_counts, *(buffer.type.static_shape or (1,)))


class _GradientBuffer:
    """The array `buffer` for a gradient, with a leading axis for each of `partial_loops`."""

    def __init__(
        self, buffer: Buffer, partial_loops: Nest, is_stored_once: bool, analysis: KernelAnalysis
    ) -> None:
        self.buffer, self.partial_loops, self.is_stored_once = buffer, partial_loops, is_stored_once
        self._analysis = analysis

    def convert_access(self, access: Gather) -> Gather:
        """Return the access to `buffer` that corresponds to the forward's `access`."""
        index = [
            build.apply("subtract", get_grid_index(loop), loop.begin) for loop in self.partial_loops
        ]
        index += access.index
        index += [build.make_const(0, DType.INT32)] * (len(self.buffer.shape) - len(index))
        return access.replace(buffer=self.buffer, index=tuple(index), name="")

    def lower_accumulation(self, accumulation: Accumulate) -> tuple[Effect, ...]:
        access = self.convert_access(accumulation.access)
        with use_location(accumulation.location or self._analysis.kernel.location):
            value = scale_value(accumulation.value, accumulation.scales)
            if self.is_stored_once:
                value = build.cast_value(value, self.buffer.dtype)
                return (Scatter(self.buffer, access.index, access.mask, value),)
            axes = self._analysis.ownership.find_duplicated_axes(accumulation.site)
            return build_addition(access, value, axes, self._analysis.options.is_parallel)

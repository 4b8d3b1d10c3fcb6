"""The loops, buffers and accesses of a kernel, and default tile sizes for XLA and Triton."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from helion_pallas.config import Config
from helion_pallas.errors import CompileError
from helion_pallas.ir.affine import analyze_contiguity
from helion_pallas.ir.direct import Scatter, find_indexed_accesses
from helion_pallas.ir.graph import walk_nodes
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nodes import Buffer, Dim, Dot, Kernel, Loop, Node, Tile, Value

_MIN_TILE_COUNT = 8


class TileLimits(NamedTuple):
    """A target's bounds on tile sizes."""

    rows: int
    """The default size of a tile whose loop has run-time bounds, or that is a matmul dimension."""
    elements: int
    """The maximum element count of a value."""
    get_min_size: Callable[[int], int]
    """Returns the minimum size of a tile on this axis of an array, where 1 is the last."""
    get_padded_size: Callable[[int], int] = int
    """Returns the padded size of a dimension."""


class _IndexedAxis(NamedTuple):
    """An axis of an array that a tile indexes."""

    axis: int
    depth: int
    """The position of the axis counted from the end, which is 1 for the last axis."""
    size: int
    elements: int
    """The element count of the whole array."""


class KernelSummary:
    """The loops, buffers, accesses and tile sizes of `kernel`.

    All accesses of `kernel` must be gathers and scatters.
    """

    def __init__(self, kernel: Kernel, config: Config, limits: TileLimits) -> None:
        self.kernel, self._limits = kernel, limits
        nodes = list(walk_nodes(kernel.effects))
        self.use_counts = Counter(operand for node in nodes for operand in node.get_operands())
        self.loops: dict[Node, Loop] = {x.index: x for x in nodes if isinstance(x, Loop)}
        self.axis_indices = {
            x: analyze_contiguity(x) for x in find_indexed_accesses(kernel.effects)
        }
        self.outputs = [
            *dict.fromkeys(x.buffer for x in self.axis_indices if isinstance(x, Scatter))
        ]
        used = dict.fromkeys(x.buffer for x in self.axis_indices)
        self.inputs = [buffer for buffer in used if buffer not in self.outputs]
        values = (x for x in nodes if isinstance(x, Value) and not isinstance(x, Buffer))
        self._values = {x.shape: x for x in reversed([*values])}
        self._matmul_dims = {d for x in nodes if isinstance(x, Dot) for d in x.lhs.shape + x.shape}
        self._indexed_axes: dict[Dim, list[_IndexedAxis]] = {}
        for access, axis_indices in self.axis_indices.items():
            shape = access.buffer.type.static_shape
            for axis, index in enumerate(axis_indices):
                if index.axis is not None:
                    indexed_axes = self._indexed_axes.setdefault(access.dims[index.axis], [])
                    indexed_axes.append(
                        _IndexedAxis(axis, len(shape) - axis, shape[axis], math.prod(shape))
                    )
        self.sizes: dict[Tile, int] = {}
        self._choose_sizes(config)

    def get_size(self, dim: Dim) -> int:
        return self.sizes[dim] if isinstance(dim, Tile) else dim

    def count_elements(self, value: Value) -> int:
        return math.prod(self._limits.get_padded_size(self.get_size(dim)) for dim in value.shape)

    @property
    def largest(self) -> Value:
        return max(self._values.values(), key=self.count_elements)

    def require_max_elements(self, max_count: int, memory_name: str) -> None:
        if self.count_elements(value := self.largest) > max_count:
            raise CompileError(
                f"This value has shape {[*map(self.get_size, value.shape)]}, and {memory_name} "
                f"holds at most {max_count:,} elements of one.",
                value.location or self.kernel.location,
                "Loop over its longest axis with `hl.tile`, or lower `block_sizes`.",
            )

    def get_enclosing_loops(self, node: Node) -> Iterator[Loop]:
        """Return the loops whose indices `node` uses."""
        return (self.loops[x] for x in node.free if x in self.loops)

    def _get_min_size(self, tile: Tile) -> int:
        """Return the minimum size of `tile`, for the largest array that it indexes."""
        largest = max(self._indexed_axes.get(tile, ()), key=lambda x: x.elements, default=None)
        return self._limits.get_min_size(largest.depth if largest else 2)

    def _choose_sizes(self, config: Config) -> None:
        shrinkable_tiles: list[Tile] = []
        for tile, loop in self.loops.items():
            if not isinstance(tile, Tile):
                continue
            is_inner = any(isinstance(x, Tile) for x in loop.free)
            given_size = tile.fixed_size or (config.block_sizes and config.block_sizes[is_inner])
            self.sizes[tile] = given_size or self._choose_default_size(tile, loop)
            shrinkable_tiles += [] if given_size else [tile]
        for value in sorted(self._values.values(), key=self.count_elements, reverse=True):
            while self.count_elements(value) > self._limits.elements:
                size_ratios = {
                    x: self.sizes[x] / self._get_min_size(x)
                    for x in shrinkable_tiles
                    if x in value.shape
                }
                if (
                    not size_ratios
                    or size_ratios[largest_tile := max(size_ratios, key=size_ratios.__getitem__)]
                    <= 1
                ):
                    break
                self.sizes[largest_tile] = _round_up_to_power_of_two(self.sizes[largest_tile]) // 2

    def _choose_default_size(self, tile: Tile, loop: Loop) -> int:
        limits = self._limits
        if (span := get_static_range(loop)) is not None:
            max_size = 2 * limits.rows if tile in self._matmul_dims else limits.elements
            return min(
                max(_round_up_to_power_of_two(len(span)), self._get_min_size(tile)), max_size
            )
        # Lengths are run-time data, but the shapes give their mean.
        spans = [get_static_range(x) for x in self.get_enclosing_loops(loop.end)]
        sequences = max((len(span) for span in spans if span), default=1)
        indexed_axes = self._indexed_axes.get(tile, ())
        rows = min(
            (x.size // (sequences if x.axis == 0 else 1) for x in indexed_axes), default=limits.rows
        )
        # A long sequence wastes little on the tail of a larger tile.
        large_size = min(_round_up_to_power_of_two(rows) // _MIN_TILE_COUNT, 4 * limits.rows)
        return max(
            min(_round_up_to_power_of_two(rows), limits.rows), large_size, self._get_min_size(tile)
        )


def _round_up_to_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()

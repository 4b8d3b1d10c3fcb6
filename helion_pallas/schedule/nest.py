"""The data types of a loop nest's schedule: hardware limits, tilings and allocations."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from helion_pallas.analysis.loop_tree import LoopTree
from helion_pallas.ir.affine import (
    decompose_affine,
    get_divisibility,
    get_tile_offset,
)
from helion_pallas.ir.direct import IndexedAccess
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nodes import Buffer, Dim, Node, Tile, Value
from helion_pallas.schedule.block_maps import BlockMap


class Hardware(NamedTuple):
    """What scheduling needs to know about a core with DMAs and a software-managed memory."""

    memory_bytes: int
    """The on-chip memory for blocks and for values that do not fit in registers."""
    bytes_per_cycle: float
    dma_latency_cycles: float
    matmul_size: int
    """The rows and columns of one tile of weights in the matmul unit."""
    matmul_row_cycles: float
    """The time to multiply one row by one tile of weights."""
    max_code_cycles: float
    """The capacity of instruction memory, in cycles of straight-line code."""
    get_alignments: Callable[[Buffer], Sequence[int]]
    """Returns the number that must divide a DMA's offset, for each axis of a buffer."""
    get_block_bytes: Callable[[Buffer, Sequence[float]], float]
    """Returns the bytes of a block of a buffer with the given shape, padding included."""
    get_slot_bytes: Callable[[BlockMap, Sequence[int]], float]
    """Returns the bytes of one slot of a block map, in the layout that the target gives it."""


class Alignment(NamedTuple):
    """Starts a loop early, so that `granularity` divides `tile.begin + offset` in every iteration.

    The rows of the first tile that precede the loop's range are masked, like those of a tail.
    """

    offset: Value
    granularity: int


class Tiling(NamedTuple):
    """How a tile loop divides its range."""

    size: int
    tail_step: int
    """The last tile has the smallest multiple of this that holds it. It divides `size`."""
    segment_size: int
    """The rows that one block of a segmented block map covers. `size` divides it."""
    alignment: Alignment | None
    is_versioned: bool
    """Whether the enclosing loop has a second body, for a range that fits one tile. In it, this
    loop and its siblings are straight-line code, and their state stays in registers."""


class Allocation(NamedTuple):
    """The on-chip memory of `block_map`: `slot_count` slots of `shape`."""

    block_map: BlockMap
    slot_count: int
    shape: tuple[int, ...]
    merge_limit: int
    """Adjacent blocks share a DMA while they span at most this much of the stream axis."""


@dataclasses.dataclass(frozen=True)
class NestSchedule:
    """A kernel with a tiling for each tile loop, and a memory space for each access."""

    tree: LoopTree
    hardware: Hardware
    tilings: Mapping[Tile, Tiling]
    allocations: Sequence[Allocation] = ()
    cached_accesses: Sequence[IndexedAccess] = ()
    """The accesses that have no block map, and so use a cache."""
    unroll_factors: Mapping[Node, int] = dataclasses.field(default_factory=dict)
    """The unroll factor of each unrolled grid loop, by the loop's index."""

    def get_size(self, dim: Dim) -> int:
        return self.tilings[dim].size if isinstance(dim, Tile) else dim

    def has_partial_tiles(self, tile: Tile) -> bool:
        static_range = get_static_range(self.tree.loops[tile])
        return static_range is None or len(static_range) % self.tilings[tile].size != 0

    def get_divisor(self, position: Value) -> int:
        """Return a number that divides `position` in every iteration, or 0 if `position` is 0."""
        divisors: dict[Node, int] = {}
        for tile in position.free & self.tilings.keys():
            assert isinstance(tile, Tile)
            loop, tiling = self.tree.loops[tile], self.tilings[tile]
            static_range = get_static_range(loop)
            step = 0 if static_range and len(static_range) <= tiling.size else tiling.size
            if tiling.alignment is None:
                divisors[tile] = math.gcd(step, self.get_divisor(loop.begin))
            elif (offset := get_tile_offset(tile, position)) is not None:
                difference = Counter(offset)
                difference.subtract(decompose_affine(tiling.alignment.offset))
                return math.gcd(tiling.alignment.granularity, *difference.values())
        return get_divisibility(position, divisors)

    def needs_bounds_check(self, access: IndexedAccess, axis: int) -> bool:
        """Return whether `access` may start outside its buffer, or pass its end, along `axis`."""
        if not self.tree.is_in_bounds(access, axis):
            return True
        start, value_axis = self.tree.axis_indices[access][axis]
        dim = None if value_axis is None else access.dims[value_axis]
        if not isinstance(dim, Tile) or (alignment := self.tilings[dim].alignment) is None:
            return False
        # The masked rows of the first tile are inside the buffer only if they share its alignment.
        granularity = self.hardware.get_alignments(access.buffer)[axis]
        return granularity != alignment.granularity or self.get_divisor(start) % granularity != 0

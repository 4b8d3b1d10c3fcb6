"""Choose the tile sizes of each loop, and how many iterations a vectorized loop runs at once."""

import math
from collections.abc import Mapping

from jax.experimental.pallas import next_power_of_2

from helion_pallas.analysis.index_bounds import compute_bounds
from helion_pallas.config import Config
from helion_pallas.ir.direct import TileSize
from helion_pallas.ir.graph import find_nodes, walk_nodes
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nest import get_trip_count
from helion_pallas.ir.nodes import (
    BlockSparsity,
    Dot,
    Kernel,
    Loop,
    Node,
    Reduce,
    Tile,
    TileBound,
    Value,
)
from helion_pallas.targets.kernel_summary import KernelSummary, TileLimits

# The default tile sizes of a loop that stores the rows of a matmul, and of one that reduces its
# columns.
DEFAULT_BLOCK_SIZES = (1024, 256)
_MIN_TAIL_SIZE = 64  # This minimum is lower if the mean length is shorter.
_MIN_TILE_SIZE = 4
_MAX_TAIL_COUNT = 3  # Each size is another copy of the loop body to compile.
_MIN_ELEMENTS = 2**10  # A smaller tile takes no less time.
# A matmul repacks its operands, so it needs large tiles. Other work should stay in the cache.
_MAX_ELEMENTS, _MAX_MATMUL_ELEMENTS = 2**17, 2**22
# The target element count of a vectorized batch of iterations: enough to share between cores, and
# few enough for their caches.
_BATCH_ELEMENTS = 2**18

type TileSizes = tuple[tuple[int, int], ...]
"""The `(size, min_rows)` pairs of `run_tile_loop`, largest first."""


class TilingPlan(KernelSummary):
    """The tile sizes of `kernel`.

    `is_paged` selects the defaults for serving. `fitted_sizes` gives the sizes, smallest first, of
    loops whose remainder must be a single tile.
    """

    def __init__(
        self,
        kernel: Kernel,
        config: Config,
        is_paged: bool = False,
        fitted_sizes: Mapping[Node, tuple[int, ...]] = {},
    ) -> None:
        nodes = list(walk_nodes(kernel.effects, lambda node: isinstance(node, BlockSparsity)))
        self._product_dims = {dim for x in nodes if isinstance(x, Dot) for dim in x.shape}
        # The tiles whose loops carry a reduction over the columns of a matrix, such as attention's
        # scores.
        self._score_tiles = {x.index for x in nodes if isinstance(x, Loop) and x.iter_args}
        columns = {x.value.shape[-1] for x in nodes if isinstance(x, Reduce) and x.shape}
        self._score_tiles &= self._product_dims | columns
        self._scale = 2 if is_paged else 1  # A decode's tiles are too small to share between cores.
        self._fitted_sizes = fitted_sizes
        # The kernel reads the bounds or the size of these tiles, so each has only one size.
        self._uniform_tiles = {x.tile for x in nodes if isinstance(x, TileBound | TileSize)}
        max_elements = _MAX_MATMUL_ELEMENTS if self._product_dims else _MAX_ELEMENTS
        super().__init__(kernel, config, TileLimits(0, max_elements, lambda _: _MIN_TILE_SIZE))
        self._outer_indices = {x for tile in self.sizes for x in self.loops[tile].free}
        self.tile_sizes: dict[Node, TileSizes] = {}
        for tile in reversed(self.sizes):  # Outermost first.
            self.tile_sizes[tile] = self._plan_tile_sizes(tile, self.loops[tile])

    def choose_batch_size(self, loop: Loop, sizes: Mapping[Node, int]) -> int:
        """Return a divisor of the trip count of the grid loop `loop`, given some tile `sizes`."""

        def count_elements(value: Value) -> int:
            return max(math.prod(self._count_rows(dim, sizes) for dim in value.shape), 1)

        values = [x for x in find_nodes(Value, loop.body) if x.free - loop.free]
        largest = max(map(count_elements, values), default=1)
        products = [count_elements(x) for x in values if isinstance(x, Dot)]
        trip_count = get_trip_count(loop)
        limit = min(_BATCH_ELEMENTS // max(products, default=largest), trip_count)
        limit = min(limit, _MAX_MATMUL_ELEMENTS // largest)
        return max((n for n in range(1, limit + 1) if trip_count % n == 0), default=1)

    def _count_rows(self, dim: int | Tile, sizes: Mapping[Node, int]) -> int:
        if isinstance(dim, int):
            return dim
        return sizes.get(dim, self.sizes[dim]) * self.loops[dim].q_heads_per_kv_head

    def _estimate_lengths(self, tile: Tile, loop: Loop) -> tuple[int, int]:
        """Return the mean and the maximum length of `loop`, as far as the shapes determine them."""
        if span := get_static_range(loop):
            return len(span), len(span)
        ranges = filter(None, map(get_static_range, self.get_enclosing_loops(loop.end)))
        sequence_count = max(map(len, ranges), default=1)
        axes = self._indexed_axes.get(tile, [])
        limit = compute_bounds(loop.end, self.loops)[1] - compute_bounds(loop.begin, self.loops)[0]
        longest = int(max(min(limit, *(x.size for x in axes), 2**30), 1))
        mean = min((x.size // sequence_count for x in axes if x.axis == 0), default=longest)
        return max(min(mean, longest), 1), longest

    def _choose_default_size(self, tile: Tile, loop: Loop) -> int:
        if tile in self._fitted_sizes:
            return self._fitted_sizes[tile][-1]
        mean, longest = self._estimate_lengths(tile, loop)
        is_static = get_static_range(loop) is not None
        is_inner = any(isinstance(x, Tile) for x in loop.free)
        size = DEFAULT_BLOCK_SIZES[0]
        if tile in self._score_tiles:
            size = DEFAULT_BLOCK_SIZES[1] * self._scale
        elif tile in self._product_dims and is_inner:
            size = DEFAULT_BLOCK_SIZES[1]
        elif tile not in self._matmul_dims:
            size = _MAX_ELEMENTS if is_static else min(size, 4 * next_power_of_2(max(mean, 16)))
            # For short sequences, a second loop costs more than its larger tiles save.
            if not is_static and mean < 2 * _MIN_TAIL_SIZE and (loop.iter_args or size > longest):
                size = min(_MIN_TAIL_SIZE, next_power_of_2(max(mean, 8)))
        if is_static:
            return min(size, longest)
        if tile in self._uniform_tiles:
            size = min(size, next_power_of_2(mean), max(next_power_of_2(mean) // 8, 256))
        return max(min(size, next_power_of_2(longest)), _MIN_TILE_SIZE)

    def _plan_tile_sizes(self, tile: Tile, loop: Loop) -> TileSizes:
        if sizes := self._fitted_sizes.get(tile):
            return tuple(zip(sizes, [x + 1 for x in (0, *sizes[:-1])], strict=True))[::-1]
        size = self.sizes[tile]
        specialized_depth = sum(len(self.tile_sizes.get(x, ())) > 1 for x in loop.free)
        is_uniform = tile.fixed_size or tile in self._uniform_tiles or specialized_depth > 1
        if (span := get_static_range(loop)) and not loop.sparsity:
            if len(span) % size == 0:
                return ((size, size),)
            if size > _MIN_TAIL_SIZE and not is_uniform:
                return tuple((x, x) for x in (size, len(span) % size) if x <= len(span))
        mean, longest = self._estimate_lengths(tile, loop)
        min_size = _MIN_TAIL_SIZE * self._scale
        if tile not in self._score_tiles:
            min_size = min(_MIN_TAIL_SIZE, next_power_of_2(mean))
        elements = max(
            (self.count_elements(x) for x in self._values.values() if tile in x.shape), default=1
        )
        min_size = max(min_size, _MIN_TILE_SIZE, _MIN_ELEMENTS * size // max(elements, 1))
        tails = [size >> n for n in range(1, size.bit_length()) if size % (1 << n) == 0]
        tails = [x for x in tails if x >= min_size]
        if tile not in self._matmul_dims:
            tails = tails[:0:-2][::-1] or tails
        if is_uniform or not tails:
            return ((size, 1),)
        # Masks cost little next to an inner tile loop, so the largest tile can then be partial.
        min_rows = size - tails[-1] + 1 if tile in self._outer_indices or size > longest else size
        return (size, min_rows), *((x, x - tails[-1] + 1) for x in tails[-_MAX_TAIL_COUNT:])

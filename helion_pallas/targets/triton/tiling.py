"""Choose tile sizes, warps and pipeline stages that fit a GPU's registers and shared memory."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from helion_pallas.analysis.tile_sizes import is_tile_size_observable
from helion_pallas.chips import Gpu
from helion_pallas.config import Config
from helion_pallas.errors import CompileError
from helion_pallas.ir.direct import Gather
from helion_pallas.ir.graph import find_nodes, walk_nodes
from helion_pallas.ir.nodes import BoundaryMask, Dim, Dot, Loop, Permute, Tile, Value
from helion_pallas.targets.kernel_summary import KernelSummary, TileLimits
from helion_pallas.targets.triton.grid import (
    Grid,
    contains_tile_loop,
    estimate_length,
    find_body_nodes,
    get_static_length,
)
from helion_pallas.transforms.tile_static_axes import MAX_PRODUCT_ELEMENTS

DEFAULT_BLOCK_SIZES = (128, 64)
WARP_GROUP_ROWS = 64
_MIN_BLOCK_SIZE = 16  # The smallest dimension of a matmul on the tensor cores.
_OUTER_SIZES, _INNER_SIZES = (128, 64, 32, 16), (64, 32, 16)
_MIN_TILES_FOR_LARGEST_SIZE = 4
_MAX_BLOCK_ELEMENTS = 2**20  # Triton's own limit.
_MIN_MATMUL_WARPS, _MAX_WARPS = 4, 8
_ROWS_PER_WARP, _ELEMENTS_PER_WARP, _THREADS_PER_WARP = 16, 2**10, 32
_REGISTERS_FOR_TILES = 200  # The rest of a thread's 255 registers hold addresses and temporaries.


def pad_size(size: int) -> int:
    """Return the power of two that a dimension of `size` is padded to."""
    return 1 << (size - 1).bit_length()


TILE_SIZE_LIMITS = TileLimits(
    64, 2**13, lambda depth: _MIN_BLOCK_SIZE if depth == 1 else 1, pad_size
)


@dataclass(frozen=True)
class Tiling:
    """The tile sizes and launch options of a kernel."""

    block_sizes: dict[Tile, int]
    """The step of each tile loop."""
    group_sizes: dict[Dim, int]
    """For each tile, the query heads that `pack_gqa` has packed into each position."""
    matrix_dims: set[Dim]
    """The row, column and contracted dimensions of matmuls, which have at least 16 elements."""
    num_warps: int
    num_stages: int
    uses_tma: bool
    """Whether the accesses that `block_accesses` finds go through descriptors."""

    def get_step(self, loop: Loop) -> int:
        return self.block_sizes[loop.index] if isinstance(loop.index, Tile) else 1

    def count_static_iterations(self, loop: Loop) -> int:
        return math.ceil((get_static_length(loop) or 0) / self.get_step(loop))

    def get_row_count(self, dim: Dim) -> int:
        return self.block_sizes[dim] * self.group_sizes[dim] if isinstance(dim, Tile) else dim

    def get_padded_size(self, dim: Dim) -> int:
        """Return the size of `dim` in registers."""
        return max(pad_size(self.get_row_count(dim)), _MIN_BLOCK_SIZE * (dim in self.matrix_dims))

    def count_elements(self, value: Value) -> int:
        return math.prod(map(self.get_padded_size, value.shape))

    def count_registers(self, values: Iterable[Value]) -> float:
        """Return the registers of each thread that hold `values`, at 32 bits for an element."""
        return sum(map(self.count_elements, values)) / (self.num_warps * _THREADS_PER_WARP)

    def count_bytes(self, values: Iterable[Value]) -> int:
        return sum(self.count_elements(value) * value.dtype.itemsize for value in values)


def is_tensor_core_matmul(dot: Dot) -> bool:
    return 1 not in (*dot.shape[-2:], dot.lhs.shape[-1])


def plan_tiling(
    summary: KernelSummary, grid: Grid, gpu: Gpu, config: Config, rejected_count: int = 0
) -> Tiling:
    """Return the tiling of a kernel, and copy its block sizes to `summary`.

    The `rejected_count` best tilings are skipped, because their binaries exceeded shared memory.
    """
    dots = [*filter(is_tensor_core_matmul, find_nodes(Dot, summary.kernel.effects))]
    matrix_dims = {dim for x in dots for dim in (*x.shape[-2:], x.lhs.shape[-1])}
    group_sizes: dict[Dim, int] = {x: summary.loops[x].q_heads_per_kv_head for x in summary.sizes}
    matrix_dims |= {tile for tile in summary.sizes if group_sizes[tile] > 1}
    batch_dims = {dim for x in dots for dim in x.shape[:-2]}
    max_product_elements = max(map(summary.count_elements, dots), default=0)
    keeps_block_sizes = config.block_sizes and max_product_elements <= MAX_PRODUCT_ELEMENTS
    for tile in () if keeps_block_sizes else summary.sizes.keys() - matrix_dims:
        if not tile.fixed_size and (
            tile in batch_dims or get_static_length(summary.loops[tile]) == 1
        ):
            summary.sizes[tile] = 1
    num_warps = min(
        max(summary.count_elements(summary.largest) // _ELEMENTS_PER_WARP, 1), _MAX_WARPS
    )
    options = config.num_warps or num_warps, config.num_stages or 2
    tiling = Tiling(
        dict(summary.sizes), group_sizes, matrix_dims, *options, gpu.has_tma and bool(config.tma)
    )
    if matrix_dims:
        tiles = [tile for tile in summary.sizes if tile in matrix_dims]
        resizable_tiles = [x for x in tiles if not (x.fixed_size or config.block_sizes)]
        candidates = [*_generate_candidates(tiling, resizable_tiles, summary, grid, config)]
        # Candidates that subdivide a fixed tile come last, so a size from the source changes only
        # if it spills or does not fit.
        fixed_tiles = [x for x in tiles if x.fixed_size and x.fixed_size > WARP_GROUP_ROWS]
        if divisible_tiles := [
            x for x in fixed_tiles if not is_tile_size_observable(summary.loops[x])
        ]:
            resizable_tiles += divisible_tiles
            candidates += _generate_candidates(tiling, resizable_tiles, summary, grid, config)
        tiling = _select_candidate(candidates, grid, gpu, rejected_count)
        summary.sizes.update(tiling.block_sizes)
    summary.require_max_elements(_MAX_BLOCK_ELEMENTS, "a Triton program")
    return tiling


def _generate_candidates(
    base: Tiling, resizable_tiles: list[Tile], summary: KernelSummary, grid: Grid, config: Config
) -> Iterator[Tiling]:
    """Yield the tilings of a kernel with matmuls, from the fastest to the smallest."""
    inner_tiles = {x.index for x in _find_pipelined_loops(grid)}
    outer_tiles = [x for x in summary.sizes if x in base.matrix_dims and x not in inner_tiles]
    max_rows = {x: _get_max_rows(summary.loops[x], x in inner_tiles, grid) for x in resizable_tiles}
    sizes = dict(base.block_sizes)
    # A tile that the search cannot shrink, or whose rows are packed heads, may need more warps.
    may_add_warps = all(x not in max_rows or base.group_sizes[x] > 1 for x in outer_tiles)
    for outer_size, inner_size in itertools.product(_OUTER_SIZES, _INNER_SIZES):
        for tile, limit in max_rows.items():
            row_count = min(inner_size if tile in inner_tiles else outer_size, limit)
            sizes[tile] = max(row_count // base.group_sizes[tile], 1)
        tiling = replace(base, block_sizes=dict(sizes))
        row_count = max(map(tiling.get_padded_size, outer_tiles), default=0)
        min_warps = min(max(row_count // _ROWS_PER_WARP, _MIN_MATMUL_WARPS), _MAX_WARPS)
        for stages in (3, 2, 1) if inner_size == _MIN_BLOCK_SIZE else (3, 2):
            for warps in (min_warps, _MAX_WARPS) if may_add_warps else (min_warps,):
                yield replace(
                    tiling,
                    num_warps=config.num_warps or warps,
                    num_stages=config.num_stages or stages,
                )


def _get_max_rows(loop: Loop, is_inner: bool, grid: Grid) -> int:
    """Return the most rows that a tile of `loop` should have, given the length of its range."""
    if is_inner:
        return pad_size(max(get_static_length(loop) or _INNER_SIZES[0], _MIN_BLOCK_SIZE))
    is_long = estimate_length(loop, grid) >= _MIN_TILES_FOR_LARGEST_SIZE * _OUTER_SIZES[0]
    return _OUTER_SIZES[0] if is_long else WARP_GROUP_ROWS


def _select_candidate(
    candidates: list[Tiling], grid: Grid, gpu: Gpu, rejected_count: int
) -> Tiling:
    """Return the first candidate that fits in both registers and shared memory.

    If none does, return the one that spills least among those that fit in shared memory.
    """
    bodies = [_LoopBody(loop) for loop in _find_pipelined_loops(grid)]
    bodies = bodies or [_LoopBody(grid.loops[-1], is_pipelined=False)]

    def count_shared_bytes(tiling: Tiling) -> int:
        return max(body.count_shared_bytes(tiling) for body in bodies)

    def count_registers(tiling: Tiling) -> float:
        return max(_REGISTERS_FOR_TILES, *(body.count_registers(tiling) for body in bodies))

    feasible = [tiling for tiling in candidates if count_shared_bytes(tiling) <= gpu.shared_bytes]
    min_bytes = max(body.count_min_shared_bytes(candidates[-1]) for body in bodies)
    if not feasible and min_bytes <= gpu.shared_bytes:
        feasible = candidates[-1:]
    for _ in range(rejected_count):
        rejected_bytes = count_shared_bytes(min(feasible, key=count_registers))
        feasible = [tiling for tiling in feasible if count_shared_bytes(tiling) < rejected_bytes]
    if not feasible:
        raise CompileError(
            f"This kernel needs more than the GPU's {gpu.shared_bytes >> 10} KiB of shared memory.",
            next((x for x in grid.loops if isinstance(x.index, Tile)), grid.loops[0]).location,
            "Lower `block_sizes` or `num_stages`, or use a smaller head dimension.",
        )
    return min(feasible, key=count_registers)


def _find_pipelined_loops(grid: Grid) -> list[Loop]:
    """Return the innermost tile loops of a program or, if it has none, all its `for` loops."""
    loops = [loop for loop in grid.inner_loops if loop.condition is None]
    return [x for x in loops if isinstance(x.index, Tile) and not contains_tile_loop(x)] or loops


def _is_load(value: Value) -> bool:
    while isinstance(value, Permute | BoundaryMask):
        value = value.value
    return isinstance(value, Gather)


class _LoopBody:
    """Estimates the resources that one iteration of `loop` needs."""

    def __init__(self, loop: Loop, is_pipelined: bool = True) -> None:
        nodes = dict.fromkeys(find_body_nodes(loop) if is_pipelined else walk_nodes(loop.effects))
        self._dots = dots = [x for x in nodes if isinstance(x, Dot) and is_tensor_core_matmul(x)]
        operands = dict.fromkeys(x for dot in dots for x in (dot.lhs, dot.rhs))
        self._loads = [x for x in nodes if isinstance(x, Gather) and is_pipelined and dots]
        self._shared_values = [x for x in operands if not is_pipelined or x not in nodes]
        # A float32 operand is split into a high and a low part.
        self._shared_values += [x for x in operands if x.dtype.itemsize == 4]
        products = [x for x in dots if loop.index in x.shape or not is_pipelined]
        self._register_values = [*loop.iter_args, *products]
        # A right operand that is computed, not just loaded, passes through registers to shared
        # memory.
        self._staged_values = [x.rhs for x in dots if x.rhs in nodes and not _is_load(x.rhs)]

    def count_registers(self, tiling: Tiling) -> float:
        """Return the registers per thread for loop-carried values, matmul results and operands."""
        staged = (tiling.count_registers([x]) * x.dtype.itemsize / 4 for x in self._staged_values)
        return tiling.count_registers(self._register_values) + max(staged, default=0)

    def count_shared_bytes(self, tiling: Tiling) -> int:
        """Return the bytes for matmul operands, and for a copy of each load in each stage."""
        load_bytes = tiling.count_bytes(self._loads)
        return tiling.count_bytes(self._shared_values) + tiling.num_stages * load_bytes

    def count_min_shared_bytes(self, tiling: Tiling) -> int:
        """Return the bytes that are needed even if the matmuls all reuse one buffer."""
        operand_bytes = (
            tiling.count_bytes([x.lhs, x.rhs]) * (2 if x.lhs.dtype.itemsize == 4 else 1)
            for x in self._dots
        )
        prefetch_bytes = (tiling.num_stages - 1) * tiling.count_bytes(self._loads)
        return max(operand_bytes, default=0) + prefetch_bytes

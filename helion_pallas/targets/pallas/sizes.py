"""Choose the orientation and the sizes of a work-list kernel, within the chip's memories."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from jax.experimental import pallas as pl

from helion_pallas.chips import LANES, SUBLANES, Chip, round_up
from helion_pallas.config import Config
from helion_pallas.errors import CompileError, NotPipelinable
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.host import Launch
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nest import AttentionLoopNest, get_tile
from helion_pallas.ir.nodes import BlockMaskQuery, Dot, Loop
from helion_pallas.targets.device_code import uses_tile_bounds
from helion_pallas.targets.nest_ranges import estimate_mean_length
from helion_pallas.targets.pallas.memory import MemoryAssignment, assign_memory, get_operand_dtype
from helion_pallas.targets.pallas.plan import LoopSizes, WorkListPlan
from helion_pallas.targets.pallas.tile_variants import select_tile_variants
from helion_pallas.targets.support.block_mask import MAX_MASK_BLOCKS
from helion_pallas.transforms.transpose_tiles import transpose_tiles

# Each pair is (outer, inner). With an outer DMA block of 1,024 rows, attention has more FLOPs for
# each byte of the inner loop than any chip needs to be compute-bound.
DEFAULT_BLOCK_SIZES = (256, 512)
DEFAULT_DMA_BLOCK_SIZES = (1024, 1024)
# The smallest default tile of rows along sublanes. Along lanes, it is `LANES`.
_MIN_TILE_SIZE = 64
# The size of each tail tile is the block size divided by one of these.
_TAIL_DIVISORS: tuple[int, ...] = (2, 4)
_SMEM_RESERVE_BYTES = 16 * 1024
# With more outer tiles than this in a sequence, doubling them wastes little on tails and masks.
_LONG_SEQUENCE_TILES = 16
# With at most this many heads of dimension 128, default sizes double.
_SMALL_HEAD_COUNT = 4


def plan_kernel(launch: Launch, chip: Chip, config: Config, interpret: bool) -> WorkListPlan:
    """Return the plan with the largest DMA blocks that fit. Free VMEM then caches inner blocks."""

    @functools.cache
    def orient_nest(transposed: bool) -> tuple[AttentionLoopNest, MemoryAssignment]:
        kernel = transpose_tiles(launch.kernel) if transposed else launch.kernel
        nest = AttentionLoopNest.from_kernel(kernel)
        return nest, assign_memory(nest, launch)

    def build_plan(transposed: bool, dma_limits: tuple[int, int]) -> WorkListPlan:
        nest, memory = orient_nest(transposed)
        outer = _select_loop_sizes(nest.outer, dma_limits[0], nest, memory, config, transposed)
        inner = _select_loop_sizes(nest.inner, dma_limits[1], nest, memory, config, transposed)
        single_trip_sizes = _list_single_trip_sizes(inner, nest)
        variants = select_tile_variants(nest, outer.tile_sizes, inner.tile_sizes, single_trip_sizes)
        return WorkListPlan(chip, nest, memory, outer, inner, variants, transposed)

    nest, memory = orient_nest(False)
    require_smem(_count_table_bytes(nest, memory), nest, chip)
    transposed = config.transpose
    if transposed is None:
        transposed = _should_transpose(nest, memory, chip)
    max_dma_rows = max(DEFAULT_DMA_BLOCK_SIZES) * _get_size_multiplier(nest, memory)
    for dma_limits in _list_dma_limits(max_dma_rows):
        plan = build_plan(transposed, dma_limits)
        if config.transpose is None and plan.outer.tile_sizes[-1] % LANES:
            plan = build_plan(False, dma_limits)
        if not interpret:
            _require_lane_alignment(plan)
        max_cache_slots = pl.cdiv(_get_max_length(nest.inner, memory), plan.inner.dma_block_size)
        if config.resident_rows:
            requested_slots = pl.cdiv(config.resident_rows, plan.inner.dma_block_size)
            plan = replace(plan, cache_slots=min(requested_slots, max_cache_slots))
        free_bytes = plan.count_free_bytes()
        if free_bytes < 0:
            continue
        if config.resident_rows or max_cache_slots == 1:
            return plan
        slot_bytes = free_bytes - replace(plan, cache_slots=2).count_free_bytes()
        if slot_bytes == 0:  # The inner loop reads only matrices, which are not cached.
            return plan
        return replace(plan, cache_slots=min(1 + free_bytes // slot_bytes, max_cache_slots))
    sizes = f"fetch sizes {plan.outer.dma_block_size} and {plan.inner.dma_block_size}"
    settings = "`block_sizes`, `fetch_sizes` or `resident_rows`"
    raise build_vmem_error(plan.count_bytes_by_name(), sizes, settings, nest, chip)


def build_vmem_error(
    bytes_by_name: dict[str, int], sizes: str, settings: str, nest: AttentionLoopNest, chip: Chip
) -> CompileError:
    """Return the error for a kernel that exceeds VMEM at `sizes`, which `settings` can lower."""
    parts = ", ".join(f"{name} {_format_mebibytes(size)}" for name, size in bytes_by_name.items())
    return CompileError(
        f"This kernel needs {_format_mebibytes(sum(bytes_by_name.values()))} of VMEM, and "
        f"{chip.name} has {_format_mebibytes(chip.info.vmem_capacity_bytes)}: {parts} ({sizes}).",
        nest.outer.location,
        f"Lower {settings}, or pass fewer heads in one call.",
    )


def _should_transpose(nest: AttentionLoopNest, memory: MemoryAssignment, chip: Chip) -> bool:
    """Return whether the rows of the outer tile of `nest` should lie along the vector lanes.

    They should if sequences are long enough to fill the lanes, and the loop carries row statistics
    or has a matmul that would leave MXU columns idle.
    """
    if nest.inner is None or memory.matrices or estimate_mean_length(nest.outer, nest) < LANES:
        return False
    for dot in find_nodes(Dot, nest.inner.yields):
        columns = dot.shape[-1]
        is_inner_contraction = dot.lhs.shape[-1] is nest.inner.index
        if is_inner_contraction and isinstance(columns, int):
            has_idle_columns = round_up(columns, LANES) % chip.info.mxu_column_size != 0
            if has_idle_columns:
                return True
    return any(len(state.shape) == 1 for state in memory.states)


def _require_lane_alignment(plan: WorkListPlan) -> None:
    """Raise `CompileError` if a tile that lies along lanes is not a multiple of `LANES`."""
    tiles_along_lanes = []
    if plan.transposed:
        tiles_along_lanes.append(("`transpose=True`", "outer", plan.outer))
    for matrix in plan.memory.matrices:
        tiles_along_lanes.append((f"Reading `{matrix.name}`", "inner", plan.inner))
    for cause, level, sizes in tiles_along_lanes:
        if sizes.tile_sizes[-1] % LANES:
            raise CompileError(
                f"{cause} puts tiles of {sizes.tile_sizes[-1]} rows along the lanes.",
                plan.nest.outer.location,
                f"On a TPU, the {level} block size must then be a multiple of {LANES}.",
            )


def _list_single_trip_sizes(inner: LoopSizes, nest: AttentionLoopNest) -> list[int]:
    """Return the candidate sizes of an inner tile that covers a whole sequence, ascending."""
    min_size = inner.tile_sizes[-1]
    if nest.inner is None or len(inner.tile_sizes) == 1:
        return [min_size]
    multiples = (1, 2, 4, 6) if estimate_mean_length(nest.inner, nest) > 2 * min_size else (1, 2, 3)
    return [n * min_size for n in multiples if n * min_size <= inner.dma_block_size]


def _get_size_multiplier(nest: AttentionLoopNest, memory: MemoryAssignment) -> int:
    """Return 2 if sequences are long and heads are too few to hide matmul latency, or else 1."""
    head_count = 1
    for access in memory.row_accesses.values():
        if len(access.buffer.shape) == 3:
            heads, head_dim = access.row_shape
            head_count = max(head_count, heads * pl.cdiv(head_dim, LANES))
    loops = [loop for loop in (nest.outer, nest.inner) if loop]
    is_long = all(estimate_mean_length(loop, nest) > DEFAULT_BLOCK_SIZES[0] for loop in loops)
    return 2 if head_count <= _SMALL_HEAD_COUNT and is_long else 1


def _get_default_block_size(
    level: int, nest: AttentionLoopNest, memory: MemoryAssignment
) -> tuple[int, tuple[int, ...]]:
    """Return the block size of the outer (`level` 0) or inner loop, and its tail divisors."""
    block_size, multiplier = DEFAULT_BLOCK_SIZES[level], _get_size_multiplier(nest, memory)
    if level == 0 and estimate_mean_length(nest.outer, nest) > _LONG_SEQUENCE_TILES * block_size:
        return 2 * block_size, _TAIL_DIVISORS
    if multiplier == 1 or not (nest.inner and nest.inner.sparsity):
        return block_size * multiplier, _TAIL_DIVISORS
    # The work wasted in partial blocks grows with the outer tile and the smallest inner tile.
    if level == 0:
        return block_size, _TAIL_DIVISORS
    return block_size * multiplier, (*_TAIL_DIVISORS, _TAIL_DIVISORS[-1] * multiplier)


def _list_dma_limits(max_rows: int) -> Iterator[tuple[int, int]]:
    """Yield descending limits on the outer and inner DMA blocks.

    The inner limit is halved first, because the outer block decides how often inner rows are read.
    """
    while max_rows > SUBLANES:
        yield max_rows, max_rows
        yield max_rows, max_rows // 2
        max_rows //= 2


def _select_loop_sizes(
    loop: Loop | None,
    dma_limit: int,
    nest: AttentionLoopNest,
    memory: MemoryAssignment,
    config: Config,
    transposed: bool,
) -> LoopSizes:
    """Return the sizes of `loop`. Those that `config` leaves open stay within `dma_limit` rows."""
    if loop is None:
        return LoopSizes(SUBLANES, (SUBLANES,), SUBLANES)
    tile, is_outer = get_tile(loop), loop is nest.outer
    level, accesses = 0 if is_outer else 1, memory.list_row_accesses(tile)
    dtypes = [get_operand_dtype(access.buffer) for access in accesses]
    if is_outer:
        dtypes += [state.dtype for state in memory.states]
    alignment = 2 * SUBLANES if any(dtype.itemsize == 2 for dtype in dtypes) else SUBLANES
    max_length = _get_max_length(loop, memory)
    min_size = _MIN_TILE_SIZE if is_outer and not transposed else LANES

    dma_size = config.fetch_sizes[level] if config.fetch_sizes else 0
    block_size = tile.fixed_size or (config.block_sizes[level] if config.block_sizes else 0)
    tail_divisors = _TAIL_DIVISORS
    if not block_size:
        block_size, tail_divisors = _get_default_block_size(level, nest, memory)
        block_size = min(block_size, max(min_size, pl.next_power_of_2(max(max_length, 1))))
        block_size = max(math.gcd(block_size, dma_size or dma_limit), alignment)
    if not dma_size:
        dma_size = max(dma_limit // block_size, 1) * block_size
        dma_size = min(dma_size, round_up(max_length, block_size))
    if block_size % alignment or dma_size % block_size:
        error_class = NotPipelinable if tile.fixed_size else CompileError
        raise error_class(
            f"`{tile.name}` has block size {block_size} and fetch size {dma_size}.",
            loop.location,
            f"The block size must be a multiple of {alignment} here (8 for 32-bit data, 16 for "
            "bfloat16), and the fetch size a multiple of the block size.",
        )

    # The prologue, the body and the epilogue tile the outer loop separately. If results depend on
    # the bounds of a tile, all three need the same tiles.
    depends_on_bounds = uses_tile_bounds(tile, nest.stores)
    if is_outer and depends_on_bounds:
        return LoopSizes(dma_size, (block_size,), block_size)
    tile_sizes = [block_size]
    if block_size % (4 * alignment) == 0 and not depends_on_bounds:
        tail_sizes = [block_size // divisor for divisor in tail_divisors]
        tile_sizes += [size for size in tail_sizes if size % min_size == 0]
    has_per_token_scalars = any(len(access.buffer.shape) < 3 for access in accesses)
    relayout_size = _MIN_TILE_SIZE
    if is_outer or (has_per_token_scalars and not transposed):
        relayout_size = min_size
    return LoopSizes(dma_size, tuple(tile_sizes), math.gcd(tile_sizes[-1], relayout_size))


def _get_max_length(loop: Loop | None, memory: MemoryAssignment) -> int:
    """Return an upper bound on the length of `loop`: its static range, or its longest array."""
    if loop is None:
        return 1
    if positions := get_static_range(loop):
        return len(positions)
    accesses = memory.list_row_accesses(loop.index)
    return max((access.buffer.type.static_shape[0] for access in accesses), default=1)


def _count_table_bytes(nest: AttentionLoopNest, memory: MemoryAssignment) -> dict[str, int]:
    bytes_by_name = {table.name: 4 * math.prod(table.type.static_shape) for table in memory.tables}
    for query in find_nodes(BlockMaskQuery, nest.stores):
        bytes_by_name[query.mask.name] = 4 * 2 * (MAX_MASK_BLOCKS + 1) ** 2
    return bytes_by_name


def get_smem_capacity(chip: Chip) -> int:
    """Return the maximum bytes of SMEM for a kernel's tables."""
    return chip.info.smem_capacity_bytes - _SMEM_RESERVE_BYTES


def require_smem(bytes_by_name: dict[str, int], nest: AttentionLoopNest, chip: Chip) -> None:
    """Raise `CompileError` if the tables in `bytes_by_name` do not fit the SMEM of `chip`."""
    total_bytes, capacity = sum(bytes_by_name.values()), get_smem_capacity(chip)
    if total_bytes > capacity:
        parts = ", ".join(f"{name} {size:,}" for name, size in bytes_by_name.items())
        raise CompileError(
            f"The arrays that this kernel reads as scalars need {total_bytes:,} bytes of SMEM, and "
            f"{chip.name} has {capacity:,} for them: {parts}.",
            nest.sequences.location or nest.outer.location,
            "Split the batch into several calls.",
        )


def _format_mebibytes(byte_count: int) -> str:
    return f"{byte_count / 2**20:.1f} MiB"

"""The passes that the Triton target runs after those of `pipelines`."""

import dataclasses
import math
from collections.abc import Sequence

from helion_pallas.analysis.dependences import find_declared_parallel_loops
from helion_pallas.chips import Gpu
from helion_pallas.config import Config
from helion_pallas.ir.direct import Scatter, find_indexed_accesses
from helion_pallas.ir.gathers import is_paged
from helion_pallas.ir.graph import (
    find_loop_accesses,
    find_nodes,
    replace_effects,
    rewrite,
    substitute_nodes,
)
from helion_pallas.ir.host import Argument, DirectLaunch, Launch, LaunchResult, Program
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nest import AttentionLoopNest, get_tile, get_trip_count
from helion_pallas.ir.nodes import Kernel, Loop, Node, Tile, Type, Value
from helion_pallas.ir.ops import DType
from helion_pallas.pipelines import Pass, run_passes
from helion_pallas.targets.kernel_summary import KernelSummary
from helion_pallas.targets.nest_ranges import (
    estimate_mean_length,
    get_max_length,
    list_stored_sizes,
    require_sliceable,
)
from helion_pallas.targets.triton.bounds import clamp_to_runtime_sizes, mask_out_of_bounds_accesses
from helion_pallas.targets.triton.grid import estimate_length, get_static_length, plan_grid
from helion_pallas.targets.triton.tiling import (
    DEFAULT_BLOCK_SIZES,
    TILE_SIZE_LIMITS,
    WARP_GROUP_ROWS,
)
from helion_pallas.transforms.analyze_masks import analyze_masks_of_each_loop
from helion_pallas.transforms.convert_accesses import convert_to_gather_scatter
from helion_pallas.transforms.delinearize_indices import unflatten_transposed_operands
from helion_pallas.transforms.fission_updates import fission_update
from helion_pallas.transforms.pack_gqa import pack_gqa
from helion_pallas.transforms.simplify import simplify
from helion_pallas.transforms.split_kv import split_kv
from helion_pallas.transforms.tile_static_axes import tile_contractions, tile_separable_axis

PROGRAMS_PER_MULTIPROCESSOR = 2
_MIN_SPLIT_LENGTH, _MAX_SPLITS, _MAX_SPLIT_LOOPS = 512, 64, 3
_MAX_SCRATCH_ELEMENTS = 2**24


# `simplify` runs first, since only a loop whose effects it has removed can skip blocks.
_MASK_PASSES: list[Pass] = [simplify, analyze_masks_of_each_loop, simplify]


def get_max_packed_heads(gpu: Gpu) -> int:
    """Return the most query heads that `pack_gqa` may pack into one matmul on `gpu`.

    That is the row count of a warp group, or half of it if the GPU has little shared memory.
    """
    return WARP_GROUP_ROWS if gpu.shared_bytes >= 128 << 10 else WARP_GROUP_ROWS // 2


def pack_query_heads(kernel: Kernel, gpu: Gpu) -> Kernel:
    """Return `kernel` with `pack_gqa` applied to the canonical nest inside its parallel loops."""
    *_, loop, outer, _ = find_declared_parallel_loops(kernel)
    # `pack_gqa` rejects any variable after the head axis, but the emitter supports a split index.
    placeholder = Argument(Type(DType.INT32))
    nest = loop.replace(effects=substitute_nodes([outer], {loop.index: placeholder}))
    packed = pack_gqa(replace_effects(kernel, [nest]), get_max_packed_heads(gpu)).effects
    (packed_loop,) = substitute_nodes(packed, {placeholder: loop.index})
    return replace_effects(kernel, substitute_nodes(kernel.effects, {loop: packed_loop}))


def distribute_static_axes(kernel: Kernel) -> Kernel:
    """Tile the separable axes of `kernel` one at a time, while each adds a loop to its grid."""
    while (tiled := tile_separable_axis(kernel, plan_grid(kernel).loops[-1])) is not kernel:
        is_distributed = len(plan_grid(tiled).loops) > len(plan_grid(kernel).loops)
        kernel = tiled
        if not is_distributed:
            break
    return kernel


def pipeline_contractions(kernel: Kernel) -> Kernel:
    return tile_contractions(kernel, {loop.index for loop in plan_grid(kernel).loops})


PASSES: list[Pass] = [
    clamp_to_runtime_sizes,
    simplify,
    convert_to_gather_scatter,  # After `simplify`, which would recompute indices along each axis.
    distribute_static_axes,
    pipeline_contractions,
    mask_out_of_bounds_accesses,  # Last: the emitter checks no bounds of its own.
]


def lower_program(program: Program, gpu: Gpu, config: Config) -> Program:
    """Split the reductions of launches with too few programs, and run `PASSES` on each launch."""
    has_pages = is_paged(program)

    def split_launch(node: Node) -> Node:
        if isinstance(node, DirectLaunch):
            return _split_static_grid(node, gpu, config, _MAX_SPLIT_LOOPS)
        return _split_canonical_nest(node, gpu, has_pages) if isinstance(node, Launch) else node

    def lower_launch(node: Node) -> Node:
        if not isinstance(node, Launch):
            return node
        can_pack = type(node) is Launch and not find_indexed_accesses(node.kernel.effects)
        if can_pack and not has_pages:  # Packing would multiply the rows of a requested tile size.
            outer_tile = get_tile(find_declared_parallel_loops(node.kernel)[-2])
            can_pack = not (config.block_sizes or outer_tile.fixed_size)
        # Packing runs before `PASSES`, since it needs the canonical nest with block accesses.
        kernel = pack_query_heads(node.kernel, gpu) if can_pack else node.kernel
        return unflatten_transposed_operands(node.replace(kernel=run_passes(kernel, (), PASSES)))

    results = _fission_updates(program.results, gpu)
    return program._replace(results=rewrite(rewrite(results, split_launch), lower_launch))


def _fission_updates(results: Sequence[Value], gpu: Gpu) -> tuple[Value, ...]:
    """Apply `fission_update` to each launch that has fewer programs than `gpu` runs at once."""
    parts: dict[Node, list[Launch]] = {}

    def rebuild_node(node: Node) -> Node:
        if isinstance(node, DirectLaunch):
            grid = plan_grid(node.kernel)
            program_count = math.prod(get_static_length(x) or math.inf for x in grid.loops)
            match grid.loops[-1].effects:
                case [Loop() as loop] if program_count < gpu.multiprocessors:
                    kernels = fission_update(node.kernel, loop) or ()
                    parts[node] = [
                        node.replace(kernel=run_passes(x, (), _MASK_PASSES)) for x in kernels
                    ]
        if isinstance(node, LaunchResult):
            for launch in parts.get(node.launch, ()):
                if any(x.buffer is node.buffer for x in find_nodes(Scatter, launch.kernel.effects)):
                    return node.replace(launch=launch)
        return node

    return rewrite(results, rebuild_node)


def _split_canonical_nest(launch: Launch, gpu: Gpu, has_pages: bool) -> Launch:
    """Declare the three loops of a canonical nest parallel, and split its inner loop if needed."""
    launch = launch.replace(kernel=dataclasses.replace(launch.kernel, grid_rank=3))
    nest = AttentionLoopNest.from_kernel(launch.kernel)
    require_sliceable(nest)
    if nest.inner is None:
        return launch
    row_count = math.prod(list_stored_sizes(nest))
    packed = AttentionLoopNest.from_kernel(pack_gqa(launch.kernel, get_max_packed_heads(gpu)))
    tile_count = math.ceil(row_count * packed.outer.q_heads_per_kv_head / DEFAULT_BLOCK_SIZES[0])
    program_count = max(get_trip_count(nest.sequences), tile_count) * get_trip_count(packed.heads)
    length = (get_max_length if has_pages else estimate_mean_length)(nest.inner, nest)
    num_splits = _count_splits(program_count, length, gpu)
    if has_pages:
        state_size = sum(
            math.prod(x for x in state.shape if isinstance(x, int))
            for state in nest.inner.iter_args
        )
        scratch_size = max(row_count * get_trip_count(nest.heads) * state_size, 1)
        balanced_count = _count_balanced_splits(
            nest.inner, length, get_trip_count(packed.heads), gpu
        )
        num_splits = max(num_splits, min(balanced_count, _MAX_SCRATCH_ELEMENTS // scratch_size))
    if num_splits <= 1:
        return launch
    return split_kv(launch, nest.inner, [nest.sequences, nest.outer, nest.heads], num_splits)


def _count_balanced_splits(loop: Loop, max_length: int, head_count: int, gpu: Gpu) -> int:
    """Return the number of splits of `loop` for a sequence of `max_length` keys.

    It is the count that would occupy `gpu` if the cache were full of sequences of that length.
    """
    sizes = (x.buffer.type.static_shape[0] for x in find_loop_accesses(loop) if x.index)
    context_count = max(sizes, default=0) / max(max_length, 1)
    return _count_splits(head_count * max(context_count, 1), max_length, gpu)


def _split_static_grid(launch: Launch, gpu: Gpu, config: Config, max_loops: int) -> Launch:
    """Split up to `max_loops` long reductions that depend only on a small, static grid."""
    grid = plan_grid(launch.kernel)
    if not max_loops or not all(map(get_static_range, grid.loops)):
        return launch
    sizes = KernelSummary(launch.kernel, config, TILE_SIZE_LIMITS).sizes
    program_count = 1
    for loop in grid.loops:
        step = sizes[loop.index] if isinstance(loop.index, Tile) else 1
        program_count *= math.ceil(get_trip_count(loop) / step)
    indices = {loop.index for loop in grid.loops}
    for loop in grid.inner_loops:
        if isinstance(loop.index, Tile) and loop.free <= indices:
            num_splits = _count_splits(program_count, estimate_length(loop, grid), gpu)
            combine = split_kv(launch, loop, grid.loops, num_splits) if num_splits > 1 else launch
            if combine is not launch:
                return _split_static_grid(combine, gpu, config, max_loops - 1)
    return launch


def _count_splits(program_count: float, length: int, gpu: Gpu) -> int:
    """Return how many programs should share a reduction of `length` rows, to occupy the GPU."""
    target_count = PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors
    return min(int(target_count / max(program_count, 1)), length // _MIN_SPLIT_LENGTH, _MAX_SPLITS)

"""Schedule one launch: convert its accesses, tile its loops, and vectorize the independent ones."""

import functools
from typing import NamedTuple

from helion_pallas.config import Config
from helion_pallas.ir import build
from helion_pallas.ir.graph import replace_effects, rewrite
from helion_pallas.ir.host import DirectLaunch, Launch
from helion_pallas.ir.nest import AttentionLoopNest
from helion_pallas.ir.nodes import Kernel, Loop, Node, Tile
from helion_pallas.pipelines import Pass, run_passes
from helion_pallas.targets.kernel_summary import KernelSummary
from helion_pallas.targets.nest_ranges import (
    estimate_mean_length,
    list_indexed_axes,
    require_sliceable,
)
from helion_pallas.targets.serving_tile_sizes import list_outer_tile_sizes
from helion_pallas.targets.xla.tiling import TileSizes, TilingPlan
from helion_pallas.transforms.convert_accesses import convert_to_gather_scatter
from helion_pallas.transforms.drop_empty_accesses import drop_empty_accesses
from helion_pallas.transforms.pack_gqa import pack_gqa
from helion_pallas.transforms.simplify import simplify, simplify_nodes
from helion_pallas.transforms.vectorize_loops import (
    find_vectorizable_loops,
    sink_grid_loops,
    vectorize_loops,
)

_MAX_GROUP_SIZE = 256
_MAX_DECODE_LENGTH = (
    4  # With so few queries in a sequence, loading the keys takes most of the time.
)
_MAX_FITTED_ROWS = 512  # A remainder may leave most of such a tile empty.


class ScheduledKernel(NamedTuple):
    """A kernel whose accesses are gathers and scatters, with the sizes of its tiles."""

    summary: KernelSummary
    tile_sizes: dict[Node, TileSizes]
    batch_sizes: dict[Node, tuple[Node, dict[int, int]]]
    """For a vectorized loop in a tile loop of several sizes: that tile, and a size for each."""


def schedule_launch(launch: Launch, config: Config, is_paged: bool) -> ScheduledKernel:
    """Return the scheduled kernel of `launch`. `is_paged` selects the defaults for serving."""
    kernel = launch.kernel
    fitted_sizes: dict[Node, tuple[int, ...]] = {}
    is_canonical = not isinstance(launch, DirectLaunch)
    passes: list[Pass] = [sink_grid_loops]
    if is_canonical:
        nest = AttentionLoopNest.from_kernel(kernel)
        require_sliceable(nest)
        if is_paged or estimate_mean_length(nest.outer, nest) <= _MAX_DECODE_LENGTH:
            kernel = pack_gqa(kernel, _MAX_GROUP_SIZE)
            nest = AttentionLoopNest.from_kernel(kernel)
        if nest.inner and (is_paged or nest.outer.q_heads_per_kv_head > 1):
            fitted_sizes[nest.outer.index] = list_outer_tile_sizes(nest, config, _MAX_FITTED_ROWS)
        passes = [_clamp_to_arrays, convert_to_gather_scatter, drop_empty_accesses, simplify]
    kernel = run_passes(kernel, passes=passes)
    plan = TilingPlan(kernel, config, is_paged, fitted_sizes)
    tile_sizes = plan.tile_sizes
    batch_sizes: dict[Node, tuple[Node, dict[int, int]]] = {}
    batch_tiles: dict[Node, Tile] = {}
    for loop in find_vectorizable_loops(kernel, is_canonical):
        outer_tile = next((x for x in plan.sizes if x in loop.free and tile_sizes[x][1:]), None)
        sizes = {0: plan.choose_batch_size(loop, {})}
        if outer_tile:
            sizes = {
                n: plan.choose_batch_size(loop, {outer_tile: n}) for n, _ in tile_sizes[outer_tile]
            }
        if (batch_size := max(sizes.values())) == 1:
            continue
        tile = batch_tiles[loop.index] = Tile(batch_size, name=loop.index.name)
        tile_sizes[tile] = ((batch_size, batch_size),)
        if outer_tile and min(sizes.values()) < batch_size:
            batch_sizes[tile] = outer_tile, sizes
    if batch_tiles:
        vectorize = functools.partial(vectorize_loops, tiles=batch_tiles)
        plan = TilingPlan(run_passes(kernel, passes=[vectorize, simplify]), config)
    return ScheduledKernel(plan, tile_sizes, batch_sizes)


def _clamp_to_arrays(kernel: Kernel) -> Kernel:
    """Limit each tile loop of a canonical nest to the arrays and page tables that it indexes."""

    def clamp_loop(node: Node) -> Node:
        if not isinstance(node, Loop) or not isinstance(node.index, Tile):
            return node
        begin, end = node.begin, node.end
        axes = list_indexed_axes(node)
        offsets = simplify_nodes(offset for offset, _ in axes)
        for offset in dict.fromkeys(offsets):
            size = min(n for x, (_, n) in zip(offsets, axes, strict=True) if x is offset)
            begin = build.apply("maximum", begin, build.apply("negative", offset))
            end = build.apply("minimum", end, build.apply("subtract", size, offset))
        return node.replace(begin=begin, end=end)

    return replace_effects(kernel, rewrite(kernel.effects, clamp_loop))

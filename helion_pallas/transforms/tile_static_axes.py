"""Tile an axis that the source takes whole, as in `x[tile, :]`, if that is faster on a GPU.

An axis that no operation combines becomes a parallel loop. A matmul's long contracted axis becomes
a reduction loop.
"""

import itertools
import math
from collections.abc import Iterator, Set

from helion_pallas.analysis.dependences import has_disjoint_accesses
from helion_pallas.ir import build
from helion_pallas.ir.axis_slices import AxisSlices
from helion_pallas.ir.direct import Bind, Gather, Scatter
from helion_pallas.ir.graph import find_nodes, replace_effects, rewrite, substitute_nodes
from helion_pallas.ir.nodes import (
    BoundaryMask,
    Dot,
    Effect,
    Kernel,
    Loop,
    LoopResult,
    Node,
    Reduce,
    Tile,
    TileIndex,
    Value,
    Var,
)
from helion_pallas.ir.ops import DType

MAX_PRODUCT_ELEMENTS = 128 * 256
"""The largest result of a matmul that the registers of one program hold."""
_MAX_CONTRACTED_SIZE = 512
_TYPICAL_TILE_SIZE = 128
_COLUMN_TILE_SIZE = 128
_MAX_AXIS_CHOICES = 16


def tile_separable_axis(kernel: Kernel, parent: Loop) -> Kernel:
    """Return `kernel` with the body of `parent` in a new parallel loop, or `kernel` itself.

    The loop is over a batch axis of the matmuls, or an axis of a matmul whose result exceeds
    `MAX_PRODUCT_ELEMENTS`. In a kernel with loops but no matmuls, it is over the columns.
    """
    effects = find_nodes(Effect, parent.effects)
    stores = [x for x in effects if isinstance(x, Scatter)]
    other_effects = [x for x in effects if not isinstance(x, Loop | Bind | Scatter)]
    if not stores or other_effects or any(x.defines or x.expected for x in stores):
        return kernel
    sizes = {size for size in stores[0].dims if isinstance(size, int) and size > 1}
    for size in sorted(sizes, reverse=True):
        for axes in itertools.islice(_generate_axes(stores, size), _MAX_AXIS_CHOICES):
            slices = AxisSlices([(effect, None) for effect in parent.effects], axes)
            if not slices.is_consistent() or not (index := _choose_index(slices, size, parent)):
                continue
            positions = (
                TileIndex(index) if isinstance(index, Tile) else build.broadcast_to(index, (1,))
            )
            body = tuple(slices.rebuild_roots(positions))
            loop = build.build_loop(index, size, effects=body, location=parent.location)
            if has_disjoint_accesses(loop):
                replacements = {parent: parent.replace(effects=(loop,))}
                return replace_effects(kernel, substitute_nodes(kernel.effects, replacements))
    return kernel


def _generate_axes(stores: list[Scatter], size: int) -> Iterator[dict[Node, int]]:
    """Yield each choice of one axis of `size` for each of `stores`."""
    choices = ([axis for axis, dim in enumerate(x.dims) if dim == size] for x in stores)
    for axes in itertools.product(*choices):
        yield dict(zip(stores, axes, strict=True))


def _choose_index(slices: AxisSlices, size: int, parent: Loop) -> Var | Tile | None:
    """Return the index of a loop over the sliced axis, or None if it would gain nothing."""
    reductions = [(x, axis) for x, axis in slices.slices if isinstance(x, Dot | Reduce)]
    if any(axis is None for _, axis in reductions):
        return None  # Each iteration would repeat that work.
    dots = [(x, axis) for x, axis in reductions if isinstance(x, Dot) and axis is not None]
    if any(axis < len(dot.shape) - 2 for dot, axis in dots):
        return build.create_index_variable("batch")
    if any(_estimate_elements(dot) > MAX_PRODUCT_ELEMENTS for dot, _ in dots):
        return Tile(name="columns")
    loops = find_nodes(Loop, parent.effects)
    has_long_programs = not dots and any(isinstance(loop.index, Tile) for loop in loops)
    if has_long_programs and size > _COLUMN_TILE_SIZE:
        return Tile(_COLUMN_TILE_SIZE, name="columns")
    return None


def _estimate_elements(value: Value) -> int:
    return math.prod(_TYPICAL_TILE_SIZE if isinstance(x, Tile) else x for x in value.shape)


def tile_contractions(kernel: Kernel, grid_indices: Set[Node]) -> Kernel:
    """Compute each matmul with a long, static contracted axis in a loop that loads its operands.

    A matmul that depends only on `grid_indices` is in no loop that could prefetch those operands,
    so its threshold is `_TYPICAL_TILE_SIZE` instead of `_MAX_CONTRACTED_SIZE`.
    """

    def tile_matmul(dot: Node) -> Node:
        if not isinstance(dot, Dot):
            return dot
        size, rank = dot.lhs.shape[-1], len(dot.shape)
        max_size = _TYPICAL_TILE_SIZE if dot.free <= grid_indices else _MAX_CONTRACTED_SIZE
        if isinstance(size, Tile) or size <= max_size:
            return dot
        operands = [(dot.lhs, rank - 1), (dot.rhs, rank - 2)]
        slices = AxisSlices(operands, {})
        sliced = [node for node, axis in slices.slices if axis is not None]
        is_loaded = not any(isinstance(x, Var | Dot | Reduce) for x in sliced)
        if not (
            is_loaded and slices.is_consistent() and any(isinstance(x, Gather) for x in sliced)
        ):
            return dot
        tile = Tile(name="contracted")
        lhs, rhs = slices.rebuild_roots(TileIndex(tile))
        product = dot.replace(
            lhs=BoundaryMask(lhs, rank - 1, 0), rhs=BoundaryMask(rhs, rank - 2, 0)
        )
        total = Var(dot.type, name=dot.name or "product")
        zeros = build.broadcast_to(build.make_const(0, DType.FLOAT32), dot.shape)
        loop = build.build_loop(tile, size, location=dot.location).replace(
            iter_args=(total,), init_args=(zeros,), yields=(build.apply("add", total, product),)
        )
        return LoopResult(loop, 0, name=dot.name, location=dot.location)

    return replace_effects(kernel, rewrite(kernel.effects, tile_matmul))

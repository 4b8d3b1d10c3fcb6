"""Reshapes that merge a tile's axis with other axes, or split it.

Such a tile gets a fixed size. If it is the major axis of the merge, its out-of-bounds rows become a
suffix of the merged axis. That axis is therefore the tile of an extra loop with one iteration, and
reductions and stores mask it like any other tile. In any other position, every tile must be full.
"""

import contextlib
import functools
import math
from collections.abc import Iterable
from typing import Any

import sympy
import torch

from helion_pallas.frontend import control, data_movement
from helion_pallas.frontend.aten import Unsupported
from helion_pallas.frontend.decompose import get_op_name
from helion_pallas.frontend.symbols import Symbols
from helion_pallas.ir import build
from helion_pallas.ir.indices import evaluate_scalar
from helion_pallas.ir.nodes import Shape, Tile, Value

RESHAPES = frozenset({"view", "reshape", "_unsafe_view"})
# A merge generates code for each row of the major axis.
_MAX_TILE_SIZE = 16


class TileReshapes:
    """Selects the sizes of the tiles that `graphs` reshape, and declares their merged tiles."""

    def __init__(self, graphs: Iterable[torch.fx.Graph], symbols: Symbols) -> None:
        self._symbols = symbols
        self._reshaped_block_ids: set[int] = set()
        self._minor_block_ids: set[int] = set()
        self._merged_sizes: dict[sympy.Expr, None] = {}
        self._full_tiles: set[Tile] = set()
        for node in (node for graph in graphs for node in graph.nodes):
            if get_op_name(node.target) in RESHAPES:
                self._analyze_reshape(node)

    def _analyze_reshape(self, node: Any) -> None:
        shapes = [self._symbols.get_symbolic_shape(x.meta["val"]) for x in (node.args[0], node)]
        _, *changed_shapes = data_movement.find_changed_dims(*shapes)
        for axis, size in (pair for shape in changed_shapes for pair in enumerate(shape)):
            block_ids = self._symbols.get_block_ids(size)
            self._reshaped_block_ids |= block_ids
            if axis > 0 or not (size.is_Symbol or size.is_Mul):
                self._minor_block_ids |= block_ids
            if block_ids and size.is_Mul:
                self._merged_sizes[size] = None

    def select_size(self, block_id: int, begin: Value, end: Value) -> int | None:
        """Return the size of a tile without `block_size`, or None if the target can choose it."""
        if block_id not in self._reshaped_block_ids:
            return None
        row_count = _get_row_count(begin, end)
        if block_id in self._minor_block_ids:
            return math.gcd(row_count or 1, _MAX_TILE_SIZE)
        return min(row_count or _MAX_TILE_SIZE, _MAX_TILE_SIZE)

    def declare_merged_tiles(self, block_id: int, header: control.Header) -> list[control.Header]:
        """Return one loop for each merged axis whose innermost tile is that of `header`."""
        tile, begin, end = header
        assert isinstance(tile, Tile)
        size = tile.fixed_size
        row_count = _get_row_count(begin, end)
        if size == 1 or (size and row_count is not None and row_count % size == 0):
            self._full_tiles.add(tile)
        known_ids = {*self._symbols.loop_indices, *self._symbols.registered_sizes}
        headers: list[control.Header] = []
        for merged_size in self._merged_sizes:
            block_ids = self._symbols.get_block_ids(merged_size)
            if block_id in block_ids and block_ids <= known_ids:
                # If a factor is a run-time value, the reshape reports it at its own line.
                with contextlib.suppress(Unsupported):
                    headers.append(self._declare_merged_tile(merged_size, f"{tile.name}_merged"))
        return headers

    def _declare_merged_tile(self, merged_size: sympy.Expr, name: str) -> control.Header:
        factors: list[Any] = [self._symbols.resolve_expression(x) for x in merged_size.args]
        tile = Tile(math.prod(map(data_movement.get_fixed_size, factors)), name=name)
        if all(x in self._full_tiles for x in factors if isinstance(x, Tile)):
            self._full_tiles.add(tile)
        self._symbols.loop_indices[merged_size] = tile
        multiply = functools.partial(build.apply, "multiply")
        extent = functools.reduce(multiply, map(build.get_extent, factors))
        return tile, control.build_bound(0), control.build_bound(extent)

    def check_reshape(self, old_shape: Shape, new_shape: Shape) -> None:
        """Raise `Unsupported` if a reshape would put out-of-bounds rows between valid elements."""
        _, old, new = data_movement.find_changed_dims(old_shape, new_shape)
        has_major_tile = all(dims and isinstance(dims[0], Tile) for dims in (old, new))
        for dim in (*old[has_major_tile:], *new[has_major_tile:]):
            if isinstance(dim, Tile) and dim not in self._full_tiles:
                raise Unsupported(
                    f"This reshape would place out-of-bounds rows of `{dim.name}` between valid "
                    "elements, since its last tile can be partial.",
                    "Make the tile the first of the merged axes, or omit `block_size`.",
                )


def _get_row_count(begin: Value, end: Value) -> int | None:
    row_count = evaluate_scalar(build.apply("subtract", end, begin), {})
    return None if row_count is None else max(row_count.item(), 0)

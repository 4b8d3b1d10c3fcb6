"""Set the block size of a tile of sequences (a batch tile) to 1, and make its index a scalar.

Each sequence's offset is then a scalar, so its rows are a contiguous range instead of a gather, and
the inner loop runs to that sequence's length instead of the maximum length in the tile.
"""

from collections.abc import Mapping, Sequence

from helion_pallas.ir import build
from helion_pallas.ir.direct import DynamicSlice, Gather, Scatter, TileSize
from helion_pallas.ir.graph import Rule, find_nodes, replace_effects, transform_nodes, walk_nodes
from helion_pallas.ir.nodes import (
    Broadcast,
    Dim,
    Dot,
    Elementwise,
    Iota,
    Kernel,
    Load,
    Loop,
    Node,
    Permute,
    Reduce,
    Shape,
    Tile,
    TileBound,
    TileIndex,
    Type,
    Value,
    Var,
    use_location,
)
from helion_pallas.ir.ops import DType


def find_batch_tiles(kernel: Kernel) -> list[Tile]:
    """Return the tiles that index a load in a loop bound, and whose block size may be 1."""
    loops = find_nodes(Loop, kernel.effects)
    bounds = [bound for loop in loops for bound in (loop.begin, loop.end)]
    bound_variables = {variable for bound in bounds for variable in bound.free}
    bound_loads = [node for node in walk_nodes(bounds) if isinstance(node, Load | Gather)]
    loaded_dims = {dim for load in bound_loads for dim in load.shape}
    tiles = [loop.index for loop in loops if isinstance(loop.index, Tile)]
    return [
        tile
        for tile in tiles
        if tile in bound_variables and tile in loaded_dims and tile.fixed_size in (None, 1)
    ]


def scalarize_batch_tiles(kernel: Kernel) -> Kernel:
    """Replace each batch tile loop by a grid loop, and squeeze every axis of size 1.

    All accesses in `kernel` must be gathers and scatters.
    """
    scalar_indices = {
        tile: build.create_index_variable(tile.name) for tile in find_batch_tiles(kernel)
    }
    if not scalar_indices:
        return kernel

    def rebuild_node(node: Node, get_rebuilt: Rule) -> Node:
        with use_location(node.location or kernel.location):
            result = _Squeezer(scalar_indices, get_rebuilt).squeeze_node(node)
        if node.name and not result.name:
            return result.replace(name=node.name)
        return result

    return replace_effects(kernel, transform_nodes(kernel.effects, rebuild_node))


class _Squeezer:
    """Rebuilds a node without its unit axes and batch tile axes.

    `scalar_indices` maps each batch tile to the index that replaces it. `get_rebuilt` returns the
    squeezed form of an operand.
    """

    def __init__(self, scalar_indices: Mapping[Tile, Var], get_rebuilt: Rule) -> None:
        self._indices = scalar_indices
        self._get_rebuilt = get_rebuilt

    def _get_kept_axes(self, shape: Shape) -> list[int]:
        return [axis for axis, dim in enumerate(shape) if dim != 1 and dim not in self._indices]

    def _squeeze_shape(self, shape: Shape) -> tuple[Dim, ...]:
        return tuple(shape[axis] for axis in self._get_kept_axes(shape))

    def _align_operand(
        self, operand: Value, axes: Sequence[int | None], keep_scalar: bool = True
    ) -> Value:
        """Return the squeezed `operand`, with one axis for each of its original `axes`.

        An axis that was squeezed becomes a unit axis. With `keep_scalar`, a scalar stays a scalar.
        """
        value = self._get_rebuilt(operand)
        assert isinstance(value, Value)
        kept_axes = self._get_kept_axes(operand.shape)
        if kept_axes == axes or (keep_scalar and not kept_axes):
            return value
        return Permute(value, tuple(kept_axes.index(x) if x in kept_axes else None for x in axes))

    def _drop_unit_axes(self, value: Value) -> Value:
        return (
            Permute(value, tuple(self._get_kept_axes(value.shape))) if 1 in value.shape else value
        )

    def squeeze_node(self, node: Node) -> Node:
        shape = node.dims if isinstance(node, Scatter) else getattr(node, "shape", ())
        kept_axes = self._get_kept_axes(shape)
        match node:
            case (Tile() as tile) | TileIndex(tile) | TileBound(tile, "begin") if (
                tile in self._indices
            ):
                return self._indices[tile]
            case TileBound(tile) if tile in self._indices:
                return build.apply("add", self._indices[tile], 1)
            case TileSize(tile) if tile in self._indices:
                return build.make_const(1, DType.INT32)
            case Iota(1):
                return build.make_const(0, DType.INT32)
            case Var():
                return node.replace(declared=Type(node.dtype, self._squeeze_shape(shape)))
            case Elementwise(_, args):
                return node.replace(args=tuple(self._align_operand(arg, kept_axes) for arg in args))
            case Broadcast(value):
                operand = self._align_operand(value, kept_axes)
                return build.broadcast_to(operand, self._squeeze_shape(shape))
            case Permute(value, axes):
                return self._align_operand(value, [axes[axis] for axis in kept_axes])
            case Reduce(_, value, axis):
                operand_axes = self._get_kept_axes(value.shape)
                if axis not in operand_axes:
                    return self._get_rebuilt(value)
                return node.replace(value=self._get_rebuilt(value), axis=operand_axes.index(axis))
            case Dot(lhs, rhs):
                operand_axes = [*self._get_kept_axes(shape[:-2]), len(shape) - 2, len(shape) - 1]
                lhs = self._align_operand(lhs, operand_axes, keep_scalar=False)
                rhs = self._align_operand(rhs, operand_axes, keep_scalar=False)
                return self._drop_unit_axes(Dot(lhs, rhs))
            case DynamicSlice(value, axis, start, dim):
                operand_axes = sorted({*kept_axes, axis})
                source = self._align_operand(value, operand_axes, keep_scalar=False)
                start = self._align_operand(start, [])
                size = 1 if dim in self._indices else dim
                return self._drop_unit_axes(
                    DynamicSlice(source, operand_axes.index(axis), start, size)
                )
            case Gather() | Scatter():
                return self._squeeze_access(node, kept_axes)
        return node.map_operands(self._get_rebuilt)

    def _squeeze_access(self, access: Gather | Scatter, kept_axes: list[int]) -> Node:
        indices = tuple(self._align_operand(index, kept_axes) for index in access.index)
        mask = access.mask and self._align_operand(access.mask, kept_axes)
        if isinstance(access, Gather):
            return access.replace(index=indices, mask=mask, dims=self._squeeze_shape(access.dims))
        return access.replace(
            index=indices,
            mask=mask,
            value=self._get_rebuilt(access.value),
            expected=access.expected and self._get_rebuilt(access.expected),
            old_value=access.old_value and self._get_rebuilt(access.old_value),
        )

"""The device code that all JAX targets share: tiles, masks, matmuls and block predicates."""

from collections.abc import Iterable, Mapping

from helion_pallas.config import Config
from helion_pallas.ir.graph import walk_nodes
from helion_pallas.ir.names import Names
from helion_pallas.ir.nodes import (
    BlockMaskQuery,
    BlockSparsity,
    BoundaryMask,
    Broadcast,
    Buffer,
    Dot,
    Node,
    Permute,
    Tile,
    TileBound,
    TileIndex,
)
from helion_pallas.ir.ops import DType
from helion_pallas.targets.code import Code
from helion_pallas.targets.jax_code import JaxBlock, format_jax_literal, match_transpose


class DeviceBlock(JaxBlock):
    """Emits a function inside a kernel, with each tile as a `support.tiles.Tile`.

    A target's subclass lowers the loads.
    """

    def __init__(
        self,
        names: Names,
        value_names: dict[Node, str],
        config: Config,
        mask_tables: Mapping[Buffer, str],
    ) -> None:
        """Create the emitter.

        `mask_tables` maps each mask to the variable of its summed-area table.
        """
        super().__init__(names, value_names)
        self.config = config
        self._mask_tables = mask_tables

    def lower_node(self, node: Node) -> Code:
        match node:
            case TileBound(tile, edge):
                return Code(f"{{}}.{edge}", [tile])
            case TileIndex(tile):
                return Code(f"{{}}.make_positions({self.format_shape(node.shape)}, axis=0)", [tile])
            case Permute(TileIndex(tile), axes) | Broadcast(Permute(TileIndex(tile), axes)):
                shape = self.format_shape(node.shape)
                return Code(f"{{}}.make_positions({shape}, axis={axes.index(0)})", [tile])
            case BoundaryMask(value, axis, fill):
                options = f"axis={axis}, fill={format_jax_literal(fill)}"
                return Code(f"mask_tail({{}}, {{}}, {options})", [value, node.tile])
            case BlockMaskQuery(mask, rows, columns, full):
                table = f"{self._mask_tables[mask]}, {mask.shape}"
                return Code(f"query_block_mask({table}, {{}}, {{}}, full={full})", [rows, columns])
            case Dot(lhs, rhs):
                options = ""
                if (source := match_transpose(rhs)) is not None:
                    rhs, options = source, ", transpose_rhs=True"
                if lhs.dtype is DType.FLOAT32 and self.config.matmul_precision == "bfloat16":
                    options += ", rounded=True"
                return Code(f"matmul({{}}, {{}}{options})", [lhs, rhs])
        return super().lower_node(node)


def uses_tile_bounds(tile: Tile, roots: Iterable[Node]) -> bool:
    """Return whether `roots` use the bounds of `tile`, other than in block predicates."""
    nodes = walk_nodes(roots, stop=lambda node: isinstance(node, BlockSparsity))
    return any(isinstance(node, TileBound) and node.tile is tile for node in nodes)

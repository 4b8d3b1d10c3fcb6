"""The canonical loop nest, which `canonicalize_loop_nest` builds and the targets read.

for sequence in grid(...):
    for outer in tile(begin(sequence), end(sequence)):
        for head in grid(...):
            for inner in tile(begin(sequence), end(sequence)):    # optional; carries state
                ...
            stores
"""

from dataclasses import dataclass

from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nodes import IRError, Kernel, Loop, Store, Tile, Var


@dataclass(frozen=True)
class AttentionLoopNest:
    """The loops of a kernel in canonical form, outermost first, and the stores of `heads`."""

    sequences: Loop
    outer: Loop
    heads: Loop
    inner: Loop | None
    stores: tuple[Store, ...]

    @staticmethod
    def from_kernel(kernel: Kernel) -> AttentionLoopNest:
        """Return the loop nest of `kernel`. Raises `IRError` if it is not in canonical form."""
        match kernel.effects:
            case (
                Loop(
                    Var(),
                    effects=(Loop(Tile(), effects=(Loop(Var()) as heads,)) as outer,),
                ) as sequences,
            ):
                stores = tuple(item for item in heads.effects if isinstance(item, Store))
                inner = [loop for loop in find_nodes(Loop, stores) if isinstance(loop.index, Tile)]
                if stores == heads.effects and len(inner) <= 1:
                    return AttentionLoopNest(
                        sequences, outer, heads, inner[0] if inner else None, stores
                    )
        raise IRError(f"{kernel.name} is not in canonical form")


def get_trip_count(loop: Loop) -> int:
    """Return `loop.end - loop.begin`, at least 0. Raises `IRError` for run-time bounds."""
    span = get_static_range(loop)
    if span is None:
        raise IRError(f"{loop!r} has run-time bounds")
    return len(span)


def get_tile(loop: Loop) -> Tile:
    """Return the index of the tile loop `loop`. Raises `IRError` for a grid loop."""
    if not isinstance(loop.index, Tile):
        raise IRError(f"{loop!r} is not a tile loop")
    return loop.index

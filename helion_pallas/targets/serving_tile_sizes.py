"""Choose the outer tile sizes of a serving kernel, whose batch has decodes and prefills."""

from helion_pallas.chips import SUBLANES, round_up
from helion_pallas.config import Config
from helion_pallas.ir.nest import AttentionLoopNest, get_tile
from helion_pallas.targets.nest_ranges import get_max_length, get_static_length

# Each size compiles another copy of the kernel, so there are only three.
_SMALL_TILE_SIZES = (1, 8, 64)


def list_outer_tile_sizes(nest: AttentionLoopNest, config: Config, height: int) -> tuple[int, ...]:
    """Return the outer tile sizes of `nest`, in positions and in ascending order.

    By default the largest has about `height` rows: one for each position and packed query head.
    """
    group = nest.outer.q_heads_per_kv_head
    if size := get_tile(nest.outer).fixed_size:
        return (size,)

    def round_size(size: int) -> int:
        """Round `size` up so that a tile's rows fill whole registers. A size of 1 stays."""
        return size if size == 1 or group % SUBLANES == 0 else round_up(size, SUBLANES)

    default_size = 1 << max(height // group, 1).bit_length() - 1
    largest = config.block_sizes[0] if config.block_sizes else default_size
    largest = round_size(min(largest, get_max_length(nest.outer, nest)))
    if get_static_length(nest.outer, nest):
        return (largest,)
    return (*(size for size in _SMALL_TILE_SIZES if 2 * size <= largest), largest)

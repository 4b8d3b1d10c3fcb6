"""The Pallas TPU target."""

from helion_pallas.targets.pallas.module import emit
from helion_pallas.targets.pallas.sizes import DEFAULT_BLOCK_SIZES, DEFAULT_DMA_BLOCK_SIZES

__all__ = ["DEFAULT_BLOCK_SIZES", "DEFAULT_DMA_BLOCK_SIZES", "emit"]

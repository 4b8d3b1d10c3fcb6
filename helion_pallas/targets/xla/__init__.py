"""The pure-JAX target: plain `lax` loops that XLA compiles for any backend."""

from helion_pallas.targets.xla.module import emit
from helion_pallas.targets.xla.tiling import DEFAULT_BLOCK_SIZES

__all__ = ["DEFAULT_BLOCK_SIZES", "emit"]

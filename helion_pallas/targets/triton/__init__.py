"""The Triton target, for NVIDIA GPUs. Only its host emitters need Triton to be installed."""

from helion_pallas.targets.triton.tiling import DEFAULT_BLOCK_SIZES

__all__ = ["DEFAULT_BLOCK_SIZES"]

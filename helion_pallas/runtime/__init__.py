"""The runtime: program caches, conversion of torch and JAX arrays, input checks and gradients."""

from helion_pallas.runtime.arguments import on_host
from helion_pallas.runtime.backward import backward
from helion_pallas.runtime.call_cache import cache_calls, cache_check
from helion_pallas.runtime.compiled import CompiledKernel, compile
from helion_pallas.runtime.gradients import differentiable

__all__ = [
    "CompiledKernel",
    "backward",
    "cache_calls",
    "cache_check",
    "compile",
    "differentiable",
    "on_host",
]

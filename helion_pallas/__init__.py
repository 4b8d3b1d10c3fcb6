"""Compile jagged kernels written in Helion to Pallas TPU."""

from helion_pallas.config import Config
from helion_pallas.errors import CompileError, PerformanceWarning
from helion_pallas.runtime import (
    CompiledKernel,
    backward,
    cache_calls,
    cache_check,
    compile,
    differentiable,
    on_host,
)
from helion_pallas.sharding import Balance, Shards, balance, merge_by_lse, split_keys
lazy from helion_pallas.perf import (
    Counts,
    Estimate,
    Explanation,
    Tuning,
    count,
    estimate,
    explain,
    tune,
)

__all__ = [
    "Balance",
    "CompileError",
    "CompiledKernel",
    "Config",
    "Counts",
    "Estimate",
    "Explanation",
    "PerformanceWarning",
    "Shards",
    "Tuning",
    "backward",
    "balance",
    "cache_calls",
    "cache_check",
    "compile",
    "count",
    "differentiable",
    "estimate",
    "explain",
    "merge_by_lse",
    "on_host",
    "split_keys",
    "tune",
]

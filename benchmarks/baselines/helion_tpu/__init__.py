"""The TPU training baseline: three jagged kernels tuned for Helion's Pallas backend."""

from benchmarks.baselines.helion_tpu.counts import BaselineCounts, count_best_settings
from benchmarks.baselines.helion_tpu.passes import Direction, describe_pass
from benchmarks.baselines.helion_tpu.search import build_pass_function, search_settings
from benchmarks.baselines.helion_tpu.settings import COUNTED_SETTINGS, Setting

__all__ = [
    "COUNTED_SETTINGS",
    "BaselineCounts",
    "Direction",
    "Setting",
    "build_pass_function",
    "count_best_settings",
    "describe_pass",
    "search_settings",
]

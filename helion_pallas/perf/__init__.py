"""Analyses of a traced JAX function that need no TPU, and the tuner that uses them."""

from helion_pallas.perf.counter import Counts, count
from helion_pallas.perf.explanation import Explanation, explain
from helion_pallas.perf.hardware_rules import check_hardware_rules
from helion_pallas.perf.model import Estimate, estimate
from helion_pallas.perf.tuner import tune
from helion_pallas.perf.tuning import Tuning

__all__ = [
    "Counts",
    "Estimate",
    "Explanation",
    "Tuning",
    "check_hardware_rules",
    "count",
    "estimate",
    "explain",
    "tune",
]

"""The cost model, which estimates the time of a traced JAX function on a TPU."""

from helion_pallas.perf.model.machines import MACHINES, Machine
from helion_pallas.perf.model.timeline import Estimate, estimate, simulate_function

__all__ = ["MACHINES", "Estimate", "Machine", "estimate", "simulate_function"]

"""Fit each chip's constants to tokamax's timings, with all families or with one held out.

The modelled time is piecewise linear in the fitted parameters. Each row is therefore simulated only
to find its time and its gradient at the constants in `MACHINES`, and the fits use that tangent.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from benchmarks.calibration.timings import Timing
from helion_pallas.perf.model import MACHINES, Machine, simulate_function

# The parameters are `unoverlapped`, `stage_cycles` and the reciprocal of `xla_efficiency`.
# The bounds assume that a stage takes at least 50 cycles, and a copy 70% of HBM bandwidth.
_LOWER_BOUNDS, _UPPER_BOUNDS = np.array([0, 50, 1]), np.array([1, 500, 1.4])
_DIFFERENCE_STEPS = np.array([0.05, 20, 0.1])


def get_parameters(machine: Machine) -> np.ndarray:
    return np.array([machine.unoverlapped, machine.stage_cycles, 1 / machine.xla_efficiency])


def convert_to_constants(parameters: np.ndarray) -> dict[str, Any]:
    """Return the fields of `Machine` that correspond to `parameters`."""
    unoverlapped, stage_cycles, xla_slowdown = parameters.tolist()
    return {
        "unoverlapped": unoverlapped,
        "stage_cycles": stage_cycles,
        "xla_efficiency": 1 / xla_slowdown,
    }


@dataclass(frozen=True)
class Row:
    """A measured time, with the modelled time and its gradient at the constants in `MACHINES`."""

    description: str
    family: str
    chip: str
    measured_seconds: float
    modelled_seconds: float
    gradient: np.ndarray

    def predict_ratio(self, parameters: np.ndarray) -> float:
        """Return modelled divided by measured time, if the chip had `parameters`."""
        change = self.gradient @ (parameters - get_parameters(MACHINES[self.chip]))
        return float(self.modelled_seconds + change) / self.measured_seconds


def simulate_timing(timing: Timing) -> Row:
    """Trace the call of `timing` once, and simulate it three times."""
    machine, traced = MACHINES[timing.chip], timing.trace_call()

    def simulate_with_steps(*step_counts: int) -> np.ndarray:
        """Return the seconds inside and outside kernels, with the parameters incremented."""
        parameters = get_parameters(machine) + _DIFFERENCE_STEPS * step_counts
        estimate = simulate_function(traced, replace(machine, **convert_to_constants(parameters)))
        kernel_seconds = sum(estimate.kernels.values())
        return np.array([kernel_seconds, estimate.seconds - kernel_seconds])

    seconds = simulate_with_steps(0, 0, 0)
    overlap_change, _ = simulate_with_steps(1, 0, 0) - seconds
    # `stage_cycles` acts only inside kernels, and `xla_efficiency` only outside them.
    stage_change, xla_change = simulate_with_steps(0, 1, 1) - seconds
    gradient = np.array([overlap_change, stage_change, xla_change]) / _DIFFERENCE_STEPS
    family = timing.operator.family
    return Row(str(timing), family, timing.chip, timing.seconds, seconds.sum(), gradient)


def fit_parameters(rows: Sequence[Row]) -> np.ndarray:
    """Return the parameters that fit `rows`, which were measured on one chip."""

    def compute_log_errors(parameters: np.ndarray) -> np.ndarray:
        return np.log([row.predict_ratio(parameters) for row in rows])

    # The Cauchy loss keeps a cost that the model lacks from being absorbed by these parameters.
    solution = least_squares(
        compute_log_errors,
        (_LOWER_BOUNDS + _UPPER_BOUNDS) / 2,
        bounds=(_LOWER_BOUNDS, _UPPER_BOUNDS),
        x_scale=_UPPER_BOUNDS,
        loss="cauchy",
        f_scale=0.1,
    )
    return solution.x


def predict_held_out_ratios(rows: Sequence[Row]) -> list[float]:
    """Return each row's modelled over measured time, fitted on its chip's other families."""
    parameters = {
        (chip, family): fit_parameters([x for x in rows if x.chip == chip and x.family != family])
        for chip, family in {(row.chip, row.family) for row in rows}
    }
    return [row.predict_ratio(parameters[row.chip, row.family]) for row in rows]

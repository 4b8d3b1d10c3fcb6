"""Compare the cost model with published TPU timings, or fit its constants to them."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.calibration import fit
from benchmarks.calibration.decode import fit_decode_constants
from benchmarks.calibration.timings import OPERATORS, sample_timings
from benchmarks.common.markdown import print_table
from helion_pallas.chips import CHIPS

FAMILIES = tuple(dict.fromkeys(operator.family for operator in OPERATORS))
CHIP_MARKERS = dict(zip(CHIPS, "vs^o", strict=True))

# Each row, with its ratio of modelled to measured time when its family is held out of the fit.
type Results = Sequence[tuple[fit.Row, float]]


def format_median_error(time_ratios: Sequence[float]) -> str:
    return f"{np.median(abs(np.subtract(time_ratios, 1))):.1%}" if time_ratios else ""


def print_errors(results: Results) -> None:
    """Print the median error of each family, over all chips and on each."""
    table = []
    for family in FAMILIES:
        members = [(row, ratio) for row, ratio in results if row.family == family]
        held_out = [ratio for _, ratio in members]
        fitted = [row.modelled_seconds / row.measured_seconds for row, _ in members]
        by_chip = ([ratio for row, ratio in members if row.chip == chip] for chip in CHIPS)
        errors = map(format_median_error, (fitted, held_out, *by_chip))
        table.append([family, str(len(members)), *errors, f"{np.median(held_out) - 1:+.1%}"])
    print("\nMedian error of modelled against measured time. Each chip's column is held out too.")
    print_table(["Family", "Rows", "Fitted", "Held out", *CHIPS, "Median bias"], table)


def print_worst_cases(results: Results) -> None:
    """Print the row of each family whose modelled time is off by the largest factor."""
    table = []
    for family in FAMILIES:
        members = [(row, ratio) for row, ratio in results if row.family == family]
        row, ratio = max(members, key=lambda member: abs(np.log(member[1])))
        measured_ms = row.measured_seconds * 1e3
        table.append(
            [row.description, row.chip, f"{measured_ms:.3f}", f"{measured_ms * ratio:.3f}"]
        )
    print_table(
        ["Worst case, and its largest array", "Chip", "Measured, ms", "Modelled, ms"], table
    )


def print_constants(rows: Sequence[fit.Row]) -> None:
    """Print the constants for machines.py, fitted on all of `rows`."""
    constants_by_chip = {"every chip": fit_decode_constants()}
    for chip in CHIPS:
        parameters = fit.fit_parameters([row for row in rows if row.chip == chip])
        constants_by_chip[chip] = fit.convert_to_constants(parameters)
    for chip, constants in constants_by_chip.items():
        print(f"{chip}:", ", ".join(f"{name}={x:.3g}" for name, x in constants.items()))


def save_plot(results: Results, path: Path) -> None:
    """Save a scatter plot of modelled against measured times to `path`."""
    figure, axes = plt.subplots(figsize=(7, 7), layout="constrained")
    limits = np.array([0.005, 1500])
    axes.fill_between(limits, 0.8 * limits, 1.2 * limits, color="0.88", label="within 20%")
    for row, ratio in results:
        measured_ms = row.measured_seconds * 1e3
        colour = f"C{FAMILIES.index(row.family)}"
        marker = CHIP_MARKERS[row.chip]
        axes.loglog(measured_ms, measured_ms * ratio, marker, color=colour, fillstyle="none")
    for index, family in enumerate(FAMILIES):
        axes.plot([], [], color=f"C{index}", label=family)
    for chip, marker in CHIP_MARKERS.items():
        axes.plot([], [], marker, color="0.3", fillstyle="none", label=chip)
    axes.set(xlim=limits, ylim=limits, xlabel="Measured by tokamax, ms")
    axes.set_ylabel("Modelled with the family held out of the fit, ms")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("--fit", action="store_true", help="also print constants for machines.py")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="also draw the scatter plot")
    options = parser.parse_args()
    rows = [
        fit.simulate_timing(timing)
        for operator, chip in itertools.product(OPERATORS, CHIPS)
        for timing in sample_timings(operator, chip)
    ]
    results = list(zip(rows, fit.predict_held_out_ratios(rows), strict=True))
    print_errors(results)
    print_worst_cases(results)
    if options.fit:
        print_constants(rows)
    if options.plot:
        save_plot(results, options.plot)


if __name__ == "__main__":
    main()

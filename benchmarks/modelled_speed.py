"""Model our default config against Helion's Pallas backend and hand-written kernels, all tuned.

Nothing runs on a TPU. Times are modelled, and the other figures are counted.
"""

import itertools
from collections.abc import Iterator
from statistics import geometric_mean
from typing import NamedTuple

import jax
import numpy as np

import helion_pallas as hp
from benchmarks.baselines import helion_tpu, splash
from benchmarks.baselines.baseline import get_kernel_seconds
from benchmarks.baselines.helion_tpu import best_settings
from benchmarks.baselines.registry import build_tuned_call, get_unsupported_reason
from benchmarks.common.markdown import print_table
from benchmarks.common.tables import Table, create_table_parser
from benchmarks.inputs.length_mixes import make_abstract_arguments, make_length_mixes
from benchmarks.inputs.training_kernels import DIRECTIONS, KERNELS, Call, Kernel
from helion_pallas.chips import CHIPS

MODELLED_CHIPS = ("v6e", "7x")


class Metrics(NamedTuple):
    microseconds: float
    megabytes: float
    issued_over_useful: float
    million_vector_ops: float
    mxu_percent: float
    kernel_microseconds: float
    """The time without the operations that XLA runs outside kernels."""


_METRIC_FORMATS = {
    "time (µs)": ".0f",
    "HBM (MB)": ".0f",
    "issued / useful FLOPs": ".2f",
    "vector ops (M)": ".1f",
    "share of peak (%)": ".0f",
}
_METRIC_COLUMNS = [f"{side} {name}" for name in _METRIC_FORMATS for side in ("Our", "Baseline")]
_CASE_COLUMNS = "Chip", "Pass", "Lengths"
HELION_TABLE = Table("tpu-helion", ["Kernel", *_CASE_COLUMNS, "Speed-up", *_METRIC_COLUMNS])
HSTU_TABLE = Table(
    "tpu-jagged-hstu", [*_CASE_COLUMNS, "Speed-up", "Kernel-only speed-up", *_METRIC_COLUMNS]
)
SPLASH_TABLE = Table("tpu-splash", HSTU_TABLE.columns)


def compute_metrics(call: Call, useful_flops: int, chip: str) -> Metrics:
    """Count and model `call`, a function and its arguments, on `chip`."""
    function, arguments = call
    function = jax.jit(function)  # `count` and `estimate` then share one trace.
    counts = hp.count(function, *arguments, chip=chip)
    estimate = hp.estimate(function, *arguments, chip=chip)
    return Metrics(
        estimate.seconds * 1e6,
        counts.hbm_bytes / 1e6,
        counts.issued_flops / useful_flops,
        estimate.vector_operations / 1e6,
        100 * useful_flops / estimate.seconds / CHIPS[chip].info.bf16_ops_per_second,
        get_kernel_seconds(estimate) * 1e6,
    )


def _format_comparison(ours: Metrics, baseline: Metrics) -> list[str]:
    """Return the speed-up, then our value and the baseline's for each metric."""
    cells = [f"{baseline.microseconds / ours.microseconds:.2f}"]
    for index, spec in enumerate(_METRIC_FORMATS.values()):
        cells += [format(ours[index], spec), format(baseline[index], spec)]
    return cells


def compare_with_helion(
    chip: str, speedups: dict[tuple[str, ...], list[float]]
) -> Iterator[list[str]]:
    """Yield a table row for each kernel, pass and length mix on `chip`.

    Each speed-up is also appended to `speedups[title, direction, chip]`.
    """
    settings = best_settings.load_settings()
    for (name, kernel), direction in itertools.product(KERNELS.items(), DIRECTIONS):
        for mix, offsets in make_length_mixes().items():
            arguments = make_abstract_arguments(*offsets)
            useful_flops = kernel.count_useful_flops(direction, arguments)
            attention_pass = helion_tpu.describe_pass(name, direction, *arguments)
            function = helion_tpu.build_pass_function(
                attention_pass, settings[chip, name, direction, mix], chip
            )
            baseline = compute_metrics(
                (function, [*attention_pass.arguments.values()]), useful_flops, chip
            )
            ours = compute_metrics(
                kernel.build_call(direction, arguments, target=f"tpu:{chip}"), useful_flops, chip
            )
            speedup = baseline.microseconds / ours.microseconds
            speedups.setdefault((kernel.title, direction, chip), []).append(speedup)
            yield [kernel.title, chip, direction, mix, *_format_comparison(ours, baseline)]


def compare_with_hand_written(
    name: str, case: str, chip: str, kernel: Kernel, direction: str, offsets: np.ndarray
) -> list[str]:
    """Return the cells that compare `kernel` on `offsets` with the baseline `name` on `case`."""
    baseline_call = build_tuned_call(name, case, chip)
    if baseline_call is None:
        raise ValueError(f"{name} cannot run {case}: {get_unsupported_reason(name, case, chip)}")
    arguments = make_abstract_arguments(offsets, offsets)
    useful_flops = kernel.count_useful_flops(direction, arguments)
    our_call = kernel.build_call(direction, arguments, target=f"tpu:{chip}")
    ours, baseline = (compute_metrics(x, useful_flops, chip) for x in (our_call, baseline_call))
    speedup, *cells = _format_comparison(ours, baseline)
    return [speedup, f"{baseline.kernel_microseconds / ours.kernel_microseconds:.2f}", *cells]


def compare_with_jagged_hstu() -> Iterator[list[str]]:
    """Yield a table row for each chip, pass and length mix."""
    mixes = make_length_mixes()
    for chip, direction, mix in itertools.product(MODELLED_CHIPS, DIRECTIONS, mixes):
        cells = compare_with_hand_written(
            "jagged_hstu", f"{direction}, {mix}", chip, KERNELS["hstu"], direction, mixes[mix][0]
        )
        yield [chip, direction, mix, *cells]


def compare_with_splash() -> Iterator[list[str]]:
    """Yield a table row for each chip, pass and batch of causal sequences of equal length."""
    for chip, case in itertools.product(MODELLED_CHIPS, splash.CASES):
        direction, sequence_count, length = splash.CASES[case]
        offsets = np.arange(sequence_count + 1, dtype=np.int32) * length
        cells = compare_with_hand_written(
            "splash", case, chip, KERNELS["varlen"], direction, offsets
        )
        yield [chip, direction, f"{sequence_count} x {length:,}", *cells]


def main() -> None:
    parser = create_table_parser(__doc__)
    parser.add_argument(
        "--peer",
        choices=("helion", "jagged_hstu", "splash"),
        help="compare with only this baseline",
    )
    options = parser.parse_args()
    print("\n8 heads of dimension 128, bfloat16.")
    if options.peer in (None, "helion"):
        speedups: dict[tuple[str, ...], list[float]] = {}
        rows = (row for chip in MODELLED_CHIPS for row in compare_with_helion(chip, speedups))
        HELION_TABLE.report_rows(rows, options.csv_directory)
        print_table(
            ["Kernel", "Pass", "Chip", "Geometric mean over Helion", "Minimum"],
            (
                [*case, f"{geometric_mean(x):.2f}x", f"{min(x):.2f}x"]
                for case, x in speedups.items()
            ),
        )
    if options.peer in (None, "jagged_hstu"):
        print("\nCausal HSTU against tokamax's jagged_hstu, in the same layout.")
        HSTU_TABLE.report_rows(compare_with_jagged_hstu(), options.csv_directory)
    if options.peer in (None, "splash"):
        print(
            "\nCausal attention against splash. The speed-up includes splash's transposes. The"
            " kernel-only speed-up excludes all of XLA's operations, on both sides."
        )
        SPLASH_TABLE.report_rows(compare_with_splash(), options.csv_directory)


if __name__ == "__main__":
    main()

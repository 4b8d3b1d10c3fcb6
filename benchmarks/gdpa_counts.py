"""Count the bytes, FLOPs and DMAs of jagged GDPA on a TPU, for us and Helion's Pallas backend.

Nothing is timed.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import helion_pallas as hp
from benchmarks.baselines import helion_tpu
from benchmarks.baselines.helion_tpu import Direction
from benchmarks.common.backward import build_backward
from benchmarks.common.tables import Table, create_table_parser, reject_partial_csv
from benchmarks.inputs.length_mixes import make_abstract_arguments, make_length_mixes
from helion_pallas.chips import CHIPS, DEFAULT_CHIP
from helion_pallas.examples import harness, jagged_gdpa

TABLE = Table(
    "tpu-gdpa-counts",
    [
        "Lengths",
        "Pass",
        "Compiler",
        "Bytes / compulsory",
        "Issued / useful FLOPs",
        "Counted time / roofline",
        "Counted time (µs)",
        "DMAs",
        "Outside kernels (MB)",
        "VMEM (MiB)",
    ],
    label_widths=(28, 8, 13),
)


def count_pass(
    function: Callable[..., Any], direction: str, arguments: Sequence[Any], chip: str
) -> hp.Counts:
    """Count pass `direction` of `function`, whose first three `arguments` are q, k and v."""
    if direction == "backward":
        function, arguments = build_backward(function, arguments[:3], *arguments[3:])
    return hp.count(function, *arguments, chip=chip)


def count_gdpa(direction: str, arguments: Sequence[Any], chip: str) -> hp.Counts:
    """Count pass `direction` of our GDPA, with no activation, on `chip`."""
    forward = functools.partial(jagged_gdpa.jagged_gdpa, qk_scale=0.125, target=f"tpu:{chip}")
    return count_pass(forward, direction, arguments, chip)


def compare_compilers(
    name: str, direction: Direction, arguments: Sequence[Any], chip: str
) -> Iterator[list[str]]:
    """Yield one table row for our compiler and one for Helion's, both labelled `name`."""
    min_cost = jagged_gdpa.compute_min_cost(
        arguments[0], *arguments[3:], backward=direction == "backward"
    )
    baseline = helion_tpu.count_best_settings(direction, *arguments, chip=chip)
    ours = count_gdpa(direction, arguments, chip)
    for compiler, counts, min_bytes in (
        ("helion_pallas", ours, ours.hbm_bytes),
        ("Helion", baseline.counts, baseline.min_hbm_bytes),
    ):
        yield [
            name,
            direction,
            compiler,
            f"{min_bytes / min_cost.bytes:.2f}",
            f"{counts.issued_flops / min_cost.flops:.2f}",
            f"{counts.seconds / min_cost.compute_roofline_seconds(chip):.2f}",
            f"{counts.seconds * 1e6:.1f}",
            str(counts.dmas),
            f"{counts.outside_bytes / 1e6:.1f}",
            f"{counts.vmem_bytes / 2**20:.0f}",
        ]


def main() -> None:
    parser = create_table_parser(__doc__)
    parser.add_argument("--chip", choices=CHIPS, default=DEFAULT_CHIP)
    parser.add_argument(
        "--demo", action="store_true", help="run the example, then compare only on its batch"
    )
    options = parser.parse_args()
    if options.demo or options.chip != DEFAULT_CHIP:
        reject_partial_csv(parser, options.csv_directory)
    cases: list[tuple[str, Direction, list[Any]]]
    if options.demo:
        jagged_gdpa.main(["--target", f"interpret:{options.chip}"])
        arguments = harness.to_abstract_arguments(jagged_gdpa.make_demo_batch())
        cases = [("the batch above", "forward", arguments)]
    else:
        cases = [
            (name, direction, make_abstract_arguments(*offsets))
            for direction in ("forward", "backward")
            for name, offsets in make_length_mixes().items()
        ]
    print(
        f"\nCounted for {options.chip}: 8 heads of dimension 128, bfloat16, no activation. "
        f"Helion gets the best of {len(helion_tpu.COUNTED_SETTINGS)} settings."
    )
    rows = (row for case in cases for row in compare_compilers(*case, options.chip))
    TABLE.report_rows(rows, options.csv_directory)


if __name__ == "__main__":
    main()

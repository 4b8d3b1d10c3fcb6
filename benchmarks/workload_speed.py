"""Model naturally written Helion kernels against hand-written TPU kernels and the roofline.

Nothing runs on a TPU. Baselines use their best settings, and our kernels the default config.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import helion_pallas as hp
from benchmarks.baselines.baseline import get_kernel_seconds
from benchmarks.baselines.registry import BASELINES, CHIPS, build_tuned_call
from benchmarks.common.tables import (
    Table,
    create_table_parser,
    format_microseconds,
    reject_partial_csv,
)
from benchmarks.inputs.length_mixes import make_length_mixes
from benchmarks.inputs.serving_mixes import compute_offsets, make_abstract_array
from benchmarks.inputs.workloads import (
    block_sparse_attention,
    chunked_scan,
    embedding_ops,
    fused_backward,
    grouped_matmul,
    time_bias,
    tree_attention,
)
from benchmarks.inputs.workloads.other_domains import WORKLOAD_FACTORIES
from helion_pallas.chips import round_up
from helion_pallas.examples import embedding_bag, jagged_padding
from helion_pallas.examples.block_sparse_attention import block_sparse_kernel
from helion_pallas.examples.gated_delta_rule import delta_rule_kernel
from helion_pallas.examples.harness import CostEstimate
from helion_pallas.perf.work_budget import WorkLimitError

METHOD = """\
Modelled times in bfloat16. The speed-up is the baseline's time over ours. The baseline's kernel
time excludes its XLA operations.

- gmm and tgmm: 16,384 x 4,096 x 14,336, with tokens routed uniformly at random.
- Scans, forward: 8 sequences of 2,048 tokens, with 32 heads of dimension 128. gdn2 and kda also
  read a decay for each channel, and gdn2 writes the residuals of its backward pass.
- Block-sparse attention: 16 blocks of 128 keys for each block of 128 queries, over 32,768 tokens
  with 8 heads of dimension 128.
- ssd_scan, gdn2 and moba multiply in float32 at the highest precision, so they are far from the
  roofline. Matching them does not make a kernel fast."""
ROOFLINE_TABLE = Table(
    "tpu-workloads-roofline", ["Workload", "Chip", "Our time (µs)", "Our time / roofline"]
)
BASELINE_TABLE = Table(
    "tpu-workloads",
    [
        *ROOFLINE_TABLE.columns,
        "Roofline (µs)",
        "Baseline",
        "Baseline time (µs)",
        "Baseline kernel time (µs)",
        "Speed-up",
    ],
)


class Workload(NamedTuple):
    """A Helion kernel, its arguments, and the minimum cost of that call."""

    min_cost: CostEstimate
    kernel: Any
    arguments: Sequence[Any]


def make_workloads() -> dict[str, Workload]:
    workloads = {}
    for case, (name, _) in grouped_matmul.CASES.items():
        *operands, group_sizes = grouped_matmul.make_arguments(case)
        workloads[case] = Workload(
            grouped_matmul.compute_min_cost(case),
            grouped_matmul.KERNELS[name],
            (*operands, compute_offsets(group_sizes)),
        )
    ssd, delta_rule = chunked_scan.SSD_CASE, chunked_scan.DELTA_RULE_CASE
    return workloads | {
        ssd: Workload(
            chunked_scan.compute_min_cost(ssd), chunked_scan.ssd_scan, chunked_scan.make_arguments()
        ),
        delta_rule: Workload(
            chunked_scan.compute_min_cost(delta_rule),
            delta_rule_kernel,
            chunked_scan.make_delta_rule_arguments(),
        ),
        block_sparse_attention.CASE: Workload(
            block_sparse_attention.compute_min_cost(),
            block_sparse_kernel,
            block_sparse_attention.make_arguments(),
        ),
    }


def make_workloads_without_baselines() -> dict[str, Workload]:
    sparse, bags = block_sparse_attention, embedding_ops.make_bag_arguments()
    workloads = {
        "block-sparse attention, by page tables": Workload(
            sparse.compute_min_cost(),
            sparse.block_sparse_attention_with_page_tables,
            sparse.make_arguments(),
        ),
        "tree attention": Workload(
            tree_attention.compute_min_cost(),
            tree_attention.tree_attention,
            tree_attention.make_arguments(),
        ),
        "fused backward": Workload(
            fused_backward.compute_min_cost(),
            fused_backward.fused_backward,
            fused_backward.make_arguments(),
        ),
        "embedding bag": Workload(
            embedding_bag.compute_min_cost(*bags), embedding_bag.embedding_bag_kernel, bags
        ),
    }
    for name, has_bias in (("attention with a time bias", True), ("the same without it", False)):
        kernel, arguments = time_bias.attention_with_time_bias, time_bias.make_arguments(has_bias)
        workloads[name] = Workload(time_bias.compute_min_cost(), kernel, arguments)
    for mix in ("under 150", "1,500 to 4,500"):
        offsets = make_length_mixes()[mix][0]
        max_length = round_up(int(np.diff(offsets).max()), 32)
        rows = make_abstract_array(int(offsets[-1]), embedding_ops.HIDDEN_SIZE)
        padded = make_abstract_array(len(offsets) - 1, max_length, embedding_ops.HIDDEN_SIZE)
        workloads[f"to padded, {mix}"] = Workload(
            CostEstimate(2 * (rows.size + padded.size), 0),
            jagged_padding.to_padded_kernel,
            (rows, offsets, max_length, 0.0),
        )
        workloads[f"to jagged, {mix}"] = Workload(
            CostEstimate(4 * rows.size, 0),
            jagged_padding.to_jagged_kernel,
            (padded, offsets, rows.shape[0]),
        )
    for name, make_workload in WORKLOAD_FACTORIES.items():
        other = make_workload()
        workloads[name] = Workload(other.min_cost, other.kernel, other.realistic_arguments)
    return workloads


def estimate_our_seconds(workload: Workload, chip: str) -> float | str:
    """Return the modelled time of our compile of `workload.kernel`, or why there is none."""
    function = hp.compile(workload.kernel, target=f"tpu:{chip}")
    try:
        return hp.estimate(function, *workload.arguments, chip=chip).seconds
    except WorkLimitError:
        return "too long to simulate"


def format_time(roofline_seconds: float, seconds: float | str) -> list[str]:
    """Return the cells for `seconds`: in microseconds, and as a multiple of the roofline."""
    if isinstance(seconds, str):
        return [seconds, ""]
    return [format_microseconds(seconds), f"{seconds / roofline_seconds:.2f}"]


def compare_with_baselines(workloads: dict[str, Workload]) -> Iterator[list[str]]:
    """Yield a table row for each chip, each of `workloads` and each of its baselines."""
    for chip, (case, workload) in itertools.product(CHIPS, workloads.items()):
        roofline_seconds = workload.min_cost.compute_roofline_seconds(chip)
        ours = estimate_our_seconds(workload, chip)
        our_cells = [case, chip, *format_time(roofline_seconds, ours)]
        our_cells.append(format_microseconds(roofline_seconds))
        for name in (name for name, baseline in BASELINES.items() if case in baseline.cases):
            call = build_tuned_call(name, case, chip)
            if call is None:
                yield [*our_cells, name, "cannot run", "", ""]
                continue
            estimate = hp.estimate(call.function, *call.arguments, chip=chip)
            times = map(format_microseconds, (estimate.seconds, get_kernel_seconds(estimate)))
            speedup = "" if isinstance(ours, str) else f"{estimate.seconds / ours:.2f}"
            yield [*our_cells, name, *times, speedup]


def compare_with_roofline(workloads: dict[str, Workload]) -> Iterator[list[str]]:
    """Yield a table row for each of `workloads` and each chip."""
    for (case, workload), chip in itertools.product(workloads.items(), CHIPS):
        roofline_seconds = workload.min_cost.compute_roofline_seconds(chip)
        yield [case, chip, *format_time(roofline_seconds, estimate_our_seconds(workload, chip))]


def main(argv: Sequence[str] | None = None) -> None:
    parser = create_table_parser(__doc__)
    workloads = make_workloads()
    parser.add_argument("cases", nargs="*", choices=list(workloads))
    options = parser.parse_args(argv)
    if options.cases:
        reject_partial_csv(parser, options.csv_directory)
    selected = {case: workloads[case] for case in options.cases or workloads}
    print(METHOD)
    BASELINE_TABLE.report_rows(compare_with_baselines(selected), options.csv_directory)
    if not options.cases:
        rows = compare_with_roofline(make_workloads_without_baselines())
        ROOFLINE_TABLE.report_rows(rows, options.csv_directory)


if __name__ == "__main__":
    main()

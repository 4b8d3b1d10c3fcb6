"""Count and model the serving kernels on TPUs against hand-written baselines.

No time is measured. Baselines use their best settings, and our kernels use their defaults. Each
time includes the XLA operations around the kernel.
"""

import functools
import multiprocessing
from collections.abc import Callable, Sequence
from typing import NamedTuple

import helion_pallas as hp
from benchmarks.baselines.baseline import get_kernel_seconds
from benchmarks.baselines.registry import CHIPS, build_tuned_call
from benchmarks.common.tables import Table, create_table_parser, format_microseconds
from benchmarks.inputs import serving_calls as calls
from benchmarks.inputs.serving_calls import FP8, Call
from benchmarks.inputs.serving_mixes import DECODE_MIXES, MIXES
from helion_pallas.chips import get_chip
from helion_pallas.perf import Estimate, check_hardware_rules

SPARSE_CASE = "top 2,048 of 32k"
METHOD = """\
Each time is that of a whole call, with XLA's index arithmetic and tokamax's schedule kernels.
A speed-up is the baseline's time over ours. The kernel-only speed-up excludes both; our kernels
build their own work list, so our time still includes that.
Each baseline gets its inputs in its preferred layout, and its result is not converted back.
JAX's kernel does not write the cache.
Tokamax's dense MLA also writes the cache, and ours does not. Tpu-inference's v3 kernel is not
compared, since neither JAX nor tokamax ships it.
"""
_BASELINE_COLUMNS = "time (µs)", "speed-up", "kernel-only speed-up"
ATTENTION_TABLE = Table(
    "tpu-paged-attention",
    [
        "Lengths",
        "Chip",
        "Bytes / compulsory",
        "Our time (µs)",
        "Share of bandwidth (%)",
        "Batched scheduler time (µs)",
        *(f"{name}: {column}" for name in ("JAX", "tokamax") for column in _BASELINE_COLUMNS),
    ],
)
LAYOUT_TABLE = Table(
    "tpu-serving-layouts",
    [
        "Kernel",
        "Lengths",
        "Bytes / compulsory",
        "Padded bytes / compulsory",
        "DMAs",
        "Roofline (µs)",
        "Our time (µs)",
        "Our time / roofline",
    ],
)
BASELINE_TABLE = Table(
    "tpu-serving-tokamax",
    ["Kernel", "Lengths", "Chip", "Our time (µs)", *(f"tokamax: {x}" for x in _BASELINE_COLUMNS)],
)


class Row(NamedTuple):
    label: str
    case: str
    build_call: Callable[[], Call]


def make_rows(
    label: str, cases: Sequence[str], build_call: Callable[..., Call], *options: object
) -> list[Row]:
    """Return a row for each of `cases`, whose call is `build_call(MIXES[case], *options)`."""
    return [Row(label, x, functools.partial(build_call, MIXES[x], *options)) for x in cases]


ATTENTION_ROWS = [
    *make_rows("bfloat16", [*MIXES], calls.build_paged_attention),
    *make_rows("fp8", DECODE_MIXES[:2], calls.build_paged_attention, FP8),
]
SPARSE_MLA_ROWS = [
    Row(f"Sparse MLA, {list(token)}", SPARSE_CASE, functools.partial(calls.build_sparse_mla, token))
    for token in ((2, 384), (2, 288), (1, 576), (4, 256), (4, 164), (1, 656))
]
LAYOUT_ROWS = [
    *make_rows("Extend attention", [*MIXES], calls.build_extend_attention),
    *make_rows("Dense MLA, [640]", DECODE_MIXES, calls.build_dense_mla, (640,)),
    *make_rows("Dense MLA, [576]", DECODE_MIXES, calls.build_dense_mla, (576,)),
    *make_rows("Dense MLA, [1, 576]", DECODE_MIXES[1:2], calls.build_dense_mla, (1, 576)),
    *make_rows("Dense MLA, [768]", DECODE_MIXES[1:2], calls.build_dense_mla, (768,)),
    *make_rows("Dense MLA, [656]", DECODE_MIXES[1:2], calls.build_dense_mla, (656,)),
    *make_rows("Dense MLA, [1, 656]", DECODE_MIXES[1:2], calls.build_dense_mla, (1, 656)),
    *SPARSE_MLA_ROWS,
    *make_rows("Logits, [128]", DECODE_MIXES, calls.build_mqa_logits, "bfloat16", True),
    *make_rows("Logits, [1, 128]", DECODE_MIXES[1:2], calls.build_mqa_logits, "bfloat16", False),
    *make_rows("Logits, fp8 pair", DECODE_MIXES, calls.build_mqa_logits, FP8, True),
    *make_rows("Logits, [1, 132]", DECODE_MIXES[1:2], calls.build_mqa_logits, FP8, False),
]
BASELINE_ROWS = [
    *(
        ("mla", x)
        for x in make_rows(
            "Dense MLA, [640], pages of 128", DECODE_MIXES, calls.build_dense_mla, (640,), 128
        )
    ),
    ("sparse mla", SPARSE_MLA_ROWS[3]),
    *(
        ("indexer", x)
        for x in make_rows(
            "fp8 logits, pages of 64", DECODE_MIXES, calls.build_mqa_logits, FP8, True
        )
    ),
    *(
        ("indexer, pages of 128", x)
        for x in make_rows(
            "fp8 logits, pages of 128", DECODE_MIXES, calls.build_mqa_logits, FP8, True, 128
        )
    ),
]


def bind_target(call: Call, chip: str, config: hp.Config | None = None) -> Callable[..., object]:
    return functools.partial(call.function, target=f"tpu:{chip}", config=config)


def estimate_call(call: Call, chip: str, config: hp.Config | None = None) -> Estimate:
    return hp.estimate(bind_target(call, chip, config), *call.arguments, chip=chip)


def count_call(call: Call, chip: str) -> hp.Counts:
    """Count `call` on `chip`. Raise `AssertionError` if it violates a hardware rule."""
    if violations := check_hardware_rules(bind_target(call, chip), *call.arguments, chip=chip):
        raise AssertionError("\n".join(violations))
    return hp.count(bind_target(call, chip), *call.arguments, chip=chip)


def format_relative_time(seconds: float, reference_seconds: float) -> list[str]:
    """Return the cells for `seconds`: in microseconds, and as a multiple of `reference_seconds`."""
    return [format_microseconds(seconds), f"{seconds / reference_seconds:.2f}"]


def format_baseline(baseline: str, case: str, ours: Estimate) -> list[str]:
    """Return the time of `baseline`, and its ratio to `ours` for whole calls and for kernels."""
    call = build_tuned_call(baseline, case, ours.chip)
    if call is None:
        return ["cannot run", "", ""]
    estimate = hp.estimate(call.function, *call.arguments, chip=ours.chip)
    kernel_ratio = get_kernel_seconds(estimate) / get_kernel_seconds(ours)
    return [*format_relative_time(estimate.seconds, ours.seconds), f"{kernel_ratio:.2f}"]


def compare_paged_attention(row: Row, chip: str) -> list[str]:
    """Return a table row that compares our two schedulers with JAX's and tokamax's kernels."""
    call = row.build_call()
    case = f"{row.case}, fp8" if row.label == "fp8" else row.case
    ours = estimate_call(call, chip)
    batched = estimate_call(call, chip, hp.Config(scheduler="batched"))
    bandwidth = get_chip(chip).info.mem_bw_bytes_per_second
    return [
        case,
        chip,
        f"{count_call(call, chip).hbm_bytes / call.min_cost.bytes:.3f}",
        format_microseconds(ours.seconds),
        f"{100 * call.min_cost.bytes / ours.seconds / bandwidth:.0f}",
        format_microseconds(batched.seconds),
        *format_baseline("jax rpa", case, ours),
        *format_baseline("batched rpa", case, ours),
    ]


def compare_with_roofline(row: Row, chip: str = CHIPS[0]) -> list[str]:
    """Return a table row that compares one cache layout with its compulsory bytes and roofline."""
    call = row.build_call()
    counts = count_call(call, chip)
    roofline_seconds = call.min_cost.compute_roofline_seconds(chip)
    traffic_ratio = (
        f"{x / call.min_cost.bytes:.2f}" for x in (counts.hbm_bytes, counts.padded_bytes)
    )
    return [
        row.label,
        row.case,
        *traffic_ratio,
        str(counts.dmas),
        format_microseconds(roofline_seconds),
        *format_relative_time(estimate_call(call, chip).seconds, roofline_seconds),
    ]


def compare_with_baseline(baseline: str, row: Row, chip: str) -> list[str]:
    """Return a table row with our modelled time and that of `baseline` on `chip`."""
    ours = estimate_call(row.build_call(), chip)
    baseline_cells = format_baseline(baseline, row.case, ours)
    return [row.label, row.case, chip, format_microseconds(ours.seconds), *baseline_cells]


def main() -> None:
    csv_directory = create_table_parser(__doc__).parse_args().csv_directory
    print(METHOD)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        print("Ragged paged attention: counted bytes and modelled times.")
        attention_cases = [(row, chip) for row in ATTENTION_ROWS for chip in CHIPS]
        rows = pool.starmap(compare_paged_attention, attention_cases, 1)
        ATTENTION_TABLE.report_rows(rows, csv_directory)
        print(f"\nOther kernels on {CHIPS[0]}, by token shape: counted bytes and modelled times.")
        LAYOUT_TABLE.report_rows(pool.imap(compare_with_roofline, LAYOUT_ROWS), csv_directory)
        print("\nAgainst tokamax: modelled times.")
        baseline_cases = [(name, row, chip) for name, row in BASELINE_ROWS for chip in CHIPS]
        rows = pool.starmap(compare_with_baseline, baseline_cases, 1)
        BASELINE_TABLE.report_rows(rows, csv_directory)


if __name__ == "__main__":
    main()

"""Count the FLOPs that masked kernels issue after block skipping, on a v6e. Nothing is timed."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import helion_pallas as hp
from benchmarks.common.tables import Table, create_table_parser, format_microseconds
from benchmarks.gdpa_counts import count_pass
from benchmarks.inputs.length_mixes import make_abstract_arguments, make_length_mixes
from helion_pallas.examples.hstu_attention import hstu_mha
from helion_pallas.examples.jagged_gdpa import jagged_gdpa
from helion_pallas.examples.varlen_attention import flash_attn_varlen_func

TARGET_COUNT = 20
BACKWARD_MATMULS = 7  # Five distinct matmuls, two of which both backward kernels compute.
TABLE = Table(
    "tpu-masks",
    [
        "Kernel and mask",
        "Forward issued / useful FLOPs",
        "Backward issued / useful FLOPs",
        "Forward counted time (µs)",
    ],
)


class Case(NamedTuple):
    function: Callable[..., Any]
    """Takes `(q, k, v, q_offsets, kv_offsets)`, and the keyword `target`."""
    count_unmasked_keys: Callable[[np.ndarray], np.ndarray]
    """Maps the query positions of a sequence to the number of unmasked keys of each."""


def _call_hstu(
    q: Any, k: Any, v: Any, offsets: Any, _: Any, target_count: int = 0, **options: Any
) -> Any:
    num_targets = np.full(len(offsets) - 1, target_count, np.int32)
    return hstu_mha(4500, 0.1, q, k, v, offsets, num_targets=num_targets, **options)


CASES = {
    "varlen, causal": Case(partial(flash_attn_varlen_func, causal=True), lambda i: i + 1),
    "varlen, window 1,024": Case(
        partial(flash_attn_varlen_func, window_size=(1023, 0)), lambda i: np.minimum(i + 1, 1024)
    ),
    "HSTU, 20 targets": Case(
        partial(_call_hstu, target_count=TARGET_COUNT),
        lambda i: np.minimum(i, len(i) - TARGET_COUNT) + 1,
    ),
    "HSTU, window 1,024": Case(
        partial(_call_hstu, max_attn_len=1023), lambda i: np.minimum(i + 1, 1024)
    ),
    "GDPA, window ±512": Case(
        partial(jagged_gdpa, window_size=512, activation="gelu"),
        lambda i: np.minimum(i, 512) + np.minimum(i[::-1], 512) + 1,
    ),
}


def count_case(case: Case, offsets: np.ndarray, direction: str) -> tuple[float, hp.Counts]:
    """Return the ratio of issued to useful FLOPs in pass `direction`, and all the counts.

    Useful FLOPs are those of the unmasked query-key pairs in every matmul that the kernels contain.
    """
    arguments = make_abstract_arguments(offsets, offsets)
    function = partial(case.function, target="tpu:v6e")
    counts = count_pass(function, direction, arguments, "v6e")
    pair_count = sum(
        int(case.count_unmasked_keys(np.arange(length)).sum()) for length in np.diff(offsets)
    )
    matmul_count = 2 if direction == "forward" else BACKWARD_MATMULS
    _, heads, head_dim = arguments[0].shape
    return counts.issued_flops / (2 * matmul_count * pair_count * heads * head_dim), counts


def generate_rows() -> Iterator[list[str]]:
    offsets, _ = make_length_mixes()["1,500 to 4,500"]
    for name, case in CASES.items():
        forward, counts = count_case(case, offsets, "forward")
        backward, _ = count_case(case, offsets, "backward")
        yield [name, f"{forward:.2f}", f"{backward:.2f}", format_microseconds(counts.seconds)]


def main() -> None:
    csv_directory = create_table_parser(__doc__).parse_args().csv_directory
    print("\nCounted for v6e: lengths of 1,500 to 4,500, 8 heads of dimension 128, bfloat16.")
    TABLE.report_rows(generate_rows(), csv_directory)


if __name__ == "__main__":
    main()

"""Count and model the introductory examples of docs/ladder.md on a v6e. Nothing is timed."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import helion_pallas as hp
from benchmarks.common.tables import Table, create_table_parser
from benchmarks.inputs.length_mixes import make_length_mixes
from helion_pallas.examples import harness, jagged_dense_matmul, jagged_sum, recovered_tokens
from helion_pallas.examples.jagged_layer_norm import jagged_layer_norm
from helion_pallas.examples.jagged_softmax import jagged_softmax

CHIP, HIDDEN_SIZE = "v6e", 256
KERNELS = "sum", "softmax", "layer norm", "matmul"
VOCAB_SIZES = 32_000, 256_000, 1_000_000
ROWWISE_TABLE = Table(
    "tpu-introductory-examples",
    ["Lengths", "Kernel", "Bytes / compulsory", "Modelled time / roofline"],
)
SAMPLER_TABLE = Table("tpu-recovered-tokens", ["Vocabulary", "Bytes / compulsory", "VMEM (MiB)"])


def make_offsets_by_mix() -> dict[str, np.ndarray]:
    """Return the offsets of each named length distribution, all of mean length 256 or more."""
    lengths = np.random.default_rng(0).integers(0, 513, 64)
    return {
        "0 to 512": harness.make_offsets([*lengths, *(512 - lengths)]).numpy(),
        **{
            name: make_length_mixes()[name][0] for name in ("log-normal to 5,000", "1,500 to 4,500")
        },
    }


def _count_on_chip(function: Callable[..., Any], *arguments: Any) -> hp.Counts:
    return hp.count(partial(function, target=f"tpu:{CHIP}"), *arguments, chip=CHIP)


def _build_call(kernel: str, offsets: np.ndarray, dtype: str = "bfloat16") -> tuple[Any, ...]:
    """Return `(min_cost, function, *arguments)` for `kernel`, which is one of `KERNELS`."""
    x = jax.ShapeDtypeStruct((int(offsets[-1]), HIDDEN_SIZE), dtype)
    weights = jax.ShapeDtypeStruct((len(offsets) - 1, HIDDEN_SIZE, HIDDEN_SIZE), dtype)
    bias = jax.ShapeDtypeStruct((len(offsets) - 1, HIDDEN_SIZE), dtype)
    calls: dict[str, tuple[Any, ...]] = {
        "sum": (jagged_sum.compute_min_cost(x, offsets), jagged_sum.jagged_sum),
        "softmax": (harness.compute_copy_cost(x), jagged_softmax),
        "layer norm": (harness.compute_copy_cost(x), jagged_layer_norm),
        "matmul": (
            jagged_dense_matmul.compute_min_cost(x, weights),
            jagged_dense_matmul.jagged_dense_matmul,
            weights,
            bias,
        ),
    }
    min_cost, function, *other_args = calls[kernel]
    return min_cost, function, x, offsets, *other_args


def compute_traffic_ratio(kernel: str, offsets: np.ndarray) -> float:
    """Return the HBM bytes that `kernel` moves, divided by its compulsory bytes."""
    min_cost, *call = _build_call(kernel, offsets)
    return _count_on_chip(*call).hbm_bytes / min_cost.bytes


def compute_roofline_ratio(kernel: str, offsets: np.ndarray) -> float:
    """Return the modelled time of `kernel`, divided by its roofline bound."""
    min_cost, function, *arguments = _build_call(kernel, offsets)
    estimate = hp.estimate(partial(function, target=f"tpu:{CHIP}"), *arguments, chip=CHIP)
    return estimate.seconds / min_cost.compute_roofline_seconds(CHIP)


def count_recovered_tokens(vocab_size: int) -> tuple[float, int]:
    """Count `sample_recovered_tokens` on 16 requests of 1 to 8 draft tokens.

    Return the HBM bytes divided by the compulsory bytes, and the VMEM bytes.
    """
    offsets = harness.make_offsets([*range(1, 9)] * 2).numpy()
    probs = jax.ShapeDtypeStruct((int(offsets[-1]), vocab_size), "float32")
    noise = jax.ShapeDtypeStruct((len(offsets) - 1, vocab_size), "float32")
    ids = np.zeros(offsets[-1], np.int32)
    counts = _count_on_chip(
        recovered_tokens.sample_recovered_tokens, probs, probs, ids, noise, offsets
    )
    min_cost = recovered_tokens.compute_min_cost(probs, noise)
    return counts.hbm_bytes / min_cost.bytes, counts.vmem_bytes


def generate_rowwise_rows() -> Iterator[list[str]]:
    for name, offsets in make_offsets_by_mix().items():
        for kernel in KERNELS:
            ratios = compute_traffic_ratio(kernel, offsets), compute_roofline_ratio(kernel, offsets)
            yield [name, kernel, *(f"{ratio:.2f}" for ratio in ratios)]


def generate_sampler_rows() -> Iterator[list[str]]:
    for vocab_size in VOCAB_SIZES:
        ratio, vmem_bytes = count_recovered_tokens(vocab_size)
        yield [str(vocab_size), f"{ratio:.2f}", f"{vmem_bytes / 2**20:.1f}"]


def main() -> None:
    csv_directory = create_table_parser(__doc__).parse_args().csv_directory
    print(f"\nCounted bytes and modelled times for {CHIP}, hidden size {HIDDEN_SIZE}, bfloat16.")
    ROWWISE_TABLE.report_rows(generate_rowwise_rows(), csv_directory)
    print(f"\nCounted for {CHIP}: recovered tokens, for 16 requests of 1 to 8 drafts in float32.")
    SAMPLER_TABLE.report_rows(generate_sampler_rows(), csv_directory)


if __name__ == "__main__":
    main()

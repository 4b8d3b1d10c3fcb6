"""Derive the launch, DMA and weight-load constants from published decode timings.

decode.csv, and the profile below: decode attention on a 7x with an fp8 cache of one head of
dimension 128, from https://github.com/vllm-project/tpu-inference/pull/3361.
"""

import csv
from pathlib import Path

import numpy as np

from helion_pallas.perf.model import MACHINES

LAUNCH_SECONDS = 2.9e-6
# The first transfer, which nothing overlaps: the keys and values of 8 contexts of 1,024 tokens.
FIRST_DMA_SECONDS, FIRST_DMA_TOKENS = 1.4e-6, 8 * 1024
DECODE_TOKEN_BYTES = 2 * 128


def load_decode_timings() -> list[tuple[int, float]]:
    """Return `(KV tokens in the batch, seconds)` for each row of decode.csv."""
    with Path(__file__).with_name("decode.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [(int(x["sequences"]) * int(x["context"]), float(x["us"]) * 1e-6) for x in rows]


def fit_decode_constants() -> dict[str, float]:
    """Derive the launch, DMA and weight-load constants from the decode timings.

    Long decodes are memory-bound, so the slope of time against tokens gives the DMA bandwidth.
    """
    machine = MACHINES["7x"]
    tokens, seconds = np.transpose(load_decode_timings())
    token_seconds, _ = np.polyfit(tokens, seconds, deg=1)
    bandwidth = DECODE_TOKEN_BYTES / token_seconds
    # Each token's key and value are also loaded as MXU weights within `token_seconds`. That is an
    # upper bound on the cost of a weight load, and the model uses the bound.
    mxu_columns = machine.chip.info.mxu_column_size
    weight_rows = DECODE_TOKEN_BYTES / mxu_columns
    return {
        "launch_seconds": LAUNCH_SECONDS,
        "dma_latency_seconds": FIRST_DMA_SECONDS - FIRST_DMA_TOKENS * token_seconds,
        "dma_efficiency": bandwidth / machine.chip.info.mem_bw_bytes_per_second,
        "weight_load": token_seconds / (weight_rows * machine.mxu_row_seconds),
    }

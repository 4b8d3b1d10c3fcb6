"""Time several implementations of one function on a CPU, interleaved to share any noise."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

ROUNDS = 5
SLOW_ROUNDS = 2  # The number of rounds for an implementation that takes a second or more.
# Idle threads of both runtimes spin-wait briefly, which would slow the next implementation.
COOLDOWN_SECONDS = 0.03
# A fast call repeats for this long, because its first repetition includes waking its threads.
MIN_SAMPLE_SECONDS = 0.01

# The labels of the implementations, which are also table headers.
OURS_JAX = "xla"
OURS_TORCH = "xla from torch"
TORCH_LOOP = "torch loop"
TORCH_SDPA = "torch SDPA"
PADDED_JAX = "padded JAX"

# Maps a label to the variants of that implementation, each with its arguments bound.
type Implementations = Mapping[str, Sequence[Callable[[], Any]]]


def to_jax(tensors: Iterable[Tensor]) -> list[jax.Array]:
    return [jnp.from_dlpack(x) for x in tensors]


def run_benchmark(
    implementations: Implementations, tolerance: float, rounds: int = ROUNDS
) -> dict[str, float]:
    """Return the minimum seconds of each of `implementations`, over its variants and `rounds`.

    Raises:
        AssertionError: If a result differs from the first implementation's by more than
            `tolerance`, relative to the largest absolute value.
    """
    variants = [(label, run) for label, runs in implementations.items() for run in runs]
    _assert_results_match(variants, tolerance)
    min_seconds = dict.fromkeys(implementations, math.inf)
    for round_index in range(rounds):
        for label, run in variants:
            if round_index < SLOW_ROUNDS or min_seconds[label] < 1:
                time.sleep(COOLDOWN_SECONDS)
                deadline = time.perf_counter() + MIN_SAMPLE_SECONDS
                while (start_time := time.perf_counter()) < deadline:
                    jax.block_until_ready(run())
                    min_seconds[label] = min(min_seconds[label], time.perf_counter() - start_time)
    return min_seconds


def _assert_results_match(
    variants: Sequence[tuple[str, Callable[[], Any]]], tolerance: float
) -> None:
    """Compare each variant's results with the first's. Infinities count as 0, and NaN fails."""
    expected = None
    for label, run in variants:
        tensors = map(torch.from_dlpack, jax.tree.leaves(run()))
        actual = [x.float().nan_to_num(nan=torch.nan, posinf=0, neginf=0) for x in tensors]
        if expected is None:
            expected = actual
        for x, y in zip(actual, expected, strict=True):
            if not (x - y).abs().max() <= tolerance * y.abs().max():
                raise AssertionError(
                    f"{label} differs from {variants[0][0]} by more than tolerance={tolerance}"
                )

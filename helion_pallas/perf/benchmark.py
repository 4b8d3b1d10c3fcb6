"""Measure the wall-clock time of a call that returns JAX arrays or torch tensors."""

import time
from collections.abc import Callable
from typing import Any

import jax
import torch

_MIN_RUN_COUNT = 3
_MIN_TOTAL_SECONDS = 0.3


def measure_seconds(call: Callable[[], Any]) -> float:
    """Return the minimum time of several runs of `call`, after one warm-up run."""
    _wait_for_results(call())
    durations: list[float] = []
    deadline = time.perf_counter() + _MIN_TOTAL_SECONDS
    while len(durations) < _MIN_RUN_COUNT or time.perf_counter() < deadline:
        start_time = time.perf_counter()
        _wait_for_results(call())
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def _wait_for_results(results: Any) -> None:
    for leaf in jax.tree.leaves(jax.block_until_ready(results)):
        if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
            torch.cuda.synchronize(leaf.device)

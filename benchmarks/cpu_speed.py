"""Measure the `xla` target and its baselines on this CPU.

The implementations in a row run interleaved and must return the same result. Each reports its
minimum time.
"""

import functools
import itertools
import math
import multiprocessing
import os
import re
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from jax.experimental.pallas.ops.tpu.splash_attention import CausalMask
from torch import Tensor

from benchmarks.baselines import cpu_attention
from benchmarks.baselines.cpu_attention import HEAD_DIM
from benchmarks.common.tables import Table, create_table_parser, format_microseconds
from benchmarks.cpu.jagged_attention import KERNELS, Kernel, get_torch_implementations
from benchmarks.cpu.timing import (
    OURS_JAX,
    OURS_TORCH,
    PADDED_JAX,
    ROUNDS,
    TORCH_LOOP,
    TORCH_SDPA,
    Implementations,
    run_benchmark,
    to_jax,
)
from helion_pallas.examples import harness
from helion_pallas.examples.blocked_attention import flash_attention_block_masked

SEQUENCES, HEADS, BLOCKED_TOKENS = 64, 8, 4096
DENSE_JAX = "jax.nn.dot_product_attention"
JAGGED_IMPLEMENTATIONS = OURS_JAX, OURS_TORCH, TORCH_LOOP, TORCH_SDPA, PADDED_JAX
BLOCKED_IMPLEMENTATIONS = OURS_JAX, OURS_TORCH, TORCH_SDPA, DENSE_JAX
CALL_IMPLEMENTATIONS = "xla under jit", "xla without jit", OURS_TORCH, TORCH_LOOP
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2}

FORWARD_TABLE = Table("cpu-forward", ["Kernel", *(f"{x} (ms)" for x in JAGGED_IMPLEMENTATIONS)])
BFLOAT16_TABLE = Table("cpu-forward-bfloat16", FORWARD_TABLE.columns)
TRAINING_TABLE = Table("cpu-training", FORWARD_TABLE.columns)
BLOCKED_TABLE = Table("cpu-blocked", ["dtype", *(f"{x} (ms)" for x in BLOCKED_IMPLEMENTATIONS)])
CALL_TABLE = Table("cpu-tiny-batch", ["Kernel", *(f"{x} (µs)" for x in CALL_IMPLEMENTATIONS)])
MEMORY_TABLE = Table(
    "cpu-memory", ["Tokens", "Inputs and output (MiB)", "Peak (MiB)", "Peak per token (KiB)"]
)


def make_jagged_batch(sequence_count: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """Return `[q, k, v, offsets]` for `sequence_count` sequences of log-normal length."""
    lengths = np.random.default_rng(0).lognormal(np.log(200), 1.0, sequence_count).clip(1, 5000)
    offsets = harness.make_offsets(lengths)
    return [*make_random_qkv((int(offsets[-1]), HEADS, HEAD_DIM), dtype), offsets]


def make_random_qkv(shape: tuple[int, ...], dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).mul_(0.3).to(dtype) for _ in range(3)]


def build_forward_implementations(kernel: Kernel, batch: Sequence[Tensor]) -> Implementations:
    """Bind each implementation of the forward pass of `kernel` to `batch`."""
    arrays = to_jax(batch)
    implementations = {OURS_JAX: [functools.partial(jax.jit(kernel.function), *arrays)]}
    for name, functions in get_torch_implementations(kernel).items():
        implementations[name] = [functools.partial(function, *batch) for function in functions]
    if batch[0].dtype is torch.float32:
        max_len = int(batch[-1].diff().max())
        implementations[PADDED_JAX] = [
            functools.partial(
                cpu_attention.run_padded_jax, kernel.compute_weights, max_len, *arrays
            )
        ]
    return implementations


def build_training_implementations(kernel: Kernel, batch: Sequence[Tensor]) -> Implementations:
    """Bind each implementation of the forward and backward passes of `kernel` to `batch`."""
    inputs, offsets = batch[:3], batch[3]

    @jax.jit
    def run_jax(q: Any, k: Any, v: Any, offsets: Any) -> Any:
        out, vjp = jax.vjp(lambda q, k, v: kernel.function(q, k, v, offsets), q, k, v)
        return out, vjp(v)

    def run_torch(function: Callable[..., Tensor]) -> Any:
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = function(*leaves, offsets)
        return out.detach(), torch.autograd.grad(out, leaves, inputs[2])

    implementations = {OURS_JAX: [functools.partial(run_jax, *to_jax(batch))]}
    for name, functions in get_torch_implementations(kernel).items():
        implementations[name] = [functools.partial(run_torch, function) for function in functions]
    return implementations


def format_times(seconds: Mapping[str, float], names: Sequence[str]) -> list[str]:
    """Format the milliseconds of each of `names`, or an empty cell if it was not timed."""
    return [f"{seconds[name] * 1e3:.0f}" if name in seconds else "" for name in names]


def measure_jagged_times(
    build_implementations: Callable[[Kernel, Sequence[Tensor]], Implementations],
    dtype: torch.dtype = torch.float32,
) -> Iterator[list[str]]:
    """Yield a table row for each jagged kernel."""
    batch = make_jagged_batch(SEQUENCES, dtype)
    for name, kernel in KERNELS.items():
        seconds = run_benchmark(build_implementations(kernel, batch), TOLERANCES[dtype])
        yield [name, *format_times(seconds, JAGGED_IMPLEMENTATIONS)]


def measure_blocked_times() -> Iterator[list[str]]:
    """Yield a table row for causal blocked attention in each dtype."""
    mask = CausalMask((BLOCKED_TOKENS, BLOCKED_TOKENS))

    def run_ours(q: Any, k: Any, v: Any) -> Any:
        return flash_attention_block_masked(q, k, v, None, 512, 512, mask)

    @jax.jit
    def run_dense_attention(*qkv: Any) -> jax.Array:
        return jax.nn.dot_product_attention(*qkv, scale=1.0, is_causal=True).swapaxes(1, 2)

    for dtype, tolerance in TOLERANCES.items():
        tensors = make_random_qkv((1, HEADS, BLOCKED_TOKENS, HEAD_DIM), dtype)
        arrays = to_jax(tensors)
        sdpa: Callable[..., Tensor] = torch.nn.functional.scaled_dot_product_attention
        implementations = {
            OURS_JAX: [functools.partial(jax.jit(run_ours), *arrays)],
            OURS_TORCH: [functools.partial(run_ours, *tensors)],
            TORCH_SDPA: [functools.partial(sdpa, *tensors, is_causal=True, scale=1.0)],
            DENSE_JAX: [
                functools.partial(run_dense_attention, *(x.swapaxes(1, 2) for x in arrays))
            ],
        }
        seconds = run_benchmark(implementations, tolerance)
        yield [str(dtype).removeprefix("torch."), *format_times(seconds, BLOCKED_IMPLEMENTATIONS)]


def measure_call_overhead() -> Iterator[list[str]]:
    """Yield a table row for each jagged kernel on a tiny batch."""
    tensors = [*make_random_qkv((12, 2, 16), torch.float32), harness.make_offsets([5, 7])]
    arrays = to_jax(tensors)

    def measure_row(name: str, kernel: Kernel) -> list[str]:
        jitted = jax.jit(kernel.function)
        calls = [
            lambda: jitted(*arrays).block_until_ready(),
            lambda: kernel.function(*arrays).block_until_ready(),
            lambda: kernel.function(*tensors),
            lambda: cpu_attention.run_torch_loop(kernel.attend_torch, math.inf, *tensors),
        ]
        rounds = [
            [timeit.timeit(call, number=500) / 500 for call in calls] for _ in range(ROUNDS + 1)
        ]
        min_seconds = np.min(rounds[1:], axis=0)  # The first round is the warm-up.
        return [name, *map(format_microseconds, min_seconds)]

    yield from itertools.starmap(measure_row, KERNELS.items())


def get_peak_rss_bytes() -> int:
    match = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def measure_memory(sequence_count: int) -> tuple[int, int, int]:
    """Run every kernel on `sequence_count` sequences.

    Return the token count, the bytes of q, k, v and out, and the increase in peak RSS.
    """
    for kernel in KERNELS.values():
        kernel.function(*to_jax(make_jagged_batch(2))).block_until_ready()  # Loads the compilers.
    idle_bytes = get_peak_rss_bytes()
    arrays = to_jax(make_jagged_batch(sequence_count))
    for kernel in KERNELS.values():
        kernel.function(*arrays).block_until_ready()
    return len(arrays[0]), 4 * arrays[0].nbytes, get_peak_rss_bytes() - idle_bytes


def measure_memory_scaling() -> Iterator[list[str]]:
    """Yield a table row for each of three batch sizes, each measured in a new process."""
    for multiple in (1, 3, 10):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            tokens, tensor_bytes, peak_increase = pool.apply(measure_memory, [multiple * SEQUENCES])
        sizes = (f"{size / 2**20:.0f}" for size in (tensor_bytes, peak_increase))
        yield [str(tokens), *sizes, f"{peak_increase / tokens / 2**10:.1f}"]


def main() -> None:
    jagged_batch = (
        f"{SEQUENCES} sequences of log-normal length (median 200, sigma 1), {HEADS} heads of "
        f"dimension {HEAD_DIM}"
    )
    sections = [
        (CALL_TABLE, "Lengths 5 and 7, 2 heads of dimension 16", measure_call_overhead()),
        (
            FORWARD_TABLE,
            f"Forward, float32: {jagged_batch}",
            measure_jagged_times(build_forward_implementations),
        ),
        (
            BFLOAT16_TABLE,
            f"Forward, bfloat16: {jagged_batch}",
            measure_jagged_times(build_forward_implementations, torch.bfloat16),
        ),
        (
            TRAINING_TABLE,
            f"Forward and backward, float32: {jagged_batch}",
            measure_jagged_times(build_training_implementations),
        ),
        (BLOCKED_TABLE, f"Forward, causal, {BLOCKED_TOKENS:,} tokens", measure_blocked_times()),
        (MEMORY_TABLE, "Peak memory above an idle process", measure_memory_scaling()),
    ]
    table_names = [table.name for table, _, _ in sections]
    parser = create_table_parser(__doc__)
    parser.add_argument("--tables", nargs="+", choices=table_names, default=table_names)
    options = parser.parse_args()
    versions = f"jax {jax.__version__} and torch {torch.__version__}"
    print(f"Measured on {os.cpu_count()} cores, with {versions}.")
    for table, title, rows in sections:
        if table.name in options.tables:
            print(f"\n{title}.")
            table.report_rows(rows, options.csv_directory)


if __name__ == "__main__":
    main()

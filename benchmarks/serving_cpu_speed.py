"""Measure the serving kernels on `xla` against torch loops that gather pages and then attend.

The implementations in a row run interleaved and must return the same result. Each reports its
minimum time.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.common.markdown import print_table
from benchmarks.cpu import cases
from benchmarks.cpu.cases import Batch, Case, build_implementations
from benchmarks.cpu.timing import OURS_JAX, OURS_TORCH, TORCH_LOOP, run_benchmark

UNUSED_PAGES = 16_384

# Maps a row label to the function that builds its case, and the length of its prefill.
KERNELS: dict[str, tuple[Callable[[Batch], Case], int]] = {
    "Ragged paged attention": (cases.build_paged_attention_case, 0),
    "The same, with a prefill of 1,024": (cases.build_paged_attention_case, 1024),
    "Extend attention": (cases.build_extend_attention_case, 0),
    "Dense MLA": (cases.build_mla_case, 0),
    "Sparse MLA": (functools.partial(cases.build_mla_case, is_sparse=True), 0),
    "MQA logits": (cases.build_mqa_logits_case, 0),
}


def make_batch(dtype: str, unused_pages: int, prefill_len: int) -> Batch:
    """Return 64 decodes with KV lengths under 1,024, and a prefill if `prefill_len` is not 0."""
    q_lens = [1] * 64
    kv_lens = np.random.default_rng(0).integers(16, 1024, 64).tolist()
    if prefill_len:
        q_lens.append(prefill_len)
        kv_lens.append(prefill_len)
    return Batch(q_lens, kv_lens, getattr(torch, dtype), unused_pages=unused_pages)


def measure_row(name: str, dtype: str) -> list[str]:
    """Time `KERNELS[name]` on a cache with no unused pages, and on one with `UNUSED_PAGES`."""
    build_case, prefill_len = KERNELS[name]
    case = build_case(make_batch(dtype, 0, prefill_len))
    large_cache_case = build_case(make_batch(dtype, UNUSED_PAGES, prefill_len))
    implementations = build_implementations(case)
    for label, variants in build_implementations(large_cache_case).items():
        implementations[f"{label}, large cache"] = variants
    implementations[TORCH_LOOP] = [functools.partial(x, *case.arguments) for x in case.baselines]
    seconds = run_benchmark(implementations, tolerance=0.02)
    times, slowdowns = [], []
    for label in (OURS_JAX, OURS_TORCH):
        times.append(f"{seconds[label] * 1e3:.1f} ({seconds[TORCH_LOOP] / seconds[label]:.2f}x)")
        slowdowns.append(f"{seconds[f'{label}, large cache'] / seconds[label]:.2f}x")
    return [name, dtype, f"{seconds[TORCH_LOOP] * 1e3:.1f}", *times, ", ".join(slowdowns)]


def main() -> None:
    print("Measured milliseconds on this CPU, and in brackets the speed-up over the loop.")
    large_cache_column = f"Both, with {UNUSED_PAGES:,} unused pages"
    rows = itertools.starmap(measure_row, itertools.product(KERNELS, ("float32", "bfloat16")))
    print_table(["Kernel", "Type", TORCH_LOOP, OURS_JAX, OURS_TORCH, large_cache_column], rows)


if __name__ == "__main__":
    main()

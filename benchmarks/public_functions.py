"""Time every example function on this CPU, from JAX and from torch, against plain torch.

The sizes differ from those of the other benchmarks, which were used to choose the defaults. The
implementations in a row run interleaved and must return the same result. Each reports its minimum
time.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks.common.tables import Table, create_table_parser, reject_partial_csv
from benchmarks.cpu import cases, layer_cases, upstream_cases
from benchmarks.cpu.cases import Batch, Case
from benchmarks.cpu.timing import OURS_JAX, OURS_TORCH, TORCH_LOOP, Implementations, run_benchmark
from helion_pallas.examples import jagged_layer_norm, jagged_softmax, jagged_sum

FUNCTIONS: dict[str, Callable[[Batch], Case]] = {
    "jagged_sum": partial(cases.build_rowwise_case, jagged_sum),
    "jagged_softmax": partial(cases.build_rowwise_case, jagged_softmax),
    "jagged_layer_norm": partial(cases.build_rowwise_case, jagged_layer_norm),
    "jagged_dense_matmul": cases.build_dense_matmul_case,
    "sample_recovered_tokens": cases.build_recovered_tokens_case,
    "jagged_gdpa": partial(cases.build_jagged_attention_case, "GDPA, fast_gelu"),
    "flash_attn_varlen_func": partial(cases.build_jagged_attention_case, "varlen, causal"),
    "hstu_mha": partial(cases.build_jagged_attention_case, "HSTU"),
    "delta_hstu_mha": cases.build_delta_hstu_case,
    "flash_attention_block_masked": cases.build_blocked_attention_case,
    "ragged_paged_attention": cases.build_paged_attention_case,
    "extend_attention": cases.build_extend_attention_case,
    "forward_prefill": cases.build_paged_extend_case,
    "forward_decode": partial(cases.build_paged_extend_case, is_decode=True),
    "flash_mla_with_kvcache, dense": cases.build_mla_case,
    "flash_mla_with_kvcache, sparse": partial(cases.build_mla_case, is_sparse=True),
    "bf16_paged_mqa_logits": cases.build_mqa_logits_case,
    "fp8_paged_mqa_logits": partial(cases.build_mqa_logits_case, is_fp8=True),
    "fp8_fp4_paged_mqa_logits, fp8": upstream_cases.build_fp8_pair_logits_case,
    "flash_attn_func": upstream_cases.build_flash_attention_case,
    "flash_attn_with_kvcache": upstream_cases.build_kv_cache_case,
    "top_k_per_row_decode": cases.build_top_k_case,
    "physical_slots": cases.build_physical_slots_case,
    "gmm": layer_cases.build_gmm_case,
    "chunk_gated_delta_rule": layer_cases.build_delta_rule_case,
    "block_sparse_attention": layer_cases.build_block_sparse_case,
    "embedding_bag": layer_cases.build_embedding_bag_case,
    "jagged_to_padded": layer_cases.build_to_padded_case,
    "padded_to_jagged": layer_cases.build_to_jagged_case,
}
_BATCH_COLUMNS = "plain torch (ms)", "JAX (ms)", "JAX speed-up", "torch (ms)", "torch speed-up"
TABLE = Table(
    "cpu-functions",
    ["Function", *(f"{size}: {x}" for size in ("Small", "Large") for x in _BATCH_COLUMNS)],
)


def make_small_batch() -> Batch:
    heads: Any = {"heads": 6, "kv_heads": 2, "mla_heads": 6, "indexer_heads": 6}
    return Batch([1, 2, 11], [19, 5, 42], head_dim=48, page_size=12, top_k=10, **heads)


def make_large_batch() -> Batch:
    """Return 35 decodes, one chunked prefill and one full prefill."""
    lengths = np.random.default_rng(7).lognormal(np.log(330), 0.8, 35).clip(20, 1900).astype(int)
    heads: Any = {"heads": 18, "kv_heads": 6, "mla_heads": 20, "indexer_heads": 40}
    q_lens = [*[1] * 35, 90, 700]
    return Batch(
        q_lens, [*lengths.tolist(), 1150, 700], head_dim=96, page_size=24, top_k=300, **heads
    )


def compile_implementations(case: Case) -> Implementations:
    """Warm up our implementations of `case`, and return them with its baselines.

    The JAX call is not under `jax.jit`, so both frameworks' times include argument validation.
    """
    ours = cases.build_implementations(case, jit=False)
    for (run,) in ours.values():
        jax.block_until_ready(run())
    return ours | {TORCH_LOOP: [partial(baseline, *case.arguments) for baseline in case.baselines]}


def measure_row(
    name: str, batch_factories: Sequence[Callable[[], Batch]] = (make_small_batch, make_large_batch)
) -> list[str]:
    """Time `FUNCTIONS[name]` on each batch, and return the cells of its table row."""
    with ThreadPoolExecutor() as pool:  # Compilation dominates the run time.
        batch_cases = [FUNCTIONS[name](make_batch()) for make_batch in batch_factories]
        implementations_per_batch = list(pool.map(compile_implementations, batch_cases))
    cells = [name]
    for implementations in implementations_per_batch:
        seconds = run_benchmark(implementations, tolerance=1e-4, rounds=3)
        cells.append(f"{seconds[TORCH_LOOP] * 1e3:.3g}")
        for caller in (OURS_JAX, OURS_TORCH):
            speedup = seconds[TORCH_LOOP] / seconds[caller]
            cells += [f"{seconds[caller] * 1e3:.3g}", f"{speedup:.2f}"]
    return cells


def main(argv: Sequence[str] | None = None) -> None:
    parser = create_table_parser(__doc__)
    parser.add_argument(
        "only", nargs="?", default="", help="time only the functions whose name contains this"
    )
    options = parser.parse_args(argv)
    names = [name for name in FUNCTIONS if options.only in name]
    if not names:
        parser.error(f"no function has {options.only!r} in its name")
    if options.only:
        reject_partial_csv(parser, options.csv_directory)
    print(f"Measured on {os.process_cpu_count()} CPU cores. Speed-ups are over plain torch.")
    TABLE.report_rows(map(measure_row, names), options.csv_directory)


if __name__ == "__main__":
    main()

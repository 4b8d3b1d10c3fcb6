"""Tokamax's multi-head latent attention for decodes, dense and sparse."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.baselines.baseline import Call, make_doubling_range
from benchmarks.baselines.serving.baseline import ServingBaseline
from benchmarks.baselines.tokamax_import import import_tokamax_module
from benchmarks.inputs.serving_mixes import (
    DECODE_MIXES,
    MIXES,
    Mix,
    compute_offsets,
    make_abstract_array,
)
from helion_pallas.chips import LANES, Chip, round_up

HEADS, LATENT_DIM, ROTARY_DIM = 128, 512, 64
# The dense kernel's cache has tokens on the lane axis, so this is its minimum page size.
PAGE_SIZE = LANES


class DenseMla(ServingBaseline):
    """Dense MLA decode, including the cache update. The cache pads the rotary dimension to 128."""

    cases = DECODE_MIXES

    def build_call(self, case: str, chip: Chip, **setting: Any) -> Call:
        wrapper, kernel, configs = (
            import_tokamax_module(f"experimental.mla.kernel.{name}")
            for name in ("mla_wrapper", "kernel", "configs")
        )
        mix, decode = MIXES[case], configs.MlaCase.DECODE
        page_count, table = mix.make_page_table(PAGE_SIZE)
        token_count, padded_rotary = len(table), round_up(ROTARY_DIM, LANES)
        keys = setting["pages"] * PAGE_SIZE
        blocks = configs.BlockSizes(
            bq_sz=1,
            bq_c_sz=1,
            bkv_sz=keys,
            batch_size=setting["batch"],
            n_buffer=setting["buffers"],
        )

        # Tokamax's public function would add two kernels, to transpose the queries and the result.
        def run_attention(
            offsets: Any, lengths: Any, table: Any, request_distribution: Any, *arrays: Any
        ) -> Any:
            passes = wrapper.mode_configs(
                make_abstract_array(HEADS, token_count, LATENT_DIM),
                make_abstract_array(token_count, HEADS, ROTARY_DIM),
                arrays[-1],
                lengths,
                table,
                sm_scale=(LATENT_DIM + ROTARY_DIM) ** -0.5,
                decode_block_sizes=blocks,
                modes=(decode,),
            )
            schedule = wrapper.build_schedules(
                offsets, lengths, table, request_distribution, passes
            )[decode]
            return kernel._mla_ragged_paged_attention_kernel(
                offsets, lengths, schedule, *arrays, cfgs=passes[decode]
            )

        queries = (
            make_abstract_array(token_count, HEADS, dim) for dim in (LATENT_DIM, padded_rotary)
        )
        new_kv = (
            make_abstract_array(dim, round_up(token_count, LANES))
            for dim in (LATENT_DIM, padded_rotary)
        )
        cache = make_abstract_array(page_count, LATENT_DIM + padded_rotary, PAGE_SIZE)
        tables = compute_offsets(mix.q_lens), mix.kv_lens, table.ravel(), mix.get_distribution()
        return Call(run_attention, (*tables, *queries, *new_kv, cache))

    def get_default_setting(self, case: str, chip: Chip) -> dict[str, Any]:
        return {"pages": 2048 // PAGE_SIZE, "batch": 4, "buffers": 2}

    def get_search_space(self, case: str) -> Mapping[str, Sequence[Any]]:
        return {
            "pages": (1, 2, 4, 6, 8, 12, 16, 24, 32, 64),
            "batch": (1, 2, 4, 8, 16),
            "buffers": (2, 3, 4),
        }


class SparseMla(ServingBaseline):
    """Sparse MLA for chips without a SparseCore. Tokamax does not select it on v6e or 7x.

    Its cache has DeepSeek V4's format: 448 float8 and 64 bfloat16 values per token, used as both
    key and value. It also merges the partial result of a sliding window.
    """

    cases = ("top 2,048 of 32k",)

    def build_call(self, case: str, chip: Chip, **setting: Any) -> Call:
        kernel = import_tokamax_module("sparse_mla.pallas_mosaic_tpu_tc_kernel")
        token_count, kv_len, top_k, page_size = 64, 32_768, 2048, 64
        mix = Mix(np.ones(token_count, np.int32), np.full(token_count, kv_len, np.int32))
        page_count, table = mix.make_page_table(page_size)
        rng = np.random.default_rng(0)
        positions = np.array([rng.permutation(kv_len)[:top_k] for _ in table], np.int32)
        function = functools.partial(
            kernel.sparse_ragged_paged_attention,
            sm_scale=LATENT_DIM**-0.5,
            attention_kernel_batch_size=setting["batch"],
        )
        q = make_abstract_array(token_count, HEADS, LATENT_DIM)
        statistic = make_abstract_array(token_count, HEADS, dtype=jnp.float32)
        caches = (
            make_abstract_array(page_count, rows, LANES, dtype=jnp.int32)
            for rows in (page_size, page_size // 4)
        )
        tables = positions, table.ravel(), compute_offsets(mix.q_lens), mix.get_distribution()
        sinks, window = make_abstract_array(HEADS, dtype=jnp.float32), (q, statistic, statistic)
        return Call(function, (q, *caches, *tables, sinks, *window))

    def get_default_setting(self, case: str, chip: Chip) -> dict[str, Any]:
        return {"batch": 16}

    def get_search_space(self, case: str) -> Mapping[str, Sequence[Any]]:
        return {"batch": make_doubling_range(1, 16)}

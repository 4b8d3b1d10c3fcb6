"""JAX's and tokamax's kernels for causal ragged paged attention."""

import functools
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import (
    ragged_paged_attention,
    tuned_block_sizes,
)

from benchmarks.baselines.baseline import Call, make_doubling_range
from benchmarks.baselines.serving.baseline import ServingBaseline
from benchmarks.baselines.tokamax_import import import_tokamax_module
from benchmarks.inputs.serving_mixes import (
    MIXES,
    Mix,
    compute_offsets,
    make_abstract_array,
)
from helion_pallas.chips import Chip

Q_HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 128
_SCALE = HEAD_DIM**-0.5
_FP8_SUFFIX = ", fp8"
_CASES = (*MIXES, f"short decodes{_FP8_SUFFIX}", f"long decodes{_FP8_SUFFIX}")
_PAGES_PER_BLOCK = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


def _parse_case(case: str) -> tuple[Mix, Any]:
    """Return the batch and the cache dtype that the name `case` denotes."""
    dtype = jnp.float8_e4m3fn if case.endswith(_FP8_SUFFIX) else jnp.bfloat16
    return MIXES[case.removesuffix(_FP8_SUFFIX)], jnp.dtype(dtype)


class JaxRpa(ServingBaseline):
    """JAX's kernel. It does not update the cache, which must already hold the new tokens."""

    cases = _CASES

    def build_call(self, case: str, chip: Chip, **setting: Any) -> Call:
        mix, dtype = _parse_case(case)
        page_count, table = mix.make_page_table(PAGE_SIZE)
        function = functools.partial(
            ragged_paged_attention,
            sm_scale=_SCALE,
            num_kv_pages_per_block=setting["pages"],
            num_queries_per_block=setting["queries"],
            vmem_limit_bytes=chip.info.vmem_capacity_bytes,
        )
        q = make_abstract_array(int(mix.q_lens.sum()), Q_HEADS, HEAD_DIM)
        cache = make_abstract_array(page_count, PAGE_SIZE, 2 * KV_HEADS, HEAD_DIM, dtype=dtype)
        sequences = np.array([len(table)], np.int32)
        return Call(
            function, (q, cache, mix.kv_lens, table, compute_offsets(mix.q_lens), sequences)
        )

    def get_default_setting(self, case: str, chip: Chip) -> dict[str, Any]:
        mix, dtype = _parse_case(case)
        token_count = int(mix.q_lens.sum())
        pages_per_sequence = mix.make_page_table(PAGE_SIZE)[1].shape[1]
        key = (
            jnp.bfloat16,
            dtype,
            Q_HEADS,
            KV_HEADS,
            HEAD_DIM,
            PAGE_SIZE,
            token_count,
            pages_per_sequence,
        )
        # JAX has no tuned sizes for 7x, and its fallback of 128 pages overflows VMEM.
        tuned = tuned_block_sizes.TUNED_BLOCK_SIZES["TPU v6"]
        page_count, queries = tuned.get(tuned_block_sizes.simplify_key(key), (8, 32))
        return {"pages": min(page_count, pages_per_sequence), "queries": queries}

    def get_search_space(self, case: str) -> Mapping[str, Sequence[Any]]:
        return {"pages": _PAGES_PER_BLOCK, "queries": make_doubling_range(1, 512)}


class BatchedRpa(ServingBaseline):
    """Tokamax's kernel, including the cache update. Decodes and prefills run in separate passes."""

    cases = _CASES

    def build_call(self, case: str, chip: Chip, **setting: Any) -> Call:
        wrapper, configs = _import_batched_rpa("wrapper"), _import_batched_rpa("configs")
        mix, dtype = _parse_case(case)
        page_count, table = mix.make_page_table(PAGE_SIZE)
        layout = _get_kv_layout(setting["tokens_along_lanes"])
        decode = configs.BlockSizes(1, 1, setting["pages"] * PAGE_SIZE, setting["batch"])
        prefill = None
        if "prefill_queries" in setting:
            queries, keys = setting["prefill_queries"], setting["prefill_pages"] * PAGE_SIZE
            chunk = queries // setting["prefill_chunks"]
            prefill = configs.BlockSizes(queries, chunk, keys, setting["prefill_batch"])
        token_count = int(mix.q_lens.sum())
        q = make_abstract_array(token_count, Q_HEADS, HEAD_DIM)
        k = make_abstract_array(token_count, KV_HEADS, HEAD_DIM, dtype=dtype)
        prepare = functools.partial(
            wrapper.prepare_inputs, q_dtype=q.dtype, kv_dtype=dtype, kv_layout=layout
        )
        with chip.as_default():
            prepared = jax.eval_shape(prepare, q, k, k)[:2]
        cache = wrapper.get_kv_cache_shape(
            page_count, PAGE_SIZE, KV_HEADS, HEAD_DIM, dtype, layout, chip.version
        )

        def run_attention(prepared: Any, *arrays: Any) -> Any:
            return wrapper.ragged_paged_attention(
                *arrays,
                sm_scale=_SCALE,
                decode_block_sizes=decode,
                prefill_block_sizes=prefill,
                decode_only=prefill is None,
                kv_layout=layout,
                prepared_inputs=prepared,
                return_raw_output=True,
            )

        lengths = mix.kv_lens, table.ravel(), compute_offsets(mix.q_lens), mix.get_distribution()
        return Call(
            run_attention, (prepared, q, k, k, make_abstract_array(*cache, dtype=dtype), *lengths)
        )

    def get_default_setting(self, case: str, chip: Chip) -> dict[str, Any]:
        configs, tuning = _import_batched_rpa("configs"), _import_batched_rpa("tuning")
        mix, dtype = _parse_case(case)
        entries = mix.make_page_table(PAGE_SIZE)[1].size
        bfloat16 = jnp.dtype(jnp.bfloat16)
        model = configs.ModelConfigs(Q_HEADS, KV_HEADS, HEAD_DIM, mask_value=0.0)
        serving = configs.ServingConfigs(
            len(mix.q_lens), PAGE_SIZE, int(mix.q_lens.sum()), entries, bfloat16, dtype, bfloat16
        )
        with chip.as_default():
            limit = chip.info.vmem_capacity_bytes
            decode, prefill = tuning.calculate_block_sizes(model, serving, limit)
        setting = {
            "tokens_along_lanes": False,
            "pages": decode.bkv_sz // PAGE_SIZE,
            "batch": decode.batch_size,
        }
        if mix.q_lens.max() > 1:
            setting |= {
                "prefill_pages": prefill.bkv_sz // PAGE_SIZE,
                "prefill_batch": prefill.batch_size,
                "prefill_queries": prefill.bq_sz,
                "prefill_chunks": prefill.bq_sz // prefill.bq_c_sz,
            }
        return setting

    def get_search_space(self, case: str) -> Mapping[str, Sequence[Any]]:
        batches = (1, 2, 3, 4, 6, 8, 12, 16)
        choices = {"pages": _PAGES_PER_BLOCK, "batch": batches, "tokens_along_lanes": (False, True)}
        if _parse_case(case)[0].q_lens.max() == 1:
            return choices
        return choices | {
            "prefill_pages": make_doubling_range(1, 16),
            "prefill_batch": batches,
            "prefill_queries": make_doubling_range(32, 1024),
            "prefill_chunks": make_doubling_range(1, 32),
        }


def _import_batched_rpa(name: str) -> ModuleType:
    return import_tokamax_module(f"batched_rpa.kernel.{name}")


def _get_kv_layout(tokens_along_lanes: bool) -> Any:
    layouts = _import_batched_rpa("configs").KVLayout
    return layouts.SEQ_ALONG_LANE if tokens_along_lanes else layouts.HEAD_ALONG_SUBLANE

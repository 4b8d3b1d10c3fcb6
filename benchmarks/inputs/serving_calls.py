"""Abstract calls of the serving kernels at production sizes, with their minimum bytes and FLOPs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.inputs.serving_mixes import Mix, compute_offsets, make_abstract_array
from helion_pallas.examples import extend_attention, mla_decode, mqa_logits
from helion_pallas.examples import ragged_paged_attention as rpa
from helion_pallas.examples.harness import CostEstimate

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
MLA_HEADS, MLA_HEAD_DIM, MLA_VALUE_DIM, INDEXER_HEADS = 128, 576, 512, 64
SPARSE_QUERIES, TOP_K, SPARSE_KV_LEN = 64, 2048, 32_768
FP8 = "float8_e4m3fn"
FP8_TOKEN_SHAPES = (656,), (1, 656), (4, 164), (768,), (4, 256)


class Call(NamedTuple):
    function: Callable[..., Any]
    """Takes `*arguments`, and the keywords `target` and `config`."""
    arguments: tuple[Any, ...]
    min_cost: CostEstimate


def _compute_attention_cost(mix: Mix, dtype: str, updates_cache: bool) -> CostEstimate:
    """Return the compulsory bytes and useful FLOPs of causal attention on a cache of `dtype`."""
    q_lens, kv_lens = (x.astype(np.int64) for x in mix)
    new_tokens = int(q_lens.sum())
    cache_tokens = int(kv_lens.sum()) + (new_tokens if updates_cache else 0)
    cache_bytes = cache_tokens * 2 * KV_HEADS * HEAD_DIM * jnp.dtype(dtype).itemsize
    q_and_out_bytes = 4 * new_tokens * HEADS * HEAD_DIM
    pair_count = int((q_lens * (2 * kv_lens - q_lens + 1) // 2).sum())
    return CostEstimate(cache_bytes + q_and_out_bytes, 4 * pair_count * HEADS * HEAD_DIM)


def build_paged_attention(mix: Mix, dtype: str = "bfloat16", page_size: int = 128) -> Call:
    """Return a call of `ragged_paged_attention` on `mix`, with a KV cache of `dtype`."""
    page_count, table = mix.make_page_table(page_size)
    token_count = int(mix.q_lens.sum())
    new_kv = make_abstract_array(token_count, KV_HEADS, HEAD_DIM, dtype=dtype)
    cache = make_abstract_array(
        *rpa.get_kv_cache_shape(page_count, page_size, KV_HEADS, HEAD_DIM, dtype), dtype=dtype
    )
    tables = mix.kv_lens, table.ravel(), compute_offsets(mix.q_lens), mix.get_distribution()
    q = make_abstract_array(
        token_count, HEADS, HEAD_DIM, dtype="bfloat16" if dtype == FP8 else dtype
    )
    arguments = q, new_kv, new_kv, cache, *tables
    return Call(
        rpa.ragged_paged_attention,
        arguments,
        _compute_attention_cost(mix, dtype, updates_cache=True),
    )


def build_extend_attention(mix: Mix, page_size: int = 128) -> Call:
    """Return a call of `extend_attention` on `mix`, with one slot index per cached token."""
    page_count, table = mix.make_page_table(page_size)
    token_count = int(mix.q_lens.sum())
    prefix_lens = mix.kv_lens - mix.q_lens
    slots = table[:, :, None] * page_size + np.arange(page_size, dtype=np.int32)
    slots = slots.reshape(len(table), -1)
    indices = slots[np.arange(slots.shape[1]) < prefix_lens[:, None]]
    new_kv, buffer = (
        make_abstract_array(rows, KV_HEADS, HEAD_DIM)
        for rows in (token_count, page_count * page_size)
    )
    tables = compute_offsets(mix.q_lens), compute_offsets(prefix_lens), indices, indices
    arguments = (
        make_abstract_array(token_count, HEADS, HEAD_DIM),
        new_kv,
        new_kv,
        buffer,
        buffer,
        *tables,
    )
    byte_count, flops = _compute_attention_cost(mix, "bfloat16", updates_cache=False)
    return Call(
        extend_attention.extend_attention,
        arguments,
        CostEstimate(byte_count + 2 * indices.nbytes, flops),
    )


def _compute_mla_cost(query_count: int, key_count: int, token_bytes: int) -> CostEstimate:
    """Return the compulsory bytes and useful FLOPs of MLA that reads `key_count` cached tokens."""
    total_dim = MLA_HEAD_DIM + MLA_VALUE_DIM
    byte_count = query_count * MLA_HEADS * (2 * total_dim + 4) + key_count * token_bytes
    return CostEstimate(byte_count, 2 * key_count * MLA_HEADS * total_dim)


def _make_mla_cache(
    page_count: int, page_size: int, token_shape: tuple[int, ...]
) -> tuple[jax.ShapeDtypeStruct, bool, int]:
    """Return the abstract cache, whether `token_shape` denotes fp8, and the bytes per token."""
    is_fp8 = token_shape in FP8_TOKEN_SHAPES
    cache = make_abstract_array(
        page_count, page_size, *token_shape, dtype="uint8" if is_fp8 else "bfloat16"
    )
    return cache, is_fp8, mla_decode.TOKEN_BYTES if is_fp8 else 2 * MLA_HEAD_DIM


def build_dense_mla(mix: Mix, token_shape: tuple[int, ...], page_size: int = 64) -> Call:
    """Return a dense MLA decode on `mix`, with a `[pages, page_size, *token_shape]` cache."""
    page_count, table = mix.make_page_table(page_size)
    cache, is_fp8, token_bytes = _make_mla_cache(page_count, page_size, token_shape)
    arguments = (
        make_abstract_array(len(table), 1, MLA_HEADS, MLA_HEAD_DIM),
        cache,
        table,
        mix.kv_lens,
        MLA_VALUE_DIM,
    )
    min_cost = _compute_mla_cost(len(table), int(mix.kv_lens.sum()), token_bytes)
    return Call(
        partial(mla_decode.flash_mla_with_kvcache, is_fp8_kvcache=is_fp8), arguments, min_cost
    )


def build_sparse_mla(token_shape: tuple[int, ...]) -> Call:
    """Return a sparse MLA decode in which each query selects `TOP_K` of `SPARSE_KV_LEN` tokens."""
    cache, is_fp8, token_bytes = _make_mla_cache(16_384, 64, token_shape)
    positions = np.tile(np.arange(SPARSE_KV_LEN, dtype=np.int32), (SPARSE_QUERIES, 1))
    indices = np.random.default_rng(0).permuted(positions, axis=1)[:, None, :TOP_K]

    def run_attention(q: Any, cache: Any, indices: Any, **options: Any) -> Any:
        return mla_decode.flash_mla_with_kvcache(
            q, cache, None, None, MLA_VALUE_DIM, is_fp8_kvcache=is_fp8, indices=indices, **options
        )

    arguments = make_abstract_array(SPARSE_QUERIES, 1, MLA_HEADS, MLA_HEAD_DIM), cache, indices
    return Call(
        run_attention, arguments, _compute_mla_cost(SPARSE_QUERIES, indices.size, token_bytes + 4)
    )


def build_mqa_logits(mix: Mix, dtype: str, is_native: bool, page_size: int = 64) -> Call:
    """Return a call of paged MQA logits on `mix`, with keys of `dtype`.

    With `is_native` the cache has the TPU layout: no unit head axis, and fp8 scales in a separate
    array. Otherwise it has DeepGEMM's layout.
    """
    page_count, table = mix.make_page_table(page_size)
    batch_size, key_count = len(table), int(mix.kv_lens.sum())
    max_kv_len = table.shape[1] * page_size
    token_shape = (HEAD_DIM,) if is_native else (1, HEAD_DIM)
    cache: Any = make_abstract_array(page_count, page_size, *token_shape, dtype=dtype)
    function: Any = mqa_logits.bf16_paged_mqa_logits
    scale_bytes = 0
    if dtype == FP8:
        function = mqa_logits.fp8_paged_mqa_logits
        scale_bytes = 4
        if is_native:
            cache = cache, make_abstract_array(page_count, 1, page_size, dtype="float32")
        else:
            cache = make_abstract_array(
                page_count, page_size, 1, HEAD_DIM + scale_bytes, dtype="uint8"
            )
    q = make_abstract_array(batch_size, 1, INDEXER_HEADS, HEAD_DIM, dtype=dtype)
    weights_shape = (1, INDEXER_HEADS) if is_native else (INDEXER_HEADS,)
    weights = make_abstract_array(batch_size, *weights_shape, dtype="float32")
    head_bytes = jnp.dtype(dtype).itemsize * HEAD_DIM
    byte_count = key_count * (head_bytes + scale_bytes)
    byte_count += batch_size * (INDEXER_HEADS * (head_bytes + 4) + 4 * max_kv_len)
    min_cost = CostEstimate(byte_count, 2 * key_count * INDEXER_HEADS * HEAD_DIM)
    return Call(function, (q, cache, weights, mix.kv_lens, table, None, max_kv_len), min_cost)

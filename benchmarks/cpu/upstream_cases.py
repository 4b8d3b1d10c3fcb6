"""CPU benchmark cases of FlashAttention's batched functions, and of DeepGEMM's entry point."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cpu import cases
from benchmarks.cpu.cases import Batch, Case
from helion_pallas.examples.flash_attention import flash_attn_func, flash_attn_with_kvcache
from helion_pallas.examples.microscaled_logits import fp8_fp4_paged_mqa_logits


def build_flash_attention_case(batch: Batch) -> Case:
    def run_baseline(*qkv: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2)

    arguments = batch.make_qkv(2, max(batch.kv_lens))
    return Case(partial(flash_attn_func, causal=True), [run_baseline], arguments)


def build_kv_cache_case(batch: Batch) -> Case:
    """Build a decode of one token for each sequence, over a paged cache."""

    def run_ours(q: Any, k_cache: Any, v_cache: Any, kv_lens: Any, table: Any) -> Any:
        return flash_attn_with_kvcache(
            q, k_cache, v_cache, cache_seqlens=kv_lens, block_table=table
        )

    def run_baseline(attend: Any, q: Tensor, *arguments: Tensor) -> Tensor:
        *caches, _, table = arguments
        outputs = []
        for b, length in enumerate(batch.kv_lens):
            keys, values = (cases.gather_tokens(x, table[b], length) for x in caches)
            outputs.append(attend(q[b], keys, values, batch.head_dim**-0.5))
        return torch.stack(outputs)

    q = batch.make_random(batch.sequence_count, 1, batch.heads, batch.head_dim)
    caches = (batch.make_cache(batch.page_size, batch.kv_heads, batch.head_dim) for _ in range(2))
    arguments = [q, *caches, batch.kv_lens_tensor, batch.table]
    return Case(run_ours, cases.bind_attention_variants(run_baseline), arguments)


def build_fp8_pair_logits_case(batch: Batch) -> Case:
    def run_ours(q: Any, *arguments: Any) -> Any:
        cache, weights, kv_lens, table = arguments
        return fp8_fp4_paged_mqa_logits(
            (q, None), cache, weights, kv_lens, table, None, batch.max_kv_len
        )

    return cases.build_mqa_logits_case(batch, is_fp8=True)._replace(function=run_ours)

"""A small call of each example's public function on CPU tensors, for any batch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jax.experimental.pallas.ops.tpu.splash_attention import CausalMask
from torch import Tensor

from helion_pallas.examples import (
    blocked_attention,
    extend_attention,
    flash_attention,
    hstu_attention,
    jagged_dense_matmul,
    jagged_gdpa,
    jagged_layer_norm,
    jagged_softmax,
    jagged_sum,
    mla_decode,
    mqa_logits,
    ragged_paged_attention,
    recovered_tokens,
    varlen_attention,
)

_PAGE_COUNT, _PAGE_SIZE, _HEAD_COUNT, _HEAD_DIM = 4, 16, 2, 128
_MLA_HEAD_DIM, _MLA_LATENT_DIM = 576, 512

type Call = functools.partial[Any]
"""A call that lacks only its `target`."""


class Batch(NamedTuple):
    sequence_count: int
    token_count: int
    table_width: int

    def make_offsets(self) -> Tensor:
        return torch.linspace(0, self.token_count, self.sequence_count + 1).int()

    def make_lengths(self) -> Tensor:
        return self.make_offsets().diff()

    def make_page_table(self) -> Tensor:
        return torch.zeros(self.sequence_count, self.table_width, dtype=torch.int32)

    def make_heads(self, count: int) -> list[Tensor]:
        return [torch.ones(self.token_count, _HEAD_COUNT, _HEAD_DIM) for _ in range(count)]


def _build_gdpa(batch: Batch) -> Call:
    offsets = batch.make_offsets()
    return functools.partial(jagged_gdpa.jagged_gdpa, *batch.make_heads(3), offsets, offsets)


def _build_varlen(batch: Batch) -> Call:
    arguments = *batch.make_heads(3), batch.make_offsets(), batch.make_offsets()
    return functools.partial(varlen_attention.flash_attn_varlen_func, *arguments, causal=True)


def _build_dense_attention(batch: Batch) -> Call:
    q, k, v = (torch.ones(batch.sequence_count, 4, _HEAD_COUNT, _HEAD_DIM) for _ in range(3))
    return functools.partial(flash_attention.flash_attn_func, q, k, v, causal=True)


def _build_kvcache(batch: Batch) -> Call:
    q = torch.ones(batch.sequence_count, 1, _HEAD_COUNT, _HEAD_DIM)
    caches = (torch.ones(_PAGE_COUNT, _PAGE_SIZE, _HEAD_COUNT, _HEAD_DIM) for _ in range(2))
    tables = {"cache_seqlens": batch.make_lengths(), "block_table": batch.make_page_table()}
    return functools.partial(flash_attention.flash_attn_with_kvcache, q, *caches, **tables)


def _build_hstu(batch: Batch) -> Call:
    arguments = *batch.make_heads(3), batch.make_offsets()
    return functools.partial(hstu_attention.hstu_mha, 512, 0.5, *arguments)


def _build_delta_hstu(batch: Batch) -> Call:
    q = torch.ones(batch.sequence_count, _HEAD_COUNT, _HEAD_DIM)
    arguments = q, *batch.make_heads(2), batch.make_offsets()
    return functools.partial(hstu_attention.delta_hstu_mha, 512, 0.5, *arguments)


def _build_blocked(batch: Batch) -> Call:
    q, k, v = (torch.ones(batch.sequence_count, _HEAD_COUNT, 4, _HEAD_DIM) for _ in range(3))
    function = blocked_attention.flash_attention_block_masked
    return functools.partial(function, q, k, v, None, 4, 4, CausalMask((4, 4)))


def _build_paged(batch: Batch) -> Call:
    cache_shape = ragged_paged_attention.get_kv_cache_shape(
        _PAGE_COUNT, _PAGE_SIZE, _HEAD_COUNT, _HEAD_DIM, torch.float32
    )
    distribution = torch.tensor([0, 0, batch.sequence_count], dtype=torch.int32)
    tables = batch.make_lengths(), batch.make_page_table().flatten(), batch.make_offsets()
    arguments = *batch.make_heads(3), torch.ones(cache_shape), *tables, distribution
    return functools.partial(ragged_paged_attention.ragged_paged_attention, *arguments)


def _build_extend(batch: Batch) -> Call:
    buffers = [torch.ones(_PAGE_COUNT * _PAGE_SIZE, _HEAD_COUNT, _HEAD_DIM) for _ in range(2)]
    offsets = batch.make_offsets(), batch.make_offsets()
    slots = torch.zeros(batch.token_count, dtype=torch.int32)
    arguments = *batch.make_heads(3), *buffers, *offsets, slots, slots
    return functools.partial(extend_attention.extend_attention, *arguments)


def _build_slab(batch: Batch) -> Call:
    def decode_token(target: str, **arguments: Any) -> Any:
        return layers[target].forward_decode(**arguments)

    layers = {
        target: extend_attention.PagedExtendAttention(
            transformer_block_count=2,
            transformer_block_index=1,
            attn_head_count=_HEAD_COUNT,
            attn_head_dim=_HEAD_DIM,
            target=target,
        )
        for target in ("triton", "xla")
    }
    q, k, v = (torch.ones(batch.sequence_count, 1, _HEAD_COUNT, _HEAD_DIM) for _ in range(3))
    return functools.partial(
        decode_token,
        q=q,
        k=k,
        v=v,
        cache_state=[torch.ones(layers["xla"].slab_shape(_PAGE_COUNT))],
        seq_block_ids=batch.make_page_table(),
        start_positions=batch.make_lengths(),
    )


def _build_mla(is_sparse: bool, batch: Batch) -> Call:
    q = torch.ones(batch.sequence_count, 1, _HEAD_COUNT, _MLA_HEAD_DIM)
    cache = torch.ones(_PAGE_COUNT, _PAGE_SIZE, 1, _MLA_HEAD_DIM)
    decode = functools.partial(mla_decode.flash_mla_with_kvcache, q, cache)
    if is_sparse:
        indices = torch.zeros(batch.sequence_count, 1, 16, dtype=torch.int32)
        return functools.partial(decode, None, None, _MLA_LATENT_DIM, indices=indices)
    return functools.partial(decode, batch.make_page_table(), batch.make_lengths(), _MLA_LATENT_DIM)


def _build_logits(is_fp8: bool, batch: Batch) -> Call:
    q = torch.ones(batch.sequence_count, 1, _HEAD_COUNT, _HEAD_DIM)
    cache = torch.ones(_PAGE_COUNT, 2 * _PAGE_SIZE, 1, _HEAD_DIM)
    function: Callable[..., Any] = mqa_logits.bf16_paged_mqa_logits
    if is_fp8:
        function = mqa_logits.fp8_paged_mqa_logits
        q, cache = q.to(torch.float8_e4m3fn), mqa_logits.quantize_cache(cache)
    weights = torch.ones(batch.sequence_count, _HEAD_COUNT)
    tables = batch.make_lengths(), batch.make_page_table()
    return functools.partial(function, q, cache, weights, *tables, None, 64)


def _build_rows(function: Callable[..., Any], batch: Batch) -> Call:
    x = torch.ones(batch.token_count, _HEAD_DIM)
    return functools.partial(function, x, batch.make_offsets())


def _build_matmul(batch: Batch) -> Call:
    weights = torch.ones(batch.sequence_count, _HEAD_DIM, 16)
    return functools.partial(_build_rows(jagged_dense_matmul.jagged_dense_matmul, batch), weights)


def _build_recovered(batch: Batch) -> Call:
    probs, noise = (torch.ones(n, 128) for n in (batch.token_count, batch.sequence_count))
    ids = torch.zeros(batch.token_count, dtype=torch.int32)
    function = recovered_tokens.sample_recovered_tokens
    return functools.partial(function, probs, None, ids, noise, batch.make_offsets())


TRAINING_CALLS: dict[str, Callable[[Batch], Call]] = {
    "jagged_gdpa": _build_gdpa,
    "flash_attn_varlen_func": _build_varlen,
    "flash_attn_func": _build_dense_attention,
    "hstu_mha": _build_hstu,
    "flash_attention_block_masked": _build_blocked,
    "jagged_softmax": functools.partial(_build_rows, jagged_softmax.jagged_softmax),
}
CALLS: dict[str, Callable[[Batch], Call]] = {
    **TRAINING_CALLS,
    "jagged_sum": functools.partial(_build_rows, jagged_sum.jagged_sum),
    "jagged_layer_norm": functools.partial(_build_rows, jagged_layer_norm.jagged_layer_norm),
    "jagged_dense_matmul": _build_matmul,
    "sample_recovered_tokens": _build_recovered,
    "delta_hstu_mha": _build_delta_hstu,
    "flash_attn_with_kvcache": _build_kvcache,
    "ragged_paged_attention": _build_paged,
    "extend_attention": _build_extend,
    "forward_decode": _build_slab,
    "flash_mla_with_kvcache": functools.partial(_build_mla, False),
    "flash_mla_with_kvcache, sparse": functools.partial(_build_mla, True),
    "bf16_paged_mqa_logits": functools.partial(_build_logits, False),
    "fp8_paged_mqa_logits": functools.partial(_build_logits, True),
}

"""CPU benchmark cases: a call of each example function, with equivalent plain torch baselines."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from jax.experimental.pallas.ops.tpu.splash_attention import CausalMask
from torch import Tensor

from benchmarks.baselines.cpu_attention import MAX_SEQ_LEN, SCALE
from benchmarks.cpu import jagged_attention as jagged
from benchmarks.cpu.timing import OURS_JAX, OURS_TORCH, to_jax
from helion_pallas.examples import harness, mqa_logits, paging, recovered_tokens
from helion_pallas.examples.blocked_attention import flash_attention_block_masked
from helion_pallas.examples.extend_attention import PagedExtendAttention, extend_attention
from helion_pallas.examples.hstu_attention import delta_hstu_mha
from helion_pallas.examples.jagged_dense_matmul import jagged_dense_matmul
from helion_pallas.examples.mla_decode import flash_mla_with_kvcache
from helion_pallas.examples.ragged_paged_attention import get_kv_cache_shape, ragged_paged_attention


class Case(NamedTuple):
    function: Callable[..., Any]
    """Our implementation. It returns `out`, or `(out, cache)` if it updates a cache."""
    baselines: Sequence[Callable[..., Tensor]]
    """Plain torch implementations, which take the same arguments."""
    arguments: list[Tensor]
    cache_index: int | None = None
    """The index in `arguments` of the cache that `function` updates."""


def build_implementations(case: Case, jit: bool = True) -> dict[str, list[Any]]:
    """Bind `case.function` to JAX arrays (under `jax.jit` if `jit`) and to torch tensors."""
    # Uncommitted arrays share their compiled executables with the calls on torch tensors.
    arrays = [jnp.array(np.asarray(x)) for x in to_jax(case.arguments)]
    step = jax.jit(case.function, donate_argnums=case.cache_index or ()) if jit else case.function

    def run_jax() -> Any:
        if case.cache_index is None:
            return step(*arrays)
        out, arrays[case.cache_index] = step(*arrays)
        return out

    def run_torch() -> Tensor:
        result = case.function(*case.arguments)
        return result if case.cache_index is None else result[0]

    return {OURS_JAX: [run_jax], OURS_TORCH: [run_torch]}


@dataclass
class Batch:
    """The sequence lengths and model dimensions from which a case builds its tensors."""

    q_lens: list[int]
    """The number of new, uncached tokens in each sequence."""
    kv_lens: list[int]
    dtype: torch.dtype = torch.float32
    heads: int = 32
    kv_heads: int = 8
    mla_heads: int = 16
    indexer_heads: int = 64
    head_dim: int = 128
    page_size: int = 16
    top_k: int = 512
    unused_pages: int = 0
    """The number of allocated cache pages that no sequence uses."""

    def __post_init__(self) -> None:
        self.q_offsets = harness.make_offsets(self.q_lens)
        self.kv_offsets = harness.make_offsets(self.kv_lens)
        self.table, self.used_pages = paging.make_shuffled_page_table(self.kv_lens, self.page_size)
        self.kv_lens_tensor = torch.tensor(self.kv_lens, dtype=torch.int32)
        self.sequence_count = len(self.kv_lens)
        self.max_kv_len = self.table.size(1) * self.page_size
        torch.manual_seed(0)

    def make_random(self, *shape: int) -> Tensor:
        return torch.randn(shape).mul_(0.3).to(self.dtype)

    def make_cache(self, *page_shape: int) -> Tensor:
        """Return a `[pages, *page_shape]` cache, with random used pages and zero unused pages."""
        cache = torch.zeros(self.used_pages + self.unused_pages, *page_shape, dtype=self.dtype)
        cache[: self.used_pages] = self.make_random(self.used_pages, *page_shape)
        return cache

    def make_qkv(self, *token_shape: int) -> list[Tensor]:
        """Return q, k and v as `[*token_shape, heads, head_dim]`, by default for new tokens."""
        heads = self.heads, self.kv_heads, self.kv_heads
        token_shape = token_shape or (sum(self.q_lens),)
        return [self.make_random(*token_shape, n, self.head_dim) for n in heads]


def gather_tokens(cache: Tensor, pages: Tensor, length: int) -> Tensor:
    """Return the first `length` tokens of the `pages` of a `[pages, page_size, ...]` cache."""
    page_count = math.ceil(length / cache.size(1))
    return cache.index_select(0, pages[:page_count]).flatten(0, 1)[:length]


def make_causal_mask(q_len: int, kv_len: int) -> Tensor:
    """Return a `[q_len, kv_len]` causal mask, aligned to the bottom right."""
    return torch.ones(q_len, kv_len, dtype=torch.bool).tril_(kv_len - q_len)


def attend_with_matmuls(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Compute causal GQA on `[tokens, heads, head_dim]` tensors, accumulating in float32.

    The query heads of each KV head are packed into the rows of one matmul.
    """
    tokens, heads, _ = q.shape
    rows = q.float().unflatten(1, (k.size(1), -1)).transpose(0, 1).flatten(1, 2)
    scores = (rows * scale @ k.float().permute(1, 2, 0)).unflatten(1, (tokens, -1))
    if tokens > 1:
        scores.masked_fill_(~make_causal_mask(tokens, len(k))[:, None], -torch.inf)
    out = scores.softmax(-1).flatten(1, 2) @ v.float().transpose(0, 1)
    return out.unflatten(1, (tokens, -1)).transpose(0, 1).reshape(tokens, heads, -1).to(q.dtype)


def attend_with_sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Compute causal GQA on `[tokens, heads, head_dim]` tensors with torch's SDPA."""
    run_attention = functools.partial(F.scaled_dot_product_attention, scale=scale)
    mask = None if len(q) in (1, len(k)) else make_causal_mask(len(q), len(k))
    k, v = (x.transpose(0, 1)[None] for x in (k, v))
    if len(q) == 1:
        return run_attention(q.unflatten(1, (k.size(1), -1)), k, v).flatten(1, 2)
    out = run_attention(
        q.transpose(0, 1)[None], k, v, mask, is_causal=mask is None, enable_gqa=True
    )
    return out[0].transpose(0, 1)


def bind_attention_variants(baseline: Callable[..., Tensor]) -> list[Callable[..., Tensor]]:
    """Return `baseline` with each attention implementation bound to its first parameter."""
    return [
        functools.partial(baseline, run_attention)
        for run_attention in (attend_with_matmuls, attend_with_sdpa)
    ]


def build_rowwise_case(example: ModuleType, batch: Batch) -> Case:
    """Build the case of an example whose function of `(x, offsets)` is named after its module."""
    function = getattr(example, example.__name__.rpartition(".")[2])
    x = batch.make_random(sum(batch.kv_lens), batch.kv_heads * batch.head_dim)
    return Case(function, [example.reference], [x, batch.kv_offsets])


def build_dense_matmul_case(batch: Batch) -> Case:
    def run_baseline(x: Tensor, offsets: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
        out = x.new_empty(len(x), weights.size(2))
        for b, rows in enumerate(harness.get_sequence_slices(offsets)):
            torch.addmm(bias[b], x[rows], weights[b], out=out[rows])
        return out

    in_features, out_features = batch.kv_heads * batch.head_dim, 2 * batch.head_dim
    x = batch.make_random(sum(batch.kv_lens), in_features)
    bias = batch.make_random(batch.sequence_count, out_features)
    weights = batch.make_random(batch.sequence_count, in_features, out_features)
    return Case(jagged_dense_matmul, [run_baseline], [x, batch.kv_offsets, weights, bias])


def build_recovered_tokens_case(batch: Batch) -> Case:
    """Build a case with 0 to 4 draft tokens per request, and 3 vocabulary entries per KV token."""
    offsets = harness.make_offsets(n % 5 for n in batch.kv_lens)
    vocab_size = 3 * sum(batch.kv_lens)
    target = batch.make_random(int(offsets[-1]), vocab_size).softmax(1)
    draft = batch.make_random(int(offsets[-1]), vocab_size).softmax(1)
    noise = torch.empty(batch.sequence_count, vocab_size).exponential_()
    arguments = [target, draft, draft.argmax(1).int(), noise, offsets]
    return Case(recovered_tokens.sample_recovered_tokens, [recovered_tokens.reference], arguments)


def build_jagged_attention_case(name: str, batch: Batch) -> Case:
    implementations = jagged.get_torch_implementations(jagged.KERNELS[name])
    function, *baselines = itertools.chain(*implementations.values())
    qkv = [batch.make_random(sum(batch.kv_lens), batch.kv_heads, batch.head_dim) for _ in range(3)]
    return Case(function, baselines, [*qkv, batch.kv_offsets])


def build_delta_hstu_case(batch: Batch, q_len: int = 3) -> Case:
    def run_baseline(q: Tensor, k: Tensor, v: Tensor, _: Tensor) -> Tensor:
        def run_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            scores = (q * SCALE).transpose(0, 1) @ k.permute(1, 2, 0)
            return (F.silu(scores).tril_(len(k) - q_len) @ v.transpose(0, 1)).transpose(0, 1)

        sequences = q.split(q_len), k.split(batch.kv_lens), v.split(batch.kv_lens)
        return torch.cat([*map(run_attention, *sequences, strict=True)]).div_(MAX_SEQ_LEN)

    token_counts = q_len * batch.sequence_count, sum(batch.kv_lens), sum(batch.kv_lens)
    qkv = [batch.make_random(n, batch.kv_heads, batch.head_dim) for n in token_counts]
    return Case(
        functools.partial(delta_hstu_mha, MAX_SEQ_LEN, SCALE),
        [run_baseline],
        [*qkv, batch.kv_offsets],
    )


def build_blocked_attention_case(batch: Batch) -> Case:
    tokens = max(batch.kv_lens)

    def run_ours(q: Any, k: Any, v: Any) -> Any:
        return flash_attention_block_masked(
            q, k, v, None, tokens, tokens, CausalMask((tokens,) * 2)
        )

    sdpa: Callable[..., Tensor] = F.scaled_dot_product_attention
    baseline = functools.partial(sdpa, is_causal=True, scale=1.0, enable_gqa=True)
    return Case(
        run_ours, [baseline], [x.transpose(1, 2).contiguous() for x in batch.make_qkv(2, tokens)]
    )


def build_paged_attention_case(batch: Batch) -> Case:
    q_slices = harness.get_sequence_slices(batch.q_offsets)

    def run_baseline(
        run_attention: Any, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, *_: Tensor
    ) -> Tensor:
        kv_cache = cache.view(*cache.shape[:2], batch.kv_heads, 2, -1)[..., : batch.head_dim]
        out = torch.empty_like(q)
        for rows, pages, length in zip(q_slices, batch.table, batch.kv_lens, strict=True):
            positions = torch.arange(length - len(q[rows]), length)
            slots = paging.compute_reference_slots(pages, positions, batch.page_size)
            kv_cache.flatten(0, 1)[slots] = torch.stack([k[rows], v[rows]], 2)
            out[rows] = run_attention(
                q[rows], *gather_tokens(kv_cache, pages, length).unbind(2), 1.0
            )
        return out

    shape = get_kv_cache_shape(0, batch.page_size, batch.kv_heads, batch.head_dim, batch.dtype)
    decode_count = batch.q_lens.count(1)
    request_distribution = torch.tensor(
        [decode_count, decode_count, batch.sequence_count], dtype=torch.int32
    )
    tables = batch.kv_lens_tensor, batch.table.flatten(), batch.q_offsets, request_distribution
    arguments = [*batch.make_qkv(), batch.make_cache(*shape[1:]), *tables]
    return Case(
        ragged_paged_attention, bind_attention_variants(run_baseline), arguments, cache_index=3
    )


def build_extend_attention_case(batch: Batch) -> Case:
    prefix_lens = (batch.kv_lens_tensor - batch.q_offsets.diff()).tolist()
    q_slices = harness.get_sequence_slices(batch.q_offsets)
    pairs = zip(batch.table, prefix_lens, strict=True)
    prefix_slots = [
        paging.compute_reference_slots(pages, torch.arange(n), batch.page_size)
        for pages, n in pairs
    ]

    def run_baseline(
        run_attention: Any, q: Tensor, k: Tensor, v: Tensor, *buffers_and_indices: Tensor
    ) -> Tensor:
        out = torch.empty_like(q)
        for q_slice, slots in zip(q_slices, prefix_slots, strict=True):
            keys = torch.cat([buffers_and_indices[0].index_select(0, slots), k[q_slice]])
            values = torch.cat([buffers_and_indices[1].index_select(0, slots), v[q_slice]])
            out[q_slice] = run_attention(q[q_slice], keys, values, batch.head_dim**-0.5)
        return out

    buffers = (
        batch.make_cache(batch.page_size, batch.kv_heads, batch.head_dim).flatten(0, 1)
        for _ in range(2)
    )
    kv_indices = torch.cat(prefix_slots).int()
    tables = batch.q_offsets, harness.make_offsets(prefix_lens), kv_indices, kv_indices
    return Case(
        extend_attention,
        bind_attention_variants(run_baseline),
        [*batch.make_qkv(), *buffers, *tables],
    )


def build_paged_extend_case(batch: Batch, is_decode: bool = False) -> Case:
    """Build a case for the second of two `PagedExtendAttention` layers.

    Each sequence has 1 new token if `is_decode`, and otherwise `min(batch.kv_lens)`.
    """
    tokens = 1 if is_decode else min(batch.kv_lens)
    layer = PagedExtendAttention(
        transformer_block_count=2,
        transformer_block_index=1,
        attn_head_count=batch.kv_heads,
        attn_head_dim=batch.head_dim,
        block_seq_stride=batch.page_size,
    )
    forward: Any = layer.forward_decode if is_decode else layer.forward_prefill

    def run_ours(q: Any, k: Any, v: Any, cache: Any, table: Any, starts: Any) -> tuple[Any, Any]:
        state = [cache]
        out = forward(q=q, k=k, v=v, cache_state=state, seq_block_ids=table, start_positions=starts)
        return out, state[0]

    def run_baseline(
        run_attention: Any, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, *tables: Tensor
    ) -> Tensor:
        table, starts = tables
        kv_caches = cache[:, 1].unbind(1)
        positions = starts[:, None] + torch.arange(tokens)
        pages = table.gather(1, positions // batch.page_size)
        for layer_cache, new_rows in zip(kv_caches, (k, v), strict=True):
            layer_cache[pages, positions % batch.page_size] = new_rows
        outputs = []
        for b, length in enumerate(batch.kv_lens):
            keys, values = (gather_tokens(x, table[b], length) for x in kv_caches)
            outputs.append(run_attention(q[b], keys, values, batch.head_dim**-0.5))
        return torch.stack(outputs)

    arrays = (
        *batch.make_qkv(batch.sequence_count, tokens),
        batch.make_cache(*layer.slab_shape(0)[1:]),
    )
    return Case(
        run_ours,
        bind_attention_variants(run_baseline),
        [*arrays, batch.table, batch.kv_lens_tensor - tokens],
        cache_index=3,
    )


def build_mla_case(batch: Batch, is_sparse: bool = False) -> Case:
    def run_ours(q: Any, cache: Any, table: Any, kv_lens: Any, indices: Any) -> Any:
        selected = indices if is_sparse else None
        return flash_mla_with_kvcache(q, cache, table, kv_lens, 512, indices=selected)[0]

    def run_baseline(
        run_attention: Any, q: Tensor, cache: Tensor, table: Tensor, _: Any, slots: Tensor
    ) -> Tensor:
        outputs = []
        for b, length in enumerate(batch.kv_lens):
            if is_sparse:
                keys = cache.flatten(0, 1).index_select(0, slots[b, 0])
            else:
                keys = gather_tokens(cache, table[b], length)
            outputs.append(run_attention(q[b], keys, keys[..., :512], 576**-0.5))
        return torch.stack(outputs)

    q = batch.make_random(batch.sequence_count, 1, batch.mla_heads, 576)
    cache = batch.make_cache(batch.page_size, 1, 576)
    slots = torch.randint(
        batch.used_pages * batch.page_size, (len(q), 1, batch.top_k), dtype=torch.int32
    )
    return Case(
        run_ours,
        bind_attention_variants(run_baseline),
        [q, cache, batch.table, batch.kv_lens_tensor, slots],
    )


def build_mqa_logits_case(batch: Batch, is_fp8: bool = False) -> Case:
    function: Any = mqa_logits.fp8_paged_mqa_logits if is_fp8 else mqa_logits.bf16_paged_mqa_logits

    def run_ours(*arguments: Any) -> Any:
        return function(*arguments, None, batch.max_kv_len)

    def run_baseline(q: Tensor, cache: Tensor, weights: Tensor, _: Tensor, table: Tensor) -> Tensor:
        out = torch.full((len(q), batch.max_kv_len), -torch.inf)
        scales = None
        if is_fp8:
            keys, scales = cache.flatten(1).tensor_split([batch.page_size * batch.head_dim], 1)
            cache = keys.view(torch.float8_e4m3fn).unflatten(1, (batch.page_size, 1, -1))
        for b, length in enumerate(batch.kv_lens):
            keys = gather_tokens(cache, table[b], length)[:, 0].float()
            out[b, :length] = weights[b] @ (q[b, 0].float() @ keys.T).relu_()
            if scales is not None:
                out[b, :length] *= gather_tokens(scales.view(torch.float32), table[b], length)
        return out

    q = batch.make_random(batch.sequence_count, 1, batch.indexer_heads, batch.head_dim)
    cache = batch.make_cache(batch.page_size, 1, batch.head_dim)
    weights = torch.randn(len(q), q.size(2))
    if is_fp8:
        q, cache = q.to(torch.float8_e4m3fn), mqa_logits.quantize_cache(cache)
    return Case(run_ours, [run_baseline], [q, cache, weights, batch.kv_lens_tensor, batch.table])


def build_top_k_case(batch: Batch) -> Case:
    def run_ours(scores: Any, kv_lens: Any, out: Any) -> Any:
        return mqa_logits.top_k_per_row_decode(
            scores, 1, kv_lens, out, len(out), batch.max_kv_len, 1, batch.top_k
        )

    def run_baseline(scores: Tensor, *_: Tensor) -> Tensor:
        out = torch.full((len(scores), batch.top_k), -1, dtype=torch.int32)
        for row, selected, n in zip(scores, out, batch.kv_lens, strict=True):
            selected[:n] = row[:n].topk(batch.top_k)[1] if n > batch.top_k else torch.arange(n)
        return out

    scores = torch.randperm(batch.sequence_count * batch.max_kv_len).float()
    scores = scores.view(batch.sequence_count, -1)
    return Case(
        run_ours,
        [run_baseline],
        [scores, batch.kv_lens_tensor, torch.zeros(len(scores), batch.top_k).int()],
    )


def build_physical_slots_case(batch: Batch) -> Case:
    def run_baseline(positions: Tensor, table: Tensor) -> Tensor:
        pages = table.gather(1, positions.clamp(min=0).long() // batch.page_size)
        return (pages * batch.page_size + positions % batch.page_size).where(positions >= 0, -1)

    positions = torch.randint(
        -1, batch.max_kv_len, (batch.sequence_count, batch.top_k), dtype=torch.int32
    )
    function = functools.partial(mqa_logits.physical_slots, page_size=batch.page_size)
    return Case(function, [run_baseline], [positions, batch.table])

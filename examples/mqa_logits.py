"""The indexer of sparse attention: a score for each cached token, and the top k of them.

    q             [sequences, next n, heads, head_dim]; float32, bfloat16, float16 or fp8
    kv_cache      [pages, page_size, 1, head_dim]; for fp8, the last axis is head_dim + 4 bytes
    weights       [sequences * next n, heads], float32
    context_lens  [sequences], or [sequences, next n]
    block_table   [sequences, pages per sequence]
    logits        [sequences * next n, longest context], float32; -inf past each row's length

    logits[r, j] = sum over h of weights[r, h] * relu(q[r, h] . key[j])

A page of bytes holds all its fp8 keys, then a float32 scale for each. On a TPU, pass the same data
as `[pages, page_size, head_dim]`; for fp8, as a pair of that and `[pages, 1, page_size]` scales.
Weights of shape `[rows, 1, heads]` give logits of `[rows, 1, columns]`, which XLA need not copy.
"""

import functools
from collections.abc import Sequence
from typing import Any

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import helion_pallas as hp
from helion_pallas.examples import harness, mla_decode, paging
from helion_pallas.examples.arguments import (
    FLOAT_DTYPES,
    apply_autocast,
    get_cache_dtypes,
    get_dtype_name,
    require_dtype,
    require_floats,
    require_integer,
    require_integers,
    require_page_shape,
    require_range,
    require_shapes,
)

FP8 = "float8_e4m3fn"


def split_keys_and_scales(
    kv_cache: Tensor, scales: Tensor | None, head_dim: int
) -> tuple[Any, ...]:
    """Return `(keys, scales, key_stride, scale_stride, scale_offset)` for any cache layout.

    `keys` is a `[rows, head_dim]` view, and `scales` a `[rows, 1]` view or None. The strides are
    the rows from one page to the next in each view, and `scale_offset` is the row of a page's first
    scale.
    """
    page_size = kv_cache.size(1)
    if kv_cache.dtype != torch.uint8:
        return (
            kv_cache.view(-1, head_dim),
            None if scales is None else scales.view(-1, 1),
            page_size,
            page_size,
            0,
        )
    page_bytes = page_size * (head_dim + 4)
    keys = kv_cache.view(-1, head_dim).view(torch.float8_e4m3fn)
    scales = kv_cache.view(-1, 4).view(torch.float32)
    return keys, scales, page_bytes // head_dim, page_bytes // 4, page_size * head_dim // 4


def load_context_lengths(
    context_lens: Tensor, b: Any, t: Any, next_n: int
) -> tuple[Tensor, Tensor]:
    """Return the context length of token `t` of sequence `b`, and the sequence's largest."""
    if context_lens.dim() == 1:
        max_length = hl.load(context_lens, [b])
        return max_length - (next_n - 1) + t, max_length
    context_lengths = [hl.load(context_lens, [b, i]) for i in range(next_n)]
    return hl.load(context_lens, [b, t]), functools.reduce(torch.maximum, context_lengths)


@helion.kernel(static_shapes=True)
def paged_logits(
    q: Tensor,
    kv_cache: Tensor,
    kv_scales: Tensor | None,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    max_context_len: hl.constexpr,
) -> Tensor:
    """Return the float32 logits that the module's docstring defines."""
    batch_size, next_n, head_count, head_dim = q.size()
    page_size = kv_cache.size(1)
    dtype = torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype
    keys, scales, key_stride, scale_stride, scale_offset = split_keys_and_scales(
        kv_cache, kv_scales, head_dim
    )
    head_weights = weights.view(batch_size, next_n, head_count)
    logits = weights.new_full([batch_size, next_n, max_context_len], float("-inf"))
    for b, t in hl.grid([batch_size, next_n]):
        length, max_length = load_context_lengths(context_lens, b, t, next_n)
        for tk in hl.tile(max_length):
            k = keys[paging.compute_slots(block_table, b, tk.index, page_size, key_stride), :]
            s = hl.dot(q[b, t, :, :].to(dtype), k.to(dtype).T, out_dtype=torch.float32)
            row = (torch.relu(s) * head_weights[b, t, :][:, None]).sum(0)
            if scales is not None:  # They are positive, so they may follow the ReLU.
                slots = paging.compute_slots(block_table, b, tk.index, page_size, scale_stride)
                row = row * scales[slots + scale_offset, 0]
            logits[b, t, tk] = torch.where(tk.index < length, row, float("-inf"))
    return logits.view(*weights.size()[:-1], max_context_len)


def get_paged_mqa_logits_metadata(*_: Any, **__: Any) -> None:
    """Return None as the metadata for DeepGEMM's callers. No call needs it."""


@hp.cache_calls
def bf16_paged_mqa_logits(
    q_bf16: Any,
    kv_cache_bf16: Any,
    weights: Any,
    context_lens: Any,
    block_tables: Any,
    schedule_metadata: Any,
    max_model_len: int,
    clean_logits: bool = True,
    *,
    target: str = "auto",
    config: hp.Config | None = None,
) -> Any:
    """Return paged MQA logits as vLLM-metax does, also for float32 and float16.

    The module's docstring has the shapes. Logits past a row's context are -inf, whatever
    `clean_logits` is.
    """
    (q_bf16,) = apply_autocast(q_bf16)
    require_floats(q_bf16=q_bf16)
    require_dtype("kv_cache_bf16", kv_cache_bf16, *get_cache_dtypes(q_bf16))
    head_dim = check_arguments(q_bf16, weights, context_lens, block_tables)
    require_page_shape("kv_cache_bf16", kv_cache_bf16, (1, head_dim), (head_dim,))
    column_count = require_integer("max_model_len", max_model_len)
    compiled_kernel = hp.compile(paged_logits, target, config)
    return compiled_kernel(
        q_bf16, kv_cache_bf16, None, weights, context_lens, block_tables, column_count
    )


@hp.cache_calls
def fp8_paged_mqa_logits(
    q: Any,
    kv_cache: Any,
    weights: Any,
    context_lens: Any,
    block_table: Any,
    schedule_meta: Any,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Any = None,
    *,
    target: str = "auto",
    config: hp.Config | None = None,
) -> Any:
    """Return paged MQA logits as DeepGEMM does, for fp8 queries and keys.

    The module's docstring has the shapes. Logits past a row's context are -inf, whatever
    `clean_logits` is. `indices`, the request of each sequence, is a scheduling hint and is ignored.
    """
    require_dtype("q", q, FP8)
    head_dim = check_arguments(q, weights, context_lens, block_table, indices)
    keys, scales = kv_cache if isinstance(kv_cache, Sequence) else (kv_cache, None)
    if scales is None:
        require_dtype("kv_cache", keys, "uint8")
        require_page_shape("kv_cache", keys, (1, head_dim + 4))
        if 4 * keys.shape[1] % head_dim or head_dim % 4:
            raise ValueError(
                f"the scales of a page of {keys.shape[1]} must fill whole rows of {head_dim} "
                "bytes; pass `kv_cache` as a pair of keys and scales"
            )
    else:
        require_dtype("kv_cache[0]", keys, FP8)
        require_dtype("kv_cache[1]", scales, "float32")
        require_shapes(q=(q, "B N H D"), keys=(keys, "pages size D"))
        pages, page_size, _ = keys.shape
        if tuple(scales.shape) not in ((pages, page_size), (pages, 1, page_size)):
            raise ValueError(
                f"`scales` must have shape {[pages, 1, page_size]}; got {list(scales.shape)}"
            )
    column_count = require_integer("max_context_len", max_context_len)
    compiled_kernel = hp.compile(paged_logits, target, config)
    return compiled_kernel(q, keys, scales, weights, context_lens, block_table, column_count)


def check_arguments(
    q: Any, weights: Any, context_lens: Any, block_table: Any, indices: Any = None
) -> int:
    """Validate the arguments that all the logits functions take, and return `head_dim`."""
    sizes = require_shapes(q=(q, "B N H D"))
    if indices is not None:
        require_integers("indices", indices, [sizes["B"]])
    require_dtype("weights", weights, "float32")
    shape = [sizes["B"] * sizes["N"], sizes["H"]]
    if list(weights.shape) not in (shape, [shape[0], 1, shape[1]]):
        raise ValueError(f"`weights` must have shape {shape}; got {list(weights.shape)}")
    _check_lengths("context_lens", context_lens, sizes["B"], sizes["N"])
    require_integers("block_table", block_table, [sizes["B"], None])
    return sizes["D"]


def _check_lengths(
    name: str, lengths: Any, batch_size: int, next_n: int, max_length: int | None = None
) -> None:
    is_per_token = getattr(lengths, "ndim", 1) > 1
    require_integers(name, lengths, [batch_size, next_n] if is_per_token else [batch_size])
    require_range(name, lengths, 0, max_length)


def top_k_per_row_decode(
    logits: Any,
    next_n: int,
    seq_lens: Any,
    indices: Any,
    num_rows: int,
    stride0: int,
    stride1: int,
    topk: int,
    *,
    target: str = "auto",
    config: hp.Config | None = None,
) -> Any:
    """Return the `[num_rows, topk]` positions of each row's largest logits within its context.

    A torch `indices` is filled in place and returned. A row with at most `topk` valid logits is 0,
    1, 2, ... and then -1. `stride0` and `stride1` are ignored. This calls the framework's own
    top-k, so `target` and `config` are ignored too.
    """
    require_dtype("logits", logits, *FLOAT_DTYPES)
    logits = logits[:, 0] if logits.shape[1:-1] == (1,) else logits
    row_count, column_count = require_shapes(logits=(logits, "rows columns")).values()
    if num_rows != row_count or row_count % require_integer("next_n", next_n, minimum=1):
        raise ValueError(f"`logits` has {row_count} rows; got num_rows={num_rows}, next_n={next_n}")
    require_integers("indices", indices, [row_count, topk])
    _check_lengths("seq_lens", seq_lens, row_count // next_n, next_n, column_count)
    if isinstance(logits, Tensor):
        return indices.copy_(_select_top_k(logits, seq_lens, next_n, topk))
    positions = _select_top_k_jitted(logits, seq_lens, next_n, topk)
    return positions.astype(get_dtype_name(indices.dtype))


def _select_top_k(logits: Any, seq_lens: Any, next_n: int, topk: int) -> Any:
    """Compute `top_k_per_row_decode` on `[rows, columns]` torch or JAX logits."""
    (row_count, column_count), is_torch = logits.shape, isinstance(logits, Tensor)
    array_module: Any = torch if is_torch else jnp
    device_option = {"device": logits.device} if is_torch else {}
    row_lengths = array_module.asarray(seq_lens, **device_option)
    if row_lengths.ndim == 1:
        row_lengths = row_lengths[:, None] + array_module.arange(1 - next_n, 1, **device_option)
    row_lengths, selected_count = row_lengths.reshape(row_count, 1), min(topk, column_count)
    # A valid logit of -inf must still rank above every column past the row's length.
    min_value = array_module.finfo(logits.dtype).min
    masked_logits = array_module.where(
        array_module.arange(column_count, **device_option) < row_lengths,
        logits.clip(min_value),
        -array_module.inf,
    )
    top_k: Any = torch.topk if is_torch else jax.lax.top_k
    _, top_positions = top_k(masked_logits, selected_count)
    ranks = array_module.arange(topk, **device_option)
    all_positions = array_module.where(ranks < row_lengths.clip(None, column_count), ranks, -1)
    if selected_count < topk:
        return all_positions
    return array_module.where(row_lengths > topk, top_positions, all_positions)


def physical_slots(positions: Any, block_table: Any, page_size: int) -> Any:
    """Map `[sequences, ...]` positions to cache slots. A position outside the table maps to -1."""
    if isinstance(positions, Tensor):
        return _compute_physical_slots(positions, block_table, page_size)
    return _compute_physical_slots_jitted(positions, block_table, page_size)


def _compute_physical_slots(positions: Any, block_table: Any, page_size: int) -> Any:
    array_module: Any = torch if isinstance(positions, Tensor) else jnp
    flat_positions = positions.reshape(len(positions), -1)
    is_in_table = (flat_positions >= 0) & (flat_positions < block_table.shape[1] * page_size)
    page_numbers = array_module.where(is_in_table, flat_positions // page_size, 0)
    if array_module is torch:
        page_ids = block_table.gather(1, page_numbers.long())
    else:
        page_ids = jnp.take_along_axis(block_table, page_numbers, 1)
    slots = page_ids * page_size + flat_positions % page_size
    return array_module.where(is_in_table, slots, -1).reshape(positions.shape)


# One dispatch for a caller outside `jax.jit`, where each operation would have its own.
_select_top_k_jitted = jax.jit(_select_top_k, static_argnums=(2, 3))
_compute_physical_slots_jitted = jax.jit(_compute_physical_slots, static_argnums=2)


def quantize_cache(cache: Tensor) -> Tensor:
    """Convert `[pages, page_size, 1, head_dim]` floats to byte pages of fp8 keys and scales."""
    scales = cache.float().abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    keys = (cache / scales).to(torch.float8_e4m3fn)
    page = torch.cat([x.flatten(1).view(torch.uint8) for x in (keys, scales)], 1)
    return page.view(*cache.shape[:3], -1)


def reference(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    _: Any,
    max_context_len: int,
) -> Tensor:
    """Return the logits in plain torch, with the matmul in the dtype of `q`."""
    (batch_size, next_n, _, head_dim), page_size = q.size(), kv_cache.size(1)
    logits = weights.new_full([batch_size, next_n, max_context_len], -torch.inf)
    if context_lens.dim() == 1:
        context_lens = context_lens[:, None] + torch.arange(1 - next_n, 1)
    for b, ends in enumerate(context_lens):
        max_length = max(int(ends.max()), 0)
        keys = kv_cache[block_table[b, : -(-max_length // page_size)]].flatten(1)
        if keys.dtype == torch.uint8:
            keys, scales = (x.clone() for x in keys.tensor_split([page_size * head_dim], 1))
            scales = scales.view(torch.float32).repeat_interleave(head_dim, 1)
            keys = keys.view(torch.float8_e4m3fn).float() * scales
        s = torch.einsum("thd,jd->thj", q[b], keys.view(-1, head_dim)[:max_length].to(q.dtype))
        rows = (s.relu() * weights.view(batch_size, next_n, -1, 1)[b]).sum(1)
        logits[b, :, :max_length] = rows.masked_fill(
            torch.arange(max_length) >= ends[:, None], -torch.inf
        )
    return logits.flatten(0, 1)


def make_demo(lengths: Sequence[int] = (900, 40, 300)) -> harness.Demo:
    """Return a call on random inputs, with one sequence for each of `lengths`."""
    sequence_count, head_count, column_count = len(lengths), 32, max(1024, *lengths)
    page_table, page_count = paging.make_shuffled_page_table(lengths, page_size=64)
    shapes = (
        (sequence_count, 1, head_count, 128),
        (page_count, 64, 128),
        (sequence_count, head_count),
    )
    q, cache, weights = harness.make_random_tensors(*shapes)
    arguments = q, cache, weights.float(), torch.tensor(lengths), page_table, None, column_count
    min_bytes = (
        q.nbytes
        + 4 * sequence_count * (head_count + column_count)
        + sum(lengths) * cache[0, 0].nbytes
    )
    min_cost = harness.CostEstimate(min_bytes, 2 * sum(lengths) * head_count * 128)
    kernel_call = paged_logits, q, cache, None, *arguments[2:5], column_count
    return harness.Demo(bf16_paged_mqa_logits, reference, arguments, {}, min_cost, kernel_call)


sample = harness.make_sample_function(make_demo)


def main(argv: Sequence[str] | None = None) -> None:
    """Run one step of sparse decoding: logits, top-k, and sparse MLA."""
    flags, indexer_demo, topk = harness.make_parser(__doc__).parse_args(argv), make_demo(), 128
    if (logits := harness.run_demo(indexer_demo, flags)) is None:
        return
    _, cache, _, lengths, page_table, *_ = indexer_demo.arguments
    mla_q, mla_cache = harness.make_random_tensors((3, 1, 16, 576), (len(cache), 64, 2, 288))
    positions = torch.empty(3, topk, dtype=torch.int32)
    top_k_per_row_decode(logits, 1, lengths, positions, 3, logits.stride(0), 1, topk)
    slots = physical_slots(positions.view(3, 1, topk), page_table, page_size=64)
    print(f"\nThe {topk} best positions of each sequence are passed to sparse attention.\n")
    slot_count = int((slots >= 0).sum())
    min_cost = harness.CostEstimate(
        2 * (3 * 16 * (576 + 512) + slot_count * 576), 2 * slot_count * 16 * (576 + 512)
    )
    functions = mla_decode.flash_mla_with_kvcache, mla_decode.reference
    arguments = mla_q, mla_cache, None, None, 512
    harness.run_demo(harness.Demo(*functions, arguments, {"indices": slots}, min_cost, ()), flags)


if __name__ == "__main__":
    main()

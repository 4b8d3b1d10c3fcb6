"""Prefill, decode and the cache update of an LLM server, in one call.

    queries       [tokens, heads, head_dim]
    keys, values  [tokens, kv_heads, head_dim]; the new tokens, in the cache's dtype
    kv_cache      get_kv_cache_shape(...); a token's slots are K0, V0, K1, V1, ...
    kv_lens       [sequences]; the lengths, new tokens included
    page_indices  [sequences * pages per sequence]
    cu_q_lens     [sequences + 1]; sequence b has rows cu_q_lens[b] to cu_q_lens[b + 1]
    distribution  [3]; the last entry counts the sequences in use, and the rest are padding

The kernel has one path for all sequences. The compiler chooses a query tile size for each length.
"""

from collections.abc import Sequence
from typing import Any

import helion
import helion.language as hl
import numpy as np
import torch
from torch import Tensor

import helion_pallas as hp
from helion_pallas.examples import harness, paging
from helion_pallas.examples import online_softmax as softmax
from helion_pallas.examples.arguments import (
    apply_autocast,
    fold_scale_sign,
    get_bit_width,
    get_cache_dtypes,
    get_dtype_name,
    reject_options,
    require_between,
    require_dtype,
    require_floats,
    require_integer,
    require_integers,
    require_offsets,
    require_shapes,
    require_softcap,
    resolve_offsets,
)

TUNING_HINTS = (
    *("chunk_prefill_size", "d_block_sizes", "p_block_sizes", "m_block_sizes", "decode_query_size"),
    *("num_kv_pages_per_block", "num_queries_per_block", "vmem_limit_bytes"),
    *("disable_bounds_checks", "disable_semaphore_checks"),
)


def make_attention_mask(
    relative_position: Tensor, causal: bool, window: int | None
) -> Tensor | None:
    """Return True where a query attends to a key, or None if nothing is masked.

    `relative_position` is the key's position minus the query's. `window` counts the query's own
    position.
    """
    if window is None:
        return relative_position <= 0 if causal else None
    if causal:
        return (relative_position <= 0) & (relative_position > -window)
    return relative_position > -window


def load_query_range(cu_q_lens: Tensor, distribution: Tensor, b: Any) -> tuple[Tensor, Tensor]:
    """Return the first and end query rows of sequence `b`. A padding sequence's range is empty."""
    active_count = hl.load(distribution, [2])
    q_begin = hl.load(cu_q_lens, [active_count.clamp(max=b)])
    q_end = hl.load(cu_q_lens, [active_count.clamp(max=b + 1)])
    return q_begin, q_end


def pack_cache_rows(
    keys: Tensor, values: Tensor, slot_count: int, lane_count: int, is_fused: bool
) -> Tensor:
    """Arrange `[tokens, kv_heads, head_dim]` keys and values in the layout of the cache.

    A head's key and value have consecutive slots, or share one if `is_fused`. The result is
    zero-padded to `[tokens, slot_count, lane_count]`.
    """
    token_count, kv_head_count, head_dim = keys.size()
    if is_fused:
        rows = torch.cat([keys, values], 2)
    else:
        rows = torch.stack([keys, values], 2).view(token_count, 2 * kv_head_count, head_dim)
    padding = 0, lane_count - rows.size(2), 0, slot_count - rows.size(1)
    return torch.nn.functional.pad(rows, padding)


def quantize_queries(q: Tensor, scale: float | None, dtype: torch.dtype) -> Tensor:
    """Return `q / scale` rounded to `dtype`, in the dtype of `q`. A `scale` of None returns `q`."""
    if scale is None:
        return q
    max_value = torch.finfo(dtype).max
    return (q.float() / scale).clamp(-max_value, max_value).to(dtype).to(q.dtype)


@helion.kernel(static_shapes=True)
def paged_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    kv_cache: Tensor,
    kv_lens: Tensor,
    page_indices: Tensor,
    cu_q_lens: Tensor,
    distribution: Tensor,
    scale: float,
    v_scale: float,
    q_scale: hl.constexpr,
    causal: hl.constexpr,
    window: hl.constexpr,
    softcap: hl.constexpr,
    updates_cache: hl.constexpr,
    out_dtype: hl.constexpr,
    sinks: Tensor | None = None,
    is_fused: hl.constexpr = False,
) -> tuple[Tensor, Tensor]:
    """Store the new keys and values in `kv_cache`, then attend. Returns `(out, kv_cache)`.

    `scale` is positive, and includes the quantization scales of the queries and keys. `sinks` is
    `[heads]`, and `is_fused` selects the layout of `ragged_paged_attention_hd64`.
    """
    page_count, page_size, word_count, packing, padded_head_dim = kv_cache.size()
    sequence_count, head_count, head_dim = kv_lens.size(0), queries.size(1), queries.size(2)
    group_size = head_count // keys.size(1)
    cache = kv_cache.view(page_count * page_size, word_count * packing, padded_head_dim)
    page_table = page_indices.view(sequence_count, page_indices.size(0) // sequence_count)
    new_rows = pack_cache_rows(keys, values, word_count * packing, padded_head_dim, is_fused)
    row_sinks = softmax.broadcast_sinks(sinks, queries.size(0))
    q = quantize_queries(queries, q_scale, kv_cache.dtype)
    out = torch.zeros_like(queries, dtype=out_dtype)
    for b in hl.grid(sequence_count if updates_cache else 0):
        q_begin, q_end = load_query_range(cu_q_lens, distribution, b)
        for t in hl.tile(q_begin, q_end):
            slots = paging.compute_slots(page_table, b, t.index + (kv_lens[b] - q_end), page_size)
            cache[slots, :, :] = new_rows[t, :, :]
    hl.barrier()
    for b, h in hl.grid([sequence_count, head_count]):
        logit_scale = softmax.get_logit_scale(scale, softcap)
        q_begin, q_end = load_query_range(cu_q_lens, distribution, b)
        kv_length = torch.where(q_begin < q_end, kv_lens[b], 0)
        causal_offset = kv_length - q_end  # Query row r is at position r + causal_offset.
        kv_begin = torch.zeros_like(causal_offset)
        if window is not None:  # Keys before the first window may be NaN.
            kv_begin = torch.maximum(kv_begin, q_begin + causal_offset - window + 1)
        for tq in hl.tile(q_begin, q_end):
            row_max = hl.full([tq], softmax.FLOAT32_MIN, dtype=torch.float32)
            row_sum = hl.zeros([tq], dtype=torch.float32)
            acc = hl.zeros([tq, head_dim], dtype=torch.float32)
            for tk in hl.tile(kv_begin, kv_length):
                slots = paging.compute_slots(page_table, b, tk.index, page_size)
                if is_fused:
                    k = cache[slots, h // group_size, :head_dim].to(q.dtype)
                    v = cache[slots, h // group_size, head_dim:].to(q.dtype)
                else:
                    k = cache[slots, 2 * (h // group_size), :head_dim].to(q.dtype)
                    v = cache[slots, 2 * (h // group_size) + 1, :head_dim].to(q.dtype)
                s = hl.dot(q[tq, h, :], k.T, out_dtype=torch.float32)
                s = softmax.apply_softcap(s, scale, softcap)
                relative_position = tk.index[None, :] - (tq.index + causal_offset)[:, None]
                mask = make_attention_mask(relative_position, causal, window)
                s = softmax.apply_mask(s, mask, float("-inf"))
                row_max, row_sum, acc = softmax.update_softmax(
                    row_max, row_sum, acc, s, v, logit_scale
                )
            sink = softmax.load_row_sinks(row_sinks, tq, h)
            out_tile, _ = softmax.normalize_output(row_max, row_sum, acc, logit_scale, sink)
            out[tq, h, :] = (out_tile * v_scale).to(out.dtype)
    return out, kv_cache


def get_kv_cache_shape(
    total_num_pages: int,
    page_size: int,
    actual_num_kv_heads: int,
    actual_head_dim: int,
    kv_dtype: Any,
) -> tuple[int, int, int, int, int]:
    """Return `(pages, page_size, words, packing, padded_head_dim)`, the shape of a KV cache.

    A token's `2 * kv_heads` vectors are packed `packing` to a 32-bit word, and `head_dim` is padded
    to a multiple of 128 lanes.
    """
    packing = 32 // get_bit_width(kv_dtype)
    word_count = -(-2 * actual_num_kv_heads // packing)
    padded_head_dim = -(-actual_head_dim // 128) * 128
    return total_num_pages, page_size, word_count, packing, padded_head_dim


def get_fused_cache_shape(
    total_num_pages: int,
    page_size: int,
    actual_num_kv_heads: int,
    actual_head_dim: int,
    kv_dtype: Any,
) -> tuple[int, int, int, int, int]:
    """Return the shape of a cache in which a head's key and value share a vector of 128 lanes."""
    if actual_head_dim != 64:
        raise ValueError(f"the fused cache layout needs a head_dim of 64; got {actual_head_dim}")
    packing = 32 // get_bit_width(kv_dtype)
    return total_num_pages, page_size, -(-actual_num_kv_heads // packing), packing, 128


@hp.cache_calls
def ragged_paged_attention(
    queries: Any,
    keys: Any,
    values: Any,
    kv_cache: Any,
    kv_lens: Any,
    page_indices: Any,
    cu_q_lens: Any,
    distribution: Any,
    *,
    use_causal_mask: bool = True,
    update_kv_cache: bool = True,
    skip_kv_mask: bool = False,
    sm_scale: float = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    out_dtype: Any = None,
    mask_value: float | None = None,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    attention_sink: Any = None,
    fused_layout: bool = False,
    debug_mode: bool = False,
    target: str = "auto",
    config: hp.Config | None = None,
    **tuning_hints: Any,
) -> tuple[Any, Any]:
    """Update the cache and attend, as tpu-inference does. Returns `(out, kv_cache)`.

    `out` has the shape of `queries`, and the module's docstring has the others. A torch cache is
    updated in place. A JAX cache is donated, so keep the one that is returned. Accumulation is in
    float32 for any `out_dtype`. `skip_kv_mask` and `TUNING_HINTS` are ignored. `attention_sink` and
    `fused_layout` are for `ragged_paged_attention_hd64`.
    """
    for name in tuning_hints:
        if name not in TUNING_HINTS:
            raise TypeError(f"got an unexpected keyword argument '{name}'")
    reject_options(mask_value=mask_value is not None and mask_value > -1e4, debug_mode=debug_mode)
    cu_q_lens = resolve_offsets("cu_q_lens", cu_q_lens, queries=queries, keys=keys, values=values)
    (queries,) = apply_autocast(queries)
    keys, values = apply_autocast(keys, values, cache=kv_cache)
    _check_arrays(queries, keys, values, kv_cache, fused_layout)
    if attention_sink is not None:
        require_shapes(queries=(queries, "T H D"), attention_sink=(attention_sink, "H"))
    _check_lengths(kv_lens, page_indices, cu_q_lens, distribution)
    if skip_kv_mask and use_causal_mask:
        raise ValueError("`skip_kv_mask` needs `use_causal_mask=False`")
    soft_cap = require_softcap("soft_cap", soft_cap, allows_zero=False)
    if sliding_window is not None:
        sliding_window = require_integer("sliding_window", sliding_window, minimum=1)
    for dequantization_scale in (q_scale, k_scale):
        if dequantization_scale is not None:
            sm_scale = sm_scale * dequantization_scale
    queries, sm_scale = fold_scale_sign(queries, sm_scale)
    arrays = queries, keys, values, kv_cache, kv_lens, page_indices, cu_q_lens, distribution
    return hp.compile(paged_attention, target, config)(
        *arrays,
        sm_scale,
        1.0 if v_scale is None else v_scale,
        q_scale,
        bool(use_causal_mask),
        sliding_window,
        soft_cap,
        bool(update_kv_cache),
        getattr(torch, get_dtype_name(queries.dtype if out_dtype is None else out_dtype)),
        attention_sink,
        bool(fused_layout),
    )


def _check_arrays(queries: Any, keys: Any, values: Any, kv_cache: Any, is_fused: bool) -> None:
    require_floats(queries=queries)
    cache_dtype = require_dtype(
        "kv_cache", kv_cache, *get_cache_dtypes(queries), "float8_e4m3fn", "float8_e5m2"
    )
    require_dtype("keys", keys, cache_dtype)
    require_dtype("values", values, cache_dtype)
    sizes = require_shapes(
        queries=(queries, "T H D"),
        keys=(keys, "T Hkv D"),
        values=(values, "T Hkv D"),
        kv_cache=(kv_cache, "pages page_size words pack lanes"),
    )
    if not sizes["Hkv"] or sizes["H"] % sizes["Hkv"]:
        raise ValueError(f"`queries` has {sizes['H']} heads, not a multiple of {sizes['Hkv']}")
    compute_shape = get_fused_cache_shape if is_fused else get_kv_cache_shape
    shape = compute_shape(sizes["pages"], sizes["page_size"], sizes["Hkv"], sizes["D"], keys.dtype)
    if tuple(kv_cache.shape) != shape:
        raise ValueError(f"`kv_cache` must have shape {list(shape)}; got {list(kv_cache.shape)}")


@hp.cache_check
def _check_lengths(kv_lens: Any, page_indices: Any, cu_q_lens: Any, distribution: Any) -> None:
    sequence_count = require_offsets("cu_q_lens", cu_q_lens) - 1
    require_integers("kv_lens", kv_lens, [sequence_count])
    require_integers("distribution", distribution, [3])
    require_dtype("page_indices", page_indices, "int32", "int64")
    if not sequence_count or page_indices.ndim != 1 or page_indices.shape[0] % sequence_count:
        raise ValueError(
            f"`page_indices` must be flat, with as many entries for each of "
            f"{sequence_count} sequences; got shape {list(page_indices.shape)}"
        )
    host_distribution, q_offsets, kv_lengths = map(hp.on_host, (distribution, cu_q_lens, kv_lens))
    if host_distribution is None:
        return
    require_between(
        "distribution", host_distribution, np.r_[0, host_distribution[:2]], sequence_count
    )
    if q_offsets is not None:
        q_offsets = q_offsets[: host_distribution[2] + 1]
        require_between("cu_q_lens", q_offsets, np.r_[0, q_offsets[:-1]])
        if kv_lengths is not None:
            require_between("kv_lens", kv_lengths[: host_distribution[2]], np.diff(q_offsets))


def reference(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    kv_cache: Tensor,
    kv_lens: Tensor,
    page_indices: Tensor,
    cu_q_lens: Tensor,
    distribution: Tensor,
    *,
    use_causal_mask: bool = True,
    update_kv_cache: bool = True,
    sm_scale: float = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Return the result of `ragged_paged_attention` in plain torch, in the dtype of the inputs."""
    _, head_count, head_dim = queries.size()
    kv_head_count = keys.size(1)
    page_size = kv_cache.size(1)
    out, cache = torch.zeros_like(queries), kv_cache.flatten(0, 1).flatten(1, 2)
    kv_pairs = cache[:, : 2 * kv_head_count, :head_dim].unflatten(1, (kv_head_count, 2))
    for b, page_ids in enumerate(page_indices.view(len(kv_lens), -1)[: distribution[2]]):
        begin, end, length = int(cu_q_lens[b]), int(cu_q_lens[b + 1]), int(kv_lens[b])
        new_positions = torch.arange(length - (end - begin), length)
        if update_kv_cache:
            slots = paging.compute_reference_slots(page_ids, new_positions, page_size)
            cache[slots] = cache.new_zeros(())
            kv_pairs[slots] = torch.stack([keys[begin:end], values[begin:end]], 2)
        window = sliding_window or length + 1
        kv_positions = torch.arange(max(length - (end - begin) - window + 1, 0), length)
        slots = paging.compute_reference_slots(page_ids, kv_positions, page_size)
        k, v = kv_pairs[slots].to(queries.dtype).unbind(2)
        q = queries[begin:end].unflatten(1, (kv_head_count, head_count // kv_head_count))
        s = torch.einsum("ihgd,jhd->hgij", q, k) * (sm_scale * k_scale)
        s = soft_cap * torch.tanh(s / soft_cap) if soft_cap else s
        relative_position = kv_positions - new_positions[:, None]
        p, _ = softmax.reference(
            s, (relative_position > -window) & ((relative_position <= 0) | (not use_causal_mask))
        )
        out[begin:end] = torch.einsum("hgij,jhd->ihgd", p, v).flatten(1, 2) * v_scale
    return out, kv_cache


def make_demo(
    lengths: Sequence[int] = (700, 33, 1, 450, 200), new_lengths: Sequence[int] | None = None
) -> harness.Demo:
    """Return a call on random inputs, where the last `new_lengths` of `lengths` are uncached.

    By default, each sequence has one new token.
    """
    new_lengths = new_lengths or [min(length, 1) for length in lengths]
    page_table, page_count = paging.make_shuffled_page_table(lengths, page_size=64)
    shapes = [(sum(new_lengths), head_count, 128) for head_count in (8, 2, 2)]
    *qkv, cache = harness.make_random_tensors(
        *shapes, get_kv_cache_shape(page_count, 64, 2, 128, "bfloat16")
    )
    distribution = torch.tensor([0, 0, len(new_lengths)])
    arguments = (
        *qkv,
        cache,
        torch.tensor(lengths),
        page_table.flatten(),
        harness.make_offsets(new_lengths),
        distribution,
    )
    pair_count = sum(
        n * (2 * length - n + 1) // 2 for n, length in zip(new_lengths, lengths, strict=True)
    )
    min_bytes = 2 * (qkv[0].nbytes + qkv[1].nbytes) + sum(lengths) * cache[0, 0].nbytes
    kernel_call = (
        paged_attention,
        *arguments,
        1.0,
        1.0,
        None,
        True,
        None,
        None,
        True,
        torch.bfloat16,
    )
    min_cost = harness.CostEstimate(min_bytes, 4 * pair_count * 8 * 128)
    return harness.Demo(ragged_paged_attention, reference, arguments, {}, min_cost, kernel_call)


sample = harness.make_sample_function(make_demo)


def main(argv: Sequence[str] | None = None) -> None:
    harness.run_demo(
        make_demo(new_lengths=[1, 1, 1, 3, 70]), harness.make_parser(__doc__).parse_args(argv)
    )


if __name__ == "__main__":
    main()

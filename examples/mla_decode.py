"""Multi-head latent attention for decoding, over all cached tokens or over selected ones.

    q              [sequences, queries, heads, 576 or 512]
    k_cache        [pages, page_size, 1, elements per token]
    block_table    [sequences, pages per sequence]; dense only
    cache_seqlens  [sequences]; dense only
    indices        [sequences, queries, top k]; sparse only: slots of the cache, or -1
    out            [sequences, queries, heads, 512]
    lse            [sequences, heads, queries], float32

All heads share one key: 512 latent values, which are also the value, and 64 rotary ones. With a
`head_dim` of 512, the key is the value. `mla_cache.py` has the formats of a token.
"""

import math
from collections.abc import Sequence
from typing import Any

import helion
import helion.language as hl
import torch
from torch import Tensor

import helion_pallas as hp
from helion_pallas.examples import harness, paging
from helion_pallas.examples import online_softmax as softmax
from helion_pallas.examples.arguments import (
    apply_autocast,
    fold_scale_sign,
    get_dtype_name,
    reject_options,
    require_dtype,
    require_floats,
    require_integers,
    require_range,
    require_shapes,
)
from helion_pallas.examples.arrays import require_destination
from helion_pallas.examples.mla_cache import (
    LATENT_DIM,
    ROTARY_DIM,
    TOKEN_BYTES,
    CacheFields,
    dequantize_cache,
    load_latent,
    require_cache,
    split_cache_fields,
)
from helion_pallas.examples.mla_cache import get_cache_shape as get_cache_shape
from helion_pallas.examples.mla_cache import quantize_cache as quantize_cache

_SCHEDULER_METADATA = object()  # One object, as `hp.cache_calls` compares it by identity.


def compute_scores_and_values(
    q_parts: tuple[Tensor, Tensor | None],
    cache: CacheFields,
    slots: Tensor,
    has_invalid_slots: bool = True,
) -> tuple[Tensor, Tensor]:
    """Load the keys at `slots`. Return `[queries, keys]` scores and `[keys, latent_dim]` values.

    `q_parts` holds the latent and rotary parts of the queries. With `has_invalid_slots`, a negative
    slot is not read, and has a score of -inf.
    """
    latent, scales, rotary = cache
    is_valid = slots >= 0 if has_invalid_slots else None
    mask = None if is_valid is None else is_valid.unsqueeze(1)
    values = load_latent(latent, scales, slots, mask).to(q_parts[0].dtype)
    rotary_keys = None if rotary is None else hl.load(rotary, [slots, slice(None)], mask)
    scores = hl.dot(q_parts[0], values.T, out_dtype=torch.float32)
    if rotary_keys is not None:
        scores = hl.dot(q_parts[1], rotary_keys.to(values.dtype).T, acc=scores)
    if is_valid is not None:
        scores = torch.where(is_valid.unsqueeze(0), scores, -math.inf)
    return scores, values


def normalize_mla_output(
    row_max: Tensor, row_sum: Tensor, acc: Tensor, logit_scale: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the output and its log-sum-exp, which FlashMLA sets to +inf for a row with no key."""
    out_tile, lse = softmax.normalize_output(row_max, row_sum, acc, logit_scale)
    return out_tile, torch.where(row_sum > 0, lse, math.inf)


@helion.kernel(static_shapes=True)
def dense_decode(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    scale: float,
    latent_dim: hl.constexpr,
    causal: hl.constexpr,
) -> tuple[Tensor, Tensor]:
    """Return `(out, lse)` for attention over the first `cache_seqlens` tokens of each sequence."""
    batch_size, q_length, head_count, head_dim = q.size()
    queries, page_size = q.flatten(0, 1), k_cache.size(1)
    latent, scales, rotary = split_cache_fields(k_cache, latent_dim, head_dim)
    out = q.new_empty([batch_size * q_length, head_count, latent_dim])
    lse = q.new_empty([batch_size * q_length, head_count], dtype=torch.float32)
    for b, h in hl.grid([batch_size, head_count]):
        logit_scale = softmax.get_logit_scale(scale, None)
        kv_length = cache_seqlens[b]
        for tq in hl.tile(b * q_length, b * q_length + q_length):
            row_max = hl.full([tq], softmax.FLOAT32_MIN, dtype=torch.float32)
            row_sum = hl.zeros([tq], dtype=torch.float32)
            acc = hl.zeros([tq, latent_dim], dtype=torch.float32)
            for tk in hl.tile(kv_length):
                slots = paging.compute_slots(block_table, b, tk.index, page_size)
                q_rotary = None if rotary is None else queries[tq, h, latent_dim:]
                q_parts = queries[tq, h, :latent_dim], q_rotary
                s, values = compute_scores_and_values(
                    q_parts, (latent, scales, rotary), slots, False
                )
                position = tq.index + (kv_length - (b * q_length + q_length))
                mask = tk.index[None, :] <= position[:, None] if causal else None
                s = softmax.apply_mask(s, mask, float("-inf"))
                row_max, row_sum, acc = softmax.update_softmax(
                    row_max, row_sum, acc, s, values, logit_scale
                )
            out_tile, lse_tile = normalize_mla_output(row_max, row_sum, acc, logit_scale)
            out[tq, h, :] = out_tile.to(out.dtype)
            lse[tq, h] = lse_tile
    lse_by_head = lse.view(batch_size, q_length, head_count).transpose(1, 2)
    return out.view(batch_size, q_length, head_count, latent_dim), lse_by_head


@helion.kernel(static_shapes=True)
def sparse_decode(
    q: Tensor,
    k_cache: Tensor,
    indices: Tensor,
    topk_length: Tensor | None,
    extra_cache: Tensor | None,
    extra_indices: Tensor | None,
    extra_length: Tensor | None,
    attn_sink: Tensor | None,
    scale: float,
    latent_dim: hl.constexpr,
) -> tuple[Tensor, Tensor]:
    """Return `(out, lse)` for attention over the cache slots that each query's indices select."""
    batch_size, q_length, head_count, head_dim = q.size()
    queries = q.flatten(0, 1)
    latent, scales, rotary = split_cache_fields(k_cache, latent_dim, head_dim)
    extra_latent, extra_scales, extra_rotary = split_cache_fields(extra_cache, latent_dim, head_dim)
    sinks = softmax.broadcast_sinks(attn_sink, batch_size * q_length)
    out = q.new_empty([batch_size * q_length, head_count, latent_dim])
    lse = q.new_empty([batch_size * q_length, head_count], dtype=torch.float32)
    for b, i, h in hl.grid([batch_size, q_length, head_count]):
        logit_scale = softmax.get_logit_scale(scale, None)
        for tq in hl.tile(b * q_length + i, b * q_length + i + 1):  # Each query has its own keys.
            q_rotary = None if rotary is None else queries[tq, h, latent_dim:]
            q_parts = queries[tq, h, :latent_dim], q_rotary
            row_max = hl.full([tq], softmax.FLOAT32_MIN, dtype=torch.float32)
            row_sum = hl.zeros([tq], dtype=torch.float32)
            acc = hl.zeros([tq, latent_dim], dtype=torch.float32)
            for tk in hl.tile(paging.load_length(topk_length, b, indices.size(2))):
                slots = indices[b, i, tk]
                s, values = compute_scores_and_values(q_parts, (latent, scales, rotary), slots)
                row_max, row_sum, acc = softmax.update_softmax(
                    row_max, row_sum, acc, s, values, logit_scale
                )
            if extra_indices is not None:
                for t_extra in hl.tile(paging.load_length(extra_length, b, extra_indices.size(2))):
                    extra_fields = extra_latent, extra_scales, extra_rotary
                    s, values = compute_scores_and_values(
                        q_parts, extra_fields, extra_indices[b, i, t_extra]
                    )
                    row_max, row_sum, acc = softmax.update_softmax(
                        row_max, row_sum, acc, s, values, logit_scale
                    )
            out_tile, lse_tile = normalize_mla_output(row_max, row_sum, acc, logit_scale)
            if sinks is not None:  # A sink takes part of the probability, but is not in the lse.
                key_probability = torch.sigmoid(lse_tile - sinks[tq, h])
                out_tile = out_tile * torch.where(row_sum > 0, key_probability, 0.0)[:, None]
            out[tq, h, :] = out_tile.to(out.dtype)
            lse[tq, h] = lse_tile
    lse_by_head = lse.view(batch_size, q_length, head_count).transpose(1, 2)
    return out.view(batch_size, q_length, head_count, latent_dim), lse_by_head


def get_mla_metadata(*_: Any, **__: Any) -> tuple[object, None]:
    """Return placeholder metadata for FlashMLA's callers. No call needs it."""
    return _SCHEDULER_METADATA, None


@hp.cache_calls
def flash_mla_with_kvcache(
    q: Any,
    k_cache: Any,
    block_table: Any,
    cache_seqlens: Any,
    head_dim_v: int,
    tile_scheduler_metadata: Any = None,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: Any = None,
    attn_sink: Any = None,
    extra_k_cache: Any = None,
    extra_indices_in_kvcache: Any = None,
    topk_length: Any = None,
    extra_topk_length: Any = None,
    enable_batch_invariant: bool = False,
    *,
    out: Any = None,
    target: str = "auto",
    config: hp.Config | None = None,
) -> tuple[Any, Any]:
    """Return `(out, lse)` of FlashMLA's decode, with the shapes in the module's docstring.

    Attention is sparse if `indices` is given. A row with no key is zero, with an lse of +inf.
    `is_fp8_kvcache` defaults to whether `k_cache` holds bytes. The output is copied to `out`, if
    that tensor is given.
    """
    reject_options(enable_batch_invariant=enable_batch_invariant)
    (q,) = apply_autocast(q)
    require_floats(q=q)
    sizes = require_shapes(q=(q, "B Sq H D"))
    if is_fp8_kvcache is None:
        is_fp8_kvcache = getattr(getattr(k_cache, "dtype", None), "itemsize", None) == 1
    _check_head_dims(head_dim_v, sizes["D"], is_fp8_kvcache)
    k_cache = require_cache("k_cache", k_cache, q, is_fp8_kvcache)
    require_destination(out, q, (*q.shape[:3], head_dim_v), get_dtype_name(q.dtype))
    q, scale = fold_scale_sign(q, sizes["D"] ** -0.5 if softmax_scale is None else softmax_scale)
    lengths = {"topk_length": topk_length, "extra_topk_length": extra_topk_length}
    extras = {"extra_k_cache": extra_k_cache, "extra_indices_in_kvcache": extra_indices_in_kvcache}
    if indices is None:
        for name, value in {"attn_sink": attn_sink, **extras, **lengths}.items():
            if value is not None:
                raise ValueError(f"`{name}` is for sparse attention, which needs `indices`")
        require_integers("block_table", block_table, [sizes["B"], None])
        require_integers("cache_seqlens", cache_seqlens, [sizes["B"]])
        require_range("cache_seqlens", cache_seqlens, 0)
        result, lse = hp.compile(dense_decode, target, config)(
            q, k_cache, block_table, cache_seqlens, scale, head_dim_v, bool(causal)
        )
        return result if out is None else out.copy_(result), lse

    if causal:
        raise ValueError("`causal` must be False with `indices`, which select each query's keys")
    require_integers("indices", indices, [sizes["B"], sizes["Sq"], None])
    if any(x is not None for x in (*extras.values(), extra_topk_length)):
        extra_k_cache = require_cache("extra_k_cache", extra_k_cache, q, is_fp8_kvcache)
        shape = [sizes["B"], sizes["Sq"], None]
        require_integers("extra_indices_in_kvcache", extra_indices_in_kvcache, shape)
    for name, length in lengths.items():
        if length is not None:
            require_integers(name, length, [sizes["B"]])
            require_range(name, length, 0)
    if attn_sink is not None:
        require_dtype("attn_sink", attn_sink, "float32")
        require_shapes(q=(q, "B Sq H D"), attn_sink=(attn_sink, "H"))
    result, lse = hp.compile(sparse_decode, target, config)(
        q,
        k_cache,
        indices,
        topk_length,
        extra_k_cache,
        extra_indices_in_kvcache,
        extra_topk_length,
        attn_sink,
        scale,
        head_dim_v,
    )
    return result if out is None else out.copy_(result), lse


def _check_head_dims(head_dim_v: int, head_dim: int, is_quantized: bool) -> None:
    if is_quantized:
        requirement = f"{LATENT_DIM}, with a head_dim of {LATENT_DIM + ROTARY_DIM} or {LATENT_DIM}"
        is_valid = head_dim_v == LATENT_DIM and head_dim - head_dim_v in (0, ROTARY_DIM)
    else:
        requirement, is_valid = "at most the head_dim of `q`", 0 < head_dim_v <= head_dim
    if not is_valid:
        raise ValueError(
            f"`head_dim_v` must be {requirement}; got {head_dim_v}, with a head_dim of {head_dim}"
        )


def reference(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the result of `flash_mla_with_kvcache` in plain torch, in the dtype of the inputs."""
    batch_size, q_length, head_count, head_dim = q.size()
    out = q.new_zeros(batch_size, q_length, head_count, head_dim_v)
    lse = q.new_zeros(
        batch_size, head_count, q_length, dtype=torch.promote_types(q.dtype, torch.float32)
    )
    scale = head_dim**-0.5 if softmax_scale is None else softmax_scale

    def attend_to_slots(b: int, rows: slice, slots: Tensor) -> None:
        keys = k_cache.flatten(0, 1).flatten(1)[
            slots, : TOKEN_BYTES if is_fp8_kvcache else head_dim
        ]
        keys = (dequantize_cache(keys) if is_fp8_kvcache else keys).to(q.dtype)
        s = torch.einsum("ihd,jd->hij", q[b, rows], keys) * scale
        relative_position = (
            torch.arange(len(keys)) - torch.arange(len(keys) - s.size(1), len(keys))[:, None]
        )
        p, lse[b, :, rows] = softmax.reference(s, (relative_position <= 0) | (not causal))
        if attn_sink is not None:
            key_probability = torch.sigmoid(lse[b, :, rows] - attn_sink[:, None]).nan_to_num(0)
            p = p * key_probability[..., None].to(q.dtype)
        out[b, rows] = torch.einsum("hij,jd->ihd", p, keys[:, :head_dim_v])

    for b in range(batch_size):
        if indices is None:
            assert block_table is not None and cache_seqlens is not None
            positions = torch.arange(int(cache_seqlens[b]))
            attend_to_slots(
                b,
                slice(None),
                paging.compute_reference_slots(block_table[b], positions, k_cache.size(1)),
            )
            continue
        for i, slots in enumerate(indices[b, :, : None if topk_length is None else topk_length[b]]):
            attend_to_slots(b, slice(i, i + 1), slots[slots >= 0])
    return out, lse.masked_fill(lse == -math.inf, math.inf)


def make_demo(lengths: Sequence[int] = (900, 2, 130, 513)) -> harness.Demo:
    """Return a call on random inputs, with one sequence for each of `lengths`."""
    head_count = 32
    page_table, page_count = paging.make_shuffled_page_table(lengths, page_size=64)
    q, cache = harness.make_random_tensors(
        (len(lengths), 2, head_count, 576), (page_count, 64, 576)
    )
    arguments = q, cache, page_table, torch.tensor(lengths), LATENT_DIM
    min_bytes = q.nbytes * (576 + LATENT_DIM) // 576 + sum(lengths) * cache[0, 0].nbytes
    min_cost = harness.CostEstimate(
        min_bytes, 2 * (2 * sum(lengths) - len(lengths)) * head_count * (576 + LATENT_DIM)
    )
    kernel_call = dense_decode, *arguments[:4], 576**-0.5, LATENT_DIM, True
    return harness.Demo(
        flash_mla_with_kvcache,
        reference,
        arguments,
        {"causal": True},
        min_cost,
        kernel_call,
    )


sample = harness.make_sample_function(make_demo)


def main(argv: Sequence[str] | None = None) -> None:
    harness.run_demo(make_demo(), harness.make_parser(__doc__).parse_args(argv))


if __name__ == "__main__":
    main()

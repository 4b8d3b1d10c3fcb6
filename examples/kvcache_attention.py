"""FlashAttention over a paged KV cache, and the kernel that appends to one.

    q, qv             [query tokens, heads, head_dim], [query tokens, heads, value_head_dim]
    k_cache, v_cache  [pages, page_size, kv_heads, head_dim or value_head_dim]
    cu_seqlens_q      [sequences + 1]
    block_table       [sequences, pages per sequence]
    k_begins, k_ends  [sequences]; the range of positions that each sequence attends to
    out               [query tokens, heads, value_head_dim]
    lse               [heads, query tokens], float32

A cache without pages is the case of one page for each sequence. `flash_attention.py` and
`varlen_attention.py` have the functions to call.
"""

from typing import Any

import helion
import helion.language as hl
import torch
from torch import Tensor

from helion_pallas.examples import online_softmax as softmax
from helion_pallas.examples import paging
from helion_pallas.examples.arguments import (
    fold_scale_sign,
    get_cache_dtypes,
    require_dtype,
    require_floats,
    require_integers,
    require_offsets,
    require_range,
    require_shapes,
)
from helion_pallas.examples.arrays import cast_array, make_range
from helion_pallas.examples.flash_options import (
    FP8_DTYPES,
    FlashOptions,
    ScoreOptions,
    compute_used_ends,
    is_fp8,
)
from helion_pallas.examples.flash_scores import add_alibi_bias, make_attention_mask


def apply_descale(x: Tensor, descale: Tensor | None, b: Any, kv_head: Any) -> Tensor:
    """Return `x * descale[b, kv_head]`, or `x` if `descale` is None."""
    return x if descale is None else x * hl.load(descale, [b, kv_head])


@helion.kernel(static_shapes=True)
def kvcache_forward(
    q: Tensor,
    qv: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    seqused_q: Tensor | None,
    block_table: Tensor,
    k_begins: Tensor | None,
    k_ends: Tensor,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    alibi_slopes: Tensor | None,
    window_left: hl.constexpr,
    window_right: hl.constexpr,
    softcap: hl.constexpr,
) -> tuple[Tensor, Tensor]:
    """Return `out` and `lse`, with the shapes in the module's docstring. `scale` is positive."""
    head_count, group_size, page_size = q.size(1), q.size(1) // k_cache.size(2), k_cache.size(1)
    keys, values = k_cache.flatten(0, 1), v_cache.flatten(0, 1)
    row_sinks = softmax.broadcast_sinks(sinks, q.size(0))
    out = q.new_zeros([q.size(0), head_count, values.size(2)])
    lse = q.new_zeros([q.size(0), head_count], dtype=torch.float32)
    for b, h in hl.grid([k_ends.size(0), head_count]):
        logit_scale = softmax.get_logit_scale(scale, softcap)
        q_begin, q_end = cu_seqlens_q[b], cu_seqlens_q[b + 1]
        if seqused_q is not None:
            q_end = torch.minimum(q_end, q_begin + seqused_q[b])
        causal_offset = k_ends[b] - q_end  # Query row r is at position r + causal_offset.
        k_begin = torch.zeros_like(causal_offset)
        if k_begins is not None:
            k_begin = k_begins[b]
        if window_left is not None:  # Keys before the first window may be NaN.
            k_begin = torch.maximum(k_begin, q_begin + causal_offset - window_left)
        for tq in hl.tile(q_begin, q_end):
            row_max, row_sum, acc = softmax.make_initial_state(tq, values.size(2))
            for tk in hl.tile(k_begin, k_ends[b]):
                slots = paging.compute_slots(block_table, b, tk.index, page_size)
                k = keys[slots, h // group_size, :].to(q.dtype)
                v = values[slots, h // group_size, :].to(q.dtype)
                s = hl.dot(q[tq, h, :], k.T, out_dtype=torch.float32)
                s = apply_descale(s, k_descale, b, h // group_size)
                if qv is not None:
                    value_scores = hl.dot(qv[tq, h, :], v.T, out_dtype=torch.float32)
                    s = s + apply_descale(value_scores, v_descale, b, h // group_size)
                s = apply_descale(s, q_descale, b, h // group_size)
                s = softmax.apply_softcap(s, scale, softcap)
                relative_position = tk.index[None, :] - (tq.index + causal_offset)[:, None]
                s = add_alibi_bias(s, alibi_slopes, b, h, relative_position, logit_scale)
                mask = make_attention_mask(relative_position, window_left, window_right)
                s = softmax.apply_mask(s, mask, float("-inf"))
                row_max, row_sum, acc = softmax.update_softmax(
                    row_max, row_sum, acc, s, v, logit_scale
                )
            sink = softmax.load_row_sinks(row_sinks, tq, h)
            out_tile, lse_tile = softmax.normalize_output(row_max, row_sum, acc, logit_scale, sink)
            out[tq, h, :] = apply_descale(out_tile, v_descale, b, h // group_size).to(out.dtype)
            lse[tq, h] = lse_tile
    return out, lse.T


@helion.kernel(static_shapes=True)
def append_to_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    offsets: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
) -> tuple[Tensor, Tensor]:
    """Store each sequence's rows of `k` and `v` from position `cache_seqlens` of the caches."""
    page_size = k_cache.size(1)
    keys = k_cache.view(-1, k_cache.size(2), k_cache.size(3))
    values = v_cache.view(-1, v_cache.size(2), v_cache.size(3))
    for b in hl.grid(cache_seqlens.size(0)):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            positions = t.index + (cache_seqlens[b] - offsets[b])
            slots = paging.compute_slots(block_table, b, positions, page_size)
            keys[slots, :, :] = k[t, :, :]
            values[slots, :, :] = v[t, :, :]
    return k_cache, v_cache


def prepare_arguments(
    q: Any,
    caches: tuple[Any, Any],
    cu_seqlens_q: Any,
    key_ranges: tuple[Any, Any],
    softmax_scale: float | None,
    scores: ScoreOptions,
    options: FlashOptions,
) -> dict[str, Any]:
    """Validate a call, and return the arguments of `kvcache_forward` by name.

    `caches` is `(k_cache, v_cache)`, and `key_ranges` is `(k_begins, k_ends)`.
    """
    (k_cache, v_cache), (k_begins, k_ends), qv = caches, key_ranges, options.qv
    # As upstream, a descale factor applies only to an fp8 array.
    descales = {
        name: getattr(options, name) if is_fp8(array) else None
        for name, array in (("q_descale", q), ("k_descale", k_cache), ("v_descale", v_cache))
    }
    q, qv = (cast_array(x, "bfloat16") if is_fp8(x) else x for x in (q, qv))
    sizes = _check_arrays(q, qv, k_cache, v_cache, options.learnable_sink)
    sequence_count = require_offsets("cu_seqlens_q", cu_seqlens_q) - 1
    require_integers("block_table", options.block_table, [sequence_count, None])
    for name, lengths in (("cache_leftpad", k_begins), ("seqused_q", options.seqused_q)):
        if lengths is not None:
            require_integers(name, lengths, [sequence_count])
            require_range(name, lengths, 0)
    for name, descale in descales.items():
        if descale is not None:
            require_dtype(name, descale, "float32")
            if list(descale.shape) != (shape := [sequence_count, sizes["Hkv"]]):
                raise ValueError(f"`{name}` must have shape {shape}; got {list(descale.shape)}")
    if softmax_scale is None:
        softmax_scale = (sizes["D"] + (0 if qv is None else sizes["Dv"])) ** -0.5
    qv = None if qv is None else fold_scale_sign(qv, softmax_scale)[0]
    q, scale = fold_scale_sign(q, softmax_scale)
    return {
        **{"q": q, "qv": qv, "k_cache": k_cache, "v_cache": v_cache, "cu_seqlens_q": cu_seqlens_q},
        **{"seqused_q": options.seqused_q, "block_table": options.block_table},
        **{"k_begins": k_begins, "k_ends": k_ends, **descales},
        **{"sinks": options.learnable_sink, "scale": scale, **scores._asdict()},
    }


def resolve_packed_keys(
    k: Any, v: Any, cu_seqlens_k: Any, sequence_count: int, options: FlashOptions
) -> tuple[tuple[Any, Any], tuple[Any, Any], FlashOptions]:
    """Return the `caches`, `key_ranges` and `options` for the keys of `flash_attn_varlen_func`."""
    lengths = options.seqused_k
    if lengths is not None:
        require_integers("seqused_k", lengths, [sequence_count])
        require_range("seqused_k", lengths, 0)
    if options.block_table is not None and lengths is not None:
        require_integers("block_table", options.block_table, [sequence_count, None])
        page_size = require_shapes(k=(k, "pages page_size Hkv D"))["page_size"]
        require_range("seqused_k", lengths, 0, options.block_table.shape[1] * page_size)
        return (k, v), (None, lengths), options
    if cu_seqlens_k is None:
        raise ValueError("`block_table` needs `seqused_k` or `cu_seqlens_k`")
    require_offsets("cu_seqlens_k", cu_seqlens_k, sequence_count + 1)
    begins, ends = cu_seqlens_k[:-1], cu_seqlens_k[1:]
    if options.block_table is not None:
        require_range("diff(cu_seqlens_k)", ends - begins, 0)
        return (k, v), (None, ends - begins), options
    # Packed keys are a cache of one page, which all the sequences share.
    require_shapes(k=(k, "Tk Hkv D"), v=(v, "Tk Hkv Dv"))
    options = options._replace(block_table=make_range(k, sequence_count, 0)[:, None])
    return (k[None], v[None]), (begins, compute_used_ends(k, cu_seqlens_k, lengths)), options


def _check_arrays(q: Any, qv: Any, k_cache: Any, v_cache: Any, sinks: Any) -> dict[str, int]:
    require_floats(q=q, **({} if qv is None else {"qv": qv}))
    require_dtype("k_cache", k_cache, *get_cache_dtypes(q), *FP8_DTYPES)
    require_dtype("v_cache", v_cache, *get_cache_dtypes(q), *FP8_DTYPES)
    optional_arrays = {"qv": (qv, "Tq H Dv"), "learnable_sink": (sinks, "H")}
    sizes = require_shapes(
        q=(q, "Tq H D"),
        k_cache=(k_cache, "pages page_size Hkv D"),
        v_cache=(v_cache, "pages page_size Hkv Dv"),
        **{name: entry for name, entry in optional_arrays.items() if entry[0] is not None},
    )
    if not sizes["Hkv"] or sizes["H"] % sizes["Hkv"]:
        raise ValueError(
            f"`q` has {sizes['H']} heads, not a multiple of the {sizes['Hkv']} of `k_cache`"
        )
    return dict(sizes)

"""FlashAttention's three functions, to import in place of `flash_attn`.

    q, out            [batch, queries, heads, head_dim or value_head_dim]
    k, v              [batch, keys, kv_heads, head_dim or value_head_dim]
    k_cache, v_cache  [cache batch, capacity, kv_heads, ...], or [pages, page_size, kv_heads, ...]
    lse               [batch, heads, queries], float32

Positional arguments are in FlashAttention-2's order. `flash_options.py` lists the other keywords.
"""

import numbers
from typing import Any

import numpy as np
from torch import Tensor

import helion_pallas as hp
from helion_pallas.examples import kvcache_attention, rotary
from helion_pallas.examples.arguments import (
    apply_autocast,
    get_dtype_name,
    reject_options,
    require_between,
    require_dtype,
    require_integer,
    require_integers,
    require_offsets,
    require_range,
    require_shapes,
)
from helion_pallas.examples.arrays import compute_positions, convert_like, make_range
from helion_pallas.examples.flash_options import (
    format_results,
    parse_options,
    parse_score_options,
    require_out_option,
)
from helion_pallas.examples.varlen_attention import flash_attn_varlen_func

__all__ = [
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def get_scheduler_metadata(*_: Any, **__: Any) -> None:
    """Return None as the metadata for FlashAttention-3's callers. No call needs it."""


@hp.cache_calls
def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    dropout_key: Any = None,
    target: str = "auto",
    config: hp.Config | None = None,
    **keywords: Any,
) -> Any:
    """Run `flash_attn_varlen_func` on equal-length sequences, shaped as this module documents."""
    options = parse_options(keywords)
    reject_options(block_table=options.block_table is not None)
    q, k, v = apply_autocast(q, k, v)
    require_shapes(q=(q, "B Sq H D"), k=(k, "B Sk Hkv D"), v=(v, "B Sk Hkv Dv"))
    require_out_option(options, q, v)
    inner_options = options._replace(
        qv=_merge_batch_axis(options.qv), out=None, return_softmax_lse=True, fa_version=None
    )
    out, lse = flash_attn_varlen_func(
        *(_merge_batch_axis(x) for x in (q, k, v)),
        *(_make_batch_offsets(x) for x in (q, k)),
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        dropout_key=dropout_key,
        target=target,
        config=config,
        **inner_options._asdict(),
    )
    return format_results(*_split_batch_axis(out, lse, q), options, return_attn_probs)


@hp.cache_calls
def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    block_table: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Any = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    cu_seqlens_q: Any = None,
    cu_seqlens_k_new: Any = None,
    target: str = "auto",
    config: hp.Config | None = None,
    **keywords: Any,
) -> Any:
    """Append `k` and `v`, if given, at positions `cache_seqlens` of the caches, and attend.

    The module's docstring has the shapes. With `cu_seqlens_q` or `cu_seqlens_k_new`, the queries or
    the new keys are packed as in `flash_attn_varlen_func`. The rotary tables apply to `q` and `k`.

    Returns `out`, or `(out, lse)`. Torch caches are updated in place. JAX caches that are updated
    are donated, and the new `k_cache` and `v_cache` follow the other results.
    """
    options = parse_options(
        keywords, block_table=block_table, return_softmax_lse=return_softmax_lse
    )
    reject_options(seqused_k=options.seqused_k is not None)
    q, qv = apply_autocast(q, options.qv)
    require_shapes(k_cache=(k_cache, "pages page_size Hkv D"))
    queries, q_offsets = _pack_tokens("q", q, "cu_seqlens_q", cu_seqlens_q)
    require_out_option(options, q, v_cache)
    batch_size = len(q_offsets) - 1
    table = _resolve_block_table(options.block_table, cache_batch_idx, k_cache, batch_size)
    capacity = table.shape[1] * k_cache.shape[1]
    k_ends = cache_seqlens = _resolve_lengths(cache_seqlens, capacity, q, batch_size)
    scores = parse_score_options(
        alibi_slopes, window_size, causal, softcap, batch_size, queries.shape[1]
    )
    has_new_keys = k is not None or v is not None
    if has_new_keys:
        k, v, k_offsets = _pack_new_tokens(k, v, k_cache, v_cache, cu_seqlens_k_new, batch_size)
        k_ends = convert_like(cache_seqlens, q) + convert_like(k_offsets[1:] - k_offsets[:-1], q)
        _check_tables(q_offsets, len(queries), table, k_ends, *k_cache.shape[:2])
    if rotary_cos is not None or rotary_sin is not None:
        _check_rotary_tables(rotary_cos, rotary_sin, has_new_keys, capacity, q.shape[-1])
        # Without a causal mask or a window, every query is at the first new position.
        q_step = int((scores.window_left, scores.window_right) != (None, None))
        q_positions = compute_positions(queries, q_offsets[:-1], cache_seqlens, q_step)
        k_positions = compute_positions(k, k_offsets[:-1], cache_seqlens)
        queries, k = (
            rotary.apply_rotary(x, rotary_cos, rotary_sin, positions, rotary_interleaved)
            for x, positions in ((queries, q_positions), (k, k_positions))
        )
    arguments = kvcache_attention.prepare_arguments(
        *(queries, (k_cache, v_cache), q_offsets, (cache_leftpad, k_ends), softmax_scale, scores),
        options._replace(block_table=table, qv=_merge_batch_axis(qv) if q.ndim == 4 else qv),
    )
    if has_new_keys:
        append = hp.compile(kvcache_attention.append_to_cache, target)
        caches = append(k, v, k_cache, v_cache, k_offsets, table, cache_seqlens)
        arguments["k_cache"], arguments["v_cache"] = caches
    out, lse = hp.compile(kvcache_attention.kvcache_forward, target, config)(*arguments.values())
    if q.ndim == 4:
        out, lse = _split_batch_axis(out, lse, q)
    results = format_results(out, lse, options, return_attn_probs=False)
    if not has_new_keys or isinstance(out, Tensor):
        return results
    return (*results, *caches) if options.return_softmax_lse else (results, *caches)


def _merge_batch_axis(x: Any) -> Any:
    """Return `[batch, tokens, ...]` as `[batch * tokens, ...]`, or None for None."""
    return None if x is None else x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


def _make_batch_offsets(x: Any) -> Any:
    """Return the offsets of the sequences of `_merge_batch_axis(x)`."""
    return make_range(x, x.shape[0] + 1, x.shape[1])


def _split_batch_axis(out: Any, lse: Any, q: Any) -> tuple[Any, Any]:
    """Return the packed `out` and `lse` with the batch axis of `q`."""
    batch_size, q_length, head_count, _ = q.shape
    lse = lse.reshape(head_count, batch_size, q_length).swapaxes(0, 1)
    return out.reshape(batch_size, q_length, *out.shape[1:]), lse


def _pack_tokens(name: str, x: Any, offsets_name: str, offsets: Any) -> tuple[Any, Any]:
    """Return `x` as `[tokens, heads, head_dim]`, and its offsets.

    If `offsets` is None, `x` is `[batch, tokens, heads, head_dim]`.
    """
    if offsets is None:
        require_shapes(**{name: (x, "batch tokens heads head_dim")})
        return _merge_batch_axis(x), _make_batch_offsets(x)
    require_shapes(**{name: (x, "tokens heads head_dim")})
    require_offsets(offsets_name, offsets)
    return x, offsets


def _pack_new_tokens(
    k: Any, v: Any, k_cache: Any, v_cache: Any, offsets: Any, batch_size: int
) -> tuple[Any, Any, Any]:
    """Validate the new keys and values, and return them packed, with their offsets."""
    k, v = apply_autocast(k, v, cache=k_cache)
    require_dtype("k", k, get_dtype_name(k_cache.dtype))
    require_dtype("v", v, get_dtype_name(v_cache.dtype))
    layout = "B S" if offsets is None else "T"
    require_shapes(
        k_cache=(k_cache, "pages page_size Hkv D"),
        v_cache=(v_cache, "pages page_size Hkv Dv"),
        k=(k, f"{layout} Hkv D"),
        v=(v, f"{layout} Hkv Dv"),
    )
    if offsets is not None:
        require_offsets("cu_seqlens_k_new", offsets, batch_size + 1)
        return k, v, offsets
    if k.shape[0] != batch_size:
        raise ValueError(f"`k` must have the batch size of `q`, {batch_size}; got {k.shape[0]}")
    return _merge_batch_axis(k), _merge_batch_axis(v), _make_batch_offsets(k)


def _resolve_block_table(table: Any, batch_indices: Any, k_cache: Any, batch_size: int) -> Any:
    """Return the page table. In a cache without one, each row is a page."""
    if table is not None:
        if batch_indices is not None:
            raise ValueError("`cache_batch_idx` is for a cache without a `block_table`")
        require_integers("block_table", table, [batch_size, None])
        return table
    if batch_indices is not None:
        require_integers("cache_batch_idx", batch_indices, [batch_size])
        require_range("cache_batch_idx", batch_indices, 0, len(k_cache) - 1)
        return batch_indices[:, None]
    if len(k_cache) < batch_size:
        raise ValueError(f"`k_cache` has {len(k_cache)} rows for {batch_size} sequences")
    return make_range(k_cache, batch_size)[:, None]


def _resolve_lengths(lengths: Any, capacity: int, like: Any, batch_size: int) -> Any:
    """Return `cache_seqlens` as `[batch]`. It may be one int, and None means `capacity`."""
    if lengths is None or isinstance(lengths, int | numbers.Integral):
        length = capacity if lengths is None else require_integer("cache_seqlens", lengths)
        lengths = make_range(like, batch_size, 0) + length
    require_integers("cache_seqlens", lengths, [batch_size])
    require_range("cache_seqlens", lengths, 0, capacity)
    return lengths


def _check_rotary_tables(
    cos: Any, sin: Any, has_new_keys: bool, capacity: int, head_dim: int
) -> None:
    if cos is None or sin is None or not has_new_keys:
        raise ValueError(
            "`rotary_cos` and `rotary_sin` need to be given together, with `k` and `v`"
        )
    sizes = require_shapes(rotary_cos=(cos, "positions pairs"), rotary_sin=(sin, "positions pairs"))
    if sizes["positions"] < capacity or 2 * sizes["pairs"] > head_dim:
        raise ValueError(
            f"`rotary_cos` must have at least {capacity} rows and at most {head_dim // 2} columns; "
            f"got shape {list(cos.shape)}"
        )


@hp.cache_check
def _check_tables(
    q_offsets: Any, q_count: int, table: Any, k_ends: Any, page_count: int, page_size: int
) -> None:
    """Check the host tables that attention reads, before the append changes the cache."""
    q_offsets, table, k_ends = map(hp.on_host, (q_offsets, table, k_ends))
    if q_offsets is not None:
        require_between("cu_seqlens_q", q_offsets, np.r_[0, q_offsets[:-1]], q_count)
    if table is not None and k_ends is not None:
        require_between("(cache_seqlens + new tokens)", k_ends, 0, table.shape[1] * page_size)
        is_used = np.arange(table.shape[1]) * page_size < k_ends[:, None]
        require_between("block_table", table * is_used, 0, page_count - 1)

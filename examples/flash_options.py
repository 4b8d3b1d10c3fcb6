"""The options of FlashAttention's functions, in versions 2 to 4 and the forks of vLLM and SGLang.

Every keyword is implemented, or is a tuning hint that is ignored, or raises an error if it is used.
"""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from helion_pallas.examples.arguments import (
    get_dtype_name,
    get_shape,
    reject_options,
    require_integer,
    require_integers,
    require_range,
    require_softcap,
)
from helion_pallas.examples.arrays import convert_like, get_array_module, require_destination

FP8_DTYPES = ("float8_e4m3fn", "float8_e5m2")
ALIASES = {
    "page_table": "block_table",
    "q_v": "qv",
    "return_lse": "return_softmax_lse",
    "s_aux": "learnable_sink",
    "sinks": "learnable_sink",
}
TUNING_HINTS = (
    *("max_seqlen_q", "max_seqlen_k", "min_seqlen_k", "num_splits", "seqlen_k_per_split"),
    *("scheduler_metadata", "disable_scheduler_metadata", "pack_gqa", "sm_margin", "ver"),
    *("gather_bwd_recompute_p", "gather_bwd_token_chunk", "rel_bias_prep_cache"),
)
# Each of these may be None, or the number that disables it.
UNSUPPORTED_OPTIONS = {
    **{"attention_chunk": 0, "only_qv": False, "cp_world_size": 1, "cp_rank": 0},
    **dict.fromkeys(("cp_tot_seqused_k", "dynamic_causal", "rotary_seqlens", "rel_bias")),
    **dict.fromkeys(("mask_mod", "score_mod", "score_mod_bwd", "aux_tensors", "aux_scalars")),
    **dict.fromkeys(("aux_tensor_leading_dims", "gather_kv_indices", "gather_kv_valid_length")),
    **dict.fromkeys(("block_sparse_tensors", "block_sparse_tensors_bwd")),
    **dict.fromkeys(("output_scale", "scales", "sfq", "sfk", "sfv")),
}


class FlashOptions(NamedTuple):
    """The keywords that FlashAttention's functions share."""

    block_table: Any = None
    """`[sequences, pages per sequence]`. Keys and values are then `[pages, page_size, ...]`."""
    seqused_q: Any = None
    """`[sequences]`: how many of each sequence's first queries are used."""
    seqused_k: Any = None
    """`[sequences]`: how many of each sequence's first keys are used."""
    qv: Any = None
    """Queries of `value_head_dim`, whose products with the values are added to the scores."""
    q_descale: Any = None
    """`[sequences, kv_heads]` float32 factors of fp8 queries. They apply to no other dtype."""
    k_descale: Any = None
    v_descale: Any = None
    learnable_sink: Any = None
    """`[heads]`: the logit of one more key, whose value is zero."""
    out: Any = None
    """A tensor to which the output is copied."""
    return_softmax_lse: bool = False
    fa_version: int | None = None
    """With 2, a row with no key has FlashAttention-2's lse of +inf, in place of -inf."""


class ScoreOptions(NamedTuple):
    """The validated options that define a score, in the form that the kernels take."""

    alibi_slopes: Any
    window_left: int | None
    window_right: int | None
    softcap: float | None


def parse_options(keywords: Mapping[str, Any], **named: Any) -> FlashOptions:
    """Return the options in a function's `**keywords` and in its own `named` parameters."""
    for keyword, value in keywords.items():
        name = ALIASES.get(keyword, keyword)
        if name in UNSUPPORTED_OPTIONS:
            is_disabled = isinstance(value, int) and value == UNSUPPORTED_OPTIONS[name]
            reject_options(**{name: value is not None and not is_disabled})
        elif name not in FlashOptions._fields:
            if name not in TUNING_HINTS:
                raise TypeError(f"got an unexpected keyword argument '{keyword}'")
        elif value is not None and value is not False:
            if named.get(name) is not None and named[name] is not False:
                raise TypeError(f"`{name}` is given twice, under different names")
            named[name] = value
    options = FlashOptions(**named)
    if options.fa_version not in (None, 2, 3, 4):
        raise ValueError(f"`fa_version` must be 2, 3 or 4; got {options.fa_version!r}")
    return options


def parse_score_options(
    alibi_slopes: Any,
    window_size: Any,
    causal: bool,
    softcap: float | None,
    sequence_count: int,
    head_count: int,
) -> ScoreOptions:
    """Validate the options of the scores. A window side that is None or negative is unlimited."""
    if alibi_slopes is not None:
        if tuple(alibi_slopes.shape) not in ((head_count,), (sequence_count, head_count)):
            raise ValueError(
                f"`alibi_slopes` must have shape [{head_count}] or "
                f"[{sequence_count}, {head_count}]; got {list(alibi_slopes.shape)}"
            )
        alibi_slopes = alibi_slopes.reshape(-1, head_count)
    window_size = (None, None) if window_size is None else window_size
    if not isinstance(window_size, Sequence) or len(window_size) != 2:
        raise ValueError(f"`window_size` must be a pair (left, right); got {window_size!r}")
    left, right = (_parse_window_side(side) for side in window_size)
    cap = require_softcap("softcap", softcap)
    return ScoreOptions(alibi_slopes, left, 0 if causal else right, cap)


def _parse_window_side(side: Any) -> int | None:
    if side is None or (isinstance(side, int | numbers.Integral) and int(side) < 0):
        return None
    return require_integer("window_size", side)


def compute_used_ends(like: Any, offsets: Any, used_lengths: Any) -> Any:
    """Return the end of each sequence's first `used_lengths` rows. None means all its rows."""
    offsets = convert_like(offsets, like)
    if used_lengths is None:
        return offsets[1:]
    used_ends = offsets[:-1] + convert_like(used_lengths, like)
    return get_array_module(like).minimum(used_ends, offsets[1:])


def separate_unused_rows(
    like: Any, q_offsets: Any, k_offsets: Any, options: FlashOptions
) -> tuple[Any, Any]:
    """Return offsets that split each sequence in three: used rows, unused queries, unused keys."""
    for name, lengths in (("seqused_q", options.seqused_q), ("seqused_k", options.seqused_k)):
        if lengths is not None:
            require_integers(name, lengths, [len(q_offsets) - 1])
            require_range(name, lengths, 0)
    q_offsets, k_offsets = convert_like(q_offsets, like), convert_like(k_offsets, like)
    q_ends = compute_used_ends(like, q_offsets, options.seqused_q)
    k_ends = compute_used_ends(like, k_offsets, options.seqused_k)
    array_module = get_array_module(like)
    q_parts = array_module.stack([q_ends, q_offsets[1:], q_offsets[1:]], 1).flatten()
    k_parts = array_module.stack([k_ends, k_ends, k_offsets[1:]], 1).flatten()
    return (
        array_module.concatenate([q_offsets[:1], q_parts]),
        array_module.concatenate([k_offsets[:1], k_parts]),
    )


def is_fp8(array: Any) -> bool:
    """Return whether `array` is an array of 8-bit floats."""
    return hasattr(array, "dtype") and get_dtype_name(array.dtype) in FP8_DTYPES


def require_out_option(options: FlashOptions, q: Any, v: Any) -> None:
    """Require `options.out`, if given, to have the shape and dtype of the output."""
    if options.out is not None:
        dtype_name = "bfloat16" if is_fp8(q) else get_dtype_name(q.dtype)
        require_destination(options.out, q, (*get_shape(q)[:-1], v.shape[-1]), dtype_name)


def format_results(out: Any, lse: Any, options: FlashOptions, return_attn_probs: bool) -> Any:
    """Return `out`, `(out, lse)` or `(out, lse, None)`, as the caller's flags request."""
    if options.out is not None:
        out = options.out.copy_(out)
    if not (options.return_softmax_lse or return_attn_probs):
        return out
    if options.fa_version == 2:
        lse = get_array_module(lse).where(lse == float("-inf"), float("inf"), lse)
    return (out, lse) if options.return_softmax_lse else (out, lse, None)

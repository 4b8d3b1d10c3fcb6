"""An attention backend for transformers, for training and generation.

After `register_attention()`, load a model with `attn_implementation="helion_pallas"`. Padded and
packed batches run on varlen attention, with no work for the padding. Any other boolean mask runs on
blocked attention.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import helion_pallas as hp
from helion_pallas.examples.arguments import reject_options
from helion_pallas.examples.blocked_attention import flash_attention_block_masked
from helion_pallas.examples.varlen_attention import flash_attn_varlen_func

try:
    import transformers
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "this backend needs transformers: pip install 'helion_pallas[models]'", name=error.name
    ) from None

from helion_pallas.examples import transformers_masks as masks

# Keywords by which a model changes the scores or the keys, outside the mask.
UNSUPPORTED_OPTIONS = ("position_bias", "indices", "block_indices", "cache")


def register_attention(
    name: str = "helion_pallas", *, target: str = "auto", config: hp.Config | None = None
) -> None:
    """Make `attn_implementation=name` select these kernels, compiled for `target` with `config`."""
    attention_function = functools.partial(compute_attention, {"target": target, "config": config})
    transformers.AttentionInterface.register(name, attention_function)
    transformers.AttentionMaskInterface.register(name, masks.build_mask)


def compute_attention(
    compile_options: dict[str, Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: masks.VarlenMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Return the `[batch, queries, heads, value_head_dim]` output, and None for the weights.

    `query`, `key` and `value` are `[batch, heads, tokens, head_dim]`.
    """
    reject_options(**{name: options.get(name) is not None for name in UNSUPPORTED_OPTIONS})
    reject_options(output_attentions=bool(options.get("output_attentions")))
    scale = query.size(3) ** -0.5 if scaling is None else scaling
    sinks, softcap = options.get("s_aux", options.get("sinks")), options.get("softcap") or None
    if isinstance(attention_mask, Tensor):
        if dropout:
            raise NotImplementedError(
                f"attention dropout of {dropout} needs a padding, causal, sliding-window or packed "
                "mask; set the model's attention dropout to 0"
            )
        out = _attend_with_dense_mask(
            query * scale, key, value, attention_mask, cap=softcap, sinks=sinks, **compile_options
        )
        return out, None
    if attention_mask is None:
        # As in transformers' SDPA backend, `is_causal` aligns the first query with the first key.
        is_causal = options.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if is_causal := is_causal and query.size(2) > 1:
            key, value = key[:, :, : query.size(2)], value[:, :, : query.size(2)]
        mask = masks.make_unpadded_mask(query, len(query), query.size(2), key.size(2))
        mask.window_size = None, 0 if is_causal else None
    else:
        mask = attention_mask
    out = _attend_with_varlen_mask(
        *(query, key, value, mask),
        _get_offsets(mask, options),
        dropout_p=dropout,
        softmax_scale=scale,
        softcap=softcap,
        learnable_sink=sinks,
        **compile_options,
    )
    return out, None


def _get_offsets(mask: masks.VarlenMask, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Return the query and key offsets: those of a collator in `options`, or those of `mask`."""
    if options.get("cu_seq_lens_q") is not None and mask.k_indices is None:
        return options["cu_seq_lens_q"], options["cu_seq_lens_k"]
    position_ids: Any = options.get("position_ids")
    if mask.accepts_position_ids and getattr(position_ids, "shape", ())[1:] == mask.shape[3:]:
        # Within a sequence, a token's position id minus its index is constant.
        mask.split_rows(position_ids - torch.arange(mask.shape[3], device=position_ids.device))
    return mask.cu_seqlens_q, mask.cu_seqlens_k


def _attend_with_varlen_mask(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: masks.VarlenMask,
    offsets: tuple[Tensor, Tensor],
    **options: Any,
) -> Tensor:
    """Remove the padding, attend, and return `[batch, queries, heads, value_head_dim]`."""
    batch_size, _, q_length, _ = query.shape
    if mask.shape != (expected := (batch_size, 1, q_length, key.size(2))):
        raise ValueError(f"`attention_mask` must have shape {expected}; got {mask.shape}")
    q, k, v = (
        x.transpose(1, 2).flatten(0, 1) if indices is None else x.transpose(1, 2)[indices]
        for x, indices in ((query, mask.q_indices), (key, mask.k_indices), (value, mask.k_indices))
    )
    q_offsets, k_offsets = (x.to(query.device) for x in offsets)
    out = flash_attn_varlen_func(
        q, k, v, q_offsets, k_offsets, window_size=mask.window_size, **options
    )
    if mask.q_indices is None:
        return out.unflatten(0, (batch_size, q_length))
    return out.new_zeros(batch_size, q_length, *out.shape[1:]).index_put_(mask.q_indices, out)


def _attend_with_dense_mask(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: Any
) -> Tensor:
    """Attend under a `[batch, 1, queries, keys]` mask, which is boolean or additive."""
    if mask.ndim != 4 or mask.size(1) != 1:
        raise NotImplementedError(
            f"`attention_mask` must have shape [batch, 1, queries, keys]; got {list(mask.shape)}"
        )
    if mask.dtype != torch.bool:
        if not ((mask == 0) | (mask <= -1e4)).all():
            raise NotImplementedError(
                "an additive `attention_mask` must hold only 0 and values of at most -1e4"
            )
        mask = mask == 0
    (batch_size, _, q_length, _), kv_length = query.shape, key.size(2)
    mask = mask[:, 0, :, :kv_length].expand(batch_size, q_length, kv_length)
    if q_length < kv_length:  # A growing cache then compiles once for each power of two.
        padding = (1 << (kv_length - 1).bit_length()) - kv_length
        key, value = (F.pad(x, (0, 0, 0, padding)) for x in (key, value))
        mask = F.pad(mask, (0, padding))
    out = flash_attention_block_masked(query, key, value, None, 1, 1, mask, **options)
    return out.transpose(1, 2).contiguous()

"""DeepGEMM's entry point for the logits of `mqa_logits.py`, which adds MXFP8 and MXFP4 formats.

    q[0]      [sequences, next n, heads, head_dim] fp8, or [..., head_dim / 2] int8 of fp4 pairs
    q[1]      [sequences, next n, heads] int32; byte i is the e8m0 scale of channels 32 * i onwards
    kv_cache  [pages, page_size, 1, bytes of a key + 4], uint8

A page holds all its keys, in the format of `q[0]`, and then their scales, in that of `q[1]`.
"""

from collections.abc import Sequence
from typing import Any

import helion
import helion.language as hl
import torch
from torch import Tensor

import helion_pallas as hp
from helion_pallas.examples import mqa_logits, paging
from helion_pallas.examples.arguments import (
    require_dtype,
    require_integer,
    require_page_shape,
    require_shapes,
)
from helion_pallas.examples.arrays import cast_array, view_bytes
from helion_pallas.examples.microscaling import dequantize_rows

GROUP_SIZE = 32


def view_rows(x: Tensor, row_bytes: int, is_fp4: bool) -> Tensor:
    """Return the uint8 `x` as `[rows, row_bytes]`: uint8 if `is_fp4`, and otherwise fp8."""
    rows = x.view(-1, row_bytes)
    return rows if is_fp4 else rows.view(torch.float8_e4m3fn)


@helion.kernel(static_shapes=True)
def microscaled_logits(
    q: Tensor,
    q_scales: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    head_dim: hl.constexpr,
    max_context_len: hl.constexpr,
) -> Tensor:
    """Return the bfloat16 `[sequences * next n, max_context_len]` logits.

    `q` is uint8, and `q_scales` is `[sequences, next n, heads, 4]` uint8.
    """
    batch_size, next_n, head_count, key_bytes = q.size()
    page_size, is_fp4 = kv_cache.size(1), key_bytes < head_dim
    queries = view_rows(q, key_bytes, is_fp4).view(q.size())
    keys, key_scales = view_rows(kv_cache, key_bytes, is_fp4), kv_cache.view(-1, 4)
    page_bytes, scale_offset = page_size * (key_bytes + 4), page_size * key_bytes // 4
    key_stride, scale_stride = page_bytes // key_bytes, page_bytes // 4
    head_weights = weights.view(batch_size, next_n, head_count)
    logits = weights.new_full([batch_size, next_n, max_context_len], float("-inf"))
    for b, t in hl.grid([batch_size, next_n]):
        length, max_length = mqa_logits.load_context_lengths(context_lens, b, t, next_n)
        q_tile = dequantize_rows(queries[b, t, :, :], q_scales[b, t, :, :], head_dim, GROUP_SIZE)
        for tk in hl.tile(max_length):
            key_slots = paging.compute_slots(block_table, b, tk.index, page_size, key_stride)
            scale_slots = paging.compute_slots(block_table, b, tk.index, page_size, scale_stride)
            scales = key_scales[scale_slots + scale_offset, :]
            k = dequantize_rows(keys[key_slots, :], scales, head_dim, GROUP_SIZE)
            s = hl.dot(q_tile, k.T, out_dtype=torch.float32)
            row = (torch.relu(s) * head_weights[b, t, :][:, None]).sum(0)
            logits[b, t, tk] = torch.where(tk.index < length, row, float("-inf"))
    return logits.view(batch_size * next_n, max_context_len).to(torch.bfloat16)


@hp.cache_calls
def fp8_fp4_paged_mqa_logits(
    q: Sequence[Any],
    kv_cache: Any,
    weights: Any,
    context_lens: Any,
    block_table: Any,
    schedule_meta: Any,
    max_context_len: int,
    indices: Any = None,
    *,
    target: str = "auto",
    config: hp.Config | None = None,
) -> Any:
    """Return paged MQA logits as DeepGEMM does. Logits past a row's context are -inf.

    With `q = (values, None)` it is `fp8_paged_mqa_logits`. Otherwise the module's docstring has the
    formats, `weights` may be bfloat16, and the logits are bfloat16. `schedule_meta` and `indices`
    are scheduling hints, and are ignored.
    """
    if not isinstance(q, Sequence) or len(q) != 2:
        raise ValueError(f"`q` must be a pair (values, scales or None); got {type(q).__name__}")
    values, scales = q
    if scales is None:
        return mqa_logits.fp8_paged_mqa_logits(
            *(values, kv_cache, weights, context_lens, block_table, None, max_context_len),
            indices=indices,
            target=target,
            config=config,
        )
    is_fp4 = require_dtype("q[0]", values, mqa_logits.FP8, "int8", "uint8") != mqa_logits.FP8
    require_dtype("q[1]", scales, "int32")
    require_shapes(**{"q[0]": (values, "B N H D"), "q[1]": (scales, "B N H")})
    require_dtype("weights", weights, "bfloat16", "float32")
    weights = cast_array(weights, "float32")
    key_bytes = mqa_logits.check_arguments(values, weights, context_lens, block_table, indices)
    head_dim = key_bytes * (2 if is_fp4 else 1)
    if head_dim not in (32, 64, 128):
        raise ValueError(f"`q[0]` must have a head_dim of 32, 64 or 128; got {head_dim}")
    require_dtype("kv_cache", kv_cache, "uint8")
    require_page_shape("kv_cache", kv_cache, (1, key_bytes + 4))
    if 4 * kv_cache.shape[1] % key_bytes:
        raise ValueError(
            f"`kv_cache` must have a page size that is a multiple of {key_bytes // 4}; "
            f"got {kv_cache.shape[1]}"
        )
    column_count = require_integer("max_context_len", max_context_len)
    values, scales = view_bytes(values), view_bytes(scales).reshape(*scales.shape, 4)
    return hp.compile(microscaled_logits, target, config)(
        values, scales, kv_cache, weights, context_lens, block_table, head_dim, column_count
    )

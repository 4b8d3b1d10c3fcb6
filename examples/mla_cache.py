"""The token formats of MLA's cache.

    head_dim  token      contents
    any       floats     the latent values, then any rotary ones
    576       656 bytes  512 fp8 latent values, a float32 scale for each 128, 64 bfloat16 rotary
    512       528 bytes  512 fp8 values, then an e8m0 scale for each 32
    512       288 bytes  512 fp4 values, then an fp8 scale for each 16

On a TPU, XLA copies a cache whose last two axes do not fill whole tiles. `get_cache_shape` returns
a shape that it does not copy, in which each token is padded at its end with arbitrary values. A
token may also be flat, or split in as many rows as a 32-bit word has elements, such as `[2, 288]`.
"""

from typing import Any

import helion.language as hl
import torch
from torch import Tensor

from helion_pallas.examples import microscaling
from helion_pallas.examples.arguments import (
    get_bit_width,
    get_cache_dtypes,
    require_dtype,
    require_page_shape,
)
from helion_pallas.examples.arrays import view_bytes

LATENT_DIM, ROTARY_DIM, SCALE_GROUP_SIZE = 512, 64, 128
ROTARY_OFFSET = LATENT_DIM + 4 * (LATENT_DIM // SCALE_GROUP_SIZE)
TOKEN_BYTES = ROTARY_OFFSET + 2 * ROTARY_DIM
FP8_TOKEN_BYTES = LATENT_DIM + LATENT_DIM // 32
FP4_TOKEN_BYTES = LATENT_DIM // 2 + LATENT_DIM // 16
BYTE_DTYPES = ("uint8", "int8", "float8_e4m3fn")

type CacheFields = tuple[Tensor | None, Tensor | None, Tensor | None]


def get_cache_shape(
    page_count: int, page_size: int, token_size: int, dtype: Any, *, is_sparse: bool = False
) -> tuple[int, ...]:
    """Return the TPU shape of a cache whose tokens have `token_size` elements of `dtype`.

    Dense attention copies whole pages, so a token is one row of lanes. Sparse attention copies
    single tokens, so a token is split over the rows that share a 32-bit word.
    """
    part_count = 32 // get_bit_width(dtype) if is_sparse else 1
    lane_count = -(-token_size // (part_count * 128)) * 128
    token_shape = (part_count, lane_count) if is_sparse else (lane_count,)
    return page_count, page_size, *token_shape


def split_cache_fields(cache: Tensor | None, latent_dim: int, head_dim: int) -> CacheFields:
    """Return `[slots, n]` views of a cache's latent values, their scales and its rotary values.

    A field that the format lacks is None. All three are None if `cache` is None.
    """
    if cache is None:
        return None, None, None
    tokens, has_rotary = cache.view(cache.size(0) * cache.size(1), -1), head_dim > latent_dim
    if cache.dtype != torch.uint8:
        return tokens[:, :latent_dim], None, tokens[:, latent_dim:head_dim] if has_rotary else None
    if tokens.size(1) < FP8_TOKEN_BYTES:
        scales = tokens[:, LATENT_DIM // 2 : FP4_TOKEN_BYTES].view(torch.float8_e4m3fn)
        return tokens[:, : LATENT_DIM // 2], scales, None
    latent = tokens[:, :LATENT_DIM].view(torch.float8_e4m3fn)
    if not has_rotary:
        return latent, tokens[:, LATENT_DIM:FP8_TOKEN_BYTES], None
    scales = tokens[:, LATENT_DIM:ROTARY_OFFSET].view(torch.float32)
    return latent, scales, tokens[:, ROTARY_OFFSET:TOKEN_BYTES].view(torch.bfloat16)


def load_latent(latent: Any, scales: Tensor | None, slots: Tensor, mask: Tensor | None) -> Tensor:
    """In a kernel, return the dequantized `[keys, latent_dim]` values at `slots`."""
    if latent.dtype == torch.uint8:
        chunks = [hl.load(latent, [slots, slice(i, i + 64)], mask) for i in (0, 64, 128, 192)]
        values = microscaling.decode_e2m1(chunks, LATENT_DIM)
    else:
        values = hl.load(latent, [slots, slice(None)], mask)
    if scales is None:
        return values
    token_scales = hl.load(scales, [slots, slice(None)], mask)
    if scales.dtype != torch.float32:
        group_size = 32 if scales.dtype == torch.uint8 else 16
        return microscaling.dequantize_rows(values, token_scales, LATENT_DIM, group_size)
    scale_group = hl.arange(LATENT_DIM).unsqueeze(0) // SCALE_GROUP_SIZE
    scale_index = hl.arange(LATENT_DIM // SCALE_GROUP_SIZE).unsqueeze(0)
    value_scales = hl.zeros([1, 1])
    for i in range(LATENT_DIM // SCALE_GROUP_SIZE):
        group_scale = torch.where(scale_index == i, token_scales, 0.0).sum(1)
        value_scales = torch.where(scale_group == i, group_scale.unsqueeze(1), value_scales)
    return (values.float() * value_scales).to(torch.bfloat16)


def require_cache(name: str, cache: Any, q: Any, is_quantized: bool) -> Any:
    """Require one of the module's formats for the queries `q`. Return `cache`, with uint8 bytes."""
    require_dtype(name, cache, *(BYTE_DTYPES if is_quantized else get_cache_dtypes(q)))
    token_sizes = [q.shape[-1]]
    if is_quantized:
        has_rotary = q.shape[-1] > LATENT_DIM
        token_sizes = [TOKEN_BYTES] if has_rotary else [FP8_TOKEN_BYTES, FP4_TOKEN_BYTES]
    packing = 4 // cache.dtype.itemsize
    slot_shapes: list[tuple[int, ...]] = []
    for size in token_sizes:
        slot_shapes += [(1, size), (size,)]
        if size % packing == 0:
            slot_shapes.append((packing, size // packing))
        for is_sparse in (False, True):
            slot_shapes.append(get_cache_shape(1, 1, size, cache.dtype, is_sparse=is_sparse)[2:])
    require_page_shape(name, cache, *slot_shapes)
    return view_bytes(cache) if is_quantized else cache


def quantize_cache(cache: Tensor) -> Tensor:
    """Convert `[..., 576]` floats to `[..., 656]` bytes, with scales that are powers of two."""
    scale_groups = cache[..., :LATENT_DIM].float().unflatten(-1, (-1, SCALE_GROUP_SIZE))
    scales = (scale_groups.abs().amax(-1) / 448).clamp(min=1e-4).log2().ceil().exp2()
    latent = (scale_groups / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn)
    rotary = cache[..., LATENT_DIM:].bfloat16().contiguous()
    return torch.cat([x.view(torch.uint8) for x in (latent, scales, rotary)], -1)


def dequantize_cache(tokens: Tensor) -> Tensor:
    """Convert `[..., 656]` bytes to `[..., 576]` bfloat16 values."""
    latent, scales, rotary = (
        x.clone() for x in tokens.tensor_split([LATENT_DIM, ROTARY_OFFSET], -1)
    )
    scales = scales.view(torch.float32).repeat_interleave(SCALE_GROUP_SIZE, -1)
    latent = latent.view(torch.float8_e4m3fn).float() * scales
    return torch.cat([latent.bfloat16(), rotary.view(torch.bfloat16)], -1)

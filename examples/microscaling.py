"""Decode fp8 and fp4 values that have a scale for each group of channels, inside a kernel.

    e4m3  torch's float8_e4m3fn
    e2m1  a 4-bit float; a byte holds two, and the even channel is its low half
    e8m0  a byte `n` that stands for 2 ** (n - 127)

Except for e4m3 values with e4m3 scales, which no format has, each product is exact in bfloat16.
"""

from collections.abc import Sequence

import helion.language as hl
import torch
from torch import Tensor


def repeat_columns(x: Tensor, column_count: int, repeat_count: int) -> Tensor:
    """Return `x.repeat_interleave(repeat_count, 1)`, cut or tiled to `column_count` columns.

    `x` is rounded to bfloat16, and the result is float32. A matmul moves the values across lanes.
    """
    sources = hl.arange(column_count).unsqueeze(0) // repeat_count % x.size(1)
    is_source = hl.arange(x.size(1)).unsqueeze(1) == sources
    selection = torch.where(is_source, 1.0, 0.0).to(torch.bfloat16)
    return hl.dot(x.to(torch.bfloat16), selection, out_dtype=torch.float32)


def decode_e2m1(chunks: Sequence[Tensor], channel_count: int) -> Tensor:
    """Return the float32 `[rows, channel_count]` values of `[rows, channel_count / 2]` bytes.

    The bytes come in equal `chunks` of columns, which keep the matrix of `repeat_columns` small.
    """
    channels = hl.arange(channel_count).unsqueeze(0)
    pairs = hl.zeros([1, 1])
    for i, chunk in enumerate(chunks):
        repeated = repeat_columns(chunk.to(torch.int32).float(), channel_count, 2)
        pairs = torch.where(channels // (channel_count // len(chunks)) == i, repeated, pairs)
    codes = pairs.to(torch.int32) >> (channels % 2 * 4)
    magnitude_codes = (codes & 7).float()  # For 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
    magnitudes = torch.maximum(0.5 * magnitude_codes, magnitude_codes - 2)
    magnitudes = torch.where(magnitude_codes == 7, 6.0, magnitudes)
    return torch.where((codes & 8) != 0, -magnitudes, magnitudes)


def dequantize_rows(values: Tensor, scales: Tensor, channel_count: int, group_size: int) -> Tensor:
    """Return the bfloat16 `[rows, channel_count]` products of `values` and their groups' `scales`.

    A uint8 `values` is e2m1, and a uint8 `scales` is e8m0. Other dtypes are floats.
    """
    if values.dtype == torch.uint8:
        values = decode_e2m1([values], channel_count)
    if scales.dtype == torch.uint8:  # Rounding to bfloat16 removes any error of `exp2`.
        scales = torch.exp2((scales.to(torch.int32) - 127).float())
    factors = repeat_columns(scales.float(), channel_count, group_size)
    return (values.float() * factors).to(torch.bfloat16)

"""Rotary position embedding of packed tokens, in the caller's framework."""

from typing import Any

from helion_pallas.examples.arguments import get_dtype_name
from helion_pallas.examples.arrays import cast_array, get_array_module


def apply_rotary(x: Any, cos: Any, sin: Any, positions: Any, is_interleaved: bool) -> Any:
    """Rotate pairs of the first `2 * n` channels of `[tokens, heads, head_dim]`, in float32.

    `cos` and `sin` are `[positions, n]`. A pair is channels `2 * i` and `2 * i + 1` if
    `is_interleaved`, and otherwise `i` and `i + n`.
    """
    array_module, pair_count = get_array_module(x), cos.shape[1]
    positions = positions.clip(0, len(cos) - 1)  # Rows outside every sequence have any position.
    cos, sin = (cast_array(table[positions], "float32")[:, None] for table in (cos, sin))
    channels = cast_array(x[..., : 2 * pair_count], "float32")
    if is_interleaved:
        first, second = channels[..., ::2], channels[..., 1::2]
    else:
        first, second = channels[..., :pair_count], channels[..., pair_count:]
    pairs = [first * cos - second * sin, first * sin + second * cos]
    rotated = array_module.stack(pairs, -1 if is_interleaved else -2).reshape(channels.shape)
    rotated = cast_array(rotated, get_dtype_name(x.dtype))
    return array_module.concatenate([rotated, x[..., 2 * pair_count :]], -1)

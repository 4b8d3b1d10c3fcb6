"""The Philox4x32 generator behind `hl.rand` and `hl.randint`, as one operation on 32-bit words.

Helion's own definition emulates each word with int64 arithmetic on 16-bit halves, which gives the
same values from several times as many instructions.
"""

from typing import Any

import torch
from helion._compiler import rng_utils

from helion_pallas.frontend.aten import rule
from helion_pallas.ir import build
from helion_pallas.ir.build import apply
from helion_pallas.ir.nodes import Type, Value
from helion_pallas.ir.ops import DType

_library = torch.library.Library("helion_pallas", "FRAGMENT")
_library.define("philox(Tensor seed, Tensor offset) -> (Tensor, Tensor, Tensor, Tensor)")


@torch.library.register_fake("helion_pallas::philox", lib=_library)
def _create_fake_words(seed: torch.Tensor, offset: torch.Tensor) -> tuple[torch.Tensor, ...]:
    shape = torch.broadcast_shapes(seed.shape, offset.shape)
    return tuple(offset.new_empty(shape, dtype=torch.int64) for _ in range(4))


def trace_philox(seed: Any, offset: torch.Tensor) -> Any:
    """Return the four Philox output words for `seed` and `offset`, zero-extended to int64."""
    if not isinstance(seed, torch.Tensor):
        seed = torch.scalar_tensor(seed, dtype=torch.int64, device=offset.device)
    return torch.ops.helion_pallas.philox(seed, offset)


@rule("philox")
def _build_philox(_: Type, seed: Value, offset: Value) -> list[Value]:
    key0, key1 = _split_words(seed)
    word0, word1 = _split_words(offset)
    word2: Value = build.make_const(0, DType.INT32)
    word3 = word2
    for _round in range(rng_utils.PHILOX_ROUNDS):
        low0, high0 = _multiply_wide(word0, rng_utils.PHILOX_ROUND_A)
        low2, high2 = _multiply_wide(word2, rng_utils.PHILOX_ROUND_B)
        word0 = apply("bitwise_xor", apply("bitwise_xor", high2, word1), key0)
        word2 = apply("bitwise_xor", apply("bitwise_xor", high0, word3), key1)
        word1, word3 = low2, low0
        key0 = apply("add", key0, build.make_const(rng_utils.PHILOX_KEY_A, DType.INT32))
        key1 = apply("add", key1, build.make_const(rng_utils.PHILOX_KEY_B, DType.INT32))
    return [*map(_zero_extend, (word0, word1, word2, word3))]


def _split_words(value: Value) -> tuple[Value, Value]:
    value = build.cast_value(value, DType.INT64)
    return build.cast_value(value, DType.INT32), build.cast_value(
        apply("right_shift", value, 32), DType.INT32
    )


def _zero_extend(word: Value) -> Value:
    return apply("bitwise_and", build.cast_value(word, DType.INT64), 0xFFFF_FFFF)


def _multiply_wide(word: Value, multiplier: int) -> tuple[Value, Value]:
    """Return the low and the high word of the unsigned product."""
    return _split_words(apply("multiply", _zero_extend(word), multiplier))

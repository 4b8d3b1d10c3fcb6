"""The calls whose upstream options select another kernel, cache format or mask."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from helion_pallas.examples.blocked_attention import flash_attention_block_masked
from helion_pallas.examples.flash_attention import flash_attn_with_kvcache
from helion_pallas.examples.hstu_attention import hstu_mha
from helion_pallas.examples.jagged_gdpa import jagged_gdpa
from helion_pallas.examples.microscaled_logits import fp8_fp4_paged_mqa_logits
from helion_pallas.examples.mla_decode import flash_mla_with_kvcache
from helion_pallas.examples.ragged_paged_attention_hd64 import ragged_paged_attention_hd64
from tools.mosaic.cases import ONE_TILE, Case

TABLE = np.arange(8, dtype=np.int32).reshape(2, 4)
LENGTHS, Q_OFFSETS = np.array([100, 30], np.int32), np.array([0, 1, 8], np.int32)
SINKS = np.ones(8, np.float32)


def _make_shapes(dtype: str, *shapes: tuple[int, ...]) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct(shape, dtype) for shape in shapes]


def _get_training_cases() -> Iterator[Case]:
    offsets, arrays = ONE_TILE.kv_offsets, ONE_TILE.make_qkv_shapes(2, 2, 128, "bfloat16")
    gdpa = partial(jagged_gdpa, q_offsets=offsets, kv_offsets=offsets, is_causal=True)
    yield Case("upstream GDPA causal hardswish", partial(gdpa, activation="hardswish"), arrays)
    hstu = partial(hstu_mha, 128, 0.1, seq_offsets=offsets, num_softmax_heads=2)
    yield Case("upstream HSTU softmax", hstu, arrays)
    mask = np.tril(np.ones((2, 128, 128), bool))
    blocked = partial(flash_attention_block_masked, segment_ids=None, block_kv=8, block_q=8)
    yield Case(
        "upstream blocked batch mask, sinks",
        partial(blocked, mask=mask, sinks=SINKS[:2]),
        _make_shapes("bfloat16", *[(2, 2, 128, 128)] * 3),
    )


def _get_serving_cases() -> Iterator[Case]:
    paged = partial(flash_attn_with_kvcache, cache_seqlens=LENGTHS, block_table=TABLE, causal=True)
    q, *caches = _make_shapes("bfloat16", (2, 4, 8, 128), *[(8, 32, 2, 128)] * 2)
    new_tokens = _make_shapes("bfloat16", *[(2, 4, 2, 128)] * 2)
    appending = partial(paged, sinks=SINKS, window_size=(50, 0))
    yield Case("upstream KV cache append, sinks", appending, [q, *caches, *new_tokens], False)
    descales = dict.fromkeys(("k_descale", "v_descale"), np.ones((2, 2), np.float32))
    fp8_caches = _make_shapes("float8_e4m3fn", *[(8, 32, 2, 128)] * 2)
    yield Case("upstream KV cache fp8", partial(paged, **descales), [q, *fp8_caches], False)

    def run_hd64(*arrays: Any, target: str) -> Any:
        tables = LENGTHS, TABLE.flatten(), Q_OFFSETS, np.array([1, 1, 2], np.int32)
        return ragged_paged_attention_hd64(*(*arrays, *tables, SINKS), target=target)

    shapes = (8, 8, 64), (8, 2, 64), (8, 2, 64), (8, 32, 1, 2, 128)
    yield Case("upstream paged hd64", run_hd64, _make_shapes("bfloat16", *shapes), False)

    def run_mla(q: Any, cache: Any, extra_cache: Any, target: str) -> Any:
        indices = np.arange(256, dtype=np.int32).reshape(2, 1, 128)
        extras: Any = {"extra_k_cache": extra_cache, "extra_indices_in_kvcache": indices}
        return flash_mla_with_kvcache(
            q, cache, None, None, 512, indices=indices, target=target, **extras
        )

    caches = _make_shapes("uint8", (8, 32, 4, 256), (8, 32, 4, 128))
    arrays = [*_make_shapes("bfloat16", (2, 1, 64, 512)), *caches]
    yield Case("upstream MLA 528 and 288 bytes", run_mla, arrays, False)

    def run_logits(q: Any, cache: Any, weights: Any, target: str) -> Any:
        q_pair = q, jnp.zeros(q.shape[:3], jnp.int32)
        return fp8_fp4_paged_mqa_logits(
            q_pair, cache, weights, LENGTHS, TABLE, None, 128, target=target
        )

    arrays = _make_shapes("uint8", (2, 1, 32, 64), (8, 32, 1, 68))
    yield Case(
        "upstream logits MXFP4", run_logits, [*arrays, *_make_shapes("bfloat16", (2, 32))], False
    )


def get_upstream_option_cases() -> list[Case]:
    return [*_get_training_cases(), *_get_serving_cases()]

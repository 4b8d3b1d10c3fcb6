"""One small call of every example function, for the tests of frameworks and of many devices."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from jax.experimental.pallas.ops.tpu.splash_attention import CausalMask

from helion_pallas.examples import mqa_logits
from helion_pallas.examples.arguments import get_autocast_dtype
from helion_pallas.examples.block_sparse_attention import block_sparse_attention
from helion_pallas.examples.blocked_attention import flash_attention_block_masked
from helion_pallas.examples.embedding_bag import embedding_bag
from helion_pallas.examples.extend_attention import PagedExtendAttention, extend_attention
from helion_pallas.examples.gated_delta_rule import chunk_gated_delta_rule
from helion_pallas.examples.grouped_matmul import gmm
from helion_pallas.examples.hstu_attention import delta_hstu_mha, hstu_mha
from helion_pallas.examples.jagged_dense_matmul import jagged_dense_matmul
from helion_pallas.examples.jagged_gdpa import jagged_gdpa
from helion_pallas.examples.jagged_layer_norm import jagged_layer_norm
from helion_pallas.examples.jagged_padding import jagged_to_padded, padded_to_jagged
from helion_pallas.examples.jagged_softmax import jagged_softmax
from helion_pallas.examples.jagged_sum import jagged_sum
from helion_pallas.examples.mla_decode import flash_mla_with_kvcache
from helion_pallas.examples.ragged_paged_attention import get_kv_cache_shape, ragged_paged_attention
from helion_pallas.examples.recovered_tokens import sample_recovered_tokens
from helion_pallas.examples.varlen_attention import flash_attn_varlen_func
from tests.serving import FP8, make_int32, make_normal


class Call(NamedTuple):
    """The call `function(*floats, *tables, target=...)`. Jagged floats have heads on axis -2."""

    function: Callable
    shapes: list
    tables: list
    has_gradients: bool = False

    def make_floats(self, seed=0):
        return [make_normal(*shape, seed=10 * seed + i) / 2 for i, shape in enumerate(self.shapes)]

    def bind_target(self, target):
        return functools.partial(self.function, target=target)


def call_gdpa(q, k, v, offsets, **options):
    return jagged_gdpa(q, k, v, offsets, offsets, qk_scale=0.5, activation="gelu", **options)


def call_varlen(q, k, v, offsets, **options):
    options |= {"causal": True, "return_attn_probs": True}
    return flash_attn_varlen_func(q, k, v, offsets, offsets, **options)[:2]


def call_hstu(q, k, v, offsets, targets, **options):
    return hstu_mha(16, 0.5, q, k, v, offsets, num_targets=targets, **options)


def call_delta_hstu(q, k, v, offsets, **options):
    return delta_hstu_mha(16, 0.5, q, k, v, offsets, **options)


def call_blocked(q, k, v, mask=CausalMask((16, 16)), **options):  # noqa: B008
    out, residuals = flash_attention_block_masked(
        q, k, v, None, 8, 8, mask, save_residuals=True, **options
    )
    return out, residuals["logsumexp"]


def call_slab_prefill(q, k, v, cache, table, starts, target):
    sizes = {"attn_head_count": 2, "attn_head_dim": 128, "block_seq_stride": 4}
    layer = PagedExtendAttention(
        transformer_block_count=2, transformer_block_index=1, target=target, **sizes
    )
    state = [cache]
    arrays = {"q": q, "k": k, "v": v, "seq_block_ids": table, "start_positions": starts}
    return layer.forward_prefill(cache_state=state, **arrays), state[0]


def call_dense_mla(q, cache, table, lengths, **options):
    return flash_mla_with_kvcache(q, cache, table, lengths, 512, **options)


def call_sparse_mla(q, cache, indices, **options):
    return flash_mla_with_kvcache(q, cache, None, None, 512, indices=indices, **options)


def call_mqa_logits(q, cache, weights, lengths, table, **options):
    return mqa_logits.bf16_paged_mqa_logits(q, cache, weights, lengths, table, None, 32, **options)


def call_fp8_mqa_logits(q, keys, scales, weights, lengths, table, **options):
    q, keys = (x.to(FP8) if torch.is_tensor(x) else x.astype("float8_e4m3fn") for x in (q, keys))
    cache = keys, abs(scales)
    return mqa_logits.fp8_paged_mqa_logits(q, cache, weights, lengths, table, None, 32, **options)


def call_top_k(scores, lengths, indices, table, **options):
    top_indices = mqa_logits.top_k_per_row_decode(
        scores, 1, lengths, indices + 0, 2, 32, 1, 4, **options
    )
    return mqa_logits.physical_slots(top_indices, table, 16)


def call_dense_matmul(x, weights, bias, offsets, **options):
    return jagged_dense_matmul(x, offsets, weights, bias, **options)


def call_recovered_tokens(probs, noise, ids, offsets, **options):
    return sample_recovered_tokens(abs(probs), None, ids, abs(noise), offsets, **options)


def call_gmm(lhs, rhs, group_sizes, **options):
    return gmm(lhs, rhs, group_sizes, get_autocast_dtype(lhs) or lhs.dtype, **options)


def call_delta_rule(q, k, v, g, beta, offsets, **options):
    options |= {"use_qk_l2norm_in_kernel": True, "cu_seqlens": offsets}
    return chunk_gated_delta_rule(q, k, v, -abs(g), abs(beta), **options)[0]


OFFSETS, TABLE, LENGTHS = (
    make_int32([0, 5, 9, 21]),
    make_int32([[3, 0], [1, 2]]),
    make_int32([19, 3]),
)
MHA_SHAPES, GQA_SHAPES = [(21, 4, 32)] * 3, [(21, 4, 32), (21, 2, 32), (21, 2, 32)]
NEW_TOKEN_SHAPES = [(5, 4, 128), (5, 2, 128), (5, 2, 128)]
CALLS = {
    "gdpa": Call(call_gdpa, GQA_SHAPES, [OFFSETS], has_gradients=True),
    "varlen": Call(call_varlen, GQA_SHAPES, [OFFSETS], has_gradients=True),
    "hstu": Call(call_hstu, MHA_SHAPES, [OFFSETS, make_int32([1, 0, 2])], has_gradients=True),
    "delta_hstu": Call(
        call_delta_hstu, [(6, 4, 32), *MHA_SHAPES[1:]], [OFFSETS], has_gradients=True
    ),
    "blocked": Call(call_blocked, [(2, 2, 16, 32)] * 3, [], has_gradients=True),
    "paged": Call(
        ragged_paged_attention,
        [*NEW_TOKEN_SHAPES, get_kv_cache_shape(4, 16, 2, 128, torch.float32)],
        [make_int32([19, 4]), TABLE.flatten(), make_int32([0, 1, 5]), make_int32([1, 1, 2])],
    ),
    "extend": Call(
        extend_attention,
        [*NEW_TOKEN_SHAPES, (9, 2, 128), (9, 2, 128)],
        [
            make_int32([0, 1, 5]),
            make_int32([0, 3, 4]),
            make_int32([8, 2, 3, 0]),
            make_int32([1, 2, 7, 4]),
        ],
    ),
    "slab": Call(
        call_slab_prefill,
        [(2, 3, 2, 128)] * 3 + [(4, 2, 2, 4, 2, 128)],
        [TABLE, make_int32([4, 0])],
    ),
    "dense_mla": Call(call_dense_mla, [(2, 1, 8, 576), (4, 16, 576)], [TABLE, LENGTHS]),
    "sparse_mla": Call(
        call_sparse_mla,
        [(2, 1, 8, 576), (4, 16, 1, 576)],
        [make_int32([[[5, -1, 40]], [[63, 0, 7]]])],
    ),
    "logits": Call(call_mqa_logits, [(2, 1, 8, 128), (4, 16, 128), (2, 8)], [LENGTHS, TABLE]),
    "fp8_logits": Call(
        call_fp8_mqa_logits, [(2, 1, 8, 128), (4, 16, 128), (4, 1, 16), (2, 8)], [LENGTHS, TABLE]
    ),
    "sum": Call(jagged_sum, [(21, 32)], [OFFSETS]),
    "softmax": Call(jagged_softmax, [(21, 32)], [OFFSETS]),
    "layer_norm": Call(jagged_layer_norm, [(21, 32)], [OFFSETS]),
    "dense_matmul": Call(call_dense_matmul, [(21, 32), (3, 32, 16), (3, 16)], [OFFSETS]),
    "gmm": Call(call_gmm, [(21, 32), (3, 32, 16)], [make_int32([5, 4, 12])]),
    "delta_rule": Call(call_delta_rule, [(1, 21, 2, 32)] * 3 + [(1, 21, 2)] * 2, [OFFSETS]),
    "block_sparse": Call(
        functools.partial(block_sparse_attention, block_size=16),
        GQA_SHAPES,
        [make_int32([[[0, -1], [1, 0]]] * 4)],
    ),
    "bag": Call(embedding_bag, [(40, 32)], [make_int32(range(21)), OFFSETS]),
    "to_padded": Call(functools.partial(jagged_to_padded, max_length=16), [(21, 32)], [OFFSETS]),
    "to_jagged": Call(
        functools.partial(padded_to_jagged, token_count=21), [(3, 16, 32)], [OFFSETS]
    ),
    "recovered": Call(call_recovered_tokens, [(21, 40), (3, 40)], [make_int32(range(21)), OFFSETS]),
    "top_k": Call(call_top_k, [(2, 32)], [LENGTHS, make_int32([[0] * 4] * 2), TABLE]),
}
TRAINING = [name for name, call in CALLS.items() if call.has_gradients]
KERNELS = [name for name in CALLS if name != "top_k"]
DERIVED_GRADIENTS = [name for name in KERNELS if name not in (*TRAINING, "recovered")]


def parametrize_calls(names=CALLS, *, quick):
    """Parametrize `call` over `names`. Names that are not in `quick` need --thorough."""
    cases = [
        pytest.param(CALLS[name], id=name, marks=[] if name in quick else pytest.mark.slow)
        for name in names
    ]
    return pytest.mark.parametrize("call", cases)


def to_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def compute_cubic_loss(results):
    """Return a nonlinear loss, which detects a gradient in the wrong row or head."""
    return sum((x * x * x + x).sum() for x in to_tuple(results))

"""The examples that have a softmax, on logits at the limits of float32 and on extreme options."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental.pallas.ops.tpu.splash_attention import CausalMask

import helion_pallas as hp
from helion_pallas.examples import blocked_attention, extend_attention, jagged_softmax, mla_decode
from helion_pallas.examples import ragged_paged_attention as rpa
from helion_pallas.examples import varlen_attention as varlen
from helion_pallas.examples.harness import make_offsets
from tests.batches import TINY, run_with_gradients, to_jax
from tests.serving import make_int32, make_normal

FLOAT32 = torch.finfo(torch.float32)
TOKEN_COUNT, HEAD_DIM = 24, 16
OFFSETS = make_offsets([TOKEN_COUNT])


def run_varlen(q, k, v, scale=1.0, softcap=0.0, **options):
    return varlen.flash_attn_varlen_func(
        q, k, v, OFFSETS, OFFSETS, softmax_scale=scale, causal=True, softcap=softcap, **options
    )


def run_blocked(q, k, v, scale=1.0, softcap=None, **options):
    q, k, v = (x.transpose(0, 1)[None] for x in (q * scale, k, v))
    mask = CausalMask((TOKEN_COUNT, TOKEN_COUNT))
    out = blocked_attention.flash_attention_block_masked(
        q, k, v, None, 8, 8, mask, cap=softcap, **options
    )
    return out[0].transpose(0, 1)


def run_extend(q, k, v, scale=1.0, softcap=0.0, **options):
    indices = make_int32([0])
    tables = OFFSETS, make_int32([0, 0]), indices, indices
    return extend_attention.extend_attention(
        q, k, v, k, v, *tables, scale=scale, logit_cap=softcap, **options
    )


def run_slab(q, k, v, scale=1.0, softcap=None, **options):
    layer = extend_attention.PagedExtendAttention(
        transformer_block_count=1,
        transformer_block_index=0,
        attn_head_count=1,
        attn_head_dim=HEAD_DIM,
        **options,
    )
    cache = {
        "cache_state": [torch.zeros(layer.slab_shape(2))],
        "seq_block_ids": make_int32([[1, 0]]),
    }
    out = layer.forward_prefill(
        q=q[None], k=k[None], v=v[None], scale=scale, softcap=softcap, **cache
    )
    return out[0]


def run_paged(q, k, v, scale=1.0, softcap=None, **options):
    cache = torch.zeros(rpa.get_kv_cache_shape(2, 16, 1, HEAD_DIM, torch.float32))
    tables = make_int32([TOKEN_COUNT]), make_int32([1, 0]), OFFSETS, make_int32([0, 0, 1])
    return rpa.ragged_paged_attention(
        q, k, v, cache, *tables, sm_scale=scale, soft_cap=softcap, **options
    )[0]


def run_reference(q, k, v, scale=1.0, softcap=0.0, **options):
    """Return causal attention, computed in float64."""
    options |= {"softmax_scale": scale, "softcap": softcap, "causal": True}
    return varlen.reference(q.double(), k.double(), v.double(), OFFSETS, OFFSETS, **options)


def parametrize_attention(*functions):
    """Parametrize `run_attention` over `functions`. Only the first runs by default."""
    slow = [pytest.param(function, marks=pytest.mark.slow) for function in functions[1:]]
    return pytest.mark.parametrize("run_attention", [functions[0], *slow])


with_every_attention = parametrize_attention(
    run_varlen, run_blocked, run_extend, run_slab, run_paged
)


def make_random_inputs():
    return [make_normal(TOKEN_COUNT, 1, HEAD_DIM, seed=seed) for seed in range(3)]


def make_tied_inputs(logit):
    """Return `q`, `k` and `v` for which every product `q @ k.T` is exactly `logit`."""
    q, k = torch.zeros(2, TOKEN_COUNT, 1, HEAD_DIM)
    q[:, :, 0], k[:, :, 0] = 1.0, logit
    return q, k, make_random_inputs()[2]


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=1e-5, atol=2e-5)


@pytest.mark.slow_on("interpret")
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)
def test_jagged_softmax_at_the_limits_of_its_dtype(dtype, target):
    low, high = torch.finfo(dtype).min, torch.finfo(dtype).max
    columns = [[low] * 4, [high] * 4, [low, -math.inf] * 2, [low, high, 0, high], [-math.inf] * 4]
    x = torch.tensor(columns, dtype=dtype).T.contiguous()
    out = jagged_softmax.jagged_softmax(x, make_offsets([4]), target=target)
    torch.testing.assert_close(out, x.softmax(0), equal_nan=True)


@pytest.mark.slow_on("interpret")
@with_every_attention
def test_tied_logits_of_any_magnitude_share_the_probability(run_attention, target):
    for logit in (FLOAT32.min, -1e10, 1e10, FLOAT32.max):
        inputs = make_tied_inputs(logit)
        for scale in (1.0, 0.3):
            out = run_attention(*inputs, scale=scale, target=target)
            assert_close(out, run_reference(*inputs, scale=0.0))


@pytest.mark.slow_on("interpret")
@with_every_attention
def test_rows_of_negative_infinity_are_zero(run_attention, target):
    assert not run_attention(*make_tied_inputs(-math.inf), target=target).any()


@pytest.mark.slow_on("interpret")
@with_every_attention
def test_an_infinite_softcap_is_no_cap(run_attention, target):
    inputs = make_random_inputs()
    for softcap in (math.inf, FLOAT32.max, 1e20):
        out = run_attention(*inputs, softcap=softcap, target=target)
        assert_close(out, run_reference(*inputs))


@pytest.mark.slow_on("interpret")
@with_every_attention
def test_scales_that_are_not_positive(run_attention, target):
    inputs = make_random_inputs()
    for scale in (0.0, -0.5):
        out = run_attention(*inputs, scale=scale, target=target)
        assert_close(out, run_reference(*inputs, scale=scale))


@pytest.mark.slow
def test_a_traced_scale_may_have_any_sign():
    inputs = make_random_inputs()
    offsets_array = to_jax(OFFSETS)

    @jax.jit
    def run_with_scale(scale):
        arrays = *map(to_jax, inputs), offsets_array, offsets_array
        return varlen.flash_attn_varlen_func(*arrays, softmax_scale=scale, causal=True)

    for scale in (0.5, 0.0, -0.5):
        assert_close(
            torch.tensor(np.asarray(run_with_scale(scale))), run_reference(*inputs, scale=scale)
        )


@pytest.mark.slow_on("interpret")
@parametrize_attention(run_varlen, run_blocked)
@pytest.mark.slow
def test_gradients_at_very_large_logits(run_attention, target):
    q, k, v = make_random_inputs()
    grad_out = make_normal(*v.shape, seed=3)
    cases = [(q * magnitude, k * magnitude, v) for magnitude in (1e4, 1e8, 1e15)]
    cases += [make_tied_inputs(logit) for logit in (-1e10, 1e10, 1e30)]
    for inputs in cases:
        options = {"grad_out": grad_out, "scale": 0.3}
        out, dq, dk, dv = run_with_gradients(
            run_attention, inputs, **options, target=target, config=TINY
        )
        expected = run_with_gradients(run_reference, inputs, **options)
        assert_close(out, expected[0])
        assert_close(dv, expected[3])
        # The gradient of the logits is accurate to float32 rounding, and multiplies `k` or `q`.
        assert_close(dq / inputs[1].abs().max(), expected[1] / inputs[1].abs().max())
        assert_close(dk / inputs[0].abs().max(), expected[2] / inputs[0].abs().max())


@pytest.mark.slow
@pytest.mark.parametrize("option", ["alibi_slopes", "learnable_sink"])
def test_biases_at_the_limits_of_float32(option, target):
    inputs, grad_out = make_random_inputs(), make_normal(TOKEN_COUNT, 1, HEAD_DIM, seed=3)
    biases = [FLOAT32.max, 1e10]
    if option == "learnable_sink":
        biases += [FLOAT32.min, -math.inf]
    for bias in biases:
        options = {"grad_out": grad_out, "scale": 0.25, option: torch.tensor([bias])}
        actual = run_with_gradients(run_varlen, inputs, **options, target=target)
        for pair in zip(actual, run_with_gradients(run_reference, inputs, **options), strict=True):
            assert_close(*pair)


@pytest.mark.slow
@pytest.mark.parametrize("is_sparse", [False, True])
def test_mla_with_tied_logits_of_any_magnitude(is_sparse, target):
    q, cache = torch.zeros(1, 1, 8, 576), make_normal(1, 16, 1, 576, seed=0)
    q[..., -1] = 1.0
    tables = (None, None) if is_sparse else (make_int32([[0]]), make_int32([16]))
    options = {"indices": make_int32([[[*range(16)]]]) if is_sparse else None, "softmax_scale": 1.0}
    for logit in (FLOAT32.min, 1e10, FLOAT32.max):
        cache[..., -1] = logit
        out, lse = mla_decode.flash_mla_with_kvcache(
            q, cache, *tables, 512, **options, target=target
        )
        assert_close(out, cache[0, :, 0, :512].mean(0).expand_as(out))
        assert_close(lse, torch.full_like(lse, logit))


def test_merge_by_lse_at_the_limits_of_float32():
    lse = jnp.array([[FLOAT32.min, FLOAT32.max, FLOAT32.min], [FLOAT32.min, FLOAT32.max, -jnp.inf]])
    out = jnp.broadcast_to(jnp.array([1.0, 3.0])[:, None, None], (2, 3, 1))
    merge = jax.vmap(lambda out, lse: hp.merge_by_lse(out, lse, "keys"), axis_name="keys")
    merged_out, merged_lse = merge(out, lse)
    assert merged_out[0, :, 0].tolist() == [2, 2, 1]
    assert merged_lse[0].tolist() == [FLOAT32.min, FLOAT32.max, FLOAT32.min]

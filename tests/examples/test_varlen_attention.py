"""Varlen flash attention against its reference and torch's own attention."""

import functools
import itertools

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import helion_pallas as hp
from helion_pallas.examples.harness import make_offsets
from helion_pallas.examples.varlen_attention import flash_attn_varlen_func, main, reference
from tests.batches import (
    TINY,
    TRANSPOSED,
    check_against,
    make_constant_rows,
    make_ragged_rows,
    mark_slow_case,
    run_with_gradients,
    to_jax,
)

Q_LENGTHS = (3, 9, 0, 5, 36, 34)
KV_LENGTHS = (5, 2, 6, 0, 20, 55)


def make_batch(heads=(2, 2), head_dims=(128, 128), dtype=torch.float32):
    """Return (q, k, v), both offsets and a gradient, with NaN in rows outside every sequence."""
    q, q_offsets = make_ragged_rows(
        Q_LENGTHS, heads[0], head_dims[0], dtype, 1, pad_before=2, pad_after=3
    )
    k, k_offsets = make_ragged_rows(
        KV_LENGTHS, heads[1], head_dims[0], dtype, 2, pad_before=1, pad_after=5
    )
    v, _ = make_ragged_rows(KV_LENGTHS, heads[1], head_dims[1], dtype, 3, pad_before=1, pad_after=5)
    grad_out, _ = make_ragged_rows(
        Q_LENGTHS, heads[0], head_dims[1], dtype, 4, pad_before=2, pad_after=3
    )
    return (q * 3, k * 3, v), q_offsets, k_offsets, grad_out


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        mark_slow_case({}, {}),
        ({"heads": (4, 2), "head_dims": (48, 128)}, {"causal": True, "softcap": 1.5}),
        ({"heads": (1, 1)}, {"window_size": (7, 3), "alibi_slopes": torch.tensor([0.3])}),
        mark_slow_case(
            {}, {"window_size": (4, -1), "alibi_slopes": torch.arange(12.0).view(6, 2) / 9}
        ),
        ({"dtype": torch.bfloat16}, {"causal": True, "window_size": (17, 5), "softmax_scale": 0.2}),
    ],
    ids=["plain", "causal grouped capped", "window alibi", "left window", "bfloat16"],
)
@pytest.mark.one_case
@pytest.mark.slow_on("interpret")
def test_matches_the_reference(shape, options, target):
    qkv, *starts, grad_out = make_batch(**shape)
    config = TRANSPOSED if "window_size" in options else TINY if options else None
    compiled = {"target": target, "config": config}
    check_against(
        reference,
        flash_attn_varlen_func,
        qkv,
        *starts,
        grad_out=grad_out,
        compiled=compiled,
        **options,
    )


@pytest.mark.slow_on("interpret")
@pytest.mark.slow
def test_sinks_and_lse_have_gradients(target):
    qkv, *starts, grad_out = make_batch(heads=(2, 1))

    def add_lse_to_output(function):
        def run_function(q, k, v, sinks, **options):
            out, lse, _ = function(
                q,
                k,
                v,
                *starts,
                learnable_sink=sinks,
                causal=True,
                return_attn_probs=True,
                **options,
            )
            assert lse.shape == (2, len(q))
            return out + lse.T[:, :, None] / 64

        return run_function

    inputs, compiled = (*qkv, torch.tensor([0.5, -1.0])), {"target": target, "config": TRANSPOSED}
    check_against(
        add_lse_to_output(reference),
        add_lse_to_output(flash_attn_varlen_func),
        inputs,
        grad_out=grad_out.nan_to_num(),
        compiled=compiled,
    )


@pytest.mark.slow_on("interpret")
def test_agrees_with_torch_sdpa(target):
    starts = make_offsets([40, 3, 17])
    q, k, v = (
        make_ragged_rows([60], heads, 64, seed=seed)[0] for seed, heads in enumerate((4, 2, 2))
    )
    out = flash_attn_varlen_func(q, k, v, starts, starts, 40, 40, causal=True, target=target)
    for begin, end in itertools.pairwise(starts):
        by_head = (x[begin:end].transpose(0, 1) for x in (q, k, v))
        expected = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
        torch.testing.assert_close(out[begin:end], expected.transpose(0, 1))


@pytest.mark.slow_on("interpret")
@pytest.mark.slow
def test_nan_stays_in_its_sequence_and_outside_the_window(target):
    (q, k, v), q_offsets, k_offsets, grad_out = make_batch()
    options = {"causal": True, "window_size": (3, 0), "target": target, "config": TINY}
    run_function = functools.partial(
        run_with_gradients,
        flash_attn_varlen_func,
        (q, k, v),
        q_offsets,
        k_offsets,
        grad_out=grad_out,
        **options,
    )
    expected = run_function()
    outside_window = slice(k_offsets[5], k_offsets[5] + 55 - 34 - 3)
    queries, keys = slice(*q_offsets[1:3]), slice(*k_offsets[1:3])
    k[outside_window] = v[outside_window] = k[keys] = v[keys] = q[queries] = torch.nan
    for actual, expected_value, poisoned in zip(
        run_function(), expected, (queries, queries, keys, keys), strict=True
    ):
        actual[poisoned] = expected_value[poisoned]
        assert torch.equal(actual, expected_value)


def run_uniform_attention(values, q_lengths, kv_lengths, target, **options):
    """Run with q = 0, so that a row is the mean of its unmasked values."""
    q, v = make_constant_rows([0] * sum(q_lengths)), make_constant_rows(values).requires_grad_()
    out, lse, _ = flash_attn_varlen_func(
        q,
        v,
        v,
        make_offsets(q_lengths),
        make_offsets(kv_lengths),
        return_attn_probs=True,
        target=target,
        **options,
    )
    return out, lse[0].tolist(), v


@pytest.mark.parametrize("block", [32, 128])
@pytest.mark.one_case
def test_the_length_is_not_a_block_multiple(block, target):
    if (target, block) == ("triton", 128):
        pytest.skip("float32 tiles of this size do not fit a GPU's shared memory")
    out, _, _ = run_uniform_attention(
        range(192), [192], [192], target, config=hp.Config(block_sizes=(block, block))
    )
    torch.testing.assert_close(out, make_constant_rows([95.5] * 192))


@pytest.mark.slow_on("interpret")
@pytest.mark.slow
def test_empty_sequences_on_either_side(target):
    out, _, v = run_uniform_attention(range(1, 7), [0, 2, 1, 0], [2, 2, 0, 2], target)
    assert torch.equal(out, make_constant_rows([3.5, 3.5, 0]))
    out.sum().backward()
    assert torch.equal(v.grad, make_constant_rows([0, 0, 1, 1, 0, 0]))


@pytest.mark.slow_on("interpret")
def test_more_queries_than_keys_under_a_causal_mask(target):
    out, lse, _ = run_uniform_attention([7], [3], [1], target, causal=True)
    assert torch.equal(out, make_constant_rows([0, 0, 7]))
    assert lse == [-torch.inf, -torch.inf, 0]


@pytest.mark.slow
def test_jax_grad():
    qkv, *starts, grad_out = make_batch()
    expected = run_with_gradients(reference, qkv, *starts, grad_out=grad_out, causal=True)

    @jax.jit
    def compute_gradients(grad_out, *arrays):
        def compute_attention(*qkv):
            return flash_attn_varlen_func(*qkv, *arrays[3:], causal=True)

        return jax.vjp(compute_attention, *arrays[:3])[1](grad_out)

    for actual, expected_value in zip(
        compute_gradients(*map(to_jax, (grad_out, *qkv, *starts))), expected[1:], strict=True
    ):
        np.testing.assert_allclose(actual, expected_value, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_p": 1.5}, ValueError, "`dropout_p` must be a number in"),
        ({"block_table": torch.zeros(6, 1)}, ValueError, "`k_cache` must have shape"),
        ({"window_size": 5}, ValueError, "`window_size` must be a pair"),
        ({"window_size": (0.5, 0)}, ValueError, "`window_size` must be an int"),
        ({"softcap": -1.0}, ValueError, "`softcap` must be positive"),
        ({"alibi_slopes": torch.ones(3)}, ValueError, r"`alibi_slopes` must have shape \[2\] or"),
        ({"learnable_sink": torch.ones(3)}, ValueError, "`learnable_sink` must .* H = 2"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_invalid_options_are_reported(options, error, message):
    qkv, *starts, _ = make_batch()
    with pytest.raises(error, match=message):
        flash_attn_varlen_func(*qkv, *starts, **options)


@pytest.mark.ci_only
def test_offsets_are_checked_under_a_window():
    qkv, q_offsets, k_offsets, _ = make_batch()
    k_offsets[2] = 0
    with pytest.raises(ValueError, match=r"cu_seqlens_k\[2\] = 0 follows cu_seqlens_k\[1\] = 6"):
        flash_attn_varlen_func(*qkv, q_offsets, k_offsets, window_size=(3, 0))


@pytest.mark.slow
def test_script(capfd):
    main(["--target", "xla"])
    assert "matches the reference" in capfd.readouterr().out

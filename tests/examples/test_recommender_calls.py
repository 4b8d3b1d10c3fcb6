"""The argument patterns of the upstream HSTU and GDPA functions."""

import functools

import pytest
import torch

from helion_pallas.examples import activations, hstu_attention, jagged_gdpa
from helion_pallas.examples.generalized_attention import generalized_dot_product_attention
from helion_pallas.examples.harness import make_offsets
from tests.batches import TINY, check_against, make_ragged_rows
from tests.serving import make_int32, make_normal

Q, Q_OFFSETS = make_ragged_rows([19, 0, 5], 2, 16, pad_before=1, pad_after=2)
K, KV_OFFSETS = make_ragged_rows([21, 4, 3], 1, 16, seed=1, pad_after=2)
GRAD_OUT = make_normal(*Q.shape, seed=2)


def check_hstu_with_softmax_heads(target):
    options = {"num_targets": make_int32([4, 0, 1]), "max_attn_len": 6, "num_softmax_heads": 2}
    functions = hstu_attention.reference, hstu_attention.hstu_mha
    check_against(
        *(functools.partial(function, 19, 0.8) for function in functions),
        [Q, -Q.flip(2), Q.roll(1, 2)],
        Q_OFFSETS,
        grad_out=GRAD_OUT,
        compiled={"target": target, "config": TINY, "sort_by_length": True},
        contextual_seq_len=2,
        **options,
    )


def test_hstu_takes_num_softmax_heads_by_position():
    arguments = 19, 0.8, Q, Q, Q, Q_OFFSETS, True, 0.0, True, None, None, 0, 0, 0
    with pytest.raises(ValueError, match="`num_softmax_heads` must be 0 or 2; got 1"):
        hstu_attention.hstu_mha(*arguments, 1, True, None, False)


@pytest.mark.parametrize("name", activations.TORCH_FUNCTIONS)
def test_activations_and_their_derivatives_match_torch(name):
    s = (torch.arange(-40, 41, dtype=torch.float64) / 8).requires_grad_()
    expected = activations.TORCH_FUNCTIONS[name](s)
    torch.testing.assert_close(activations.apply_activation(s, name), expected)
    derivative = activations.compute_activation_grad(s, name) + 0 * s
    torch.testing.assert_close(derivative, torch.autograd.grad(expected.sum(), s)[0])


def check_causal_gdpa(activation, target):
    def run_upstream_call(q, k, v, q_offsets, kv_offsets, **options):
        return generalized_dot_product_attention(
            q, k, v, q_offsets, kv_offsets, 19, 21, output_offset=q_offsets, **options
        )

    check_against(
        *(jagged_gdpa.reference, run_upstream_call, [3 * Q, K, K.flip(2)], Q_OFFSETS, KV_OFFSETS),
        grad_out=GRAD_OUT,
        compiled={"target": target, "config": TINY, "enable_tma": True},
        activation=activation,
        is_causal=True,
        qk_scale=0.5,
    )


CHECKS = {
    "hstu softmax": check_hstu_with_softmax_heads,
    **{
        f"gdpa {name}": functools.partial(check_causal_gdpa, name)
        for name in ("fast_silu", "relu", "leaky_relu", "relu_square", "hardswish")
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKS)
def test_results_and_gradients_match_the_reference(name, target):
    CHECKS[name](target)


@pytest.mark.slow
def test_gdpa_with_shared_queries_and_output_offsets():
    arguments = Q[:4], K, K, make_int32([1, 4]), KV_OFFSETS
    out = generalized_dot_product_attention(
        *arguments, 3, 21, broadcast_q=True, output_offset=make_int32([1, 4, 8])
    )
    sequences = jagged_gdpa.reference(*arguments, broadcast_q=True).view(3, 4, 2, 16)[:, 1:]
    expected = torch.zeros(12, 2, 16)
    expected[[1, 2, 3, 4, 5, 6, 8, 9, 10]] = sequences.flatten(0, 1)
    torch.testing.assert_close(out, expected)
    with pytest.raises(ValueError, match=r"`output_offset\[1\]` must be at least 3; got 2"):
        generalized_dot_product_attention(
            *arguments, 3, 21, broadcast_q=True, output_offset=make_offsets([2, 3, 3])
        )


@pytest.mark.parametrize("name", ["ad_to_request_offset", "attn_mask", "pos_emb_params"])
def test_unsupported_gdpa_options_are_reported(name):
    with pytest.raises(NotImplementedError, match=f"`{name}` is not supported"):
        generalized_dot_product_attention(Q, K, K, Q_OFFSETS, KV_OFFSETS, 19, 21, **{name: Q})

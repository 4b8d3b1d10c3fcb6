"""Dropout in the attention examples: its mask, its gradients, and its source of randomness."""

import functools

import jax
import pytest
import torch

import helion_pallas as hp
from helion_pallas.examples import dropout, hstu_attention, varlen_attention
from tests.batches import make_ragged_rows, to_jax
from tests.gradients.checks import assert_gradients_match


def call_varlen(function, q, k, v, offsets):
    torch.manual_seed(0)
    return function(q, k, v, offsets, offsets, dropout_p=0.25, causal=True)


def call_hstu(function, q, k, v, offsets, **options):
    torch.manual_seed(0)
    return function(8, 0.5, q, k, v, offsets, dropout_pr=0.25, **options)


CALLS = {
    "hstu": (call_hstu, hstu_attention.hstu_mha, hstu_attention.reference),
    "hstu softmax": (
        functools.partial(call_hstu, num_softmax_heads=2),
        hstu_attention.hstu_mha,
        hstu_attention.reference,
    ),
    "varlen": (call_varlen, varlen_attention.flash_attn_varlen_func, varlen_attention.reference),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_gradients_match_the_reference_with_the_same_seed(name, target):
    call, function, reference = CALLS[name]
    function = functools.partial(function, target=target, config=hp.Config(block_sizes=(16, 16)))
    q, offsets = make_ragged_rows([19, 0, 3], 2, 16, pad_before=2, pad_after=1)
    assert_gradients_match(
        functools.partial(call, function),
        functools.partial(call, reference),
        (q, q.flip(1), q.flip(2), offsets),
    )


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.ci_only
def test_each_kernel_traces_with_dropout(name):
    call, function, _ = CALLS[name]
    q, offsets = map(to_jax, make_ragged_rows([19, 3], 2, 16))
    function = functools.partial(function, dropout_key=jax.random.key(0))
    assert jax.eval_shape(lambda x: call(function, x, x, x, offsets), q).shape == q.shape


def test_each_seed_and_head_has_its_own_mask_with_the_requested_density():
    weights, rows = torch.ones(2, 100, 100), slice(0, 100)
    masks = torch.cat([dropout.reference(weights, rows, rows, 0.25, seed) for seed in (1, 2)])
    assert (masks == 0).float().mean((1, 2)).tolist() == pytest.approx([0.25] * 4, abs=0.02)
    assert masks.mean().item() == pytest.approx(1, abs=0.02)
    assert len(masks.unique(dim=0)) == 4


def test_jax_callers_must_pass_a_key():
    q, offsets = map(to_jax, make_ragged_rows([3], 1, 16))
    with pytest.raises(ValueError, match="needs `dropout_key`"):
        hstu_attention.hstu_mha(8, 0.5, q, q, q, offsets, dropout_pr=0.25)
    seeds = [dropout.draw_seed("dropout_p", 0.25, q, jax.random.key(x)).item() for x in (0, 0, 1)]
    assert seeds[0] == seeds[1] != seeds[2]

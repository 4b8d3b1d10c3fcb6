"""Derived gradients under buckets and each framework's transformations, and `hp.backward`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import helion_pallas as hp
from helion_pallas.examples import jagged_softmax
from helion_pallas.examples.harness import make_offsets
from helion_pallas.runtime.specialization import build_executable
from tests.gradients import kernels
from tests.gradients.checks import assert_gradients_match

SOFTMAX = jagged_softmax.softmax_kernel


def make_rows(lengths, *shape):
    return torch.randn(sum(lengths), *shape, generator=torch.Generator().manual_seed(0))


def compute_expected_gradient(x, offsets, cotangent):
    return torch.func.vjp(lambda x: jagged_softmax.reference(x, offsets), x)[1](cotangent)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", ["xla", pytest.param("triton", marks=pytest.mark.triton)], indirect=["target"]
)
def test_changing_batches_share_the_backward_of_a_bucket(target):
    function = hp.compile(kernels.grouped_attention, target)
    compile_counts = []
    for lengths in ([5, 9], [3, 0, 12, 4, 1], [7, 2, 2, 9, 1, 3], [1, 1, 4, 0, 6, 2, 5]):
        q, k, v = (make_rows(lengths, heads, 16) / 2 for heads in (2, 1, 1))
        arguments = q, k, -v, make_offsets(lengths), 0.5
        assert_gradients_match(function, kernels.compute_grouped_attention, arguments)
        compile_counts.append(build_executable.cache_info().misses)
    assert compile_counts[1] == compile_counts[-1]


@pytest.mark.slow
def test_the_gradient_works_under_jit_and_vmap():
    x, cotangent, offsets = make_rows([4, 6], 8), make_rows([10], 8).cos(), make_offsets([4, 0, 6])

    def compute_loss(x):
        return (hp.compile(SOFTMAX, "xla")(x, offsets.numpy()) * cotangent.numpy()).sum()

    batch = jnp.stack([x.numpy(), 2 * x.numpy()])
    expected = [compute_expected_gradient(x * factor, offsets, cotangent) for factor in (1, 2)]
    actual = jax.jit(jax.vmap(jax.grad(compute_loss)))(batch)
    np.testing.assert_allclose(actual, torch.stack(expected), atol=1e-6)


@pytest.mark.slow
def test_the_jacobian_of_torch_func_matches_the_reference():
    x, offsets = make_rows([2, 1], 2), make_offsets([2, 1])
    actual = torch.func.jacrev(lambda x: hp.compile(SOFTMAX, "xla")(x, offsets))(x)
    expected = torch.func.jacrev(lambda x: jagged_softmax.reference(x, offsets))(x)
    torch.testing.assert_close(actual, expected)


def test_the_backward_can_be_called_and_read():
    x, cotangent, offsets = make_rows([4, 6], 8), make_rows([10], 8).cos(), make_offsets([4, 0, 6])
    backward = hp.backward(SOFTMAX, "x")
    (gradient,) = backward(x, offsets, cotangent, target="xla")
    torch.testing.assert_close(gradient, compute_expected_gradient(x, offsets, cotangent))
    assert "grad_x" in backward.ir(x, offsets, cotangent, target="xla")
    assert "def softmax_kernel_backward(" in backward.source(x, offsets, cotangent, target="xla")
    with pytest.raises(ValueError, match=r"cotangents must have the shapes \[\[10, 8\]\]"):
        backward(x, offsets, cotangent[1:], target="xla")
    with pytest.raises(ValueError, match="`offsets` has no gradient"):
        hp.backward(SOFTMAX, "offsets")(x, offsets, cotangent, target="xla")
    with pytest.raises(ValueError, match="must name distinct parameters of softmax_kernel"):
        hp.backward(SOFTMAX, "y")


@pytest.mark.slow
def test_the_backward_can_be_explained():
    q = jax.ShapeDtypeStruct((512, 2, 128), jnp.bfloat16)
    backward = hp.backward(kernels.grouped_attention, ["q", "k", "v"])
    explanation = hp.explain(backward, q, q, q, np.array([0, 200, 512], np.int32), 0.5, q)
    assert "grouped_attention_backward" in str(explanation)

"""Ragged inputs, and comparisons against references."""

import dataclasses

import jax.numpy as jnp
import pytest
import torch

import helion_pallas as hp
from helion_pallas.examples.harness import make_offsets

# Small enough that a few dozen rows exercise shared DMAs, several blocks, residency and streaming.
TINY = hp.Config(block_sizes=(16, 16), fetch_sizes=(32, 16), resident_rows=32)
TRANSPOSED = dataclasses.replace(TINY, transpose=True)


def mark_slow_case(*values, on="interpret"):
    """Return a parameter set that runs on the target `on` only with --thorough."""
    return pytest.param(*values, marks=pytest.mark.slow_on(on))


def make_ragged_rows(
    lengths, heads, head_dim, dtype=torch.float32, seed=0, pad_before=0, pad_after=0
):
    """Return random rows and offsets, with `pad_before` and `pad_after` rows of NaN."""
    starts = make_offsets(lengths) + pad_before
    generator = torch.Generator().manual_seed(seed)
    rows = (
        torch.randn(int(starts[-1]) + pad_after, heads, head_dim, generator=generator)
        * head_dim**-0.25
    )
    rows[:pad_before] = rows[int(starts[-1]) :] = torch.nan
    return rows.to(dtype), starts


def to_jax(tensor):
    return jnp.from_dlpack(tensor.detach().contiguous())


def run_with_gradients(function, inputs, *rest, grad_out, **options):
    """Return the result of `function`, then the gradient of each of `inputs`."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs, *rest, **options)
    if not out.requires_grad:
        return out, *map(torch.zeros_like, inputs)
    gradients = torch.autograd.grad(out, inputs, grad_out.to(out.dtype), materialize_grads=True)
    return out.detach(), *gradients


def assert_accurate(actual, exact, naive):
    """Assert that `actual` is close to the float64 result `exact`.

    Float32 must match within rounding. Other dtypes may have twice the error of `naive`, the result
    of plain torch in that dtype.
    """
    assert (actual.dtype, actual.shape) == (naive.dtype, exact.shape)
    if actual.dtype is torch.float32:
        torch.testing.assert_close(actual.double(), exact, rtol=1e-5, atol=2e-5)
    elif actual.numel():
        assert (actual - exact).abs().max() <= 2 * (naive - exact).abs().max()


def check_against(reference, function, inputs, *rest, grad_out, compiled, **options):
    """Assert that `function` and `reference` give the same result and gradients of `inputs`.

    The keywords `compiled` are passed only to `function`.
    """
    dtype = inputs[0].dtype

    def run_in_dtype(implementation, dtype, **extra):
        arrays = [x.to(dtype) for x in inputs]
        return run_with_gradients(
            implementation, arrays, *rest, grad_out=grad_out, **options, **extra
        )

    all_results = (
        run_in_dtype(function, dtype, **compiled),
        run_in_dtype(reference, torch.float64),
        run_in_dtype(reference, dtype),
    )
    for results in zip(*all_results, strict=True):
        assert_accurate(*results)


def make_constant_rows(numbers, head_dim=128):
    """Return `[len(numbers), 1, head_dim]`, with row `i` filled with `numbers[i]`."""
    return torch.tensor(numbers, dtype=torch.float32)[:, None, None].repeat(1, 1, head_dim)

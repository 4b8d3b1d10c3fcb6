"""Constructs that Helion's own examples use."""

import helion
import helion.language as hl
import jax.numpy as jnp
import numpy as np
import torch
from helion.autotuner import PowerOfTwoFragment

import helion_pallas as hp

X = torch.arange(80.0).view(10, 8)


@helion.kernel
def return_optional_result(x):
    out = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        out[rows, :] = 2 * x[rows, :]
    return None, out, None


@helion.kernel
def multiply_with_out_dtype(x, y):
    product = torch.mm(x, y, torch.float32).unsqueeze(0)
    batches = x.unsqueeze(0), y.unsqueeze(0)
    on_host = torch.baddbmm(product, *batches, out_dtype=torch.float32, alpha=3).squeeze(0)
    out = torch.empty_like(on_host)
    for rows in hl.tile(x.size(0)):
        lhs, rhs = x[rows, :], y[:, :]
        total = torch.mm(lhs, rhs, out_dtype=torch.float32) + on_host[rows, :]
        total = torch.addmm(total, lhs, rhs, torch.float32, beta=2)
        total = torch.baddbmm(total[None, :, :], lhs[None, :, :], rhs[None, :, :], torch.float32)
        out[rows, :] = total.sum(0)
    return out


@helion.kernel
def call_factories(x):
    out = torch.empty_like(x)
    row = x.sum(0)
    for rows in hl.tile(x.size(0)):
        ones = x.new_ones([rows, 8]) + x.new_empty([rows, 8]).fill_(2)
        out[rows, :] = x[rows, :] + ones + torch.full_like(row, 4)[None, :]
    return out


@helion.kernel
def use_tunable_sizes(x):
    out = torch.empty_like(x)
    count = hl.register_tunable("count", PowerOfTwoFragment(2, 8, 4))
    for rows in hl.tile(x.size(0)):
        scale = hl.register_tunable("scale", PowerOfTwoFragment(2, 8, 2))
        prefix_sums = x[rows, :count].sum(1, keepdim=True)
        out[rows, :] = scale * x[rows, :] + prefix_sums + hl.arange(count).sum()
    return out


@helion.kernel
def run_persistently(x):
    out = torch.empty_like(x)
    worker_count = helion.runtime.get_num_sm(x.device)
    for worker in hl.grid(worker_count):
        for row in hl.grid(worker, x.size(0), worker_count):
            out[row, :] = x[row, :] + 1
    return out


@helion.kernel
def store_fixed_size_value(x):
    out = torch.zeros_like(x)
    for rows in hl.tile(x.size(0) - 1, block_size=4):
        out[rows, :] = hl.full([4, 8], 1.0) * hl.arange(4)[:, None]
    return out


def test_a_returned_tuple_may_hold_none():
    function = hp.compile(return_optional_result)
    torch.testing.assert_close(function(X), (None, 2 * X, None))
    torch.testing.assert_close(
        torch.compile(lambda x: function(x), backend="aot_eager")(X), (None, 2 * X, None)
    )
    first, out, last = function(jnp.asarray(X.numpy()))
    assert first is None and last is None
    np.testing.assert_array_equal(out, 2 * X)


def test_matmuls_take_an_out_dtype():
    actual = hp.compile(multiply_with_out_dtype)(X.bfloat16(), X[:8].bfloat16())
    assert torch.equal(actual, 12 * X @ X[:8])


def test_factories_of_a_host_tensor_work_in_a_loop():
    assert torch.equal(hp.compile(call_factories)(X), X + 7)


def test_tunables_have_their_default_values():
    expected = 2 * X + X[:, :4].sum(1, keepdim=True) + 6
    assert torch.equal(hp.compile(use_tunable_sizes)(X), expected)


def test_a_persistent_kernel_gets_a_worker_count():
    assert torch.equal(hp.compile(run_persistently)(X), X + 1)


def test_a_tile_stores_a_value_of_its_block_size():
    expected = torch.tensor([0.0, 1, 2, 3, 0, 1, 2, 3, 0, 0])[:, None].expand_as(X)
    assert torch.equal(hp.compile(store_fixed_size_value)(X), expected)

"""Device loops over tensors that host code modifies or views, and over 0-d and empty tensors."""

import helion
import helion.language as hl
import pytest
import torch

import helion_pallas as hp
from tests.serving import make_normal

pytestmark = pytest.mark.slow_on("interpret")
X, OFFSETS = make_normal(21, 24, seed=0), torch.tensor([0, 4, 4, 21])


def test_host_code_changes_slices_of_its_own_tensors(target):
    @helion.kernel
    def kernel(x, offsets):
        doubled = torch.zeros_like(offsets)
        doubled[1:] = torch.cumsum(torch.diff(offsets) * 2, 0)
        doubled[0] = 5
        out = torch.empty_like(x)
        out.fill_(3)
        for t in hl.tile(4):
            out[t, :] = x[t, :]
        return out, doubled

    expected = torch.cat([X[:4], torch.full((17, 24), 3.0)]), torch.tensor([5, 8, 8, 42])
    torch.testing.assert_close(hp.compile(kernel, target)(X, OFFSETS), expected)


def test_stores_through_two_views_of_an_argument(target):
    @helion.kernel
    def kernel(cache, x, slots):
        keys, values = cache.select(0, 0), cache.select(0, 1)[:, :12]
        for t in hl.tile(slots.size(0)):
            keys[slots[t], :] = x[t, :]
            values[slots[t], :] = x[t, ::2]

    cache, slots = make_normal(2, 9, 24, seed=1), torch.tensor([8, 0, 3])
    expected = cache.clone()
    expected[0, slots], expected[1, slots, :12] = X[:3], X[:3, ::2]
    hp.compile(kernel, target)(cache, X, slots)
    assert torch.equal(cache, expected)


def test_unit_axes_broadcast_and_zero_dimensional_tensors_work(target):
    @helion.kernel
    def kernel(x, bias, scale):
        total = x.new_zeros([])
        for i, j in hl.tile(x.size()):
            hl.atomic_add(total, [], (x[i, j] * bias[i, j] * scale[()]).sum())
        return total

    x = X.mul(8).round()  # A sum of integers is exact in any order.
    actual = hp.compile(kernel, target)(x, x[:1], torch.tensor(2.0))
    assert torch.equal(actual, (x * x[:1] * 2).sum())


def test_an_array_with_no_rows(target):
    @helion.kernel
    def kernel(x, offsets):
        counts, copy = x.new_zeros([offsets.size(0) - 1]), torch.zeros_like(x)
        for b in hl.grid(counts.size(0)):
            total = hl.full([], 1.0)
            for t in hl.tile(offsets[b], offsets[b + 1]):
                total += x[t, :].sum()
                copy[t, :] = x[t, :]
            counts[b] = total
        return counts, copy

    actual = hp.compile(kernel, target)(X[:0], OFFSETS * 0)
    torch.testing.assert_close(actual, (torch.ones(3), X[:0]))

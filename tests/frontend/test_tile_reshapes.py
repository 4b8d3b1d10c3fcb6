"""A reshape that merges a tile's axis keeps the out-of-bounds rows out of every result."""

import helion
import helion.language as hl
import pytest
import torch

import helion_pallas as hp
from tests.conftest import on_every_target

pytestmark = pytest.mark.slow_on("interpret")


@helion.kernel
def reduce_sequences(x, offsets):
    out = x.new_empty([offsets.size(0) - 1, 2])
    for b in hl.grid(out.size(0)):
        maximum = hl.full([], float("-inf"), dtype=torch.float32)
        total = hl.zeros([], dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            flat = x[t, :].reshape(-1)
            maximum = torch.maximum(maximum, flat.amax())
            total = total + flat.exp().sum()
        out[b, 0] = maximum
        out[b, 1] = total
    return out


@helion.kernel
def average_blocks(x):
    out = x.new_empty([helion.cdiv(x.size(0), 8)])
    for t in hl.tile(x.size(0), block_size=8):
        out[t.id] = x[t, :].flatten().mean()
    return out


@helion.kernel
def interleave_columns(x):
    out = x.new_zeros([2 * x.size(0) + 5])
    for t in hl.tile(x.size(0)):
        out[2 * t.begin + hl.arange(2 * t.block_size)] = x[t, :].reshape(-1) + 1
    return out


@helion.kernel
def add_column_indices(x):
    out = torch.empty_like(x)
    for t, u in hl.tile(x.size()):
        flat_indices = hl.arange(t.block_size * u.block_size)
        flat = x[t, u].reshape(-1) + (u.begin + flat_indices % u.block_size)
        out[t, u] = flat.reshape(t, u)
    return out


@helion.kernel
def sum_transposed_tiles(x):
    out = x.new_zeros([1])
    for t in hl.tile(x.size(0)):
        hl.atomic_add(out, [0], (x[t, :].T.reshape(-1) + 1).sum())
    return out


@pytest.mark.slow_on("triton")
@on_every_target
def test_reductions_ignore_the_rows_past_a_sequence(target):
    x, offsets = -1 - torch.rand(50, 3), torch.tensor([2, 7, 46])
    x[:2] = x[46:] = torch.nan
    sequences = x[2:7], x[7:46]
    expected = torch.tensor([[rows.max(), rows.exp().sum()] for rows in sequences])
    torch.testing.assert_close(hp.compile(reduce_sequences, target)(x, offsets), expected)


@on_every_target
def test_a_mean_counts_only_valid_elements(target):
    x = torch.arange(44.0).view(11, 4)
    expected = torch.stack([block.mean() for block in x.split(8)])
    torch.testing.assert_close(hp.compile(average_blocks, target)(x), expected)


@pytest.mark.slow
@on_every_target
def test_a_store_writes_only_valid_elements(target):
    x = torch.arange(74.0).view(37, 2)
    expected = torch.cat([x.flatten() + 1, torch.zeros(5)])
    assert torch.equal(hp.compile(interleave_columns, target)(x), expected)


@pytest.mark.slow
@on_every_target
def test_two_tiles_merge_in_row_major_order(target):
    x = torch.arange(37 * 12.0).view(37, 12)
    assert torch.equal(hp.compile(add_column_indices, target)(x), x + torch.arange(12))


@pytest.mark.slow
@on_every_target
def test_a_minor_tile_stays_full_when_the_row_count_changes(target):
    for row_count in (4, 21, 26):
        x = torch.arange(row_count * 2.0).view(row_count, 2)
        actual = hp.compile(sum_transposed_tiles, target)(x)
        assert torch.equal(actual, (x + 1).sum()[None])

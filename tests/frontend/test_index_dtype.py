"""Arithmetic on `tile.index` has Helion's index dtype, and torch's rules of promotion."""

import helion
import helion.language as hl
import pytest
import torch

import helion_pallas as hp
from tests.conftest import on_every_target

BASE = 2**33 + 2**31 - 2


def compute_positions(base, start, table):
    out = torch.empty([6, 4], dtype=torch.int64, device=base.device)
    for tile in hl.tile(4):
        out[0, tile] = tile.index + base[0]
        out[1, tile] = base[0] - tile.index
        out[2, tile] = tile.index + start[0]
        out[3, tile] = tile.index * 2**30
        out[4, tile] = table[(tile.index + base[0]) % 7]
        position = hl.tile_index(tile)
        for _ in hl.grid(2):
            position = position + base[0]
        out[5, tile] = position
    return out


def compute_expected_positions(base, start, table, index_dtype):
    index = torch.arange(4, dtype=index_dtype)
    rows = [index + base[0], base[0] - index, index + start[0], index * 2**30]
    rows += [table[(index + base[0]) % 7], index + base[0] + base[0]]
    return torch.stack([row.long() for row in rows])


@on_every_target
@pytest.mark.slow_on("interpret")
@pytest.mark.parametrize("index_dtype", [None, torch.int64], ids=["default", "int64"])
def test_tile_index_has_the_index_dtype(index_dtype, target):
    arguments = torch.tensor([BASE]), torch.tensor([2**31 - 2]).int(), torch.arange(7) * 10
    kernel = helion.kernel(compute_positions, index_dtype=index_dtype)
    expected = compute_expected_positions(*arguments, index_dtype or torch.int32)
    assert torch.equal(hp.compile(kernel, target)(*arguments), expected)


def copy_shifted_rows(x, shift):
    out = torch.zeros_like(x)
    for tile in hl.tile(x.size(0)):
        out[tile, :] = x[tile.index + shift[0], :]
    return out


def test_a_sum_that_is_only_an_index_stays_int32():
    kernel = helion.kernel(copy_shifted_rows, index_dtype=torch.int64)
    assert "int64" not in hp.compile(kernel, "xla").ir(torch.ones(8, 4), torch.tensor([0]))

"""`hl.rand` and `hl.randint` give the values of stock Helion, whatever the tile sizes."""

import helion
import helion.language as hl
import pytest
import torch

import helion_pallas as hp
from tests.conformance.backends import BACKENDS

SEEDS = (0, 123, -5, 2**40 + 17)


@helion.kernel
def generate_matrices(x, seed):
    uniform = torch.empty_like(x)
    integers = torch.empty_like(x, dtype=torch.int32)
    for rows, columns in hl.tile(x.size()):
        uniform[rows, columns] = hl.rand([rows, columns], seed=seed)
        integers[rows, columns] = hl.randint([rows, columns], -7, 1000, seed=seed)
    return uniform, integers


@helion.kernel
def generate_at_offsets(offsets, seed):
    out = torch.empty([4, offsets.size(0)], device=offsets.device)
    for rows in hl.tile(offsets.size(0)):
        first, second, third, fourth = hl.rand4x(seed, offsets[rows])
        out[0, rows], out[1, rows], out[2, rows], out[3, rows] = first, second, third, fourth
    return out


def assert_matches_helion(kernel, target, config, x, seeds):
    for seed in seeds:
        expected = BACKENDS["helion-eager"](kernel, None)(x, seed)
        actual = hp.compile(kernel, target, config)(x, seed)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.slow_on("interpret")
@pytest.mark.parametrize(
    "block_sizes",
    [(8, 8), *(pytest.param(sizes, marks=pytest.mark.slow) for sizes in [(16, 32), None])],
)
def test_values_match_helion(target, block_sizes):
    config = hp.Config(block_sizes=block_sizes)
    assert_matches_helion(generate_matrices, target, config, torch.empty(21, 37), SEEDS[:3])


@pytest.mark.slow
def test_int64_seeds_and_offsets_match_helion(target):
    offsets = torch.tensor([0, 1, 2**31, 2**32 + 3, 2**62])
    assert_matches_helion(generate_at_offsets, target, None, offsets, SEEDS)

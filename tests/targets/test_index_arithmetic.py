"""The rewrites that keep accesses inside their arrays change no valid result."""

import helion
import helion.language as hl
import jax
import pytest
import torch

import helion_pallas as hp
from tests.conftest import on_every_target


@helion.kernel
def gather_by_hash(table, ids, offsets):
    out = table.new_zeros([ids.size(0), table.size(1), table.size(2)])
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :, :] = table[((ids[t] * 1103515245) >> 30) + 2, :, :]
    return out


@on_every_target
@pytest.mark.slow_on("interpret")
def test_a_product_inside_a_hash_wraps(target):
    table = torch.arange(4.0).view(4, 1, 1).repeat(1, 1, 128)
    ids = torch.arange(1, 9, dtype=torch.int32)
    out = hp.compile(gather_by_hash, target)(table, ids, torch.tensor([0, 3, 8]))
    assert torch.equal(out, table[((ids * 1103515245) >> 30) + 2])


@helion.kernel
def subtract_adjacent_rows(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        begin, end = offsets[b], offsets[b + 1]
        for t in hl.tile(begin, end):
            previous_rows = torch.where((t.index > begin)[:, None, None], x[t.index - 1, :, :], 0.0)
            next_rows = torch.where((t.index < end - 1)[:, None, None], x[t.index + 1, :, :], 0.0)
            out[t, :, :] = next_rows - previous_rows
    return out


ROWS = torch.arange(1.0, 6.0).view(5, 1, 1).repeat(1, 1, 128)
DIFFERENCES = [2, -1, 4, 2, -4]


@on_every_target
@pytest.mark.slow_on("interpret")
def test_a_guarded_load_of_an_adjacent_row_may_be_out_of_bounds(target):
    out = hp.compile(subtract_adjacent_rows, target)(ROWS, torch.tensor([0, 2, 5]))
    assert out[:, 0, 0].tolist() == DIFFERENCES


def test_traced_offsets_keep_the_rows_at_both_ends():
    compiled = jax.jit(hp.compile(subtract_adjacent_rows, "xla"))
    out = compiled(ROWS.numpy(), jax.numpy.array([0, 2, 5]))
    assert out[:, 0, 0].tolist() == DIFFERENCES

"""The cache for accesses that no block map covers, with arrays several times its size."""

import helion
import helion.language as hl
import jax
import numpy as np
import pytest
import torch

import helion_pallas as hp
from helion_pallas.perf import check_hardware_rules
from tests.batches import make_ragged_rows

# Five lines of 16 rows.
SMALL = hp.Config(block_sizes=(16, 16), fetch_sizes=(16, 16), resident_rows=16)
STARTS, LENGTHS = torch.tensor([150, 3, 40, 33, 197]), torch.tensor([21, 30, 105, 0, 2])


@helion.kernel
def add_the_next_row(x, starts, lengths):
    for b in hl.grid(starts.size(0)):
        for t in hl.tile(starts[b], starts[b] + lengths[b] - 1):
            x[t, :] = x[t, :] + x[t.index + 1, :]


@helion.kernel
def scatter_add(x, rows):
    out = torch.zeros_like(x)
    for t in hl.tile(rows.size(0)):
        hl.atomic_add(out, [rows[t], slice(None)], x[rows[t], :])
    return out


def make_rows(dtype):
    return make_ragged_rows([203], 1, 48, dtype)[0][:, 0]


@pytest.mark.slow_on("interpret-eager")
def test_an_argument_changes_in_place(target_in_each_mode):
    x = make_rows(torch.float32)
    expected = x.clone()
    for start, length in zip(STARTS, LENGTHS, strict=True):
        expected[start : start + length][:-1] += x[start : start + length][1:]
    assert hp.compile(add_the_next_row, target_in_each_mode, SMALL)(x, STARTS, LENGTHS) is None
    assert torch.equal(x, expected)


@pytest.mark.slow_on("interpret-on_wait", "interpret-eager")
def test_rows_that_share_a_slot_evict_each_other(target_in_each_mode):
    x, rows = make_rows(torch.float32), torch.tensor([0, 40, 200, 0, 80, 41, 40, 202, 120])
    out = hp.compile(scatter_add, target_in_each_mode, SMALL)(x, rows)
    assert torch.equal(out, torch.zeros_like(x).index_add(0, rows, x[rows]))


def test_no_line_outside_the_array_is_requested():
    function, rows = hp.compile(scatter_add, "tpu:v6e", SMALL), np.int32([0, -17, 203, 5000])
    x = jax.ShapeDtypeStruct((203, 48), "float32")
    assert "Cache(" in function.source(x, rows)
    assert check_hardware_rules(function, x, rows) == []


@helion.kernel
def sum_rows_from_a_reduced_index(x, bounds):
    """The first row is the result of a reduction, so no block map can prefetch `x`."""
    out = x.new_zeros([1, x.size(1)])
    for b in hl.grid(1):
        total, begin = hl.zeros([x.size(1)]), bounds[:].amax()
        for t in hl.tile(begin, begin + bounds[0]):
            total = total + x[t, :].sum(0)
        out[b, :] = total
    return out


@pytest.mark.slow_on("interpret-eager")
def test_the_last_line_ends_with_the_array(target_in_each_mode):
    """The last line of 16 rows would end at row 208, past the array's 203."""
    x, bounds = make_rows(torch.float32), torch.tensor([53, 150], dtype=torch.int32)
    function = hp.compile(sum_rows_from_a_reduced_index, target_in_each_mode, SMALL)
    torch.testing.assert_close(function(x, bounds)[0], x[150:].sum(0))

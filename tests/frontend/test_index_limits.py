"""Shapes near the limit of int32 indices. `test_compile_errors.py` has more that are rejected."""

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import pytest
import torch

import helion_pallas as hp
from helion_pallas.ir.indices import MAX_INDEX
from helion_pallas.targets.pallas import launch_scatter
from tests.conformance.corpus import CASES
from tests.conformance.inputs import PATTERNS
from tests.conformance.wide_arrays import assert_never_flattened

SIDE = 2**16


def make_meta_tensor(shape):
    return torch.empty(shape, device="meta")


@helion.kernel
def increment_flat(x):
    flat = x.view(-1)
    out = torch.empty_like(flat)
    for t in hl.tile(flat.size(0)):
        out[t] = flat[t] + 1
    return out


@pytest.mark.parametrize("chip", ["xla", "tpu:v6e", "triton"])
def test_limit_is_the_same_on_every_target(chip):
    function = hp.compile(increment_flat, chip)
    assert str(MAX_INDEX) in function.source(make_meta_tensor((MAX_INDEX,)))
    with pytest.raises(hp.CompileError, match="2,130,706,432") as raised:
        function.source(make_meta_tensor((MAX_INDEX + 1,)))
    assert raised.value.location.text.startswith("for t in hl.tile")


@helion.kernel
def compute_flat_offsets(x):
    out = x.new_empty([x.size(0)])
    for t in hl.tile(x.size(0)):
        offsets = t.index * x.size(1)
        is_before_last_row = (offsets < x.numel() - x.size(1)) & (t.index + x.numel() > 65536)
        out[t] = torch.where(is_before_last_row & (t.index < x.numel()), offsets.float(), -1.0)
    return out


def test_tile_index_is_int64_if_an_argument_exceeds_int32():
    function = hp.compile(compute_flat_offsets, "xla")
    # The kernel reads only the shape of its argument, so XLA never allocates it.
    actual = jax.jit(lambda: function(jnp.zeros((SIDE, SIDE))))()
    expected = (torch.arange(SIDE) * SIDE).float()
    expected[-1] = -1
    assert torch.equal(torch.from_dlpack(actual), expected)


@helion.kernel
def copy_to_pages(cache, rows, page_table, starts):
    for t in hl.tile(rows.size(0)):
        positions = t.index + starts[0]
        cache[page_table[positions // 16] * 16 + positions % 16, :] = rows[t, :]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_page_indices_of_a_large_cache_stay_int32(dtype):
    function = hp.compile(copy_to_pages, "xla")
    cache, rows = make_meta_tensor((2**25, 128)), make_meta_tensor((64, 128))
    page_table, starts = torch.zeros(8, dtype=dtype), torch.zeros(1, dtype=dtype)
    assert "int64" not in str(function.ir(cache, rows, page_table, starts))


@helion.kernel
def sum_rows_by_flat_index(x):
    flat = x.view(-1)
    out = x.new_empty([x.size(0)])
    for t in hl.tile(x.size(0)):
        indices = t.index[:, None] * x.size(1) + hl.arange(x.size(1))[None, :]
        out[t] = (flat[indices] + indices.float()).sum(1)
    return out


def test_flat_index_into_a_long_axis_keeps_64_bits_as_a_value():
    function = hp.compile(sum_rows_by_flat_index, "triton")
    assert "int64" in str(function.ir(make_meta_tensor((2**25, 128))))
    assert "int64" not in str(function.ir(make_meta_tensor((2**20, 128))))


@helion.kernel
def increment_in_nested_grids(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        for i in hl.grid(x.size(1)):
            for j in hl.grid(x.size(2)):
                out[t, i, j] = x[t, i, j] + 1
    return out


def test_grid_loops_are_not_collapsed_beyond_the_limit():
    function = hp.compile(increment_in_nested_grids, "xla")
    x = jax.ShapeDtypeStruct((8, SIDE, SIDE), "float32")
    assert "4,294,967,296 iterations" in " ".join(function.source(x).replace("#", "").split())
    assert_never_flattened(function, [x])


@pytest.mark.parametrize(
    "name", ["store_every_third_row", pytest.param("append_to_pages", marks=pytest.mark.slow)]
)
def test_row_scatter_that_exceeds_smem_runs_on_the_direct_schedule(name, monkeypatch):
    monkeypatch.setattr(launch_scatter, "get_max_table_size", lambda chip: 0)
    case = CASES[name]
    function = hp.compile(helion.kernel(case.kernel.fn), "interpret")
    assert "SMEM can hold" in function.source(*case.make_arguments(PATTERNS["unaligned"]))
    case.check_results(function, PATTERNS["unaligned"])


@helion.kernel
def scatter_rows(x, row_indices):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[row_indices[t], :, :] = x[t, :, :]
    return out


@pytest.mark.parametrize(("row_count", "exceeds_smem"), [(140_000, False), (150_000, True)])
def test_row_scatter_of_any_size_compiles_for_a_tpu(row_count, exceeds_smem):
    x, row_indices = make_meta_tensor((row_count, 2, 128)), torch.zeros(row_count).int()
    source = hp.compile(scatter_rows, "tpu:v6e").source(x, row_indices)
    assert ("SMEM can hold" in source) == exceeds_smem

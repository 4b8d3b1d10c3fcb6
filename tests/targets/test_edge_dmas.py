"""DMAs at the end of an array stay inside the padding that Mosaic's tiling rule gives it."""

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import helion_pallas as hp
from helion_pallas.chips import CHIPS, Chip
from helion_pallas.perf import check_hardware_rules
from helion_pallas.perf.tiling import infer_tile_rows

LARGE_TILE_CASES = [("7x", "bfloat16"), ("v5e", "int8"), ("v6e", "uint8"), ("7x", "int8")]
# Too large to be copied whole, and its row count is not a multiple of a large tile.
BLOCKED_SHAPE = (50_008, 256)


def make_copy_kernel():
    """Return a new kernel, so that no test reuses another test's compiled program."""

    @helion.kernel
    def copy_matrix(x):
        out = torch.empty_like(x)
        for tile in hl.tile(x.size(0)):
            out[tile, :] = x[tile, :]
        return out

    return copy_matrix


@helion.kernel
def copy_sequences(x, offsets):
    out = torch.zeros_like(x)
    for sequence in hl.grid(offsets.size(0) - 1):
        for tile in hl.tile(offsets[sequence], offsets[sequence + 1]):
            out[tile, :, :] = x[tile, :, :]
    return out


def check_matrix_copy(chip, dtype, shape):
    compiled = hp.compile(make_copy_kernel(), f"tpu:{chip}")
    return check_hardware_rules(compiled, jax.ShapeDtypeStruct(shape, dtype), chip=chip)


@pytest.mark.parametrize(
    ("chip", "dtype", "row_count", "expected"),
    [
        ("7x", "bfloat16", 1008, 16),
        ("7x", "bfloat16", 1000, 8),
        ("7x", "bfloat16", 9, 8),
        ("7x", "bfloat16", 1, 2),
        ("7x", "float32", 1008, 8),
        ("v6e", "bfloat16", 1008, 8),
        ("v6e", "int8", 10016, 32),
        ("v6e", "int8", 10000, 8),
        ("v5e", "int8", 16, 8),
        ("v5e", "int8", 1, 4),
        ("v5e", "float32", 3, 4),
    ],
)
def test_large_tiles_require_a_divisible_row_count(chip, dtype, row_count, expected):
    assert infer_tile_rows(CHIPS[chip], row_count, jnp.dtype(dtype)) == expected


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
def test_the_compiler_and_the_hardware_rules_agree_on_tiles(chip):
    for dtype in map(jnp.dtype, ("int8", "bfloat16", "float32")):
        for row_count in range(1, 130):
            expected = infer_tile_rows(chip, row_count, dtype)
            assert chip.get_tile_rows(row_count, dtype.itemsize) == expected


@pytest.mark.parametrize(("chip", "dtype"), LARGE_TILE_CASES[:2])
def test_the_rules_report_a_compiler_that_rounds_up_to_large_tiles(monkeypatch, chip, dtype):
    monkeypatch.setattr(Chip, "get_tile_rows", lambda self, rows, itemsize: 32 // itemsize)
    violations = check_matrix_copy(chip, dtype, BLOCKED_SHAPE)
    for array in ("x_hbm", "out_hbm"):
        assert any(
            array in violation and "is out of bounds" in violation for violation in violations
        ), violations


@pytest.mark.parametrize(("chip", "dtype"), LARGE_TILE_CASES)
@pytest.mark.parametrize("shape", [(1000, 256), BLOCKED_SHAPE])
def test_the_last_block_stays_inside_the_array(chip, dtype, shape):
    assert check_matrix_copy(chip, dtype, shape) == []


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "dtype"), [*LARGE_TILE_CASES, ("v6e", "float32")])
@pytest.mark.parametrize("shape", [(3, 200), (20, 128), (41, 48), (1001, 128), (10000, 256)])
def test_the_last_block_of_any_shape_stays_inside_the_array(chip, dtype, shape):
    assert check_matrix_copy(chip, dtype, shape) == []


@pytest.mark.parametrize(("chip", "dtype"), LARGE_TILE_CASES[:2])
def test_pipelined_dmas_stay_inside_an_array_with_partial_tiles(chip, dtype):
    x = jax.ShapeDtypeStruct((101, 24, 256), dtype)
    compiled = hp.compile(copy_sequences, f"tpu:{chip}")
    offsets = np.array([0, 37, 101], np.int32)
    assert check_hardware_rules(lambda x: compiled(x, offsets), x, chip=chip) == []

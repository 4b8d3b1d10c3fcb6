"""Prefetch and write-back of blocks on a TPU, with arrays several times the size of a slot."""

import itertools

import helion
import helion.language as hl
import jax
import numpy as np
import pytest
import torch

import helion_pallas as hp
from helion_pallas.perf import check_hardware_rules
from helion_pallas.targets.pallas.support.prefetch import Cursor, CursorLoop, advance_cursor

SMALL = hp.Config(block_sizes=(32, 32), fetch_sizes=(64, 64))
ROW_COUNT, SEQUENCE_COUNT = 203, 6
in_each_dma_mode = pytest.mark.parametrize(
    "target_in_each_mode",
    ["interpret-on_wait", pytest.param("interpret-eager", marks=pytest.mark.slow)],
    indirect=["target_in_each_mode"],
)


@helion.kernel
def subtract_column_maxima(x, starts, lengths):
    out = torch.full_like(x, 7.0)
    for b in hl.grid(starts.size(0)):
        begin = starts[b]
        column_max = hl.full([x.size(1)], -torch.inf)
        for t in hl.tile(begin, begin + lengths[b]):
            column_max = torch.maximum(column_max, x[t, :].float().amax(0))
        for t in hl.tile(begin, begin + lengths[b]):
            out[t, :] = (x[t, :] - column_max[None, :]).to(x.dtype)
    return out


@helion.kernel
def double_by_column_blocks(x, starts, lengths):
    out = torch.full_like(x, 7.0)
    for b in hl.grid(starts.size(0)):
        for columns in hl.tile(x.size(1), block_size=128):
            for t in hl.tile(starts[b], starts[b] + lengths[b]):
                out[t, columns] = x[t, columns] * 2
    return out


@helion.kernel
def accumulate_in_passes(x, starts, lengths):
    out = torch.full_like(x, 7.0)
    for b in hl.grid(starts.size(0)):
        for _ in hl.grid(2):
            for t in hl.tile(starts[b], starts[b] + lengths[b]):
                out[t, :] = out[t, :] + x[t, :]
    return out


@helion.kernel
def double_in_a_branch(x, starts, lengths):
    for b in hl.grid(starts.size(0)):
        if lengths[b] % 2 == 0:
            for t in hl.tile(starts[b], starts[b] + lengths[b]):
                x[t, :] = x[t, :] * 2
    return x


def make_layouts():
    """Yield `(starts, lengths)` of disjoint ranges: adjacent, with gaps, and in a random order."""
    rng = np.random.default_rng(0)
    yield [0, 5, 5, 150, 153, 160], [5, 0, 145, 3, 7, 43]
    for is_shuffled in (False, True):
        edges = np.sort(rng.integers(0, ROW_COUNT + 1, 2 * SEQUENCE_COUNT)).reshape(-1, 2)
        edges[1::2, 0] = edges[::2, 1]
        edges = rng.permutation(edges) if is_shuffled else edges
        yield edges[:, 0].tolist(), np.diff(edges)[:, 0].tolist()


def check_each_layout(function, width, dtype, compute_rows, is_in_place=False):
    """Compare `function` with `compute_rows` on each range. Every other input row is NaN."""
    for starts, lengths in make_layouts():
        x = torch.full((ROW_COUNT, width), torch.nan, dtype=dtype)
        expected = x.clone() if is_in_place else torch.full_like(x, 7.0)
        for start, length in zip(starts, lengths, strict=True):
            if length:
                x[start : start + length] = rows = torch.randint(-9, 9, (length, width)).to(dtype)
                expected[start : start + length] = compute_rows(rows)
        arguments = x, torch.tensor(starts), torch.tensor(lengths)
        assert "OutputPipeline(" in function.source(*arguments)
        torch.testing.assert_close(function(*arguments), expected, rtol=0, atol=0, equal_nan=True)


@in_each_dma_mode
def test_sibling_loops_share_blocks_and_unwritten_rows_are_filled(target_in_each_mode):
    function = hp.compile(subtract_column_maxima, target_in_each_mode, SMALL)
    check_each_layout(function, 48, torch.bfloat16, lambda rows: rows - rows.amax(0))


@in_each_dma_mode
@pytest.mark.slow
def test_each_column_of_blocks_keeps_its_own_boundary(target_in_each_mode):
    function = hp.compile(double_by_column_blocks, target_in_each_mode, SMALL)
    check_each_layout(function, 136, torch.bfloat16, lambda rows: rows * 2)


@in_each_dma_mode
@pytest.mark.ci_only
def test_an_accumulated_block_is_read_again_after_its_write_back(target_in_each_mode):
    function = hp.compile(accumulate_in_passes, target_in_each_mode, SMALL)
    check_each_layout(function, 48, torch.float32, lambda rows: 7 + 2 * rows)


@in_each_dma_mode
@pytest.mark.slow
def test_an_argument_keeps_the_rows_that_no_block_covers(target_in_each_mode):
    function = hp.compile(double_in_a_branch, target_in_each_mode, SMALL)
    check_each_layout(function, 48, torch.bfloat16, lambda x: x * (2 - len(x) % 2), True)


def test_the_cursor_visits_the_iterations_of_the_nest_in_order():
    lengths = jax.numpy.array([0, 9, 0, 0, 4, 1, 0])
    loops = [
        CursorLoop(lambda: (0, len(lengths))),
        CursorLoop(lambda b: (0, b % 3), has_index=False),
        CursorLoop(lambda b: (b, b + lengths[b]), tile_size=4),
        CursorLoop(lambda b, tile: (tile.begin + 1, tile.end)),
    ]
    expected = [
        (b, first, i)
        for b, length in enumerate(lengths.tolist())
        for _, first in itertools.product(range(b % 3), range(b, b + length, 4))
        for i in range(first + 1, min(first + 4, b + length))
    ]
    step = jax.jit(lambda cursor: advance_cursor(cursor, loops)[0])
    cursor, visited = step(Cursor([-1, 0, 0, 0], [len(lengths), 0, 0, 0])), []
    while cursor.positions[0] < cursor.ends[0]:
        b, _, first, i = map(int, cursor.positions)
        if i < cursor.ends[-1]:
            visited.append((b, first, i))
        cursor = step(cursor)
    assert visited == expected


@pytest.mark.parametrize("chip", ["v5e", "7x"])
def test_dmas_are_aligned_and_two_passes_read_each_row_once(chip):
    lengths = np.random.default_rng(0).integers(0, 3000, 200).astype(np.int32)
    x = jax.ShapeDtypeStruct((int(lengths.sum()), 384), "bfloat16")

    def run_kernel(x):
        function = hp.compile(subtract_column_maxima, f"tpu:{chip}")
        return function(x, lengths.cumsum() - lengths, lengths)

    assert not check_hardware_rules(run_kernel, x, chip=chip)
    assert hp.count(run_kernel, x, chip=chip).hbm_bytes <= 1.01 * 2 * x.size * 2


def test_short_sequences_share_a_dma():
    lengths = np.full(2000, 50, np.int32)
    x = jax.ShapeDtypeStruct((int(lengths.sum()), 1024), "bfloat16")
    function = hp.compile(subtract_column_maxima, "tpu:v6e")
    counts = hp.count(lambda x: function(x, lengths.cumsum() - lengths, lengths), x)
    assert counts.dmas < len(lengths) / 4


@pytest.mark.parametrize("start", [-(2**31), -40, ROW_COUNT - 3, 2**31 - 20])
@pytest.mark.parametrize("kernel", [subtract_column_maxima, double_in_a_branch])
def test_traced_ranges_outside_the_array_move_nothing_outside_it(kernel, start):
    x = jax.ShapeDtypeStruct((ROW_COUNT, 128), "float32")
    function = hp.compile(kernel, "tpu:v6e", SMALL)
    starts, lengths = np.array([0, start, 100], np.int32), np.array([50, 18, 60], np.int32)
    assert check_hardware_rules(function, x, starts, lengths) == []


@helion.kernel
def write_first_columns(x, column_counts):
    out = torch.full_like(x, 7)
    for b in hl.grid(column_counts.size(0)):
        for t in hl.tile(column_counts[b]):
            out[:, t] = x[:, t]
    return out


@pytest.mark.parametrize(("row_count", "dtype"), [(130, torch.float32), (27, torch.bfloat16)])
def test_a_resident_output_is_filled_past_its_last_whole_memory_tile(row_count, dtype):
    x, column_counts = torch.ones(row_count, 21, dtype=dtype), torch.tensor([5], dtype=torch.int32)
    write = hp.compile(write_first_columns, "interpret")
    assert "is_written=True, fill=7.0" in write.source(x, column_counts)
    assert torch.equal(write(x, column_counts), x.masked_fill(torch.arange(21) >= 5, 7))

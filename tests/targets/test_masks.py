"""Each mask of each emitter, in the smallest kernel that needs it. `tools/mutants` removes them."""

import helion
import helion.language as hl
import pytest
import torch

import helion_pallas as hp
from helion_pallas.runtime.offsets import OffsetChecks
from tests.batches import TINY, TRANSPOSED, mark_slow_case
from tests.conformance import plain_helion
from tests.conftest import on_every_target
from tests.serving import make_int32, poison_unused_rows

pytestmark = [on_every_target, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

# One inner tile and several, with NaN between sequences and a partial tile at the array's end.
BEGINS, ENDS = make_int32([1, 8, 9, 47]), make_int32([6, 8, 44, 50])


def make_integer_valued_rows(*shape):
    """Return a view surrounded by NaN, to expose out-of-bounds reads. Its sums are exact."""
    rows = torch.full((shape[0] + 128, *shape[1:]), torch.nan)[64:-64]
    return rows.copy_(torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)))


def make_rows_with_gaps(*row):
    sequence_rows = torch.cat([torch.arange(*ends) for ends in zip(BEGINS, ENDS, strict=True)])
    return poison_unused_rows(make_integer_valued_rows(50, *row), sequence_rows)


def check_kernel(kernel, target, *arguments, reference_args=None, config=TINY):
    """Compare with eager execution on `reference_args`, which are in bounds and equivalent."""
    expected = plain_helion.run_kernel(kernel.fn, *(reference_args or arguments))
    actual = hp.compile(kernel, target, config)(*arguments)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture
def disable_host_checks(monkeypatch):
    """Disable the host's bounds checks, as for index arrays that are traced or on a device."""
    monkeypatch.setattr(OffsetChecks, "check_arguments", lambda *_: None)


@helion.kernel
def pool_sequences(x, begins, ends):
    """Every term is nonzero on padded rows and columns, so a missing mask changes the result."""
    out = torch.full_like(x, 7)
    for b in hl.grid(begins.size(0)):
        for t in hl.tile(begins[b], ends[b]):
            acc, row_max = hl.full([t, x.size(2)], 0.0), hl.full([t], -999.0)
            for u in hl.tile(begins[b], ends[b]):
                s = hl.dot(x[t, 0, :] + 1, (x[u, 0, :] + 1).T)
                acc = hl.dot(s + 1, x[u, 0, :], acc=acc)
                row_max = torch.maximum(row_max, (-1 - s.abs()).amax(1))
            out[t, 0, :] = acc + (row_max + (x[t, 0, :] + 1).sum(1))[:, None]
    return out


@pytest.mark.parametrize(
    "config",
    [
        TINY,
        mark_slow_case(TRANSPOSED),
        hp.Config(block_sizes=(16, 16), scheduler="batched", lanes=2),
    ],
    ids=["untransposed", "transposed", "batched lanes"],
)
def test_out_of_bounds_rows_affect_no_sum_or_store(config, target):
    check_kernel(pool_sequences, target, make_rows_with_gaps(1, 24), BEGINS, ENDS, config=config)


@pytest.mark.slow_on("interpret")
def test_loop_bounds_are_clamped_to_the_array(target, disable_host_checks):
    x, reference_args = make_integer_valued_rows(50, 1, 24), (make_int32([0, 8, 9, 47]), ENDS)
    check_kernel(
        pool_sequences,
        target,
        x,
        make_int32([-3, 8, 9, 47]),
        make_int32([6, 8, 44, 60]),
        reference_args=(x, *reference_args),
    )


@helion.kernel
def sum_with_lookahead(x):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        acc = hl.full([t, x.size(2)], 0.0)
        for u in hl.tile(x.size(0)):
            is_unmasked = t.index[:, None] + 1 >= u.index[None, :]
            acc = hl.dot(torch.where(is_unmasked, 1.0, 0.0), x[u, 0, :], acc=acc)
        out[t, 0, :] = acc
    return out


@pytest.mark.slow_on("interpret")
def test_a_tile_with_one_unmasked_corner_is_not_skipped(target):
    check_kernel(sum_with_lookahead, target, make_integer_valued_rows(40, 1, 24))


def test_no_loop_runs_over_an_empty_array(target):
    x, zero_bounds = torch.zeros(0, 1, 24), make_int32([0])
    run = hp.compile(pool_sequences, target, TINY)
    assert "launch" not in run.ir(x, zero_bounds, zero_bounds)
    assert run(x, zero_bounds, zero_bounds).shape == x.shape


@helion.kernel
def gather_rows(x, rows, table, entries):
    out = torch.zeros([rows.size(0), 1, x.size(2)], device=x.device)
    for t in hl.tile(rows.size(0)):
        out[t, 0, :] = x[rows[t], 0, :] + table[entries[0]]
    return out


def test_a_row_outside_its_array_is_zero_and_an_entry_is_clamped(target, disable_host_checks):
    x, table = make_integer_valued_rows(20, 1, 24), make_integer_valued_rows(5)
    rows, padded = make_int32([-1, 0, 18, 19, 20, 21, 7, -20]), torch.cat([x, x[:1] * 0])
    reference_args = padded, make_int32([20, 0, 18, 19, 20, 20, 7, 20]), table, make_int32([4])
    check_kernel(
        gather_rows, target, x, rows, table, make_int32([9]), reference_args=reference_args
    )


@helion.kernel
def sum_paged_rows(x, table, lengths):
    out = torch.full([lengths.size(0), 128], 7.0, device=x.device)
    for b in hl.grid(lengths.size(0)):
        for t in hl.tile(lengths[b]):
            out[b, t] = x[table[b, t.index // 4] * 4 + t.index % 4, 0, :].sum(1) + 1
    return out


def test_out_of_bounds_page_rows_are_zero_and_unwritten_scores_are_kept(
    target, disable_host_checks
):
    x, table, lengths = (
        make_integer_valued_rows(10, 1, 128),
        make_int32([[2, 0], [1, 0]]),
        make_int32([7, 3]),
    )
    reference_args = torch.cat([x, x[:2] * 0]), table, lengths
    check_kernel(
        sum_paged_rows, target, x, table, lengths, reference_args=reference_args, config=None
    )


@helion.kernel
def scatter_rows(cache, new, slots):
    for t in hl.tile(slots.size(0)):
        cache[slots[t], :, :] = new[t, :, :]
    return cache


def test_a_store_outside_its_array_is_dropped(target, disable_host_checks):
    backing_array, new = torch.zeros(14, 1, 128), make_integer_valued_rows(4, 1, 128)
    hp.compile(scatter_rows, target)(backing_array[2:12], new, make_int32([-1, 5, 10, 11]))
    assert torch.equal(
        backing_array, torch.zeros_like(backing_array).index_put([make_int32([7])], new[1:2])
    )


# The kernels below use the direct schedule, because they store in loops that carry values.


@helion.kernel
def store_and_sum_rows(x, begins, ends):
    rows, masked_rows = torch.full_like(x, 7), torch.full_like(x, 7)
    totals = torch.zeros([begins.size(0), x.size(1)], device=x.device)
    for b in hl.grid(begins.size(0)):
        total = hl.full([x.size(1)], 0.0)
        for t in hl.tile(begins[b], ends[b]):
            is_odd = (t.index[:, None] + hl.arange(x.size(1))[None, :]) % 2 == 1
            y = x[t, :] + hl.load(x, [t, slice(None)], extra_mask=is_odd) + 1
            total = total + y.sum(0)
            rows[t, :] = y + y.sum(1)[:, None]
            hl.store(masked_rows, [t, slice(None)], y, extra_mask=is_odd)
        totals[b, :] = total
    return rows, masked_rows, totals


def test_direct_accesses_respect_tile_bounds_and_masks(target):
    check_kernel(store_and_sum_rows, target, make_rows_with_gaps(24), BEGINS, ENDS)


@pytest.mark.slow_on("interpret")
def test_direct_loop_bounds_are_clamped_to_the_array(target, disable_host_checks):
    x, reference_args = make_integer_valued_rows(50, 24), (make_int32([0, 8, 9, 47]), ENDS)
    check_kernel(
        store_and_sum_rows,
        target,
        x,
        make_int32([-3, 8, 9, 47]),
        make_int32([6, 8, 44, 60]),
        reference_args=(x, *reference_args),
    )


@helion.kernel
def gather_and_scatter_rows(x, out, rows, table, entries):
    totals = torch.zeros([1, x.size(1)], device=x.device)
    for b in hl.grid(1):
        total = hl.full([x.size(1)], 0.0) + table[entries[0]] + table[entries[1]]
        for t in hl.tile(rows.size(0)):
            y = x[rows[t], :]
            total = total + y.sum(0)
            out[rows[t], :] = y + 1
        totals[b, :] = total
    return out, totals


def test_direct_out_of_bounds_loads_are_zero_and_stores_are_dropped(target, disable_host_checks):
    x, backing_array = make_integer_valued_rows(10, 24).add_(3), torch.zeros(50, 24)
    rows = make_int32([-1, 5, 10, 11, -17, 25])
    _, totals = hp.compile(gather_and_scatter_rows, target)(
        x, backing_array[20:30], rows, make_int32([1, 2, 3]), make_int32([-1, 3])
    )
    assert torch.equal(
        backing_array, torch.zeros_like(backing_array).index_put([make_int32([25])], x[5:6] + 1)
    )
    assert torch.equal(totals, x[5:6])


@helion.kernel
def scatter_first_rows(x, rows, count):
    out = torch.zeros_like(x)
    for _ in hl.grid(1):
        for t in hl.tile(count[0]):
            out[rows[t], :] = x[t, :] + 1
    return out


def test_the_tail_of_a_tile_scatters_nothing(target):
    x, rows = torch.rand(16, 24), torch.arange(16, dtype=torch.int32).flip(0)
    out = hp.compile(scatter_first_rows, target, TINY)(x, rows, make_int32([3]))
    assert torch.equal(out, torch.zeros_like(x).index_put([rows[:3]], x[:3] + 1))


@helion.kernel
def sum_jagged_tiles(x, begins, ends):
    flat, hidden_size = x.view(-1), hl.specialize(x.size(1))
    out = torch.zeros([begins.size(0), hidden_size], device=x.device)
    for b in hl.tile(begins.size(0)):
        starts, lengths = begins[b], ends[b] - begins[b]
        total = hl.full([b, hidden_size], 0.0)
        for t in hl.jagged_tile(lengths):
            rows = starts[:, None] + t.index[None, :]
            elements = rows[:, :, None] * hidden_size + hl.arange(hidden_size)[None, None, :]
            total = total + (flat[elements] + 1).sum(1)
        out[b, :] = total + b.index[:, None]
    return out


def test_a_jagged_tile_is_masked_at_each_sequence_length(target):
    x = make_rows_with_gaps(24)
    expected = [(x[i:j] + 1).sum(0) + b for b, (i, j) in enumerate(zip(BEGINS, ENDS, strict=True))]
    run = hp.compile(sum_jagged_tiles, target, TINY)
    assert torch.equal(run(x, BEGINS, ENDS), torch.stack(expected))
    assert "float32[t, 24] = gather(flat, [" in run.ir(x, BEGINS, ENDS)  # Loads whole rows.

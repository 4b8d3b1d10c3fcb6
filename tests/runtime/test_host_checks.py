"""Loop bounds and indices that follow from integer arguments on the host are checked."""

import itertools
import random
import re
import tracemalloc

import helion
import helion.language as hl
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import helion_pallas as hp
from helion_pallas.runtime.offsets import OffsetChecks
from tests.conftest import on_every_target

VECTOR, MATRIX = torch.arange(1.0, 7), torch.arange(1.0, 13).view(6, 2)


def build_checks(kernel, *arguments):
    """Return the `OffsetChecks` of `kernel` and its named arguments, without compiling in XLA."""
    compiled = hp.compile(kernel, "xla")
    named_arguments = dict(zip(compiled.parameters, arguments, strict=True))
    executable = compiled.pin_values(named_arguments).build_exact(named_arguments)
    return OffsetChecks(executable.traced_program), named_arguments


def run_checks(kernel, *arguments):
    tensors = [torch.tensor(x) if isinstance(x, list) else x for x in arguments]
    checks, named_arguments = build_checks(kernel, *tensors)
    checks.check_arguments(named_arguments)


def expect_error(message):
    """Return a context that expects a `ValueError` with `message`, where `...` is any text."""
    return pytest.raises(ValueError, match=".*".join(map(re.escape, message.split("..."))))


@helion.kernel
def sum_ranges(x, table, get_ranges):
    begins, ends = get_ranges(table)
    out = x.new_zeros([begins.size(0)])
    for b in hl.grid(out.size(0)):
        total = hl.zeros([], dtype=torch.float32)
        for t in hl.tile(begins[b], ends[b]):
            total = total + x[t].sum(0)
        out[b] = total
    return out


def subtract_from_cumsum(lengths):
    ends = lengths.cumsum(0)
    return ends - lengths, ends


def pad_cumsum(lengths):
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    return offsets[:-1], offsets[1:]


def concatenate_cumsum(lengths):
    offsets = torch.cat([lengths.new_zeros([1]), (lengths.clamp(max=100) * 2).cumsum(0).int()])
    return offsets[:-1], offsets[1:]


def fill_empty_offsets(lengths):
    offsets = lengths.new_empty([lengths.size(0) + 1])
    offsets[:1] = 0
    offsets[1:] = lengths.cumsum(0)
    return offsets[:-1], offsets[1:]


def view_bytes_as_offsets(data):
    return slice_offsets(data.to(torch.uint8).view(torch.int16).int())


def slice_offsets(offsets):
    return offsets[:-1], offsets[1:]


def select_columns(ranges):
    return ranges[:, 0], torch.where(ranges[:, 1] < 0, ranges[:, 0], ranges[:, 1])


def count_flags(flags):
    return pad_cumsum((flags > 0).sum(1))


def round_up_in_floats(lengths):
    return pad_cumsum((lengths.float() / 4).ceil().long())


@pytest.mark.parametrize(
    ("get_ranges", "valid", "invalid", "message"),
    [
        (subtract_from_cumsum, [2, 0, 4], [2, 60, 1], "table[1] = 60 (cumulative sum 62)...6 rows"),
        (subtract_from_cumsum, [2, 0, 4], [4, -2, 1], "must not be negative, but table[1] = -2"),
        (pad_cumsum, [2, 0, 4], [3, 3, 1], "table[2] = 1 (cumulative sum 7)"),
        (pad_cumsum, [2, 0, 4], [4, -2, 1], "must not decrease, but table[1] = -2"),
        (concatenate_cumsum, [1, 2], [1, 3], "table[1] = 3 (cumulative sum 8)"),
        (fill_empty_offsets, [2, 4], [2, 5], "table[1] = 5 (cumulative sum 7)"),
        (view_bytes_as_offsets, [0, 0, 6, 0], [0, 0, 6, 1], "table[2] = 6 (the first byte of 262)"),
        (slice_offsets, [0, 2, 6], [0, 5, 2], "table[2] = 2 follows table[1] = 5"),
        (slice_offsets, [0, 2, 6], [0, 2, 2**32 + 3], "table[2] = 4294967299"),
        (select_columns, [[5, 2], [9, -1]], [[0, 2], [3, 7]], "table[1, 1] = 7"),
        (count_flags, [[1] * 4, [0, 1, 1, 0]], [[1] * 4, [0, 1, 1, 1]], "table[1, 1] = 1 (sum 3)"),
        (round_up_in_floats, [9, 12], [9, 13], "table[1] = 13 (cumulative sum 7)"),
    ],
)
def test_bounds_are_checked_through_host_code(get_ranges, valid, invalid, message):
    run_checks(sum_ranges, VECTOR, valid, get_ranges)
    with expect_error(message):
        run_checks(sum_ranges, VECTOR, invalid, get_ranges)


def test_lengths_are_rejected_exactly_if_they_leave_the_array():
    generator = random.Random(0)
    checks, arguments = build_checks(sum_ranges, VECTOR, torch.tensor([0] * 3), pad_cumsum)
    for _ in range(200):
        lengths = [generator.randint(-1, 4) for _ in range(3)]
        negative = [i for i, length in enumerate(lengths) if length < 0]
        out_of_bounds = [
            i for i, end in enumerate(itertools.accumulate(lengths)) if end > len(VECTOR)
        ]
        arguments["table"] = np.array(lengths)
        if positions := negative or out_of_bounds:
            with expect_error(f"table[{positions[0]}] = {lengths[positions[0]]}"):
                checks.check_arguments(arguments)
        else:
            checks.check_arguments(arguments)


@helion.kernel
def sum_jagged_tiles(x, offsets):
    out = x.new_zeros([offsets.size(0) - 1])
    for tb in hl.tile(out.size(0)):
        starts = offsets[tb]
        lengths = offsets[tb.index + 1] - starts
        total = hl.zeros([tb], dtype=torch.float32)
        for t in hl.jagged_tile(lengths):
            total = total + x[starts[:, None] + t.index[None, :]].sum(1)
        out[tb] = total
    return out


@helion.kernel
def sum_masked_tiles(x, offsets):
    lengths = offsets[1:] - offsets[:-1]
    out = x.new_zeros([lengths.size(0)])
    for tb in hl.tile(out.size(0)):
        total = hl.zeros([tb], dtype=torch.float32)
        for t in hl.tile(lengths[tb].amax()):
            mask = t.index[None, :] < lengths[tb][:, None]
            index = offsets[tb][:, None] + t.index[None, :]
            total = total + hl.load(x, [index], extra_mask=mask).sum(1)
        out[tb] = total
    return out


@helion.kernel
def sum_row_by_row(x, offsets):
    out = x.new_zeros([offsets.size(0) - 1])
    for b in hl.grid(out.size(0)):
        total = hl.zeros([], dtype=torch.float32)
        for i in hl.grid(offsets[b], offsets[b + 1]):
            total = total + x[i]
        out[b] = total
    return out


@helion.kernel
def multiply_rows(x, offsets):
    out = x.new_zeros([offsets.size(0) - 1])
    for b in hl.grid(out.size(0)):
        product = hl.full([], 1.0, dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            product = product * x[t].prod(0)
        out[b] = product
    return out


@pytest.mark.parametrize(
    "kernel", [sum_jagged_tiles, sum_masked_tiles, sum_row_by_row, multiply_rows]
)
def test_offsets_are_checked_in_every_kind_of_loop(kernel):
    run_checks(kernel, VECTOR, [0, 6, 6])
    with expect_error("offsets[2] = 2 follows offsets[1] = 5"):
        run_checks(kernel, VECTOR, [0, 5, 2])
    with expect_error("offsets[2] = 7...6 rows of `x`"):
        run_checks(kernel, VECTOR, [0, 5, 7])
    with expect_error("offsets[0] = -1...6 rows of `x`"):
        run_checks(kernel, VECTOR, [-1, 5, 6])


@helion.kernel
def gather_rows(x, indices):
    out = x.new_zeros([indices.size(0), x.size(1)])
    for b in hl.grid(indices.size(0)):
        out[b, :] = x[indices[b], :]
    return out


@helion.kernel
def scatter_rows(x, indices):
    for b in hl.grid(indices.size(0)):
        x[indices[b], :] = hl.zeros([x.size(1)], dtype=torch.float32)
    return x


@helion.kernel
def add_atomically(x, indices):
    for t in hl.tile(indices.size(0)):
        hl.atomic_add(x, [indices[t], 0], 1.0)
    return x


@helion.kernel
def gather_under_data_mask(x, indices):
    out = x.new_zeros([indices.size(0)])
    for t in hl.tile(indices.size(0)):
        value = x[indices[t], 0]
        out[t] = torch.where(value > 0, value, 0.0)
    return out


@pytest.mark.parametrize("index", [-1, 6, 2**32 + 1])
@pytest.mark.parametrize(
    "kernel", [gather_rows, scatter_rows, add_atomically, gather_under_data_mask]
)
def test_an_index_is_checked(kernel, index):
    run_checks(kernel, MATRIX, [5, 0, 2])
    with expect_error(f"indices[1] = {index} gives index {index}...6 rows of `x`"):
        run_checks(kernel, MATRIX, [5, index, 2])


@on_every_target
def test_nothing_is_written_before_the_checks(target):
    x = MATRIX.clone()
    with expect_error("indices[2] = 9"):
        hp.compile(scatter_rows, target)(x, torch.tensor([1, 2, 9]))
    assert torch.equal(x, MATRIX)


@pytest.mark.parametrize("to_array", [torch.tensor, np.array])
def test_an_offset_beyond_32_bits_is_reported_with_its_value(to_array):
    x = to_array(VECTOR.numpy())
    with expect_error("offsets[1] = 4294967297"):
        hp.compile(sum_jagged_tiles)(x, to_array([0, 2**32 + 1]))


@helion.kernel
def gather_after_base(x, timestamps, base: int):
    out = x.new_zeros([timestamps.size(0)])
    for t in hl.tile(timestamps.size(0)):
        out[t] = x[(timestamps[t] - base) // 1000]
    return out


def test_an_index_may_be_computed_from_int64_values():
    run, base = hp.compile(gather_after_base), 2**40
    assert run(VECTOR, torch.tensor([5999, 0]) + base, base).tolist() == [6, 1]
    with expect_error(f"timestamps[1] = {base + 6000}...gives index 6"):
        run(VECTOR, torch.tensor([5999, 6000]) + base, base)


@helion.kernel
def gather_elements(x, rows, columns, shift: int):
    out = x.new_zeros(rows.size())
    for i, j in hl.tile(rows.size()):
        row = rows[i, j]
        out[i, j] = hl.load(x, [row, columns[i, j] + shift], extra_mask=row != -1)
    return out


def test_index_tensors_are_checked_where_their_mask_is_set():
    rows = [[0, -1], [5, 2]]
    run_checks(gather_elements, MATRIX, rows, [[1, 99], [0, 1]], 0)
    with expect_error("rows[1, 0] = -2...6 rows of `x`"):
        run_checks(gather_elements, MATRIX, [[0, -1], [-2, 2]], [[1, 99], [0, 1]], 0)
    with expect_error("columns[1, 1] = 1, with shift = 1 gives index 2...along axis 1"):
        run_checks(gather_elements, MATRIX, rows, [[0, 99], [0, 1]], 1)


@helion.kernel
def guard_by_storing_branch(x, indices):
    out = x.new_zeros([indices.size(0)])
    for b in hl.grid(indices.size(0)):
        if indices[b] >= 0:
            out[b] = x[indices[b]]
    return out


@helion.kernel
def guard_by_where(x, indices):
    out = x.new_zeros([indices.size(0)])
    for t in hl.tile(indices.size(0)):
        out[t] = torch.where(indices[t] < 0, 0.0, x[indices[t]])
    return out


@helion.kernel
def guard_by_product(x, indices):
    out = x.new_zeros([indices.size(0)])
    for b in hl.grid(indices.size(0)):
        out[b] = x[indices[b]] * (indices[b] >= 0)
    return out


@helion.kernel
def guard_by_store_mask(x, indices):
    out = x.new_zeros([indices.size(0)])
    for t in hl.tile(indices.size(0)):
        hl.store(out, [t], x[indices[t]], extra_mask=indices[t] >= 0)
    return out


@helion.kernel
def guard_by_empty_loop(x, indices):
    out = x.new_zeros([indices.size(0)])
    for b in hl.grid(indices.size(0)):
        total = hl.zeros([], dtype=torch.float32)
        for _ in hl.grid((indices[b] + 1).clamp(max=1)):
            total = total + x[indices[b]]
        out[b] = total
    return out


@helion.kernel
def guard_by_softmax_weight(x, indices):
    out = x.new_zeros([indices.size(0)])
    for t in hl.tile(indices.size(0)):
        weights = torch.exp(torch.where(indices[t] >= 0, hl.zeros([t]), float("-inf")))
        out[t] = weights * x[indices[t]]
    return out


GUARDED_KERNELS = [
    guard_by_storing_branch,
    guard_by_where,
    guard_by_product,
    guard_by_store_mask,
    guard_by_empty_loop,
    guard_by_softmax_weight,
]


@pytest.mark.parametrize("kernel", GUARDED_KERNELS)
def test_a_guarded_index_is_checked_only_where_it_is_used(kernel):
    assert hp.compile(kernel)(VECTOR, torch.tensor([3, -1, 5])).tolist() == [4, 0, 6]
    with expect_error("indices[2] = 6...6 rows of `x`"):
        hp.compile(kernel)(VECTOR, torch.tensor([3, -1, 6]))


@helion.kernel
def guard_by_float(x, indices, weights):
    out = x.new_zeros([indices.size(0)])
    for b in hl.grid(indices.size(0)):
        out[b] = torch.where(weights[b] > 0, x[indices[b]], 0.0)
    return out


def test_a_guard_that_the_host_cannot_evaluate_may_hide_any_index():
    out = hp.compile(guard_by_float)(VECTOR, torch.tensor([3, 99]), torch.tensor([1.0, 0.0]))
    assert out.tolist() == [4, 0]


@helion.kernel
def copy_enabled_sequences(x, lengths, is_enabled):
    ends = lengths.cumsum(0)
    out = torch.zeros_like(x)
    for b in hl.grid(lengths.size(0)):
        begin = ends[b] * 0
        if b > 0:
            begin = ends[b - 1]
        if is_enabled[b]:
            for t in hl.tile(begin, ends[b]):
                out[t] = x[t]
    return out


def test_a_loop_in_a_branch_is_checked_where_the_branch_is_taken():
    run, lengths = hp.compile(copy_enabled_sequences), torch.tensor([2, 3, 2**30])
    assert run(VECTOR, lengths, torch.tensor([True, True, False])).tolist() == [1, 2, 3, 4, 5, 0]
    with expect_error("lengths[2] = 1073741824"):  # Only the condition's table has changed.
        run(VECTOR, lengths, torch.tensor([True, True, True]))


@helion.kernel
def gather_by_hash(x, ids):
    out = x.new_zeros([ids.size(0)])
    for b in hl.grid(ids.size(0)):
        out[b] = x[((ids[b] * 1103515245) >> 30) + 2]
    return out


def test_a_hash_may_overflow_32_bits():
    ids = torch.tensor([1, 77, 123456], dtype=torch.int32)
    expected = VECTOR[((ids * 1103515245) >> 30) + 2]
    assert torch.equal(hp.compile(gather_by_hash)(VECTOR, ids), expected)


@helion.kernel
def sum_pages(cache, table, lengths):
    out = cache.new_zeros([lengths.size(0)])
    for b in hl.grid(out.size(0)):
        total = hl.zeros([], dtype=torch.float32)
        for t in hl.tile(lengths[b]):
            total = total + cache[table[b, t.index // 4096] * 4096 + t.index % 4096].sum(0)
        out[b] = total
    return out


def test_memory_is_linear_in_the_tables_and_not_in_the_rows():
    cache, table = torch.zeros(3 * 4096), torch.ones(300, 256, dtype=torch.int32)
    lengths = torch.full([300], 255 * 4096 + 1, dtype=torch.int32)
    checks, arguments = build_checks(sum_pages, cache, table, lengths)
    tracemalloc.start()
    try:
        checks.check_arguments(arguments)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 32 * table.nbytes
    table[299, 255] = 3
    with expect_error("table[299, 255] = 3 gives index 12288"):
        checks.check_arguments(arguments)

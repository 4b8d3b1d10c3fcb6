"""Masked loads and stores, `hl.arange`, gathers, scatters and pages."""

import helion
import helion.language as hl
import torch

from tests.conformance.case import (
    append_row,
    case,
    get_positions,
    get_spans,
    map_sequence_rows,
    stack_per_sequence,
)
from tests.conformance.inputs import PAGE_SIZE, compute_slots, make_jagged_inputs


@case(
    make_jagged_inputs(16),
    map_sequence_rows(lambda x, _: x + append_row(x, 0).roll(1, 0)[:-1]),
    "extra_mask",
)
@helion.kernel
def add_previous_row(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            has_previous = (t.index > offsets[b])[:, None]
            out[t, :] = x[t, :] + hl.load(x, [t.index - 1, slice(None)], extra_mask=has_previous)
    return out


@case(
    make_jagged_inputs(16),
    map_sequence_rows(lambda x, _: x.where(x > 0, 1), fill_value=1),
    "extra_mask",
    "exact stores",
)
@helion.kernel
def store_positive_elements(x, offsets):
    out = torch.ones_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            rows = x[t, :]
            hl.store(out, [t, slice(None)], rows, extra_mask=rows > 0)
    return out


@case(
    make_jagged_inputs(32, dtype=torch.bfloat16),
    map_sequence_rows(lambda x, _: x.where(get_positions(x) % 3 == 0, 1), fill_value=1),
    "extra_mask",
    "exact stores",
)
@helion.kernel
def store_every_third_row(x, offsets):
    out = torch.ones_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            is_kept = (t.index - offsets[b]) % 3 == 0
            hl.store(out, [t, slice(None)], x[t, :], extra_mask=is_kept[:, None])
    return out


@case(
    make_jagged_inputs(16),
    map_sequence_rows(lambda x, _: x.where(torch.arange(16) <= get_positions(x), 0)),
    "extra_mask",
    "arange",
)
@helion.kernel
def load_a_triangle(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            in_lower_triangle = hl.arange(x.size(1))[None, :] <= (t.index - offsets[b])[:, None]
            out[t, :] = hl.load(x, [t, slice(None)], extra_mask=in_lower_triangle)
    return out


@case(make_jagged_inputs(16), stack_per_sequence(lambda x, _: x[:8].sum(0)), "extra_mask", "arange")
@helion.kernel
def sum_of_first_rows(x, offsets):
    out = x.new_empty([offsets.size(0) - 1, x.size(1)])
    for b in hl.grid(out.size(0)):
        rows = offsets[b] + hl.arange(8)
        in_sequence = (rows < offsets[b + 1])[:, None]
        out[b, :] = hl.load(x, [rows, slice(None)], extra_mask=in_sequence).sum(0)
    return out


@case(
    make_jagged_inputs(16),
    map_sequence_rows(lambda x, _: x + get_positions(x) * torch.arange(2, 34, 2)),
    "arange",
)
@helion.kernel
def arange_with_a_step(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :] = x[t, :] + (t.index - offsets[b])[:, None] * hl.arange(2, 34, 2)[None, :]
    return out


@case(make_jagged_inputs(16), map_sequence_rows(lambda x, _: x.flip(0)), "gathers")
@helion.kernel
def reverse_sequences(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        begin, end = offsets[b], offsets[b + 1]
        for t in hl.tile(begin, end):
            out[t, :] = x[begin + end - 1 - t.index, :]
    return out


@case(
    lambda gen: (gen.make_ids(0, 11), gen.offsets, gen.make_normal(11, 32)),
    stack_per_sequence(lambda ids, _, table: table[ids].sum(0)),
    "gathers",
)
@helion.kernel
def embedding_bags(ids, offsets, table):
    out = table.new_empty([offsets.size(0) - 1, table.size(1)])
    for b in hl.grid(out.size(0)):
        total = hl.zeros([table.size(1)], dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            total = total + table[ids[t], :].sum(0)
        out[b, :] = total
    return out


def _make_table_with_unused_row(gen):
    return append_row(gen.make_normal(4, 32, dtype=torch.bfloat16), gen.pattern.fill_value)


@case(
    lambda gen: (gen.make_ids(-1, 4), gen.offsets, _make_table_with_unused_row(gen)),
    map_sequence_rows(lambda ids, _, table: table[ids].where(ids[:, None] >= 0, 0)),
    "gathers",
    "extra_mask",
    "bfloat16",
)
@helion.kernel
def look_up_unless_negative(ids, offsets, table):
    out = table.new_zeros([ids.size(0), table.size(1)])
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            rows = ids[t]
            out[t, :] = hl.load(table, [rows, slice(None)], extra_mask=(rows >= 0)[:, None])
    return out


@case(
    lambda gen: (gen.make_rows(), gen.offsets, gen.make_ids(0, 11), gen.make_normal(11)),
    stack_per_sequence(lambda x, s, columns, vector: (x * vector[columns[s.rows]]).sum()),
    "gathers",
    "rank 1",
)
@helion.kernel
def sparse_matrix_times_vector(x, offsets, columns, vector):
    out = x.new_empty([offsets.size(0) - 1])
    for b in hl.grid(out.size(0)):
        total = hl.zeros([], dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            total = total + (x[t] * vector[columns[t]]).sum(0)
        out[b] = total
    return out


def _scatter_reference_rows(x, offsets, row_indices):
    out, in_sequence = torch.ones_like(x), slice(offsets[0], offsets[-1])
    out[row_indices[in_sequence]] = x[in_sequence]
    return out


@case(
    lambda gen: (gen.make_rows(16), gen.offsets, gen.make_permutation(gen.tokens)),
    _scatter_reference_rows,
    "scatters",
    "exact stores",
)
@helion.kernel
def scatter_rows(x, offsets, row_indices):
    out = torch.ones_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[row_indices[t], :] = x[t, :]
    return out


def _sum_paged_rows(cache, table, lengths):
    return torch.stack([cache[compute_slots(table[b])[:n]].sum(0) for b, n in enumerate(lengths)])


@case(lambda gen: (*gen.make_paged_cache(16), gen.lengths), _sum_paged_rows, "pages")
@helion.kernel
def paged_sums(cache, table, lengths):
    out = cache.new_empty([lengths.size(0), cache.size(1)])
    for b in hl.grid(out.size(0)):
        total = hl.zeros([cache.size(1)], dtype=torch.float32)
        for t in hl.tile(lengths[b]):
            slots = table[b, t.index // PAGE_SIZE] * PAGE_SIZE + t.index % PAGE_SIZE
            total = total + cache[slots, :].sum(0)
        out[b, :] = total
    return out


@case(
    lambda gen: (*gen.make_paged_cache(16), gen.lengths), _sum_paged_rows, "pages", "scalar loops"
)
@helion.kernel
def page_by_page(cache, table, lengths):
    page_size = cache.size(0) // table.numel()
    pages = cache.view(-1, page_size, cache.size(1))
    out = cache.new_empty([lengths.size(0), cache.size(1)])
    for b in hl.grid(out.size(0)):
        total = hl.zeros([cache.size(1)], dtype=torch.float32)
        for p in hl.grid((lengths[b] + page_size - 1) // page_size):
            is_written = p * page_size + hl.arange(page_size) < lengths[b]
            total = total + torch.where(is_written[:, None], pages[table[b, p], :, :], 0.0).sum(0)
        out[b, :] = total
    return out


def _sum_last_paged_rows(cache, table, lengths):
    return torch.stack(
        [cache[compute_slots(table[b])[:n][-3:]].sum(0) for b, n in enumerate(lengths)]
    )


@case(
    lambda gen: (*gen.make_paged_cache(16), gen.lengths), _sum_last_paged_rows, "pages", "windows"
)
@helion.kernel
def paged_window(cache, table, lengths):
    out = cache.new_empty([lengths.size(0), cache.size(1)])
    for b in hl.grid(out.size(0)):
        total = hl.zeros([cache.size(1)], dtype=torch.float32)
        for t in hl.tile(lengths[b]):
            rows = cache[table[b, t.index // PAGE_SIZE] * PAGE_SIZE + t.index % PAGE_SIZE, :]
            total = total + torch.where((t.index >= lengths[b] - 3)[:, None], rows, 0.0).sum(0)
        out[b, :] = total
    return out


def _append_reference_rows(x, offsets, cache, table):
    for s in get_spans(offsets):
        cache[compute_slots(table[s.b])[2 : 2 + s.end - s.begin]] = x[s.rows]
    return cache


@case(
    lambda gen: (
        gen.make_rows(2, 16),
        gen.offsets,
        gen.make_other_batch().make_paged_cache(2, 16)[0],
        gen.make_page_table(),
    ),
    _append_reference_rows,
    "pages",
    "scatters",
    "updated arguments",
)
@helion.kernel
def append_to_pages(x, offsets, cache, table):
    for b in hl.grid(table.size(0)):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            position = t.index - offsets[b] + 2
            cache[table[b, position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE, :, :] = x[
                t, :, :
            ]
    return cache

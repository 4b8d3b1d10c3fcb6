"""Gathers, scatters and their host code, in small kernels such as a user would write."""

import itertools

import helion
import helion.language as hl
import jax
import pytest
import torch
import torch.nn.functional as F

import helion_pallas as hp
from tests.batches import assert_accurate, make_ragged_rows, mark_slow_case
from tests.serving import (
    assert_identical,
    clear_compiled_kernels,  # noqa: F401
    copy_to_jax,
    copy_to_torch,
    make_int32,
    make_normal,
    poison_unused_rows,
)

# The first and last rows, adjacent rows and a duplicate.
INDICES = make_int32([29, 0, 7, 8, 9, 10, 3, 3, 21, 14, 2])
SLOTS = make_int32([29, 0, 7, 8, 9, 3])


@helion.kernel
def gather_embeddings(x, idx):
    out = x.new_empty([idx.size(0), x.size(1), x.size(2)])
    for h in hl.grid(x.size(1)):
        for t in hl.tile(idx.size(0)):
            out[t, h, :] = x[idx[t], h, :]
    return out


@pytest.mark.parametrize(
    "config", [mark_slow_case(None), hp.Config(block_sizes=(8, 8), lanes=2)], ids=str
)
def test_an_embedding_is_gathered(config, target):
    x = poison_unused_rows(make_normal(30, 3, 48, seed=0), INDICES)
    assert torch.equal(hp.compile(gather_embeddings, target, config)(x, INDICES), x[INDICES])


@pytest.mark.parametrize("index", [-1, 30])
def test_a_gathered_index_is_checked(index, target):
    idx = INDICES.clone()
    idx[4] = index
    with pytest.raises(ValueError, match=rf"idx\[4\] = {index} .* 30 rows of `x`"):
        hp.compile(gather_embeddings, target)(torch.zeros(30, 3, 48), idx)


@helion.kernel
def embed_with_padding(x, idx, padding: int):
    out = x.new_empty([idx.size(0), 1, x.size(1)])
    for t in hl.tile(idx.size(0)):
        rows = idx[t]
        is_valid = (rows >= 0) & (rows != padding)
        out[t, 0, :] = hl.load(x, [rows, slice(None)], extra_mask=is_valid[:, None]) + 1
    return out


def test_masked_rows_load_as_zero(target):
    idx = make_int32([4, -1, 7, 29, 7, -100, 0])
    x = poison_unused_rows(make_normal(30, 128, seed=0), [4, 29, 0])
    expected = torch.ones(7, 128)
    expected[[0, 3, 6]] += x[[4, 29, 0]]
    assert torch.equal(hp.compile(embed_with_padding, target)(x, idx, 7)[:, 0], expected)


@helion.kernel
def scatter_rows(cache, new, slots):
    for t in hl.tile(slots.size(0)):
        cache[slots[t], :, :] = new[t, :, :]
    return cache


@helion.kernel
def scatter_into_a_clone(cache, new, slots):
    out = cache.clone()
    for t in hl.tile(slots.size(0)):
        out[slots[t], :, :] = new[t, :, :]
    return out


def make_cache_and_rows():
    return make_normal(30, 2, 128, seed=0), make_normal(6, 2, 128, seed=1)


def test_a_scatter_changes_a_torch_argument_in_place(target):
    cache, new = make_cache_and_rows()
    expected = cache.index_put([SLOTS], new)
    assert hp.compile(scatter_rows, target)(cache, new, SLOTS) is cache
    assert torch.equal(cache, expected)


def test_a_scatter_into_a_clone_does_not_modify_the_argument(target):
    cache, new = make_cache_and_rows()
    out = hp.compile(scatter_into_a_clone, target)(cache, new, SLOTS)
    assert torch.equal(cache, make_cache_and_rows()[0])
    assert torch.equal(out, cache.index_put([SLOTS], new))


@pytest.mark.jax
def test_a_traced_scatter_drops_rows_that_have_no_slot(target):
    (cache, new), slots = make_cache_and_rows(), make_int32([-1, 5, 30, 2**31 - 1, 6, -(2**31)])
    out = jax.jit(hp.compile(scatter_rows, target))(*copy_to_jax((cache, new, slots)))
    assert torch.equal(copy_to_torch(out), cache.index_put([make_int32([5, 6])], new[[1, 4]]))


def test_an_invalid_slot_is_reported_before_any_is_written(target):
    cache, new = make_cache_and_rows()
    with pytest.raises(ValueError, match=r"slots\[5\] = 30 .* 30 rows of `cache`"):
        hp.compile(scatter_rows, target)(cache, new, make_int32([1, 2, 3, 4, 5, 30]))
    assert torch.equal(cache, make_cache_and_rows()[0])


def test_an_updated_tensor_may_be_strided(target):
    cache, new = make_cache_and_rows()
    strided = cache.transpose(0, 1).contiguous().transpose(0, 1)
    assert hp.compile(scatter_rows, target)(strided, new, SLOTS) is strided
    assert torch.equal(strided, cache.index_put([SLOTS], new))


@helion.kernel
def scatter_ranges(cache, new, slots, begins, ends):
    for b in hl.grid(begins.size(0)):
        for t in hl.tile(begins[b], ends[b]):
            cache[slots[b, t], :, :] = new[t, :, :]
    return cache


def test_sequences_must_not_copy_the_same_row(target):
    (cache, new), slots = make_cache_and_rows(), torch.stack([SLOTS, 29 - SLOTS // 2])
    with pytest.raises(ValueError, match="two sequences copy row 2 to `cache`"):
        hp.compile(scatter_ranges, target)(
            cache, new, slots, make_int32([0, 2]), make_int32([3, 6])
        )
    assert torch.equal(cache, make_cache_and_rows()[0])


@helion.kernel
def two_pass_softmax(q, k, v, q_offsets, kv_offsets):
    out = torch.zeros_like(q)
    for b, h in hl.grid([q_offsets.size(0) - 1, q.size(1)]):
        for tq in hl.tile(q_offsets[b], q_offsets[b + 1]):
            row_max = hl.full([tq], float("-inf"), dtype=torch.float32)
            for first in hl.tile(kv_offsets[b], kv_offsets[b + 1]):
                row_max = torch.maximum(row_max, (q[tq, h, :] @ k[first, h, :].T).amax(1))
            row_sum = hl.zeros([tq], dtype=torch.float32)
            acc = hl.zeros([tq, q.size(2)], dtype=torch.float32)
            for second in hl.tile(kv_offsets[b], kv_offsets[b + 1]):
                p = torch.exp(q[tq, h, :] @ k[second, h, :].T - row_max[:, None])
                row_sum, acc = row_sum + p.sum(1), acc + p @ v[second, h, :]
            out[tq, h, :] = acc / row_sum[:, None]
    return out


def test_a_second_inner_loop_uses_the_result_of_the_first(target):
    q, q_offsets = make_ragged_rows((3, 0, 20), 2, 48, pad_before=1, pad_after=2)
    (k, kv_offsets), (v, _) = (
        make_ragged_rows((37, 4, 5), 2, 48, seed=i, pad_after=2) for i in (1, 2)
    )
    # Scores near -120: if padding raised the running maximum to 0, every weight would underflow.
    q[..., 0], k[..., 0] = -16, 7.5
    exact = torch.zeros_like(q, dtype=torch.float64)
    for rows, keys in zip(*map(itertools.pairwise, (q_offsets, kv_offsets)), strict=True):
        parts = q[slice(*rows)], k[slice(*keys)], v[slice(*keys)]
        by_head = (x.double().transpose(0, 1) for x in parts)
        exact[slice(*rows)] = F.scaled_dot_product_attention(*by_head, scale=1).transpose(0, 1)
    run = hp.compile(two_pass_softmax, target, hp.Config(block_sizes=(16, 16)))
    assert_accurate(run(q, k, v, q_offsets, kv_offsets), exact, q)


def stack_and_pad(x, y):
    pairs = torch.stack([x, y], 1)
    return F.pad(torch.cat([pairs, pairs[:2]]), (3, 5, 0, 1), value=2.0)


@helion.kernel
def concatenate_on_the_host(x, y):
    rows = stack_and_pad(x, y)
    out = torch.empty_like(rows)
    for t in hl.tile(rows.size(0)):
        out[t, :, :] = rows[t, :, :] * 2
    return torch.cat([out, rows], -1)


def test_host_code_can_stack_join_and_pad(target):
    x, y = make_normal(2, 5, 40, seed=0)
    expected = torch.cat([stack_and_pad(x, y) * 2, stack_and_pad(x, y)], -1)
    assert torch.equal(hp.compile(concatenate_on_the_host, target)(x, y), expected)


@helion.kernel
def embed_from_bytes(packed, idx):
    x = packed[:, 8:].view(torch.float32)
    out = x.new_empty([idx.size(0), 1, x.size(1)])
    for t in hl.tile(idx.size(0)):
        out[t, 0, :] = x[idx[t], :]
    return out


def test_bytes_are_viewed_as_float32(target):
    x = make_normal(30, 34, seed=0)
    x[3, 2:5] = torch.tensor([torch.inf, torch.nan, torch.finfo(torch.float32).max])
    out = hp.compile(embed_from_bytes, target)(x.view(torch.uint8), INDICES)
    assert_identical(out[:, 0], x[INDICES, 2:])


def test_part_of_each_row_is_computed_into_a_cache_that_is_not_returned(target):
    @helion.kernel
    def kernel(cache, new, slots):
        for t in hl.tile(slots.size(0)):
            cache[slots[t], 0, :] = new[t, 0, :] * 2
        return new

    cache, new = make_cache_and_rows()
    expected, slots = cache.clone(), torch.arange(len(new)).flip(0) + 1
    expected[slots, 0] = new[:, 0] * 2
    assert torch.equal(hp.compile(kernel, target)(cache, new, slots), new)
    assert torch.equal(cache, expected)

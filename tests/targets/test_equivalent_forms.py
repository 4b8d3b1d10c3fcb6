"""Equivalent forms of an attention kernel cost the same: bound or mask, and any head loop."""

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import helion_pallas as hp

WINDOW = 300
# For each mask: its function of the distance from key to query, and the key range that it implies.
FORMS = {
    "window": (
        lambda distance: (distance >= 0) & (distance <= WINDOW),
        lambda begin, end, q_begin, q_end: (torch.clamp(begin, min=q_begin - WINDOW), q_end),
    ),
    "causal": (lambda distance: distance >= 0, lambda begin, end, q_begin, q_end: (begin, q_end)),
    "anticausal": (
        lambda distance: distance <= 0,
        lambda begin, end, q_begin, q_end: (q_begin, end),
    ),
}


def get_sequence_bounds(begin, end, q_begin, q_end):
    return begin, end


@helion.kernel
def masked_products(q, k, v, offsets, make_mask, get_bounds):
    out = torch.zeros_like(v)
    for b, h in hl.grid([offsets.size(0) - 1, q.size(1)]):
        begin, end = offsets[b], offsets[b + 1]
        for tq in hl.tile(begin, end):
            acc = hl.zeros([tq, v.size(2)])
            kv_begin, kv_end = get_bounds(begin, end, tq.begin, tq.end)
            for tk in hl.tile(kv_begin, kv_end):
                mask = make_mask(tq.index[:, None] - tk.index[None, :])
                s = hl.dot(q[tq, h, :], k[tk, h, :].T, out_dtype=torch.float32)
                acc = hl.dot(torch.where(mask, s, 0.0).to(v.dtype), v[tk, h, :], acc=acc)
            out[tq, h, :] = acc.to(out.dtype)
    return out


@pytest.mark.parametrize("mask_kind", FORMS)
@pytest.mark.one_case
def test_a_bound_has_the_counts_of_its_mask(mask_kind):
    x = jax.ShapeDtypeStruct((3000, 8, 128), jnp.bfloat16)
    offsets = np.array([0, 2200, 3000], np.int32)
    run = hp.compile(masked_products, "tpu:v6e")
    make_mask, get_bounds = FORMS[mask_kind]
    expected = hp.count(run, x, x, x, offsets, make_mask, get_sequence_bounds)
    assert hp.count(run, x, x, x, offsets, make_mask, get_bounds) == expected


@pytest.mark.parametrize("mask_kind", FORMS)
@pytest.mark.one_case
@pytest.mark.slow_on("interpret")
def test_a_bound_gives_the_result_of_its_mask(mask_kind, target):
    offsets = torch.tensor([0, 400, 400, 430])
    q, k, v = torch.randn(3, 430, 1, 128, generator=torch.Generator().manual_seed(0)) / 8
    sequence = torch.repeat_interleave(offsets.diff())
    distance = torch.arange(430)[:, None] - torch.arange(430)
    make_mask, get_bounds = FORMS[mask_kind]
    mask = make_mask(distance) & (sequence[:, None] == sequence)
    expected = torch.where(mask, q[:, 0] @ k[:, 0].T, 0) @ v[:, 0]
    run = hp.compile(masked_products, target, hp.Config(block_sizes=(64, 64)))
    torch.testing.assert_close(run(q, k, v, offsets, make_mask, get_bounds)[:, 0], expected)


def update_softmax(state, s, v, mask):
    """Return the online softmax `state` after scores `s`, with or without a leading head axis."""
    row_max, row_sum, acc = state
    s = torch.where(mask, s, float("-inf"))
    new_max = torch.maximum(row_max, s.amax(-1))
    p, alpha = torch.exp(s - new_max.unsqueeze(-1)), torch.exp(row_max - new_max)
    acc = hl.dot(p.to(v.dtype), v, acc=acc * alpha.unsqueeze(-1))
    return new_max, row_sum * alpha + p.sum(-1), acc


@helion.kernel
def heads_outside_sequences(q, k, v, offsets, get_bounds):
    out = torch.zeros_like(v)
    for h in hl.grid(q.size(1)):
        for b in hl.grid(offsets.size(0) - 1):
            begin, end = offsets[b], offsets[b + 1]
            for tq in hl.tile(begin, end):
                m, total, acc = hl.full([tq], -1e30), hl.zeros([tq]), hl.zeros([tq, v.size(2)])
                kv_begin, kv_end = get_bounds(begin, end, tq.begin, tq.end)
                for tk in hl.tile(kv_begin, kv_end):
                    s = hl.dot(q[tq, h, :], k[tk, h, :].T, out_dtype=torch.float32)
                    mask = tq.index[:, None] >= tk.index[None, :]
                    m, total, acc = update_softmax((m, total, acc), s, v[tk, h, :], mask)
                out[tq, h, :] = (acc / total[:, None]).to(out.dtype)
    return out


@helion.kernel
def heads_inside_queries(q, k, v, offsets, get_bounds):
    out = torch.zeros_like(v)
    for b in hl.grid(offsets.size(0) - 1):
        begin, end = offsets[b], offsets[b + 1]
        for tq in hl.tile(begin, end):
            for h in hl.grid(q.size(1)):
                m, total, acc = hl.full([tq], -1e30), hl.zeros([tq]), hl.zeros([tq, v.size(2)])
                kv_begin, kv_end = get_bounds(begin, end, tq.begin, tq.end)
                for tk in hl.tile(kv_begin, kv_end):
                    s = hl.dot(q[tq, h, :], k[tk, h, :].T, out_dtype=torch.float32)
                    mask = tq.index[:, None] >= tk.index[None, :]
                    m, total, acc = update_softmax((m, total, acc), s, v[tk, h, :], mask)
                out[tq, h, :] = (acc / total[:, None]).to(out.dtype)
    return out


@helion.kernel
def all_heads_at_once(q, k, v, offsets, get_bounds):
    heads, out = q.size(1), torch.zeros_like(v)
    for b in hl.grid(offsets.size(0) - 1):
        begin, end = offsets[b], offsets[b + 1]
        for tq in hl.tile(begin, end):
            m, total = hl.full([heads, tq], -1e30), hl.zeros([heads, tq])
            acc = hl.zeros([heads, tq, v.size(2)])
            q_tile = q[tq, :, :].transpose(0, 1)
            kv_begin, kv_end = get_bounds(begin, end, tq.begin, tq.end)
            for tk in hl.tile(kv_begin, kv_end):
                s = hl.dot(q_tile, k[tk, :, :].permute(1, 2, 0), out_dtype=torch.float32)
                mask = tq.index[None, :, None] >= tk.index[None, None, :]
                v_tile = v[tk, :, :].transpose(0, 1)
                m, total, acc = update_softmax((m, total, acc), s, v_tile, mask)
            out[tq, :, :] = (acc / total[:, :, None]).transpose(0, 1).to(out.dtype)
    return out


@helion.kernel
def tiled_heads(q, k, v, offsets, get_bounds):
    out = torch.zeros_like(v)
    for b in hl.grid(offsets.size(0) - 1):
        begin, end = offsets[b], offsets[b + 1]
        for th in hl.tile(q.size(1)):
            for tq in hl.tile(begin, end):
                m, total = hl.full([th, tq], -1e30), hl.zeros([th, tq])
                acc = hl.zeros([th, tq, v.size(2)])
                q_tile = q[tq, th, :].transpose(0, 1)
                kv_begin, kv_end = get_bounds(begin, end, tq.begin, tq.end)
                for tk in hl.tile(kv_begin, kv_end):
                    s = hl.dot(q_tile, k[tk, th, :].permute(1, 2, 0), out_dtype=torch.float32)
                    mask = tq.index[None, :, None] >= tk.index[None, None, :]
                    v_tile = v[tk, th, :].transpose(0, 1)
                    m, total, acc = update_softmax((m, total, acc), s, v_tile, mask)
                out[tq, th, :] = (acc / total[:, :, None]).transpose(0, 1).to(out.dtype)
    return out


@pytest.mark.parametrize(
    "kernel", [all_heads_at_once, heads_inside_queries, tiled_heads], ids=lambda x: x.fn.__name__
)
@pytest.mark.parametrize(
    "get_bounds", [FORMS["causal"][1], get_sequence_bounds], ids=["bound", "mask"]
)
@pytest.mark.parametrize("chip", ["v6e", "7x"])
@pytest.mark.one_case
def test_each_form_of_the_head_loop_has_the_same_modelled_time(kernel, get_bounds, chip):
    x = jax.ShapeDtypeStruct((9000, 8, 128), jnp.bfloat16)
    arguments = x, x, x, np.array([0, 5300, 9000], np.int32)
    baseline = hp.compile(heads_outside_sequences, f"tpu:{chip}")
    expected = hp.estimate(baseline, *arguments, get_sequence_bounds, chip=chip)
    actual = hp.estimate(hp.compile(kernel, f"tpu:{chip}"), *arguments, get_bounds, chip=chip)
    assert 1 / 1.15 <= actual.seconds / expected.seconds <= 1.15


@pytest.mark.slow_on("interpret")
def test_a_tile_of_heads_gives_causal_attention(target):
    q, k, v = torch.randn(3, 40, 3, 16, generator=torch.Generator().manual_seed(0))
    operands = (x.transpose(0, 1) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=True, scale=1)
    actual = hp.compile(tiled_heads, target)(q, k, v, torch.tensor([0, 40]), get_sequence_bounds)
    torch.testing.assert_close(actual, expected.transpose(0, 1))

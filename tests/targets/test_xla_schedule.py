"""The `xla` target's per-loop mechanisms, on kernels that are not an attention nest."""

import itertools
import math

import helion
import helion.language as hl
import pytest
import torch

import helion_pallas as hp
from helion_pallas.analysis.index_bounds import compute_bounds, is_in_bounds
from helion_pallas.examples import varlen_attention as varlen
from helion_pallas.examples.grouped_matmul import gmm_kernel
from helion_pallas.ir.build import apply
from helion_pallas.ir.nodes import TileIndex
from tests.batches import make_ragged_rows
from tests.targets.test_xla import SMALL, run_on_xla
from tests.transforms.builders import BEGIN, END, HEAD, Q_TILE, build_loop

OFFSETS = torch.tensor([2, 39, 39, 44], dtype=torch.int32)


@helion.kernel
def scan_each_head(x, weights, scales, offsets):
    out, totals = torch.zeros_like(x), x.new_zeros([offsets.size(0) - 1, x.size(1)])
    for b, h in hl.grid([offsets.size(0) - 1, x.size(1)]):
        total = hl.zeros([], dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            rows = hl.dot(x[t, h, :], weights[:, :]) * scales[h // 2]
            out[t, h, :] = rows + (torch.cumsum(rows.sum(1), 0) + total)[:, None]
            total = total + rows.sum(1).sum(0)
        totals[b, h] = total
    return out, totals


def test_a_scan_runs_all_its_heads_at_once():
    torch.manual_seed(0)
    arguments = x, weights, scales, _ = (*map(torch.randn, [(45, 4, 8), (8, 8), 2]), OFFSETS)
    out, totals = torch.zeros_like(x), torch.zeros(3, 4)
    for b, (begin, end) in enumerate(itertools.pairwise(OFFSETS.tolist())):
        rows = x[begin:end] @ weights * scales.repeat_interleave(2)[:, None]
        out[begin:end], totals[b] = rows + rows.sum(2, True).cumsum(0), rows.sum((0, 2))
    actual = run_on_xla(scan_each_head, *arguments, config=SMALL)
    torch.testing.assert_close(actual, (out, totals), atol=1e-4, rtol=1e-5)
    assert "((4, 4),), h_body" in hp.compile(scan_each_head, "xla", SMALL).source(*arguments)


@helion.kernel
def accumulate_over_heads(x):
    out = x.clone()
    for t in hl.tile(x.size(0)):
        for h in hl.grid(1, x.size(1)):
            out[t, h] = out[t, h] + out[t, h - 1]
    return out


def test_dependent_iterations_are_not_vectorized():
    x = torch.arange(35.0).view(7, 5)
    assert torch.equal(run_on_xla(accumulate_over_heads, x), x.cumsum(1))


@helion.kernel
def accumulate_causal_rows(x, values):
    out = torch.zeros_like(values)
    for _ in hl.grid(1):
        for tk in hl.tile(x.size(0)):
            for tq in hl.tile(x.size(0)):
                p = torch.where(tq.index[:, None] >= tk.index[None, :], x[tq, tk], 0.0)
                out[tq, :] = out[tq, :] + hl.dot(p, values[tk, :])
    return out


def test_a_loop_that_stores_skips_its_empty_blocks():
    """A zero weight on a NaN value makes NaN, in any block that runs."""
    x, values = torch.randn(40, 40), torch.randn(40, 8)
    expected = x.tril()[:32] @ values
    values[32:] = torch.nan
    out = run_on_xla(accumulate_causal_rows, x, values, config=SMALL)
    torch.testing.assert_close(out[:32], expected)


def test_a_decode_without_pages_packs_its_query_heads():
    q, q_offsets = make_ragged_rows([1, 0, 3, 1], 6, 16, pad_before=1)
    k, kv_offsets = make_ragged_rows([20, 9, 5, 33], 2, 16, seed=1)
    arguments = q, k, k, q_offsets, kv_offsets, None, None, 0.25, None, 0, 0.0
    out, _ = run_on_xla(varlen.varlen_forward, *arguments)
    torch.testing.assert_close(out, varlen.reference(*arguments[:5], causal=True))
    assert "group=3" in hp.compile(varlen.varlen_forward, "xla").source(*arguments)


def test_default_tile_sizes_cover_each_row_and_column_once():
    offsets = torch.tensor([1, 1 + 256 + 128 + 3, 400, 400, 465], dtype=torch.int32)
    x, weights = torch.randint(4, (470, 16)).float(), torch.randint(4, (4, 16, 300)).float()
    expected = torch.zeros(470, 300)
    for matrix, (begin, end) in zip(weights, itertools.pairwise(offsets.tolist()), strict=True):
        expected[begin:end] = x[begin:end] @ matrix
    assert torch.equal(run_on_xla(gmm_kernel, x, weights, offsets), expected)
    source = hp.compile(gmm_kernel, "xla").source(x, weights, offsets)
    assert "((256, 256), (44, 44))" in source
    assert "check_axes=" not in source.partition("# The rest is the same")[0]


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (HEAD, (0, 3)),
        (apply("subtract", 3, apply("multiply", HEAD, 2)), (-3, 3)),
        (apply("floor_divide", apply("add", TileIndex(Q_TILE), BEGIN), 16), (0, 3)),
        (apply("minimum", apply("maximum", END, 0), 9), (0, 9)),
        (apply("maximum", END, 0), (0, math.inf)),
        (apply("minimum", apply("multiply", HEAD, 2**30), 9), (-math.inf, 9)),
    ],
    ids=["grid", "reversed", "page", "clamped", "unbounded", "wrapped"],
)
def test_index_bounds_follow_from_loop_bounds(index, expected):
    end = apply("minimum", END, apply("subtract", 64, BEGIN))
    loops = {
        Q_TILE: build_loop(Q_TILE, apply("negative", BEGIN), end),
        HEAD: build_loop(HEAD, 0, 4),
    }
    assert compute_bounds(index, loops) == expected
    assert is_in_bounds(index, 9, loops) == (expected == (0, 3))

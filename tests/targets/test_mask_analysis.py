"""Skipping masked blocks reduces FLOPs and bytes, and never changes a result."""

import functools
import operator
import random

import helion
import helion.language as hl
import jax
import numpy as np
import pytest
import torch
from jax.experimental.pallas.ops.tpu.splash_attention import CausalMask, LocalMask

import helion_pallas as hp
from benchmarks.inputs.length_mixes import make_length_mixes
from benchmarks.mask_counts import CASES, count_case
from helion_pallas import pipelines
from helion_pallas.examples import online_softmax as softmax
from helion_pallas.examples.blocked_attention import flash_attention_block_masked
from helion_pallas.examples.harness import make_offsets
from helion_pallas.examples.varlen_attention import flash_attn_varlen_func
from helion_pallas.transforms.analyze_masks import analyze_masks
from tests.batches import make_ragged_rows

CONFIG = hp.Config(block_sizes=(8, 8), fetch_sizes=(16, 16), resident_rows=32)


@helion.kernel
def masked_attention(x, y, x_offsets, y_offsets, mask, compute_weights):
    """Return a weighted sum and an online softmax, both under `mask(i, j, causal_offset)`."""
    sums, means = torch.zeros_like(x), torch.zeros_like(x)
    for b in hl.grid(x_offsets.size(0) - 1):
        scale = softmax.get_logit_scale(1.0, None)
        causal_offset = (y_offsets[b + 1] - y_offsets[b]) - (x_offsets[b + 1] - x_offsets[b])
        for tq in hl.tile(x_offsets[b], x_offsets[b + 1]):
            linear_acc, acc = hl.zeros([tq, x.size(2)]), hl.zeros([tq, x.size(2)])
            row_max, row_sum = hl.full([tq], softmax.FLOAT32_MIN), hl.zeros([tq])
            for tk in hl.tile(y_offsets[b], y_offsets[b + 1]):
                i, j = (tq.index - x_offsets[b])[:, None], (tk.index - y_offsets[b])[None, :]
                is_unmasked = mask(i, j, causal_offset)
                s = hl.dot(x[tq, 0, :], y[tk, 0, :].T)
                linear_acc = hl.dot(compute_weights(is_unmasked, s), y[tk, 0, :], acc=linear_acc)
                s = torch.where(is_unmasked, s, float("-inf"))
                row_max, row_sum, acc = softmax.update_softmax(
                    row_max, row_sum, acc, s, y[tk, 0, :], scale
                )
            sums[tq, 0, :] = linear_acc
            means[tq, 0, :] = softmax.normalize_output(row_max, row_sum, acc, scale)[0]
    return sums, means


def select_or_zero(is_unmasked, s):
    return torch.where(is_unmasked, s, 0.0)


def make_random_mask(rng, depth=2):
    """Return a mask function: comparisons of random index arithmetic, combined with &, | and ~."""
    if depth and rng.random() < 0.75:
        a, b = make_random_mask(rng, depth - 1), make_random_mask(rng, depth - 1)
        combine = rng.choice([operator.and_, operator.and_, operator.or_, lambda a, b: a & ~b])
        return lambda *indices: combine(a(*indices), b(*indices))
    n, k = rng.randrange(-20, 30), rng.randrange(2, 9)
    distance = rng.choice(
        [
            lambda i, j, causal_offset: i + causal_offset - j,
            lambda i, j, causal_offset: (i - j).abs(),
            lambda i, j, causal_offset: i * -2 + j,
            lambda i, j, causal_offset: (i // k - j // k) * k,
            lambda i, j, causal_offset: i.clamp(k, 30) - torch.minimum(j, causal_offset + 25),
            lambda i, j, causal_offset: torch.where(i < 3 * k, -i, i) - j,
            lambda i, j, causal_offset: (i - 20) * (j - 25),
            lambda i, j, causal_offset: (i - j) % (5 * k),
        ]
    )
    compare = rng.choice(
        [operator.le, operator.lt, operator.ge, operator.gt] * 2 + [operator.eq, operator.ne]
    )
    return lambda *indices: compare(distance(*indices), n)


def make_batch():
    """Return inputs that are small integers, so that the linear sums are exact in any order."""
    x, x_offsets = make_ragged_rows([5, 44, 0, 3, 20], 1, 8)
    y, y_offsets = make_ragged_rows([7, 60, 4, 2, 9], 1, 8, seed=1)
    return (x * 2).round(), (y * 2).round(), x_offsets, y_offsets


def run_without_mask_analysis(monkeypatch, *arguments):
    with monkeypatch.context() as patch:
        patch.setattr(pipelines, "PASSES", [p for p in pipelines.PASSES if p is not analyze_masks])
        run = hp.compile(helion.kernel(masked_attention.fn), "xla", CONFIG)
        assert "skip unless" not in run.ir(*arguments)
        return run(*arguments)


@pytest.mark.parametrize(
    ("target", "seed"),
    [
        *(("xla", n) for n in range(12)),
        *(("interpret", n) for n in range(20, 23)),
        *(pytest.param("triton", n, marks=pytest.mark.triton) for n in range(30, 33)),
    ],
    indirect=["target"],
)
@pytest.mark.one_case
@pytest.mark.ci_only
def test_random_masks_give_the_same_results(target, seed, monkeypatch):
    arguments = (*make_batch(), make_random_mask(random.Random(seed)), select_or_zero)
    sums, means = hp.compile(masked_attention, target, CONFIG)(*arguments)
    expected_sums, expected_means = run_without_mask_analysis(monkeypatch, *arguments)
    assert torch.equal(sums, expected_sums)
    torch.testing.assert_close(means, expected_means)


@pytest.mark.parametrize(
    ("compute_weights", "expect_skipping"),
    [
        (select_or_zero, True),
        (lambda is_unmasked, s: s * is_unmasked, True),
        (lambda is_unmasked, s: torch.where(is_unmasked, s, 1.0), False),
        (lambda is_unmasked, s: torch.where(is_unmasked, s, 0.0) + 1, False),
        (lambda is_unmasked, s: torch.where(is_unmasked, s, 0.0).exp(), False),
        (lambda is_unmasked, s: torch.where(is_unmasked, 0.0, s), False),
        (lambda is_unmasked, s: s, False),
    ],
)
def test_a_tile_is_skipped_only_if_every_loop_carried_value_is_unchanged(
    compute_weights, expect_skipping
):
    text = hp.compile(masked_attention).ir(
        *make_batch(), lambda i, j, causal_offset: i >= j, compute_weights
    )
    assert ("skip unless" in text) == expect_skipping


def test_full_tiles_run_without_their_mask():
    source = hp.compile(masked_attention, "tpu:v6e").source(
        *make_batch(), lambda i, j, causal_offset: i >= j, select_or_zero
    )
    partial, full = (
        source.split(f"def {name}(")[1].split("\n    def ")[0]
        for name in ("run_partial_tile", "run_full_tile")
    )
    assert "jnp.where(" in partial
    assert "jnp.where(" not in full
    assert ".make_positions(" not in full


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("case", "max_ratio"),
    [
        ("varlen, causal", 1.2),
        ("varlen, window 1,024", 1.5),
        ("HSTU, 20 targets", 1.2),
        ("HSTU, window 1,024", 1.5),
        ("GDPA, window ±512", 1.5),
    ],
)
@pytest.mark.one_case
def test_issued_flops_stay_near_the_useful_ones(case, max_ratio, direction):
    flops, _ = count_case(CASES[case], make_length_mixes()["1,500 to 4,500"][0], direction)
    assert 1 <= flops <= max_ratio


def test_blocks_outside_a_window_are_not_fetched():
    """Each key is read once, although the keys do not fit in VMEM together."""
    x, offsets = (
        jax.ShapeDtypeStruct((200_000, 8, 128), "bfloat16"),
        make_offsets([200_000]).numpy(),
    )
    options = {"causal": True, "window_size": (3000, 0), "target": "tpu:v6e"}
    counts = hp.count(
        functools.partial(flash_attn_varlen_func, **options), x, x, x, offsets, offsets
    )
    assert counts.read_bytes - counts.table_bytes == 3 * x.size * 2


def count_blocked_flops(mask):
    x = jax.ShapeDtypeStruct((1, 1, 2048, 128), "bfloat16")
    run = functools.partial(flash_attention_block_masked, target="tpu:v6e")
    counts = hp.count(lambda *qkv: run(*qkv, None, 512, 512, mask), x, x, x)
    return counts.issued_flops / (4 * 128), counts.table_bytes


@pytest.mark.slow
def test_a_causal_mask_builds_no_table_and_any_other_skips_its_empty_blocks():
    triangle = sum(256 * 256 * n for n in range(1, 9))
    assert count_blocked_flops(CausalMask((2048, 2048))) == (triangle, 0)
    assert count_blocked_flops(np.tri(2048, dtype=bool))[0] == triangle
    assert count_blocked_flops(LocalMask((2048, 2048), (128, 0), 0))[0] == 256 * (256 + 7 * 384)

"""The serving kernels on Triton, and split-KV for long contexts."""

import helion
import helion.language as hl
import numpy as np
import pytest
import torch

import helion_pallas as hp
from benchmarks.gpu.problems import build_paged_attention
from benchmarks.inputs.serving_mixes import Mix
from tests.examples import test_extend_attention as extend
from tests.examples import test_mla_decode as mla
from tests.examples import test_mqa_logits as logits
from tests.examples import test_ragged_paged_attention as paged
from tests.serving import FP8, make_int32, make_normal, make_permutation, make_serving_step
from tests.targets.test_triton_grid import count_programs

pytestmark = [
    pytest.mark.triton,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.usefixtures("move_inputs_to_cuda"),
]


@pytest.mark.parametrize(
    ("check_example", "make_arguments"),
    [
        (paged.check_attention, make_serving_step),
        (extend.check_attention, extend.make_batch),
        (mla.check_decode, mla.make_dense_arguments),
        (mla.check_decode, lambda: mla.make_sparse_arguments(token=(1, 656))),
        (logits.check_logits, lambda: logits.make_batch(dtype=FP8)),
    ],
    ids=["paged attention", "extend", "dense MLA", "sparse fp8 MLA", "fp8 logits"],
)
def test_examples_match_their_references(check_example, make_arguments):
    check_example(make_arguments(), "triton")


@helion.kernel
def pool_with_softmax(x, rows, lengths, is_order_dependent: hl.constexpr):
    """Compute an unnormalized online softmax, and a sum whose initial value is 5.

    With `is_order_dependent`, the sum adds softmax weights without rescaling, so it has no split-KV
    combiner.
    """
    out = x.new_zeros([lengths.size(0), 1, x.size(2)])
    for b in hl.grid(lengths.size(0)):
        for t in hl.tile(b, b + 1):
            row_max = hl.full([t], float("-inf"), dtype=torch.float32)
            acc = hl.zeros([t, x.size(2)], dtype=torch.float32)
            total = hl.full([t], 5.0, dtype=torch.float32)
            for tk in hl.tile(lengths[b]):
                values = x[rows[tk], 0, :]
                s = x[t, 0, :] @ values.T
                new_max = torch.maximum(row_max, s.amax(1))
                weights = torch.exp(s - new_max[:, None])
                acc = acc * torch.exp(row_max - new_max)[:, None] + weights @ values
                total = total + (weights if is_order_dependent else s).sum(1)
                row_max = new_max
            out[t, 0, :] = acc + total[:, None]
    return out


def test_kv_splits_merge_unless_the_state_has_no_combiner():
    x, rows, lengths = (
        make_normal(1024, 1, 16, seed=0) / 4,
        make_permutation(1024),
        make_int32([700, 0, 3]),
    )
    run = hp.compile(pool_with_softmax, "triton")
    launches = (
        run.source(x, rows, lengths, is_order_dependent).count("num_warps=")
        for is_order_dependent in (False, True)
    )
    assert next(launches) == next(launches) + 1

    out = run(x, rows, lengths, False)
    for b, length in enumerate(lengths):
        values = x[rows[:length], 0].double()
        s = values @ x[b, 0].double()
        expected = (s - (s.max() if length else 0)).exp() @ values + 5 + s.sum()
        torch.testing.assert_close(out[b, 0].double(), expected, rtol=1e-5, atol=2e-5)


def test_split_kv_supports_other_sequence_counts():
    x, rows = make_normal(1024, 1, 16, seed=0) / 4, make_permutation(1024)
    run = hp.compile(pool_with_softmax, "triton")
    expected = run(x, rows, make_int32([300, 0, 3, 9]), False)
    for lengths in ([300, 0], [300]):
        out = run(x, rows, make_int32(lengths), False)
        torch.testing.assert_close(out, expected[: len(lengths)])


def test_a_split_kernel_packs_the_heads_that_share_their_keys():
    @helion.kernel
    def sum_scores(q, k, rows):
        out = q.new_zeros([q.size(0), q.size(1)])
        for h in hl.grid(q.size(1)):
            for t in hl.tile(q.size(0)):
                total = hl.zeros([t], dtype=torch.float32)
                for tk in hl.tile(rows.size(0)):
                    total = total + (q[t, h, :] @ k[rows[tk], h // 4, :].T).sum(1)
                out[t, h] = total
        return out

    q, k = make_normal(3, 8, 16, seed=0) / 8, make_normal(1024, 2, 16, seed=1) / 8
    arguments = q, k, make_permutation(1024)
    run = hp.compile(sum_scores, "triton", hp.Config(block_sizes=(8, 256)))
    assert count_programs(run, *arguments) == [2 * 2, 8]  # Two splits for each KV head.
    torch.testing.assert_close(run(*arguments), (q * k.sum(0).repeat_interleave(4, 0)).sum(2))


@pytest.mark.parametrize(("max_length", "is_split"), [(2**13, False), (2**20, True)])
@pytest.mark.ci_only
def test_a_context_that_may_fill_the_cache_is_split_in_a_large_batch(max_length, is_split):
    mix = Mix(np.ones(64, np.int32), np.array([max_length] + [8000] * 63, np.int32))
    problem = build_paged_attention(mix, page_size=128)
    tensors = problem.make_tensors(lambda shape, dtype: torch.empty(shape, dtype=dtype))
    assert len(count_programs(problem.function, *tensors, target="triton")) == 2 + is_split

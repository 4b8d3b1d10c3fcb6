"""The grid of Triton kernels: which loops become programs, the work list, fills and splits."""

import itertools
import math
from unittest import mock

import helion
import helion.language as hl
import pytest
import torch

import helion_pallas as hp
from helion_pallas.examples import jagged_layer_norm, jagged_softmax, jagged_sum
from helion_pallas.examples import varlen_attention as varlen
from helion_pallas.examples.grouped_matmul import gmm_kernel
from helion_pallas.runtime.offsets import OffsetChecks
from tests.batches import check_against, make_ragged_rows
from tests.serving import make_int32, make_normal

triton = pytest.importorskip("triton")
pytestmark = [
    pytest.mark.triton,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.usefixtures("move_inputs_to_cuda"),
]
TINY = hp.Config(block_sizes=(16, 16))


def make_offsets(lengths):
    return make_int32([0, *itertools.accumulate(lengths)])


def count_programs(function, *arguments, **options):
    """Return the program count of each kernel that `function` launches, without running any."""
    counts = []

    def record_grid(kernel, grid):
        if "_scheduler" not in kernel.fn.__name__:
            counts.append(math.prod(grid))
        return lambda *_, **__: None

    with mock.patch.object(triton.runtime.KernelInterface, "__getitem__", record_grid):
        function(*arguments, **options)
    return counts


@pytest.fixture(autouse=True)
def poison_allocations(monkeypatch):
    """Make `torch.empty` give NaN, so that an element that is never written shows."""
    allocate = torch.empty

    def allocate_poisoned(*arguments, **options):
        tensor = allocate(*arguments, **options)
        is_small_float = tensor.is_floating_point() and tensor.numel() < 2**20
        return (
            tensor.fill_(torch.nan) if is_small_float and type(tensor) is torch.Tensor else tensor
        )

    monkeypatch.setattr(torch, "empty", allocate_poisoned)


def test_grouped_matmul_has_a_program_for_each_output_tile():
    x, weights = make_normal(90, 72, seed=0), make_normal(3, 72, 80, seed=1)
    offsets = make_offsets([70, 0, 11]) + 4
    expected = torch.zeros(90, 80)
    for matrix, (begin, end) in zip(weights, itertools.pairwise(offsets), strict=True):
        expected[begin:end] = x[begin:end] @ matrix
    run = hp.compile(gmm_kernel, "triton")
    torch.testing.assert_close(run(x, weights, offsets), expected)

    x, weights = (torch.empty(shape).bfloat16() for shape in ((4096, 256), (4, 256, 1024)))
    (count,) = count_programs(run, x, weights, make_offsets([1024] * 4))
    assert 32 * 8 <= count <= (32 + 5) * 8  # Tiles of 128 x 128, and one spare for each group.


@helion.kernel
def subtract_pairs(x, y, x_offsets, y_offsets):
    out = x.new_full([x.size(0), y.size(0)], 7.0)
    for b in hl.grid(x_offsets.size(0) - 1):
        for i in hl.tile(x_offsets[b], x_offsets[b + 1]):
            for j in hl.tile(y_offsets[b], y_offsets[b + 1]):
                out[i, j] = x[i][:, None] - y[j][None, :]
    return out


def test_two_loops_with_run_time_bounds_share_the_work_list():
    x, y = make_normal(60, seed=0), make_normal(50, seed=1)
    arguments = x, y, make_offsets([35, 5, 0, 20]), make_offsets([40, 0, 3, 7])
    expected = torch.full([60, 50], 7.0)
    expected[:35, :40] = x[:35, None] - y[:40]
    expected[40:, 43:] = x[40:, None] - y[43:]
    run = hp.compile(subtract_pairs, "triton", TINY)
    assert torch.equal(run(*arguments), expected)
    assert count_programs(run, *arguments)[0] >= 3 * 3 + 2


@helion.kernel
def accumulate_in_place(x, offsets):
    for b in hl.grid(offsets.size(0) - 1):
        for i in hl.grid(offsets[b] + 1, offsets[b + 1]):
            x[i] = x[i] + x[i - 1]
    return x


def test_a_loop_with_a_dependence_stays_in_its_program():
    x, offsets = torch.ones(9), make_offsets([4, 5])
    run = hp.compile(accumulate_in_place, "triton")
    assert count_programs(run, x.clone(), offsets) == [2]
    assert run(x, offsets).tolist() == [1, 2, 3, 4, 1, 2, 3, 4, 5]


@helion.kernel
def copy_ranges(x, begins, ends):
    out = torch.ones_like(x)
    for b in hl.grid(begins.size(0)):
        for t in hl.tile(begins[b], ends[b]):
            out[t, :] = x[t, :]
    return out


@pytest.mark.parametrize("order", ["overlapping", "ascending", "shuffled"])
@pytest.mark.one_case
def test_chunks_of_sequences_are_scheduled_and_filled_independently(order, monkeypatch):
    monkeypatch.setattr("helion_pallas.targets.triton.scheduler._MAX_CHUNK_SIZE", 16)
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(4, [37], generator=generator)
    lengths[20] = 100
    offsets = make_offsets(lengths.tolist()) + 3
    begins, ends = offsets[:-1].clone(), offsets[1:].clone()
    begins[[16, 30]] = ends[[16, 30]]
    if order == "shuffled":
        permutation = torch.randperm(37, generator=generator)
        begins, ends = begins[permutation], ends[permutation]
    elif order == "overlapping":  # These need more tiles than the work list has items.
        begins[::6], ends[::6] = 5, 140
    x = make_normal(int(offsets[-1]) + 2, 2, seed=0)
    expected = torch.ones_like(x)
    for begin, end in zip(begins, ends, strict=True):
        expected[begin:end] = x[begin:end]
    assert torch.equal(hp.compile(copy_ranges, "triton", TINY)(x, begins, ends), expected)


@helion.kernel
def store_columns(x, column_count: hl.constexpr, step: hl.constexpr):
    out = torch.full_like(x, 7)
    for t in hl.tile(x.size(0)):
        for j in hl.grid(column_count):
            out[t, j // step] = x[t, 0]
    return out


@pytest.mark.parametrize(("column_count", "step"), [(4, 1), (3, 1), (4, 2)])
def test_an_output_is_filled_unless_stores_cover_it(column_count, step):
    x = make_normal(20, 4, seed=0)
    expected = torch.full_like(x, 7)
    expected[:, : column_count // step] = x[:, :1]
    run = hp.compile(store_columns, "triton", TINY)
    assert torch.equal(run(x, column_count, step), expected)
    assert ("torch.full(" in run.source(x, column_count, step)) == (column_count // step < 4)


@helion.kernel
def negate_and_sum_rows(x, offsets):
    out, totals = torch.zeros_like(x), x.new_zeros([offsets.size(0) - 1])
    for b in hl.grid(offsets.size(0) - 1):
        total = hl.zeros([], dtype=torch.float32)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            total = total + (x[t] + 1).sum() / 2
            out[t] = -x[t]
        totals[b] = total
    return out, totals


def test_a_shared_program_clamps_loops_to_the_sizes_of_the_call(monkeypatch):
    monkeypatch.setattr(OffsetChecks, "check_arguments", lambda *_: None)
    run = hp.compile(negate_and_sum_rows, "triton")
    for row_count in (20, 30, 9):
        x = torch.ones(row_count + 64)[:row_count]
        out, totals = run(x, make_int32([-2, 5, 60]))
        assert torch.equal(out, -x) and totals.tolist() == [5, row_count - 5]


@pytest.mark.parametrize(
    ("example", "function", "launch_count"),
    [
        (jagged_sum, jagged_sum.jagged_sum, 2),
        (jagged_layer_norm, jagged_layer_norm.jagged_layer_norm, 3),
        (jagged_softmax, jagged_softmax.jagged_softmax, 2),
    ],
    ids=["sum", "layer norm", "softmax"],
)
@pytest.mark.one_case
def test_long_reductions_of_few_sequences_are_split(example, function, launch_count):
    x, offsets = make_normal(3100, 4, seed=0), make_offsets([2800, 0, 300])
    config = hp.Config(block_sizes=(256, 256))
    out = function(x, offsets, target="triton", config=config)
    torch.testing.assert_close(
        out.double(), example.reference(x.double(), offsets), atol=1e-4, rtol=1e-5
    )
    counts = count_programs(function, x, offsets, target="triton", config=config)
    assert len(counts) == launch_count and counts[0] == 3 * 2


@helion.kernel
def causal_softmax_pool(q, k):
    out = torch.empty_like(q)
    for tq in hl.tile(q.size(0)):
        row_max = hl.full([tq], float("-inf"), dtype=torch.float32)
        row_sum = hl.zeros([tq], dtype=torch.float32)
        acc = hl.zeros([tq, q.size(2)], dtype=torch.float32)
        for tk in hl.tile(k.size(0)):
            s = q[tq, 0, :] @ k[tk, 0, :].T
            s = torch.where(tq.index[:, None] * 64 >= tk.index[None, :], s, float("-inf"))
            new_max = torch.maximum(row_max, s.amax(1))
            alpha, p = torch.exp(row_max - new_max), torch.exp(s - new_max[:, None])
            acc = acc * alpha[:, None] + p @ k[tk, 0, :]
            row_sum = row_sum * alpha + p.sum(1)
            row_max = new_max
        out[tq, 0, :] = acc / row_sum[:, None]
    return out


@pytest.mark.slow
def test_a_split_may_start_with_rows_that_are_fully_masked():
    q, k = make_normal(16, 1, 16, seed=0), make_normal(1024, 1, 16, seed=1)
    mask = torch.arange(16)[:, None] * 64 >= torch.arange(1024)
    expected = (q[:, 0] @ k[:, 0].T).masked_fill(~mask, -torch.inf).softmax(1) @ k[:, 0]
    run = hp.compile(causal_softmax_pool, "triton")
    assert len(count_programs(run, q, k)) == 2
    torch.testing.assert_close(run(q, k)[:, 0], expected)


@helion.kernel
def batched_matmul(x, y):
    out = x.new_empty([x.size(0), x.size(1), y.size(2)])
    for tb, tm, tn in hl.tile(out.shape):
        acc = hl.zeros([tb, tm, tn], dtype=torch.float32)
        for tk in hl.tile(x.size(2)):
            acc = torch.baddbmm(acc, x[tb, tm, tk], y[tb, tk, tn])
        out[tb, tm, tn] = acc
    return out


@pytest.mark.slow
def test_a_batch_tile_has_one_row_and_a_long_contraction_is_split():
    x, y = make_normal(3, 5, 1030, seed=0) / 8, make_normal(3, 1030, 7, seed=1) / 8
    run = hp.compile(batched_matmul, "triton")
    torch.testing.assert_close(run(x, y), x @ y)
    assert count_programs(run, x, y)[0] == 3 * 2


@helion.kernel
def negate_first_column_in_place(x):
    for t in hl.tile(x.size(0)):
        x[t, 0] = -x[t, 1]
    return x


def test_a_block_may_span_more_than_2_to_the_31_elements():
    # Only the pages that hold these elements are committed to memory.
    x = torch.empty(2**31 + 2, dtype=torch.int8).as_strided([3, 2], [2**30, 1])
    x[:, 0], x[:, 1] = 0, torch.tensor([1, 2, 3])
    hp.compile(negate_first_column_in_place, "triton")(x)
    assert x.tolist() == [[-1, 1], [-2, 2], [-3, 3]]


@helion.kernel
def sum_dense_scores(q, k):
    out = q.new_zeros(q.shape[:3])
    for b, h in hl.grid(q.shape[:2]):
        for tq in hl.tile(q.size(2)):
            total = hl.full([tq], 5.0, dtype=torch.float32)
            for tk in hl.tile(k.size(2)):
                total = total + (q[b, h, tq, :] @ k[b, h, tk, :].T).sum(1)
            out[b, h, tq] = total
    return out


@pytest.mark.slow
def test_a_dense_attention_nest_is_split():
    q, k = make_normal(2, 2, 20, 16, seed=0) / 8, make_normal(2, 2, 1100, 16, seed=1) / 8
    run = hp.compile(sum_dense_scores, "triton", hp.Config(block_sizes=(16, 256)))
    assert count_programs(run, q, k) == [4 * 2 * 2, 4 * 2]
    torch.testing.assert_close(run(q, k), (q @ k.mT).sum(3) + 5)


@pytest.mark.slow
def test_query_heads_are_packed_without_pages():
    q, offsets = make_ragged_rows([30, 0, 3], 3, 16, pad_before=2, pad_after=1)
    k, _ = make_ragged_rows([30, 0, 3], 1, 16, seed=1, pad_before=2, pad_after=1)
    arguments = [q, k, k.flip(2)], offsets, offsets
    options = {"causal": True, "grad_out": q.nan_to_num(), "compiled": {"target": "triton"}}
    check_against(varlen.reference, varlen.flash_attn_varlen_func, *arguments, **options)
    counts = count_programs(
        varlen.flash_attn_varlen_func, q, k, k, offsets, offsets, target="triton"
    )
    assert counts == [36 // 21 + 1 + 3]  # A tile has 21 tokens of all three heads.


@helion.kernel
def double_rows(x, offsets):
    out = torch.ones_like(x)
    for b, h in hl.grid([offsets.size(0) - 1, x.size(1)]):
        for t in hl.tile(offsets[b], offsets[b + 1], block_size=2):
            out[t, h, :] = 2 * x[t, h, :]
    return out


@pytest.mark.parametrize("lengths", [[1, 1, 1, 1, 1], [0, 13, 1, 0, 2], [1] * 7])
def test_a_small_decode_takes_one_launch(lengths):
    x, offsets = make_normal(sum(lengths) + 2, 3, 8, seed=0), make_offsets(lengths) + 1
    double = hp.compile(double_rows, "triton")
    assert "scheduler" not in double.source(x, offsets)
    expected = torch.ones_like(x)
    expected[1:-1] = 2 * x[1:-1]
    assert torch.equal(double(x, offsets), expected)

"""Paged MQA logits and their top-k, with every unused slot NaN."""

import functools

import jax
import pytest
import torch

import helion_pallas as hp
from helion_pallas.examples.mqa_logits import (
    bf16_paged_mqa_logits,
    fp8_paged_mqa_logits,
    get_paged_mqa_logits_metadata,
    main,
    physical_slots,
    quantize_cache,
    reference,
    top_k_per_row_decode,
)
from helion_pallas.perf import check_hardware_rules
from tests.batches import assert_accurate, mark_slow_case
from tests.serving import (
    FP8,
    clear_compiled_kernels,  # noqa: F401
    copy_to_jax,
    copy_to_torch,
    get_valid_slots,
    make_int32,
    make_normal,
    make_page_table,
    poison_unused_rows,
    slow_on_interpret,
    thorough,
)

PAGE_COUNT = 10
PER_QUERY_LENGTHS = ((150, 7), (0, 0), (0, 1), (32, 33))


def make_batch(
    lengths=(150, 0, 1, 33),
    next_n=2,
    heads=8,
    head_dim=128,
    page_size=32,
    dtype=torch.bfloat16,
    columns=170,
):
    """Return the argument list of either function. Half of the weights are negative."""
    lengths = make_int32(lengths)
    max_lengths = lengths.view(len(lengths), -1).amax(1).tolist()
    table = make_page_table(max_lengths, page_size, PAGE_COUNT, (len(lengths), 6))
    keys = poison_unused_rows(
        make_normal(PAGE_COUNT * page_size, head_dim, seed=1),
        get_valid_slots(table, max_lengths, page_size),
    )
    cache = keys.view(PAGE_COUNT, page_size, 1, head_dim)
    return [
        make_normal(len(lengths), next_n, heads, head_dim, seed=0, dtype=dtype),
        quantize_cache(cache) if dtype is FP8 else cache.to(dtype),
        make_normal(len(lengths) * next_n, heads, seed=2) / head_dim,
        lengths,
        table,
        get_paged_mqa_logits_metadata(lengths, page_size, 1),
        columns,
    ]


def convert_to_tpu_layout(cache):
    """Drop the unit axis of `cache`, and split an fp8 cache into keys and scales."""
    if cache.dtype is not torch.uint8:
        return cache[:, :, 0]
    pages, page_size, _, head_dim = cache.size()
    keys, scales = cache.flatten(1).tensor_split([page_size * (head_dim - 4)], 1)
    return keys.clone().view(FP8).view(pages, page_size, -1), scales.clone().view(torch.float32)


def assert_matches_reference(logits, arguments):
    """Assert that `logits` match the reference on `arguments`, with the float32 tolerance.

    That tolerance suits every dtype, since products of narrow floats are exact in float32.
    """
    q, cache, weights, *rest = arguments
    assert_accurate(logits, reference(q.double(), cache, weights.double(), *rest), weights)


def check_logits(arguments, target, is_for_a_tpu=False, config=None):
    q, cache, *rest = arguments
    run = fp8_paged_mqa_logits if q.dtype is FP8 else bf16_paged_mqa_logits
    logits = run(
        q,
        convert_to_tpu_layout(cache) if is_for_a_tpu else cache,
        *rest,
        target=target,
        config=config,
    )
    assert_matches_reference(logits, arguments)
    return logits


@pytest.mark.parametrize(
    ("shape", "is_for_a_tpu"),
    [
        ({}, False),
        mark_slow_case({"dtype": FP8, "lengths": PER_QUERY_LENGTHS}, True),
        mark_slow_case(
            {"dtype": FP8, "next_n": 3, "heads": 3, "head_dim": 64, "columns": 150}, False
        ),
        mark_slow_case({"next_n": 1, "head_dim": 48, "page_size": 25, "columns": 300}, True),
        pytest.param({"dtype": torch.float32, "lengths": PER_QUERY_LENGTHS}, True, marks=thorough),
        pytest.param({"lengths": (6, 0, 1, 2), "page_size": 1}, False, marks=thorough),
    ],
    ids=["bfloat16", "fp8 pair 2-D", "fp8 bytes", "odd sizes", "float32 2-D", "page 1"],
)
@pytest.mark.one_case
def test_matches_the_reference(shape, is_for_a_tpu, target):
    logits = check_logits(make_batch(**shape), target, is_for_a_tpu)
    assert (logits[logits.isfinite()] < 0).any()


@thorough
@pytest.mark.parametrize("scheduler", ["batched", "stacked"])
def test_sequences_that_span_several_kv_blocks(scheduler, target):
    config = hp.Config(scheduler=scheduler, lanes=2, block_sizes=(128, 128))
    check_logits(make_batch((300, 0, 1, 129), page_size=64, columns=300), target, config=config)


@pytest.mark.parametrize("sequences", [4, pytest.param(32, marks=thorough)])
def test_a_batch_with_no_work_at_all(sequences, target):
    assert (check_logits(make_batch([0] * sequences), target) == -torch.inf).all()


def test_a_batch_with_no_work_stays_inside_its_arrays_on_a_tpu():
    *arrays, _, columns = copy_to_jax(make_batch([0] * 32))

    def run_on_tpu(*arrays):
        return bf16_paged_mqa_logits(*arrays, None, columns, target="tpu:v6e")

    assert check_hardware_rules(run_on_tpu, *arrays, chip="v6e") == []


def test_the_reference_matches_a_direct_computation():
    q, keys = make_normal(1, 2, 3, 8, seed=0), make_normal(2, 4, 1, 8, seed=1)
    weights, cache = torch.tensor([[1, -2, 0.5], [-1, 0, 3]]), quantize_cache(keys)
    codes, scales = convert_to_tpu_layout(cache)
    torch.testing.assert_close(scales, keys.abs().amax((2, 3)) / 448)
    rows = (codes.float() * scales[..., None]).flip(0).flatten(0, 1)
    torch.testing.assert_close(rows, keys.flip(0).view(8, 8), rtol=2**-4, atol=1e-3)
    expected = torch.full((2, 7), -torch.inf)
    for t, length in enumerate((5, 6)):
        expected[t, :length] = weights[t] @ (q[0, t] @ rows[:length].T).relu()
    for lengths in ([6], [[5, 6]]):
        actual = reference(q, cache, weights, make_int32(lengths), make_int32([[1, 0]]), None, 7)
        torch.testing.assert_close(actual, expected)


# The argument's position, the index and its invalid value. Each affects only the first sequence.
INVALID_ENTRIES = [
    (4, (0, 4), -1, r"block_tables?\[0, 4\] = -1"),
    (4, (0, 0), PAGE_COUNT, r"block_tables?\[0, 0\] = 10"),
    (4, (0, 1), 2**28 + 3, r"block_tables?\[0, 1\] = 268435459"),
    (3, 0, 171, r"context_lens\[0\] = 171"),
    (3, 0, 2**31 - 1, r"context_lens\[0\] = 2147483647"),
    (3, 0, -1, r"`context_lens\[0\]` must be at least 0"),
]


@pytest.mark.parametrize(("argument_index", "position", "value", "message"), INVALID_ENTRIES)
def test_invalid_pages_and_lengths_are_reported(argument_index, position, value, message, target):
    arguments = make_batch()
    arguments[argument_index][position] = value
    with pytest.raises(ValueError, match=message):
        bf16_paged_mqa_logits(*arguments, target=target)


@pytest.mark.jax
@slow_on_interpret
def test_traced_invalid_pages_and_lengths_affect_no_other_sequence(target):
    run = jax.jit(functools.partial(bf16_paged_mqa_logits, target=target), static_argnums=6)
    assert_matches_reference(clean := copy_to_torch(run(*copy_to_jax(make_batch()))), make_batch())
    for argument_index, position, value, _ in INVALID_ENTRIES:
        arguments = make_batch()
        arguments[argument_index][position] = value
        assert torch.equal(copy_to_torch(run(*copy_to_jax(arguments)))[2:], clean[2:])


def test_invalid_arguments_are_reported():
    q, cache, weights, lengths, *rest = make_batch(dtype=FP8)
    with pytest.raises(ValueError, match="`q` must be float8_e4m3fn"):
        fp8_paged_mqa_logits(q.bfloat16(), cache, weights, lengths, *rest)
    with pytest.raises(ValueError, match=r"`kv_cache` must have shape .* \[1, 132\]"):
        fp8_paged_mqa_logits(q, cache[..., :128], weights, lengths, *rest)
    with pytest.raises(ValueError, match="pass `kv_cache` as a pair"):
        fp8_paged_mqa_logits(q, cache[:, :5], weights, lengths, *rest)
    with pytest.raises(ValueError, match=r"`weights` must have shape \[8, 8\]"):
        fp8_paged_mqa_logits(q, cache, weights[:4], lengths, *rest)
    with pytest.raises(ValueError, match=r"`context_lens` must have shape \[4, 2\]"):
        fp8_paged_mqa_logits(q, cache, weights, lengths[:, None], *rest)
    with pytest.raises(ValueError, match=r"`indices` must have shape \[4\]"):
        fp8_paged_mqa_logits(q, cache, weights, lengths, *rest, indices=lengths[1:])


def run_top_k(logits, lengths, indices):
    rows, topk = indices.shape
    return top_k_per_row_decode(logits, 2, lengths, indices, rows, logits.shape[1], 1, topk)


@pytest.mark.parametrize("framework", ["torch", pytest.param("jax", marks=pytest.mark.jax)])
@pytest.mark.parametrize(
    ("seq_lens", "topk"),
    [([40, 0, 1, 9], 8), ([[39, 40], [0, 0], [0, 1], [8, 9]], 8), ([40, 0, 1, 9], 50)],
    ids=["1-D", "2-D", "more than the columns"],
)
def test_top_k_selects_the_largest_valid_logits(seq_lens, topk, framework):
    lengths = [39, 40, 0, 0, 0, 1, 8, 9]
    logits = make_normal(8, 40, seed=0).round(decimals=1)  # Rounding makes ties.
    logits[7, 2:] = -torch.inf
    nonfinite_values = torch.tensor([torch.nan, torch.inf]).repeat(20)
    logits = logits.where(torch.arange(40) < make_int32(lengths)[:, None], nonfinite_values)
    arrays = logits, make_int32(seq_lens), torch.full((8, topk), 99, dtype=torch.int32)
    if framework == "torch":
        assert (indices := run_top_k(*arrays)) is arrays[2]
    else:
        indices = copy_to_torch(jax.jit(run_top_k)(*copy_to_jax(arrays)))
    assert indices.dtype is torch.int32
    for row, actual, length in zip(logits, indices, lengths, strict=True):
        if length <= topk:
            assert actual.tolist() == [*range(length), *[-1] * (topk - length)]
        else:
            assert len(set(actual.tolist()) & set(range(length))) == topk
            assert torch.equal(row[actual].sort(descending=True)[0], row[:length].topk(topk)[0])


def test_top_k_reports_a_length_above_the_column_count():
    with pytest.raises(ValueError, match=r"`seq_lens\[1\]` must be at most 40; got 41"):
        run_top_k(torch.zeros(4, 40), make_int32([3, 41]), torch.zeros(4, 8, dtype=torch.int32))


@pytest.mark.parametrize("framework", ["torch", pytest.param("jax", marks=pytest.mark.jax)])
def test_positions_become_physical_slots(framework):
    arrays = (
        make_int32([[[0, 5, -1], [7, 8, 3]], [[4, -9, 2**31 - 1], [1, 1, 6]]]),
        make_int32([[2, 0], [1, 5]]),
    )
    slots = physical_slots(*(arrays if framework == "torch" else copy_to_jax(arrays)), page_size=4)
    assert slots.tolist() == [[[8, 1, -1], [3, -1, 11]], [[20, -1, -1], [5, 5, 22]]]


@pytest.mark.slow
def test_script(capfd):
    main(["--target", "xla"])
    assert capfd.readouterr().out.count("matches the reference") == 2

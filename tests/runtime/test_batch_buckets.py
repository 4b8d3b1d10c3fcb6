"""Torch calls with changing sequence counts and page table widths share programs."""

import helion
import helion.language as hl
import jax
import pytest
import torch

import helion_pallas as hp
from helion_pallas import frontend
from helion_pallas.examples import extend_attention, jagged_softmax, jagged_sum
from helion_pallas.examples import hstu_attention as hstu
from helion_pallas.examples import jagged_gdpa as gdpa
from helion_pallas.examples import varlen_attention as varlen
from helion_pallas.examples.harness import make_offsets
from helion_pallas.examples.ragged_paged_attention import get_kv_cache_shape, ragged_paged_attention
from helion_pallas.ir.nodes import Type
from helion_pallas.ir.ops import DType
from helion_pallas.runtime.equivalence import have_equal_constants
from helion_pallas.runtime.executable import Executable
from tests.batches import check_against, make_ragged_rows
from tests.examples import test_extend_attention as extend
from tests.examples import test_mla_decode as mla
from tests.examples import test_mqa_logits as logits
from tests.examples import test_ragged_paged_attention as paged
from tests.serving import (  # noqa: F401
    FP8,
    clear_compiled_kernels,
    make_int32,
    make_normal,
    make_permutation,
    make_serving_step,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SMALL_TILES = hp.Config(block_sizes=(16, 16))
TRITON = pytest.param("triton", marks=pytest.mark.triton)
on_xla_and_triton = pytest.mark.parametrize("target", ["xla", TRITON], indirect=["target"])


@pytest.fixture
def built_programs(monkeypatch):
    """Return a list that records each executable that is built during the test."""
    programs, initialize = [], Executable.__init__

    def record_program(self, *args, **kwargs):
        programs.append(self)
        initialize(self, *args, **kwargs)

    monkeypatch.setattr(Executable, "__init__", record_program)
    return programs


def check_paged_attention(lengths, target):
    new = [min(length, 5 + b) for b, length in enumerate(lengths)]
    table_shape = len(lengths), -(-max(lengths) // 4)
    paged.check_attention(
        make_serving_step(new, lengths, tokens=sum(new), table=table_shape), target
    )


def check_extend_attention(lengths, target):
    new = [1 + length // 8 for length in lengths]
    extend.check_attention(extend.make_batch(new, [length // 2 for length in lengths]), target)


def check_slab_decode(lengths, target):
    """Check a slab decode without `seq_lens`, whose padding sequences are therefore not empty."""
    count, column_count = len(lengths), max(lengths) // 4 + 1
    layer = extend_attention.PagedExtendAttention(
        transformer_block_count=2,
        transformer_block_index=1,
        attn_head_count=1,
        attn_head_dim=16,
        block_seq_stride=4,
        target=target,
    )
    slab = make_normal(*layer.slab_shape(40), seed=0)
    table = make_permutation(40)[: count * column_count].view(count, column_count)
    q, k, v = (make_normal(count, 1, 1, 16, seed=seed) for seed in (1, 2, 3))
    expected_slab, expected = slab.clone(), torch.empty_like(q)
    for b, length in enumerate(lengths):
        expected_slab[table[b, length // 4], 1, :, length % 4] = torch.stack([k[b, 0], v[b, 0]])
        keys, values = expected_slab[table[b], 1].transpose(0, 1).flatten(1, 3)[:, : length + 1]
        expected[b, 0, 0] = (keys @ q[b, 0, 0] / 4).softmax(0) @ values
    out = layer.forward_decode(
        q=q, k=k, v=v, cache_state=[slab], seq_block_ids=table, start_positions=make_int32(lengths)
    )
    torch.testing.assert_close((out, slab), (expected, expected_slab))


def check_dense_mla(lengths, target):
    arguments = mla.make_dense_arguments(lengths, page_size=8, heads=2)
    arguments["block_table"] = arguments["block_table"][:, : -(-max(lengths) // 8)]
    mla.check_decode(arguments | {"causal": True}, target)


def check_sparse_mla(lengths, target):
    arguments = mla.make_sparse_arguments(heads=2)
    for name in ("q", "indices", "topk_length"):
        arguments[name] = arguments[name][: len(lengths)]
    mla.check_decode(arguments, target)


def check_mqa_logits(lengths, target):
    arguments = logits.make_batch(lengths, dtype=FP8)
    arguments[4] = arguments[4][:, : 1 + max(lengths) // 8]
    logits.check_logits(arguments, target)


def check_attention_gradients(module, function, lengths, target):
    q, q_offsets = make_ragged_rows(lengths, 2, 16)
    k, kv_offsets = make_ragged_rows([length + 3 for length in lengths], 1, 16, seed=1)
    options = {"grad_out": q.flip(0), "compiled": {"target": target, "config": SMALL_TILES}}
    check_against(module.reference, function, [q, k, k.flip(2)], q_offsets, kv_offsets, **options)


def check_varlen(lengths, target):
    check_attention_gradients(varlen, varlen.flash_attn_varlen_func, lengths, target)


def check_gdpa(lengths, target):
    check_attention_gradients(gdpa, gdpa.jagged_gdpa, lengths, target)


def check_hstu(lengths, target):
    def bind_scales(function):
        return lambda *args, **options: function(50, 0.5, *args, **options)

    x, row_offsets = make_ragged_rows(lengths, 1, 16)
    check_against(
        *map(bind_scales, (hstu.reference, hstu.hstu_mha)),
        [x, -x, x.flip(0)],
        row_offsets,
        grad_out=x.flip(2),
        num_targets=make_int32(lengths) // 3,
        compiled={"target": target, "config": SMALL_TILES},
    )


def check_jagged_sum(lengths, target):
    x, row_offsets = make_normal(sum(lengths), 16, seed=0), make_offsets(lengths)
    out = jagged_sum.jagged_sum(x, row_offsets, target=target)
    torch.testing.assert_close(out, jagged_sum.reference(x, row_offsets))


def check_jagged_softmax(lengths, target):
    x, row_offsets = make_normal(sum(lengths), 16, seed=0), make_offsets(lengths)
    out = jagged_softmax.jagged_softmax(x, row_offsets, target=target)
    torch.testing.assert_close(out, jagged_softmax.reference(x, row_offsets))


SLOW_CHECKS = (
    check_paged_attention,
    check_extend_attention,
    check_slab_decode,
    check_dense_mla,
    check_sparse_mla,
    check_mqa_logits,
    check_varlen,
    check_gdpa,
    check_hstu,
    check_jagged_softmax,
)


@on_xla_and_triton
@pytest.mark.parametrize(
    "check_example",
    [
        check_jagged_sum,
        *(pytest.param(check, marks=pytest.mark.slow) for check in SLOW_CHECKS),
    ],
)
def test_examples_share_a_program_between_batch_sizes(check_example, target, built_programs):
    check_example([9, 3], target)
    check_example([33, 1, 14, 5], target)
    built_programs.clear()
    for lengths in ([2, 30, 7], [19], [12, 26]):
        check_example(lengths, target)
    assert not built_programs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer_count", "sizes"),
    [(1, range(1, 31, 3)), (1, range(1, 421)), (24, range(1, 421, 13))],
    ids=["10 sizes", "420 sizes", "24 layers"],
)
def test_a_serving_loop_over_batch_sizes_compiles_a_few_times(layer_count, sizes, built_programs):
    cache, compilations = torch.zeros(get_kv_cache_shape(512, 16, 1, 128, torch.float32)), []

    def record_compilation(name, *_, **__):
        compilations.extend([name] * name.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        for count in sizes:
            q, k, v = (make_normal(count, heads, 128, seed=count) for heads in (2, 1, 1))
            tables = torch.full([count], 1), torch.arange(count), torch.arange(count + 1)
            for _ in range(layer_count):
                out, _ = ragged_paged_attention(q, k, v, cache, *tables, make_int32([0, 0, count]))
            torch.testing.assert_close(out, v.expand_as(q))
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)
    assert len(built_programs) <= (5 if layer_count == 1 else 7)
    assert len(compilations) <= 2 * len(built_programs)


@on_xla_and_triton
@pytest.mark.slow_on("triton")
@pytest.mark.slow
def test_a_padded_page_table_gives_the_callers_results_and_positions(target, built_programs):
    def make_step(count, column_count):
        return make_serving_step(
            [1] * count, [4 * column_count] * count, tokens=count, table=(count, column_count)
        )

    for shape in ((2, 2), (4, 3)):
        ragged_paged_attention(*make_step(*shape), target=target)
    built_programs.clear()
    paged.check_attention(make_step(3, 4), target)
    step = make_step(3, 4)
    step.page_indices[9] = 40
    with pytest.raises(ValueError, match=r"page_indices\[9\] = 40 "):
        ragged_paged_attention(*step, target=target)
    step = make_step(3, 4)
    step.kv_lens[2] = 17
    with pytest.raises(ValueError, match=r"kv_lens\[2\] = 17.* the 16 positions"):
        ragged_paged_attention(*step, target=target)
    assert not built_programs


@helion.kernel
def count_sequences(x, row_offsets):
    out = x.new_zeros([1])
    for b in hl.grid(row_offsets.size(0) - 1):
        total = hl.full([1], 1.0)
        for t in hl.tile(row_offsets[b], row_offsets[b + 1]):
            total = total + x[t].sum()
        hl.atomic_add(out, [slice(None)], total)
    return out


def get_last_index(table):
    return table.size(0) - 1


@helion.kernel
def read_size_in_a_helper(x, row_offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(row_offsets.size(0) - 1):
        for t in hl.tile(row_offsets[b], row_offsets[b + 1]):
            out[t] = x[t] + get_last_index(row_offsets)
    return out


@helion.kernel
def read_a_negative_index(x, row_offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(row_offsets.size(0) - 1):
        for t in hl.tile(row_offsets[b], row_offsets[b + 1]):
            out[t] = x[t] + row_offsets[-3]
    return out


@helion.kernel
def read_a_data_dependent_index(x, row_offsets):
    out, ends = torch.zeros_like(x), row_offsets[1:]
    for b in hl.grid(row_offsets.size(0) - 1):
        for t in hl.tile(row_offsets[b], row_offsets[b + 1]):
            out[t] = x[t] + ends[row_offsets[b] % 3]
    return out


@helion.kernel
def reduce_over_sequences(x, row_offsets):
    out = x.new_ones([row_offsets.size(0) - 1])
    for b in hl.grid(row_offsets.size(0) - 1):
        total = hl.full([], 1.0)
        for t in hl.tile(row_offsets[b], row_offsets[b + 1]):
            total = total + x[t].sum()
        out[b] = total
    return out.sum(0, keepdim=True)


@helion.kernel
def store_past_an_empty_sequence(x, row_offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(row_offsets.size(0) - 1):
        for t in hl.tile(row_offsets[b + 1] - 1, row_offsets[b + 1]):
            out[t] = x[t] + b
    return out


@helion.kernel
def use_sequences_as_heads(x, row_offsets):
    out = x.new_zeros([x.size(0), row_offsets.size(0) - 1])
    for b in hl.grid(row_offsets.size(0) - 1):
        for t in hl.tile(row_offsets[0], row_offsets[1]):
            out[t, b] = x[t] + row_offsets[b]
    return out


@pytest.mark.parametrize(
    "target",
    ["xla", pytest.param("triton", marks=[pytest.mark.triton, pytest.mark.slow])],
    indirect=["target"],
)
@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (count_sequences, lambda x, ends, b: x.sum(0, keepdim=True) + len(ends)),
        (read_size_in_a_helper, lambda x, ends, b: x + len(ends)),
        (read_a_negative_index, lambda x, ends, b: x + ends[-3]),
        (read_a_data_dependent_index, lambda x, ends, b: x + ends[2 * b % 3]),
        (reduce_over_sequences, lambda x, ends, b: x.sum(0, keepdim=True) + len(ends)),
        (store_past_an_empty_sequence, lambda x, ends, b: (x + b) * (x % 2)),
        (use_sequences_as_heads, lambda x, ends, b: (x[:, None] + ends - 2) * (b == 0)[:, None]),
    ],
    ids=lambda x: x.fn.__name__ if isinstance(x, helion.Kernel) else "",
)
def test_results_are_exact_where_extra_sequences_would_change_them(kernel, reference, target):
    for count in (3, 15):
        x, row_offsets = torch.arange(2.0 * count), make_offsets([2] * count)
        expected = reference(x, row_offsets[1:], torch.arange(2 * count) // 2)
        torch.testing.assert_close(hp.compile(kernel, target)(x, row_offsets), expected)


def generate_noise(rows):
    return hl.rand([2, rows.size(0)], seed=3)


@helion.kernel
def store_noise(out):
    for b in hl.tile(out.size(0)):
        out[b] = generate_noise(out[b]).sum(0)


@helion.kernel
def store_tile_count(out):
    for b in hl.tile(out.size(0)):
        out[b] = b.index + b.count


@helion.kernel
def store_index(out):
    for b in hl.tile(out.size(0)):
        out[b] = b.index


@pytest.mark.parametrize(
    ("kernel", "is_shareable"),
    [(store_noise, False), (store_tile_count, False), (store_index, True)],
)
def test_a_body_that_can_observe_its_trip_count_is_not_shared(kernel, is_shareable):
    source = frontend.KernelSource(kernel)
    specs = (frontend.ArraySpec(Type(DType.FLOAT32, (size,))) for size in (3, 4))
    host_traces = (frontend.trace_host_code(source, {"out": spec}) for spec in specs)
    assert have_equal_constants(*host_traces) == is_shareable


@helion.kernel
def add_sequence_indices(x, lengths):
    out, ends = torch.zeros_like(x), lengths.cumsum(0)
    for b in hl.grid(lengths.size(0)):
        for t in hl.tile(ends[b] - lengths[b], ends[b]):
            out[t, :, :] = x[t, :, :] + b
    return out


@pytest.mark.parametrize("target", ["xla", TRITON, "interpret"], indirect=["target"])
@pytest.mark.slow_on("interpret", "xla")
def test_offsets_from_a_host_cumsum_share_a_program(target, built_programs):
    for lengths in map(make_int32, ([9, 3], [21, 1, 14], [2, 30, 7, 5], [19])):
        x = make_normal(int(lengths.sum()), 1, 128, seed=0)
        expected = x + torch.repeat_interleave(lengths)[:, None, None]
        assert torch.equal(hp.compile(add_sequence_indices, target)(x, lengths), expected)
    assert len(built_programs) == 2


@helion.kernel
def add_sequence_ids(x, row_offsets, ids):
    out = x.new_zeros([ids.size(0)])
    for b in hl.grid(ids.size(0)):
        total = ids[b] + row_offsets[b] * 2**33
        for t in hl.tile(row_offsets[b], row_offsets[b + 1]):
            total = total + x[t].sum()
        out[b] = total
    return out


@on_xla_and_triton
@pytest.mark.slow_on("triton")
def test_int64_arguments_stay_exact_in_a_shared_program(target, built_programs):
    for count in (2, 3, 4, 1):
        x, row_offsets = torch.arange(3 * count) << 35, torch.arange(count + 1) * 3
        ids = -(torch.arange(count) << 40) - 7
        expected = ids + (row_offsets[:-1] << 33) + x.view(count, 3).sum(1)
        assert torch.equal(hp.compile(add_sequence_ids, target)(x, row_offsets, ids), expected)
    assert len(built_programs) == 2


@on_xla_and_triton
@pytest.mark.slow
def test_a_tile_of_sequences_shares_a_program(target, built_programs):
    @helion.kernel
    def sum_flat_rows(x, row_offsets):
        count, column_count = row_offsets.size(0) - 1, x.size(1)
        out, flat = x.new_zeros([count, column_count]), x.view(-1)
        for b in hl.tile(count):
            starts = row_offsets[b]
            lengths = row_offsets[b.index + 1] - starts
            for column in hl.tile(column_count):
                total = hl.zeros([b, column])
                for t in hl.jagged_tile(lengths):
                    rows = starts[:, None] + t.index[None, :]
                    index = rows[:, :, None] * column_count + column.index[None, None, :]
                    total = total + hl.load(flat, [index]).sum(1)
                out[b, column] = total
        return out

    for lengths in ([9, 3], [21, 1, 14], [2, 30, 7, 5], [19]):
        x, row_offsets = make_normal(sum(lengths), 16, seed=0), make_offsets(lengths)
        out = hp.compile(sum_flat_rows, target)(x, row_offsets)
        torch.testing.assert_close(out, jagged_sum.reference(x, row_offsets))
    assert len(built_programs) == 2

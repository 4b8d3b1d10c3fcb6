"""The scalar code of the paged pipeline: work items, block scheduling, fills and row scatters."""

import itertools
from functools import partial

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import helion_pallas as hp
from benchmarks.inputs import serving_calls as calls
from benchmarks.inputs.serving_mixes import Mix
from helion_pallas.examples.mla_decode import get_cache_shape
from helion_pallas.examples.paging import compute_slots
from helion_pallas.perf import check_hardware_rules
from helion_pallas.targets.pallas import launch_scatter, paged_operands
from helion_pallas.targets.pallas.support.block_scheduler import (
    HAS_BLOCKS,
    BlockConfig,
    BlockKind,
    BlockScheduler,
    WorkItems,
)
from helion_pallas.targets.pallas.support.paged_pipeline import fill_unwritten_rows
from helion_pallas.targets.support.tiles import Span
from tests.serving import (
    clear_compiled_kernels,  # noqa: F401
    copy_to_jax,
    make_int32,
    make_normal,
    only_on_interpret,
)

IN_SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)
TWO_DECODES = Mix(np.ones(2, np.int32), np.array([300, 77], np.int32))
WINDOW = 6


def run_scalar_kernel(kernel, table, output_shapes, scratch_shapes):
    """Run `kernel(table, *outputs, *scratch)` on int32 arrays in SMEM, and return the outputs."""
    return pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(shape, jnp.int32) for shape in output_shapes],
        in_specs=[IN_SMEM],
        out_specs=[IN_SMEM] * len(output_shapes),
        scratch_shapes=scratch_shapes,
        interpret=True,
    )(np.array(table, np.int32))


def test_work_items_are_listed_by_tile_size_without_masked_rows():
    """Each sequence attends to itself, causally and within `WINDOW` positions."""
    lengths, entry_count = [1, 0, 20, 3, 1, 8], 16

    def is_nonempty_block(_, queries, keys):
        return (keys.begin < queries.end) & (keys.end - 1 > queries.begin - WINDOW)

    def kernel(lengths, *arrays):
        def get_spans(sequence):
            return Span(0, lengths[sequence]), Span(0, lengths[sequence])

        WorkItems(*arrays).build_lists(len(lengths), get_spans, (1, 4, 8), is_nonempty_block, 2)

    arrays = run_scalar_kernel(kernel, lengths, [(entry_count,)] * len(WorkItems._fields), [])
    *fields, next_item = (x.tolist() for x in arrays)

    def get_items(entry):
        while entry := next_item[entry]:
            yield tuple(field[entry] for field in fields)

    assert [[*get_items(head)] for head in (1, 2, 3)] == [
        [(0, 0, 1, 0, 1), (4, 0, 1, 0, 1)],
        [(2, 16, 20, 10, 20), (3, 0, 3, 0, 3)],
        [(2, 0, 8, 0, 8), (2, 8, 16, 2, 16), (5, 0, 8, 0, 8)],
    ]


def schedule_reference(lengths, config, is_stacked):
    """Yield the `(sequence, begin, end)` of each block of each step, or None for an idle one."""
    size = config.block_size
    items = (
        iter([(sequence, x, min(x + size, length)) for x in range(0, max(length, 1), size)])
        for sequence, length in enumerate(lengths)
    )
    cursors = [itertools.chain.from_iterable(items) for _ in range(config.batch_size)]
    if is_stacked:
        cursors = cursors[:1] * config.batch_size
    while any(step := [next(cursor, None) for cursor in cursors]):
        yield step


@pytest.mark.parametrize("is_stacked", [True, False], ids=["stacked", "batched"])
def test_scheduler_matches_its_reference(is_stacked):
    lengths = np.random.default_rng(0).choice([0, 1, 4, 5, 23], 20).tolist()
    config = BlockConfig(tile_size=1, group_size=1, block_size=4, batch_size=3)
    expected_steps = [*schedule_reference(lengths, config, is_stacked)]
    step_count = len(expected_steps) + 1

    def kernel(lengths, blocks, kinds, flags, items, scheduler):
        items.build_lists(len(lengths), lambda b: (Span(0, 1), Span(0, lengths[b])), (1,))
        scheduler.reset(items.get_first_item(0))
        kinds[...] = jnp.full(kinds.shape, -1)

        def record_block(step, block):
            fields = block.sequence, block.begin, block.end, block.accumulator
            blocks[step, block.batch_index] = jnp.stack(fields)

        def record_kind(step, kind, block):
            kinds[step, block.batch_index, int(kind)] = block.end

        @pl.loop(0, step_count)
        def _(step):
            flags[step] = scheduler.schedule_step(items, step, lambda _: True)
            scheduler.for_each_block(items, step, None, partial(record_block, step))
            for kind in BlockKind:
                scheduler.for_each_block(items, step, kind, partial(record_kind, step, kind))

    shapes = [(step_count, 3, 4), (step_count, 3, len(BlockKind)), (step_count,)]
    scratch = [WorkItems.allocate(len(lengths) + 2), BlockScheduler.allocate(config, is_stacked)]
    blocks, kinds, flags = (x.tolist() for x in run_scalar_kernel(kernel, lengths, shapes, scratch))
    assert flags == [HAS_BLOCKS] * len(expected_steps) + [0]
    accumulators = {}
    for step, expected_blocks in enumerate(expected_steps):
        for i, expected in enumerate(expected_blocks):
            if expected is None:
                assert blocks[step][i][1:3] == [0, 0] and kinds[step][i] == [-1] * 3
                continue
            sequence, begin, end = expected
            assert blocks[step][i][:3] == [*expected]
            assert accumulators.setdefault(sequence, blocks[step][i][3]) == blocks[step][i][3]
            dma_group = [x for x in expected_blocks if x and x[0] == sequence]
            assert kinds[step][i] == [
                end if begin == 0 else -1,
                dma_group[-1][2] if expected == dma_group[0] and begin < end else -1,
                end if end == lengths[sequence] else -1,
            ]
        sequences = {x[0] for x in expected_blocks if x}
        assert len({accumulators[x] for x in sequences}) == len(sequences)


@pytest.mark.parametrize(
    ("spans", "unfilled_rows"),
    [
        ([(2, 2), (9, 0), (4, 1), (7, 2)], [2, 3, 4, 7, 8]),
        ([(0, 4), (3, 0), (3, 2), (9, 1)], []),
    ],
    ids=["gaps", "overlap"],
)
def test_only_unwritten_rows_are_filled_unless_sequences_overlap(spans, unfilled_rows):
    def kernel(spans, _, out):
        fill_unwritten_rows(out, 1.0, len(spans), lambda b: (Span(spans[b, 0], spans[b, 1]), 0))

    in_hbm, zeros = pl.BlockSpec(memory_space=pltpu.HBM), jnp.zeros((10, 1, 128))
    out = pl.pallas_call(
        kernel,
        out_shape=zeros,
        in_specs=[IN_SMEM, in_hbm],
        out_specs=in_hbm,
        input_output_aliases={1: 0},
        interpret=pltpu.InterpretParams(),
    )(np.array(spans, np.int32), zeros)
    assert np.flatnonzero(out[:, 0, 0] == 0).tolist() == unfilled_rows


@helion.kernel
def append_rows(cache, new_rows, table, offsets, starts):
    for b in hl.grid(starts.size(0)):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            slots = compute_slots(table, b, t.index + (starts[b] - offsets[b]), 4)
            cache[slots, :, :] = new_rows[t, :, :]
    return cache


@pytest.mark.jax
@pytest.mark.parametrize(
    "target_in_each_mode", ["interpret-eager"], indirect=["target_in_each_mode"]
)
@pytest.mark.parametrize("max_table_size", [100, 10], ids=["in the kernel", "by XLA"])
def test_scatter_destinations_are_computed(max_table_size, target_in_each_mode, monkeypatch):
    """The cache ends inside page 5, and page 9 is outside it."""
    monkeypatch.setattr(launch_scatter, "get_max_table_size", lambda chip: max_table_size)
    cache, new_rows = make_normal(22, 1, 128, seed=0), make_normal(10, 1, 128, seed=1)
    tables = map(make_int32, ([[3, 0, 1], [9, 5, 2]], [1, 6, 10], [3, 3]))
    arguments = copy_to_jax((cache, new_rows, *tables))
    # Distinct kernels do not share compiled programs.
    function = hp.compile(helion.kernel(append_rows.fn), target_in_each_mode)
    cache[[15, 0, 1, 2, 3, 20, 21]] = new_rows[[1, 2, 3, 4, 5, 7, 8]]
    assert ("compute_slot_mapping(" in function.source(*arguments)) == (max_table_size == 10)
    assert np.array_equal(jax.jit(function)(*arguments), cache)


@pytest.mark.jax
@only_on_interpret
def test_traced_bounds_of_a_scatter_are_clamped_to_its_source(target):
    cache, new_rows = make_normal(12, 1, 128, seed=0), make_normal(5, 1, 128, seed=1)
    tables = map(make_int32, ([[2, 0, 1]], [2, 9], [0]))
    arguments = copy_to_jax((cache, new_rows, *tables))
    cache[8:11] = new_rows[2:]
    assert np.array_equal(jax.jit(hp.compile(append_rows, target))(*arguments), cache)


@helion.kernel
def score_pages(queries, keys, scales, table, lengths):
    out = queries.new_zeros([queries.size(0), 16 * table.size(1)])
    for b in hl.grid(queries.size(0)):
        for t in hl.tile(lengths[b]):
            slots = compute_slots(table, b, t.index, 16)
            out[b, t] = hl.dot(queries[b, :, :], keys[slots, :].T).sum(0) * scales[slots, 0]
    return out


@only_on_interpret
@pytest.mark.parametrize("max_resident_bytes", [0, pytest.param(2**20, marks=pytest.mark.slow)])
def test_arrays_with_one_page_table_share_descriptors(max_resident_bytes, target, monkeypatch):
    monkeypatch.setattr(paged_operands, "_MAX_RESIDENT_BYTES", max_resident_bytes)
    shapes = (2, 8, 128), (320, 128), (320, 1)
    queries, keys, scales = (make_normal(*shape, seed=i) for i, shape in enumerate(shapes))
    lengths, table = make_int32([150, 9]), torch.zeros(2, 16, dtype=torch.int32)
    table[0, :10], table[1, 0] = make_int32([18, 16, 14, 12, 10, 8, 1, 2, 3, 6]), 19
    arguments = queries, keys, scales, table, lengths
    function = hp.compile(helion.kernel(score_pages.fn), target, hp.Config(lanes=2))
    slots = (table[:, :, None] * 16 + torch.arange(16)).flatten(1)
    expected = torch.einsum("bhd,btd->bt", queries, keys[slots]) * scales[slots, 0]
    expected *= torch.arange(256) < lengths[:, None]
    torch.testing.assert_close(function(*arguments), expected, rtol=1e-4, atol=1e-4)
    source = function.source(*arguments)
    assert "[(keys_hbm, keys), (scales_hbm, scales)]" in source
    assert ("=ResidentBuffer.allocate" in source) == (max_resident_bytes > 0)


@pytest.mark.parametrize(
    "build_call",
    [
        pytest.param(partial(calls.build_sparse_mla, (2, 384)), id="sparse MLA"),
        pytest.param(partial(calls.build_paged_attention, TWO_DECODES), id="attention"),
    ],
)
@pytest.mark.slow
def test_xla_does_not_gather_scatter_or_sort(build_call):
    call = build_call()
    function = jax.jit(partial(call.function, target="tpu:v6e"))
    text = str(jax.make_jaxpr(function)(*call.arguments))
    assert "pallas_call[" in text
    assert [x for x in (" gather[", " scatter", " sort[") if x in text] == []


@pytest.mark.parametrize(
    ("token_shape", "is_copied"),
    [((576,), True), (get_cache_shape(1, 1, 576, "bfloat16")[2:], False)],
    ids=["576", "padded"],
)
@pytest.mark.slow
def test_xla_copies_only_an_unpadded_mla_cache(token_shape, is_copied):
    call = calls.build_dense_mla(TWO_DECODES, token_shape)
    function = partial(call.function, target="tpu:v6e")
    hazards = check_hardware_rules(function, *call.arguments, include_hazards=True)
    assert ["XLA copies" in hazard for hazard in hazards] == [True] * is_copied

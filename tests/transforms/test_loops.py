"""The transforms that restructure loops."""

import math

import pytest

from helion_pallas.errors import NotPipelinable
from helion_pallas.ir.build import apply, create_index_variable
from helion_pallas.ir.graph import replace_effects, substitute_nodes
from helion_pallas.ir.nest import AttentionLoopNest
from helion_pallas.ir.nodes import (
    Dot,
    Iota,
    Load,
    Permute,
    Reduce,
    Store,
    Tile,
    TileIndex,
)
from helion_pallas.transforms.canonicalize_loop_nest import canonicalize_loop_nest
from helion_pallas.transforms.clamp_loops import clamp_loops
from helion_pallas.transforms.drop_empty_loops import drop_empty_loops
from helion_pallas.transforms.fission_inner_loops import fission_inner_loops
from helion_pallas.transforms.hoist_invariants import hoist_invariants
from helion_pallas.transforms.pack_gqa import pack_gqa
from helion_pallas.transforms.simplify import simplify
from helion_pallas.transforms.specialize_trip_count import specialize_trip_count
from helion_pallas.transforms.split_heads import split_heads
from helion_pallas.transforms.split_kv import split_kv
from tests.transforms.builders import (
    BEGIN,
    END,
    HEAD,
    HEAD_COUNT,
    HEAD_DIM,
    KV_TILE,
    OUT,
    Q_TILE,
    SEQUENCE,
    SEQUENCE_COUNT,
    K,
    Q,
    V,
    build_attention,
    build_buffer,
    build_inner_loop,
    build_kernel,
    build_loop,
    build_nest,
    build_online_softmax,
    build_program,
    build_scores,
    build_state,
    build_tile_kernel,
    load_block,
    view_as_column,
    view_as_row,
)

ALL_HEADS_INDEX = (TileIndex(Q_TILE), Iota(HEAD_COUNT), Iota(HEAD_DIM))


def test_split_heads_adds_a_head_loop(assert_rewrite):
    block = Load(Q, ALL_HEADS_INDEX)
    row_sums = Permute(Reduce("sum", block, 2), (0, 1, None))
    kernel = build_tile_kernel(Store(OUT, ALL_HEADS_INDEX, apply("divide", block, row_sums)))
    assert_rewrite(kernel, split_heads(kernel))


def test_split_heads_rejects_a_reduction_over_heads():
    block = Load(Q, ALL_HEADS_INDEX)
    head_sums = Permute(Reduce("sum", block, 1), (0, None, 1))
    kernel = build_tile_kernel(Store(OUT, ALL_HEADS_INDEX, apply("divide", block, head_sums)))
    with pytest.raises(NotPipelinable, match="different heads"):
        split_heads(kernel)


def test_canonicalize_loop_nest_collapses_and_interchanges_head_loops(assert_rewrite):
    group = create_index_variable("g")
    head = apply("add", apply("multiply", group, 2), HEAD)
    store = Store(OUT, (TileIndex(Q_TILE), head, Iota(HEAD_DIM)), load_block(Q, Q_TILE))
    sequence_loop = build_loop(SEQUENCE, 0, SEQUENCE_COUNT, build_loop(Q_TILE, BEGIN, END, store))
    kernel = build_kernel(build_loop(group, 0, 2, build_loop(HEAD, 1, 3, sequence_loop)))
    assert_rewrite(kernel, canonicalize_loop_nest(kernel))


def test_canonicalize_loop_nest_rejects_a_reduction_over_the_stored_tile():
    block = load_block(Q, Q_TILE)
    kernel = build_nest(apply("divide", block, view_as_row(Reduce("sum", block, 0))))
    with pytest.raises(NotPipelinable, match="reduces over `tq`"):
        canonicalize_loop_nest(kernel)


def test_clamp_loops_limits_run_time_bounds_to_the_shortest_array(assert_rewrite):
    kernel = build_nest(load_block(build_buffer("short", (48, HEAD_COUNT, HEAD_DIM)), Q_TILE))
    assert_rewrite(kernel, clamp_loops(kernel))


def test_drop_empty_loops_replaces_a_result_by_its_initial_value(assert_rewrite):
    empty = build_buffer("empty", (0, HEAD_COUNT, HEAD_DIM))
    kernel = build_attention(build_scores(), values=load_block(empty, KV_TILE))
    assert_rewrite(kernel, drop_empty_loops(kernel))


def test_hoist_invariants_makes_scaled_queries_loop_carried(assert_rewrite):
    queries = apply("multiply", load_block(Q, Q_TILE), 0.3).replace(name="scaled_q")
    kernel = build_attention(build_scores(queries))
    assert_rewrite(kernel, hoist_invariants(kernel))


def test_hoist_invariants_keeps_a_plain_load_in_the_loop():
    kernel = build_attention(build_scores())
    assert hoist_invariants(kernel) is kernel


def test_fission_inner_loops_passes_a_result_through_scratch(assert_rewrite):
    row_max = build_state("row_max")
    new_max = apply("maximum", row_max, Reduce("max", build_scores(), 1))
    (final_max,) = build_inner_loop({row_max: (-math.inf, new_max)})
    second_tile = Tile(name="tv")
    scores = build_scores(keys=load_block(K, second_tile))
    weights = apply("subtract", scores, view_as_column(final_max))
    acc = build_state("acc", HEAD_DIM)
    new_acc = apply("add", acc, Dot(weights, load_block(V, second_tile)))
    (result,) = build_inner_loop({acc: (0.0, new_acc)}, second_tile)
    program = build_program(build_nest(result))
    (output,) = program.results
    output = output.replace(launch=fission_inner_loops(output.launch))
    assert_rewrite(program, program._replace(results=(output,)))


def split_inner_loop(launch):
    nest = AttentionLoopNest.from_kernel(launch.kernel)
    return split_kv(launch, nest.inner, [nest.sequences, nest.outer, nest.heads], num_splits=3)


def test_split_kv_combines_online_softmax_states(assert_rewrite):
    program = build_program(simplify(build_online_softmax(initial_sum=1.0)))
    (output,) = program.results
    output = output.replace(launch=split_inner_loop(output.launch))
    assert_rewrite(program, program._replace(results=(output,)))


def test_split_kv_keeps_a_loop_that_has_no_combiner():
    acc = build_state("acc", HEAD_DIM)
    decayed = apply("multiply", acc, 0.9)
    new_acc = apply("add", decayed, Dot(build_scores(), load_block(V, KV_TILE)))
    (result,) = build_inner_loop({acc: (0.0, new_acc)})
    (output,) = build_program(build_nest(result)).results
    assert split_inner_loop(output.launch) is output.launch


def test_pack_gqa_groups_heads_that_share_a_kv_head(assert_rewrite):
    kv_head = apply("floor_divide", HEAD, 2)
    scores = build_scores(keys=load_block(K, KV_TILE, kv_head))
    kernel = build_attention(scores, values=load_block(V, KV_TILE, kv_head))
    assert_rewrite(kernel, pack_gqa(kernel, max_group_size=8))


def test_pack_gqa_keeps_heads_that_have_their_own_keys():
    kernel = build_attention(build_scores())
    assert pack_gqa(kernel, max_group_size=8) is kernel


def replace_stores(kernel, effects):
    head_loop = AttentionLoopNest.from_kernel(kernel).heads
    replacements = {head_loop: head_loop.replace(effects=effects)}
    return replace_effects(kernel, substitute_nodes(kernel.effects, replacements))


def test_specialize_trip_count_of_zero_stores_the_initial_value(assert_rewrite):
    kernel = build_attention(build_scores())
    assert_rewrite(
        kernel,
        replace_stores(kernel, specialize_trip_count(0, AttentionLoopNest.from_kernel(kernel))),
    )


def test_specialize_trip_count_of_one_drops_the_accumulator(assert_rewrite):
    kernel = build_attention(build_scores())
    stores = specialize_trip_count(1, AttentionLoopNest.from_kernel(kernel))
    # The printer needs a loop that binds the KV tile, which is a free variable of the stores.
    assert_rewrite(kernel, replace_stores(kernel, (build_loop(KV_TILE, BEGIN, END, *stores),)))

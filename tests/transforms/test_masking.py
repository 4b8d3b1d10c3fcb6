"""The transforms that insert, analyze and lower masks."""

import pytest

from helion_pallas.ir.build import apply
from helion_pallas.ir.direct import Bind, Gather, Scatter
from helion_pallas.ir.graph import find_nodes, replace_effects, substitute_nodes
from helion_pallas.ir.nodes import Dot, Iota, Load, Loop, TileBound, TileIndex
from helion_pallas.ir.printer import format_ir
from helion_pallas.transforms.analyze_masks import analyze_masks, analyze_masks_of_each_loop
from helion_pallas.transforms.lower_tail_masks import lower_tail_masks, remove_tail_masks
from helion_pallas.transforms.mask_shifted_loads import mask_shifted_loads
from helion_pallas.transforms.mask_tails import mask_tails
from helion_pallas.transforms.simplify import simplify
from helion_pallas.transforms.widen_loop_bounds import widen_loop_bounds
from tests.transforms.builders import (
    BEGIN,
    END,
    HEAD,
    HEAD_DIM,
    KV_TILE,
    OUT,
    Q_TILE,
    Q,
    V,
    build_attention,
    build_causal_mask,
    build_inner_loop,
    build_loop,
    build_nest,
    build_online_softmax,
    build_scores,
    build_state,
    build_tile_kernel,
    load_block,
    view_as_column,
    view_as_row,
)


def build_causal_attention(fill=0.0):
    return build_attention(apply("where", build_causal_mask(), build_scores(), fill))


def test_mask_tails_masks_both_matmul_operands(assert_rewrite):
    kernel = build_attention(build_scores())
    assert_rewrite(kernel, mask_tails(kernel))


def test_mask_tails_masks_softmax_scores_before_the_exponential(assert_rewrite):
    kernel = build_online_softmax()
    assert_rewrite(kernel, simplify(mask_tails(kernel)))


def test_analyze_masks_derives_causal_block_predicates(assert_rewrite):
    kernel = build_causal_attention()
    assert_rewrite(kernel, analyze_masks(kernel))


def test_analyze_masks_ignores_a_mask_with_a_nonzero_fill():
    kernel = build_causal_attention(fill=1.0)
    assert analyze_masks(kernel) is kernel


def test_analyze_masks_requires_every_loop_carried_value_to_be_unchanged():
    masked_scores = apply("where", build_causal_mask(), build_scores(), 0.0)
    acc = build_state("acc", HEAD_DIM)
    new_acc = apply("add", acc, Dot(masked_scores, load_block(V, KV_TILE)))
    block_count = build_state("block_count", HEAD_DIM)
    updates = {acc: (0.0, new_acc), block_count: (0.0, apply("add", block_count, 1.0))}
    kernel = build_nest(apply("divide", *build_inner_loop(updates)))
    assert analyze_masks(kernel) is kernel


def build_accumulating_store(head=HEAD):
    """Build `out[tq, head, :] = out[tq, HEAD, :] + masked scores @ v` in the KV loop."""
    weights = apply("where", build_causal_mask(), build_scores(), 0.0)
    index = (view_as_column(TileIndex(Q_TILE)), HEAD, view_as_row(Iota(HEAD_DIM)))
    old = build_state("old", HEAD_DIM)
    total = apply("add", old, Dot(weights, load_block(V, KV_TILE)))
    load = Bind(old, Gather(OUT, index, None, old.shape))
    store = Scatter(OUT, (index[0], head, index[2]), None, total)
    return build_tile_kernel(build_loop(HEAD, 0, 2, build_loop(KV_TILE, 0, 64, load, store)))


def test_a_loop_that_accumulates_in_memory_gets_block_predicates(assert_rewrite):
    kernel = build_accumulating_store()
    assert_rewrite(kernel, analyze_masks_of_each_loop(kernel))


def test_a_loop_that_copies_to_another_address_skips_no_block():
    kernel = build_accumulating_store(head=apply("add", HEAD, 2))
    assert analyze_masks_of_each_loop(kernel).effects == kernel.effects


def test_lower_tail_masks_merges_the_tail_into_an_existing_select(assert_rewrite):
    kernel = mask_tails(build_causal_attention())
    assert_rewrite(kernel, replace_effects(kernel, lower_tail_masks(kernel.effects)))


def test_remove_tail_masks_inverts_mask_tails():
    kernel = build_causal_attention()
    masked_effects = mask_tails(kernel).effects
    assert format_ir(replace_effects(kernel, remove_tail_masks(masked_effects))) == format_ir(
        kernel
    )


def build_shifted_load():
    return Load(Q, (apply("subtract", TileIndex(Q_TILE), 1), HEAD, Iota(HEAD_DIM)))


def test_mask_shifted_loads_masks_a_load_under_a_select(assert_rewrite):
    is_first_row = view_as_column(apply("equal", TileIndex(Q_TILE), BEGIN))
    kernel = build_nest(apply("where", is_first_row, 0.0, build_shifted_load()))
    assert_rewrite(kernel, mask_shifted_loads(kernel))


def test_mask_shifted_loads_keeps_an_unguarded_load():
    kernel = build_nest(build_shifted_load())
    assert format_ir(mask_shifted_loads(kernel)) == format_ir(kernel)


Q_BEGIN, Q_END = TileBound(Q_TILE, "begin"), TileBound(Q_TILE, "end")


def get_inner_loop(kernel):
    (loop,) = (loop for loop in find_nodes(Loop, kernel.effects) if loop.index is KV_TILE)
    return loop


def replace_inner_bounds(kernel, begin, end):
    loop = get_inner_loop(kernel)
    effects = substitute_nodes(kernel.effects, {loop: loop.replace(begin=begin, end=end)})
    return simplify(replace_effects(kernel, effects))


def test_widen_loop_bounds_removes_a_bound_that_the_mask_implies(assert_rewrite):
    kernel = replace_inner_bounds(build_causal_attention(), BEGIN, Q_END)
    assert_rewrite(kernel, widen_loop_bounds(kernel))
    assert format_ir(widen_loop_bounds(kernel)) == format_ir(simplify(build_causal_attention()))


@pytest.mark.parametrize(
    ("begin", "end", "fill"),
    [
        (BEGIN, apply("subtract", Q_END, 1), 0.0),
        (BEGIN, Q_BEGIN, 0.0),
        (Q_BEGIN, END, 0.0),
        (BEGIN, Q_END, 1.0),
    ],
    ids=["one key short", "diagonal excluded", "lower bound", "nonzero fill"],
)
def test_widen_loop_bounds_keeps_a_bound_that_the_mask_does_not_imply(begin, end, fill):
    kernel = replace_inner_bounds(build_causal_attention(fill), begin, end)
    assert format_ir(widen_loop_bounds(kernel)) == format_ir(kernel)

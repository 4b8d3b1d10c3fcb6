"""The analyses and transforms that prepare any loop nest for its block maps."""

import pytest

from helion_pallas.analysis.loop_tree import LoopTree
from helion_pallas.ir.build import apply, create_index_variable
from helion_pallas.ir.direct import Gather, Scatter
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.host import Launch
from helion_pallas.ir.nodes import Iota, Load, Store, Tile, TileIndex
from helion_pallas.ir.ops import DType
from helion_pallas.pipelines import SEQUENTIAL_PASSES, run_passes
from helion_pallas.transforms.convert_accesses import convert_to_gather_scatter
from helion_pallas.transforms.interchange_loops import list_loop_orders
from helion_pallas.transforms.lower_lookups import lower_lookups
from helion_pallas.transforms.lower_row_gathers import find_page_size, lower_row_gathers
from helion_pallas.transforms.sink_head_loops import sink_head_loops
from helion_pallas.transforms.transpose_operands import transpose_operands
from tests.transforms.builders import (
    BEGIN,
    END,
    HEAD,
    HEAD_COUNT,
    HEAD_DIM,
    KV_TILE,
    OUT,
    Q_BLOCK_INDEX,
    Q_TILE,
    SEQUENCE,
    SEQUENCE_COUNT,
    TOKEN_COUNT,
    K,
    Q,
    build_attention,
    build_buffer,
    build_kernel,
    build_loop,
    build_nest,
    build_program,
    build_scores,
    build_tile_kernel,
)

INDICES = build_buffer("indices", (TOKEN_COUNT,), DType.INT32)


def lower_accesses(kernel):
    return run_passes(kernel, passes=SEQUENTIAL_PASSES)


def build_launch(kernel):
    (launch,) = find_nodes(Launch, build_program(lower_accesses(kernel)).results)
    return launch


def test_a_clamped_loop_is_in_bounds_only_for_its_own_offset():
    rows = apply("add", TileIndex(Q_TILE), BEGIN)
    kernel = lower_accesses(build_nest(Load(Q, (rows, HEAD, Iota(HEAD_DIM)))))
    tree = LoopTree(kernel)
    (load,) = (x for x in tree.axis_indices if x.buffer is Q)
    assert tree.is_in_bounds(load, 0)
    shifted = load.replace(index=(apply("add", load.index[0], 1), *load.index[1:]))
    tree = LoopTree(build_kernel(*kernel.effects, shifted))
    assert not tree.is_in_bounds(shifted, 0)


@pytest.mark.parametrize(("is_sequential", "expected_count"), [(False, 3), (True, 1)])
def test_only_parallel_loops_with_independent_bounds_are_interchanged(
    is_sequential, expected_count
):
    head = apply("multiply", HEAD, 0) if is_sequential else HEAD
    index = (TileIndex(Q_TILE), head, Iota(HEAD_DIM))
    kernel = lower_accesses(build_nest(Load(Q, Q_BLOCK_INDEX), index))
    assert len(list(list_loop_orders(kernel))) == expected_count


def test_sink_head_loops_keeps_the_state_of_each_head_in_scratch(assert_rewrite):
    (sequence_loop,) = build_attention(build_scores()).effects
    (store,) = find_nodes(Store, [sequence_loop])
    head_loop = build_loop(HEAD, 0, HEAD_COUNT, build_loop(Q_TILE, BEGIN, END, store))
    kernel = lower_accesses(build_kernel(build_loop(SEQUENCE, 0, SEQUENCE_COUNT, head_loop)))
    assert_rewrite(kernel, sink_head_loops(kernel))


def test_lower_lookups_loads_the_table_and_permutes_lanes(assert_rewrite):
    table, out = build_buffer("table", (10,)), build_buffer("out", (TOKEN_COUNT,))
    indices = Gather(INDICES, (TileIndex(Q_TILE),), None, (Q_TILE,))
    entries = Gather(table, (indices,), apply("greater", indices, 2), (Q_TILE,))
    kernel = build_tile_kernel(Scatter(out, (TileIndex(Q_TILE),), None, entries))
    assert_rewrite(kernel, lower_lookups(kernel))


@pytest.mark.parametrize(("page_divisor", "expected"), [(32, 32), (16, 1)])
def test_a_page_has_consecutive_rows(page_divisor, expected):
    position = create_index_variable("position")
    page = Gather(INDICES, (apply("floor_divide", position, page_divisor),), None, ())
    row = apply("add", apply("multiply", page, 32), apply("remainder", position, 32))
    assert find_page_size(row, position) == expected


def test_lower_row_gathers_selects_each_row_from_its_group(assert_rewrite):
    table, out = (build_buffer(name, (TOKEN_COUNT, HEAD_DIM)) for name in ("table", "out"))
    rows = Load(table, (Load(INDICES, (TileIndex(KV_TILE),)), Iota(HEAD_DIM)))
    store = Store(out, (TileIndex(KV_TILE), Iota(HEAD_DIM)), rows)
    launch = build_launch(build_kernel(build_loop(KV_TILE, 0, TOKEN_COUNT, store)))
    assert_rewrite(launch.kernel, lower_row_gathers(launch, lambda _: 8).kernel)


def test_transpose_operands_swaps_tokens_that_depend_on_the_head(assert_rewrite):
    tile = Tile(name="t")
    rows = apply("add", TileIndex(tile), Load(INDICES, (HEAD,)))
    index = (TileIndex(tile), HEAD, Iota(HEAD_DIM))
    store = Store(OUT, index, Load(K, (rows, HEAD, Iota(HEAD_DIM))))
    launch = build_launch(
        build_kernel(build_loop(HEAD, 0, HEAD_COUNT, build_loop(tile, 0, 16, store)))
    )
    transposed = transpose_operands(launch)
    assert_rewrite(launch.kernel, transposed.kernel)
    assert [x.shape for x in transposed.inputs] == [x.shape for x in transposed.buffers]


def test_a_while_loop_is_not_assumed_to_reach_its_limit():
    store = Store(OUT, (SEQUENCE, HEAD, Iota(HEAD_DIM)), Load(Q, (SEQUENCE, HEAD, Iota(HEAD_DIM))))
    loop = build_loop(HEAD, 0, 2**31 - 1, store).replace(condition=apply("less", HEAD, END))
    tree = LoopTree(convert_to_gather_scatter(build_kernel(build_loop(SEQUENCE, 0, 2, loop))))
    assert tree.estimate_length(tree.loops[HEAD]) == (8, 2**31 - 1)

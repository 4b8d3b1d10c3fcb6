"""Iterator types of hand-built loops, and a comparison with an enumeration of their accesses."""

import itertools
import random

import pytest

from helion_pallas.analysis.dependences import (
    IteratorType,
    has_disjoint_accesses,
    infer_iterator_types,
)
from helion_pallas.ir.build import apply, broadcast_to, create_index_variable, make_const
from helion_pallas.ir.direct import Bind, Gather, Scatter, TileSize
from helion_pallas.ir.nodes import (
    Iota,
    Load,
    Loop,
    LoopResult,
    Store,
    Tile,
    TileBound,
    TileIndex,
    Type,
    Var,
)
from helion_pallas.ir.ops import DType
from helion_pallas.transforms.clamp_loops import clamp_loops
from helion_pallas.transforms.convert_accesses import convert_to_gather_scatter
from helion_pallas.transforms.simplify import simplify
from tests.transforms.builders import (
    BEGIN,
    END,
    HEAD,
    KV_TILE,
    Q_TILE,
    SEQUENCE,
    build_attention,
    build_buffer,
    build_kernel,
    build_loop,
    build_online_softmax,
    build_scores,
    view_as_column,
    view_as_row,
)

PARALLEL, REDUCTION, SEQUENTIAL = IteratorType
VECTOR = build_buffer("vector", (64,))
MATRIX = build_buffer("matrix", (64, 64))
INDICES = build_buffer("indices", (64,), DType.INT32)
ZERO = make_const(0, DType.INT32)
ONE = make_const(1, DType.INT32)
ROWS = TileIndex(Q_TILE)
FIRST_ROW = TileBound(Q_TILE, "begin")


def build_store(buffer, *index):
    shape = tuple(dim for value in index for dim in value.shape)
    return Store(buffer, index, broadcast_to(make_const(1, buffer.dtype), shape))


def build_update(read_index, write_index):
    """Build the effects of `vector[write_index] = vector[read_index]`."""
    gather = Gather(VECTOR, (read_index,), None, read_index.shape)
    value = Var(gather.type)
    return Bind(value, gather), Scatter(VECTOR, (write_index,), None, value)


def infer_in_every_form(kernel, index):
    """Return the iterator type of `index`, which clamping and the access form must not change."""
    kernels = [kernel, clamp_loops(kernel)]
    kernels += [convert_to_gather_scatter(x) for x in kernels]
    (iterator_type,) = {infer_iterator_types(x)[index] for x in kernels}
    return iterator_type


def infer_inner_type(loop):
    return infer_in_every_form(build_kernel(build_loop(SEQUENCE, 0, 2, loop)), loop.index)


@pytest.mark.parametrize("kernel", [build_attention(build_scores()), build_online_softmax()])
def test_attention_is_parallel_but_for_its_reduction(kernel):
    expected = {SEQUENCE: PARALLEL, Q_TILE: PARALLEL, HEAD: PARALLEL, KV_TILE: REDUCTION}
    assert {index: infer_in_every_form(simplify(kernel), index) for index in expected} == expected


TILE_BODIES = {
    "own rows": ([build_store(VECTOR, ROWS)], PARALLEL),
    "shifted rows": ([build_store(VECTOR, apply("add", ROWS, BEGIN))], PARALLEL),
    "update of own rows": (build_update(ROWS, ROWS), PARALLEL),
    "first row": ([build_store(VECTOR, FIRST_ROW), build_store(VECTOR, ROWS)], PARALLEL),
    "tile id": (
        [build_store(VECTOR, apply("floor_divide", FIRST_ROW, TileSize(Q_TILE)))],
        PARALLEL,
    ),
    "separate columns": (
        [build_store(MATRIX, ROWS, ZERO), build_store(MATRIX, apply("add", ROWS, 1), ONE)],
        PARALLEL,
    ),
    "flat rows": (
        [
            build_store(
                VECTOR,
                apply("add", apply("multiply", view_as_column(ROWS), 4), view_as_row(Iota(4))),
            )
        ],
        PARALLEL,
    ),
    "nested tile": (
        [
            build_loop(
                KV_TILE,
                FIRST_ROW,
                TileBound(Q_TILE, "end"),
                build_store(VECTOR, TileIndex(KV_TILE)),
            )
        ],
        PARALLEL,
    ),
    "nested tile from zero": (
        [build_loop(KV_TILE, 0, TileBound(Q_TILE, "end"), build_store(VECTOR, TileIndex(KV_TILE)))],
        SEQUENTIAL,
    ),
    "one element": ([build_store(VECTOR, SEQUENCE)], SEQUENTIAL),
    "previous rows": (build_update(apply("subtract", ROWS, 1), ROWS), SEQUENTIAL),
    "run-time distance": (build_update(apply("add", ROWS, END), ROWS), SEQUENTIAL),
    "gathered rows": ([build_store(VECTOR, Load(INDICES, (ROWS,)))], SEQUENTIAL),
    "quotient": ([build_store(VECTOR, apply("floor_divide", FIRST_ROW, 16))], SEQUENTIAL),
    "local positions": ([build_store(VECTOR, apply("subtract", ROWS, FIRST_ROW))], SEQUENTIAL),
    "transposed stores": (
        [build_store(MATRIX, ROWS, Iota(64)), build_store(MATRIX, Iota(64), ROWS)],
        SEQUENTIAL,
    ),
    "invariant vector": (
        [
            build_store(
                VECTOR, apply("add", view_as_column(ROWS), view_as_row(Load(INDICES, (Iota(4),))))
            )
        ],
        SEQUENTIAL,
    ),
}


@pytest.mark.parametrize("name", TILE_BODIES)
def test_tile_loop_is_parallel_only_with_disjoint_accesses(name):
    effects, expected = TILE_BODIES[name]
    assert infer_inner_type(build_loop(Q_TILE, BEGIN, END, *effects)) is expected


def test_loop_with_state_and_a_store_or_without_a_combiner_is_sequential():
    state = Var(Type(DType.FLOAT32))
    initial = (make_const(0, DType.FLOAT32),)
    element = Load(MATRIX, (HEAD, ZERO))
    total = Loop(HEAD, BEGIN, END, (state,), initial, (apply("add", state, element),))
    product = total.replace(yields=(apply("multiply", state, element),))
    scan = total.replace(effects=(Store(VECTOR, (HEAD,), state),))
    assert infer_inner_type(scan) is SEQUENTIAL
    for loop, expected in ((total, REDUCTION), (product, SEQUENTIAL)):
        store = Store(VECTOR, (SEQUENCE,), LoopResult(loop, 0))
        assert (
            infer_in_every_form(build_kernel(build_loop(SEQUENCE, 0, 2, store)), HEAD) is expected
        )


def test_conditional_loop_is_sequential():
    loop = build_loop(HEAD, 0, 1, build_store(VECTOR, HEAD))
    assert infer_inner_type(loop.replace(condition=apply("less", BEGIN, END))) is SEQUENTIAL


def test_atomics_keep_the_order_of_a_top_level_loop_only_if_it_is_observable():
    def infer_type(scatter):
        return infer_iterator_types(build_kernel(build_loop(SEQUENCE, 0, 2, scatter)))[SEQUENCE]

    increment = Scatter(INDICES, (ZERO,), None, ONE, "add")
    ticket = increment.replace(old_value=Var(Type(DType.INT32)))
    assert infer_type(increment) is PARALLEL
    assert infer_type(ticket) is SEQUENTIAL
    assert infer_type(increment.replace(atomic="xchg")) is SEQUENTIAL
    assert infer_type(ticket.replace(index=(SEQUENCE,))) is PARALLEL
    assert not has_disjoint_accesses(build_loop(SEQUENCE, 0, 2, increment))
    assert infer_inner_type(build_loop(HEAD, 0, 2, increment)) is SEQUENTIAL


def test_iterator_types_match_enumerated_accesses():
    """Each store is `vector[stride * h + scale * j + offset]`, for `j` in a range of its own."""
    generator = random.Random(0)
    parallel_count = 0
    for _ in range(200):
        loops = []
        elements = [set() for _ in range(4)]
        for _ in range(generator.randint(1, 2)):
            stride = generator.choice([-4, 0, 1, 4, 4, 4])
            scale, offset, shift = (generator.randint(-1, 2) for _ in range(3))
            length = generator.randint(1, 5)
            inner = generator.choice([create_index_variable("j"), Tile(name="j")])
            position = TileIndex(inner) if isinstance(inner, Tile) else inner
            index = apply(
                "add", apply("multiply", HEAD, stride), apply("multiply", position, scale)
            )
            store = build_store(VECTOR, apply("add", index, offset))
            loops.append(build_loop(inner, shift, shift + length, store))
            for head, j in itertools.product(range(4), range(shift, shift + length)):
                elements[head].add(stride * head + scale * j + offset)
        if infer_inner_type(build_loop(HEAD, 0, 4, *loops)) is PARALLEL:
            parallel_count += 1
            assert all(a.isdisjoint(b) for a, b in itertools.combinations(elements, 2))
    assert parallel_count >= 20

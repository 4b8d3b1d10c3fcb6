"""The transforms that rewrite loads, stores and their indices."""

import pytest

from helion_pallas.errors import NotPipelinable
from helion_pallas.ir.build import apply, broadcast_to, make_const
from helion_pallas.ir.direct import Gather, Scatter
from helion_pallas.ir.host import Argument, Slice
from helion_pallas.ir.nodes import (
    Bitcast,
    Iota,
    Load,
    Reduce,
    Store,
    Tile,
    TileIndex,
    Type,
)
from helion_pallas.ir.ops import DType
from helion_pallas.ir.printer import format_ir
from helion_pallas.transforms.canonicalize_accesses import canonicalize_accesses
from helion_pallas.transforms.clamp_indices import clamp_indices
from helion_pallas.transforms.convert_accesses import (
    convert_to_block_access,
    convert_to_gather_scatter,
)
from helion_pallas.transforms.delinearize_indices import delinearize_indices
from helion_pallas.transforms.drop_empty_accesses import drop_empty_accesses
from helion_pallas.transforms.lower_scatters import lower_scatters
from helion_pallas.transforms.scalarize_batch_tiles import scalarize_batch_tiles
from helion_pallas.transforms.simplify import simplify
from helion_pallas.transforms.sink_views import sink_views
from tests.transforms.builders import (
    HEAD,
    HEAD_COUNT,
    HEAD_DIM,
    Q_TILE,
    SEQUENCE_COUNT,
    TOKEN_COUNT,
    K,
    Q,
    build_buffer,
    build_kernel,
    build_loop,
    build_nest,
    build_program,
    build_tile_kernel,
    load_block,
    view_as_column,
    view_as_row,
)

ROW_IDS = Load(build_buffer("row_ids", (TOKEN_COUNT,), DType.INT32), (TileIndex(Q_TILE),))
MATRIX = build_buffer("matrix", (TOKEN_COUNT, HEAD_DIM))
MATRIX_INDEX = (TileIndex(Q_TILE), Iota(HEAD_DIM))
BROADCAST_INDEX = (view_as_column(TileIndex(Q_TILE)), view_as_row(Iota(HEAD_DIM)))
BLOCK_SHAPE = (Q_TILE, HEAD_DIM)


def test_clamp_indices_clamps_only_a_data_dependent_scalar(assert_rewrite):
    head = Load(build_buffer("head_map", (HEAD_COUNT,), DType.INT32), (HEAD,))
    kernel = build_nest(load_block(Q, Q_TILE, head))
    assert_rewrite(kernel, clamp_indices(kernel))


def test_clamp_indices_saturates_a_page_id(assert_rewrite):
    page_table = build_buffer("page_table", (4,), DType.INT32)
    token_indices = TileIndex(Q_TILE)
    page_ids = Load(page_table, (apply("floor_divide", token_indices, 16),), name="page_ids")
    rows = apply("add", apply("multiply", page_ids, 16), apply("remainder", token_indices, 16))
    kernel = build_nest(Load(K, (rows, HEAD, Iota(HEAD_DIM))))
    assert_rewrite(kernel, clamp_indices(kernel))


def test_clamp_indices_rejects_a_static_index_out_of_bounds():
    kernel = build_nest(load_block(Q, Q_TILE, apply("add", HEAD, 1)))
    with pytest.raises(ValueError, match=f"position {HEAD_COUNT} of axis 1"):
        clamp_indices(kernel)


def test_convert_to_gather_scatter_broadcasts_indices(assert_rewrite):
    source = build_buffer("source", MATRIX.shape)
    kernel = build_tile_kernel(Store(MATRIX, MATRIX_INDEX, Load(source, MATRIX_INDEX)))
    assert_rewrite(kernel, convert_to_gather_scatter(kernel))


def test_convert_to_block_access_converts_only_the_unmasked_access(assert_rewrite):
    mask = view_as_row(apply("less", Iota(HEAD_DIM), 3))
    gather = Gather(build_buffer("source", MATRIX.shape), BROADCAST_INDEX, mask, BLOCK_SHAPE)
    kernel = build_tile_kernel(Scatter(MATRIX, BROADCAST_INDEX, None, gather))
    assert_rewrite(kernel, simplify(convert_to_block_access(kernel)))


def test_drop_empty_accesses_reads_zeros_and_removes_stores(assert_rewrite):
    source = build_buffer("empty_source", (0, HEAD_DIM))
    destination = build_buffer("empty_destination", (0, HEAD_DIM))
    gather = Gather(source, BROADCAST_INDEX, None, BLOCK_SHAPE)
    kernel = build_tile_kernel(
        Scatter(MATRIX, BROADCAST_INDEX, None, gather),
        Scatter(destination, BROADCAST_INDEX, None, gather),
    )
    assert_rewrite(kernel, drop_empty_accesses(kernel))


def build_flat_copy(row_stride):
    """Build a copy of `flat[row * row_stride + column]`, for `HEAD_DIM` columns, to `MATRIX`."""
    rows, columns = BROADCAST_INDEX
    flat_index = apply("add", apply("multiply", rows, row_stride), columns)
    flat = build_buffer("flat", (TOKEN_COUNT * HEAD_DIM,))
    gather = Gather(flat, (flat_index,), None, BLOCK_SHAPE)
    return build_tile_kernel(Scatter(MATRIX, BROADCAST_INDEX, None, gather))


def test_delinearize_indices_recovers_rows_and_columns(assert_rewrite):
    kernel = build_flat_copy(row_stride=HEAD_DIM)
    delinearized, reshaped_buffers = delinearize_indices(kernel)
    assert [buffer.shape for buffer in reshaped_buffers.values()] == [(TOKEN_COUNT, HEAD_DIM)]
    assert_rewrite(kernel, delinearized)


def test_delinearize_indices_keeps_overlapping_rows():
    kernel = build_flat_copy(row_stride=HEAD_DIM // 2)
    delinearized, reshaped_buffers = delinearize_indices(kernel)
    assert reshaped_buffers == {}
    assert format_ir(delinearized) == format_ir(kernel)


def test_canonicalize_accesses_reshapes_a_flat_operand(assert_rewrite):
    program = build_program(build_flat_copy(row_stride=HEAD_DIM))
    assert_rewrite(program, canonicalize_accesses(program))


def test_scalarize_batch_tiles_makes_lengths_scalars(assert_rewrite):
    batch_tile = Tile(name="tb")
    lengths_buffer = build_buffer("lengths", (SEQUENCE_COUNT,), DType.INT32)
    lengths = Gather(lengths_buffer, (TileIndex(batch_tile),), None, (batch_tile,))
    sequences = view_as_column(TileIndex(batch_tile))
    tokens = view_as_row(TileIndex(Q_TILE))
    mask = apply("less", tokens, view_as_column(lengths))
    ones = broadcast_to(make_const(1.0, DType.FLOAT32), (batch_tile, Q_TILE))
    padded = build_buffer("padded", (SEQUENCE_COUNT, TOKEN_COUNT))
    scatter = Scatter(padded, (sequences, tokens), mask, ones)
    token_loop = build_loop(Q_TILE, 0, Reduce("max", lengths, 0), scatter)
    kernel = build_kernel(build_loop(batch_tile, 0, SEQUENCE_COUNT, token_loop))
    assert_rewrite(kernel, scalarize_batch_tiles(kernel))


def test_lower_scatters_computes_a_slot_mapping(assert_rewrite):
    source = load_block(K, Q_TILE)
    program = build_program(build_nest(source, index=(ROW_IDS, *source.index[1:])))
    assert_rewrite(program, lower_scatters(program))


def test_lower_scatters_rejects_computed_rows():
    source = load_block(K, Q_TILE)
    kernel = build_nest(apply("negative", source), index=(ROW_IDS, *source.index[1:]))
    with pytest.raises(NotPipelinable, match="whole rows"):
        lower_scatters(build_program(kernel))


def test_sink_views_slices_and_bitcasts_gathered_rows(assert_rewrite):
    cache = Argument(Type(DType.UINT8, (TOKEN_COUNT, 48)), name="cache")
    view = Bitcast(Slice(cache, 1, range(16, 48)), DType.FLOAT32)
    scales = build_buffer("scales", view.shape)
    gather = Load(scales, (ROW_IDS, Iota(HEAD_DIM)))
    program = build_program(build_tile_kernel(Store(MATRIX, MATRIX_INDEX, gather)), {scales: view})
    assert_rewrite(program, sink_views(program))

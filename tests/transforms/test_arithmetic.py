"""The transforms that rewrite arithmetic."""

from helion_pallas.ir.build import apply, broadcast_to, cast_to_index, make_const
from helion_pallas.ir.direct import Scatter
from helion_pallas.ir.nodes import (
    Cast,
    Load,
    Permute,
    Store,
    TileIndex,
)
from helion_pallas.ir.ops import DType
from helion_pallas.ir.printer import format_ir
from helion_pallas.transforms.defer_scales import defer_scales
from helion_pallas.transforms.mask_tails import mask_tails
from helion_pallas.transforms.narrow_int64 import narrow_int64
from helion_pallas.transforms.simplify import simplify
from helion_pallas.transforms.split_int64 import split_int64
from helion_pallas.transforms.transpose_tiles import transpose_tiles
from tests.transforms.builders import (
    HEAD,
    Q_TILE,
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
    load_block,
)


def test_simplify_merges_only_commutative_operations(assert_rewrite):
    x, y = load_block(Q, Q_TILE), load_block(K, Q_TILE)
    sums = apply("maximum", apply("add", x, y), apply("add", y, x))
    differences = apply("maximum", apply("subtract", x, y), apply("subtract", y, x))
    kernel = build_nest(apply("divide", sums, differences))
    assert_rewrite(kernel, simplify(kernel))


def test_simplify_folds_identities_except_float_addition_of_zero(assert_rewrite):
    block = load_block(Q, Q_TILE, apply("add", HEAD, apply("subtract", 2, 2)))
    transposed_twice = Permute(Permute(block, (1, 0)), (1, 0))
    kernel = build_nest(apply("add", apply("multiply", transposed_twice, 1.0), 0.0))
    assert_rewrite(kernel, simplify(kernel))


def test_simplify_drops_only_implicit_rounding(assert_rewrite):
    def round_to_bfloat16(buffer, implicit):
        return Cast(Cast(load_block(buffer, Q_TILE), DType.BFLOAT16, implicit), DType.FLOAT32)

    operands = round_to_bfloat16(Q, implicit=True), round_to_bfloat16(K, implicit=False)
    kernel = build_nest(apply("add", *operands))
    assert_rewrite(kernel, simplify(kernel))


def test_defer_scales_moves_a_power_of_two_after_the_matmul(assert_rewrite):
    kernel = build_attention(apply("multiply", build_scores(), 0.5))
    assert_rewrite(kernel, defer_scales(kernel))


def test_defer_scales_keeps_a_factor_that_would_change_rounding():
    kernel = build_attention(apply("multiply", build_scores(), 0.3))
    assert format_ir(defer_scales(kernel)) == format_ir(kernel)


def test_transpose_tiles_swaps_matmul_operands_and_mask_axes(assert_rewrite):
    kernel = mask_tails(build_attention(build_scores()))
    assert_rewrite(kernel, transpose_tiles(kernel))


INT64_INPUT = build_buffer("x", (TOKEN_COUNT,), DType.INT64)
INT64_OUTPUT = build_buffer("out", (TOKEN_COUNT,), DType.INT64)
TILE_INDEX = (TileIndex(Q_TILE),)


def test_narrow_int64_narrows_loop_bounds_and_keeps_data(assert_rewrite):
    lengths = build_buffer("lengths", (1,), DType.INT64)
    end = cast_to_index(Load(lengths, (make_const(0, DType.INT32),)))
    store = Store(INT64_OUTPUT, TILE_INDEX, apply("negative", Load(INT64_INPUT, TILE_INDEX)))
    program = build_program(build_kernel(build_loop(Q_TILE, 0, end, store)))
    assert_rewrite(program, narrow_int64(program))


def test_split_int64_propagates_the_carry_of_an_addition(assert_rewrite):
    total = apply("add", Load(INT64_INPUT, TILE_INDEX), 2**32 + 5)
    program = build_program(build_tile_kernel(Store(INT64_OUTPUT, TILE_INDEX, total)))
    assert_rewrite(program, split_int64(program))


def test_split_int64_propagates_the_carry_of_an_atomic_addition(assert_rewrite):
    increment = broadcast_to(make_const(5, DType.INT64), (Q_TILE,))
    program = build_program(
        build_tile_kernel(Scatter(INT64_OUTPUT, TILE_INDEX, None, increment, "add"))
    )
    assert_rewrite(program, split_int64(program))

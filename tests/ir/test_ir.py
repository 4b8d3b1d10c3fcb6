"""The IR's invariants, and the IR that the whole pipeline produces for attention kernels."""

import pytest
import torch

import helion_pallas as hp
from helion_pallas.errors import Location
from helion_pallas.ir.build import apply, create_index_variable, make_const
from helion_pallas.ir.nodes import (
    Buffer,
    Dot,
    Elementwise,
    Iota,
    IRError,
    Kernel,
    Load,
    Loop,
    Store,
    Tile,
    TileIndex,
    Type,
)
from helion_pallas.ir.ops import DType
from helion_pallas.ir.verify import verify_kernel
from tests import kernels

X, OUT = (Buffer(Type(DType.FLOAT32, (100, 1, 128)), name=name) for name in ("x", "out"))
TILE = Tile(name="t")
ZERO = make_const(0, DType.INT32)
INDEX = (TileIndex(TILE), ZERO, Iota(128))
ROWS = Load(X, INDEX)


def build_store_kernel(value, buffer=OUT):
    loop = Loop(TILE, ZERO, make_const(100, DType.INT32), effects=(Store(buffer, INDEX, value),))
    return Kernel("example", (loop,), Location(__file__, 1))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Elementwise("add", (ROWS, ZERO)), "share a dtype"),
        (lambda: Elementwise("add", (Iota(3), Iota(4))), "shapes must broadcast"),
        (lambda: Dot(ROWS, ROWS, name="s"), "<Dot s>: contracted dimensions must match"),
        (lambda: Store(OUT, INDEX, ZERO), "value must have the type of the access"),
        (
            lambda: verify_kernel(
                build_store_kernel(apply("add", ROWS, create_index_variable("i")))
            ),
            "<Var i>.* outside its loop",
        ),
        (
            lambda: verify_kernel(build_store_kernel(ROWS, X)),
            "writes x, which the kernel also reads",
        ),
    ],
)
def test_a_malformed_graph_raises_an_error_that_names_the_node(build, message):
    with pytest.raises(IRError, match=message):
        build()


def compile_to_ir(kernel, dtype=torch.float32):
    x, offsets = torch.zeros(100, 4, 128, dtype=dtype), torch.tensor([0, 40, 100])
    return hp.compile(kernel).ir(x, x, x, offsets, offsets, 1.0)


def get_loop_indices(text):
    return [line.split()[1] for line in text.splitlines() if line.lstrip().startswith("for ")]


@pytest.mark.parametrize("kernel", kernels.ATTENTION, ids=lambda kernel: kernel.name)
def test_every_form_of_attention_gets_the_canonical_nest(kernel):
    text = compile_to_ir(kernel)
    assert get_loop_indices(text) == ["b", "tq", "h", "tk"]
    assert "[4," not in text  # No value has a head axis left.


def test_both_sides_of_a_contraction_over_a_tile_are_masked():
    assert compile_to_ir(kernels.all_heads).count("boundarymask") == 2


def test_a_bfloat16_matmul_is_not_rounded_before_accumulation():
    """Only the attention weights and the stored result are cast."""
    assert compile_to_ir(kernels.all_heads, torch.bfloat16).count("= cast(") == 2


def test_loop_invariant_arithmetic_is_carried_unchanged():
    (header,) = (
        line for line in compile_to_ir(kernels.online_softmax).splitlines() if "for tk" in line
    )
    assert header.count(" = ") == 4  # The row maximum, row sum, accumulator and the scaled queries.

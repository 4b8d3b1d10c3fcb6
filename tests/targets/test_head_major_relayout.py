"""The TPU lowering of the strided head-major relayout matches the interpreter's lowering."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from benchmarks.inputs.serving_calls import FP8, build_paged_attention
from benchmarks.inputs.serving_mixes import MIXES
from helion_pallas.perf import check_hardware_rules
from helion_pallas.targets.pallas.support.heads import HeadMajorBuffer, relayout_strided
from helion_pallas.targets.support.tiles import Tile

ROWS = 32


def run_head_copy(x, merge, interpret):
    """Return `x` after `relayout_strided`, in the form that `interpret` selects.

    Only the plain interpreter can run ref bitcasts, and only the TPU interpreter runs our kernels.
    """
    tile, shape = Tile(0, ROWS, 0, ROWS), (x.shape[1], x.shape[0], 128)

    def kernel(source, target, head_major):
        if merge:
            head_major[:, tile] = source[...]
        relayout_strided(target if merge else source, head_major, tile, 0, merge, interpret)
        if not merge:
            target[...] = head_major[:, tile]

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(shape, x.dtype),
        scratch_shapes=[HeadMajorBuffer.allocate(x.shape[0 if merge else 1], ROWS, 128, x.dtype)],
        interpret=pltpu.InterpretParams() if interpret else True,
    )(x)


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize(
    ("heads", "dtype"),
    [(2, jnp.bfloat16), (8, jnp.bfloat16), (4, jnp.float32), (8, jnp.float8_e5m2)],
)
def test_both_lowerings_are_bitwise_equal(heads, dtype, merge):
    shape = (heads, ROWS, 128) if merge else (ROWS, heads, 128)
    x = jnp.asarray(np.random.default_rng(0).normal(size=shape), dtype)
    x = x.at[0, 0, :3].set(jnp.array([jnp.inf, -0.0, jnp.nan], dtype))
    expected = np.asarray(x).swapaxes(0, 1).tobytes()
    assert np.asarray(run_head_copy(x, merge, interpret=False)).tobytes() == expected
    assert np.asarray(run_head_copy(x, merge, interpret=True)).tobytes() == expected


@pytest.mark.parametrize("interpret", [False, True])
def test_the_padding_of_a_row_is_skipped(interpret):
    tile = Tile(0, ROWS, 0, ROWS)

    def kernel(source, target, head_major):
        relayout_strided(source, head_major, tile, 0, False, interpret)
        target[...] = head_major[:, tile]

    x = jnp.asarray(np.random.default_rng(0).normal(size=(ROWS, 5, 2, 128)), jnp.bfloat16)
    actual = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((8, ROWS, 128), x.dtype),
        scratch_shapes=[HeadMajorBuffer.allocate(8, ROWS, 128, x.dtype)],
        interpret=pltpu.InterpretParams() if interpret else True,
    )(x)
    np.testing.assert_array_equal(actual, x[:, :4].reshape(ROWS, 8, 128).swapaxes(0, 1))


@pytest.mark.parametrize("dtype", ["bfloat16", FP8])
@pytest.mark.slow
def test_paged_attention_has_no_bank_conflicts_bounds_checks_or_large_gathers(dtype):
    """Its cache rows have a stride of 16 words unless they are padded."""
    call = build_paged_attention(MIXES["short decodes"], dtype)
    function = functools.partial(call.function, target="tpu:7x")
    hazards = check_hardware_rules(function, *call.arguments, chip="7x", include_hazards=True)
    for phrase in ("bank conflicts", "bounds checks", "XLA"):
        assert [hazard for hazard in hazards if phrase in hazard] == []

"""`hp.count` and `hp.estimate` follow integer vectors, and limit the work of a simulation."""

import functools

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import helion_pallas as hp
from helion_pallas.perf import work_budget

TILE = jax.ShapeDtypeStruct((8, 128), jnp.float32)
MATMUL_FLOPS = 2 * 8 * 128 * 8
VALUES = np.random.default_rng(0).integers(-50, 50, (8, 128), dtype=np.int32)


def count_matmul_calls(body, values=VALUES):
    """Count the calls of `run_matmul` in `body(run_matmul, values_ref, scratch_ref)`."""

    def kernel(values_ref, x_ref, out_ref, scratch_ref):
        def run_matmul():
            out_ref[:, :8] = x_ref[...] @ x_ref[...].T

        body(run_matmul, values_ref, scratch_ref)

    call = pl.pallas_call(kernel, TILE, scratch_shapes=[pltpu.VMEM((8, 128), jnp.int32)])
    return hp.count(call, values, TILE).flops // MATMUL_FLOPS


def count_iterations(compute_trip_count, values=VALUES):
    def body(run_matmul, values_ref, scratch_ref):
        pl.loop(0, compute_trip_count(values_ref, scratch_ref))(lambda _: run_matmul())

    return count_matmul_calls(body, values)


@pytest.mark.parametrize(
    "compute_vector",
    [
        lambda x: jnp.where(x > 7, x * x, -x),
        lambda x: (x // 3 % 5) ^ (x >> 1),
        lambda x: x * 2**30 * 2 + (x * (2**31 - 1)).sum(0, keepdims=True),
        lambda x: jnp.concatenate([x[:3], x[5:]]).T.reshape(6, 128)[1:4, 7:20],
        lambda x: x.max(1, keepdims=True) - x.min(0) + lax.broadcasted_iota(jnp.int32, x.shape, 1),
        lambda x: ((x > 0) & (x < 9)).any(0).astype(jnp.int32) + x.astype(jnp.uint8)[0],
        lambda x: lax.fori_loop(0, 3, lambda i, y: lax.cond(i == 1, lambda: y, lambda: y + x), x),
    ],
    ids=["select", "bits", "overflow", "data movement", "reductions", "conversions", "carries"],
)
def test_a_trip_count_from_integer_vectors_matches_jax(compute_vector):
    def compute_checksum(x):
        vector = compute_vector(x).reshape(1, -1)
        return (vector * (1 + lax.iota(jnp.int32, vector.size))).sum() % 100_003

    expected = jax.jit(compute_checksum)(VALUES)
    assert count_iterations(lambda x, _: compute_checksum(x[...])) == expected


def test_only_the_stored_elements_of_a_buffer_are_known():
    def sum_rows(row_count, values_ref, scratch_ref):
        scratch_ref[:2, :] = jnp.abs(values_ref[pl.ds(1, 2, 3), :])
        is_selected = lax.broadcasted_iota(jnp.int32, (8, 128), 0) < row_count
        return jnp.where(is_selected, pltpu.roll(scratch_ref[...], 5, 1), 0)[:, 5].sum()

    assert count_iterations(functools.partial(sum_rows, 2)) == np.abs(VALUES[[1, 4], 0]).sum()
    with pytest.raises(ValueError, match="depends on unknown data"):
        count_iterations(functools.partial(sum_rows, 3))


@helion.kernel
def gather_rows(table, indices):
    out = table.new_empty([indices.size(0), table.size(1)])
    for t in hl.tile(indices.size(0)):
        out[t, :] = table[indices[t], :] + table[0, :][None, :].cumsum(1)
    return out


@pytest.mark.filterwarnings("ignore::helion_pallas.PerformanceWarning")
def test_a_gather_reads_the_cache_lines_that_its_indices_select():
    # With an odd row count, the table cannot be viewed as groups of rows, so it gets a cache.
    table = jax.ShapeDtypeStruct((2**20 + 1, 256), "float32")
    on_chip = hp.compile(gather_rows, "tpu:v6e")
    scattered = 8 * np.arange(300, dtype=np.int32)
    one_line, many_lines = (hp.count(on_chip, table, x) for x in (0 * scattered, scattered))
    # Each index after the first is in a cache line of its own.
    assert many_lines.dmas - one_line.dmas >= 299
    assert many_lines.read_bytes - one_line.read_bytes == (many_lines.dmas - one_line.dmas) * 8192
    with pytest.raises(ValueError, match="depends on unknown data"):
        hp.estimate(on_chip, table, jax.ShapeDtypeStruct((300,), "int32"))


def test_iterations_after_the_last_store_are_multiplied_and_not_executed():
    def body(run_matmul, _, scratch_ref):
        scratch_ref[0, 0] = 0

        @pl.loop(0, 10**9)
        def _(_):
            @pl.when(scratch_ref[0, 0] < 3)
            def _():
                scratch_ref[0, 0] += 1

            pl.when(scratch_ref[0, 0] == 3)(run_matmul)

    assert count_matmul_calls(body) == 10**9 - 2


@pytest.fixture
def small_work_limit(monkeypatch):
    monkeypatch.setattr(work_budget, "SIMULATION_WORK_LIMIT", 300_000)


@pytest.mark.usefixtures("small_work_limit")
def test_too_many_iterations_are_rejected():
    def loop_over_index(run_matmul, *_):
        pl.loop(0, 10**9)(lambda i: pl.when(i % 2 == 0)(run_matmul))

    def loop_forever(run_matmul, *_):
        lax.while_loop(lambda x: x == 0, lambda x: (run_matmul(), x)[1], 0)

    for body in (loop_over_index, loop_forever):
        with pytest.raises(ValueError, match=r"too many loop iterations.*Pass a part of the batch"):
            count_matmul_calls(body)
    for host_loop in (
        lambda x: lax.fori_loop(0, 10**9, lambda _, x: x + 1, x),
        lambda x: lax.while_loop(lambda _: True, lambda x: x + 1, x),
    ):
        with pytest.raises(ValueError, match="too many loop iterations"):
            hp.estimate(host_loop, TILE)


@pytest.mark.usefixtures("small_work_limit")
def test_the_tuner_skips_a_config_with_too_many_iterations():
    def copy_rows(x, *, target, config):
        # `transpose=True` stands for a config with small tiles.
        row_count = 8 if config.transpose else len(x) // 2
        spec = pl.BlockSpec((row_count, 128), lambda i: (i, 0))

        def kernel(x_ref, out_ref):
            out_ref[...] = x_ref[...]

        grid = (len(x) // row_count,)
        out_shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(kernel, out_shape, grid=grid, in_specs=[spec], out_specs=spec)(x)

    x = jax.ShapeDtypeStruct((1 << 15, 128), "float32")
    assert not hp.tune(copy_rows, x, target="tpu:v6e").config.transpose
    with pytest.raises(ValueError, match="too many loop iterations"):
        hp.tune(copy_rows, x, target="tpu:v6e", config=hp.Config(transpose=True))

"""Exact counts on small Pallas kernels, each derived by hand."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from helion_pallas.perf import Counts, count

HBM = pl.BlockSpec(memory_space=pl.ANY)
SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)
TILE_BYTES = 8 * 128 * 4
TILE_FLOPS = 2 * 8 * 128 * 128


def make_f32_shape(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def make_bf16_shape(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def make_int32_array(*values):
    return np.array(values, np.int32)


def copy_block(x, out):
    out[...] = x[...]


def copy_sequences(offsets, x, **options):
    """Copy each sequence through VMEM, with DMAs of its exact length."""

    def kernel(offsets, x, out, scratch):
        @pl.loop(0, offsets.shape[0] - 1)
        def _(i):
            rows = pl.ds(offsets[i], offsets[i + 1] - offsets[i])
            vmem_rows = scratch["rows"].at[pl.ds(0, rows.size)]
            for source, destination in ((x.at[rows], vmem_rows), (vmem_rows, out.at[rows])):
                pltpu.async_copy(source, destination, scratch["done"]).wait()

    scratch = {"rows": pltpu.VMEM((64, *x.shape[1:]), x.dtype), "done": pltpu.SemaphoreType.DMA}
    return pl.pallas_call(
        kernel, x, in_specs=[SMEM, HBM], out_specs=HBM, scratch_shapes=[scratch], **options
    )(offsets, x)


def count_matmul_calls(body, *tables):
    """Return how often `body(run_matmul, *tables, smem_scratch)` calls `run_matmul`."""

    def kernel(*refs):
        *table_refs, out, smem_scratch = refs

        def run_matmul():
            out[...] = out[...] @ jnp.ones((128, 128))

        body(run_matmul, *table_refs, smem_scratch)

    call = pl.pallas_call(
        kernel,
        make_f32_shape(8, 128),
        in_specs=[SMEM] * len(tables),
        scratch_shapes=[pltpu.SMEM((4,), jnp.int32)],
    )
    return count(call, *tables).flops / TILE_FLOPS


def repeat_action(trip_count, action):
    pl.loop(0, trip_count)(lambda _: action())


@pytest.mark.parametrize("interpret", [False, pltpu.InterpretParams()], ids=["tpu", "interpret"])
def test_dmas_of_run_time_size(interpret):
    f = functools.partial(copy_sequences, interpret=interpret)
    counts = count(f, make_int32_array(0, 5, 5, 42), make_bf16_shape(100, 3, 64))
    payload = 42 * 3 * 64 * 2
    assert counts == Counts(
        "v6e",
        read_bytes=payload + 16,
        written_bytes=payload,
        # Three heads take four rows, 64 columns take 128, and four offsets take 128.
        padded_bytes=2 * (42 * 4 * 128 * 2) + 512,
        table_bytes=16,
        dmas=1 + 2 * 3,
        vmem_bytes=64 * 4 * 128 * 2,
        smem_bytes=512,
        kernels=1,
    )
    assert counts.seconds == (2 * payload + 16) / 1640e9


def test_arguments_may_be_jax_or_torch():
    expected = count(copy_sequences, make_int32_array(0, 7), make_bf16_shape(9, 2, 128))
    tensors = torch.tensor([0, 7]), torch.empty(9, 2, 128, dtype=torch.bfloat16)
    arrays = jnp.array([0, 7]), jnp.zeros((9, 2, 128), jnp.bfloat16)
    assert count(copy_sequences, *tensors) == count(copy_sequences, *arrays) == expected


def test_column_slices_through_reshaped_and_bitcast_refs():
    def kernel(x, out, words, done):
        pltpu.async_copy(x.bitcast(jnp.uint32).at[pl.ds(3, 2), :, pl.ds(128, 128)], words, done)
        pltpu.async_copy(words.reshape(16, 128), out, done)

    scratch = [pltpu.VMEM((2, 8, 128), jnp.uint32), pltpu.SemaphoreType.DMA]
    out = jax.ShapeDtypeStruct((16, 128), jnp.uint32)
    call = pl.pallas_call(kernel, out, in_specs=[HBM], out_specs=HBM, scratch_shapes=scratch)
    counts = count(call, make_bf16_shape(10, 16, 256))
    assert (counts.read_bytes, counts.written_bytes) == (2 * TILE_BYTES, 2 * TILE_BYTES)


def test_a_window_moves_only_when_its_index_changes():
    def kernel(a, b, out):
        out[...] += a[...] @ b[...]

    call = pl.pallas_call(
        kernel,
        make_f32_shape(16, 128),
        grid=(2, 3),
        in_specs=[
            pl.BlockSpec((8, 128), lambda i, j: (i, j)),
            pl.BlockSpec((128, 128), lambda i, j: (j // 2, 0)),
        ],
        out_specs=pl.BlockSpec((8, 128), lambda i, j: (i, 0)),
    )
    counts = count(call, make_f32_shape(16, 384), make_f32_shape(256, 128))
    assert counts.read_bytes == 6 * TILE_BYTES + 4 * 16 * TILE_BYTES
    assert counts.written_bytes == 2 * TILE_BYTES
    assert counts.dmas == 6 + 4 + 2
    assert counts.flops == 6 * TILE_FLOPS
    assert counts.vmem_bytes == 2 * (TILE_BYTES + 16 * TILE_BYTES + TILE_BYTES)


def test_edge_blocks_move_only_what_the_array_has():
    spec = pl.BlockSpec((16, 128), lambda i: (i, 0))
    call = pl.pallas_call(
        copy_block, make_f32_shape(35, 128), grid=(3,), in_specs=[spec], out_specs=spec
    )
    counts = count(call, make_f32_shape(35, 128))
    assert (counts.read_bytes, counts.written_bytes) == (35 * 512, 35 * 512)


@pytest.mark.parametrize(("steps", "reads", "writes"), [(0, 0, 0), (2, 1, 2), (4, 3, 4)])
def test_dynamic_grid_with_prefetched_block_indices(steps, reads, writes):
    def gather_pages(steps, pages, x):
        grid = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(steps,),
            in_specs=[pl.BlockSpec((None, 8, 128), lambda i, pages: (pages[i], 0, 0))],
            out_specs=pl.BlockSpec((None, 8, 128), lambda i, pages: (i, 0, 0)),
        )
        return pl.pallas_call(lambda _, x, out: copy_block(x, out), x, grid_spec=grid)(pages, x)

    counts = count(
        gather_pages, np.int32(steps), make_int32_array(3, 3, 0, 3), make_f32_shape(4, 8, 128)
    )
    assert (counts.read_bytes, counts.written_bytes) == (
        16 + reads * TILE_BYTES,
        writes * TILE_BYTES,
    )


def test_whole_array_operands_are_fetched_once_into_one_buffer():
    def kernel(scale, x, out):
        out[...] = x[...] * scale[0]

    def call_kernel(x):
        specs = [SMEM, pl.BlockSpec(memory_space=pltpu.VMEM)]
        call = pl.pallas_call(kernel, x, grid=(5,), in_specs=specs, input_output_aliases={1: 0})
        return call(jnp.full(1, 0.5), x)

    counts = count(call_kernel, make_f32_shape(8, 128))
    assert (counts.hbm_bytes, counts.outside_bytes) == (2 * TILE_BYTES + 4, 0)
    assert counts.vmem_bytes == 2 * TILE_BYTES


def test_issued_flops_round_up_to_the_mxu():
    def kernel(a, b, out):
        out[...] = jnp.einsum("hqd,hkd->hqk", a[...], b[...])

    counts = count(
        pl.pallas_call(kernel, make_f32_shape(2, 3, 130)),
        make_f32_shape(2, 3, 64),
        make_f32_shape(2, 130, 64),
    )
    assert counts.flops == 2 * 2 * 3 * 64 * 130
    assert counts.issued_flops == 2 * 2 * 8 * 128 * 256


def test_emit_pipeline_and_scoped_buffers():
    def kernel(x, out):
        spec = pl.BlockSpec((8, 128), lambda i: (i, 0))
        for _ in range(2):
            pltpu.emit_pipeline(
                lambda _, x, out: copy_block(x, out),
                grid=(5,),
                in_specs=[spec],
                out_specs=[spec],
                _explicit_indices=True,
            )(x, out)

    counts = count(
        pl.pallas_call(kernel, make_f32_shape(40, 128), in_specs=[HBM], out_specs=HBM),
        make_f32_shape(40, 128),
    )
    assert (counts.read_bytes, counts.written_bytes, counts.dmas) == (
        10 * TILE_BYTES,
        10 * TILE_BYTES,
        20,
    )
    # The two pipelines do not hold their four buffers at the same time.
    assert counts.vmem_bytes == 4 * TILE_BYTES


def test_a_core_mesh_counts_every_core():
    def kernel(x, out):
        rows = pl.ds(0, 8 + 8 * lax.axis_index("core"))
        pltpu.sync_copy(x.at[rows], out.at[rows])

    mesh = pltpu.TensorCoreMesh(axis_name="core", num_cores=2)
    counts = count(lambda x: pl.kernel(kernel, out_type=x, mesh=mesh)(x), make_f32_shape(16, 128))
    assert (counts.read_bytes, counts.written_bytes, counts.kernels) == (
        3 * TILE_BYTES,
        3 * TILE_BYTES,
        1,
    )


def test_a_core_map_over_refs():
    def double_buffer(x):
        source, destination = jax.new_ref(x), jax.new_ref(lax.empty(x.shape, x.dtype))
        mesh = pltpu.TensorCoreMesh(axis_name="core", num_cores=1)
        pl.kernel(lambda: pltpu.sync_copy(source, destination), mesh=mesh)()
        return destination[...]

    assert count(double_buffer, make_f32_shape(8, 128)).hbm_bytes == 2 * TILE_BYTES


SCALAR_PROGRAMS = {
    "div": lambda a, b: lax.div(a, b),
    "rem": lambda a, b: lax.rem(a, b),
    "floor_divide": lambda a, b: a // b,
    "mod": lambda a, b: a % b,
    "overflow": lambda a, b: a * 0x7FFF_FFF0 + b,
    "shifts": lambda a, b: lax.shift_right_logical(a, b) ^ (a << b) ^ (a >> b),
    "narrowing": lambda a, b: (a * 37).astype(jnp.int8) + (b.astype(jnp.uint32) > 5),
    "selects": lambda a, b: jnp.where(~(a < b), jnp.clip(a, -2, 5), abs(b) * jnp.sign(a)),
    "bits": lambda a, b: lax.clz(a) + lax.population_count(~b) + lax.clamp(0, a, 3) ** 2,
}


@pytest.mark.parametrize("program", SCALAR_PROGRAMS.values(), ids=SCALAR_PROGRAMS)
def test_scalar_arithmetic_is_that_of_int32(program):
    a, b = (
        make_int32_array(7, -7, 7, -7, 0, 2**31 - 1, -(2**31)),
        make_int32_array(2, 2, -2, -2, 5, 33, 3),
    )
    expected = np.asarray(jax.jit(program)(a, b), np.int32)

    def body(run_matmul, a, b, expected, _):
        pl.loop(0, 7)(lambda i: pl.when(program(a[i], b[i]) == expected[i])(run_matmul))

    assert count_matmul_calls(body, a, b, expected) == 7


def test_while_loops_and_state_in_smem():
    def run_collatz(run_matmul, start, smem_scratch):
        def run_step(_):
            run_matmul()
            smem_scratch[0] = lax.cond(
                smem_scratch[0] % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, smem_scratch[0]
            )
            return smem_scratch[0]

        smem_scratch[0] = start[0]
        lax.while_loop(lambda n: n != 1, run_step, start[0])

    assert count_matmul_calls(run_collatz, make_int32_array(27)) == 111


def test_carries_are_updated_simultaneously():
    def run_fibonacci(run_matmul, n, _):
        a, _ = lax.fori_loop(0, n[0], lambda _, pair: (pair[1], pair[0] + pair[1]), (0, 1))
        b, _ = lax.fori_loop(0, 3, lambda _, pair: pair[::-1], (0, 100))
        repeat_action(a + b, run_matmul)

    assert count_matmul_calls(run_fibonacci, make_int32_array(10)) == 55 + 100


def test_identical_iterations_are_multiplied_and_not_executed():
    def body(run_matmul, n, _):
        repeat_action(n[0], lambda: repeat_action(n[0], lambda: repeat_action(8, run_matmul)))
        repeat_action(-n[0], run_matmul)

    began = time.monotonic()
    assert count_matmul_calls(body, make_int32_array(1_000_000)) == 8e12
    assert time.monotonic() - began < 5


def test_unknown_values_are_allowed_outside_control_flow():
    def body(run_matmul, n, scale, smem_scratch):
        stale = jnp.minimum(smem_scratch[1] + 1, n[5])
        repeat_action(jnp.where(n[0] > 0, n[0], stale), run_matmul)
        pl.when((n[0] < 0) & (scale[0] > 0))(run_matmul)

    assert count_matmul_calls(body, make_int32_array(3), make_f32_shape(1)) == 3


@pytest.mark.parametrize(
    ("body", "table"),
    [
        (lambda run_matmul, x, _: pl.when(x[0] > 0)(run_matmul), make_f32_shape(1)),
        (
            lambda run_matmul, n, _: repeat_action(n[0], run_matmul),
            jax.ShapeDtypeStruct((1,), jnp.int32),
        ),
        (
            lambda run_matmul, _, smem_scratch: repeat_action(smem_scratch[0], run_matmul),
            make_int32_array(1),
        ),
    ],
    ids=["float", "shape only", "never written"],
)
def test_control_flow_on_unknown_data_is_rejected(body, table):
    with pytest.raises(ValueError, match=r"control flow in kernel .*test_count.py.* unknown data"):
        count_matmul_calls(body, table)


def test_a_dma_of_unknown_or_negative_size_is_rejected():
    with pytest.raises(ValueError, match=r"size of the DMA .* depends on unknown data"):
        count(copy_sequences, jax.ShapeDtypeStruct((2,), jnp.int32), make_f32_shape(8, 8, 128))
    with pytest.raises(ValueError, match=r"size of the DMA .* is -3"):
        count(copy_sequences, make_int32_array(5, 2), make_f32_shape(8, 8, 128))


def test_unsupported_memory_traffic_is_rejected():
    def send_block(x, out, sent, received):
        pltpu.async_remote_copy(x, out, sent, received, device_id=1).wait()

    scratch = [pltpu.SemaphoreType.DMA] * 2
    with pytest.raises(ValueError, match="another device"):
        count(
            pl.pallas_call(send_block, make_f32_shape(8, 128), scratch_shapes=scratch),
            make_f32_shape(8, 128),
        )
    with pytest.raises(ValueError, match="in HBM, that is not a DMA"):
        count(
            pl.pallas_call(copy_block, make_f32_shape(8, 128), in_specs=[HBM]),
            make_f32_shape(8, 128),
        )
    with pytest.raises(ValueError, match="primitive fft outside a kernel"):
        count(jnp.fft.rfft, make_f32_shape(8, 128))


def test_integer_work_outside_kernels_is_evaluated():
    def run_function(lengths, x):
        rounded = jnp.ceil(jnp.sort(lengths)[jnp.array([0, 2])] / 8).astype(jnp.int32) * 8
        extra = jnp.searchsorted(rounded, 10)
        return copy_sequences(jnp.pad(jnp.cumsum(rounded) + extra, (1, 0)), x)

    counts = count(run_function, make_int32_array(20, 3, 9), make_f32_shape(64, 8, 128))
    assert (counts.written_bytes, counts.outside_bytes) == ((8 + 24 + 1) * TILE_BYTES, 0)


def test_integer_results_of_one_kernel_control_the_next():
    def double_offsets(offsets, out):
        for i in range(2):
            out[i] = 2 * offsets[i]

    def run_function(offsets, x):
        doubled = pl.pallas_call(double_offsets, offsets, in_specs=[SMEM], out_specs=SMEM)(offsets)
        return copy_sequences(doubled, x)

    counts = count(run_function, make_int32_array(1, 6), make_f32_shape(64, 8, 128))
    assert (counts.written_bytes, counts.kernels) == (8 + 10 * TILE_BYTES, 2)


@pytest.mark.parametrize(
    ("f", "read", "written"),
    [
        (lambda x: x.reshape(2, 2, 8, 128), 0, 0),
        (lambda x: x.reshape(32, 128), 0, 0),
        (lambda x: x.reshape(4, 1024), 4, 4),
        (lambda x: x.swapaxes(0, 1), 4, 4),
        (lambda x: x.astype(jnp.bfloat16), 4, 2),
        (lambda x: jnp.zeros_like(x), 0, 4),
        (lambda x: jnp.pad(jnp.tanh(x) * x, ((0, 2), (0, 0), (0, 0))), 4, 6),
        (lambda x: x[:1] + x[3:], 2, 1),
        (lambda x: x[jnp.array([0, 0, 2])], 3, 3),
        (lambda x: x.sum(0), 4, 1),
        (lambda x: lax.dynamic_update_slice(x, jnp.ones((1, 8, 128)), (1, 0, 0)), 0, 1),
        (lambda x: (x.sum(0), x)[1], 0, 0),
    ],
)
def test_data_moved_outside_kernels(f, read, written):
    counts = count(f, make_f32_shape(4, 8, 128))
    assert (counts.read_bytes, counts.written_bytes) == (read * TILE_BYTES, written * TILE_BYTES)
    assert counts.outside_bytes == counts.hbm_bytes


def test_matmuls_outside_kernels():
    counts = count(jnp.matmul, make_f32_shape(8, 128), make_f32_shape(128, 128))
    assert (counts.flops, counts.outside_bytes) == (TILE_FLOPS, 18 * TILE_BYTES)


def test_kernels_under_control_flow_and_autodiff():
    def move_block(x):
        return pl.pallas_call(copy_block, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    identity = jax.custom_vjp(move_block)
    identity.defvjp(lambda x: (move_block(x), None), lambda _, g: (move_block(move_block(g)),))

    def count_launches(f, *args):
        counts = count(f, *args, make_f32_shape(8, 128))
        assert counts.hbm_bytes == counts.kernels * 2 * TILE_BYTES
        return counts.kernels

    assert count_launches(jax.jit(jax.checkpoint(identity))) == 1
    # The forward result is not used, so XLA would not compute it.
    assert count_launches(lambda x: jax.vjp(jax.checkpoint(identity), x)[1](x)) == 2
    assert (
        count_launches(lambda n, x: lax.fori_loop(0, n, lambda _, x: move_block(x), x), np.int32(5))
        == 5
    )
    assert count_launches(lambda x: lax.fori_loop(0, 3, lambda _, x: move_block(x), x)) == 3
    assert (
        count_launches(lambda n, x: lax.cond(n > 0, move_block, lambda x: x, x), np.int32(0)) == 0
    )
    with pytest.raises(ValueError, match="depends on unknown data"):
        count(lambda x: lax.cond(x.sum() > 0, move_block, lambda x: x, x), make_f32_shape(8, 128))


def test_counts_add_and_print():
    first = Counts("v5e", read_bytes=3 << 20, issued_flops=197_000_000, vmem_bytes=5, kernels=1)
    total = first + Counts("v5e", written_bytes=1 << 20, vmem_bytes=7, kernels=1)
    assert (total.hbm_bytes, total.vmem_bytes, total.kernels) == (4 << 20, 7, 2)
    assert "5.1 us on v5e" in str(total)
    assert "4.00 MiB: 3.00 MiB read, 1.00 MiB written" in str(total)
    with pytest.raises(ValueError, match="v5e and v6e"):
        first + Counts("v6e")

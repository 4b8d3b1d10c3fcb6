"""For each hardware rule, a kernel that violates it and a similar one that does not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from helion_pallas.perf import check_hardware_rules

HBM = pl.BlockSpec(memory_space=pl.ANY)
SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)
MIB = 1 << 20


def check_body(body, shape=(64, 8, 128), dtype=jnp.bfloat16, scalars=(0, 0)):
    """Return the faults of `body(x, vmem_buffer, semaphores, *scalars)`, with run-time scalars."""

    def kernel(table, x, out, vmem_buffer, semaphores):
        body(x, vmem_buffer, semaphores, table[0], table[1])

    x = jax.ShapeDtypeStruct(shape, dtype)
    scratch = [pltpu.VMEM(shape, dtype), pltpu.SemaphoreType.DMA((2,))]
    call = pl.pallas_call(kernel, x, in_specs=[SMEM, HBM], out_specs=HBM, scratch_shapes=scratch)
    table = np.array(scalars, np.int32) if isinstance(scalars, tuple) else scalars
    return check_hardware_rules(call, table, x)


def make_fetch_body(axis):
    def fetch(x, vmem_buffer, semaphores, start, size):
        leading = (slice(None),) * axis
        source = x.at[*leading, pl.ds(start, size)]
        pltpu.async_copy(source, vmem_buffer.at[*leading, pl.ds(0, size)], semaphores.at[0]).wait()

    return fetch


def assert_reports(faults, *phrases):
    assert faults
    for fault in faults:
        assert "test_count_hardware_rules.py" in fault
    assert all(phrase in faults[0] for phrase in phrases), faults


@pytest.mark.parametrize(
    ("shape", "dtype", "axis", "start", "size"),
    [
        ((64, 3, 64), jnp.bfloat16, 0, 5, 59),
        ((64, 3, 64), jnp.bfloat16, 0, 64, 0),
        ((64, 3, 64), jnp.bfloat16, 1, 0, 3),
        ((64, 256), jnp.bfloat16, 0, 16, 32),
        ((64, 256), jnp.bfloat16, 1, 128, 128),
        ((64, 128), jnp.float32, 0, 3, 7),
    ],
)
def test_legal_dmas(shape, dtype, axis, start, size):
    assert check_body(make_fetch_body(axis), shape, dtype, (start, size)) == []


@pytest.mark.parametrize(
    ("shape", "dtype", "axis", "start", "size", "message"),
    [
        ((64, 128), jnp.bfloat16, 0, 3, 8, "not aligned to tiles of 8"),
        ((64, 256), jnp.float32, 0, 8, 7, "not aligned to tiles of 8"),
        ((64, 256), jnp.float32, 1, 64, 128, "not aligned to tiles of 128"),
        ((64, 8, 128), jnp.bfloat16, 1, 1, 1, "not aligned to tiles of 8"),
        ((512,), jnp.float32, 0, 128, 128, "a 1-D DMA cannot have"),
        ((64, 8, 128), jnp.bfloat16, 0, 60, 5, "is out of bounds"),
        ((64, 8, 128), jnp.bfloat16, 0, -1, 5, "is out of bounds"),
    ],
)
def test_illegal_dmas(shape, dtype, axis, start, size, message):
    faults = check_body(make_fetch_body(axis), shape, dtype, (start, size))
    assert_reports(faults, f"offset {start} and size {size} on dimension {axis} of x", message)


def test_a_window_past_the_end_of_its_array():
    def check_grid(steps):
        def kernel(x, out):
            out[...] = x[...]

        x = jax.ShapeDtypeStruct((20, 128), jnp.float32)
        spec = pl.BlockSpec((8, 128), lambda i: (i, 0))
        call = pl.pallas_call(kernel, x, grid=(steps,), in_specs=[spec], out_specs=spec)
        return check_hardware_rules(lambda x: call(x), x)

    assert check_grid(3) == []
    assert_reports(check_grid(4), "offset 24", "is out of bounds")


def test_an_offset_that_cannot_be_checked_is_reported():
    def fetch(x, vmem_buffer, semaphores, start, _):
        pltpu.async_copy(x.at[start], vmem_buffer.at[0], semaphores.at[0]).wait()

    assert_reports(check_body(fetch, scalars=jax.ShapeDtypeStruct((2,), jnp.int32)), "unknown data")


def test_a_false_hint():
    def read(x, vmem_buffer, semaphores, start, _):
        vmem_buffer[pl.ds(pl.multiple_of(start, 16), 16)] *= 2

    assert check_body(read, scalars=(32, 0)) == []
    assert_reports(check_body(read, scalars=(24, 0)), "calls 24 a multiple of 16")


def start_then_wait(x, vmem_buffer, semaphores, waited_rows, waited_slot):
    for row in range(4):
        pltpu.async_copy(x.at[row], vmem_buffer.at[row], semaphores.at[0])
    rows = vmem_buffer.at[pl.ds(0, waited_rows)]
    pltpu.make_async_copy(rows, rows, semaphores.at[waited_slot]).wait()


def test_several_dmas_may_share_one_wait():
    assert check_body(start_then_wait, scalars=(4, 0)) == []


@pytest.mark.parametrize(
    ("rows", "slot", "message"),
    [
        (5, 0, "a wait for 10,240 on semaphore 0 of semaphores, which holds 8,192, would hang"),
        (4, 1, "a wait for 8,192 on semaphore 1 of semaphores, which holds 0, would hang"),
        (3, 0, "semaphore 0 of semaphores still holds 2,048 at exit"),
    ],
)
def test_unbalanced_dma_semaphores(rows, slot, message):
    assert_reports(check_body(start_then_wait, scalars=(rows, slot)), message)


def test_regular_semaphores_in_a_scope():
    def signal_then_wait(x, vmem_buffer, _, signalled, awaited):
        def run_in_scope(semaphore):
            pl.semaphore_signal(semaphore, signalled)
            pl.semaphore_wait(semaphore, awaited)

        pl.run_scoped(run_in_scope, pltpu.SemaphoreType.REGULAR)

    assert check_body(signal_then_wait, scalars=(2, 2)) == []
    assert_reports(check_body(signal_then_wait, scalars=(1, 2)), "would hang")
    assert_reports(check_body(signal_then_wait, scalars=(3, 2)), "still holds 1 at exit")


def check_scratch(scratch, limit=None, chip="v6e"):
    call = pl.pallas_call(
        lambda out, scratch: None,
        jax.ShapeDtypeStruct((8, 128), jnp.float32),
        out_specs=HBM,
        scratch_shapes=[scratch],
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=limit),
    )
    return check_hardware_rules(lambda: call(), chip=chip)


def make_vmem_shape(mebibytes):
    # One column of float32 occupies 128, so only padding makes this large.
    return pltpu.VMEM((mebibytes * 2048, 1), jnp.float32)


def test_vmem_limits():
    assert check_scratch(make_vmem_shape(32)) == []
    assert check_scratch(make_vmem_shape(100), limit=100 * MIB) == []
    assert_reports(check_scratch(make_vmem_shape(33)), "default limit of 33,554,432")
    assert_reports(check_scratch(make_vmem_shape(17), chip="v5e"), "default limit of 16,777,216")
    assert_reports(
        check_scratch(make_vmem_shape(9), limit=8 * MIB), "its vmem_limit_bytes of 8,388,608"
    )
    assert_reports(
        check_scratch(make_vmem_shape(65), 64 * MIB, "7x"), "more than the 67,108,864 that 7x has"
    )
    assert_reports(
        check_scratch(make_vmem_shape(1), 65 * MIB, "7x"), "vmem_limit_bytes is 68,157,440"
    )


def test_smem_capacity():
    assert check_scratch(pltpu.SMEM((MIB // 4,), jnp.int32)) == []
    assert_reports(check_scratch(pltpu.SMEM((MIB // 4 + 1,), jnp.int32)), "bytes of SMEM")

"""The work-list pipeline on the chip: two cores, bank conflicts, code size and pinned operands."""

import functools
import re

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental.pallas import tpu as pltpu

import helion_pallas as hp
from benchmarks.inputs.length_mixes import make_abstract_arguments
from benchmarks.inputs.training_kernels import KERNELS
from helion_pallas.chips import CHIPS
from helion_pallas.examples.harness import make_offsets
from helion_pallas.perf import check_hardware_rules
from tests.batches import TINY, TRANSPOSED
from tests.serving import make_int32
from tools.mosaic.check import MOSAIC_PYTHON, check_kernels


def make_integer_rows(*shape, dtype=torch.float32):
    """Return small integers, whose sums are exact."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def use_two_cores(dma_mode):
    parameters = pltpu.InterpretParams(
        detect_races=True, dma_execution_mode=dma_mode, num_cores_or_threads=2
    )
    return pltpu.force_tpu_interpret_mode(parameters)


@helion.kernel
def sum_earlier_rows(x, begins, ends):
    out = torch.full_like(x, 7)
    for b, h in hl.grid([begins.size(0), x.size(1)]):
        for tq in hl.tile(begins[b], ends[b]):
            acc = hl.zeros([tq, x.size(2)])
            for tk in hl.tile(begins[b], ends[b]):
                weights = torch.where(tq.index[:, None] >= tk.index[None, :], 1.0, 0.0)
                acc = hl.dot(weights.to(x.dtype), x[tk, h, :], acc=acc)
            out[tq, h, :] = acc.to(out.dtype)
    return out


# Each has 4 sequences in 128 rows, so that they share one compiled kernel.
RANGES = {
    "split inside a sequence": ([2, 9, 20, 125], [6, 9, 121, 127]),
    "split at a gap": ([0, 10, 70, 90], [10, 30, 80, 110]),
    "one step": ([40, 45, 50, 50], [45, 50, 50, 60]),
    "out of order": ([90, 3, 60, 30], [120, 20, 80, 50]),
    "empty": ([5, 5, 5, 5], [5, 5, 5, 5]),
}


@pytest.mark.parametrize("dma_mode", ["eager", pytest.param("on_wait", marks=pytest.mark.slow)])
def test_two_cores_write_each_row_without_a_race(dma_mode):
    x = make_integer_rows(128, 1, 128)
    run = hp.compile(sum_earlier_rows, "interpret:v5p", TINY)
    for name, ranges in RANGES.items():
        bounds = [make_int32(entries) for entries in ranges]
        expected = torch.full_like(x, 7)
        for begin, end in zip(*ranges, strict=True):
            expected[begin:end] = x[begin:end].cumsum(0)
        with use_two_cores(dma_mode):
            assert torch.equal(run(x, *bounds), expected), name


@helion.kernel
def multiply_by_matrix(matrix, x):
    out = torch.empty([matrix.size(0), 1, x.size(2)], device=x.device)
    for tq in hl.tile(matrix.size(0)):
        acc = hl.zeros([tq, x.size(2)])
        for tk in hl.tile(matrix.size(1)):
            acc = hl.dot(matrix[tq, tk], x[tk, 0, :], acc=acc)
        out[tq, 0, :] = acc
    return out


@pytest.mark.slow
def test_the_second_core_reads_its_own_rows_of_a_matrix():
    matrix, x = make_integer_rows(100, 32), make_integer_rows(32, 1, 128)
    run = hp.compile(multiply_by_matrix, "interpret:v5p", TINY)
    assert "MatrixBlockBuffer" in run.source(matrix, x)
    with use_two_cores("eager"):
        assert torch.equal(run(matrix, x)[:, 0], matrix @ x[:, 0])


@pytest.mark.parametrize("lengths", [[30_000], [100] * 300], ids=["one long", "many short"])
@pytest.mark.one_case
def test_two_cores_get_equal_work(lengths):
    x, offsets = jax.ShapeDtypeStruct((30_000, 2, 128), jnp.bfloat16), make_offsets(lengths).numpy()
    run = hp.compile(sum_earlier_rows, "tpu:v5p")
    estimate = hp.estimate(run, x, offsets[:-1], offsets[1:], chip="v5p")
    assert 0 < estimate.parts["one core idle"] < 0.07 * estimate.seconds


@helion.kernel
def scale_by_head(x):
    out = torch.empty_like(x)
    for h in hl.grid(x.size(1)):
        for t in hl.tile(x.size(0)):
            out[t, h, :] = (x[t, h, :].float() * h).to(out.dtype)
    return out


HEAD_LAYOUTS = [
    ("7x", 32, 128, "bfloat16"),
    ("v6e", 8, 128, "bfloat16"),
    ("v6e", 16, 256, "bfloat16"),
    ("v6e", 24, 128, "bfloat16"),
    ("v6e", 8, 128, "float32"),
    ("7x", 16, 128, "bfloat16"),
]


@pytest.mark.parametrize(("chip", "heads", "head_dim", "dtype"), HEAD_LAYOUTS)
def test_the_relayout_has_no_bank_conflicts(chip, heads, head_dim, dtype):
    x = jax.ShapeDtypeStruct((64, heads, head_dim), dtype)
    run = hp.compile(scale_by_head, f"tpu:{chip}")
    assert "strided=True" in run.source(x)
    assert check_hardware_rules(run, x, chip=chip, include_hazards=True) == []


@pytest.mark.parametrize(("chip", "heads", "head_dim", "dtype"), HEAD_LAYOUTS)
@pytest.mark.one_case
def test_the_relayout_keeps_each_head_in_order(chip, heads, head_dim, dtype):
    x = make_integer_rows(20, heads, head_dim, dtype=getattr(torch, dtype))
    actual = hp.compile(scale_by_head, f"interpret:{chip}", TINY)(x)
    assert torch.equal(actual, x * torch.arange(heads)[:, None])


def test_short_sequences_alone_get_single_trip_variants():
    def generate_source(length):
        x, begins = jax.ShapeDtypeStruct((4 * length, 8, 128), jnp.bfloat16), np.zeros(4, np.int32)
        return hp.compile(sum_earlier_rows, "tpu:v6e").source(x, begins, begins)

    assert "single_trip_sizes=(128, 256" in generate_source(100)
    assert "single_trip_body=run" not in generate_source(4096)


@pytest.mark.skipif(not MOSAIC_PYTHON.exists(), reason="`make mosaic` builds the environment")
@pytest.mark.slow
def test_code_is_at_most_twice_the_size_of_splash_attention():
    splash_operations = 16_613  # Its forward kernel with blocks of 1,024, by the same count.
    offsets = np.arange(17, dtype=np.int32) * 4096
    function = functools.partial(KERNELS["varlen"].function, target="tpu:v6e")
    arguments = make_abstract_arguments(offsets, offsets)
    (result,) = check_kernels(function, *arguments, chip=CHIPS["v6e"])
    assert result.rejection is None
    assert result.vector_operations.total() <= 2 * splash_operations


@helion.kernel
def sum_scores(x, weights):
    out = torch.empty_like(weights)
    for h in hl.grid(x.size(1)):
        for tq in hl.tile(x.size(0)):
            total = weights[tq, h]
            for tk in hl.tile(x.size(0)):
                scores = hl.dot(x[tq, h, :], x[tk, h, :].T, out_dtype=torch.float32)
                total = total + (scores * weights[tk, h][None, :]).sum(1)
            out[tq, h] = total
    return out


@pytest.mark.skipif(not MOSAIC_PYTHON.exists(), reason="`make mosaic` builds the environment")
@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.slow
def test_mosaic_accepts_per_token_scalars_at_a_run_time_head(transpose):
    """17 heads are a prime number above every unroll limit, so their loop is not unrolled."""
    x = jax.ShapeDtypeStruct((256, 17, 128), jnp.float32)
    weights = jax.ShapeDtypeStruct((256, 17), jnp.float32)
    run = hp.compile(sum_scores, "tpu:v6e", hp.Config(transpose=transpose))
    (result,) = check_kernels(run, x, weights, chip=CHIPS["v6e"])
    assert result.rejection is None


@pytest.mark.slow
def test_transposed_per_token_scalars_keep_their_heads():
    x, weights = make_integer_rows(20, 10, 8), make_integer_rows(20, 10)
    expected = weights + torch.einsum("ihd,jhd,jh->ih", x, x, weights)
    assert torch.equal(hp.compile(sum_scores, "interpret", TRANSPOSED)(x, weights), expected)


@helion.kernel
def copy_first_rows(x, out):
    for t in hl.tile(40):
        out[t, :, :] = x[t, :, :]
    return out


@pytest.mark.parametrize(("chip", "pinned_count"), [("v6e", 1), ("7x", 3)])
def test_operands_are_pinned_to_hbm_and_aliases_only_on_7x(chip, pinned_count):
    x = jax.ShapeDtypeStruct((64, 2, 128), jnp.bfloat16)
    run = hp.compile(copy_first_rows, f"tpu:{chip}")
    with CHIPS[chip].as_default():
        module = jax.export.export(jax.jit(run), platforms=["tpu"])(x, x).mlir_module()
    assert len(re.findall(r"22color\\22: ?0", module)) == pinned_count

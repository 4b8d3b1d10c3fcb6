"""The Triton target: on a GPU if there is one, and otherwise under Triton's interpreter.

`pytest --triton` also runs the other files' tests on this target.
"""

import os
import runpy
import subprocess
import sys

import helion
import helion.language as hl
import pytest
import torch

import helion_pallas as hp
from helion_pallas.examples import blocked_attention as blocked
from helion_pallas.examples import hstu_attention as hstu
from helion_pallas.examples import jagged_gdpa as gdpa
from helion_pallas.examples import varlen_attention as varlen
from helion_pallas.runtime.specialization import build_executable
from tests.batches import check_against, make_ragged_rows
from tests.frontend.test_language import ROW_FUNCTIONS, map_rows

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMPILED = {"target": "triton", "config": hp.Config(block_sizes=(16, 16))}
needs_a_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def run_kernel(kernel, *arguments):
    moved = (x.to(DEVICE) if isinstance(x, torch.Tensor) else x for x in arguments)
    return hp.compile(kernel, **COMPILED)(*moved).cpu()


def make_batch(dtype):
    q, q_offsets = make_ragged_rows([35, 0, 3], 2, 24, dtype, pad_before=2, pad_after=1)
    k, kv_offsets = make_ragged_rows([50, 4, 0], 1, 24, dtype, seed=1, pad_before=1, pad_after=2)
    grad_out = make_ragged_rows([41], 2, 24, seed=2)[0]
    return ([q, k, k.flip(2)], q_offsets, kv_offsets), grad_out


@pytest.mark.usefixtures("move_inputs_to_cuda")
class TestExamplesMatchTheirReferencesWithGradients:
    @pytest.mark.ci_only
    def test_gdpa(self):
        arguments, grad_out = make_batch(torch.bfloat16)
        options = {"activation": "fast_gelu", "grad_out": grad_out, "compiled": COMPILED}
        check_against(gdpa.reference, gdpa.jagged_gdpa, *arguments, **options)

    def test_varlen(self):
        arguments, grad_out = make_batch(torch.float32)
        options = {"window_size": (36, 0), "grad_out": grad_out, "compiled": COMPILED}
        check_against(varlen.reference, varlen.flash_attn_varlen_func, *arguments, **options)

    @pytest.mark.slow
    def test_hstu(self):
        x, offsets = make_ragged_rows([50, 0, 5], 1, 16)

        def bind_scales(function):
            return lambda *args, **options: function(50, 0.5, *args, **options)

        functions = map(bind_scales, (hstu.reference, hstu.hstu_mha))
        options = {"num_targets": torch.tensor([20, 0, 1]), "compiled": COMPILED}
        check_against(*functions, [x, -x, x.flip(0)], offsets, grad_out=x.flip(2), **options)

    @pytest.mark.slow
    def test_blocked(self):
        x = make_ragged_rows([1], 70, 16)[0][None]
        mask = torch.ones(70, 70, dtype=torch.bool).tril(32)
        mask[32:, :32] = False
        functions = blocked.reference, blocked.flash_attention_block_masked
        check_against(
            *functions, [x, -x, x.flip(2)], None, 1, 1, mask, grad_out=x, compiled=COMPILED
        )


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_operations_ignore_padded_columns(name):
    x, offsets = make_ragged_rows([5], 1, 24)
    out = run_kernel(map_rows, x, offsets, ROW_FUNCTIONS[name])
    torch.testing.assert_close(out[:, 0], ROW_FUNCTIONS[name](x[:, 0]))


@helion.kernel
def copy_ranges(x, starts, stops):
    out = torch.ones_like(x)
    for b in hl.grid(starts.size(0)):
        for t in hl.tile(starts[b], stops[b]):
            out[t, :, :] = x[t, :, :]
    return out


@pytest.mark.parametrize(
    "ranges",
    [
        [(7, 20), (20, 20), (20, 90)],
        [(70, 90), (5, 45), (60, 63)],
        [(0, 100), (1, 99), (3, 118)],
    ],
    ids=["contiguous", "out of order", "overlapping"],
)
def test_every_row_is_stored_or_filled(ranges):
    x = make_ragged_rows([120], 2, 32)[0][:, :1, ::2]
    expected = torch.ones_like(x)
    for start, stop in ranges:
        expected[start:stop] = x[start:stop]
    assert torch.equal(run_kernel(copy_ranges, x, *torch.tensor(ranges).T), expected)


def test_token_counts_share_a_program_and_are_checked_against_their_own_size():
    def check_row_count(rows):
        x, offsets = make_ragged_rows([rows - 3, 2], 1, 16, pad_after=1)
        expected = x.neg().nan_to_num()
        assert torch.equal(run_kernel(map_rows, x, offsets, negate_rows), expected)
        return x.to(DEVICE), offsets

    def negate_rows(rows):
        return -rows

    check_row_count(20)
    check_row_count(21)
    programs = build_executable.cache_info().misses
    x, offsets = [check_row_count(rows) for rows in (9, 70, 33)][-1]
    assert build_executable.cache_info().misses == programs
    with pytest.raises(ValueError, match="outside the 33 rows"):
        hp.compile(map_rows, **COMPILED)(x, offsets + 2, negate_rows)


def test_the_module_runs_standalone_and_clamps_invalid_offsets(tmp_path):
    x = make_ragged_rows([20], 1, 16)[0]
    invalid_bounds = torch.tensor([[-(2**31), 30, 15], [8, 12, 2**31 - 1]], dtype=torch.int32)
    source = hp.compile(copy_ranges, **COMPILED).source(x, *invalid_bounds)
    assert "helion" not in source.replace("Generated by helion_pallas", "")
    (tmp_path / "generated.py").write_text(source)
    module = runpy.run_path(str(tmp_path / "generated.py"), run_name="generated")
    out = module["copy_ranges"](x.to(DEVICE), *invalid_bounds.to(DEVICE))
    x[8:15] = 1
    assert torch.equal(out.cpu(), x)


def test_a_call_with_only_numpy_arrays_is_rejected():
    bounds = torch.ones(1).int().numpy()
    with pytest.raises(ValueError, match="needs a torch tensor or a JAX array"):
        hp.compile(copy_ranges, "triton")(torch.ones(8, 1, 16).numpy(), bounds, bounds)


def test_tiles_too_large_for_shared_memory_are_rejected():
    x, offsets = make_ragged_rows([5], 1, 256)
    config = hp.Config(block_sizes=(512, 512))
    with pytest.raises(hp.CompileError, match="shared memory"):
        gdpa.jagged_gdpa(x, x, x, offsets, offsets, target="triton", config=config)


@needs_a_gpu
def test_a_cuda_graph_replays_with_new_lengths():
    x = make_ragged_rows([3000], 2, 64)[0]
    on_gpu, offsets = x.cuda(), torch.tensor([0, 5, 3000], dtype=torch.int32, device="cuda")
    scale = torch.tensor(0.5, device="cuda")

    def run_attention():
        return gdpa.jagged_gdpa(on_gpu, on_gpu, on_gpu, offsets, offsets, qk_scale=scale)

    run_attention()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run_attention()
    new_offsets = torch.tensor([7, 1500, 2900])
    offsets.copy_(new_offsets)
    scale.fill_(0.01)
    graph.replay()
    torch.testing.assert_close(
        out.cpu(), gdpa.reference(x, x, x, new_offsets, new_offsets, qk_scale=0.01)
    )


@needs_a_gpu
@pytest.mark.parametrize(("sequences", "max_length"), [(2500, 40), (3, 200_000)])
def test_many_sequences_and_arrays_past_32_bit_offsets(sequences, max_length):
    lengths = torch.randint(
        max_length // 2, max_length, (sequences,), generator=torch.manual_seed(0)
    )
    stops = lengths.cumsum(0).cuda()
    x = torch.randn(int(stops[-1]), 64, 128, device="cuda", dtype=torch.bfloat16)
    assert torch.equal(hp.compile(copy_ranges)(x, stops - lengths.cuda(), stops), x)


@needs_a_gpu
def test_floats_on_another_device_are_rejected():
    x, offsets = make_ragged_rows([5], 1, 16)
    with pytest.raises(ValueError, match="`k` is on cpu, but `q` is on cuda:0"):
        gdpa.jagged_gdpa(x.cuda(), x, x, offsets, offsets)


@needs_a_gpu
def test_tuning_times_the_gpu():
    x, offsets = make_ragged_rows([300, 40], 1, 16, torch.bfloat16)
    tuning = hp.tune(gdpa.jagged_gdpa, *[x.cuda()] * 3, offsets, offsets)
    assert (tuning.target, tuning.method) == ("triton", "measured")
    assert tuning.seconds <= tuning.default_seconds


@pytest.mark.slow
@pytest.mark.parametrize("shard_index", range(8))
def test_the_corpus_compiles_for_an_h100(shard_index):
    command = [sys.executable, "-m", "tests.conformance.compile_for_an_h100", str(shard_index), "8"]
    subprocess.run(command, check=True, env=os.environ | {"TRITON_INTERPRET": "0"})

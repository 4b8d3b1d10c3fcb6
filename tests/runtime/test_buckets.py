"""Torch callers: when tensors are copied, and when changing token counts share a program."""

import helion
import helion.language as hl
import jax
import numpy as np
import pytest
import torch

import helion_pallas as hp
from helion_pallas.examples import jagged_gdpa as gdpa
from helion_pallas.examples import varlen_attention as varlen
from helion_pallas.runtime import call_cache, compiled
from helion_pallas.runtime.buckets import SPECIALIZATION_THRESHOLD
from helion_pallas.runtime.executable import JaxExecutable
from helion_pallas.runtime.specialization import build_executable
from tests.batches import make_ragged_rows

SMALL = hp.Config(block_sizes=(64, 64))


@pytest.fixture(autouse=True)
def count_programs():
    """Clear the caches, and return a function that counts the programs built since."""
    compiled._get_compiled_kernel.cache_clear()
    call_cache.clear_call_caches()
    build_executable.cache_clear()
    return lambda: build_executable.cache_info().misses


@pytest.fixture
def launches(monkeypatch):
    """Record the inputs and outputs of each launch."""
    records, launch = [], JaxExecutable.launch_program

    def record_launch(self, values):
        records.append((values, launch(self, values)))
        return records[-1][1]

    monkeypatch.setattr(JaxExecutable, "launch_program", record_launch)
    return records


@helion.kernel
def scale_by_head_count(x, offsets):
    out = x.new_zeros(x.size())
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :, :] = x[t, :, :] * x.size(1)
    return out


@pytest.mark.slow
@pytest.mark.parametrize("batch_count", [20, 200])
def test_batches_of_differing_token_counts_compile_fewer_than_10_times(batch_count, count_programs):
    random, compilations = np.random.default_rng(0), []

    def record_compilation(name, *_, **__):
        compilations.extend([name] * name.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        for _ in range(batch_count):
            (q, q_offsets), (k, kv_offsets) = (
                make_ragged_rows(random.lognormal(4, 1, 8).clip(0, 500), 2, 8) for _ in range(2)
            )
            batch = q, k, k, q_offsets, kv_offsets
            out = gdpa.jagged_gdpa(*batch, qk_scale=0.01, config=SMALL)
            torch.testing.assert_close(out, gdpa.reference(*batch, qk_scale=0.01))
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)
    assert len(compilations) == count_programs() < 10


@pytest.mark.slow
def test_buckets_support_gradients_and_tokens_on_any_axis(count_programs):
    for step, lengths in enumerate([[9, 4], [30, 2], [5, 70], [100, 1]]):
        q, offsets = make_ragged_rows(lengths, 2, 16)
        q.requires_grad_()
        actual = []
        for run, extra in (
            (varlen.flash_attn_varlen_func, {"config": SMALL}),
            (varlen.reference, {}),
        ):
            out, lse, _ = run(q, q, q, offsets, offsets, return_attn_probs=True, **extra)
            actual.append((out, lse, *torch.autograd.grad(out.sum() + lse.square().sum(), q)))
        torch.testing.assert_close(*actual, rtol=1e-4, atol=1e-5)
        assert count_programs() == (4 if step else 2)


def test_offsets_are_checked_against_the_unpadded_row_count():
    run = hp.compile(scale_by_head_count)
    run(*make_ragged_rows([10], 2, 4))
    with pytest.raises(ValueError, match=r"offsets\[1\] = 21 .* 20 rows of `x`"):
        run(torch.zeros(20, 2, 4), torch.tensor([0, 21], dtype=torch.int32))


@helion.kernel
def use_row_count_in_loop(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t] = x[t] / x.size(0)
    return out, x


@helion.kernel
def use_row_count_in_branch(x, offsets):
    out = torch.zeros_like(x)
    sign = -1 if x.size(0) == 30 else 1
    for b in hl.grid(1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t] = x[t] * sign
    return out, x


@helion.kernel
def reduce_over_tokens(x, offsets):
    out = torch.ones_like(x)
    for b in hl.grid(1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t] = x[t]
    return out.sum(0), x


@helion.kernel
def slice_from_the_end(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t] = x[t]
    return out[-5:], x


@helion.kernel
def read_the_last_token(x, offsets):
    out = torch.zeros_like(x)
    for b in hl.grid(1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t] = x[t] + x[-1]
    return out, x


@helion.kernel
def interleave_tokens(x, offsets):
    out = x.new_zeros([2, x.size(0)])
    for b in hl.grid(1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[1, t] = x[t]
    return out.view(-1), x


@helion.kernel
def use_data_dependent_bounds(x, offsets):
    out, bounds = torch.zeros_like(x), offsets * x[1:2].int()
    for u in hl.grid(1):
        for t in hl.tile(offsets[0], offsets[1]):
            count = hl.zeros([t], dtype=torch.float32)
            for v in hl.tile(bounds[u], bounds[u + 1]):
                count = count + (x[v] + 1).sum()
            out[t] = count
    return out, x


@pytest.mark.parametrize(
    "kernel",
    [
        use_row_count_in_loop,
        use_row_count_in_branch,
        reduce_over_tokens,
        slice_from_the_end,
        read_the_last_token,
        interleave_tokens,
        use_data_dependent_bounds,
    ],
    ids=lambda kernel: kernel.fn.__name__,
)
def test_shapes_are_exact_where_padding_would_change_results(kernel, launches):
    run = hp.compile(kernel)
    for rows in (20, 30):
        x = torch.arange(1.0, rows + 1)
        out, returned_input = run(x, torch.tensor([0, rows]))
        assert launches[-1][0]["x"].shape == (rows,)
        np.testing.assert_array_equal(out, run(x.numpy(), np.array([0, rows]))[0])
        assert returned_input.data_ptr() != x.data_ptr()


def test_a_shared_query_is_not_padded():
    for rows in (10, 20):
        q, q_offsets = make_ragged_rows([rows], 1, 8)
        k, kv_offsets = make_ragged_rows([rows, 7], 1, 8)
        batch = q, k, k, q_offsets, kv_offsets
        expected = gdpa.reference(*batch, broadcast_q=True)
        torch.testing.assert_close(gdpa.jagged_gdpa(*batch, broadcast_q=True), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.one_case
def test_a_repeated_shape_is_passed_without_a_copy(dtype, launches):
    run = hp.compile(scale_by_head_count)

    def is_shared(x, offsets):
        out = run(x, offsets)
        torch.testing.assert_close(out, 2 * x)
        values, (result,) = launches[-1]
        return (values["x"].ctypes.data, result.unsafe_buffer_pointer()) == (
            x.data_ptr(),
            out.data_ptr(),
        )

    assert is_shared(*make_ragged_rows([300], 2, 64, dtype))
    later = make_ragged_rows([400], 2, 64, dtype)
    assert [is_shared(*later) for _ in range(SPECIALIZATION_THRESHOLD + 1)] == [False] * (
        SPECIALIZATION_THRESHOLD - 1
    ) + [True] * 2


@pytest.mark.slow
def test_shapes_repeated_across_layers_do_not_each_compile(count_programs):
    for rows in range(10, 40):
        batch = make_ragged_rows([rows], 2, 4)
        for _ in range(24):
            hp.compile(scale_by_head_count)(*batch)
    assert count_programs() == 4


def test_results_alias_no_argument_or_other_result():
    @helion.kernel
    def return_duplicates(x, y):
        out = torch.zeros_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = x[t]
        return out, out, x, y, torch.ones_like(x)

    x, y = torch.arange(64.0), torch.arange(64.0).numpy()
    results = [*hp.compile(return_duplicates)(x, y), *hp.compile(return_duplicates)(x, y)]
    for index, result in enumerate(results):
        result.fill_(-index)
    assert [result[0].item() for result in results] == [-index for index in range(10)]
    assert x.tolist() == y.tolist() == list(range(64))


def test_an_argument_is_changed_in_place_at_any_token_count():
    @helion.kernel
    def copy_into(x, offsets, out):
        for b in hl.grid(offsets.size(0) - 1):
            for t in hl.tile(offsets[b], offsets[b + 1]):
                out[t, :] = x[t, :]

    for tokens in (11, 12, 13):
        x, out = torch.arange(tokens * 4.0).view(-1, 4), torch.zeros(tokens, 4)
        assert hp.compile(copy_into)(x, torch.tensor([0, 3, tokens]), out) is None
        assert torch.equal(out, x)

"""Every example can be captured in a CUDA graph, whose replays read the current inputs."""

import contextlib

import pytest
import torch

from helion_pallas.examples import jagged_sum
from helion_pallas.examples.flash_attention import flash_attn_func, flash_attn_with_kvcache
from helion_pallas.runtime.triton_executable import copy_to_device
from tests.calls import CALLS, LENGTHS, OFFSETS, TABLE, TRAINING, Call, to_tuple
from tests.serving import make_int32, make_normal

pytestmark = pytest.mark.triton
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# Enough for the last warm-up call and the capture to run from the call cache.
WARMUP_CALL_COUNT = 4
NEW_OFFSETS = make_int32([0, 12, 16, 21])
NEW_TABLES = {id(OFFSETS): NEW_OFFSETS, id(TABLE): TABLE.flip(0), id(LENGTHS): make_int32([7, 30])}


def call_kvcache(q, k_cache, v_cache, k, v, lengths, table, **options):
    options |= {"cache_seqlens": lengths, "block_table": table, "causal": True}
    return flash_attn_with_kvcache(q, k_cache, v_cache, k, v, **options)


KVCACHE_SHAPES = [(2, 1, 4, 32), *[(4, 16, 2, 32)] * 2, *[(2, 1, 2, 32)] * 2]
GRAPH_CALLS = CALLS | {
    "flash": Call(flash_attn_func, [(2, 9, 4, 32), *[(2, 9, 2, 32)] * 2], []),
    "kvcache": Call(call_kvcache, KVCACHE_SHAPES, [LENGTHS, TABLE]),
}


@contextlib.contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture_graph(step):
    """Warm `step` up on a side stream, and return its graph and its captured results."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
        with forbid_synchronization():
            for _ in range(WARMUP_CALL_COUNT - 1):
                step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    return graph, results


def run_forward(call, floats, tables):
    return to_tuple(call.function(*floats, *tables, target="triton"))


def run_training_step(call, floats, tables):
    leaves = [x.detach().requires_grad_() for x in floats]
    out = run_forward(call, leaves, tables)[0]
    return out.detach(), *torch.autograd.grad(out, leaves, out.detach().cos())


def check_replay(run_step, call):
    floats, tables = [x.cuda() for x in call.make_floats()], [x.cuda() for x in call.tables]
    graph, actual = capture_graph(lambda: run_step(call, floats, tables))

    new_floats = [x.cuda() for x in call.make_floats(seed=1)]
    new_tables = [NEW_TABLES.get(id(x), x).cuda() for x in call.tables]
    for captured, new in zip([*floats, *tables], [*new_floats, *new_tables], strict=True):
        captured.copy_(new)
    graph.replay()
    expected = run_step(call, new_floats, new_tables)
    # The floats include the caches that a call updates.
    torch.testing.assert_close([*actual, *floats], [*expected, *new_floats])


@needs_cuda
@pytest.mark.parametrize("name", GRAPH_CALLS)
def test_a_replay_matches_an_eager_call_on_new_inputs(name):
    check_replay(run_forward, GRAPH_CALLS[name])


@needs_cuda
@pytest.mark.parametrize("name", [*TRAINING, "softmax", "flash"])
def test_a_replay_includes_the_backward_pass(name):
    check_replay(run_training_step, GRAPH_CALLS[name])


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_replay_reads_the_current_pinned_offsets(dtype):
    x = make_normal(21, 32, seed=0)
    device_x, offsets = x.cuda(), OFFSETS.to(dtype).pin_memory()
    graph, out = capture_graph(lambda: jagged_sum.jagged_sum(device_x, offsets))
    offsets.copy_(NEW_OFFSETS)
    graph.replay()
    torch.testing.assert_close(out.cpu(), jagged_sum.reference(x, NEW_OFFSETS))


@needs_cuda
def test_pinned_offsets_may_be_overwritten_after_an_eager_call():
    x = make_normal(21, 32, seed=0)
    device_x, offsets = x.cuda(), OFFSETS.pin_memory()
    jagged_sum.jagged_sum(device_x, offsets)
    torch.cuda._sleep(10**8)  # Delays the copy until `offsets` has been overwritten.
    out = jagged_sum.jagged_sum(device_x, offsets)
    offsets.copy_(NEW_OFFSETS)
    torch.testing.assert_close(out.cpu(), jagged_sum.reference(x, OFFSETS))


def test_a_capture_rejects_pageable_offsets(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(ValueError, match=r"`offsets` is on the CPU.*Pass it on cuda:0"):
        copy_to_device("offsets", OFFSETS, torch.device("cuda:0"))

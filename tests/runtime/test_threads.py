"""Calls from several threads at once, from the first call on."""

import threading
from concurrent.futures import ThreadPoolExecutor

import helion
import helion.language as hl
import pytest
import torch
from helion._compiler import device_ir

import helion_pallas as hp
from helion_pallas import frontend
from helion_pallas.runtime.buckets import SPECIALIZATION_THRESHOLD
from tests.batches import make_ragged_rows
from tests.serving import copy_to_jax, copy_to_torch

THREAD_COUNT = 4


def create_kernel():
    @helion.kernel
    def double_rows(x, offsets):
        out = torch.zeros_like(x)
        for b in hl.grid(offsets.size(0) - 1):
            for t in hl.tile(offsets[b], offsets[b + 1]):
                out[t, :, :] = 2 * x[t, :, :]
        return out

    return double_rows


def run_concurrently(call_kernel):
    barrier = threading.Barrier(THREAD_COUNT)

    def run_kernel(thread_index):
        barrier.wait()
        call_kernel(thread_index)

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        list(pool.map(run_kernel, range(THREAD_COUNT)))


@pytest.mark.jax
@pytest.mark.slow_on("interpret")
def test_racing_threads_share_one_trace(target, monkeypatch):
    kernel, traces, trace = create_kernel(), [], frontend.trace_kernel
    monkeypatch.setattr(frontend, "trace_kernel", lambda *args: traces.append(args) or trace(*args))

    def call_kernel(thread_index):
        run_kernel = hp.compile(kernel, target)
        for seed in range(3):
            x, offsets = make_ragged_rows(
                [thread_index, 9 - thread_index], 2, 128, seed=10 * thread_index + seed
            )
            out = (
                copy_to_torch(run_kernel(*copy_to_jax((x, offsets))))
                if thread_index % 2
                else run_kernel(x, offsets)
            )
            assert torch.equal(out, 2 * x)

    run_concurrently(call_kernel)
    assert len(traces) == 1


def test_threads_share_buckets():
    run_kernel = hp.compile(create_kernel())

    def call_kernel(thread_index):
        for step in range(2 * SPECIALIZATION_THRESHOLD):
            x, offsets = make_ragged_rows([5, 7 + (thread_index + step) % 3], 2, 32, seed=step)
            assert torch.equal(run_kernel(x, offsets), 2 * x)

    run_concurrently(call_kernel)


def test_other_threads_keep_their_matmul_during_a_trace(monkeypatch):
    make_fx, products = device_ir.proxy_tensor.make_fx, []
    x = torch.ones(1, 1, 2, 2)

    def make_fx_after_matmul(*args, **kwargs):
        with ThreadPoolExecutor(1) as pool:
            products.append(pool.submit(lambda: torch.matmul(x, x).matmul(x)).result())
        return make_fx(*args, **kwargs)

    monkeypatch.setattr(device_ir.proxy_tensor, "make_fx", make_fx_after_matmul)
    hp.compile(create_kernel()).ir(*make_ragged_rows([5], 2, 32))
    assert products and all(torch.equal(product, 4 * x) for product in products)

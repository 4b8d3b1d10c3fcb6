"""Helion is patched only during this package's traces, and only for the tracing thread."""

from concurrent.futures import ThreadPoolExecutor

import helion
import helion.language as hl
import pytest
import torch
from helion._compiler import device_ir
from helion._compiler._dynamo.variables import HelionKernelVariable
from helion._compiler.compile_environment import CompileEnvironment
from helion.language import random_ops

import helion_pallas as hp
from helion_pallas.frontend import isolation

PATCHED_ATTRIBUTES = [
    (device_ir, "torch_matmul_replacement"),
    (device_ir, "tensor_matmul_replacement"),
    (random_ops, "_philox_uint32x4"),
    (CompileEnvironment, "to_fake"),
    (HelionKernelVariable, "as_python_constant"),
]


def find_patched_attributes():
    return [
        name
        for owner, name in PATCHED_ATTRIBUTES
        if getattr(owner, name).__module__ == isolation.__name__
    ]


def create_kernel(**settings):
    @helion.kernel(**settings)
    def add_noise(x):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = x[t] + hl.rand([t], seed=7)
        return out

    return add_noise


def test_helion_is_restored_after_a_trace():
    assert find_patched_attributes() == []
    hp.compile(create_kernel(), "xla").ir(torch.zeros(8))
    assert find_patched_attributes() == []


def test_helion_is_restored_after_a_failed_trace():
    @helion.kernel
    def use_host_tensor(x):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = x[t] + x
        return out

    with pytest.raises(hp.CompileError, match="Helion rejects"):
        hp.compile(use_host_tensor, "xla").ir(torch.zeros(8))
    assert find_patched_attributes() == []


def test_helion_is_restored_after_torch_compile():
    kernel, x = create_kernel(), torch.zeros(8)

    @torch.compile(fullgraph=True, backend="eager")
    def call_kernel(x):
        return hp.compile(kernel, "xla")(x)

    assert torch.equal(call_kernel(x), hp.compile(kernel, "xla")(x))
    assert find_patched_attributes() == []


def test_a_stock_kernel_in_another_thread_is_unaffected_by_a_trace(monkeypatch):
    stock_kernel = create_kernel(ref_mode=helion.RefMode.EAGER)
    x = torch.zeros(8)
    expected = stock_kernel(x)
    make_fx, results = device_ir.proxy_tensor.make_fx, []

    def run_stock_kernel_and_make_fx(*args, **kwargs):
        assert "_philox_uint32x4" in find_patched_attributes()
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(stock_kernel, x).result())
        return make_fx(*args, **kwargs)

    monkeypatch.setattr(device_ir.proxy_tensor, "make_fx", run_stock_kernel_and_make_fx)
    hp.compile(create_kernel(), "xla").ir(x)
    assert results and all(torch.equal(result, expected) for result in results)

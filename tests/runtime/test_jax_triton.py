"""Triton kernels on JAX arrays, without a GPU: lowered for CUDA, or run in the interpreter."""

import os
import subprocess
import sys
import threading
import types

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import helion_pallas as hp
from helion_pallas.chips import Gpu
from helion_pallas.runtime import target as targets
from helion_pallas.runtime.arguments import convert_to_numpy
from tests.calls import KERNELS, parametrize_calls
from tests.jax_triton_calls import assert_step_matches_xla

jax_triton = pytest.importorskip("jax_triton")
pytestmark = pytest.mark.jax

A100 = types.SimpleNamespace(
    local_hardware_id=0,
    platform="gpu",
    client=types.SimpleNamespace(platform_version="PJRT C API\ncuda 13000"),
    compute_capability="8.0",
    core_count=108,
    shared_memory_per_block_optin=163 * 1024,
)
_interpreter_lock = threading.Lock()


@helion.kernel
def scale_rows(x, offsets, factor: float):
    for sequence in hl.grid(offsets.size(0) - 1):
        for rows in hl.tile(offsets[sequence], offsets[sequence + 1]):
            x[rows, :] = x[rows, :] * factor
    return x


@helion.kernel
def square_as_int64(x):
    out = torch.empty(x.shape, dtype=torch.int64, device=x.device)
    for tile in hl.tile(x.size(0)):
        out[tile] = x[tile].long() * x[tile].long()
    return out


def call_in_interpreter(*arguments, kernel, grid, **_):
    """Replace `triton_call` with a host callback that runs `kernel` in Triton's interpreter."""
    refs = {i: x for i, x in enumerate(arguments) if isinstance(x, jax.Ref)}
    arrays = {i: x[...] for i, x in enumerate(arguments) if not isinstance(x, int)}

    def run_kernel(arrays):
        tensors = {i: torch.from_dlpack(x).clone() for i, x in arrays.items()}
        with _interpreter_lock:
            kernel[grid](*(tensors.get(i, x) for i, x in enumerate(arguments)))
        return {i: convert_to_numpy("ref", tensors[i]) for i in refs}

    result_types = {i: jax.ShapeDtypeStruct(x.shape, x.dtype) for i, x in refs.items()}
    for i, result in jax.pure_callback(run_kernel, result_types, arrays).items():
        refs[i][...] = result


@pytest.fixture
def use_interpreter(monkeypatch):
    if os.environ["TRITON_INTERPRET"] != "1":
        pytest.skip("Triton's interpreter is off")
    monkeypatch.setattr(jax_triton, "triton_call", call_in_interpreter)


@pytest.fixture
def use_a100(monkeypatch):
    monkeypatch.setattr(targets, "get_default_device", lambda: A100)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def resolve_for_tracer(target):
    resolved = []
    jax.eval_shape(lambda x: resolved.append(targets.resolve_target(target, [x])), 0.0)
    return resolved[0]


@pytest.mark.slow
@pytest.mark.parametrize("names", [["sum"], KERNELS], ids=["sum", "all"])
@pytest.mark.timeout(1200)
def test_examples_and_gradients_lower_for_cuda(names):
    pytest.importorskip("jax_cuda13_plugin")
    command = [sys.executable, "-m", "tests.jax_triton_calls", *names]
    text = subprocess.check_output(command, text=True, env=os.environ | {"TRITON_INTERPRET": "0"})
    launch_counts = dict(line.split() for line in text.splitlines())
    assert [name for name, count in launch_counts.items() if int(count)] == names


@pytest.mark.usefixtures("use_interpreter")
@parametrize_calls(["sum", "gdpa", "blocked", "paged", "fp8_logits", "dense_matmul"], quick=["sum"])
def test_results_and_gradients_match_xla(call):
    assert_step_matches_xla(call, "triton")


@pytest.mark.usefixtures("use_interpreter")
def test_an_updated_argument_is_returned_under_vmap():
    scale = hp.compile(scale_rows, target="triton")
    updated = jax.vmap(scale, (0, 0, None))(jnp.ones((2, 5, 3)), jnp.array([[1, 3], [4, 5]]), 2.0)
    np.testing.assert_array_equal(updated[..., 0], [[1, 2, 2, 1, 1], [1, 1, 1, 1, 2]])


@pytest.mark.usefixtures("use_interpreter")
def test_int64_is_exact():
    squares = hp.compile(square_as_int64, target="triton")(jnp.array([-(2**31), 3, 2**20 + 1]))
    assert np.asarray(squares).tolist() == [2**62, 9, (2**20 + 1) ** 2]


@pytest.mark.usefixtures("use_a100")
def test_auto_selects_triton_on_a_cuda_device():
    gpu = Gpu(shared_bytes=163 * 1024, multiprocessors=108, capability=80)
    assert resolve_for_tracer("auto") == targets.Target(None, gpu=gpu, is_jax_triton=True)


@pytest.mark.usefixtures("use_a100")
def test_without_jax_triton_auto_warns_and_triton_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    with pytest.warns(hp.PerformanceWarning, match=r"helion_pallas\[jax-gpu\]"):
        assert resolve_for_tracer("auto").is_xla
    with pytest.raises(ValueError, match=r"helion_pallas\[jax-gpu\]"):
        resolve_for_tracer("triton")

"""Calling a compiled kernel: caching, array types, gradients and the generated module."""

import subprocess
import sys

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import helion_pallas as hp
from helion_pallas import frontend
from helion_pallas.examples.jagged_gdpa import gdpa, jagged_gdpa, reference
from tests import kernels
from tests.batches import TINY, make_ragged_rows, to_jax


@helion.kernel
def scaled_exp(x, offsets, scale: float, max_length: int = 0):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :, :] = torch.exp(x[t, :, :] * scale)
    return out


@helion.kernel
def scaled_exp_backward(out, grad_out, scale: float):
    dx = torch.empty_like(out)
    for t in hl.tile(out.size(0)):
        dx[t, :, :] = out[t, :, :] * grad_out[t, :, :] * scale
    return dx


@pytest.fixture
def compilations(monkeypatch):
    """Record one entry for each kernel trace and each XLA compilation."""
    events = []
    trace = frontend.trace_kernel
    monkeypatch.setattr(
        frontend, "trace_kernel", lambda *args: events.append("trace") or trace(*args)
    )

    def record_compilation(name, *_, **__):
        events.extend(["xla"] * name.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_compilation)


@pytest.mark.parametrize("convert", [lambda x: x, to_jax], ids=["torch", "jax"])
@pytest.mark.jax
@pytest.mark.slow_on("interpret")
def test_new_lengths_and_scales_compile_nothing(convert, compilations, target):
    x = convert(make_ragged_rows([30 + (convert is to_jax)], 1, 48 if target == "xla" else 56)[0])
    first, second = (convert(torch.tensor(x, dtype=torch.int32)) for x in ([0, 4, 9], [0, 20, 30]))
    jagged_gdpa(x, x, x, first, first, target=target)
    hp.compile(scaled_exp, target)(x, first, 1.0, max_length=5)
    assert {"trace", "xla"} == set(compilations)
    compilations.clear()
    jagged_gdpa(x, x, x, second, first, qk_scale=3, target=target)
    hp.compile(scaled_exp, target)(x, second, 2.0, max_length=20)
    assert compilations == []


@pytest.mark.jax
def test_results_have_the_array_type_of_the_arguments(target):
    x, offsets = make_ragged_rows([4, 6], 2, 48)
    run = hp.compile(scaled_exp, target)
    strided = x.transpose(0, 2).contiguous().transpose(0, 2)
    torch.testing.assert_close(run(strided, offsets.numpy(), torch.tensor(0.5)), (x / 2).exp())
    for result in (
        run(to_jax(x), to_jax(offsets), 0.5),
        run(x.numpy(), offsets.long().numpy(), np.float64(0.5)),
        jax.jit(run)(to_jax(x), to_jax(offsets), 0.5),
    ):
        assert isinstance(result, jax.Array)
        np.testing.assert_allclose(result, (x / 2).exp(), rtol=1e-6)


@pytest.mark.jax
def test_jax_with_64_bit_types_enabled(target):
    x, offsets = make_ragged_rows([4, 20], 2, 128)
    with jax.enable_x64():
        arrays = to_jax(x), to_jax(offsets.long())
        out = jax.jit(
            lambda x, o: jagged_gdpa(x, x, x, o, o, window_size=3, target=target, config=TINY)
        )(*arrays)
    np.testing.assert_allclose(out, reference(x, x, x, offsets, offsets, window_size=3), atol=2e-5)


def test_any_kernel_checks_its_offsets():
    x, _ = make_ragged_rows([10], 1, 48)
    with pytest.raises(ValueError, match=r"offsets\[1\] = 11 .* 10 rows of `x`"):
        hp.compile(scaled_exp)(to_jax(x), jnp.array([0, 11]), 1.0)
    with pytest.raises(
        ValueError, match=r"`q_offsets` has shape \[2\], but line \d+ .* position 2"
    ):
        hp.compile(gdpa)(
            x, x, x, torch.tensor([0, 10]), torch.tensor([0, 5, 10]), 1.0, "raw", None, False
        )
    with pytest.raises(ValueError, match="`x` is float64"):
        hp.compile(scaled_exp)(x.double(), torch.tensor([0, 10]), 1.0)


def test_a_backward_kernel_can_read_the_result():
    run = hp.compile(hp.differentiable(scaled_exp, {"x": scaled_exp_backward}))
    x, offsets = make_ragged_rows([4, 6], 2, 48)
    expected = (x / 2).exp() / 2
    jax_gradient = jax.grad(lambda x: run(x, offsets.numpy(), 0.5).sum())(to_jax(x))
    np.testing.assert_allclose(jax_gradient, expected, rtol=1e-6)
    run(x.requires_grad_(), offsets, 0.5).sum().backward()
    torch.testing.assert_close(x.grad, expected)


def test_a_missing_gradient_is_an_error_and_never_zero():
    x, offsets = make_ragged_rows([4, 6], 2, 48)
    out = hp.compile(hp.differentiable(scaled_exp, {}))(x.clone().requires_grad_(), offsets, 0.5)
    with pytest.raises(NotImplementedError, match="scaled_exp has no gradient for `x`"):
        out.sum().backward()
    x, offsets = to_jax(x), to_jax(offsets)
    with pytest.raises(NotImplementedError, match="no gradient for `qk_scale`"):
        jax.grad(lambda scale: jagged_gdpa(x, x, x, offsets, offsets, qk_scale=scale).sum())(1.0)


def test_only_the_requested_backward_kernels_run():
    x, offsets = jnp.zeros((10, 1, 128)), np.array([0, 10], np.int32)
    gradient = jax.grad(lambda q: jagged_gdpa(q, x, x, offsets, offsets, target="tpu:v6e").sum())
    assert "gdpa_backward_q" in (program := str(jax.make_jaxpr(gradient)(x)))
    assert "gdpa_backward_kv" not in program


def test_differentiable_checks_names():
    with pytest.raises(ValueError, match="`y` is not a parameter of scaled_exp"):
        hp.differentiable(scaled_exp, {"y": scaled_exp_backward})
    with pytest.raises(ValueError, match="scaled_exp_backward takes `out`"):
        hp.differentiable(scaled_exp, {"x": scaled_exp_backward}, results=["y"])


def test_only_helion_kernels_and_our_configs_are_accepted():
    with pytest.raises(TypeError, match=r"@helion\.kernel"):
        hp.compile(scaled_exp.fn)
    with pytest.raises(TypeError, match=r"hp\.Config; got helion"):
        hp.compile(scaled_exp, config=helion.Config(block_sizes=[16]))


@pytest.mark.slow
def test_generated_source_runs_without_this_package(tmp_path):
    q, offsets = make_ragged_rows([5, 40], 2, 128)
    arguments = (q, q, q, offsets, offsets, 0.5, "gelu", 7, False)
    for name, target in (("interpreted", "interpret"), ("for_tpu", "tpu:v6e")):
        (tmp_path / f"{name}.py").write_text(hp.compile(gdpa, target, TINY).source(*arguments))
    np.savez(tmp_path / "inputs", q=q, offsets=offsets)
    script = """
import sys
sys.modules.update(helion_pallas=None, helion=None, torch=None)  # Importing them now fails.
import jax, numpy as np, interpreted, for_tpu
q, offsets = np.load("inputs.npz").values()
np.save("out", interpreted.gdpa_forward(q, q, q, offsets, offsets, 0.5))
chip = jax.sharding.AbstractDevice("TPU v6 lite", num_cores=1, platform="tpu")
with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
    export = jax.export.export(jax.jit(for_tpu.gdpa_forward), platforms=["tpu"])
    export(q, q, q, offsets, offsets, 0.5)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    expected = reference(*arguments[:5], qk_scale=0.5, activation="gelu", window_size=7)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=2e-5)


def test_the_users_names_and_text_cannot_break_the_generated_module(target):
    @helion.kernel
    def matmul(jax, Stream):
        pl = torch.zeros_like(jax)
        for lax in hl.tile(jax.size(0)):
            Tile = jax[lax, :, :] * Stream  # """ {0} \
            dataclasses = Tile + Tile - Tile
            pl[lax, :, :] = torch.where(dataclasses > float("-inf"), dataclasses, float("nan"))
        return pl

    x, _ = make_ragged_rows([5], 1, 48)
    torch.testing.assert_close(hp.compile(matmul, target)(x, 2.0), x * 2)


def test_offsets_that_passed_are_checked_again_once_they_change():
    x, offsets = make_ragged_rows([3, 4], 1, 16)
    run = hp.compile(kernels.all_heads, "xla")
    run(x, x, x, offsets, offsets, 1.0)
    offsets[2] = 9
    with pytest.raises(ValueError, match=r"\[2\] = 9"):
        run(x, x, x, offsets, offsets, 1.0)

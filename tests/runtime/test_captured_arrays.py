"""An array that a kernel captures from a global, closure or container is read at each call."""

import gc
import sys
import weakref

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import helion_pallas as hp
from helion_pallas import frontend

BIAS = torch.arange(4.0)
ROW_SUMS = torch.zeros(12)
UNREAD = torch.zeros(3, dtype=torch.float64, requires_grad=True)


@helion.kernel
def apply_epilogue(x, epilogue):
    out = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        out[rows, :] = epilogue(x[rows, :], rows)
    return out


@helion.kernel
def apply_epilogue_backward(grad_out, epilogue):
    grad_x = torch.empty_like(grad_out)
    for rows in hl.tile(grad_out.size(0)):
        grad_x[rows, :] = epilogue(grad_out[rows, :], rows)
    return grad_x


@helion.kernel
def add_global_bias(x):
    out = x + 2 * BIAS
    scale = UNREAD.size(0)
    for rows in hl.tile(x.size(0)):
        out[rows, :] += BIAS[None, :] * scale
    return out


@helion.kernel
def store_global_sums(x):
    sums = ROW_SUMS[2:]
    for rows in hl.tile(x.size(0)):
        sums[rows] = x[rows, :].sum(1)


@helion.kernel
def add_list(arrays):
    out = torch.empty_like(arrays[0])
    for rows in hl.tile(out.size(0)):
        out[rows, :] = arrays[0][rows, :] + arrays[1][rows, :]
    return out


@helion.kernel
def double_in_place(x, epilogue):
    for rows in hl.tile(x.size(0)):
        x[rows, :] = 2 * x[rows, :]
        x[rows, :] = epilogue(x[rows, :], rows)


def create_scaling(scales):
    return lambda values, rows: values * scales[rows][:, None]


def create_inputs(row_count=10):
    return torch.arange(row_count * 4.0).view(row_count, 4), torch.arange(float(row_count))


@pytest.mark.slow_on("interpret")
def test_a_closure_is_read_at_each_call_without_a_new_trace(target, monkeypatch):
    x, scales = create_inputs()
    function, epilogue = hp.compile(apply_epilogue, target), create_scaling(scales)
    assert torch.equal(function(x, epilogue), x * scales[:, None])
    monkeypatch.delattr(frontend, "trace_kernel")
    scales += 1
    assert torch.equal(function(x, epilogue), x * scales[:, None])
    assert torch.equal(function(x, create_scaling(-scales)), x * -scales[:, None])


def test_captured_arrays_may_change_shape():
    for row_count in (10, 7, 9):
        x, scales = create_inputs(row_count)
        actual = hp.compile(apply_epilogue)(x, create_scaling(scales))
        assert torch.equal(actual, x * scales[:, None])


def test_a_global_is_read_by_host_and_device_code(monkeypatch):
    x, _ = create_inputs()
    assert torch.equal(hp.compile(add_global_bias)(x), x + 5 * BIAS)
    monkeypatch.setattr(sys.modules[__name__], "BIAS", -BIAS)
    assert torch.equal(hp.compile(add_global_bias)(x), x + 5 * BIAS)
    BIAS.add_(1)
    assert torch.equal(hp.compile(add_global_bias)(x), x + 5 * BIAS)


def test_a_store_updates_the_captured_tensor():
    x, _ = create_inputs()
    assert hp.compile(store_global_sums)(x) is None
    assert torch.equal(ROW_SUMS, torch.cat([torch.zeros(2), x.sum(1)]))


def test_a_captured_tensor_may_also_be_an_updated_argument():
    x, _ = create_inputs()
    expected = 4 * x
    hp.compile(double_in_place)(x, lambda values, rows: values + x[rows, :])
    assert torch.equal(x, expected)


def test_a_list_of_tensors_is_read_at_each_call():
    x, _ = create_inputs()
    for other in (x + 1, 3 * x):
        assert torch.equal(hp.compile(add_list)([x, other]), x + other)


def test_a_closure_may_capture_a_jax_tracer():
    x, scales = (jnp.asarray(tensor.numpy()) for tensor in create_inputs())
    function = jax.jit(lambda x, scales: hp.compile(apply_epilogue)(x, create_scaling(scales)))
    for current in (scales, scales + 1):
        np.testing.assert_array_equal(function(x, current), x * current[:, None])


def test_a_jax_call_reads_a_captured_torch_tensor():
    x, scales = create_inputs()
    actual = hp.compile(apply_epilogue)(jnp.asarray(x.numpy()), create_scaling(scales))
    np.testing.assert_array_equal(actual, x * scales[:, None])


def test_a_backward_kernel_reads_the_captured_tensor():
    x, scales = create_inputs()
    function = hp.compile(hp.differentiable(apply_epilogue, {"x": apply_epilogue_backward}))
    function(x.requires_grad_(), create_scaling(scales)).sum().backward()
    assert torch.equal(x.grad, scales[:, None].expand_as(x))


def test_a_captured_tensor_has_a_derived_gradient():
    x, scales = create_inputs()
    out = hp.compile(apply_epilogue)(x, create_scaling(scales.requires_grad_()))
    out.sum().backward()
    torch.testing.assert_close(scales.grad, x.sum(1))


def test_a_tensor_in_a_captured_object_is_rejected_with_a_hint():
    (x, _), layer = create_inputs(), torch.nn.Linear(4, 10)
    with pytest.raises(hp.CompileError, match="Capture only the tensor"):
        hp.compile(apply_epilogue)(x, lambda values, rows: values * layer.bias[rows][:, None])


def test_a_custom_op_rejects_captured_tensors():
    x, _ = create_inputs()
    with pytest.raises(NotImplementedError, match="through a global, a closure or a container"):
        hp.compile(add_global_bias).custom_op(x)


def test_a_warm_call_keeps_no_reference_to_its_captured_tensor():
    x, scales = create_inputs()
    hp.compile(apply_epilogue)(x, create_scaling(scales + 1))
    hp.compile(apply_epilogue)(x, create_scaling(scales))
    reference = weakref.ref(scales)
    del scales
    gc.collect()
    assert reference() is None

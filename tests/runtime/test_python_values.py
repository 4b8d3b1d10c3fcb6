"""A program is reused only for the Python values that it was traced with."""

import contextvars
import dataclasses
import enum
import functools
import os
import sys
import types

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import helion_pallas as hp
from helion_pallas import frontend
from helion_pallas.runtime.snapshot import Snapshot
from tests.conftest import on_every_target

THIS_MODULE = sys.modules[__name__]
SCALE = 1.0
COLUMN_COUNT = 2


@helion.kernel
def scale_by_global(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t] = x[t] * SCALE
    return out


@helion.kernel
def scale_gradient_by_global(grad_out):
    dx = torch.empty_like(grad_out)
    for t in hl.tile(dx.size(0)):
        dx[t] = grad_out[t] * SCALE
    return dx


@helion.kernel
def apply_function(x, offsets, function):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :] = function(x[t, :])
    return out


@helion.kernel
def apply_linear_function_backward(grad_out, offsets, function):
    dx = torch.zeros_like(grad_out)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            dx[t, :] = function(grad_out[t, :])
    return dx


@helion.kernel
def repeat_columns(x):
    out = x.new_empty([x.size(0), COLUMN_COUNT])
    for t in hl.tile(x.size(0)):
        out[t, :] = x[t][:, None] + hl.zeros([t, out.size(1)])
    return out


differentiable_scale = hp.differentiable(scale_by_global, {"x": scale_gradient_by_global})
differentiable_apply = hp.differentiable(apply_function, {"x": apply_linear_function_backward})


@pytest.fixture(autouse=True)
def set_global(monkeypatch):
    set_value = functools.partial(monkeypatch.setattr, THIS_MODULE)
    set_value("SCALE", 1.0)
    return set_value


@pytest.fixture
def traces(monkeypatch):
    calls, trace = [], frontend.trace_kernel
    monkeypatch.setattr(frontend, "trace_kernel", lambda *args: calls.append(args) or trace(*args))
    return calls


def create_batch(token_count):
    return torch.ones(token_count, 4), torch.tensor([0, token_count], dtype=torch.int32)


def scale_by_helper(v):
    return v * SCALE


class Scaler:
    def __init__(self, scale=1.0):
        self.scale, self.step = scale, 0

    def __call__(self, v):
        return self.apply_scale(v)

    def apply_scale(self, v):
        return v * self.scale

    @property
    def half_scale(self):
        return self.scale / 2


@dataclasses.dataclass(slots=True)
class Options:
    scale: float = 1.0


def create_readers():
    """Return `{name: (function, setter)}`. `function` multiplies by the value `setter` sets."""
    cell = 1.0
    scaler, options, module = Scaler(), Options(), types.ModuleType("settings")
    items, table, holder = [1.0], {"scale": 1.0}, types.SimpleNamespace(array=np.ones(1))
    activation, variable = torch.nn.LeakyReLU(), contextvars.ContextVar("scale")
    nested = {"layers": [types.SimpleNamespace(scale=1.0)]}

    class Base:
        scale = 1.0
        tensor = torch.ones(1)

    class Derived(Base):
        @classmethod
        def apply_scale(cls, v):
            return v * cls.scale

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(activation)

        def forward(self, v):
            return -self.layers(-v)

    def set_cell(value):
        nonlocal cell
        cell = value

    def use_default(v, scale=1.0):
        return v * scale

    def use_keyword_default(v, *, scale=1.0):
        return v * scale

    def use_function_attribute(v):
        return v * use_function_attribute.scale

    def use_import(v):
        from tests.runtime.test_python_values import SCALE

        return v * SCALE

    def scale_recursively(v, depth=2):
        return scale_recursively(v, depth - 1) if depth else v * cell

    def create_setter(owner, name):
        return functools.partial(setattr, owner, name)

    set_scale = create_setter(THIS_MODULE, "SCALE")
    set_attribute = create_setter(scaler, "scale")
    set_entry = functools.partial(table.__setitem__, "scale")
    set_item = functools.partial(items.__setitem__, 0)
    attribute_name = "scale"
    exec("def use_globals(v): return v * globals()['scale']", vars(module))
    return {
        "global": (lambda v: v * SCALE, set_scale),
        "global of a callee": (lambda v: scale_by_helper(v), set_scale),
        "global in a generator": (lambda v: sum(v * SCALE for _ in range(1)), set_scale),
        "global by name": (module.use_globals, create_setter(module, "scale")),
        "import": (use_import, set_scale),
        "cell": (lambda v: v * cell, set_cell),
        "recursion": (scale_recursively, set_cell),
        "default": (use_default, lambda x: setattr(use_default, "__defaults__", (x,))),
        "keyword default": (
            use_keyword_default,
            lambda x: use_keyword_default.__kwdefaults__.update(scale=x),
        ),
        "list item": (lambda v: v * items[0], set_item),
        "whole list": (lambda v: v * sum(items), set_item),
        "dict item": (lambda v: v * table["scale"], set_entry),
        "dict method": (lambda v: v * table.get("scale"), set_entry),
        "nested": (
            lambda v: v * nested["layers"][0].scale,
            create_setter(nested["layers"][0], "scale"),
        ),
        "attribute": (lambda v: v * scaler.scale, set_attribute),
        "computed attribute": (lambda v: v * getattr(scaler, attribute_name), set_attribute),
        "property": (lambda v: v * scaler.half_scale * 2, set_attribute),
        "method": (scaler.apply_scale, set_attribute),
        "callable object": (scaler, set_attribute),
        "slot": (
            functools.partial(lambda x, v: v * x.scale, options),
            create_setter(options, "scale"),
        ),
        "partial": (functools.partial(lambda v, x: v * x[0], x=items), set_item),
        "module attribute": (lambda v: v * module.scale, create_setter(module, "scale")),
        "class attribute": (lambda v: v * Derived.scale, create_setter(Base, "scale")),
        "class method": (Derived.apply_scale, create_setter(Base, "scale")),
        "function attribute": (
            use_function_attribute,
            create_setter(use_function_attribute, "scale"),
        ),
        "decorated function": (torch.no_grad()(scale_by_helper), set_scale),
        "torch module": (Model(), create_setter(activation, "negative_slope")),
        "numpy array": (lambda v: v * float(holder.array[0]), holder.array.fill),
        "tensor as a list": (lambda v: v * Base.tensor.tolist()[0], Base.tensor.fill_),
        "context variable": (lambda v: v * variable.get(), variable.set),
        "environment": (
            lambda v: v * float(os.getenv("HP_TEST_SCALE")),
            lambda x: os.environ.update(HP_TEST_SCALE=str(x)),
        ),
    }


@pytest.mark.parametrize("name", create_readers())
def test_a_snapshot_detects_each_change_and_recognizes_an_earlier_value(name, monkeypatch):
    monkeypatch.setenv("HP_TEST_SCALE", "1")
    function, set_value = create_readers()[name]
    set_value(2.0)
    snapshot = Snapshot([function])
    assert snapshot.is_current()
    set_value(3.0)
    assert not snapshot.is_current() and not snapshot.has_current_values()
    set_value(float("2"))
    assert snapshot.has_current_values()


QUICK_READERS = ("global of a callee", "list item", "method", "callable object", "partial")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK_READERS else pytest.mark.slow)
        for name in create_readers()
    ],
)
def test_a_function_argument_uses_current_values(name, monkeypatch):
    monkeypatch.setenv("HP_TEST_SCALE", "1")
    function, set_value = create_readers()[name]
    x, offsets = create_batch(5)
    for scale in (2.0, 3.0, 2.0):
        set_value(scale)
        assert torch.equal(hp.compile(apply_function)(x, offsets, function), scale * x)


def test_fingerprints_compare_by_value():
    def get_fingerprint(value):
        return Snapshot([value]).fingerprint

    class Mode(enum.Enum):
        SUM, MAX = 1, 2

    distinct = [1, 1.0, True, 0.0, -0.0, "1", [1], (1,), {1: 1}, [[1], 1], [[1, 1]], *Mode]
    distinct += [Scaler(1.0), Scaler(2.0), torch.sin, torch.cos, object(), object()]
    assert len(set(map(get_fingerprint, distinct))) == len(distinct)
    for create in (lambda: Scaler(2.0), lambda: lambda v: v, lambda: {"a": [float("nan")]}):
        assert get_fingerprint(create()) == get_fingerprint(create())


def test_values_that_no_code_reads_are_not_guarded():
    scaler, state = Scaler(), {"scale": 2.0, "step": 0}
    snapshot = Snapshot([scaler, lambda v: v * state["scale"]])
    scaler.step += 1
    state["step"] += 1
    assert snapshot.is_current()


@on_every_target
def test_a_changed_global_compiles_once_for_each_value(target, set_global, traces):
    x = torch.ones(8)
    for scale in ("2", "3", "2", "3"):
        set_global("SCALE", float(scale))
        assert torch.equal(hp.compile(scale_by_global, target)(x), float(scale) * x)
    assert len(traces) <= 2


def test_a_deferred_compilation_uses_the_values_of_the_current_call():
    for token_count in (10, *[20] * 5):
        x, offsets = create_batch(token_count)
        for scale in (4.0, 5.0):
            out = hp.compile(apply_function)(x, offsets, lambda v: v * scale)  # noqa: B023
            assert torch.equal(out, scale * x)


def test_a_value_that_changes_during_a_trace_is_not_cached(set_global, monkeypatch):
    x, trace = torch.ones(3), frontend.trace_kernel

    def change_and_trace(*args):
        set_global("SCALE", 7.0)
        return trace(*args)

    set_global("SCALE", 6.0)
    with monkeypatch.context() as patch:
        patch.setattr(frontend, "trace_kernel", change_and_trace)
        hp.compile(scale_by_global)(x)
    set_global("SCALE", 6.0)
    assert torch.equal(hp.compile(scale_by_global)(x), 6 * x)


def apply_layers(x, offsets):
    for scale in (2.0, 3.0):
        x = hp.compile(differentiable_apply)(x, offsets, lambda v: v * scale)  # noqa: B023
    return x.sum()


@pytest.mark.parametrize("repeat_count", [0, pytest.param(6, marks=pytest.mark.slow)])
def test_torch_backward_kernels_use_the_values_of_their_forward_call(repeat_count):
    for token_count in (5, *[9] * repeat_count):
        x, offsets = create_batch(token_count)
        apply_layers(x.requires_grad_(), offsets).backward()
        assert torch.equal(x.grad, torch.full_like(x, 6.0))


def test_jax_backward_kernels_use_the_values_of_their_forward_call():
    gradient = jax.jit(jax.grad(apply_layers))(jnp.ones((5, 4)), jnp.array([0, 5]))
    np.testing.assert_array_equal(gradient, np.full((5, 4), 6.0))


def test_a_global_may_change_between_forward_and_backward(set_global):
    x = torch.ones(8, requires_grad=True)
    set_global("SCALE", 2.0)
    out = hp.compile(differentiable_scale)(x)
    set_global("SCALE", 3.0)
    hp.compile(differentiable_scale)(out).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 6.0))


def test_a_backward_kernel_is_never_traced_with_later_values(set_global):
    set_global("SCALE", 8.0)
    function = jax.jit(lambda x: hp.compile(differentiable_scale)(x).sum())
    assert function(jnp.ones(8)) == 64
    set_global("SCALE", 9.0)
    with pytest.raises(RuntimeError, match="has changed since its forward pass"):
        jax.grad(function)(jnp.ones(8))


def compile_graph(function, fullgraph=True):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=fullgraph, backend="aot_eager")


def test_torch_compile_follows_a_global_in_both_passes(set_global):
    function = compile_graph(hp.compile(differentiable_scale))
    for scale in (2.0, 3.0, 2.0):
        set_global("SCALE", scale)
        x = torch.ones(8, requires_grad=True)
        out = function(x)
        set_global("SCALE", 0.0)
        out.sum().backward()
        assert out.tolist() == x.grad.tolist() == [scale] * 8


@pytest.mark.slow
def test_torch_compile_follows_a_global_that_sets_a_shape(set_global):
    function = compile_graph(lambda x: hp.compile(repeat_columns)(x).mean(1))
    for column_count in (2, 4):
        set_global("COLUMN_COUNT", column_count)
        assert torch.equal(function(torch.ones(3)), torch.ones(3))


@pytest.mark.slow
def test_torch_compile_follows_closures_and_callable_objects():
    x, offsets = create_batch(5)
    scaler = Scaler()
    function = compile_graph(hp.compile(apply_function))
    for scaler.scale in (2.0, 3.0):
        assert torch.equal(function(x, offsets, scaler), scaler.scale * x)
    assert compile_graph(apply_layers)(x, offsets) == 6 * x.sum()


@pytest.mark.slow
def test_torch_compile_sees_assignments_in_the_compiled_function():
    scaler = Scaler()

    def assign_global(x, offsets):
        global SCALE
        SCALE = 3.0
        return hp.compile(apply_function)(x, offsets, scale_by_helper)

    def assign_attribute(x, offsets):
        scaler.scale = 3.0
        return hp.compile(apply_function)(x, offsets, scaler)

    def create_object(x, offsets):
        return hp.compile(apply_function)(x, offsets, Scaler(3.0))

    x, offsets = create_batch(5)
    for function in (assign_global, assign_attribute, create_object):
        with pytest.raises(torch._dynamo.exc.Unsupported, match="assigns to a Python value"):
            compile_graph(function)(x, offsets)
        assert torch.equal(compile_graph(function, fullgraph=False)(x, offsets), 3 * x)

"""Autograd with in-place updates, forward mode, `torch.func` and reused NumPy buffers."""

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import helion_pallas as hp
from tests.calls import TRAINING, compute_cubic_loss, parametrize_calls, to_tuple
from tests.conftest import on_every_target


@helion.kernel
def square_in_place(x):
    for t in hl.tile(x.size(0)):
        x[t] = x[t] * x[t]


@helion.kernel
def square_backward(x, grad_out):
    dx = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        dx[t] = 2 * x[t] * grad_out[t]
    return dx


@helion.kernel
def copy_into(destination, source):
    for t in hl.tile(source.size(0)):
        destination[t] = source[t]


@helion.kernel
def copy_backward(grad_out):
    gradient = torch.empty_like(grad_out)
    for t in hl.tile(gradient.size(0)):
        gradient[t] = grad_out[t]
    return gradient


@helion.kernel
def multiply(x, weights):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t] = x[t] * weights[t]
    return out


@helion.kernel
def multiply_backward(grad_out, weights):
    dx = torch.empty_like(grad_out)
    for t in hl.tile(dx.size(0)):
        dx[t] = grad_out[t] * weights[t]
    return dx


differentiable_square = hp.differentiable(square_in_place, {"x": square_backward})
differentiable_copy = hp.differentiable(copy_into, {"source": copy_backward})
differentiable_multiply = hp.differentiable(multiply, {"x": multiply_backward})


def create_input(size=4):
    return torch.arange(1.0, size + 1, requires_grad=True)


def compile_graph(function, backend):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend) if backend else function


BACKENDS = [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


def get_update_gradient(square, copy, backend=None):
    def compute_loss(x):
        hidden, destination = 3 * x, torch.zeros(4)
        square(hidden[::2])
        copy(destination, hidden[4:])
        return hidden.sum() + (destination * destination).sum()

    x = create_input(8)
    return torch.autograd.grad(compile_graph(compute_loss, backend)(x), x)


def check_update_gradient(target, backend):
    square, copy = (hp.compile(x, target) for x in (differentiable_square, differentiable_copy))
    expected = get_update_gradient(torch.Tensor.square_, torch.Tensor.copy_)
    torch.testing.assert_close(get_update_gradient(square, copy, backend), expected)


@on_every_target
@pytest.mark.slow_on("interpret")
def test_updates_in_place_have_the_gradients_of_torch(target):
    check_update_gradient(target, None)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_updates_in_place_have_gradients_under_torch_compile(backend):
    check_update_gradient("xla", backend)


def test_jax_backward_kernels_read_the_value_before_the_update():
    gradient = jax.grad(lambda x: hp.compile(differentiable_square)(3 * x)[0].sum())
    np.testing.assert_array_equal(gradient(jnp.arange(4.0)), 18 * np.arange(4.0))


def test_an_update_without_a_backward_kernel_has_derived_gradients():
    x, source = create_input(), create_input()
    hidden, destination = 3 * x, torch.zeros(4)
    hp.compile(square_in_place)(hidden)
    hp.compile(copy_into)(destination, source)
    (hidden + 5 * destination).sum().backward()
    assert torch.equal(x.grad, 18 * x)
    assert torch.equal(source.grad, torch.full([4], 5.0))


def test_an_update_that_autograd_forbids_is_rejected_before_the_write():
    leaf, halves = create_input(), torch.zeros(2, 4)
    with pytest.raises(RuntimeError, match="`x` is a leaf tensor that requires grad"):
        hp.compile(square_in_place)(leaf)
    with pytest.raises(RuntimeError, match="`destination` is a view"):
        hp.compile(copy_into)(halves.unbind()[0], leaf)
    assert torch.equal(leaf, create_input()) and not halves.any()
    with torch.no_grad():
        hp.compile(square_in_place)(leaf)
    assert torch.equal(leaf, create_input() ** 2)


@on_every_target
@pytest.mark.slow_on("interpret")
def test_an_update_invalidates_a_saved_tensor(target):
    x = torch.full([4], 2.0)
    total = (create_input() * x).sum()
    hp.compile(square_in_place, target)(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_raises_an_error_that_names_it():
    x, function = torch.ones(4), hp.compile(differentiable_multiply)
    with forward_ad.dual_level():
        assert torch.equal(function(x, x), x)
        with pytest.raises(NotImplementedError, match=r"forward-mode AD .* `weights`"):
            function(x, forward_ad.make_dual(x, x))
    for transform in (torch.func.jacfwd, torch.func.hessian):
        with pytest.raises(NotImplementedError, match="forward-mode AD"):
            transform(lambda y: function(y, x).sum())(x)


TRANSFORMS = {
    "grad": lambda f, x, w: torch.func.grad(lambda y: f(y, w[0]).sin().sum())(x[0]),
    "jacrev": lambda f, x, w: torch.func.jacrev(f)(x[0], w[0]),
    "vmap": lambda f, x, w: torch.vmap(f, (1, None))(x.T, w[0]),
    "nested vmap": lambda f, x, w: torch.vmap(torch.vmap(f, (0, None)), (None, 0))(x, w),
    "vmap of grad": lambda f, x, w: torch.vmap(torch.func.grad(lambda *y: f(*y).sum()))(x, w),
    "grad of vmap": lambda f, x, w: torch.func.grad(lambda y: torch.vmap(f)(y, w).sum())(x),
    "autograd of vmap": lambda f, x, w: torch.autograd.grad(torch.vmap(f)(x, w).sum(), x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func_transforms_match_torch(name):
    x, weights = create_input(12).view(3, 4), torch.arange(12.0).view(3, 4)
    actual = TRANSFORMS[name](hp.compile(differentiable_multiply), x, weights)
    torch.testing.assert_close(actual, TRANSFORMS[name](torch.mul, x, weights))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grad", "vmap"])
def test_torch_func_transforms_under_torch_compile(name):
    x, weights = torch.arange(12.0).view(3, 4), torch.arange(12.0).view(3, 4)
    function = hp.compile(differentiable_multiply)
    actual = compile_graph(lambda *y: TRANSFORMS[name](function, *y), "aot_eager")(x, weights)
    torch.testing.assert_close(actual, TRANSFORMS[name](torch.mul, x, weights))


@parametrize_calls(TRAINING, quick=())
def test_per_sample_gradients_of_the_examples(call):
    def compute_loss(*floats):
        return compute_cubic_loss(to_tuple(call.bind_target("xla")(*floats, *call.tables)))

    samples = [[x.requires_grad_() for x in call.make_floats(seed)] for seed in (0, 1)]
    expected = [torch.autograd.grad(compute_loss(*x), x[0])[0] for x in samples]
    batch = [torch.stack(x).detach() for x in zip(*samples, strict=True)]
    actual = torch.vmap(torch.func.grad(compute_loss))(*batch)
    torch.testing.assert_close(actual, torch.stack(expected))


def test_unsupported_transforms_raise_errors_that_name_them():
    x, function = torch.full([2, 4], 2.0), hp.compile(differentiable_multiply)
    with pytest.raises(NotImplementedError, match=r"torch\.vmap .* updates `x` in place"):
        torch.vmap(hp.compile(square_in_place))(x)
    with pytest.raises(NotImplementedError, match=r"torch\.func\.grad .* updates `x` in place"):
        torch.func.grad(lambda y: hp.compile(differentiable_square)(2 * y))(x[0])
    with pytest.raises(NotImplementedError, match=r"torch\.func\.functionalize"):
        torch.func.functionalize(function)(x[0], x[0])
    with pytest.raises(NotImplementedError, match="backward of multiply has no gradient"):
        gradient = torch.func.grad(lambda y: hp.compile(multiply)(y, x[0]).sin().sum())
        torch.func.grad(lambda y: gradient(y).sum())(x[0])
    assert (x == 2).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_reused_numpy_buffer_changes_no_torch_gradient(backend):
    x, weights = create_input(), np.full(4, 2, np.float32)
    out = compile_graph(hp.compile(differentiable_multiply), backend)(x, weights)
    weights.fill(0)
    out.sum().backward()
    assert torch.equal(out, 2 * x) and x.grad.tolist() == [2.0] * 4


def test_a_reused_numpy_buffer_changes_no_jax_result_or_gradient():
    function = hp.compile(differentiable_multiply)
    weights = torch.full([2**20], 2.0).numpy()  # XLA reads a buffer with this alignment in place.
    out = function(weights, weights)
    _, pullback = jax.vjp(lambda x: function(x, weights), jnp.ones(2**20))
    weights.fill(0)
    assert (out == 4).all() and (pullback(jnp.ones(2**20))[0] == 2).all()

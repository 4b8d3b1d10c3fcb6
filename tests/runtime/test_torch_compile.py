"""Kernels under torch.compile and torch.export, as custom ops."""

import helion
import helion.language as hl
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import helion_pallas as hp
from helion_pallas.examples import jagged_gdpa as gdpa
from helion_pallas.examples.hstu_attention import hstu_mha
from helion_pallas.runtime.specialization import PinnedKernel
from tests.batches import TINY, make_ragged_rows
from tests.calls import (
    CALLS,
    DERIVED_GRADIENTS,
    KERNELS,
    compute_cubic_loss,
    parametrize_calls,
    to_tuple,
)
from tests.serving import clear_compiled_kernels  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error:Dynamo")


@pytest.fixture(autouse=True)
def reset_dynamo():
    torch.compiler.reset()


def compile_graph(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def get_outputs(function, call):
    """Return the results, the arguments after the call, and any gradients."""
    floats = [x.requires_grad_(call.has_gradients) for x in call.make_floats()]
    results = to_tuple(function(*floats, *call.tables))
    gradients = (
        torch.autograd.grad(compute_cubic_loss(results), floats) if call.has_gradients else ()
    )
    return results, floats, gradients


@helion.kernel
def map_rows(x, offsets, scale: float, function: hl.constexpr = torch.sin):
    out = torch.zeros_like(x)
    for b in hl.grid(offsets.size(0) - 1):
        for t in hl.tile(offsets[b], offsets[b + 1]):
            out[t, :, :] = function(x[t, :, :] * scale)
    return out


@parametrize_calls(quick=["varlen", "paged"])
@pytest.mark.ci_only
def test_compiled_equals_eager(call):
    expected = get_outputs(call.bind_target("xla"), call)
    torch.testing.assert_close(
        get_outputs(compile_graph(call.bind_target("xla")), call), expected, rtol=0, atol=0
    )


@pytest.mark.slow
@parametrize_calls(quick=())
def test_inductor_with_symbolic_sizes(call):
    compiled = compile_graph(call.bind_target("xla"), "inductor", dynamic=True)
    torch.testing.assert_close(
        get_outputs(compiled, call), get_outputs(call.bind_target("xla"), call)
    )


@pytest.mark.slow
@parametrize_calls(["varlen", "paged"], quick=())
def test_on_each_target(call, target):
    expected = get_outputs(call.bind_target(target), call)
    torch.testing.assert_close(get_outputs(compile_graph(call.bind_target(target)), call), expected)


@parametrize_calls(KERNELS, quick=["varlen", "paged"])
@pytest.mark.ci_only
def test_every_op_passes_opcheck(call, monkeypatch):
    """This includes the ops of the backward kernels."""
    calls, run = [], PinnedKernel.call_kernel

    def record_call(self, arguments):
        calls.append(self.get_custom_op(arguments))
        return run(self, arguments)

    # Opcheck looks for changed operands with `allclose`, which torch lacks for fp8.
    close = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **k: close(a.double(), b.double(), **k))
    with monkeypatch.context() as patch:
        patch.setattr(PinnedKernel, "call_kernel", record_call)
        get_outputs(call.bind_target("xla"), call)
    assert len(calls) > call.has_gradients
    for i, (op, operands) in enumerate(calls):
        torch.library.opcheck(op, [x.detach() if i and torch.is_tensor(x) else x for x in operands])


@pytest.mark.slow
def test_new_lengths_and_numbers_share_one_graph():
    counter = CompileCounterWithBackend("aot_eager")

    def compute_attention(x, offsets, max_length):
        return hstu_mha(max_length, 0.5, x, x, x, offsets).sum(1)

    compiled = compile_graph(compute_attention, counter)
    for lengths in ([5, 9], [3, 8, 7], [11, 0, 4, 2], [30, 6, 1]):
        batch = *make_ragged_rows(lengths, 2, 32), max(lengths)
        torch.testing.assert_close(compiled(*batch), compute_attention(*batch))
    assert counter.frame_count == 2  # Torch tries fixed sizes first.


def test_a_users_kernel_with_a_config_and_a_function():
    x, offsets = make_ragged_rows([4, 6], 2, 32)
    outer_kernel = hp.compile(map_rows, config=TINY)

    def run_model(x):
        inner_kernel = hp.compile(map_rows, "xla", hp.Config(block_sizes=(8, 8)))
        x = inner_kernel(x.transpose(1, 2), offsets, 2.0, function=lambda y: y * y)
        return outer_kernel(x, offsets.numpy(), scale=0.5) + inner_kernel(
            x, offsets, 1.0, torch.cos
        )

    torch.testing.assert_close(compile_graph(run_model)(x), run_model(x))
    op, operands = outer_kernel.custom_op(x, offsets, 0.5)
    torch.testing.assert_close(op(*operands), (0.5 * x).sin())
    for power in (2, 3):
        out = compile_graph(outer_kernel)(x, offsets, 3.0, lambda y, power=power: y**power)
        torch.testing.assert_close(out, (3 * x) ** power)


def test_a_kernel_that_returns_nothing():
    @helion.kernel
    def accumulate(total, x):
        for t in hl.tile(x.size(0)):
            total[t, :] = total[t, :] + x[t, :]

    def accumulate_twice(total, x):
        assert hp.compile(accumulate)(total, x) is None
        hp.compile(accumulate)(total, total * x)

    total, x = torch.ones(5, 32, dtype=torch.int64), torch.full((5, 32), 2)
    compile_graph(accumulate_twice)(total, x)
    assert (total == 9).all()


def test_offsets_are_still_checked():
    x, offsets = make_ragged_rows([4, 6], 2, 32)
    with pytest.raises(ValueError, match=r"offsets\[2\] = 20 .* 10 rows"):
        compile_graph(hp.compile(map_rows))(x, offsets * 2, 1.0)


@parametrize_calls(DERIVED_GRADIENTS, quick=["softmax"])
def test_derived_gradients_equal_those_of_an_eager_call(call):
    def compute_gradient(function):
        q, *rest = call.make_floats()
        out, *_ = to_tuple(function(q.requires_grad_(), *rest, *call.tables))
        return torch.autograd.grad(out, q, out.detach().nan_to_num().cos())

    function = call.bind_target("xla")
    torch.testing.assert_close(
        compute_gradient(compile_graph(function)), compute_gradient(function)
    )


def test_a_missing_gradient_raises_only_when_it_is_requested():
    x, offsets = make_ragged_rows([4, 6], 2, 32)
    function = compile_graph(hp.compile(hp.differentiable(map_rows, {})))
    out = function(x.requires_grad_(), offsets, 1.0)
    with pytest.raises(NotImplementedError, match="map_rows has no gradient for `x`"):
        out.sum().backward()


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_exported_program_holds_the_op(strict):
    class Model(torch.nn.Module):
        def forward(self, x, offsets):
            return gdpa.jagged_gdpa(x, x, x, offsets, offsets)

    sizes = {"x": {0: torch.export.Dim.DYNAMIC}, "offsets": None}
    program = torch.export.export(
        Model(), make_ragged_rows([4, 6], 2, 32), dynamic_shapes=sizes, strict=strict
    )
    assert "torch.ops.helion_pallas.gdpa_forward" in program.graph_module.code
    x, offsets = make_ragged_rows([9, 8], 2, 32)
    torch.testing.assert_close(program.module()(x, offsets), Model()(x, offsets))


@pytest.mark.slow
def test_a_cache_is_updated_in_place_under_inference_mode():
    call = CALLS["slab"]
    with torch.inference_mode():
        floats = call.make_floats()
        out, cache = compile_graph(call.bind_target("xla"))(*floats, *call.tables)
    assert cache.data_ptr() == floats[-1].data_ptr()
    torch.testing.assert_close(
        (out, cache), call.bind_target("xla")(*call.make_floats(), *call.tables)
    )

"""The examples in float16 and under `torch.autocast`, and float16 on a TPU, which lacks it."""

import helion
import helion.language as hl
import pytest
import torch

import helion_pallas as hp
from helion_pallas.chips import CHIPS
from helion_pallas.examples import jagged_gdpa as gdpa
from helion_pallas.examples import varlen_attention as varlen
from helion_pallas.examples.harness import make_offsets, to_abstract_arguments
from helion_pallas.examples.ragged_paged_attention import get_kv_cache_shape
from tests.batches import TINY, check_against, make_constant_rows, make_ragged_rows
from tests.calls import CALLS, KERNELS, compute_cubic_loss, parametrize_calls, to_tuple
from tools.mosaic.check import MOSAIC_PYTHON, check_kernels

UNQUANTIZED = [name for name in KERNELS if name != "fp8_logits"]
ROW_COPIES = ["bag", "to_padded", "to_jagged"]


def get_call_name(call):
    return next(name for name in CALLS if CALLS[name] is call)


def make_inputs(call, dtype):
    """Return the float arguments of `call` in `dtype`, with values that float16 holds exactly."""
    inputs = [x.half().to(dtype) for x in call.make_floats()]
    if get_call_name(call) == "logits":  # Its weights are always float32.
        inputs[2] = inputs[2].float()
    if get_call_name(call) == "paged":
        inputs[3] = inputs[3].view(get_kv_cache_shape(4, 16, 2, 128, dtype))
    return inputs


def run_with_gradients(function, call, inputs):
    """Return the results of `function`, and the gradients of `inputs` if `call` has them."""
    inputs = [x.requires_grad_(call.has_gradients) for x in inputs]
    results = to_tuple(function(*inputs, *call.tables))
    if not call.has_gradients:
        return results, ()
    return results, torch.autograd.grad(
        compute_cubic_loss(tuple(x.float() for x in results)), inputs
    )


@pytest.mark.slow_on("interpret")
@parametrize_calls(UNQUANTIZED, quick=["softmax"])
def test_float16_matches_float32(call, target):
    actual = run_with_gradients(call.bind_target(target), call, make_inputs(call, torch.float16))
    expected = run_with_gradients(call.bind_target("xla"), call, make_inputs(call, torch.float32))
    for x, y in zip(*(sum(pair, ()) for pair in (actual, expected)), strict=True):
        tolerance = 2 * torch.finfo(torch.float16).eps * y[y.isfinite()].abs().max().item()
        torch.testing.assert_close(x.to(y.dtype).flatten(), y.flatten(), rtol=0, atol=tolerance)


@pytest.mark.slow
def test_float16_has_at_most_twice_the_error_of_torch(target):
    (q, starts), (k, _), (v, _), (grad_out, _) = (
        make_ragged_rows([5, 0, 40], 2, 32, torch.float16, seed) for seed in range(4)
    )
    check_against(
        *(varlen.reference, varlen.flash_attn_varlen_func, (q, k, v), starts, starts),
        grad_out=grad_out,
        compiled={"target": target, "config": TINY},
        causal=True,
    )


@pytest.mark.slow
def test_activations_near_the_limit_of_float16_do_not_overflow(target):
    q, k, v = (make_constant_rows([x]).half() for x in (16, 30, 2**-4))
    batch = q, k, v, make_offsets([1]), make_offsets([1])
    out = gdpa.jagged_gdpa(*batch, activation="gelu", target=target)
    assert (out == 16 * 30 * 128 * 2**-4).all()


@helion.kernel
def convert_float16(halves, floats):
    decoded, encoded = torch.empty_like(floats), torch.empty_like(halves)
    for t in hl.tile(halves.size(0)):
        decoded[t, :, :] = halves[t, :, :].float()
        encoded[t, :, :] = floats[t, :, :].half()
    return decoded, encoded


def test_a_tpu_kernel_converts_every_float16_exactly():
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(64, 8, 128)
    exact = halves.float()
    midpoints = (exact + exact.flatten().roll(1).view_as(exact)) / 2
    neighbors = [midpoints.nextafter(torch.tensor(x)) for x in (-torch.inf, torch.inf)]
    extremes = torch.tensor([65519.99, 65520, -65520, 3e38, -3e38, 1e-30, -1e-30, 2**-25])
    for floats in (exact, midpoints, *neighbors, extremes.repeat(64, 8, 16)):
        decoded, encoded = hp.compile(convert_float16, "interpret")(halves, floats)
        for actual, expected in ((decoded, exact), (encoded, floats.half())):
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert (encoded.signbit() == floats.signbit())[floats.abs() == 0].all()


@pytest.mark.slow
@parametrize_calls(["varlen", "paged"], quick=())
def test_a_tpu_moves_the_same_bytes_as_for_bfloat16(call):
    def count_traffic(dtype):
        shapes = to_abstract_arguments(make_inputs(call, dtype))
        tables = [x.numpy() for x in call.tables]
        counts = hp.count(lambda *x: call.bind_target("tpu:v6e")(*x, *tables), *shapes, chip="v6e")
        return counts.hbm_bytes, counts.dmas

    assert count_traffic(torch.float16) == count_traffic(torch.bfloat16)


@pytest.mark.skipif(not MOSAIC_PYTHON.exists(), reason="`make mosaic` builds its environment")
@parametrize_calls(UNQUANTIZED, quick=())
def test_mosaic_accepts_float16(call):
    tables = [x.numpy() for x in call.tables]

    def run_on_tpu(*arrays):
        return call.bind_target("tpu:v6e")(*arrays, *tables)

    results = check_kernels(
        run_on_tpu, *to_abstract_arguments(make_inputs(call, torch.float16)), chip=CHIPS["v6e"]
    )
    assert [result.rejection for result in results] == [None] * len(results)


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("error:Dynamo")
@parametrize_calls([x for x in UNQUANTIZED if x not in ROW_COPIES], quick=["paged"])
@pytest.mark.slow
def test_autocast_casts_inputs_but_not_caches(call, is_compiled):
    name, function = get_call_name(call), call.bind_target("xla")
    if is_compiled:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    inputs = make_inputs(call, torch.float32)
    with torch.autocast("cpu", torch.float16):
        results, gradients = run_with_gradients(function, call, inputs)
    half_inputs = make_inputs(call, torch.float16)
    expected_results, expected_gradients = run_with_gradients(
        call.bind_target("xla"), call, half_inputs
    )
    torch.testing.assert_close(results[0], expected_results[0])
    torch.testing.assert_close(gradients, tuple(x.float() for x in expected_gradients))
    if name in ("paged", "slab"):
        assert (results[1].data_ptr(), inputs[3].dtype) == (inputs[3].data_ptr(), torch.float32)
        assert torch.equal(inputs[3].flatten(), half_inputs[3].flatten().float())


@parametrize_calls(ROW_COPIES, quick=())
def test_autocast_does_not_cast_embeddings_or_padding(call):
    function, inputs = call.bind_target("xla"), call.make_floats()
    with torch.autocast("cpu", torch.float16):
        result = function(*inputs, *call.tables)
    torch.testing.assert_close(result, function(*inputs, *call.tables), rtol=0, atol=0)

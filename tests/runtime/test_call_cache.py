"""A replayed call gives the results and the errors of an uncached one."""

import concurrent.futures
import functools
import sys
import weakref

import helion
import helion.language as hl
import pytest
import torch
import triton
from torch.autograd import forward_ad

import helion_pallas as hp
from helion_pallas.examples import jagged_sum
from helion_pallas.examples.arguments import require_range
from helion_pallas.runtime import call_cache, recording
from helion_pallas.runtime.specialization import PinnedKernel
from tests.calls import CALLS, OFFSETS, TRAINING, parametrize_calls, to_tuple
from tests.serving import clear_compiled_kernels, make_int32, make_normal  # noqa: F401

THIS_MODULE = sys.modules[__name__]
FACTOR = GRADIENT_FACTOR = 2.0
on_cached_targets = pytest.mark.parametrize(
    "target", ["xla", pytest.param("triton", marks=pytest.mark.triton)], indirect=["target"]
)


def apply_factor(x, bias=1.0):
    return x * FACTOR + bias


@helion.kernel
def scale_rows(x, scale: float):
    out = x.new_empty(x.size())
    for t in hl.tile(x.size(0)):
        out[t, :] = apply_factor(x[t, :]) * scale
    return out.T


@helion.kernel
def scale_gradient(grad_out):
    grad_x = grad_out.new_empty([grad_out.size(1), grad_out.size(0)])
    rows = grad_out.T
    for t in hl.tile(rows.size(0)):
        grad_x[t, :] = rows[t, :] * GRADIENT_FACTOR
    return grad_x


@helion.kernel
def add_next_rows(cache, x):
    for t in hl.tile(x.size(0)):
        cache[t, :] = cache[t, :] + x[t, :]
    return cache


@pytest.fixture
def warm_up(monkeypatch):
    """Return a function that repeats a call until it is replayed, and returns that result."""
    uncached_calls, call_kernel = [], PinnedKernel.call_kernel

    def count_call(*args):
        uncached_calls.append(None)
        return call_kernel(*args)

    def call_until_replayed(function, *args, **kwargs):
        for _ in range(16 * call_cache.RECORDING_THRESHOLD):
            uncached_calls.clear()
            result = function(*args, **kwargs)
            if not uncached_calls:
                return result
        pytest.fail("the call is never replayed")

    monkeypatch.setattr(PinnedKernel, "call_kernel", count_call)
    return call_until_replayed


def compile_uncached(kernel, target):
    return hp.CompiledKernel(kernel, target, None)


@on_cached_targets
@pytest.mark.slow_on("triton")
@parametrize_calls([name for name in CALLS if name != "top_k"], quick=["sum"])
def test_a_replay_of_an_example_reads_its_own_arguments(call, target, warm_up):
    function = call.bind_target(target)
    expected_floats, actual_floats = call.make_floats(seed=1), call.make_floats(seed=1)
    with torch.overrides.BaseTorchFunctionMode():  # A mode bypasses the cache.
        expected = to_tuple(function(*expected_floats, *call.tables))
    warm_up(function, *call.make_floats(), *call.tables)
    actual = to_tuple(function(*actual_floats, *(x.clone() for x in call.tables)))
    torch.testing.assert_close([*actual, *actual_floats], [*expected, *expected_floats])


@on_cached_targets
@pytest.mark.slow_on("triton")
@parametrize_calls([*TRAINING, "sum"], quick=["sum"])
def test_a_replay_has_gradients(call, target, warm_up):
    def compute_gradients(seed):
        leaves = [x.requires_grad_() for x in call.make_floats(seed)]
        out = to_tuple(call.function(*leaves, *call.tables, target=target))[0]
        return torch.autograd.grad(out, leaves, out.detach().cos())

    with torch.overrides.BaseTorchFunctionMode():
        expected = compute_gradients(seed=1)
    warm_up(call.bind_target(target), *call.make_floats(), *call.tables)
    warm_up(compute_gradients, seed=0)
    torch.testing.assert_close(compute_gradients(seed=1), expected)


@on_cached_targets
def test_changed_python_values_are_never_replayed(target, warm_up, monkeypatch):
    function, x = compile_uncached(scale_rows, target), make_normal(3, 4, seed=0)
    torch.testing.assert_close(warm_up(function, x, 1.0).T, 2 * x + 1)
    monkeypatch.setattr(THIS_MODULE, "FACTOR", 3.0)
    torch.testing.assert_close(function(x, 1.0).T, 3 * x + 1)
    warm_up(function, x, 1.0)
    monkeypatch.setattr(apply_factor, "__defaults__", (5.0,))
    torch.testing.assert_close(function(x, 1.0).T, 3 * x + 5)
    warm_up(function, x, 1.0)
    monkeypatch.setattr(apply_factor, "__code__", (lambda x, bias: x - bias).__code__)
    torch.testing.assert_close(function(x, 1.0).T, x - 5)


@on_cached_targets
def test_a_backward_pass_has_the_values_of_its_forward_pass(target, warm_up, monkeypatch):
    function = compile_uncached(hp.differentiable(scale_rows, {"x": scale_gradient}), target)
    x, cotangent = torch.ones(3, 4, requires_grad=True), make_normal(4, 3, seed=0)

    def compute_gradient(out):
        return torch.autograd.grad(out, x, cotangent)[0].T

    warm_up(lambda: compute_gradient(function(x, 1.0)))
    earlier_out = function(x, 1.0)
    monkeypatch.setattr(THIS_MODULE, "GRADIENT_FACTOR", 3.0)
    torch.testing.assert_close(compute_gradient(function(x, 1.0)), 3 * cotangent)
    torch.testing.assert_close(compute_gradient(earlier_out), 2 * cotangent)


@on_cached_targets
def test_the_guard_covers_numbers_strides_and_shapes(target, warm_up):
    function, x = compile_uncached(scale_rows, target), torch.ones(3, 4)
    warm_up(function, x, 1.0)
    assert function(x, 2.0).eq(6).all()
    for other in (make_normal(4, 3, seed=0).T, make_normal(4, 3, seed=1)):
        torch.testing.assert_close(function(other, 1.0).T, 2 * other + 1)
    with pytest.raises(ValueError, match="complex64, which is not supported"):
        function(x.to(torch.complex64), 1.0)


def test_the_guard_distinguishes_signed_zeros(warm_up):
    function, x = compile_uncached(scale_rows, "xla"), torch.ones(3, 4)
    assert not warm_up(function, x, 0.0).signbit().any()
    assert function(x, -0.0).signbit().all()


@on_cached_targets
def test_offsets_on_the_host_are_checked_on_each_replay(target, warm_up):
    x, offsets = make_normal(21, 32, seed=0), OFFSETS.clone()
    function = functools.partial(jagged_sum.jagged_sum, x, offsets, target=target)
    warm_up(function)
    offsets.numpy()[1] = 7  # The version counter does not see this.
    torch.testing.assert_close(function(), jagged_sum.reference(x, offsets))
    offsets.numpy()[-1] = 22
    for _ in range(2):
        with pytest.raises(ValueError, match=r"offsets\[3\] = 22"):
            function()


@on_cached_targets
def test_overlap_is_checked_on_each_replay(target, warm_up):
    function, rows = compile_uncached(add_next_rows, target), torch.ones(6, 4)
    cache = warm_up(function, torch.zeros(3, 4), rows[:3])
    version = cache._version
    assert function(cache, rows[:3]) is cache and cache._version > version
    with pytest.raises(ValueError, match="overlaps `x`"):
        function(rows[1:4], rows[:3])
    assert function(rows[:3], rows[:3]).eq(2).all()

    pairs = torch.ones(4, 2, 4)
    warm_up(function, pairs[:3, 0], pairs[:3, 1])
    with pytest.raises(ValueError, match="overlaps `x`"):
        function(pairs[:3, 0], pairs[1:, 0])


def test_a_repeated_tensor_is_not_replayed_for_distinct_ones(warm_up):
    @hp.cache_calls
    def subtract_and_scale(x, y):
        return hp.compile(scale_rows, "xla")(x - y, 1.0)

    x, y = make_normal(3, 4, seed=0), make_normal(3, 4, seed=1)
    warm_up(subtract_and_scale, x, x)
    torch.testing.assert_close(subtract_and_scale(x, y).T, 2 * (x - y) + 1)


def test_autocast_and_transforms_apply_after_a_replay(warm_up):
    x = make_normal(21, 32, seed=0)
    function = functools.partial(jagged_sum.jagged_sum, offsets=OFFSETS, target="xla")
    expected = warm_up(function, x)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert function(x).dtype == warm_up(function, x).dtype == dtype
    torch.testing.assert_close(torch.vmap(function)(x[None])[0], expected)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        function(forward_ad.make_dual(x, x))
    with torch.no_grad():
        warm_up(function, x.requires_grad_())
    assert function(x).grad_fn is not None


@pytest.mark.parametrize(
    "select_rows",
    [
        lambda x, count: x[: int(count)],
        lambda x, count: x[: hp.on_host(count).item()],
        lambda x, count: x * len(x[x[:, 0] < count]),
        lambda x, count: x * len(x.narrow(0, 0, count[0])),
    ],
    ids=["int", "on_host", "mask", "size"],
)
def test_a_function_of_contents_is_not_replayed(select_rows):
    @hp.cache_calls
    def scale_selection(x, count):
        rows = select_rows(x, count).sum(0).expand(3, 4)
        return hp.compile(scale_rows, "xla")(rows, 1.0)

    x = torch.arange(3.0)[:, None].expand(3, 4)
    for count in map(make_int32, [[1]] * 2 * call_cache.RECORDING_THRESHOLD + [[2]]):
        assert scale_selection(x, count).eq(2 * select_rows(x, count).sum(0)[0] + 1).all()


@hp.cache_check
def require_ranges(name, arrays, minimum, maximum):
    for array in arrays:
        require_range(name, array, minimum, maximum)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_replay_repeats_checks_and_random_draws(is_nested, warm_up):
    @hp.cache_calls
    def scale_noise(x, lengths):
        if is_nested:
            require_ranges("lengths", [lengths], 0, 5)
        else:
            require_range("lengths", lengths, 0, 5)
        return hp.compile(scale_rows, "xla")(x[lengths * 0][0] + torch.rand(3, 4), 1.0)

    x, lengths = torch.zeros(3, 4), make_int32([1, 2])
    assert not warm_up(scale_noise, x, lengths).equal(scale_noise(x, lengths))
    lengths[1] = 6
    with pytest.raises(ValueError, match=r"`lengths\[1\]` must be at most 5"):
        scale_noise(x, lengths)


def test_a_replaced_global_of_an_example_is_called(warm_up, monkeypatch):
    arguments = make_normal(21, 32, seed=0), OFFSETS
    warm_up(jagged_sum.jagged_sum, *arguments, target="xla")
    monkeypatch.setattr(hp, "compile", lambda *_: lambda *_: "replaced")
    assert jagged_sum.jagged_sum(*arguments, target="xla") == "replaced"


@pytest.mark.triton
def test_a_replay_depends_on_the_alignment_that_host_code_read(warm_up):
    @hp.cache_calls
    def scale_by_alignment(x):
        misalignment = recording.record_generated_code(lambda: x.data_ptr() % 16)
        return hp.compile(scale_rows, "triton")(x, float(misalignment))

    storage = torch.zeros(13, device="cpu" if triton.knobs.runtime.interpret else "cuda")
    assert warm_up(scale_by_alignment, storage[:12].view(3, 4)).eq(0).all()
    assert scale_by_alignment(storage[1:].view(3, 4)).eq(4).all()


@on_cached_targets
def test_no_tensor_outlives_its_call(target):
    function = compile_uncached(scale_rows, target)
    for _ in range(call_cache.RECORDING_THRESHOLD + 1):
        result = weakref.ref(function(torch.ones(3, 4), 1.0))
        assert result() is None


def test_threads_record_and_replay_their_own_calls():
    function = compile_uncached(scale_rows, "xla")

    def check_calls(seed):
        for x in make_normal(20, 3, 4, seed=seed):
            torch.testing.assert_close(function(x, 1.0).T, 2 * x + 1)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(check_calls, range(4)))


@pytest.mark.slow
def test_a_method_with_replays_compiles_as_one_graph():
    call = CALLS["slab"]
    function, floats = call.bind_target("xla"), call.make_floats()
    for _ in range(call_cache.RECORDING_THRESHOLD + 1):
        expected = function(*floats, *call.tables)
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*floats, *call.tables), expected)

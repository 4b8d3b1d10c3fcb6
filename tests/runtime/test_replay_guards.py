"""A function with `hp.cache_calls` gives the result of the undecorated one after any change."""

import contextlib
import dataclasses
import functools
import types

import helion
import helion.language as hl
import pytest
import torch

import helion_pallas as hp
from helion_pallas.runtime import call_cache, recording

SETTINGS = types.SimpleNamespace(factor=1.0, factors={"query": 1.0})
FACTOR = 1.0
FIRST_SENTINEL, SECOND_SENTINEL = object(), object()


@helion.kernel
def increment_vector(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t] = x[t] + 1
    return out


increment = hp.compile(increment_vector, "xla")


@dataclasses.dataclass(eq=False)
class Layer:
    factor: float = 1.0

    def scale_vector(self, x):
        return increment(x * self.factor)


@torch.library.custom_op("test_replay_guards::select_prefix", mutates_args=())
def select_prefix(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    return x[: int(count)].clone()


def repeat_call(function, *args):
    """Call `function` often enough to replay it, even if the first recording compiles."""
    return [function(*args) for _ in range(2 * call_cache.RECORDING_THRESHOLD + 1)]


@pytest.fixture
def x():
    return torch.arange(4.0)


def scale_by_attribute(x):
    return increment(x * SETTINGS.factor)


def scale_by_item(x):
    return increment(x * max(SETTINGS.factors.values()))


@contextlib.contextmanager
def enter_scope():
    yield


@enter_scope()
def scale_under_decorator(x):
    return increment(x * FACTOR)


@pytest.mark.parametrize(
    "kind", ["attribute", "item", "decorator", "closure", "partial", "method", "argument", "nested"]
)
def test_a_replay_is_guarded_on_reachable_state(kind, x, monkeypatch):
    factor, layer, cached_function = 1.0, Layer(), hp.cache_calls(scale_by_attribute)
    function, *args = {
        "attribute": [scale_by_attribute],
        "item": [scale_by_item],
        "decorator": [scale_under_decorator],
        "closure": [lambda x: increment(x * factor)],
        "partial": [functools.partial(Layer.scale_vector, layer)],
        "method": [layer.scale_vector],
        "argument": [lambda method, x: method(x), layer.scale_vector],
        "nested": [lambda x: cached_function(x) + 0],
    }[kind]
    cached = hp.cache_calls(function)
    assert repeat_call(cached, *args, x)[-1].equal(x + 1)
    with monkeypatch.context() as patch:
        patch.setattr(hp.CompiledKernel, "__call__", None)  # Only a replay succeeds.
        assert cached(*args, x).equal(x + 1)
    factor = layer.factor = 2.0
    monkeypatch.setattr(SETTINGS, "factor", 2.0)
    monkeypatch.setitem(SETTINGS.factors, "query", 2.0)
    monkeypatch.setitem(globals(), "FACTOR", 2.0)
    assert cached(*args, x).equal(2 * x + 1)


def test_sentinel_arguments_are_distinct(x):
    cached = hp.cache_calls(lambda x, mode: increment(x * (2 if mode is FIRST_SENTINEL else 3)))
    repeat_call(cached, x, FIRST_SENTINEL)
    assert cached(x, SECOND_SENTINEL).equal(3 * x + 1)


def test_an_attribute_of_a_tensor_is_read_on_each_call(x):
    cached = hp.cache_calls(lambda x: increment(x * getattr(x, "factor", 1)))
    repeat_call(cached, x)
    for x.factor in (2, 3):
        assert all(result.equal(x.factor * x + 1) for result in repeat_call(cached, x))


def test_a_function_that_changes_the_stream_is_not_replayed(x, monkeypatch):
    streams = ["default"]
    monkeypatch.setattr(recording, "_get_current_stream", lambda: streams[-1])

    @hp.cache_calls
    def increment_on_side_stream(x):
        streams.append("side")
        result = increment(x)
        streams.pop()
        return result

    repeat_call(increment_on_side_stream, x)
    monkeypatch.setattr(hp.CompiledKernel, "__call__", lambda *_: streams[-1])
    assert increment_on_side_stream(x) == "side"


def test_a_comparison_of_addresses_is_repeated(x):
    cached = hp.cache_calls(lambda x, y: increment(x * (x.data_ptr() == y.data_ptr())))
    repeat_call(cached, x, x.clone())
    assert cached(x, x[:]).equal(x + 1)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "select_values",
    [
        lambda x, count: x[:1].repeat_interleave(count),
        lambda x, count: torch.where(x < count)[0],
        lambda x, count: x.tensor_split(count)[0],
        lambda x, count: torch.ops.test_replay_guards.select_prefix(x, count),
    ],
    ids=["repeat_interleave", "where", "tensor_split", "custom_op"],
)
def test_a_shape_that_depends_on_contents_is_not_replayed(mode, select_values, x):
    cached = hp.cache_calls(lambda x, count: increment(x * len(select_values(x, count))))
    with mode():
        repeat_call(cached, x, torch.tensor([1]))
        assert cached(x, torch.tensor([2])).equal(2 * x + 1)


def test_a_replay_in_inference_mode_has_composite_operations(x, monkeypatch):
    cached = hp.cache_calls(lambda x: increment(x.reshape(2, 2).to(torch.int32).flatten().float()))
    with torch.inference_mode():
        repeat_call(cached, x.clone())
        monkeypatch.setattr(hp.CompiledKernel, "__call__", None)
        assert cached(x + 1).equal(x + 2)


@pytest.mark.parametrize(
    "copy_vector",
    [
        lambda x: torch.empty(1, 4).copy_(x).t_()[:, 0],
        lambda x: torch.vmap(lambda element: element.reshape(1)[0])(x),
        lambda x: torch.flatten(input=x)[: torch.numel(input=x)],
    ],
    ids=["in_place_view", "vmap", "keyword_operands"],
)
def test_a_recording_accepts_any_torch_call(copy_vector, x):
    cached = hp.cache_calls(lambda x: increment(copy_vector(x)))
    assert all(result.equal(x + 1) for result in repeat_call(cached, x))


def test_the_guard_has_the_arguments_from_before_the_call(x):
    @hp.cache_calls
    def accumulate_into(out, x):
        factor = 2 if out.requires_grad else 3
        return out.add_(increment(x.detach()) * factor * x)

    leaf = x.clone().requires_grad_()
    for _ in range(2 * call_cache.RECORDING_THRESHOLD):
        accumulate_into(torch.zeros(4), leaf)
    assert accumulate_into(leaf * 0, leaf).equal((x + 1) * 2 * x)


def test_an_update_of_a_list_argument_is_repeated(x):
    @hp.cache_calls
    def advance_state(state):
        state[0] = increment(state[0])

    state = [x]
    call_count = len(repeat_call(advance_state, state))
    assert state[0].equal(x + call_count)


@pytest.mark.parametrize("is_closure", [False, True])
def test_a_check_of_a_tensor_in_an_object_is_repeated(is_closure, x):
    @hp.cache_check
    def check_batch(batch):
        if batch.lengths.min() < 0:
            raise ValueError("`lengths` must not be negative")

    @hp.cache_calls
    def check_and_increment(x, lengths):
        batch = types.SimpleNamespace(lengths=lengths)
        if is_closure:
            hp.cache_check(lambda: check_batch(batch))()
        else:
            check_batch(batch)
        return increment(x)

    repeat_call(check_and_increment, x, torch.tensor([1]))
    with pytest.raises(ValueError, match="must not be negative"):
        check_and_increment(x, torch.tensor([-1]))

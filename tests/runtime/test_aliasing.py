"""Arguments that share memory with one that the kernel updates."""

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import helion_pallas as hp
from helion_pallas.runtime.aliasing import find_aliases
from tests.conftest import on_every_target


@helion.kernel
def store_columns(k_cache, v_cache, k, v):
    for t in hl.tile(k.size(0)):
        k_cache[t, 0] = k[t]
        v_cache[t, 1] = v[t]


@helion.kernel
def increment_then_read(a, b):
    out = torch.empty_like(b)
    for t in hl.tile(a.size(0)):
        a[t] = a[t] + 1
    hl.barrier()
    for t in hl.tile(a.size(0)):
        out[t] = b[t]
    return out


@helion.kernel
def read_around_a_write(a, b):
    out = torch.empty_like(b)
    for t in hl.tile(a.size(0)):
        before = b[t]
        a[t] = a[t] + 1
        out[t] = 100 * before + b[t]
    return out


@helion.kernel
def increment_and_return_original(a, b):
    original = b * 1
    for t in hl.tile(a.size(0)):
        a[t] = a[t] + 1
    return original


@helion.kernel
def store_rows(k_cache, v_cache, k, v, slots):
    for t in hl.tile(k.size(0)):
        k_cache[slots[t], :, :] = k[t, :, :]
        v_cache[slots[t], :, :] = v[t, :, :]


@on_every_target
@pytest.mark.slow_on("interpret")
def test_the_same_tensor_twice_receives_both_writes(target):
    cache, k, v = torch.zeros(3, 2), torch.arange(3.0), torch.arange(3.0) + 10
    hp.compile(store_columns, target)(cache, cache.view(3, 2), k, v)
    assert torch.equal(cache, torch.stack([k, v], 1))


@on_every_target
@pytest.mark.slow_on("interpret")
def test_a_write_is_visible_through_the_other_parameter(target):
    x = torch.arange(8.0)
    out = hp.compile(read_around_a_write, target)(x, x)
    assert torch.equal(x, torch.arange(8.0) + 1) and torch.equal(out, 100 * (x - 1) + x)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_aliased_and_distinct_calls_use_different_programs(backend):
    torch.compiler.reset()
    function = hp.compile(increment_then_read)
    function = torch.compile(function, fullgraph=True, backend=backend) if backend else function
    x, y = torch.ones(4), torch.ones(4)
    assert function(x, y).tolist() == [1.0] * 4
    assert function(x, x).tolist() == x.tolist() == [3.0] * 4
    assert function(x, y).tolist() == [1.0] * 4


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_views_created_in_a_compiled_graph(backend):
    def call_on_views(x, start):
        return hp.compile(increment_then_read)(x[:4], x[start : start + 4])

    torch.compiler.reset()
    function, x = torch.compile(call_on_views, fullgraph=True, backend=backend), torch.ones(8)
    assert function(x, 0).tolist() == [2.0] * 4
    assert function(x, 4).tolist() == [1.0] * 4
    with pytest.raises(Exception, match="overlaps `b`"):
        function(x, 2)
    assert x.tolist() == [3.0] * 4 + [1.0] * 4


def test_overlapping_views_are_rejected_before_any_write():
    x, function = torch.arange(6.0), hp.compile(increment_then_read)
    for other in (x[2:], x.numpy()[2:], torch.from_numpy(x.numpy()[1:5]), x[:1].expand(4)):
        with pytest.raises(ValueError, match="`a` is updated in place and overlaps `b`"):
            function(x[:4], other)
    with pytest.raises(ValueError, match=r"`a` .* can map several elements to one address"):
        function(x[:1].expand(4), torch.ones(4))
    with pytest.raises(ValueError, match=r"`a` .* must be a torch tensor"):
        function(np.ones(4, np.float32), torch.ones(4))
    with pytest.raises(ValueError, match=r"`a` .* is the same tensor as `b`. Pass a copy"):
        hp.compile(increment_and_return_original)(x, x)
    assert torch.equal(x, torch.arange(6.0))


def test_the_overlap_test_is_exact_for_random_views():
    random, buffer = np.random.default_rng(0), torch.arange(6 * 5 * 4).view(6, 5, 4)

    def create_view():
        starts, steps = random.integers(0, 4, 3), random.integers(1, 4, 3)
        view = buffer[*(slice(a, None, b) for a, b in zip(starts, steps, strict=True))]
        return view.permute(*random.permutation(3).tolist())

    for _ in range(300):
        arguments = {"a": create_view(), "b": create_view()}
        try:
            is_disjoint = not find_aliases(arguments, ["a"])
        except ValueError:
            is_disjoint = False
        assert is_disjoint == (not np.isin(*arguments.values()).any())


@on_every_target
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.slow_on("interpret")
def test_disjoint_halves_of_one_cache_are_updated(axis, target):
    cache = torch.arange(2 * 6 * 128.0).view(2, 6, 1, 128).movedim(0, axis).contiguous()
    k, v, slots = -torch.ones(3, 1, 128), -2 * torch.ones(3, 1, 128), torch.tensor([4, 0, 2])
    expected = cache.clone()
    expected.select(axis, 0)[slots], expected.select(axis, 1)[slots] = k, v
    hp.compile(store_rows, target)(*cache.unbind(axis), k, v, slots.int())
    assert torch.equal(cache, expected)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_jax_array_passed_twice_is_two_values(wrap):
    cache, k, v = jnp.zeros((3, 2)), jnp.ones(3), jnp.full(3, 2.0)
    k_cache, v_cache = wrap(hp.compile(store_columns))(cache, cache, k, v)
    assert k_cache.tolist() == [[1.0, 0.0]] * 3 and v_cache.tolist() == [[0.0, 2.0]] * 3

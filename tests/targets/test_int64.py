"""int64 is exact on every target, and int64 offsets compile to the same code as int32 ones."""

import random

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import helion_pallas as hp
from tests.conftest import on_every_target
from tests.frontend.test_boundary_values import find_mismatches

SMALL_TILES = hp.Config(block_sizes=(16, 16))


def generate_int64(count, seed):
    """Return values of every magnitude, then the boundaries of both words."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(-(2**63), 2**63 - 1, [count], generator=generator)
    values >>= torch.randint(64, [count], generator=generator)
    boundaries = [
        s * 2**n + d for n in (0, 24, 31, 32, 48, 62) for s in (1, -1) for d in (-1, 0, 1)
    ]
    boundaries = torch.tensor([*boundaries, 2**63 - 1, -(2**63)])
    return torch.cat([values, boundaries[torch.randperm(len(boundaries), generator=generator)]])


@helion.kernel
def apply_binary(a, b, function):
    out = torch.empty_like(a)
    for t in hl.tile(a.size(0)):
        out[t] = function(a[t], b[t])
    return out


def make_nonzero(x):
    """Return `x` with 7 in place of 0, and of -1, which overflows as a divisor of the minimum."""
    return torch.where((x == 0) | (x == -1), 7, x)


FUNCTIONS = {
    "ring": lambda a, b: (a * b + a - b) ^ (-a | ~b & a.abs()) ^ a * 1_000_003 ^ b * (2**40 + 5),
    "division": lambda a, b: a // make_nonzero(b) ^ a % make_nonzero(b),
    "constant division": lambda a, b: a % 1000 + b // -(2**33 + 1) + a // 2**35 + b % 64,
    "shifts": lambda a, b: (a << (b & 63)) ^ (a >> (b & 63)) ^ (a << 7) ^ (b >> 33) ^ (a >> 5),
    "order": lambda a, b: (
        torch.minimum(a, b) - a.clamp(-5, 2**31) + a.sign() + (a < b) + 2 * (a >= 3) + 4 * (a == b)
    ),
    "floats": lambda a, b: (a >> 1).float().long() + a.int() + b.to(torch.int8) + b.bool(),
    "products of int32": lambda a, b: a.int().long() * b.int() + (a.int() + b.int()),
}


@on_every_target
@pytest.mark.slow_on("interpret")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_arithmetic_equals_torch(name, target):
    a, b = generate_int64(2000, seed=0), generate_int64(2000, seed=1)
    out = hp.compile(apply_binary, target)(a, b, FUNCTIONS[name])
    torch.testing.assert_close(out, FUNCTIONS[name](a, b), rtol=0, atol=0)


@helion.kernel
def summarize_timestamps(x, offsets):
    totals = x.new_zeros([offsets.size(0) - 1])
    latest = torch.zeros_like(totals)
    running = torch.zeros_like(x)
    for b in hl.grid(totals.size(0)):
        total = hl.zeros([], dtype=torch.int64)
        maximum = hl.full([], -(2**62), dtype=torch.int64)
        for t in hl.tile(offsets[b], offsets[b + 1]):
            running[t] = total + x[t].cumsum(0)
            total = total + x[t].sum(0)
            maximum = torch.maximum(maximum, x[t].amax(0))
        totals[b] = total
        latest[b] = maximum
    return totals, latest, running, x.cumsum(0), x.sum(), x.amin()


@on_every_target
def test_reductions_and_scans_are_exact(target):
    x, offsets = generate_int64(4, seed=2), torch.tensor([0, 5, 42])
    results = hp.compile(summarize_timestamps, target, SMALL_TILES)(x, offsets)
    parts = x.split([5, 37])
    expected = (
        torch.stack([part.sum() for part in parts]),
        torch.stack([part.amax() for part in parts]),
        torch.cat([part.cumsum(0) for part in parts]),
        *(x.cumsum(0), x.sum(), x.amin()),
    )
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@helion.kernel
def aggregate_by_key(totals, values, keys):
    maxima = torch.zeros_like(totals)
    for t in hl.tile(values.size(0)):
        hl.atomic_add(totals, [keys[t]], values[t])
        hl.atomic_max(maxima, [keys[t]], values[t])
    return maxima


@on_every_target
@pytest.mark.slow_on("interpret")
def test_atomics_are_exact_and_update_an_argument(target):
    values, totals = generate_int64(2, seed=3), generate_int64(0, seed=4)[:5]
    keys = torch.arange(len(values)) % 5
    expected_totals = totals.index_add(0, keys, values)
    expected_maxima = torch.zeros_like(totals).scatter_reduce(0, keys, values, "amax")
    maxima = hp.compile(aggregate_by_key, target, SMALL_TILES)(totals, values, keys)
    assert totals.tolist() == expected_totals.tolist()
    assert maxima.tolist() == expected_maxima.tolist()


@helion.kernel
def exchange_values(slots, expected, values):
    old = torch.empty_like(slots)
    for t in hl.tile(slots.size(0)):
        old[t] = hl.atomic_cas(slots, [t], expected[t], values[t])
    return old


@on_every_target
@pytest.mark.slow_on("interpret")
def test_compare_and_swap_compares_both_words(target):
    slots, values = generate_int64(0, seed=5), generate_int64(0, seed=6)
    before = slots.clone()
    expected = slots + torch.arange(len(slots)) % 3 * 2**31
    old = hp.compile(exchange_values, target, SMALL_TILES)(slots, expected, values)
    assert old.tolist() == before.tolist()
    assert slots.tolist() == torch.where(before == expected, values, before).tolist()


@helion.kernel
def look_up_by_age(table, metadata, timestamps, now):
    """Column 0 of `metadata` holds offsets, and column 1 holds timestamps."""
    out = table.new_zeros([timestamps.size(0)])
    ages = torch.zeros_like(timestamps)
    previous_times = timestamps - 1
    for b in hl.grid(metadata.size(0) - 1):
        for t in hl.tile(metadata[b, 0], metadata[b + 1, 0]):
            out[t] = table[(timestamps[t] - metadata[b, 1]).clamp(-3, 3) + 3]
            out[t] += table[timestamps[t] - previous_times[t]]
            ages[t] = now - timestamps[t]
    return out, ages


@on_every_target
@pytest.mark.slow_on("interpret")
def test_large_values_stay_exact_beside_offsets_and_inside_an_index(target):
    base = 1_700_000_000_000
    metadata = torch.tensor([[0, base], [3, base + 2**32], [5, 0]])
    timestamps = base + torch.tensor([-1, 2, 2**32, 2**32 + 1, 0])
    compiled = hp.compile(look_up_by_age, target)
    out, ages = compiled(torch.arange(7.0), metadata, timestamps, 2 * base)
    assert out.tolist() == [3, 6, 7, 5, 1]
    assert ages.tolist() == (2 * base - timestamps).tolist()


@pytest.mark.parametrize("is_x64", [True, False])
def test_jax_callers_get_exact_results_under_jit(is_x64):
    end, begin = np.array([1_700_000_005_000, 2**62]), np.full(2, 1_700_000_000_000)
    compiled = hp.compile(apply_binary, "xla")
    with jax.enable_x64(is_x64):
        if is_x64:
            subtract = jax.jit(lambda a, b: compiled(a, b, torch.sub))
            out = subtract(jnp.asarray(end), jnp.asarray(begin))
        else:  # JAX itself would truncate an int64 parameter.
            out = jax.jit(lambda: compiled(end, begin, torch.sub))()
    assert np.asarray(out).tolist() == (end - begin).tolist()


@helion.kernel
def average_paged_window(cache, page_table, offsets, lengths):
    rows, page_size = cache.flatten(0, 1), cache.size(1)
    out = cache.new_zeros([cache.size(0), cache.size(2), cache.size(3)])
    for b, h in hl.grid([page_table.size(0), cache.size(2)]):
        query_count = offsets[b + 1] - offsets[b]
        for tq in hl.tile(query_count):
            acc = hl.zeros([tq, cache.size(3)], dtype=torch.float32)
            for tk in hl.tile(lengths[b]):
                slots = page_table[b, tk.index // page_size] * page_size + tk.index % page_size
                mask = tk.index[None, :] <= tq.index[:, None] + (lengths[b] - query_count)
                acc = hl.dot(torch.where(mask, 1.0, 0.0), rows[slots, h, :], acc=acc)
            out[tq.index + offsets[b], h, :] = acc / lengths[b]
    return out


@pytest.mark.parametrize("target_name", ["xla", "tpu:v6e", "triton"])
def test_int64_offsets_and_page_ids_compile_like_int32(target_name):
    cache = torch.zeros(64, 16, 2, 128)
    tables = torch.zeros(3, 8), torch.zeros(4), torch.zeros(3)
    compiled = hp.compile(average_paged_window, target_name)
    narrow, wide = (compiled.source(cache, *(x.to(t) for x in tables)) for t in (torch.int32, int))
    assert wide == narrow


BINARY_OPERATIONS = (
    *(torch.add, torch.sub, torch.mul, torch.minimum, torch.maximum),
    *(torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor),
    lambda x, y: torch.where(x < y, y, x + 1),
)
UNARY_OPERATIONS = (
    *(torch.abs, torch.neg, torch.sign, torch.bitwise_not),
    lambda x: x.int().long(),
    lambda x: x.clamp(-1000, 2**20),
    lambda x: x & 0xFFFF,
    lambda x: x % 2**31,
    lambda x: x >> 32,
    lambda x: x << 11,
    lambda x: x * 70_000,
    lambda x: x - 2**31,
    lambda x: (x > 5).long(),
)


def generate_expression(rng, depth):
    """Return a function of two arrays whose operands often, but not always, fit 32 bits."""
    if depth == 0:
        return rng.choice([lambda a, b: a, lambda a, b: b.int().long(), lambda a, b: b >> 48])
    left, right = generate_expression(rng, depth - 1), generate_expression(rng, depth - 1)
    unary, binary = rng.choice(UNARY_OPERATIONS), rng.choice(BINARY_OPERATIONS)
    return lambda a, b: unary(binary(left(a, b), right(a, b)))


@pytest.mark.parametrize("seed", [0, *(pytest.param(i, marks=pytest.mark.slow) for i in (1, 2, 3))])
def test_range_analysis_narrows_only_values_that_fit_int32(seed):
    rng = random.Random(seed)
    expressions = {i: generate_expression(rng, depth=3) for i in range(8)}
    a, b = generate_int64(200, seed)[:, None], generate_int64(200, seed + 10)[:, None]
    assert not find_mismatches(expressions, a, b, "xla")

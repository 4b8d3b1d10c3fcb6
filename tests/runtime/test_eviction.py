"""The program caches are bounded, and eviction frees executables and generated modules."""

import gc
import linecache

import helion
import helion.language as hl
import jax
import numpy as np
import pytest

import helion_pallas as hp
from helion_pallas import frontend
from helion_pallas.runtime import loading
from helion_pallas.runtime.cache import LruCache
from tests.calls import parametrize_calls
from tests.serving import copy_to_jax


@pytest.fixture
def jitted_functions(monkeypatch):
    monkeypatch.setattr(loading, "_jitted_functions", LruCache(2))
    yield loading._jitted_functions
    loading._jitted_functions.shrink_to(0)  # Pytest may keep the cache alive during the next test.


def create_kernel():
    @helion.kernel
    def add_one_to_each(x):
        out = x.new_empty(x.size())
        for t in hl.tile(x.size(0)):
            out[t] = x[t] + 1
        return out

    return add_one_to_each


def call_with_sizes(function, sizes):
    for size in sizes:
        assert function(np.zeros(size, np.float32)).tolist() == [1.0] * size


def count_resources():
    """Count the kernel's executables, its modules' source files, and FX graphs' source files."""
    gc.collect()
    executables = jax.devices()[0].client.live_executables()
    names = [x.hlo_modules()[0].name for x in executables]
    return (
        sum("add_one_to_each" in name for name in names),
        sum(file.startswith("<add_one_to_each") for file in linecache.cache),
        sum(file.startswith("<eval_with_key>") for file in linecache.cache),
    )


@pytest.mark.jax
@pytest.mark.slow_on("interpret")
def test_eviction_frees_executables_and_source_files(target, jitted_functions, monkeypatch):
    function, (*_, fx_file_count) = hp.compile(create_kernel(), target), count_resources()
    call_with_sizes(function, range(2, 6))
    assert count_resources() == (2, 2, fx_file_count)
    # An evicted program is reloaded without a new trace.
    monkeypatch.delattr(frontend, "trace_kernel")
    call_with_sizes(function, [2])


def test_executables_are_evicted_near_the_mapping_limit(jitted_functions, monkeypatch):
    function = hp.compile(create_kernel())
    call_with_sizes(function, [2])
    monkeypatch.setattr(loading, "_MAX_MAPPING_FRACTION", 0)
    call_with_sizes(function, [3])
    assert len(jitted_functions) == 1


@pytest.mark.slow
@parametrize_calls(["varlen", "paged"], quick=())
def test_a_traced_program_can_be_lowered_after_its_module_is_unloaded(call, jitted_functions):
    def run_example(*arrays):
        results = call.bind_target("tpu:v6e")(*arrays)
        jitted_functions.shrink_to(0)
        gc.collect()
        return results

    arrays = copy_to_jax([*call.make_floats(), *call.tables])
    exported = jax.export.export(jax.jit(run_example), platforms=["tpu"])(*arrays)
    assert "tpu_custom_call" in exported.mlir_module()


def test_the_least_recently_used_entry_is_evicted():
    cache = LruCache(2)
    cache.put("a", 1)
    cache.put("b", 2)
    cache.get("a")
    cache.put("c", 3)
    assert [*map(cache.get, "abc")] == [1, None, 3]

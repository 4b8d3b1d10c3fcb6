"""A second process loads modules and executables from disk, and never a stale one."""

import linecache
import os
import resource
import subprocess
import sys
import zlib

import helion
import helion.language as hl
import jax
import numpy as np
import pytest
import torch

import helion_pallas as hp
from helion_pallas.runtime import disk_cache, executable, persistence, specialization
from helion_pallas.runtime.cache import LruCache

FACTOR = 2.0
SCRIPT = """
import jax, torch
from helion_pallas.examples import jagged_softmax
from helion_pallas.targets import xla

events, emit = [], xla.emit
xla.emit = lambda *args: events.append("emit") or emit(*args)
jax.monitoring.register_event_duration_secs_listener(
    lambda name, _, **__: "backend_compile" in name and events.append("compile")
)
x, offsets = torch.randn(9, 8, requires_grad=True), torch.tensor([0, 4, 9])
functions = jagged_softmax.jagged_softmax, jagged_softmax.reference
torch.testing.assert_close(*(torch.autograd.grad(f(x, offsets), x, x.cos()) for f in functions))
assert jax.config.jax_compilation_cache_dir is None
print(*sorted(set(events)))
"""


@helion.kernel
def scale_vector(x):
    out = x.new_empty(x.size())
    for t in hl.tile(x.size(0)):
        scaled = x[t] * FACTOR
        negated = -scaled
        out[t] = -negated
    return out


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv(disk_cache.DIRECTORY_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def count_compilations(directory, monkeypatch):
    """Return a function that checks a call with empty memory caches, and counts its misses."""
    calls, load_or_compute = [], disk_cache.load_or_compute

    def count_misses(directory, key, compute, *converters):
        return load_or_compute(directory, key, lambda: calls.append(key) or compute(), *converters)

    def call_kernel(size=5, config=None):
        calls.clear()
        executable.trace_program.cache_clear()
        monkeypatch.setattr(specialization, "_sources", LruCache())
        x = torch.arange(float(size))
        assert hp.CompiledKernel(scale_vector, "xla", config)(x).equal(x * FACTOR)
        return len(calls)

    monkeypatch.setattr(disk_cache, "load_or_compute", count_misses)
    return call_kernel


def test_an_entry_is_loaded_only_for_the_same_program(count_compilations, monkeypatch):
    assert [count_compilations(), count_compilations()] == [2, 0]
    assert count_compilations(size=6) == 2
    assert count_compilations(config=hp.Config(block_sizes=(8, 8))) >= 1
    with jax.default_matmul_precision("bfloat16"):
        assert count_compilations() == 1
    monkeypatch.setattr(persistence, "_COMPILER_HASH", "another release")
    assert count_compilations() == 1
    monkeypatch.setattr(sys.modules[__name__], "FACTOR", 3.0)
    assert count_compilations() == 2


def test_a_damaged_or_shared_entry_is_replaced(count_compilations, directory):
    count_compilations()
    assert directory.stat().st_mode & 0o777 == 0o700
    truncated, shared = directory.iterdir()
    truncated.write_bytes(truncated.read_bytes()[:-1])
    shared.chmod(0o666)
    assert [count_compilations(), count_compilations()] == [2, 0]


def test_a_directory_that_others_can_write_to_is_not_used(count_compilations, directory):
    directory.mkdir()
    directory.chmod(0o777)
    with pytest.warns(hp.PerformanceWarning, match="another user can write to it"):
        count_compilations()
    assert not any(directory.iterdir())


def test_eviction_deletes_only_the_oldest_entries(directory, monkeypatch):
    def load_entry(key):
        return disk_cache.load_or_compute(directory, key, lambda: os.urandom(100), bytes, bytes)

    monkeypatch.setattr(disk_cache, "MAX_CACHE_BYTES", 250)
    (disk_cache.get_directory() / "notes.txt").write_bytes(bytes(1000))
    values = {key: load_entry(key) for key in (b"unused", b"used")}
    for path in directory.iterdir():
        os.utime(path, (0, 0))
    load_entry(b"used")
    load_entry(b"new")
    assert load_entry(b"used") == values[b"used"]
    assert load_entry(b"unused") != values[b"unused"]
    assert (directory / "notes.txt").exists()


def test_a_call_on_numpy_arrays_is_staged_under_jit(directory):
    function, x = hp.CompiledKernel(scale_vector, "xla", None), np.ones(5, np.float32)
    np.testing.assert_array_equal(function(x), x * FACTOR)
    assert "scale_vector" in str(jax.make_jaxpr(lambda: function(x))())


@pytest.mark.slow
def test_a_second_process_compiles_nothing(directory):
    def run_process(hash_seed):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)

    assert [run_process("1"), run_process("2")] == ["compile emit\n", "\n"]


def test_a_module_has_the_current_text_of_kernel_lines(count_compilations, monkeypatch):
    count_compilations()
    get_line = linecache.getline

    def get_edited_line(*args):
        return get_line(*args).replace("= -scaled", "= -scaled  # Edited.")

    monkeypatch.setattr(linecache, "getline", get_edited_line)
    assert count_compilations() == 2


def test_xla_flags_that_are_set_too_late_are_not_in_the_key(count_compilations, monkeypatch):
    count_compilations()
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    assert count_compilations() == 0


def test_an_entry_that_cannot_be_loaded_is_replaced(count_compilations, directory):
    count_compilations()
    for path in directory.iterdir():
        path.write_bytes(zlib.compress(b"not a pickle"))
    assert [count_compilations(), count_compilations()] == [2, 0]


def test_a_failed_write_leaves_no_file(directory):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    cache_directory = disk_cache.get_directory()
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        value = disk_cache.load_or_compute(cache_directory, b"", lambda: b"x" * 999, bytes, bytes)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert value == b"x" * 999
    assert not any(directory.iterdir())


def test_a_dangling_link_among_the_sources_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr(hp, "__file__", str(tmp_path / "__init__.py"))
    expected = persistence._hash_compiler()
    (tmp_path / ".#config.py").symlink_to("an editor's lock")
    assert persistence._hash_compiler() == expected

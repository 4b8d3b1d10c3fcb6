"""Load generated modules, and bound the memory that their XLA executables use."""

import functools
import gc
import hashlib
import linecache
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from helion_pallas.jax_internals import get_trace_context, is_outside_traces
from helion_pallas.runtime.cache import LruCache
from helion_pallas.runtime.persistence import load_or_compile_executable
from helion_pallas.targets.module import Module

MAX_JITTED_FUNCTIONS = 96
# XLA's CPU backend maps hundreds of regions for each executable, and aborts if `mmap` fails.
_MAX_MAPPING_FRACTION = 0.75
_NUMPY_TYPES = frozenset({np.ndarray, *np.sctypeDict.values()})

_jitted_functions = LruCache[object, Any](MAX_JITTED_FUNCTIONS)


class _SourceFile:
    """A `linecache` entry, for tracebacks, that lasts while a loaded module refers to it."""

    def __init__(self, name: str, text: str) -> None:
        linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
        weakref.finalize(self, linecache.cache.pop, name, None)


_source_files: weakref.WeakValueDictionary[str, _SourceFile] = weakref.WeakValueDictionary()


def load_function(module: Module) -> Any:
    """Execute `module` and return its entry function. The module is freed with that function."""
    text = module.source
    name = f"<{module.entry} {hashlib.sha256(text.encode()).hexdigest()[:8]}>"
    source_file = _source_files[name] = _source_files.get(name) or _SourceFile(name, text)
    namespace: dict[str, Any] = {"__name__": "generated", "__source_file__": source_file}
    exec(compile(text, name, "exec"), namespace)
    function = namespace.pop(module.entry)
    # JAX's pytree registry never releases a class, whose methods refer to the namespace.
    weakref.finalize(function, namespace.clear).atexit = False
    return function


class _JittedModule:
    """A module under `jax.jit`. If `is_persistent`, calls on NumPy arrays use the disk cache."""

    def __init__(self, module: Module, donate_argnums: Sequence[int], is_persistent: bool) -> None:
        self._module, self._donate_argnums = module, donate_argnums
        self._is_persistent = is_persistent
        # JAX's caches keep an executable only while its function is alive.
        self._jitted = jax.jit(load_function(module), donate_argnums=donate_argnums)
        self._executable: tuple[object, Callable[..., Any] | None] | None = None
        """The JAX settings and shapes of the first call on NumPy arrays, and its executable."""

    def select_function(self, args: Sequence[Any]) -> Callable[..., Any]:
        if not (self._is_persistent and _NUMPY_TYPES.issuperset(map(type, args))):
            return self._jitted
        if not is_outside_traces():
            return self._jitted
        context = get_trace_context(), [x.shape for x in args]
        if self._executable is None:
            arguments = self._module, self._jitted, self._donate_argnums, args
            self._executable = context, load_or_compile_executable(*arguments)
        compiled_context, executable = self._executable
        return executable if executable and context == compiled_context else self._jitted


class EvictableJit:
    """A module under `jax.jit`, unloaded with its executables when it is the least recently used.

    Its next call then compiles the same generated code again, without tracing the kernel.
    """

    def __init__(
        self, module: Module, donate_argnums: Sequence[int] = (), is_persistent: bool = False
    ) -> None:
        self._load_module = functools.partial(_JittedModule, module, donate_argnums, is_persistent)

    def __call__(self, *args: Any) -> Any:
        return self.select_function(args)(*args)

    def select_function(self, args: Sequence[Any]) -> Callable[..., Any]:
        return (_jitted_functions.get(self) or self._create_jitted()).select_function(args)

    def _create_jitted(self) -> Any:
        while len(_jitted_functions) and _is_near_mapping_limit():
            _jitted_functions.shrink_to(len(_jitted_functions) // 2)
            gc.collect()
        return _jitted_functions.put(self, self._load_module())


def _is_near_mapping_limit() -> bool:
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_bytes())
        mapping_count = Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:  # Only Linux has the limit.
        return False
    return mapping_count > _MAX_MAPPING_FRACTION * limit

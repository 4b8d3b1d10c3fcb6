"""A bounded LRU cache, and size limits for the torch caches that a trace fills."""

import collections
import contextlib
import linecache
import threading
from collections.abc import Hashable, Iterator

from helion_pallas.torch_internals import FakeTensorMode, fx_source_loader

MAX_CACHED_PROGRAMS = 512
_MAX_FAKE_TENSOR_CACHE_ENTRIES = 10_000


class LruCache[Key: Hashable, Value]:
    """A thread-safe LRU cache whose entries a caller can replace or evict."""

    def __init__(self, capacity: int = MAX_CACHED_PROGRAMS) -> None:
        self.capacity = capacity
        self._entries: collections.OrderedDict[Key, Value] = collections.OrderedDict()
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Key) -> Value | None:
        with self._lock:
            value = self._entries.get(key)
            if value is not None:
                self._entries.move_to_end(key)
            return value

    def put(self, key: Key, value: Value) -> Value:
        with self._lock:
            self._entries[key] = value
            self._entries.move_to_end(key)
            self.shrink_to(self.capacity)
        return value

    def shrink_to(self, size: int) -> None:
        """Evict the least recently used entries until at most `size` remain."""
        with self._lock:
            while len(self._entries) > size:
                self._entries.popitem(last=False)


@contextlib.contextmanager
def bound_torch_caches() -> Iterator[None]:
    """On exit, limit the two global torch caches that a Helion trace grows without eviction."""
    fx_sources = fx_source_loader.eval_cache
    earlier_files = set(fx_sources)
    try:
        yield
    finally:
        for file in set(fx_sources) - earlier_files:
            del fx_sources[file]
            linecache.cache.pop(file, None)
        if len(FakeTensorMode.cache) > _MAX_FAKE_TENSOR_CACHE_ENTRIES:
            FakeTensorMode.cache_clear()

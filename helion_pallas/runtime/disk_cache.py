"""A bounded cache of compilation results in a private directory, shared between processes.

An entry is executable code, so the directory is used only if no other user can write to it. A
damaged entry, or a directory that cannot be written, only causes a compilation.
"""

import contextlib
import functools
import hashlib
import os
import stat
import tempfile
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path

from helion_pallas.errors import PerformanceWarning

DIRECTORY_VARIABLE = "HELION_PALLAS_CACHE_DIR"
MAX_CACHE_BYTES = 2**28
_SUFFIX = ".helion_pallas"


def get_directory() -> Path | None:
    """Return the cache's directory, or None if it is disabled or cannot be used."""
    setting = os.environ.get(DIRECTORY_VARIABLE)
    if setting is None:
        parent = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        setting = os.path.join(parent, "helion_pallas") if os.path.isabs(parent) else ""
    return _prepare_directory(setting) if setting else None


@functools.cache
def _prepare_directory(setting: str) -> Path | None:
    try:
        directory = Path(setting).resolve()
        directory.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(directory.stat()):
            return directory
        problem = "another user can write to it"
    except OSError as error:
        problem = error.strerror or "it cannot be created"
    warnings.warn(
        f"Compiled programs are not cached in {setting}: {problem}. Set {DIRECTORY_VARIABLE} to a "
        "private directory, or to an empty string to disable the cache.",
        PerformanceWarning,
        stacklevel=1,
    )
    return None


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def load_or_compute[T](
    directory: Path,
    key: bytes,
    compute: Callable[[], T],
    serialize: Callable[[T], bytes | None],
    deserialize: Callable[[bytes], T],
) -> T:
    """Return the entry for `key`, which must determine the result of `compute`.

    `serialize` returns None for a result that cannot be stored.
    """
    path = directory / (hashlib.sha256(key).hexdigest() + _SUFFIX)
    if (data := _read_entry(path)) is not None:
        with contextlib.suppress(Exception):  # The entry is replaced, whatever is wrong with it.
            return deserialize(data)
    result = compute()
    if (data := serialize(result)) is not None:
        with contextlib.suppress(OSError):  # The disk may be full or read-only.
            _write_entry(path, data)
            _evict_entries(directory)
    return result


def _read_entry(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            data = zlib.decompress(file.read())  # This verifies a checksum.
    except OSError, zlib.error:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return data


def _write_entry(path: Path, data: bytes) -> None:
    """Write `path` atomically. A temporary file that a crash leaves is evicted like an entry."""
    descriptor, temporary_path = tempfile.mkstemp(_SUFFIX, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(zlib.compress(data, 1))
        os.replace(temporary_path, path)
    finally:
        Path(temporary_path).unlink(missing_ok=True)


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries beyond `MAX_CACHE_BYTES`."""
    entries = [(path.stat(), path) for path in directory.glob(f"*{_SUFFIX}")]
    total_bytes = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        total_bytes += status.st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)

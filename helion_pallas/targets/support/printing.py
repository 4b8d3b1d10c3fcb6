"""Printing from a kernel, through a callback on the host."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import io_callback

from helion_pallas.targets.support.tiles import Index, Tile


def get_valid_range(dim: Tile | int) -> tuple[Index, Index]:
    """Return the start and the stop of the elements along `dim` that are not padding."""
    if isinstance(dim, int):
        return 0, dim
    first = dim.begin if dim.valid_begin is None else lax.max(dim.valid_begin, dim.begin)
    return first - dim.begin, dim.end - dim.begin


def print_on_host(prefix: str, ranges: Sequence[Any], words: Sequence[Any]) -> None:
    """Print `prefix`, and the elements of a value that are in `ranges`, one for each axis.

    `words` is empty, the value, or the low and the high word of an int64 value.
    """
    index = tuple(slice(int(start), int(stop)) for start, stop in ranges)
    values = [np.asarray(word)[index] for word in words]
    if len(values) == 2:
        values = [values[1].astype(np.int64) << 32 | values[0].astype(np.uint32)]
    print(prefix, *values, flush=True)


def print_value(prefix: str, dims: Sequence[Tile | int], *words: Any) -> None:
    ranges = [*map(get_valid_range, dims)]
    is_ordered = jax.device_count() == 1  # JAX has no ordered effects on several devices.
    jax.debug.callback(functools.partial(print_on_host, prefix), ranges, words, ordered=is_ordered)


def print_in_interpreter(prefix: str, dims: Sequence[Tile | int], *words: Any) -> None:
    """Print in program order, which JAX's TPU interpreter does not keep for `pl.debug_print`."""
    ranges = [*map(get_valid_range, dims)]
    io_callback(functools.partial(print_on_host, prefix), None, ranges, words, ordered=True)

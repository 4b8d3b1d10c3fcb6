"""Run a kernel as plain torch, with an implementation of `helion.language` of its own.

Tiles are exact, so nothing is padded or masked. Results equal the compiled ones only for kernels
that do not depend on block sizes. Functions that replace `hl.name` have that name.
"""

import functools
import itertools
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

# Loops up to this length get tiles of one row, so that `jagged_tile` receives a single length.
MAX_SEQUENCE_COUNT = 6
BLOCK_SIZE = 37


class Tile:
    def __init__(self, begin, end):
        self.begin, self.end = begin, end
        self.index = torch.arange(begin, end, dtype=torch.int32)


def tile(*bounds, block_size=None):
    if isinstance(bounds[0], list):
        return itertools.product(*map(tile, bounds[0]))
    rows = range(*map(int, bounds))
    size = 1 if rows.stop <= MAX_SEQUENCE_COUNT else BLOCK_SIZE
    return [Tile(begin, min(begin + size, rows.stop)) for begin in rows[::size]]


def grid(*bounds):
    if isinstance(bounds[0], list):
        return itertools.product(*map(range, bounds[0]))
    return range(*map(int, bounds))


def full(shape, value, dtype=torch.float32):
    sizes = [len(x.index) if isinstance(x, Tile) else x for x in shape]
    return torch.full(sizes, value, dtype=dtype)


def dot(lhs, rhs, acc=0, out_dtype=None):
    return acc + lhs.float() @ rhs.float()


def _resolve_indices(array, index, mask):
    """Return `mask` broadcast to the shape of `array[index]`, and the unmasked coordinates.

    As in Helion, each entry of `index` adds its own dimensions to that shape.
    """
    axis_indices = [
        torch.arange(size)[x] if isinstance(x, slice) else torch.as_tensor(_get_index_values(x))
        for x, size in zip(index, array.shape, strict=True)
    ]
    shape = [size for axis_index in axis_indices for size in axis_index.shape]
    mask = torch.as_tensor(True if mask is None else mask).expand(shape)
    coordinates, trailing_rank = [], len(shape)
    for axis_index, size in zip(axis_indices, array.shape, strict=True):
        trailing_rank -= axis_index.ndim
        selected = (
            axis_index.reshape((*axis_index.shape, *[1] * trailing_rank)).expand(shape)[mask].long()
        )
        assert ((selected >= 0) & (selected < size)).all()
        coordinates.append(selected)
    return mask, tuple(coordinates)


def _get_index_values(index):
    return index.index if isinstance(index, Tile) else index


def load(array, index, extra_mask=None):
    mask, coordinates = _resolve_indices(array, index, extra_mask)
    return array.new_zeros(mask.shape).masked_scatter(mask, array[coordinates])


def store(array, index, value, extra_mask=None):
    mask, coordinates = _resolve_indices(array, index, extra_mask)
    array[coordinates] = value.expand(mask.shape)[mask].to(array.dtype)


def apply_atomic(reduction, array, index, value):
    flat_indices = load(torch.arange(array.numel()).view(array.shape), index)
    array.view(-1).scatter_reduce_(0, flat_indices.flatten(), value.flatten(), reduction)


class _HelionSubscriptMode(TorchFunctionMode):
    """Applies Helion's indexing semantics to the subscripts in the kernel's source."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        access = {"__getitem__": load, "__setitem__": store}.get(function.__name__)
        if access:
            array, index, *value = args
            index = index if isinstance(index, tuple) else (index,)
            if not any(x is None for x in index):
                return access(array, index, *value)
        return function(*args, **(kwargs or {}))


def _disable_subscript_mode(function):
    def call_function(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return call_function


_LANGUAGE = SimpleNamespace(
    tile=tile,
    jagged_tile=tile,
    grid=grid,
    full=full,
    dot=dot,
    arange=torch.arange,
    barrier=lambda: None,
    load=_disable_subscript_mode(load),
    store=_disable_subscript_mode(store),
    atomic_add=_disable_subscript_mode(functools.partial(apply_atomic, "sum")),
    atomic_max=_disable_subscript_mode(functools.partial(apply_atomic, "amax")),
    atomic_min=_disable_subscript_mode(functools.partial(apply_atomic, "amin")),
)


def run_kernel(function, *arguments):
    """Call `function`, the undecorated function of a kernel, with `hl` replaced by `_LANGUAGE`."""
    torch_function = type(function)(function.__code__, function.__globals__ | {"hl": _LANGUAGE})
    with _HelionSubscriptMode():
        return torch_function(*arguments)

"""Detect arguments that share memory with an argument that the kernel updates."""

import types
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from helion_pallas.runtime.meta_tensors import TRACED_TENSORS

# The exact overlap test is NP-complete. A pair that exceeds this budget counts as overlapping.
_MAX_OVERLAP_WORK = 100_000

type Aliases = tuple[tuple[str, str], ...]


class _Layout(NamedTuple):
    """The bytes of a strided array."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    def to_numpy(self) -> np.ndarray:
        """Return an array with this layout, for overlap tests only. Its data must not be read."""
        interface = {
            "data": (self.address, True),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"V{self.itemsize}",
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def find_aliases(arguments: Mapping[str, Any], updated: Collection[str]) -> Aliases:
    """Return pairs of an argument and an `updated` argument that is an identical view.

    Raises `ValueError` for any other overlap with an updated argument.
    """
    aliases: dict[str, str] = {}
    for name in updated:
        if name in aliases:
            continue
        tensor = arguments[name]
        _require_writable(name, tensor)
        for other_name, other in arguments.items():
            if other_name == name or not _may_share_memory(tensor, other):
                continue
            layout, other_layout = _get_layout(tensor), _get_layout(other)
            if 0 in layout.shape or 0 in other_layout.shape:
                continue
            if layout == other_layout and tensor.dtype == other.dtype:
                aliases[other_name] = name
            elif _has_overlap(layout, other_layout):
                raise ValueError(
                    f"`{name}` is updated in place and overlaps `{other_name}` in memory. Pass "
                    f"disjoint views, the same view twice, or a copy of `{other_name}`."
                )
    return tuple(aliases.items())


def _require_writable(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(
            f"`{name}` is updated in place, so it must be a torch tensor like the other "
            f"arguments; got {type(tensor).__name__}"
        )
    if not tensor.is_contiguous() and _has_internal_overlap(_get_layout(tensor)):
        raise ValueError(
            f"`{name}` is updated in place, but its strides {tensor.stride()} can map several "
            "elements to one address. Pass a contiguous tensor."
        )


def _has_internal_overlap(layout: _Layout) -> bool:
    """Return whether two elements of `layout` may share memory.

    The test is conservative: each stride must cover the extent of all the smaller strides.
    """
    extent = layout.itemsize
    for stride, size in sorted(zip(layout.strides, layout.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def _may_share_memory(tensor: torch.Tensor, other: object) -> bool:
    """Return whether the storages of `tensor` and `other` may overlap.

    Storages are compared by address, since `torch.from_numpy` creates one for each call.
    """
    if isinstance(other, np.ndarray):
        return tensor.is_cpu and not isinstance(tensor, TRACED_TENSORS)
    if not isinstance(other, torch.Tensor):
        return False
    storage, other_storage = tensor.untyped_storage(), other.untyped_storage()
    if isinstance(tensor, TRACED_TENSORS) or isinstance(other, TRACED_TENSORS):
        return storage is other_storage
    distance = other_storage.data_ptr() - storage.data_ptr()
    return -other_storage.nbytes() < distance < storage.nbytes() and tensor.device == other.device


def _get_layout(array: torch.Tensor | np.ndarray) -> _Layout:
    """Return the address, shape and byte strides of `array`.

    `int` makes torch guard on a symbolic size, so a call with another overlap is retraced.
    """
    if isinstance(array, np.ndarray):
        return _Layout(array.ctypes.data, array.shape, array.strides, array.itemsize)
    itemsize = array.itemsize
    if isinstance(array, TRACED_TENSORS):  # It has no address, so any non-null base will do.
        address = 1 + int(array.storage_offset()) * itemsize
    else:
        address = array.data_ptr()
    shape = tuple(map(int, array.shape))
    strides = tuple(int(stride) * itemsize for stride in array.stride())
    return _Layout(address, shape, strides, itemsize)


def _has_overlap(first: _Layout, second: _Layout) -> bool:
    try:
        return np.shares_memory(first.to_numpy(), second.to_numpy(), max_work=_MAX_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True

"""Debug information that relates a generated module's kernels and arrays to source lines."""

import linecache
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from helion_pallas.errors import Location
from helion_pallas.ir.affine import analyze_contiguity, get_varying_axes
from helion_pallas.ir.direct import Gather, Scatter, find_all_accesses, is_write
from helion_pallas.ir.host import Launch, Program
from helion_pallas.ir.nodes import Buffer, Node, Type
from helion_pallas.ir.on_chip import get_source
from helion_pallas.targets.module import Module, Schedule


class ArrayUse(NamedTuple):
    """An array, and the lines that load it and store it."""

    array: str
    loads: tuple[Location, ...] = ()
    stores: tuple[Location, ...] = ()
    has_scalar_row_index: bool = False
    """Whether a direct access has a scalar index on dimension -2, which DMAs cannot slice."""
    gathered: Type | None = None
    """The array's type, if a direct access has indices that are not contiguous ranges."""
    is_cached: bool = False
    """Whether an access to the array uses a cache, since it has no block map."""


class KernelDebugInfo(NamedTuple):
    schedule: Schedule
    uses: Sequence[ArrayUse | None]
    """The use of each kernel parameter, in order, or None for the schedule's own tables."""
    options: frozenset[str] = frozenset()
    """The fields of `Config` that change the sizes in this kernel."""
    has_fixed_tiles: bool = False
    """Whether the source gives a tile its `block_size`."""


@dataclass(frozen=True, kw_only=True)
class PallasModule(Module):
    traced_program: Program
    """The program before the passes, with its loops as they are written."""
    parameters: Sequence[str]
    """The entry's name for each argument of the program."""
    debug_infos: Mapping[str, KernelDebugInfo]
    """The debug information of each kernel, by its name."""

    def __post_init__(self) -> None:
        _MODULES_BY_SOURCE[self.source] = self


_MODULES_BY_SOURCE: weakref.WeakValueDictionary[str, PallasModule] = weakref.WeakValueDictionary()


def find_module(file: str | None) -> PallasModule | None:
    """Return the generated module that has the file name `file`, or None."""
    return _MODULES_BY_SOURCE.get("".join(linecache.getlines(file or "")))


def find_array_use(buffer: Buffer, launch: Launch, is_cached: bool = False) -> ArrayUse:
    accesses = [
        x for x in find_all_accesses(launch.kernel.effects) if get_source(x.buffer) is buffer
    ]
    loads = list_source_lines(x for x in accesses if not is_write(x))
    stores = list_source_lines(x for x in accesses if is_write(x))
    has_rows = len(buffer.shape) > 2 and buffer.shape[-2] != 1
    direct = [x for x in accesses if isinstance(x, Gather | Scatter)]
    has_scalar_row_index = has_rows and any(not get_varying_axes(x.index[-2]) for x in direct)
    is_gathered = any(axis.start.shape for x in direct for axis in analyze_contiguity(x))
    is_gathered |= any(x.buffer is not buffer for x in accesses)
    return ArrayUse(
        buffer.name,
        loads,
        stores,
        has_scalar_row_index,
        buffer.type if is_gathered else None,
        is_cached,
    )


def list_source_lines(nodes: Iterable[Node]) -> tuple[Location, ...]:
    return tuple(sorted({node.location for node in nodes if node.location}))

"""The part of `hp.explain` that describes one kernel: its schedule, its DMAs and its VMEM."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from helion_pallas.chips import Chip
from helion_pallas.errors import Location
from helion_pallas.perf import tiling
from helion_pallas.perf.scalar_program import Buffer, DmaStart, Kernel, MemorySpace
from helion_pallas.targets.module import Schedule
from helion_pallas.targets.pallas.debug_info import ArrayUse, KernelDebugInfo, find_module

if TYPE_CHECKING:
    from helion_pallas.perf.explanation.recording import KernelTotals


@dataclass(frozen=True)
class DmaGroup:
    """The DMAs of one kernel that have the same array and the same kind.

    Attributes:
        way: The kind: `read`, `write`, `fill` for rows that no store covers, `copy` within HBM,
            or `SMEM` for scalar operands.
        lines: The source lines of the loads or stores. Empty for the schedule's own metadata.
        largest: The shape of the DMA that moves the most elements.
    """

    array: str
    way: str
    lines: tuple[Location, ...]
    count: int
    bytes: int
    largest: tuple[int, ...]


@dataclass(frozen=True)
class KernelReport:
    """The report on one Pallas kernel, over all its launches.

    Attributes:
        launches: The number of launches.
        vmem: The bytes of VMEM, with tile padding, for each array and loop-carried value.
    """

    name: str
    schedule: Schedule
    launches: int
    dmas: Sequence[DmaGroup]
    vmem: dict[str, int]


class DmaKey(NamedTuple):
    """The fields that identify a `DmaGroup`."""

    array: str
    way: str
    lines: tuple[Location, ...]


_DMA_KINDS = ("copy", "read", "write", "fill", "SMEM")
_EXTERNAL_KERNEL_INFO = KernelDebugInfo(
    Schedule(None, ["helion_pallas did not generate this kernel."]), []
)


def get_debug_info(kernel: Kernel) -> KernelDebugInfo:
    """Return the debug information of `kernel`, or a placeholder for an external kernel."""
    module = find_module(kernel.file)
    return module.debug_infos[kernel.name] if module else _EXTERNAL_KERNEL_INFO


def build_kernel_reports(
    all_totals: Iterable[KernelTotals], chip: Chip
) -> dict[tuple[str, str], KernelReport]:
    """Return a report for each distinct kernel, by file and name, in order of first launch."""
    totals_by_kernel: dict[tuple[str, str], list[KernelTotals]] = defaultdict(list)
    for totals in all_totals:
        totals_by_kernel[totals.kernel.file, totals.kernel.name].append(totals)
    reports = {}
    for (file, name), group in totals_by_kernel.items():
        kernel = max((totals.kernel for totals in group), key=lambda x: x.vmem_bytes)
        schedule, launch_count = get_debug_info(kernel).schedule, sum(x.launch_count for x in group)
        vmem = _get_vmem_by_array(kernel, chip)
        reports[file, name] = KernelReport(name, schedule, launch_count, _group_dmas(group), vmem)
    return reports


def _group_dmas(all_totals: Iterable[KernelTotals]) -> list[DmaGroup]:
    size_counts: dict[DmaKey, Counter[tuple[int, ...]]] = defaultdict(Counter)
    byte_counts: Counter[DmaKey] = Counter()
    for totals in all_totals:
        for dma, dma_totals in totals.dmas.items():
            itemsize = tiling.get_itemsize(dma.hbm_view.dtype)
            for sizes, count in dma_totals.size_counts.items():
                size_counts[dma_totals.key][sizes] += count
                byte_counts[dma_totals.key] += count * math.prod(sizes) * itemsize
    keys = sorted(
        size_counts, key=lambda x: (_DMA_KINDS.index(x.way), not x.lines, x.lines, x.array)
    )
    return [
        DmaGroup(*x, size_counts[x].total(), byte_counts[x], max(size_counts[x], key=math.prod))
        for x in keys
    ]


def classify_dma(kernel: Kernel, dma: DmaStart) -> DmaKey:
    """Return the source array, kind and source lines of `dma`."""
    uses = dict(zip(kernel.parameters, get_debug_info(kernel).uses, strict=False))
    source, destination = dma.source.buffer, dma.destination.buffer
    is_copy = source.space is destination.space
    label = (destination if is_copy else dma.hbm_view.buffer).label
    array, loads, stores, *_ = uses.get(label) or ArrayUse(label)
    if MemorySpace.SMEM in (source.space, destination.space):
        return DmaKey(array, "SMEM", loads)
    if source.label.endswith("fill_buffer"):
        return DmaKey(array, "fill", stores)
    if is_copy:
        return DmaKey(array, "copy", stores)
    if dma.is_input:
        # An array with no loads is read only so that a store can modify part of a cache line.
        return DmaKey(array, "read", loads or stores)
    return DmaKey(array, "write", stores)


def get_array_name(buffer: Buffer) -> str:
    """Return the array or carried value that a VMEM `buffer` holds, such as `q` for `q.slots`."""
    return buffer.label.partition(".")[0].removesuffix("_vmem").removesuffix("_lines")


def _get_vmem_by_array(kernel: Kernel, chip: Chip) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for buffer in kernel.vmem_buffers:
        sizes[get_array_name(buffer)] += tiling.get_padded_bytes(chip, buffer.shape, buffer.dtype)
    return dict(sizes.most_common())

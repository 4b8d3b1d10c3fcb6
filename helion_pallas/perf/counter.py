"""Count the bytes, DMAs, FLOPs and memory of a JAX function, without running its float work."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from jax.extend.core import JaxprEqn

from helion_pallas.chips import DEFAULT_CHIP, LANES, SUBLANES, Chip, get_chip, round_up
from helion_pallas.perf import tiling
from helion_pallas.perf.abstract_interpreter import (
    interpret_function,
    trace_function,
)
from helion_pallas.perf.jaxprs import get_aval
from helion_pallas.perf.scalar_program import (
    DmaStart,
    Event,
    Hook,
    Kernel,
    MemorySpace,
    VectorOp,
    XlaOverhead,
    get_location,
)
from helion_pallas.perf.scalars import UNKNOWN


@dataclass(frozen=True)
class Counts:
    """The counts of one call on one TensorCore of `chip`. A sum is that of consecutive calls.

    Attributes:
        read_bytes: Logical bytes read from HBM, by kernels and by XLA around them.
        written_bytes: Logical bytes written to HBM.
        padded_bytes: The same traffic as `hbm_bytes`, in whole memory tiles.
        outside_bytes: The part of `hbm_bytes` that is data moved by XLA outside kernels.
        table_bytes: The part of `hbm_bytes` that goes to or from SMEM, such as offsets.
        dmas: DMAs started, counting each move of a BlockSpec window and each SMEM operand.
        flops: Matmul FLOPs at their logical shapes.
        issued_flops: Matmul FLOPs with rows rounded up to 8 and the other dimensions to 128.
        vmem_bytes: The most VMEM that one kernel allocates, with tile padding.
        smem_bytes: The most SMEM that one kernel allocates, with tile padding.
        kernels: Kernel launches.
    """

    chip: str
    read_bytes: int = 0
    written_bytes: int = 0
    padded_bytes: int = 0
    outside_bytes: int = 0
    table_bytes: int = 0
    dmas: int = 0
    flops: int = 0
    issued_flops: int = 0
    vmem_bytes: int = 0
    smem_bytes: int = 0
    kernels: int = 0

    @property
    def hbm_bytes(self) -> int:
        return self.read_bytes + self.written_bytes

    @property
    def seconds(self) -> float:
        """The roofline time: the maximum of the HBM time and the MXU time at peak rates."""
        return get_chip(self.chip).compute_roofline_seconds(self.hbm_bytes, self.issued_flops)

    def __add__(self, other: Counts) -> Counts:
        if other.chip != self.chip:
            raise ValueError(f"cannot add counts for {self.chip} and {other.chip}")
        combined = {}
        for name in _COUNT_FIELDS:
            values = getattr(self, name), getattr(other, name)
            combined[name] = max(values) if name in ("vmem_bytes", "smem_bytes") else sum(values)
        return Counts(self.chip, **combined)

    def __str__(self) -> str:
        return (
            f"counted time  {self.seconds * 1e6:,.1f} us on {self.chip}\n"
            f"HBM           {format_size(self.hbm_bytes)}: {format_size(self.read_bytes)} read, "
            f"{format_size(self.written_bytes)} written; "
            f"{format_size(self.outside_bytes)} outside kernels; "
            f"{format_size(self.padded_bytes)} with tile padding\n"
            f"matmul FLOPs  {self.flops:.4g}; {self.issued_flops:.4g} issued\n"
            f"DMAs          {self.dmas:,}\n"
            f"kernels       {self.kernels:,}; at most {format_size(self.vmem_bytes)} of VMEM and "
            f"{format_size(self.smem_bytes)} of SMEM"
        )


_COUNT_FIELDS = tuple(field.name for field in fields(Counts) if field.name != "chip")


def count(f: Callable[..., Any], *args: Any, chip: str = DEFAULT_CHIP) -> Counts:
    """Return the HBM traffic, FLOPs and memory of `f(*args)` on `chip`. It needs no TPU.

    Arguments are pytrees. Integer arrays are taken by value, since they determine the work; other
    arrays may be `jax.ShapeDtypeStruct`s. Leaves that are not arrays reach `f` unchanged.

    Raises:
        ValueError: If a branch, a loop bound or a DMA's size depends on unknown data, if `f`
            uses an operation whose traffic cannot be counted, or if it has too many iterations.
    """
    traced = trace_function(f, args, get_chip(chip))
    listener = CountingListener(traced.chip)
    interpret_function(traced, listener)
    return Counts(traced.chip.name, **listener.totals)


class CountingListener:
    """The listener that accumulates the fields of `Counts` in `totals`."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.totals = dict.fromkeys(_COUNT_FIELDS, 0)

    def on_launch(self, kernel: Kernel) -> None:
        self.totals["kernels"] += 1
        self.totals["vmem_bytes"] = max(self.totals["vmem_bytes"], kernel.vmem_bytes)
        self.totals["smem_bytes"] = max(self.totals["smem_bytes"], kernel.smem_bytes)

    def make_hook(self, kernel: Kernel, event: Event) -> Hook | None:
        if isinstance(event, DmaStart):
            return self._make_dma_hook(kernel, event)
        if isinstance(event, VectorOp) and event.eqn.primitive.name == "dot_general":
            return Hook(self._make_matmul_callback(event.eqn), is_additive=True)
        return None

    def on_xla_access(self, array: Any, fraction: float, *, written: bool) -> None:
        size = round(fraction * math.prod(array.shape)) * array.dtype.itemsize
        self.totals["written_bytes" if written else "read_bytes"] += size
        self.totals["outside_bytes"] += size
        padded_size = math.prod(tiling.get_padded_shape(self.chip, array.shape, array.dtype))
        self.totals["padded_bytes"] += round(fraction * padded_size) * array.dtype.itemsize

    def on_xla_matmul(self, eqn: JaxprEqn) -> None:
        self._make_matmul_callback(eqn)(1)

    def on_xla_overhead(self, overhead: XlaOverhead) -> None:
        """Do nothing: the amount depends on choices of XLA, so it is only modelled."""

    def _make_matmul_callback(self, eqn: JaxprEqn) -> Callable[[int], None]:
        batch, rows, contracting_size, columns = get_matmul_sizes(eqn)
        flops = 2 * batch * rows * contracting_size * columns
        issued_flops = 2 * batch * round_up(rows, SUBLANES)
        issued_flops *= round_up(contracting_size, LANES) * round_up(columns, LANES)
        totals = self.totals

        def count_matmul(repeat_count: int) -> None:
            totals["flops"] += repeat_count * flops
            totals["issued_flops"] += repeat_count * issued_flops

        return count_matmul

    def _make_dma_hook(self, kernel: Kernel, dma: DmaStart) -> Hook:
        views = (dma.source, dma.destination)
        is_smem_dma = any(view.buffer.space is MemorySpace.SMEM for view in views)
        rank = len(dma.source.shape)
        hbm_views = [
            (
                field_name,
                size_slice,
                tiling.get_itemsize(view.dtype),
                tiling.make_padded_size_function(self.chip, view),
            )
            for field_name, size_slice, view in (
                ("read_bytes", slice(rank), dma.source),
                ("written_bytes", slice(rank, None), dma.destination),
            )
            if view.buffer.space is MemorySpace.HBM
        ]
        totals = self.totals

        def count_dma(repeat_count: int, *sizes: int) -> None:
            check_dma_sizes(sizes, kernel, dma)
            totals["dmas"] += repeat_count
            for field_name, size_slice, itemsize, count_padded_elements in hbm_views:
                byte_count = repeat_count * math.prod(sizes[size_slice]) * itemsize
                totals[field_name] += byte_count
                if is_smem_dma:
                    totals["table_bytes"] += byte_count
                totals["padded_bytes"] += (
                    repeat_count * count_padded_elements(sizes[size_slice]) * itemsize
                )

        return Hook(count_dma, dma.source.sizes + dma.destination.sizes, is_additive=True)


def check_dma_sizes(sizes: tuple[int, ...], kernel: Kernel, dma: DmaStart) -> tuple[int, ...]:
    """Return `sizes`, or raise `ValueError` if one of them is unknown or negative."""
    for size in sizes:
        if size is UNKNOWN or size < 0:
            problem = "depends on unknown data" if size is UNKNOWN else f"is {size}"
            location = f"in kernel {kernel.name} at {get_location(dma.eqn)}"
            raise ValueError(f"the size of the DMA {location} {problem}")
    return sizes


def get_matmul_sizes(eqn: JaxprEqn) -> tuple[int, int, int, int]:
    """Return the batch, row, contracting and column sizes of the `dot_general` `eqn`."""
    lhs_shape, rhs_shape = (get_aval(operand).shape for operand in eqn.invars)
    (lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch) = eqn.params["dimension_numbers"]
    return (
        math.prod(lhs_shape[axis] for axis in lhs_batch),
        math.prod(
            n for axis, n in enumerate(lhs_shape) if axis not in (*lhs_contracting, *lhs_batch)
        ),
        math.prod(lhs_shape[axis] for axis in lhs_contracting),
        math.prod(
            n for axis, n in enumerate(rhs_shape) if axis not in (*rhs_contracting, *rhs_batch)
        ),
    )


def format_size(byte_count: int) -> str:
    """Return `byte_count` with a binary unit, such as `1.50 MiB`."""
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if byte_count >= scale:
            return f"{byte_count / scale:.2f} {unit}"
    return f"{byte_count} B"

"""A write-back cache in VMEM, for an array whose accesses have no block map.

Every DMA moves a whole, aligned line. A store changes its line in VMEM, which keeps the
neighbouring elements and orders the store against every other access.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from helion_pallas.targets.pallas.support.heads import Ref
from helion_pallas.targets.pallas.support.registers import get_granularities, wrap_index
from helion_pallas.targets.pallas.support.vmem_access import AxisSlice, NDSlice, VmemArray
from helion_pallas.targets.support.tiles import Index

LINE_CLEAN = 0
LINE_IN_FLIGHT = 1
LINE_DIRTY = 2
PREFETCHED_LINE_COUNT = 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CacheLines:
    """The VMEM and SMEM of a `Cache`."""

    values: Ref  # [slot, *line shape]
    semaphores: Ref
    tags: Ref  # The number of each slot's line, or -1.
    states: Ref
    last_used: Ref  # The number of the line that was accessed last, and its slot.
    initialized_bits: Ref | None  # For an array that starts uninitialized, a bit for each line.

    @staticmethod
    def allocate(
        slot_count: int, line_shape: tuple[int, ...], dtype: Any, bitmap_line_count: int = 0
    ) -> CacheLines:
        return CacheLines(
            pltpu.VMEM((slot_count, *line_shape), dtype),
            pltpu.SemaphoreType.DMA((slot_count,)),
            pltpu.SMEM((slot_count,), jnp.int32),
            pltpu.SMEM((slot_count,), jnp.int32),
            pltpu.SMEM((2,), jnp.int32),
            pltpu.SMEM((pl.cdiv(bitmap_line_count, 32),), jnp.int32) if bitmap_line_count else None,
        )


class Cache(VmemArray):
    """A direct-mapped cache of `hbm`: line `n` is in slot `n % slot_count`.

    Attributes:
        stream_axis: The axis that loops advance along, on which lines are prefetched, or None.
        fill: For an array that starts uninitialized, the value of the elements that no store
            writes.
        padded_shape: The array's shape in whole memory tiles. The interpreter has no padding.
    """

    def __init__(
        self,
        hbm: Ref,
        lines: CacheLines,
        dtype: Any,
        stream_axis: int | None = None,
        is_written: bool = False,
        fill: float | None = None,
        padded_shape: tuple[int, ...] | None = None,
    ) -> None:
        self.hbm, self.lines, self.shape, self.dtype = hbm, lines, hbm.shape, dtype
        self.stream_axis, self.is_written, self.fill = stream_axis, is_written, fill
        self.padded_shape = padded_shape or hbm.shape
        self.slot_count, *self.line_shape = lines.values.shape
        self.line_counts = [*map(pl.cdiv, self.shape, self.line_shape, strict=True)]
        self.strides = [math.prod(self.line_counts[axis + 1 :]) for axis in range(len(self.shape))]
        self.granularities = get_granularities(len(self.shape), hbm.dtype)

        lines.last_used[0] = -1

        @pl.loop(0, self.slot_count)
        def _(slot: Index) -> None:
            lines.tags[slot], lines.states[slot] = -1, LINE_CLEAN

        if (bits := lines.initialized_bits) is not None:
            pl.loop(0, bits.shape[0])(lambda word: bits.__setitem__(word, 0))

    # Lines.

    def make_line_dma(self, number: Index, is_write: bool) -> Any:
        hbm_slices, vmem_slices = [], []
        for axis, (length, size) in enumerate(zip(self.shape, self.line_shape, strict=True)):
            first = number if self.strides[axis] == 1 else lax.div(number, self.strides[axis])
            if math.prod(self.line_counts[:axis]) > 1:
                first = lax.rem(first, self.line_counts[axis])
            first = pl.multiple_of(first * size, size)
            rows: Index = size
            if length % size:
                end = self.padded_shape[axis]
                rows = pl.multiple_of(lax.min(size, end - first), math.gcd(size, end))
            hbm_slices.append(slice(None) if size == length else pl.ds(first, rows))
            vmem_slices.append(slice(None) if size == length else pl.ds(0, rows))
        slot = lax.rem(number, self.slot_count)
        views = self.hbm.at[*hbm_slices], self.lines.values.at[slot, *vmem_slices]
        source, target = views[::-1] if is_write else views
        return pltpu.make_async_copy(source, target, self.lines.semaphores.at[slot])

    def wait_for_slot(self, slot: Index) -> None:
        @pl.when(self.lines.states[slot] == LINE_IN_FLIGHT)
        def _() -> None:
            # A read and a write move the same number of bytes.
            self.make_line_dma(self.lines.tags[slot], is_write=False).wait()
            self.lines.states[slot] = LINE_CLEAN

    def write_back(self, slot: Index, kept_line: Index = -1) -> None:
        """Start to write back the line in `slot` if it is dirty, unless it is `kept_line`."""
        number = self.lines.tags[slot]

        @pl.when((self.lines.states[slot] == LINE_DIRTY) & (number != kept_line))
        def _() -> None:
            self.make_line_dma(number, is_write=True).start()
            self.lines.states[slot] = LINE_IN_FLIGHT

    def is_uninitialized(self, number: Index) -> Any:
        bits = self.lines.initialized_bits
        return bits is not None and (bits[number >> 5] >> (number & 31)) & 1 == 0

    def request_line(self, number: Index) -> None:
        """Start to fetch line `number`, unless its slot already has it."""
        lines, slot = self.lines, lax.rem(number, self.slot_count)

        def fetch_line() -> None:
            self.make_line_dma(number, is_write=False).start()
            lines.states[slot] = LINE_IN_FLIGHT

        def initialize_line() -> None:
            assert lines.initialized_bits is not None
            lines.initialized_bits[number >> 5] |= 1 << (number & 31)
            lines.values[slot] = jnp.full(self.line_shape, self.fill or 0, self.hbm.dtype)
            lines.states[slot] = LINE_DIRTY

        @pl.when(lines.tags[slot] != number)
        def _() -> None:
            if self.is_written:
                self.write_back(slot)
            self.wait_for_slot(slot)
            lines.tags[slot] = number
            if lines.initialized_bits is None:
                fetch_line()
            else:
                lax.cond(self.is_uninitialized(number), initialize_line, fetch_line)

    def acquire_line(self, line_index: Sequence[Index], slices: NDSlice) -> Index:
        """Return the slot of the line at `line_index`, once the line has arrived."""
        axes = zip(line_index, self.strides, self.line_counts, strict=True)
        terms = [i if stride == 1 else i * stride for i, stride, count in axes if count > 1]
        number, last_used = jnp.int32(sum(terms[1:], *terms[:1])), self.lines.last_used

        @pl.when(last_used[0] != number)
        def _() -> None:
            last_used[0], last_used[1] = number, self.switch_line(number, line_index, slices)

        return last_used[1]

    def switch_line(self, number: Index, line_index: Sequence[Index], slices: NDSlice) -> Index:
        """Request line `number` and the loop's next lines, wait for it, and return its slot."""
        axis, slot = self.stream_axis, lax.rem(number, self.slot_count)
        stride = 0 if axis is None else self.strides[axis]
        if axis is None or self.lines.initialized_bits is not None:
            self.request_line(number)
        else:
            # Along the first axis, the next sequence follows this one.
            stop: Index = self.shape[axis]
            if math.prod(self.line_counts[:axis]) > 1:
                stop = jnp.minimum(slices[axis].start + slices[axis].remaining_rows, stop)
            last_index = lax.div(stop - 1, self.line_shape[axis])
            count = jnp.clip(last_index - line_index[axis], 0, PREFETCHED_LINE_COUNT) + 1
            pl.loop(0, count)(lambda i: self.request_line(number + i * stride))
        if self.is_written and stride and self.slot_count < math.prod(self.line_counts):
            later_line = number + (PREFETCHED_LINE_COUNT + 1) * stride
            self.write_back(lax.rem(later_line, self.slot_count), kept_line=later_line)
        self.wait_for_slot(slot)
        return slot

    def finish_dmas(self) -> None:
        """Fill the lines that are still uninitialized, write back the dirty ones, and wait."""
        if self.fill is not None:

            @pl.loop(0, math.prod(self.line_counts))
            def _(number: Index) -> None:
                @pl.when(self.is_uninitialized(number))
                def _() -> None:
                    self.request_line(number)
                    self.write_back(lax.rem(number, self.slot_count))

        if self.is_written:
            pl.loop(0, self.slot_count)(lambda slot: self.write_back(slot))
        pl.loop(0, self.slot_count)(self.wait_for_slot)

    # Chunks, which are the parts of a line that are loaded into registers.

    def get_chunk_size(self, axis: int, axis_slice: AxisSlice) -> int:
        """Return the smallest aligned divisor of a line's size that holds `axis_slice`."""
        line_size, granularity = self.line_shape[axis], self.granularities[axis]
        sizes = range(
            pl.cdiv(axis_slice.size or 1, granularity) * granularity, line_size, granularity
        )
        return next((size for size in sizes if line_size % size == 0), line_size)

    def is_in_one_chunk(self, axis: int, axis_slice: AxisSlice) -> bool:
        size = self.get_chunk_size(axis, axis_slice)
        if isinstance(axis_slice.start, int):
            return axis_slice.start % size + axis_slice.size <= size or size == self.shape[axis]
        return axis_slice.size <= 1 or axis_slice.divisor % size == 0 or size == self.shape[axis]

    def plan_chunks(self, slices: NDSlice) -> tuple[Sequence[int], Sequence[Index]]:
        sizes, shifts = [], []
        for axis, axis_slice in enumerate(slices):
            sizes.append(size := self.get_chunk_size(axis, axis_slice))
            if (
                axis_slice.divisor % size == 0
                and not isinstance(axis_slice.start, int)
                and axis_slice.size <= size
            ):
                shifts.append(0)
            elif size == self.shape[axis]:
                shifts.append(axis_slice.start)
            else:
                shifts.append(wrap_index(axis_slice.start, size))
        return sizes, shifts

    def visit_chunks(self, slices: NDSlice, visit: Callable[..., Any], state: Any) -> Any:
        sizes = [self.get_chunk_size(axis, axis_slice) for axis, axis_slice in enumerate(slices)]

        def visit_axes(chunk_index: Sequence[Index], state: Any) -> Any:
            axis = len(chunk_index)
            if axis == len(slices):
                return self.visit_chunk(slices, sizes, chunk_index, visit, state)
            axis_slice, size, length = slices[axis], sizes[axis], self.shape[axis]
            if size == length or isinstance(axis_slice.start, int):
                first: Index = (
                    0 if size == length else min(max(axis_slice.start, 0), length - 1) // size
                )
            else:
                first = lax.div(jnp.clip(axis_slice.start, 0, length - 1), size)
            if self.is_in_one_chunk(axis, axis_slice):
                return visit_axes([*chunk_index, first], state)
            stop = pl.cdiv(jnp.clip(axis_slice.start + axis_slice.rows, 0, length), size)
            return lax.fori_loop(first, stop, lambda i, x: visit_axes([*chunk_index, i], x), state)

        return visit_axes([], state)

    def visit_chunk(
        self,
        slices: NDSlice,
        sizes: Sequence[int],
        chunk_index: Sequence[Index],
        visit: Any,
        state: Any,
    ) -> Any:
        origins = [i * size for i, size in zip(chunk_index, sizes, strict=True)]
        line_index, line_slices = [], []
        for axis, (origin, size) in enumerate(zip(origins, sizes, strict=True)):
            line_size, offset = self.line_shape[axis], origin
            index: Index = 0
            if line_size < self.shape[axis]:
                index = (
                    origin // line_size if isinstance(origin, int) else lax.div(origin, line_size)
                )
                offset = origin - index * line_size
            offset = offset if isinstance(offset, int) else pl.multiple_of(offset, size)
            line_index.append(index)
            line_slices.append(slice(None) if size == line_size else pl.ds(offset, size))
        slot = self.acquire_line(line_index, slices)

        def write_chunk(values: Array) -> None:
            self.lines.values[slot, *line_slices] = values.astype(self.hbm.dtype)
            self.lines.states[slot] = LINE_DIRTY

        return visit(origins, self.lines.values[slot, *line_slices], write_chunk, state)

"""The VMEM slots that hold blocks of an array, the DMAs that fill them, and accesses to them."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from helion_pallas.targets.pallas.support.heads import WORD_LANES, Ref
from helion_pallas.targets.pallas.support.registers import (
    make_iota,
    replace_size,
    select_element,
    slice_dynamically,
)
from helion_pallas.targets.pallas.support.vmem_access import (
    AxisSlice,
    Dims,
    NDSlice,
    VmemArray,
    build_slices,
    get_dim_size,
    get_range_axes,
    get_starts,
    reshape_from_slice,
    reshape_to_slice,
)
from helion_pallas.targets.support.tiles import Index, count_blocks

# The bytes that one iteration of a loop that fills VMEM writes.
FILL_STEP_BYTES = 64 << 10

# The start and the stop of a block along each of a buffer's `block_axes`.
type Bounds = Sequence[tuple[Index, Index]]


def align_down(position: Index, granularity: int) -> Index:
    return position if granularity == 1 else position & -granularity


def align_up(position: Index, granularity: int) -> Index:
    return position if granularity == 1 else (position + (granularity - 1)) & -granularity


def make_aligned_slice(start: Index, size: Index, granularity: int) -> Any:
    """Return a slice with a hint to Mosaic that `granularity` divides `start`."""
    needs_hint = granularity > 1 and not isinstance(start, int)
    return pl.ds(pl.multiple_of(start, granularity) if needs_hint else start, size)


def has_vector_start(indices: Sequence[Any]) -> bool:
    return any(map(jnp.ndim, get_starts(indices)))


class Table(VmemArray):
    """A small, read-only array of `shape`, flattened in SMEM."""

    def __init__(self, entries: Ref, shape: tuple[int, ...], dtype: Any) -> None:
        self.entries, self.shape, self.dtype = entries, shape, dtype

    def load(self, dims: Dims, *indices: Any, mask: Any = None, checked: Sequence[int] = ()) -> Any:
        """Return one element, or zero if its index on a `checked` axis is out of bounds."""
        flat_index = indices[0] if indices else 0
        for index, size in zip(indices[1:], self.shape[1:], strict=True):
            flat_index = flat_index * size + index
        # A prefetch evaluates indices one iteration past the end of a loop.
        value = self.entries[lax.clamp(0, flat_index, self.entries.shape[0] - 1)]
        for axis in checked:
            value = jnp.where((indices[axis] >= 0) & (indices[axis] < self.shape[axis]), value, 0)
        value = value if mask is None else jnp.where(mask, value, 0)
        return self.convert_result(value, dims)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BlockSlots:
    """VMEM for `[slot, *shape]` values, and a DMA semaphore for each slot."""

    values: Ref
    semaphores: Ref

    @staticmethod
    def allocate(slot_count: int, shape: tuple[int, ...], dtype: Any) -> BlockSlots:
        semaphores = pltpu.SemaphoreType.DMA((slot_count,))
        return BlockSlots(pltpu.VMEM((slot_count, *shape), dtype), semaphores)


class Chunk(NamedTuple):
    """The aligned part of a slot, along one axis, that holds an access at offset `shift`."""

    offset: Index
    size: int
    shift: Index


class RowGather(NamedTuple):
    """A view of `shape` whose rows along `axis` are gathered from an array, in aligned pages.

    The view may have more axes than the array. `get_row` takes the index along each of those
    leading axes, and a position along `axis`.
    """

    get_row: Callable[..., Index]
    shape: tuple[int, ...]
    axis: int
    page_size: int


class BlockBuffer(VmemArray):
    """An array in HBM, and the block of it that the current slot of `slots` holds.

    Attributes:
        block_axes: The axes along which a block is a range. It has all of every other axis.
        static_sizes: The size of every block along some of those axes.
        granularities: The number that divides the position of a slot's first element, for each
            axis.
        padded_shape: The array's shape in whole memory tiles. The interpreter has no padding.
        is_overwritten: Whether a store may overwrite the elements after its last row.
        gather: If it is given, blocks and accesses are those of this view of the array.
    """

    def __init__(
        self,
        hbm: Ref,
        slots: BlockSlots,
        dtype: Any,
        row_granularity: int,
        block_axes: Sequence[int] = (),
        static_sizes: Mapping[int, int] = {},
        padded_shape: tuple[int, ...] | None = None,
        is_overwritten: bool = False,
        gather: RowGather | None = None,
    ) -> None:
        self.hbm, self.slots, self.dtype, self.gather = hbm, slots, dtype, gather
        self.shape = gather.shape if gather else hbm.shape
        self.block_axes, self.static_sizes = block_axes, static_sizes
        self.padded_shape, self.is_overwritten = padded_shape or self.shape, is_overwritten
        self.is_interpreted = padded_shape is None
        self.granularities = (*[1] * (len(self.shape) - 2), row_granularity, WORD_LANES)
        self.extents = slots.values.shape[-len(self.shape) :]
        self.slot: Index = 0
        self.origins: list[Index] = [0] * len(self.shape)

    def select_slot(self, slot: Index, starts: Sequence[Index]) -> None:
        """Direct the accesses that are traced next to `slot`, whose block begins at `starts`."""
        self.slot = slot
        for axis, start in zip(self.block_axes, starts, strict=True):
            self.origins[axis] = align_down(start, self.granularities[axis])

    # DMAs.

    def visit_slices(
        self,
        bounds: Bounds,
        visit: Callable[[list[Any], list[Any]], None],
        first_origin: Index | None = None,
    ) -> None:
        """Call `visit` with the HBM and VMEM slices of the part of `bounds` in the array.

        The slot begins with `bounds`, or at `first_origin` along the first block axis.
        """
        hbm_slices, vmem_slices, conditions = [], [], []
        bounds_by_axis = dict(zip(self.block_axes, bounds, strict=True))
        for axis, (length, limit) in enumerate(zip(self.shape, self.padded_shape, strict=True)):
            granularity = self.granularities[axis]
            first: Index = 0
            offset: Index = 0
            size: Index = length
            if axis in self.static_sizes:
                first, size = bounds_by_axis[axis][0], self.static_sizes[axis]
            elif axis in bounds_by_axis:
                start, stop = bounds_by_axis[axis]
                origin = jnp.int32(align_down(start, granularity))
                first = lax.max(origin, 0)
                if first_origin is not None and axis == self.block_axes[0]:
                    origin = first_origin
                offset, size = first - origin, lax.min(align_up(stop, granularity), limit) - first
                conditions.append(size > 0)
            elif length < limit and length < self.extents[axis]:
                size = jnp.int32(limit)  # Only a traced size may include the padding.
            if not isinstance(size, int):
                size = pl.multiple_of(size, math.gcd(granularity, limit))
            hbm_slices.append(make_aligned_slice(first, size, granularity))
            vmem_slices.append(make_aligned_slice(offset, size, granularity))

        @pl.when(functools.reduce(operator.and_, conditions, True))
        def _() -> None:
            visit(hbm_slices, vmem_slices)

    def list_dma_views(
        self, block: Ref, hbm_slices: Sequence[Any], vmem_slices: Sequence[Any]
    ) -> list[tuple[Ref, Ref]]:
        return [(self.hbm.at[*hbm_slices], block.at[*vmem_slices])]

    def list_dmas(
        self,
        block: Ref,
        semaphore: Ref,
        hbm_slices: Sequence[Any],
        vmem_slices: Sequence[Any],
        is_write: bool = False,
    ) -> list[Any]:
        views = self.list_dma_views(block, hbm_slices, vmem_slices)
        return [pltpu.make_async_copy(*(x[::-1] if is_write else x), semaphore) for x in views]

    def start_dmas(self, slot: Index, bounds: Bounds, is_write: bool = False) -> None:
        block, semaphore = self.slots.values.at[slot], self.slots.semaphores.at[slot]

        def start_slices(hbm_slices: list[Any], vmem_slices: list[Any]) -> None:
            for dma in self.list_dmas(block, semaphore, hbm_slices, vmem_slices, is_write):
                dma.start()

        if self.gather:
            self.visit_slices(bounds, functools.partial(self.visit_pages, start_slices))
        else:
            self.visit_slices(bounds, start_slices)

    def visit_pages(
        self,
        visit: Callable[[list[Any], list[Any]], None],
        view_slices: list[Any],
        vmem_slices: list[Any],
    ) -> None:
        """Call `visit` with the HBM and VMEM slices of each page of a gathered block."""
        assert self.gather
        get_row, _, axis, page_size = self.gather
        key_count, granularity = (
            len(self.shape) - len(self.hbm.shape),
            math.gcd(self.granularities[axis], page_size),
        )
        keys, positions = [x.start for x in view_slices[:key_count]], view_slices[axis]
        stop, last_row = positions.start + positions.size, self.hbm.shape[axis - key_count] - 1

        def visit_page(page: Index) -> None:
            first = page
            size: Index = 1
            if page_size > 1:
                first = lax.max(page * page_size, positions.start)
                size = pl.multiple_of(lax.min((page + 1) * page_size, stop) - first, granularity)
            row = lax.clamp(0, get_row(*keys, first), last_row + 1 - size)
            in_hbm, in_vmem = list(view_slices), list(vmem_slices)
            in_hbm[axis] = make_aligned_slice(row, size, granularity)
            in_vmem[axis] = make_aligned_slice(first - positions.start, size, granularity)
            in_vmem[:key_count] = [0] * key_count
            visit(in_hbm[key_count:], in_vmem)

        pl.loop(lax.div(positions.start, page_size), count_blocks(stop, page_size))(visit_page)

    def wait_for_dmas(self, slot: Index, bounds: Bounds, is_write: bool = False) -> None:
        block, semaphore = self.slots.values.at[slot], self.slots.semaphores.at[slot]

        def wait_for_slices(hbm_slices: list[Any], vmem_slices: list[Any]) -> None:
            if not self.gather:
                for dma in self.list_dmas(block, semaphore, hbm_slices, vmem_slices, is_write):
                    dma.wait()
                return
            # A semaphore counts bytes, so one wait serves all the pages.
            whole_array = [slice(None)] * len(self.hbm.shape)
            for _, in_vmem in self.list_dma_views(block, whole_array, vmem_slices):
                pltpu.make_async_copy(in_vmem, in_vmem, semaphore).wait()

        self.visit_slices(bounds, wait_for_slices)

    def get_rows(self, block: Ref, axis: int, start: Index, size: int) -> Ref:
        """Return `size` rows of the slot `block`, from `start` along the array's `axis`."""
        leading = [slice(None)] * (len(block.shape) - len(self.shape) + axis)
        return block.at[*leading, make_aligned_slice(start, size, self.granularities[axis])]

    def fill_rows(self, slot: Index, axis: int, start: Index, stop: Index, value: float) -> None:
        """Write `value` to the rows `[start, stop)` of `slot` along `axis`.

        Both bounds are aligned, except that a static `stop` may be the end of the slot.
        """
        block, granularity = (
            self.slots.values.at[slot],
            min(self.granularities[axis], self.extents[axis]),
        )
        row_bytes = math.prod(block.shape) // self.extents[axis] * block.dtype.itemsize
        large_step = align_down(
            min(FILL_STEP_BYTES // row_bytes, self.extents[axis]), self.granularities[axis]
        )
        for step in dict.fromkeys([max(large_step, granularity), granularity]):
            count = (
                (stop - start) // step
                if isinstance(stop - start, int)
                else lax.div(stop - start, step)
            )

            def fill_step(i: Index, start: Index = start, step: int = step) -> None:
                rows = (
                    block
                    if step == self.extents[axis]
                    else self.get_rows(block, axis, start + i * step, step)
                )
                rows[...] = jnp.full(rows.shape, value, rows.dtype)

            pl.loop(0, count)(fill_step)
            start += count * step
        if isinstance(start, int) and isinstance(stop, int) and start < stop:
            leading = [slice(None)] * (len(block.shape) - len(self.shape) + axis)
            shape = replace_size(block.shape, len(leading), stop - start)
            block[*leading, start:stop] = jnp.full(shape, value, block.dtype)

    # Accesses.

    def locate_chunk(self, axis: int, axis_slice: AxisSlice, is_checked: bool) -> Chunk:
        """Return the aligned chunk of the slot that holds `axis_slice` along `axis`.

        The slice may start outside the slot only if `is_checked`.
        """
        granularity, extent, size = (
            self.granularities[axis],
            self.extents[axis],
            max(axis_slice.size, 1),
        )
        is_block_axis = axis in self.block_axes
        start = axis_slice.start - self.origins[axis] if is_block_axis else axis_slice.start
        if isinstance(start, int):
            offset = align_down(min(max(start, 0), extent - 1), granularity)
            chunk_size = max(align_up(start - offset + size, granularity), granularity)
            return Chunk(offset, min(chunk_size, extent - offset), start - offset)
        divisor = axis_slice.start if isinstance(axis_slice.start, int) else axis_slice.divisor
        # A block begins with its first access, even if that is outside the array.
        may_start_outside = is_checked and not (is_block_axis and axis_slice.masked_rows is None)
        may_start_outside &= not self.is_inside_or_outside(axis, axis_slice)
        chunk_size = align_up(size, granularity)
        if divisor % granularity == 0 and chunk_size <= extent and not may_start_outside:
            offset = lax.clamp(0, start, extent - chunk_size) if is_checked else start
            return Chunk(0 if chunk_size == extent else offset, chunk_size, 0)
        chunk_size = align_up(size + granularity - 1, granularity)
        if chunk_size >= extent:
            return Chunk(0, extent, start)
        offset = lax.clamp(0, align_down(start, granularity), extent - chunk_size)
        return Chunk(offset, chunk_size, start - offset)

    def is_inside_or_outside(self, axis: int, axis_slice: AxisSlice) -> bool:
        """Return whether `axis_slice` cannot straddle an end of the array along `axis`."""
        divisor = axis_slice.start if isinstance(axis_slice.start, int) else axis_slice.divisor
        return math.gcd(divisor, self.shape[axis]) % max(axis_slice.size, 1) == 0

    def locate_chunks(self, slices: NDSlice, checked: Sequence[int]) -> list[Chunk]:
        return [
            self.locate_chunk(axis, axis_slice, axis in checked)
            for axis, axis_slice in enumerate(slices)
        ]

    def get_view(self, chunks: Sequence[Chunk]) -> tuple[Any, ...]:
        """Return the index of `chunks` in `slots.values`."""
        pairs = zip(chunks, self.granularities, strict=True)
        return self.slot, *(
            make_aligned_slice(x.offset, x.size, granularity) for x, granularity in pairs
        )

    def mask_outside_array(
        self, x: Array, value_axis: int, axis: int, axis_slice: AxisSlice
    ) -> Array:
        """Zero `x` along `value_axis` where `axis_slice` is out of bounds on the array's `axis`."""
        positions = axis_slice.start
        if not self.is_inside_or_outside(axis, axis_slice):
            positions += make_iota(x.shape, value_axis)
        return jnp.where((positions >= 0) & (positions < self.shape[axis]), x, 0)

    def load(
        self,
        dims: Dims,
        *indices: Any,
        mask: Any = None,
        checked: Sequence[int] = (),
        narrow: bool = False,
    ) -> Array:
        """Return the elements at `indices`, widened to 32 bits unless `narrow`.

        They are zero where `mask` is false, and outside the array along the `checked` axes.
        """
        if has_vector_start(indices):
            value = super().load(dims, *indices)
        else:
            value = self.read_block(dims, indices, checked)
        if mask is not None:
            value = jnp.where(mask, value.astype(self.word_type), 0)
        value = value.astype(self.hbm.dtype if narrow else self.word_type)
        return self.convert_result(value, dims)

    def read_block(self, dims: Dims, indices: Sequence[Any], checked: Sequence[int]) -> Array:
        """Return the slice at `indices`, with a shape that broadcasts to `dims`."""
        slices = build_slices(dims, indices)
        chunks = self.locate_chunks(slices, checked)
        x = self.slots.values[self.get_view(chunks)]
        value_axes = get_range_axes(indices)
        is_matrix = value_axes[-2:] == [len(dims) - 2, len(dims) - 1] and min(x.shape[-2:]) > 1
        sizes = [max(axis_slice.size, 1) for axis_slice in slices]
        is_exact = (
            all(isinstance(c.shift, int) and c.shift == 0 for c in chunks) and [*x.shape] == sizes
        )
        if checked or not (is_exact and is_matrix):
            x = x.astype(self.word_type)
        is_column = (
            len(dims) == 1
            and len(slices) == 2
            and 1 not in checked
            and sizes[1] == 1 < min(x.shape[1], sizes[0])
        )
        for axis, (chunk, size) in enumerate(zip(chunks, sizes, strict=True)):
            if size > 1:
                x = slice_dynamically(x, axis, chunk.shift, size)
            elif chunk.size > 1 and not (is_column and axis == 1):
                x = select_element(x, axis, chunk.shift)
        for axis in checked:
            x = self.mask_outside_array(x, axis, axis, slices[axis])
        if is_column:  # As a row, the vector takes a sixteenth of the registers.
            return jnp.sum(jnp.where(make_iota(x.shape[::-1], 0) == chunks[1].shift, x.T, 0), 0)
        return reshape_from_slice(
            x, value_axes, [get_dim_size(d) if i in value_axes else 1 for i, d in enumerate(dims)]
        )

    def store(self, dims: Dims, *indices: Any, checked: Sequence[int] = (), **operands: Any) -> Any:
        """Store `operands["value"]` at `indices`, as `VmemArray.store` does.

        An aligned store that overwrites no other element writes whole registers, with no mask.
        """
        if operands.keys() == {"value"} and not has_vector_start(indices):
            slices = build_slices(dims, indices)
            chunks = self.locate_chunks(slices, checked)
            value_axes = get_range_axes(indices)
            is_exact = all(
                isinstance(chunk.shift, int)
                and (chunk.shift, chunk.size) == (0, max(axis_slice.size, 1))
                for chunk, axis_slice in zip(chunks, slices, strict=True)
            )
            is_full = not checked and all(isinstance(dim, int) or dim.full for dim in dims)
            if is_exact and len(value_axes) == len(dims) > 1 and (self.is_overwritten or is_full):
                self.write_registers(
                    slices, chunks, reshape_to_slice(operands["value"], value_axes, slices)
                )
                return None
        return super().store(dims, *indices, **operands)

    def write_registers(self, slices: NDSlice, chunks: Sequence[Chunk], value: Array) -> None:
        """Write `value` to `chunks`, but keep the rows that precede their loop's range."""
        values, row_axis = self.slots.values, len(slices) - 2
        value = jnp.broadcast_to(value, [chunk.size for chunk in chunks])
        masked_rows = slices[row_axis].masked_rows
        if masked_rows is not None:
            granularity = min(self.granularities[row_axis], chunks[row_axis].size)
            head_view = self.get_view(
                [*chunks[:-2], chunks[-2]._replace(size=granularity), chunks[-1]]
            )
            old, new = values[head_view], lax.slice_in_dim(value, 0, granularity, axis=row_axis)
            is_masked = make_iota(old.shape, row_axis) < masked_rows
            head = jnp.where(is_masked, old.astype(self.word_type), new.astype(self.word_type))
        values[self.get_view(chunks)] = value.astype(values.dtype)
        if masked_rows is not None:
            values[head_view] = head.astype(values.dtype)

    def plan_chunks(self, slices: NDSlice) -> tuple[Sequence[int], Sequence[Index]]:
        chunks = self.locate_chunks(slices, range(len(slices)))
        return [chunk.size for chunk in chunks], [chunk.shift for chunk in chunks]

    def visit_chunks(self, slices: NDSlice, visit: Callable[..., Any], state: Any) -> Any:
        chunks = self.locate_chunks(slices, range(len(slices)))
        values, view = self.slots.values, self.get_view(chunks)

        def write_chunk(new: Array) -> None:
            values[view] = new.astype(values.dtype)

        origins = [origin + x.offset for origin, x in zip(self.origins, chunks, strict=True)]
        return visit(origins, values[view], write_chunk, state)

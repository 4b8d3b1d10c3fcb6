"""Exact-size DMAs along dimension -3, between a `[tokens, heads, dim]` array and VMEM."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from helion_pallas.targets.pallas.support.heads import (
    CONFLICTING_STRIDE,
    STATIC,
    WORD_LANES,
    HeadMajorBuffer,
    Ref,
    TransposedBuffer,
    get_packed_type,
    get_word_type,
    relayout_strided,
    relayout_transposed,
    relayout_with_swapaxes,
)
from helion_pallas.targets.support.tiles import Index, Span, Tile, count_blocks

PIPELINE_SLOTS = 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowBuffers:
    """The VMEM of one operand. A kernel indexes it as `buffers[head, tile]`.

    Attributes:
        slots: `[pipeline slots, head groups, lane groups, rows, heads, lanes]`. Each group has its
            own DMA: a strided load needs exactly 128 lanes, and fewer heads give a shorter stride.
        semaphores: One DMA semaphore for each pipeline slot, and the last for `fill_buffer`.
        fill_buffer: `[rows, heads, dim]`, the source of the output rows that no store covers.
        scratch: The `scratch` argument of `relayout_strided`.
        head_major: The rows in the layout of the kernel's loads and stores.
        strided: Whether the relayout uses strided loads and stores, and not `swapaxes`.
    """

    slots: Ref
    semaphores: Ref
    fill_buffer: Ref | None
    scratch: Ref | None
    head_major: HeadMajorBuffer | TransposedBuffer
    strided: bool = dataclasses.field(metadata=STATIC)
    interpret: bool = dataclasses.field(metadata=STATIC)

    @staticmethod
    def allocate(
        row_shape: tuple[int, int],
        dtype: Any,
        *,
        slot_rows: int,
        head_major_rows: int,
        strided: bool,
        head_groups: int = 1,
        fill_buffer_rows: int = 0,
        scratch_rows: int = 0,
        transposed: bool = False,
        interpret: bool = False,
    ) -> RowBuffers:
        heads, dim = row_shape
        lanes = WORD_LANES if strided else dim
        groups = head_groups, dim // lanes
        slots = pltpu.VMEM((PIPELINE_SLOTS, *groups, slot_rows, heads // head_groups, lanes), dtype)
        semaphores = pltpu.SemaphoreType.DMA((PIPELINE_SLOTS + 1,))
        fill_buffer = scratch = None
        if fill_buffer_rows:
            fill_buffer = pltpu.VMEM((fill_buffer_rows, heads, dim), dtype)
        if scratch_rows:
            scratch_shape = scratch_rows * CONFLICTING_STRIDE, WORD_LANES
            scratch = pltpu.VMEM(scratch_shape, get_packed_type(dtype))
        buffer_class = TransposedBuffer if transposed else HeadMajorBuffer
        head_major = buffer_class.allocate(heads, head_major_rows, dim, dtype)
        return RowBuffers(slots, semaphores, fill_buffer, scratch, head_major, strided, interpret)

    def __getitem__(self, index: tuple[Index, Tile]) -> jax.Array:
        return self.head_major[index]

    def __setitem__(self, index: tuple[Index, Tile], value: jax.Array) -> None:
        # An output tile is copied to its slot at once, so every tile uses the first rows.
        head, tile = index
        self.head_major[head, tile._replace(offset=0)] = value

    def get_column(self, column: Index, tile: Tile) -> jax.Array:
        return self.head_major.get_column(column, tile)

    def set_column(self, column: Index, tile: Tile, value: jax.Array) -> None:
        self.head_major.set_column(column, tile._replace(offset=0), value)

    def list_groups(self) -> list[tuple[int, int]]:
        """Return the indices of dimensions 1 and 2 of `slots`: one pair for each DMA."""
        _, head_groups, lane_groups, *_ = self.slots.shape
        return list(itertools.product(range(head_groups), range(lane_groups)))

    def relayout(self, slot: Index, row: Index, tile: Tile, merge: bool) -> None:
        """Copy `tile` from `row` of `slot` to `head_major` or, if `merge`, the other way."""
        buffer, interpret = self.head_major, self.interpret
        if merge:
            tile = tile._replace(offset=0)
        for head_group, column in self.list_groups():
            block = self.slots.at[slot, head_group, column, pl.ds(row, tile.size)]
            if isinstance(buffer, TransposedBuffer):
                relayout_transposed(block, buffer, tile, column, merge, interpret)
            elif self.strided:
                head = head_group * block.shape[1]
                relayout_strided(block, buffer, tile, column, merge, interpret, head, self.scratch)
            else:
                relayout_with_swapaxes(block, buffer, tile, merge)


def pad_to_lanes(x: jax.Array) -> jax.Array:
    """Return `[tokens]` or `[tokens, n]` as 32-bit `[tokens, 1, a multiple of 128]`."""
    rows = x.reshape(len(x), 1, -1).astype(get_word_type(x.dtype))
    return jnp.pad(rows, ((0, 0), (0, 0), (0, -rows.shape[2] % WORD_LANES)))


def unpad_lanes(x: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Return the `dtype` array of `shape` that `pad_to_lanes` turns into `x`."""
    columns = slice(shape[1]) if len(shape) == 2 else 0
    return x[:, 0, columns].astype(dtype)


def pin_to_hbm(x: jax.Array) -> jax.Array:
    """Return `x` as a kernel operand that stays in HBM, since the kernel needs all of VMEM."""
    return pltpu.with_memory_space_constraint(x, pltpu.HBM)


def get_zero_offset(sequence: Index) -> Index:
    return 0


@dataclasses.dataclass(frozen=True)
class RowOperand:
    """A `[tokens, heads, dim]` array that a tile loop indexes.

    Attributes:
        get_offset: Position `i` of a sequence is row `i + get_offset(sequence)` of `hbm_ref`.
        fill_value: For an output with a fill buffer, the value of the rows that no store covers.
        is_read_by_zero_trip: For an input of the outer loop, whether the kernel reads it even if
            the inner loop has no iteration.
    """

    hbm_ref: Ref
    buffers: RowBuffers
    get_offset: Callable[[Index], Index] = get_zero_offset
    fill_value: float = 0
    is_read_by_zero_trip: bool = False

    def copy_in(self, rows: Span, slot: Index) -> None:
        """Start copying exactly `rows` of `hbm_ref` to the start of `slot`."""
        self._start_copies(rows, slot, is_output=False)

    def copy_out(self, rows: Span, slot: Index) -> None:
        """Start copying the start of `slot` to exactly `rows` of `hbm_ref`."""
        self._start_copies(rows, slot, is_output=True)

    def wait_in(self, row_count: Index, slot: Index) -> None:
        """Wait for all the DMAs of the `row_count` rows in `slot`."""

        @pl.when(row_count > 0)
        def _() -> None:
            # A wait uses only the semaphore and the size of its refs.
            vmem_ref = self.buffers.slots.at[slot, :, :, pl.ds(0, row_count)]
            pltpu.make_async_copy(vmem_ref, vmem_ref, self.buffers.semaphores.at[slot]).wait()

    wait_out = wait_in

    def _start_copies(self, rows: Span, slot: Index, is_output: bool) -> None:
        slots, semaphore = self.buffers.slots, self.buffers.semaphores.at[slot]
        heads, lanes = slots.shape[-2:]

        @pl.when(rows.rows > 0)
        def _() -> None:
            for head_group, column in self.buffers.list_groups():
                hbm_ref = self.hbm_ref.at[
                    pl.ds(rows.start, rows.rows),
                    pl.ds(head_group * heads, heads),
                    pl.ds(column * lanes, lanes),
                ]
                vmem_ref = slots.at[slot, head_group, column, pl.ds(0, rows.rows)]
                source, destination = (vmem_ref, hbm_ref) if is_output else (hbm_ref, vmem_ref)
                pltpu.make_async_copy(source, destination, semaphore).start()

    def fill_gap(self, start: Index, stop: Index) -> None:
        """Write `fill_value` to the rows from `start` to `stop`, if there is a fill buffer."""
        fill_buffer, semaphore = (
            self.buffers.fill_buffer,
            self.buffers.semaphores.at[PIPELINE_SLOTS],
        )
        if fill_buffer is not None:
            fill_rows(self.hbm_ref, fill_buffer, semaphore, self.fill_value, start, stop)


def fill_rows(
    hbm_ref: Ref, fill_buffer: Ref, semaphore: Ref, fill_value: float, start: Index, stop: Index
) -> None:
    """Write `fill_value` to rows `start` to `stop`, and wait, so that later stores follow it."""
    block_size = fill_buffer.shape[0]

    def make_copy(i: Index) -> Any:
        first_row = start + i * block_size
        row_count = lax.min(block_size, stop - first_row)
        source = fill_buffer.at[pl.ds(0, row_count)]
        return pltpu.make_async_copy(source, hbm_ref.at[pl.ds(first_row, row_count)], semaphore)

    @pl.when(start < stop)
    def _() -> None:
        fill_buffer[...] = jnp.full(fill_buffer.shape, fill_value, fill_buffer.dtype)
        copy_count = count_blocks(stop - start, block_size)
        pl.loop(0, copy_count)(lambda i: make_copy(i).start())
        pl.loop(0, copy_count)(lambda i: make_copy(i).wait())

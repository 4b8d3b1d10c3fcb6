"""The VMEM buffer of each kind of operand of a paged kernel.

Each has a `staging` buffer for its DMAs. `unpack` converts loaded rows to the layout that the
kernel's arithmetic indexes, and `pack` converts stored rows back. `get_dma_ranges` returns the
`(hbm_row, row_count, vmem_row)` of each DMA of a contiguous operand.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from helion_pallas.targets.pallas.support.block_scheduler import Block, BlockConfig
from helion_pallas.targets.pallas.support.heads import (
    STATIC,
    WORD_LANES,
    HeadMajorBuffer,
    Ref,
    get_packing,
    get_word_type,
    relayout_strided,
    relayout_with_swapaxes,
)
from helion_pallas.targets.pallas.support.pages import StepBuffer
from helion_pallas.targets.support.tiles import Index, Tile, bitcast_from_bytes, matmul

type DmaRanges = list[tuple[Index, Index, Index]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MultiHeadBuffer:
    """A block of `[rows, heads, head_dim]`. A cache may split its heads over two axes."""

    staging: StepBuffer
    head_major: HeadMajorBuffer
    is_strided: bool = dataclasses.field(metadata=STATIC)  # Whether strided loads split the heads.
    interpret: bool = dataclasses.field(metadata=STATIC)

    @staticmethod
    def allocate(
        config: BlockConfig,
        row_shape: tuple[int, ...],
        dtype: Any,
        is_strided: bool,
        interpret: bool = False,
    ) -> MultiHeadBuffer:
        row_count, head_count = config.batch_size * config.block_size, math.prod(row_shape[:-1])
        column_count = row_shape[-1] // WORD_LANES if is_strided else 1
        # A stride that is a multiple of 8 has VMEM bank conflicts. An untiled axis can be padded.
        has_conflicts = is_strided and head_count // get_packing(dtype) % 8 == 0
        padding = int(has_conflicts and len(row_shape) == 3 and row_shape[1] % 8 != 0)
        staging = StepBuffer.allocate(row_count, row_shape, dtype, 1, column_count, padding)
        head_major = HeadMajorBuffer.allocate(head_count, row_count, row_shape[-1], dtype)
        return MultiHeadBuffer(staging, head_major, is_strided, interpret)

    def get_dma_ranges(self, block: Block, get_offset: Callable[[], Index]) -> DmaRanges:
        return [(block.begin + get_offset(), block.end - block.begin, block.inner.offset)]

    def _relayout(self, tile: Tile, merge: bool) -> None:
        for column in range(self.staging.vmem.shape[1]):
            rows = self.staging.get_active_rows(tile.offset, tile.size, column)
            if self.is_strided:
                relayout_strided(rows, self.head_major, tile, column, merge, self.interpret)
            else:
                relayout_with_swapaxes(rows, self.head_major, tile, merge)

    def unpack(self, tile: Tile) -> None:
        self._relayout(tile, merge=False)

    def pack(self, tile: Tile) -> None:
        self._relayout(tile, merge=True)

    def __getitem__(self, index: tuple[Index, Tile]) -> Array:
        return self.head_major[index]

    def __setitem__(self, index: tuple[Index, Tile], value: Array) -> None:
        self.head_major[index] = value

    def get_column(self, column: Index, tile: Tile) -> Array:
        return self.head_major.get_column(column, tile)

    def set_column(self, column: Index, tile: Tile, value: Array) -> None:
        self.head_major.set_column(column, tile, value)


def load_lane_range(ref: Ref, start: int, stop: int) -> Array:
    """Return `ref[..., start:stop]` as a matrix, loading only the registers that hold it."""
    aligned_start = start - start % WORD_LANES
    aligned_stop = min(pl.cdiv(stop, WORD_LANES) * WORD_LANES, ref.shape[-1])
    rows = ref[..., aligned_start:aligned_stop].reshape(-1, aligned_stop - aligned_start)
    return rows[:, start - aligned_start : stop - aligned_start]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TiledMatrixBuffer:
    """A block of `[rows, columns]`, whose DMAs copy whole memory tiles. It needs no relayout."""

    staging: StepBuffer

    @staticmethod
    def allocate(config: BlockConfig, unit_shape: tuple[int, int], dtype: Any) -> TiledMatrixBuffer:
        row_count = config.batch_size * config.block_size
        return TiledMatrixBuffer(StepBuffer.allocate(row_count, unit_shape, dtype, unit_shape[0]))

    def unpack(self, tile: Tile) -> None:
        pass

    def get_columns(self, tile: Tile, start: int, stop: int) -> Array:
        return load_lane_range(self.staging.get_active_rows(tile.offset, tile.size), start, stop)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowGatherBuffer:
    """A block of `[rows, columns]`, whose DMAs copy single rows of `[parts, columns / parts]`."""

    staging: StepBuffer
    matrices: Ref  # `[batch_size, block_size, columns]`

    @staticmethod
    def allocate(config: BlockConfig, row_shape: tuple[int, int], dtype: Any) -> RowGatherBuffer:
        matrices = pltpu.VMEM((config.batch_size, config.block_size, math.prod(row_shape)), dtype)
        row_count = config.batch_size * config.block_size
        return RowGatherBuffer(StepBuffer.allocate(row_count, row_shape, dtype), matrices)

    def unpack(self, tile: Tile) -> None:
        rows = self.staging.get_active_rows(tile.offset, tile.size)[...]
        parts = jnp.swapaxes(convert_dtype(rows, get_word_type(rows.dtype)), 0, 1)
        matrix = convert_dtype(jnp.concatenate([*parts], 1), rows.dtype)
        self.matrices[lax.div(tile.offset, tile.size)] = matrix

    def get_columns(self, tile: Tile, start: int, stop: int) -> Array:
        return load_lane_range(self.matrices.at[lax.div(tile.offset, tile.size)], start, stop)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LaneVectorBuffer:
    """A block of one 32-bit value per row, along the lanes. An output has a block per head."""

    staging: StepBuffer
    head_count: int = dataclasses.field(metadata=STATIC)  # 0 for an input.

    @staticmethod
    def allocate(
        config: BlockConfig, unit_shape: tuple[int, int], dtype: Any, head_count: int = 0
    ) -> LaneVectorBuffer:
        row_count = max(head_count, 1) * config.batch_size * config.block_size
        staging = StepBuffer.allocate(row_count, unit_shape, dtype, unit_shape[1])
        return LaneVectorBuffer(staging, head_count)

    def _get_vmem_row(self, head: Index, tile: Tile) -> Index:
        rows_per_head = self.staging.vmem.shape[2] * self.staging.unit_rows // self.head_count
        return tile.offset + head * rows_per_head

    def get_dma_ranges(self, block: Block, get_offset: Callable[..., Index]) -> DmaRanges:
        tile, row_count = block.inner, block.end - block.begin
        if not self.head_count:
            return [(tile.begin + get_offset(), row_count, tile.offset)]
        heads = range(self.head_count)
        return [(tile.begin + get_offset(h), row_count, self._get_vmem_row(h, tile)) for h in heads]

    def unpack(self, tile: Tile) -> None:
        pass

    def pack(self, tile: Tile) -> None:
        pass

    def __getitem__(self, tile: Tile) -> Array:
        units = self.staging.get_active_rows(tile.offset, tile.size)[...]
        return jnp.concatenate([*units], 1)[0]

    def set_column(self, head: Index, tile: Tile, value: Array) -> None:
        units = self.staging.get_active_rows(self._get_vmem_row(head, tile), tile.size)
        for i, unit in enumerate(jnp.split(value[None, :], units.shape[0], 1)):
            units[i] = unit


def pack_along_lanes(x: Array, lane_count: int) -> Array:
    """Return `[..., n]` as 32-bit `[units, 1, lane_count]`, with each row padded to whole units."""
    if padding := -x.shape[-1] % lane_count:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)])
    return x.astype(get_word_type(x.dtype)).reshape(-1, 1, lane_count)


def unpack_from_lanes(x: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Return the array of `shape` and `dtype` that `pack_along_lanes` converts to `x`."""
    return x.reshape(*shape[:-1], -1)[..., : shape[-1]].astype(dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QueryTileBuffer:
    """A work item's `[positions, heads, head_dim]`, with each group of heads in one matrix.

    An array of `[positions, heads]` has one row of lanes for each position, with a lane per head.
    """

    staging: StepBuffer
    grouped: HeadMajorBuffer  # `[groups, accumulator_count * accumulator_rows, head_dim]`
    head_count: int = dataclasses.field(metadata=STATIC)
    has_heads_in_lanes: bool = dataclasses.field(metadata=STATIC)

    @staticmethod
    def allocate(
        config: BlockConfig, row_shape: tuple[int, int], dtype: Any, heads_in_lanes: int = 0
    ) -> QueryTileBuffer:
        head_count = heads_in_lanes or row_shape[0]
        fills_registers = config.tile_size * config.group_size % (8 * get_packing(dtype)) == 0
        grouped = HeadMajorBuffer.allocate(
            head_count // config.group_size,
            config.accumulator_count * config.accumulator_rows,
            row_shape[1],
            dtype if fills_registers else get_word_type(dtype),
        )
        staging = StepBuffer.allocate(config.batch_size * config.tile_size, row_shape, dtype)
        return QueryTileBuffer(staging, grouped, head_count, heads_in_lanes > 0)

    def get_dma_ranges(self, block: Block, get_offset: Callable[[], Index]) -> DmaRanges:
        tile = block.outer
        return [(tile.begin + get_offset(), tile.end - tile.begin, block.batch_index * tile.size)]

    def _get_staged_rows(self, block: Block) -> Ref:
        tile_size = block.config.tile_size
        return self.staging.get_active_rows(block.batch_index * tile_size, tile_size)

    def _select_diagonal(self, x: Array) -> Array:
        """Return `x` broadcast to `[positions, heads, lanes]`, and zero unless `head == lane`."""
        shape = (len(x), self.head_count, x.shape[2])
        heads, lanes = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (1, 2))
        return jnp.where(heads == lanes, x, 0)

    def _widen_for_regrouping(self, x: Array, tile: Tile) -> Array:
        """Return `x` in 32 bits, unless each group of heads fills whole packed registers."""
        fills_registers = tile.group % (8 * get_packing(x.dtype)) == 0
        return x if fills_registers else convert_dtype(x, get_word_type(x.dtype))

    def unpack(self, block: Block) -> None:
        tile, group_count = block.outer, self.head_count // block.config.group_size
        rows = self._widen_for_regrouping(self._get_staged_rows(block)[...], tile)
        if self.has_heads_in_lanes:
            diagonal = self._select_diagonal(rows)
            rows = jnp.broadcast_to(diagonal.sum(2, keepdims=True), diagonal.shape)
        if tile.by_head:
            groups = jnp.split(jnp.swapaxes(rows, 0, 1), group_count)
        else:
            groups = jnp.split(rows, group_count, 1)
        for i, group in enumerate(groups):
            self[i, tile] = group.reshape(tile.height, -1)

    def pack(self, block: Block) -> None:
        tile, group_count = block.outer, self.head_count // block.config.group_size
        groups = [
            self._widen_for_regrouping(self.grouped[i, tile], tile) for i in range(group_count)
        ]
        if tile.by_head:
            rows = jnp.concatenate([x.reshape(tile.group, tile.size, -1) for x in groups])
            rows = jnp.swapaxes(rows, 0, 1)
        else:
            rows = jnp.concatenate([x.reshape(tile.size, tile.group, -1) for x in groups], 1)
        if self.has_heads_in_lanes:
            rows = self._select_diagonal(rows).sum(1, keepdims=True)
        self._get_staged_rows(block)[...] = convert_dtype(rows, self.staging.vmem.dtype)

    def __getitem__(self, index: tuple[Index, Tile]) -> Array:
        return convert_dtype(self.grouped[index], self.staging.vmem.dtype)

    def __setitem__(self, index: tuple[Index, Tile], value: Array) -> None:
        self.grouped[index] = convert_dtype(value, self.grouped.dtype)

    def get_column(self, head: Index, tile: Tile) -> Array:
        return self.grouped[head, tile][:, 0]

    def set_column(self, head: Index, tile: Tile, value: Array) -> None:
        shape = tile.height, self.grouped.packed_ref.shape[2]
        self.grouped[head, tile] = jnp.broadcast_to(value[:, None], shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PerSequenceBuffer:
    """The row of an array that a work item's sequence selects, as in `q[b, h, :, :]`."""

    staging: StepBuffer
    rows: Ref  # `[accumulator_count, *row_shape]`

    @staticmethod
    def allocate(config: BlockConfig, row_shape: tuple[int, ...], dtype: Any) -> PerSequenceBuffer:
        rows = pltpu.VMEM((config.accumulator_count, *row_shape), dtype)
        return PerSequenceBuffer(StepBuffer.allocate(config.batch_size, row_shape, dtype), rows)

    def get_dma_ranges(self, block: Block, get_offset: Callable[[], Index]) -> DmaRanges:
        return [(get_offset(), 1, block.batch_index)]

    def unpack(self, block: Block) -> None:
        self.rows[block.accumulator] = self.staging.get_active_rows(block.batch_index, 1)[0]

    def __getitem__(self, index: tuple[Any, ...]) -> Array:
        tile, *row_index = index
        return self.rows[tile.accumulator_slot, *row_index]


class ResidentBuffer(NamedTuple):
    """VMEM for the whole of an array whose rows are selected by sequence. One DMA loads it."""

    rows: Ref
    semaphore: Ref

    @staticmethod
    def allocate(
        config: BlockConfig, row_shape: tuple[int, ...], dtype: Any, row_count: int
    ) -> ResidentBuffer:
        rows = pltpu.VMEM((row_count, *row_shape), dtype)
        return ResidentBuffer(rows, pltpu.SemaphoreType.DMA(()))

    def make_copy(self, hbm: Ref) -> Any:
        return pltpu.make_async_copy(hbm, self.rows, self.semaphore)


def convert_dtype(x: Array, dtype: Any) -> Array:
    return x if x.dtype == dtype else x.astype(dtype)


def bitcast_lane_bytes(x: Array, dtype: Any) -> Array:
    """Return the uint8 matrix `x` with each row's bytes read as values of `dtype`.

    Mosaic cannot combine adjacent lanes, but a matmul with weights of 1 and 256 does so exactly.
    """
    itemsize = jnp.dtype(dtype).itemsize
    if itemsize == 1:
        return bitcast_from_bytes(x, dtype)
    byte_values = x.astype(jnp.int32).astype(jnp.float32).astype(jnp.bfloat16)
    shape = x.shape[1], x.shape[1] // itemsize
    lanes, elements = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
    byte_index = lanes - itemsize * elements

    def combine_byte_pair(low_byte: int) -> Array:
        high_weights = jnp.where(byte_index == low_byte + 1, 256.0, 0.0)
        weights = jnp.where(byte_index == low_byte, 1.0, high_weights)
        return matmul(byte_values, weights.astype(jnp.bfloat16)).astype(jnp.int32)

    if itemsize == 2:
        words = combine_byte_pair(0) << 16
    else:
        words = combine_byte_pair(0) | combine_byte_pair(2) << 16
    return lax.bitcast_convert_type(words, get_word_type(dtype)).astype(dtype)

"""Assign each array of a nest to DMAs along dimension -3, to block DMAs, or to SMEM."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from helion_pallas.chips import LANES, Chip, round_up
from helion_pallas.errors import Location, NotPipelinable
from helion_pallas.ir import build
from helion_pallas.ir.graph import find_accesses
from helion_pallas.ir.host import Launch, get_fill_value, is_constant_or_uninitialized
from helion_pallas.ir.indices import (
    evaluate_scalar,
    get_static_range,
    match_static_slice,
    match_tile_offset,
)
from helion_pallas.ir.nest import AttentionLoopNest, get_trip_count
from helion_pallas.ir.nodes import Access, Buffer, Const, Load, Store, Tile, TileIndex, Value, Var
from helion_pallas.ir.ops import DType

_HEAD_ZERO = build.make_const(0, DType.INT32)


@dataclass(frozen=True, eq=False)
class RowAccess:
    """Rows `tile.index + offset` of a `[tokens, heads, head_dim]` array."""

    buffer: Buffer
    tile: Tile
    offset: Value
    is_output: bool
    fill_value: Const | None
    """The initial value of a constant-filled output. Only rows that no store covers get it."""
    location: Location | None

    @property
    def row_shape(self) -> tuple[int, int]:
        _, heads, head_dim = get_operand_shape(self.buffer)
        return heads, head_dim


@dataclass(frozen=True)
class MemoryAssignment:
    row_accesses: dict[tuple[Buffer, Value], RowAccess]
    """The row accesses, by array and row index."""
    tables: list[Buffer]
    """Arrays that are read one element at a time, from SMEM."""
    matrices: list[Buffer]
    """Arrays that both tiles index."""
    states: list[Var]
    """The inner loop's carried values, which stay in VMEM for a whole outer block."""
    preserved: list[Buffer]
    """Outputs whose initial contents must remain in the rows that no store covers."""

    def get_row_access(self, access: Access) -> RowAccess:
        return self.row_accesses[access.buffer, access.index[0]]

    def list_row_accesses(self, tile: Tile | Var) -> list[RowAccess]:
        return [access for access in self.row_accesses.values() if access.tile is tile]


def assign_memory(nest: AttentionLoopNest, launch: Launch) -> MemoryAssignment:
    """Return the memory of each array that `nest` accesses, or raise `NotPipelinable`."""
    row_accesses: dict[tuple[Buffer, Value], RowAccess] = {}
    tables, matrices, preserved = [], [], []
    for access in find_accesses([nest.sequences]):
        buffer = access.buffer
        if isinstance(access, Load) and not access.shape:
            tables.append(buffer)
        elif isinstance(access, Load) and _is_matrix_access(access):
            _require_matrix_loops(access, nest)
            matrices.append(buffer)
        else:
            tile, offset = match_row_access(access, nest)
            is_output, fill_value = isinstance(access, Store), None
            if is_output:
                initial_value = launch.get_operand(buffer)
                fill_value = get_fill_value(initial_value)
                if not is_constant_or_uninitialized(initial_value):
                    preserved.append(buffer)
            row_access = RowAccess(buffer, tile, offset, is_output, fill_value, access.location)
            row_accesses.setdefault((buffer, access.index[0]), row_access)
    require_whole_rows(nest, nest.stores)
    if not any(len(buffer.shape) == 3 for buffer, _ in row_accesses):
        # This pipeline would have XLA widen and pad every array, which block maps do not need.
        raise NotPipelinable(
            "No array has the shape `[tokens, heads, head_dim]`.", nest.stores[0].location
        )
    tables, matrices, preserved = (list(dict.fromkeys(x)) for x in (tables, matrices, preserved))
    return MemoryAssignment(row_accesses, tables, matrices, get_carried_states(nest), preserved)


def get_operand_shape(buffer: Buffer) -> tuple[int, ...]:
    """Return the rank-3 shape in which `buffer` is passed to a kernel.

    `[tokens]` and `[tokens, n]` become `[tokens, 1, a multiple of 128]`. Memory pads such a row to
    128 lanes anyway, and with explicit padding eight rows load as one register.
    """
    shape = buffer.type.static_shape
    if len(shape) == 3:
        return shape
    return shape[0], 1, round_up(math.prod(shape[1:]), LANES)


def get_operand_dtype(buffer: Buffer) -> DType:
    return buffer.dtype if len(buffer.shape) == 3 else get_word_dtype(buffer.dtype)


def get_head_index(access: Access) -> Value:
    """Return the index of `access` on dimension 1, which is 0 for a 1-D array."""
    return access.index[1] if len(access.index) > 1 else _HEAD_ZERO


def _is_matrix_access(load: Load) -> bool:
    return len(load.buffer.shape) == 2 and all(map(match_tile_offset, load.index))


def _require_matrix_loops(load: Load, nest: AttentionLoopNest) -> None:
    loops, shape = (nest.outer, nest.inner), load.buffer.type.static_shape
    for index, loop, size in zip(load.index, loops, shape, strict=True):
        positions = None
        if loop and isinstance(index, TileIndex) and index.tile is loop.index:
            positions = get_static_range(loop)
        if positions is None or positions.start != 0 or positions.stop > size:
            raise NotPipelinable(
                f"`{load.buffer.name}` is indexed by two tiles, which must be the outer and then "
                "the inner one, of loops from 0 to a constant within its shape.",
                load.location,
                "Loop over `hl.tile(length)`, and offset the other tensors' rows with "
                "`tile.index + b * length`. If necessary, transpose it in host code.",
            )


def allows_strided_loads(chip: Chip, shape: tuple[int, ...], dtype: DType) -> bool:
    """Return whether the last two dimensions of `shape` fill whole memory tiles."""
    *_, heads, head_dim = shape
    return head_dim % LANES == 0 and heads % chip.get_tile_rows(heads, dtype.itemsize) == 0


def match_row_access(
    access: Access, nest: AttentionLoopNest, allows_slices: bool = False
) -> tuple[Tile, Value]:
    """Return the tile and the row offset of `access`, or raise `NotPipelinable`.

    With `allows_slices`, a load may take part of the last dimension.
    """
    name, shape, location = access.buffer.name, access.buffer.shape, access.location
    row_index, *other_indices = access.index
    is_per_token_scalar = len(shape) <= 2 and not any(index.shape for index in other_indices)
    if len(shape) != 3 and not is_per_token_scalar:
        raise NotPipelinable(
            f"`{name}` has shape {list(shape)}, but tiles are moved along dimension -3 of "
            "`[tokens, heads, head_dim]` tensors.",
            location,
            f"View it with three dimensions in host code, such as `{name}.view(tokens, 1, -1)`.",
        )
    tile_and_offset = match_tile_offset(row_index)
    if tile_and_offset is None or not tile_and_offset[1].free <= {nest.sequences.index}:
        raise NotPipelinable(
            f"The rows of `{name}` must be one contiguous range.",
            location,
            "Index them with a tile, or with `tile.index + offset` for an offset that is constant "
            "within the sequence.",
        )
    if not is_per_token_scalar:
        head_index, column_index = other_indices
        columns = match_static_slice(column_index)
        may_be_partial = allows_slices and isinstance(access, Load)
        if head_index.shape or columns is None or not (may_be_partial or len(columns) == shape[2]):
            raise NotPipelinable(
                f"Only whole rows of one head, or of all heads, can be taken from `{name}`.",
                location,
                f"Write `{name}[tile, h, :]` or `{name}[tile, :, :]`.",
            )
    if access.buffer.dtype is DType.BOOL:
        raise NotPipelinable(
            f"`{name}` is boolean, which a DMA cannot move.", location, "Pass it as int32."
        )
    return tile_and_offset


def require_whole_rows(nest: AttentionLoopNest, row_stores: Iterable[Store]) -> None:
    """Raise `NotPipelinable` unless `row_stores` cover every head, since a DMA writes them all."""
    head_indices = {nest.heads.index: np.arange(get_trip_count(nest.heads))}
    stores_by_buffer: dict[Buffer, list[Store]] = defaultdict(list)
    for store in row_stores:
        stores_by_buffer[store.buffer].append(store)
    for buffer, stores in stores_by_buffer.items():
        if len({store.index[0] for store in stores}) > 1:
            raise NotPipelinable(
                f"`{buffer.name}` is stored at two different ranges of rows in one loop.",
                stores[-1].location,
                "Give each store a top-level loop of its own.",
            )
        shape = buffer.type.static_shape
        head_count = (shape[1] if len(shape) > 1 else 1) // nest.outer.q_heads_per_kv_head
        stored_heads: set[int | None] = set()
        for store in stores:
            heads = evaluate_scalar(get_head_index(store), head_indices)
            stored_heads.update([None] if heads is None else heads.reshape(-1).tolist())
        if stored_heads != set(range(head_count)):
            raise NotPipelinable(
                f"Each tile must store exactly the {head_count} heads of `{buffer.name}`.",
                stores[-1].location,
                f"Store `{buffer.name}[tile, :, :]`, or loop over all its heads with `hl.grid`.",
            )


def get_carried_states(nest: AttentionLoopNest) -> list[Var]:
    """Return the inner loop's carried values, each `[outer tile]` or `[outer tile, n]`."""
    if nest.inner is None:
        return []
    for state in nest.inner.iter_args:
        tiles = [dim for dim in state.shape if isinstance(dim, Tile)]
        if tiles != [nest.outer.index] or len(state.shape) > 2:
            raise NotPipelinable(
                f"`{state.name}` is {state.type}, but what a tile loop carries must have one row "
                f"for each row of `{nest.outer.index.name}`.",
                nest.inner.location,
                f"Give it the shape `[{nest.outer.index.name}]` or `[{nest.outer.index.name}, n]`.",
            )
    return list(nest.inner.iter_args)


def get_state_width(state: Var) -> int:
    """Return `n` for a `state` of shape `[outer tile, n]`, and 1 for `[outer tile]`."""
    return next((dim for dim in state.shape if isinstance(dim, int)), 1)


def get_word_dtype(dtype: DType) -> DType:
    """Return the 32-bit dtype that holds every value of `dtype`."""
    return DType.FLOAT32 if dtype.is_float else DType.INT32

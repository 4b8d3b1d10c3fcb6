"""The head-major relayout: DMAs move `[rows, heads, dim]`, and a matmul needs `[rows, dim]`."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from helion_pallas.targets.support.tiles import Index, Tile

type Ref = Any

WORD_LANES = 128
STATIC = {"static": True}  # Marks a field of a pytree that is not a ref.
# A row stride that is a multiple of this has VMEM bank conflicts. Half of it has none.
CONFLICTING_STRIDE = 8


def get_word_type(dtype: Any) -> Any:
    """Return the 32-bit dtype that holds every value of `dtype`."""
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32


def get_packing(dtype: Any) -> int:
    """Return the number of `dtype` elements in a 32-bit word."""
    return 4 // jnp.dtype(dtype).itemsize


def get_packed_type(dtype: Any) -> Any:
    """Return the dtype of the 32-bit words into which rows of `dtype` are packed."""
    return dtype if get_packing(dtype) == 1 else jnp.uint32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeadMajorBuffer:
    """A `dtype[heads, rows, dim]` array in VMEM, indexed as `buffer[head, tile]`.

    `packed_ref` is `[heads, rows // packing, dim]`, with consecutive rows in one 32-bit word.
    Registers have the same layout, so loads and stores need no repacking.
    """

    packed_ref: Ref
    dtype: Any = dataclasses.field(metadata=STATIC)

    @staticmethod
    def allocate(heads: int, rows: int, dim: int, dtype: Any) -> HeadMajorBuffer:
        shape = heads, rows // get_packing(dtype), dim
        return HeadMajorBuffer(pltpu.VMEM(shape, get_packed_type(dtype)), dtype)

    def get_row_slice(self, tile: Tile) -> Any:
        """Return the slice of dimension 1 of `packed_ref` that holds `tile`."""
        packing = get_packing(self.dtype)
        start = tile.offset >> (packing.bit_length() - 1)
        if not isinstance(start, int):
            start = pl.multiple_of(start, 8)
        return pl.ds(start, tile.height // packing)

    def __getitem__(self, index: tuple[Any, Tile]) -> Array:
        head, tile = index
        return bitcast_rows(self.packed_ref[head, self.get_row_slice(tile), :], self.dtype)

    def __setitem__(self, index: tuple[Any, Tile], value: Array) -> None:
        head, tile = index
        packed = bitcast_rows(value, self.packed_ref.dtype)
        self.packed_ref[head, self.get_row_slice(tile), :] = packed

    def get_column(self, column: Index, tile: Tile) -> Array:
        """Return the `[tile rows]` elements at `column` of head 0, for per-token scalars."""
        rows = self[0, tile]
        if isinstance(column, int):
            return rows[:, column]
        is_selected = lax.broadcasted_iota(jnp.int32, rows.shape, 1) == column
        return jnp.where(is_selected, rows, 0).sum(1)

    def set_column(self, column: Index, tile: Tile, value: Array) -> None:
        rows = self[0, tile]
        is_selected = lax.broadcasted_iota(jnp.int32, rows.shape, 1) == column
        self[0, tile] = jnp.where(is_selected, value[:, None], rows)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TransposedBuffer:
    """A 32-bit `[heads, dim, rows]` array in VMEM. `buffer[head, tile]` is `[dim, tile rows]`."""

    packed_ref: Ref

    @staticmethod
    def allocate(heads: int, rows: int, dim: int, dtype: Any) -> TransposedBuffer:
        return TransposedBuffer(pltpu.VMEM((heads, dim, rows), dtype))

    def get_row_slice(self, tile: Tile) -> Any:
        """Return the slice of the last dimension of `packed_ref` that holds `tile`."""
        start = tile.offset
        if not isinstance(start, int):
            start = pl.multiple_of(start, WORD_LANES)
        return pl.ds(start, tile.height)

    def __getitem__(self, index: tuple[Any, Tile]) -> Array:
        head, tile = index
        return self.packed_ref[head, :, self.get_row_slice(tile)]

    def __setitem__(self, index: tuple[Any, Tile], value: Array) -> None:
        head, tile = index
        self.packed_ref[head, :, self.get_row_slice(tile)] = value

    def locate_column(self, column: Index, tile: Tile) -> tuple[tuple[Any, ...], Index]:
        """Return the index of the 8 aligned columns around `column`, and its sublane among them.

        Mosaic cannot load or store one sublane at a run-time index.
        """
        sublane = column & 7
        first_column = column - sublane
        if not isinstance(column, int):
            first_column = pl.multiple_of(first_column, 8)
        return (0, pl.ds(first_column, 8), self.get_row_slice(tile)), sublane

    def get_column(self, column: Index, tile: Tile) -> Array:
        index, sublane = self.locate_column(column, tile)
        return pltpu.roll(self.packed_ref[index], -sublane & 7, 0)[0]

    def set_column(self, column: Index, tile: Tile, value: Array) -> None:
        index, sublane = self.locate_column(column, tile)
        columns = self.packed_ref[index]
        is_selected = lax.broadcasted_iota(jnp.int32, columns.shape, 0) == sublane
        self.packed_ref[index] = jnp.where(is_selected, value[None, :], columns)


def bitcast_rows(x: Array, dtype: Any) -> Array:
    """Return the bits of `x` as `dtype`. A change of width packs or unpacks dimension -2."""
    return x if x.dtype == dtype else pltpu.bitcast(x, dtype)


def call_with_packed_ref(
    block: Ref, function: Callable[[Ref], None], is_written: bool, interpret: bool
) -> None:
    """Call `function` on `block`, `[rows, heads, 128]`, viewed as `[n, 128]` 32-bit words.

    The interpreter cannot bitcast or reshape a ref, so with `interpret` the view is a copy.
    """
    dtype, rows = get_packed_type(block.dtype), block.shape[0]
    stride = math.prod(block.shape[1:-1]) // get_packing(block.dtype)
    flat_shape = (rows * stride, WORD_LANES)
    if not interpret:
        packed_ref = block if block.dtype == dtype else block.bitcast(dtype)
        function(packed_ref.reshape(*flat_shape))
        return

    def call_with_copy(copy: Ref) -> None:
        if not is_written:
            copy[...] = bitcast_rows(block[...], dtype).reshape(flat_shape)
        function(copy)
        if is_written:
            block[...] = bitcast_rows(copy[...].reshape(rows, stride, WORD_LANES), block.dtype)

    pl.run_scoped(call_with_copy, pltpu.VMEM(flat_shape, dtype))


def unpack_heads(words: Array, packing: int) -> list[Array]:
    """Split `[rows, 128]` words of `packing` heads into each head's `[rows // packing, 128]`."""
    if packing == 1:
        return [words]
    bits = 32 // packing
    shifted = [words, *(words >> (i * bits) for i in range(1, packing))]
    return [pltpu.bitcast(x.astype(f"uint{bits}"), jnp.uint32) for x in shifted]


def pack_heads(heads: Sequence[Array]) -> Array:
    """Return the `[rows, 128]` words that `unpack_heads` splits into `heads`."""
    if len(heads) == 1:
        return heads[0]
    bits = 32 // len(heads)
    # Sign extension is one instruction, and the shift discards it from the last head.
    *lower, last = (pltpu.bitcast(x, jnp.dtype(f"int{bits}")).astype(jnp.int32) for x in heads)
    first, *others = [*(x & (2**bits - 1) for x in lower), last]
    shifted = [x << (i * bits) for i, x in enumerate(others, 1)]
    return pltpu.bitcast(functools.reduce(operator.or_, shifted, first), jnp.uint32)


def relayout_strided(
    block: Ref,
    buffer: HeadMajorBuffer,
    tile: Tile,
    column: int,
    merge: bool,
    interpret: bool,
    first_head: int = 0,
    scratch: Ref | None = None,
) -> None:
    """Copy `block` into `buffer` with strided loads or, if `merge`, back with strided stores.

    Args:
        block: `[tile rows, heads, 128]`. The heads may have two dimensions, and padding at the end.
        buffer: It holds `block` at `tile`, from head `first_head` and lane `128 * column`.
        scratch: `[tile rows * 8 or more, 128]` words, if a row of `block` is 8 words. The copy
            then makes two passes with strides of 2 and 4, since 8 has bank conflicts.
    """
    packing = get_packing(buffer.dtype)
    padded_heads = math.prod(block.shape[1:-1])
    word_count = min(buffer.packed_ref.shape[0], padded_heads) // packing
    rows, lanes = buffer.get_row_slice(tile), pl.ds(column * WORD_LANES, WORD_LANES)

    def copy_heads(packed_ref: Ref, stride: int, words: range) -> None:
        """Copy the `words` of each row of `block`, which start at rows 0, 1... of `packed_ref`."""

        def copy_word(i: Index, head: Index) -> Index:
            strided_rows = pl.ds(i, tile.height, stride)
            heads = [head, *(head + j for j in range(1, packing))]
            if merge:
                values = [buffer.packed_ref[h, rows, lanes] for h in heads]
                packed_ref[strided_rows] = pack_heads(values)
            else:
                values = unpack_heads(packed_ref[strided_rows], packing)
                for h, value in zip(heads, values, strict=True):
                    buffer.packed_ref[h, rows, lanes] = value
            return head + words.step * packing

        lax.fori_loop(0, len(words), copy_word, first_head + words.start * packing, unroll=True)

    def copy_block(packed_ref: Ref) -> None:
        if scratch is None:
            copy_heads(packed_ref, padded_heads // packing, range(word_count))
            return
        half_stride = CONFLICTING_STRIDE // 2
        half_size = tile.height * half_stride
        for parity in range(2):
            strided_rows = pl.ds(parity, half_size, 2)
            half = scratch.at[pl.ds(parity * half_size, half_size)]
            if not merge:
                half[...] = packed_ref[strided_rows]
            copy_heads(half, half_stride, range(parity, CONFLICTING_STRIDE, 2))
            if merge:
                packed_ref[strided_rows] = half[...]

    call_with_packed_ref(block, copy_block, merge, interpret)


def relayout_transposed(
    block: Ref, buffer: TransposedBuffer, tile: Tile, column: int, merge: bool, interpret: bool
) -> None:
    """Transpose `block`, 32-bit `[tile rows, 1, 128]`, into `buffer` or, if `merge`, back."""
    index = 0, pl.ds(column * WORD_LANES, WORD_LANES), buffer.get_row_slice(tile)

    def copy_block(packed_ref: Ref) -> None:
        if merge:
            packed_ref[...] = buffer.packed_ref[index].T
        else:
            buffer.packed_ref[index] = packed_ref[...].T

    call_with_packed_ref(block, copy_block, merge, interpret)


def relayout_with_swapaxes(block: Ref, buffer: HeadMajorBuffer, tile: Tile, merge: bool) -> None:
    """Copy `block`, `[tile rows, heads, dim]`, into `buffer` or, if `merge`, back.

    It uses `swapaxes`, which takes any shape but costs about three times `relayout_strided`.
    """
    if merge:
        block[...] = jnp.swapaxes(buffer[:, tile], 0, 1)
    else:
        buffer[:, tile] = jnp.swapaxes(block[...], 0, 1)

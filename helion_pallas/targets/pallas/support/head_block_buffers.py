"""Blocks of a `[..., tokens, heads, head_dim]` array, from which each access takes one head."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from helion_pallas.targets.pallas.support.block_buffers import BlockBuffer
from helion_pallas.targets.pallas.support.heads import WORD_LANES, Ref, get_packing
from helion_pallas.targets.pallas.support.registers import make_iota, pad_with_zeros
from helion_pallas.targets.pallas.support.vmem_access import Dims, NDSlice, build_slices
from helion_pallas.targets.support.tiles import Index


class HeadBlockBuffer(BlockBuffer):
    """A slot is `[lane group, ..., tokens, heads, 128]`, since a strided load needs 128 lanes.

    Every access is a matrix `[..., rows, head, columns]` with static columns. A bfloat16 head
    shares each 32-bit word with its neighbour, so a store reads the words and merges.
    """

    def list_dma_views(
        self, block: Ref, hbm_slices: Sequence[Any], vmem_slices: Sequence[Any]
    ) -> list[tuple[Ref, Ref]]:
        views = []
        for group in range(block.shape[0]):
            first = group * WORD_LANES
            size: Index = min(self.padded_shape[-1] - first, WORD_LANES)
            if first + size > self.shape[-1]:
                size = pl.multiple_of(jnp.int32(size), WORD_LANES)
            in_hbm = self.hbm.at[*hbm_slices[:-1], pl.ds(first, size)]
            views.append((in_hbm, block.at[group, *vmem_slices[:-1], pl.ds(0, size)]))
        return views

    def get_token_blocks(self, slices: NDSlice, checked: Sequence[int]) -> list[Ref]:
        """Return the `[rows, heads, 128]` ref of each lane group that overlaps `slices`."""
        chunks = [
            self.locate_chunk(a, axis_slice, a in checked)
            for a, axis_slice in enumerate(slices[:-2])
        ]
        index = *(x.offset for x in chunks[:-1]), pl.ds(chunks[-1].offset, chunks[-1].size)
        groups = range(
            slices[-1].start // WORD_LANES, pl.cdiv(slices[-1].start + slices[-1].size, WORD_LANES)
        )
        return [self.slots.values.at[self.slot, group, *index] for group in groups]

    def access_words(self, block: Ref, head: Index, new: Array | None = None) -> Any:
        """Return the `uint32[rows, 128]` words of `block` that hold `head`, or write `new`."""
        packing = get_packing(block.dtype)
        row_count, stride = block.shape[0], block.shape[1] // packing
        word = head >> (packing - 1)
        if self.is_interpreted:  # The interpreter cannot bitcast or reshape a ref.
            words = pltpu.bitcast(block[...], jnp.uint32)
            if new is None:
                return lax.dynamic_index_in_dim(words, word, 1, keepdims=False)
            block[...] = pltpu.bitcast(
                lax.dynamic_update_index_in_dim(words, new, word, 1), block.dtype
            )
            return None
        flat = block.bitcast(jnp.uint32).reshape(math.prod((row_count, stride)), WORD_LANES)
        if new is None:
            return flat[pl.ds(word, row_count, stride)]
        flat[pl.ds(word, row_count, stride)] = new
        return None

    def unpack_head(self, words: Array, head: Index) -> Array:
        """Return the 32-bit values of `head` in `words`."""
        if get_packing(self.hbm.dtype) == 2:
            words = (words >> jnp.uint32((head & 1) * 16)) << 16
        return pltpu.bitcast(words, self.word_type)

    def read_block(self, dims: Dims, indices: Sequence[Any], checked: Sequence[int]) -> Array:
        slices = build_slices(dims, indices)
        head, columns = slices[-2].start, slices[-1]
        blocks = self.get_token_blocks(slices, checked)
        x = jnp.concatenate([self.unpack_head(self.access_words(b, head), head) for b in blocks], 1)
        first = columns.start % WORD_LANES
        x = x[:, first : first + columns.size]
        for axis in checked:
            x = self.mask_outside_array(x, 0, axis, slices[axis])
        return x

    def store(
        self, dims: Dims, *indices: Any, checked: Sequence[int] = (), **operands: Any
    ) -> None:
        """Write the value to whole lane groups, where the optional mask is true."""
        slices = build_slices(dims, indices)
        rows, head = slices[-3], slices[-2].start
        blocks = self.get_token_blocks(slices, checked)
        shape = rows.size, slices[-1].size
        value = jnp.broadcast_to(operands["value"].astype(self.word_type), shape)
        is_written = operands.get("mask")
        if not (self.is_overwritten or (isinstance(rows.rows, int) and rows.rows == rows.size)):
            is_inside = make_iota(shape, 0) < rows.rows
            is_written = is_inside if is_written is None else is_written & is_inside
        if is_written is not None:
            value = jnp.where(is_written, value, self.read_block(dims, indices, ()))
        value = pad_with_zeros(value, 1, len(blocks) * WORD_LANES)
        for group, block in enumerate(blocks):
            words = pltpu.bitcast(
                value[:, group * WORD_LANES : (group + 1) * WORD_LANES], jnp.uint32
            )
            if get_packing(block.dtype) == 2:
                shift = jnp.uint32((head & 1) * 16)
                neighbor = self.access_words(block, head) & (jnp.uint32(0xFFFF0000) >> shift)
                words = neighbor | ((words >> 16) << shift)
            self.access_words(block, head, words)

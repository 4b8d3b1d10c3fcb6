"""DMAs of a matrix that both tiles index, such as a mask or a bias: one block for each step."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from helion_pallas.targets.pallas.support.heads import WORD_LANES, Ref, get_word_type
from helion_pallas.targets.pallas.support.row_operands import PIPELINE_SLOTS
from helion_pallas.targets.support.tiles import Index, Tile


def pad_to_blocks(matrix: Array, block_shape: tuple[int, int]) -> Array:
    """Return `matrix` in 32 bits, padded to whole blocks: its DMAs must be aligned."""
    padding = [(0, -size % block) for size, block in zip(matrix.shape, block_shape, strict=True)]
    return jnp.pad(matrix.astype(get_word_type(matrix.dtype)), padding)


class MatrixBlockBuffer(NamedTuple):
    """The VMEM of one matrix.

    Attributes:
        slots: `[pipeline slots, outer DMA block, inner DMA block]`.
        semaphores: One DMA semaphore for each pipeline slot.
        current_slot: `int32[1]` in SMEM, the slot of the last `wait_in`.
    """

    slots: Ref
    semaphores: Ref
    current_slot: Ref

    @staticmethod
    def allocate(block_shape: tuple[int, int], dtype: Any) -> MatrixBlockBuffer:
        return MatrixBlockBuffer(
            pltpu.VMEM((PIPELINE_SLOTS, *block_shape), dtype),
            pltpu.SemaphoreType.DMA((PIPELINE_SLOTS,)),
            pltpu.SMEM((1,), jnp.int32),
        )

    def copy_in(self, hbm_ref: Ref, row: Index, column: Index, slot: Index) -> None:
        """Start copying the block of `hbm_ref` that starts at `row` and `column` to `slot`."""
        _, height, width = self.slots.shape
        rows = pl.ds(pl.multiple_of(row, height), height)
        columns = pl.ds(pl.multiple_of(column, width), width)
        source, semaphore = hbm_ref.at[rows, columns], self.semaphores.at[slot]
        pltpu.make_async_copy(source, self.slots.at[slot], semaphore).start()

    def wait_in(self, slot: Index) -> None:
        vmem_ref = self.slots.at[slot]
        pltpu.make_async_copy(vmem_ref, vmem_ref, self.semaphores.at[slot]).wait()
        self.current_slot[0] = slot

    def load_tile(self, outer: Tile, inner: Tile) -> Array:
        """Return the `[outer.size, inner.size]` part of the current block."""
        row = pl.multiple_of(outer.offset, 8)
        column = lax.rem(inner.offset, self.slots.shape[2])
        column = pl.multiple_of(column, min(inner.size, WORD_LANES))
        return self.slots[self.current_slot[0], pl.ds(row, outer.size), pl.ds(column, inner.size)]

"""The sizes of a work-list kernel, and the VMEM that they take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from helion_pallas.chips import LANES, Chip
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.nest import AttentionLoopNest, get_trip_count
from helion_pallas.ir.nodes import Value, Var
from helion_pallas.ir.ops import DType
from helion_pallas.targets.pallas.memory import (
    MemoryAssignment,
    RowAccess,
    allows_strided_loads,
    get_operand_dtype,
    get_state_width,
    get_word_dtype,
)
from helion_pallas.targets.pallas.support.heads import (
    CONFLICTING_STRIDE,
    HeadMajorBuffer,
    TransposedBuffer,
    get_packing,
)
from helion_pallas.targets.pallas.support.matrix_blocks import MatrixBlockBuffer
from helion_pallas.targets.pallas.support.row_operands import RowBuffers
from helion_pallas.targets.pallas.tile_variants import TileVariants

# Register spills take VMEM too, and only Mosaic knows how much. The reserve for them is the larger
# of a fraction of VMEM and a multiple of the largest value.
_SPILL_VMEM_DIVISOR = 8
_SPILLED_VALUE_COUNT = 8


@dataclass(frozen=True)
class LoopSizes:
    """The block sizes of one tile loop. `support.steps.TileLoop` describes each field."""

    dma_block_size: int
    tile_sizes: tuple[int, ...]
    relayout_size: int


@dataclass(frozen=True)
class WorkListPlan:
    chip: Chip
    nest: AttentionLoopNest
    memory: MemoryAssignment
    outer: LoopSizes
    inner: LoopSizes
    variants: TileVariants
    transposed: bool
    """Whether `transpose_tiles` has been applied to `nest`."""
    cache_slots: int = 1
    """The number of inner DMA blocks that stay in VMEM."""

    @property
    def block_shape(self) -> tuple[int, int]:
        return self.outer.dma_block_size, self.inner.dma_block_size

    @property
    def state_class(self) -> type[HeadMajorBuffer | TransposedBuffer]:
        return TransposedBuffer if self.transposed else HeadMajorBuffer

    def get_buffer_options(self, access: RowAccess) -> dict[str, Any]:
        """Return the keyword arguments of `RowBuffers.allocate` for `access`."""
        is_outer = access.tile is self.nest.outer.index
        sizes = self.outer if is_outer else self.inner
        head_major_rows = sizes.dma_block_size
        if access.is_output:
            head_major_rows = sizes.tile_sizes[0]
        elif not is_outer:
            head_major_rows *= self.cache_slots
        dtype = get_operand_dtype(access.buffer)
        options: dict[str, Any] = {
            # A sequence can start at any row of a slot, so its last tile can pass the block's end.
            "slot_rows": sizes.dma_block_size + sizes.tile_sizes[-1],
            "head_major_rows": head_major_rows,
            "strided": allows_strided_loads(self.chip, access.row_shape, dtype),
        }
        if options["strided"]:
            max_relayout_rows = sizes.tile_sizes[0] if is_outer else sizes.relayout_size
            options |= self._avoid_bank_conflicts(access.row_shape[0], dtype, max_relayout_rows)
        if access.fill_value:
            options["fill_buffer_rows"] = sizes.relayout_size
        # Per-token scalars get the orientation of the scores: Mosaic transposes a vector slowly.
        is_along_lanes = self.transposed == is_outer
        is_aligned = is_outer or sizes.relayout_size % LANES == 0
        if len(access.buffer.shape) < 3 and is_along_lanes and is_aligned:
            options["transposed"] = True
        return options

    def _avoid_bank_conflicts(self, heads: int, dtype: DType, row_count: int) -> dict[str, int]:
        """Return the options that give the relayout of `row_count` rows conflict-free strides.

        Each memory tile of heads gets its own DMA. If even one tile has a conflicting stride, the
        relayout makes two passes.
        """
        packing = get_packing(dtype.value)
        options: dict[str, int] = {}
        if heads // packing % CONFLICTING_STRIDE:
            return options
        tile_heads = self.chip.get_tile_rows(heads, dtype.itemsize)
        if heads > tile_heads:
            options["head_groups"] = heads // tile_heads
        if tile_heads // packing == CONFLICTING_STRIDE:
            options["scratch_rows"] = row_count
        return options

    def get_state_dtype(self, state: Var) -> DType:
        """Return the dtype in which VMEM holds `state`."""
        if state.dtype is DType.BFLOAT16 and not self.transposed:
            return state.dtype
        return get_word_dtype(state.dtype)

    def get_state_shape(self, state: Var) -> tuple[int, int, int]:
        """Return the heads, rows and width of the buffer for `state`."""
        return get_trip_count(self.nest.heads), self.outer.dma_block_size, get_state_width(state)

    def count_bytes_by_name(self) -> dict[str, int]:
        """Return the VMEM of each array and carried value, and the reserve for register spills."""
        scratch: list[tuple[str, Any]] = []
        for access in self.memory.row_accesses.values():
            dtype, options = get_operand_dtype(access.buffer), self.get_buffer_options(access)
            buffers = RowBuffers.allocate(access.row_shape, dtype.value, **options)
            scratch.append((access.buffer.name, buffers))
        for state in self.memory.states:
            shape, dtype = self.get_state_shape(state), self.get_state_dtype(state)
            scratch.append((state.name, self.state_class.allocate(*shape, dtype.value)))
        for matrix in self.memory.matrices:
            scratch.append((matrix.name, MatrixBlockBuffer.allocate(self.block_shape, "int32")))
        tile_sizes = {self.nest.outer.index: self.outer.tile_sizes[0]}
        if self.nest.inner:
            tile_sizes[self.nest.inner.index] = self.inner.tile_sizes[0]
        spill_bytes = estimate_spill_bytes(self.nest, tile_sizes, self.chip)
        return count_vmem_bytes(scratch, self.chip) | {"register spills": spill_bytes}

    def count_free_bytes(self) -> int:
        return self.chip.info.vmem_capacity_bytes - sum(self.count_bytes_by_name().values())


def count_vmem_bytes(scratch: Sequence[tuple[str, Any]], chip: Chip) -> dict[str, int]:
    """Return the padded bytes for each name in `scratch`, whose values are pytrees of refs."""
    bytes_by_name = dict.fromkeys((name for name, _ in scratch), 0)
    for name, refs in scratch:
        for ref in jax.tree.leaves(refs):
            if len(ref.shape) > 1:  # The others are semaphores, or are in SMEM.
                itemsize = jax.numpy.dtype(ref.dtype).itemsize
                bytes_by_name[name] += chip.get_padded_bytes(ref.shape, itemsize)
    return bytes_by_name


def estimate_spill_bytes(nest: AttentionLoopNest, tile_sizes: Mapping[Any, Any], chip: Chip) -> int:
    """Return the VMEM to reserve for register spills. `tile_sizes` has the rows of each tile."""
    shapes = {value.shape for value in find_nodes(Value, nest.stores) if value.free}
    max_value_bytes = max(
        chip.get_padded_bytes([tile_sizes.get(dim, dim) for dim in shape], 4) for shape in shapes
    )
    min_bytes = chip.info.vmem_capacity_bytes // _SPILL_VMEM_DIVISOR
    return max(min_bytes, _SPILLED_VALUE_COUNT * max_value_bytes)

"""Plan a kernel with any loop nest: its schedule, and the layout of each array in HBM and VMEM."""

import functools
import math
from collections.abc import Sequence

from helion_pallas.analysis.loop_tree import LoopTree
from helion_pallas.chips import LANES, SUBLANES, Chip, round_up
from helion_pallas.config import Config
from helion_pallas.errors import CompileError
from helion_pallas.ir.affine import ONE, decompose_affine
from helion_pallas.ir.direct import IndexedAccess, Scatter, is_write
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.host import Launch, get_fill_value, is_constant_or_uninitialized
from helion_pallas.ir.nodes import Buffer, Const, Type, Value
from helion_pallas.ir.on_chip import Scratch, get_source
from helion_pallas.ir.ops import DType
from helion_pallas.pipelines import run_passes
from helion_pallas.schedule.block_maps import BlockMap
from helion_pallas.schedule.cost import count_scratch_bytes, is_computed
from helion_pallas.schedule.nest import Hardware
from helion_pallas.schedule.search import can_prefetch_gathers, is_table_read, schedule_nest
from helion_pallas.targets.pallas.cache_plan import plan_caches
from helion_pallas.targets.pallas.memory import get_word_dtype
from helion_pallas.transforms.lower_lookups import lower_lookups
from helion_pallas.transforms.lower_row_gathers import lower_row_gathers
from helion_pallas.transforms.simplify import simplify
from helion_pallas.transforms.sink_head_loops import sink_head_loops
from helion_pallas.transforms.transpose_operands import transpose_operands

# The passes before and after `lower_row_gathers`, which also changes host code.
_LOOP_PASSES = [sink_head_loops, simplify]
_ACCESS_PASSES = [lower_lookups, simplify]
# The search plans with this fraction of VMEM. The rest is for caches and register spills.
_PLANNED_VMEM_FRACTION = 0.8
_MAX_VALUE_ELEMENTS = 2**23
# Round figures, which only rank schedules. `perf/model/machines.py` has the calibrated ones.
_CLOCK_HERTZ = 1.75e9
_DMA_LATENCY_CYCLES = 1400
_MAX_CODE_CYCLES = 60_000


class ScheduledPlan:
    """The schedule of `launch` on `chip`.

    Attributes:
        launch: The launch after the target's passes, with its loops in the scheduled order.
        tables: The read-only buffers whose scalar accesses read a copy in SMEM.
        inputs: The other read-only buffers, and those tables that also have vector accesses.
        outputs: The buffers that the kernel writes.
        row_granularity: The number that divides every DMA's offset along dimension -2.
        caches: The cache of each buffer that has an access which no block map covers.
    """

    def __init__(self, launch: Launch, chip: Chip, config: Config) -> None:
        self.chip = chip
        self._get_matrix_bytes = functools.cache(self._compute_matrix_bytes)
        launch = transpose_operands(launch)
        launch = launch.replace(kernel=run_passes(launch.kernel, passes=_LOOP_PASSES))
        hardware = self._describe_hardware()
        with_gathers = lower_row_gathers(launch, self._get_row_group_size)
        tree = self._assign_memory_spaces(with_gathers)
        if can_prefetch_gathers(tree, hardware, self.tables):
            launch = with_gathers
        else:
            tree = self._assign_memory_spaces(launch)
        self.schedule, self.cost = schedule_nest(tree.kernel, hardware, self.tables, config)
        self.launch = launch.replace(kernel=self.schedule.tree.kernel)
        self._require_small_values()
        free_bytes = chip.info.vmem_capacity_bytes * 7 // 8 - round(
            self.cost.memory_use * hardware.memory_bytes
        )
        self.caches = plan_caches(
            self.schedule, self.launch, self.get_operand_type, chip, config, max(free_bytes, 0)
        )
        self._require_vmem()

    def _describe_hardware(self) -> Hardware:
        info = self.chip.info
        return Hardware(
            memory_bytes=int(info.vmem_capacity_bytes * _PLANNED_VMEM_FRACTION),
            bytes_per_cycle=info.mem_bw_bytes_per_second / _CLOCK_HERTZ,
            dma_latency_cycles=_DMA_LATENCY_CYCLES,
            matmul_size=info.mxu_column_size,
            matmul_row_cycles=2 * info.mxu_column_size**2 / info.bf16_ops_per_second * _CLOCK_HERTZ,
            max_code_cycles=_MAX_CODE_CYCLES,
            get_alignments=self._get_alignments,
            get_block_bytes=self._get_block_bytes,
            get_slot_bytes=self._get_slot_bytes,
        )

    def _assign_memory_spaces(self, launch: Launch) -> LoopTree:
        """Finish the passes on `launch`, and set the attributes that classify its buffers."""
        tree = LoopTree(run_passes(launch.kernel, passes=_ACCESS_PASSES))
        accesses = list(tree.axis_indices)
        self.outputs = list(dict.fromkeys(x.buffer for x in accesses if is_write(x)))
        self.tables = self._choose_tables(accesses)
        in_hbm = [get_source(x.buffer) for x in accesses if not is_table_read(x, self.tables)]
        self.inputs = [x for x in dict.fromkeys(in_hbm) if x not in self.outputs]
        itemsizes = [self.get_operand_type(buffer).dtype.itemsize for buffer in in_hbm]
        self.row_granularity = SUBLANES * 4 // min(itemsizes, default=4)
        self._head_accesses = {x for x in accesses if _is_head_access(tree, x)}
        self._in_bounds_accesses = {
            x for x in accesses if all(tree.is_in_bounds(x, a) for a in range(len(x.index)))
        }
        return tree

    def _get_row_group_size(self, buffer: Buffer) -> int:
        """Return the fewest rows of `buffer` that a DMA can move."""
        operand = self.get_operand_type(buffer)
        *_, row_count, width = operand.static_shape
        if (width, buffer.dtype.itemsize) == (LANES, 4):
            return 1
        return self.chip.get_tile_rows(row_count, operand.dtype.itemsize)

    def get_operand_type(self, buffer: Buffer) -> Type:
        """Return the type of `buffer` in HBM, which has at least two axes."""
        shape = (1, 1, *buffer.type.static_shape)[-max(len(buffer.shape), 2) :]
        # Mosaic has no float16, DMAs move no booleans, and one narrow row would be padded anyway.
        is_widened = buffer.dtype in (DType.BOOL, DType.FLOAT16) or shape[-2] == 1
        return Type(get_word_dtype(buffer.dtype) if is_widened else buffer.dtype, shape)

    def get_padded_shape(self, buffer: Buffer) -> tuple[int, ...]:
        """Return the shape of the operand for `buffer`, in whole memory tiles."""
        operand = self.get_operand_type(buffer)
        *leading, rows, columns = operand.static_shape
        tile_rows = self.chip.get_tile_rows(rows, operand.dtype.itemsize)
        return *leading, round_up(rows, tile_rows), round_up(columns, LANES)

    def starts_uninitialized(self, buffer: Buffer) -> bool:
        """Return whether the output `buffer` has no contents that the kernel must be given."""
        return is_constant_or_uninitialized(self.launch.get_operand(buffer))

    def get_fill(self, buffer: Buffer) -> Const | None:
        return get_fill_value(self.launch.get_operand(buffer))

    def has_head_layout(self, block_map: BlockMap) -> bool:
        """Return whether every access of `block_map` can be a strided load or store of one head."""
        rank = len(block_map.buffer.shape)
        if not self._head_accesses.issuperset(block_map.accesses):
            return False
        # A range of tokens that may start before its slot would need a shift.
        is_in_slot = rank - 3 in block_map.ranges or all(
            x in self._in_bounds_accesses for x in block_map.accesses
        )
        return is_in_slot and max(block_map.ranges, default=0) < rank - 2

    def get_slot_shape(self, block_map: BlockMap, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape in VMEM of a slot that holds `shape` of the buffer of `block_map`."""
        if not self.has_head_layout(block_map):
            return (1, 1, *shape)[-max(len(shape), 2) :]
        *_, head_count, head_dim = self.get_padded_shape(block_map.buffer)
        # A stride of a multiple of 8 words has bank conflicts.
        if block_map.buffer.dtype.itemsize == 2 and head_count % (2 * SUBLANES) == 0:
            head_count += SUBLANES
        return head_dim // LANES, *shape[:-2], head_count, LANES

    def _choose_tables(self, accesses: Sequence[IndexedAccess]) -> list[Buffer]:
        scalar_reads = (x.buffer for x in accesses if not _has_vector_index(x))
        candidates = [x for x in dict.fromkeys(scalar_reads) if x not in self.outputs]
        tables: list[Buffer] = []
        free_bytes = self.chip.smem_budget_bytes * 3 // 4
        for buffer in sorted(candidates, key=lambda x: math.prod(x.type.static_shape)):
            free_bytes -= 4 * math.prod(buffer.type.static_shape)
            if free_bytes >= 0:
                tables.append(buffer)
        return tables

    def _get_alignments(self, buffer: Buffer) -> tuple[int, ...]:
        rank = len(buffer.shape)
        return (*[1] * rank, self.row_granularity, LANES)[2:]

    def _get_block_bytes(self, buffer: Buffer, shape: Sequence[float]) -> float:
        *leading, rows, columns = (1, 1, *shape)
        return math.prod(leading) * self._get_matrix_bytes(
            buffer, math.ceil(rows), math.ceil(columns)
        )

    def _compute_matrix_bytes(self, buffer: Buffer, rows: int, columns: int) -> int:
        itemsize = self.get_operand_type(buffer).dtype.itemsize
        return self.chip.get_padded_bytes((rows, columns), itemsize)

    def _get_slot_bytes(self, block_map: BlockMap, shape: Sequence[int]) -> float:
        return self._get_block_bytes(block_map.buffer, self.get_slot_shape(block_map, shape))

    def _require_small_values(self) -> None:
        for value in filter(is_computed, find_nodes(Value, self.launch.kernel.effects)):
            shape = [self.schedule.get_size(dim) for dim in value.shape]
            if math.prod(shape) > _MAX_VALUE_ELEMENTS:
                raise CompileError(
                    f"This value has shape {shape}, and a TPU's VMEM holds at most "
                    f"{_MAX_VALUE_ELEMENTS:,} elements of one.",
                    value.location or self.launch.location,
                    "Loop over its longest axis with `hl.tile`, or lower `block_sizes`.",
                )

    def _require_vmem(self) -> None:
        capacity = self.chip.info.vmem_capacity_bytes
        sizes = [(x.buffer.name, x.get_vmem_bytes(self.chip)) for x in self.caches.values()]
        for block_map, slot_count, shape, _ in self.schedule.allocations:
            sizes.append(
                (block_map.buffer.name, slot_count * int(self._get_slot_bytes(block_map, shape)))
            )
        sizes += [
            (x.name, count_scratch_bytes(x, self.schedule.get_size))
            for x in find_nodes(Scratch, self.launch.kernel.effects)
        ]
        if sum(size for _, size in sizes) > capacity * 7 // 8:
            parts = ", ".join(f"{name} {size >> 20} MiB" for name, size in sizes)
            raise CompileError(
                f"This kernel's tiles do not fit the {capacity >> 20} MiB of VMEM that "
                f"{self.chip.name} has: {parts}.",
                self.launch.location,
                "Loop over the longest axis with `hl.tile`, or lower `block_sizes`.",
            )


def _has_vector_index(access: IndexedAccess) -> bool:
    return any(index.shape for index in access.index)


def _is_head_access(tree: LoopTree, access: IndexedAccess) -> bool:
    """Return whether `access` is `buffer[..., rows, head, columns]`, for static columns."""
    buffer, rank = access.buffer, len(access.index)
    if rank < 3 or len(access.dims) != 2 or buffer.shape[-2] == 1:
        return False
    axis_indices = tree.axis_indices[access]
    if [x.axis for x in axis_indices] != [*[None] * (rank - 3), 0, None, 1]:
        return False
    if any(x.start.shape for x in axis_indices) or not isinstance(access.dims[1], int):
        return False
    first_column = decompose_affine(axis_indices[-1].start)
    if first_column.keys() - {ONE} or not all(
        tree.is_in_bounds(access, a) for a in (rank - 2, rank - 1)
    ):
        return False
    if isinstance(access, Scatter):
        bounds = first_column.get(ONE, 0), first_column.get(ONE, 0) + access.dims[1]
        if access.atomic or any(x % LANES and x != buffer.shape[-1] for x in bounds):
            return False
    return buffer.dtype in (DType.BFLOAT16, DType.FLOAT32, DType.INT32)

"""The cost function that chooses tile sizes, loop orders and block maps.

It estimates cycles from shapes alone, so that a search can evaluate it thousands of times. The cost
model in `perf/` evaluates its choices independently, from the generated code and the real lengths.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from helion_pallas.analysis.loop_tree import LoopTree
from helion_pallas.chips import LANES, SUBLANES
from helion_pallas.ir.direct import DynamicSlice, Gather, IndexedAccess, Scatter
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nodes import (
    BoundaryMask,
    Cast,
    Dim,
    Dot,
    Elementwise,
    Loop,
    Node,
    Reduce,
    Shape,
    Tile,
    Value,
)
from helion_pallas.ir.on_chip import Scratch, ScratchStore, TakeAlongLanes
from helion_pallas.ir.ops import ELEMENTWISE, DType
from helion_pallas.schedule.allocation import LoopCounts, Transfers
from helion_pallas.schedule.block_maps import Mode
from helion_pallas.schedule.nest import Allocation, NestSchedule

# Cycles of scalar work for a loop iteration, a request of a block, a DMA and a cached access.
_ITERATION_CYCLES = 30
_REQUEST_CYCLES = 40
_DMA_CYCLES = 140
_CACHED_ACCESS_CYCLES = 300
# The cycles to mask and shift one register of a cached access.
_CACHED_REGISTER_CYCLES = 2
# The cycles for each index of a gather or a scatter whose array is in on-chip memory.
_SERIAL_ACCESS_CYCLES = 100
# An access is slow if it takes this many cycles, and this fraction of the kernel's time.
_SLOW_ACCESS_CYCLES, _SLOW_ACCESS_FRACTION = 200_000, 0.25
# The latency of a matmul or of a reduction, which only another head's work can hide.
_STAGE_CYCLES = 60
_MAX_STAGE_COUNT = 5
_CARRIED_REGISTER_CYCLES = 0.5
# The fraction of the shorter of the matmuls and the vector work that the other does not hide.
_UNOVERLAPPED = 0.3
# The time to load a row of weights into the matmul unit, as a fraction of multiplying one.
_WEIGHT_LOAD = 0.66
_FLOAT32_PASSES = 6
# Each copy of a loop's body costs compile time, so it must save at least this much.
_COPY_CYCLES = 1000
_MAX_UNROLL_FACTOR = 32
_MAX_UNROLLED_CYCLES = 8000
# The registers of the largest computed value, with and without a matmul in the kernel.
_MAX_REGISTERS = {True: 4096, False: 256}
# The values of the largest size that are assumed to be live at once.
_LIVE_VALUE_COUNT = 2
MIN_CACHE_LINES = 5
_REGISTER_BYTES = 4 * SUBLANES * LANES

type GetSize = Callable[[Dim], float]


class Cost(NamedTuple):
    """The estimated time of a schedule, and its use of each capacity, where 1 is the limit."""

    cycles: float
    memory_use: float
    code_use: float
    register_use: float
    slow_accesses: Sequence[IndexedAccess]
    """The accesses that loop over their indices, if they dominate a slow kernel."""

    @property
    def score(self) -> float:
        """The value that the search minimizes. It rises steeply beyond each capacity."""
        uses = self.memory_use, self.code_use, self.register_use
        penalty = math.prod(1 if use <= 1 else 4 * use**2 for use in uses)
        if self.memory_use > 1:  # The other limits only cost time.
            penalty *= 1e6
        return self.cycles * penalty * (1 + self.memory_use / 100)


class _Body:
    """The operations that each iteration of one loop runs, apart from those in inner loops."""

    def __init__(self) -> None:
        self.cycles_per_register: dict[Shape, float] = defaultdict(float)
        self.dots: list[Dot] = []
        self.stage_count = 0
        self.has_inner_loop = False


class CostFunction:
    """Estimates the time of schedules for the kernel of `tree`."""

    def __init__(self, tree: LoopTree, is_matmul_rounded: bool) -> None:
        """Analyze `tree`. If `is_matmul_rounded`, float32 operands are multiplied as bfloat16."""
        self._tree, self._is_matmul_rounded = tree, is_matmul_rounded
        self.lengths = {index: tree.estimate_length(loop) for index, loop in tree.loops.items()}
        self._bodies: dict[tuple[Loop, ...], _Body] = defaultdict(_Body)
        self._scratches = [node for node in tree.nodes if isinstance(node, Scratch)]
        self._computed_shapes: set[Shape] = set()
        for node in tree.nodes:
            self._add_node(node, self._bodies[tree.get_path(node)])
        self._gathered_dims = {x: _find_gathered_dims(tree, x) for x in tree.axis_indices}
        self._has_matmul = any(body.dots for body in self._bodies.values())

    def _add_node(self, node: Node, body: _Body) -> None:
        match node:
            case Loop():
                body.has_inner_loop = True
            case Dot():
                body.dots.append(node)
                body.stage_count += 1
            case Reduce(_, value):
                body.cycles_per_register[value.shape] += 0.25
                body.stage_count += 1
            case Scatter(value=value) | ScratchStore(value=value):
                body.cycles_per_register[value.shape] += 0.5
            case Elementwise(op) if ELEMENTWISE[op].kind == "float":
                body.cycles_per_register[node.shape] += 1
            case DynamicSlice() | TakeAlongLanes():
                body.cycles_per_register[node.shape] += 1
                body.stage_count += 1
            case Elementwise() | Cast() | BoundaryMask() | Gather():
                body.cycles_per_register[node.shape] += 0.25
        if isinstance(node, Scatter):
            self._computed_shapes.add(node.dims)
        elif isinstance(node, Value) and is_computed(node):
            self._computed_shapes.add(node.shape)

    def count_iterations(self, schedule: NestSchedule) -> dict[Node, LoopCounts]:
        """Return the mean work of each loop under the tilings of `schedule`, by its index."""
        counts: dict[Node, LoopCounts] = {}
        for index, loop in self._tree.loops.items():
            length = max(self.lengths[index][0], 1)
            if not isinstance(index, Tile):
                counts[index] = LoopCounts(length, length, length)
                continue
            size, tail_step, _, alignment, _ = schedule.tilings[index]
            if get_static_range(loop) is not None:
                padded_length: float = math.ceil(length / tail_step) * tail_step
                counts[index] = LoopCounts(length, math.ceil(length / size), padded_length)
                continue
            extended = length + (alignment.granularity / 2 if alignment else 0)
            padded_length = max(extended + tail_step / 2, tail_step)
            counts[index] = LoopCounts(length, max(extended / size + 0.5, 1), padded_length)
        return counts

    def choose_unroll_factors(self, schedule: NestSchedule) -> dict[Node, int]:
        """Unroll each innermost static grid loop, so that its iterations overlap."""
        levels = {x for allocation in schedule.allocations for x in allocation.block_map.levels}
        factors: dict[Node, int] = {}
        for path, body in self._bodies.items():
            if not path or body.has_inner_loop or isinstance(path[-1].index, Tile):
                continue
            loop, trip_count = path[-1], len(get_static_range(path[-1]) or ())
            if loop in levels or not body.stage_count:
                continue
            body_cycles = self._estimate_body_cycles(schedule, body, schedule.get_size)
            limit = min(_MAX_UNROLLED_CYCLES // max(body_cycles, 1), _MAX_UNROLL_FACTOR, trip_count)
            divisors = [n for n in range(2, int(limit) + 1) if trip_count % n == 0]
            if divisors:
                factors[loop.index] = divisors[-1]
        return factors

    def evaluate_schedule(
        self,
        schedule: NestSchedule,
        counts: Mapping[Node, LoopCounts],
        transfers: Sequence[Transfers],
    ) -> Cost:
        """Return the cost of `schedule`. `transfers` has an entry for each of its allocations."""

        def get_mean_length(dim: Dim) -> float:
            return counts[dim].length / counts[dim].trip_count if isinstance(dim, Tile) else dim

        hardware = schedule.hardware
        compute_cycles, code_cycles, copy_count = self._estimate_compute(schedule, counts)
        byte_count = sum(x.byte_count for x in transfers)
        # Each allocation waits for its own DMAs, and nothing overlaps those that are synchronous.
        latency_cycles = exposed_cycles = 0.0
        for allocation, transfer in zip(schedule.allocations, transfers, strict=True):
            compute_cycles += transfer.request_count * _REQUEST_CYCLES
            compute_cycles += transfer.dma_count * _DMA_CYCLES
            exposed_cycles += (transfer.dma_bytes + transfer.stall_bytes) / hardware.bytes_per_cycle
            total_latency = transfer.dma_count * hardware.dma_latency_cycles
            latency_cycles = max(latency_cycles, total_latency / allocation.slot_count)
            if self._rereads_blocks(allocation, transfer, schedule):
                exposed_cycles += total_latency + transfer.byte_count / hardware.bytes_per_cycle
        serial_cycles: dict[IndexedAccess, float] = {}
        for access, gathered_dims in self._gathered_dims.items():
            is_cached = access in schedule.cached_accesses
            if not (is_cached or gathered_dims):
                continue
            execution_count = _count_executions(self._tree.get_path(access), counts)
            sizes = map(get_mean_length, gathered_dims)
            step_cycles: float = _SERIAL_ACCESS_CYCLES
            if is_cached:
                # A cache prefetches along a contiguous axis, and hits for the rest of a line.
                step_cycles = _CACHED_ACCESS_CYCLES
                step_cycles += hardware.dma_latency_cycles / 2 if gathered_dims else 0
                register_count = _count_registers(access.dims, schedule.get_size)
                compute_cycles += execution_count * register_count * _CACHED_REGISTER_CYCLES
                element_count = execution_count * math.prod(map(get_mean_length, access.dims))
                byte_count += element_count * access.buffer.dtype.itemsize
            serial_cycles[access] = execution_count * math.prod(sizes) * step_cycles
        exposed_cycles += sum(serial_cycles.values())
        dma_cycles = max(byte_count / hardware.bytes_per_cycle, latency_cycles)
        cycles = (compute_cycles**6 + dma_cycles**6) ** (
            1 / 6
        )  # A smooth maximum, since compute and DMAs stall each other if their times are close.
        exposed_cycles += _estimate_queueing(schedule, transfers, cycles) * (
            compute_cycles / cycles
        )

        registers = max(
            (_count_registers(x, schedule.get_size) for x in self._computed_shapes), default=1
        )
        cycles += exposed_cycles + copy_count * _COPY_CYCLES
        slow_cycles = max(_SLOW_ACCESS_CYCLES, _SLOW_ACCESS_FRACTION * cycles)
        return Cost(
            cycles,
            self.count_memory_bytes(schedule, registers) / hardware.memory_bytes,
            code_cycles / hardware.max_code_cycles,
            registers / _MAX_REGISTERS[self._has_matmul],
            [x for x, n in serial_cycles.items() if n > slow_cycles and self._gathered_dims[x]],
        )

    def count_memory_bytes(self, schedule: NestSchedule, register_count: float = 0) -> float:
        """Return the on-chip bytes of `schedule`, if its largest value has `register_count`."""
        scratch_bytes = sum(count_scratch_bytes(x, schedule.get_size) for x in self._scratches)
        line_registers = sum(
            _count_registers(access.dims, schedule.get_size)
            for access in schedule.cached_accesses
            if not self._gathered_dims[access]
        )
        return (
            (_LIVE_VALUE_COUNT * register_count + MIN_CACHE_LINES * line_registers)
            * _REGISTER_BYTES
            + scratch_bytes
            + sum(
                x.slot_count * schedule.hardware.get_slot_bytes(x.block_map, x.shape)
                for x in schedule.allocations
            )
        )

    def _rereads_blocks(
        self, allocation: Allocation, transfers: Transfers, schedule: NestSchedule
    ) -> bool:
        """Return whether an accumulated block is written back and then read again."""
        buffer = allocation.block_map.buffer
        array_bytes = schedule.hardware.get_block_bytes(buffer, buffer.type.static_shape)
        return (
            allocation.block_map.mode is Mode.ACCUMULATE
            and transfers.byte_count > 1.2 * array_bytes
        )

    def _estimate_compute(
        self, schedule: NestSchedule, counts: Mapping[Node, LoopCounts]
    ) -> tuple[float, float, int]:
        """Return the cycles of all loop bodies, their code size, and their extra copies."""

        def get_mean_size(dim: Dim) -> float:
            if not isinstance(dim, Tile):
                return dim
            return counts[dim].padded_length / counts[dim].trip_count

        cycles = code_cycles = 0.0
        extra_copy_count = 0
        for path, body in self._bodies.items():
            unroll_factor = schedule.unroll_factors.get(path[-1].index, 1) if path else 1
            overhead = _ITERATION_CYCLES + min(body.stage_count, _MAX_STAGE_COUNT) * _STAGE_CYCLES
            body_cycles = self._estimate_body_cycles(schedule, body, get_mean_size)
            overhead_cycles = overhead / unroll_factor
            if path:  # Large loop-carried values are spilled between iterations.
                carried = (_count_registers(x.shape, get_mean_size) for x in path[-1].iter_args)
                overhead_cycles += sum(carried) * _CARRIED_REGISTER_CYCLES
                overhead_cycles *= 1 - self._estimate_inlined_fraction(schedule, path[-1])
            cycles += _count_executions(path, counts) * (body_cycles + overhead_cycles)

            tilings = [schedule.tilings[x.index] for x in path if isinstance(x.index, Tile)]
            size_counts = [tiling.size // tiling.tail_step for tiling in tilings]
            version_count = 2 ** sum(tiling.is_versioned for tiling in tilings)
            extra_copy_count += math.prod(size_counts) - 1
            unroll_factor *= version_count
            full_cycles = self._estimate_body_cycles(schedule, body, schedule.get_size)
            code_cycles += unroll_factor * full_cycles * math.prod((n + 1) / 2 for n in size_counts)
        return cycles, code_cycles, extra_copy_count

    def _estimate_inlined_fraction(self, schedule: NestSchedule, loop: Loop) -> float:
        """Return the fraction of the iterations of `loop` that run inlined in the enclosing one."""
        if not isinstance(loop.index, Tile) or not schedule.tilings[loop.index].is_versioned:
            return 0
        return min(schedule.get_size(loop.index) / (2 * max(self.lengths[loop.index][0], 1)), 0.9)

    def _estimate_body_cycles(
        self, schedule: NestSchedule, body: _Body, get_size: GetSize
    ) -> float:
        vector_cycles = sum(
            cycles * _count_registers(shape, get_size)
            for shape, cycles in body.cycles_per_register.items()
        )
        unit_size, matmul_rows = schedule.hardware.matmul_size, 0.0
        for dot in body.dots:
            *batch, rows, depth = map(get_size, dot.lhs.shape)
            columns = get_size(dot.shape[-1])
            is_exact = dot.lhs.dtype is DType.FLOAT32 and not self._is_matmul_rounded
            pass_count = math.prod(batch) * (_FLOAT32_PASSES if is_exact else 1)
            pass_count *= max(depth / unit_size, 1) * max(columns / unit_size, 1)
            weight_rows = _WEIGHT_LOAD * min(depth, unit_size) * min(columns, unit_size) / unit_size
            matmul_rows += pass_count * max(rows, weight_rows)
        matmul_cycles = matmul_rows * schedule.hardware.matmul_row_cycles
        return max(matmul_cycles, vector_cycles) + _UNOVERLAPPED * min(matmul_cycles, vector_cycles)


def is_computed(value: Value) -> bool:
    """Return whether `value` needs registers. A matmul streams its operands from memory instead."""
    is_widened = isinstance(value, Cast) and value.dtype is DType.FLOAT32
    return is_widened or isinstance(value, Elementwise | Dot | DynamicSlice)


def get_scratch_shape(scratch: Scratch) -> Shape:
    """Return the shape of an element of `scratch` in memory, where a tile's vector is a column."""
    shape = scratch.element.shape
    if len(shape) == 1 and isinstance(shape[0], Tile):
        return *shape, 1
    return (1, 1, *shape)[-max(len(shape), 2) :]


def count_scratch_bytes(scratch: Scratch, get_size: GetSize) -> int:
    register_count = math.ceil(_count_registers(get_scratch_shape(scratch), get_size))
    return scratch.count * register_count * _REGISTER_BYTES


def _estimate_queueing(
    schedule: NestSchedule, transfers: Sequence[Transfers], total_cycles: float
) -> float:
    """Return the cycles for which small, frequent DMAs wait in the queue behind large ones."""
    stall_cycles = 0.0
    for large in transfers:
        delays = [0.0]
        for allocation, small in zip(schedule.allocations, transfers, strict=True):
            if small.dma_count > large.dma_count > 1:
                lead_cycles = (allocation.slot_count - 1) * total_cycles / small.dma_count
                queue_cycles = (
                    large.dma_bytes + small.dma_bytes
                ) / schedule.hardware.bytes_per_cycle
                delays.append(queue_cycles - lead_cycles)
        stall_cycles += large.dma_count * max(delays)
    return stall_cycles


def _count_executions(path: Sequence[Loop], counts: Mapping[Node, LoopCounts]) -> float:
    return math.prod(counts[loop.index].trip_count for loop in path)


def _count_registers(shape: Shape, get_size: GetSize) -> float:
    *leading, rows, columns = (1, 1, *map(get_size, shape))
    return math.prod(leading) * max(rows / SUBLANES, 1) * max(columns / LANES, 1)


def _find_gathered_dims(tree: LoopTree, access: IndexedAccess) -> list[Dim]:
    """Return the dimensions of `access` along which an index is not a contiguous range."""
    starts = [x.start for x in tree.axis_indices[access] if x.start.shape]
    return [dim for axis, dim in enumerate(access.dims) if any(x.shape[axis] != 1 for x in starts)]

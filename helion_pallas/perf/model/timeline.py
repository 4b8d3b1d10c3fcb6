"""Simulate a function in time: its basic blocks, the DMAs that overlap them, and its waits."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import JaxprEqn

from helion_pallas.chips import DEFAULT_CHIP, get_chip, round_up
from helion_pallas.perf import tiling
from helion_pallas.perf.abstract_interpreter import (
    EquationCallback,
    TracedFunction,
    interpret_function,
    trace_function,
)
from helion_pallas.perf.counter import check_dma_sizes, get_matmul_sizes
from helion_pallas.perf.model.basic_blocks import BasicBlock, insert_basic_blocks
from helion_pallas.perf.model.kernel_cost import KernelCost
from helion_pallas.perf.model.machines import MACHINES, Machine
from helion_pallas.perf.model.xla_cost import get_overhead_seconds
from helion_pallas.perf.scalar_program import (
    DmaStart,
    DmaWait,
    Event,
    GridStep,
    Hook,
    Kernel,
    MemorySpace,
    XlaOverhead,
)


@dataclass(frozen=True)
class Estimate:
    """The modelled time of one call on a whole chip. No part of it is a measurement.

    Attributes:
        parts: Seconds by cause, which add up to `seconds`. With two cores, each is their mean.
        mxu_seconds: The busy time of the MXUs, including partial passes and weight loads.
        vector_operations: Operations on one register each, loads and stores included.
        kernels: Seconds by kernel name, launches included. The rest of `seconds` is XLA's.
    """

    chip: str
    seconds: float
    parts: dict[str, float]
    mxu_seconds: float
    vector_operations: int
    kernels: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"modelled time {self.seconds * 1e6:,.1f} us on {self.chip}"]
        for cause, seconds in sorted(self.parts.items(), key=lambda part: -part[1]):
            lines.append(f"  {seconds / self.seconds:4.0%}  {cause}")
        return "\n".join(lines)


def estimate(f: Callable[..., Any], *args: Any, chip: str = DEFAULT_CHIP) -> Estimate:
    """Return the modelled time of `f(*args)` on `chip`. It needs no TPU.

    Arguments and errors are those of `count`.
    """
    return simulate_function(trace_function(f, args, get_chip(chip)), MACHINES[chip])


def simulate_function(traced: TracedFunction, machine: Machine) -> Estimate:
    """Return the modelled time of `traced` with the constants of `machine`."""
    return Timeline(machine).simulate(traced)


@dataclass
class _CoreState:
    """The state of one TensorCore during one kernel. Times are in seconds from the launch.

    Its DMAs share one queue and complete in order, the last of them at `dma_queue_end`.
    """

    now: float = 0
    dma_queue_end: float = 0
    wait_seconds: float = 0
    step_starts: deque[float] = field(default_factory=lambda: deque([0.0], maxlen=16))
    pending_dmas: dict[Hashable, deque[list[float]]] = field(
        default_factory=lambda: defaultdict(deque)
    )
    """For each semaphore or output window: `[end time, bytes]` of each DMA not yet waited for."""

    def wait_until(self, time: float) -> None:
        if time > self.now:
            self.wait_seconds += time - self.now
            self.now = time


class Timeline:
    """The listener that advances the clock. Kernels and XLA's operations run in sequence."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.chip = machine, machine.chip
        self.parts: dict[str, float] = defaultdict(float)
        self.kernels: dict[str, float] = defaultdict(float)
        self.kernel_costs: dict[JaxprEqn, KernelCost] = {}
        self.running: KernelCost | None = None
        self.execution_counts: Counter[BasicBlock] = Counter()
        self.core = _CoreState()
        self.cores: dict[int, _CoreState] = {}
        self.dma_count = 0
        self.mxu_seconds = self.vector_operations = 0.0

    def simulate(
        self,
        traced: TracedFunction,
        on_equation: EquationCallback | None = None,
        extrapolate: Callable[[float], None] | None = None,
    ) -> Estimate:
        """Return the modelled time of `traced`. The callbacks are those of `interpret_function`."""
        interpret_function(traced, self, self._prepare_kernel, on_equation, extrapolate)
        return self.build_estimate()

    def _prepare_kernel(self, kernel: Kernel) -> Kernel:
        kernel = insert_basic_blocks(kernel, self.machine)
        self.kernel_costs[kernel.eqn] = KernelCost.from_kernel(kernel, self.machine)
        return kernel

    def _add_parts(self, seconds_by_cause: dict[str, float], weight: float = 1) -> None:
        for cause, seconds in seconds_by_cause.items():
            self.parts[cause] += weight * seconds

    def on_launch(self, kernel: Kernel) -> None:
        self.finish_kernel()
        self.running = self.kernel_costs[kernel.eqn]
        launch_seconds = self.running.get_launch_seconds()
        self._add_parts(launch_seconds)
        self.kernels[kernel.name] += sum(launch_seconds.values())
        self.core = _CoreState()
        self.cores = {0: self.core}

    def finish_kernel(self) -> None:
        """Wait for the current kernel's DMAs, and add its time to `parts` and `kernels`."""
        if self.running is None:
            return
        machine, cost, core_weight = self.machine, self.running, 1 / len(self.cores)
        for core in self.cores.values():
            core.wait_until(core.dma_queue_end)
        end_time = max(core.now for core in self.cores.values())
        self.kernels[cost.kernel.name] += end_time
        for core in self.cores.values():
            self.parts["waits for DMAs"] += core_weight * core.wait_seconds
            self.parts["one core idle"] += core_weight * (end_time - core.now)
        self._add_parts(cost.get_dma_issue_seconds(), core_weight * self.dma_count)
        for basic_block, execution_count in self.execution_counts.items():
            self._add_parts(
                cost.get_basic_block_seconds(basic_block), core_weight * execution_count
            )
            usage = basic_block.usage
            weighted_count = core_weight * execution_count / basic_block.unroll_factor
            self.mxu_seconds += weighted_count * usage.get_mxu_seconds(machine)
            self.vector_operations += (
                execution_count / basic_block.unroll_factor * usage.vector_operations
            )
        self.execution_counts.clear()
        self.running, self.cores, self.dma_count = None, {}, 0

    def build_estimate(self) -> Estimate:
        self.finish_kernel()
        parts = {cause: seconds for cause, seconds in self.parts.items() if seconds}
        operations = round(self.vector_operations)
        seconds, kernels = sum(parts.values()), dict(self.kernels)
        return Estimate(self.chip.name, seconds, parts, self.mxu_seconds, operations, kernels)

    def on_xla_access(self, array: Any, fraction: float, *, written: bool) -> None:
        byte_count = fraction * math.prod(array.shape) * array.dtype.itemsize
        self.parts["XLA outside kernels"] += byte_count / self.machine.xla_bytes_per_second
        if written:
            self.parts["XLA outside kernels"] += self.machine.xla_operation_seconds

    def on_xla_overhead(self, overhead: XlaOverhead) -> None:
        self._add_parts(get_overhead_seconds(overhead, self.machine))

    def on_xla_matmul(self, eqn: JaxprEqn) -> None:
        batch, rows, *weight_shape = get_matmul_sizes(eqn)
        mxu_size = self.chip.info.mxu_column_size
        tile_count = math.prod(round_up(size, mxu_size) // mxu_size for size in weight_shape)
        seconds = batch * rows * tile_count * self.machine.mxu_row_seconds / self.chip.cores
        self.parts["XLA outside kernels"] += seconds
        self.mxu_seconds += seconds

    def make_hook(self, kernel: Kernel, event: Event) -> Hook | None:
        match event:
            case BasicBlock():
                return Hook(self._make_basic_block_callback(kernel, event), is_additive=True)
            case GridStep():
                return Hook(self._on_grid_step, (event.core,))
            case DmaStart():
                return self._make_dma_start_hook(kernel, event)
            case DmaWait():
                return self._make_dma_wait_hook(event)
        return None

    def _make_basic_block_callback(
        self, kernel: Kernel, basic_block: BasicBlock
    ) -> Callable[[int], None]:
        seconds = sum(self.kernel_costs[kernel.eqn].get_basic_block_seconds(basic_block).values())
        execution_counts = self.execution_counts

        def advance_clock(repeat_count: int) -> None:
            self.core.now += repeat_count * seconds
            execution_counts[basic_block] += repeat_count

        return advance_clock

    def _on_grid_step(self, core: int) -> None:
        if self.chip.cores > 1:
            if core not in self.cores:
                self.cores[core] = _CoreState()
            self.core = self.cores[core]
        self.core.step_starts.append(self.core.now)

    def make_duration_function(self, dma: DmaStart) -> Callable[[tuple[int, ...]], float]:
        """Return a function from the sizes of `dma` to the seconds for which it occupies HBM."""
        hbm_view = dma.hbm_view
        count_padded_elements = tiling.make_padded_size_function(self.chip, hbm_view)
        seconds_per_element = (
            tiling.get_itemsize(hbm_view.dtype) / self.machine.dma_bytes_per_second
        )
        if hbm_view.buffer.space is not MemorySpace.HBM:
            seconds_per_element = 0.0
        elif dma.is_hbm_to_hbm:
            seconds_per_element *= 2
        return lambda sizes: count_padded_elements(sizes) * seconds_per_element

    def _make_dma_start_hook(self, kernel: Kernel, dma: DmaStart) -> Hook:
        hbm_view, get_duration = dma.hbm_view, self.make_duration_function(dma)
        itemsize, rank = tiling.get_itemsize(hbm_view.dtype), len(hbm_view.shape)
        latency = self.machine.dma_latency_seconds
        issue_seconds = sum(self.kernel_costs[kernel.eqn].get_dma_issue_seconds().values())

        def enqueue_dma(core: _CoreState, issue_time: float, sizes: tuple[int, ...]) -> float:
            """Queue a DMA of `sizes` on `core`, and return the time at which it completes."""
            self.dma_count += 1
            core.now += issue_seconds
            if not all(check_dma_sizes(sizes, kernel, dma)):
                return issue_time
            core.dma_queue_end = max(issue_time + latency, core.dma_queue_end) + get_duration(sizes)
            return core.dma_queue_end

        def on_start(*operands: int) -> None:
            core, sizes = self.core, operands[:rank]
            end = enqueue_dma(core, core.now, sizes)
            for semaphore, flat_index in zip(dma.semaphores, operands[rank:], strict=True):
                core.pending_dmas[semaphore.buffer, flat_index].append(
                    [end, math.prod(sizes) * itemsize]
                )

        def fetch_window(*sizes: int) -> None:
            """Wait for an input block, which Pallas prefetched `buffer_count - 1` steps earlier."""
            core = self.core
            issue_time = core.step_starts[-min(dma.buffer_count, len(core.step_starts))]
            core.wait_until(enqueue_dma(core, issue_time, sizes))

        def write_window(*sizes: int) -> None:
            core = self.core
            in_flight = core.pending_dmas[dma.source.buffer]
            in_flight.append([enqueue_dma(core, core.now, sizes)])
            if len(in_flight) >= dma.buffer_count:
                core.wait_until(in_flight.popleft()[0])

        if dma.semaphores:
            semaphore_indices = [semaphore.flat_index for semaphore in dma.semaphores]
            return Hook(on_start, (*hbm_view.sizes, *semaphore_indices))
        return Hook(fetch_window if dma.is_input else write_window, hbm_view.sizes)

    def _make_dma_wait_hook(self, event: DmaWait) -> Hook:
        itemsize = tiling.get_itemsize(event.view.dtype)

        def on_wait(flat_index: int, *sizes: int) -> None:
            core, remaining_bytes = self.core, float(math.prod(sizes) * itemsize)
            pending_dmas = core.pending_dmas[event.semaphore.buffer, flat_index]
            while pending_dmas and remaining_bytes > 0:
                end, dma_bytes = pending_dmas[0]
                core.wait_until(end)
                pending_dmas[0][1] -= remaining_bytes
                if dma_bytes <= remaining_bytes:
                    pending_dmas.popleft()
                remaining_bytes -= dma_bytes

        return Hook(on_wait, (event.semaphore.flat_index, *event.view.sizes))

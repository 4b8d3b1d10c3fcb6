"""A `Timeline` that also counts, records its tracks, and keeps the totals of each statement."""

import functools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import JaxprEqn

from helion_pallas.perf import tiling
from helion_pallas.perf.counter import CountingListener, Counts
from helion_pallas.perf.explanation.kernel_report import DmaKey, classify_dma
from helion_pallas.perf.explanation.source_map import format_source_line
from helion_pallas.perf.explanation.tracks import (
    LAUNCH,
    MXU_BOUND,
    MXU_BUSY,
    READ,
    SCALAR,
    VECTOR,
    WAITING,
    WRITE,
    XLA,
    Track,
)
from helion_pallas.perf.model.basic_blocks import BasicBlock
from helion_pallas.perf.model.machines import Machine
from helion_pallas.perf.model.timeline import Timeline
from helion_pallas.perf.scalar_program import DmaStart, Event, GridStep, Hook, Kernel, XlaOverhead
from helion_pallas.perf.work_budget import WorkLimitError

_RECORDING_WORK = 40  # For each span, in the units of `WorkBudget`.


@dataclass
class DmaTotals:
    """The executions of one DMA statement.

    Attributes:
        size_counts: The executions with each shape.
        hbm_seconds: The time for which they occupy HBM.
        latency_seconds: The time for which the core waits and HBM is idle before one of them.
    """

    key: DmaKey
    size_counts: Counter[tuple[int, ...]] = field(default_factory=Counter)
    hbm_seconds: float = 0
    latency_seconds: float = 0


@dataclass
class KernelTotals:
    """The totals of all launches of `kernel`. `parts` is its share of `Estimate.parts`."""

    kernel: Kernel
    launch_count: int = 0
    parts: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    execution_counts: Counter[BasicBlock] = field(default_factory=Counter)
    dmas: dict[DmaStart, DmaTotals] = field(default_factory=dict)


class RecordingTimeline(Timeline):
    """Records `kernel_totals`, `xla_parts`, the tracks and the counts of one simulation.

    The caller keeps `current_eqn` at the equation outside kernels that is being interpreted.
    """

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.current_eqn: JaxprEqn | None = None
        self.simulated_fraction = 1.0
        self.kernel_totals: dict[JaxprEqn, KernelTotals] = {}
        self.xla_parts: dict[JaxprEqn | None, dict[str, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        self._counter = CountingListener(self.chip)
        self._core_tracks = [Track(f"core {n}" if n else "core") for n in range(self.chip.cores)]
        self._mxu_tracks = [Track(f"MXU {n}" if n else "MXU") for n in range(self.chip.cores)]
        self._dma_tracks: dict[str, Track] = {}
        self._core_index = 0
        # For each core: the intervals in which HBM is idle, each with the DMA that ends it.
        self._idle_intervals: dict[int, deque[tuple[float, float, DmaTotals]]] = defaultdict(deque)
        self._kernel_start = 0.0
        self._counts_at_launch: dict[str, int] = {}

    def build_counts(self) -> Counts:
        return Counts(self.chip.name, **self._counter.totals)

    def get_hbm_seconds(self) -> float:
        """Return the time for which DMAs and XLA's operations occupy HBM."""
        dmas = (x for totals in self.kernel_totals.values() for x in totals.dmas.values())
        xla_seconds = sum(sum(parts.values()) for parts in self.xla_parts.values())
        return xla_seconds + sum(x.hbm_seconds for x in dmas)

    def build_tracks(self) -> list[Track]:
        """Return the tracks of each active core and its MXU, and then those of the DMAs."""
        tracks = [x for pair in zip(self._core_tracks, self._mxu_tracks, strict=True) for x in pair]
        tracks += [self._dma_tracks[name] for name in sorted(self._dma_tracks)]
        for track in tracks:
            track.close_window()
        return [track for track in tracks if track.spans or track is self._mxu_tracks[0]]

    def on_launch(self, kernel: Kernel) -> None:
        self._counter.on_launch(kernel)
        self._counts_at_launch = dict(self._counter.totals)
        totals = self._get_kernel_totals(kernel)
        totals.launch_count += 1
        self._record_outside_kernel(LAUNCH, totals.parts, lambda: Timeline.on_launch(self, kernel))

    def on_xla_access(self, array: Any, fraction: float, *, written: bool) -> None:
        self._counter.on_xla_access(array, fraction, written=written)
        self._record_xla(lambda: Timeline.on_xla_access(self, array, fraction, written=written))

    def on_xla_matmul(self, eqn: JaxprEqn) -> None:
        self._counter.on_xla_matmul(eqn)
        self.finish_kernel()
        start, mxu_seconds = sum(self.parts.values()), self.mxu_seconds
        self._record_xla(lambda: Timeline.on_xla_matmul(self, eqn))
        self._mxu_tracks[0].add_span(MXU_BUSY, start, start + self.mxu_seconds - mxu_seconds)

    def on_xla_overhead(self, overhead: XlaOverhead) -> None:
        self._counter.on_xla_overhead(overhead)
        self._record_xla(lambda: Timeline.on_xla_overhead(self, overhead))

    def extrapolate_kernel(self, simulated_fraction: float) -> None:
        """Scale the totals of the running kernel, of which only `simulated_fraction` has run.

        The tracks get no spans for the rest of it.
        """
        assert self.running
        totals, scale = self._get_kernel_totals(self.running.kernel), 1 / simulated_fraction
        if totals.launch_count > 1:  # The totals of its earlier launches must not be scaled.
            raise WorkLimitError
        self.simulated_fraction = simulated_fraction
        for core in self.cores.values():
            core.now *= scale
            core.wait_seconds *= scale
        self.dma_count = round(scale * self.dma_count)
        for name, initial in self._counts_at_launch.items():
            self._counter.totals[name] = initial + round(
                scale * (self._counter.totals[name] - initial)
            )
        _scale_counts(self.execution_counts, scale)
        for dma_totals in totals.dmas.values():
            _scale_counts(dma_totals.size_counts, scale)
            dma_totals.hbm_seconds *= scale
            dma_totals.latency_seconds *= scale

    def finish_kernel(self) -> None:
        if self.running is None:
            return
        for core_index, core in self.cores.items():
            self._core_index = core_index
            self._record_wait(core.now, core.dma_queue_end)
        self._core_index = 0
        self._idle_intervals.clear()
        totals = self._get_kernel_totals(self.running.kernel)
        totals.execution_counts.update(self.execution_counts)
        self._add_new_parts(totals.parts, super().finish_kernel)

    def make_hook(self, kernel: Kernel, event: Event) -> Hook | None:
        hook, counting_hook = (
            super().make_hook(kernel, event),
            self._counter.make_hook(kernel, event),
        )
        if hook is None:
            return counting_hook
        if isinstance(event, GridStep):
            return self._wrap_grid_step_hook(hook)
        if isinstance(event, BasicBlock):
            return self._wrap_basic_block_hook(hook, event)
        if isinstance(event, DmaStart):
            assert counting_hook
            return self._wrap_dma_start_hook(hook, counting_hook, kernel, event)
        return self._wrap_dma_wait_hook(hook)

    def _get_kernel_totals(self, kernel: Kernel) -> KernelTotals:
        return self.kernel_totals.setdefault(kernel.eqn, KernelTotals(kernel))

    def _wrap_grid_step_hook(self, hook: Hook) -> Hook:
        def switch_core(core_index: int) -> None:
            hook.callback(core_index)
            self._core_index = core_index if self.chip.cores > 1 else 0

        return hook._replace(callback=switch_core)

    def _wrap_basic_block_hook(self, hook: Hook, basic_block: BasicBlock) -> Hook:
        usage, advance_clock = basic_block.usage, hook.callback
        mxu_seconds = usage.get_mxu_seconds(self.machine)
        kind = VECTOR if usage.vector_operations else SCALAR
        if mxu_seconds and mxu_seconds >= usage.get_vector_seconds(self.machine):
            kind = MXU_BOUND

        def record_basic_block(repeat_count: int) -> None:
            start = self._kernel_start + self.core.now
            advance_clock(repeat_count)
            end = self._kernel_start + self.core.now
            self._core_tracks[self._core_index].add_span(kind, start, end)
            if mxu_seconds:
                mxu_end = start + repeat_count * mxu_seconds / basic_block.unroll_factor
                self._mxu_tracks[self._core_index].add_span(MXU_BUSY, start, mxu_end)

        return hook._replace(callback=record_basic_block, extra_work=_RECORDING_WORK)

    def _wrap_dma_start_hook(
        self, hook: Hook, counting_hook: Hook, kernel: Kernel, dma: DmaStart
    ) -> Hook:
        key = classify_dma(kernel, dma)
        totals = self._get_kernel_totals(kernel).dmas[dma] = DmaTotals(key)
        is_read = key.way in ("read", "SMEM")
        name = f"{'read' if is_read else 'write'} {'tables' if key.way == 'SMEM' else key.array}"
        track = self._dma_tracks.setdefault(name, Track(name, is_dma=True))
        rank, operand_count = len(dma.hbm_view.shape), len(hook.operands)
        source_lines = "\n".join(map(format_source_line, key.lines))
        get_duration = self.make_duration_function(dma)

        @functools.lru_cache(1024)
        def describe_dma(sizes: tuple[int, ...]) -> tuple[float, dict[str, Any]]:
            return get_duration(sizes), {
                "array": key.array,
                "kernel": kernel.name,
                "source": source_lines,
                "shape": str(list(sizes)),
                "bytes": math.prod(sizes) * tiling.get_itemsize(dma.hbm_view.dtype),
            }

        def record_dma(*operands: int) -> None:
            core, offset, sizes = self.core, self._kernel_start, operands[:rank]
            issue_start, wait_seconds, idle_start = core.now, core.wait_seconds, core.dma_queue_end
            hook.callback(*operands[:operand_count])
            counting_hook.callback(1, *operands[operand_count:])
            duration, details = describe_dma(sizes)
            totals.size_counts[sizes] += 1
            totals.hbm_seconds += duration
            start = core.dma_queue_end - duration
            track.add_span(
                READ if is_read else WRITE, offset + start, offset + start + duration, details
            )
            if start > idle_start:
                self._idle_intervals[self._core_index].append((idle_start, start, totals))
            issue_end = core.now - (core.wait_seconds - wait_seconds)
            self._core_tracks[self._core_index].add_span(
                SCALAR, offset + issue_start, offset + issue_end
            )
            self._record_wait(issue_end, core.now)

        operands = (*hook.operands, *counting_hook.operands)
        return Hook(record_dma, operands, extra_work=5 * _RECORDING_WORK)

    def _wrap_dma_wait_hook(self, hook: Hook) -> Hook:
        def record_wait(*operands: int) -> None:
            start = self.core.now
            hook.callback(*operands)
            self._record_wait(start, self.core.now)

        return hook._replace(callback=record_wait, extra_work=2 * _RECORDING_WORK)

    def _record_wait(self, start: float, end: float) -> None:
        """Record that the core waits from `start` to `end`, in seconds from the launch."""
        idle_intervals = self._idle_intervals[self._core_index]
        while idle_intervals and idle_intervals[0][1] <= start:
            idle_intervals.popleft()
        if end <= start:
            return
        for idle_start, idle_end, totals in idle_intervals:
            totals.latency_seconds += max(min(end, idle_end) - max(start, idle_start), 0)
        offset = self._kernel_start
        self._core_tracks[self._core_index].add_span(WAITING, offset + start, offset + end)

    def _record_xla(self, advance_clock: Callable[[], None]) -> None:
        self._record_outside_kernel(XLA, self.xla_parts[self.current_eqn], advance_clock)

    def _record_outside_kernel(
        self, kind: str, parts: dict[str, float], advance_clock: Callable[[], None]
    ) -> None:
        self.finish_kernel()
        start = sum(self.parts.values())
        self._add_new_parts(parts, advance_clock)
        self._kernel_start = sum(self.parts.values())
        self._core_tracks[0].add_span(kind, start, self._kernel_start)

    def _add_new_parts(self, parts: dict[str, float], advance_clock: Callable[[], None]) -> None:
        """Call `advance_clock`, and add to `parts` what it adds to the parts of the estimate."""
        previous_parts = dict(self.parts)
        advance_clock()
        for cause, seconds in self.parts.items():
            parts[cause] += seconds - previous_parts.get(cause, 0)


def _scale_counts(counts: Counter[Any], scale: float) -> None:
    for key, count in counts.items():
        counts[key] = round(scale * count)

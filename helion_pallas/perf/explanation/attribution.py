"""Divide a call's modelled time among its source lines and their causes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from helion_pallas.errors import Location
from helion_pallas.perf.explanation.kernel_report import get_array_name, get_debug_info
from helion_pallas.perf.explanation.recording import KernelTotals, RecordingTimeline
from helion_pallas.perf.explanation.source_map import CodeKind, Origin, SourceMap
from helion_pallas.perf.model.basic_blocks import BasicBlock, StatementUsage
from helion_pallas.perf.model.kernel_cost import KernelCost
from helion_pallas.perf.scalar_program import DmaStart, Kernel, Statement, VectorOp

# The causes that are keys of `Estimate.parts`.
MATMULS, VECTOR_WORK, BANK_CONFLICTS = "matmuls", "vector work", "bank conflicts"
PIPELINE_LATENCY, SCALAR_WORK = "pipeline latency", "scalar work and branches"
DMA_WAITS, BOUNDS_CHECKS = "waits for DMAs", "DMA bounds checks"
# The more specific causes into which those are divided.
SERIAL_ACCESSES, CACHE_ACCESSES = "serial gathers or scatters", "cache accesses"
TILE_COPIES = "copies in VMEM"
HBM_TRAFFIC, DMA_LATENCY, DMA_ISSUE = "HBM traffic", "DMA latency", "DMA issue"

_ACCESS_CAUSES = {CodeKind.GATHER_LOOP: SERIAL_ACCESSES, CodeKind.CACHE_ACCESS: CACHE_ACCESSES}


class Cost(NamedTuple):
    """The `seconds` that `statement` takes for one `cause`, in `execution_count` executions.

    `kernel` is None for XLA's time, and `statement` is None for that and for a launch.
    """

    location: Location | None
    cause: str
    seconds: float
    kernel: Kernel | None = None
    statement: Statement | None = None
    execution_count: float = 0
    basic_block: BasicBlock | None = None


def attribute_time(recording: RecordingTimeline) -> list[Cost]:
    """Return costs whose seconds add up to the modelled time of `recording`."""
    source_map, costs = SourceMap(), list[Cost]()
    for eqn, parts in recording.xla_parts.items():
        location = source_map.get_origin((eqn,)).location if eqn else None
        costs += [Cost(location, part, seconds) for part, seconds in parts.items()]
    for eqn, totals in recording.kernel_totals.items():
        costs += _KernelAttribution(totals, recording.kernel_costs[eqn], source_map).list_costs()
    return costs


class _KernelAttribution:
    """Divides each part of one kernel's time among the statements that contribute to it."""

    def __init__(
        self, totals: KernelTotals, kernel_cost: KernelCost, source_map: SourceMap
    ) -> None:
        self._totals, self._kernel, self._kernel_cost = totals, totals.kernel, kernel_cost
        self._source_map = source_map
        debug_info = get_debug_info(self._kernel)
        self._location = (
            debug_info.schedule.location or source_map.get_origin((self._kernel.eqn,))[0]
        )
        self._array_lines = {x.array: x.stores or x.loads for x in debug_info.uses if x}

    def list_costs(self) -> Iterator[Cost]:
        costs_by_part: dict[str, list[Cost]] = defaultdict(list)
        for part, cost in (*self._list_compute_costs(), *self._list_dma_costs()):
            costs_by_part[part].append(cost)
        launch_seconds = self._kernel_cost.get_launch_seconds()
        for part, seconds in self._totals.parts.items():
            costs = costs_by_part[part]
            unattributed = self._totals.launch_count * launch_seconds.get(part, 0)
            if not (total := sum(cost.seconds for cost in costs)):
                unattributed = seconds
            yield Cost(self._location, part, unattributed, self._kernel)
            # The scale is 1 with one core. With two, a part is the mean of their times.
            scale = (seconds - unattributed) / total if total else 0
            yield from (cost._replace(seconds=scale * cost.seconds) for cost in costs)

    def _get_origin(self, statement: Statement) -> Origin:
        origin = self._source_map.get_origin((*self._kernel.origins[statement], self._kernel.eqn))
        return origin._replace(location=origin.location or self._location)

    def _list_compute_costs(self) -> Iterator[tuple[str, Cost]]:
        for basic_block, count in self._totals.execution_counts.items():
            origins = list(self._list_origins(basic_block.statements))
            for part, seconds in self._kernel_cost.get_basic_block_seconds(basic_block).items():
                weights = _get_statement_weights(basic_block, part) if seconds else []
                scale = count * seconds / (sum(weights) or 1)
                for item, (location, cause), weight in zip(
                    basic_block.statements, origins, weights, strict=False
                ):
                    # A load is kept for the diagnosis, even if it takes no time.
                    if not weight and not item.usage.loads:
                        continue
                    is_refined = cause and part in (VECTOR_WORK, PIPELINE_LATENCY, SCALAR_WORK)
                    execution_count = count * item.repeat_count / basic_block.unroll_factor
                    details = self._kernel, item.statement, execution_count, basic_block
                    yield (
                        part,
                        Cost(location, cause if is_refined else part, scale * weight, *details),
                    )

    def _list_origins(
        self, statements: Sequence[StatementUsage]
    ) -> Iterator[tuple[Location | None, str]]:
        """Yield the line of each of `statements`, and the cause that its kind implies, if any."""
        array_lines: Sequence[Location] = ()
        for statement, *_ in statements:
            location, kind = self._get_origin(statement)
            if kind is not CodeKind.SCHEDULE or not isinstance(statement, VectorOp):
                yield location, _ACCESS_CAUSES.get(kind, "")
                continue
            # A vector operation of the schedule is attributed to the array that was accessed last.
            if statement.view:
                name = get_array_name(statement.view.buffer)
                array_lines = self._array_lines.get(name) or array_lines
            yield (array_lines[0], TILE_COPIES) if array_lines else (location, "")

    def _list_dma_costs(self) -> Iterator[tuple[str, Cost]]:
        """Yield the costs of issuing DMAs and of waiting for them.

        DMAs share one queue, so a wait while HBM is busy is divided by their use of HBM.
        """
        dmas = self._totals.dmas
        latency_seconds = sum(x.latency_seconds for x in dmas.values())
        transfer_seconds = max(self._totals.parts[DMA_WAITS] - latency_seconds, 0)
        hbm_seconds = sum(x.hbm_seconds for x in dmas.values()) or 1
        for dma, totals in dmas.items():
            count = totals.size_counts.total()
            cost = Cost(self._locate_dma(dma), DMA_ISSUE, 0, self._kernel, dma, count)
            for part, seconds in self._kernel_cost.get_dma_issue_seconds().items():
                cause = DMA_ISSUE if part in (SCALAR_WORK, BOUNDS_CHECKS) else part
                yield part, cost._replace(cause=cause, seconds=count * seconds)
            yield DMA_WAITS, cost._replace(cause=DMA_LATENCY, seconds=totals.latency_seconds)
            traffic_seconds = transfer_seconds * totals.hbm_seconds / hbm_seconds
            yield DMA_WAITS, cost._replace(cause=HBM_TRAFFIC, seconds=traffic_seconds)

    def _locate_dma(self, dma: DmaStart) -> Location | None:
        location, lines = self._get_origin(dma).location, self._totals.dmas[dma].key.lines
        return lines[0] if lines and location not in lines else location


def _get_statement_weights(basic_block: BasicBlock, part: str) -> list[float]:
    """Return how much each statement of `basic_block` uses the unit that causes `part`."""
    unit = get_busiest_vector_unit(basic_block)
    weights = []
    for _, usage, repeat_count in basic_block.statements:
        if part == MATMULS:
            weight = usage.mxu_rows
        elif part == VECTOR_WORK:
            weight = usage.get_vector_cycles()[unit]
        elif part == BANK_CONFLICTS:
            weight = usage.blocked_load_slots + usage.blocked_store_slots
        elif part == PIPELINE_LATENCY:
            weight = float(bool(usage.mxu_rows or usage.cross_lane))
        else:
            weight = usage.scalar if part == SCALAR_WORK else 1
        weights.append(repeat_count * weight)
    return weights if any(weights) else [1.0] * len(weights)


def get_busiest_vector_unit(basic_block: BasicBlock) -> str:
    cycles = basic_block.usage.get_vector_cycles()
    return max(cycles, key=cycles.__getitem__)

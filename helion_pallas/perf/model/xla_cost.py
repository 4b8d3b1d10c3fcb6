"""The time of XLA's index arithmetic and layout copies."""

import math

from helion_pallas.chips import LANES, SUBLANES
from helion_pallas.perf.model.machines import Machine
from helion_pallas.perf.model.resource_usage import ALU_SLOTS
from helion_pallas.perf.scalar_program import OverheadKind, XlaOverhead, is_integer


def get_overhead_seconds(overhead: XlaOverhead, machine: Machine) -> dict[str, float]:
    """Return the time of `overhead`, under its key in `Estimate.parts`."""
    traffic_seconds = machine.xla_operation_seconds + overhead.amount / machine.xla_bytes_per_second
    register_count = math.ceil(overhead.amount / (SUBLANES * LANES))
    match overhead.kind:
        case OverheadKind.TRANSPOSING_COPY | OverheadKind.RETILING_COPY:
            return {"XLA layout copies": traffic_seconds}
        case OverheadKind.INDEX_TRAFFIC:
            return {"XLA index arithmetic": traffic_seconds}
        case OverheadKind.INDEX_ELEMENTWISE:
            cycles = register_count / ALU_SLOTS
        case OverheadKind.GATHER:
            cycles = overhead.amount * machine.gather_cycles
        case OverheadKind.SCATTER:
            cycles = overhead.amount * machine.scatter_cycles
        case OverheadKind.SORT:
            cycles = register_count * machine.sort_cycles
        case OverheadKind.SCAN:
            cycles = register_count * machine.scan_cycles
    cause = "XLA index arithmetic" if is_integer(overhead.array.dtype) else "XLA outside kernels"
    return {cause: cycles / machine.clock_hertz}

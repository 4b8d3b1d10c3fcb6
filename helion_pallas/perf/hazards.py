"""Find constructs that are legal on a TPU, but slow. The cost model includes each of them."""

from helion_pallas.chips import Chip
from helion_pallas.perf import tiling
from helion_pallas.perf.counter import format_size
from helion_pallas.perf.model import MACHINES
from helion_pallas.perf.model.basic_blocks import insert_basic_blocks
from helion_pallas.perf.model.kernel_cost import (
    INSTRUCTION_MEMORY_BYTES,
    KernelCost,
)
from helion_pallas.perf.model.xla_cost import get_overhead_seconds
from helion_pallas.perf.scalar_program import (
    DmaStart,
    Event,
    Kernel,
    OverheadKind,
    VectorOp,
    XlaOverhead,
)

# An XLA operation is reported if it takes longer than this, which is about three launches.
_XLA_HAZARD_SECONDS = 10e-6


def find_kernel_hazards(kernel: Kernel, chip: Chip) -> dict[str, str]:
    """Return a description of each hazard of `kernel` as a whole, by the hazard's name."""
    machine = MACHINES[chip.name]
    cost = KernelCost.from_kernel(insert_basic_blocks(kernel, machine), machine)
    hazards = {}
    if cost.exceeds_smem_budget:
        hazards["SMEM budget"] = (
            f"buffers take {kernel.smem_bytes:,} bytes of SMEM; above {chip.smem_budget_bytes:,},"
            " scalar register spills go to HBM"
        )
    if cost.exceeds_instruction_memory:
        hazards["code size"] = (
            f"its code takes about {format_size(cost.code_bytes)}, more than the"
            f" {format_size(INSTRUCTION_MEMORY_BYTES)} of instruction memory"
        )
    return hazards


def find_event_hazards(kernel: Kernel, event: Event) -> dict[str, str]:
    """Return a description of each hazard of one statement of `kernel`, by the hazard's name."""
    hazards = {}
    match event:
        case VectorOp(view=view) if view and (ways := tiling.count_bank_conflict_ways(view)) > 1:
            hazards["bank conflict"] = (
                f"a stride of {view.extents[-2].step} rows in {view.buffer.label} has {ways}-way"
                " VMEM bank conflicts; pad the stride so that it is not a multiple of 8"
            )
        case DmaStart(semaphores=(_, *_)):
            if kernel.has_bounds_checks:
                hazards["bounds checks"] = (
                    "its DMAs have bounds checks; if the kernel clamps their offsets, set"
                    " disable_bounds_checks"
                )
            if event.is_hbm_to_hbm:
                hazards["HBM to HBM"] = (
                    f"a DMA from {event.source.buffer.label} to {event.destination.buffer.label}"
                    " is from HBM to HBM, so its bytes take bandwidth twice"
                )
    return hazards


def describe_xla_hazard(overhead: XlaOverhead, chip: Chip) -> str | None:
    """Return a description of `overhead` if it is slow enough to be a hazard."""
    (seconds,) = get_overhead_seconds(overhead, MACHINES[chip.name]).values()
    array = f"{overhead.array.dtype}{list(overhead.array.shape)}"
    descriptions = {
        OverheadKind.GATHER: f"gathers {overhead.amount:,} slices one by one",
        OverheadKind.SCATTER: f"scatters {overhead.amount:,} slices one by one",
        OverheadKind.SORT: f"sorts {array}",
        OverheadKind.SCAN: f"runs a cumulative reduction over {array}",
        OverheadKind.TRANSPOSING_COPY: (
            f"copies {array}, because its default layout is not row-major; pad its last two"
            " dimensions to whole tiles"
        ),
        OverheadKind.RETILING_COPY: (
            f"copies {array}, because a reshape changes its memory tiles; reshape the ref inside"
            " the kernel"
        ),
    }
    if seconds < _XLA_HAZARD_SECONDS or overhead.kind not in descriptions:
        return None
    return f"XLA {descriptions[overhead.kind]} ({seconds * 1e6:,.0f} us, modelled)"

"""The constants of the cost model. `python -m benchmarks.calibration --fit` derives them."""

from dataclasses import dataclass
from typing import Any

from helion_pallas.chips import CHIPS, Chip
from helion_pallas.perf.scalar_program import is_integer


@dataclass(frozen=True)
class Machine:
    """The timing constants of one chip. Peak rates and the MXU's size come from `chip`."""

    chip: Chip
    clock_hertz: float

    # Fitted for each chip, on the timings that tokamax publishes.
    unoverlapped: float
    """The fraction of `min(MXU time, vector time)` that does not overlap the other unit's work."""
    stage_cycles: float
    """The latency of a matmul or a cross-lane operation, in cycles."""
    xla_efficiency: float
    """The fraction of HBM bandwidth that XLA's own copies and transposes reach."""

    # From decode kernels and their profiles, which are published for 7x alone.
    launch_seconds: float = 2.9e-6
    dma_latency_seconds: float = 0.8e-6
    dma_efficiency: float = 0.93
    """The fraction of HBM bandwidth that back-to-back DMAs reach."""
    weight_load: float = 0.66
    """The time to load one row of weights into the MXU, as a fraction of `mxu_row_seconds`."""

    # Assumed. docs/cost-model.md gives the evidence for each.
    dma_issue_cycles: float = 20
    bounds_check_cycles: float = 20
    """The additional cycles to issue a DMA in a kernel that keeps its bounds checks."""
    branch_cycles: float = 5
    smem_spill_slowdown: float = 4
    """The factor on scalar work in a kernel that exceeds its SMEM budget."""
    instruction_overflow_slowdown: float = 2
    """The factor on the compute time of a loop that exceeds instruction memory."""
    xla_operation_seconds: float = 0.8e-6
    """The fixed time of one XLA operation after fusion."""
    gather_cycles: float = 20
    """The cycles for each index of an XLA gather."""
    scatter_cycles: float = 40
    """The cycles for each index of an XLA scatter."""
    sort_cycles: float = 8
    """The cycles for each register in each stage of XLA's sorting network."""
    scan_cycles: float = 128
    """The cycles for each register of an XLA cumulative reduction."""

    @property
    def dma_bytes_per_second(self) -> float:
        return self.chip.info.mem_bw_bytes_per_second * self.dma_efficiency

    @property
    def xla_bytes_per_second(self) -> float:
        return self.chip.cores * self.chip.info.mem_bw_bytes_per_second * self.xla_efficiency

    @property
    def mxu_row_seconds(self) -> float:
        """The time to multiply one row by one tile of weights, with all of a core's MXUs busy."""
        return 2 * self.chip.info.mxu_column_size**2 / self.chip.info.bf16_ops_per_second

    def get_mxu_speedup(self, lhs_dtype: Any, rhs_dtype: Any) -> float:
        """Return the MXU's rate for these operands, as a multiple of its rate for bfloat16."""
        info = self.chip.info
        is_narrow = lhs_dtype.itemsize == rhs_dtype.itemsize == 1
        if not is_narrow or not info.is_matmul_supported(lhs_dtype, rhs_dtype):
            return 1
        rate = info.int8_ops_per_second if is_integer(lhs_dtype) else info.fp8_ops_per_second
        return max(rate / info.bf16_ops_per_second, 1)


MACHINES = {
    "v5e": Machine(CHIPS["v5e"], 1.5e9, 0.13, 50, 1.0),
    "v5p": Machine(CHIPS["v5p"], 1.75e9, 0.09, 151, 1.0),
    "v6e": Machine(CHIPS["v6e"], 1.75e9, 0.33, 50, 1.0),
    "7x": Machine(CHIPS["7x"], 2.2e9, 0.62, 93, 0.98),
}

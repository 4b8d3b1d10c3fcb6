"""The use of each functional unit of a TensorCore by one basic block, and the resulting time."""

from dataclasses import astuple, dataclass, replace

from helion_pallas.perf.model.machines import Machine

# Instructions that a core can issue in one cycle.
ALU_SLOTS, LOAD_SLOTS, STORE_SLOTS, TRANSCENDENTAL_SLOTS, CROSS_LANE_SLOTS = 4, 3, 1, 1, 1


@dataclass
class ResourceUsage:
    """The operation count of each functional unit. A vector operation is on one register."""

    mxu_rows: float = 0
    """Rows multiplied by one tile of weights, plus weight-load stalls as equivalent rows."""
    alu: float = 0
    transcendental: float = 0
    cross_lane: float = 0
    loads: float = 0
    stores: float = 0
    blocked_load_slots: float = 0
    """Load slots that bank conflicts occupy, in addition to `loads`."""
    blocked_store_slots: float = 0
    scalar: float = 0
    stages: int = 0
    """The length of the longest dependency chain of matmuls and cross-lane operations."""

    def add_usage(self, other: ResourceUsage, repeat_count: float = 1) -> None:
        """Add `repeat_count` copies of `other`. They overlap, so `stages` takes the maximum."""
        stages = max(self.stages, other.stages)
        for name, amount in zip(vars(self), astuple(other), strict=True):
            setattr(self, name, getattr(self, name) + repeat_count * amount)
        self.stages = stages

    @property
    def vector_operations(self) -> float:
        return self.alu + self.transcendental + self.cross_lane + self.loads + self.stores

    def get_mxu_seconds(self, machine: Machine) -> float:
        return self.mxu_rows * machine.mxu_row_seconds

    def get_vector_cycles(self) -> dict[str, float]:
        """Return the cycles of each vector unit, by the name of its operations."""
        return {
            "ALU operations": self.alu / ALU_SLOTS,
            "loads": (self.loads + self.blocked_load_slots) / LOAD_SLOTS,
            "stores": (self.stores + self.blocked_store_slots) / STORE_SLOTS,
            "transcendentals": self.transcendental / TRANSCENDENTAL_SLOTS,
            "cross-lane operations": self.cross_lane / CROSS_LANE_SLOTS,
        }

    def get_vector_seconds(self, machine: Machine) -> float:
        """Return the time of the busiest vector unit, since the units issue in parallel."""
        return max(self.get_vector_cycles().values()) / machine.clock_hertz

    def get_busy_seconds(self, machine: Machine) -> float:
        """Return the combined time of the MXU and the vector units, which partly overlap."""
        shorter, longer = sorted((self.get_mxu_seconds(machine), self.get_vector_seconds(machine)))
        return longer + machine.unoverlapped * shorter

    def count_bundles(self, machine: Machine) -> float:
        """Return the instruction bundles of the block: one for each cycle of its busiest unit."""
        usage = self._remove_bank_conflicts()
        seconds = max(usage.get_mxu_seconds(machine), usage.get_vector_seconds(machine))
        return max(seconds * machine.clock_hertz, self.scalar)

    def get_seconds_by_cause(self, machine: Machine) -> dict[str, float]:
        """Return the time of the block, split by the keys of `Estimate.parts`."""
        conflict_free = self._remove_bank_conflicts()
        busy_seconds = self.get_busy_seconds(machine)
        conflict_free_seconds = conflict_free.get_busy_seconds(machine)
        mxu_seconds = self.get_mxu_seconds(machine)
        is_mxu_bound = mxu_seconds >= conflict_free.get_vector_seconds(machine)
        matmul_seconds = mxu_seconds if is_mxu_bound else 0.0
        # Scalar work takes time only where no other work overlaps it.
        scalar_seconds = max(self.scalar / machine.clock_hertz - busy_seconds, 0)
        branch_seconds = machine.branch_cycles / machine.clock_hertz
        return {
            "matmuls": matmul_seconds,
            "vector work": conflict_free_seconds - matmul_seconds,
            "bank conflicts": busy_seconds - conflict_free_seconds,
            "pipeline latency": self.stages * machine.stage_cycles / machine.clock_hertz,
            "scalar work and branches": scalar_seconds + branch_seconds,
        }

    def _remove_bank_conflicts(self) -> ResourceUsage:
        return replace(self, blocked_load_slots=0, blocked_store_slots=0)

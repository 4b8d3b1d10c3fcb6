"""The times of a kernel's basic blocks and DMA issues, with the penalties of the whole kernel."""

from typing import NamedTuple

from helion_pallas.perf.model.basic_blocks import BasicBlock, count_bundles
from helion_pallas.perf.model.machines import Machine
from helion_pallas.perf.scalar_program import Block, For, Kernel, Statement, While, walk_statements

# tokamax's tgmm_v2.py gives the capacity of a 7x. It is assumed for the other chips.
INSTRUCTION_MEMORY_BYTES = 4 << 20
# This size is assumed. With a larger one, kernels that tokamax measured at full speed would
# overflow instruction memory.
_BUNDLE_BYTES = 48


class KernelCost(NamedTuple):
    """The costs of `kernel`, which has its `BasicBlock` events and takes `code_bytes` of text.

    Each method returns seconds by cause, with the keys of `Estimate.parts`.
    """

    kernel: Kernel
    machine: Machine
    code_bytes: int
    refetched_blocks: frozenset[Statement]
    """The basic blocks in loops that do not fit instruction memory."""

    @staticmethod
    def from_kernel(kernel: Kernel, machine: Machine) -> KernelCost:
        def count_code_bytes(block: Block) -> int:
            return round(count_bundles(block, machine)) * _BUNDLE_BYTES

        refetched_blocks: set[Statement] = set()
        for statement in walk_statements(kernel.body):
            is_loop = isinstance(statement, For | While)
            if is_loop and count_code_bytes([statement]) > INSTRUCTION_MEMORY_BYTES:
                nested = walk_statements([statement])
                refetched_blocks.update(x for x in nested if isinstance(x, BasicBlock))
        code_bytes = count_code_bytes(kernel.body)
        return KernelCost(kernel, machine, code_bytes, frozenset(refetched_blocks))

    @property
    def exceeds_instruction_memory(self) -> bool:
        return self.code_bytes > INSTRUCTION_MEMORY_BYTES

    @property
    def exceeds_smem_budget(self) -> bool:
        return self.kernel.smem_bytes > self.machine.chip.smem_budget_bytes

    def get_launch_seconds(self) -> dict[str, float]:
        """Return the time of one launch, which first loads the kernel's instructions."""
        return {
            "launches": self.machine.launch_seconds,
            "instruction fetches": self.code_bytes / self.machine.dma_bytes_per_second,
        }

    def get_basic_block_seconds(self, basic_block: BasicBlock) -> dict[str, float]:
        """Return the time of one occurrence of the event `basic_block`."""
        seconds = basic_block.usage.get_seconds_by_cause(self.machine)
        if basic_block in self.refetched_blocks:
            slowdown = self.machine.instruction_overflow_slowdown
            seconds["instruction fetches"] = (slowdown - 1) * sum(seconds.values())
        seconds |= self._get_spill_seconds(basic_block.usage.scalar)
        return {cause: x / basic_block.unroll_factor for cause, x in seconds.items()}

    def get_dma_issue_seconds(self) -> dict[str, float]:
        """Return the time for which the core is occupied with starting one DMA."""
        machine = self.machine
        seconds = {"scalar work and branches": machine.dma_issue_cycles / machine.clock_hertz}
        if self.kernel.has_bounds_checks:
            seconds["DMA bounds checks"] = machine.bounds_check_cycles / machine.clock_hertz
        return seconds | self._get_spill_seconds(machine.dma_issue_cycles)

    def _get_spill_seconds(self, scalar_cycles: float) -> dict[str, float]:
        if not self.exceeds_smem_budget:
            return {}
        spill_cycles = (self.machine.smem_spill_slowdown - 1) * scalar_cycles
        return {"SMEM over budget": spill_cycles / self.machine.clock_hertz}

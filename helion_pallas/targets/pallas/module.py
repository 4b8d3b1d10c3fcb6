"""Launch each kernel of a program with a `pallas_call`."""

import functools
from collections.abc import Iterable

from helion_pallas.chips import Chip
from helion_pallas.config import Config
from helion_pallas.ir.gathers import find_paged_indices
from helion_pallas.ir.host import DirectLaunch, Launch, Program
from helion_pallas.ir.nest import AttentionLoopNest
from helion_pallas.ir.nodes import Node, Value
from helion_pallas.targets.code import Code
from helion_pallas.targets.jax_code import format_dtype
from helion_pallas.targets.linker import SupportLibrary
from helion_pallas.targets.module import Module
from helion_pallas.targets.pallas.debug_info import PallasModule
from helion_pallas.targets.pallas.float16 import Reinterpret, lower_float16
from helion_pallas.targets.pallas.host import PallasHost
from helion_pallas.targets.pallas.launch_paged import get_paged_inputs, launch_paged
from helion_pallas.targets.pallas.launch_scatter import (
    ScatterLaunch,
    launch_scatter,
    lower_scatter_rows,
)
from helion_pallas.targets.pallas.launch_scheduled import get_scheduled_inputs, launch_scheduled
from helion_pallas.targets.pallas.launch_work_list import get_work_list_inputs, launch_work_list
from helion_pallas.targets.pallas.paged_kernel import PagedKernelEmitter
from helion_pallas.targets.pallas.paged_plan import PagedPlan
from helion_pallas.targets.pallas.scheduled_kernel import ScheduledKernelEmitter
from helion_pallas.targets.pallas.scheduled_plan import ScheduledPlan
from helion_pallas.targets.pallas.sizes import plan_kernel
from helion_pallas.targets.pallas.support import (
    block_buffers,
    block_scheduler,
    cache,
    conversions,
    core_partition,
    head_block_buffers,
    heads,
    inner_tiles,
    loop_drivers,
    matrix_blocks,
    paged_buffers,
    paged_pipeline,
    pages,
    prefetch,
    registers,
    row_operands,
    row_scatter,
    steps,
    vmem_access,
    work_list,
    write_back,
)
from helion_pallas.targets.pallas.work_list_kernel import WorkListEmitter
from helion_pallas.targets.support import addresses, atomics, block_mask, printing, tiles
from helion_pallas.transforms.sink_views import sink_views

_HELPERS = SupportLibrary(
    tiles,
    addresses,
    atomics,
    block_mask,
    printing,
    heads,
    row_operands,
    matrix_blocks,
    steps,
    core_partition,
    inner_tiles,
    work_list,
    block_scheduler,
    pages,
    row_scatter,
    paged_buffers,
    paged_pipeline,
    conversions,
    loop_drivers,
    vmem_access,
    registers,
    block_buffers,
    head_block_buffers,
    prefetch,
    write_back,
    cache,
)
_NARROWEST_ROW = 16  # XLA unpacks narrower rows better than a DMA moves them.


def emit(
    program: Program,
    traced_program: Program,
    chip: Chip,
    config: Config,
    interpret: bool,
    is_paged: bool,
) -> Module:
    machine = f"JAX's interpreter of a TPU {chip.name}" if interpret else f"TPU {chip.name}"
    lowered = lower_float16(sink_views(program, _NARROWEST_ROW))
    host = _Host(lower_scatter_rows(lowered, chip), chip, config, interpret, is_paged)
    module, parameters = host.build_module(machine), [host.get_text(x) for x in program.arguments]
    return PallasModule(
        **vars(module),
        traced_program=traced_program,
        parameters=parameters,
        debug_infos=host.debug_infos,
    )


class _Host(PallasHost):
    def __init__(
        self, program: Program, chip: Chip, config: Config, interpret: bool, is_paged: bool
    ) -> None:
        super().__init__(program, _HELPERS, chip, config, interpret)
        self._prefers_paged_pipeline = is_paged or bool(config.scheduler or config.lanes)
        self._get_emitter = functools.cache(self._create_emitter)

    def _create_emitter(
        self, launch: Launch
    ) -> WorkListEmitter | PagedKernelEmitter | ScheduledKernelEmitter:
        config, names = self.config, self.module_names.create_scope()
        if isinstance(launch, DirectLaunch):
            return ScheduledKernelEmitter(
                ScheduledPlan(launch, self.chip, config), config, names, self.interpret
            )
        if find_paged_indices(launch.kernel.effects) or (
            self._prefers_paged_pipeline and AttentionLoopNest.from_kernel(launch.kernel).inner
        ):
            return PagedKernelEmitter(
                PagedPlan(launch, self.chip, config), config, names, self.interpret
            )
        return WorkListEmitter(
            plan_kernel(launch, self.chip, config, self.interpret), config, names
        )

    def lower_node(self, node: Node) -> Code:
        if isinstance(node, Reinterpret):
            return Code(f"lax.bitcast_convert_type({{}}, {format_dtype(node.to)})", [node.value])
        return super().lower_node(node)

    def get_kernel_inputs(self, launch: Launch) -> Iterable[Value]:
        if isinstance(launch, ScatterLaunch):
            return launch.inputs
        emitter = self._get_emitter(launch)
        if isinstance(emitter, ScheduledKernelEmitter):
            return get_scheduled_inputs(emitter)
        if isinstance(emitter, WorkListEmitter):
            return map(launch.get_operand, get_work_list_inputs(emitter))
        return map(launch.get_operand, get_paged_inputs(launch, emitter))

    def launch_kernel(self, launch: Launch) -> None:
        if isinstance(launch, ScatterLaunch):
            launch_scatter(self, launch)
            return
        emitter = self._get_emitter(launch)
        name = self.names.create_name(f"{launch.kernel.name}_kernel")
        if isinstance(emitter, ScheduledKernelEmitter):
            assert isinstance(launch, DirectLaunch)
            launch_scheduled(self, launch, name, emitter)
            return
        self.kernels.append(emitter.emit_function(name))
        if isinstance(emitter, WorkListEmitter):
            launch_work_list(self, launch, name, emitter)
        else:
            launch_paged(self, launch, name, emitter)

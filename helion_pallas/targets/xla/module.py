"""Emit the host function of a program, which launches each kernel with an ordinary call."""

import functools
from collections.abc import Iterable

from helion_pallas.config import Config
from helion_pallas.ir.host import DirectLaunch, Launch, Program, ScatterRows
from helion_pallas.ir.nodes import Node, Value
from helion_pallas.targets.code import Code, format_bracketed, format_targets
from helion_pallas.targets.index_code import JaxHost
from helion_pallas.targets.linker import SupportLibrary
from helion_pallas.targets.module import Module
from helion_pallas.targets.support import addresses, atomics, block_mask, printing, tiles
from helion_pallas.targets.xla.emitter import XlaKernelEmitter
from helion_pallas.targets.xla.schedule import schedule_launch
from helion_pallas.targets.xla.support import access, layouts, loops
from helion_pallas.transforms.sink_views import sink_views

_LIBRARY = SupportLibrary(tiles, addresses, atomics, block_mask, printing, access, layouts, loops)


def emit(program: Program, config: Config, is_paged: bool) -> Module:
    """Return the module of the optimized `program`. `is_paged` selects the defaults for serving."""
    return _XlaHostEmitter(sink_views(program), config, is_paged).build_module("any backend of XLA")


class _XlaHostEmitter(JaxHost):
    def __init__(self, program: Program, config: Config, is_paged: bool) -> None:
        super().__init__(program, _LIBRARY)

        @functools.cache
        def get_emitter(launch: Launch) -> XlaKernelEmitter:
            schedule = schedule_launch(launch, config, is_paged)
            return XlaKernelEmitter(schedule, config, self.module_names.create_scope())

        self._get_emitter = get_emitter

    def lower_node(self, node: Node) -> Code:
        if isinstance(node, ScatterRows):
            return Code("scatter_rows({}, {}, {})", [*node.get_operands()])
        return super().lower_node(node)

    def emit_results(self) -> list[str]:
        results = super().emit_results()
        for i in self._program.updated.values():
            results[i] = f"constrain_row_major({results[i]})"
        return results

    def get_kernel_inputs(self, launch: Launch) -> Iterable[Value]:
        return map(launch.get_operand, self._get_emitter(launch).arrays)

    def launch_kernel(self, launch: Launch) -> None:
        emitter = self._get_emitter(launch)
        name = self.module_names.create_name(self.names.create_name(f"{launch.kernel.name}_kernel"))
        if isinstance(launch, DirectLaunch):
            self.add_direct_kernel(launch, emitter.emit_function(name), [])
        else:
            self.kernels.append(emitter.emit_function(name))
        targets = format_targets(self.name_outputs(launch, emitter.summary.outputs))
        arguments = [self.format_operand(launch, buffer) for buffer in emitter.arrays]
        self.add_statement(
            format_bracketed(f"{targets} = {name}(", arguments, ")"), launch.location
        )

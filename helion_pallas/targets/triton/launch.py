"""Emit a launch's kernels, grid, arguments and allocations, for the host code of any framework."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from helion_pallas.chips import Gpu
from helion_pallas.config import Config
from helion_pallas.errors import Location
from helion_pallas.ir.direct import find_all_accesses, is_write
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.host import (
    Launch,
    Program,
    Uninitialized,
    get_fill_value,
    is_constant_or_uninitialized,
)
from helion_pallas.ir.nodes import Broadcast, Buffer, Loop, Tile, Value
from helion_pallas.targets.code import format_comment
from helion_pallas.targets.kernel_summary import KernelSummary
from helion_pallas.targets.linker import SupportLibrary
from helion_pallas.targets.module import HostBlock
from helion_pallas.targets.triton.device_code import KernelContext
from helion_pallas.targets.triton.fill import plan_fills
from helion_pallas.targets.triton.grid import (
    DECODE_PROGRAMS,
    find_covering_sizes,
    is_small_decode,
    plan_grid,
)
from helion_pallas.targets.triton.kernel import KernelEmitter
from helion_pallas.targets.triton.passes import PROGRAMS_PER_MULTIPROCESSOR, lower_program
from helion_pallas.targets.triton.scheduler import SchedulerEmitter
from helion_pallas.targets.triton.tiling import TILE_SIZE_LIMITS, Tiling, plan_tiling

_FP_FUSION = "enable_fp_fusion=True"  # Triton warns that its default is about to change.


class KernelArgument(NamedTuple):
    """One argument of a kernel: the host expression `value`, and what it represents."""

    value: str
    is_size: bool = False
    layout_shape: tuple[int, ...] | None = None
    """If set, `value` is a contiguous array of this shape, whose `Layout` the kernel takes."""


class KernelCall(NamedTuple):
    """One launch of the kernel called `name`. `grid` and `options` are host expressions."""

    name: str
    grid: Sequence[str]
    arguments: Sequence[KernelArgument]
    options: Sequence[str]
    location: Location | None


class LaunchEmitter(HostBlock):
    """Emits each launch of a program. A subclass formats allocations and calls for a framework.

    Attributes:
        scratch: The arrays that `lower_program` added. Only their first size can vary.
    """

    def __init__(
        self,
        program: Program,
        helpers: SupportLibrary,
        gpu: Gpu,
        config: Config,
        rejected: Sequence[str],
    ) -> None:
        """Lower `program` for `gpu` and `config`.

        `rejected` has a kernel's name once for each of its tilings that exceeded shared memory.
        """
        lowered = lower_program(program, gpu, config)
        super().__init__(lowered, helpers)
        self._gpu, self._config, self._rejected = gpu, config, rejected
        self.scratch = set(find_nodes(Uninitialized, lowered.results))
        self.scratch -= set(find_nodes(Uninitialized, program.results))

    def format_size(self, size: int) -> str:
        """Return the expression for the run-time value of the compiled size `size`."""
        raise NotImplementedError

    def format_output(self, launch: Launch, buffer: Buffer, is_overwritten: bool) -> str:
        """Return the mutable array that `launch` writes `buffer` to."""
        raise NotImplementedError

    def format_work_list(self, name: str, counts: Sequence[str]) -> str:
        """Return the statement that allocates `name`, with `get_work_list_shape(*counts)`."""
        raise NotImplementedError

    def emit_array_arguments(
        self, launch: Launch, context: KernelContext, arrays: Mapping[Buffer, str]
    ) -> dict[str, KernelArgument]:
        """Return the argument for each kernel parameter that is derived from one of `arrays`."""
        raise NotImplementedError

    def finish_output(self, array: str, buffer: Buffer, context: KernelContext) -> None:
        """Add any statement that makes the variable `array` readable after its launch."""

    def add_call(self, call: KernelCall) -> None:
        """Add the statement that performs `call`."""
        raise NotImplementedError

    def get_launch_inputs(self, launch: Launch) -> Iterable[Value]:
        """Return the operands of `launch`, except the outputs that it allocates itself."""
        accesses = find_all_accesses(launch.kernel.effects)
        outputs = {access.buffer for access in accesses if is_write(access)}
        operands = {access.buffer: launch.get_operand(access.buffer) for access in accesses}
        return [
            operand
            for buffer, operand in operands.items()
            if not (buffer in outputs and is_constant_or_uninitialized(operand))
        ]

    def format_filled_array(self, operand: Value) -> str | None:
        """Return a new array that equals `operand`, or None unless `operand` is a constant fill."""
        if not (fill_value := get_fill_value(operand)):
            return None
        self.emit_values([fill_value])
        return self.format_code(self.lower_node(Broadcast(fill_value, operand.shape)))

    def emit_launch(self, launch: Launch) -> None:
        """Emit the kernel of `launch`, its tile scheduler if it needs one, and their calls."""
        summary = KernelSummary(launch.kernel, self._config, TILE_SIZE_LIMITS)
        grid = plan_grid(launch.kernel)
        needs_scheduler = not is_small_decode(
            grid, PROGRAMS_PER_MULTIPROCESSOR * self._gpu.multiprocessors
        )
        overwritten_buffers, row_fill = plan_fills(launch, summary, grid)
        if row_fill and not needs_scheduler:
            overwritten_buffers, row_fill = overwritten_buffers - row_fill.values.keys(), None
        tile_names = [loop.index.name for loop in grid.loops if isinstance(loop.index, Tile)]
        prefix = "_".join([launch.kernel.name, *tile_names[:1]])
        name = self.create_function_name(f"{prefix}_kernel")
        tiling = plan_tiling(summary, grid, self._gpu, self._config, self._rejected.count(name))
        describe = self.create_function_name(f"{prefix}_describe")
        names = self.module_names.create_scope()
        context = KernelContext(summary, tiling, self._gpu, self._config, names)
        scheduler_names = names.create_scope()
        parameters = context.find_parameters(launch.kernel.effects)

        kernel = KernelEmitter(prefix, self.module_names, names, context)
        work_list_parameter = names.create_name("work_list")
        kernel.emit_grid(grid, work_list_parameter if needs_scheduler else None)
        arguments = self._emit_arguments(launch, context, overwritten_buffers)
        counts = [str(tiling.count_static_iterations(loop)) for loop in grid.static_loops]
        work_list = ""
        if not needs_scheduler:
            counts += [str(DECODE_PROGRAMS), *self._format_trip_counts(grid.sequence_loops, tiling)]
        elif grid.dynamic_loops:
            work_list = self.names.create_name("work_list")
            arguments[work_list_parameter] = KernelArgument(work_list)
            parameters.insert(0, work_list_parameter)
            counts.insert(0, f"{work_list}.shape[0] * {work_list}.shape[1]")
        else:
            counts = self._format_trip_counts(grid.loops, tiling)
        loop_names = ", ".join(loop.index.name for loop in grid.loops)
        definition = context.define_kernel(name, parameters, kernel.lines)
        self.kernels += [
            [format_comment(f"The grid is over {loop_names}."), *definition],
            *kernel.predicates,
        ]
        if work_list or row_fill:
            scheduler = SchedulerEmitter(scheduler_names, context, grid, row_fill)
            scheduler_name = self.create_function_name(f"{prefix}_scheduler")
            self.kernels += scheduler.define_functions(scheduler_name, describe)
            self._launch_scheduler(scheduler_name, scheduler, arguments, work_list)

        options = f"num_warps={tiling.num_warps}", f"num_stages={tiling.num_stages}", _FP_FUSION
        values = [arguments[x] for x in parameters]
        self.add_call(KernelCall(name, [" * ".join(counts)], values, options, launch.location))
        for buffer in summary.outputs:
            self.finish_output(self._outputs[launch, buffer], buffer, context)

    def create_function_name(self, name_hint: str) -> str:
        """Return a name that neither another function nor a host variable has."""
        return self.module_names.create_name(self.names.create_name(name_hint))

    def _format_trip_counts(self, loops: Sequence[Loop], tiling: Tiling) -> list[str]:
        """Return the trip counts of static `loops`. That of the outermost may vary at run time."""
        first, *others = map(tiling.count_static_iterations, loops)
        is_tiled = isinstance(loops[0].index, Tile)
        return [str(first) if is_tiled else self.format_size(first), *map(str, others)]

    def _launch_scheduler(
        self,
        name: str,
        scheduler: SchedulerEmitter,
        arguments: Mapping[str, KernelArgument],
        work_list: str,
    ) -> None:
        """Allocate the variable `work_list`, unless it is "", and launch the kernel `name`."""
        grid, tiling = scheduler.grid, scheduler.tiling
        sequence_count = " * ".join(self._format_trip_counts(grid.sequence_loops, tiling))
        chunk_count = self.names.create_name("chunk_count")
        self.add_statement(f"{chunk_count} = -(-{sequence_count} // {scheduler.chunk_size})", None)
        values = [KernelArgument(sequence_count, is_size=True)]
        values += [arguments[x] for x in scheduler.parameters]
        for buffer in scheduler.fill_values:
            row_count = self.format_size(buffer.type.static_shape[0])
            values.append(arguments[scheduler.context.arrays[buffer]])
            values.append(KernelArgument(row_count, is_size=True))
        program_count = str(scheduler.fill_program_count)
        if work_list:
            sizes = " * ".join(map(self.format_size, find_covering_sizes(grid.dynamic_loops, grid)))
            step = math.prod(map(tiling.get_step, (*grid.sequence_loops, *grid.dynamic_loops)))
            counts = [f"{sizes or 1} // {step}", sequence_count, chunk_count]
            self.add_statement(self.format_work_list(work_list, counts), None)
            values.append(KernelArgument(work_list))
            values.append(KernelArgument(f"{work_list}.shape[0]", is_size=True))
            program_count += f" + count_work_list_programs({work_list})"
        self.add_call(KernelCall(name, [chunk_count, program_count], values, [_FP_FUSION], None))

    def _emit_arguments(
        self, launch: Launch, context: KernelContext, overwritten_buffers: Container[Buffer]
    ) -> dict[str, KernelArgument]:
        """Allocate the outputs of `launch`, and return the argument for each kernel parameter."""
        summary = context.summary
        arrays = {x: self.get_text(launch.get_operand(x)) for x in summary.inputs}
        arrays |= zip(summary.outputs, self.name_outputs(launch, summary.outputs), strict=True)
        for buffer in summary.outputs:
            initial = self.format_output(launch, buffer, buffer in overwritten_buffers)
            self.add_statement(f"{arrays[buffer]} = {initial}", launch.location)
        sizes = {
            name: KernelArgument(self.format_size(size), is_size=True)
            for size, name in context.sizes.items()
        }
        return sizes | self.emit_array_arguments(launch, context, arrays)

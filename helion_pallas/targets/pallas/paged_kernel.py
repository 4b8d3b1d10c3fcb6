"""Emit a paged kernel: it lists its work items, then runs a pipeline for each outer tile size."""

import itertools
from collections import defaultdict

from helion_pallas.config import Config
from helion_pallas.ir import build
from helion_pallas.ir.indices import is_const, match_static_slice
from helion_pallas.ir.names import Names
from helion_pallas.ir.nest import get_tile, get_trip_count
from helion_pallas.ir.nodes import BoundaryMask, Load, Node, Store, Value
from helion_pallas.targets.code import Code, format_bracketed, format_function, format_tuple
from helion_pallas.targets.device_code import uses_tile_bounds
from helion_pallas.targets.jax_code import format_dtype, format_jax_literal
from helion_pallas.targets.pallas.memory import (
    get_carried_states,
    get_head_index,
    get_state_width,
    get_word_dtype,
)
from helion_pallas.targets.pallas.nest_emitter import NestEmitter, cast_from_word
from helion_pallas.targets.pallas.paged_operands import Operand
from helion_pallas.targets.pallas.paged_plan import GatherPlan, PagedPlan
from helion_pallas.targets.pallas.smem_index_code import SmemIndexEmitter
from helion_pallas.targets.pallas.support.paged_buffers import (
    MultiHeadBuffer,
    PerSequenceBuffer,
    ResidentBuffer,
    RowGatherBuffer,
    TiledMatrixBuffer,
)


class PagedKernelEmitter:
    """Names the refs of a kernel, and emits the function that receives them.

    Its parameters are the `tables` in SMEM, the descriptors of `resident_gathers` in SMEM and of
    `streamed_gathers` in HBM, the `inputs`, the preserved outputs, the `outputs` and a scratch.
    """

    def __init__(self, plan: PagedPlan, config: Config, names: Names, interpret: bool) -> None:
        self.plan, self.config, self.names, self.interpret = plan, config, names, interpret
        operands = plan.operands
        self.inputs = [x for x in operands.all if not x.is_output]
        self.outputs = [x for x in operands.all if x.is_output]
        self.resident_gathers = [x for x in plan.gathers if not x.slot_words]
        self.streamed_gathers = [x for x in plan.gathers if x.slot_words]
        self.tables = {table: names.create_name(table.name) for table in operands.tables}
        self.hbm_refs = {x: names.create_name(f"{x.buffer.name}_hbm") for x in operands.all}
        self.descriptors = {x: names.create_name(f"{x.name}_descriptors") for x in plan.gathers}
        self.work_items = names.create_name("work_items")

    def emit_function(self, name: str) -> list[str]:
        plan, names = self.plan, self.names
        parameters = [
            *self.tables.values(),
            *(self.descriptors[x] for x in (*self.resident_gathers, *self.streamed_gathers)),
            *(self.hbm_refs[x] for x in self.inputs),
            *(names.create_name(f"{x.name}_aliased") for x in plan.operands.preserved),
            *(self.hbm_refs[x] for x in self.outputs),
            self.work_items,
        ]
        body = SmemIndexEmitter(names, self.tables)
        calls = [*self._emit_fills(body), self._emit_work_items(body)]
        for is_transposed, configs in itertools.groupby(plan.block_configs, plan.is_transposed):
            function = names.create_name("run_transposed_items" if is_transposed else "run_items")
            body.lines += [*_PipelineEmitter(self, is_transposed).emit_function(function), ""]
            for config in configs:
                first_item = f"{self.work_items}.get_first_item({plan.block_configs.index(config)})"
                calls.append(format_bracketed(f"{function}(", [repr(config), first_item], ")", 4))
        body.add_statement("\n".join(calls), None)
        return format_function(name, parameters, body.lines)

    def _emit_fills(self, body: SmemIndexEmitter) -> list[str]:
        """Return the calls that fill the unwritten rows of outputs. `body` gets their functions."""
        nest, calls = self.plan.nest, []
        for output in self.outputs:
            fill = self.plan.operands.fills.get(output.buffer)
            if fill and not output.is_lane_vector:
                assert isinstance(output.rows, Value)
                name, values = f"get_{output.buffer.name}_rows", [nest.outer, output.rows]
                arguments = [
                    self.hbm_refs[output],
                    format_jax_literal(fill.value),
                    str(get_trip_count(nest.sequences)),
                    body.define_scalar_function(name, [nest.sequences.index], values),  # type: ignore[arg-type]
                ]
                calls.append(format_bracketed("fill_unwritten_rows(", arguments, ")", 4))
        return calls

    def _emit_work_items(self, body: SmemIndexEmitter) -> str:
        """Return the call that lists the work items. `body` gets its functions."""
        plan, nest, loop = self.plan, self.plan.nest, self.plan.operands.block_loop
        if nest.inner:
            get_spans = body.define_scalar_function(
                "get_spans", [nest.sequences.index], [nest.outer, loop]
            )
        else:  # Each sequence is one work item.
            get_span = body.define_scalar_function("get_span", [nest.sequences.index], [loop])
            get_spans = f"lambda *sequence: (Span(0, 1), {get_span}(*sequence))"
        tile_sizes = tuple(config.tile_size for config in plan.block_configs)
        arguments = [str(get_trip_count(nest.sequences)), get_spans, f"tile_sizes={tile_sizes}"]
        if loop.sparsity and not uses_tile_bounds(get_tile(loop), nest.stores):
            indices = [x.index for x in (nest.sequences, nest.outer, loop)]
            name = body.define_scalar_function(
                "is_nonempty_block", indices, [loop.sparsity.is_nonempty_block]
            )
            arguments += [f"is_nonempty_block={name}", f"alignment={plan.alignment}"]
        return format_bracketed(f"{self.work_items}.build_lists(", arguments, ")", 4)


class _PipelineEmitter(NestEmitter):
    """Emits the function that runs one list of work items, given its `BlockConfig`."""

    def __init__(self, kernel: PagedKernelEmitter, is_transposed: bool) -> None:
        self._kernel, self._operands = kernel, kernel.plan.operands
        self.transposed = is_transposed
        nest, names = kernel.plan.get_nest(is_transposed), kernel.names.create_scope()
        super().__init__(nest, kernel.config, names, kernel.tables, get_carried_states(nest))
        self._buffers = {x: names.create_name(x.buffer.name) for x in self._operands.all}
        self._descriptor_buffers = {
            x: names.create_name(f"{x.name}_descriptor_buffer") for x in kernel.streamed_gathers
        }

    def emit_function(self, name: str) -> list[str]:
        name_hints = "config", "first_item", "scheduler", "run_pipeline"
        config, first_item, scheduler, run_pipeline = map(self.names.create_name, name_hints)
        arguments = [scheduler, self._kernel.work_items, *self._emit_bodies()]
        call = format_bracketed(
            "PagedPipeline(", arguments + self._emit_operands(), f").run({first_item})"
        )
        is_stacked = self._kernel.plan.is_stacked
        scratch = {scheduler: f"BlockScheduler.allocate({config}, is_stacked={is_stacked})"}
        scratch |= self._format_allocations(config)
        scope = format_bracketed(
            "pl.run_scoped(", [run_pipeline, *map("=".join, scratch.items())], ")", 16
        )
        lines = [
            *format_function(run_pipeline, [*scratch], [*self.functions, *call.split("\n")]),
            "",
            f"@pl.when({first_item} != NULL_ITEM)",
            *format_function("_", [], scope.split("\n")),
        ]
        return format_function(name, [config, first_item], lines)

    def _format_allocations(self, config: str) -> dict[str, str]:
        """Return the expression that allocates each buffer, by the buffer's name."""
        allocations = {}
        for operand, name in self._buffers.items():
            arguments = [config, str(operand.shape[1:]), format_dtype(operand.dtype)]
            arguments += [f"{option}={value}" for option, value in operand.options.items()]
            if self._kernel.interpret and operand.buffer_class is MultiHeadBuffer:
                arguments.append("interpret=True")
            function = f"{operand.buffer_class.__name__}.allocate("
            allocations[name] = format_bracketed(function, arguments, ")", 20 + len(name))
        function = f"{'TransposedBuffer' if self.transposed else 'HeadMajorBuffer'}.allocate("
        for state, name in self.states.items():
            arguments = [
                str(get_trip_count(self.nest.heads)),
                f"{config}.accumulator_count * {config}.accumulator_rows",
                str(get_state_width(state)),
                format_dtype(get_word_dtype(state.dtype)),
            ]
            allocations[name] = format_bracketed(function, arguments, ")", 20 + len(name))
        for gather, name in self._descriptor_buffers.items():
            allocations[name] = (
                f"DescriptorBuffer.allocate({config}.batch_size, {gather.slot_words})"
            )
        return allocations

    def _emit_bodies(self) -> list[str]:
        if self.nest.inner:
            return self.emit_inner_loop_functions(self.nest.inner)
        outer = self.nest.outer
        body = self.emit_store_function(f"each_{outer.index.name}", [outer], self.nest.stores)
        return [f"body={body}"]

    def _emit_operands(self) -> list[str]:
        """Return the keyword arguments of `PagedPipeline` that list its operands."""
        lists: dict[str, list[str]] = defaultdict(list)
        for operand in self._operands.all:
            arguments = [self._kernel.hbm_refs[operand], self._buffers[operand]]
            if operand.buffer_class is ResidentBuffer:
                lists["resident_loads"].append(format_tuple(arguments))
            elif isinstance(operand.rows, Value):
                scope = "item" if operand.is_per_item else "block"
                arguments += self._emit_offset(operand, operand.rows)
                text = format_bracketed("ContiguousOperand(", arguments, ")", 20)
                lists[f"{scope}_{'stores' if operand.is_output else 'loads'}"].append(text)
        for gather in self._kernel.plan.gathers:
            lists["gathers"].append(self._emit_gather(gather))
        return [
            format_bracketed(f"{keyword}=[", texts, "]", 16) for keyword, texts in lists.items()
        ]

    def _emit_gather(self, gather: GatherPlan) -> str:
        operands = [f"({self._kernel.hbm_refs[x]}, {self._buffers[x]})" for x in gather.operands]
        sequence_count, page_count = gather.shape
        arguments = [
            format_bracketed("[", operands, "]", 24),
            self._kernel.descriptors[gather],
            f"page_size={gather.index.page_size}",
            f"pages_per_sequence={page_count if sequence_count > 1 else 0}",
            *self._emit_offset(gather.operands[0], gather.index.shift),
        ]
        if gather.slot_words:
            arguments.append(f"descriptor_buffer={self._descriptor_buffers[gather]}")
        return format_bracketed("PagedGather(", arguments, ")", 20)

    def _emit_offset(self, operand: Operand, offset: Value) -> list[str]:
        """Return the `get_offset` argument of `operand`, unless it has the default."""
        indices = [self.nest.sequences.index]
        if operand.is_lane_vector and operand.is_output:
            indices.append(self.nest.heads.index)
        elif is_const(offset, 0):
            return []
        name = f"get_{operand.buffer.name}_offset"
        return [f"get_offset={self.emit_scalar_function(name, indices, [offset])}"]

    def lower_load(self, load: Load) -> Code:
        operand = self._operands[load]
        buffer = self._buffers[operand]
        tile = (self.nest.outer if operand.is_per_item else self._operands.block_loop).index
        if operand.buffer_class in (PerSequenceBuffer, ResidentBuffer):
            row: Node = tile
            if operand.buffer_class is ResidentBuffer:
                buffer, row = f"{buffer}.rows", load.index[0]
            scalars = [index for index in load.index[1:] if not index.shape]
            suffix = "[0]" if len(load.shape) == 1 else ""
            return Code(f"{buffer}[{{}}, {'{}, ' * len(scalars)}...]{suffix}", [row, *scalars])
        if operand.is_lane_vector:
            return cast_from_word(Code(buffer + "[{}]", [tile]), load.dtype)
        columns = match_static_slice(load.index[-1])
        if columns is None:
            word = Code(buffer + ".get_column({}, {})", [get_head_index(load), tile])
            return cast_from_word(word, load.dtype)
        if operand.buffer_class in (TiledMatrixBuffer, RowGatherBuffer):
            return Code(f"{buffer}.get_columns({{}}, {columns.start}, {columns.stop})", [tile])
        is_whole_row = len(columns) == load.buffer.shape[-1]
        suffix = "" if is_whole_row else f"[:, {columns.start}:{columns.stop}]"
        return Code(buffer + "[{}, {}]" + suffix, [get_head_index(load), tile])

    def get_store_destination(self, store: Store) -> tuple[str, Value, Value]:
        operand = self._operands[store]
        value = build.cast_value(store.value, operand.dtype)
        if not operand.is_lane_vector:
            return self._buffers[operand], get_head_index(store), value
        if fill := self._operands.fills.get(store.buffer):  # A DMA writes all 128 lanes of a unit.
            value = BoundaryMask(value, 0, fill.value)
        return self._buffers[operand], self.nest.heads.index, value  # type: ignore[return-value]

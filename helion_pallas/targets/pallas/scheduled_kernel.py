"""Emit the kernel of a scheduled nest: its buffers and pipelines, its loops, then the last DMAs."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

from helion_pallas.config import Config
from helion_pallas.ir import build
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.names import Names
from helion_pallas.ir.nodes import Buffer, Loop, Node, Tile, Value
from helion_pallas.ir.on_chip import GatheredRows, Scratch, get_source
from helion_pallas.ir.ops import DType
from helion_pallas.schedule.block_maps import BlockMap, Mode
from helion_pallas.schedule.cost import get_scratch_shape
from helion_pallas.schedule.nest import Allocation
from helion_pallas.schedule.search import is_table_read
from helion_pallas.targets.code import format_bracketed, format_function, format_tuple
from helion_pallas.targets.jax_code import format_dtype, format_jax_literal
from helion_pallas.targets.pallas.cache_plan import CachePlan
from helion_pallas.targets.pallas.memory import get_word_dtype
from helion_pallas.targets.pallas.scheduled_body import ScheduledBlock
from helion_pallas.targets.pallas.scheduled_plan import ScheduledPlan

# The aligned row groups that an output keeps for the next block of the same column.
_MAX_BOUNDARY_COUNT = 32


class ScheduledKernelEmitter:
    """Emits the kernel function of `plan`.

    Attributes:
        preserved: The outputs whose initial contents the kernel receives, through an alias.
        scratch_shapes: The allocation of each scratch parameter, by its name.
    """

    def __init__(self, plan: ScheduledPlan, config: Config, names: Names, interpret: bool) -> None:
        self.plan, self._schedule, self._names, self._interpret = (
            plan,
            plan.schedule,
            names,
            interpret,
        )
        self._block = ScheduledBlock(plan, names, config)
        self._block.is_interpreted = self._interpret
        self.preserved = [x for x in plan.outputs if not self._starts_uninitialized(x)]
        self.scratch_shapes: dict[str, str] = {}
        self._hbm_names = {
            x: names.create_name(f"{x.name}_hbm") for x in (*plan.inputs, *plan.outputs)
        }
        self._range_functions: dict[Hashable, str] = {}

    def emit_function(self, name: str) -> list[str]:
        """Return the lines of the kernel, and fill `scratch_shapes`."""
        plan, block = self.plan, self._block
        smem_names = [self._emit_table(table) for table in plan.tables]
        for scratch in find_nodes(Scratch, plan.launch.kernel.effects):
            shape = scratch.count, *map(self._schedule.get_size, get_scratch_shape(scratch))
            allocation = (
                f"pltpu.VMEM({shape}, {format_dtype(get_word_dtype(scratch.element.dtype))})"
            )
            block.array_names[scratch] = self._add_scratch(f"{scratch.name}_vmem", allocation)
        caches = [self._emit_cache(cache) for cache in plan.caches.values()]
        pipelines, output_pipelines = self._emit_pipelines()
        if pipelines:
            block.add_statement(format_bracketed("start_pipelines(", pipelines, ")"), None)
        block.emit_effects(plan.launch.kernel.effects)
        for pipeline in output_pipelines:
            block.add_statement(f"{pipeline}.finish_dmas()", None)
        for cache in caches:
            block.add_statement(f"{cache}.finish_dmas()", None)
        parameters = [
            *smem_names,
            *(self._hbm_names[x] for x in plan.inputs),
            *(self._names.create_name(f"{x.name}_aliased") for x in self.preserved),
            *(self._hbm_names[x] for x in plan.outputs),
            *self.scratch_shapes,
        ]
        return format_function(name, parameters, block.lines)

    def _starts_uninitialized(self, buffer: Buffer) -> bool:
        cache = self.plan.caches.get(buffer)
        return cache.starts_uninitialized if cache else self.plan.starts_uninitialized(buffer)

    def _add_scratch(self, name: str, allocation: str) -> str:
        name = self._names.create_name(name)
        self.scratch_shapes[name] = allocation
        return name

    def _emit_object(self, name: str, constructor: str, arguments: Sequence[str]) -> str:
        self._block.add_statement(
            format_bracketed(f"{name} = {constructor}(", arguments, ")", margin=4), None
        )
        return name

    def _list_fill_options(self, buffer: Buffer) -> list[str]:
        fill = self.plan.get_fill(buffer)
        return (
            [f"fill={format_jax_literal(fill.value)}"]
            if fill and self._starts_uninitialized(buffer)
            else []
        )

    def _emit_table(self, table: Buffer) -> str:
        ref, name = (
            self._names.create_name(f"{table.name}_smem"),
            self._names.create_name(table.name),
        )
        self._emit_object(name, "Table", [ref, str(table.shape), format_dtype(table.dtype)])
        for access in self._schedule.tree.axis_indices:
            if is_table_read(access, [table]):
                self._block.array_names[access] = name
        return ref

    def _emit_cache(self, cache: CachePlan) -> str:
        buffer, name = cache.buffer, self._names.create_name(cache.buffer.name)
        sizes = [str(cache.slot_count), str(cache.line_shape), format_dtype(cache.operand.dtype)]
        if cache.starts_uninitialized:
            sizes.append(f"bitmap_line_count={math.prod(cache.line_counts)}")
        lines = self._add_scratch(
            f"{buffer.name}_lines", f"CacheLines.allocate({', '.join(sizes)})"
        )
        arguments = [self._hbm_names[buffer], lines, format_dtype(buffer.dtype)]
        if cache.stream_axis is not None:
            arguments.append(f"stream_axis={cache.stream_axis}")
        if buffer in self.plan.outputs:
            arguments += ["is_written=True", *self._list_fill_options(buffer)]
        if not self._interpret:
            arguments.append(f"padded_shape={self.plan.get_padded_shape(buffer)}")
        for access in self._schedule.cached_accesses:
            if access.buffer is buffer:
                self._block.array_names[access] = name
        return self._emit_object(name, "Cache", arguments)

    def _emit_pipelines(self) -> tuple[list[str], list[str]]:
        """Emit each buffer and pipeline. Return all the pipelines, and those that write."""
        allocations, block = self._schedule.allocations, self._block
        shared_levels = {
            x for a in allocations if a.block_map.levels[1:] for x in a.block_map.levels
        }
        block.segment_skipping_loops = {
            x for x in self._schedule.tree.loops.values() if x.sparsity
        } - shared_levels
        # Inputs that take the same blocks, such as K and V, share a pipeline.
        groups: dict[Hashable, list[Allocation]] = defaultdict(list)
        for allocation in allocations:
            block_map = allocation.block_map
            key: Hashable = block_map
            if block_map.levels and block_map.mode is Mode.READ:
                ranges = tuple(block_map.ranges.values())
                key = block_map.levels, ranges, allocation.slot_count, allocation.merge_limit
            groups[key].append(allocation)

        pipelines, output_pipelines = [], []
        for group in groups.values():
            block_map, buffers = group[0].block_map, [self._emit_buffer(x) for x in group]
            name = self._names.create_name(f"{'_'.join(buffers)}_pipeline")
            if not block_map.levels:
                self._emit_resident_pipeline(name, buffers[0], block_map)
            elif block_map.mode is Mode.READ:
                self._emit_input_pipeline(name, buffers, group)
            else:
                self._emit_output_pipeline(name, buffers[0], group[0])
            acquired = (
                block.segment_pipelines if block_map.is_segmented else block.iteration_pipelines
            )
            for level in block_map.levels:
                acquired[level].append(name)
            pipelines.append(name)
            if block_map.mode is not Mode.READ:
                output_pipelines.append(name)
        return pipelines, output_pipelines

    def _emit_buffer(self, allocation: Allocation) -> str:
        plan, block_map = self.plan, allocation.block_map
        buffer, name = block_map.buffer, self._names.create_name(block_map.buffer.name)
        operand, shape = (
            plan.get_operand_type(buffer),
            plan.get_slot_shape(block_map, allocation.shape),
        )
        allocate = (
            f"BlockSlots.allocate({allocation.slot_count}, {shape}, {format_dtype(operand.dtype)})"
        )
        slots = self._add_scratch(f"{buffer.name}_slots", allocate)
        arguments = [
            self._hbm_names[get_source(buffer)],
            slots,
            format_dtype(buffer.dtype),
            f"row_granularity={plan.row_granularity}",
        ]
        added_axis_count = len(operand.shape) - len(buffer.shape)
        if block_map.ranges:
            arguments.append(f"block_axes={[axis + added_axis_count for axis in block_map.ranges]}")
        if static_sizes := self._find_static_sizes(block_map):
            arguments.append(f"static_sizes={static_sizes}")
        if not self._interpret:
            arguments.append(f"padded_shape={plan.get_padded_shape(buffer)}")
        if block_map.mode is Mode.WRITE:
            arguments.append("is_overwritten=True")
        if isinstance(buffer, GatheredRows):
            arguments.append(f"gather={self._format_gather(name, buffer)}")
        self._block.array_names |= dict.fromkeys(block_map.accesses, name)
        constructor = "HeadBlockBuffer" if plan.has_head_layout(block_map) else "BlockBuffer"
        return self._emit_object(name, constructor, arguments)

    def _format_gather(self, name: str, rows: GatheredRows) -> str:
        parameters: dict[Node, str] = {x: self._names.create_name(x.name) for x in rows.variables}
        function = self._block.define_expression(f"get_{name}_row", parameters, rows.row)
        return f"RowGather({function}, {rows.shape}, axis={rows.axis}, page_size={rows.page_size})"

    def _is_in_bounds(self, block_map: BlockMap, axis: int) -> bool:
        return all(self._schedule.tree.is_in_bounds(x, axis) for x in block_map.accesses)

    def _find_static_sizes(self, block_map: BlockMap) -> dict[int, int]:
        """Return the size of each axis, but the stream axis, whose blocks are aligned and whole."""
        schedule, sizes = self._schedule, {}
        for axis, axis_range in list(block_map.ranges.items())[1:]:
            tile, granularity = (
                axis_range.tile,
                schedule.hardware.get_alignments(block_map.buffer)[axis],
            )
            size = axis_range.upper - axis_range.lower + (schedule.get_size(tile) if tile else 0)
            is_aligned = (
                math.gcd(schedule.get_divisor(axis_range.build_bounds()[0]), size) % granularity
                == 0
            )
            if (
                is_aligned
                and self._is_in_bounds(block_map, axis)
                and not (tile and schedule.has_partial_tiles(tile))
            ):
                sizes[axis] = size
        return sizes

    def _emit_resident_pipeline(self, name: str, buffer_name: str, block_map: BlockMap) -> None:
        buffer, arguments = block_map.buffer, [buffer_name]
        if block_map.mode is not Mode.READ:
            if block_map.mode is Mode.WRITE or self._starts_uninitialized(buffer):
                arguments.append("is_read=False")
            arguments.append("is_written=True")
        if block_map.mode is Mode.ACCUMULATE:
            arguments += self._list_fill_options(buffer)
        self._emit_object(name, "ResidentPipeline", arguments)

    def _emit_input_pipeline(
        self, name: str, buffer_names: Sequence[str], group: Sequence[Allocation]
    ) -> None:
        block_map, slot_count, _, merge_limit = group[0]
        loops = self._list_cursor_loops(block_map)
        allocate = f"PrefetchState.allocate({len(block_map.ranges)}, {slot_count}, {len(loops)})"
        arguments = [
            f"[{', '.join(buffer_names)}]",
            self._add_scratch(f"{name}_state", allocate),
            format_bracketed("[", loops, "]", margin=8),
            self._define_block_function(buffer_names[0], [x.block_map for x in group]),
            f"merge_limit={merge_limit}",
        ]
        self._emit_object(name, "InputPipeline", arguments)

    def _emit_output_pipeline(self, name: str, buffer_name: str, allocation: Allocation) -> None:
        plan, block_map = self.plan, allocation.block_map
        buffer, columns = block_map.buffer, list(block_map.ranges.items())[1:]
        column_sizes = [self._schedule.get_size(x.tile or 1) for _, x in columns]
        lengths = [buffer.type.static_shape[axis] for axis, _ in columns]
        column_count = math.prod(
            math.ceil(n / size) for n, size in zip(lengths, column_sizes, strict=True)
        )
        sizes = [str(len(block_map.ranges)), str(allocation.slot_count), str(column_count)]
        if block_map.mode is Mode.WRITE and self._has_shared_row_groups(block_map):
            shape = list(allocation.shape)
            shape[block_map.stream_axis] = self._schedule.hardware.get_alignments(buffer)[
                block_map.stream_axis
            ]
            boundaries = (
                min(column_count, _MAX_BOUNDARY_COUNT),
                *plan.get_slot_shape(block_map, shape),
            )
            sizes += [str(boundaries), format_dtype(plan.get_operand_type(buffer).dtype)]
        state = self._add_scratch(f"{name}_state", f"WriteBackState.allocate({', '.join(sizes)})")
        arguments = [buffer_name, state, self._define_block_function(buffer_name, [block_map])]
        if columns:
            arguments.append(f"column_sizes={column_sizes}")
        arguments.append(f"merge_limit={allocation.merge_limit}")
        if self._starts_uninitialized(buffer):
            arguments += ["starts_uninitialized=True", *self._list_fill_options(buffer)]
        self._emit_object(name, "OutputPipeline", arguments)

    def _has_shared_row_groups(self, block_map: BlockMap) -> bool:
        """Return whether a block can start or stop inside an aligned row group with other rows."""
        schedule, axis = self._schedule, block_map.stream_axis
        stream, granularity = (
            block_map.ranges[axis],
            schedule.hardware.get_alignments(block_map.buffer)[axis],
        )
        if stream.tile is None:
            return math.gcd(*map(schedule.get_divisor, stream.build_bounds())) % granularity != 0
        length = block_map.buffer.type.static_shape[axis]
        covers_axis = get_static_range(schedule.tree.loops[stream.tile]) == range(length)
        is_aligned = schedule.get_divisor(stream.build_bounds()[0]) % granularity == 0
        return granularity > 1 and not (
            covers_axis and is_aligned and not stream.base and stream.lower == 0
        )

    def _define_block_function(self, buffer_name: str, block_maps: Sequence[BlockMap]) -> str:
        """Define the function from an iteration's indices to the bounds of its block."""
        level = block_maps[0].levels[0]
        parameters = self._block.list_index_names([*self._schedule.tree.get_path(level), level])
        body, pairs = self._block.create_nested_block(parameters), []
        for position, axis_range in enumerate(block_maps[0].ranges.values()):
            bounds = body.emit_values(axis_range.build_bounds())
            if not all(self._is_in_bounds(x, list(x.ranges)[position]) for x in block_maps):
                bounds = [f"clamp_position({bound})" for bound in bounds]
            pairs.append(format_tuple(bounds))
        body.add_statement(format_bracketed("return [", pairs, "]"), None)
        return self._block.define_function(f"get_{buffer_name}_block", parameters.values(), body)

    def _list_cursor_loops(self, block_map: BlockMap) -> list[str]:
        """Return a `CursorLoop` for each loop and condition around the level of `block_map`."""
        schedule, level = self._schedule, block_map.levels[0]
        path, cursor_loops = [*schedule.tree.get_path(level), level], []
        for depth, loop in enumerate(path):
            if loop.condition:
                cursor_loops.append(self._format_repetition("branch", path[:depth], loop.condition))
                continue
            first_row, options = self._block.get_first_row(loop), ""
            is_segmented = loop is level and block_map.is_segmented
            if isinstance(loop.index, Tile):
                tiling = schedule.tilings[loop.index]
                options = f", tile_size={tiling.segment_size if is_segmented else tiling.size}"
                if is_segmented and block_map.levels[1:]:
                    # Later passes find a loop's only segment in its slot, so the cursor skips them.
                    is_long = build.apply(
                        "greater", build.apply("subtract", loop.end, first_row), tiling.segment_size
                    )
                    pass_count = build.apply("where", is_long, len(block_map.levels), 1)
                    cursor_loops.append(self._format_repetition("pass", path[:depth], pass_count))
            if loop not in self._range_functions:
                name = f"get_{loop.index.name}_range"
                self._range_functions[loop] = self._define_range(
                    name, path[:depth], first_row, loop.end
                )
            cursor_loops.append(f"CursorLoop({self._range_functions[loop]}{options})")
            if loop.sparsity and (loop in self._block.segment_skipping_loops or not is_segmented):
                name = f"nonempty_{loop.index.name}"
                cursor_loops.append(
                    self._format_repetition(
                        name, path[: depth + 1], loop.sparsity.is_nonempty_block
                    )
                )
        return cursor_loops

    def _format_repetition(self, name: str, outer_loops: Sequence[Loop], count: Value) -> str:
        """Return a `CursorLoop` with no index that runs `count` times. `count` may be boolean."""
        key = count, tuple(outer_loops)
        if key not in self._range_functions:
            end = build.apply("where", count, 1, 0) if count.dtype is DType.BOOL else count
            zero = build.make_const(0, end.dtype)
            self._range_functions[key] = self._define_range(
                f"get_{name}_range", outer_loops, zero, end
            )
        return f"CursorLoop({self._range_functions[key]}, has_index=False)"

    def _define_range(
        self, name: str, outer_loops: Sequence[Loop], begin: Value, end: Value
    ) -> str:
        parameters = self._block.list_index_names(outer_loops)
        return self._block.define_expression(name, parameters, begin, end)

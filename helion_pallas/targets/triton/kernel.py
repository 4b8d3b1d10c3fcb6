"""Emit the Triton kernel of any loop nest: one program for each iteration of its grid."""

import math
from collections.abc import Iterable, Sequence

from helion_pallas.ir.direct import Gather, IndexedAccess, Print, Scatter
from helion_pallas.ir.graph import find_nodes, walk_nodes
from helion_pallas.ir.indices import get_static_range, is_branch, is_const
from helion_pallas.ir.names import Names
from helion_pallas.ir.nodes import BlockMaskQuery, Const, Dot, Loop, LoopResult, Node, Tile, Value
from helion_pallas.targets.code import (
    format_bracketed,
    format_function,
    format_targets,
    format_tuple,
    indent_lines,
)
from helion_pallas.targets.ordered_block import OrderedBlock
from helion_pallas.targets.triton.device_code import KernelContext, ValueEmitter, delinearize_index
from helion_pallas.targets.triton.grid import (
    DECODE_PROGRAMS,
    Grid,
    build_reversal_condition,
    contains_tile_loop,
    find_body_nodes,
    get_static_length,
)

_SWIZZLE_ROWS = 8
# If the loop-carried values or the matmul results need more registers than these, a thread has none
# left for hoisted values.
_MAX_STATE_REGISTERS, _MAX_PRODUCT_REGISTERS = 128, 256


class KernelEmitter(OrderedBlock, ValueEmitter):
    """Emits the kernel `name`. `function_names` has the names of the module's functions."""

    def __init__(
        self, name: str, function_names: Names, names: Names, context: KernelContext
    ) -> None:
        super().__init__(names, context)
        self._name, self._function_names = name, function_names
        self.predicates: list[list[str]] = []
        """The functions that the kernel passes to `find_next_block_ranges`."""

    def emit_grid(self, grid: Grid, work_list: str | None) -> None:
        """Emit the kernel's body, which reads the parameter `work_list` for any dynamic loop.

        If `work_list` is None, each sequence has `DECODE_PROGRAMS` programs.
        """
        counts = [*map(self.tiling.count_static_iterations, grid.static_loops)]
        if not grid.dynamic_loops:
            iterations = delinearize_index("tl.program_id(0)", counts[1:])
            if self._should_swizzle(grid.loops[-2:], counts):
                iterations[-2:] = self._emit_swizzle(iterations[-2:], map(str, counts[-2:]))
            self._emit_program(grid, dict(zip(grid.loops, iterations, strict=True)))
            return
        item, *iterations = delinearize_index("tl.program_id(0)", counts)
        if self._should_swizzle([grid.dynamic_loops[-1], *grid.static_loops], counts):
            sizes = f"tl.num_programs(0) // {counts[0]}", str(counts[0])
            item, *iterations = self._emit_swizzle([item, *iterations], sizes)
        sequence, begin, end, index = map(
            self.names.create_name, ("sequence", "item_begin", "item_end", "iteration")
        )
        if work_list:
            loaded = f"{sequence}, {begin}, {end} = load_work_item({work_list}, {item})"
            self.add_statement(loaded, None)
            body, limits = self.create_nested_block({}), f"{begin}, {end}"
            body.enter_sequence(grid.sequence_loops, sequence)
        else:
            count = f"(tl.num_programs(0) // {DECODE_PROGRAMS * math.prod(counts)})"
            self.add_statement(f"{sequence}, {begin} = {item} % {count}, {item} // {count}", None)
            self.enter_sequence(grid.sequence_loops, sequence)
            trip_count = " * ".join(map(self.format_trip_count, grid.dynamic_loops))
            body, limits = self.create_nested_block({}), f"{begin}, {trip_count}, {DECODE_PROGRAMS}"
        iterations += delinearize_index(
            index, [*map(body.format_trip_count, grid.dynamic_loops[1:])]
        )
        loops = *grid.static_loops, *grid.dynamic_loops
        body._emit_program(grid, dict(zip(loops, iterations, strict=True)))
        self.lines += [
            "# This loop usually has one iteration, so it is neither pipelined nor hoisted from.",
            f"for {index} in tl.range({limits}, num_stages=1, disable_licm=True):",
            *indent_lines(body.lines),
        ]

    def _should_swizzle(self, loops: Sequence[Loop], counts: Sequence[int]) -> bool:
        """Return whether `loops` tile a matmul's result that has too many columns to stay in L2."""
        is_matrix = len(loops) == 2 and all(x.index in self.tiling.matrix_dims for x in loops)
        return is_matrix and counts[-1] > 2 * _SWIZZLE_ROWS

    def _emit_swizzle(self, coordinates: Sequence[str], sizes: Iterable[str]) -> list[str]:
        """Reorder a grid of two `sizes`, so that concurrent programs share rows and columns."""
        names = [self.names.create_name(x) for x in ("grid_row", "grid_column")]
        arguments = [*coordinates, *sizes, str(_SWIZZLE_ROWS)]
        call = format_bracketed(f"{format_targets(names)} = tl.swizzle2d(", arguments, ")")
        self.add_statement(call, None)
        return names

    def _emit_program(self, grid: Grid, iterations: dict[Loop, str]) -> None:
        """Enter the given iteration of each loop in `iterations`, and emit the grid's body."""
        for loop in grid.loops:
            if (iteration := iterations.get(loop)) is None:
                continue
            if condition := build_reversal_condition(loop, grid):
                reversed_iteration = f"{self.format_trip_count(loop)} - 1 - {iteration}"
                is_reversed = self.compute_variable(condition, "is_reversed")
                iteration = f"tl.where({is_reversed}, {reversed_iteration}, {iteration})"
            self.enter_iteration(loop, iteration)
        self.emit_effects(grid.loops[-1].effects)

    def _get_dependences(self, node: Node) -> Iterable[Node]:
        if isinstance(node, Loop) and node.sparsity:
            return (*super()._get_dependences(node), *node.sparsity.get_operands())
        return super()._get_dependences(node)

    def get_address_operands(self, access: IndexedAccess) -> Iterable[Node]:
        is_block = access in self.context.block_accesses
        return (self.lower_block if is_block else self.lower_pointers)(access).operands

    def emit_store(self, scatter: Scatter) -> None:
        value = self._format_typed(scatter.value)
        if self.context.is_emulated(scatter.buffer.dtype):
            value = f"encode_float8_e4m3({value})"
        if scatter in self.context.block_accesses:
            arguments = [self.format_code(self.lower_block(scatter)), value]
            self.add_statement(
                format_bracketed("store_block(", arguments, ")", 8), scatter.location
            )
            return
        pointers, mask = (
            self.format_code(self.lower_pointers(scatter)),
            self.format_code(self.lower_mask(scatter)),
        )
        arguments = [pointers, value, *filter(None, [mask])]
        function = f"tl.atomic_{scatter.atomic}" if scatter.atomic else "tl.store"
        if scatter.expected:
            function, array = "compare_and_swap", self.context.arrays[scatter.buffer]
            arguments = [
                array,
                pointers,
                self._format_typed(scatter.expected),
                arguments[1],
                mask or "True",
            ]
        elif scatter.atomic not in (None, "xchg") and not scatter.old_value:
            # Any other atomic may be a lock or a counter, which orders the accesses around it.
            arguments.append('sem="relaxed"')
        text = format_bracketed(f"{function}(", arguments, ")", margin=8)
        if scatter.old_value:
            self.assign_variable(scatter.old_value, text, scatter.location)
        else:
            self.add_statement(text, scatter.location)

    def format_print(self, node: Print) -> str:
        # Triton accepts only printable ASCII.
        prefix = repr(node.prefix.encode("unicode_escape").decode())
        if node.value is None:
            return f"print_text({prefix})"
        value = self._format_typed(node.value)
        if node.high_word:
            high_word = f"tl.cast({self._format_typed(node.high_word)}, tl.int64) << 32"
            value = f"({high_word}) | tl.cast({value}, tl.uint32).to(tl.int64)"
        for axis in range(len(node.value.shape)):
            if mask := self._format_padding_mask(node.value.shape, axis):
                value = f"tl.where({mask}, {value}, 0)"
        return f"tl.device_print({prefix}, {value})"

    def emit_barrier(self, access: IndexedAccess) -> None:
        # The next access to the element may be from another thread.
        if self.summary.use_counts[access.buffer] > 1:
            self.add_statement("tl.debug_barrier()", None)

    def _format_typed(self, value: Value) -> str:
        is_literal = isinstance(value, Const)
        return self.format_code(self.lower_splat(value, ())) if is_literal else self.get_text(value)

    def _emit_loop(self, loop: Loop) -> None:
        variables: dict[Node, str] = {}
        for variable, initial, result in zip(
            loop.iter_args, loop.init_args, loop.yields, strict=True
        ):
            if result is variable and self.get_text(initial).isidentifier():
                variables[variable] = self.get_text(initial)
            else:
                variables[variable] = name = self.names.create_name(variable.name)
                self.add_statement(f"{name} = {self._format_typed(initial)}", loop.location)
        if loop.condition:
            lines = self._emit_conditional(loop, loop.condition, variables)
        else:
            lines = self._emit_for(loop, variables)
        self.add_statement("\n".join(lines), loop.location)
        for variable in loop.iter_args:
            self.bind_node(variable, variables[variable])
        self.bind_node(loop, "")

    def _emit_conditional(
        self, loop: Loop, condition: Value, variables: dict[Node, str]
    ) -> list[str]:
        test, body = self.create_nested_block(variables), self.create_nested_block(variables)
        header = f"{'if' if is_branch(loop) else 'while'} {test.emit_values([condition])[0]}:"
        assert not test.lines, "the condition of a loop must be one expression"
        body._emit_iteration(loop, loop.yields)
        return [header, *indent_lines(body.lines)]

    def _emit_for(self, loop: Loop, variables: dict[Node, str]) -> list[str]:
        """Return `loop` as loops over ranges of blocks, so that full blocks need no mask."""
        (begin, end), step = self.compute_bounds(loop), self.tiling.get_step(loop)
        create_name, length = self.names.create_name, get_static_length(loop)

        def emit_range(begin: str, end: str, yields: Sequence[Value], is_full: bool) -> list[str]:
            return self._emit_range(loop, variables, yields, begin, end, is_full)

        if sparsity := loop.sparsity:
            full_begin, partial_begin, partial_end = (
                create_name(x) for x in ("full_begin", "partial_begin", "partial_end")
            )
            arguments = [partial_end, end, str(step), *self._define_predicates(loop)]
            opening = f"{full_begin}, {partial_begin}, {partial_end} = find_next_block_ranges("
            body = format_bracketed(opening, arguments, ")").split("\n")
            if not is_const(sparsity.is_full_block, False):
                body += emit_range(full_begin, partial_begin, sparsity.unmasked_yields, True)
            body += emit_range(partial_begin, partial_end, loop.yields, False)
            return [
                f"{partial_end} = {begin}",
                f"while {partial_end} < {end}:",
                *indent_lines(body),
            ]
        needs_no_peeling = length is not None and (length < step or length % step == 0)
        if step == 1 or needs_no_peeling or loop.effects or contains_tile_loop(loop):
            return emit_range(begin, end, loop.yields, False)
        tail_begin = create_name("tail_begin")
        return [
            f"{tail_begin} = {end} - (tl.maximum({end}, {begin}) - {begin}) % {step}",
            *emit_range(begin, tail_begin, loop.yields, True),
            *self._emit_range(loop, variables, loop.yields, tail_begin, end, False, is_tail=True),
        ]

    def _emit_range(
        self,
        loop: Loop,
        variables: dict[Node, str],
        yields: Sequence[Value],
        begin: str,
        end: str,
        is_full: bool,
        is_tail: bool = False,
    ) -> list[str]:
        """Return a `for` statement over the part `[begin, end)` of `loop`."""
        body, step = self.create_nested_block(variables), self.tiling.get_step(loop)
        body.names = self.names.create_scope()
        name = body.get_index_name(loop)
        limits = f"{begin}, {end}" + f", {step}" * (step > 1)
        options = self._format_loop_options(loop, is_tail)
        iterable = f"tl.range({limits}, {options})" if options else f"range({limits})"
        header = f"for {name} in {iterable}:"
        inner = _match_sole_grid_loop(loop, yields) if isinstance(loop.index, Tile) else None
        if inner:  # Triton pipelines only an innermost loop, so the two are collapsed into one.
            count, index = (
                self.tiling.count_static_iterations(inner),
                body.names.create_name("step"),
            )
            header = f"for {index} in range(count_iterations({begin}, {end}, {step}) * {count}):"
            outer_iteration, inner_iteration = delinearize_index(index, [count])
            body.add_statement(f"{name} = {begin} + {outer_iteration} * {step}", None)
            body.enter_iteration(inner, inner_iteration)
            for variable, initial in zip(inner.iter_args, inner.init_args, strict=True):
                body.bind_node(variable, variables[initial])
        body.bind_index(loop, name, end, is_full)
        body._emit_iteration(inner or loop, inner.yields if inner else yields)
        return [header, *indent_lines(body.lines)]

    def _format_loop_options(self, loop: Loop, is_tail: bool) -> str:
        """Return the `tl.range` options of `loop`, or of its tail, which has one iteration."""
        # Hoisted address arithmetic occupies registers, most of all for gathered rows.
        nodes, count_registers = find_body_nodes(loop), self.tiling.count_registers
        has_masked_load = any(isinstance(x, Gather) and x.mask for x in nodes)
        has_register_pressure = (
            count_registers(loop.iter_args) >= _MAX_STATE_REGISTERS
            or count_registers(x for x in nodes if isinstance(x, Dot)) > _MAX_PRODUCT_REGISTERS
        )
        disables_licm = has_masked_load and (is_tail or has_register_pressure)
        return ", ".join(["num_stages=1"] * is_tail + ["disable_licm=True"] * disables_licm)

    def _emit_iteration(self, loop: Loop, yields: Sequence[Value]) -> None:
        """Emit the effects of `loop`, and assign `yields` to its loop-carried variables."""
        self.emit_effects(loop.effects)
        updates = {
            x: value for x, value in zip(loop.iter_args, yields, strict=True) if value is not x
        }
        if updates:
            values = format_targets(self.emit_values([*updates.values()]))
            self.add_statement(f"{format_targets([*map(self.get_text, updates)])} = {values}", None)
        elif not self.lines:
            self.add_statement("pass", None)

    def _define_predicates(self, loop: Loop) -> list[str]:
        """Define the block predicates of `loop` as functions of a range of rows.

        Returns the names of the two functions, and the tuple of their further arguments.
        """
        assert loop.sparsity
        predicates = {
            "is_nonempty": loop.sparsity.is_nonempty_block,
            "is_full": loop.sparsity.is_full_block,
        }

        def is_invariant(node: Node) -> bool:
            return loop.index not in node.free

        captured = []
        for node in walk_nodes(predicates.values(), is_invariant, self._get_dependences):
            if isinstance(node, Value) and is_invariant(node) and not isinstance(node, Const):
                captured.append(self.compute_variable(node, "bound"))
        for query in find_nodes(BlockMaskQuery, predicates.values()):
            tiles = [x for x in (query.rows, query.columns) if x is not loop.index]
            captured += [name for tile in tiles for name in self.context.tile_bounds[tile]]
            captured.append(self.context.mask_tables[query.mask])
        captured = list(dict.fromkeys(captured))
        parameters = [*self.context.tile_bounds[loop.index], *captured]
        names = []
        for suffix, predicate in predicates.items():
            body = self.create_nested_block({loop.index: ""})
            body.add_statement(f"return tl.cast({body.emit_values([predicate])[0]}, tl.int1)", None)
            name = self.names.create_name(f"{self._name}_{suffix}")
            names.append(self._function_names.create_name(name))
            self.predicates.append(
                ["@triton.jit", *format_function(names[-1], parameters, body.lines)]
            )
        return [*names, format_tuple(captured)]


def _match_sole_grid_loop(loop: Loop, yields: Sequence[Value]) -> Loop | None:
    """Return the static `hl.grid` loop that is the whole body of `loop`, or None."""
    updates = {x: value for x, value in zip(loop.iter_args, yields, strict=True) if value is not x}
    first_result = next(iter(updates.values()), None)
    if loop.effects or not isinstance(first_result, LoopResult):
        return None
    inner = first_result.loop
    if isinstance(inner.index, Tile) or inner.condition or not get_static_range(inner):
        return None
    for variable, value in updates.items():
        if not (isinstance(value, LoopResult) and value.loop is inner):
            return None
        if inner.init_args[value.position] is not variable:
            return None
    uses_outer_state = any(not value.free.isdisjoint(updates) for value in inner.yields)
    return None if uses_outer_state or len(updates) != len(inner.iter_args) else inner

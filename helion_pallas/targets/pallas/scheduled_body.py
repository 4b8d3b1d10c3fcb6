"""Emit the loops of a scheduled nest."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from helion_pallas.config import Config
from helion_pallas.ir import build
from helion_pallas.ir.host import get_fill_value
from helion_pallas.ir.indices import is_branch, is_const
from helion_pallas.ir.names import Names
from helion_pallas.ir.nest import get_tile
from helion_pallas.ir.nodes import (
    Elementwise,
    Loop,
    Node,
    Tile,
    Value,
)
from helion_pallas.schedule.nest import NestSchedule
from helion_pallas.targets.code import (
    ATOM,
    Code,
    format_bracketed,
    format_function,
    format_targets,
)
from helion_pallas.targets.pallas.scheduled_plan import ScheduledPlan
from helion_pallas.targets.pallas.scheduled_values import ScheduledValueBlock


class ScheduledBlock(ScheduledValueBlock):
    """Emits one function inside the kernel of `plan`, with its loops.

    Attributes:
        segment_pipelines: For a tile loop, the pipelines that each of its segments acquires.
        iteration_pipelines: For any loop, the pipelines that each of its iterations acquires.
        segment_skipping_loops: The loops that skip a whole segment if its mask is empty.
    """

    def __init__(self, plan: ScheduledPlan, names: Names, config: Config) -> None:
        super().__init__(plan, names, config)
        tree = self.schedule.tree
        self.segment_pipelines: dict[Loop, list[str]] = defaultdict(list)
        self.iteration_pipelines: dict[Loop, list[str]] = defaultdict(list)
        self.segment_skipping_loops: set[Loop] = set()
        self._inlined_loops: Sequence[Loop] = ()
        self._first_rows = {
            x: _build_first_row(loop, self.schedule) for x, loop in tree.loops.items()
        }

    def get_first_row(self, loop: Loop) -> Value:
        """Return the position at which `loop` starts, which is early if it has an alignment."""
        return self._first_rows[loop.index]

    def list_index_names(self, loops: Iterable[Loop]) -> dict[Node, str]:
        """Return the variable of the index of each of `loops` that is not a branch."""
        return {x.index: self.index_names[x.index] for x in loops if not x.condition}

    def define_function(
        self, name: str, parameters: Iterable[str], body: ScheduledBlock, loop: Loop | None = None
    ) -> str:
        """Add a function with the lines of `body`, and return its unique name."""
        name = self.names.create_name(name)
        if self.lines and self.lines[-1]:
            self.lines.append("")
        lines = format_function(name, list(parameters), body.lines)
        self.add_statement("\n".join([*lines, ""]), loop.location if loop else None)
        return name

    def lower_node(self, node: Node) -> Code:
        match node:
            case Elementwise("add", (x, y)) if x.shape == y.shape and any(
                map(self._is_zero, (x, y))
            ):
                return Code("{}", [y if self._is_zero(x) else x], needs=[ATOM])
        return super().lower_node(node)

    def _is_zero(self, value: Value) -> bool:
        """Return whether `value` is a variable of an inlined loop whose initial value is zero."""
        for loop in self._inlined_loops:
            if value in loop.iter_args:
                fill = get_fill_value(loop.init_args[loop.iter_args.index(value)])
                return fill is not None and fill.value == 0
        return False

    def _get_dependences(self, node: Node) -> Iterable[Node]:
        if not isinstance(node, Loop) or node in self._inlined_loops:
            return super()._get_dependences(node)
        predicates = [node.sparsity.is_nonempty_block] if node.sparsity else []
        return (*super()._get_dependences(node), self.get_first_row(node), *predicates)

    def _emit_loop(self, loop: Loop) -> None:
        if loop in self._inlined_loops:
            self._inline_loop(loop)
            return
        state_names: dict[Node, str] = {x: self.names.create_name(x.name) for x in loop.iter_args}
        parameters = self.list_index_names([loop]) | state_names
        body = self.create_nested_block(parameters)
        body.acquire_blocks(loop, self.iteration_pipelines)
        body.emit_loop_body(loop)
        results = format_targets(body.emit_values(loop.yields))
        if results or not body.lines:
            body.add_statement(f"return {results}".rstrip(), None)
        body_name = (
            f"run_{parameters.get(loop.index, 'branch' if is_branch(loop) else 'iteration')}"
        )
        body_name = self.define_function(body_name, parameters.values(), body, loop)

        options = []
        if loop.condition is None:
            driver, arguments = (
                "run_range_loop",
                [self.get_text(self.get_first_row(loop)), self.get_text(loop.end)],
            )
            if isinstance(loop.index, Tile):
                arguments.append(str(self.schedule.get_size(loop.index)))
                driver = "run_segmented_loop" if loop in self.segment_pipelines else "run_tile_loop"
                options = self._list_tile_options(loop, loop.index)
            elif factor := self.schedule.unroll_factors.get(loop.index):
                options = [f"unroll={factor}"]
        elif is_branch(loop):
            driver, arguments = "run_if", [self.get_text(loop.condition)]
        else:
            driver, arguments = (
                "run_while_loop",
                [self.define_expression("should_continue", parameters, loop.condition)],
            )
        arguments += [body_name, *map(self.get_text, loop.init_args), *options]
        targets = f"{format_targets(list(state_names.values()))} = " if state_names else ""
        self.add_statement(format_bracketed(f"{targets}{driver}(", arguments, ")"), loop.location)
        for variable, name in state_names.items():
            self.bind_node(variable, name)
        self.bind_node(loop, "")

    def emit_loop_body(self, parent: Loop) -> None:
        """Emit the effects of `parent`, in two versions if its inner loops are versioned."""
        tree, tilings = self.schedule.tree, self.schedule.tilings
        versioned_loops = (tree.loops[tile] for tile, x in tilings.items() if x.is_versioned)
        loops = [loop for loop in versioned_loops if tree.get_path(loop)[-1] is parent]
        if not loops:
            self.emit_effects(parent.effects)
            return
        first, tile = loops[0], get_tile(loops[0])
        bounds = [self.get_first_row(first), first.end, first.begin]
        first_row, end, begin = self.emit_values(bounds)

        name, one_tile, any_length = (
            self.index_names[tile],
            self.create_nested_block({}),
            self.create_nested_block({}),
        )
        one_tile._inlined_loops = [*self._inlined_loops, *loops]
        for loop in loops[1:]:
            one_tile.add_statement(f"{self.index_names[loop.index]} = {name}", None)
        pipelines = (
            x
            for y in (self.segment_pipelines, self.iteration_pipelines)
            for loop in loops
            for x in y.get(loop, ())
        )
        one_tile.acquire_blocks(first, {first: list(dict.fromkeys(pipelines))})
        one_tile.emit_effects(parent.effects)
        any_length.emit_effects(parent.effects)
        arguments = [
            first_row,
            end,
            str(tilings[tile].size),
            self.define_function(f"run_one_{name}", [name], one_tile),
            self.define_function(f"run_any_{name}", [], any_length),
            f"tail_step={tilings[tile].tail_step}",
        ]
        if tilings[tile].alignment:
            arguments.append(f"valid_begin={begin}")
        self.add_statement(format_bracketed("run_by_length(", arguments, ")"), first.location)

    def _inline_loop(self, loop: Loop) -> None:
        """Emit the only iteration of `loop`, whose tile is a parameter of this function."""
        self.bind_node(loop.index, self.index_names[loop.index])
        for variable, value in zip(loop.iter_args, loop.init_args, strict=True):
            self._texts[variable] = self._texts[value]
        self.emit_loop_body(loop)
        for variable, text in zip(loop.iter_args, self.emit_values(loop.yields), strict=True):
            self.assign_variable(variable, text, None)
        self.bind_node(loop, "")

    def define_expression(self, name: str, parameters: dict[Node, str], *values: Value) -> str:
        """Add a function of `parameters` that returns `values`, and return its unique name."""
        body = self.create_nested_block(parameters)
        body.add_statement(f"return {', '.join(body.emit_values(values))}", None)
        return self.define_function(name, parameters.values(), body)

    def acquire_blocks(self, loop: Loop, pipelines: Mapping[Loop, Sequence[str]]) -> None:
        indices = ", ".join(
            self.list_index_names([*self.schedule.tree.get_path(loop), loop]).values()
        )
        for pipeline in pipelines.get(loop, ()):
            self.add_statement(f"{pipeline}.acquire_block({indices})", None)

    def _list_tile_options(self, loop: Loop, tile: Tile) -> list[str]:
        """Return the keyword arguments of the call that runs `loop`, and define their functions."""
        tiling, name, options = self.schedule.tilings[tile], self.index_names[tile], []
        if tiling.tail_step != tiling.size:
            options.append(f"tail_step={tiling.tail_step}")
        if tiling.alignment:
            options.append(f"valid_begin={self.get_text(loop.begin)}")
        if loop.sparsity:
            predicate = loop.sparsity.is_nonempty_block
            function = self.define_expression(f"is_nonempty_{name}", {tile: name}, predicate)
            options.append(f"is_nonempty={function}")
        if loop in self.segment_pipelines:
            body = self.create_nested_block({tile: name})
            body.acquire_blocks(loop, self.segment_pipelines)
            options.append(f"segment_size={tiling.segment_size}")
            options.append(f"acquire={self.define_function(f'acquire_{name}', [name], body)}")
            if loop in self.segment_skipping_loops:
                options.append("skips_segments=True")
        return options


def _build_first_row(loop: Loop, schedule: NestSchedule) -> Value:
    alignment = schedule.tilings[loop.index].alignment if isinstance(loop.index, Tile) else None
    if alignment is None:
        return loop.begin
    position = (
        loop.begin
        if is_const(alignment.offset, 0)
        else build.apply("add", loop.begin, alignment.offset)
    )
    early = build.apply(
        "subtract", loop.begin, build.apply("bitwise_and", position, alignment.granularity - 1)
    )
    first_row = build.apply("where", build.apply("less", loop.begin, loop.end), early, loop.end)
    return first_row.replace(name=f"{loop.index.name}_first_row")

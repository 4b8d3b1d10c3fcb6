"""Emit the tile scheduler: the kernel that writes the work list and fills the unwritten rows."""

import math

from helion_pallas.ir.build import apply
from helion_pallas.ir.indices import is_const
from helion_pallas.ir.names import Names
from helion_pallas.ir.nodes import Value
from helion_pallas.ir.ops import DType
from helion_pallas.targets.code import format_bracketed, format_function, format_tuple, indent_lines
from helion_pallas.targets.triton.device_code import KernelContext, ValueEmitter
from helion_pallas.targets.triton.fill import RowFill
from helion_pallas.targets.triton.grid import Grid, get_static_length, is_vectorizable
from helion_pallas.targets.triton.tiling import pad_size

_MIN_CHUNK_SIZE, _MAX_CHUNK_SIZE = 16, 1024
_MAX_FILL_PROGRAMS, _ELEMENTS_PER_FILL_PROGRAM = 128, 2**16


class SchedulerEmitter(ValueEmitter):
    """Emits the scheduler of a kernel. Its scalars are vectors, with a lane for each sequence.

    Attributes:
        chunk_size: The sequences that one program of the scheduler processes.
        fill_program_count: The programs of each chunk that fill rows. The others write work items.
        parameters: The kernel parameters that determine the ranges of the sequences.
    """

    def __init__(
        self, names: Names, context: KernelContext, grid: Grid, row_fill: RowFill | None
    ) -> None:
        super().__init__(names, context)
        self.grid = grid
        self.fill_values = row_fill.values if row_fill else {}
        sequence_count = math.prod(map(self.tiling.count_static_iterations, grid.sequence_loops))
        self.chunk_size = min(max(pad_size(sequence_count), _MIN_CHUNK_SIZE), _MAX_CHUNK_SIZE)
        element_count = sum(math.prod(x.type.static_shape) for x in self.fill_values)
        self.fill_program_count = min(
            math.ceil(element_count / _ELEMENTS_PER_FILL_PROGRAM), _MAX_FILL_PROGRAMS
        )
        # The lengths of the inner loops estimate the cost of an iteration of the grid.
        self._inner_loops = [
            loop
            for loop in (grid.inner_loops if grid.dynamic_loops else ())
            if get_static_length(loop) is None
            and is_vectorizable([loop.begin, loop.end], grid.sequence_loops)
        ]
        self._rows: list[Value] = []
        if row_fill:
            loop, offset, _ = row_fill
            self._rows = [loop.begin, apply("maximum", loop.begin, loop.end)]
            if not is_const(offset, 0):
                self._rows = [apply("add", bound, offset) for bound in self._rows]
        loops = *grid.dynamic_loops, *self._inner_loops
        bounds = [bound for loop in loops for bound in (loop.begin, loop.end)]
        self.parameters = context.find_parameters([*bounds, *self._rows])

    def _define_describe(self, name: str) -> list[str]:
        """Return the lines of the `describe` function that `support.work_list` specifies."""
        sequence = self.names.create_name("sequence")
        self.enter_sequence(self.grid.sequence_loops, sequence)
        count = " * ".join(map(self.format_trip_count, self.grid.dynamic_loops))
        cost = " + ".join(map(self.format_trip_count, self._inner_loops))
        results = [count or "0", cost or "0", *(self.emit_values(self._rows) or ("0", "0"))]
        zeros = self.names.create_name("zeros")
        self.add_statement(f"{zeros} = tl.zeros_like({sequence})", None)
        self.add_statement(
            format_bracketed("return (", [f"{zeros} + ({x})" for x in results], ")", 4), None
        )
        return ["@triton.jit", *format_function(name, [sequence, *self.parameters], self.lines)]

    def define_functions(self, name: str, describe: str) -> list[list[str]]:
        """Return the scheduler kernel `name`, and the function `describe` that it calls.

        The kernel takes the sequence count, `parameters`, each filled output with its row count,
        and then any work list with its capacity.
        """
        create_name = self.names.create_name
        sequence_count = create_name("sequence_count")
        sequences = sequence_count, describe, format_tuple(self.parameters), str(self.chunk_size)
        parameters, counts = [sequence_count, *self.parameters], [sequence_count]
        body = []
        for buffer, value in self.fill_values.items():
            array, row_count = self.context.arrays[buffer], create_name(f"{buffer.name}_row_count")
            parameters += [array, row_count]
            counts.append(row_count)
            (text,) = self.emit_values([value])
            text = f"to_bfloat16({text})" if value.dtype is DType.BFLOAT16 else text
            text = f"encode_float8_e4m3({text})" if self.context.is_emulated(value.dtype) else text
            fill = [array, row_count, text, str(self.fill_program_count), *sequences]
            body += format_bracketed("fill_unwritten_rows(", fill, ")", 8).split("\n")
        if self.grid.dynamic_loops:
            work_list, capacity = create_name("work_list"), create_name("capacity")
            parameters += [work_list, capacity]
            counts.append(capacity)
            program = f"tl.program_id(1) - {self.fill_program_count}"
            call = format_bracketed(
                "write_work_list(", [work_list, capacity, program, *sequences], ")", 8
            )
            header = f"if tl.program_id(1) < {self.fill_program_count}:"
            lines = call.split("\n")
            body = [header, *indent_lines(body), "else:", *indent_lines(lines)] if body else lines
        kernel = self.context.define_kernel(name, parameters, body, counts)
        return [kernel, self._define_describe(describe)]

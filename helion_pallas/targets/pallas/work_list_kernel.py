"""Emit a kernel whose pipeline copies contiguous ranges of rows."""

from helion_pallas.config import Config
from helion_pallas.ir import build
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.indices import is_const
from helion_pallas.ir.names import Names
from helion_pallas.ir.nest import get_trip_count
from helion_pallas.ir.nodes import Load, Loop, Node, Store, Value, Var
from helion_pallas.ir.ops import DType
from helion_pallas.targets.code import Code, format_bracketed, format_function
from helion_pallas.targets.jax_code import format_dtype, format_jax_literal
from helion_pallas.targets.pallas.memory import (
    RowAccess,
    get_head_index,
    get_operand_dtype,
    get_word_dtype,
)
from helion_pallas.targets.pallas.nest_emitter import NestEmitter, cast_from_word
from helion_pallas.targets.pallas.plan import LoopSizes, WorkListPlan
from helion_pallas.transforms.specialize_trip_count import specialize_trip_count


class WorkListEmitter(NestEmitter):
    """Names the refs of the kernel of `plan`, and emits the function that takes them."""

    def __init__(self, plan: WorkListPlan, config: Config, names: Names) -> None:
        self.plan, self.transposed, self.variants = plan, plan.transposed, plan.variants
        nest, memory, create_name = plan.nest, plan.memory, names.create_name
        tables = {table: create_name(table.name) for table in memory.tables}
        super().__init__(nest, config, names, tables, memory.states)
        accesses = list(memory.row_accesses.values())
        self.inputs = list(dict.fromkeys(x.buffer for x in accesses if not x.is_output))
        self.outputs = [x.buffer for x in accesses if x.is_output]
        self._row_buffers = {access: create_name(access.buffer.name) for access in accesses}
        self._matrix_buffers = {matrix: create_name(matrix.name) for matrix in memory.matrices}
        self._cache_tags = create_name("cache_tags")
        arrays = (*self.inputs, *memory.matrices, *self.outputs)
        self._hbm_refs = {buffer: create_name(f"{buffer.name}_hbm") for buffer in arrays}
        self._zero_trip_stores = specialize_trip_count(0, nest)
        self._offset_functions: dict[Value, str] = {}

    def emit_function(self, name: str) -> list[str]:
        """Return the lines of the kernel, a function called `name`."""
        memory = self.plan.memory
        arguments = [self._emit_steps(), *self._emit_tile_functions()]
        if memory.matrices:
            pairs = [f"({self._hbm_refs[x]}, {self._matrix_buffers[x]})" for x in memory.matrices]
            arguments.append(format_bracketed("matrices=[", pairs, "]"))
        parameters = [
            *self.tables.values(),
            *self.mask_tables.values(),
            *(self._hbm_refs[buffer] for buffer in (*self.inputs, *memory.matrices)),
            *(self.names.create_name(f"{buffer.name}_aliased") for buffer in memory.preserved),
            *(self._hbm_refs[buffer] for buffer in self.outputs),
            *self.format_scratch_shapes(interpret=False),
        ]
        method = "run()" if self.plan.chip.cores == 1 else "run_on_core(pl.program_id(0))"
        call = format_bracketed("WorkList(", arguments, f").{method}")
        return format_function(name, parameters, [*self.functions, *call.split("\n")])

    def format_scratch_shapes(self, interpret: bool) -> dict[str, str]:
        """Return the expression that allocates each scratch parameter, by the parameter's name."""
        plan, scratch = self.plan, {}
        for access, name in self._row_buffers.items():
            options = plan.get_buffer_options(access)
            if interpret:
                options["interpret"] = True
            arguments = [str(access.row_shape), format_dtype(get_operand_dtype(access.buffer))]
            arguments += [f"{option}={value}" for option, value in options.items()]
            scratch[name] = format_bracketed(
                "RowBuffers.allocate(", arguments, ")", margin=12 + len(name)
            )
        for matrix, name in self._matrix_buffers.items():
            dtype = format_dtype(get_word_dtype(matrix.dtype))
            scratch[name] = f"MatrixBlockBuffer.allocate({plan.block_shape}, {dtype})"
        for state, name in self.states.items():
            shape = ", ".join(map(str, plan.get_state_shape(state)))
            dtype = format_dtype(plan.get_state_dtype(state))
            scratch[name] = f"{plan.state_class.__name__}.allocate({shape}, {dtype})"
        if plan.nest.inner:
            scratch[self._cache_tags] = f"pltpu.SMEM(({plan.cache_slots},), jnp.int32)"
        return scratch

    def _emit_steps(self) -> str:
        """Return the `Steps` expression, and add the functions that it names."""
        nest, inner = self.nest, self.nest.inner
        arguments = [
            f"stop_sequence={get_trip_count(nest.sequences)}",
            f"outer={self._emit_tile_loop(nest.outer, self.plan.outer)}",
        ]
        if inner:
            arguments.append(f"inner={self._emit_tile_loop(inner, self.plan.inner)}")
        if inner and inner.sparsity:
            indices = [loop.index for loop in (nest.sequences, nest.outer, inner)]
            predicate = inner.sparsity.is_nonempty_block
            function = self.emit_scalar_function("is_nonempty_block", indices, [predicate])
            arguments.append(f"is_nonempty_block={function}")
        return format_bracketed("Steps(", arguments, ")")

    def _emit_tile_functions(self) -> list[str]:
        """Add the functions that compute tiles, and return them as arguments of `WorkList`."""
        nest, inner, variants = self.nest, self.nest.inner, self.variants
        name = "run_zero_trip" if inner else "run_tile"
        zero_trip_body = self.emit_store_function(name, [nest.outer], self._zero_trip_stores)
        arguments = [f"zero_trip_body={zero_trip_body}"]
        if inner is None:
            return arguments
        if variants.single_trip:
            stores = specialize_trip_count(1, nest)
            single_trip_body = self.emit_store_function(
                "run_single_trip", [nest.outer, inner], stores, variants.single_trip
            )
            arguments.append(f"single_trip_body={single_trip_body}")
            arguments.append(f"single_trip_sizes={variants.single_trip_sizes}")
        arguments += self.emit_inner_loop_functions(inner)
        return [*arguments, f"cache_tags={self._cache_tags}"]

    def _emit_tile_loop(self, loop: Loop, sizes: LoopSizes) -> str:
        name, indices = f"get_{loop.index.name}_bounds", [self.nest.sequences.index]
        arguments = [
            self.emit_scalar_function(name, indices, (loop.begin, loop.end), loop.location)
        ]
        arguments += [f"{field}={value}" for field, value in vars(sizes).items()]
        accesses = self.plan.memory.list_row_accesses(loop.index)
        for keyword, is_output in (("inputs", False), ("outputs", True)):
            if operands := [self._emit_operand(x) for x in accesses if x.is_output == is_output]:
                arguments.append(format_bracketed(f"{keyword}=[", operands, "]", margin=16))
        return format_bracketed("TileLoop(", arguments, ")", margin=20)

    def _emit_operand(self, access: RowAccess) -> str:
        buffer, offset = access.buffer, access.offset
        arguments = [self._hbm_refs[buffer], self._row_buffers[access]]
        if not is_const(offset, 0):
            if offset not in self._offset_functions:
                name, indices = f"get_{buffer.name}_offset", [self.nest.sequences.index]
                self._offset_functions[offset] = self.emit_scalar_function(name, indices, [offset])
            arguments.append(f"get_offset={self._offset_functions[offset]}")
        if any(load.buffer is buffer for load in find_nodes(Load, self._zero_trip_stores)):
            arguments.append("is_read_by_zero_trip=True")
        if access.fill_value:
            arguments.append(f"fill_value={format_jax_literal(access.fill_value.value)}")
        return f"RowOperand({', '.join(arguments)})"

    def get_state_dtype(self, state: Var) -> DType:
        return self.plan.get_state_dtype(state)

    def lower_load(self, load: Load) -> Code:
        buffer = load.buffer
        if len(load.shape) == len(buffer.shape) == 2:
            tiles = [dim for dim in load.shape if isinstance(dim, Node)]
            words = Code(self._matrix_buffers[buffer] + ".load_tile({}, {})", tiles)
            return cast_from_word(words, buffer.dtype)
        access = self.plan.memory.get_row_access(load)
        name, index = self._row_buffers[access], [get_head_index(load), access.tile]
        if len(buffer.shape) == 3:
            return Code(name + "[{}, {}]", index)
        return cast_from_word(Code(name + ".get_column({}, {})", index), buffer.dtype)

    def get_store_destination(self, store: Store) -> tuple[str, Value, Value]:
        name = self._row_buffers[self.plan.memory.get_row_access(store)]
        value = build.cast_value(store.value, get_operand_dtype(store.buffer))
        return name, get_head_index(store), value

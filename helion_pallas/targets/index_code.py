"""Emit the scalar index functions that XLA runs, and the host code of both JAX targets."""

from collections.abc import Iterable, Mapping, Sequence

from helion_pallas.config import Config
from helion_pallas.ir import build
from helion_pallas.ir.gathers import extract_scalar_expression
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.host import Launch, ScatterIndexLaunch
from helion_pallas.ir.indices import match_tile_offset
from helion_pallas.ir.names import Names
from helion_pallas.ir.nest import AttentionLoopNest, get_tile, get_trip_count
from helion_pallas.ir.nodes import Buffer, Load, Loop, Node, TileIndex, Value
from helion_pallas.targets.code import Code, format_bracketed, format_function
from helion_pallas.targets.device_code import DeviceBlock
from helion_pallas.targets.jax_code import JaxBlock, format_dtype
from helion_pallas.targets.module import HostBlock
from helion_pallas.targets.nest_ranges import list_indexed_axes


class IndexBlock(DeviceBlock):
    """Emits a function whose loads read JAX arrays. It can use values of enclosing functions."""

    def __init__(
        self,
        names: Names,
        arrays: Mapping[Buffer, str],
        config: Config | None = None,
        mask_tables: Mapping[Buffer, str] | None = None,
    ) -> None:
        super().__init__(names, {}, config or Config(), mask_tables or {})
        self.arrays = arrays

    def lower_node(self, node: Node) -> Code:
        match node:
            case Load(buffer, ()):
                return Code(self.arrays[buffer])
            case Load(buffer, index):
                return Code(f"load_element({self.arrays[buffer]}{', {}' * len(index)})", index)
        return super().lower_node(node)

    def define_function(self, name: str, parameters: Sequence[str], body: IndexBlock) -> str:
        name = self.names.create_name(name)
        self.lines += [""] if self.lines and self.lines[-1] else []
        self.lines += [*format_function(name, parameters, body.lines), ""]
        return name

    def define_scalar_function(
        self, name: str, indices: Sequence[Node], values: Sequence[Value | Loop]
    ) -> str:
        """Define a function from `indices` to `values`, and return its unique name.

        For a loop in `values`, the function returns the loop's `Span`.
        """
        body = self.create_nested_block({})
        body.names = self.names.create_scope()
        for index in indices:
            body.bind_node(index, body.names.create_name(index.name or "element"))
        texts = (
            body.emit_span(x) if isinstance(x, Loop) else body.emit_values([x])[0] for x in values
        )
        body.add_statement(f"return {', '.join(texts)}", None)
        return self.define_function(name, [*map(body.get_text, indices)], body)

    def emit_span(self, loop: Loop) -> str:
        axes = list_indexed_axes(loop)
        begin, end, *shifts = self.emit_values(
            [loop.begin, loop.end, *(shift for shift, _ in axes)]
        )
        arrays = dict.fromkeys(f"({x}, {rows})" for x, (_, rows) in zip(shifts, axes, strict=True))
        name = self.names.create_name(f"{loop.index.name}_span")
        call = format_bracketed(f"{name} = clamp_span(", [begin, end, *arrays], ")")
        self.add_statement(call, loop.location)
        return name


class JaxHost(HostBlock, JaxBlock):
    """Emits a JAX host function. A subclass implements `get_kernel_inputs` and `launch_kernel`."""

    def get_kernel_inputs(self, launch: Launch) -> Iterable[Value]:
        raise NotImplementedError

    def launch_kernel(self, launch: Launch) -> None:
        raise NotImplementedError

    def get_launch_inputs(self, launch: Launch) -> Iterable[Value]:
        return (
            launch.inputs[:-1]
            if isinstance(launch, ScatterIndexLaunch)
            else self.get_kernel_inputs(launch)
        )

    def emit_launch(self, launch: Launch) -> None:
        if isinstance(launch, ScatterIndexLaunch):
            self._find_destinations(launch)
        else:
            self.launch_kernel(launch)

    def format_operand(self, launch: Launch, buffer: Buffer) -> str:
        text = self.get_text(launch.get_operand(buffer))
        return text if buffer.shape else f"{format_dtype(buffer.dtype)}({text})"

    def _find_destinations(self, launch: ScatterIndexLaunch) -> None:
        nest, names = AttentionLoopNest.from_kernel(launch.kernel), self.module_names.create_scope()
        (store,), sequence, tile = nest.stores, nest.sequences.index, get_tile(nest.outer)
        tables = {table: names.create_name(table.name) for table in launch.buffers[:-1]}
        block, position = IndexBlock(names, tables), build.create_index_variable("position")
        rows = match_tile_offset(store.index[0])
        assert rows
        destination = extract_scalar_expression(
            store.value, dict.fromkeys(find_nodes(TileIndex, [store]), position)
        )
        arguments = [
            str(get_trip_count(nest.sequences)),
            str(store.buffer.shape[0]),
            block.define_scalar_function(f"{tile.name}_rows", [sequence], [nest.outer, rows[1]]),
            block.define_scalar_function("destination", [sequence, position], [destination]),
        ]
        block.add_statement(format_bracketed("return compute_slot_mapping(", arguments, ")"), None)
        name = self.names.create_name(f"{launch.kernel.name}_destinations")
        self.kernels.append(format_function(name, [*tables.values()], block.lines))
        (result,) = self.name_outputs(launch, [store.buffer])
        passed = [self.format_operand(launch, table) for table in tables]
        self.add_statement(format_bracketed(f"{result} = {name}(", passed, ")"), launch.location)

"""Emit a kernel as a pure function from its arrays to the new values of those that it writes."""

from collections.abc import Iterable, Mapping, Sequence

from helion_pallas.analysis.index_bounds import is_in_bounds
from helion_pallas.config import Config
from helion_pallas.ir.direct import DynamicSlice, Gather, IndexedAccess, Print, Scatter, TileSize
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.indices import is_branch, is_const
from helion_pallas.ir.names import Names
from helion_pallas.ir.nodes import (
    BlockMaskQuery,
    BoundaryMask,
    Broadcast,
    Cast,
    Const,
    Dot,
    Loop,
    Node,
    Reduce,
    Tile,
    Value,
)
from helion_pallas.ir.ops import DType
from helion_pallas.targets.code import (
    ATOM,
    Code,
    format_bracketed,
    format_function,
    format_targets,
    format_tuple,
)
from helion_pallas.targets.index_code import IndexBlock
from helion_pallas.targets.jax_code import format_dtype, match_transpose
from helion_pallas.targets.ordered_block import OrderedBlock
from helion_pallas.targets.xla.fusion import find_fusions
from helion_pallas.targets.xla.schedule import ScheduledKernel


class XlaKernelEmitter(OrderedBlock, IndexBlock):
    """Emits a kernel as JAX functions, with a nested function for each loop body.

    A loop's state includes the arrays that it writes.
    """

    loads_zero_in_tails = False

    def __init__(self, schedule: ScheduledKernel, config: Config, names: Names) -> None:
        self.summary, self._schedule = schedule.summary, schedule
        effects = self.summary.kernel.effects
        masks = dict.fromkeys(query.mask for query in find_nodes(BlockMaskQuery, effects))
        buffers = dict.fromkeys([*self.summary.inputs, *masks, *self.summary.outputs])
        arrays = {buffer: names.create_name(buffer.name) for buffer in buffers}
        tables = {mask: names.create_name(f"{mask.name}_summed_areas") for mask in masks}
        super().__init__(names, arrays, config, tables)
        self._index_names = {x: names.create_name(x.name) for x in reversed(self.summary.loops)}
        self._fusions = find_fusions(effects) if config.force_fusion else {}

    def emit_function(self, name: str) -> list[str]:
        """Return the lines of a function that takes `self.arrays` and returns the outputs."""
        for mask, table in self._mask_tables.items():
            self.add_statement(f"{table} = build_summed_area_table({self.arrays[mask]})", None)
        self.emit_effects(self.summary.kernel.effects)
        outputs = [self.arrays[buffer] for buffer in self.summary.outputs]
        self.add_statement(f"return {format_targets(outputs)}", None)
        return format_function(name, [*self.arrays.values()], self.lines)

    def get_text(self, node: Node) -> str:
        # A shape can name a tile before the function that binds it is opened.
        return self._index_names[node] if isinstance(node, Tile) else super().get_text(node)

    def get_address_operands(self, access: IndexedAccess) -> Iterable[Node]:
        return [index.start for index in self.summary.axis_indices[access]]

    def lower_node(self, node: Node) -> Code:
        match node:
            case Gather(buffer, (), None, ()):
                return Code(self.arrays[buffer])
            case Gather():
                return self._build_access_call("load", node, {})
            case DynamicSlice(value, axis, start, dim):
                size = f"{self.get_text(dim)}.size" if isinstance(dim, Tile) else dim
                return Code(f"slice_padded({{}}, {axis}, {{}}, {size})", [value, start])
            case TileSize(tile):
                return Code("jnp.int32({}.size)", [tile])
            case Const(number, dtype) if dtype is not dtype.widened:
                return Code(f"{format_dtype(dtype)}({self.format_literal(number)})")
            case Cast(value, to):
                # By way of int32, a float that a narrow integer cannot hold wraps around.
                is_wrapped = value.dtype.is_float and to.is_storage_only and not to.is_float
                template = "jnp.int32({})" if is_wrapped else "{}"
                if value.shape:
                    return Code(f"{template}.astype({format_dtype(to)})", [value], needs=[ATOM])
                return Code(f"{format_dtype(to)}({template})", [value])
            case Dot():
                return self._build_matmul_call(node)
            case Reduce("sum", BoundaryMask(Reduce("sum")) | Reduce("sum") as sums, axis):
                # Without the barrier, XLA would merge the two sums into one less accurate chain.
                return Code(f"jnp.sum(lax.optimization_barrier({{}}), axis={axis})", [sums])
        return super().lower_node(node)

    def _build_access_call(
        self, function: str, access: IndexedAccess, keywords: Mapping[str, Node | str | None]
    ) -> Code:
        """Return a call of `load` or `store`. Of `keywords`, those that are None are omitted."""
        dims = (self.get_text(dim) if isinstance(dim, Tile) else str(dim) for dim in access.dims)
        arguments = [self.arrays[access.buffer], format_tuple(dims)]
        for _, axis in self.summary.axis_indices[access]:
            arguments.append("{}" if axis is None else f"Slice({{}}, axis={axis})")
        operands = [*self.get_address_operands(access)]
        axes = enumerate(zip(access.index, access.buffer.type.static_shape, strict=True))
        check_axes = [str(i) for i, axis in axes if not is_in_bounds(*axis, self.summary.loops)]
        common = {
            "mask": access.mask,
            "check_axes": format_tuple(check_axes) if check_axes else None,
        }
        for keyword, argument in {**keywords, **common}.items():
            if isinstance(argument, Node):
                arguments.append(f"{keyword}={{}}")
                operands.append(argument)
            elif argument:
                arguments.append(f"{keyword}={argument}")
        return Code(f"{function}({', '.join(arguments)})", operands)

    def _build_matmul_call(self, dot: Dot) -> Code:
        lhs, rhs, options = dot.lhs, _strip_batch_broadcast(dot.rhs), ""
        if rhs is dot.rhs:
            lhs = _strip_batch_broadcast(lhs)
        if (source := match_transpose(rhs)) is not None:
            rhs, options = source, ", transpose_rhs=True"
            if not self.config.force_fusion:
                options += ", may_swap=True"
        if lhs.dtype is DType.FLOAT32 and self.config.matmul_precision == "bfloat16":
            options += ", rounded=True"
        template = f"batch_matmul({{}}, {{}}{options})"
        if self.config.constrain_layout and isinstance(lhs.shape[-1], Tile):
            template = f"constrain_column_major({template})"
        return Code(template, [lhs, rhs])

    def format_print(self, node: Print) -> str:
        return self.format_host_print("print_value", node, self._index_names)

    def emit_store(self, scatter: Scatter) -> None:
        keywords: dict[str, Node | str | None] = {
            "value": scatter.value,
            "expected": scatter.expected,
        }
        targets = [self.arrays[scatter.buffer]]
        if scatter.atomic:
            keywords["atomic"] = f'"{scatter.atomic}"'
        if scatter.old_value:
            keywords["return_old"] = "True"
            self.bind_node(scatter.old_value, self.names.create_name(scatter.old_value.name))
            targets.append(self.get_text(scatter.old_value))
        call = self.format_code(self._build_access_call("store", scatter, keywords))
        self.add_statement(f"{', '.join(targets)} = {call}", scatter.location)

    def _get_dependences(self, node: Node) -> Iterable[Node]:
        if isinstance(node, Loop) and node.sparsity:
            return (*super()._get_dependences(node), *node.sparsity.get_operands())
        if members := self._fusions.get(node):
            return [
                x for member in members for x in self.get_code_operands(member) if x not in members
            ]
        return super()._get_dependences(node)

    def emit_node(self, node: Node, reused: bool) -> None:
        if members := self._fusions.get(node):
            # The fused nodes are recomputed here, even if a row maximum has already used them.
            body = self.create_nested_block({})
            body._fusions = {}
            body._texts = {x: text for x, text in self._texts.items() if x not in members}
            body.add_statement(f"return {body.emit_values([node])[0]}", None)
            function = self.define_function("fused", [], body)
            self.assign_variable(node, f"call_in_one_fusion({function})", node.location)
        elif isinstance(node, Gather) and node.shape and not node.name:
            self.bind_node(node, self.names.create_name(f"{node.buffer.name}_tile"))
            self.add_statement(
                f"{self.get_text(node)} = {self.format_code(self.lower_node(node))}", node.location
            )
        else:
            super().emit_node(node, reused)

    def _emit_loop(self, loop: Loop) -> None:
        index = self._index_names[loop.index]
        variables: dict[Node, str] = {x: self.names.create_name(x.name) for x in loop.iter_args}
        written_buffers = dict.fromkeys(x.buffer for x in find_nodes(Scatter, loop.effects))
        outputs = [self.arrays[buffer] for buffer in written_buffers]
        targets = format_targets([*variables.values(), *outputs]) or "()"
        state = self.names.create_name("state")
        parameters = [state] if loop.condition else [index, state]

        def define_body(name: str, yields: Sequence[Value]) -> str:
            body = self.create_nested_block({loop.index: index, **variables})
            body.add_statement(f"{targets} = {state}", None)
            body.emit_effects(loop.effects)
            body.add_statement(
                f"return {format_targets([*body.emit_values(yields), *outputs]) or '()'}", None
            )
            return self.define_function(name, parameters, body)

        def define_predicate(name: str, predicate: Value) -> str:
            body = self.create_nested_block(variables if loop.condition else {loop.index: index})
            if loop.condition:
                body.add_statement(f"{targets} = {state}", None)
            body.add_statement(f"return {body.emit_values([predicate])[0]}", None)
            return self.define_function(name, parameters[:1], body)

        arguments = [self.get_text(loop.begin), self.get_text(loop.end)]
        body, options, sparsity = define_body(f"{index}_body", loop.yields), [], loop.sparsity
        if loop.condition and is_branch(loop):
            function, arguments = "run_if", [self.get_text(loop.condition)]
        elif loop.condition:
            function = "lax.while_loop"
            arguments = [define_predicate(f"{index}_condition", loop.condition)]
        elif not isinstance(loop.index, Tile):
            function = "lax.fori_loop"
        elif sparsity and not is_const(sparsity.is_full_block, 0):
            function = "run_block_sparse_loop"
            arguments.append(str(tuple(size for size, _ in self._schedule.tile_sizes[loop.index])))
            if sparsity.unmasked_yields != loop.yields:
                unmasked_body = define_body(f"{index}_unmasked_body", sparsity.unmasked_yields)
                options.append(f"unmasked_body={unmasked_body}")
            if not is_const(sparsity.is_full_block, 1):
                options.append(
                    f"is_full={define_predicate(f'{index}_is_full', sparsity.is_full_block)}"
                )
        else:
            function = "run_tile_loop"
            arguments.append(self._format_tile_sizes(loop.index))
        if sparsity and not is_const(sparsity.is_nonempty_block, 1):
            predicate = define_predicate(f"{index}_is_nonempty", sparsity.is_nonempty_block)
            options.append(f"is_nonempty={predicate}")
        if loop.q_heads_per_kv_head > 1:
            options.append(f"group={loop.q_heads_per_kv_head}")
        arguments += [body, format_tuple([*map(self.get_text, loop.init_args), *outputs]), *options]
        self.add_statement(
            format_bracketed(f"{targets} = {function}(", arguments, ")", 16), loop.location
        )
        for variable, name in variables.items():
            self.bind_node(variable, name)
        self.bind_node(loop, "")

    def _format_tile_sizes(self, tile: Tile) -> str:
        """Return the `sizes` argument of `run_tile_loop`."""
        if tile not in self._schedule.batch_sizes:
            return str(self._schedule.tile_sizes[tile])
        outer_tile, batch_sizes = self._schedule.batch_sizes[tile]
        name = self.names.create_name(f"{self.get_text(tile)}_batch_size")
        self.add_statement(f"{name} = {batch_sizes}[{self.get_text(outer_tile)}.size]", None)
        return f"(({name}, {name}),)"


def _strip_batch_broadcast(operand: Value) -> Value:
    """Return the matmul `operand` without a broadcast of its first batch axis."""
    match operand:
        case Broadcast(value, dims) if len(dims) > 2 and value.shape == (1, *dims[1:]):
            return value
    return operand

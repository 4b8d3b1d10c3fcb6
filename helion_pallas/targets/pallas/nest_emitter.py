"""Emit the arithmetic of an attention nest as functions that a pipeline calls."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from helion_pallas.config import Config
from helion_pallas.errors import Location
from helion_pallas.ir import build
from helion_pallas.ir.graph import find_nodes, walk_nodes
from helion_pallas.ir.indices import linearize_index
from helion_pallas.ir.names import Names
from helion_pallas.ir.nest import AttentionLoopNest, get_trip_count
from helion_pallas.ir.nodes import (
    Bitcast,
    BlockMaskQuery,
    Broadcast,
    Buffer,
    Load,
    Loop,
    LoopResult,
    Node,
    Permute,
    Store,
    Value,
    Var,
)
from helion_pallas.ir.ops import DType
from helion_pallas.targets.code import Code, format_bracketed, format_function
from helion_pallas.targets.device_code import DeviceBlock
from helion_pallas.targets.jax_code import format_dtype
from helion_pallas.targets.pallas.memory import get_word_dtype
from helion_pallas.targets.pallas.tile_variants import TileShape, TileVariants
from helion_pallas.transforms.lower_tail_masks import lower_tail_masks, remove_tail_masks
from helion_pallas.transforms.reuse_tail_masks import reuse_tail_masks
from helion_pallas.transforms.simplify import simplify_nodes

type _BodyEmitter = Callable[[_FunctionEmitter], None]
# The unroll factor of a head loop for each tile shape. If it is empty, `for_each_head` chooses.
type Unrolls = Mapping[TileShape, int]


class NestEmitter:
    """Emits the functions that a pipeline calls. A subclass lowers loads and stores.

    Each `emit_*_function` method returns the name of the function that it adds. `tables`,
    `mask_tables` and `states` hold the names of the kernel's refs.
    """

    transposed = False
    variants = TileVariants()

    def __init__(
        self,
        nest: AttentionLoopNest,
        config: Config,
        names: Names,
        tables: Mapping[Buffer, str],
        states: Sequence[Var],
    ) -> None:
        self.nest, self.config, self.names = nest, config, names
        masks = dict.fromkeys(query.mask for query in find_nodes(BlockMaskQuery, nest.stores))
        self.tables = tables
        self.mask_tables = {mask: names.create_name(f"{mask.name}_block_counts") for mask in masks}
        self.states = {state: names.create_name(f"{state.name}_vmem") for state in states}
        loops = [x for x in (nest.sequences, nest.heads, nest.outer, nest.inner) if x]
        self._indices: dict[Node, str] = {x.index: names.create_name(x.index.name) for x in loops}
        self._flat_indices: dict[Load, Value] = {}
        self.functions: list[str] = []

    def lower_load(self, load: Load) -> Code:
        raise NotImplementedError

    def get_store_destination(self, store: Store) -> tuple[str, Value, Value]:
        """Return the name of the buffer for `store`, the head, and the value in its dtype."""
        raise NotImplementedError

    def get_state_dtype(self, state: Var) -> DType:
        """Return the dtype in which VMEM holds `state`."""
        return get_word_dtype(state.dtype)

    def get_flat_index(self, load: Load) -> Value:
        """Return the index of the scalar `load` in its table, which is 1-D to avoid padding."""
        if load not in self._flat_indices:
            self._flat_indices[load] = linearize_index(load.index, load.buffer.type.static_shape)
        return self._flat_indices[load]

    def emit_inner_loop_functions(self, inner: Loop) -> list[str]:
        """Add the functions of `inner`, and return them as keyword arguments of the pipeline."""
        nest, sparsity, variants = self.nest, inner.sparsity, self.variants
        outer_only, both = [nest.outer], [nest.outer, inner]
        unmasked_yields = sparsity.unmasked_yields if sparsity else inner.yields
        full_yields = simplify_nodes(remove_tail_masks(unmasked_yields))
        emit_update = self.emit_update_function
        functions = {
            "prologue": emit_update("run_prologue", outer_only, inner.init_args),
            "body": emit_update("run_partial_tile", both, inner.yields, variants.partial),
            "unmasked_body": emit_update("run_full_tile", both, full_yields, variants.full),
            "epilogue": self.emit_store_function("run_epilogue", outer_only, nest.stores),
        }
        if sparsity and unmasked_yields != inner.yields:
            functions["is_full_block"] = self.emit_scalar_function(
                "is_full_block",
                [x.index for x in (nest.sequences, *both)],
                [sparsity.is_full_block],
            )
        return [f"{keyword}={name}" for keyword, name in functions.items()]

    def emit_scalar_function(
        self,
        name: str,
        indices: Sequence[Node],
        values: Sequence[Value],
        location: Location | None = None,
    ) -> str:
        """Add a function of `indices` that returns the scalars `values`."""

        def emit_body(function: _FunctionEmitter) -> None:
            function.add_statement(f"return {', '.join(function.emit_values(values))}", location)

        return self._emit_function(name, indices, emit_body)

    def emit_store_function(
        self,
        name: str,
        loops: Sequence[Loop],
        stores: Sequence[Store],
        unrolls: Unrolls = frozendict(),
    ) -> str:
        """Add a function of the sequence and the tiles of `loops` that performs `stores`."""
        if len(loops) > 1:
            stores = lower_tail_masks(reuse_tail_masks(stores))
        return self._emit_head_loop_function(
            name, loops, stores, lambda function: function.emit_stores(stores), unrolls
        )

    def emit_update_function(
        self,
        name: str,
        loops: Sequence[Loop],
        values: Sequence[Value],
        unrolls: Unrolls = frozendict(),
    ) -> str:
        """Add a function of the sequence and the tiles of `loops` that stores the new states."""
        pairs = zip(self.states, lower_tail_masks(reuse_tail_masks(values)), strict=True)
        updates = {state: value for state, value in pairs if value is not state}
        new_values = list(updates.values())

        def emit_body(function: _FunctionEmitter) -> None:
            used_states = [x for x in find_nodes(Var, new_values) if x in self.states]
            function.emit_state_loads({state: state for state in used_states})
            function.emit_state_stores(updates)

        return self._emit_head_loop_function(name, loops, new_values, emit_body, unrolls)

    def _emit_function(self, name: str, parameters: Sequence[Node], emit_body: _BodyEmitter) -> str:
        name, names = self.names.create_name(name), self.names.create_scope()
        parameter_names = {x: self._indices.get(x) or names.create_name(x.name) for x in parameters}
        function = _FunctionEmitter(self, names, parameter_names)
        emit_body(function)
        self.functions += [
            *format_function(name, list(parameter_names.values()), function.lines),
            "",
        ]
        return name

    def _emit_head_loop_function(
        self,
        name: str,
        loops: Sequence[Loop],
        roots: Sequence[Node],
        emit_head: _BodyEmitter,
        unrolls: Unrolls,
    ) -> str:
        """Add a function that computes what all heads of `roots` share, and loops over heads."""
        nest = self.nest
        head, head_count = self._indices[nest.heads.index], get_trip_count(nest.heads)
        tiles = [self._indices[loop.index] for loop in loops]

        def emit_body(function: _FunctionEmitter) -> None:
            # A value that is requested twice is assigned to a variable.
            function.emit_values(_find_head_invariants(roots, nest) * 2)
            loop_body = function.create_nested_block({nest.heads.index: head})
            emit_head(loop_body)
            factors = set(unrolls.values())
            if not factors:
                decorator = f"@for_each_head({head_count}, {', '.join(tiles)})"
            elif len(factors) == 1:
                decorator = f"@pl.loop(0, {head_count}, unroll={factors.pop()})"
            else:
                table = function.names.create_name("unroll_by_tile_shape")
                entries = [f"{shape}: {unroll}" for shape, unroll in unrolls.items()]
                function.add_statement(format_bracketed(f"{table} = {{", entries, "}"), None)
                shape = ", ".join(f"{tile}.size" for tile in tiles)
                decorator = f"@pl.loop(0, {head_count}, unroll={table}[{shape}])"
            if function.lines:
                function.lines.append("")
            function.lines += [decorator, *format_function("_", [head], loop_body.lines)]

        return self._emit_function(name, [x.index for x in (nest.sequences, *loops)], emit_body)


class _FunctionEmitter(DeviceBlock):
    """Emits the body of one function in the kernel. Its loads read VMEM or SMEM."""

    unrolled_trips = 8

    def __init__(self, kernel: NestEmitter, names: Names, value_names: dict[Node, str]) -> None:
        super().__init__(names, value_names, kernel.config, kernel.mask_tables)
        self._kernel, self._nest = kernel, kernel.nest
        # The axis of a stored state that the outer tile indexes.
        self._row_axis = 1 if kernel.transposed else 0

    def emit_state_loads(self, states: dict[Value, Var]) -> None:
        """Define each key of `states` as the contents of that state's buffer."""
        for value, state in states.items():
            text = self._format_state_ref(state)
            if len(state.shape) == 1:
                text += "[0]" if self._kernel.transposed else "[:, 0]"
            elif isinstance(state.shape[self._row_axis], int):
                text += ".T"
            if self._kernel.get_state_dtype(state) is not state.dtype:
                text += f".astype({format_dtype(state.dtype)})"
            self.assign_variable(value, text, None)

    def emit_state_stores(self, updates: dict[Var, Value]) -> None:
        values = [self._convert_for_storage(state, value) for state, value in updates.items()]
        for state, text in zip(updates, self.emit_values(values), strict=True):
            self.add_statement(f"{self._format_state_ref(state)} = {text}", None)

    def _convert_for_storage(self, state: Var, value: Value) -> Value:
        """Return `value` as the buffer of `state` holds it: `[outer tile, n]`, or its transpose."""
        value = build.cast_value(value, self._kernel.get_state_dtype(state))
        if len(state.shape) == 1:
            return Permute(value, (None, 0) if self._kernel.transposed else (0, None))
        if isinstance(state.shape[self._row_axis], int):
            return Permute(value, (1, 0))
        return value

    def emit_stores(self, stores: Sequence[Store]) -> None:
        nest, tile = self._nest, self.get_text(self._nest.outer.index)
        results = [result for result in find_nodes(LoopResult, stores) if result.loop is nest.inner]
        self.emit_state_loads({x: x.loop.iter_args[x.position] for x in results})
        buffers, heads, values = zip(*map(self._kernel.get_store_destination, stores), strict=True)
        self.emit_values([*heads, *values])
        for store, buffer, head, value in zip(stores, buffers, heads, values, strict=True):
            index, text = f"{self.get_text(head)}, {tile}", self.get_text(value)
            if len(store.value.shape) > 1:
                self.add_statement(f"{buffer}[{index}] = {text}", store.location)
            else:
                self.add_statement(f"{buffer}.set_column({index}, {text})", store.location)

    def _format_state_ref(self, state: Var) -> str:
        head, tile = self.get_text(self._nest.heads.index), self.get_text(self._nest.outer.index)
        return f"{self._kernel.states[state]}[{head}, {tile}]"

    def lower_node(self, node: Node) -> Code:
        match node:
            case Load(table) if not node.shape:
                index = self._kernel.get_flat_index(node)
                return cast_from_word(
                    Code(self._kernel.tables[table] + "[{}]", [index]), table.dtype
                )
            case Load():
                return self._kernel.lower_load(node)
            case Bitcast(value, dtype):
                return Code(f"bitcast_lane_bytes({{}}, {format_dtype(dtype)})", [value])
        return super().lower_node(node)


def _find_head_invariants(roots: Sequence[Node], nest: AttentionLoopNest) -> list[Node]:
    """Return the maximal scalars, indices and masks under `roots` that no head index affects."""
    indices = {loop.index for loop in (nest.sequences, nest.outer, nest.inner) if loop}

    def is_invariant(node: Node) -> bool:
        if not isinstance(node, Value) or isinstance(node, Broadcast) or not node.free <= indices:
            return False
        return not (node.shape and node.dtype.is_float) and not find_nodes(LoopResult, [node])

    def get_operands(node: Node) -> Iterable[Node]:
        # The pipeline computes the rows of a load, and the inner loop's results are in VMEM.
        if isinstance(node, Load) or node is nest.inner:
            return ()
        return [node.value] if isinstance(node, Store) else node.get_operands()

    return [node for node in walk_nodes(roots, is_invariant, get_operands) if is_invariant(node)]


def cast_from_word(word: Code, dtype: DType) -> Code:
    """Return the expression `word`, whose type is `get_word_dtype(dtype)`, cast to `dtype`."""
    if get_word_dtype(dtype) is dtype:
        return word
    return Code(f"{word.template}.astype({format_dtype(dtype)})", word.operands)

"""Translate the top-level loops of Helion's Device IR to `Loop` nodes."""

import ast
import operator
import re
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from helion._compiler.compile_environment import FixedBlockSizeSource
from helion._compiler.type_info import BlockSizeType
from torch import fx

from helion_pallas.errors import Location
from helion_pallas.frontend import aten, control, data_movement, reductions
from helion_pallas.frontend.aten import Unsupported, attribute_to_location
from helion_pallas.frontend.binding import convert_location
from helion_pallas.frontend.control import Effects
from helion_pallas.frontend.decompose import get_op_name, lower_operation
from helion_pallas.frontend.indexing import Indexer, StridedView, parse_subscript
from helion_pallas.frontend.source import KernelSource
from helion_pallas.frontend.symbols import SYMBOLIC_SCALARS, Symbols
from helion_pallas.frontend.tile_reshapes import RESHAPES, TileReshapes
from helion_pallas.ir import build
from helion_pallas.ir.build import Operand
from helion_pallas.ir.direct import Print, build_dynamic_slice, find_all_accesses, is_write
from helion_pallas.ir.gathers import extract_scalar_expression
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.indices import evaluate_scalar
from helion_pallas.ir.nodes import (
    Broadcast,
    Buffer,
    Const,
    Dim,
    Elementwise,
    IRError,
    Load,
    Loop,
    Tile,
    TileIndex,
    Type,
    Value,
    Var,
)
from helion_pallas.ir.ops import DType
from helion_pallas.torch_internals import tree_leaves, tree_map_only

_BOOLEAN_OPS = {"_and": "bitwise_and", "_or": "bitwise_or", "_not": "invert"}
_SUMS = ("add", "sub", "rsub")
_MAX_PAGE_SIZE = 2**16
_SHAPE_MISMATCH = re.compile("shapes must broadcast|dimensions must match")
_HINTS = {"prefetch", "prefetch_code", "pdl_wait", "pdl_launch_dependents"}


class Host(Protocol):
    """The interface through which device code accesses the values of host code."""

    views: dict[Buffer, StridedView]

    def get_buffer(self, name: str, tensor: Any) -> Buffer: ...
    def get_scalar(self, value: Any) -> Operand: ...


class DeviceLoopTranslator:
    """Translates Helion's FX graphs for one device loop."""

    def __init__(
        self,
        source: KernelSource,
        bound_kernel: Any,
        host: Host,
        namespace: dict[str, Any],
        block_sizes: Sequence[int],
    ) -> None:
        """Create a translator for Helion's `bound_kernel`.

        `namespace` has the local variables of the host code. `block_sizes` are the values that
        `hl.register_block_size` has returned so far.
        """
        self._source = source
        self._host = host
        self._device_ir = bound_kernel.host_function.device_ir
        self._blocks = bound_kernel.env.block_sizes
        self._jagged_parents = {
            x for ids in bound_kernel.env.jagged_tile_parent_ids.values() for x in ids
        }
        self._symbols = Symbols(bound_kernel, namespace, host.get_scalar)
        registered_ids = _find_registered_block_ids(bound_kernel.host_function)
        self._symbols.registered_sizes |= zip(registered_ids, block_sizes, strict=False)
        self._reshapes = TileReshapes((x.graph for x in self._device_ir.graphs), self._symbols)
        self._branch_conditions: dict[tuple[fx.Node, int], tuple[Value, bool]] = {}
        self._read_write_buffers: set[Buffer] = set()

    def translate_top_level_loop(
        self, loop_index: int, bounds: Sequence[range], location: Location
    ) -> Loop:
        """Translate the kernel's device loop `loop_index`. `bounds` has one range per axis."""
        self._read_write_buffers = set()
        begins, ends, steps = zip(*((x.start, x.stop, x.step) for x in bounds), strict=True)
        headers = self._declare_loop_indices(
            self._device_ir.grid_block_ids[loop_index], begins, ends, steps, location
        )
        control.check_trip_count(headers)

        def translate_loop() -> Loop:
            effects, _ = self._translate_graph(self._device_ir.root_ids[loop_index], [])
            return control.build_loop_nest(headers, (), (), (), effects)

        loop = translate_loop()
        accesses = find_all_accesses([loop])
        written = {access.buffer for access in accesses if is_write(access)}
        read = {access.buffer for access in accesses if not is_write(access)}
        self._read_write_buffers = written & read
        # Loads of a buffer that is also written must stay in program order, so translate again.
        return translate_loop() if self._read_write_buffers else loop

    def _declare_loop_indices(
        self, block_ids: Sequence[int], begins: Any, ends: Any, steps: Any, location: Location
    ) -> list[control.Header]:
        """Declare the indices of one `for` statement, and return one loop header for each."""
        names = self._source.get_loop_variables(location)
        if len(names) != len(block_ids):
            names = [""] * len(block_ids)
        headers: list[control.Header] = []
        merged_headers: list[control.Header] = []
        for block_id, name, *limits, step in zip(
            block_ids, names, begins, ends, steps, strict=True
        ):
            begin, end = (control.build_bound(self._to_operand(x)) for x in limits)
            if self._symbols.is_grid(block_id):
                header, loop_variable = control.build_for_header(
                    name or "i", begin, end, self._to_operand(step)
                )
                self._symbols.loop_indices[block_id] = loop_variable
            else:
                tile = self._create_tile(block_id, name or "tile", begin, end)
                self._symbols.loop_indices[block_id] = tile
                self._symbols.bounds[tile] = (begin, end)
                header = (tile, begin, end)
                merged_headers += self._reshapes.declare_merged_tiles(block_id, header)
            headers.append(header)
        return headers + merged_headers

    def _create_tile(self, block_id: int, name: str, begin: Value, end: Value) -> Tile:
        size = self._symbols.registered_sizes.get(block_id)
        if isinstance(source := self._blocks[block_id].block_size_source, FixedBlockSizeSource):
            # Host code has read the inputs of this size, so it is a compile-time constant.
            requested_size: Any = source.value
            if isinstance(requested_size, SYMBOLIC_SCALARS):
                requested_size = self._symbols.resolve_symbolic(requested_size)
            size = self._to_operand(requested_size)
        if block_id not in self._jagged_parents:
            return Tile(size or self._reshapes.select_size(block_id, begin, end), name=name)
        # A parent tile of size 1 has a single row length, so the jagged tile needs no mask.
        tile = Tile(1, name=name)
        if size not in (None, 1):
            self._symbols.forced_unit_tiles.add(tile)
        return tile

    def _translate_graph(self, graph_id: int, inputs: Sequence[Any]) -> tuple[Effects, list[Any]]:
        """Translate graph `graph_id` with `inputs`, and return its effects and its outputs."""
        effects: Effects = []
        values: dict[fx.Node, Any] = {}
        remaining_inputs = iter(inputs)
        for node in self._device_ir.graphs[graph_id].graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                outputs = [args[0]] if isinstance(args[0], Value) else list(args[0] or ())
                return effects, outputs
            if node.op == "placeholder":
                values[node] = next(remaining_inputs)
                continue
            location = convert_location(node.meta.get("location")) or self._source.location
            with attribute_to_location(location):
                value = self._translate_node(node, args, dict(kwargs), effects, location)
            if (
                isinstance(value, Value)
                and not value.name
                and (name := self._get_variable_name(node))
            ):
                value = value.replace(name=name)
            values[node] = value
        raise AssertionError("an FX graph ends with its output")

    def _get_variable_name(self, node: fx.Node) -> str:
        """Return the source variable that `node` is assigned to, or "" if there is none.

        Helion names a node after its variable, and adds a numeric suffix to a duplicate name.
        """
        names = node.name, re.sub(r"_\d+$", "", node.name)
        return next((name for name in names if name in self._source.variables), "")

    def _translate_node(
        self, node: fx.Node, args: Any, kwargs: dict[str, Any], effects: Effects, location: Location
    ) -> Any:
        """Return the value of `node`, and append its side effects to `effects`."""
        name = get_op_name(node.target)
        example: Any = node.meta.get("val")
        match name:
            case "_new_var":
                return args[0]
            case "getitem":
                if isinstance(args[0], dict):
                    return args[0].get(args[1])
                return operator.getitem(*args)
            case "_phi":
                return self._translate_phi(node, args)
            case "_host_tensor":
                return self._host.get_buffer(args[0], self._symbols.get_host_value(args[0]))
            case "_for_loop" | "_for_loop_step":
                return self._translate_for(node, effects, location, *args)
            case "_while_loop":
                return self._translate_while(node, effects, *args[:3])
            case "_if":
                return self._translate_if(node, effects, *args)
            case "_associative_scan" | "_reduce":
                return self._translate_scan_or_reduce(name, *args)
            case "tile_index":
                return TileIndex(args[0])
            case "load" if not isinstance(args[0], Buffer):  # As in `tile.index[:, None]`.
                return aten.translate_operation("subscript", self._get_type(example), args[:2], {})
            case "load":
                indexer = self._parse_subscript(
                    args[0], self._broadcast_unit_axes(*args[:2]), args[2]
                )
                return self._translate_load(node, indexer, effects)
            case "store":
                indexer = self._parse_subscript(args[0], args[1], args[3])
                effects.append(indexer.build_store(self._to_operand(args[2])))
                return None
            case "device_print":
                effects += self._translate_print(args[0], tree_leaves(args[1:]))
                return None
            case _ if name.startswith("atomic_"):
                return self._translate_atomic(node, name.removeprefix("atomic_"), args, effects)
            case _ if name in _BOOLEAN_OPS:
                operands = (build.cast_value(self._to_operand(x), DType.BOOL) for x in args)
                return build.apply(_BOOLEAN_OPS[name], *operands)
            case _ if name in _HINTS:
                return None
        if isinstance(example, SYMBOLIC_SCALARS):
            return self._symbols.resolve_symbolic(example)
        if isinstance(example, bool | int | float | torch.dtype):
            return example
        if example is None and name != "split":
            raise aten.UnknownOperation(name)
        args = [self._to_operand(arg) for arg in args]
        if not _is_paged_position(node) or any(map(_may_exceed_int32, args)):
            args = _widen_tile_indices(node.args, args)
        if example is None:  # `hl.split` has two results, each with the type of its first user.
            example = [user.meta["val"] for user in [*node.users][:1]] * 2
        result = tree_map_only(torch.Tensor, self._get_type, example)
        if name in RESHAPES:
            self._reshapes.check_reshape(args[0].shape, result.shape)
        try:
            return lower_operation(node.target, result, args, kwargs, aten.translate_operation)
        except IRError as error:
            # Helion's tracer accepts two different tiles wherever their example sizes are equal.
            if not _SHAPE_MISMATCH.search(str(error)):
                raise
            types = " and ".join(str(arg.type) for arg in args if isinstance(arg, Value))
            raise Unsupported(
                f"The operands of `{name}` have mismatched shapes: {types}.",
                "Index them with the same tile on each axis that must match.",
            ) from error

    def _get_type(self, example: torch.Tensor) -> Type:
        return Type(
            aten.convert_torch_dtype(example.dtype), tuple(map(self._resolve_dim, example.shape))
        )

    def _resolve_dim(self, size: Any) -> Dim:
        dim = self._symbols.resolve_symbolic(size) if isinstance(size, SYMBOLIC_SCALARS) else size
        if not isinstance(dim, int | Tile):
            raise Unsupported(
                "This value's size is neither a compile-time constant nor a tile size.",
                "Pass the size through `hl.specialize` in host code, or loop over it in tiles.",
            )
        return dim

    def _to_operand(self, value: Any) -> Any:
        """Convert a `Tile` to its size and a 0-D `Buffer` to a load. Return others unchanged."""
        if isinstance(value, Tile):
            return self._symbols.get_tile_size(value)
        return Load(value, ()) if isinstance(value, Buffer) and not value.shape else value

    def _to_value(self, operand: Any) -> Value:
        operand = self._to_operand(operand)
        return build.cast_value(operand, build.get_dtype(operand))

    def _translate_print(self, prefix: str, operands: Sequence[Any]) -> list[Print]:
        """Return a `Print` for each of `operands`, in a dtype that every target can print."""
        prints = []
        for value in map(self._to_value, operands):
            dtype = DType.INT32 if value.dtype is DType.BOOL else value.dtype.widened
            prints.append(Print(prefix, build.cast_value(value, dtype)))
        return prints or [Print(prefix)]

    # Memory.

    def _parse_subscript(self, buffer: Any, items: Sequence[Any], mask: Any = None) -> Indexer:
        items = [self._to_operand(x) if isinstance(x, Buffer) else x for x in items]
        indexer = parse_subscript(buffer, items, None if mask is None else self._to_value(mask))
        view = self._host.views.get(buffer)
        return indexer.flatten_to_base(view) if view else indexer

    def _broadcast_unit_axes(self, buffer: Buffer, items: Sequence[Any]) -> list[Any]:
        """Return `items` with index 0 wherever a longer tile indexes an axis of size 1.

        Helion broadcasts such an axis, as in `bias[i, j]` for a `bias` of shape [1, n].
        """
        sizes = iter(buffer.shape)
        new_items = []
        for item in items:
            if item is not None and next(sizes) == 1 and isinstance(item, Tile):
                end = self._symbols.bounds[item][1]
                if isinstance(end, Const) and end.value > 1:
                    item = Broadcast(control.build_bound(0), (item,))
            new_items.append(item)
        return new_items

    def _translate_load(self, node: fx.Node, indexer: Indexer, effects: Effects) -> Value:
        if indexer.dims != self._get_type(node.meta["val"]).shape:
            raise Unsupported(
                "This mix of index tensors is not supported.",
                "Give every index one axis per result axis: `x[i[:, None], j[None]]`.",
            )
        if indexer.buffer not in self._read_write_buffers:
            return indexer.build_load()
        return control.bind_in_program_order(
            indexer.build_gather(), effects, self._get_variable_name(node) or indexer.buffer.name
        )

    def _translate_atomic(
        self, node: fx.Node, op: str, args: Sequence[Any], effects: Effects
    ) -> Any:
        """Append the atomic update `op` to `effects`. Return its old value if `node` has users."""
        indexer = self._parse_subscript(*args[:2])
        *operands, _ = map(self._to_operand, args[2:])
        if indexer.buffer.dtype.is_storage_only or indexer.buffer.dtype is DType.BOOL:
            raise Unsupported(
                f"Atomics on {indexer.buffer.dtype.value} are not supported.",
                "Use int32 or float32.",
            )
        old_value = None
        if node.users:
            old_value = Var(
                indexer.build_gather().type, name=self._get_variable_name(node) or "old"
            )
        expected = indexer.convert_stored_value(operands[0]) if op == "cas" else None
        effects.append(
            indexer.build_scatter(operands[-1], atomic=op, expected=expected, old_value=old_value)
        )
        return old_value

    def _translate_scan_or_reduce(
        self, name: str, graph_id: int, inputs: Any, dim: Any, option: bool, is_tuple: bool
    ) -> Any:
        """Translate a scan or a reduction whose combine function is graph `graph_id`.

        Helion traces that function on single elements. `option` is `reverse` for a scan, and
        `keep_dims` for a reduction.
        """
        values = [*inputs] if is_tuple else [inputs]

        def combine_values(left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
            elements: dict[Value, Value] = {Var(Type(x.dtype, (1,))): x for x in (*left, *right)}
            return [
                extract_scalar_expression(x, elements)
                for x in self._translate_graph(graph_id, [*elements])[1]
            ]

        axes = reductions.normalize_axes(values[0], dim)
        for axis in reversed(axes):
            if name == "_reduce":
                values = data_movement.build_reduce(combine_values, values, axis)
            else:
                values = data_movement.build_scan(combine_values, values, axis, reverse=option)
        if name == "_reduce" and option:
            values = [reductions.insert_unit_axes(x, axes) for x in values]
        return values if is_tuple else values[0]

    # Control flow.

    def _translate_for(
        self,
        node: fx.Node,
        effects: Effects,
        location: Location,
        graph_id: int,
        begins: Sequence[Operand],
        ends: Sequence[Operand],
        inputs: Sequence[Any],
        steps: Sequence[Any] | None = None,
    ) -> dict[int, Value]:
        """Translate a nested `for` statement. Return its results by output index."""
        block_ids = self._device_ir.graphs[graph_id].block_ids
        outer_indices = self._symbols.loop_indices
        self._symbols.loop_indices = dict(outer_indices)
        headers = self._declare_loop_indices(
            block_ids, begins, ends, steps or [None] * len(ends), location
        )
        input_indices = _map_outputs_to_inputs(node, node.args[3])
        init_args, iter_args, inputs = self._create_iter_args(input_indices, node.args[3], inputs)
        examples = [x.meta.get("val") for x in node.args[3]]  # type: ignore[union-attr]
        body, outputs = self._translate_graph(
            graph_id, [*map(self._slice_loop_input, inputs, examples, strict=True)]
        )
        yields = [
            control.build_yield(x, outputs[i])
            for i, x in zip(input_indices, iter_args, strict=True)
        ]
        self._symbols.loop_indices = outer_indices
        loop = control.build_loop_nest(headers, iter_args, init_args, yields, body)
        return dict(zip(input_indices, control.bind_loop_results(loop, effects), strict=True))

    def _slice_loop_input(self, value: Any, example: Any) -> Any:
        """Slice each axis of a loop input `value` to its size in `example`.

        An axis with a registered block size becomes a tile's axis inside a loop of that size.
        """
        if isinstance(value, Value) and not isinstance(value, Buffer):
            for axis, dim in enumerate(self._get_type(example).shape):
                if dim != value.shape[axis]:
                    value = build_dynamic_slice(value, axis, 0, dim)
        return value

    def _create_iter_args(
        self, input_indices: dict[int, int], operands: Any, inputs: Sequence[Any]
    ) -> tuple[list[Value], list[Var], list[Any]]:
        """Return a loop's `init_args`, its `iter_args`, and the inputs of its body."""
        widened_inputs = _widen_tile_indices(operands, inputs)
        init_args = [self._to_value(widened_inputs[index]) for index in input_indices.values()]
        iter_args = [Var(init.type, name=init.name or "state") for init in init_args]
        variables = dict(zip(input_indices.values(), iter_args, strict=True))
        return init_args, iter_args, [variables.get(i, x) for i, x in enumerate(inputs)]

    def _translate_while(
        self, node: fx.Node, effects: Effects, test_id: int, body_id: int, inputs: Sequence[Any]
    ) -> dict[int, Value]:
        """Translate a `while` statement. Return its results by output index."""

        def translate_condition(values: Sequence[Any], effects: Effects) -> Value:
            condition_effects, (predicate,) = self._translate_graph(test_id, values)
            effects += condition_effects
            return control.build_condition(self._to_operand(predicate))

        input_indices = _map_outputs_to_inputs(node, node.args[2])
        initial_condition = translate_condition(inputs, effects)
        init_args, iter_args, inputs = self._create_iter_args(input_indices, node.args[2], inputs)
        body, outputs = self._translate_graph(body_id, inputs)
        yields = [
            control.build_yield(x, outputs[i])
            for i, x in zip(input_indices, iter_args, strict=True)
        ]
        for index, value in zip(input_indices.values(), yields, strict=True):
            inputs[index] = value
        next_condition = translate_condition(inputs, body)
        loop = control.build_while(
            initial_condition, next_condition, iter_args, init_args, yields, body
        )
        return dict(zip(input_indices, control.bind_loop_results(loop, effects), strict=False))

    def _translate_if(
        self,
        node: fx.Node,
        effects: Effects,
        test: Operand,
        then_id: int,
        else_id: int,
        then_inputs: Sequence[Any],
        else_inputs: Sequence[Any],
    ) -> list[Any]:
        """Return the outputs of both branches of an `if`. A later `_phi` selects between them."""
        predicate = control.build_condition(self._to_operand(test))
        info = self._device_ir.graphs[then_id]
        inputs_by_name = dict(zip(info.if_arg_names, then_inputs, strict=True))
        inputs_by_name |= dict(zip(info.else_arg_names, else_inputs, strict=True))
        values: list[Any] = []
        for branch_index, branch in enumerate([(then_id, then_inputs), (else_id, else_inputs)]):
            is_taken = build.apply("invert", predicate) if branch_index else predicate
            outputs = control.build_if(is_taken, *self._translate_graph(*branch), effects)
            for sources in info.branches_outputs:
                source = sources[branch_index]
                self._branch_conditions[node, len(values)] = (predicate, branch_index == 0)
                values.append(
                    inputs_by_name[source] if isinstance(source, str) else outputs[source]
                )
        return values

    def _translate_phi(self, node: fx.Node, values: Sequence[Any]) -> Any:
        """Return a variable's value after the loop or the `if` that assigns it."""
        last_operand = node.args[1]
        assert isinstance(last_operand, fx.Node)
        if last_operand.args not in self._branch_conditions:
            return values[1]
        predicate, last_is_then = self._branch_conditions[last_operand.args]
        then_value, else_value = map(self._to_operand, values[::-1] if last_is_then else values)
        static_predicate = evaluate_scalar(predicate, {})
        if static_predicate is not None:
            return then_value if static_predicate else else_value
        return build.apply("where", predicate, then_value, else_value)


def _widen_tile_indices(operands: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """Cast each `tile.index` in `args`, the values of FX `operands`, to Helion's index dtype.

    That is int64 with `index_dtype=torch.int64`, or if an argument has 2**31 elements or more.
    """
    widened = []
    for operand, arg in zip(operands, args, strict=True):
        if isinstance(arg, TileIndex) and isinstance(operand, fx.Node):
            dtype = aten.convert_torch_dtype(operand.meta["val"].dtype)
            widened.append(build.cast_value(arg, dtype))
        else:
            widened.append(arg)
    return widened


def _is_paged_position(node: fx.Node) -> bool:
    """Return whether `node` is a sum whose quotient indexes a table, or only a term of such sums.

    Such a sum fits int32 in a valid call, as `tile.index + start` does in
    `page_table[(tile.index + start) // page_size]`.
    """
    if get_op_name(node.target) not in _SUMS:
        return False
    for user in node.users:
        if get_op_name(user.target) in ("floor_divide", "div") and user.args[0] is node:
            divisor = user.args[1]
            if isinstance(divisor, int) and divisor <= _MAX_PAGE_SIZE and _is_load_index(user):
                return True
    return all(map(_is_paged_position, node.users))


def _is_load_index(node: fx.Node) -> bool:
    """Return whether `node`, or a sum that contains it, is an index of an unmasked load."""
    for user in node.users:
        name = get_op_name(user.target)
        if name == "load" and node is not user.args[0] and user.args[2] is None:
            return True
        if name in _SUMS and _is_load_index(user):
            return True
    return False


def _may_exceed_int32(operand: Operand) -> bool:
    """Return whether `operand` is an int64 constant or is computed with an int64 product."""
    if build.get_dtype(operand) is not DType.INT64:
        return False
    if not isinstance(operand, Value):
        return True
    return any(node.op == "multiply" for node in find_nodes(Elementwise, [operand]))


def _find_registered_block_ids(host_function: Any) -> list[int]:
    """Return the block id of each `hl.register_block_size` call in `host_function`."""
    calls = (x for part in host_function.body for x in ast.walk(part) if isinstance(x, ast.Call))
    type_infos = (getattr(call, "_type_info", None) for call in calls)
    block_ids = (info.block_id for info in type_infos if isinstance(info, BlockSizeType))
    return list(dict.fromkeys(block_ids))


def _map_outputs_to_inputs(loop: fx.Node, inputs: Any) -> dict[int, int]:
    """Map each output index of `loop` to the index of the input that the output replaces."""
    input_indices = {}
    for output in loop.users:
        phi_nodes = (
            x for x in output.users if get_op_name(x.target) == "_phi" and x.args[1] is output
        )
        if phi := next(phi_nodes, None):
            if list(inputs).count(phi.args[0]) != 1:
                raise Unsupported(
                    "Two variables that this loop updates start as the same tensor.",
                    "Give each its own initial value.",
                )
            input_indices[output.args[1]] = list(inputs).index(phi.args[0])
    return dict(sorted(input_indices.items()))  # type: ignore[arg-type]

"""Lowering of device values to Triton expressions."""

import math
from collections.abc import Iterable, Sequence

from helion_pallas.chips import Gpu
from helion_pallas.config import Config
from helion_pallas.errors import Location
from helion_pallas.ir.direct import DynamicSlice, Gather, IndexedAccess, Scatter, TileSize
from helion_pallas.ir.graph import find_nodes, walk_nodes
from helion_pallas.ir.indices import get_static_range, is_const
from helion_pallas.ir.names import Names
from helion_pallas.ir.nodes import (
    BlockMaskQuery,
    BoundaryMask,
    Broadcast,
    Buffer,
    Cast,
    Const,
    Dim,
    Dot,
    Elementwise,
    Iota,
    Loop,
    Node,
    Permute,
    Reduce,
    Shape,
    Tile,
    TileBound,
    TileIndex,
    Value,
)
from helion_pallas.ir.ops import DType, get_identity
from helion_pallas.targets.code import (
    ATOM,
    INFIX,
    PREFIX,
    Block,
    Code,
    format_bracketed,
    format_function,
    format_tuple,
)
from helion_pallas.targets.kernel_summary import KernelSummary
from helion_pallas.targets.triton.block_accesses import find_block_accesses
from helion_pallas.targets.triton.bounds import RuntimeSize
from helion_pallas.targets.triton.grid import get_static_length
from helion_pallas.targets.triton.tiling import Tiling, is_tensor_core_matmul

_LIBRARY_OPS = {"sign", "tanh", "log1p", "power", "floor_divide", "remainder"}
_FLOAT8 = (DType.FLOAT8_E4M3, DType.FLOAT8_E5M2)
_DTYPE_NAMES = {DType.BOOL: "int1", DType.FLOAT8_E4M3: "float8e4nv", DType.FLOAT8_E5M2: "float8e5"}


class KernelContext:
    """The plans and the variable names that all functions of one kernel share."""

    def __init__(
        self, summary: KernelSummary, tiling: Tiling, gpu: Gpu, config: Config, names: Names
    ) -> None:
        self.summary, self.tiling, self.gpu, self.config = summary, tiling, gpu, config
        self.arrays = {x: names.create_name(x.name) for x in (*summary.inputs, *summary.outputs)}
        masks = dict.fromkeys(x.mask for x in find_nodes(BlockMaskQuery, summary.kernel.effects))
        self.mask_tables = {mask: names.create_name(f"{mask.name}_table") for mask in masks}
        sizes = dict.fromkeys(x.size for x in find_nodes(RuntimeSize, summary.kernel.effects))
        # Triton's cache is keyed by source text, so a name must not contain the value of a size.
        self.sizes = {size: names.create_name(self._suggest_size_name(size)) for size in sizes}
        self.block_accesses = find_block_accesses(summary, tiling) if tiling.uses_tma else {}
        self.descriptors = {
            x: names.create_name(f"{x.buffer.name}_descriptor")
            for x in dict.fromkeys(self.block_accesses.values())
        }
        self.tile_bounds: dict[Node, tuple[str, str]] = {
            tile: (names.create_name(f"{tile.name}_begin"), names.create_name(f"{tile.name}_end"))
            for tile in summary.sizes
        }
        reductions = [summary.loops[x] for x in summary.sizes if not summary.loops[x].effects]
        self.approximate_tanhs = _find_approximate_tanhs([x for r in reductions for x in r.body])

    def _suggest_size_name(self, size: int) -> str:
        for buffer in self.arrays:
            if size in buffer.shape:
                return f"{buffer.name}_size_{buffer.shape.index(size)}"
        return "size"

    def is_emulated(self, dtype: DType) -> bool:
        """Return whether the GPU lacks `dtype`. It is then stored as uint8, computed as float16."""
        return dtype is DType.FLOAT8_E4M3 and not self.gpu.has_float8_e4m3

    def is_scalar_argument(self, buffer: Buffer) -> bool:
        return not buffer.shape and buffer not in self.summary.outputs

    def find_parameters(self, roots: Iterable[Node]) -> list[str]:
        """Return the names of the kernel parameters that computing `roots` reads."""
        parameters = []
        for node in walk_nodes(roots):
            match node:
                case Buffer() if node in self.arrays:
                    parameters.append(self.arrays[node])
                case BlockMaskQuery(mask):
                    parameters.append(self.mask_tables[mask])
                case RuntimeSize(size):
                    parameters.append(self.sizes[size])
                case Gather() | Scatter() if node in self.block_accesses:
                    parameters.append(self.descriptors[self.block_accesses[node]])
        return list(dict.fromkeys(parameters))

    def define_kernel(
        self, name: str, parameters: Sequence[str], body: Iterable[str], counts: Iterable[str] = ()
    ) -> list[str]:
        """Return the lines that define the kernel `name`.

        Triton does not recompile it for new values of its scalars, its sizes or `counts`.
        """
        scalars = [name for x, name in self.arrays.items() if self.is_scalar_argument(x)]
        names = [f'"{x}"' for x in parameters if x in (*scalars, *self.sizes.values(), *counts)]
        decorator = format_bracketed("@triton.jit(do_not_specialize=[", names, "])", margin=0)
        decorator_lines = decorator.split("\n") if names else ["@triton.jit"]
        return [*decorator_lines, *format_function(name, parameters, body)]


class ValueEmitter(Block):
    """Emits IR values as Triton blocks, whose sizes are padded to powers of two.

    The padding of a loaded block is zero. That of any other value is unspecified.
    """

    def __init__(self, names: Names, context: KernelContext) -> None:
        super().__init__(names, {})
        self.context, self.summary, self.tiling = context, context.summary, context.tiling
        self.full_tiles: frozenset[Node] = frozenset()
        """The tiles whose current iteration is known to have no tail."""

    def lower_node(self, node: Node) -> Code:
        tile_bounds = self.context.tile_bounds
        match node:
            case TileBound(tile, edge):
                return Code(tile_bounds[tile][edge == "end"])
            case TileIndex(tile):
                group_size = self.tiling.group_sizes[tile]
                positions = self._format_arange(tile) + f" // {group_size}" * (group_size > 1)
                return Code(f"{tile_bounds[tile][0]} + {positions}", (), INFIX["add"][1])
            case TileSize(tile):
                return Code(str(self.tiling.block_sizes[tile]))
            case RuntimeSize(size):
                return Code(self.context.sizes[size])
            case Iota(size):
                return Code(self._format_arange(size))
            case Const(number, DType.INT64):  # Triton might type a literal as uint32.
                return Code(f"tl.full((), {number}, tl.int64)")
            case Elementwise(op, args) if code := self._lower_elementwise(node, op, args):
                return code
            case Cast(value, to):
                return self._lower_cast(value, to)
            case Broadcast(value) | Permute(value) if not value.shape:
                return self.lower_splat(value, node.shape)
            case Broadcast(value, dims):
                return Code(f"tl.broadcast_to({{}}, {self._format_shape(dims)})", [value])
            case Permute(value, axes):
                return self._lower_permute(value, axes)
            case BoundaryMask(value, axis, fill):
                return self._mask_padding(value, axis, fill)
            case Reduce(op, value, axis):
                function = f"a{op}" if op != "sum" and value.dtype.is_float else f"tl.{op}"
                operand = self._mask_reduced_axis(value, axis, get_identity(op, value.dtype))
                return Code(f"{function}({operand}, {axis})", [value])
            case Dot():
                return self._lower_matmul(node)
            case DynamicSlice(value, axis, start, dim):
                padded_sizes = {*map(self.tiling.get_padded_size, (dim, value.shape[axis]))}
                if is_const(start, 0) and len(padded_sizes) == 1:
                    return Code("{}", [value], needs=[ATOM])
                steps = self._format_arange(dim) + _format_along_axis(axis, len(node.shape))
                arguments = f"{{}}, {axis}, {steps} + ({{}}), {self._format_shape(node.shape)}"
                return Code(f"dynamic_slice({arguments})", [value, start])
            case Gather(buffer) if self.context.is_scalar_argument(buffer):
                return Code(
                    f"load_scalar({self.context.arrays[buffer]}, {_format_dtype(node.dtype)})"
                )
            case Gather():
                load = self._lower_load(node)
                if self.context.is_emulated(node.dtype):
                    return Code(f"decode_float8_e4m3({load.template})", load.operands)
                return load
            case BlockMaskQuery(mask, rows, columns, full):
                ranges = f"{format_tuple(tile_bounds[rows])}, {format_tuple(tile_bounds[columns])}"
                return Code(f"query_block_mask({self.context.mask_tables[mask]}, {ranges}, {full})")
        return super().lower_node(node)

    def assign_variable(self, node: Node, text: str, location: Location | None) -> None:
        if isinstance(node, Gather) and not node.name:
            self.bind_node(node, self.names.create_name(f"{node.buffer.name}_block"))
            self.add_statement(f"{self.get_text(node)} = {text}", location)
        else:
            super().assign_variable(node, text, location)

    def compute_variable(self, value: Value, name_hint: str) -> str:
        """Compute `value`, and return a variable or a literal that holds it."""
        (text,) = self.emit_values([value])
        if not (text.isidentifier() or isinstance(value, Const)):
            self.bind_node(value, self.names.create_name(name_hint))
            self.add_statement(f"{self.get_text(value)} = {text}", value.location)
        return self.get_text(value)

    def compute_bounds(self, loop: Loop) -> tuple[str, str]:
        begin = self.compute_variable(loop.begin, f"{loop.index.name}_start")
        return begin, self.compute_variable(loop.end, f"{loop.index.name}_stop")

    def get_index_name(self, loop: Loop) -> str:
        """Return the variable for the index of `loop`, which for a tile is `tile.begin`."""
        if isinstance(loop.index, Tile):
            return self.context.tile_bounds[loop.index][0]
        return self.names.create_name(loop.index.name)

    def bind_index(self, loop: Loop, name: str, end: str, is_full: bool = False) -> None:
        """Bind the index of `loop` to the variable `name`.

        The end of a tile is clamped to `end`, unless `is_full`.
        """
        self.bind_node(loop.index, name)
        if isinstance(loop.index, Tile):
            step, length = self.tiling.get_step(loop), get_static_length(loop)
            tile_end = f"{name} + {step}"
            if is_full or (length is not None and length % step == 0):
                self.full_tiles |= {loop.index}
            else:
                tile_end = f"tl.minimum({tile_end}, {end})"
            self.add_statement(f"{self.context.tile_bounds[loop.index][1]} = {tile_end}", None)

    def enter_iteration(self, loop: Loop, iteration: str) -> None:
        """Bind the index of `loop` to its value in iteration number `iteration`."""
        (begin, end), step = self.compute_bounds(loop), self.tiling.get_step(loop)
        name = self.get_index_name(loop)
        index = f"{begin} + " * (begin != "0") + iteration + f" * {step}" * (step > 1)
        self.add_statement(f"{name} = {index}", loop.location)
        self.bind_index(loop, name, end)

    def enter_sequence(self, loops: Sequence[Loop], sequence: str) -> None:
        """Bind the indices of the static `loops`, whose flattened iteration is `sequence`."""
        iterations = delinearize_index(
            sequence, [*map(self.tiling.count_static_iterations, loops[1:])]
        )
        for loop, iteration in zip(loops, iterations, strict=True):
            self.enter_iteration(loop, iteration)

    def format_trip_count(self, loop: Loop) -> str:
        begin, end = self.compute_bounds(loop)
        return f"count_iterations({begin}, {end}, {self.tiling.get_step(loop)})"

    def _lower_load(self, load: Gather) -> Code:
        if load in self.context.block_accesses:
            block = self.lower_block(load)
            reshape = f".reshape({self._format_shape(load.dims)})" * (len(load.dims) > 2)
            return Code(f"load_block({block.template}){reshape}", block.operands)
        pointers, mask = self.lower_pointers(load), self.lower_mask(load)
        masking = f", {mask.template}, {0.0 if load.dtype.is_float else 0}"
        text = f"tl.load({pointers.template}{masking if mask.template else ''})"
        return Code(text, [*pointers.operands, *mask.operands])

    def lower_block(self, access: IndexedAccess) -> Code:
        """Lower the arguments that `load_block` and `store_block` share."""
        descriptor = self.context.block_accesses[access]
        starts = [index.start for index in self.summary.axis_indices[access]]
        arguments = (
            self.context.descriptors[descriptor],
            self.context.arrays[access.buffer],
            format_tuple("{}" for _ in starts),
            str(descriptor.shape),
            str(descriptor.row_axis),
            format_tuple(map(self._format_row_count, access.dims[-2:])),
        )
        return Code(", ".join(arguments), starts)

    def lower_pointers(self, access: IndexedAccess) -> Code:
        """Lower the addresses of `access`. A contiguous axis is passed as its start."""
        indices = [Code("{}", [index]) for index in access.index]
        array_axes = [-1] * len(access.dims)
        group_size = math.prod(self.tiling.group_sizes.get(dim, 1) for dim in access.dims)
        for array_axis, (start, axis) in enumerate(self.summary.axis_indices[access]):
            if group_size > 1 and array_axis == 1:
                heads = f"({self._format_arange(access.dims[0])} % {group_size})"
                heads += _format_along_axis(0, len(access.dims))
                indices[1] = Code(f"{{}} * {group_size} + {heads}", [access.index[1]])
            elif axis is not None and not start.shape and (group_size == 1 or array_axis > 0):
                indices[array_axis], array_axes[axis] = Code("{}", [start]), array_axis
        index = format_tuple([x.template for x in indices] or ["0"])
        arguments = [self.context.arrays[access.buffer], index]
        if access.dims:
            arguments += [self._format_shape(access.dims), format_tuple(map(str, array_axes))]
        return Code(f"get_pointers({', '.join(arguments)})", [x.operands[0] for x in indices])

    def lower_mask(self, access: IndexedAccess) -> Code:
        """Lower the mask of `access`, its padding included. The template is empty for no mask."""
        terms = [self._format_padding_mask(access.dims, axis) for axis in range(len(access.dims))]
        terms = [term for term in terms if term]
        if access.mask is None:
            return Code(" & ".join(terms))
        mask = " & ".join([*terms, "({})"]) if terms else "{}"
        return Code(f"broadcast_mask({mask}, {self._format_shape(access.dims)})", [access.mask])

    def lower_splat(self, value: Value, dims: Shape) -> Code:
        """Lower the scalar `value`, which may be a literal, as a typed block of shape `dims`."""
        shape = self._format_shape(dims)
        if value.dtype is DType.BFLOAT16:
            return Code(f"tl.broadcast_to(to_bfloat16({{}}), {shape})", [value])
        dtype = DType.FLOAT16 if self.context.is_emulated(value.dtype) else value.dtype
        return Code(f"tl.full({shape}, {{}}, {_format_dtype(dtype)})", [value])

    def _lower_cast(self, value: Value, dtype: DType) -> Code:
        is_float8 = value.dtype in _FLOAT8 and not self.context.is_emulated(value.dtype)
        operand = "from_float8({})" if is_float8 else "{}"
        if dtype is DType.BFLOAT16:
            return Code(f"to_bfloat16({operand})", [value])
        if self.context.is_emulated(dtype):
            return Code(f"decode_float8_e4m3(encode_float8_e4m3({operand}))", [value])
        function = "to_float8" if dtype in _FLOAT8 else "tl.cast"
        return Code(f"{function}({operand}, {_format_dtype(dtype)})", [value])

    def _format_shape(self, dims: Shape) -> str:
        return format_tuple(str(self.tiling.get_padded_size(dim)) for dim in dims)

    def _format_arange(self, dim: Dim) -> str:
        return f"tl.arange(0, {self.tiling.get_padded_size(dim)})"

    def _format_row_count(self, dim: Dim) -> str:
        """Return the size of `dim` without its padding, in the current iteration."""
        if not isinstance(dim, Tile) or dim in self.full_tiles:
            return str(self.tiling.get_row_count(dim))
        (begin, end), group_size = self.context.tile_bounds[dim], self.tiling.group_sizes[dim]
        return f"({end} - {begin}) * {group_size}" if group_size > 1 else f"{end} - {begin}"

    def _format_padding_mask(self, dims: Shape, axis: int) -> str:
        """Return the mask that is false in the padding along `axis`, or "" if there is none."""
        dim = dims[axis]
        if (row_count := self._format_row_count(dim)) == str(self.tiling.get_padded_size(dim)):
            return ""
        return f"({self._format_arange(dim)} < {row_count}){_format_along_axis(axis, len(dims))}"

    def _mask_padding(self, value: Value, axis: int, fill: float) -> Code:
        source = value
        while isinstance(source, Permute | Cast):
            source = source.value
        mask = self._format_padding_mask(value.shape, axis)
        if not mask or (fill == 0 and isinstance(source, Gather)):
            return Code("{}", [value], needs=[ATOM])
        return Code(f"tl.where({mask}, {{}}, {self.format_literal(fill)})", [value])

    def _mask_reduced_axis(self, value: Value, axis: int, fill: float) -> str:
        """Return the template that sets the padding of `value` along `axis` to `fill`.

        The axis of a tile is left as it is, since `mask_tails` has masked it.
        """
        is_tile = isinstance(value.shape[axis], Tile)
        return "{}" if is_tile else self._mask_padding(value, axis, fill).template

    def _lower_elementwise(self, node: Node, op: str, args: Sequence[Value]) -> Code | None:
        """Return the code of `op(*args)`, or None if Python's infix operator is correct."""
        match op, args:
            case "negative" | "invert", _:
                return Code("-{}" if op == "negative" else "~{}", args, PREFIX, [ATOM])
            case "add", [acc, Dot() as dot] | [Dot() as dot, acc] if (
                self.summary.use_counts[dot] == 1
                and acc.shape == dot.shape
                and is_tensor_core_matmul(dot)
            ):
                return self._lower_matmul(dot, acc)
            # On a GPU, `/` has an error of up to 2 ulp, which rounding would magnify.
            case "floor" | "ceil", [Elementwise("divide", operands)]:
                quotient = "tl.div_rn(tl.cast({}, tl.float32), tl.cast({}, tl.float32))"
                return Code(f"tl.{op}({quotient})", operands)
            case "floor_divide" | "remainder", [index, divisor]:
                loop = self.summary.loops.get(index)
                span = loop and get_static_range(loop)
                if span and span.start >= 0 and isinstance(divisor, Const) and divisor.value > 0:
                    return None
                size = divisor.value if isinstance(divisor, Const) else 0
                if index.dtype is DType.INT32 and size > 0 and int(size).bit_count() == 1:
                    shift, mask = f">> {int(size).bit_length() - 1}", f"& {size - 1}"
                    return Code(
                        f"({{}} {mask if op == 'remainder' else shift})", [index], needs=[ATOM]
                    )
            case _ if op in INFIX:
                return None
        if node in self.context.approximate_tanhs:
            op = "tanh_approx"
        elif op not in _LIBRARY_OPS and not (
            op in ("minimum", "maximum") and args[0].dtype.is_float
        ):
            op = "tl.sqrt_rn" if op == "sqrt" else f"tl.{op}"
        # Triton would type a literal as float32.
        templates = (
            "to_bfloat16({})" if isinstance(x, Const) and x.dtype is DType.BFLOAT16 else "{}"
            for x in args
        )
        return Code(f"{op}({', '.join(templates)})", args)

    def _lower_permute(self, value: Value, axes: Sequence[int | None]) -> Code:
        source_axes = [axis for axis in axes if axis is not None]
        sorted_axes = sorted(source_axes)
        text = "{}"
        if len(source_axes) < len(value.shape):
            text += f".reshape({self._format_shape(tuple(value.shape[x] for x in sorted_axes))})"
        if source_axes != sorted_axes:
            text += f".permute{tuple(map(sorted_axes.index, source_axes))}"
        return Code(text + _format_new_axes(axes), [value], needs=[ATOM])

    def _lower_matmul(self, dot: Dot, accumulator: Value | None = None) -> Code:
        rank = len(dot.shape)
        operands = [dot.lhs, dot.rhs, *filter(None, [accumulator])]
        lhs = self._mask_reduced_axis(dot.lhs, rank - 1, 0)
        rhs = self._mask_reduced_axis(dot.rhs, rank - 2, 0)
        if dot.lhs.dtype is DType.FLOAT32 and self.context.config.matmul_precision == "bfloat16":
            lhs, rhs = f"to_bfloat16({lhs})", f"to_bfloat16({rhs})"
        if not is_tensor_core_matmul(dot):
            lhs = f"tl.expand_dims({lhs}, -1).to(tl.float32)"
            rhs = f"tl.expand_dims({rhs}, -3).to(tl.float32)"
            return Code(f"tl.sum({lhs} * {rhs}, {rank - 1})", operands)
        templates = [lhs, rhs, "{}"][: len(operands)]
        # `tl.dot` takes one batch axis, and uses `wgmma` only if it has none.
        batch_size = math.prod(map(self.tiling.get_padded_size, dot.shape[:-2]))
        batch_shape = (batch_size,) if batch_size > 1 else ()
        if len(batch_shape) == rank - 2:
            return Code(f"matmul({', '.join(templates)})", operands)
        for index, operand in enumerate(operands):
            shape = *batch_shape, *map(self.tiling.get_padded_size, operand.shape[-2:])
            templates[index] = f"tl.reshape({templates[index]}, {shape})"
        product = f"matmul({', '.join(templates)})"
        return Code(f"tl.reshape({product}, {self._format_shape(dot.shape)})", operands)


def delinearize_index(index: str, inner_counts: Sequence[int | str]) -> list[str]:
    """Return the coordinates of the row-major `index` in the shape `(any, *inner_counts)`."""
    coordinates = []
    for count in reversed(inner_counts):
        coordinates.append("0" if count in (0, 1) else f"{index} % {count}")
        index += "" if count in (0, 1) else f" // {count}"
    return [index, *reversed(coordinates)]


def _format_new_axes(axes: Sequence[int | None]) -> str:
    return f"[{', '.join('None' if a is None else ':' for a in axes)}]" if None in axes else ""


def _format_along_axis(axis: int, rank: int) -> str:
    """Return the subscript that expands a vector to `rank` axes, with its elements along `axis`."""
    return _format_new_axes([0 if other == axis else None for other in range(rank)])


def _format_dtype(dtype: DType) -> str:
    return f"tl.{_DTYPE_NAMES.get(dtype, dtype.value)}"


def _find_approximate_tanhs(roots: Sequence[Node]) -> frozenset[Node]:
    """Return each tanh that reaches `roots` only as bfloat16, and through no exponential."""

    def is_rounding(node: Node) -> bool:
        return isinstance(node, Cast) and node.to is DType.BFLOAT16

    operations = find_nodes(Elementwise, roots)
    exponentials = [x for x in operations if x.op in ("exp", "exp2")]
    precise_nodes = {*walk_nodes(roots, is_rounding), *walk_nodes(exponentials)}
    return frozenset(x for x in operations if x.op == "tanh" and x not in precise_nodes)

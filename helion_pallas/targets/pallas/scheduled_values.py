"""Emit the values and the memory accesses of a scheduled nest."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from helion_pallas.config import Config
from helion_pallas.ir.direct import (
    Bind,
    DynamicSlice,
    Gather,
    IndexedAccess,
    Print,
    Scatter,
    TileSize,
)
from helion_pallas.ir.names import Names
from helion_pallas.ir.nodes import (
    BoundaryMask,
    Broadcast,
    Cast,
    Const,
    Dim,
    Dot,
    Elementwise,
    Node,
    Permute,
    Reduce,
    Tile,
    Value,
)
from helion_pallas.ir.on_chip import ScratchLoad, ScratchStore, TakeAlongLanes
from helion_pallas.ir.ops import ELEMENTWISE, DType
from helion_pallas.schedule.nest import NestSchedule
from helion_pallas.schedule.search import is_table_read
from helion_pallas.targets.code import ATOM, INFIX, Code, build_method_call, format_tuple
from helion_pallas.targets.device_code import DeviceBlock
from helion_pallas.targets.jax_code import format_dtype, get_jax_function
from helion_pallas.targets.ordered_block import OrderedBlock
from helion_pallas.targets.pallas.scheduled_plan import ScheduledPlan


class ScheduledValueBlock(OrderedBlock, DeviceBlock):
    """Emits straight-line code in the kernel of `plan`.

    Values narrower than 32 bits are held widened, and rounded wherever the source converts. Only
    bfloat16 matrices that go straight to a matmul or a store stay narrow.

    Attributes:
        array_names: The variable of each access's `VmemArray`, and of each scratch's ref.
        index_names: The variable of each loop's index.
        is_interpreted: Whether the code is for JAX's TPU interpreter.
    """

    loads_zero_in_tails = False
    is_interpreted = False

    def __init__(self, plan: ScheduledPlan, names: Names, config: Config) -> None:
        super().__init__(names, {}, config, {})
        self.plan, self.schedule = plan, plan.schedule
        tree = self.schedule.tree
        self.array_names: dict[Node, str] = {}
        self.index_names = {
            x: names.create_name(x.name)
            for x, loop in reversed(tree.loops.items())
            if not loop.condition
        }
        self._use_counts = Counter(x for node in tree.nodes for x in node.get_operands())
        self._narrow_values = _find_narrow_values(self.schedule)

    def count_uses(self, node: Node) -> int:
        return self._use_counts[node]

    def get_address_operands(self, access: IndexedAccess) -> Iterable[Node]:
        return [index.start for index in self.schedule.tree.axis_indices[access]]

    def format_shape(self, dims: Sequence[Dim]) -> str:
        return format_tuple(map(self._format_size, dims))

    def _format_size(self, dim: Dim) -> str:
        return f"{self.index_names[dim]}.size" if isinstance(dim, Tile) else str(dim)

    def _build_call(
        self, method: str, access: IndexedAccess, operands: dict[str, Value | None], *options: str
    ) -> Code:
        """Return the call of `method` for `access`, with those of `operands` that are not None."""
        keywords = {name: x for name, x in {"mask": access.mask, **operands}.items() if x}
        dims = format_tuple(
            self.index_names[x] if isinstance(x, Tile) else str(x) for x in access.dims
        )
        arguments = [
            dims,
            *self._format_indices(access),
            *(f"{x}={{}}" for x in keywords),
            *options,
        ]
        template = f"{self.array_names[access]}.{method}({', '.join(arguments)})"
        return Code(template, [*self.get_address_operands(access), *keywords.values()])

    def _format_indices(self, access: IndexedAccess) -> list[str]:
        """Return the arguments of `load` or `store` after `dims`, with `{}` for each start."""
        is_table = is_table_read(access, self.plan.tables)
        added_axis_count = 0 if is_table else max(2 - len(access.index), 0)
        texts = ["0"] * added_axis_count
        checked_axes = []
        for axis, (start, value_axis) in enumerate(self.schedule.tree.axis_indices[access]):
            divisor = self.schedule.get_divisor(start) if start.free and not start.shape else 1
            hint = f", divisor={divisor}" if divisor != 1 else ""
            texts.append(
                "{}" if value_axis is None else f"IndexRange({{}}, axis={value_axis}{hint})"
            )
            if self.schedule.needs_bounds_check(access, axis):
                checked_axes.append(axis + added_axis_count)
        if checked_axes and access not in self.schedule.cached_accesses:
            texts.append(f"checked={checked_axes}")
        if access in self._narrow_values:
            texts.append("narrow=True")
        return texts

    def lower_node(self, node: Node) -> Code:
        match node:
            case Gather():
                return self._build_call("load", node, {})
            case Elementwise("floor_divide" | "remainder" as op, (x, Const(int(n)))) if (
                n > 0 and n.bit_count() == 1
            ):
                # Integer division takes a dozen operations with Python's rounding.
                symbol, level = INFIX["right_shift" if op == "floor_divide" else "bitwise_and"]
                operand = n.bit_length() - 1 if op == "floor_divide" else n - 1
                return Code(f"{{}} {symbol} {operand}", [x], level, [level + 1])
            case TakeAlongLanes(table, index):
                return Code("take_along_lanes({}, {})", [table, index])
            case ScratchLoad(scratch, index):
                name, shape = self.array_names[scratch], self.format_shape(node.shape)
                text = f"load_scratch({name}, {{}}, {shape})"
                return Code(f"{text} != 0" if node.dtype is DType.BOOL else text, [index])
            case ScratchStore(scratch, index, value):
                return Code(
                    f"store_scratch({self.array_names[scratch]}, {{}}, {{}})", [index, value]
                )
            case Cast(value, to) if node in self._narrow_values or value in self._narrow_values:
                return build_method_call(value, f".astype(jnp.{to.value})")
            case Cast(value, to) if to is value.dtype.widened:
                return Code("{}", [value], needs=[ATOM])
            case Cast(value, to):
                return Code(f"round_to_dtype({{}}, {format_dtype(to)})", [value])
            case DynamicSlice(value, axis, start, dim):
                return Code(
                    f"slice_dynamically({{}}, {axis}, {{}}, {self._format_size(dim)})",
                    [value, start],
                )
            case TileSize(tile):
                return Code(self._format_size(tile))
            case Broadcast(value, dims) if not value.shape:
                dtype = format_dtype(node.dtype.widened)
                return Code(f"jnp.full({self.format_shape(dims)}, {{}}, {dtype})", [value])
            case Elementwise(op, args) if not node.shape and ELEMENTWISE[op].kind == "float":
                return Code(
                    f"apply_on_vector_unit({get_jax_function(op)}{', {}' * len(args)})", args
                )
            case Elementwise("where", args) if node.dtype is DType.BOOL:
                return Code("select_booleans({}, {}, {})", args)
            case Reduce(op, Reduce(inner_op, matrix, 1)) if not node.shape and op == inner_op:
                # Mosaic cannot lay out the result of a reduction over lanes as a row.
                return Code(f"reduce_to_scalar(jnp.{op}({{}}, axis=0), jnp.{op})", [matrix])
            case Reduce(op, value) if not node.shape:
                return Code(f"reduce_to_scalar({{}}, jnp.{op})", [value])
            case Permute(value) if node.dtype is DType.BOOL:  # A TPU cannot relayout a mask.
                permuted = super().lower_node(node).template.format("jnp.where({}, 1, 0)")
                return Code(f"{permuted} != 0", [value], INFIX["not_equal"][1])
            case Dot(lhs):
                product = super().lower_node(node)
                options = ", rounded=True" if lhs.dtype is DType.BFLOAT16 else ""
                return Code(f"batched_{product.template[:-1]}{options})", product.operands)
        return super().lower_node(node)

    def format_print(self, node: Print) -> str:
        if self.is_interpreted:
            return self.format_host_print("print_in_interpreter", node, self.index_names)
        # These characters start placeholders, and `pl.debug_print` has no escape for them.
        prefix = node.prefix.translate({ord(x): f"\\x{ord(x):x}" for x in "{}$"})
        if node.value is None:
            return f"pl.debug_print({prefix!r})"
        labels = [" (low word)", " (high word)"] if node.high_word else [""]
        return "\n".join(
            f"pl.debug_print({prefix + label + ' {}'!r}, jnp.asarray({self.get_text(word)}))"
            for label, word in zip(labels, node.get_operands(), strict=True)
        )

    def emit_store(self, scatter: Scatter) -> None:
        options = [f'atomic="{scatter.atomic}"'] if scatter.atomic else []
        if scatter.old_value:
            options.append("returns_old=True")
        text = self.format_code(
            self._build_call(
                "store", scatter, {"value": scatter.value, "expected": scatter.expected}, *options
            )
        )
        if scatter.old_value:
            self.assign_variable(scatter.old_value, text, scatter.location)
        else:
            self.add_statement(text, scatter.location)

    def _get_dependences(self, node: Node) -> Iterable[Node]:
        if isinstance(node, Bind) and isinstance(node.value, ScratchLoad):
            return [node.value.index]
        return super()._get_dependences(node)

    def emit_node(self, node: Node, reused: bool) -> None:
        match node:
            case Bind(variable, ScratchLoad() as load):
                self.assign_variable(variable, self.format_code(self.lower_node(load)), None)
                self.bind_node(node, "")
            case ScratchStore():
                self.add_statement(self.format_code(self.lower_node(node)), None)
                self.bind_node(node, "")
            case _:
                super().emit_node(node, reused)


def _find_narrow_values(schedule: NestSchedule) -> set[Node]:
    """Return the bfloat16 matrices that go from a load or a cast to their uses without widening."""
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in schedule.tree.nodes:
        for operand in node.get_operands():
            users[operand].append(node)
    candidates: set[Node] = set()

    def accepts_narrow(user: Node) -> bool:
        if isinstance(user, Permute | BoundaryMask):
            return user in candidates and len(user.shape) == len(user.value.shape)
        is_widening = isinstance(user, Cast) and user.to is DType.FLOAT32
        return is_widening or isinstance(user, Dot | Scatter)

    for node in reversed(schedule.tree.nodes):
        is_matrix = isinstance(node, Value) and node.dtype is DType.BFLOAT16 and len(node.shape) > 1
        if is_matrix and all(map(accepts_narrow, users[node])):
            candidates.add(node)

    block_accesses = {
        x for allocation in schedule.allocations for x in allocation.block_map.accesses
    }
    narrow_values: set[Node] = set()
    for node in schedule.tree.nodes:
        match node:
            case _ if node not in candidates:
                continue
            case Gather(buffer):
                is_stored_narrow = len(buffer.shape) > 1 and buffer.shape[-2] != 1
                is_narrow = node in block_accesses and is_stored_narrow
                is_narrow &= not all(isinstance(user, Cast) for user in users[node])
            case Cast(value):
                is_narrow = value.dtype is DType.FLOAT32
            case Permute(value) | BoundaryMask(value):
                is_narrow = value in narrow_values
            case _:
                continue
        if is_narrow:
            narrow_values.add(node)
    return narrow_values

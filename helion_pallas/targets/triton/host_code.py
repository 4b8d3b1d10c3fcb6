"""Lowering of host values to torch expressions."""

from helion_pallas.ir.host import (
    Argument,
    Concat,
    CumSum,
    Program,
    Reshape,
    SearchSorted,
    Slice,
    SortRows,
    Uninitialized,
)
from helion_pallas.ir.nodes import (
    Bitcast,
    Broadcast,
    Cast,
    Const,
    Dot,
    Elementwise,
    Iota,
    Node,
    Permute,
    Reduce,
    Type,
    Value,
)
from helion_pallas.ir.ops import DType
from helion_pallas.targets.code import ATOM, INFIX, Code, build_method_call, format_tuple
from helion_pallas.targets.linker import SupportLibrary
from helion_pallas.targets.module import HostBlock, Module

_TORCH_NAMES = {"invert": "bitwise_not", "power": "pow", "max": "amax", "min": "amin"}


class TorchEmitter(HostBlock):
    """Emits the host function. Scalars are Python numbers until an operation needs tensors.

    The code also runs on other batch sizes: it reads a size from an argument that has it, or else
    from a keyword parameter whose default is the compiled size.
    """

    def __init__(self, program: Program, helpers: SupportLibrary) -> None:
        super().__init__(program, helpers)
        arrays = [argument for argument in program.arguments if argument.shape]
        self._sizes = {
            size: f"{self.get_text(argument)}.shape[{axis}]"
            for argument in reversed(arrays)
            for axis, size in enumerate(argument.shape)
            if size not in (0, 1)
        }
        self._size_parameters: list[Argument] = []
        self.device = self.names.create_name("device")
        device = f"{self.get_text(arrays[0])}.device" if arrays else "torch.get_default_device()"
        self.add_statement(f"{self.device} = {device}", None)

    def get_size(self, size: int) -> str:
        """Return the expression for the run-time value of the compiled size `size`."""
        if size in (0, 1):
            return str(size)
        if size not in self._sizes:
            self._sizes[size] = name = self.names.create_name(f"size_{size}")
            self.bind_node(parameter := Argument(Type(DType.INT32)), f"{name}={size}")
            self._size_parameters.append(parameter)
        return self._sizes[size]

    def format_options(self, value: Value) -> str:
        """Return the `dtype` and `device` arguments that allocate a tensor like `value`."""
        return f"dtype={_format_dtype(value.dtype)}, device={self.device}"

    def format_shape(self, value: Value) -> str:
        return format_tuple(map(self.get_size, value.type.static_shape))

    def lower_node(self, node: Node) -> Code:
        match node:
            case Elementwise(op, args) if op not in INFIX:
                operands = ", ".join(map(_format_tensor, args))
                return Code(f"torch.{_TORCH_NAMES.get(op, op)}({operands})", args)
            case Cast(value, to):
                return Code(
                    f"{_format_tensor(value)}.to({_format_dtype(to)})",
                    [value],
                    needs=[ATOM],
                )
            case Bitcast(value, to):
                return Code(f"bitcast_bytes({{}}, {_format_dtype(to)})", [value])
            case Concat(parts, axis):
                return Code(f"torch.cat([{', '.join('{}' for _ in parts)}], {axis})", parts)
            case Broadcast(Const() as value):
                return Code(
                    f"torch.full({self.format_shape(node)}, {{}}, {self.format_options(node)})",
                    [value],
                )
            case Broadcast(value) | Permute(value) | Reshape(value) if not value.shape:
                template = (
                    f"{_format_tensor(value)}.to({self.device}).expand({self.format_shape(node)})"
                )
                return Code(template, [value])
            case Broadcast(value):
                return build_method_call(value, f".expand({self.format_shape(node)})")
            case Uninitialized():
                return Code(f"torch.empty({self.format_shape(node)}, {self.format_options(node)})")
            case Iota(size):
                return Code(f"torch.arange({self.get_size(size)}, {self.format_options(node)})")
            case Permute(value, axes):
                source_axes = [axis for axis in axes if axis is not None]
                order = (
                    *source_axes,
                    *(axis for axis in range(len(value.shape)) if axis not in source_axes),
                )
                suffix = "" if [*order] == sorted(order) else f".permute{order}"
                reshaped = f".reshape({self.format_shape(node)})" if order != axes else ""
                return build_method_call(value, suffix + reshaped)
            case Reduce("sum", value, axis):
                return build_method_call(value, f".sum({axis}, dtype={_format_dtype(node.dtype)})")
            case Reduce(op, value, axis):
                return build_method_call(value, f".{_TORCH_NAMES[op]}({axis})")
            case CumSum(value, axis):
                return build_method_call(
                    value, f".cumsum({axis}, dtype={_format_dtype(node.dtype)})"
                )
            case SortRows(value):
                return Code("sort_rows({})", [value])
            case SearchSorted(matrix, queries):
                template = "torch.searchsorted({}[:, 0].contiguous(), {}, out_int32=True)"
                return Code(template, [matrix, queries], needs=[ATOM, 0])
            case Dot(lhs, rhs):
                return Code("torch.matmul({}.float(), {}.float())", [lhs, rhs], needs=[ATOM] * 2)
            case Reshape(value):
                return build_method_call(value, f".reshape({self.format_shape(node)})")
            case Slice(value, axis, span):
                rows = f"{span.start}::{span.step}"
                narrowed = f"[{':, ' * axis}{rows}].narrow({axis}, 0, {self.get_size(len(span))})"
                return build_method_call(value, narrowed)
        return super().lower_node(node)

    def build_module(self, machine: str, libraries: str = "JAX") -> Module:
        """Return the module, whose entry point takes the size parameters after the arguments."""
        for result in self._program.results:
            self.emit_values([result])
        arguments = (*self._program.arguments, *self._size_parameters)
        self._program = self._program._replace(arguments=arguments)
        return super().build_module(machine, libraries)

    def emit_results(self) -> list[str]:
        """Return an expression for each result.

        No result shares memory with another or an input.
        """
        expressions, owners = [], set()
        for position, result in enumerate(self._program.results):
            owner, is_broadcast = result, False
            while isinstance(owner, Permute | Reshape | Slice | Broadcast) and not isinstance(
                owner.value, Const
            ):
                owner, is_broadcast = owner.value, is_broadcast or isinstance(owner, Broadcast)
            if position in self._program.updated.values():
                template = "{}"
            elif not result.shape:
                template = f"{_format_tensor(result)}.to({self.device}, copy=True)"
            elif is_broadcast or isinstance(owner, Argument) or owner in owners:
                template = "{}.clone()"
            else:  # Autograd forbids changing a view that a custom function returns.
                template = "{}" if owner is result else "{}.detach()"
            expressions.append(self.format_code(Code(template, [result], needs=[ATOM])))
            owners.add(owner)
        return expressions


def _format_tensor(value: Value) -> str:
    return "{}" if value.shape else f"torch.as_tensor({{}}, dtype={_format_dtype(value.dtype)})"


def _format_dtype(dtype: DType) -> str:
    return f"torch.{dtype.value}"

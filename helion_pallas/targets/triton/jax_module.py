"""Emit a module whose host function launches each kernel from JAX, through jax-triton.

jax-triton passes only arrays and numbers. So each kernel gets an entry kernel that builds its
`Layout` arguments, whose strides are constants, since JAX arrays are contiguous and static.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from helion_pallas.chips import Gpu
from helion_pallas.config import Config
from helion_pallas.ir.host import (
    Launch,
    Program,
    SearchSorted,
    SortRows,
    is_constant_or_uninitialized,
)
from helion_pallas.ir.nodes import Buffer, Dot, Node
from helion_pallas.targets.code import ATOM, Code, format_bracketed, format_function, format_tuple
from helion_pallas.targets.jax_code import JaxBlock, format_dtype
from helion_pallas.targets.linker import SupportLibrary
from helion_pallas.targets.module import Module
from helion_pallas.targets.triton.device_code import KernelContext
from helion_pallas.targets.triton.launch import KernelArgument, KernelCall, LaunchEmitter
from helion_pallas.targets.triton.support import (
    access,
    arithmetic,
    block_ranges,
    jax_launch,
    work_list,
)

_HELPERS = SupportLibrary(arithmetic, access, work_list, block_ranges, jax_launch)


def emit(program: Program, gpu: Gpu, config: Config, rejected: Sequence[str] = ()) -> Module:
    """Return the module of `program`, which has no int64 arrays. It uses no TMA descriptors."""
    config = dataclasses.replace(config, tma=False)
    emitter = _JaxLaunchEmitter(program, _HELPERS, gpu, config, rejected)
    return emitter.build_module("NVIDIA GPUs", "JAX, jax-triton and Triton")


class _JaxLaunchEmitter(LaunchEmitter, JaxBlock):
    def lower_node(self, node: Node) -> Code:
        if isinstance(node, Dot):  # In this module, `matmul` is a device function.
            options = 'precision="highest", preferred_element_type=jnp.float32'
            return Code(f"jnp.matmul({{}}, {{}}, {options})", [node.lhs, node.rhs])
        if isinstance(node, SortRows):
            return Code("sort_array_rows({})", [node.value])
        if isinstance(node, SearchSorted):
            template = "jnp.searchsorted({}[:, 0], {})"
            return Code(template, [node.rows, node.queries], needs=[ATOM, 0])
        return super().lower_node(node)

    def format_size(self, size: int) -> str:
        return str(size)

    def format_work_list(self, name: str, counts: Sequence[str]) -> str:
        return format_bracketed(f"{name} = allocate_work_list_ref(", counts, ")")

    def format_output(self, launch: Launch, buffer: Buffer, is_overwritten: bool) -> str:
        operand, dtype = launch.get_operand(buffer), format_dtype(buffer.dtype)
        if not is_overwritten and (filled := self.format_filled_array(operand)):
            return filled
        if is_constant_or_uninitialized(operand):
            return f"lax.empty({self.format_shape(operand.shape)}, {dtype})"
        return f"jnp.asarray({self.get_text(operand)}, {dtype})"

    def emit_array_arguments(
        self, launch: Launch, context: KernelContext, arrays: Mapping[Buffer, str]
    ) -> dict[str, KernelArgument]:
        arguments = {}
        for buffer, name in context.arrays.items():
            array = arrays[buffer]
            if context.is_scalar_argument(buffer):
                scalar = f"jnp.asarray({array}, {format_dtype(buffer.dtype)})"
                arguments[name] = KernelArgument(scalar)
                continue
            value = f"({array}).view(jnp.uint8)" if context.is_emulated(buffer.dtype) else array
            if buffer in context.summary.outputs:
                self.add_statement(f"{array} = jax.new_ref({value})", launch.location)
                value = array
            arguments[name] = KernelArgument(value, layout_shape=buffer.type.static_shape)
        block_size = block_ranges.MASK_BLOCK_SIZE.value
        for mask, name in context.mask_tables.items():
            shape = 2, *(math.ceil(size / block_size) + 1 for size in mask.type.static_shape)
            table = f"build_mask_table({arrays[mask]})"
            arguments[name] = KernelArgument(table, layout_shape=shape)
        return arguments

    def finish_output(self, array: str, buffer: Buffer, context: KernelContext) -> None:
        view = f".view({format_dtype(buffer.dtype)})" * context.is_emulated(buffer.dtype)
        self.add_statement(f"{array} = jax.freeze({array}){view}", None)

    def add_call(self, call: KernelCall) -> None:
        entry = self.create_function_name(f"{call.name}_entry")
        names = self.module_names.create_scope()
        values = [argument.value for argument in call.arguments]
        parameters = [names.create_name(x if x.isidentifier() else "operand") for x in values]
        converted = [*map(_format_device_argument, parameters, call.arguments, strict=True)]
        body = format_bracketed(f"{call.name}(", converted, ")", margin=4).split("\n")
        self.kernels.append(["@triton.jit", *format_function(entry, parameters, body)])
        options = *call.options, f"compute_capability={self._gpu.capability}"
        arguments = [entry, format_tuple(call.grid), *values, *options]
        self.add_statement(format_bracketed("launch_kernel(", arguments, ")"), call.location)


def _format_device_argument(parameter: str, argument: KernelArgument) -> str:
    """Return the expression that converts `parameter` of an entry kernel for its callee."""
    if argument.is_size:  # jax-triton makes a constant of the size 1.
        return f"tl.cast({parameter}, tl.int32)"
    if (shape := argument.layout_shape) is None:
        return parameter
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))] or [1]
    texts = (str(x) if x < 2**31 else f"tl.full((), {x}, tl.int64)" for x in strides)
    return f"Layout({parameter}, {format_tuple(texts)}, {math.prod(shape) >= 2**31})"

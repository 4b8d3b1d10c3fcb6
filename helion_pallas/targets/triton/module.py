"""Emit a module whose host function launches each kernel from torch."""

import math
from collections.abc import Mapping, Sequence

from helion_pallas.chips import Gpu
from helion_pallas.config import Config
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.host import Launch, LaunchResult, Program, is_constant_or_uninitialized
from helion_pallas.ir.nodes import Buffer, Tile
from helion_pallas.ir.ops import DType
from helion_pallas.targets.code import ATOM, Code, format_bracketed, format_tuple
from helion_pallas.targets.linker import SupportLibrary
from helion_pallas.targets.module import Module
from helion_pallas.targets.triton.device_code import KernelContext
from helion_pallas.targets.triton.host_code import TorchEmitter
from helion_pallas.targets.triton.launch import KernelArgument, KernelCall, LaunchEmitter
from helion_pallas.targets.triton.support import (
    access,
    arithmetic,
    block_ranges,
    descriptors,
    work_list,
)

_HELPERS = SupportLibrary(arithmetic, access, descriptors, work_list, block_ranges)
_INDEX_DTYPES = DType.INT32, DType.INT64


def emit(program: Program, gpu: Gpu, config: Config, rejected: Sequence[str] = ()) -> Module:
    """Return the module of `program`.

    `rejected` has a kernel's name once for each tiling of it that has exceeded shared memory.
    """
    emitter = _TorchLaunchEmitter(program, gpu, config, rejected)
    return emitter.build_module("NVIDIA GPUs", "torch and Triton")


class _TorchLaunchEmitter(LaunchEmitter, TorchEmitter):
    def __init__(self, program: Program, gpu: Gpu, config: Config, rejected: Sequence[str]) -> None:
        super().__init__(program, _HELPERS, gpu, config, rejected)
        results = find_nodes(LaunchResult, self._program.results)
        self._in_place = {(x.launch, x.buffer) for x in results if x.in_place}

    def format_size(self, size: int) -> str:
        return self.get_size(size)

    def format_work_list(self, name: str, counts: Sequence[str]) -> str:
        return format_bracketed(f"{name} = allocate_work_list(", [*counts, self.device], ")")

    def add_call(self, call: KernelCall) -> None:
        arguments = [*(argument.value for argument in call.arguments), *call.options]
        opening = f"{call.name}[{format_tuple(call.grid)}]("
        self.add_statement(format_bracketed(opening, arguments, ")"), call.location)

    def emit_array_arguments(
        self, launch: Launch, context: KernelContext, arrays: Mapping[Buffer, str]
    ) -> dict[str, KernelArgument]:
        tensors = {
            buffer: array + ".view(torch.uint8)" * context.is_emulated(buffer.dtype)
            for buffer, array in arrays.items()
        }
        values = {}
        for (buffer, shape, row_axis), name in context.descriptors.items():
            values[name] = f"create_descriptor({tensors[buffer]}, {shape}, {row_axis})"
        for buffer, name in context.arrays.items():
            if context.is_scalar_argument(buffer):
                values[name] = f"convert_scalar({tensors[buffer]})"
            else:
                values[name] = self.names.create_name(f"{buffer.name}_layout")
                layout = _format_layout(tensors[buffer], buffer, context)
                self.add_statement(f"{values[name]} = {layout}", launch.location)
        for mask, name in context.mask_tables.items():
            values[name] = f"get_layout(build_summed_area_table({tensors[mask]}))"
        return {name: KernelArgument(value) for name, value in values.items()}

    def format_output(self, launch: Launch, buffer: Buffer, is_overwritten: bool) -> str:
        operand = launch.get_operand(buffer)
        options = self.format_options(operand)
        if (launch, buffer) in self._in_place:
            return self.get_text(operand)
        if operand in self.scratch:
            row_count, *row_shape = buffer.type.static_shape
            shape = format_tuple([self.get_size(row_count), *map(str, row_shape)])
            return f"torch.empty({shape}, {options})"
        if not is_overwritten and (filled := self.format_filled_array(operand)):
            return filled
        if is_constant_or_uninitialized(operand):
            return f"torch.empty({self.format_shape(operand)}, {options})"
        if not operand.shape:
            return f"torch.as_tensor({self.get_text(operand)}, {options}).clone()"
        template = "{}.clone(memory_format=torch.contiguous_format)"
        return self.format_code(Code(template, [operand], needs=[ATOM]))


def _format_layout(tensor: str, buffer: Buffer, context: KernelContext) -> str:
    """Return the call that gives the layout of `tensor`, the operand of `buffer`."""
    block_shape, tiled_axes = [1] * len(buffer.shape), set()
    for indexed_access, axis_indices in context.summary.axis_indices.items():
        for array_axis, (_, axis) in enumerate(axis_indices):
            if indexed_access.buffer is buffer and axis is not None:
                dim = indexed_access.dims[axis]
                size = context.tiling.get_padded_size(dim)
                block_shape[array_axis] = max(block_shape[array_axis], size)
                if isinstance(dim, Tile):
                    tiled_axes.add(array_axis)
    is_scalar_access = math.prod(block_shape) == 1
    blocks = "" if is_scalar_access else f", {tuple(block_shape)}, {tuple(sorted(tiled_axes))}"
    is_index_input = buffer.dtype in _INDEX_DTYPES and buffer not in context.summary.outputs
    is_table = is_index_input and len(block_shape) == 2 and block_shape[0] == 1
    return f"{'get_table_layout' if is_table else 'get_layout'}({tensor}{blocks})"

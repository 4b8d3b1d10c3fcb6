"""Emit the host code that builds a paged kernel's DMA descriptors, and launches the kernel."""

import math

import numpy as np

from helion_pallas.ir import build
from helion_pallas.ir.gathers import PagedIndex
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.host import Launch, strip_reshapes
from helion_pallas.ir.indices import evaluate_scalar, linearize_index
from helion_pallas.ir.nodes import Buffer, Load, Node
from helion_pallas.targets.code import format_bracketed, format_function
from helion_pallas.targets.index_code import IndexBlock
from helion_pallas.targets.jax_code import format_dtype
from helion_pallas.targets.module import Schedule
from helion_pallas.targets.pallas.describe_paged import describe_paged_schedule
from helion_pallas.targets.pallas.host import PallasHost
from helion_pallas.targets.pallas.paged_kernel import PagedKernelEmitter
from helion_pallas.targets.pallas.paged_operands import Operand
from helion_pallas.targets.pallas.paged_plan import GatherPlan
from helion_pallas.targets.pallas.support.paged_buffers import MultiHeadBuffer, QueryTileBuffer
from helion_pallas.transforms.simplify import simplify_nodes


def get_paged_inputs(launch: Launch, emitter: PagedKernelEmitter) -> list[Buffer]:
    """Return the buffers whose initial contents the kernel of `emitter` needs."""
    loaded = (load.buffer for load in find_nodes(Load, launch.kernel.effects))
    return [*emitter.tables, *loaded, *emitter.plan.operands.preserved]


def launch_paged(host: PallasHost, launch: Launch, name: str, emitter: PagedKernelEmitter) -> None:
    """Emit the statements that call the kernel `name`, and name its outputs."""
    plan, preserved = emitter.plan, emitter.plan.operands.preserved
    sequence = plan.nest.sequences.index
    descriptors = {x: _emit_descriptors(host, launch, x, sequence) for x in plan.gathers}
    arrays = [*emitter.inputs, *(x for x in emitter.outputs if x.buffer in preserved)]
    in_smem = [host.format_table(launch, table) for table in emitter.tables]
    in_smem += [descriptors[gather] for gather in emitter.resident_gathers]
    in_hbm = [descriptors[gather] for gather in emitter.streamed_gathers]
    in_hbm += [_format_operand(host, launch, operand) for operand in arrays]
    outputs = {x.buffer: (x.shape, x.dtype) for x in emitter.outputs}
    host.schedules.append(Schedule(launch.location, [*describe_paged_schedule(plan)]))
    parameters = [*emitter.tables, *[None] * len(descriptors), *(x.buffer for x in arrays)]
    host.add_debug_info(launch, name, [*parameters, *outputs])
    scratch = f"scratch_shapes=[WorkItems.allocate({plan.entry_count})]"
    results = host.emit_pallas_call(launch, name, in_smem, in_hbm, outputs, preserved, [scratch])
    for output, result in zip(emitter.outputs, results, strict=True):
        if output.is_lane_vector:
            host.emit_conversion("unpack_from_lanes", result, output.buffer)
        elif len(output.buffer.shape) < 3:
            host.emit_conversion("unpad_lanes", result, output.buffer)


def _format_operand(host: PallasHost, launch: Launch, operand: Operand) -> str:
    """Return the array of `operand.shape`, reshaped once from the array behind any view."""
    buffer, source = operand.buffer, strip_reshapes(launch.get_operand(operand.buffer))
    if operand.is_lane_vector and not isinstance(operand.rows, PagedIndex):
        return f"pack_along_lanes({host.get_operand_name(launch, buffer)}, {operand.unit_rows})"
    if operand.buffer_class in (MultiHeadBuffer, QueryTileBuffer) and len(buffer.shape) < 3:
        return f"pad_to_lanes({host.get_operand_name(launch, buffer)})"
    text = host.get_text(source)
    text = text if source.shape == operand.shape else f"jnp.reshape({text}, {operand.shape})"
    return (
        text if operand.dtype is buffer.dtype else f"{text}.astype({format_dtype(operand.dtype)})"
    )


def _emit_descriptors(host: PallasHost, launch: Launch, gather: GatherPlan, sequence: Node) -> str:
    """Emit a function that builds the descriptors of `gather`, call it, and return the result."""
    page, names = build.create_index_variable("page"), host.module_names.create_scope()
    first_row = simplify_nodes([gather.index.build_first_row(page)])
    loads = find_nodes(Load, first_row)
    tables = {x: names.create_name(x.name) for x in dict.fromkeys(load.buffer for load in loads)}
    body = IndexBlock(names, tables)
    # XLA's gathers are slow on a TPU, so a table that is read in order is sliced instead.
    slices = {}
    for load in loads:
        if text := _format_table_slice(load, tables[load.buffer], sequence, page, gather.shape):
            slices[load] = text
    operand = gather.operands[0]
    arguments = [
        body.define_scalar_function("get_first_row", [sequence, page, *slices], first_row),
        *map(str, (gather.shape, gather.index.page_size, operand.buffer.shape[0])),
        str(operand.unit_rows),
        *slices.values(),
    ]
    call = format_bracketed("build_dma_descriptors(", arguments, ")")
    if gather.slot_words:
        call = format_bracketed("pad_to_descriptor_tiles(", [call], ")")
    body.add_statement(f"return {call}", None)
    function = host.names.create_name(f"build_{gather.name}_descriptors")
    host.kernels.append(format_function(function, [*tables.values()], body.lines))
    result = host.names.create_name(f"{gather.name}_descriptors")
    passed_tables = [host.format_operand(launch, table) for table in tables]
    host.add_statement(
        format_bracketed(f"{result} = {function}(", passed_tables, ")"), launch.location
    )
    return result


def _format_table_slice(
    load: Load, table: str, sequence: Node, page: Node, shape: tuple[int, int]
) -> str | None:
    """Return a slice of `table` that broadcasts to the values of `load` over `shape`, or None.

    `shape` has the trip counts of the variables `sequence` and `page`.
    """
    if not load.index or load.index[-1] is not page:
        return None
    *leading_shape, column_count = load.buffer.type.static_shape
    row = linearize_index(load.index[:-1], leading_shape)
    rows = evaluate_scalar(row, {sequence: np.arange(shape[0])})
    if rows is None or column_count < shape[1]:
        return None
    begin, end = int(rows.min()), int(rows.max()) + 1
    if begin < 0 or end > math.prod(leading_shape) or [*rows.flat] != [*range(begin, end)]:
        return None
    return f"{table}.reshape(-1, {column_count})[{begin}:{end}, :{shape[1]}]"

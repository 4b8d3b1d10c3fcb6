"""Lower each `ScatterRows` to a kernel that computes its destinations and copies the rows."""

import math

from helion_pallas.chips import Chip
from helion_pallas.errors import NotPipelinable
from helion_pallas.ir import build
from helion_pallas.ir.gathers import extract_scalar_expression, match_paged_index
from helion_pallas.ir.graph import find_nodes, rewrite
from helion_pallas.ir.host import (
    Launch,
    LaunchResult,
    Program,
    ScatterRows,
    reshape_array,
)
from helion_pallas.ir.indices import match_tile_offset
from helion_pallas.ir.nest import AttentionLoopNest, get_trip_count
from helion_pallas.ir.nodes import Buffer, Node, TileIndex, Value, declare_node
from helion_pallas.targets.code import format_bracketed, format_function
from helion_pallas.targets.module import Schedule
from helion_pallas.targets.pallas.debug_info import ArrayUse, KernelDebugInfo, list_source_lines
from helion_pallas.targets.pallas.host import PallasHost
from helion_pallas.targets.pallas.smem_index_code import SmemIndexEmitter


@declare_node
class ScatterLaunch(Launch):
    """A launch whose buffers are its tables, the source rows and the target, in that order.

    `kernel` is that of a `ScatterIndexLaunch`. If its tables exceed the SMEM budget, XLA runs it,
    `has_slot_mapping` is true, and the only table is the resulting vector of destinations.
    """

    has_slot_mapping: bool


def lower_scatter_rows(program: Program, chip: Chip) -> Program:
    """Return `program` with a `ScatterLaunch` in place of each `ScatterRows`."""

    def lower_node(node: Node) -> Node:
        return _build_launch_result(node, chip) if isinstance(node, ScatterRows) else node

    return program._replace(results=rewrite(program.results, lower_node))


def get_max_table_size(chip: Chip) -> int:
    """Return how many 32-bit elements the tables of a scatter kernel may have in total."""
    return chip.smem_budget_bytes // 4


def _build_launch_result(scatter: ScatterRows, chip: Chip) -> Value:
    assert isinstance(scatter.destinations, LaunchResult)
    index_launch, row_count = scatter.destinations.launch, scatter.rows.type.static_shape[0]
    operands = {table: index_launch.get_operand(table) for table in index_launch.buffers[:-1]}
    max_row_count = get_max_table_size(chip)
    has_slot_mapping = sum(math.prod(x.type.static_shape) for x in operands) > max_row_count
    if has_slot_mapping:
        if row_count > max_row_count:
            raise NotPipelinable(
                f"SMEM can hold the indices of {max_row_count:,} rows, and this loop copies "
                f"{row_count:,}.",
                scatter.location,
                "Split the batch into several calls.",
            )
        operands = {scatter.destinations.buffer: scatter.destinations}
    for name, array in (("rows", scatter.rows), (scatter.name, scatter.target)):
        length, *row_shape = array.type.static_shape
        if len(row_shape) < 2:  # A DMA can slice dimension -3 at any row.
            array = reshape_array(array, (length, 1, math.prod(row_shape)))
        operands[Buffer(array.type, name=name)] = array
    buffers, inputs = tuple(operands), tuple(operands.values())
    launch = ScatterLaunch(
        index_launch.kernel, buffers, inputs, has_slot_mapping, location=scatter.location
    )
    return reshape_array(LaunchResult(launch, buffers[-1]), scatter.type.static_shape)


def launch_scatter(host: PallasHost, launch: ScatterLaunch) -> None:
    """Emit the kernel of `launch`, and the statement that calls it."""
    *tables, source, target = launch.buffers
    name = host.names.create_name(f"scatter_{target.name}_kernel")
    host.kernels.append(_emit_kernel(host, launch, name))
    if launch.has_slot_mapping:
        description = "XLA computes the destination of each row, and one DMA copies it"
    else:
        description = "Scalar code computes the destinations, and one DMA copies each page's rows"
    sentence = f"{description} from HBM to HBM. The array is updated in place."
    host.schedules.append(Schedule(launch.location, [sentence]))
    target_use = ArrayUse(target.name, stores=list_source_lines([launch]))
    host.debug_infos[name] = KernelDebugInfo(
        host.schedules[-1], [*[None] * (len(tables) + 1), target_use]
    )
    rows, contents = (host.get_operand_name(launch, buffer) for buffer in (source, target))
    host.emit_pallas_call(
        launch,
        name,
        in_smem=[host.format_table(launch, table) for table in tables],
        in_hbm=[rows, contents],
        outputs={target: (target.type.static_shape, target.dtype)},
        preserved=[target],
        more_options=["scratch_shapes=[pltpu.SemaphoreType.DMA]"],
    )


def _emit_kernel(host: PallasHost, launch: ScatterLaunch, name: str) -> list[str]:
    *tables, source, target = launch.buffers
    names = host.module_names.create_scope()
    table_refs = {table: names.create_name(table.name) for table in tables}
    name_hints = "rows_hbm", f"{target.name}_aliased", f"{target.name}_hbm", "semaphore"
    source_ref, aliased_ref, target_ref, semaphore = map(names.create_name, name_hints)
    body = SmemIndexEmitter(names, table_refs)
    if launch.has_slot_mapping:
        get_rows = f"lambda _: (Span(0, {source.shape[0]}), 0, 0)"
        get_destination = f"lambda *index: {table_refs[tables[0]]}[index[1]]"
        arguments = ["1", get_rows, get_destination, "page_size=1"]
    else:
        arguments = _emit_index_functions(AttentionLoopNest.from_kernel(launch.kernel), body)
    arguments = [source_ref, target_ref, semaphore, *arguments]
    body.add_statement(format_bracketed("scatter_rows(", arguments, ")", 4), None)
    parameters = [*table_refs.values(), source_ref, aliased_ref, target_ref, semaphore]
    return format_function(name, parameters, body.lines)


def _emit_index_functions(nest: AttentionLoopNest, body: SmemIndexEmitter) -> list[str]:
    """Add the index functions of `scatter_rows` to `body`, and return its last four arguments."""
    (store,), sequence = nest.stores, nest.sequences.index
    source_rows, index = match_tile_offset(store.index[0]), match_paged_index(store.value)
    assert source_rows and index
    position = build.create_index_variable("position")
    body.unclamped_variables = frozenset([position])
    elements: dict[Value, Value] = dict.fromkeys(find_nodes(TileIndex, [store]), position)
    destination = extract_scalar_expression(store.value, elements)
    return [
        str(get_trip_count(nest.sequences)),
        body.define_scalar_function(
            "get_rows", [sequence], [nest.outer, source_rows[1], index.shift]
        ),
        body.define_scalar_function("get_destination", [sequence, position], [destination]),
        f"page_size={index.page_size}",
    ]

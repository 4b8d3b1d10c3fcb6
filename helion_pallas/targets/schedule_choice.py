"""Choose each top-level loop's schedule: pipelined if its target has one, and otherwise direct."""

from collections.abc import Callable, Mapping

from helion_pallas.errors import NotPipelinable
from helion_pallas.ir.direct import (
    DynamicSlice,
    Gather,
    Print,
    Scatter,
    TileSize,
    find_all_accesses,
    is_write,
)
from helion_pallas.ir.graph import Rule, find_nodes, transform_nodes, walk_nodes
from helion_pallas.ir.host import Argument, DirectLaunch, Launch, LaunchResult, Program
from helion_pallas.ir.nodes import Loop, Node, Value
from helion_pallas.ir.ops import DType


def choose_schedules[T](program: Program, emit: Callable[[Program], T]) -> tuple[Program, T]:
    """Return `program` with its direct launches marked, and the result of `emit` on that."""
    launches = find_nodes(Launch, program.results)
    reasons = {x: reason for x in launches if (reason := _find_unpipelinable_node(x))}

    def try_emit() -> tuple[Program, T]:
        return (marked := _mark_direct_launches(program, reasons)), emit(marked)

    try:
        return try_emit()
    except NotPipelinable as reason:
        pipelined_launches, shared_reason = [x for x in launches if x not in reasons], reason
    for launch in pipelined_launches if pipelined_launches[1:] else ():
        try:
            emit(_isolate_launch(launch, program))
        except NotPipelinable as reason:
            reasons[launch] = reason
    if any(launch in reasons for launch in pipelined_launches):
        try:
            return try_emit()
        except NotPipelinable as reason:  # One loop's gathers change how the others are scheduled.
            shared_reason = reason
    reasons = dict.fromkeys(pipelined_launches, shared_reason) | reasons
    return try_emit()


def _find_unpipelinable_node(launch: Launch) -> NotPipelinable | None:
    written = {x.buffer for x in find_all_accesses(launch.kernel.effects) if is_write(x)}
    for node in walk_nodes(launch.kernel.effects):
        match node:
            case Scatter(atomic=str()):
                problem = "This is an atomic."
            case Gather(buffer) if buffer in written:
                problem = f"This reads `{buffer.name}`, which the same loop writes."
            case Loop(condition=Value()):
                problem = "This is a `while`, a scan, or an `if` around a store."
            case Loop(iter_args=(_, *_), effects=(_, *_)):
                problem = "This loop both stores and carries values."
            case Gather() | Scatter():
                problem = "This access has a mask or an index that varies within a row."
            case Print():
                problem = "This prints."
            case DynamicSlice():
                problem = "This moves elements within a value."
            case TileSize():
                problem = "This needs the size of a tile."
            case Value() if node.dtype in (DType.INT8, DType.INT16):
                problem = f"This is {node.dtype.value}."
            case _:
                continue
        return NotPipelinable(problem, node.location or launch.location)
    return None


def _mark_direct_launches(program: Program, reasons: Mapping[Launch, NotPipelinable]) -> Program:
    def rebuild_node(node: Node, get_rebuilt: Rule) -> Node:
        rebuilt = node.map_operands(get_rebuilt)
        if isinstance(node, Launch) and node in reasons:
            return DirectLaunch(
                **rebuilt.get_attributes(), reason=reasons[node], location=node.location
            )
        return rebuilt

    return program._replace(results=transform_nodes(program.results, rebuild_node))


def _isolate_launch(launch: Launch, program: Program) -> Program:
    """Return a program of only `launch`, whose arguments include the results of earlier ones."""
    result_arguments: list[Argument] = []

    def rebuild_node(node: Node, get_rebuilt: Rule) -> Node:
        if not isinstance(node, LaunchResult):
            return node.map_operands(get_rebuilt)
        result_arguments.append(Argument(node.type, name=node.name))
        return result_arguments[-1]

    operands = transform_nodes(
        launch.inputs, rebuild_node, stop=lambda node: isinstance(node, LaunchResult)
    )
    written_buffers = dict.fromkeys(
        x.buffer for x in find_all_accesses(launch.kernel.effects) if is_write(x)
    )
    launch = launch.replace(inputs=operands)
    results = tuple(LaunchResult(launch, buffer) for buffer in written_buffers)
    arguments = (*program.arguments, *result_arguments)
    return program._replace(arguments=arguments, results=results, returns_tuple=True, updated={})

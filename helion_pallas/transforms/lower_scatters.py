"""Lower a scatter of whole rows to a launch that computes its slot mapping, and a `ScatterRows`.

The slot mapping is index arithmetic, and is the same for every layer of a model. The `ScatterRows`
copies from main memory to main memory, so it needs no tiles.
"""

from helion_pallas.errors import NotPipelinable
from helion_pallas.ir import build
from helion_pallas.ir.gathers import get_gathered_axes, is_scatter
from helion_pallas.ir.graph import find_accesses, replace_effects, rewrite, substitute_nodes
from helion_pallas.ir.host import (
    DirectLaunch,
    Launch,
    LaunchResult,
    Program,
    ScatterIndexLaunch,
    ScatterRows,
    reshape_array,
    restore_row_shape,
)
from helion_pallas.ir.indices import match_static_slice, match_tile_offset
from helion_pallas.ir.nest import AttentionLoopNest, get_trip_count
from helion_pallas.ir.nodes import Broadcast, Buffer, Load, Node, Store, Type, Value
from helion_pallas.ir.ops import DType


def lower_scatters(program: Program) -> Program:
    return program._replace(results=rewrite(program.results, _lower_launch_result))


def _lower_launch_result(node: Node) -> Node:
    if not isinstance(node, LaunchResult) or isinstance(node.launch, DirectLaunch):
        return node
    nest = AttentionLoopNest.from_kernel(node.launch.kernel)
    if not any(map(is_scatter, nest.stores)):
        return node
    value = restore_row_shape(node.launch.get_operand(node.buffer))
    for store in nest.stores:
        source = match_row_copy(store, nest)
        if store.buffer is node.buffer:
            slot_mapping = _build_slot_mapping(store, source, nest, node.launch)
            shape = (*source.buffer.type.static_shape[:1], *value.type.static_shape[1:])
            rows = reshape_array(node.launch.get_operand(source.buffer), shape)
            value = ScatterRows(value, slot_mapping, rows, name=node.name, location=store.location)
    return reshape_array(value, node.type.static_shape)


def match_row_copy(store: Store, nest: AttentionLoopNest) -> Load:
    """Return the load of whole rows that `store` scatters, or raise `NotPipelinable`."""
    source = store.value
    shape = store.buffer.type.static_shape

    def covers_axis(index: Value, size: int) -> bool:
        is_head_axis = index is nest.heads.index and get_trip_count(nest.heads) == size
        return is_head_axis or match_static_slice(index) == range(size)

    def depends_on_sequence(index: Value) -> bool:
        """Return whether `index` is a range of rows that is not shared between sequences."""
        tile_offset = match_tile_offset(index)
        if tile_offset is None:
            return False
        _, offset = tile_offset
        return get_trip_count(nest.sequences) == 1 or bool(offset.free | nest.outer.begin.free)

    if (
        get_gathered_axes(store) == [0]
        and isinstance(source, Load)
        and depends_on_sequence(source.index[0])
        and source.index[1:] == store.index[1:]
        and source.buffer.shape[1:] == shape[1:]
        and all(map(covers_axis, store.index[1:], shape[1:], strict=True))
    ):
        return source
    raise NotPipelinable(
        "A loop that scatters rows can only copy whole rows from another tensor, and each "
        "sequence must read different rows of that tensor.",
        store.location,
        "Write `cache[slots, :, :] = new[tile, :, :]`, with `new` computed in host code or by an "
        "earlier top-level loop.",
    )


def _build_slot_mapping(
    store: Store, source: Load, nest: AttentionLoopNest, launch: Launch
) -> Value:
    """Build an int32 vector with the destination of each row of `source`, or -1 if it has none."""
    buffer = Buffer(Type(DType.INT32, source.buffer.shape[:1]), name="destinations")
    index_store = Store(buffer, source.index[:1], store.index[0], location=store.location)
    head_loop = nest.heads.replace(effects=(index_store,))
    effects = substitute_nodes(launch.kernel.effects, {nest.heads: head_loop})

    operands: dict[Buffer, Value] = {}
    for access in find_accesses(effects):
        if access.buffer is not buffer:
            operands[access.buffer] = launch.get_operand(access.buffer)
    operands[buffer] = Broadcast(build.make_const(-1, DType.INT32), buffer.shape)
    kernel = replace_effects(launch.kernel, effects)
    index_launch = ScatterIndexLaunch(
        kernel, tuple(operands), tuple(operands.values()), location=store.location
    )
    return LaunchResult(index_launch, buffer)

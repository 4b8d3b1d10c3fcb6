"""Loop fission: give each inner tile loop its own launch, so that a nest has at most one.

The first launch stores the results of the first loop in scratch arrays, which have a row for each
output row. The next launch loads them from there.
"""

from helion_pallas.errors import NotPipelinable
from helion_pallas.ir.graph import find_nodes, replace_effects, substitute_nodes
from helion_pallas.ir.host import Launch, LaunchResult, Uninitialized, replace_kernel
from helion_pallas.ir.indices import match_tile_offset
from helion_pallas.ir.nest import get_trip_count
from helion_pallas.ir.nodes import (
    Buffer,
    Iota,
    Kernel,
    Load,
    Loop,
    LoopResult,
    Node,
    Store,
    Tile,
    Type,
    Value,
)
from helion_pallas.transforms.canonicalize_loop_nest import canonicalize_loop_nest
from helion_pallas.transforms.simplify import simplify
from helion_pallas.transforms.split_heads import split_heads

_MAX_LAUNCHES = 3


def fission_inner_loops(node: Node) -> Node:
    """Split a pipelined launch `node` into a chain with one inner loop in each launch.

    Returns the last launch of the chain, or `node` itself if it needs no split.
    """
    if type(node) is not Launch or len(_find_inner_loops(node.kernel)) < 2:
        return node
    kernel = canonicalize_loop_nest(simplify(split_heads(node.kernel)))
    inner_loops = _find_inner_loops(kernel)
    if len(inner_loops) < 2:
        return node
    if len(inner_loops) > _MAX_LAUNCHES:
        raise NotPipelinable(
            f"There are more than {_MAX_LAUNCHES} inner tile loops, and each would be a launch.",
            inner_loops[_MAX_LAUNCHES].location,
            "Fuse several of them into one loop.",
        )
    first_loop = inner_loops[0]
    head_loop, outer, sequence_loop = (
        loop for loop in find_nodes(Loop, kernel.effects) if loop.effects
    )
    scratch_loads = {}
    scratch_stores = []
    for result in find_nodes(LoopResult, kernel.effects):
        if result.loop is not first_loop:
            continue
        load = build_scratch_load(result, sequence_loop, outer, head_loop)
        if load is None:
            raise NotPipelinable(
                f"`{result.name}` passes between two inner tile loops, so it must have one row for "
                f"each row of `{outer.index.name}`, which must index the first axis of the result.",
                first_loop.location,
                "Fuse the two loops, or give each a top-level loop.",
            )
        scratch_loads[result] = load
        scratch_stores.append(Store(load.buffer, load.index, result, location=first_loop.location))
    scratch_head_loop = head_loop.replace(effects=tuple(scratch_stores))
    producer = replace_effects(
        kernel, substitute_nodes(kernel.effects, {head_loop: scratch_head_loop})
    )
    consumer = replace_effects(kernel, substitute_nodes(kernel.effects, scratch_loads))
    return fission_inner_loops(chain_launches(node, producer, consumer))


def build_scratch_load(
    value: Value, sequence_loop: Loop, outer: Loop, head_loop: Loop, *extra_axes: tuple[Value, int]
) -> Load | None:
    """Build a load of `value` from a new scratch array `[rows, heads, *extra_axes, *features]`.

    `extra_axes` are (index, size) pairs. Returns None unless `value` has the shape
    `[outer tile, *features]` and each sequence stores to its own range of output rows.
    """
    store = head_loop.effects[0]
    assert isinstance(store, Store) and not isinstance(head_loop.index, Tile)
    if value.shape[:1] != (outer.index,):
        return None
    feature_sizes = [size for size in value.shape[1:] if isinstance(size, int)]
    if len(feature_sizes) != len(value.shape) - 1:
        return None
    sequences_share_rows = any(sequence_loop.index in index.free for index in store.index[1:])
    if sequences_share_rows or not match_tile_offset(store.index[0]):
        return None
    extra_indices = [index for index, _ in extra_axes]
    extra_sizes = [size for _, size in extra_axes]
    shape = (store.buffer.shape[0], get_trip_count(head_loop), *extra_sizes, *feature_sizes)
    indices = (store.index[0], head_loop.index, *extra_indices, *map(Iota, feature_sizes))
    buffer = Buffer(Type(value.dtype, shape), name=f"{value.name}_partial")
    return Load(buffer, indices, name=value.name)


def chain_launches(launch: Launch, producer: Kernel, consumer: Kernel) -> Launch:
    """Return a launch of `consumer` that reads the scratch arrays that `producer` stores.

    Both kernels take their other operands from `launch`.
    """
    operands = dict(zip(launch.buffers, launch.inputs, strict=True))
    scratch_buffers = [store.buffer for store in find_nodes(Store, producer.effects)]
    operands |= {buffer: Uninitialized(buffer.type) for buffer in scratch_buffers}
    producer_launch = replace_kernel(launch, producer, operands)
    operands |= {buffer: LaunchResult(producer_launch, buffer) for buffer in scratch_buffers}
    return replace_kernel(launch, consumer, operands)


def _find_inner_loops(kernel: Kernel) -> list[Loop]:
    """Return the tile loops of `kernel` that have no effects, in dependence order."""
    loops = find_nodes(Loop, kernel.effects)
    return [loop for loop in loops if isinstance(loop.index, Tile) and not loop.effects]

"""Vectorize grid loops whose iterations are independent, such as those over heads.

The loop becomes a tile loop, and each value that depends on its index gets that tile as a leading
axis, as under `jax.vmap`. The kernel's accesses must be gathers and scatters.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from helion_pallas.analysis.dependences import has_disjoint_accesses
from helion_pallas.ir import build
from helion_pallas.ir.direct import Bind, DynamicSlice, Gather, Scatter, expand_to_rank
from helion_pallas.ir.graph import (
    Rule,
    find_nodes,
    replace_effects,
    rewrite,
    transform_nodes,
    walk_nodes,
)
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nodes import (
    BoundaryMask,
    Broadcast,
    Dot,
    Elementwise,
    Kernel,
    Loop,
    LoopResult,
    Node,
    Permute,
    Reduce,
    Tile,
    TileIndex,
    Type,
    Value,
    Var,
)


def sink_grid_loops(kernel: Kernel) -> Kernel:
    """Move each vectorizable loop whose body is one tile loop into that loop."""

    def sink_loop(node: Node) -> Node:
        match node:
            case Loop(effects=(Loop(Tile(), iter_args=(), sparsity=None) as inner,)):
                if _is_vectorizable(node):
                    return inner.replace(effects=(node.replace(effects=inner.effects),))
        return node

    return replace_effects(kernel, rewrite(kernel.effects, sink_loop))


def find_vectorizable_loops(kernel: Kernel, is_parallel: bool = False) -> list[Loop]:
    """Return the innermost vectorizable loops. `is_parallel` declares all loops independent."""
    loops: list[Loop] = []
    for loop in find_nodes(Loop, kernel.effects):
        if _is_vectorizable(loop, is_parallel) and set(loops).isdisjoint(walk_nodes([loop])):
            loops.append(loop)
    return loops


def vectorize_loops(kernel: Kernel, tiles: Mapping[Node, Tile]) -> Kernel:
    """Vectorize each loop whose index is a key of `tiles`, with that tile as its new index."""

    def rewrite_node(node: Node) -> Node:
        if isinstance(node, Loop) and node.index in tiles:
            tile = tiles[node.index]
            return node.replace(index=tile, effects=vectorize_nodes(node.effects, node.index, tile))
        return node

    return replace_effects(kernel, rewrite(kernel.effects, rewrite_node))


def _is_vectorizable(loop: Loop, is_parallel: bool = False) -> bool:
    if isinstance(loop.index, Tile) or loop.iter_args or len(get_static_range(loop) or ()) < 2:
        return False
    if loop.condition or not loop.effects:
        return False
    scalar_operands: list[Node | None] = []
    for node in walk_nodes(loop.body):
        if isinstance(node, Loop):
            scalar_operands += node.begin, node.end, node.condition
            if node.sparsity:
                scalar_operands += node.sparsity.is_nonempty_block, node.sparsity.is_full_block
        elif isinstance(node, DynamicSlice):
            scalar_operands.append(node.start)
    batched = _find_batched_nodes(loop.body, loop.index)
    if not batched.isdisjoint(scalar_operands):
        return False
    if any(batched.isdisjoint(store.index) for store in find_nodes(Scatter, loop.body)):
        return False
    return is_parallel or has_disjoint_accesses(loop)


def _find_batched_nodes(roots: Sequence[Node], index: Node) -> set[Node]:
    """Return the values and stores under `roots` that can differ between values of `index`."""
    nodes = list(walk_nodes(roots))
    sources: dict[Node, Sequence[Node]] = {}
    for node in nodes:
        match node:
            case Loop():
                sources |= zip(
                    node.iter_args, zip(node.init_args, node.yields, strict=True), strict=True
                )
            case LoopResult(inner, position):
                sources[node] = [inner.iter_args[position]]
            case Bind(variable, value):
                sources[variable] = [value]
            case Scatter(old_value=Var() as old_value):
                sources[old_value] = node.index
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        if isinstance(node, Value | Scatter):
            for operand in sources.get(node) or node.get_operands():
                users[operand].append(node)
    return set(walk_nodes([index], operands=users.__getitem__))


def vectorize_nodes[N: Node](roots: Sequence[N], index: Node, tile: Tile) -> tuple[N, ...]:
    """Return `roots` for all the values of the grid index `index` that are in `tile`."""
    batched = _find_batched_nodes(roots, index)

    def vectorize_node(node: Node, get_rebuilt: Rule) -> Node:
        def align_operand(value: Value, rank: int) -> Value:
            """Return `value` with the unit axes that broadcast it in a result of `rank` axes."""
            rebuilt = get_rebuilt(value)
            assert isinstance(rebuilt, Value)
            if value in batched:
                return expand_to_rank(rebuilt, 0, rank + 1)
            return build.add_leading_axes(rebuilt, rank + 1)

        def broadcast_operand(value: Value) -> Value:
            if isinstance(value, Broadcast):
                source = align_operand(value.value, len(value.dims))
                return value.replace(value=source, dims=(tile, *value.dims))
            return build.broadcast_to(align_operand(value, len(value.shape)), (tile, *value.shape))

        def rebuild_carried(values: Sequence[Value], variables: Sequence[Var]) -> tuple[Node, ...]:
            pairs = zip(values, variables, strict=True)
            return tuple(broadcast_operand(x) if y in batched else get_rebuilt(x) for x, y in pairs)

        if isinstance(node, Loop):
            sparsity = node.sparsity and node.sparsity.replace(
                is_nonempty_block=get_rebuilt(node.sparsity.is_nonempty_block),
                is_full_block=get_rebuilt(node.sparsity.is_full_block),
                unmasked_yields=rebuild_carried(node.sparsity.unmasked_yields, node.iter_args),
            )
            yields = rebuild_carried(node.yields, node.iter_args)
            return node.replace(
                begin=get_rebuilt(node.begin),
                end=get_rebuilt(node.end),
                iter_args=tuple(map(get_rebuilt, node.iter_args)),
                init_args=rebuild_carried(node.init_args, node.iter_args),
                yields=yields,
                effects=tuple(map(get_rebuilt, node.effects)),
                sparsity=sparsity,
                condition=node.condition and get_rebuilt(node.condition),
            )
        match node:
            case _ if node not in batched:
                pass
            case Var() if node is index:
                return TileIndex(tile)
            case Var():
                return node.replace(declared=Type(node.dtype, (tile, *node.shape)))
            case Elementwise(_, args):
                return node.replace(args=tuple(align_operand(x, len(node.shape)) for x in args))
            case Broadcast(value, dims):
                return node.replace(value=align_operand(value, len(dims)), dims=(tile, *dims))
            case Permute(value, axes):
                shifted_axes = (None if axis is None else axis + 1 for axis in axes)
                return node.replace(value=get_rebuilt(value), axes=(0, *shifted_axes))
            case Reduce() | BoundaryMask():
                return node.replace(value=get_rebuilt(node.value), axis=node.axis + 1)
            case DynamicSlice(value, axis, start):
                return node.replace(
                    value=get_rebuilt(value), axis=axis + 1, start=get_rebuilt(start)
                )
            case Dot(lhs, rhs):
                return node.replace(lhs=broadcast_operand(lhs), rhs=broadcast_operand(rhs))
            case Gather() | Scatter():
                indices = tuple(align_operand(x, len(node.dims)) for x in node.index)
                mask = node.mask and align_operand(node.mask, len(node.dims))
                if isinstance(node, Gather):
                    return node.replace(index=indices, mask=mask, dims=(tile, *node.dims))
                return node.replace(
                    index=indices,
                    mask=mask,
                    value=broadcast_operand(node.value),
                    expected=node.expected and broadcast_operand(node.expected),
                    old_value=node.old_value and get_rebuilt(node.old_value),
                )
        return node.map_operands(get_rebuilt)

    return transform_nodes(roots, vectorize_node)

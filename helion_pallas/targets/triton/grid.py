"""Choose the loops of a kernel whose iterations become separate programs."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from helion_pallas.analysis.dependences import find_declared_parallel_loops, has_disjoint_accesses
from helion_pallas.analysis.value_ranges import TRUE
from helion_pallas.ir.affine import ONE, decompose_affine, match_iota
from helion_pallas.ir.build import apply
from helion_pallas.ir.direct import Gather, Scatter, is_write
from helion_pallas.ir.graph import find_nodes, substitute_nodes, walk_nodes
from helion_pallas.ir.indices import evaluate_scalar, get_static_range
from helion_pallas.ir.nodes import Buffer, Kernel, Loop, Node, Tile, TileBound, TileIndex, Value

# Each program may repeat an `hl.grid` loop with at most this many iterations.
_MAX_REPEATED_TRIP_COUNT = 64
_MAX_DECODE_SEQUENCES, _MAX_DECODE_LENGTH = 64, 4
DECODE_PROGRAMS = 4
"""In a small decode, the programs among which each sequence's iterations are interleaved."""


class Grid(NamedTuple):
    """The perfectly nested parallel loops of a kernel. Each list is ordered outermost first."""

    loops: list[Loop]
    dynamic_loops: list[Loop]
    """The `loops` with run-time trip counts, whose iterations the work list assigns to programs."""
    sequence_loops: list[Loop]
    """The outermost loop, and those that the bounds of `dynamic_loops` depend on."""

    @property
    def static_loops(self) -> list[Loop]:
        """The `loops` whose indices are computed from the program id alone."""
        listed_loops = [*self.dynamic_loops, *self.sequence_loops] if self.dynamic_loops else []
        return [loop for loop in self.loops if loop not in listed_loops]

    @property
    def inner_loops(self) -> list[Loop]:
        """The loops that each program runs itself."""
        return find_nodes(Loop, self.loops[-1].effects)


def plan_grid(kernel: Kernel) -> Grid:
    """Return the largest grid of `kernel`."""
    declared_loops = find_declared_parallel_loops(kernel)
    loops: list[Loop] = []
    dynamic_loops = []
    effects = kernel.effects
    while len(effects) == 1 and isinstance(loop := effects[0], Loop):
        if loop not in declared_loops and not _should_distribute(loop):
            break
        if get_static_length(loop) is None:
            constant_loops = [x for x in loops if get_static_range(x)]
            if not is_vectorizable([loop.begin, loop.end], constant_loops):
                break
            dynamic_loops.append(loop)
        loops.append(loop)
        effects = loop.effects if get_static_length(loop) != 0 else ()
    variables = {x for loop in dynamic_loops for x in loop.begin.free | loop.end.free}
    return Grid(loops, dynamic_loops, [x for x in loops if x is loops[0] or x.index in variables])


def _should_distribute(loop: Loop) -> bool:
    """Return whether `loop` is parallel, and its programs would repeat no long loop."""
    if loop.iter_args or loop.condition is not None or not has_disjoint_accesses(loop):
        return False
    for other in find_nodes(Loop, loop.body):
        trip_count = get_static_length(other) or math.inf
        is_long = isinstance(other.index, Tile) or trip_count > _MAX_REPEATED_TRIP_COUNT
        if is_long and not other.effects and other.free <= loop.free:
            return False
    return True


def is_small_decode(grid: Grid, concurrent_programs: int) -> bool:
    """Return whether a work list would take longer than it saves on the dynamic loops of `grid`.

    That is so for few sequences of a few rows each, if the order of the programs does not matter:
    either they all run at once, or they have no loop of varying length.
    """
    if not grid.dynamic_loops:
        return False
    sequence_count, static_count = (
        math.prod(get_static_length(loop) or 0 for loop in loops)
        for loops in (grid.sequence_loops, grid.static_loops)
    )
    sizes = find_covering_sizes(grid.dynamic_loops, grid)
    is_short = bool(sizes) and math.prod(sizes) <= _MAX_DECODE_LENGTH * sequence_count
    is_uniform = None not in map(get_static_length, grid.inner_loops)
    is_unordered = is_uniform or sequence_count * static_count <= concurrent_programs
    return is_short and is_unordered and sequence_count <= _MAX_DECODE_SEQUENCES


def get_static_length(loop: Loop) -> int | None:
    """Return `loop.end - loop.begin`, at least 0, or None unless that is a constant."""
    terms = decompose_affine(apply("subtract", loop.end, loop.begin))
    return max(terms.get(ONE, 0), 0) if terms.keys() <= {ONE} else None


def find_body_nodes(loop: Loop) -> list[Node]:
    """Return the nodes that each iteration of `loop` computes, without its unmasked copy."""
    variables = loop.binds

    def is_invariant(node: Node) -> bool:
        return node.free.isdisjoint(variables)

    nodes = walk_nodes([*loop.effects, *loop.yields], is_invariant)
    return [node for node in nodes if not is_invariant(node)]


def contains_tile_loop(loop: Loop) -> bool:
    return any(isinstance(x, Loop) and isinstance(x.index, Tile) for x in find_body_nodes(loop))


def is_vectorizable(scalars: Sequence[Value], loops: Iterable[Loop]) -> bool:
    """Return whether `scalars` can be computed for a vector of iterations of `loops` at once."""
    indices = {loop.index for loop in loops}
    for node in walk_nodes(scalars, lambda node: not node.free <= indices):
        is_scalar = isinstance(node, Buffer | Tile) or (isinstance(node, Value) and not node.shape)
        if not (is_scalar and node.free <= indices):
            return False
        # Triton does not accept a vector mask for a scalar pointer.
        if isinstance(node, Gather) and node.free and not any(x.free for x in node.index):
            return False
    return True


def find_covering_sizes(loops: Sequence[Loop], grid: Grid) -> list[int]:
    """Return array axis sizes whose product estimates the total length of `loops` in a launch.

    They are the axes that `loops` index in one array, which is an output if possible.
    """
    loop_indices = {loop.index for loop in loops}
    variables = loop_indices | {loop.index for loop in grid.sequence_loops}
    candidates: list[tuple[bool, int, list[int]]] = [(False, 1, [])]
    for access in find_body_nodes(loops[-1]):
        if not isinstance(access, Gather | Scatter):
            continue
        terms = [match_iota(x) or x for index in access.index for x in decompose_affine(index)]
        if loop_indices <= {x.tile if isinstance(x, TileIndex | TileBound) else x for x in terms}:
            axes = zip(access.index, access.buffer.type.static_shape, strict=True)
            sizes = [size for index, size in axes if not index.free.isdisjoint(variables)]
            candidates.append((is_write(access), math.prod(sizes), sizes))
    return max(candidates)[-1]


def estimate_length(loop: Loop, grid: Grid) -> int:
    """Return the mean of `loop.end - loop.begin` that the shapes of the arrays suggest."""
    if (length := get_static_length(loop)) is not None:
        return length
    variables = loop.begin.free | loop.end.free
    sequence_loops = [x for x in grid.loops if x.index in variables]
    sequence_count = math.prod(get_static_length(x) or 1 for x in sequence_loops)
    sizes = find_covering_sizes([loop], grid._replace(sequence_loops=sequence_loops))
    return math.prod(sizes) // sequence_count


def build_reversal_condition(loop: Loop, grid: Grid) -> Value | None:
    """Return a scalar that is true if the last tiles of the grid loop `loop` should run first.

    They cost most if an inner loop ends at the tile, or if its last row is masked for the first
    row of `loop`, as in causal attention. Returns None if the inner loops give no such condition.
    """
    for inner in grid.inner_loops if isinstance(loop.index, Tile) else ():
        if loop.index in inner.end.free - inner.begin.free:
            return TRUE
        if inner.sparsity is None or loop.index not in inner.sparsity.is_nonempty_block.free:
            continue
        corner_bounds = {
            (loop.index, "begin"): loop.begin,
            (loop.index, "end"): apply("add", loop.begin, 1),
            (inner.index, "begin"): apply("subtract", inner.end, 1),
            (inner.index, "end"): inner.end,
        }
        is_empty = apply("invert", inner.sparsity.is_nonempty_block)
        bounds = find_nodes(TileBound, [is_empty])
        replacements = {x: corner_bounds.get((x.tile, x.edge), x) for x in bounds}
        (condition,) = substitute_nodes([is_empty], replacements)
        outer_indices: set[Node] = {x.index for x in grid.loops[: grid.loops.index(loop)]}
        if (constant := evaluate_scalar(condition, {})) is not None:
            return TRUE if constant else None
        # The emitter has no plan for a load that the substitution has rebuilt.
        has_new_load = any(loop.index in x.free for x in find_nodes(Gather, [is_empty]))
        if condition.free <= outer_indices and not has_new_load:
            return condition
    return None

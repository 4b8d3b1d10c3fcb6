"""The nesting of a kernel's loops, and static bounds on the values that their indices give."""

import functools
import math

from helion_pallas.analysis.index_bounds import compute_bounds
from helion_pallas.analysis.integer_ranges import INT32_RANGE, Interval
from helion_pallas.ir import build
from helion_pallas.ir.affine import (
    ONE,
    AxisIndex,
    analyze_contiguity,
    build_affine_sum,
    decompose_affine,
    flatten_operands,
    get_tile_offset,
)
from helion_pallas.ir.direct import Gather, IndexedAccess, Scatter
from helion_pallas.ir.graph import walk_nodes
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nodes import (
    Kernel,
    Loop,
    Node,
    Tile,
    Value,
)

# The assumed length of a `while`, or of a loop with run-time bounds that indexes no array.
_DEFAULT_LENGTH = 8


class LoopTree:
    """The loops that enclose each node of `kernel`, whose accesses must be gathers and scatters.

    Attributes:
        nodes: All nodes, operands first.
        loops: Each loop, by its index.
        axis_indices: The result of `analyze_contiguity` for each access.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.nodes = list(walk_nodes(kernel.effects))
        self.loops: dict[Node, Loop] = {x.index: x for x in self.nodes if isinstance(x, Loop)}
        self.axis_indices: dict[IndexedAccess, list[AxisIndex]] = {
            x: analyze_contiguity(x) for x in self.nodes if isinstance(x, Gather | Scatter)
        }
        self._binders = {variable: x for x in self.loops.values() for variable in x.binds}
        self._effect_parents: dict[Node, Loop] = {}
        for loop in self.loops.values():
            for effect in loop.effects:
                if not isinstance(effect, Loop) or effect.effects:
                    self._effect_parents[effect] = loop
        self.get_path = functools.cache(self._compute_path)
        self.get_interval = functools.cache(self._compute_interval)

    def _compute_path(self, node: Node) -> tuple[Loop, ...]:
        """Return the loops that enclose `node`, outermost first.

        A value, or a loop without effects, is in the innermost loop that binds a variable of it.
        """
        parents = [self._binders[x] for x in node.free if x in self._binders]
        if node in self._effect_parents:
            parents = [self._effect_parents[node]]
        return max(((*self.get_path(x), x) for x in parents), key=len, default=())

    def _compute_interval(self, value: Value) -> Interval:
        """Return static bounds on the integer `value`, in the rows that are inside their loops."""
        lower, upper = compute_bounds(value, self.loops)
        return Interval(int(max(lower, INT32_RANGE.lower)), int(min(upper, INT32_RANGE.upper)))

    def is_in_bounds(self, access: IndexedAccess, axis: int) -> bool:
        """Return whether the index of `access` along `axis` is provably inside its buffer."""
        size = access.buffer.type.static_shape[axis]
        return Interval(0, size - 1).contains_interval(self.get_interval(access.index[axis]))

    def match_tile_rows(self, access: IndexedAccess, axis: int) -> tuple[Loop, Value] | None:
        """Return `(loop, offset)` if `access` has the index `tile.index + offset` along `axis`."""
        start, value_axis = self.axis_indices[access][axis]
        tile = None if value_axis is None or start.shape else access.dims[value_axis]
        if not isinstance(tile, Tile) or (offset := get_tile_offset(tile, start)) is None:
            return None
        return self.loops[tile], build_affine_sum(offset)

    def estimate_length(self, loop: Loop) -> tuple[float, int | None]:
        """Return the mean length of `loop` that the shapes imply, and its maximum or None."""
        # Use the source's own bounds, which are the first operands of the clamps that `clamp_loops`
        # adds.
        begin, end = (
            flatten_operands("maximum", loop.begin)[0],
            flatten_operands("minimum", loop.end)[0],
        )
        if (terms := decompose_affine(build.apply("subtract", end, begin))).keys() <= {ONE}:
            length = max(terms.get(ONE, 0), 0)
            # The range of a `while` loop is only an upper bound on its length.
            return min(length, _DEFAULT_LENGTH) if loop.condition else length, length
        means: list[float] = []
        sizes: list[int] = []
        for access in [x for x in self.axis_indices if loop.index in x.free]:
            for axis, size in enumerate(access.buffer.type.static_shape):
                tile_rows = self.match_tile_rows(access, axis)
                if tile_rows is None or tile_rows[0] is not loop:
                    continue
                # The axis is divided among the iterations of the loops that offset this axis and no
                # other.
                other_indices = (x.free for i, x in enumerate(access.index) if i != axis)
                indices = (loop.begin.free | tile_rows[1].free).difference(*other_indices)
                ranges = (get_static_range(self.loops[x]) for x in indices & self.loops.keys())
                means.append(size / math.prod(len(x) for x in ranges if x))
                sizes.append(size)
        return min(means, default=_DEFAULT_LENGTH), max(sizes, default=None)

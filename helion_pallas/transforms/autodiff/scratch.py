"""Lay out scratch arrays that hold one value for each iteration of a loop nest."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from helion_pallas.ir import build
from helion_pallas.ir.build import apply
from helion_pallas.ir.indices import get_static_range, is_branch, linearize_index
from helion_pallas.ir.nodes import (
    Buffer,
    Iota,
    Load,
    Loop,
    Node,
    Permute,
    Shape,
    Store,
    Tile,
    TileIndex,
    Type,
    Value,
)
from helion_pallas.ir.ops import DType
from helion_pallas.transforms.autodiff.ownership import Ownership, list_row_indices
from helion_pallas.transforms.autodiff.scopes import Nest, get_indices
from helion_pallas.transforms.autodiff.sites import AccessSite

# A scratch array has at most this many times the elements of its kernel's operands, so that none
# grows with the square of a length.
_MAX_SIZE_RATIO = 4
_MIN_ELEMENT_LIMIT = 2**12


class Slot(NamedTuple):
    """The part of a scratch array that holds a value: axis `i` of `load` is its axis `axes[i]`."""

    load: Load
    axes: tuple[int, ...]

    def build_load(self, name: str) -> Value:
        inverse = tuple(map(self.axes.index, range(len(self.axes))))
        return Permute(self.load.replace(name=name), inverse, name=name)

    def build_store(self, value: Value) -> Store:
        return Store(self.load.buffer, self.load.index, Permute(value, self.axes))


class _Axis(NamedTuple):
    position: Value
    size: int


class ScratchAllocator:
    """Allocates the scratch arrays of one kernel.

    Attributes:
        buffers: The arrays allocated so far.
        fixed_sizes: The sizes in their shapes that suffice for any smaller arguments too.
    """

    def __init__(
        self, sites: Sequence[AccessSite], ownership: Ownership, is_parallel: bool
    ) -> None:
        """Create the allocator for a kernel with the accesses `sites`.

        If `is_parallel`, the outermost loop has its own axis, as its trip count may vary.
        """
        self._sites, self._ownership, self._is_parallel = sites, ownership, is_parallel
        operands = {site.access.buffer for site in sites}
        self._operand_elements = sum(math.prod(x.type.static_shape) for x in operands)
        self.buffers: set[Buffer] = set()
        self.fixed_sizes: set[int] = set()

    def fits_budget(self, element_count: int) -> bool:
        limit = max(_MAX_SIZE_RATIO * self._operand_elements, _MIN_ELEMENT_LIMIT)
        return element_count <= limit

    def allocate_slots(self, values: Sequence[Value], nest: Nest) -> dict[Value, Slot]:
        """Return a slot for each of `values` that has a layout over the iterations of `nest`.

        The float32 vectors of a tile share one array, since each array is a stream of DMAs.
        """
        groups: dict[object, list[Value]] = {}
        for value in values:
            is_vector = len(value.shape) == 1 and isinstance(value.shape[0], Tile)
            groups.setdefault(value.type if is_vector else value, []).append(value)
        slots: dict[Value, Slot] = {}
        for group in groups.values():
            name = f"saved_{'_'.join(x.name for x in group if x.name) or 'values'}"
            slots |= dict(zip(group, self._allocate(name, group[0].type, nest, len(group))))  # noqa: B905
        return slots

    def allocate_checkpoints(
        self, state: Value, nest: Nest, loop: Loop, step: Value, stride: int
    ) -> Slot | None:
        """Return the slot for `state` before iteration `step` of `loop`, or None if it has none.

        An iteration covers `stride` positions of the range of `loop`.
        """
        if (span := get_static_range(loop)) is not None:
            axis, owner = _Axis(step, math.ceil(len(span) / stride)), None
        elif (rows := self._find_rows(loop, nest)) is None:
            return None
        else:
            shift, size, owner = rows
            axis = _Axis(step, math.ceil(size / stride))
            if owner is not None:
                # The last chunk of a range may be partial, so each range gets one more slot.
                (owner_loop,) = (x for x in nest if x.index is owner)
                if (owner_span := get_static_range(owner_loop)) is None:
                    return None
                first_chunk = apply("floor_divide", apply("add", loop.begin, shift), stride)
                extra_slots = apply("subtract", owner, owner_span.start)  # type: ignore[arg-type]
                index = apply("add", apply("add", first_chunk, extra_slots), step)
                axis = _Axis(index, axis.size + len(owner_span))
        self.fixed_sizes.add(axis.size)
        outer_loops = tuple(x for x in nest if x.index is not owner)
        slots = self._allocate(f"{state.name}_checkpoints", state.type, outer_loops, 1, axis)
        return slots[0] if slots else None

    def _allocate(
        self, name: str, value_type: Type, nest: Nest, count: int, step_axis: _Axis | None = None
    ) -> list[Slot]:
        """Return `count` slots for values of `value_type` in one new array, or none."""
        shape = value_type.shape
        layout = self._plan_axes(shape, nest)
        if layout is None or value_type.dtype in (DType.BOOL, DType.INT64):
            return []
        row_axes, grid_axes = layout
        row_axes += filter(None, [step_axis])
        flat_index = linearize_index(*zip(*grid_axes or [_ZERO_AXIS], strict=True))
        flat_size = count * math.prod(axis.size for axis in grid_axes)
        features = [size for size in shape if isinstance(size, int)]
        sizes = (*(axis.size for axis in row_axes), flat_size, *features)
        # The checkpoints of a state without tiles are linear in the length, whatever its size.
        is_linear = step_axis is not None and len(features) == len(shape)
        if not self.fits_budget(math.prod(sizes[: len(row_axes) + 1] if is_linear else sizes)):
            return []
        buffer = Buffer(Type(value_type.dtype, sizes), name=name)
        self.buffers.add(buffer)
        self.fixed_sizes |= {flat_size, *features}
        tile_axes = [shape.index(dim) for axis in row_axes for dim in axis.position.shape]
        axes = (*tile_axes, *(axis for axis, dim in enumerate(shape) if isinstance(dim, int)))
        slots = []
        for position in range(count):
            column = apply("add", apply("multiply", flat_index, count), position)
            index = (*(axis.position for axis in row_axes), column, *map(Iota, features))
            slots.append(Slot(Load(buffer, index), axes))
        return slots

    def _plan_axes(self, shape: Shape, nest: Nest) -> tuple[list[_Axis], list[_Axis]] | None:
        """Return the axes for the rows of `nest`, and those for its static `hl.grid` loops."""
        tiles = [dim for dim in shape if isinstance(dim, Tile)]
        loop_tiles = [loop.index for loop in nest if isinstance(loop.index, Tile)]
        if len(tiles) != len(loop_tiles) or set(tiles) != set(loop_tiles):
            return None
        row_axes: list[_Axis] = []
        grid_axes: list[_Axis] = []
        owners: set[Node | None] = set()
        for depth, loop in reversed(list(enumerate(nest))):
            if is_branch(loop) or loop.index in owners:
                continue
            if loop.condition is not None:
                return None
            position = TileIndex(loop.index) if isinstance(loop.index, Tile) else loop.index
            if (span := get_static_range(loop)) is not None:
                axis = _Axis(apply("subtract", position, span.start), len(span))
                if position.shape:
                    row_axes.insert(0, axis)
                elif self._is_parallel and depth == 0:
                    row_axes.append(axis)
                else:
                    grid_axes.insert(0, axis)
            elif (rows := self._find_rows(loop, nest[:depth])) is not None:
                shift, size, owner = rows
                row_axes.insert(0, _Axis(apply("add", position, shift), size))
                owners.add(owner)
            else:
                return None
        return row_axes, grid_axes

    def _find_rows(self, loop: Loop, outer_loops: Nest) -> tuple[Value, int, Node | None] | None:
        """Return `(shift, size, owner)` if the rows of `loop`, plus `shift`, are below `size`.

        `owner` is an index of `outer_loops` that those rows determine, or None.
        """
        options = []
        for site in self._sites:
            if any(x.condition is not None for x in site.nest[len(outer_loops) + 1 :]):
                continue
            for indexed_loop, shift, size in list_row_indices(site):
                if indexed_loop.index is loop.index and shift.free <= get_indices(outer_loops):
                    owner = self._ownership.find_range_owner(loop, shift, outer_loops, ())
                    options.append((shift, size, owner and owner[0]))
        return min(options, key=lambda option: (option[2] is None, option[1]), default=None)


_ZERO_AXIS = _Axis(build.make_const(0, DType.INT32), 1)

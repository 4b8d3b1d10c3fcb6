"""Choose the buffer and the DMA layout of each array that a paged kernel accesses."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from helion_pallas.chips import LANES, SUBLANES, Chip, round_up
from helion_pallas.errors import NotPipelinable
from helion_pallas.ir import build
from helion_pallas.ir.gathers import PagedIndex, match_paged_index
from helion_pallas.ir.graph import find_nodes, walk_nodes
from helion_pallas.ir.host import (
    Launch,
    get_fill_value,
    is_constant_or_uninitialized,
    restore_row_shape,
)
from helion_pallas.ir.indices import (
    is_const,
    linearize_index,
    match_static_slice,
    match_tile_offset,
)
from helion_pallas.ir.nest import AttentionLoopNest, get_tile, get_trip_count
from helion_pallas.ir.nodes import Access, Buffer, Const, Load, Node, Store, TileIndex, Value
from helion_pallas.ir.ops import DType
from helion_pallas.targets.nest_ranges import list_indexed_axes
from helion_pallas.targets.pallas.memory import (
    allows_strided_loads,
    get_carried_states,
    get_operand_dtype,
    get_operand_shape,
    get_word_dtype,
    match_row_access,
    require_whole_rows,
)
from helion_pallas.targets.pallas.support.paged_buffers import (
    LaneVectorBuffer,
    MultiHeadBuffer,
    PerSequenceBuffer,
    QueryTileBuffer,
    ResidentBuffer,
    RowGatherBuffer,
    TiledMatrixBuffer,
)
from helion_pallas.transforms.simplify import simplify_nodes

_MIN_LANE_VECTOR_SIZE = 16  # Pages of fewer scalars are copied one scalar at a time.
_MAX_RESIDENT_BYTES = 4 << 20  # The first step waits for all of a resident array.


@dataclass(frozen=True, eq=False)
class Operand:
    """An array in HBM, and one way in which the kernel indexes its rows.

    Attributes:
        buffer_class: A class of `support.paged_buffers`. `options` are keywords of its `allocate`.
        shape: The shape that the kernel is passed, as `[unit, ...]`. A DMA copies whole units.
        rows: The offset from a position to its row, or the index that looks the row up.
    """

    buffer: Buffer
    buffer_class: Any
    shape: tuple[int, ...]
    dtype: DType
    rows: Value | PagedIndex
    is_output: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def is_per_item(self) -> bool:
        """Whether the operand is indexed by the work item, and not by the block."""
        return self.buffer_class in (QueryTileBuffer, PerSequenceBuffer, ResidentBuffer)

    @property
    def is_lane_vector(self) -> bool:
        return self.buffer_class is LaneVectorBuffer

    @property
    def gather_key(self) -> tuple[Value, int] | None:
        """The row index and the row count of a gathered operand, and None for any other."""
        if isinstance(self.rows, PagedIndex):
            return self.rows.index, self.shape[0] * self.unit_rows
        return None

    @property
    def unit_rows(self) -> int:
        if self.buffer_class is TiledMatrixBuffer:
            return self.shape[1]
        return self.shape[-1] if self.is_lane_vector else 1


class PagedOperands:
    """The operands of `nest`.

    Attributes:
        block_loop: The innermost tile loop, whose tiles are the blocks.
        tables: The arrays that are read as scalars, from SMEM.
        fills: The initial constant of each output that has one.
        preserved: The outputs whose initial contents are passed in and aliased.
    """

    def __init__(self, nest: AttentionLoopNest, launch: Launch, chip: Chip) -> None:
        self._nest, self._launch, self._chip = nest, launch, chip
        self.block_loop = nest.inner or nest.outer
        self.states = get_carried_states(nest)
        self.fills: dict[Buffer, Const] = {}
        self.preserved: list[Buffer] = []
        self._operands: dict[tuple[Node, ...], Operand] = {}
        scalars: list[Node] = []
        for node in walk_nodes([nest.sequences], operands=_get_operands_except_gathered_rows):
            if isinstance(node, Load) and not node.shape:
                scalars.append(node)
            elif isinstance(node, Load | Store) and _get_key(node) not in self._operands:
                self._operands[_get_key(node)] = operand = self._classify_access(node)
                if operand.is_output:
                    self._record_initial_contents(operand)
        scalars += [x.rows.shift for x in self.all if isinstance(x.rows, PagedIndex)]
        scalars += [offset for offset, _ in list_indexed_axes(self.block_loop)]
        self.tables = [*dict.fromkeys(load.buffer for load in find_nodes(Load, scalars))]
        self._match_unit_rows()
        require_whole_rows(nest, [x for x in nest.stores if not self[x].is_lane_vector])
        for one, other in itertools.combinations(nest.stores, 2):
            if one.buffer is other.buffer and self[one] is not self[other]:
                raise _build_error(other, "is stored at two indices in one loop", "Use two loops.")

    @property
    def all(self) -> list[Operand]:
        return [*self._operands.values()]

    def __getitem__(self, access: Access) -> Operand:
        return self._operands[_get_key(access)]

    def _record_initial_contents(self, output: Operand) -> None:
        contents = self._launch.get_operand(output.buffer)
        if output.is_lane_vector and not is_constant_or_uninitialized(contents):
            raise NotPipelinable(
                f"`{output.buffer.name}` is stored along its last axis, in whole lanes.",
                self._nest.outer.location,
                "Allocate it with `full`, `zeros` or `empty`.",
            )
        if fill := get_fill_value(contents):
            self.fills[output.buffer] = fill
        if not is_constant_or_uninitialized(contents) or (fill and output.is_lane_vector):
            self.preserved.append(output.buffer)

    def _match_unit_rows(self) -> None:
        """Give each gathered matrix the DMA unit of a lane vector that has the same row index.

        The two can then share DMA descriptors. A unit is only ever enlarged.
        """
        vectors = {x.gather_key: x for x in self.all if x.is_lane_vector}
        for key, matrix in self._operands.items():
            vector = vectors.get(matrix.gather_key)
            is_matrix = matrix.buffer_class is TiledMatrixBuffer
            if is_matrix and vector and matrix.unit_rows < vector.unit_rows:
                shape = (vector.shape[0], vector.unit_rows, matrix.shape[2])
                self._operands[key] = replace(matrix, shape=shape)

    def _classify_access(self, access: Access) -> Operand:
        nest, buffer, tile = self._nest, access.buffer, get_tile(self.block_loop)
        rows, *row_index = access.index
        if buffer.dtype is DType.BOOL and row_index and row_index[-1].shape:
            raise _build_error(access, "is boolean, which a DMA cannot move", "Pass it as int32.")
        if not rows.shape:
            if access.index[-1].free & {tile, nest.outer.index}:
                return self._build_lane_vector(access)
            return self._build_per_sequence(access)
        if (index := match_paged_index(rows)) is None:
            row_tile, offset = match_row_access(access, nest, allows_slices=True)
            if row_tile is tile:
                return self._build_multi_head(access, offset)
            return self._build_query_tile(access, offset)
        self._require_descriptors(access, index)
        if len(row_index) == 1 and match_static_slice(row_index[0]):
            return self._build_matrix(buffer, index)
        contiguous_access = access.replace(index=(TileIndex(tile), *row_index))
        match_row_access(contiguous_access, nest, allows_slices=True)
        row_count, *row_shape = buffer.type.static_shape
        lane_count = math.gcd(self._get_row_alignment(buffer, index), LANES)
        if math.prod(row_shape) > 1 or lane_count < _MIN_LANE_VECTOR_SIZE:
            return self._build_multi_head(access, index)
        shape = (row_count // lane_count, 1, lane_count)
        return Operand(buffer, LaneVectorBuffer, shape, get_word_dtype(buffer.dtype), index)

    def _build_query_tile(self, access: Access, offset: Value) -> Operand:
        buffer, options = access.buffer, {}
        if len(buffer.shape) < 3:
            options["heads_in_lanes"] = math.prod(buffer.type.static_shape[1:])
        shape, dtype = get_operand_shape(buffer), get_operand_dtype(buffer)
        is_output = isinstance(access, Store)
        return Operand(buffer, QueryTileBuffer, shape, dtype, offset, is_output, options)

    def _build_multi_head(self, access: Access, rows: Value | PagedIndex) -> Operand:
        buffer, is_output = access.buffer, isinstance(access, Store)
        shape, dtype = get_operand_shape(buffer), get_operand_dtype(buffer)
        if len(buffer.shape) == 3 and not is_output:
            stored_shape = self._get_stored_shape(buffer)
            shape = stored_shape if allows_strided_loads(self._chip, stored_shape, dtype) else shape
        options = {"is_strided": allows_strided_loads(self._chip, shape, dtype)}
        return Operand(buffer, MultiHeadBuffer, shape, dtype, rows, is_output, options)

    def _build_matrix(self, buffer: Buffer, index: PagedIndex) -> Operand:
        row_count, *row_shape = self._get_stored_shape(buffer)
        tile_rows = SUBLANES * 4 // buffer.dtype.itemsize
        if len(row_shape) == 1 and self._get_row_alignment(buffer, index) % tile_rows == 0:
            shape = (row_count // tile_rows, tile_rows, *row_shape)
            return Operand(buffer, TiledMatrixBuffer, shape, buffer.dtype, index)
        shape = (row_count, *(1, *row_shape)[-2:])
        return Operand(buffer, RowGatherBuffer, shape, buffer.dtype, index)

    def _get_stored_shape(self, buffer: Buffer) -> tuple[int, ...]:
        """Return `[rows, ...]`, with the row shape of the array that `buffer` is a view of."""
        return restore_row_shape(self._launch.get_operand(buffer)).type.static_shape

    def _get_row_alignment(self, buffer: Buffer, index: PagedIndex) -> int:
        """Return a row count that divides the first row of every DMA of `buffer`."""
        starts_at_zero = is_const(self.block_loop.begin, 0) and is_const(index.shift, 0)
        return math.gcd(index.alignment, buffer.type.static_shape[0]) if starts_at_zero else 1

    def _build_lane_vector(self, access: Access) -> Operand:
        nest, is_output = self._nest, isinstance(access, Store)
        *leading_index, last_index = access.index
        *leading_shape, length = access.buffer.type.static_shape
        grid_indices = {nest.sequences.index}
        if is_output:
            grid_indices.add(nest.heads.index)
        if not (
            isinstance(last_index, TileIndex)
            and last_index.tile is self.block_loop.index
            and is_const(self.block_loop.begin, 0)
            and all(not x.shape and x.free <= grid_indices for x in leading_index)
        ):
            raise _build_error(
                access,
                "is tiled along a later axis, which must be its last, by a loop from 0",
                "Put the tiled axis first, or write `x[b, tile]` under `hl.tile(length)`.",
            )
        row, padded_length = linearize_index(leading_index, leading_shape), round_up(length, LANES)
        (offset,) = simplify_nodes([build.apply("multiply", row, padded_length)])
        shape = (math.prod(leading_shape) * padded_length // LANES, 1, LANES)
        options = {"head_count": get_trip_count(nest.heads)} if is_output else {}
        dtype = get_word_dtype(access.buffer.dtype)
        return Operand(access.buffer, LaneVectorBuffer, shape, dtype, offset, is_output, options)

    def _build_per_sequence(self, access: Access) -> Operand:
        buffer, shape = access.buffer, access.buffer.type.static_shape
        slice_count = sum(len(index.shape) for index in access.index)
        slices = [*map(match_static_slice, access.index[-slice_count:])]
        if not (
            slice_count in (1, 2)
            and slices == [*map(range, shape[-slice_count:])]
            and access.index[0].free <= {self._nest.sequences.index}
        ):
            raise _build_error(
                access,
                "is indexed by no tile, so the sequence must choose its first axis, and `:` must "
                "take its last one or two",
                "Write `x[b, h, :]` or `x[b, h, :, :]`.",
            )
        if slice_count == 1:
            shape = (*shape[:-1], 1, shape[-1])
        operand = Operand(buffer, PerSequenceBuffer, shape, buffer.dtype, access.index[0])
        is_small = self._chip.get_padded_bytes(shape, buffer.dtype.itemsize) <= _MAX_RESIDENT_BYTES
        if is_small and shape[0] <= get_trip_count(self._nest.sequences):
            return replace(operand, buffer_class=ResidentBuffer, options={"row_count": shape[0]})
        return operand

    def _require_descriptors(self, access: Access, index: PagedIndex) -> None:
        """Raise `NotPipelinable` unless `index` is a function of a sequence and a page alone."""
        page = build.create_index_variable("page")
        variables = index.build_first_row(page).free | index.shift.free
        if not (
            variables <= {self._nest.sequences.index, page}
            and index.tile is self.block_loop.index
            and index.page_count
        ):
            raise _build_error(
                access,
                "must be gathered by the innermost tile, the same way for every head, through a "
                "table that the tile indexes",
                "Write `x[indices[tile], h, :]`, or look pages up as in examples/paging.py.",
            )


def _get_key(access: Access) -> tuple[Node, ...]:
    """Return a key that is equal for the accesses that share an `Operand`."""
    is_lane_vector = not access.index[0].shape and match_tile_offset(access.index[-1])
    return access.buffer, *(access.index if is_lane_vector else access.index[:1])


def _get_operands_except_gathered_rows(node: Node) -> Iterable[Node]:
    """Return the operands that the kernel evaluates. Descriptors replace a gathered row index."""
    if isinstance(node, Load | Store) and node.index and match_paged_index(node.index[0]):
        return [*node.index[1:], *([node.value] if isinstance(node, Store) else [])]
    return node.get_operands()


def _build_error(access: Access, message: str, hint: str) -> NotPipelinable:
    return NotPipelinable(f"On a TPU, `{access.buffer.name}` {message}.", access.location, hint)

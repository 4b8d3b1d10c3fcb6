"""Translate Helion's subscripts to loads and stores."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from helion_pallas.frontend.aten import Unsupported, check_index_limit
from helion_pallas.ir import build
from helion_pallas.ir.direct import Gather, Scatter, build_dynamic_slice, expand_to_rank
from helion_pallas.ir.gathers import mask_index
from helion_pallas.ir.indices import build_range_index
from helion_pallas.ir.nodes import (
    Buffer,
    Dim,
    Load,
    Permute,
    Shape,
    Store,
    Tile,
    TileIndex,
    Value,
    broadcast_shapes,
)
from helion_pallas.ir.ops import DType


class StridedView(NamedTuple):
    """The layout of a view in the 1-D buffer `base`. `offset` and `strides` count elements."""

    base: Buffer
    offset: int
    strides: tuple[int, ...]


class Indexer(NamedTuple):
    """A parsed subscript of `buffer`.

    `dims` is the shape of the accessed block. `indices` has one int32 value per axis of `buffer`.
    Each of them, and the boolean `mask`, broadcasts to `dims`.
    """

    buffer: Buffer
    indices: tuple[Value, ...]
    mask: Value | None
    dims: Shape
    block_index: tuple[Value, ...] | None
    """The index of the equivalent `Load` or `Store`, or None if there is no equivalent."""

    def build_gather(self) -> Gather:
        return Gather(self.buffer, self.indices, self.mask, self.dims)

    def flatten_to_base(self, view: StridedView) -> Indexer:
        """Return the same access as a flat index into `view.base`, masked to the view's bounds."""
        check_index_limit(
            max(view.offset, *view.strides, 0),
            f"The storage offset or a stride of the view `{self.buffer.name}`",
            "Index the tensor that it is a view of.",
        )
        flat_index = build.cast_value(view.offset, DType.INT32)
        mask = self.mask
        for index, size, stride in zip(self.indices, self.buffer.shape, view.strides, strict=True):
            flat_index = build.apply("add", flat_index, build.apply("multiply", index, stride))
            bounds_checks = (
                build.apply("greater_equal", index, 0),
                build.apply("less", index, cast(int, size)),
            )
            for bounds_check in bounds_checks:
                mask = build.apply("bitwise_and", mask, bounds_check) if mask else bounds_check
        return Indexer(view.base, (flat_index,), mask, self.dims, None)

    def build_load(self) -> Value:
        """Return the accessed block, as a `Load` if possible and otherwise as a `Gather`."""
        if self.block_index is None:
            return self.build_gather()
        return Load(self.buffer, self.block_index)

    def convert_stored_value(self, operand: build.Operand) -> Value:
        """Convert `operand` to the dtype of `buffer` and the shape `dims`, for a store."""
        value = build.cast_value(operand, self.buffer.dtype)
        while len(value.shape) > len(self.dims) and value.shape[0] == 1:
            value = Permute(value, tuple(range(1, len(value.shape))))
        for axis, dim in zip(range(len(value.shape))[::-1], self.dims[::-1], strict=False):
            if isinstance(dim, Tile) and dim.fixed_size == value.shape[axis] != 1:
                value = build_dynamic_slice(value, axis, 0, dim)
        if not _can_broadcast(value.shape, self.dims):
            raise Unsupported(
                f"A value of {value.type} does not broadcast to this block of "
                f"`{self.buffer.name}`, which is {self.build_gather().type}.",
                "Index the tensor with the same tiles as the value has, in the same order.",
            )
        return build.broadcast_to(value, self.dims)

    def build_scatter(self, operand: build.Operand, **atomic: Any) -> Scatter:
        """Return a `Scatter` of `operand`. `atomic` has the fields of an atomic update."""
        return Scatter(
            self.buffer, self.indices, self.mask, self.convert_stored_value(operand), **atomic
        )

    def build_store(self, operand: build.Operand) -> Store | Scatter:
        """Return a write of `operand`, as a `Store` if possible and otherwise as a `Scatter`."""
        if self.block_index is None:
            return self.build_scatter(operand)
        return Store(self.buffer, self.block_index, self.convert_stored_value(operand))


def parse_subscript(buffer: Any, items: Sequence[Any], mask: Value | None) -> Indexer:
    """Parse `buffer[items]`, where `mask` is Helion's `extra_mask` or None.

    If every index tensor is 1-D, each contributes its own axis to the result. Otherwise the index
    tensors broadcast together, as in NumPy.
    """
    if not isinstance(buffer, Buffer):
        raise Unsupported(
            "Only a tensor from host code can be written through an index.",
            "Choose the new elements of a value with `torch.where`.",
        )
    sizes = list(buffer.type.static_shape)
    omitted_axis_count = len(sizes) - sum(x is not None for x in items)
    items = [*items, *[slice(None)] * omitted_axis_count]
    tensor_shape = _broadcast_index_shapes(items)
    dims: list[Dim] = []
    index: list[Value] = []
    first_axes: list[int] = []
    for item in items:
        if item is None:
            dims.append(1)
            continue
        index.append(_build_axis_index(item, sizes[len(index)]))
        if tensor_shape is None or not _is_tensor(item):
            dims += index[-1].shape
        elif item is next(filter(_is_tensor, items)):
            dims += tensor_shape
        first_axes.append(len(dims) - len(index[-1].shape))
    shape = tuple(dims)
    indices = tuple(
        expand_to_rank(x, first_axis, len(shape))
        for x, first_axis in zip(index, first_axes, strict=True)
    )
    if mask is not None:
        if not _can_broadcast(mask.shape, shape):
            raise Unsupported(
                f"`extra_mask` is {mask.type}, which does not broadcast to the accessed block.",
                "Give the mask one axis per axis of the block, as in `valid[:, None]`.",
            )
        mask = build.add_leading_axes(build.cast_value(mask, DType.BOOL), len(shape))
    is_block_access = tensor_shape is None and not any(item is None for item in items)
    block_index = _fold_mask_into_index(index, mask) if is_block_access else None
    return Indexer(buffer, indices, mask, shape, block_index)


def _is_tensor(item: Any) -> bool:
    return isinstance(item, Value) and bool(item.shape)


def _can_broadcast(shape: Shape, dims: Shape) -> bool:
    """Return whether `shape` broadcasts to `dims`."""
    return broadcast_shapes([(1,) * (len(dims) - len(shape)) + shape, dims]) == dims


def _broadcast_index_shapes(items: Sequence[Any]) -> Shape | None:
    """Return the broadcast shape of the index tensors in `items`, or None if no rank exceeds 1."""
    rank = max((len(x.shape) for x in items if _is_tensor(x)), default=0)
    if rank < 2:
        return None
    # `kinds` has a "t" for each index tensor, nothing for a scalar, and a space for any other item.
    kinds = "".join("t" if _is_tensor(x) else "" if isinstance(x, Value) else " " for x in items)
    shape = broadcast_shapes(
        [build.add_leading_axes(x, rank).shape for x in items if _is_tensor(x)]
    )
    if shape is None or len(kinds.split()) > 1:
        raise Unsupported(
            "Index tensors of several axes must be adjacent and must broadcast together.",
            "Give every index one axis per result axis, as in `x[i[:, None], j[None, :]]`.",
        )
    return shape


def _build_axis_index(item: Any, size: int) -> Value:
    """Return the int32 indices that the subscript `item` selects on an axis of `size`."""
    match item:
        case Tile():
            return TileIndex(item)
        case int():
            check_index_limit(item, "This index", "Give the tensor more axes, and index each one.")
            return build.make_const(item + size if item < 0 else item, DType.INT32)
        case Value() if item.dtype in (DType.INT32, DType.INT64):
            return build.cast_to_index(item)
        case slice(start=int() | None, stop=int() | None, step=int() | None):
            return build_range_index(range(size)[item])
    raise Unsupported(
        "This kind of index is not supported.",
        "Index with a tile, integers, or a slice of fixed size. Pass a mask as `extra_mask`.",
    )


def _fold_mask_into_index(index: Sequence[Value], mask: Value | None) -> tuple[Value, ...] | None:
    """Return `index` with the masked rows replaced by out-of-bounds indices.

    Returns None unless `mask` varies along exactly one tile, which exactly one index uses.
    """
    if mask is None:
        return tuple(index)
    varying_axes = [axis for axis, dim in enumerate(mask.shape) if dim != 1]
    if len(varying_axes) != 1:
        return None
    tile = mask.shape[varying_axes[0]]
    if not isinstance(tile, Tile) or sum(x.shape == (tile,) for x in index) != 1:
        return None
    return tuple(
        mask_index(x, Permute(mask, (varying_axes[0],))) if x.shape == (tile,) else x for x in index
    )

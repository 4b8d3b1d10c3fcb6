"""The builder of a scalar program's statements, buffers and views."""

import itertools
import math
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from jax.experimental import pallas as pl
from jax.extend.core import JaxprEqn

from helion_pallas.chips import Chip
from helion_pallas.perf import scalars, tiling
from helion_pallas.perf.jax_internals import (
    AccessAssumptionTransform,
    BitcastTransform,
    NDIndexer,
    ReshapeTransform,
    TransformedRef,
)
from helion_pallas.perf.scalar_program import (
    OPAQUE,
    Assign,
    Atom,
    Block,
    Buffer,
    Extent,
    MemorySpace,
    Semaphore,
    SemaphoreRelease,
    Statement,
    Store,
    View,
    get_location,
    is_integer,
)

_MEMORY_SPACES = {
    "any": MemorySpace.HBM,
    "hbm": MemorySpace.HBM,
    "vmem": MemorySpace.VMEM,
    "default": MemorySpace.VMEM,
    "smem": MemorySpace.SMEM,
    "index": MemorySpace.SMEM,
    "key": MemorySpace.SMEM,
    "semaphore_mem": MemorySpace.SEMAPHORE,
}


def get_memory_space(ref_aval: Any, default: MemorySpace = MemorySpace.VMEM) -> MemorySpace:
    """Return the memory space of the ref type `ref_aval`, or `default` if it names none."""
    if ref_aval.memory_space is None:
        return default
    name = str(ref_aval.memory_space).partition("@")[0]
    if name not in _MEMORY_SPACES:
        raise ValueError(f"cannot count a kernel that uses the memory space {name}")
    return _MEMORY_SPACES[name]


def get_full_view(buffer: Buffer) -> View:
    """Return the view that covers all of `buffer`."""
    return View(buffer, buffer.shape, buffer.dtype, tuple(Extent(0, n) for n in buffer.shape))


def make_unsupported_error(construct: str, eqn: JaxprEqn) -> ValueError:
    """Return the error for a `construct`, at `eqn`, that cannot be counted."""
    return ValueError(f"cannot count {construct}, at {get_location(eqn)}")


class Builder:
    """Appends statements to `block`, folding constants and reusing common subexpressions.

    Methods that take a `template` substitute `operands` for its `{0}`, `{1}` and so on.
    """

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.block: Block = []
        self.peak_bytes: Counter[MemorySpace] = Counter()
        # The integer buffers that DMAs write to, and those of them that are written from SMEM.
        self.overwritten: set[Buffer] = set()
        self.written_from_smem: set[Buffer] = set()
        self.peak_vmem: list[Buffer] = []
        # See `Kernel.origins`. New statements get `current_origin`.
        self.origins: dict[Statement, tuple[JaxprEqn, ...]] = {}
        self.current_origin: tuple[JaxprEqn, ...] = ()
        self._live_buffers: list[Buffer] = []
        self._live_bytes: Counter[MemorySpace] = Counter()
        self._expression_cache: ChainMap[str, Atom] = ChainMap()
        self._name_counter = itertools.count()

    def add_statement(self, statement: Statement) -> None:
        self.block.append(statement)
        self.origins[statement] = self.current_origin

    @contextmanager
    def open_block(self) -> Iterator[Block]:
        """Yield a new block, which receives the statements that are added in this context."""
        outer_scope = self.block, self._expression_cache
        self.block, self._expression_cache = [], self._expression_cache.new_child()
        yield self.block
        self.block, self._expression_cache = outer_scope

    def make_name(self) -> str:
        return f"v{next(self._name_counter)}"

    def emit_variable(self, template: str, *operands: Atom) -> str:
        """Return a new variable set to `template`. Use it for mutable values and for loads."""
        name = self.make_name()
        self.emit_assign(name, template, *operands)
        return name

    def emit_assign(self, name: str, template: str, *operands: Atom) -> None:
        is_arithmetic = bool(operands) and template != "{0}"
        self.add_statement(
            Assign(name, _format_template(template, operands), operands, is_arithmetic)
        )

    def emit_expression(self, template: str, *operands: Atom) -> Atom:
        """Return the value of the pure expression `template`, as a constant or a variable."""
        if all(operand == OPAQUE or isinstance(operand, int) for operand in operands):
            names = [f"x{operand_index}" for operand_index in range(len(operands))]
            values = [scalars.UNKNOWN if x == OPAQUE else x for x in operands]
            scope = scalars.RUNTIME_GLOBALS | dict(zip(names, values, strict=True))
            value = eval(template.format(*names), scope)
            return OPAQUE if value is scalars.UNKNOWN else value
        expression = _format_template(template, operands)
        if expression not in self._expression_cache:
            self._expression_cache[expression] = self.emit_variable(template, *operands)
        return self._expression_cache[expression]

    def emit_vector_call(self, function: Callable[..., Any], operands: Sequence[Atom]) -> str:
        """Return a new variable set to `function(budget, *operands)`, a vector operation."""
        name = self.make_name()
        call = f"{name}_function(budget, {', '.join(map(str, operands))})"
        self.add_statement(Assign(name, call, tuple(operands), False, function))
        return name

    def emit_offset(self, base: Atom, index: Atom, stride: int) -> Atom:
        """Return `base + index * stride`."""
        if index == 0:
            return base
        if base == 0 and stride == 1:
            return index
        return self.emit_expression("{0} + {1} * {2}", base, index, stride)

    def declare_buffer(
        self, label: str, space: MemorySpace, aval: Any, operand: int | None = None
    ) -> Buffer:
        """Declare a buffer of type `aval` that holds the call's operand at index `operand`.

        Its elements are unknown if `operand` is None.
        """
        contents = "None" if operand is None else f"operands[{operand}]"
        variable = self.emit_variable(f"create_buffer(budget, {contents}, {math.prod(aval.shape)})")
        return Buffer(variable, label, space, tuple(aval.shape), aval.dtype)

    @contextmanager
    def allocate_buffers(self, buffers: Sequence[Buffer], eqn: JaxprEqn) -> Iterator[None]:
        """Count `buffers` as live in this context. A double-buffered one is listed twice."""
        outer_allocations = self._live_buffers, self._live_bytes.copy()
        self._live_buffers = [*self._live_buffers, *buffers]
        for buffer in buffers:
            if buffer.space in (MemorySpace.VMEM, MemorySpace.SMEM):
                size = tiling.get_padded_bytes(self.chip, buffer.shape, buffer.dtype)
                self._live_bytes[buffer.space] += size
        if self._live_bytes[MemorySpace.VMEM] > self.peak_bytes[MemorySpace.VMEM]:
            self.peak_vmem = [
                buffer for buffer in self._live_buffers if buffer.space is MemorySpace.VMEM
            ]
        self.peak_bytes |= self._live_bytes
        yield
        self._live_buffers, self._live_bytes = outer_allocations
        for buffer in buffers:
            if buffer.space is MemorySpace.SEMAPHORE:
                self.add_statement(SemaphoreRelease(eqn, buffer))

    def resolve_view(self, ref: Any, eqn: JaxprEqn, transforms: Sequence[Any] = ()) -> View:
        """Return the view of `ref` after its indexers, reshapes, bitcasts and `transforms`."""
        if isinstance(ref, TransformedRef):
            ref, transforms = ref.ref, (*ref.transforms, *transforms)
        if not isinstance(ref, Buffer):
            raise make_unsupported_error("a choice between several refs", eqn)
        view = get_full_view(ref)
        for transform in transforms:
            if isinstance(transform, NDIndexer) and not transform.int_indexer_shape:
                view = self._apply_indexer(view, transform.indices)
            elif isinstance(transform, ReshapeTransform):
                view = _reinterpret_view(view, transform.shape, view.dtype)
            elif isinstance(transform, BitcastTransform):
                view = _reinterpret_view(
                    view, _get_bitcast_shape(view, transform.dtype), transform.dtype
                )
            elif not isinstance(transform, AccessAssumptionTransform):
                raise make_unsupported_error(f"a ref under this {type(transform).__name__}", eqn)
        return view

    def _apply_indexer(self, view: View, indices: Sequence[Any]) -> View:
        extents = list(view.extents)
        unsqueezed_axes = [axis for axis, extent in enumerate(extents) if not extent.is_squeezed]
        for axis, index in zip(unsqueezed_axes, indices, strict=True):
            start, _, step, _ = extents[axis]
            if isinstance(index, pl.Slice):
                start = self.emit_offset(start, _to_atom(index.start), step)
                extents[axis] = Extent(start, _to_atom(index.size), step * index.stride)
            else:
                extents[axis] = Extent(
                    self.emit_offset(start, _to_atom(index), step), 1, is_squeezed=True
                )
        return replace(view, extents=tuple(extents))

    def emit_flat_index(self, view: View) -> Atom:
        """Return the index of the first element of `view` in its buffer's row-major order."""
        if not _preserves_element_order(view):
            return OPAQUE
        flat_index: Atom = 0
        for start, stride in zip(view.starts, _get_strides(view.shape), strict=True):
            flat_index = self.emit_offset(flat_index, start, stride)
        return flat_index

    def resolve_semaphore(
        self, ref: Any, eqn: JaxprEqn, transforms: Sequence[Any] = ()
    ) -> Semaphore:
        view = self.resolve_view(ref, eqn, transforms)
        return Semaphore(view.buffer, self.emit_flat_index(view))

    def emit_load(self, view: View) -> Atom:
        return self.emit_variable(
            "load_element({0}, {1})", view.buffer.variable, self.emit_flat_index(view)
        )

    def emit_store(self, view: View, value: Atom, eqn: JaxprEqn) -> None:
        self._emit_buffer_update(
            view.buffer,
            "store_element(budget, {0}, {1}, {2})",
            (self.emit_flat_index(view), value),
            eqn,
        )

    def emit_vector_load(self, view: View) -> Atom:
        """Return the integers in `view`, as a vector with one axis for each of its extents."""
        if not _preserves_element_order(view):
            return OPAQUE
        name, buffer = self.make_name(), view.buffer.variable
        call = f"load_region(budget, {buffer}, {_format_region(view)})"
        self.add_statement(Assign(name, call, (buffer, *view.starts, *view.sizes), False))
        return name

    def emit_vector_store(self, view: View, values: Atom, eqn: JaxprEqn) -> None:
        """Store the vector `values` in `view`."""
        if not _preserves_element_order(view):
            self.emit_invalidate(view.buffer, eqn)
            return
        call = f"store_region(budget, {view.buffer.variable}, {_format_region(view)}, {values})"
        self.add_statement(Store(view.buffer, call, (values, *view.starts, *view.sizes), eqn))

    def emit_invalidate(self, buffer: Buffer, eqn: JaxprEqn) -> None:
        """Mark every element of `buffer` as unknown."""
        self._emit_buffer_update(buffer, "invalidate_buffer(budget, {0})", (), eqn)

    def emit_copy(self, source: View, destination: View, eqn: JaxprEqn) -> None:
        """Copy the integers that a DMA moves, so that their values stay known."""
        if not is_integer(destination.buffer.dtype):
            return
        self.overwritten.add(destination.buffer)
        if source.buffer.space is MemorySpace.SMEM:
            self.written_from_smem.add(destination.buffer)
        self.emit_vector_store(destination, self.emit_vector_load(source), eqn)

    def _emit_buffer_update(
        self, buffer: Buffer, call: str, reads: tuple[Atom, ...], eqn: JaxprEqn
    ) -> None:
        self.add_statement(
            Store(buffer, _format_template(call, (buffer.variable, *reads)), reads, eqn)
        )


def _format_template(template: str, operands: Sequence[Atom]) -> str:
    for operand_index, operand in enumerate(operands):
        # Python warns about `is` on a literal.
        if isinstance(operand, int):
            template = template.replace(f"{{{operand_index}}} is UNKNOWN", "False")
    return template.format(*(x if isinstance(x, str) else f"({x})" for x in operands))


def _format_region(view: View) -> str:
    """Return the code that constructs the `vectors.Region` of `view`."""
    fields = view.shape, view.starts, view.sizes, [extent.step for extent in view.extents]
    tuples = ["".join(f"{atom}, " for atom in field) for field in fields]
    return f"Region({', '.join(f'({items})' for items in tuples)})"


def _to_atom(index: Any) -> Atom:
    return index if isinstance(index, str) else int(index)


def _get_static_shape(view: View) -> list[int]:
    # JAX reshapes and bitcasts only refs of static size.
    return [int(extent.size) for extent in view.extents if not extent.is_squeezed]


def _get_bitcast_shape(view: View, dtype: Any) -> list[int]:
    shape = _get_static_shape(view)
    packed_axis = -2 if len(shape) > 1 else -1
    shape[packed_axis] = (
        shape[packed_axis] * tiling.get_itemsize(view.dtype) // tiling.get_itemsize(dtype)
    )
    return shape


def _reinterpret_view(view: View, shape: Sequence[int], dtype: Any) -> View:
    return View(view.buffer, tuple(shape), dtype, tuple(Extent(0, n) for n in shape), parent=view)


def _preserves_element_order(view: View) -> bool:
    if view.parent is None:
        return True
    return view.dtype == view.buffer.dtype and view.parent == get_full_view(view.buffer)


def _get_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

"""Reject programs whose static shapes need an index that does not fit int32."""

from collections.abc import Iterator

from helion_pallas.errors import CompileError
from helion_pallas.ir.direct import IndexedAccess, find_all_accesses
from helion_pallas.ir.graph import find_nodes, walk_nodes
from helion_pallas.ir.host import CumSum, Launch, Program
from helion_pallas.ir.indices import MAX_INDEX
from helion_pallas.ir.nodes import Access, Const, Iota, Reduce
from helion_pallas.ir.ops import DType


def check_traced_program(program: Program) -> None:
    """Raise `CompileError` for a size or a constant that `narrow_int64` would truncate."""
    for node in walk_nodes(program.results):
        match node:
            case Iota(size):
                pass
            case Reduce(_, value, axis) | CumSum(value, axis) if not value.dtype.is_float:
                size = value.type.static_shape[axis]
            case _:
                continue
        if size > MAX_INDEX:
            raise CompileError(
                f"This operation counts along an axis of size {size:,}. The maximum is "
                f"{MAX_INDEX:,}.",
                node.location or program.location,
                "Reshape the tensor, so that each axis is shorter.",
            )
    for access, axis in _find_oversized_axes(program):
        if any(map(_is_oversized_constant, find_nodes(Const, [access.index[axis]]))):
            raise _build_axis_error(program, access, axis)


def check_indexed_axes(program: Program) -> None:
    """Raise `CompileError` if a kernel of `program` indexes an axis longer than `MAX_INDEX`.

    This follows `delinearize_indices`, which can split such an axis into shorter ones.
    """
    if oversized_axis := next(_find_oversized_axes(program), None):
        raise _build_axis_error(program, *oversized_axis)


def _find_oversized_axes(program: Program) -> Iterator[tuple[Access | IndexedAccess, int]]:
    for launch in find_nodes(Launch, program.results):
        for access in find_all_accesses(launch.kernel.effects):
            for axis, size in enumerate(access.buffer.type.static_shape):
                if size > MAX_INDEX:
                    yield access, axis


def _is_oversized_constant(constant: Const) -> bool:
    return constant.dtype is DType.INT64 and abs(constant.value) > MAX_INDEX


def _build_axis_error(program: Program, access: Access | IndexedAccess, axis: int) -> CompileError:
    size = access.buffer.type.static_shape[axis]
    return CompileError(
        f"Axis {axis} of `{access.buffer.name}` has size {size:,}. A device loop can index an axis "
        f"of size at most {MAX_INDEX:,}.",
        access.location or program.location,
        "Give the tensor more axes and index each one, as in `x[row, column]`, or pass a slice.",
    )

"""Delinearize flat indices: `flat[row * stride + column]` becomes `matrix[row, column]`.

A gather of elements then becomes a range of rows, and `row * stride` can no longer overflow.
"""

from collections.abc import Mapping, Sequence

from helion_pallas.ir.affine import ONE, Terms, build_affine_sum, decompose_affine, match_iota
from helion_pallas.ir.direct import Gather, IndexedAccess, Scatter, find_indexed_accesses, is_write
from helion_pallas.ir.graph import Rule, find_nodes, replace_effects, transform_nodes
from helion_pallas.ir.host import Launch, strip_reshapes
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nodes import Buffer, Iota, Kernel, Loop, Node, Permute, Type, Value

# For each loop index, its range, or None if its bounds are known only at run time.
type LoopRanges = Mapping[Node, range | None]


def delinearize_indices(kernel: Kernel) -> tuple[Kernel, dict[Buffer, Buffer]]:
    """Return the rewritten `kernel`, and the reshaped buffer that replaces each flat buffer.

    All accesses in `kernel` must be gathers and scatters.
    """
    ranges = _get_loop_ranges(kernel)
    reshaped_buffers: dict[Buffer, Buffer] = {}
    for buffer, accesses in _group_accesses(kernel).items():
        if not buffer.shape:
            continue
        sizes = _infer_axis_sizes(buffer, accesses, ranges)
        if len(sizes) > 1:
            shape = (*sizes, *buffer.shape[1:])
            reshaped_buffers[buffer] = buffer.replace(declared=Type(buffer.dtype, shape))
    return _replace_buffers(kernel, reshaped_buffers), reshaped_buffers


def unflatten_transposed_operands(launch: Launch) -> Launch:
    """Read `x` in place of each `x.flatten(0, 1)` whose `x` is a transpose, to save that copy.

    All accesses in `launch` must be gathers and scatters.
    """
    ranges = _get_loop_ranges(launch.kernel)
    operands = dict(zip(launch.buffers, launch.inputs, strict=True))
    reshaped_buffers: dict[Buffer, Buffer] = {}
    for buffer, accesses in _group_accesses(launch.kernel).items():
        source = strip_reshapes(operands[buffer])
        if not isinstance(source, Permute) or source.shape[2:] != buffer.shape[1:]:
            continue
        if len(source.shape) < 2 or 0 in source.shape or any(map(is_write, accesses)):
            continue
        stride = source.type.static_shape[1]
        columns = (_divide_terms(decompose_affine(x.index[0]), stride)[1] for x in accesses)
        if all(_is_in_range(terms, stride, ranges) for terms in columns):
            reshaped_buffers[buffer] = buffer.replace(declared=source.type)
            operands[buffer] = source
    return launch.replace(
        kernel=_replace_buffers(launch.kernel, reshaped_buffers),
        buffers=tuple(reshaped_buffers.get(buffer, buffer) for buffer in operands),
        inputs=tuple(operands.values()),
    )


def _get_loop_ranges(kernel: Kernel) -> LoopRanges:
    return {loop.index: get_static_range(loop) for loop in find_nodes(Loop, kernel.effects)}


def _group_accesses(kernel: Kernel) -> dict[Buffer, list[IndexedAccess]]:
    accesses_by_buffer: dict[Buffer, list[IndexedAccess]] = {}
    for access in find_indexed_accesses(kernel.effects):
        accesses_by_buffer.setdefault(access.buffer, []).append(access)
    return accesses_by_buffer


def _replace_buffers(kernel: Kernel, reshaped_buffers: Mapping[Buffer, Buffer]) -> Kernel:
    """Replace each key of `reshaped_buffers` in `kernel` by its value, which splits axis 0."""

    def delinearize_access(node: Node, get_rebuilt: Rule) -> Node:
        node = node.map_operands(get_rebuilt)
        if not (isinstance(node, Gather | Scatter) and node.buffer in reshaped_buffers):
            return node
        buffer = reshaped_buffers[node.buffer]
        row_terms = decompose_affine(node.index[0])
        minor_indices = node.index[1:]
        while len(minor_indices) < len(buffer.shape) - 1:
            size = buffer.type.static_shape[-len(minor_indices) - 1]
            row_terms, column_terms = _divide_terms(row_terms, size)
            minor_indices = (build_affine_sum(column_terms), *minor_indices)
        return node.replace(buffer=buffer, index=(build_affine_sum(row_terms), *minor_indices))

    return replace_effects(kernel, transform_nodes(kernel.effects, delinearize_access))


def _infer_axis_sizes(
    buffer: Buffer, accesses: Sequence[IndexedAccess], ranges: LoopRanges
) -> list[int]:
    """Return the sizes that axis 0 of `buffer` splits into, consistent with all `accesses`."""
    row_count = buffer.type.static_shape[0]
    minor_sizes: list[int] = []
    indices = [decompose_affine(access.index[0]) for access in accesses]
    while stride := _find_stride(row_count, indices, ranges):
        row_count //= stride
        minor_sizes.insert(0, stride)
        indices = [_divide_terms(terms, stride)[0] for terms in indices]
    return [row_count, *minor_sizes]


def _find_stride(size: int, indices: Sequence[Terms], ranges: LoopRanges) -> int | None:
    """Return the smallest coefficient in `indices` that is a valid row stride, or None.

    A valid stride divides `size`, and exceeds the column part of every index.
    """
    candidates = set()
    for terms in indices:
        for term, coefficient in terms.items():
            if term.shape and coefficient > 1 and size % coefficient == 0:
                candidates.add(coefficient)
    for stride in sorted(candidates):
        columns = [_divide_terms(terms, stride)[1] for terms in indices]
        if all(_is_in_range(terms, stride, ranges) for terms in columns):
            return stride
    return None


def _divide_terms(terms: Terms, stride: int) -> tuple[Terms, Terms]:
    """Return the terms of `row` and `column` such that `terms` sum to `row * stride + column`."""
    row_terms = {}
    column_terms = {}
    for term, coefficient in terms.items():
        quotient, remainder = divmod(coefficient, stride)
        if term is ONE or remainder == 0:
            row_terms[term] = quotient
        if remainder != 0:
            column_terms[term] = remainder if term is ONE else coefficient
    return row_terms, column_terms


def _is_in_range(terms: Terms, size: int, ranges: LoopRanges) -> bool:
    """Return whether the sum of `terms` is provably in `range(size)`."""
    lower = upper = 0
    for term, coefficient in terms.items():
        term_range = _get_term_range(term, ranges)
        if not term_range:
            return False
        endpoints = coefficient * term_range[0], coefficient * term_range[-1]
        lower += min(endpoints)
        upper += max(endpoints)
    return lower >= 0 and upper < size


def _get_term_range(term: Value, ranges: LoopRanges) -> range | None:
    match match_iota(term):
        case Iota(size):
            return range(size)
        case None:
            return range(1, 2) if term is ONE else ranges.get(term)
        case tile_index:
            return ranges[tile_index.tile]

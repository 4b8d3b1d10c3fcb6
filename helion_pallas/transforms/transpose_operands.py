"""Transpose, in host code, each input from which every head gathers its own tokens.

A DMA from `[tokens, heads, head_dim]` moves all heads of a token. If the tokens depend on the head,
as in block-sparse attention, all but one are wasted. One copy to `[heads, tokens, head_dim]` costs
less than that.
"""

from helion_pallas.ir.affine import analyze_contiguity
from helion_pallas.ir.direct import Gather, IndexedAccess, Scatter, find_indexed_accesses
from helion_pallas.ir.graph import Rule, find_nodes, replace_effects, transform_nodes
from helion_pallas.ir.host import Launch
from helion_pallas.ir.nodes import Buffer, Node, Permute, TileIndex, Type
from helion_pallas.transforms.lower_row_gathers import SUBLANE_ALIGNMENT, find_page_size

# With shorter ranges of tokens, the DMAs from the copy would be mostly padding.
_MIN_TOKEN_COUNT = 8


def transpose_operands(launch: Launch) -> Launch:
    """Return `launch` with axes swapped in each input whose gathered tokens depend on the head."""
    accesses = find_indexed_accesses(launch.kernel.effects)
    transposed_buffers: dict[Buffer, Buffer] = {}
    inputs = list(launch.inputs)
    for position, buffer in enumerate(launch.buffers):
        own_accesses = [x for x in accesses if x.buffer is buffer]
        if own_accesses and all(map(_has_tokens_for_each_head, own_accesses)):
            axes = _swap_tokens_and_heads(tuple(range(len(buffer.shape))))
            inputs[position] = Permute(inputs[position], axes, location=launch.location)
            declared = Type(buffer.dtype, inputs[position].shape)
            transposed_buffers[buffer] = buffer.replace(declared=declared)
    if not transposed_buffers:
        return launch

    def transpose_access(old: Node, get_rebuilt: Rule) -> Node:
        new = old.map_operands(get_rebuilt)
        if isinstance(new, Gather) and new.buffer in transposed_buffers:
            index = _swap_tokens_and_heads(new.index)
            return new.replace(buffer=transposed_buffers[new.buffer], index=index)
        return new

    effects = transform_nodes(launch.kernel.effects, transpose_access)
    return launch.replace(
        kernel=replace_effects(launch.kernel, effects),
        buffers=tuple(transposed_buffers.get(x, x) for x in launch.buffers),
        inputs=tuple(inputs),
    )


def _has_tokens_for_each_head(access: IndexedAccess) -> bool:
    if isinstance(access, Scatter) or len(access.index) < 3 or access.buffer.shape[-2] == 1:
        return False
    *_, tokens, head, _ = analyze_contiguity(access)
    if access.index[-2].shape or head.start.free.isdisjoint(tokens.start.free):
        return False
    if tokens.start.shape:
        row = access.index[-3]
        while isinstance(row, Permute):
            row = row.value
        return any(
            find_page_size(row, x) % SUBLANE_ALIGNMENT == 0 for x in find_nodes(TileIndex, [row])
        )
    token_count = 1 if tokens.axis is None else access.dims[tokens.axis]
    return not isinstance(token_count, int) or token_count >= _MIN_TOKEN_COUNT


def _swap_tokens_and_heads[T](entries: tuple[T, ...]) -> tuple[T, ...]:
    return (*entries[:-3], entries[-2], entries[-3], entries[-1])

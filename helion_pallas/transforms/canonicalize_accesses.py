"""Rewrite equivalent forms of a jagged access to block accesses, before a schedule is chosen."""

from helion_pallas.ir.direct import find_indexed_accesses
from helion_pallas.ir.graph import rewrite
from helion_pallas.ir.host import (
    Launch,
    LaunchResult,
    Program,
    Uninitialized,
    reshape_array,
    strip_reshapes,
)
from helion_pallas.ir.nodes import Broadcast, Buffer, Const, Node, Type, Value
from helion_pallas.transforms.convert_accesses import (
    convert_to_block_access,
    convert_to_gather_scatter,
)
from helion_pallas.transforms.delinearize_indices import delinearize_indices
from helion_pallas.transforms.mask_shifted_loads import mask_shifted_loads
from helion_pallas.transforms.scalarize_batch_tiles import find_batch_tiles, scalarize_batch_tiles
from helion_pallas.transforms.simplify import simplify


def canonicalize_accesses(program: Program) -> Program:
    """Canonicalize each launch of `program`, and reshape the arrays that are delinearized."""
    all_reshaped_buffers: dict[Buffer, Buffer] = {}

    def canonicalize_node(node: Node) -> Node:
        if isinstance(node, LaunchResult) and node.buffer in all_reshaped_buffers:
            result = node.replace(buffer=all_reshaped_buffers[node.buffer])
            return reshape_array(result, node.type.static_shape)
        if not isinstance(node, Launch):
            return node
        kernel = mask_shifted_loads(node.kernel)
        if not (find_indexed_accesses(kernel.effects) or find_batch_tiles(kernel)):
            return node.replace(kernel=kernel)

        kernel = convert_to_gather_scatter(kernel)
        kernel = simplify(scalarize_batch_tiles(kernel))
        kernel, reshaped_buffers = delinearize_indices(kernel)
        kernel = simplify(convert_to_block_access(kernel))

        all_reshaped_buffers.update(reshaped_buffers)
        buffers = tuple(reshaped_buffers.get(buffer, buffer) for buffer in node.buffers)
        operands = tuple(
            _reshape_operand(operand, buffer.type.static_shape)
            for operand, buffer in zip(node.inputs, buffers, strict=True)
        )
        return node.replace(kernel=kernel, buffers=buffers, inputs=operands)

    return program._replace(results=rewrite(program.results, canonicalize_node))


def _reshape_operand(operand: Value, shape: tuple[int, ...]) -> Value:
    """Return `operand` with `shape`. An array without data is allocated in that shape."""
    if operand.shape != shape:
        match strip_reshapes(operand):
            case Broadcast(Const()) as filled:
                return filled.replace(dims=shape)
            case Uninitialized() as allocation:
                return allocation.replace(declared=Type(allocation.dtype, shape))
    return reshape_array(operand, shape)

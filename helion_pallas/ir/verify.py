"""Verification of whole-kernel invariants. Each node's constructor checks its own operands."""

from collections import Counter

from helion_pallas.ir.direct import Bind, Gather, Scatter
from helion_pallas.ir.graph import walk_nodes
from helion_pallas.ir.host import (
    Argument,
    Concat,
    Launch,
    LaunchResult,
    Reshape,
    Slice,
    Uninitialized,
)
from helion_pallas.ir.nodes import BlockMaskQuery, Buffer, IRError, Kernel, Load, Loop, Store

_HOST_ONLY = (Argument, Uninitialized, Reshape, Slice, Concat, Launch, LaunchResult)


def verify_kernel(kernel: Kernel) -> None:
    """Raise `IRError`, naming the node, unless the kernel is well formed."""
    for effect in kernel.effects:
        effect.check_invariant(not effect.free, f"uses {set(effect.free)} outside its loop")
    nodes = list(walk_nodes(kernel.effects))
    loops = [node for node in nodes if isinstance(node, Loop)]

    for variable, binding_count in Counter(v for loop in loops for v in loop.binds).items():
        variable.check_invariant(binding_count == 1, "is bound by more than one loop")
    for loop in loops:
        for variable in loop.iter_args:
            loop.check_invariant(
                loop.index not in variable.shape,
                "has a loop-carried value whose shape contains the loop's tile",
            )
    for node in nodes:
        node.check_invariant(not isinstance(node, _HOST_ONLY), "is a host node inside a kernel")
        if not isinstance(node, Load | Store | Gather | Scatter | BlockMaskQuery):
            buffers = [operand for operand in node.get_operands() if isinstance(operand, Buffer)]
            node.check_invariant(not buffers, "uses a buffer without loading it")

    # A load outside a `Bind` may be reordered, so the kernel must not write its buffer.
    unordered = (x for node in nodes if not isinstance(node, Bind) for x in node.get_operands())
    loaded = {node.buffer for node in unordered if isinstance(node, Load | Gather)}
    for node in nodes:
        if isinstance(node, Store | Scatter) and node.buffer in loaded:
            raise IRError(f"{node!r}: writes {node.buffer.name}, which the kernel also reads")

"""Emit scalar functions inside a Pallas kernel, which read flat tables in SMEM."""

import math

from helion_pallas.ir.nodes import Load, Node
from helion_pallas.targets.code import ATOM, Code
from helion_pallas.targets.index_code import IndexBlock
from helion_pallas.targets.pallas.nest_emitter import cast_from_word


class SmemIndexEmitter(IndexBlock):
    """Emits a scalar function whose loads read flat tables in SMEM.

    `clamp_indices` has clamped the indices of the source's scalar loads. A load that was derived
    from a vector load depends on one of `unclamped_variables`, and returns 0 if out of bounds.
    """

    unclamped_variables: frozenset[Node] = frozenset()

    def lower_node(self, node: Node) -> Code:
        if not isinstance(node, Load):
            return super().lower_node(node)
        table, shape = self.arrays[node.buffer], node.buffer.type.static_shape
        if node.free & self.unclamped_variables:
            word = Code(f"load_table_element({table}, {shape}{', {}' * len(shape)})", node.index)
        else:
            terms = [f"{{}} * {math.prod(shape[axis:])} + " for axis in range(1, len(shape))]
            template = f"{table}[{''.join(terms)}{'{}' if shape else 0}]"
            word = Code(template, node.index, needs=[ATOM] * len(shape) if terms else ())
        return cast_from_word(word, node.dtype)

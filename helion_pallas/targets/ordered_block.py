"""Emit effects in their order, and each value in the outermost scope that can hold it."""

from collections.abc import Iterable, Mapping

from helion_pallas.ir.direct import Bind, Gather, IndexedAccess, Print, Scatter
from helion_pallas.ir.nodes import BoundaryMask, Cast, Loop, LoopResult, Node, Tile
from helion_pallas.targets.code import Block, format_tuple
from helion_pallas.targets.kernel_summary import KernelSummary


class OrderedBlock(Block):
    """Emits a block with effects. A subclass implements `emit_store`, `_emit_loop` and `Gather`."""

    summary: KernelSummary
    loads_zero_in_tails = True
    """Whether a `Gather` gives zero past the end of a tile loop, so that it needs no mask there."""

    def emit_effects(self, effects: Iterable[Node]) -> None:
        for effect in effects:
            self.emit_values([effect])

    def count_uses(self, node: Node) -> int:
        return self.summary.use_counts[node]

    def emit_store(self, scatter: Scatter) -> None:
        raise NotImplementedError

    def format_print(self, node: Print) -> str:
        """Return the statement for `node`, whose operands have been emitted."""
        raise NotImplementedError

    def format_host_print(self, function: str, node: Print, tile_names: Mapping[Node, str]) -> str:
        """Return the call for `node` of `function`, which is from `support.printing`."""
        shape = node.value.shape if node.value else ()
        dims = (tile_names[dim] if isinstance(dim, Tile) else str(dim) for dim in shape)
        arguments = [repr(node.prefix), format_tuple(dims)]
        words = map(self.get_text, node.get_operands())
        return f"{function}({', '.join([*arguments, *words])})"

    def get_address_operands(self, access: IndexedAccess) -> Iterable[Node]:
        return access.index

    def emit_barrier(self, access: IndexedAccess) -> None:
        """Emit whatever keeps a later access from being reordered before `access`."""

    def _get_dependences(self, node: Node) -> Iterable[Node]:
        match node:
            case Loop():
                body = (*node.effects, *node.yields, *filter(None, [node.condition]))
                return (node.begin, node.end, *node.init_args, *body)
            case Bind(_, Gather() as gather):
                return self.get_code_operands(gather)
            case Bind(_, value):
                return () if isinstance(value, LoopResult) else (value,)
            case Print():
                return node.get_operands()
            case Scatter():
                return (
                    *self.get_address_operands(node),
                    *filter(None, [node.mask, node.value, node.expected]),
                )
        return super()._get_dependences(node)

    def emit_node(self, node: Node, reused: bool) -> None:
        match node:
            case Bind(variable, LoopResult(loop, position)):
                self.bind_node(variable, self.get_text(loop.iter_args[position]))
            case Bind(variable, Gather() as gather):
                self.assign_variable(
                    variable, self.format_code(self.lower_node(gather)), node.location
                )
                self.emit_barrier(gather)
            case Bind(variable, value):
                self._texts[variable] = self._texts[value]
            case BoundaryMask(Gather() | Cast(Gather()) as value, _, 0) if self.loads_zero_in_tails:
                self._texts[node] = self._texts[value]
                return
            case Scatter():
                self.emit_store(node)
                self.emit_barrier(node)
            case Print():
                self.add_statement(self.format_print(node), node.location)
            case _:
                super().emit_node(node, reused or self.count_uses(node) > 1)
                return
        self.bind_node(node, "")

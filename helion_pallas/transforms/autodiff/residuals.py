"""Save the results of a forward kernel's loops, so that its backward need not recompute them."""

from collections.abc import Container, Iterable

from helion_pallas.errors import CompileError
from helion_pallas.ir.direct import Bind, Gather, Scatter
from helion_pallas.ir.graph import Rule, find_nodes, replace_effects, transform_nodes, walk_nodes
from helion_pallas.ir.nodes import (
    Buffer,
    Effect,
    Kernel,
    Load,
    Loop,
    LoopResult,
    Node,
    Value,
    Var,
)
from helion_pallas.transforms.autodiff.scopes import Nest, build_result, prune_loop
from helion_pallas.transforms.autodiff.scratch import ScratchAllocator, Slot


class Residuals:
    """The values that a kernel could save, each with its slot in a scratch array.

    A loop result is identified by its loop-carried variable, and an ordered load by its variable.
    """

    def __init__(self, kernel: Kernel, allocator: ScratchAllocator) -> None:
        self._kernel, self._allocator = kernel, allocator
        self._slots_by_scope: dict[Node, dict[Value, Slot]] = {}
        self.slots: dict[Var, Slot] = {}
        (root,) = kernel.effects
        assert isinstance(root, Loop)
        self._allocate_scope((root,), set())

    def _allocate_scope(self, nest: Nest, visited: set[Node]) -> None:
        """Allocate slots for the values that the body of the last loop of `nest` evaluates."""
        loop = nest[-1]
        variables: dict[Value, Var] = {}
        if len(nest) >= self._kernel.grid_rank:
            bound = frozenset().union(*(x.binds for x in nest))
            for inner in find_nodes(Loop, loop.body):
                if inner.free <= bound and inner not in visited and not inner.effects:
                    visited.add(inner)
                    if _is_worth_saving(inner):
                        variables |= {build_result(inner, x): x for x in inner.iter_args}
            for effect in loop.effects:
                match effect:
                    case Bind(variable, LoopResult(inner, position)) if _is_worth_saving(inner):
                        variables[variable] = inner.iter_args[position]
                    case Bind(variable, Gather()) | Scatter(old_value=Var() as variable):
                        variables[variable] = variable
        slots = self._allocator.allocate_slots([*variables], nest)
        self._slots_by_scope[loop.index] = slots
        self.slots |= {variables[value]: slot for value, slot in slots.items()}
        for effect in loop.effects:
            if isinstance(effect, Loop):
                self._allocate_scope((*nest, effect), visited)

    def build_forward_kernel(self, buffers: Container[Buffer]) -> Kernel:
        """Return the kernel, extended to store every value whose slot is in one of `buffers`."""
        (root,) = self._kernel.effects

        def add_stores(node: Node, get_rebuilt: Rule) -> Node:
            rebuilt = node.map_operands(get_rebuilt)
            if not isinstance(rebuilt, Loop) or not rebuilt.effects:
                return rebuilt
            stores = [
                slot.build_store(value.map_operands(get_rebuilt)).replace(location=node.location)
                for value, slot in self._slots_by_scope[rebuilt.index].items()
                if slot.load.buffer in buffers
            ]
            return rebuilt.replace(effects=(*rebuilt.effects, *stores)) if stores else rebuilt

        return replace_effects(self._kernel, transform_nodes([root], add_stores))


def _is_worth_saving(loop: Loop) -> bool:
    """Return whether `loop` is a `for` loop that reads memory, and so is costly to recompute."""
    reads = (node for node in walk_nodes(loop.body) if isinstance(node, Load | Gather))
    return loop.condition is None and any(loop.index in read.free for read in reads)


class PrimalResolver:
    """Replaces the forward's loop results and ordered values, which a backward does not have."""

    def __init__(self, kernel: Kernel, slots: dict[Var, Slot]) -> None:
        """Create the resolver for the normalized `kernel`. `slots` has the saved values."""
        self._slots = slots
        self._definitions = {
            variable: effect
            for effect in find_nodes(Effect, kernel.effects)
            for variable in effect.defines
        }
        self._resolved: dict[Node, Node] = {}

    def resolve_nodes[N: Node](self, roots: Iterable[N]) -> tuple[N, ...]:
        """Return `roots` with each forward value loaded or recomputed, or raise `CompileError`."""

        def is_leaf(node: Node) -> bool:
            return node in self._resolved or self._find_slot(node) is not None

        def resolve_node(node: Node, get_rebuilt: Rule) -> Node:
            if node not in self._resolved:
                if slot := self._find_slot(node):
                    (resolved,) = self.resolve_nodes([slot.build_load(node.name)])
                elif node in self._definitions:
                    resolved = self._recompute_variable(self._definitions[node])
                else:
                    resolved = node.map_operands(get_rebuilt)  # type: ignore[assignment]
                self._resolved[node] = self._resolved[resolved] = resolved
            return self._resolved[node]

        return transform_nodes(roots, resolve_node, is_leaf)

    def _find_slot(self, node: Node) -> Slot | None:
        if isinstance(node, LoopResult):
            return self._slots.get(node.loop.iter_args[node.position])
        return self._slots.get(node) if node in self._definitions else None

    def _recompute_variable(self, definition: Effect) -> Value:
        match definition:
            case Bind(_, LoopResult(loop, position)):
                variable = loop.iter_args[position]
                return self.resolve_nodes([build_result(prune_loop(loop, [variable]), variable)])[0]
            case Bind(_, Gather(buffer)) | Scatter(buffer):
                raise CompileError(
                    f"The gradient needs this value of `{buffer.name}`, which the same loop "
                    "overwrites, and there is one for each of too many iterations to save.",
                    definition.location,
                    "Keep the running value in a variable, and store it after the loop.",
                )
        raise AssertionError(f"{definition!r} should have been normalized")

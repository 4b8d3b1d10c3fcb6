"""Move each parallel loop over heads inside the loops over tokens.

A head of `[tokens, heads, head_dim]` is a sublane of every memory tile, so a DMA moves all heads or
none. With the head loop innermost, one DMA serves every head. The head loop is distributed over
the statements between the token loops, and each value that crosses from one copy of it to another
becomes an element of a `Scratch` array, indexed by the head.
"""

from collections.abc import Iterable, Sequence

from helion_pallas.analysis.dependences import IteratorType, infer_iterator_types
from helion_pallas.analysis.loop_tree import LoopTree
from helion_pallas.analysis.value_ranges import FALSE
from helion_pallas.ir import build
from helion_pallas.ir.direct import Bind
from helion_pallas.ir.graph import replace_effects, substitute_nodes, walk_nodes
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nodes import BlockSparsity, Effect, Kernel, Loop, LoopResult, Node, Value, Var
from helion_pallas.ir.on_chip import Scratch, ScratchLoad, ScratchStore


def sink_head_loops(kernel: Kernel) -> Kernel:
    """Return `kernel` with the first head loop around a token loop moved inside that loop."""
    tree = LoopTree(kernel)
    iterator_types = infer_iterator_types(kernel)
    for head_loop in tree.loops.values():
        is_parallel = iterator_types[head_loop.index] is IteratorType.PARALLEL
        if not (is_parallel and isinstance(head_loop.index, Var) and get_static_range(head_loop)):
            continue
        token_loops = _find_token_loops(tree, head_loop)
        if not token_loops or head_loop.iter_args:
            continue
        distributor = _HeadLoopDistributor(tree, head_loop, token_loops)
        effects = distributor.distribute_body(head_loop)
        if not distributor.has_duplicated_loop():
            return _splice_effects(tree, head_loop, effects)
    return kernel


def _find_token_loops(tree: LoopTree, head_loop: Loop) -> set[Loop]:
    """Return the token loops inside `head_loop` that it should be interchanged with."""
    head = head_loop.index
    token_loops: set[Loop] = set()
    for access in tree.axis_indices:
        if len(access.index) < 3 or access.index[-2].shape or head not in access.index[-2].free:
            continue
        token_variables = frozenset().union(*(x.free for x in access.index[:-2]))
        if head in token_variables:
            continue
        path = tree.get_path(access)
        candidates: list[Loop] = []
        shared_variables = _get_outer_variables(tree, head_loop)
        for loop in path[path.index(head_loop) + 1 :]:
            if loop.condition or not (loop.begin.free | loop.end.free) <= shared_variables:
                break
            shared_variables.add(loop.index)
            candidates.append(loop)
            if loop.index in token_variables:
                token_loops.update(candidates)
    return token_loops


def _get_outer_variables(tree: LoopTree, loop: Loop) -> set[Node]:
    return {variable for outer in tree.get_path(loop) for variable in outer.binds}


def _splice_effects(tree: LoopTree, old: Loop, new: Sequence[Effect]) -> Kernel:
    """Return the kernel of `tree` with the effects `new` in place of the loop `old`."""
    kernel, path = tree.kernel, tree.get_path(old)
    siblings = path[-1].effects if path else kernel.effects
    index = siblings.index(old)
    effects = (*siblings[:index], *new, *siblings[index + 1 :])
    if path:
        effects = substitute_nodes(kernel.effects, {path[-1]: path[-1].replace(effects=effects)})
    return replace_effects(kernel, effects)


class _HeadLoopDistributor:
    """Builds the body of `head_loop` with copies of that loop inside each of `token_loops`."""

    def __init__(self, tree: LoopTree, head_loop: Loop, token_loops: set[Loop]) -> None:
        assert isinstance(head_loop.index, Var)
        self._tree, self._head_loop, self._token_loops = tree, head_loop, token_loops
        self._head: Var = head_loop.index
        self._head_count = (
            tree.get_interval(self._head).upper + 1 - tree.get_interval(self._head).lower
        )
        self._shared_variables = _get_outer_variables(tree, head_loop)
        self._shared_variables.update(loop.index for loop in token_loops)
        self._scratches: dict[Node, Scratch] = {}
        self._head_loop_copies: list[Loop] = []

    def has_duplicated_loop(self) -> bool:
        """Return whether two copies of the head loop need the same inner loop, such as a scan."""
        loops = [x for x in walk_nodes(self._head_loop_copies) if isinstance(x, Loop)]
        return len({loop.index for loop in loops}) < len(loops)

    def distribute_body(self, loop: Loop) -> list[Effect]:
        """Return the effects that run one iteration of `loop` for every head."""
        statements = [*loop.effects]
        for variable, value in zip(loop.iter_args, loop.yields, strict=True):
            if value is not variable:
                statements.append(self._build_store(variable, value))
        ordered = self._order_statements(loop, statements)
        effects: list[Effect] = []
        pending: list[Effect] = []
        for index, statement in enumerate(ordered):
            if isinstance(statement, Loop) and statement in self._token_loops:
                for variable, value in zip(statement.iter_args, statement.init_args, strict=True):
                    pending.append(self._build_store(variable, value))
                effects += self._copy_head_loop(pending, ordered[index:])
                effects.append(self._distribute_loop(statement))
                pending = []
            elif isinstance(statement, Bind) and (scratch := self._get_scratch(statement.value)):
                self._scratches[statement.variable] = scratch
            else:
                pending.append(statement)
        return effects + self._copy_head_loop(pending, [])

    def _order_statements(self, loop: Loop, statements: Sequence[Effect]) -> list[Effect]:
        """Return `statements`, with each token loop of `loop` inserted before its first use."""
        ordered: dict[Effect, None] = {}
        for statement in statements:
            for node in walk_nodes([statement]):
                is_token_loop = isinstance(node, Loop) and node in self._token_loops
                if is_token_loop and self._tree.get_path(node)[-1] is loop:
                    assert isinstance(node, Loop)
                    ordered[node] = None
            ordered[statement] = None
        return list(ordered)

    def _distribute_loop(self, loop: Loop) -> Loop:
        sparsity = None
        if loop.sparsity and loop.sparsity.is_nonempty_block.free <= self._shared_variables:
            sparsity = BlockSparsity(loop.sparsity.is_nonempty_block, FALSE, ())
        effects = tuple(self.distribute_body(loop))
        return loop.replace(
            iter_args=(), init_args=(), yields=(), effects=effects, sparsity=sparsity
        )

    def _build_store(self, variable: Var, value: Value) -> ScratchStore:
        if variable not in self._scratches:
            self._scratches[variable] = Scratch(self._head_count, variable.type, name=variable.name)
        return ScratchStore(self._scratches[variable], self._get_scratch_index(), value)

    def _get_scratch_index(self) -> Value:
        first_head = self._tree.get_interval(self._head).lower
        return build.apply("subtract", self._head, first_head) if first_head else self._head

    def _get_scratch(self, node: Node) -> Scratch | None:
        """Return the array that holds `node`, if an earlier copy of the head loop computed it."""
        if isinstance(node, LoopResult) and node.loop in self._token_loops:
            node = node.loop.iter_args[node.position]
            return self._scratches[node]
        return self._scratches.get(node)

    def _copy_head_loop(self, statements: list[Effect], later: Iterable[Effect]) -> list[Effect]:
        """Return a head loop that runs `statements`, and saves the variables that `later` use."""
        if not statements:
            return []
        head = self._head.replace()
        replacements: dict[Node, Value] = {self._head: head}
        defined = [variable for statement in statements for variable in statement.defines]
        loads: list[Effect] = []
        for node in walk_nodes(statements, stop=lambda node: bool(self._get_scratch(node))):
            if scratch := self._get_scratch(node):
                replacements[node] = variable = Var(scratch.element, name=scratch.name)
                loads.append(Bind(variable, ScratchLoad(scratch, self._get_scratch_index())))
        live_variables = frozenset().union(*(statement.free for statement in later))
        saves = [self._build_store(x, x) for x in defined if x in live_variables]
        effects = substitute_nodes([*loads, *statements, *saves], replacements)
        copy = self._head_loop.replace(index=head, effects=effects)
        self._head_loop_copies.append(copy)
        return [copy]

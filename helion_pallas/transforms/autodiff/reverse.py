"""The reverse sweep over a kernel: from the cotangents of its stores to `Accumulate` effects.

The result has the loops of the forward. Those whose iterations are independent keep their order and
their index, so that `launches` can interchange them.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from helion_pallas.errors import CompileError
from helion_pallas.ir.build import apply
from helion_pallas.ir.direct import Bind, Gather, Scatter
from helion_pallas.ir.graph import find_nodes, walk_nodes
from helion_pallas.ir.nodes import (
    Buffer,
    Cast,
    Effect,
    Elementwise,
    Load,
    Loop,
    LoopResult,
    Node,
    Permute,
    Store,
    Type,
    Value,
    Var,
    use_location,
)
from helion_pallas.ir.ops import DType
from helion_pallas.transforms.autodiff.activity import find_active_nodes
from helion_pallas.transforms.autodiff.analysis import KernelAnalysis
from helion_pallas.transforms.autodiff.cotangents import (
    Cotangent,
    add_cotangents,
    build_zeros,
    is_uniform_scale,
)
from helion_pallas.transforms.autodiff.reductions import (
    build_tie_sums,
    find_shift_invariant_extrema,
    match_reduction,
)
from helion_pallas.transforms.autodiff.residuals import PrimalResolver
from helion_pallas.transforms.autodiff.rules import RULES, get_differentiable_operands
from helion_pallas.transforms.autodiff.scans import ScanReverser
from helion_pallas.transforms.autodiff.scatter_add import build_histogram, sum_repeated_elements
from helion_pallas.transforms.autodiff.scopes import (
    Nest,
    bind_results,
    find_state_dependences,
    get_header,
)
from helion_pallas.transforms.autodiff.sites import AccessSite, Accumulate, convert_to_gather
from helion_pallas.transforms.autodiff.tiling_checks import check_tiling_independence


class _Block:
    """The backward of the body of the last loop of `nest`, while it is built."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.effects: list[Effect] = []
        self.cotangents: dict[Value, list[Cotangent]] = defaultdict(list)
        self.loop_results: dict[Loop, dict[int, list[Cotangent]]] = defaultdict(dict)

    def pop_cotangent(self, value: Value) -> Cotangent | None:
        terms = self.cotangents.pop(value, None)
        return add_cotangents(terms) if terms else None

    def add_loop_result(self, result: LoopResult, cotangent: Cotangent) -> None:
        self.loop_results[result.loop].setdefault(result.position, []).append(cotangent)


class ReverseSweep:
    """Builds the backward of one kernel.

    Attributes:
        effects: The backward, whose stores to gradients are `Accumulate` effects.
        checkpoint_nests: Loop nests that must run first, each as a launch.
    """

    def __init__(
        self,
        analysis: KernelAnalysis,
        resolver: PrimalResolver,
        cotangent_buffers: Mapping[Buffer, Buffer],
        ordered_buffers: Collection[Buffer],
    ) -> None:
        """Differentiate the kernel of `analysis`.

        `cotangent_buffers` maps written buffers to their cotangents. For those in
        `ordered_buffers`, the backward turns that into the cotangent of the initial contents.
        """
        self._analysis = analysis
        self._cotangent_buffers, self._ordered_buffers = cotangent_buffers, ordered_buffers
        kernel = analysis.kernel
        self._constants = find_shift_invariant_extrema(kernel.effects, cotangent_buffers)
        self._active = find_active_nodes(kernel.effects, analysis.active_inputs, self._constants)
        self._scans = ScanReverser(analysis, resolver)
        root = _Block(())
        self._sweep_nodes(root, kernel.effects, [*kernel.effects])
        self.effects = resolver.resolve_nodes(root.effects)
        self.checkpoint_nests = self._scans.checkpoint_nests

    def _sweep_body(self, block: _Block, should_sink: bool) -> None:
        """Propagate the cotangents in `block` back to the values from outside its loop.

        With `should_sink`, they continue through outside values that are just scaled loads. In the
        body of the top-level loops they continue through all, as no scope encloses those loops.
        """
        loop = block.nest[-1]
        is_top_level = self._analysis.is_innermost_top_level(block.nest)

        def is_outside(node: Node) -> bool:
            if node in loop.effects or is_top_level or not node.free.isdisjoint(loop.binds):
                return False
            return not (should_sink and _is_scaled_load(node))

        def get_operands(node: Node) -> Sequence[Node]:
            if not isinstance(node, Loop):
                return [*node.get_operands()]
            captured = walk_nodes(node.body, lambda x: _is_captured(x, node))
            return [*node.init_args, *(x for x in captured if _is_captured(x, node))]

        nodes = walk_nodes([*loop.effects, *loop.yields], is_outside, get_operands)
        self._sweep_nodes(block, loop.effects, [x for x in nodes if not is_outside(x)])

    def _sweep_nodes(self, block: _Block, effects: Sequence[Effect], nodes: list[Node]) -> None:
        for node in reversed(nodes):
            with use_location(node.location or self._analysis.kernel.location):
                match node:
                    case Loop() if node in effects or node in block.loop_results:
                        self._differentiate_loop(block, node)
                    case Store() | Scatter() if node in effects:
                        self._differentiate_store(block, node)
                    case Bind(variable, value) if node in effects:
                        if cotangent := block.pop_cotangent(variable):
                            self._differentiate_value(block, value, cotangent)
                    case Value() if not isinstance(node, Var):
                        if cotangent := block.pop_cotangent(node):
                            self._differentiate_value(block, node, cotangent)

    def _add_cotangent(self, block: _Block, value: Value, cotangent: Cotangent) -> None:
        if value in self._active:
            block.cotangents[value].append(cotangent)

    def _differentiate_value(self, block: _Block, value: Value, cotangent: Cotangent) -> None:
        if isinstance(value, LoopResult):
            block.add_loop_result(value, cotangent)
        elif isinstance(value, Load | Gather):
            block.effects.append(self._build_accumulation(value, cotangent, block.nest))
        else:
            for index, operand in get_differentiable_operands(value).items():
                if operand in self._active:
                    block.cotangents[operand].append(RULES[type(value)](value, cotangent, index))

    def _build_accumulation(self, load: Load | Gather, cotangent: Cotangent, nest: Nest) -> Effect:
        access, cotangent = sum_repeated_elements(convert_to_gather(load), cotangent)
        axes = self._analysis.ownership.find_duplicated_axes(AccessSite(access, nest))
        if axes and load.buffer not in self._ordered_buffers:
            histogram = build_histogram(access, cotangent, axes, self._analysis.options.is_parallel)
            access, cotangent = histogram or (access, cotangent)
        value = cotangent._replace(scales=()).build_value(access.dims)
        return Accumulate(access, value, cotangent.scales, site=AccessSite(access, nest))

    def _differentiate_store(self, block: _Block, store: Store | Scatter) -> None:
        atomic = store.atomic if isinstance(store, Scatter) else None
        has_active_result = any(variable in block.cotangents for variable in store.defines)
        if has_active_result or (
            store.buffer in self._cotangent_buffers and atomic not in (None, "add")
        ):
            raise CompileError(
                f"This atomic on `{store.buffer.name}` has no derivative, since that would depend "
                "on the order of the iterations.",
                store.location,
                "Reduce in a loop-carried variable, or use `hl.atomic_add` and ignore its result.",
            )
        if (buffer := self._cotangent_buffers.get(store.buffer)) is None:
            return
        access = convert_to_gather(store).replace(buffer=buffer, name=buffer.name)
        value: Value = access
        if store.buffer in self._ordered_buffers:
            value = Var(access.type, name=buffer.name)
            block.effects.append(Bind(value, access))
            if atomic is None:  # The value that the store overwrote has no cotangent.
                block.effects.append(
                    Scatter(buffer, access.index, access.mask, build_zeros(access.dims))
                )
        elif isinstance(store, Store) and not any(map(_may_be_clamped, store.index)):
            value = Load(buffer, store.index, name=buffer.name)
        self._add_cotangent(block, store.value, Cotangent(value, (*filter(None, [access.mask]),)))

    def _differentiate_loop(self, block: _Block, loop: Loop) -> None:
        terms = block.loop_results.pop(loop, {})
        results = {position: add_cotangents(x) for position, x in terms.items()}
        reduction = match_reduction(loop)
        if reduction in ("max", "min"):
            tie_sum, tie_count = build_tie_sums(loop, reduction)
            self._active = find_active_nodes([tie_sum], self._active, self._constants)
            share = apply("divide", results[0].value, apply("maximum", tie_count, 1))
            block.add_loop_result(tie_sum, results[0].replace_value(share))  # type: ignore[arg-type]
            is_new = set(walk_nodes([loop])).__contains__
            new_nodes = walk_nodes([tie_sum.loop.init_args[0]], is_new)  # type: ignore[attr-defined]
            self._sweep_nodes(block, (), [*(x for x in new_nodes if not is_new(x)), tie_sum.loop])  # type: ignore[attr-defined]
            return
        body = _Block((*block.nest, loop))
        is_independent = reduction == "sum" or not loop.iter_args
        if is_independent and self._analysis.has_independent_iterations(
            body.nest, self._ordered_buffers
        ):
            check_tiling_independence(loop, self._active)
            for position, cotangent in results.items():
                self._add_cotangent(body, loop.yields[position], cotangent)
                self._add_cotangent(block, loop.init_args[position], cotangent)
            self._sweep_body(body, should_sink=True)
            for variable in loop.iter_args:
                body.cotangents.pop(variable, None)
            self._emit_independent_loop(block, body)
        else:
            self._emit_sequential_loop(block, body, results)

    def _emit_independent_loop(self, block: _Block, body: _Block) -> None:
        """Append the backward of a loop to `block`, as one loop of effects and one of sums."""
        header = get_header(body.nest[-1])
        sums, cotangents = _add_accumulators(header, body)
        defined = {variable for effect in body.effects for variable in effect.defines}
        if any(not value.free.isdisjoint(defined) for value in sums.yields):
            sums = sums.replace(effects=tuple(body.effects))
        elif body.effects:
            block.effects.append(header.replace(effects=tuple(body.effects)))
        results = bind_results(sums, block.effects)
        for (value, cotangent), total in zip(cotangents.items(), results, strict=True):
            block.cotangents[value].append(cotangent.replace_value(total))

    def _emit_sequential_loop(
        self, block: _Block, body: _Block, results: Mapping[int, Cotangent]
    ) -> None:
        """Append to `block` the backward of a loop, whose state has the cotangents `results`."""
        loop = body.nest[-1]
        used = {loop.iter_args[i] for i in results}.union(*(x.free for x in loop.effects))
        positions = [
            i for i in find_state_dependences(loop, used) if loop.iter_args[i] in self._active
        ]
        states = [loop.iter_args[position] for position in positions]
        carried = [Var(Type(DType.FLOAT32, x.shape), name=f"grad_{x.name}") for x in states]
        for position, variable in zip(positions, carried, strict=True):
            self._add_cotangent(body, loop.yields[position], Cotangent(variable))
        self._sweep_body(body, should_sink=False)

        def build_value(cotangent: Cotangent | None, state: Var) -> Value:
            return cotangent.build_value(state.shape) if cotangent else build_zeros(state.shape)

        backward = loop.replace(
            iter_args=tuple(carried),
            init_args=tuple(map(build_value, map(results.get, positions), states, strict=True)),
            yields=tuple(build_value(body.pop_cotangent(state), state) for state in states),
            effects=tuple(body.effects),
            condition=loop.condition if not loop.binds & _get_free(loop.condition) else None,
        )
        backward, cotangents = _add_accumulators(backward, body)
        if not (backward.effects or backward.iter_args):
            return
        values = bind_results(self._scans.reverse_loop(loop, block.nest, backward), block.effects)
        for position, value in zip(positions, values, strict=False):
            self._add_cotangent(block, loop.init_args[position], Cotangent(value))
        for (value, cotangent), total in zip(
            cotangents.items(), values[len(states) :], strict=True
        ):
            block.cotangents[value].append(cotangent.replace_value(total))


def _get_free(value: Value | None) -> frozenset[Node]:
    return value.free if value else frozenset()


def _is_captured(node: Node, loop: Loop) -> bool:
    """Return whether `node`, which the body of `loop` uses, is a value from outside `loop`."""
    return isinstance(node, Value) and node.free <= loop.free


def _is_scaled_load(node: Node) -> bool:
    match node:
        case Cast(source) | Permute(source):
            return _is_scaled_load(source)
        case Elementwise("multiply", (source, scale) | (scale, source)) if not scale.shape:
            return is_uniform_scale(scale) and _is_scaled_load(source)
    return isinstance(node, Load | Gather)


def _may_be_clamped(index: Value) -> bool:
    """Return whether `index` is a loaded scalar, which a load clamps and a store does not."""
    return not index.shape and bool(find_nodes(Load, [index]))


def _add_accumulators(loop: Loop, body: _Block) -> tuple[Loop, dict[Value, Cotangent]]:
    """Return `loop` with a sum for the cotangent of each outside value, and those cotangents.

    The masks and scales of each returned cotangent are still to be applied to its sum.
    """
    forward_loop = body.nest[-1]
    inner_variables = loop.binds | forward_loop.binds
    inner_variables |= {variable for effect in body.effects for variable in effect.defines}
    cotangents = {}
    for value in [*body.cotangents]:
        cotangent = body.pop_cotangent(value)
        assert cotangent is not None
        cotangent = cotangents[value] = cotangent.apply_masks(lambda x: x.free & inner_variables)
        total = Var(Type(DType.FLOAT32, value.shape), name=f"grad_{value.name or 'value'}")
        loop = loop.replace(
            iter_args=(*loop.iter_args, total),
            init_args=(*loop.init_args, build_zeros(value.shape)),
            yields=(*loop.yields, apply("add", total, cotangent.value)),
        )
    return loop, cotangents

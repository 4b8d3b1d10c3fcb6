"""Lower every int64 value to two int32 words, for targets that have no 64-bit integers.

An int64 argument or result of shape `s` becomes int32 of shape `(*s, 2)`, low word first.
"""

from collections.abc import Sequence
from typing import Any

from helion_pallas.analysis.integer_ranges import ProgramGraph
from helion_pallas.errors import CompileError
from helion_pallas.ir import build
from helion_pallas.ir.direct import (
    Bind,
    DynamicSlice,
    Gather,
    Print,
    Scatter,
    expand_to_rank,
    find_all_accesses,
)
from helion_pallas.ir.graph import replace_effects
from helion_pallas.ir.host import (
    Argument,
    Concat,
    CumSum,
    Launch,
    Program,
    Slice,
    reshape_array,
)
from helion_pallas.ir.nodes import (
    Bitcast,
    Broadcast,
    Cast,
    Const,
    Declared,
    Effect,
    Elementwise,
    Loop,
    LoopResult,
    Node,
    Permute,
    Reduce,
    Store,
    Tile,
    Type,
    Value,
    Var,
    use_location,
)
from helion_pallas.ir.ops import DType
from helion_pallas.transforms import word_arithmetic
from helion_pallas.transforms.narrow_int64 import is_int64
from helion_pallas.transforms.word_arithmetic import Word, WordPair

_MAX_TILE_ROWS = 2**20


def split_int64(program: Program) -> Program:
    """Return an equivalent program that has no int64 value."""
    nodes = ProgramGraph(program.results).nodes
    if not any(map(is_int64, nodes)):
        return program
    splitter = _Splitter(program.arguments)
    for node in nodes:
        with use_location(node.location or program.location):
            splitter.convert_node(node)
    return program._replace(
        arguments=tuple(splitter.arguments.values()),
        results=tuple(map(splitter.stack_words, program.results)),
    )


def check_concurrent_atomics(program: Program) -> None:
    """Reject an int64 atomic that concurrent programs cannot apply one word at a time."""
    for node in ProgramGraph(program.results).nodes:
        if not (isinstance(node, Scatter) and node.atomic and is_int64(node.value)):
            continue
        if node.old_value or node.atomic not in ("add", "and", "or", "xor"):
            raise CompileError(
                "For JAX arrays on a GPU, an int64 atomic must be an `add`, `and`, `or` or `xor` "
                "whose result is unused.",
                node.location,
                "Use int32, torch tensors, or target='xla'.",
            )


def _unstack_words(stacked: Value) -> WordPair:
    *shape, _ = stacked.type.static_shape
    words = (Slice(stacked, len(shape), range(i, i + 1)) for i in range(2))
    return WordPair(*(Word(reshape_array(word, tuple(shape))) for word in words))


class _Splitter:
    """Converts the nodes of a `ProgramGraph`, which must be given in its order."""

    def __init__(self, arguments: Sequence[Argument]) -> None:
        self.arguments = {
            x: x.replace(declared=Type(DType.INT32, (*x.shape, 2))) if is_int64(x) else x
            for x in arguments
        }
        self._pairs: dict[Node, WordPair] = {}
        self._converted: dict[Node, Any] = {}
        self._effects: dict[Node, Sequence[Effect]] = {}

    def convert_node(self, node: Node) -> None:
        if isinstance(node, Value) and is_int64(node):
            self._pairs[node] = self._split_value(node)
        elif isinstance(node, Store | Scatter | Bind):
            self._effects[node] = self._split_effect(node)
        else:
            self._converted[node] = self._convert_user(node)

    def stack_words(self, value: Value) -> Value:
        if not is_int64(value):
            return self._converted[value]
        shape = value.type.static_shape
        return Concat(
            tuple(reshape_array(x, (*shape, 1)) for x in self._get_words([value])), len(shape)
        )

    def _get_word(self, node: Node, word_index: int) -> Any:
        """Return one word of `node` in its full shape, or its replacement if it is not int64."""
        if not (isinstance(node, Value) and is_int64(node)):
            return self._converted[node]
        return build.broadcast_to(self._pairs[node][word_index].value, node.shape)

    def _get_words(self, values: Sequence[Value]) -> tuple[Any, ...]:
        """Return the replacements for `values`, with a low and a high word for each int64 one."""
        words = []
        for value in values:
            words.append(self._get_word(value, 0))
            if is_int64(value):
                words.append(self._get_word(value, 1))
        return tuple(words)

    def _get_effects(self, effects: Sequence[Effect]) -> tuple[Effect, ...]:
        converted: list[Effect] = []
        for effect in effects:
            if effect in self._effects:
                converted += self._effects[effect]
            else:
                converted.append(self._converted[effect])
        return tuple(converted)

    def _rebuild_for_word[N: Node](self, node: N, word_index: int) -> N:
        return node.map_operands(lambda operand: self._get_word(operand, word_index))

    def _convert_user(self, node: Node) -> Node:
        """Return the replacement for a node that is not an int64 value, but may use some."""
        match node:
            case Print(_, Value() as value) if is_int64(value):
                low, high = self._get_words([value])
                return node.replace(value=low, high_word=high)
            case Cast(value, to) if is_int64(value):
                pair = self._pairs[value]
                if to.is_float:
                    source = word_arithmetic.convert_to_float(pair)
                else:
                    source = (pair.low | pair.high if to is DType.BOOL else pair.low).value
                return build.broadcast_to(build.cast_value(source, to), node.shape)
            case Elementwise(op, args) if is_int64(args[0]):
                comparison = word_arithmetic.compute_elementwise(
                    op, *(self._pairs[x] for x in args)
                )
                assert isinstance(comparison, Value)
                return build.broadcast_to(comparison, node.shape)
            case LoopResult():
                return self._build_loop_result(node, 0)
            case Loop():
                return node.replace(
                    begin=self._converted[node.begin],
                    end=self._converted[node.end],
                    iter_args=self._get_words(node.iter_args),
                    init_args=self._get_words(node.init_args),
                    yields=self._get_words(node.yields),
                    effects=self._get_effects(node.effects),
                    condition=node.condition and self._converted[node.condition],
                )
            case Launch(kernel, buffers, inputs):
                kernel = replace_effects(kernel, self._get_effects(kernel.effects))
                used = {access.buffer for access in find_all_accesses(kernel.effects)}
                pairs = zip(self._get_words(buffers), self._get_words(inputs), strict=True)
                operands = {buffer: value for buffer, value in pairs if buffer in used}
                return node.replace(
                    kernel=kernel, buffers=tuple(operands), inputs=tuple(operands.values())
                )
        return node.map_operands(self._converted.__getitem__)

    def _build_loop_result(self, result: LoopResult, word_index: int) -> Value:
        position = len(self._get_words(result.loop.iter_args[: result.position])) + word_index
        return result.replace(loop=self._converted[result.loop], position=position)

    def _split_value(self, value: Value) -> WordPair:
        match value:
            case Const(number):
                return WordPair.from_constant(int(number))
            case Argument():
                return _unstack_words(self.arguments[value])
            case Declared():
                declared = Type(DType.INT32, value.shape)
                names = f"{value.name}_low", f"{value.name}_high"
                return WordPair(*(Word(value.replace(declared=declared, name=x)) for x in names))
            case Bitcast(source):
                words = Bitcast(self._converted[source], DType.INT32)
                return _unstack_words(reshape_array(words, (*value.type.static_shape, 2)))
            case Cast(source) if source.dtype.is_float:
                floats = build.cast_value(self._converted[source], DType.FLOAT32)
                return word_arithmetic.convert_from_float(floats)
            case Cast(source):
                return WordPair.from_word(Word(self._converted[source]))
            case Elementwise("where", (condition, true_value, false_value)):
                pairs = self._pairs[true_value], self._pairs[false_value]
                return word_arithmetic.select_pair(self._converted[condition], *pairs)
            case Elementwise(op, args):
                pair = word_arithmetic.compute_elementwise(op, *(self._pairs[x] for x in args))
                assert isinstance(pair, WordPair)
                return pair
            case Reduce() | CumSum():
                return self._split_reduction(value)
            case LoopResult():
                return WordPair(*(Word(self._build_loop_result(value, i)) for i in range(2)))
            case Permute(source) | Broadcast(source) if self._pairs[source].constant is not None:
                return self._pairs[source]
        return WordPair(*(Word(self._rebuild_for_word(value, i)) for i in range(2)))

    def _split_reduction(self, node: Reduce | CumSum) -> WordPair:
        shape, pair = node.value.shape, self._pairs[node.value]

        def reduce_words(word: Word) -> Word:
            return Word(node.replace(value=build.broadcast_to(word.value, shape)))

        def expand_word(word: Word) -> Word:
            axes = (*range(node.axis), None, *range(node.axis, len(shape) - 1))
            return Word(Permute(word.value, axes) if node.shape else word.value)

        if isinstance(node, Reduce) and node.op != "sum":
            return word_arithmetic.reduce_extreme(pair, node.op, reduce_words, expand_word)
        dim = shape[node.axis]
        max_count = (dim.fixed_size or _MAX_TILE_ROWS) if isinstance(dim, Tile) else dim
        return word_arithmetic.sum_pairs(pair, reduce_words, max_count)

    def _split_effect(self, effect: Store | Scatter | Bind) -> Sequence[Effect]:
        if not is_int64(effect.value):
            return [self._rebuild_for_word(effect, 0)]
        if isinstance(effect, Scatter) and effect.atomic in ("max", "min", "cas"):
            return self._serialize_atomic(effect)
        low, high = (self._rebuild_for_word(effect, i) for i in range(2))
        if not (isinstance(low, Scatter) and low.atomic == "add"):
            return [low, high]
        # Each addition to the low word detects its own overflow, even if several update one
        # element.
        old_low = low.old_value or Var(low.value.type, name="old_low")
        total = word_arithmetic.add_pairs(
            WordPair(Word(old_low), Word(0)), self._pairs[effect.value]
        )
        increment = build.broadcast_to(total.high.value, low.dims)
        return [low.replace(old_value=old_low), high.replace(value=increment)]

    def _serialize_atomic(self, scatter: Scatter) -> Sequence[Effect]:
        """Return loops that apply an atomic one element at a time, as a load and a store.

        This is for the atomics whose words depend on each other. It needs a target that runs one
        iteration at a time, so that no other access can occur between the load and the store.
        """
        low, high = (self._rebuild_for_word(scatter, i) for i in range(2))
        indices = [build.create_index_variable("element") for _ in scatter.dims]

        def extract_element(value: Value) -> Value:
            for axis, dim in enumerate(value.shape):
                value = value if dim == 1 else DynamicSlice(value, axis, indices[axis], 1)
            return value

        unit_dims = (1,) * len(scatter.dims)
        index = tuple(map(extract_element, low.index))
        mask = low.mask and extract_element(low.mask)
        old_words = [Var(Type(DType.INT32, unit_dims), name="old") for _ in range(2)]
        old = WordPair(*map(Word, old_words))
        new: Any = WordPair(*(Word(extract_element(x.value)) for x in (low, high)))
        if low.expected and high.expected:
            expected = WordPair(*(Word(extract_element(x)) for x in (low.expected, high.expected)))
            new = word_arithmetic.select_pair(word_arithmetic.is_equal(old, expected), new, old)
        else:
            op = "maximum" if scatter.atomic == "max" else "minimum"
            new = word_arithmetic.compute_elementwise(op, old, new)
        buffers = low.buffer, high.buffer
        effects: list[Effect] = []
        for old_word, buffer in zip(old_words, buffers, strict=True):
            effects.append(Bind(old_word, Gather(buffer, index, mask, unit_dims)))
        for new_word, buffer in zip(new, buffers, strict=True):
            effects.append(Scatter(buffer, index, mask, new_word.value))

        # If the old values are used, each loop carries them, and each iteration inserts its slice.
        results = [x.old_value for x in (low, high) if x.old_value]
        values: list[Value] = [*old_words[: len(results)]]
        for axis, dim in reversed([*enumerate(scatter.dims)]):
            carried_type = Type(DType.INT32, (*unit_dims[:axis], *scatter.dims[axis:]))
            iter_args = [Var(carried_type, name="old") for _ in results]
            positions = expand_to_rank(build.build_local_positions(dim), axis, len(scatter.dims))
            is_current = build.apply("equal", positions, indices[axis])
            zero = build.make_const(0, DType.INT32)
            loop = Loop(
                indices[axis],
                zero,
                build.cast_value(build.get_extent(dim), DType.INT32),
                tuple(iter_args),
                tuple(Broadcast(zero, carried_type.shape) for _ in iter_args),
                tuple(
                    build.apply("where", is_current, *x)
                    for x in zip(values, iter_args, strict=True)
                ),
                tuple(effects),
            )
            variables = [Var(carried_type, name="old") for _ in results]
            effects = [loop, *(Bind(x, LoopResult(loop, i)) for i, x in enumerate(variables))]
            values = [*variables]
        return [*effects, *map(Bind, results, values, strict=True)]

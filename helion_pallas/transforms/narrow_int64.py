"""Compute int64 values in 32 bits wherever that gives the same result.

Each int64 value gets the four replacements in `Forms`, and each use takes the cheapest one that is
exact for it. An unused form is unreachable from the program's results, so it emits no code.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from helion_pallas.analysis.integer_ranges import (
    DATA_MOVEMENT,
    INT32_RANGE,
    POSITION_RANGE,
    Interval,
    ProgramGraph,
    compute_ranges,
)
from helion_pallas.ir import build
from helion_pallas.ir.direct import Bind, Gather, Print, Scatter, find_all_accesses
from helion_pallas.ir.graph import replace_effects, rewrite, substitute_nodes, walk_nodes
from helion_pallas.ir.host import Argument, Concat, CumSum, Launch, Program, Uninitialized
from helion_pallas.ir.nodes import (
    Buffer,
    Cast,
    Const,
    Declared,
    Elementwise,
    IndexCast,
    Load,
    Loop,
    Node,
    Reduce,
    Store,
    Type,
    Value,
    use_location,
)
from helion_pallas.ir.ops import DType

# The low word of the result depends only on the low words of the operands.
_MODULAR_OPS = (
    "add",
    "subtract",
    "multiply",
    "negative",
    "invert",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "left_shift",
)
_INT32_SHIFTS = Interval(0, 31)
# The largest float32 value that fits int32.
_MAX_INT32_AS_FLOAT = float(2**31 - 2**7)

type FormName = Literal["exact", "truncated", "saturated", "cheapest"]


class Forms(NamedTuple):
    """The replacements for one int64 value. All but `exact` are int32, and are exact if it fits."""

    exact: Value
    truncated: Value
    """The low word."""
    saturated: Value
    """The value clamped to the range of int32."""
    cheapest: Value
    """The cheaper of `truncated` and `saturated`, for a use whose valid values all fit int32."""


def narrow_int64(program: Program) -> Program:
    """Return `program` with int64 left only where 32 bits may not suffice.

    The caller must saturate an int64 argument that becomes int32, unless `truncated_arguments`
    names it. An int64 result becomes int32 if it always fits.
    """
    graph = ProgramGraph(program.results)
    if not any(is_int64(node) for node in (*program.arguments, *graph.nodes)):
        return program
    narrower = _Narrower(graph)
    for node in graph.nodes:
        with use_location(node.location or program.location):
            narrower.convert_node(node)
    results = tuple(map(narrower.get_stored_form, program.results))

    return _narrow_arguments(program._replace(results=results), narrower.forms)


def _narrow_arguments(program: Program, forms: Mapping[Node, Forms]) -> Program:
    """Make each int64 argument int32 if one int32 form serves all of its uses."""
    candidates = [x for x in program.arguments if is_int64(x)]
    int32_forms = {form for x in candidates if x in forms for form in forms[x][1:]}
    used = set(walk_nodes(program.results, stop=int32_forms.__contains__))
    replacements: dict[Node, Argument] = {}
    truncated_names = set()
    for argument in candidates:
        exact, truncated, saturated, cheapest = forms.get(argument) or _derive_forms(argument)
        if exact in used or (truncated in used and saturated in used):
            continue
        replacements |= dict.fromkeys(
            (exact, truncated, saturated, cheapest), _retype_as_int32(argument)
        )
        if truncated in used:
            truncated_names.add(argument.name)
    return program._replace(
        arguments=tuple(replacements.get(x, x) for x in program.arguments),
        results=substitute_nodes(program.results, replacements),
        truncated_arguments=frozenset(truncated_names),
    )


def is_int64(node: Node) -> bool:
    return isinstance(node, Value) and node.dtype is DType.INT64


def _retype_as_int32[D: Declared](value: D) -> D:
    return value.replace(declared=Type(DType.INT32, value.shape))


def _saturate_value(value: Value) -> Value:
    lower, upper = (build.make_const(limit, DType.INT64) for limit in INT32_RANGE)
    return Cast(
        Elementwise("minimum", (Elementwise("maximum", (value, lower)), upper)), DType.INT32
    )


def _derive_forms(exact: Value) -> Forms:
    saturated = _saturate_value(exact)
    return Forms(exact, Cast(exact, DType.INT32), saturated, saturated)


def _widen_value(narrow: Value) -> Forms:
    if isinstance(narrow, Const):
        return Forms(build.make_const(narrow.value, DType.INT64), narrow, narrow, narrow)
    return Forms(Cast(narrow, DType.INT64), narrow, narrow, narrow)


class _Narrower:
    """Converts the nodes of a `ProgramGraph`, which must be given in its order.

    Attributes:
        forms: The replacements for each int64 value. Those of a buffer are buffers.
    """

    def __init__(self, graph: ProgramGraph) -> None:
        self._graph = graph
        self._ranges = compute_ranges(graph)
        self._converted: dict[Node, Node] = {}
        self.forms: dict[Node, Forms] = {}

    def convert_node(self, node: Node) -> None:
        if isinstance(node, Value) and is_int64(node):
            self.forms[node] = self._build_forms(node)
        else:
            self._converted[node] = self._convert_user(node)

    def get_stored_form(self, value: Value) -> Value:
        """Return the form in which a variable, a buffer or a result holds `value`."""
        return self._get_form(value, "cheapest" if self._fits_int32(value) else "exact")

    def _fits_int32(self, value: Node) -> bool:
        return value in self._ranges and INT32_RANGE.contains_interval(self._ranges[value])

    def _get_form[N: Node](self, node: N, form: FormName) -> N:
        if node in self.forms:
            return getattr(self.forms[node], form)
        return self._converted[node]  # type: ignore[return-value]

    def _rebuild_node[N: Node](self, node: N, form: FormName) -> N:
        return node.map_operands(lambda operand: self._get_form(operand, form))

    def _convert_user(self, node: Node) -> Node:
        """Return the replacement for a node that is not an int64 value, but may use some."""
        match node:
            case IndexCast(value):
                return self.forms[value].cheapest
            case Cast(value, to) if is_int64(value):
                if to.is_float or to is DType.BOOL:
                    source = self.get_stored_form(value)
                else:
                    source = self.forms[value].truncated
                return source if source.dtype is to else node.replace(value=source)
            case Elementwise(_, args) if is_int64(args[0]):  # A comparison.
                if all(map(self._fits_int32, args)) or any(
                    POSITION_RANGE.contains_interval(self._ranges[x]) for x in args
                ):
                    return self._rebuild_node(node, "saturated")
            case Store(buffer) | Scatter(buffer) if self._fits_int32(buffer):
                return self._rebuild_node(node, "cheapest")
            case Bind(variable) if self._fits_int32(variable):
                return self._rebuild_node(node, "cheapest")
            case Print(_, Value() as value) if is_int64(value):
                return node.replace(value=self.get_stored_form(value))
            case Loop():
                return self._convert_loop(node)
            case Launch():
                return self._convert_launch(node)
        return self._rebuild_node(node, "exact")

    def _convert_loop(self, loop: Loop) -> Loop:
        forms: list[FormName] = [
            "cheapest" if self._fits_int32(x) else "exact" for x in loop.iter_args
        ]
        state = {
            field: tuple(map(self._get_form, getattr(loop, field), forms, strict=True))
            for field in ("iter_args", "init_args", "yields")
        }
        return loop.replace(
            **state,
            begin=self._converted[loop.begin],
            end=self._converted[loop.end],
            effects=tuple(self._converted[effect] for effect in loop.effects),
            condition=loop.condition and self._converted[loop.condition],
        )

    def _convert_launch(self, launch: Launch) -> Launch:
        effects = tuple(self._get_form(effect, "exact") for effect in launch.kernel.effects)
        used = {access.buffer for access in find_all_accesses(effects)}
        shared: dict[Value, tuple[Value, FormName]] = {}
        for buffer in launch.buffers:
            if buffer in self.forms:
                shared |= _share_buffers(self.forms[buffer], used)

        def redirect_load(node: Node) -> Node:
            if not (isinstance(node, Load | Gather) and node.buffer in shared):
                return node
            buffer, form = shared[node.buffer]
            load = node.replace(buffer=buffer)
            return getattr(_derive_forms(load), form) if is_int64(load) else load

        effects = rewrite(effects, redirect_load)
        used = {access.buffer for access in find_all_accesses(effects)}
        operands: dict[Value, Value] = {}
        for buffer, array in zip(launch.buffers, launch.inputs, strict=True):
            if buffer not in self.forms:
                operands[buffer] = self._get_form(array, "exact")
            elif self._fits_int32(buffer):
                operands[self.forms[buffer].cheapest] = self.forms[array].cheapest
            elif buffer in self._graph.stores:
                operands[buffer] = self.forms[array].exact
            else:
                pairs = zip(self.forms[buffer], self.forms[array], strict=True)
                operands |= {form: value for form, value in pairs if form in used}
        return launch.replace(
            kernel=replace_effects(launch.kernel, effects),
            buffers=tuple(operands),
            inputs=tuple(operands.values()),
        )

    def _build_forms(self, value: Value) -> Forms:
        fits = self._fits_int32(value)
        match value:
            case Const(number):
                clamped = min(max(number, INT32_RANGE.lower), INT32_RANGE.upper)
                truncated, saturated = (build.make_const(x, DType.INT32) for x in (number, clamped))
                return Forms(value, truncated, saturated, saturated)
            case Buffer() if fits:
                return Forms(*[_retype_as_int32(value)] * 4)
            case Buffer() if value in self._graph.stores:
                return Forms(*[value] * 4)
            case Buffer():
                return Forms(value, *(_retype_as_int32(value) for _ in range(3)))
            case Uninitialized():
                narrow = _retype_as_int32(value)
                return Forms(value, narrow, narrow, narrow)
            case Argument():  # A separate node, so that its uses can be distinguished.
                return _derive_forms(value)._replace(cheapest=_saturate_value(value))
            case Declared():
                return _widen_value(_retype_as_int32(value)) if fits else _derive_forms(value)
            case Cast(source) if not source.dtype.is_float:
                return _widen_value(build.cast_value(self._get_form(source, "exact"), DType.INT32))
        exact = self._rebuild_node(value, "exact")
        if not is_int64(exact):  # It reads a buffer or a variable that is now int32.
            return _widen_value(exact)
        forms = _derive_forms(exact)._replace(**self._build_direct_forms(value))
        return _widen_value(forms.cheapest) if fits else forms

    def _build_direct_forms(self, value: Value) -> dict[str, Value]:
        """Return the int32 forms of `value` that can be computed without its exact form."""
        all_forms: list[FormName] = ["truncated", "saturated", "cheapest"]
        match value:
            case Cast(source):
                return dict.fromkeys(
                    all_forms[1:], _saturate_float(self._get_form(source, "exact"))
                )
            case Load(buffer) | Gather(buffer) if buffer in self._graph.stores:
                return {}
            case Elementwise("left_shift" | "right_shift", (_, count)) if (
                not _INT32_SHIFTS.contains_interval(self._ranges[count])
            ):
                return {}
            case Elementwise(op) if op in _MODULAR_OPS:
                return dict.fromkeys(
                    ("truncated", "cheapest"), self._rebuild_node(value, "truncated")
                )
            case Reduce("sum") | CumSum():
                return dict.fromkeys(
                    ("truncated", "cheapest"), self._rebuild_node(value, "truncated")
                )
            case Elementwise("minimum" | "maximum" | "sign") | Reduce():
                return dict.fromkeys(all_forms[1:], self._rebuild_node(value, "saturated"))
            case Elementwise("where") | Load() | Gather() | Concat():
                return {form: self._rebuild_node(value, form) for form in all_forms}
            case Elementwise(_, args) if all(map(self._fits_int32, (value, *args))):
                return dict.fromkeys(all_forms, self._rebuild_node(value, "cheapest"))
            case _ if isinstance(value, DATA_MOVEMENT):
                return {form: self._rebuild_node(value, form) for form in all_forms}
        return {}


def _share_buffers(forms: Forms, used: set[Buffer]) -> Mapping[Value, tuple[Value, FormName]]:
    """Map each form of a buffer that a `used` form can replace to that form and its conversion."""
    shared: dict[Value, tuple[Value, FormName]] = {}
    if forms.exact is forms.cheapest:
        return shared
    if forms.exact in used:
        shared[forms.truncated] = forms.exact, "truncated"
        shared[forms.saturated] = forms.exact, "saturated"
    elif forms.saturated in used or forms.truncated in used:
        source = forms.saturated if forms.saturated in used else forms.truncated
        shared[forms.cheapest] = source, "cheapest"
    return shared


def _saturate_float(value: Value) -> Value:
    clamped = build.apply("maximum", value, float(INT32_RANGE.lower))
    converted = build.cast_value(build.apply("minimum", clamped, _MAX_INT32_AS_FLOAT), DType.INT32)
    is_above = build.apply("greater", value, _MAX_INT32_AS_FLOAT)
    return build.apply("where", is_above, INT32_RANGE.upper, converted)

"""Emit IR values as lines of Python. A target subclasses `Block` to lower them to its library."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from helion_pallas.errors import Location
from helion_pallas.ir.graph import order_block_nodes, walk_nodes
from helion_pallas.ir.names import Names
from helion_pallas.ir.nodes import (
    Bitcast,
    BoundaryMask,
    Cast,
    Const,
    Dot,
    Elementwise,
    IRError,
    Load,
    Loop,
    LoopResult,
    Node,
    Permute,
    Value,
)
from helion_pallas.ir.ops import DType

LINE_WIDTH = 100
_MAX_EXPRESSION_LENGTH = 76
_MAX_INLINED_LENGTH = 20
PREFIX, ATOM = 7, 8

# The Python operator of each operation, with its precedence.
INFIX = {
    "equal": ("==", 0),
    "not_equal": ("!=", 0),
    "less": ("<", 0),
    "less_equal": ("<=", 0),
    "greater": (">", 0),
    "greater_equal": (">=", 0),
    "bitwise_or": ("|", 1),
    "bitwise_xor": ("^", 2),
    "bitwise_and": ("&", 3),
    "left_shift": ("<<", 4),
    "right_shift": (">>", 4),
    "add": ("+", 5),
    "subtract": ("-", 5),
    "multiply": ("*", 6),
    "divide": ("/", 6),
    "floor_divide": ("//", 6),
    "remainder": ("%", 6),
}


@dataclass(frozen=True)
class Code:
    """A Python expression as a `template`, with `{}` for each of its `operands`."""

    template: str
    operands: Sequence[Node] = ()
    precedence: int = ATOM
    needs: Sequence[int] = ()
    """The least precedence at which each leading operand can go without parentheses."""


def build_method_call(receiver: Node, suffix: str) -> Code:
    return Code("{}" + suffix, [receiver], needs=[ATOM])


class Block:
    """Emits the statements of one generated function."""

    def __init__(self, names: Names, value_names: dict[Node, str]) -> None:
        self.lines: list[str] = []
        self.names = names
        self._texts = {node: (text, ATOM) for node, text in value_names.items()}
        self._last_commented_location: Location | None = None

    def create_nested_block(self, value_names: dict[Node, str]) -> Self:
        block = copy(self)
        Block.__init__(block, self.names, value_names)
        block._texts = self._texts | block._texts
        return block

    def emit_values(self, roots: Sequence[Node]) -> list[str]:
        """Emit the lines that `roots` need, and return an expression for each."""
        reachable = list(walk_nodes(roots, self._texts.__contains__, self._get_dependences))
        uses, bound = Counter(roots), self._get_bound_variables()
        for node in reachable:
            for operand in () if node in self._texts else self._get_dependences(node):
                # An expression that a loop's body uses is computed once, before the loop.
                uses[operand] += 1 if node.free <= bound else 2
        needed = order_block_nodes(roots, self._texts, bound, self._get_dependences)
        # Order the statements by source line, as far as their dependencies allow.
        by_line = sorted((n for n in needed if n.location), key=lambda n: n.location)  # type: ignore[arg-type,return-value]
        for node in order_block_nodes(
            [*by_line, *roots], self._texts, bound, self._get_dependences
        ):
            self.emit_node(node, reused=uses[node] > 1)
        return [self.get_text(root) for root in roots]

    def emit_node(self, node: Node, reused: bool) -> None:
        if isinstance(node, Loop):
            self._emit_loop(node)
            return
        if isinstance(node, LoopResult):
            self.bind_node(node, self.get_text(node.loop.iter_args[node.position]))
            return
        code = self.lower_node(node)
        for operand in sorted(code.operands, key=lambda x: -len(self.get_text(x))):
            if (
                len(self.format_code(code)) > _MAX_EXPRESSION_LENGTH
                and len(self.get_text(operand)) > _MAX_INLINED_LENGTH
            ):
                self.assign_variable(
                    operand, self.get_text(operand), operand.location or node.location
                )
        text = self.format_code(code)
        is_short_scalar = (
            isinstance(node, Value) and not node.shape and len(text) <= _MAX_INLINED_LENGTH
        )
        if isinstance(node, Const) or not (node.name or (reused and not is_short_scalar)):
            self._texts[node] = (text, code.precedence)
        else:
            self.assign_variable(node, text, node.location)

    def bind_node(self, node: Node, name: str) -> None:
        self._texts[node] = (name, ATOM)

    def assign_variable(self, node: Node, text: str, location: Location | None) -> None:
        self.bind_node(node, self.names.create_name(node.name or _suggest_name(node)))
        self.add_statement(f"{self.get_text(node)} = {text}", location)

    def add_statement(self, text: str, location: Location | None) -> None:
        if location and location != self._last_commented_location:
            self.lines.append(format_source_comment(location))
            self._last_commented_location = location
        self.lines.extend(text.split("\n"))

    def format_code(self, code: Code) -> str:
        texts = []
        for position, operand in enumerate(code.operands):
            text, precedence = self._texts[operand]
            is_loose = position < len(code.needs) and precedence < code.needs[position]
            texts.append(f"({text})" if is_loose else text)
        return code.template.format(*texts)

    def lower_node(self, node: Node) -> Code:
        match node:
            case Const(value):
                text = self.format_literal(value)
                return Code(text, precedence=PREFIX if text.startswith("-") else ATOM)
            case Elementwise(op, args) if op in INFIX:
                symbol, level = INFIX[op]
                return Code(f"{{}} {symbol} {{}}", args, level, [max(level, 1), level + 1])
        raise IRError(f"{node!r} has no lowering on this target")

    def format_literal(self, value: bool | int | float) -> str:
        return repr(value) if math.isfinite(value) else f'float("{value}")'

    def get_text(self, node: Node) -> str:
        return self._texts[node][0]

    def _get_bound_variables(self) -> frozenset[Node]:
        return frozenset(node for node in self._texts if node in node.free)

    def _get_dependences(self, node: Node) -> Iterable[Node]:
        if isinstance(node, Loop):
            return (node.begin, node.end, *node.init_args, *node.yields)
        if isinstance(node, LoopResult):
            return (node.loop,)
        return () if node in node.free else self.get_code_operands(node)

    def get_code_operands(self, node: Node) -> Iterable[Node]:
        return self.lower_node(node).operands

    def _emit_loop(self, loop: Loop) -> None:
        """Emit `loop`, and bind it and its loop-carried variables."""
        raise NotImplementedError


def _suggest_name(node: Node) -> str:
    """Return a name for a value that the user left unnamed."""
    match node:
        case Load(buffer):
            return f"{buffer.name}_{'tile' if node.shape else 'value'}"
        case Cast(value) | Bitcast(value) | BoundaryMask(value) | Permute(value):
            return value.name or _suggest_name(value)
        case Dot():
            return "product"
        case Value() if node.dtype is DType.BOOL:
            return "mask"
    return "term"


def format_tuple(items: Iterable[str]) -> str:
    items = list(items)
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def format_targets(items: Sequence[str]) -> str:
    """Return `items` as assignment targets. Only a single item gets parentheses."""
    return format_tuple(items) if len(items) == 1 else ", ".join(items)


def indent_lines(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


def format_bracketed(opening: str, items: Sequence[str], closing: str, margin: int = 12) -> str:
    """Return `items` between brackets: on one line if that fits, otherwise on several."""
    flat = f"{opening}{', '.join(items)}{closing}"
    if "\n" not in flat and len(flat) + margin <= LINE_WIDTH:
        return flat
    lines = "\n".join(f"{item}," for item in items).split("\n")
    if len(lines) == len(items) and all("(" not in item for item in items[1:]):
        lines = textwrap.wrap(" ".join(lines), LINE_WIDTH - margin - 4, break_long_words=False)
    return "\n".join([opening, *indent_lines(lines), closing])


def format_function(name: str, parameters: Sequence[str], body: Iterable[str]) -> list[str]:
    return [
        *format_bracketed(f"def {name}(", parameters, "):", margin=0).split("\n"),
        *indent_lines(body),
    ]


def format_comment(text: str) -> str:
    """Return `text` as a one-line comment, whatever characters it holds."""
    return "# " + "".join([c if c.isprintable() else " " for c in text])


def format_source_comment(location: Location) -> str:
    return format_comment(f"{Path(location.file).name}:{location.line}  {location.text}")

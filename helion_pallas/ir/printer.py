"""Formatting of the IR as text."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from helion_pallas.ir.direct import Bind, Print, Scatter
from helion_pallas.ir.graph import order_block_nodes
from helion_pallas.ir.host import Launch, Program, Uninitialized
from helion_pallas.ir.names import Names
from helion_pallas.ir.nodes import (
    BlockSparsity,
    Const,
    Declared,
    Elementwise,
    Iota,
    Kernel,
    Load,
    Loop,
    LoopResult,
    Node,
    Store,
    Tile,
    TileBound,
    TileIndex,
    Value,
)
from helion_pallas.ir.on_chip import ScratchStore
from helion_pallas.ir.ops import DType


def format_ir(item: Program | Kernel, notes: Mapping[Node, Sequence[str]] = {}) -> str:
    """Return the text of a program or kernel, with one line for each computed node.

    `notes` has the comment lines that precede a loop, by the loop's index.
    """
    return "\n".join(_Printer(notes).format_lines(item)) + "\n"


class _Printer:
    def __init__(self, notes: Mapping[Node, Sequence[str]]) -> None:
        self._notes = notes
        self._names = Names()
        self._numbers = itertools.count()
        self._node_names: dict[Node, str] = {}

    def format_lines(self, item: Program | Kernel) -> list[str]:
        if isinstance(item, Kernel):
            return [
                f"kernel {item.name}:",
                *_indent_lines(self._format_block(item.effects, [], frozenset())),
            ]
        arguments = ", ".join(f"{self._get_name(a)}: {a.type}" for a in item.arguments)
        body = self._format_block(item.results, [], frozenset())
        body.append(f"return {self._format_list(item.results)}")
        return [f"program {item.name}({arguments}):", *_indent_lines(body)]

    def _format_block(
        self, roots: Iterable[Node], printed: list[Node], bound: frozenset[Node]
    ) -> list[str]:
        lines: list[str] = []
        printed = list(printed)
        for node in order_block_nodes(roots, printed, bound):
            lines += (
                self._format_loop(node, printed, bound)
                if isinstance(node, Loop)
                else self._format_node(node)
            )
            printed.append(node)
        return lines

    def _format_loop(self, loop: Loop, printed: list[Node], bound: frozenset[Node]) -> list[str]:
        kind = "tile" if isinstance(loop.index, Tile) else "grid"
        index_name = self._get_name(loop.index)
        bounds = self._format_list((loop.begin, loop.end))
        header = f"for {index_name} in {kind}({bounds})"
        iter_args = zip(loop.iter_args, loop.init_args, strict=True)
        if loop.q_heads_per_kv_head > 1:
            header += f" in groups of {loop.q_heads_per_kv_head} heads"
        if loop.iter_args:
            initializers = (
                f"{self._get_name(var)} = {self._format_operand(init)}" for var, init in iter_args
            )
            header += f" carrying {', '.join(initializers)}"
        body = self._format_block(loop.body, printed, bound | loop.binds)
        if loop.condition:
            header += f" while {self._format_operand(loop.condition)}"
        if loop.iter_args:
            body.append(f"next {self._format_list(loop.yields)}")
        comments = [f"# {note}" for note in self._notes.get(loop.index, ())]
        return [*comments, f"{header}:", *_indent_lines(body)]

    def _format_node(self, node: Node) -> list[str]:
        match node:
            case Store(buffer, index, value):
                target = f"{self._get_name(buffer)}[{self._format_list(index)}]"
                return [f"{target} = {self._format_operand(value)}"]
            case Scatter():
                return [f"put({self._format_list(node.get_attributes().values())})"]
            case ScratchStore(scratch, index, value):
                target = f"{self._get_name(scratch)}[{self._format_operand(index)}]"
                return [f"{target} = {self._format_operand(value)}"]
            case Bind(variable, value):
                return [f"let {self._get_name(variable)} = {self._format_operand(value)}"]
            case Print(prefix):
                return [f"print({self._format_list([repr(prefix), *node.get_operands()])})"]
            case BlockSparsity(is_nonempty, is_full, yields):
                return [
                    f"skip unless {self._format_operand(is_nonempty)}",
                    f"if {self._format_operand(is_full)}: next {self._format_list(yields)}",
                ]
            case Launch(kernel, buffers, operands):
                pairs = zip(buffers, operands, strict=True)
                bindings = ", ".join(
                    f"{self._get_name(b)} = {self._format_operand(c)}" for b, c in pairs
                )
                return [
                    f"{self._get_name(node)} = launch({bindings})",
                    *_indent_lines(self.format_lines(kernel)),
                ]
            case Load(buffer, index):
                text = f"{self._get_name(buffer)}[{self._format_list(index)}]"
            case Elementwise(op, args):
                text = f"{op}({self._format_list(args)})"
            case LoopResult(loop, position):
                text = f"last {self._get_name(loop.iter_args[position])}"
            case Uninitialized():
                text = "uninitialized"
            case Value() if not isinstance(node, Declared | Const | Iota | TileIndex | TileBound):
                attributes = self._format_list(node.get_attributes().values())
                text = f"{type(node).__name__.lower()}({attributes})"
            case _:
                return []
        return [f"{self._get_name(node)}: {node.type} = {text}"]

    def _format_list(self, items: Iterable[Any]) -> str:
        return ", ".join(map(self._format_operand, items))

    def _format_operand(self, item: Any) -> str:
        match item:
            case Const(value):
                return repr(value)
            case Iota(size):
                return f"0:{size}"
            case TileIndex(tile):
                return f"{self._get_name(tile)}.index"
            case TileBound(tile, edge):
                return f"{self._get_name(tile)}.{edge}"
            case Node():
                return self._get_name(item)
            case tuple():
                return f"[{self._format_list(item)}]"
            case DType():
                return item.value
        return str(item)

    def _get_name(self, node: Node) -> str:
        if node not in self._node_names:
            name = self._names.create_name(node.name) if node.name else f"%{next(self._numbers)}"
            self._node_names[node] = name
        return self._node_names[node]


def _indent_lines(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]

"""Find the non-local variables, attributes and modules that a function's bytecode can read."""

import dis
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
# Functions and attributes that read an attribute whose name is not in the bytecode.
_REFLECTION_NAMES = frozenset(
    {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "methodcaller", "asdict", "astuple"}
)
_GLOBAL_REFLECTION_NAMES = frozenset({"globals", "eval", "exec"})


class Accessor(NamedTuple):
    """`.key` if `is_attribute`, and otherwise `[key]`."""

    is_attribute: bool
    key: Any


class AccessPath(NamedTuple):
    """A global or a free variable with constant accessors, such as `settings.scales["query"]`."""

    is_global: bool
    variable: str
    accessors: tuple[Accessor, ...]


class CodeReads(NamedTuple):
    """What a code object and the code objects nested in it can read."""

    paths: tuple[AccessPath, ...]
    attribute_names: dict[str, None]
    """The attribute names that the code loads, as an ordered set."""
    imports: tuple[str, ...]
    """Module names. A relative import keeps its leading dots."""
    reads_any_attribute: bool
    reads_any_global: bool


@functools.lru_cache(4096)
def find_reads(code: types.CodeType) -> CodeReads:
    paths: dict[AccessPath, None] = {}
    attribute_names: dict[str, None] = {}
    imports: list[str] = []
    has_class_pattern = False
    for instructions in _disassemble_code(code):
        for index, instruction in enumerate(instructions):
            opname, name = instruction.opname, instruction.argval
            is_global = opname in _GLOBAL_LOADS
            if is_global or (opname in _CELL_LOADS and name in code.co_freevars):
                paths[AccessPath(is_global, name, _match_accessors(instructions, index + 1))] = None
            elif opname in _ATTRIBUTE_LOADS:
                attribute_names[name] = None
            elif opname == "IMPORT_NAME":
                level = instructions[index - 2].argval
                imports.append("." * level + name)
            elif opname == "MATCH_CLASS":
                has_class_pattern = True
    global_names = {path.variable for path in paths if path.is_global}
    reads_any_global = not _GLOBAL_REFLECTION_NAMES.isdisjoint(global_names)
    uses_reflection = not _REFLECTION_NAMES.isdisjoint([*global_names, *attribute_names])
    return CodeReads(
        tuple(paths),
        attribute_names,
        tuple(imports),
        uses_reflection or has_class_pattern,
        reads_any_global,
    )


def _disassemble_code(code: types.CodeType) -> Iterator[list[dis.Instruction]]:
    """Yield the instructions of `code`, then those of each nested code object."""
    yield [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _disassemble_code(constant)


def _match_accessors(instructions: Sequence[dis.Instruction], index: int) -> tuple[Accessor, ...]:
    """Return the consecutive attribute loads and constant subscripts at `instructions[index]`."""
    accessors = []
    while True:
        instruction = instructions[index]
        if instruction.opname == "LOAD_ATTR":
            accessors.append(Accessor(True, instruction.argval))
            index += 1
        elif instruction.opname in _CONSTANT_LOADS and instructions[index + 1].argrepr == "[]":
            accessors.append(Accessor(False, instruction.argval))
            index += 2
        else:
            return tuple(accessors)

"""Copy into a generated module only the support definitions that it uses."""

import ast
import functools
import inspect
import sys
from dataclasses import dataclass
from types import ModuleType


@dataclass(frozen=True)
class _Definition:
    text: str
    uses: frozenset[str]
    module: str | None
    """The package that the definition imports from, or None if it is not an import."""


class SupportLibrary:
    """The top-level definitions of some support modules, in order."""

    def __init__(self, *modules: ModuleType) -> None:
        self._modules = modules

    @property
    def names(self) -> list[str]:
        return list(self._definitions)

    def link_definitions(self, code: str) -> tuple[str, str]:
        """Return the imports and the definitions that `code` needs."""
        needed: set[str] = set()
        pending = set(_find_names(ast.parse(code)))
        while pending:
            name = pending.pop()
            if name in self._definitions and name not in needed:
                needed.add(name)
                pending |= self._definitions[name].uses
        used = [definition for name, definition in self._definitions.items() if name in needed]

        def format_imports(standard: bool) -> str:
            texts = (
                d.text
                for d in used
                if d.module and (d.module in sys.stdlib_module_names) == standard
            )
            return "\n".join(sorted(texts, key=lambda text: (text.startswith("from"), text)))

        bodies = (definition.text for definition in used if not definition.module)
        return f"{format_imports(True)}\n\n{format_imports(False)}".strip(), "\n\n\n".join(bodies)

    @functools.cached_property
    def _definitions(self) -> dict[str, _Definition]:
        definitions: dict[str, _Definition] = {}
        for name, value in (
            x for module in self._modules for x in _read_definitions(module).items()
        ):
            assert definitions.setdefault(name, value) == value, (
                f"two support modules define {name}"
            )
        return definitions


def _read_definitions(module: ModuleType) -> dict[str, _Definition]:
    definitions: dict[str, _Definition] = {}
    lines = inspect.getsource(module).splitlines()
    _docstring, *statements = ast.parse("\n".join(lines)).body
    for statement in statements:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            definitions |= _read_imports(statement)
            continue
        first = min(n.lineno for n in [statement, *getattr(statement, "decorator_list", [])]) - 1
        while lines[first - 1].startswith("#"):
            first -= 1
        text = "\n".join(lines[first : statement.end_lineno])
        definitions[_get_defined_name(statement)] = _Definition(text, _find_names(statement), None)
    return definitions


def _read_imports(statement: ast.Import | ast.ImportFrom) -> dict[str, _Definition]:
    definitions = {}
    for alias in statement.names:
        origin = getattr(statement, "module", None)
        package = (origin or alias.name).partition(".")[0]
        if package != "helion_pallas":
            single = ast.ImportFrom(origin, [alias], 0) if origin else ast.Import([alias])
            definitions[alias.asname or alias.name] = _Definition(
                ast.unparse(single), frozenset(), package
            )
    return definitions


def _get_defined_name(statement: ast.stmt) -> str:
    match statement:
        case ast.FunctionDef(name) | ast.ClassDef(name):
            return name
        case ast.Assign([ast.Name(name)]) | ast.TypeAlias(ast.Name(name)):
            return name
    raise AssertionError(f"line {statement.lineno} of a support module defines no name")


def _find_names(tree: ast.AST) -> frozenset[str]:
    return frozenset(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))

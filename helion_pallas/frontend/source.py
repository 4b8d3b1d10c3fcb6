"""Static analysis of a kernel's Python source, independent of its arguments."""

import ast
import inspect
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

import helion
import helion.language as hl
import torch

from helion_pallas.errors import Location
from helion_pallas.ir.nodes import Type
from helion_pallas.ir.ops import ATOMICS, DType

ACCESS_FUNCTIONS = (hl.load, hl.store, *(getattr(hl, f"atomic_{op}") for op in ATOMICS))
_RANGE_FUNCTIONS = (hl.arange, torch.arange, hl.static_range)


@dataclass(frozen=True)
class ArraySpec:
    """The dtype and static shape of a tensor argument."""

    type: Type


@dataclass(frozen=True)
class ScalarSpec:
    """A Python number whose value the compiled kernel receives at run time."""

    dtype: DType


class KernelSource:
    """A kernel's signature and syntax tree. Caches use its identity as part of their keys.

    Attributes:
        has_int64_indices: Whether the kernel sets `index_dtype=torch.int64`.
        aliases: Pairs of parameter names. The first receives the same tensor as the second.
        captured_parameters: Parameters that follow the function's own, for arrays that it captures.
            Each has the index of its array among those that the function can reach.
        is_stale: Whether a Python value changed during a trace, which invalidates cached programs.
    """

    def __init__(
        self,
        kernel: object,
        aliases: tuple[tuple[str, str], ...] = (),
        captured_indices: tuple[int, ...] = (),
    ) -> None:
        if not isinstance(kernel, helion.Kernel):
            raise TypeError(f"expected a function decorated with @helion.kernel, got {kernel!r}")
        self.function = kernel.fn
        self.has_int64_indices = kernel.settings.index_dtype is torch.int64
        self.aliases = aliases
        self.is_stale = False
        self.captured_parameters = {f"captured_array_{i}": i for i in captured_indices}
        self.signature = _append_parameters(inspect.signature(kernel.fn), self.captured_parameters)
        code = kernel.fn.__code__
        self.name = code.co_name
        self.variables = frozenset(code.co_varnames + code.co_cellvars)
        self.definition = self.parse_definition()
        self.location = Location(code.co_filename, self.definition.lineno)

        # Host code runs once, at compile time, so a number that it reads is part of the program.
        host_code = (s.iter if self.is_device_loop(s) else s for s in self.definition.body)  # type: ignore[attr-defined]
        operands = (
            x for node in ast.walk(self.definition) for x in self._get_static_operands(node)
        )
        static_code = [*host_code, *operands]
        names = {n.id for part in static_code for n in ast.walk(part) if isinstance(n, ast.Name)}
        self.compile_time_parameters = frozenset(
            name
            for name, parameter in self.signature.parameters.items()
            if name in names or "constexpr" in str(parameter.annotation).lower()
        ).union(self.captured_parameters)

    def _get_static_operands(self, node: ast.AST) -> list[ast.expr]:
        """Return the children of `node` that determine a value's shape or must be arrays."""
        match node:
            case ast.Subscript(ast.Name() as array):
                return [array]
            case ast.Call(callee, [array, *_]) if self.resolve_global(callee) in ACCESS_FUNCTIONS:
                return [array]
            case ast.Slice(lower, upper, step):
                return [*filter(None, (lower, upper, step))]
            case ast.keyword("block_size", value):
                return [value]
            case ast.Call(callee, args) if self.resolve_global(callee) in (hl.zeros, hl.full):
                return args[:1]
            case ast.Call(callee, args) if self.resolve_global(callee) in _RANGE_FUNCTIONS:
                return args
        return []

    def parse_definition(self) -> ast.FunctionDef:
        """Return a new syntax tree of the kernel, with the line numbers of the user's file."""
        lines, first_line = inspect.getsourcelines(self.function)
        (definition,) = ast.parse(textwrap.dedent("".join(lines))).body
        assert isinstance(definition, ast.FunctionDef)
        for alias, original in self.aliases:
            assignment = ast.Assign([ast.Name(alias, ast.Store())], ast.Name(original, ast.Load()))
            definition.body.insert(0, assignment)
        return ast.increment_lineno(ast.fix_missing_locations(definition), first_line - 1)

    def get_location(self, line: int) -> Location:
        return Location(self.location.file, line)

    def get_loop_variables(self, location: Location) -> list[str]:
        """Return the variable names of the `for` statement at `location`."""
        for loop in ast.walk(self.definition):
            if isinstance(loop, ast.For) and self.get_location(loop.lineno) == location:
                return [name.id for name in ast.walk(loop.target) if isinstance(name, ast.Name)]
        return []

    def resolve_global(self, name: ast.expr) -> object:
        """Return the global that the dotted `name` refers to, or None."""
        match name:
            case ast.Name(identifier) if identifier not in self.variables:
                return self.function.__globals__.get(identifier)
            case ast.Attribute(owner, attribute):
                return getattr(self.resolve_global(owner), attribute, None)
        return None

    def is_device_loop(self, statement: ast.stmt) -> bool:
        """Return whether `statement` is a `for` loop over `hl.grid` or `hl.tile`."""
        match statement:
            case ast.For(iter=ast.Call(callee)):
                return any(self.resolve_global(callee) is loop for loop in (hl.grid, hl.tile))
        return False


def _append_parameters(signature: inspect.Signature, names: Iterable[str]) -> inspect.Signature:
    appended = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    return signature.replace(parameters=[*signature.parameters.values(), *appended])

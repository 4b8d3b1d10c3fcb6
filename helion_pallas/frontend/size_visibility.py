"""Find the sizes of a host tensor that device code can observe, from its syntax alone.

`x[t, :]` observes axis 1 but not axis 0. Any form that is not recognised observes every axis.
"""

import ast
import functools
import inspect
import textwrap
import types
from collections.abc import Mapping

import helion.language as hl

from helion_pallas.frontend.source import ACCESS_FUNCTIONS

_RANDOM_FUNCTIONS = (hl.rand, hl.rand4x, hl.randint)
_CACHED_TREES = 1024
_MAX_CALL_DEPTH = 8

type Ancestors = tuple[ast.AST, ...]  # Nearest first.


@functools.lru_cache(_CACHED_TREES)
def find_name_uses(scope: ast.For | ast.FunctionDef) -> Mapping[str, list[Ancestors]]:
    """Return the ancestors of each occurrence of each name in the body of `scope`."""
    uses: dict[str, list[Ancestors]] = {}

    def visit_node(node: ast.AST, ancestors: Ancestors) -> None:
        if isinstance(node, ast.Name):
            uses.setdefault(node.id, []).append(ancestors)
        for child in ast.iter_child_nodes(node):
            visit_node(child, (node, *ancestors))

    for statement in scope.body:
        visit_node(statement, ())
    return uses


def find_visible_axes(
    function: types.FunctionType,
    scope: ast.For | ast.FunctionDef,
    name: str,
    rank: int,
    call_depth: int = 0,
) -> set[int]:
    """Return the axes of tensor `name` whose sizes `scope`, a part of `function`, can observe."""
    all_axes, visible_axes = range(rank), set[int]()
    for ancestors in find_name_uses(scope).get(name, ()):
        match ancestors:
            case (ast.Attribute(attr="dtype" | "device" | "dim" | "ndim"), *_):
                pass
            case (ast.Compare(ops=[ast.Is() | ast.IsNot()]), *_):
                pass
            case (
                ast.Attribute(attr="size"),
                ast.Call(ast.Attribute(attr="size"), [ast.Constant(int(axis))]),
                *_,
            ) | (ast.Attribute(attr="shape"), ast.Subscript(slice=ast.Constant(int(axis))), *_):
                visible_axes.add(axis)
            case (ast.Subscript(ast.Name(base), index), *_) if base == name:
                visible_axes |= _find_sliced_axes(index, rank)
            case (ast.Call(callee, [ast.Name(base), ast.List() as index, *_]), *_) if (
                base == name and _resolve_global(function, callee) in ACCESS_FUNCTIONS
            ):
                visible_axes |= _find_sliced_axes(index, rank)
            case (ast.Call() as call, *_) if call_depth < _MAX_CALL_DEPTH:
                visible_axes |= _find_visible_axes_in_callee(function, call, name, rank, call_depth)
            case _:
                visible_axes.update(all_axes)
    return visible_axes & {*all_axes}


def can_observe_tile_count(function: types.FunctionType, loop: ast.For) -> bool:
    """Return whether the top-level `hl.tile` loop `loop` may read `tile.count` in its body."""
    uses = find_name_uses(loop)
    tiles = [x.id for x in ast.walk(loop.target) if isinstance(x, ast.Name)]
    for ancestors in (x for tile in tiles for x in uses.get(tile, ())):
        match ancestors:
            case (ast.Attribute(attr=attribute), *_) if attribute != "count":
                pass
            case (ast.Subscript(slice=ast.Name(index)), *_) if index in tiles:
                pass
            case (ast.Tuple() as items, ast.Subscript(slice=index), *_) if index is items:
                pass
            case (ast.List(), ast.Call(callee), *_) if _resolve_global(function, callee) in (
                *ACCESS_FUNCTIONS,
                hl.zeros,
                hl.full,
            ):
                pass
            case _:
                return True
    return False


def draws_random_numbers(
    function: types.FunctionType, scope: ast.For | ast.FunctionDef, call_depth: int = 0
) -> bool:
    """Return whether `scope`, a part of `function`, may call one of Helion's random functions.

    Helion derives their counters from the loop bounds, so the loop body depends on the bounds.
    """
    if call_depth > _MAX_CALL_DEPTH:
        return True
    for call in _find_calls(scope):
        callee = _resolve_global(function, call.func)
        if any(callee is random_function for random_function in _RANDOM_FUNCTIONS):
            return True
        if isinstance(callee, types.FunctionType) and not _is_library_function(callee):
            definition = _parse_function(callee.__code__)
            if definition and draws_random_numbers(callee, definition, call_depth + 1):
                return True
    return False


@functools.lru_cache(_CACHED_TREES)
def _find_calls(scope: ast.AST) -> list[ast.Call]:
    return [node for node in ast.walk(scope) if isinstance(node, ast.Call)]


def _is_library_function(function: types.FunctionType) -> bool:
    return str(function.__module__).partition(".")[0] in ("helion", "torch")


def _find_sliced_axes(index: ast.expr, rank: int) -> set[int]:
    """Return the axes that `index` slices, explicitly or by having no item for them."""
    items = index.elts if isinstance(index, ast.Tuple | ast.List) else [index]
    sliced_axes = set(range(len(items), rank))
    for axis, item in enumerate(items):
        match item:
            case ast.Starred() | ast.Constant(None | types.EllipsisType()):
                return set(range(rank))
            case ast.Slice() | ast.Call(ast.Name("slice")):
                sliced_axes.add(axis)
    return sliced_axes


def _find_visible_axes_in_callee(
    caller: types.FunctionType, call: ast.Call, name: str, rank: int, call_depth: int
) -> set[int]:
    callee = _resolve_global(caller, call.func)
    if not isinstance(callee, types.FunctionType) or any(
        isinstance(argument, ast.Starred) for argument in call.args
    ):
        return set(range(rank))
    code, visible_axes = callee.__code__, set[int]()
    definition = _parse_function(code)
    for position, argument in enumerate(call.args):
        if isinstance(argument, ast.Name) and argument.id == name:
            if definition is None or position >= code.co_argcount:
                return set(range(rank))
            parameter = code.co_varnames[position]
            visible_axes |= find_visible_axes(callee, definition, parameter, rank, call_depth + 1)
    return visible_axes


@functools.lru_cache(_CACHED_TREES)
def _parse_function(code: types.CodeType) -> ast.FunctionDef | None:
    """Return the syntax tree of `code`, or None for a lambda or if the source is unavailable."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except OSError, SyntaxError:
        return None
    is_match = isinstance(definition, ast.FunctionDef) and definition.name == code.co_name
    return definition if is_match and isinstance(definition, ast.FunctionDef) else None


def _resolve_global(function: types.FunctionType, expression: ast.expr) -> object:
    """Return the global of `function` that a dotted name refers to, or None."""
    code = function.__code__
    if isinstance(expression, ast.Attribute):
        return getattr(_resolve_global(function, expression.value), expression.attr, None)
    local_names = code.co_varnames + code.co_cellvars + code.co_freevars
    if isinstance(expression, ast.Name) and expression.id not in local_names:
        return function.__globals__.get(expression.id)
    return None

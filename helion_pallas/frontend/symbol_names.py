"""Replace Helion's symbols, such as `u4`, by source names in the message of a failed trace."""

import ast
import re
import traceback
from typing import Any

from helion._compiler.compile_environment import CompileEnvironment
from helion._compiler.host_function import HostFunction

_SYMBOL = re.compile(r"\bu\d+\b")


def replace_symbols(message: str, error: BaseException) -> str:
    """Return `message` with source names for the symbols of the trace that raised `error`."""
    environment, function = _find_local(error, CompileEnvironment), _find_local(error, HostFunction)
    if environment is None or function is None:
        return message
    names = {
        str(symbol): entry.origin.host_str()
        for symbol, entry in function.expr_to_origin.items()
        if entry.origin.is_argument()
    }
    tile_names = _find_tile_names(function)
    for block in environment.block_sizes:
        if block.reduction:
            names[str(block.var)] = str(block.size)
        elif name := tile_names.get(block.block_id) or min(block.debug_names, default=None):
            names[str(block.var)] = name
    return _SYMBOL.sub(lambda match: names.get(match[0], match[0]), message)


def _find_local(error: BaseException, kind: type) -> Any:
    """Return a local variable of class `kind` from the traceback of `error`, or None."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for value in frame.f_locals.values():
            if type(value) is kind:
                return value
    return None


def _find_tile_names(function: Any) -> dict[int, str]:
    """Return the variable name of each loop of `function` that has been traced, by block id."""
    names = {}
    for loop in (node for statement in function.body for node in ast.walk(statement)):
        if not isinstance(loop, ast.For):
            continue
        item_type = getattr(getattr(loop.iter, "_type_info", None), "inner", None)
        item_types = getattr(item_type, "element_types", [item_type])
        variables = [node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)]
        for variable, variable_type in zip(variables, item_types, strict=False):
            if hasattr(variable_type, "block_id"):
                names[variable_type.block_id] = variable
    return names

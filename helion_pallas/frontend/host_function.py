"""Rewrite a kernel's syntax tree to a Python function that runs only its host code."""

import ast
import contextlib
import functools
import types
from typing import Any

import helion.language as hl

from helion_pallas.errors import CompileError
from helion_pallas.frontend.binding import override_sm_count
from helion_pallas.frontend.captures import CaptureSubstitution
from helion_pallas.frontend.source import KernelSource

RECORDER_NAME = "__recorder__"
"""The global variable through which the rewritten function calls its `host.Recorder`."""


def build_host_function(source: KernelSource, recorder: object) -> Any:
    """Return the kernel as a Python function in which each device loop is a call to `recorder`."""
    definitions: dict[str, Any] = {}
    scope = {**source.function.__globals__, RECORDER_NAME: recorder}
    exec(_compile_host_code(source), scope, definitions)

    def run_host_code(**arguments: Any) -> Any:
        with override_sm_count(), contextlib.ExitStack() as modes:
            if source.captured_parameters:
                modes.enter_context(CaptureSubstitution(source, arguments))
            return definitions[source.definition.name](**arguments)

    return run_host_code


@functools.lru_cache
def _compile_host_code(source: KernelSource) -> types.CodeType:
    """Return the code of a module that defines the host function of `source`."""

    def build_method_reference(name: str) -> ast.expr:
        return ast.Attribute(ast.Name(RECORDER_NAME, ast.Load()), name, ast.Load())

    def build_launch_call(loop: Any) -> ast.stmt:
        is_tile = ast.Constant(source.resolve_global(loop.iter.func) is hl.tile)
        bounds = ast.Call(
            build_method_reference("get_loop_ranges"),
            [is_tile, *loop.iter.args],
            loop.iter.keywords,
        )
        call = ast.Call(build_method_reference("record_launch"), [bounds], [])
        return ast.copy_location(ast.Expr(call), loop.iter)

    def is_barrier(statement: ast.stmt) -> bool:
        call = statement.value if isinstance(statement, ast.Expr) else None
        return isinstance(call, ast.Call) and source.resolve_global(call.func) is hl.barrier

    definition = source.parse_definition()
    # Launches run in order, so barriers between them are redundant.
    definition.body = [s for s in definition.body if not is_barrier(s)]
    definition.body = [
        build_launch_call(s) if source.is_device_loop(s) else s for s in definition.body
    ]
    for call in ast.walk(definition):
        if not isinstance(call, ast.Call):
            continue
        callee: Any = source.resolve_global(call.func)
        if callee in (hl.specialize, hl.register_block_size, hl.register_tunable):
            call.func = build_method_reference(callee.__name__)
        elif _is_helion_call(callee):
            raise CompileError(
                f"`{ast.unparse(call.func)}` is not supported in host code.",
                source.get_location(call.lineno),
                "Keep device loops at the top level of the kernel.",
            )
    definition.decorator_list = []
    definition.returns = None
    parameters = [ast.arg(name) for name in source.signature.parameters]
    definition.args = ast.arguments([], parameters, None, [], [], None, [])
    module = ast.fix_missing_locations(ast.Module([definition], []))
    return compile(module, source.location.file, "exec")


def _is_helion_call(callee: object) -> bool:
    return str(getattr(callee, "__module__", "")).startswith("helion.language")

"""Compile a `Recording` to one straight-line function, which starts with its guard."""

import functools
import keyword
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from helion_pallas.runtime.recording import (
    Fields,
    Recording,
    Step,
    StepKind,
    Variable,
    find_leaves,
)
from helion_pallas.runtime.snapshot import Guard

GUARD_FAILED = object()


def compile_replay(recording: Recording) -> Callable[..., Any]:
    """Return a function of the tensor arguments that repeats `recording`.

    It returns `GUARD_FAILED`, before any effect, if the recording does not apply to the call.
    """
    emitter = _ReplayEmitter(recording)
    code = _compile_function(emitter.emit_function())
    # The interpreter specializes a code object for one dict of globals.
    return types.FunctionType(code.replace(), emitter.constants)


@functools.lru_cache
def _compile_function(source: str) -> types.CodeType:
    """Compile `source`, with caching. It has no sizes, so different shapes usually share it."""
    namespace: dict[str, Any] = {}
    exec(compile(source, "<helion_pallas replay>", "exec"), namespace)
    return namespace["replay"].__code__


class _ReplayEmitter:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.constants: dict[str, Any] = {
            "__builtins__": __builtins__,
            "references": recording.references,
        }
        # For a launch, the variable that supplies the address of each tensor.
        self._pointers: dict[Variable, Variable] = {}
        self._steps = self._fold_allocations(self._remove_unused_views())

    def emit_function(self) -> str:
        variables = dict.fromkeys(self._recording.arguments)
        parameters, conditions = list[str](), []
        for variable in self._recording.arguments:
            if (name := variable.name) in parameters:
                name = f"repeated_{len(parameters)}"
                conditions.append(f"{name} is {variable.name}")
            parameters.append(name)
        conditions += [
            # The tensor guard also checks that the tensors are distinct objects.
            self._format_call(self._recording.tensor_guards.check, (*variables,), {}),
            self._format_call(self._recording.global_state.check, (), {}),
            *map(self._format_guard, self._recording.guards),
            *self._format_argument_guards(),
            *self._format_overlap_guards([*variables]),
        ]
        failure = f"return {self._format_constant(GUARD_FAILED)}"
        lines = [
            f"def replay({', '.join(parameters)}):",
            "try:",
            f"    if not ({' and '.join(conditions)}): {failure}",
            f"except Exception: {failure}",  # A guard reads a value that has been deleted.
            *map(self._format_step, self._steps),
            f"return {self._format_value(self._recording.result)}",
        ]
        return "\n    ".join(lines)

    def _remove_unused_views(self) -> list[Step]:
        """Return the steps without the views that are unused or only give a launch its address."""
        used, steps = set(_find_variables(self._recording.result)), []
        for step in reversed(self._recording.steps):
            if step.kind is StepKind.VIEW and step.result not in used:
                continue
            steps.append(step)
            for variable in _find_variables((step.args, step.kwargs)):
                if step.kind is StepKind.LAUNCH:
                    variable = self._pointers.setdefault(variable, _find_pointer(variable))
                used.add(variable)
        return steps[::-1]

    def _fold_allocations(self, steps: list[Step]) -> list[Step]:
        """Return `steps` with each allocation and its chain of views fused into one allocation.

        A view is fused if it is the only use of its base, apart from launches.
        """
        operands = [(x.args, x.kwargs) for x in steps if x.kind is not StepKind.LAUNCH]
        uses = [*_find_variables((operands, self._recording.result))]
        for allocation in [x for x in steps if x.function is torch.empty]:
            root, views = allocation.result, list[Step]()
            variable = root
            while uses.count(variable) == 1:
                view = next((x for x in steps if _is_whole_view(x, variable)), None)
                if view is None:
                    break
                views.append(view)
                variable = view.result
            if allocation.kwargs.keys() <= {"dtype", "device"}:
                tensor = variable.tensor
                args = tuple(tensor.shape), tensor.stride()
                options = {"dtype": tensor.dtype, "device": tensor.device}
                folded = Step(StepKind.OPERATION, torch.empty_strided, args, options, variable)
                steps = [folded if x is allocation else x for x in steps if x not in views]
                self._pointers |= {x: variable for x, y in self._pointers.items() if y is root}
        return steps

    def _format_overlap_guards(self, arguments: list[Variable]) -> Iterator[str]:
        """Yield the conditions that updated `arguments` overlap the others as in the recording."""
        for updated in dict.fromkeys(self._recording.updated):
            address = f"(address := {updated.name}.data_ptr())"
            for other in arguments:
                if other is updated or other.tensor.device != updated.tensor.device:
                    continue
                distance = other.tensor.data_ptr() - updated.tensor.data_ptr()
                lower, upper = -_get_byte_extent(other.tensor), _get_byte_extent(updated.tensor)
                actual, address = f"{other.name}.data_ptr() - {address}", "address"
                if lower < distance < upper:
                    yield f"{actual} == {self._format_constant(distance)}"
                else:
                    bounds = [*map(self._format_constant, (lower, upper))]
                    yield f"not {bounds[0]} < {actual} < {bounds[1]}"

    def _format_argument_guards(self) -> Iterator[str]:
        for (argument, read), expected in self._recording.argument_reads.items():
            yield f"{self._format_call(read, (argument,), {})} == {self._format_constant(expected)}"

    def _format_guard(self, guard: Guard) -> str:
        """Format `guard`, with an expression in place of a call for the most common readers."""
        function, args, expected = guard
        operands = [*map(self._format_constant, args)]
        if function is bool:
            return operands[0] if expected else f"not {operands[0]}"
        if function is getattr and _is_identifier(args[1]) and hasattr(*args[:2]):
            actual = f"{operands[0]}.{args[1]}"
        else:
            actual = f"{self._format_constant(function)}({', '.join(operands)})"
        return f"{actual} is {self._format_constant(expected)}"

    def _format_step(self, step: Step) -> str:
        renames = self._pointers if step.kind is StepKind.LAUNCH else {}
        call = self._format_call(step.function, step.args, step.kwargs, renames)
        return f"{_format_targets(step.result)} = {call}"

    def _format_call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        renames: dict[Variable, Variable] | None = None,
    ) -> str:
        operands = [self._format_value(x, renames) for x in args]
        operands += [f"{name}={self._format_value(x, renames)}" for name, x in kwargs.items()]
        return f"{self._format_constant(function)}({', '.join(operands)})"

    def _format_value(self, value: Any, renames: dict[Variable, Variable] | None = None) -> str:
        """Return an expression for `value`. Mutable containers are created on each replay."""
        if isinstance(value, Variable):
            return (renames or {}).get(value, value).name
        if isinstance(value, Fields):
            return self._format_call(_create_instance, tuple(value), {}, renames)
        if type(value) is dict:
            entries = (
                f"{self._format_constant(key)}: {self._format_value(x, renames)}"
                for key, x in value.items()
            )
            return f"{{{', '.join(entries)}}}"
        if type(value) is list:
            return f"[{', '.join(self._format_value(x, renames) for x in value)}]"
        if not isinstance(value, tuple) or not any(_find_variables(value)):
            return self._format_constant(value)
        items = f"({', '.join(self._format_value(x, renames) for x in value)},)"
        if type(value) is tuple:
            return items
        kind = self._format_constant(type(value))
        return (
            f"tuple.__new__({kind}, {items})" if hasattr(value, "_fields") else f"{kind}({items})"
        )

    def _format_constant(self, value: object) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = value
        return name


def _is_identifier(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def _format_targets(result: Any) -> str:
    if isinstance(result, tuple | list):
        return f"[{', '.join(map(_format_targets, result))}]"
    return result.name if isinstance(result, Variable) else "_"


def _find_variables(value: Any) -> Iterator[Variable]:
    return (x for x in find_leaves(value) if isinstance(x, Variable))


def _find_pointer(variable: Variable) -> Variable:
    """Return the earliest variable that `variable` is a view of at the same address and dtype."""
    pointer, base = variable, variable.get_base()
    while base:
        pointer = base if _have_same_pointer(base.tensor, variable.tensor) else pointer
        base = base.get_base()
    return pointer


def _have_same_pointer(first: torch.Tensor, second: torch.Tensor) -> bool:
    return (first.dtype, first.storage_offset()) == (second.dtype, second.storage_offset())


def _is_whole_view(step: Step, base: Variable) -> bool:
    """Return whether `step` makes a view of `base` with the same pointer and extent."""
    if step.kind is not StepKind.VIEW or step.args[0] is not base:
        return False
    view = step.result.tensor
    is_whole = _get_byte_extent(view) == _get_byte_extent(base.tensor) == view.nbytes
    return is_whole and _have_same_pointer(view, base.tensor)


def _get_byte_extent(tensor: torch.Tensor) -> int:
    """Return the distance from the first byte of `tensor` to the end of its last element."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    last_element = sum((size - 1) * stride for size, stride in axes)
    return (last_element + 1) * tensor.itemsize if tensor.numel() else 0


def _create_instance(kind: type, fields: dict[str, Any]) -> object:
    instance: object = object.__new__(kind)
    vars(instance).update(fields)
    return instance

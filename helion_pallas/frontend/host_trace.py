"""Run only a kernel's host code, and record everything that its device loops can observe.

This takes a few milliseconds, where a trace by Helion takes a few hundred.
"""

import ast
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import helion.language as hl
import torch

from helion_pallas.errors import Location
from helion_pallas.frontend.host import Recorder, flatten_results
from helion_pallas.frontend.host_function import build_host_function
from helion_pallas.frontend.size_visibility import (
    can_observe_tile_count,
    draws_random_numbers,
    find_name_uses,
    find_visible_axes,
)
from helion_pallas.frontend.source import KernelSource
from helion_pallas.ir.graph import walk_nodes
from helion_pallas.ir.host import Argument, Reshape
from helion_pallas.ir.nodes import Node, Value


@dataclass(frozen=True)
class HostTrace:
    """A program without its kernels. Its values omit the stores of device loops."""

    results: list[Value]
    tensors: dict[tuple[Location, str], Value]
    """The tensors that device loops use, by loop location and variable name."""
    constants: list[object]
    """The bounds, host variables and tensor sizes that determine the bodies of the kernels."""
    trip_counts: dict[Location, int]
    """The trip count of each device loop's outermost axis, by loop location.

    A kernel body that depends on a trip count also has that loop's range in `constants`.
    """
    logical_shapes: dict[str, tuple[int, ...]]
    """Each array argument's shape, or the view's for a 1-D argument used only through one view."""

    @property
    def roots(self) -> list[Value]:
        return [*self.results, *self.tensors.values()]


def trace_host_code(source: KernelSource, arguments: Mapping[str, object]) -> HostTrace:
    """Return the `HostTrace` for `arguments`, which are as for `trace_kernel`."""
    with _HostTraceRecorder(source, arguments) as recorder:
        returned = build_host_function(source, recorder)(**recorder.host_arguments)
    results = [*map(recorder.get_value, flatten_results(returned))]
    shapes = _get_logical_shapes(recorder.arguments, [*results, *recorder.tensors.values()])
    return HostTrace(results, recorder.tensors, recorder.constants, recorder.trip_counts, shapes)


class _HostTraceRecorder(Recorder):
    """Records the inputs of each device loop without translating its body."""

    def __init__(self, source: KernelSource, arguments: Mapping[str, object]) -> None:
        super().__init__(source, arguments)
        self.tensors: dict[tuple[Location, str], Value] = {}
        self.constants: list[object] = []
        self.trip_counts: dict[Location, int] = {}
        self._loops = filter(source.is_device_loop, source.definition.body)

    def record_launch(self, bounds: Sequence[range]) -> None:
        frame = inspect.currentframe()
        loop = next(self._loops)
        assert frame and frame.f_back
        assert isinstance(loop, ast.For) and isinstance(loop.iter, ast.Call)
        namespace = frame.f_back.f_locals
        location = self._get_caller_location()
        function = self._source.function
        outermost, *inner_bounds = bounds
        self.trip_counts[location] = len(outermost)
        self.constants += [outermost.start, outermost.step, inner_bounds]
        is_tile_loop = self._source.resolve_global(loop.iter.func) is hl.tile
        if is_tile_loop and (
            can_observe_tile_count(function, loop) or draws_random_numbers(function, loop)
        ):
            self.constants.append(outermost)
        for name in find_name_uses(loop):
            value = namespace.get(name)
            if isinstance(value, torch.Tensor):
                # Helion may refer to the tensor by any of its names.
                for alias in (x for x, other in namespace.items() if other is value):
                    self.tensors[location, alias] = self.get_value(value)
                visible_axes = find_visible_axes(function, loop, name, value.ndim)
                value = [value.shape[axis] for axis in sorted(visible_axes)]
            self.constants.append(value.name if isinstance(value, Argument) else value)


def _get_logical_shapes(
    arguments: Sequence[Argument], roots: Sequence[Value]
) -> dict[str, tuple[int, ...]]:
    """Return `HostTrace.logical_shapes` for the graph whose outputs are `roots`."""
    used_shapes: dict[Node, set[tuple[int, ...]]] = {
        argument: {argument.type.static_shape} if argument in roots else set()
        for argument in arguments
        if argument.shape
    }
    for user in walk_nodes(roots):
        for operand in user.get_operands():
            if isinstance(operand, Argument) and operand.shape:
                view = user if isinstance(user, Reshape) else operand
                used_shapes[operand].add(view.type.static_shape)
    logical_shapes = {}
    for argument in (x for x in arguments if x.shape):
        shape, views = argument.type.static_shape, used_shapes[argument]
        is_flat_view = len(shape) == len(views) == 1
        logical_shapes[argument.name] = (views.pop() or shape) if is_flat_view else shape
    return logical_shapes

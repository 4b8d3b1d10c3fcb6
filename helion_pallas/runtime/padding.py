"""Run a call on the JAX program of its bucket, with padded arguments.

Beyond what `equivalence` proves, this needs two invariants.

1. The leading block of each padded host value equals the actual value.
2. The extra iterations of a padded grid write nothing inside those blocks. The padding is chosen
   to make them empty sequences, and each call verifies that on its padded tables.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from helion_pallas.frontend import HostTrace
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.host import Argument, Concat, Reshape
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nodes import Dot, Load, Loop, Reduce, Value
from helion_pallas.runtime.equivalence import HostTracePair, Proof
from helion_pallas.runtime.executable import Executable, JaxExecutable
from helion_pallas.runtime.host_tables import Tables
from helion_pallas.runtime.offsets import OffsetChecks
from helion_pallas.runtime.padded_iterations import WriteCheck, build_write_checks

_ALIGNMENT = 64  # XLA copies an input with a smaller alignment.

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class _ArrayPadding:
    shape: Shape
    """The argument's logical shape."""
    padded_shape: Shape
    is_offsets: bool
    """Whether the argument has one more entry than there are sequences."""

    def pad_array(self, array: np.ndarray, rank: int) -> np.ndarray:
        """Return a padded copy of `array`, whose axes from `rank` on hold the words of an int64."""
        word_shape = array.shape[rank:]
        byte_count = math.prod((*self.padded_shape, *word_shape)) * array.itemsize
        memory = np.zeros(byte_count + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        padded = memory[start : start + byte_count].view(array.dtype)
        padded = padded.reshape(*self.padded_shape, *word_shape)
        if array.dtype.kind == "i" and self.is_offsets:
            padded[:] = array[-1]
        elif array.dtype.kind == "i" and len(self.shape) == 2:
            padded[:] = -1  # In a page table, this selects no page.
        padded[_get_leading_block(self.shape)] = array.reshape(*self.shape, *word_shape)
        return padded.reshape(-1, *word_shape) if rank == 1 else padded


@dataclass(frozen=True)
class PaddedCall:
    """A bucket's `executable`, with the padding and the checks for one set of actual shapes."""

    executable: JaxExecutable
    checks: OffsetChecks
    paddings: Mapping[str, _ArrayPadding]
    write_checks: Sequence[WriteCheck]
    result_shapes: Sequence[Shape]

    def try_run(self, arguments: Mapping[str, Any]) -> tuple[torch.Tensor, ...] | None:
        """Run on padded `arguments`, and return the results at their actual shapes.

        Returns None, and writes nothing, if an extra iteration could change a result.
        """
        program, values = (
            self.executable.traced_program,
            self.executable.convert_arguments(arguments),
        )
        self.checks.check_arguments(arguments)
        table_arguments = dict(arguments)
        for argument in program.arguments:
            if padding := self.paddings.get(name := argument.name):
                values[name] = padded = padding.pad_array(values[name], len(argument.shape))
                has_words = padded.ndim > len(argument.shape)
                table_arguments[name] = padded.view(np.int64)[..., 0] if has_words else padded
        padded_tables = Tables(table_arguments)
        if not all(check.is_satisfied(padded_tables) for check in self.write_checks):
            return None
        results = list(self.executable.launch_for_torch(values, arguments))
        for position, shape in enumerate(self.result_shapes):
            if position not in program.updated.values():
                # Autograd forbids changing a view that a custom function returns.
                results[position] = (
                    results[position][_get_leading_block(shape)].contiguous().detach()
                )
        return tuple(results)

    def extend_results(self, executable: Executable) -> PaddedCall:
        """Return this call for `executable`, whose extra results keep their padded shapes."""
        assert isinstance(executable, JaxExecutable)
        extra_results = executable.source_program.results[len(self.result_shapes) :]
        shapes = [*self.result_shapes, *(x.type.static_shape for x in extra_results)]
        return replace(self, executable=executable, result_shapes=shapes)

    def try_run_backward(
        self, backward: Executable, requested: Sequence[str], arguments: Mapping[str, Any]
    ) -> list[torch.Tensor] | None:
        """Return the `requested` gradients from `backward`, which is derived from `executable`.

        Cotangents are padded with zeros, so the extra iterations add zero to each gradient, unless
        they multiply it by a NaN or an infinity. Returns None if they may have.
        """
        paddings = dict(self.paddings)
        for argument in backward.source_program.arguments:
            shape = tuple(getattr(arguments[argument.name], "shape", ()))
            if argument.name not in paddings and argument.shape not in (shape, ()):
                paddings[argument.name] = _ArrayPadding(shape, argument.type.static_shape, False)
        call = replace(self, paddings=paddings, result_shapes=()).extend_results(backward)
        if (padded_gradients := call.try_run(arguments)) is None:
            return None
        gradients = []
        for name, gradient in zip(requested, padded_gradients, strict=True):
            if padding := paddings.get(name):
                gradient = gradient.view(padding.padded_shape)[_get_leading_block(padding.shape)]
            elif not gradient.float().isfinite().all():
                return None
            gradients.append(gradient.reshape(arguments[name].shape))
        return gradients


def can_pad(host_traces: HostTracePair) -> bool:
    """Return whether each host operation keeps the actual values in its leading block."""
    return all(
        _preserves_leading_block(x, y, host_traces) for x, y in host_traces.bucket_values.items()
    )


def plan_padded_call(executable: Executable, proof: Proof) -> PaddedCall | None:
    """Return the call that pads to the shapes of `executable`, or None if padding is invalid."""
    assert isinstance(executable, JaxExecutable)
    actual, bucket = proof.host_traces.actual, proof.host_traces.bucket
    sequence_counts = {n for loop, n in actual.trip_counts.items() if n != bucket.trip_counts[loop]}
    if sequence_counts and not any(_find_ragged_loops(proof)):
        return None  # The extra iterations of a dense kernel would cost as much as the others.
    paddings = {
        name: _ArrayPadding(
            shape, padded_shape, len(shape) == 1 and shape[0] - 1 in sequence_counts
        )
        for name, shape in actual.logical_shapes.items()
        if (padded_shape := bucket.logical_shapes[name]) != shape
    }
    for argument in executable.traced_program.arguments:
        is_padded_update = argument.name in paddings and argument.name in executable.program.updated
        if is_padded_update and paddings[argument.name].padded_shape != argument.shape:
            return None  # The update is copied back in the argument's own shape.
    if (write_checks := build_write_checks(proof.actual_launches)) is None:
        return None
    result_shapes = [result.type.static_shape for result in actual.results]
    return PaddedCall(executable, proof.checks, paddings, write_checks, result_shapes)


def _find_ragged_loops(proof: Proof) -> Iterator[Loop]:
    for launch in proof.actual_launches:
        for loop in find_nodes(Loop, launch.kernel.effects):
            if get_static_range(loop) is None and find_nodes(Load, [loop.begin, loop.end]):
                yield loop


def _get_leading_block(shape: Shape) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def _preserves_leading_block(actual: Value, padded: Value, host_traces: HostTracePair) -> bool:
    shape, padded_shape = (
        _get_logical_shape(actual, host_traces.actual),
        _get_logical_shape(padded, host_traces.bucket),
    )
    if len(shape) != len(padded_shape):
        return False
    if not all(a == b or 0 < a < b for a, b in zip(shape, padded_shape, strict=True)):
        return False
    match actual, padded:
        case Reduce(_, operand, axis), Reduce(_, padded_operand):
            return operand.shape[axis] == padded_operand.shape[axis]
        case Dot(operand), Dot(padded_operand):
            return operand.shape[-1] == padded_operand.shape[-1]
        case Concat(parts, axis), Concat(padded_parts):
            leading_parts = zip(parts[:-1], padded_parts[:-1], strict=True)
            return all(a.shape[axis] == b.shape[axis] for a, b in leading_parts)
        case Reshape(operand), Reshape(padded_operand):
            operand_extents = _get_block_extents(
                _get_logical_shape(operand, host_traces.actual),
                _get_logical_shape(padded_operand, host_traces.bucket),
            )
            return operand_extents == _get_block_extents(shape, padded_shape)
    return True


def _get_logical_shape(value: Value, host_trace: HostTrace) -> Shape:
    if isinstance(value, Argument) and value.shape:
        return host_trace.logical_shapes[value.name]
    return value.type.static_shape


def _get_block_extents(shape: Shape, padded_shape: Shape) -> list[tuple[int, int]]:
    """Return `(size, padded_size)` of each padded axis, merged with the unpadded axes after it.

    Reshapes with equal extents have their leading blocks at the same flat positions.
    """
    extents = [(1, 1)]
    for size, padded_size in zip(shape, padded_shape, strict=True):
        if size == padded_size:
            extents[-1] = extents[-1][0] * size, extents[-1][1] * size
        else:
            extents.append((size, padded_size))
    return extents

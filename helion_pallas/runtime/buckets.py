"""Decide which torch calls share a program, so that changing batches seldom compile.

The first shapes that a kernel sees compile exactly. Later ones that differ only in token counts,
sequence count or page table width run on the program of their bucket. On the JAX targets that
costs a padded copy, so a shape that repeats often enough gets an exact program too. Triton code
reads those sizes at run time, and needs no copy.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from helion_pallas.frontend import (
    ArraySpec,
    HostTrace,
    KernelSource,
    trace_host_code,
    use_tracing_context,
)
from helion_pallas.ir.direct import has_prints
from helion_pallas.ir.graph import find_nodes
from helion_pallas.ir.host import Launch
from helion_pallas.ir.nodes import Type
from helion_pallas.runtime.arguments import Spec, convert_to_trace_arguments
from helion_pallas.runtime.bucket_sizes import (
    Specs,
    Variation,
    propose_padded_specs,
    propose_size_classes,
)
from helion_pallas.runtime.equivalence import (
    HostTracePair,
    have_equal_constants,
    match_host_traces,
    prove_equivalence,
)
from helion_pallas.runtime.executable import Executable
from helion_pallas.runtime.padding import PaddedCall, can_pad, plan_padded_call
from helion_pallas.runtime.runtime_sizes import bind_runtime_sizes, map_host_sizes

# The number of calls with one shape before it is compiled exactly. Each such compilation raises the
# threshold. Otherwise a model that repeats a shape in each layer would compile at every step.
SPECIALIZATION_THRESHOLD = 4
_MAX_SHAPE_GROUPS = _MAX_CACHED_HOST_TRACES = 64

type SpecKey = tuple[Spec, ...]
type Build = Callable[[Specs], Executable]


@dataclass
class _ShapeGroup:
    """Calls that may differ from the one with `first_specs` only in sizes that can be bucketed."""

    signature: Hashable
    first_specs: SpecKey
    variation: Variation = field(default_factory=Variation)
    specialization_threshold: int = SPECIALIZATION_THRESHOLD
    exact_specs: set[SpecKey] = field(default_factory=set)


class Buckets:
    """Groups the torch calls of one compiled kernel by shape, and selects a program for each."""

    def __init__(self, source: KernelSource, pads_arrays: bool) -> None:
        """Start with no calls.

        If `pads_arrays` is false, generated code reads sizes at run time.
        """
        self._source, self._pads_arrays = source, pads_arrays
        self._groups: list[_ShapeGroup] = []  # Most recently used first.
        self._get_cached_host_trace = functools.lru_cache(_MAX_CACHED_HOST_TRACES)(
            functools.partial(_try_host_trace, source)
        )

    def plan_call(self, specs: Specs, build: Build) -> Executable | BucketedCall:
        """Return the runner of the bucket for `specs` if it is equivalent, or else an exact one.

        `build` compiles the program for a set of specs.
        """
        signature, key = tuple(map(_erase_sizes, specs.values())), tuple(specs.values())
        groups = [group for group in self._groups if group.signature == signature]
        if any(key in group.exact_specs for group in groups):
            return build(specs)
        if groups and (actual := _try_host_trace(self._source, key)):
            for group in groups:
                if call := self._plan_in_group(group, specs, actual, build):
                    self._move_to_front(group)
                    return call
        executable = build(specs)
        self._move_to_front(_ShapeGroup(signature, key, exact_specs={key}))
        return executable

    def _move_to_front(self, group: _ShapeGroup) -> None:
        others = [other for other in self._groups if other is not group]
        self._groups = [group, *others][:_MAX_SHAPE_GROUPS]

    def _plan_in_group(
        self, group: _ShapeGroup, specs: Specs, actual: HostTrace, build: Build
    ) -> Executable | BucketedCall | None:
        first = self._get_cached_host_trace(group.first_specs)
        if first is None or not have_equal_constants(first, actual):
            return None
        if (variation := group.variation.include_call(first, actual)) is None:
            return None
        propose_specs = propose_padded_specs if self._pads_arrays else propose_size_classes
        for bucket_specs in propose_specs(specs, actual, variation):
            bucket = self._get_cached_host_trace(tuple(bucket_specs.values()))
            pair = bucket and match_host_traces(actual, bucket)
            if not pair or not self._is_host_code_shareable(pair):
                continue
            try:
                executable = build(bucket_specs)
            except Exception:  # An index may be out of bounds only at the bucket's sizes.
                return None
            launches = find_nodes(Launch, executable.traced_program.results)
            if self._pads_arrays and any(has_prints(x.kernel.effects) for x in launches):
                return None  # The padding would be printed too.
            if (proof := prove_equivalence(pair, executable.traced_program)) is None:
                return None
            call: Executable | BucketedCall | None = None
            if not self._pads_arrays:
                call = bind_runtime_sizes(executable, proof)
            elif padded_call := plan_padded_call(executable, proof):
                call = BucketedCall(padded_call, group, specs, build)
            if call:
                group.variation = variation
            return call
        return None

    def _is_host_code_shareable(self, pair: HostTracePair) -> bool:
        return can_pad(pair) if self._pads_arrays else map_host_sizes(pair) is not None


class BucketedCall:
    """Runs calls of one set of shapes with padding, then on an exact program if they repeat.

    The exact program is compiled after the group's `specialization_threshold` calls.
    """

    def __init__(self, call: PaddedCall, group: _ShapeGroup, specs: Specs, build: Build) -> None:
        self.program = call.executable.program
        self._call: PaddedCall | Executable = call
        self._group, self._specs, self._build = group, specs, build
        self._call_count = 0

    @property
    def current_call(self) -> PaddedCall | Executable:
        return self._call

    def run_on_torch(self, arguments: Mapping[str, Any]) -> tuple[torch.Tensor, ...]:
        return self.dispatch_call(PaddedCall.try_run, lambda x, y: x.run_on_torch(y), arguments)

    def dispatch_call[T](
        self,
        run_padded: Callable[[PaddedCall, Mapping[str, Any]], T | None],
        run_exact: Callable[[Executable, Mapping[str, Any]], T],
        arguments: Mapping[str, Any],
    ) -> T:
        """Count a call, and run it with `run_padded` or, if that returns None, with `run_exact`."""
        self._call_count += 1
        call = self._call
        if isinstance(call, PaddedCall):
            is_frequent = self._call_count >= self._group.specialization_threshold
            if not is_frequent and (results := run_padded(call, arguments)) is not None:
                return results
            call = self._compile_exact(is_frequent)
        return run_exact(call, arguments)

    def _compile_exact(self, is_frequent: bool) -> Executable:
        with use_tracing_context():
            if isinstance(self._call, PaddedCall):  # Another thread may have specialized it.
                self._call = self._build(self._specs)
                if is_frequent:
                    self._group.exact_specs.add(tuple(self._specs.values()))
                    self._group.specialization_threshold *= SPECIALIZATION_THRESHOLD
            return self._call


def _try_host_trace(source: KernelSource, specs: SpecKey) -> HostTrace | None:
    named_specs = dict(zip(source.signature.parameters, specs, strict=True))
    try:
        return trace_host_code(source, convert_to_trace_arguments(named_specs))
    except Exception:
        # Host code may raise for a bucket's sizes. If it also raises for the call's own sizes, the
        # full trace reports that error.
        return None


def _erase_sizes(spec: Spec) -> Spec:
    if not isinstance(spec, ArraySpec):
        return spec
    return replace(spec, type=Type(spec.type.dtype, (0,) * len(spec.type.shape)))

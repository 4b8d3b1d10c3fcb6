"""Run a call on the Triton program of its size class, with the actual arrays.

Generated host code reads a size from an argument that has it, or else from a keyword parameter
whose default is the compiled size. Beyond what `equivalence` proves, this needs each compiled size
to stand for one actual size, wherever it appears.
"""

import copy
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from helion_pallas.errors import Location
from helion_pallas.ir.graph import find_nodes, walk_nodes
from helion_pallas.ir.host import DirectLaunch, Launch, Uninitialized
from helion_pallas.ir.indices import get_static_range
from helion_pallas.ir.nest import AttentionLoopNest, get_trip_count
from helion_pallas.ir.nodes import Dim, Iota, Loop, Value, Var
from helion_pallas.runtime.derivatives import Derivative
from helion_pallas.runtime.equivalence import HostTracePair, Proof
from helion_pallas.runtime.executable import Executable
from helion_pallas.runtime.offsets import OffsetChecks

type SizePair = tuple[Dim, Dim]
"""A compiled size and an actual one."""


class RuntimeSizes(NamedTuple):
    """The actual sizes at which a compiled program runs, each paired with its compiled size."""

    pairs: list[SizePair]
    trip_counts: dict[Location, tuple[int, int]]
    """The actual and the compiled trip count of each top-level loop."""
    derived: dict[Executable, Executable | None]
    """The cached results of `bind_derived_sizes`."""


def map_host_sizes(host_traces: HostTracePair) -> dict[Dim, Dim] | None:
    """Map each compiled size in host code to its actual size. Returns None if one is ambiguous."""
    return _build_size_map(_find_host_sizes(host_traces))


def bind_runtime_sizes(executable: Executable, proof: Proof) -> Executable | None:
    """Return a copy of `executable` that takes and checks the unpadded arrays, or None."""
    actual, bucket = proof.host_traces.actual, proof.host_traces.bucket
    pairs = [*_find_host_sizes(proof.host_traces)]
    for launch, actual_launch in proof.actual_launches.items():
        for buffer, actual_buffer in zip(launch.buffers, actual_launch.buffers, strict=True):
            pairs += zip(buffer.shape, actual_buffer.shape, strict=True)
    trip_counts = {x: (count, bucket.trip_counts[x]) for x, count in actual.trip_counts.items()}
    return _bind_sizes(executable, RuntimeSizes(pairs, trip_counts, {}), proof.checks)


def bind_derived_sizes(
    derived: Executable, primal: Executable, derivative: Derivative
) -> Executable | None:
    """Return the executable `derived` bound to the run-time sizes of `primal`, or None.

    `derived` is the forward or a backward of `derivative`. It can be bound if its host code has
    only the sizes of `primal` and of scratch arrays, and only outermost loops vary in trip count.
    """
    runtime_sizes: RuntimeSizes | None = primal.runtime_sizes
    if runtime_sizes is None:
        return derived
    if derived not in runtime_sizes.derived:
        fixed_pairs = [(size, size) for size in derivative.differentiation.fixed_sizes]
        extended = runtime_sizes._replace(pairs=[*runtime_sizes.pairs, *fixed_pairs])
        is_forward = derived is derivative.forward
        bound = _bind_sizes(derived, extended, primal.checks if is_forward else derived.checks)
        is_valid = bound is not None and _has_only_runtime_sizes(derived, dict(extended.pairs))
        runtime_sizes.derived[derived] = bound if is_valid else None
    return runtime_sizes.derived[derived]


def _has_only_runtime_sizes(executable: Executable, sizes: dict[Dim, Dim]) -> bool:
    host_nodes = list(walk_nodes(executable.source_program.results))
    host_shapes = (node.shape for node in host_nodes if isinstance(node, Value))
    if not all(size in sizes or size == 1 for shape in host_shapes for size in shape):
        return False
    varying_sizes = {size for size, actual_size in sizes.items() if size != actual_size}
    for launch in (node for node in host_nodes if isinstance(node, Launch)):
        for node in walk_nodes(launch.kernel.effects):
            if isinstance(node, Loop) and (span := get_static_range(node)):
                is_grid = node in launch.kernel.effects and isinstance(node.index, Var)
                if len(span) in varying_sizes and not is_grid:
                    return False
            elif isinstance(node, Iota) and node.size in varying_sizes:
                return False
    return True


def _bind_sizes(
    executable: Executable, runtime_sizes: RuntimeSizes, checks: OffsetChecks
) -> Executable | None:
    pairs = [*runtime_sizes.pairs]
    allocations = set(find_nodes(Uninitialized, executable.traced_program.results))
    for scratch in set(find_nodes(Uninitialized, executable.program.results)) - allocations:
        pairs += [(size, size) for size in scratch.shape[1:]]
    for launch in find_nodes(Launch, executable.program.results):
        if isinstance(launch, DirectLaunch):
            continue
        nest, location = AttentionLoopNest.from_kernel(launch.kernel), launch.kernel.location
        count, bucket_count = runtime_sizes.trip_counts[location]
        # The grid's outermost axis is the slowest-varying one of whichever loop it is merged into.
        sequence_count = get_trip_count(nest.sequences)
        if count == bucket_count:
            pairs.append((sequence_count, sequence_count))
        elif sequence_count % bucket_count or get_trip_count(nest.heads) % bucket_count == 0:
            return None  # The number of heads is compiled in.
        else:
            pairs.append((sequence_count, sequence_count // bucket_count * count))
    if (sizes := _build_size_map(pairs)) is None:
        return None
    parameters = inspect.signature(executable.function).parameters.values()
    keywords = {x.name: sizes[x.default] for x in parameters if x.default in sizes}
    bound = copy.copy(executable)
    bound.function = functools.partial(executable.function, **keywords)
    bound.checks, bound.runtime_sizes = checks, runtime_sizes
    return bound


def _find_host_sizes(host_traces: HostTracePair) -> Iterator[SizePair]:
    actual, bucket = host_traces.actual, host_traces.bucket
    for value, bucket_value in host_traces.bucket_values.items():
        yield from zip(bucket_value.shape, value.shape, strict=True)
    for name, shape in actual.logical_shapes.items():
        yield from zip(bucket.logical_shapes[name], shape, strict=False)
    for loop, count in actual.trip_counts.items():
        yield bucket.trip_counts[loop], count


def _build_size_map(pairs: Iterable[SizePair]) -> dict[Dim, Dim] | None:
    distinct_pairs = {(1, 1), *pairs}
    sizes = dict(distinct_pairs)
    return sizes if len(sizes) == len(distinct_pairs) else None

"""Propose the argument shapes of a call's bucket.

These are heuristics. `equivalence` verifies a proposal, so a bad one costs only an exact compile.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import sympy

from helion_pallas.errors import Location
from helion_pallas.frontend import ArraySpec, HostTrace
from helion_pallas.ir.nodes import Type
from helion_pallas.runtime.arguments import Spec

_MIN_TOKEN_BUCKET = 256
# All token axes share one bucket size, to limit the number of programs. An axis that is this many
# times shorter than that size gets a smaller bucket.
_TOKEN_BUCKET_RATIO = 16
# Sequence buckets grow by 4 up to this size, and then by 2, to limit the memory of their padding.
_MAX_COARSE_SEQUENCE_BUCKET = 256
_MIN_SEQUENCE_BUCKET = 16
# Triton's size classes only select tile sizes and split counts, so they are coarser.
_SEQUENCE_CLASS_RATIO, _LENGTH_CLASS_RATIO = 4, 16
_MAX_PROPOSALS = 3

type Specs = Mapping[str, Spec]
type Axis = tuple[str, int]
"""An argument, and an axis of its logical shape."""


@dataclass(frozen=True)
class Variation:
    """The sizes that have changed between calls."""

    loops: frozenset[Location] = frozenset()
    """The device loops whose trip count, the sequence count, has changed."""
    axes: frozenset[Axis] = frozenset()
    """The argument axes whose size has changed."""
    independent_axes: frozenset[Axis] = frozenset()
    """The `axes` whose size is neither a fixed multiple of the sequence count nor one more."""
    offset_axes: frozenset[Axis] = frozenset()
    """The `axes` whose size has always been the sequence count plus one."""

    def include_call(self, first: HostTrace, actual: HostTrace) -> Variation | None:
        """Return this variation, extended by the sizes in which call `actual` differs from `first`.

        Returns None if no bucket fits `actual`.
        """
        first_sizes, sizes = _get_axis_sizes(first), _get_axis_sizes(actual)
        if first_sizes.keys() != sizes.keys():
            return None
        changed_loops = {x for x, n in actual.trip_counts.items() if n != first.trip_counts[x]}
        axes = self.axes | {axis for axis, size in sizes.items() if size != first_sizes[axis]}
        extended = Variation(self.loops | changed_loops, axes)
        first_count, count = map(extended.get_sequence_count, (first, actual))
        if not count or not all(sizes[axis] for axis in axes):
            return None

        independent_axes, offset_axes = set(self.independent_axes), set[Axis]()
        for axis in axes - self.independent_axes:
            size, first_size = sizes[axis], first_sizes[axis]
            if size - count == first_size - first_count == 1:
                offset_axes.add(axis)
            elif size % count or first_size != size // count * first_count:
                independent_axes.add(axis)
        return Variation(extended.loops, axes, frozenset(independent_axes), frozenset(offset_axes))

    def get_sequence_count(self, host_trace: HostTrace) -> int:
        return max(
            (host_trace.trip_counts[x] for x in self.loops or host_trace.trip_counts), default=0
        )


def propose_padded_specs(specs: Specs, actual: HostTrace, variation: Variation) -> Iterator[Specs]:
    """Yield candidate specs with the shapes to which the JAX targets pad the arguments."""
    count, sizes = variation.get_sequence_count(actual), _get_axis_sizes(actual)
    if count <= _MAX_COARSE_SEQUENCE_BUCKET:
        bucket_count = _round_up(count, _MIN_SEQUENCE_BUCKET, 4)
    else:
        bucket_count = _round_up(count, 1, 2)
    bucket_sizes = _resize_sequence_axes(actual, variation, bucket_count)
    longest = max((sizes[axis] for axis in variation.independent_axes), default=0)
    for axis in variation.independent_axes:
        bucket_size = _round_up(longest, _MIN_TOKEN_BUCKET, 2)
        while bucket_size // _TOKEN_BUCKET_RATIO >= max(sizes[axis], _MIN_TOKEN_BUCKET):
            bucket_size //= _TOKEN_BUCKET_RATIO
        bucket_sizes[axis] = bucket_size
    yield _resize_specs(specs, actual, bucket_sizes)


def propose_size_classes(specs: Specs, actual: HostTrace, variation: Variation) -> Iterator[Specs]:
    """Yield candidate specs for Triton, whose sizes are upper bounds on the actual sizes.

    Generated code distinguishes sizes by value, so each is a distinct prime. One may still equal
    a size that host code derives from the fixed ones, which the next proposal avoids.
    """
    count, sizes = variation.get_sequence_count(actual), _get_axis_sizes(actual)
    reserved_sizes = {size for axis, size in sizes.items() if size and axis not in variation.axes}

    def reserve_prime_above(bound: int) -> int:
        prime = sympy.nextprime(bound)
        while any(size % prime == 0 for size in reserved_sizes):
            prime = sympy.nextprime(prime)
        reserved_sizes.add(prime)
        return int(prime)

    count_class = count
    if variation.loops:
        count_class = _round_up(count, _SEQUENCE_CLASS_RATIO, _SEQUENCE_CLASS_RATIO)
    for _ in range(_MAX_PROPOSALS):
        bucket_count = reserve_prime_above(count_class) if variation.loops else count
        bucket_sizes = _resize_sequence_axes(actual, variation, bucket_count)
        prime_by_size: dict[tuple[int, bool], int] = {}
        for axis in sorted(variation.independent_axes):
            size, (name, position) = sizes[axis], axis
            spec = specs[name]
            assert isinstance(spec, ArraySpec)
            is_table_width = position > 0 and not spec.type.dtype.is_float
            if is_table_width:
                bound = _round_up(size, _LENGTH_CLASS_RATIO, _LENGTH_CLASS_RATIO)
            elif size <= count_class:  # A decode, with one token for each sequence.
                bound = count_class
            else:
                bound = _round_up(max(size, _MIN_TOKEN_BUCKET), count_class, _LENGTH_CLASS_RATIO)
            if (size, is_table_width) not in prime_by_size:
                prime_by_size[size, is_table_width] = reserve_prime_above(bound)
            bucket_sizes[axis] = prime_by_size[size, is_table_width]
        yield _resize_specs(specs, actual, bucket_sizes)


def _round_up(size: int, smallest: int, ratio: int) -> int:
    """Return the least `smallest * ratio**n`, for an integer n >= 0, that is at least `size`."""
    terms = (smallest * ratio**exponent for exponent in itertools.count())
    return next(term for term in terms if term >= size)


def _get_axis_sizes(host_trace: HostTrace) -> dict[Axis, int]:
    shapes = host_trace.logical_shapes.items()
    return {(name, axis): size for name, shape in shapes for axis, size in enumerate(shape)}


def _resize_sequence_axes(
    actual: HostTrace, variation: Variation, bucket_count: int
) -> dict[Axis, int]:
    """Return the size of each axis that depends on the sequence count, for `bucket_count`."""
    count, sizes = variation.get_sequence_count(actual), _get_axis_sizes(actual)
    return {
        axis: bucket_count + 1
        if axis in variation.offset_axes
        else sizes[axis] // count * bucket_count
        for axis in variation.axes - variation.independent_axes
    }


def _resize_specs(specs: Specs, actual: HostTrace, bucket_sizes: Mapping[Axis, int]) -> Specs:
    resized_specs = dict(specs)
    for name, logical_shape in actual.logical_shapes.items():
        spec = specs[name]
        assert isinstance(spec, ArraySpec)
        shape = tuple(bucket_sizes.get((name, x), size) for x, size in enumerate(logical_shape))
        shape = (math.prod(shape),) if len(spec.type.shape) == 1 else shape
        resized_specs[name] = replace(spec, type=Type(spec.type.dtype, shape))
    return resized_specs

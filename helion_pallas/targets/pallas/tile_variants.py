"""Choose the variants of a kernel's loop body, and the unroll factor of each one's head loop.

A variant is a copy of the body for one outer and one inner tile size. Unrolling hides the latency
of its matmuls but multiplies its code, so code goes to the variants that are expected to do the
work. Lengths are run-time data: unless they are constant, they are assumed to be exponentially
distributed about the mean that the shapes give. The choice never affects a result.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from helion_pallas.chips import round_up
from helion_pallas.ir.nest import AttentionLoopNest, get_trip_count
from helion_pallas.ir.nodes import Loop
from helion_pallas.targets.nest_ranges import (
    estimate_mean_length,
    get_max_length,
    get_static_length,
)

# The outer and the inner tile size.
type TileShape = tuple[int, int]

_QUANTILE_COUNT = 32
# The budget of tile elements over all unrolled heads, for a variant that does all the work. Scaling
# it by the square root of a variant's share of the work minimizes latency for a given total code
# size.
_UNROLLED_ELEMENTS = 2**21
_MAX_UNROLL = 16
# A fully unrolled single-trip variant also overlaps the relayouts before and after its head loop.
_SINGLE_TRIP_WEIGHT = 4
# A single-trip variant with a smaller share of the work than this is omitted.
_MIN_SINGLE_TRIP_SHARE = 0.01
# Lower bounds on the shares of the largest outer tile, for what the mean length cannot predict:
# one long sequence among short ones, and a mask whose edges cut many tiles.
_MIN_FULL_TILE_SHARE = 1 / 4
_MIN_MASKED_TILE_SHARE = 1 / 16


class TileVariants(NamedTuple):
    """The unroll factor of the head loop, by tile shape, in each function of the inner loop."""

    single_trip: Mapping[TileShape, int] = frozendict()
    full: Mapping[TileShape, int] = frozendict()
    partial: Mapping[TileShape, int] = frozendict()

    @property
    def single_trip_sizes(self) -> tuple[int, ...]:
        return tuple(sorted({inner_size for _, inner_size in self.single_trip}))


def select_tile_variants(
    nest: AttentionLoopNest,
    outer_sizes: Sequence[int],
    inner_sizes: Sequence[int],
    single_trip_sizes: Sequence[int],
) -> TileVariants:
    """Return the variants for these tile sizes, with the frequently used `single_trip_sizes`."""
    if nest.inner is None:
        return TileVariants()
    shares = _estimate_work_shares(nest, nest.inner, outer_sizes, inner_sizes, single_trip_sizes)
    single_trip_sizes = [
        size
        for size in single_trip_sizes
        if sum(shares["single_trip", x, size] for x in outer_sizes) >= _MIN_SINGLE_TRIP_SHARE
    ]
    shares = _estimate_work_shares(nest, nest.inner, outer_sizes, inner_sizes, single_trip_sizes)
    head_count = get_trip_count(nest.heads)

    def select_unrolls(kind: str, sizes: Sequence[int], min_share: float) -> dict[TileShape, int]:
        unrolls = {}
        for shape in itertools.product(outer_sizes, sizes):
            share = shares[kind, *shape]
            if kind == "single_trip":
                share *= _SINGLE_TRIP_WEIGHT
            if shape[0] == outer_sizes[0]:
                share = max(share, min_share)
            ideal_unroll = _UNROLLED_ELEMENTS * math.sqrt(share) / math.prod(shape)
            unrolls[shape] = _round_unroll(ideal_unroll, head_count)
        return unrolls

    min_partial_share = _MIN_MASKED_TILE_SHARE if nest.inner.sparsity else 0
    return TileVariants(
        select_unrolls("single_trip", single_trip_sizes, 0),
        select_unrolls("full", inner_sizes[:1], _MIN_FULL_TILE_SHARE),
        select_unrolls("partial", inner_sizes[1:] or inner_sizes, min_partial_share),
    )


def _round_unroll(ideal_unroll: float, head_count: int) -> int:
    """Return the divisor of `head_count` whose ratio to `ideal_unroll` is nearest to 1."""
    divisors = [n for n in range(1, _MAX_UNROLL + 1) if head_count % n == 0]
    return min(divisors, key=lambda n: abs(math.log(n / max(ideal_unroll, 1))))


def _estimate_work_shares(
    nest: AttentionLoopNest,
    inner: Loop,
    outer_sizes: Sequence[int],
    inner_sizes: Sequence[int],
    single_trip_sizes: Sequence[int],
) -> dict[tuple[str, int, int], float]:
    """Return the fraction of all tile elements in each variant, by its kind and its two sizes."""

    def count_inner_tiles(length: int, outer_size: int) -> Iterator[tuple[str, int, float]]:
        """Yield the kind, the size and the expected count of the inner tiles of one outer tile."""
        if single_trip_sizes and length <= single_trip_sizes[-1]:
            size = next(size for size in single_trip_sizes if size >= length)
            # A mask can leave any smaller size too.
            sizes = [x for x in single_trip_sizes if x == size or (inner.sparsity and x < size)]
            for size in sizes:
                yield "single_trip", size, 1 / len(sizes)
            return
        partial_sizes = inner_sizes[1:] or inner_sizes
        full_count, remainder = divmod(length, inner_sizes[0])
        nonempty_fraction = 1.0
        if inner.sparsity:  # As under a causal mask.
            nonempty_fraction = 0.5
            yield "partial", partial_sizes[0], outer_size / partial_sizes[0]
        yield "full", inner_sizes[0], nonempty_fraction * full_count
        for size, count in _count_tiles(remainder, partial_sizes):
            yield "partial", size, nonempty_fraction * count

    outer_lengths, inner_lengths = _sample_lengths(nest.outer, nest), _sample_lengths(inner, nest)
    # In half of the pairs the two lengths are at the same quantile, as in self-attention. In the
    # others they are unrelated: 13 is coprime to the number of quantiles.
    pairs = [
        (outer_length, inner_lengths[index * stride % _QUANTILE_COUNT])
        for stride in (1, 13)
        for index, outer_length in enumerate(outer_lengths)
    ]
    elements: dict[tuple[str, int, int], float] = defaultdict(float)
    for outer_length, inner_length in pairs:
        for outer_size, outer_count in _count_tiles(outer_length, outer_sizes):
            for kind, size, count in count_inner_tiles(inner_length, outer_size):
                elements[kind, outer_size, size] += outer_count * outer_size * count * size
    total = sum(elements.values())
    return defaultdict(float, {variant: count / total for variant, count in elements.items()})


def _sample_lengths(loop: Loop, nest: AttentionLoopNest) -> list[int]:
    """Return evenly spaced quantiles of the length of `loop`, in ascending order."""
    if length := get_static_length(loop, nest):
        return [length] * _QUANTILE_COUNT
    mean, max_length = estimate_mean_length(loop, nest), get_max_length(loop, nest)
    probabilities = ((i + 0.5) / _QUANTILE_COUNT for i in range(_QUANTILE_COUNT))
    return [max(min(round(-mean * math.log1p(-p)), max_length), 1) for p in probabilities]


def _count_tiles(length: int, tile_sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield each of the descending `tile_sizes`, with its count in the tiles of `length` rows."""
    remainder = round_up(length, tile_sizes[-1])
    for size in tile_sizes:
        count, remainder = divmod(remainder, size)
        yield size, count

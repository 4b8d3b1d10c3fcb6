"""List the legal orders of a kernel's outermost parallel loops."""

import itertools
from collections.abc import Iterator, Sequence

from helion_pallas.analysis.dependences import IteratorType, infer_iterator_types
from helion_pallas.ir.graph import replace_effects
from helion_pallas.ir.nodes import Kernel, Loop

# The number of orders grows with the factorial of this.
_MAX_BAND_SIZE = 4


def list_loop_orders(kernel: Kernel) -> Iterator[Kernel]:
    """Yield `kernel`, and then a copy for each other legal order of its parallel band.

    The band is the outermost perfect nest of parallel loops. Only its innermost `_MAX_BAND_SIZE`
    loops move, and each stays inside the loops that its bounds depend on.
    """
    yield kernel
    band = _find_parallel_band(kernel)
    fixed_loops, movable_loops = band[:-_MAX_BAND_SIZE], band[-_MAX_BAND_SIZE:]
    for order in itertools.islice(itertools.permutations(movable_loops), 1, None):
        if not _are_bounds_in_scope(order):
            continue
        effects = band[-1].effects
        for loop in reversed([*fixed_loops, *order]):
            effects = (loop.replace(effects=effects),)
        yield replace_effects(kernel, effects)


def _find_parallel_band(kernel: Kernel) -> list[Loop]:
    iterator_types = infer_iterator_types(kernel)
    band: list[Loop] = []
    effects = kernel.effects
    while len(effects) == 1 and isinstance(loop := effects[0], Loop):
        if (
            iterator_types[loop.index] is not IteratorType.PARALLEL
            or loop.iter_args
            or loop.sparsity
        ):
            break
        band.append(loop)
        effects = loop.effects
    return band


def _are_bounds_in_scope(order: Sequence[Loop]) -> bool:
    pairs = itertools.combinations(order, 2)
    return all(inner.index not in outer.begin.free | outer.end.free for outer, inner in pairs)

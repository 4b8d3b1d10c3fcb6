"""A greedy local search, for cost functions that are expensive to evaluate."""

from collections.abc import Callable, Hashable, Iterable


def run_local_search[Point: Hashable](
    starts: Iterable[Point],
    get_neighbors: Callable[[Point], Iterable[Point]],
    get_cost: Callable[[Point], float],
) -> dict[Point, float]:
    """Search from `starts` for a local minimum, and return the cost of every evaluated point.

    Each step evaluates one new neighbour of the best point so far. The search ends when all the
    neighbours of the best point have been evaluated.
    """
    costs = {point: get_cost(point) for point in starts}
    while True:
        best = min(costs, key=costs.__getitem__)
        candidates = [point for point in get_neighbors(best) if point not in costs]
        if not candidates:
            return costs
        costs[candidates[0]] = get_cost(candidates[0])

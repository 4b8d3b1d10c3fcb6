"""Search a kernel's iterations for one at which a check fails, in batches of bounded size."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from helion_pallas.ir.nodes import Const, Node, Value, Var
from helion_pallas.runtime.host_tables import Evaluator, Point, Points, Tables, UndecidableError
from helion_pallas.runtime.scalarize import Ranges, Scalarizer, sort_variables

_BATCH_SIZE = 2**16
_MAX_TRIP_COUNT = 2**26  # Only a loop that indexes no array directly can exceed it.


class IterationSpace:
    """Enumerates the iterations of nested loops over `variables`, which are outermost first."""

    def __init__(self, variables: Sequence[Var], ranges: Ranges) -> None:
        self._loops = [(x, [Evaluator(bound) for bound in ranges[x]]) for x in variables]

    def iterate_batches(self, points: Points, tables: Tables, depth: int = 0) -> Iterator[Points]:
        """Yield batches of `points` combined with each iteration of the loops from `depth` on."""
        if depth == len(self._loops):
            yield points
            return
        variable, bounds = self._loops[depth]
        begin, end = (bound.compute_value(points, tables) for bound in bounds)
        for batch in _expand_points(points, variable, begin, end):
            yield from self.iterate_batches(batch, tables, depth + 1)


def _expand_points(
    points: Points, variable: Var, begin: np.ndarray, end: np.ndarray
) -> Iterator[Points]:
    """Yield batches of `points`, each repeated for every `variable` in `[begin, end)`."""
    if not points:
        begin_index, end_index = begin.item(), end.item()
        for first in range(begin_index, end_index, _BATCH_SIZE):
            yield {variable: np.arange(first, min(first + _BATCH_SIZE, end_index))}
        return
    counts = np.empty(len(next(iter(points.values()))), np.int64)
    np.minimum(np.maximum(end - begin, 0), _MAX_TRIP_COUNT, out=counts)
    stops = counts.cumsum()
    starts, total = stops - counts, int(stops[-1])
    for first in range(0, total, _BATCH_SIZE):
        last = min(first + _BATCH_SIZE, total)
        if total > _BATCH_SIZE:
            counts = stops.clip(first, last) - starts.clip(first, last)
        batch = {name: values.repeat(counts) for name, values in points.items()}
        batch[variable] = np.arange(first, last) + (begin - starts).repeat(counts)
        yield batch


class _Conjunction:
    """A search for an iteration at which all `conditions` hold.

    Each condition is evaluated only at the points that satisfy the preceding conditions.
    """

    def __init__(self, conditions: Iterable[Value], ranges: Ranges) -> None:
        self._stages = []
        bound_variables: set[Node] = set()
        for condition in conditions:
            variables = sort_variables(condition.free, ranges)
            space = IterationSpace([x for x in variables if x not in bound_variables], ranges)
            self._stages.append((space, Evaluator(condition)))
            bound_variables.update(variables)

    def find_point(self, points: Points, tables: Tables, stage: int = 0) -> Points | None:
        """Return an iteration that satisfies the conditions from `stage` on, or None."""
        if stage == len(self._stages):
            return {variable: values[0] for variable, values in points.items()}
        space, condition = self._stages[stage]
        for batch in space.iterate_batches(points, tables):
            is_selected = condition.compute_value(batch, tables)
            if not np.count_nonzero(is_selected):
                continue
            if is_selected.ndim:
                batch = {variable: values[is_selected] for variable, values in batch.items()}
            if (point := self.find_point(batch, tables, stage + 1)) is not None:
                return point
        return None


@dataclass(frozen=True, eq=False)
class Check:
    """One input check, which fails at an iteration where all `conditions` hold.

    The failure counts only if all guards of one conjunction from `find_guards` also hold there.
    `ranges` has the bounds of each loop variable, and `format_message` formats the error.
    """

    conditions: Sequence[Value]
    """Boolean scalars. The first is evaluated on every call, so it has the fewest variables."""
    ranges: Ranges
    find_guards: Callable[[], list[list[Value]]]
    format_message: Callable[[Point], str]
    range_overrides: Ranges | None = None
    """Narrower ranges for variables that the first condition does not have."""

    @functools.cached_property
    def _conjunctions(self) -> list[_Conjunction]:
        conjunctions = self.find_guards()
        ranges = {**self.ranges, **(self.range_overrides or {})}
        return [_Conjunction([*self.conditions, *guards], ranges) for guards in conjunctions]

    def check_tables(self, tables: Tables) -> None:
        """Raise `ValueError` if the check fails for the contents of `tables`."""
        for conjunction in self._conjunctions:
            with contextlib.suppress(UndecidableError):
                if (variables := conjunction.find_point({}, tables)) is not None:
                    raise ValueError(self.format_message(Point(variables, tables)))


class CheckGroup:
    """Checks whose first conditions have the same variables, and so share one evaluation."""

    def __init__(self, checks: Sequence[Check], scalarizer: Scalarizer) -> None:
        self._checks = checks
        conditions = dict.fromkeys(check.conditions[0] for check in checks)
        may_fail = functools.reduce(
            functools.partial(scalarizer.apply_op, "bitwise_or"), conditions
        )
        variables = sort_variables(may_fail.free, scalarizer.ranges)
        self._space = IterationSpace(variables, scalarizer.ranges)
        fixed_points = None
        if 0 < math.prod(_get_trip_count(*scalarizer.ranges[x]) for x in variables) <= _BATCH_SIZE:
            (fixed_points,) = self._space.iterate_batches({}, Tables({}))
            self._space = IterationSpace([], {})
        self._may_fail = Evaluator(may_fail, fixed_points)

    def check_tables(self, tables: Tables) -> None:
        """Raise `ValueError` if a check of the group fails for the contents of `tables`."""
        try:
            for points in self._space.iterate_batches({}, tables):
                if np.count_nonzero(self._may_fail.compute_value(points, tables)):
                    break
            else:
                return
        except UndecidableError:
            pass  # Some of the checks may need only the tables that are on the host.
        for check in self._checks:
            check.check_tables(tables)


def group_checks(checks: Iterable[Check], scalarizer: Scalarizer) -> list[CheckGroup]:
    groups = defaultdict(list)
    for check in checks:
        variables = sort_variables(check.conditions[0].free, scalarizer.ranges)
        groups[frozenset(variables)].append(check)
    return [CheckGroup(group, scalarizer) for group in groups.values()]


def _get_trip_count(begin: Value, end: Value) -> float:
    if isinstance(begin, Const) and isinstance(end, Const):
        return max(end.value - begin.value, 0)
    return math.inf

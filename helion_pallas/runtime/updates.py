"""Update a torch argument in place outside XLA, which would copy the whole array.

The program is split at the update. The first part returns the new rows and their indices, NumPy
scatters them, and the second part reads the updated argument.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from helion_pallas.ir.graph import substitute_nodes
from helion_pallas.ir.host import Argument, Program, ScatterRows, reshape_array, strip_reshapes
from helion_pallas.ir.nodes import Value


class SplitProgram(NamedTuple):
    """A program split into the computation of its row scatters, and the rest."""

    updates: Program
    """Returns the row indices, then the rows, for each of `names` in turn."""
    names: list[str]
    """The name of the argument that each scatter updates."""
    remainder: Program
    """Returns the results that are not updated arguments."""


def split_at_cache_update(program: Program) -> SplitProgram:
    """Split `program`, a result of `lower_scatters`, at the row scatters into its arguments."""
    arguments = {argument.name: argument for argument in program.arguments}
    scatters_by_name = {
        name: [*_find_scatters(program.results[i])] for name, i in program.updated.items()
    }
    scatter_operands = [
        x
        for scatters in scatters_by_name.values()
        for scatter in scatters
        for x in (scatter.destinations, scatter.rows)
    ]
    updated_values = {
        scatters[-1]: reshape_array(arguments[name], scatters[-1].type.static_shape)
        for name, scatters in scatters_by_name.items()
        if scatters
    }
    other_results = [x for i, x in enumerate(program.results) if i not in program.updated.values()]
    template = program._replace(returns_tuple=True, updated={})
    return SplitProgram(
        template._replace(results=tuple(scatter_operands)),
        [name for name, scatters in scatters_by_name.items() for _ in scatters],
        template._replace(results=substitute_nodes(other_results, updated_values)),
    )


def has_only_row_scatters(program: Program) -> bool:
    """Return whether every update of an argument is a row scatter, so `program` can be split."""

    def get_scatter_target(value: Value) -> Value:
        value = strip_reshapes(value)
        return get_scatter_target(value.target) if isinstance(value, ScatterRows) else value

    return all(
        isinstance(get_scatter_target(program.results[i]), Argument)
        for i in program.updated.values()
    )


def _find_scatters(value: Value) -> Iterator[ScatterRows]:
    """Yield the scatters that produce `value`, in program order."""
    if isinstance(scatter := strip_reshapes(value), ScatterRows):
        yield from _find_scatters(scatter.target)
        yield scatter


def scatter_rows(target: np.ndarray, destinations: np.ndarray, rows: np.ndarray) -> None:
    """Set row `destinations[i]` of `target` to `rows[i]` in place, unless it is out of bounds.

    `destinations` has shape `[N]` and `rows` has `[N, ...]`. `target` is viewed as `[-1, ...]`.
    """
    slots = target.reshape(-1, *rows.shape[1:])
    # The cast to unsigned makes a negative index out of bounds.
    is_in_bounds = destinations.astype(np.uint32) < len(slots)
    if np.count_nonzero(is_in_bounds) < len(destinations):
        destinations, rows = destinations[is_in_bounds], rows[is_in_bounds]
    slots[destinations] = rows

"""The split of a list of steps between two TensorCores, at the outer block that halves the work.

Each core finds the same split by itself, so the cores never communicate.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from helion_pallas.targets.pallas.support.steps import Step, Steps, select_tree
from helion_pallas.targets.support.tiles import Index

# Sums of work saturate here, so that twice this is a target that no sum reaches.
MAX_WORK = 2**29
# The fixed costs of one sequence in a step, as additional outer and inner rows.
ROW_OVERHEADS = (64, 128)


class StepBoundary(NamedTuple):
    """The point before outer block `outer_block` of `sequence`.

    Attributes:
        work: The estimated work of the steps before it.
        written_rows: For each output, the end of the last row that those steps store.
        is_ordered: 1 if each of those steps stores only after the rows of all earlier ones.
    """

    sequence: Index
    outer_block: Index
    work: Index
    written_rows: list[Index]
    is_ordered: Index


def estimate_work(steps: Steps, step: Step) -> Index:
    """Return the pairs of outer and inner rows in `step`, in units of 1,024."""
    group, (outer_overhead, inner_overhead) = step.group, ROW_OVERHEADS
    sequence_count = lax.max(group.stop - group.first, 1)
    outer_rows = steps.outer.get_block(group.outer[0], step.outer_block).rows
    inner_rows = steps.inner.get_block(group.inner[0], step.inner_block).rows
    total_outer_rows = outer_rows + outer_overhead * sequence_count
    return (total_outer_rows * (lax.div(inner_rows, sequence_count) + inner_overhead)) >> 10


def find_step_boundary(steps: Steps, target_work: Index) -> StepBoundary:
    """Return the boundary between outer blocks whose work is nearest to `target_work`."""

    def is_unfinished(state: tuple[Step, StepBoundary, StepBoundary, Index]) -> Any:
        step, _, _, is_past_target = state
        return steps.is_in_range(step) & (is_past_target == 0)

    def visit_step(
        state: tuple[Step, StepBoundary, StepBoundary, Index],
    ) -> tuple[Step, StepBoundary, StepBoundary, Index]:
        step, current, nearest, _ = state
        is_ordered, written_rows = current.is_ordered > 0, []
        for output, written in zip(steps.outer.outputs, current.written_rows, strict=True):
            extents, is_first = step.group.outer, step.inner_step == 0
            rows = steps.outer.get_dma_rows(extents, output, step.outer_block, is_first)
            is_ordered &= (rows.rows == 0) | (rows.start >= written)
            written_rows.append(lax.max(written, lax.select(rows.rows > 0, rows.stop, 0)))
        work = lax.min(current.work + estimate_work(steps, step), MAX_WORK)
        step = steps.advance(step)
        current = StepBoundary(
            step.group.first, step.outer_block, work, written_rows, jnp.int32(is_ordered)
        )
        is_boundary = step.inner_step == 0
        is_nearer = is_boundary & (work - target_work <= target_work - nearest.work)
        is_past_target = jnp.int32(is_boundary & (work >= target_work))
        return step, current, select_tree(is_nearer, current, nearest), is_past_target

    zero = jnp.int32(0)
    start = StepBoundary(zero, zero, zero, [zero] * len(steps.outer.outputs), zero + 1)
    state = steps.make_initial_step(), start, start, zero
    return lax.while_loop(is_unfinished, visit_step, state)[2]


def partition_steps(steps: Steps, core: Index) -> tuple[Steps, list[Index]]:
    """Return the steps of `core`, 0 or 1, and for each output the first row that it may fill.

    Core 0 writes only before some row of each output, and core 1 only from that row on. If the
    sequences are not stored in order there may be no such row, so core 0 gets every step.
    """
    zero, unreachable = jnp.int32(0), jnp.int32(2 * MAX_WORK)

    def search_boundary(_: Index, state: tuple[Index, StepBoundary]) -> tuple[Index, StepBoundary]:
        boundary = find_step_boundary(steps, state[0])
        return lax.select(boundary.is_ordered > 0, boundary.work >> 1, unreachable), boundary

    # The first search ends after the last step, and gives the total work.
    unused = StepBoundary(zero, zero, zero, [zero] * len(steps.outer.outputs), zero)
    _, boundary = lax.fori_loop(0, 2, search_boundary, (unreachable, unused))

    last_sequence = lax.min(boundary.sequence, steps.stop_sequence - 1)
    first_position = steps.outer.get_span(last_sequence).start
    position = first_position + boundary.outer_block * steps.outer.dma_block_size
    is_first_core = core == 0

    def get_bounds(sequence: Index) -> tuple[Index, Index]:
        begin, end = map(jnp.int32, steps.outer.get_bounds(sequence))
        is_split = sequence == boundary.sequence
        begin = lax.select(is_split & ~is_first_core, position, begin)
        return begin, lax.select(is_split & is_first_core, lax.min(position, end), end)

    core_steps = dataclasses.replace(
        steps,
        first_sequence=lax.select(is_first_core, zero, boundary.sequence),
        stop_sequence=lax.select(is_first_core, last_sequence + 1, steps.stop_sequence),
        outer=dataclasses.replace(steps.outer, get_bounds=get_bounds),
    )
    return core_steps, [lax.select(is_first_core, zero, x) for x in boundary.written_rows]

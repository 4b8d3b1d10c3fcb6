"""Split a kernel's scalar program into basic blocks, and compute the resource usage of each.

The model overlaps operations within a basic block, but never across a branch, a loop's back edge or
a DMA.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from helion_pallas.perf.jaxprs import get_aval
from helion_pallas.perf.model.machines import Machine
from helion_pallas.perf.model.resource_usage import ResourceUsage
from helion_pallas.perf.model.vector_cost import Layout, VectorCostModel
from helion_pallas.perf.scalar_program import (
    Assign,
    AssumeMultiple,
    Block,
    Branch,
    DmaStart,
    Event,
    For,
    Kernel,
    Statement,
    Store,
    VectorOp,
    While,
)

_REGISTER_COUNT = 64  # This count is assumed, not published.


class StatementUsage(NamedTuple):
    """The `usage` of one `statement`, of which its basic block has `repeat_count` copies."""

    statement: Statement
    usage: ResourceUsage
    repeat_count: int


@dataclass(frozen=True, eq=False)
class BasicBlock(Event):
    """The event at the end of a basic block, with the block's resource usage.

    In an unrolled loop, `usage` covers `unroll_factor` iterations, but the event occurs in each.
    """

    usage: ResourceUsage
    unroll_factor: int = 1
    statements: tuple[StatementUsage, ...] = ()


def insert_basic_blocks(kernel: Kernel, machine: Machine) -> Kernel:
    """Return `kernel` with a `BasicBlock` event after each run of straight-line statements."""
    cost_model = VectorCostModel(machine)
    statements: list[StatementUsage] = []
    scalar_usage = ResourceUsage(scalar=1)

    def add_statement_cost(statement: Statement, repeat_count: int) -> None:
        match statement:
            case VectorOp():
                usage = cost_model.add_cost(statement, repeat_count)
                statements.append(StatementUsage(statement, usage, repeat_count))
            case Assign(is_arithmetic=True) | Store():
                cost_model.usage.scalar += repeat_count
                statements.append(StatementUsage(statement, scalar_usage, repeat_count))
            case For(int(trip_count), _, body):
                for inner in body:
                    add_statement_cost(inner, repeat_count * trip_count)

    def split_block(block: Block, unroll_factor: int = 1, spill_count: int = 0) -> Block:
        """Return `block` with its events. It first reloads and spills `spill_count` registers."""
        result: Block = []
        if any(isinstance(statement, VectorOp) for statement in block):
            cost_model.usage.loads += spill_count
            cost_model.usage.stores += spill_count

        def end_basic_block() -> None:
            if (usage := cost_model.finish_basic_block()) != ResourceUsage():
                result.append(BasicBlock(kernel.eqn, usage, unroll_factor, tuple(statements)))
            statements.clear()

        for statement in block:
            if _is_straight_line(statement):
                add_statement_cost(statement, unroll_factor)
            else:
                end_basic_block()
                statement = split_nested_blocks(statement)
            result.append(statement)
        end_basic_block()
        return result

    def split_nested_blocks(statement: Statement) -> Statement:
        match statement:
            case Branch():
                spill_count = _count_spilled_registers(statement.eqn)
                branches = tuple(split_block(x, 1, spill_count) for x in statement.branches)
                return replace(statement, branches=branches)
            case For():
                unroll_factor = (
                    statement.unroll if all(map(_is_straight_line, statement.body)) else 1
                )
                spill_count = _count_spilled_registers(statement.eqn)
                return replace(
                    statement, body=split_block(statement.body, unroll_factor, spill_count)
                )
            case While():
                return replace(
                    statement,
                    test=split_block(statement.test),
                    body=split_block(statement.body, 1, _count_spilled_registers(statement.eqn)),
                )
        return statement

    return replace(kernel, body=split_block(kernel.body))


def count_bundles(block: Block, machine: Machine) -> float:
    """Return the instruction bundles in the text of `block`, which has its `BasicBlock` events."""
    bundle_count = 0.0
    for statement in block:
        match statement:
            case BasicBlock():
                bundle_count += statement.usage.count_bundles(machine) / statement.unroll_factor
            case DmaStart():
                bundle_count += machine.dma_issue_cycles
            case Branch():
                bundle_count += sum(count_bundles(branch, machine) for branch in statement.branches)
            case For():
                bundle_count += statement.unroll * count_bundles(statement.body, machine)
            case While():
                bundle_count += count_bundles([*statement.test, *statement.body], machine)
    return bundle_count


def _count_spilled_registers(eqn: JaxprEqn | None) -> int:
    """Return the registers of the results of a loop or a branch that exceed the register file."""
    if eqn is None or eqn.primitive.name not in ("while", "scan", "cond"):
        return 0
    shapes = [shape for result in eqn.outvars if (shape := get_aval(result).shape)]
    return max(sum(Layout.make_dense(x).count_registers() for x in shapes) - _REGISTER_COUNT, 0)


def _is_straight_line(statement: Statement) -> bool:
    """Return whether `statement` needs no branch or DMA. A fully unrolled loop needs none."""
    if isinstance(statement, For) and isinstance(statement.trip_count, int):
        return statement.trip_count <= statement.unroll and all(
            map(_is_straight_line, statement.body)
        )
    return isinstance(statement, Assign | Store | VectorOp | AssumeMultiple)

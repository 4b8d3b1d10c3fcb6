"""Compile a scalar program to a Python function that calls a listener's hooks, and run it."""

from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from helion_pallas.perf import scalars, vectors
from helion_pallas.perf.scalar_program import (
    Assign,
    Atom,
    Block,
    Branch,
    DmaStart,
    Event,
    For,
    Hook,
    Kernel,
    Listener,
    Statement,
    Store,
    While,
    get_location,
    get_nested_blocks,
    walk_statements,
)
from helion_pallas.perf.work_budget import WorkBudget, WorkLimitError

_FILENAME = "<scalar program>"
# The work of each kind of statement, in the units of `WorkBudget`. Any other takes 1.
_DMA_START_WORK = 100
_HOOK_WORK = 20
_STORE_WORK = 4
_VECTOR_CALL_WORK = 40


class _Line(NamedTuple):
    """A generated line. `loops` has the depth and the statement of each loop around it."""

    text: str
    eqn: JaxprEqn | None
    loops: tuple[tuple[int, For | While], ...]


class Executable:
    """The compiled slice of a kernel's scalar program that one listener's hooks depend on."""

    def __init__(self, kernel: Kernel, listener: Listener) -> None:
        self.kernel = kernel
        self._hooks: dict[Event, Hook] = {}
        for statement in walk_statements(kernel.body):
            if isinstance(statement, Event) and (hook := listener.make_hook(kernel, statement)):
                self._hooks[statement] = hook
        scalar_results = [buffer.variable for buffer in kernel.scalar_results.values()]
        self._live_statements: set[Statement] = set()
        self._live_atoms: set[Atom] = set(scalar_results)
        self._mark_live_statements()
        self._globals: dict[str, Any] = scalars.RUNTIME_GLOBALS | vectors.RUNTIME_GLOBALS
        self._lines: list[_Line] = []
        self._open_loops: list[tuple[int, For | While]] = []
        self._emit_line(0, "def run_kernel(operands, budget):")
        self._emit_line(1, "effect_count = 0")
        self._emit_block(kernel.body, depth=1, repeat_count="1")
        self._emit_line(1, f"return [{', '.join(scalar_results)}]")
        self.source = "\n".join(line.text for line in self._lines)
        exec(compile(self.source, _FILENAME, "exec"), self._globals)

    def run(
        self, operands: Sequence[np.ndarray | None], budget: WorkBudget
    ) -> dict[int, np.ndarray]:
        """Run the kernel, given the value of each operand or None if it is unknown.

        Returns the kernel's `scalar_results` by index, as arrays whose unknown elements are masked.
        """
        initial_budget = budget.remaining
        try:
            scalar_results = self._globals["run_kernel"](operands, budget)
        except WorkLimitError as error:
            error.progress = self._estimate_progress(error, initial_budget, budget.remaining)
            raise
        except scalars.UnknownValueError as error:
            raise ValueError(
                f"control flow {self._locate_error(error)} depends on unknown data: a float, an "
                "array given only by its shape, or uninitialised memory"
            ) from None
        except IndexError as error:
            raise ValueError(f"{error}, {self._locate_error(error)}") from None
        results: dict[int, np.ndarray] = {}
        for (index, array), elements in zip(
            self.kernel.scalar_results.items(), scalar_results, strict=True
        ):
            values = np.nan_to_num(elements).astype(np.int64).astype(array.dtype)
            result = np.ma.masked_array(values, np.isnan(elements))
            results[index] = result.reshape(array.shape)
        return results

    def _estimate_progress(
        self, error: Exception, initial_budget: int, final_budget: int
    ) -> float | None:
        """Return the fraction of the kernel's work before `error`, assuming uniform iterations."""
        frame = _find_generated_frame(error)
        loops = self._lines[frame.tb_lineno - 1].loops if frame else ()
        if frame is None or not loops:
            return None
        variables, loop_progress = frame.tb_frame.f_locals, 0.0
        for depth, loop in reversed(loops):
            if isinstance(loop, While):
                loop_progress = 0
                continue
            atom = loop.trip_count
            trip_count = variables[atom] if isinstance(atom, str) else atom
            finished_count = trip_count - variables[f"remaining{depth}"]
            loop_progress = (finished_count + loop_progress) / trip_count
        if not loop_progress:
            return None
        budget_at_loop = variables[f"budget_at_loop{loops[0][0]}"]
        total_work = (
            initial_budget - budget_at_loop + (budget_at_loop - final_budget) / loop_progress
        )
        return (initial_budget - final_budget) / total_work

    def _locate_error(self, error: Exception) -> str:
        frame = _find_generated_frame(error)
        eqn = self._lines[frame.tb_lineno - 1].eqn if frame else None
        return f"in kernel {self.kernel.name} at {get_location(eqn or self.kernel.eqn)}"

    def _mark_live_statements(self) -> None:
        """Mark the hooked events and their dependencies, iterating to a fixed point for loops."""
        live_count = -1
        while live_count != len(self._live_statements):
            live_count = len(self._live_statements)
            self._mark_block(self.kernel.body)

    def _mark_block(self, block: Block) -> bool:
        """Mark the live statements of `block`, and return whether it has any."""
        for statement in reversed(block):
            reads: Iterable[Atom]
            match statement:
                case Assign():
                    is_live, reads = statement.target in self._live_atoms, statement.reads
                case Store():
                    is_live, reads = statement.buffer.variable in self._live_atoms, statement.reads
                case Event():
                    hook = self._hooks.get(statement)
                    is_live, reads = hook is not None, hook.operands if hook else ()
                case _:
                    is_live = False
                    for nested_block in get_nested_blocks(statement):
                        is_live |= self._mark_block(nested_block)
                    reads = [_get_control_operand(statement)]
            if is_live:
                self._live_statements.add(statement)
                self._live_atoms.update(reads)
        return not self._live_statements.isdisjoint(block)

    def _emit_line(self, depth: int, line: str, eqn: JaxprEqn | None = None) -> None:
        self._lines.append(_Line("    " * depth + line, eqn, tuple(self._open_loops)))

    def _emit_block(self, block: Block, depth: int, repeat_count: str) -> None:
        """Emit `block`. `repeat_count` is code for how many identical executions it represents."""
        statements = [statement for statement in block if statement in self._live_statements]
        if not statements:
            self._emit_line(depth, "pass")
        else:
            self._emit_line(depth, f"budget.remaining -= {sum(map(self._get_work, statements))}")
        if any(map(self._has_effect, statements)):
            self._emit_line(depth, "effect_count += 1")
        for statement in statements:
            match statement:
                case Assign():
                    if statement.function:
                        self._globals[f"{statement.target}_function"] = statement.function
                    self._emit_line(depth, f"{statement.target} = {statement.expression}")
                case Store():
                    self._emit_line(depth, statement.call, statement.eqn)
                case Event():
                    call = self._format_hook_call(self._hooks[statement], repeat_count)
                    self._emit_line(depth, call, statement.eqn)
                case Branch():
                    self._emit_branch(statement, depth, repeat_count)
                case For():
                    self._emit_line(depth, f"budget_at_loop{depth} = budget.remaining")
                    self._emit_for(statement, depth, repeat_count)
                    self._open_loops.pop()
                case While():
                    self._emit_line(depth, "while True:")
                    self._open_loops.append((depth, statement))
                    self._emit_budget_check(depth + 1)
                    self._emit_block(statement.test, depth + 1, repeat_count)
                    self._emit_line(
                        depth + 1, f"if not {statement.condition}: break", statement.eqn
                    )
                    self._emit_block(statement.body, depth + 1, repeat_count)
                    self._open_loops.pop()

    def _format_hook_call(self, hook: Hook, repeat_count: str) -> str:
        name = f"hook{len(self._lines)}"
        self._globals[name] = hook.callback
        operands = (repeat_count, *hook.operands) if hook.is_additive else hook.operands
        return f"{name}({', '.join(map(str, operands))})"

    def _emit_branch(self, branch: Branch, depth: int, repeat_count: str) -> None:
        *leading_blocks, last_block = branch.branches
        for index, block in enumerate(leading_blocks):
            keyword = "elif" if index else "if"
            self._emit_line(depth, f"{keyword} {branch.index} <= {index}:", branch.eqn)
            self._emit_block(block, depth + 1, repeat_count)
        self._emit_line(depth, "else:" if leading_blocks else "if True:")
        self._emit_block(last_block, depth + 1, repeat_count)

    def _emit_budget_check(self, depth: int) -> None:
        self._emit_line(depth, "if budget.remaining < 0: budget.consume_work(0)")

    def _emit_for(self, loop: For, depth: int, repeat_count: str) -> None:
        remaining = f"remaining{depth}"
        if not self._live_atoms.isdisjoint(loop.carries):
            self._emit_line(depth, f"for {remaining} in range({loop.trip_count}, 0, -1):", loop.eqn)
            self._open_loops.append((depth, loop))
            self._emit_budget_check(depth + 1)
            self._emit_block(loop.body, depth + 1, repeat_count)
            return
        # Only effects can make these iterations differ. Once an iteration has none, the remaining
        # ones are identical to it, and one execution with a repeat count represents them all.
        step, previous = f"step{depth}", f"effect_count{depth}"
        has_effects = any(map(self._has_effect, walk_statements(loop.body)))
        self._emit_line(depth, f"{remaining} = {loop.trip_count}")
        self._emit_line(depth, f"{step} = {1 if has_effects else remaining}")
        self._emit_line(depth, f"while {remaining} > 0:", loop.eqn)
        self._open_loops.append((depth, loop))
        self._emit_budget_check(depth + 1)
        self._emit_line(depth + 1, f"repeat_count{depth} = {repeat_count} * {step}")
        self._emit_line(depth + 1, f"{previous} = effect_count")
        self._emit_block(loop.body, depth + 1, f"repeat_count{depth}")
        self._emit_line(depth + 1, f"{remaining} -= {step}")
        self._emit_line(depth + 1, f"if effect_count == {previous}: {step} = {remaining}")

    def _get_work(self, statement: Statement) -> int:
        if isinstance(statement, Event):
            work = _DMA_START_WORK if isinstance(statement, DmaStart) else _HOOK_WORK
            return work + self._hooks[statement].extra_work
        if isinstance(statement, Assign) and statement.function:
            return _VECTOR_CALL_WORK
        return _STORE_WORK if isinstance(statement, Store) else 1

    def _has_effect(self, statement: Statement) -> bool:
        """Return whether `statement` is a live store, or an event whose order matters."""
        if statement not in self._live_statements:
            return False
        if isinstance(statement, Event):
            return not self._hooks[statement].is_additive
        return isinstance(statement, Store)


def _find_generated_frame(error: Exception) -> TracebackType | None:
    frame = error.__traceback__
    while frame is not None and frame.tb_frame.f_code.co_filename != _FILENAME:
        frame = frame.tb_next
    return frame


def _get_control_operand(statement: Branch | For | While) -> Atom:
    match statement:
        case Branch():
            return statement.index
        case For():
            return statement.trip_count
    return statement.condition

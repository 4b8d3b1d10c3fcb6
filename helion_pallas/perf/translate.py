"""Translate the body of a kernel from a jaxpr to a scalar program."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from helion_pallas.perf import jaxprs, scalars, vectors
from helion_pallas.perf.builder import Builder, get_memory_space, make_unsupported_error
from helion_pallas.perf.scalar_program import (
    OPAQUE,
    AssumeMultiple,
    Atom,
    Branch,
    Buffer,
    DmaStart,
    DmaWait,
    For,
    MemorySpace,
    SemaphoreSignal,
    SemaphoreWait,
    VectorOp,
    VectorResult,
    View,
    While,
    is_integer,
)

# An `Atom` for each value and a `Buffer` for each ref.
type Values = list[Any]

_SCALAR_IDENTITIES = {"broadcast_in_dim", "reshape", "squeeze", "copy", "stop_gradient"}
_NO_MEMORY_TRAFFIC = {"add_dependency", "debug_print", "debug_callback", "semaphore_read"}
_UNCOUNTED_MATMULS = {
    "conv",
    "conv_general_dilated",
    "matmul_lhs_fifo",
    "ragged_dot_general",
    "scaled_dot",
}


class Translator:
    """Emits the scalar program of a jaxpr into `builder`.

    The caller sets `program_ids`, `grid_sizes` and `named_axes` to the current grid position.
    """

    def __init__(self, builder: Builder, cores: int = 1) -> None:
        self.builder = builder
        self.cores = cores
        self.program_ids: list[Atom] = []
        self.grid_sizes: list[Atom] = []
        self.named_axes: dict[Hashable, Atom] = {}
        self._is_in_call = False
        self._rules: dict[str, Callable[[JaxprEqn, Values], Values]] = {
            "cond": self._translate_cond,
            "while": self._translate_while,
            "scan": self._translate_scan,
            "run_scoped": self._translate_run_scoped,
            "get": self._translate_access,
            "swap": self._translate_access,
            "addupdate": self._translate_access,
            "masked_load": self._translate_vector_access,
            "masked_swap": self._translate_vector_access,
            "dma_start": self._translate_dma,
            "dma_wait": self._translate_dma,
            "semaphore_signal": self._translate_semaphore_signal,
            "semaphore_wait": self._translate_semaphore_wait,
            "get_barrier_semaphore": self._translate_barrier_semaphore,
            "multiple_of": self._translate_multiple_of,
            "axis_index": self._translate_axis_index,
            "program_id": lambda eqn, _: [self.program_ids[eqn.params["axis"]]],
            "num_programs": lambda eqn, _: [self.grid_sizes[eqn.params["axis"]]],
            "platform_index": lambda eqn, _: [jaxprs.get_tpu_branch_index(eqn)],
        }

    def inline_jaxpr(self, jaxpr: Jaxpr, arguments: Sequence[Any]) -> Values:
        """Emit the statements of `jaxpr` applied to `arguments`, and return its results."""
        values = dict(zip(jaxpr.constvars, map(_to_constant_atom, jaxpr.consts), strict=True))
        values.update(zip(jaxpr.invars, arguments, strict=True))

        def read_atom(atom: Any) -> Any:
            return _to_constant_atom(atom.val) if isinstance(atom, Literal) else values[atom]

        outer_origin = self.builder.current_origin
        for eqn in jaxpr.eqns:
            if not self._is_in_call:
                self.builder.current_origin = (eqn, *outer_origin)
            rule = self._rules.get(eqn.primitive.name, self._translate_generic)
            results = rule(eqn, [read_atom(atom) for atom in eqn.invars])
            values.update(zip(eqn.outvars, results, strict=True))
        self.builder.current_origin = outer_origin
        return [read_atom(atom) for atom in jaxpr.outvars]

    def _inline_call(self, callee: Jaxpr, operands: Values) -> Values:
        was_in_call, self._is_in_call = self._is_in_call, True
        results = self.inline_jaxpr(callee, operands)
        self._is_in_call = was_in_call
        return results

    def _translate_generic(self, eqn: JaxprEqn, operands: Values) -> Values:
        name = eqn.primitive.name
        if (callee := jaxprs.get_callee(eqn)) is not None:
            return self._inline_call(callee, operands)
        takes_refs = any(isinstance(operand, Buffer) for operand in operands)
        makes_refs = any(hasattr(result.aval, "inner_aval") for result in eqn.outvars)
        if (
            (takes_refs and name not in _NO_MEMORY_TRAFFIC)
            or makes_refs
            or name in _UNCOUNTED_MATMULS
            or list(jaxprs_in_params(eqn.params))
        ):
            raise make_unsupported_error(f"the primitive {name} in a kernel", eqn)
        if len(eqn.outvars) == 1 and all(map(_is_integer_scalar, (*eqn.invars, *eqn.outvars))):
            if name in _SCALAR_IDENTITIES:
                return operands[:1]
            if template := scalars.get_expression_template(eqn):
                return [self.builder.emit_expression(template, *operands)]
        if any(getattr(atom.aval, "shape", ()) for atom in (*eqn.invars, *eqn.outvars)):
            return self._emit_vector_op(eqn, operands, self._emit_vector_value(eqn, operands))
        return [OPAQUE] * len(eqn.outvars)

    def _emit_vector_value(self, eqn: JaxprEqn, operands: Values) -> Atom:
        """Return the result of the vector operation `eqn` if it is on integers, else `OPAQUE`."""
        if len(eqn.outvars) != 1 or not all(map(_has_integers, (*eqn.invars, *eqn.outvars))):
            return OPAQUE
        if eqn.primitive.name in vectors.REDUCTIONS and _is_integer_scalar(eqn.invars[0]):
            return self.builder.emit_variable("{0}", operands[0])
        if (operands and all(x == OPAQUE for x in operands)) or not vectors.can_evaluate(eqn):
            return OPAQUE
        return self.builder.emit_vector_call(vectors.make_vector_function(eqn), operands)

    def _emit_vector_op(
        self, eqn: JaxprEqn, operands: Values, result: Atom, view: View | None = None
    ) -> Values:
        inputs = tuple(x.source if isinstance(x, VectorResult) else None for x in operands)
        event = VectorOp(eqn, inputs, view)
        self.builder.add_statement(event)
        return [VectorResult(event, result)] * len(eqn.outvars)

    def _translate_cond(self, eqn: JaxprEqn, operands: Values) -> Values:
        index, *arguments = operands
        branches = eqn.params["branches"]
        if isinstance(index, int):
            return self.inline_jaxpr(branches[index], arguments)
        results = [self.builder.make_name() if _has_integers(x) else OPAQUE for x in eqn.outvars]
        blocks = []
        for branch in branches:
            with self.builder.open_block() as block:
                self._emit_parallel_assign(results, self.inline_jaxpr(branch, arguments))
            blocks.append(block)
        self.builder.add_statement(Branch(index, tuple(blocks), eqn))
        return results

    def _translate_while(self, eqn: JaxprEqn, operands: Values) -> Values:
        test_jaxpr, body_jaxpr = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        test_constants, body_constants, initial = jaxprs.split_while_operands(eqn, operands)
        carries = self._declare_carries(eqn.outvars, initial)
        with self.builder.open_block() as body:
            self._emit_parallel_assign(
                carries, self.inline_jaxpr(body_jaxpr, body_constants + carries)
            )
        if bounds := _match_counted_loop(eqn, test_constants + initial):
            trip_count = self.builder.emit_expression("{1} - {0}", *bounds)
            self.builder.add_statement(For(trip_count, _get_tracked_names(carries), body, eqn))
        else:
            with self.builder.open_block() as test:
                (condition,) = self.inline_jaxpr(test_jaxpr, test_constants + carries)
            self.builder.add_statement(While(test, condition, body, eqn))
        return carries

    def _translate_scan(self, eqn: JaxprEqn, operands: Values) -> Values:
        constants, initial, scanned = jaxprs.split_scan_operands(eqn, operands)
        if any(isinstance(array, Buffer) for array in scanned):
            raise make_unsupported_error("a scan over a ref", eqn)
        carries = self._declare_carries(eqn.outvars[: len(initial)], initial)
        scanned = [OPAQUE] * len(scanned)
        with self.builder.open_block() as body:
            results = self.inline_jaxpr(eqn.params["jaxpr"], constants + carries + scanned)
            self._emit_parallel_assign(carries, results[: len(carries)])
        length = eqn.params["length"]
        self.builder.add_statement(
            For(length, _get_tracked_names(carries), body, eqn, eqn.params["unroll"] or length)
        )
        return carries + [OPAQUE] * (len(eqn.outvars) - len(carries))

    def _declare_carries(self, variables: Sequence[Any], initial: Values) -> Values:
        return [
            self.builder.emit_variable("{0}", value) if _has_integers(variable) else OPAQUE
            for variable, value in zip(variables, initial, strict=True)
        ]

    def _emit_parallel_assign(self, targets: Values, values: Values) -> None:
        """Assign `values` to `targets` simultaneously, as a loop updates its carries."""
        assignments = []
        for target, value in zip(targets, values, strict=True):
            if target in (value, OPAQUE):
                continue
            if value in targets:  # Another assignment may overwrite it, so copy it first.
                value = self.builder.emit_variable("{0}", value)
            assignments.append((target, value))
        for target, value in assignments:
            self.builder.emit_assign(target, "{0}", value)

    def _translate_run_scoped(self, eqn: JaxprEqn, operands: Values) -> Values:
        jaxpr = eqn.params["jaxpr"]
        avals = [variable.aval for variable in jaxpr.all_invars[len(operands) :]]
        labels = (jaxpr.debug_info.arg_names or [""] * len(avals))[-len(avals) :]
        buffers = [
            self.builder.declare_buffer(label or "a scoped buffer", get_memory_space(aval), aval)
            for label, aval in zip(labels, avals, strict=False)
        ]
        with self.builder.allocate_buffers(buffers, eqn):
            return self.inline_jaxpr(jaxpr.replace(consts=[]), operands + buffers)

    def _translate_access(self, eqn: JaxprEqn, operands: Values) -> Values:
        """Translate `get`, `swap` or `addupdate`. Only integers are tracked."""
        name, buffer = eqn.primitive.name, operands[0]
        element = eqn.outvars[0] if name == "get" else eqn.invars[1]
        if (
            not (_is_integer_scalar(element) and is_integer(buffer.dtype))
            or buffer.space is MemorySpace.HBM
        ):
            return self._translate_vector_access(eqn, operands)
        view = self._resolve_accessed_view(eqn, operands)
        old_value = self.builder.emit_load(view)
        if name == "swap":
            self.builder.emit_store(view, operands[1], eqn)
        elif name == "addupdate":
            new_value = self.builder.emit_expression(
                scalars.get_add_template(view.dtype), old_value, operands[1]
            )
            self.builder.emit_store(view, new_value, eqn)
        return [old_value] * len(eqn.outvars)

    def _translate_vector_access(self, eqn: JaxprEqn, operands: Values) -> Values:
        buffer = operands[0]
        if buffer.space is MemorySpace.HBM:
            raise make_unsupported_error(
                f"an access to {buffer.label}, in HBM, that is not a DMA", eqn
            )
        name, is_in_vmem = eqn.primitive.name, buffer.space is MemorySpace.VMEM
        has_view = "tree" in eqn.params and (is_in_vmem or is_integer(buffer.dtype))
        view = self._resolve_accessed_view(eqn, operands) if has_view else None
        loaded = OPAQUE
        if is_integer(buffer.dtype):
            if view and eqn.outvars and _has_integers(eqn.outvars[0]):
                loaded = self.builder.emit_vector_load(view)
            if view and name == "swap":
                self.builder.emit_vector_store(view, operands[1], eqn)
            elif name not in ("get", "masked_load"):
                self.builder.emit_invalidate(buffer, eqn)
        if not is_in_vmem:
            return [loaded] * len(eqn.outvars)
        return self._emit_vector_op(eqn, operands, loaded, view)

    def _resolve_accessed_view(self, eqn: JaxprEqn, operands: Values) -> View:
        indices = operands[1 if eqn.primitive.name == "get" else 2 :]
        return self.builder.resolve_view(operands[0], eqn, eqn.params["tree"].unflatten(indices))

    def _translate_dma(self, eqn: JaxprEqn, operands: Values) -> Values:
        source, destination, *semaphores, device = eqn.params["tree"].unflatten(operands)
        if device is not None:
            raise make_unsupported_error("a DMA to another device or core", eqn)
        if eqn.params.get("add"):
            raise make_unsupported_error("a DMA that adds to its destination", eqn)
        source, destination = (
            self.builder.resolve_view(source, eqn),
            self.builder.resolve_view(destination, eqn),
        )
        signalled = tuple(
            self.builder.resolve_semaphore(s, eqn) for s in semaphores if s is not None
        )
        if eqn.primitive.name == "dma_wait":
            self.builder.add_statement(DmaWait(eqn, destination, signalled[0]))
        else:
            self.builder.add_statement(DmaStart(eqn, source, destination, signalled))
            self.builder.emit_copy(source, destination, eqn)
        return []

    def _translate_semaphore_signal(self, eqn: JaxprEqn, operands: Values) -> Values:
        ref, transforms, amount, device, _ = eqn.params["args_tree"].unflatten(operands)
        if device is not None and self.cores == 1:
            raise make_unsupported_error("a signal to another device", eqn)
        self.builder.add_statement(
            SemaphoreSignal(eqn, self.builder.resolve_semaphore(ref, eqn, transforms), amount)
        )
        return []

    def _translate_semaphore_wait(self, eqn: JaxprEqn, operands: Values) -> Values:
        ref, transforms, amount = eqn.params["args_tree"].unflatten(operands)
        semaphore = self.builder.resolve_semaphore(ref, eqn, transforms)
        self.builder.add_statement(SemaphoreWait(eqn, semaphore, amount, eqn.params["decrement"]))
        return []

    def _translate_barrier_semaphore(self, eqn: JaxprEqn, _: Values) -> Values:
        return [
            self.builder.declare_buffer("the barrier", MemorySpace.SEMAPHORE, eqn.outvars[0].aval)
        ]

    def _translate_multiple_of(self, eqn: JaxprEqn, operands: Values) -> Values:
        if operands[0] != OPAQUE:
            self.builder.add_statement(AssumeMultiple(eqn, operands[0], eqn.params["values"][0]))
        return operands

    def _translate_axis_index(self, eqn: JaxprEqn, _: Values) -> Values:
        return [self.named_axes.get(eqn.params["axis_name"], OPAQUE)]


def _has_integers(atom: Any) -> bool:
    """Return whether the jaxpr value `atom` is a scalar or a vector of integers or booleans."""
    aval = atom.aval
    return hasattr(aval, "dtype") and not hasattr(aval, "inner_aval") and is_integer(aval.dtype)


def _is_integer_scalar(atom: Any) -> bool:
    """Return whether the jaxpr value `atom` is a single integer or boolean."""
    return _has_integers(atom) and math.prod(atom.aval.shape) == 1


def _to_constant_atom(value: Any) -> Atom:
    array = np.asarray(value)
    return array.item() if array.size == 1 and is_integer(array.dtype) else OPAQUE


def _get_tracked_names(carries: Values) -> tuple[str, ...]:
    return tuple(carry for carry in carries if carry != OPAQUE)


def _match_counted_loop(eqn: JaxprEqn, test_arguments: Values) -> tuple[Atom, Atom] | None:
    """Return the start and the limit of the while loop `eqn` if it is a `fori_loop`, else None."""
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    if [inner_eqn.primitive.name for inner_eqn in test.eqns] != ["lt"] or test.constvars:
        return None
    index, limit = test.eqns[0].invars
    test_carries = test.invars[eqn.params["cond_nconsts"] :]
    body_carries = body.invars[eqn.params["body_nconsts"] :]
    updates = dict(zip(test_carries, zip(body_carries, body.outvars, strict=True), strict=True))
    if test.outvars != test.eqns[0].outvars or isinstance(index, Literal) or index not in updates:
        return None
    body_input, body_output = updates[index]
    has_unit_step = any(
        inner_eqn.primitive.name == "add"
        and inner_eqn.outvars[0] is body_output
        and inner_eqn.invars[0] is body_input
        and isinstance(inner_eqn.invars[1], Literal)
        and inner_eqn.invars[1].val == 1
        for inner_eqn in body.eqns
    )
    if not has_unit_step:
        return None
    initial = dict(zip(test.invars, test_arguments, strict=True))
    if isinstance(limit, Literal):
        return initial[index], _to_constant_atom(limit.val)
    is_limit_updated = limit in updates and updates[limit][0] is not updates[limit][1]
    return None if is_limit_updated else (initial[index], initial[limit])

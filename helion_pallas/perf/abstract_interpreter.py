"""Trace a JAX function and interpret it abstractly, reporting its TPU events to a listener.

Integer values are computed, and other arrays are represented by their types.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr, lower_jaxpr2

from helion_pallas.chips import Chip
from helion_pallas.perf import index_math, jaxprs
from helion_pallas.perf.builder import make_unsupported_error
from helion_pallas.perf.execute import Executable
from helion_pallas.perf.jax_internals import use_emit_pipeline_primitive
from helion_pallas.perf.launches import build_kernel, get_smem_result_indices
from helion_pallas.perf.scalar_program import (
    KERNEL_PRIMITIVES,
    Kernel,
    Listener,
    get_location,
    is_integer,
)
from helion_pallas.perf.work_budget import WorkBudget, WorkLimitError
from helion_pallas.perf.xla_layouts import MemoryLayout, get_default_layout
from helion_pallas.perf.xla_traffic import IDENTITIES, XlaTraffic, XlaValue

# Floats made from integers and constants, as in `ceil(length / 128)`, are evaluated up to this
# many elements. Larger arrays are treated as data whose values are unknown.
_MAX_EVALUATED_FLOAT_ELEMENTS = 1 << 16
# The work of one equation, and the limit on the work after an extrapolated kernel, in the units of
# `WorkBudget`.
_EQUATION_WORK = 1500
_WORK_AFTER_EXTRAPOLATION = 20_000_000


class TracedFunction(NamedTuple):
    """A function's jaxpr over its array arguments, traced for `chip`.

    `argument_values` has the value of each integer argument, and None for the others.
    """

    jaxpr: Jaxpr
    argument_values: list[np.ndarray | None]
    chip: Chip


type KernelTransform = Callable[[Kernel], Kernel]
type EquationCallback = Callable[[JaxprEqn, Sequence[XlaValue]], None]


def interpret_function(
    traced: TracedFunction,
    listener: Listener,
    transform_kernel: KernelTransform = lambda kernel: kernel,
    on_equation: EquationCallback | None = None,
    extrapolate: Callable[[float], None] | None = None,
) -> None:
    """Interpret `traced`, and report its events to `listener`.

    Args:
        transform_kernel: Applied to each kernel before it is compiled. It may insert events.
        on_equation: Called with each equation outside kernels and its operands, before its events.
        extrapolate: If given, the first kernel that exceeds the work limit in a counted loop ends
            there, and this is called with the fraction of it that ran.

    Raises:
        WorkLimitError: If the simulation exceeds its `WorkBudget`.
    """
    jaxpr, argument_values, chip = traced
    interpreter = _Interpreter(chip, listener, transform_kernel, on_equation, extrapolate)
    arguments = [
        XlaValue(x.aval, value, layout=get_default_layout(chip, x.aval))
        for x, value in zip(jaxpr.invars, argument_values, strict=True)
    ]
    for result in interpreter.call_jaxpr(jaxpr, arguments):
        interpreter.traffic.require_layout(result, get_default_layout(chip, result.aval))


def trace_function(f: Callable[..., Any], args: Sequence[Any], chip: Chip) -> TracedFunction:
    """Trace `f(*args)` as if `chip` were attached. Leaves that are not arrays stay static."""
    leaves, tree = jax.tree.flatten(tuple(args))
    arrays = {i: describe_array(leaf) for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")}

    def call_with_arrays(*traced: Any) -> Any:
        replaced = dict(zip(arrays, traced, strict=True))
        return f(*jax.tree.unflatten(tree, [replaced.get(i, x) for i, x in enumerate(leaves)]))

    # Without its primitive, emit_pipeline traces to explicit loops and DMAs.
    with chip.as_default(), use_emit_pipeline_primitive(False):
        jaxpr = jax.make_jaxpr(call_with_arrays)(*(shape for shape, _ in arrays.values()))
        if jaxpr.is_high:
            jaxpr = lower_jaxpr2(jaxpr)
        # XLA eliminates dead code, including kernels whose results are unused.
        jaxpr, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return TracedFunction(jaxpr, [value for _, value in arrays.values()], chip)


def describe_array(array: Any) -> tuple[jax.ShapeDtypeStruct, np.ndarray | None]:
    """Return the type of `array`, and its value if it holds integers.

    `array` is a JAX, NumPy or torch array, or a `jax.ShapeDtypeStruct`, which has no value.
    """
    is_torch = str(array.dtype).startswith("torch.")
    dtype = jnp.dtype(str(array.dtype).removeprefix("torch.")) if is_torch else array.dtype
    shape = jax.ShapeDtypeStruct(tuple(array.shape), jax.dtypes.canonicalize_dtype(dtype, True))
    if isinstance(array, jax.ShapeDtypeStruct) or not is_integer(dtype):
        return shape, None
    return shape, np.asarray(array.cpu() if is_torch else array).astype(shape.dtype)


class _Interpreter:
    """Interprets the operations outside kernels, and runs each kernel's scalar program."""

    def __init__(
        self,
        chip: Chip,
        listener: Listener,
        transform_kernel: KernelTransform,
        on_equation: EquationCallback | None,
        extrapolate: Callable[[float], None] | None,
    ) -> None:
        self.chip = chip
        self.listener = listener
        self.transform_kernel = transform_kernel
        self.on_equation = on_equation
        self.traffic = XlaTraffic(chip, listener)
        self._executables: dict[JaxprEqn, Executable] = {}
        self._budget, self._extrapolate = WorkBudget(), extrapolate

    def call_jaxpr(self, jaxpr: Jaxpr, arguments: Sequence[XlaValue]) -> list[XlaValue]:
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            value = np.asarray(constant) if _is_evaluated_type(variable.aval) else None
            values[variable] = XlaValue(variable.aval, value)

        def read_atom(atom: Any) -> XlaValue:
            if isinstance(atom, Literal):
                return XlaValue(atom.aval, np.asarray(atom.val, jaxprs.get_aval(atom).dtype))
            return values[atom]

        for eqn in jaxpr.eqns:
            results = self._interpret_equation(eqn, [read_atom(atom) for atom in eqn.invars])
            values.update(zip(eqn.outvars, results, strict=True))
        return [read_atom(atom) for atom in jaxpr.outvars]

    def _interpret_equation(self, eqn: JaxprEqn, operands: list[XlaValue]) -> list[XlaValue]:
        name = eqn.primitive.name
        if source_info_util.summarize(eqn.source_info):
            self.traffic.user_eqn = eqn
        self._budget.consume_work(_EQUATION_WORK)
        if self.on_equation:
            self.on_equation(eqn, operands)
        if name in KERNEL_PRIMITIVES:
            return self._launch_kernel(eqn, operands)
        if (callee := jaxprs.get_callee(eqn)) is not None:
            return self.call_jaxpr(callee, operands)
        if name in IDENTITIES:
            return operands
        if name == "platform_index":
            index = np.asarray(jaxprs.get_tpu_branch_index(eqn), np.int32)
            return [XlaValue(eqn.outvars[0].aval, index)]
        if name == "cond":
            branch = eqn.params["branches"][_get_branch_value(operands[0], eqn)]
            return self.call_jaxpr(branch, operands[1:])
        if name in ("while", "scan"):
            interpret_loop = self._interpret_while if name == "while" else self._interpret_scan
            return interpret_loop(eqn, self._materialize_all(operands))
        if any(_is_ref(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
            return self._interpret_ref_operation(eqn, operands)
        if any(inner.primitive.name in KERNEL_PRIMITIVES for inner in walk_nested_equations(eqn)):
            raise make_unsupported_error(f"a kernel under {name}", eqn)
        results = [XlaValue(variable.aval) for variable in eqn.outvars]
        if name != "empty" and _are_known(operands) and _should_evaluate(eqn):
            self._budget.consume_array_operation(sum(math.prod(x.aval.shape) for x in results))
            evaluated = index_math.evaluate_equation(eqn, [np.asarray(x.value) for x in operands])
            for result, value in zip(results, evaluated, strict=True):
                result.value = value
        self.traffic.record_equation(eqn, operands, results)
        return results

    def _launch_kernel(self, eqn: JaxprEqn, operands: list[XlaValue]) -> list[XlaValue]:
        if eqn not in self._executables:
            smem_resident_operands = [index for index, x in enumerate(operands) if x.in_smem]
            kernel = self.transform_kernel(build_kernel(eqn, self.chip, smem_resident_operands))
            self._executables[eqn] = Executable(kernel, self.listener)
        executable = self._executables[eqn]
        for index, operand in enumerate(operands):
            if index not in executable.kernel.smem_operands:
                self.traffic.require_layout(operand, MemoryLayout(operand.aval), eqn)
            elif not operand.is_data:
                self.traffic.materialize(operand)
        self.listener.on_launch(executable.kernel)
        scalar_results = self._run_kernel(executable, operands)
        for index in executable.kernel.overwritten_operands:
            if _is_ref(operands[index].aval):
                operands[index].value = None
        results = [
            XlaValue(x.aval, scalar_results.get(index), layout=MemoryLayout(x.aval))
            for index, x in enumerate(eqn.outvars)
        ]
        for index in get_smem_result_indices(eqn):
            results[index].in_smem = True
        return results

    def _run_kernel(
        self, executable: Executable, operands: list[XlaValue]
    ) -> dict[int, np.ndarray]:
        values = [x.value if is_integer(x.aval.dtype) else None for x in operands]
        try:
            return executable.run(values, self._budget)
        except WorkLimitError as error:
            if self._extrapolate is None or error.progress is None:
                raise
            self._extrapolate(error.progress)
            self._budget, self._extrapolate = WorkBudget(_WORK_AFTER_EXTRAPOLATION), None
            return {}

    def _interpret_ref_operation(self, eqn: JaxprEqn, operands: list[XlaValue]) -> list[XlaValue]:
        """Interpret the creation or the read of a whole ref, neither of which copies data."""
        name = eqn.primitive.name
        if name == "empty_ref":
            return [XlaValue(eqn.outvars[0].aval)]
        if name in ("new_ref", "freeze", "get"):
            (source, *_), result = operands, jaxprs.get_aval(eqn.outvars[0])
            if result.shape == source.aval.shape:
                return [XlaValue(result, source.value, source.pending_reads, layout=source.layout)]
        raise make_unsupported_error(f"{name} on a ref outside a kernel", eqn)

    def _interpret_while(self, eqn: JaxprEqn, operands: list[XlaValue]) -> list[XlaValue]:
        test_constants, body_constants, carries = jaxprs.split_while_operands(eqn, operands)
        while True:
            self._budget.consume_work(_EQUATION_WORK)
            (condition,) = self.call_jaxpr(eqn.params["cond_jaxpr"], test_constants + carries)
            if not _get_branch_value(condition, eqn):
                return carries
            results = self.call_jaxpr(eqn.params["body_jaxpr"], body_constants + carries)
            carries = self._materialize_all(results)

    def _interpret_scan(self, eqn: JaxprEqn, operands: list[XlaValue]) -> list[XlaValue]:
        body = eqn.params["jaxpr"]
        constants, carries, scanned = jaxprs.split_scan_operands(eqn, operands)
        slice_variables = body.invars[len(constants) + len(carries) :]
        order = -1 if eqn.params["reverse"] else 1
        iteration_outputs = []
        for iteration in range(eqn.params["length"])[::order]:
            self._budget.consume_work(_EQUATION_WORK)
            inputs = [
                XlaValue(item.aval, None if array.value is None else array.value[iteration, ...])
                for item, array in zip(slice_variables, scanned, strict=True)
            ]
            results = self._materialize_all(self.call_jaxpr(body, constants + carries + inputs))
            carries = results[: len(carries)]
            iteration_outputs.append(results[len(carries) :])
        stacked = [XlaValue(variable.aval) for variable in eqn.outvars[len(carries) :]]
        outputs_by_result = zip(*iteration_outputs[::order], strict=True)
        for array, outputs in zip(stacked, outputs_by_result, strict=False):
            if _are_known(outputs):
                array.value = np.stack([item.value for item in outputs])
        return carries + stacked

    def _materialize_all(self, arrays: list[XlaValue]) -> list[XlaValue]:
        for array in arrays:
            self.traffic.materialize(array)
        return arrays


def _are_known(arrays: Sequence[XlaValue]) -> bool:
    return all(x.is_known for x in arrays)


def _get_branch_value(array: XlaValue, eqn: JaxprEqn) -> int:
    if not _are_known([array]):
        raise ValueError(
            f"control flow at {get_location(eqn)} depends on unknown data: a float, or an array "
            "given only by its shape"
        )
    return int(np.asarray(array.value))


def _is_ref(aval: Any) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def _should_evaluate(eqn: JaxprEqn) -> bool:
    return not eqn.effects and all(_is_evaluated_type(jaxprs.get_aval(x)) for x in eqn.outvars)


def _is_evaluated_type(aval: Any) -> bool:
    if jnp.issubdtype(aval.dtype, jnp.floating):
        return math.prod(aval.shape) <= _MAX_EVALUATED_FLOAT_ELEMENTS
    return is_integer(aval.dtype)


def walk_nested_equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yield the equations of the jaxprs in the parameters of `eqn`, at every depth."""
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield inner
            yield from walk_nested_equations(inner)

"""The cost of a kernel's vector operations, from the register layout that Mosaic gives each value.

The costs of relayouts are those of Mosaic's layout passes, and tests/tools/test_mosaic.py
compares them.
A value that is constant along an axis takes one register along it, whatever its size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from helion_pallas.chips import LANES, SUBLANES, round_up
from helion_pallas.perf.counter import get_matmul_sizes
from helion_pallas.perf.jaxprs import get_aval
from helion_pallas.perf.model.machines import Machine
from helion_pallas.perf.model.resource_usage import LOAD_SLOTS, STORE_SLOTS, ResourceUsage
from helion_pallas.perf.scalar_program import VectorOp
from helion_pallas.perf.tiling import count_bank_conflict_ways, infer_tile_rows

# Operations for each register: (ALU, transcendental). Any other elementwise operation is (1, 0).
_ELEMENTWISE = {
    **dict.fromkeys(["exp2", "log2", "tanh", "rsqrt", "reciprocal"], (1, 1)),
    **dict.fromkeys(["exp", "log", "sqrt", "div", "sin", "cos"], (2, 1)),
    **dict.fromkeys(["log1p", "expm1"], (3, 1)),
    "pow": (3, 2),
    "logistic": (5, 2),  # 1 / (1 + exp(-x))
    "erf": (12, 1),  # A ratio of polynomials.
    "clamp": (2, 0),
    "sign": (3, 0),
}
_INTEGER_DIVISION = 10
_FREE_PRIMITIVES = {"bitcast", "bitcast_convert_type", "copy", "stop_gradient", "multiple_of"}
# Shuffles for each register: to swap its sublanes with a leading axis, and to extract a sublane.
_SUBLANE_SWAP, _SUBLANE_EXTRACT = 5, 2
_FLOAT32_PASSES = 6  # MXU passes of a float32 matmul at the highest precision.


@dataclass(frozen=True)
class Layout:
    """The register layout of a vector value of `shape`."""

    shape: tuple[int, ...]
    varies: tuple[bool, ...]
    """Whether the value varies along each axis. A varying last axis of size 1 is in one lane."""
    is_column: bool = False
    """The last axis runs down the sublanes, as it does after a reduction over lanes."""
    in_all_lanes: bool = True
    """For a column: whether it is replicated across lanes, and so needs no broadcast."""
    depth: int = 0
    """The number of pipeline stages from the start of the basic block to this value."""

    @staticmethod
    def make_dense(shape: Sequence[int], depth: int = 0) -> Layout:
        """Return the layout of a value that varies along every axis of `shape`."""
        return Layout(tuple(shape), (True,) * len(shape), depth=depth)

    def count_registers(self, packing: int = 1) -> int:
        """Return the registers that the value occupies, with `packing` elements in each word."""
        sizes = [n if varies else 1 for n, varies in zip(self.shape, self.varies, strict=True)]
        if self.is_column:
            sizes.append(1)
        *leading, rows, lanes = (1, 1, *sizes)
        return math.prod(leading) * pl.cdiv(rows, SUBLANES * packing) * pl.cdiv(lanes, LANES)


def _get_packing(dtype: Any) -> int:
    return 1 if dtype == jnp.bool_ else max(4 // dtype.itemsize, 1)


class VectorCostModel:
    """Accumulates the cost of a basic block's vector operations in `usage`, in program order.

    Each `_visit_` method adds the cost of one kind of primitive and returns its result's layout.
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.usage = ResourceUsage()
        self._layouts: dict[VectorOp, Layout] = {}
        self._current_ops: set[VectorOp] = set()
        self._already_broadcast: set[VectorOp | None] = set()
        # Transposes of the last two axes, which cost nothing if only a matmul's weights need them.
        # It also has the unit axis that JAX appends to a gather's indices, which lowering removes.
        self._deferred_transposes: dict[VectorOp, Layout] = {}
        self._rules: dict[str, Callable[[VectorOp, list[Layout]], Layout]] = {
            **dict.fromkeys(
                ["get", "swap", "addupdate", "masked_load", "masked_swap"], self._visit_access
            ),
            **dict.fromkeys(["reshape", "squeeze"], self._visit_reshape),
            **dict.fromkeys(
                ["slice", "split", "concatenate", "stack", "unstack"], self._visit_slice
            ),
            **dict.fromkeys(
                ["tile", "repeat"], lambda event, _: Layout.make_dense(_get_result_shape(event))
            ),
            **dict.fromkeys(["roll", "gather"], self._visit_permute),
            "dot_general": self._visit_matmul,
            "iota": self._visit_iota,
            "broadcast_in_dim": self._visit_broadcast,
            "broadcast_to": self._visit_broadcast,
            "transpose": self._visit_transpose,
        }

    def finish_basic_block(self) -> ResourceUsage:
        """Return the usage of the current basic block, and start a new one."""
        usage = self.usage
        self.usage = ResourceUsage()
        self._current_ops = set()
        return usage

    def add_cost(self, event: VectorOp, repeat_count: int) -> ResourceUsage:
        """Add the cost of `repeat_count` unrolled copies of `event`, and return that of one."""
        name = event.eqn.primitive.name
        block_usage = self.usage
        self.usage = ResourceUsage()  # The rules add the cost of one repetition to this.
        operands = [
            self._get_operand_layout(event, index) for index in range(len(event.eqn.invars))
        ]
        rule = self._rules.get(name, self._visit_elementwise)
        if name.startswith(("reduce_", "arg")) and "axes" in event.eqn.params:
            rule = self._visit_reduce
        result = rule(event, operands)
        depth = result.depth + max((operand.depth for operand in operands), default=0)
        self._layouts[event] = replace(result, depth=depth)
        self._current_ops.add(event)
        event_usage = replace(self.usage, stages=depth)
        block_usage.add_usage(event_usage, repeat_count)
        self.usage = block_usage
        return event_usage

    def _get_operand_layout(self, event: VectorOp, index: int) -> Layout:
        source, aval = event.inputs[index], event.eqn.invars[index].aval
        shape = tuple(getattr(aval, "shape", ()))
        if source is None:
            return Layout.make_dense(shape)
        is_absorbed = event.eqn.primitive.name in ("dot_general", "gather") and index == 1
        if source in self._deferred_transposes and not is_absorbed:
            packing = _get_packing(getattr(aval, "dtype", None))
            self.usage.cross_lane += self._deferred_transposes.pop(source).count_registers(packing)
            self._layouts[source] = replace(
                self._layouts[source], depth=self._get_depth(source) + 1
            )
        layout = self._layouts[source]
        layout = layout if layout.shape == shape else Layout.make_dense(shape)
        return replace(layout, depth=self._get_depth(source))

    def _get_depth(self, source: VectorOp) -> int:
        return self._layouts[source].depth if source in self._current_ops else 0

    def _add_cross_lane_cost(self, layout: Layout, source: VectorOp | None) -> int:
        """Add the cost of a lane broadcast or transpose, and return its pipeline stages.

        The cost is added only once for each `source`.
        """
        if source is None or source not in self._already_broadcast:
            self._already_broadcast.add(source)
            self.usage.cross_lane += layout.count_registers()
        return 1

    def _visit_elementwise(self, event: VectorOp, operands: list[Layout]) -> Layout:
        eqn, shape = event.eqn, _get_result_shape(event)
        name = eqn.primitive.name
        arrays = [(x, s) for x, s in zip(operands, event.inputs, strict=True) if x.shape]
        if (
            name in _FREE_PRIMITIVES
            or not shape
            or any(len(x.shape) != len(shape) for x, _ in arrays)
        ):
            has_same_shape = arrays and arrays[0][0].shape == shape
            return replace(arrays[0][0], depth=0) if has_same_shape else Layout.make_dense(shape)
        is_column, stages = any(x.is_column for x, _ in arrays), 0
        for x, source in arrays:
            in_one_lane = x.shape[-1] == 1 < shape[-1] and x.varies[-1]
            if in_one_lane or (is_column and not x.is_column and x.varies[-1]):
                stages = self._add_cross_lane_cost(replace(x, is_column=is_column), source)
        varies = tuple(
            any(x.varies[axis] and x.shape[axis] == size for x, _ in arrays)
            for axis, size in enumerate(shape)
        )
        result = Layout(shape, varies, is_column, all(x.in_all_lanes for x, _ in arrays), stages)
        dtype = get_aval(eqn.outvars[0]).dtype
        alu, transcendental = _ELEMENTWISE.get(name, (1, 0))
        if name == "integer_pow":
            alu = max(abs(eqn.params["y"]) - 1, 1)
        elif name in ("div", "rem") and not jnp.issubdtype(dtype, jnp.floating):
            alu, transcendental = _INTEGER_DIVISION, 0
        packing = _get_packing(dtype)
        if name == "select_n" and packing > 1:
            alu += 1  # The mask must be packed too.
        elif packing > 1 and name != "convert_element_type" and not self._has_packed_arithmetic:
            alu, packing = alu + 1.5, 1  # type: ignore[assignment]
        self.usage.alu += alu * result.count_registers(packing)
        self.usage.transcendental += transcendental * result.count_registers(packing)
        return result

    @property
    def _has_packed_arithmetic(self) -> bool:
        return self.machine.chip.info.generation >= 6

    def _visit_iota(self, event: VectorOp, _: list[Layout]) -> Layout:
        shape = _get_result_shape(event)
        result = Layout(shape, tuple(a == event.eqn.params["dimension"] for a in range(len(shape))))
        self.usage.alu += result.count_registers()
        return result

    def _visit_broadcast(self, event: VectorOp, operands: list[Layout]) -> Layout:
        x, shape = operands[0], _get_result_shape(event)
        trailing = range(len(shape) - len(x.shape), len(shape))
        result_axes = list(event.eqn.params.get("broadcast_dimensions", trailing))
        varies = [False] * len(shape)
        for result_axis, size, is_varying in zip(result_axes, x.shape, x.varies, strict=True):
            varies[result_axis] = is_varying and size == shape[result_axis]
        if not result_axes or not x.varies[-1]:
            return Layout(shape, tuple(varies))
        is_last = result_axes[-1] == len(shape) - 1
        if x.is_column and not is_last and shape[-1] == 1:
            return Layout(shape, (*varies[:-1], not x.in_all_lanes))
        if x.is_column:
            needs_lanes = is_last or not x.in_all_lanes
        else:
            needs_lanes = x.shape[-1] < shape[-1] if is_last else x.shape[-1] > 1
        source_layout = replace(x, is_column=x.is_column or not is_last)
        stages = self._add_cross_lane_cost(source_layout, event.inputs[0]) if needs_lanes else 0
        return Layout(shape, tuple(varies), depth=stages)

    def _visit_reduce(self, event: VectorOp, operands: list[Layout]) -> Layout:
        x, axes = operands[0], event.eqn.params["axes"]
        varies = tuple(v for axis, v in enumerate(x.varies) if axis not in axes)
        reduces_lanes = len(x.shape) - 1 in axes and not x.is_column
        result = Layout(_get_result_shape(event), varies, reduces_lanes, depth=int(reduces_lanes))
        self.usage.alu += max(x.count_registers() - result.count_registers(), 0)
        if reduces_lanes:
            self.usage.cross_lane += result.count_registers()
        sublane_axis = len(x.shape) - (1 if x.is_column else 2)
        if sublane_axis in axes:
            # Reducing 8 sublanes takes three rotations, each followed by the reduction's operator.
            self.usage.alu += 6 * result.count_registers()
        return result

    def _visit_transpose(self, event: VectorOp, operands: list[Layout]) -> Layout:
        x, order = operands[0], event.eqn.params["permutation"]
        result = Layout(_get_result_shape(event), tuple(x.varies[axis] for axis in order))
        lanes = len(order) - 1
        if set(order[-2:]) != {lanes - 1, lanes}:
            kept = [axis for axis in order if axis != lanes]
            swapped = Layout.make_dense([x.shape[axis] for axis in (*kept, lanes)])
            self._add_shuffle_cost(
                _SUBLANE_SWAP, max(x.count_registers(), swapped.count_registers()), event
            )
        if order[-1] != lanes:
            self._deferred_transposes[event] = result
        return result

    def _add_shuffle_cost(
        self, cost_per_register: int, register_count: int, event: VectorOp
    ) -> None:
        """Add the cost of sublane shuffles. Types under 32 bits are also unpacked and repacked."""
        is_packed = _get_packing(get_aval(event.eqn.invars[0]).dtype) > 1
        if is_packed:
            cost_per_register += 2 if cost_per_register == _SUBLANE_SWAP else 1
        self.usage.alu += register_count * cost_per_register

    def _visit_reshape(self, event: VectorOp, operands: list[Layout]) -> Layout:
        x, shape = operands[0], _get_result_shape(event)
        kept = [(n, v) for n, v in zip(x.shape, x.varies, strict=True) if n > 1]
        if not shape or [n for n, _ in kept] != [n for n in shape if n > 1]:
            result = Layout.make_dense(shape)
            if shape and (
                x.shape[-1] != shape[-1] or x.count_registers() != result.count_registers()
            ):
                self._add_shuffle_cost(
                    _SUBLANE_SWAP, max(x.count_registers(), result.count_registers()), event
                )
            return result
        sizes = iter(kept)
        varies = tuple(n > 1 and next(sizes)[1] for n in shape)
        was_column = x.is_column or x.shape[-1:] == (1,)
        in_all_lanes = x.in_all_lanes if x.is_column else not any(x.varies[-1:])
        if shape[-1] > 1:
            return Layout(shape, varies, was_column, in_all_lanes or not was_column)
        if was_column or not kept:
            return Layout(shape, (*varies[:-1], not in_all_lanes))
        if len(x.shape) == 2:
            self._deferred_transposes[event] = replace(x, is_column=True)
            return Layout(shape, varies)
        return Layout(
            shape, varies, depth=self._add_cross_lane_cost(replace(x, is_column=True), None)
        )

    def _visit_slice(self, event: VectorOp, operands: list[Layout]) -> Layout:
        """Add the cost of a slice or a concatenation, which is free if it is register-aligned."""
        result = Layout.make_dense(_get_result_shape(event))
        full_shape, slice_shape = sorted(
            (operands[0].shape, result.shape), key=math.prod, reverse=True
        )
        starts: tuple[int, ...] = event.eqn.params.get("start_indices") or slice_shape
        (*_, rows, lanes), (*_, all_rows, all_lanes) = (1, 1, *slice_shape), (1, 1, *full_shape)
        *_, first_row, first_lane = (0, 0, *starts)
        if lanes != all_lanes and first_lane % LANES:
            self.usage.cross_lane += result.count_registers()
            return replace(result, depth=1)
        if rows != all_rows and first_row % SUBLANES:
            self._add_shuffle_cost(_SUBLANE_EXTRACT, result.count_registers(), event)
        return result

    def _visit_permute(self, event: VectorOp, _: list[Layout]) -> Layout:
        result = Layout.make_dense(_get_result_shape(event), depth=1)
        self.usage.cross_lane += result.count_registers()
        return result

    def _visit_access(self, event: VectorOp, operands: list[Layout]) -> Layout:
        eqn, view = event.eqn, event.view
        name = eqn.primitive.name
        aval = get_aval((eqn.outvars or eqn.invars[1:])[0])
        accessed = Layout.make_dense(aval.shape)
        if view and len(aval.shape) > 1 and view.extents[-2].step == 0:
            # A load with a stride of 0 broadcasts one row to all sublanes, like a constant.
            return replace(accessed, varies=(*accessed.varies[:-2], False, True))
        if view and len(view.shape) > 2 and view.extents[-2].is_squeezed and len(aval.shape) > 1:
            # One sublane of many registers: each is loaded whole, and its row is extracted.
            accessed = Layout.make_dense((*aval.shape[:-1], 1, aval.shape[-1]))
            cost_per_register = _SUBLANE_EXTRACT if view.shape[-2] > 1 else 0
            self._add_shuffle_cost(cost_per_register, accessed.count_registers(), event)
        ref_shape = view.shape if view else aval.shape
        rows = ref_shape[-2] if len(ref_shape) >= 2 else 1
        tile_rows = infer_tile_rows(self.machine.chip, rows, aval.dtype)
        register_count = accessed.count_registers(max(tile_rows // SUBLANES, 1))
        ways = count_bank_conflict_ways(view) if view else 1
        # A conflicting access takes one cycle for each way, and occupies every slot of its unit.
        conflict_cycles = ways * register_count if ways > 1 else 0
        if name in ("get", "masked_load", "addupdate"):
            self.usage.loads += register_count
            self.usage.blocked_load_slots += max(conflict_cycles * LOAD_SLOTS - register_count, 0)
        if name not in ("get", "masked_load"):
            self.usage.stores += register_count
            self.usage.blocked_store_slots += max(conflict_cycles * STORE_SLOTS - register_count, 0)
        if name == "addupdate":
            self.usage.alu += register_count
        stages = 0
        if name in ("swap", "addupdate") and operands[1].is_column:
            stages = self._add_cross_lane_cost(operands[1], None)
        return Layout.make_dense(aval.shape, stages)

    def _visit_matmul(self, event: VectorOp, operands: list[Layout]) -> Layout:
        """Add the cost of a matmul: each row of the lhs is multiplied by each tile of the rhs."""
        eqn, mxu_size = event.eqn, self.machine.chip.info.mxu_column_size
        batch, rows, depth, columns = get_matmul_sizes(eqn)
        lhs = get_aval(eqn.invars[0])
        precision = eqn.params["precision"]
        is_exact = lhs.dtype == jnp.float32 and lax.Precision.HIGHEST in (precision or ())
        passes = batch * (_FLOAT32_PASSES if is_exact else 1)
        row_cost = 1 / self.machine.get_mxu_speedup(lhs.dtype, get_aval(eqn.invars[1]).dtype)
        for tile_depth in _split_into_mxu_tiles(depth, mxu_size):
            for tile_width in _split_into_mxu_tiles(columns, mxu_size):
                weight_load_rows = self.machine.weight_load * tile_depth * tile_width / mxu_size
                streamed_rows = row_cost * round_up(rows, SUBLANES)
                self.usage.mxu_rows += passes * max(streamed_rows, weight_load_rows)
        result = Layout.make_dense(_get_result_shape(event), depth=1)
        partial_sums = passes // batch * len(_split_into_mxu_tiles(depth, mxu_size))
        self.usage.alu += (partial_sums - 1) * result.count_registers()
        if len(lhs.shape) - 1 not in eqn.params["dimension_numbers"][0][0]:
            self.usage.cross_lane += operands[0].count_registers(_get_packing(lhs.dtype))
            return replace(result, depth=2)
        return result


def _split_into_mxu_tiles(size: int, mxu_size: int) -> list[int]:
    size = round_up(size, LANES)
    return [min(mxu_size, size - start) for start in range(0, size, mxu_size)]


def _get_result_shape(event: VectorOp) -> tuple[int, ...]:
    return tuple(get_aval(event.eqn.outvars[0]).shape) if event.eqn.outvars else ()

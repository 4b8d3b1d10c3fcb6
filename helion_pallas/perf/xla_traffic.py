"""The HBM traffic of XLA operations outside kernels, assuming that XLA fuses all that it can.

Elementwise and layout operations cause no traffic themselves: their results record the reads that
they need. Those reads and one write are reported when a kernel, a reduction or the caller needs the
result in memory. Operations on indices are reported separately from those on data, as overhead.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from helion_pallas.chips import Chip
from helion_pallas.perf import tiling
from helion_pallas.perf.builder import make_unsupported_error
from helion_pallas.perf.jaxprs import get_aval
from helion_pallas.perf.scalar_program import Listener, OverheadKind, XlaOverhead, is_integer
from helion_pallas.perf.xla_layouts import MemoryLayout, find_layout_copy


def _parse_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FUSED = _parse_names(
    """abs acos add add_any and asin atan atan2 bitcast_convert_type broadcast_in_dim cbrt ceil
    clamp clz concatenate convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1
    floor ge gt integer_pow iota is_finite le log log1p log2 logistic lt max min mul ne neg
    nextafter not one_minus_square or pad population_count pow reduce_precision rem reshape rev
    round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt
    square squeeze stack sub tan tanh tile transpose xor eq_to le_to lt_to"""
)
_SELECTIONS = _parse_names("slice dynamic_slice gather split unstack")
_UPDATES = _parse_names(
    "dynamic_update_slice scatter scatter-add scatter-max scatter-min scatter-mul"
)
_UNFUSED = _parse_names(
    """argmax argmin cumlogsumexp cummax cummin cumprod cumsum dot_general reduce_and reduce_max
    reduce_min reduce_or reduce_prod reduce_sum sort top_k"""
)
_RESHAPES = _parse_names("reshape squeeze broadcast_in_dim")
# XLA lowers a scan to windowed reductions of at most this many elements.
_SCAN_WINDOW = 128
IDENTITIES = _parse_names(
    """device_put name optimization_barrier reshard sharding_constraint stop_gradient
    with_memory_space_constraint"""
)


@dataclass(eq=False)
class XlaValue:
    """An array outside kernels. `value` is None unless its elements were computed."""

    aval: Any
    value: np.ndarray | None = None
    # The fraction of each array that computing this one reads, or None once it is materialised.
    pending_reads: dict[XlaValue, float] | None = None
    in_smem: bool = False
    # The layout of an argument or of a kernel's result. XLA gives others the layout that is needed.
    layout: MemoryLayout | None = None
    # For the result of a transpose: its operand and its permutation.
    transposed_from: tuple[XlaValue, tuple[int, ...]] | None = None

    @property
    def is_known(self) -> bool:
        """Whether every element has a value. A kernel may write only part of a result."""
        return self.value is not None and not np.ma.is_masked(self.value)

    @property
    def is_scalar(self) -> bool:
        return not getattr(self.aval, "shape", ())

    @property
    def is_data(self) -> bool:
        """Whether its traffic is counted. Scalars and known integers are indices, not data."""
        is_index = self.value is not None and is_integer(self.aval.dtype)
        return not (self.is_scalar or is_index)

    @property
    def reads(self) -> dict[XlaValue, float]:
        """The fraction of each array in memory that a consumer of this one reads."""
        if self.pending_reads is not None:
            return self.pending_reads
        return {} if self.is_scalar else {self: 1.0}


class XlaTraffic:
    """Reports to a listener what each operation reads and writes."""

    def __init__(self, chip: Chip, listener: Listener) -> None:
        self.chip, self.listener = chip, listener
        # The latest equation with a line in the user's code. A jitted function of JAX has none.
        self.user_eqn: JaxprEqn | None = None

    def materialize(self, array: XlaValue) -> None:
        """Report the traffic that puts `array` in memory, unless it is already there."""
        if array.pending_reads is not None and not array.is_scalar:
            self._report_traffic(array.pending_reads, [array])
        array.pending_reads = None

    def require_layout(
        self, array: XlaValue, layout: MemoryLayout, eqn: JaxprEqn | None = None
    ) -> None:
        """Put `array` in memory with `layout`, for the launch `eqn` or else for the caller."""
        self.materialize(array)
        if array.layout and (copy := find_layout_copy(self.chip, array.layout, layout)):
            self.listener.on_xla_overhead(copy._replace(eqn=eqn))
            array.layout = layout

    def record_equation(
        self, eqn: JaxprEqn, operands: Sequence[XlaValue], results: Sequence[XlaValue]
    ) -> None:
        """Report the traffic of `eqn`, or if it fuses, add its reads to `results`."""
        name, arrays = eqn.primitive.name, (*operands, *results)
        if name == "empty" or all(array.is_scalar for array in arrays):
            return
        has_data = any(array.is_data for array in arrays)
        source = operands[0] if self._is_free(eqn) else _find_untransposed_source(eqn, operands)
        if source is not None:
            results[0].pending_reads = source.pending_reads
            results[0].layout = source.layout
            return
        if name == "transpose":
            results[0].transposed_from = operands[0], eqn.params["permutation"]
        if overhead := _find_compute_overhead(eqn, has_data):
            self.listener.on_xla_overhead(overhead._replace(eqn=self.user_eqn))
        if name in _FUSED:
            results[0].pending_reads = _merge_reads(operands)
        elif name in _SELECTIONS:
            self._record_selection(name, operands, results)
        elif name in _UPDATES:
            self._record_in_place_update(name, operands)
        elif name in _UNFUSED or not has_data:
            self._report_traffic(_merge_reads(operands), results)
            if name == "dot_general" and has_data:
                self.listener.on_xla_matmul(eqn)
        else:
            raise make_unsupported_error(f"the primitive {name} outside a kernel", eqn)

    def _record_selection(
        self, name: str, operands: Sequence[XlaValue], results: Sequence[XlaValue]
    ) -> None:
        source, *indices = operands
        for result in results:
            selected_fraction = _count_elements(result) / max(_count_elements(source), 1)
            selected_reads = _scale_reads(source.reads, selected_fraction)
            result.pending_reads = selected_reads | _merge_reads(indices)
            # A gather of indices is a serial loop, which does not fuse with its vector consumers.
            if name == "gather" and not result.is_data:
                self.materialize(result)

    def _is_free(self, eqn: JaxprEqn) -> bool:
        name = eqn.primitive.name
        if not eqn.invars:
            return False
        operand_type, result_type = get_aval(eqn.invars[0]), get_aval(eqn.outvars[0])
        if name in _RESHAPES and math.prod(operand_type.shape) == math.prod(result_type.shape):
            transposes = name == "reshape" and eqn.params["dimensions"] is not None
            keeps_layout = tiling.has_same_layout(
                self.chip, operand_type.shape, result_type.shape, operand_type.dtype
            )
            return keeps_layout and not transposes
        if name == "convert_element_type":
            return operand_type.dtype == result_type.dtype
        return name in ("bitcast_convert_type", "slice") and operand_type.shape == result_type.shape

    def _record_in_place_update(self, name: str, operands: Sequence[XlaValue]) -> None:
        target, *others = operands
        update = others[0] if name == "dynamic_update_slice" else others[1]
        self.materialize(target)
        updated_part = XlaValue(update.aval, None if target.is_data else update.value)
        self._report_traffic(_merge_reads(others), [updated_part])
        if name.startswith("scatter-") and updated_part.is_data:
            self.listener.on_xla_access(update.aval, 1.0, written=False)

    def _report_traffic(self, reads: dict[XlaValue, float], written: Sequence[XlaValue]) -> None:
        """Report one fused operation, which reads a fraction of each array in `reads`."""
        accesses = [(array, fraction, False) for array, fraction in reads.items()]
        accesses += [(array, 1.0, True) for array in written]
        index_bytes = 0.0
        for array, fraction, is_written in accesses:
            if array.is_data:
                self.listener.on_xla_access(array.aval, fraction, written=is_written)
            else:
                index_bytes += fraction * _count_elements(array) * array.aval.dtype.itemsize
        if not any(array.is_data for array in written):
            overhead = XlaOverhead(OverheadKind.INDEX_TRAFFIC, index_bytes, written[0].aval)
            self.listener.on_xla_overhead(overhead)


def _find_untransposed_source(eqn: JaxprEqn, operands: Sequence[XlaValue]) -> XlaValue | None:
    """If `eqn` inverts an earlier transpose, return that one's operand. XLA removes such a pair."""
    if eqn.primitive.name != "transpose" or operands[0].transposed_from is None:
        return None
    source, permutation = operands[0].transposed_from
    combined = [permutation[axis] for axis in eqn.params["permutation"]]
    return source if combined == sorted(combined) else None


def _find_compute_overhead(eqn: JaxprEqn, has_data: bool) -> XlaOverhead | None:
    """Return the work of `eqn` that does not overlap its HBM traffic, or None."""
    name, result = eqn.primitive.name, get_aval(eqn.outvars[0])
    element_count = math.prod(result.shape)
    if name == "gather" or name.startswith("scatter"):
        kind = OverheadKind.GATHER if name == "gather" else OverheadKind.SCATTER
        index_count = math.prod(get_aval(eqn.invars[1]).shape[:-1])
        return XlaOverhead(kind, index_count, result)
    if name in ("sort", "top_k"):
        keys = get_aval(eqn.invars[0])
        levels = (keys.shape[eqn.params.get("dimension", -1)] - 1).bit_length()
        stage_count = levels * (levels + 1) // 2  # Of a bitonic sort.
        amount = len(eqn.outvars) * math.prod(keys.shape) * stage_count
        return XlaOverhead(OverheadKind.SORT, amount, keys)
    if name.startswith("cum"):
        window_fraction = min(result.shape[eqn.params["axis"]] / _SCAN_WINDOW, 1)
        return XlaOverhead(OverheadKind.SCAN, window_fraction * element_count, result)
    if name in _FUSED and name not in _RESHAPES and not has_data:
        return XlaOverhead(OverheadKind.INDEX_ELEMENTWISE, element_count, result)
    return None


def _scale_reads(reads: dict[XlaValue, float], factor: float) -> dict[XlaValue, float]:
    """Return `reads` times `factor`, with new keys, since two parts of an array are two reads.

    Arrays of one type share a key. Otherwise each level of a scan would multiply the key count.
    """
    keys: dict[tuple[Any, bool], XlaValue] = {}
    scaled: dict[XlaValue, float] = {}
    for array, fraction in reads.items():
        key = keys.setdefault((array.aval, array.is_data), XlaValue(array.aval, array.value))
        scaled[key] = scaled.get(key, 0) + factor * fraction
    return scaled


def _merge_reads(arrays: Sequence[XlaValue]) -> dict[XlaValue, float]:
    return {source: fraction for array in arrays for source, fraction in array.reads.items()}


def _count_elements(array: XlaValue) -> int:
    return math.prod(array.aval.shape)

"""State why each source line takes its time, and which changes can reduce that time."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax

from helion_pallas.errors import Location
from helion_pallas.perf import tiling
from helion_pallas.perf.counter import Counts, format_size, get_matmul_sizes
from helion_pallas.perf.explanation import attribution
from helion_pallas.perf.explanation.attribution import Cost
from helion_pallas.perf.explanation.kernel_report import (
    DmaGroup,
    KernelReport,
    classify_dma,
    get_debug_info,
)
from helion_pallas.perf.explanation.roofline import Roofline
from helion_pallas.perf.jaxprs import get_aval
from helion_pallas.perf.model.machines import Machine
from helion_pallas.perf.scalar_program import DmaStart, VectorOp
from helion_pallas.targets.pallas.debug_info import KernelDebugInfo

_MIN_WASTE_RATIO = 1.3  # An amount under this multiple of its minimum gets no advice to reduce it.

_LARGER_CALL = "Put more sequences in each call."
_GATHER_FORMS = "Gather whole rows, as in `x[rows[t], :]`, or entries of one axis of at most 2,048."
_WHOLE_ROWS = (
    "Access all of dimension -2 at once, as in `{0}[t, :, :]`, and batch any matmul over it."
)
# The reason and the advice for causes that are the same in every kernel.
_FIXED_DIAGNOSES = {
    "launches": ("Each launch of a kernel takes a fixed time.", _LARGER_CALL),
    "instruction fetches": (
        "Each launch loads the kernel's code, and reloads what exceeds instruction memory.",
        "",
    ),
    "SMEM over budget": (
        "Index arrays fill SMEM, so scalar registers spill to HBM.",
        "Split the batch into calls with smaller index arrays.",
    ),
    "one core idle": ("One core finishes before the other.", ""),
    "XLA outside kernels": (
        "XLA runs host code, or copies an array into a shape that DMAs can slice.",
        "Do this work inside a device loop, or pass arrays in the shape that the loop indexes.",
    ),
    "XLA index arithmetic": (
        "XLA computes index arrays, such as work lists, before the kernel starts.",
        "Call all layers that have the same lengths under one `jax.jit`, which shares this work.",
    ),
    "XLA layout copies": (
        "XLA copies an array to change its memory layout.",
        "Make the last dimension a multiple of 128, and do not reshape the last two dimensions.",
    ),
    attribution.BANK_CONFLICTS: (
        "Strided loads or stores in VMEM have a stride that is a multiple of 8, so their rows "
        "share memory banks. The stride that separates heads is the head count.",
        "",
    ),
}


@dataclass(frozen=True)
class Cause:
    """The modelled `seconds` that one source line takes for the cause `name`.

    Attributes:
        reason: What the generated code does, with its counts.
        advice: A change that can reduce `seconds`, or an empty string if none is known.
    """

    name: str
    seconds: float
    reason: str
    advice: str


@dataclass(frozen=True)
class LineCost:
    """The modelled time of the source line `location`, with the largest of its `causes` first."""

    location: Location | None
    seconds: float
    causes: Sequence[Cause]


def format_ratio(ratio: float) -> str:
    """Return `ratio` with about three digits, such as `1.25x`, `12.5x` or `1,250x`."""
    decimals = 2 if ratio < 10 else 1 if ratio < 100 else 0
    return f"{ratio:,.{decimals}f}x"


class Diagnoser:
    """Describes costs. Each `_describe_` method takes those of one line and cause, largest first.

    It returns the reason and the advice.
    """

    def __init__(
        self,
        machine: Machine,
        reports: Mapping[tuple[str, str], KernelReport],
        counts: Counts,
        roofline: Roofline,
    ) -> None:
        self._machine, self._reports = machine, reports
        self._counts, self._roofline = counts, roofline
        self._rules: dict[str, Callable[[Sequence[Cost]], tuple[str, str]]] = {
            attribution.SERIAL_ACCESSES: self._describe_serial_accesses,
            attribution.CACHE_ACCESSES: self._describe_cache_accesses,
            attribution.TILE_COPIES: self._describe_tile_copies,
            attribution.HBM_TRAFFIC: self._describe_traffic,
            attribution.DMA_LATENCY: self._describe_dma_latency,
            attribution.DMA_ISSUE: self._describe_dma_issue,
            attribution.MATMULS: self._describe_matmuls,
            attribution.VECTOR_WORK: self._describe_vector_work,
            attribution.PIPELINE_LATENCY: self._describe_pipeline_latency,
            attribution.SCALAR_WORK: self._describe_scalar_work,
        }

    def build_line_costs(self, costs: Iterable[Cost]) -> list[LineCost]:
        """Return `costs` grouped by line and by cause, the most expensive line first."""
        grouped: dict[Location | None, dict[str, list[Cost]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for cost in sorted(costs, key=lambda cost: -cost.seconds):
            grouped[cost.location][cost.cause].append(cost)
        lines = []
        for location, costs_by_cause in grouped.items():
            causes = [self._build_cause(x) for x in costs_by_cause.values() if x[0].seconds > 0]
            causes.sort(key=lambda cause: -cause.seconds)
            if causes:
                lines.append(LineCost(location, sum(x.seconds for x in causes), causes))
        return sorted(lines, key=lambda line: -line.seconds)

    def _build_cause(self, costs: Sequence[Cost]) -> Cause:
        name = costs[0].cause
        if name in self._rules and costs[0].statement:
            reason, advice = self._rules[name](costs)
        else:
            reason, advice = _FIXED_DIAGNOSES.get(name, ("", ""))
        return Cause(name, sum(cost.seconds for cost in costs), reason, advice)

    def _describe_serial_accesses(self, costs: Sequence[Cost]) -> tuple[str, str]:
        debug_info, iteration_count = (
            _get_debug_info(costs[0]),
            max(x.execution_count for x in costs),
        )
        gathered = [
            (use.array, use.gathered)
            for use in debug_info.uses
            if use and use.gathered and costs[0].location in (*use.loads, *use.stores)
        ]
        subject = f"The indices into `{gathered[0][0]}`" if gathered else "The indices"
        reason = (
            f"{subject} are not a contiguous range, so the access is a loop over them, with "
            f"{iteration_count:,.0f} iterations in all."
        )
        return reason, _GATHER_FORMS

    def _describe_cache_accesses(self, _: Sequence[Cost]) -> tuple[str, str]:
        reason = (
            "The addresses of this access are not known ahead of time, so it looks each tile up in "
            "a cache in VMEM, and then masks and shifts the aligned block that holds it."
        )
        return reason, ""

    def _describe_tile_copies(self, _: Sequence[Cost]) -> tuple[str, str]:
        return "The schedule separates, merges or transposes the heads of each fetched block.", ""

    def _find_dma_group(self, costs: Sequence[Cost]) -> tuple[DmaGroup, Cost]:
        """Return the group of DMAs with the most seconds in `costs`, and its largest cost."""
        seconds: dict[DmaGroup, float] = defaultdict(float)
        largest_costs: dict[DmaGroup, Cost] = {}
        for cost in costs:
            if cost.seconds and cost.kernel and isinstance(cost.statement, DmaStart):
                key = classify_dma(cost.kernel, cost.statement)
                dmas = self._reports[cost.kernel.file, cost.kernel.name].dmas
                group = next(x for x in dmas if (x.array, x.way, x.lines) == key)
                seconds[group] += cost.seconds
                largest_costs.setdefault(group, cost)
        group = max(seconds, key=seconds.__getitem__)
        return group, largest_costs[group]

    def _describe_traffic(self, costs: Sequence[Cost]) -> tuple[str, str]:
        group, cost = self._find_dma_group(costs)
        assert isinstance(cost.statement, DmaStart)
        debug_info, array = _get_debug_info(cost), cost.statement.hbm_view.buffer
        array_bytes = _get_array_bytes(cost)
        compulsory_bytes = self._roofline.array_bytes[group.array] or array_bytes
        reason = f"The core waits for {_format_dmas(group)}, which move {format_size(group.bytes)}"
        if group.bytes < _MIN_WASTE_RATIO * compulsory_bytes:
            can_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize > 2
            return f"{reason}.", f"Store `{group.array}` as bfloat16." if can_narrow else ""
        ratio = format_ratio(group.bytes / compulsory_bytes)
        reason += f": {ratio} the {format_size(compulsory_bytes)} that are needed."
        if _has_scalar_row_index(debug_info, group.array):
            reason += " Each DMA moves several rows of dimension -2, and the access uses one."
            return reason, _WHOLE_ROWS.format(group.array)
        if group.bytes < _MIN_WASTE_RATIO * array_bytes:
            return f"{reason} Each DMA moves an aligned block, of which a part is used.", ""
        reason += " The same data is moved again after it has left VMEM."
        if "resident_rows" in debug_info.options:
            return reason, "Raise `resident_rows`, or the first of `fetch_sizes`."
        reorder = (
            f"Reorder the loops so that those that do not index `{group.array}` are innermost."
        )
        return reason, _join_advice(_advise_larger_tiles(debug_info), reorder)

    def _describe_dma_latency(self, costs: Sequence[Cost]) -> tuple[str, str]:
        group, cost = self._find_dma_group(costs)
        latency = self._machine.dma_latency_seconds
        exposed_count = sum(x.seconds for x in costs) / latency
        reason = (
            f"HBM is idle while the core waits for {_format_dmas(group)}. They start too late to "
            f"hide their latency of {latency * 1e6:.1f} us."
        )
        assert cost.kernel
        if exposed_count < 4 * self._reports[cost.kernel.file, cost.kernel.name].launches:
            return f"{reason} No work precedes the first or follows the last.", _LARGER_CALL
        debug_info = _get_debug_info(cost)
        if any(use and use.array == group.array and use.is_cached for use in debug_info.uses):
            reason += " The array is gathered, and each DMA starts only when its index is reached."
            return reason, "If the indices are consecutive, write them as `start + hl.arange(n)`."
        return reason, "Raise `fetch_sizes`." if "fetch_sizes" in debug_info.options else ""

    def _describe_dma_issue(self, costs: Sequence[Cost]) -> tuple[str, str]:
        group, cost = self._find_dma_group(costs)
        debug_info = _get_debug_info(cost)
        reason = f"The scalar unit starts {_format_dmas(group)}."
        if any(use and use.array == group.array and use.gathered for use in debug_info.uses):
            return f"{reason} The array is gathered, with one DMA for each row or page.", ""
        if "fetch_sizes" in debug_info.options:
            return reason, "Raise `fetch_sizes`."
        if debug_info.schedule.reason or not debug_info.uses:
            return reason, ""
        return reason, "Use larger pages, or adjacent ones, which share a DMA."

    def _describe_matmuls(self, costs: Sequence[Cost]) -> tuple[str, str]:
        cost, machine = costs[0], self._machine
        assert isinstance(cost.statement, VectorOp)
        assert cost.basic_block
        eqn, debug_info = cost.statement.eqn, _get_debug_info(cost)
        sizes = _, rows, depth, columns = get_matmul_sizes(eqn)
        usage = next(x.usage for x in cost.basic_block.statements if x.statement is cost.statement)
        peak_seconds = 2 * math.prod(sizes) / machine.chip.info.bf16_ops_per_second
        efficiency = peak_seconds / usage.get_mxu_seconds(machine)
        reason = (
            f"Its matmuls, mostly [{rows}, {depth}] @ [{depth}, {columns}], run at "
            f"{efficiency:.0%} of the MXU's bfloat16 peak."
        )
        is_float32 = get_aval(eqn.invars[0]).dtype == jnp.float32
        if is_float32 and lax.Precision.HIGHEST in (eqn.params["precision"] or ()):
            advice = 'Use bfloat16 operands, or `matmul_precision="bfloat16"`.'
            return f"{reason} A float32 matmul takes several passes.", advice * bool(
                debug_info.uses
            )
        waste, advice = self._describe_wasted_flops(debug_info)
        mxu_size = machine.chip.info.mxu_column_size
        if efficiency * _MIN_WASTE_RATIO < 1:
            reason += f" The peak needs every dimension to be at least {mxu_size}."
        return f"{reason} {waste}".rstrip(), advice

    def _describe_wasted_flops(self, debug_info: KernelDebugInfo) -> tuple[str, str]:
        floor = self._roofline.floor
        if not floor or not floor.flops or self._counts.flops < _MIN_WASTE_RATIO * floor.flops:
            return "", ""
        reason = (
            f"The call computes {format_ratio(self._counts.flops / floor.flops)} the useful FLOPs, "
            "since tiles include masked pairs and rows past the end of a loop."
        )
        if "block_sizes" not in debug_info.options:
            return reason, ""
        return (
            reason,
            "Run `hp.tune`, which trades this waste against the number of steps.",
        )

    def _describe_vector_work(self, costs: Sequence[Cost]) -> tuple[str, str]:
        assert costs[0].basic_block
        seconds: Counter[str] = Counter()
        for cost in costs:
            if isinstance(cost.statement, VectorOp):
                seconds[cost.statement.eqn.primitive.name] += cost.seconds  # type: ignore[assignment]
        names = ", ".join(f"`{name}`" for name, _ in seconds.most_common(3))
        unit = attribution.get_busiest_vector_unit(costs[0].basic_block)
        waste, advice = self._describe_wasted_flops(_get_debug_info(costs[0]))
        reason = f"Its {unit} limit the vector units, mostly in {names}."
        return f"{reason} {waste}" if advice else reason, advice

    def _advise_fewer_steps(self, cost: Cost) -> str:
        """Return advice to enlarge the tiles, if the FLOPs show that the current ones are full."""
        floor = self._roofline.floor
        are_tiles_full = floor and self._counts.flops < _MIN_WASTE_RATIO * floor.flops
        return _advise_larger_tiles(_get_debug_info(cost)) if are_tiles_full else ""

    def _describe_pipeline_latency(self, costs: Sequence[Cost]) -> tuple[str, str]:
        reason = (
            f"It runs {costs[0].execution_count:,.0f} times on small tiles, and no other work "
            "hides the latency of its matmuls and cross-lane operations."
        )
        return reason, self._advise_fewer_steps(costs[0])

    def _describe_scalar_work(self, costs: Sequence[Cost]) -> tuple[str, str]:
        step_count = max(cost.execution_count for cost in costs)
        reason = f"Index arithmetic and branches run up to {step_count:,.0f} times."
        return reason, self._advise_fewer_steps(costs[0])


def _get_debug_info(cost: Cost) -> KernelDebugInfo:
    assert cost.kernel
    return get_debug_info(cost.kernel)


def _get_array_bytes(cost: Cost) -> int:
    """Return the size of the array in HBM that the DMA of `cost` accesses."""
    assert isinstance(cost.statement, DmaStart)
    array = cost.statement.hbm_view.buffer
    return array.size * tiling.get_itemsize(array.dtype)


def _has_scalar_row_index(debug_info: KernelDebugInfo, array: str) -> bool:
    return any(use and use.array == array and use.has_scalar_row_index for use in debug_info.uses)


def _advise_larger_tiles(debug_info: KernelDebugInfo) -> str:
    """Return advice that names the options which enlarge the tiles of a kernel."""
    if "block_sizes" in debug_info.options:
        return "Raise `block_sizes` in the config."
    return "Raise the `block_size` of `hl.tile`." if debug_info.has_fixed_tiles else ""


def _join_advice(*sentences: str) -> str:
    """Return the nonempty `sentences` as alternatives."""
    first, *others = [*filter(None, sentences)] or [""]
    return " ".join([first, *(f"Or {x[0].lower()}{x[1:]}" for x in others)])


def _format_dmas(group: DmaGroup) -> str:
    noun = "DMA" if group.count == 1 else "DMAs"
    return f"{group.count:,} {noun} of `{group.array}`, of up to {list(group.largest)}"

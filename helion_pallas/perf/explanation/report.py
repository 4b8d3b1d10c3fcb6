"""Format an `Explanation` as the text report that `helion-pallas explain` prints."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from helion_pallas.chips import get_chip
from helion_pallas.perf.counter import format_size
from helion_pallas.perf.explanation.diagnosis import LineCost, format_ratio
from helion_pallas.perf.explanation.kernel_report import KernelReport
from helion_pallas.perf.explanation.source_map import format_location, format_source_line

if TYPE_CHECKING:
    from helion_pallas.perf.explanation import Explanation

_LINE_WIDTH = 100
_MAX_LISTED_LINES = 5
_MIN_LISTED_SHARE = 0.02  # The fraction of the call's time above which a line or a cause is listed.
_MIN_EXPLAINED_SHARE = 0.1  # The fraction above which a cause is explained, once.


def format_report(explanation: Explanation) -> str:
    """Return the report: the most expensive lines, the totals, and the sections of each kernel."""
    capacity = get_chip(explanation.estimate.chip).info.vmem_capacity_bytes
    sections = [
        f"{format_title(explanation)}. Nothing below was measured.",
        *_format_extrapolation_note(explanation.simulated_fraction),
        _format_lines_section(explanation),
        *filter(None, map(_format_direct_section, explanation.kernels)),
        _format_waste_section(explanation),
        _format_bound_section(explanation),
    ]
    for kernel in explanation.kernels:
        sections += _format_kernel_sections(kernel, capacity)
    return "\n\n".join(sections)


def format_title(explanation: Explanation) -> str:
    """Return the call's name, its chip, its modelled time and the ratio of that to the roofline."""
    estimate, roofline_seconds = explanation.estimate, explanation.roofline_seconds
    time = f"{estimate.seconds:,.2f} s" if estimate.seconds >= 1 else format_time(estimate.seconds)
    title = f"{explanation.name} on a TPU {estimate.chip}: {time}, modelled"
    if explanation.simulated_fraction < 1:
        title += " and extrapolated"
    if not roofline_seconds:
        return title
    ratio = format_ratio(estimate.seconds / roofline_seconds)
    return f"{title}, {ratio} the roofline of {format_time(roofline_seconds)}"


def format_time(seconds: float) -> str:
    """Return `seconds` in microseconds, such as `1,234.5 us`."""
    return f"{seconds * 1e6:,.1f} us"


def _format_extrapolation_note(simulated_fraction: float) -> Iterator[str]:
    if simulated_fraction < 1:
        note = (
            "A kernel has too many iterations to simulate. Its times and counts are extrapolated "
            f"from the first {100 * simulated_fraction:.2g}% of them, as if all were alike."
        )
        yield "\n".join(_wrap_text(note))


def _format_lines_section(explanation: Explanation) -> str:
    total = explanation.estimate.seconds
    rows: list[str] = []
    explained_causes: set[str] = set()
    given_advice = {""}
    for line in explanation.lines[:_MAX_LISTED_LINES]:
        if rows and line.seconds < _MIN_LISTED_SHARE * total:
            break
        paragraphs = [_format_causes(line, total)]
        for cause in line.causes:
            is_largest = not rows and cause is line.causes[0]
            is_large = is_largest or cause.seconds >= _MIN_EXPLAINED_SHARE * total
            if cause.reason and is_large and cause.name not in explained_causes:
                explained_causes.add(cause.name)
                paragraphs.append(f"Why: {cause.reason}")
                if cause.advice not in given_advice:
                    given_advice.add(cause.advice)
                    paragraphs.append(f"Try: {cause.advice}")
        source = format_source_line(line.location) if line.location else "(no source line)"
        rows.append(f"{line.seconds / total:4.0%}  {source}")
        rows += [row for text in paragraphs for row in _wrap_text(text, " " * 6)]
    return _format_section("The lines that take the most time (modelled)", rows)


def _format_causes(line: LineCost, total: float) -> str:
    causes = [x for x in line.causes[1:] if x.seconds >= _MIN_LISTED_SHARE * total]
    return ", ".join(f"{x.seconds / total:.0%} {x.name}" for x in (line.causes[0], *causes))


def _format_direct_section(kernel: KernelReport) -> str | None:
    if not (reason := kernel.schedule.reason):
        return None
    quoted = [f"  {format_source_line(reason.location)}"] if reason.location else []
    lines = [*_wrap_text(reason.problem), *quoted]
    return _format_section(f"Why {kernel.name} has the direct schedule, not a pipelined one", lines)


def _format_kernel_sections(kernel: KernelReport, capacity: int) -> Iterator[str]:
    schedule = kernel.schedule
    location_suffix = (
        f", the loop at {format_location(schedule.location)}" if schedule.location else ""
    )
    launch_suffix = f", launched {kernel.launches} times" if kernel.launches > 1 else ""
    sentences = [line for x in schedule.sentences for line in _wrap_text(x, "- ")]
    yield _format_section(f"Schedule of {kernel.name}{location_suffix}{launch_suffix}", sentences)

    rows = [("array", "way", "DMAs", "bytes", "largest", "line")]
    for x in kernel.dmas:
        first_line, *other_lines = [*map(format_source_line, x.lines)] or ["-"]
        rows.append(
            (x.array, x.way, f"{x.count:,}", format_size(x.bytes), f"{[*x.largest]}", first_line)
        )
        rows += [("", "", "", "", "", line) for line in other_lines if x.way != "SMEM"]
    yield _format_section("DMAs (counted)", _format_table(rows, "<<>><<"))

    if used_bytes := sum(kernel.vmem.values()):
        parts = {**kernel.vmem, "left for register spills": capacity - used_bytes}
        sizes = [
            (name, format_size(size), f"{size / capacity:.0%}") for name, size in parts.items()
        ]
        title = f"VMEM (counted): {format_size(used_bytes)} of {format_size(capacity)}"
        yield _format_section(title, _format_table(sizes, "<>>"))


def _format_waste_section(explanation: Explanation) -> str:
    counts, floor = explanation.counts, explanation.floor
    title = "Waste against the roofline (counted)"
    amounts: list[tuple[str, Any, Callable[[Any], str]]] = [
        ("HBM bytes", counts.hbm_bytes, format_size),
        ("matmul FLOPs", counts.issued_flops, "{:.3g}".format),
    ]
    if floor is None:
        lines = _format_table(
            [(name, format_amount(amount)) for name, amount, format_amount in amounts], "<>"
        )
        lines += _wrap_text(f"The roofline is not known: {explanation.no_floor}.")
        return _format_section(title, lines)
    rows = [("", "this schedule", "roofline", "ratio")]
    for (name, amount, format_amount), minimum in zip(amounts, floor, strict=True):
        ratio = format_ratio(amount / minimum) if minimum else "-"
        rows.append((name, format_amount(amount), format_amount(minimum), ratio))
    notes = []
    if counts.outside_bytes:
        notes.append(
            f"XLA moves {format_size(counts.outside_bytes)} of the bytes, outside kernels."
        )
    if (padding := counts.padded_bytes - counts.hbm_bytes) > counts.hbm_bytes / 20:
        notes.append(f"Padding to whole memory tiles adds another {format_size(padding)}.")
    return _format_section(title, [*_format_table(rows, "<>>>"), *notes])


def _format_bound_section(explanation: Explanation) -> str:
    total = explanation.estimate.seconds
    parts = sorted(explanation.estimate.parts.items(), key=lambda part: -part[1])
    rows = [(cause, format_time(seconds), f"{seconds / total:.0%}") for cause, seconds in parts]
    utilization = (
        f"Beside these, HBM is busy for {explanation.hbm_seconds / total:.0%} of the time, and "
        f"the MXU for {explanation.estimate.mxu_seconds / total:.0%}."
    )
    lines = [*_format_table(rows, "<>>"), utilization]
    return _format_section(f"Bound by {explanation.bound} (modelled)", lines)


def _format_section(title: str, lines: Sequence[str]) -> str:
    return "\n  ".join([title, *lines])


def _wrap_text(text: str, bullet: str = "") -> list[str]:
    return textwrap.wrap(
        text, _LINE_WIDTH - 2, initial_indent=bullet, subsequent_indent=" " * len(bullet)
    )


def _format_table(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """Return `rows` as aligned lines. `alignments` has a `<` or a `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "  ".join(
        f"{{:{alignment}{n}}}" for alignment, n in zip(alignments, widths, strict=True)
    )
    return [layout.format(*row).rstrip() for row in rows]

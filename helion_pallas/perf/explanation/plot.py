"""Plot the modelled timeline with Matplotlib."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure
lazy from matplotlib.lines import Line2D
lazy from matplotlib.patches import Patch

from helion_pallas.perf.explanation.report import format_time
from helion_pallas.perf.explanation.tracks import (
    LAUNCH,
    MXU_BOUND,
    MXU_BUSY,
    READ,
    SCALAR,
    VECTOR,
    WAITING,
    WRITE,
    XLA,
    Span,
    Track,
)

FORMATS = (".png", ".svg", ".pdf")
_COLORS = {
    MXU_BOUND: "#0072b2",
    VECTOR: "#56b4e9",
    SCALAR: "#303030",
    WAITING: "#d55e00",
    LAUNCH: "#bbbbbb",
    XLA: "#cc79a7",
    MXU_BUSY: "#6a3d9a",
    READ: "#009e73",
    WRITE: "#e6b800",
}
_MAX_DETAIL_DMA_COUNT = 200  # With more, each DMA's bar is too narrow to see.
_MAX_DETAIL_CORE_SPAN_COUNT = 1000
_MIN_DETAIL_SECONDS = 20e-6
_BIN_COUNT = 150
_ROOFLINE_STYLE: dict[str, Any] = {"color": "#e41a1c", "linewidth": 2}


def render_plot(
    title: str, tracks: Sequence[Track], seconds: float, roofline_seconds: float | None, suffix: str
) -> bytes:
    """Return an image of `tracks`, which last for `seconds`, in the format that `suffix` names.

    A short call is drawn span by span. A long one gets a utilisation overview, and the spans of one
    interval. A line marks the time at which a kernel at the roofline would end.
    """
    window = _choose_window(tracks, seconds)
    overview_rows = {}
    if window != (0, seconds):
        dma_tracks = [track for track in tracks if track.is_dma]
        overview_rows = {"core": tracks[:1], "MXU": tracks[1:2], "HBM": dma_tracks}
    detail_rows = [
        (x, [s for s in x.spans if s.end > window[0] and s.start < window[1]]) for x in tracks
    ]
    detail_rows = [(track, spans) for track, spans in detail_rows if spans or not track.is_dma]
    heights = [1.3, 0.8, 0.8] if overview_rows else []
    heights.append(0.3 * len(detail_rows) + 0.4)
    figure = Figure(figsize=(12, sum(heights) + 1.7), dpi=110, layout="constrained")
    *overview, detail = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    for axes, (name, row_tracks) in zip(overview, overview_rows.items(), strict=True):
        _draw_utilization(axes, name, row_tracks, seconds, window)
        axes.tick_params(labelbottom=axes is overview[-1])
    if overview:
        detail.set_title("The part between the dashed lines", loc="left", fontsize="medium")
    _draw_spans(detail, detail_rows, window)
    kinds = {span.kind for track in tracks for span in track.spans}
    handles: list[Any] = [
        Patch(color=x, label=kind) for kind, x in _COLORS.items() if kind in kinds
    ]
    if roofline_seconds is not None:
        for axes in overview or [detail]:
            axes.axvline(roofline_seconds * 1e6, clip_on=False, zorder=4, **_ROOFLINE_STYLE)
        label = f"roofline, {format_time(roofline_seconds)}"
        handles.append(Line2D([], [], label=label, **_ROOFLINE_STYLE))
    figure.legend(handles=handles, loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(title, parse_math=False)
    stream = io.BytesIO()
    figure.savefig(stream, format=suffix.removeprefix("."))
    return stream.getvalue()


def _choose_window(tracks: Sequence[Track], seconds: float) -> tuple[float, float]:
    """Return the interval to draw span by span: the whole call, or a part with exact spans."""
    exact_end = min(seconds, *(track.exact_end for track in tracks))
    all_starts = (span.start for track in tracks if track.is_dma for span in track.spans)
    starts = sorted(start for start in all_starts if start < exact_end)
    start, end = 0.0, exact_end
    if len(starts) > _MAX_DETAIL_DMA_COUNT and seconds > 2 * _MIN_DETAIL_SECONDS:
        first = (len(starts) - _MAX_DETAIL_DMA_COUNT) // 2
        start = starts[first]
        end = min(max(starts[first + _MAX_DETAIL_DMA_COUNT], start + _MIN_DETAIL_SECONDS), end)
    core_ends = [span.end for span in tracks[0].spans if start < span.end < end]
    if len(core_ends) > _MAX_DETAIL_CORE_SPAN_COUNT:
        end = core_ends[_MAX_DETAIL_CORE_SPAN_COUNT]
    return start, end


def _draw_spans(
    axes: Any, rows: Sequence[tuple[Track, Sequence[Span]]], window: tuple[float, float]
) -> None:
    for row, (track, spans) in enumerate(rows):
        bars = [(x.start * 1e6, (x.end - x.start) * 1e6) for x in spans]
        colors = [_COLORS[x.kind] for x in spans]
        # The bar's edge separates adjacent DMAs, and keeps very short ones visible.
        edge_style = {"edgecolor": "black", "linewidth": 0.25 if track.is_dma else 0}
        axes.broken_barh(bars, (row - 0.4, 0.8), facecolors=colors, snap=False, **edge_style)
    axes.set_yticks(range(len(rows)), [track.name for track, _ in rows], parse_math=False)
    axes.set(xlim=np.multiply(window, 1e6), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("modelled microseconds")


def _draw_utilization(
    axes: Any, name: str, tracks: Sequence[Track], seconds: float, window: tuple[float, float]
) -> None:
    """Draw the percentage of time that each kind of span takes, and mark the bounds of `window`."""
    edges = np.linspace(0, seconds, _BIN_COUNT + 1)
    baseline = np.zeros(_BIN_COUNT)
    for kind, color in _COLORS.items():
        top = baseline + sum(100 * _sum_by_bin(x, kind, edges) / edges[1] for x in tracks)
        axes.stairs(top, edges * 1e6, baseline=baseline, fill=True, color=color, linewidth=0)
        baseline = top
    for edge in window:
        axes.axvline(edge * 1e6, color="black", linestyle="--", linewidth=1)
    axes.set(xlim=(0, seconds * 1e6), ylim=(0, 100), yticks=(0, 50, 100), ylabel=f"{name}, %")


def _sum_by_bin(track: Track, kind: str, edges: np.ndarray) -> np.ndarray:
    """Return the seconds that the spans of `kind` in `track` take between adjacent `edges`."""
    intervals = sorted((x.start, x.end) for x in track.spans if x.kind == kind)
    if not intervals:
        return np.zeros(len(edges) - 1)
    # The cumulative time rises within each span, and is constant between spans.
    durations = np.diff(intervals).ravel()
    cumulative_seconds = np.stack([durations.cumsum() - durations, durations.cumsum()], 1)
    return np.diff(np.interp(edges, np.ravel(intervals), cumulative_seconds.ravel()))

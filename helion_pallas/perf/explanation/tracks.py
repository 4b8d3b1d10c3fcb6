"""The modelled timeline as tracks of spans, and its export as a trace for Perfetto."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

READ, WRITE = "DMA from HBM", "DMA to HBM"
MXU_BOUND, VECTOR, SCALAR = "MXU-bound", "vector-bound", "scalar work"
WAITING, LAUNCH, XLA, MXU_BUSY = "waiting for a DMA", "launch", "XLA", "MXU busy"

MAX_EXACT_SPANS = 20_000
_WINDOW_FRACTION = 5e-4  # The duration of a window of totals, as a fraction of the elapsed time.
_MIN_DURATION_SECONDS = 1e-12


class Span(NamedTuple):
    """An interval from `start` to `end`, in seconds. `details` are its arguments in a trace."""

    kind: str
    start: float
    end: float
    details: dict[str, Any]


class Track:
    """One row of the timeline: the activities of a core or of its MXU, or an array's DMAs.

    To bound its memory, only its first `MAX_EXACT_SPANS` spans are exact, up to `exact_end`. After
    that, each short window has one span for the total time of each kind.
    """

    def __init__(self, name: str, *, is_dma: bool = False) -> None:
        self.name, self.is_dma = name, is_dma
        self.spans: list[Span] = []
        self.exact_end = math.inf
        self._window_start: float | None = None
        self._window_seconds: dict[str, float] = defaultdict(float)

    def add_span(
        self, kind: str, start: float, end: float, details: dict[str, Any] | None = None
    ) -> None:
        """Append a span. One without `details` extends an adjacent span of the same `kind`."""
        if end - start < _MIN_DURATION_SECONDS:
            return
        if self.exact_end < math.inf:
            if self._window_start is not None and end > self._window_start * (1 + _WINDOW_FRACTION):
                self.close_window()
            if self._window_start is None:
                self._window_start = start
            self._window_seconds[kind] += end - start
            return
        last = self.spans[-1] if self.spans and not details else None
        if last and last.kind == kind and abs(start - last.end) < _MIN_DURATION_SECONDS:
            self.spans[-1] = last._replace(end=end)
        else:
            self.spans.append(Span(kind, start, end, details or {}))
        if len(self.spans) == MAX_EXACT_SPANS:
            self.exact_end = end

    def close_window(self) -> None:
        """Append the totals of the current window, if there is one."""
        start = self._window_start or 0.0
        for kind, seconds in self._window_seconds.items():
            self.spans.append(Span(kind, start, start + seconds, {"is_total": True}))
            start += seconds
        self._window_start = None
        self._window_seconds.clear()


def to_chrome_trace(title: str, tracks: Sequence[Track]) -> bytes:
    """Return `tracks` as JSON in Chrome's Trace Event Format, whose unit is the microsecond."""
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": title}}
    ]
    for thread_id, track in enumerate(tracks, 2):
        ids = {"pid": 1, "tid": thread_id}
        events.append({"ph": "M", "name": "thread_name", **ids, "args": {"name": track.name}})
        for span in sorted(track.spans, key=lambda span: span.start):
            # Perfetto rounds to nanoseconds, and drops a span that then overlaps its neighbour.
            start, end = round(span.start * 1e9), round(span.end * 1e9)
            times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
            events.append({"ph": "X", "name": span.kind, **ids, **times, "args": span.details})
    return json.dumps({"displayTimeUnit": "ns", "traceEvents": events}).encode()

"""`hp.explain`: a report on a kernel's schedule, its DMAs and its modelled time on a TPU."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from helion_pallas.chips import DEFAULT_CHIP, Chip, get_chip
from helion_pallas.config import Config
from helion_pallas.perf.abstract_interpreter import (
    TracedFunction,
    describe_array,
    trace_function,
    walk_nested_equations,
)
from helion_pallas.perf.counter import Counts
from helion_pallas.perf.explanation.attribution import attribute_time
from helion_pallas.perf.explanation.diagnosis import Diagnoser, LineCost
from helion_pallas.perf.explanation.kernel_report import KernelReport, build_kernel_reports
from helion_pallas.perf.explanation.plot import FORMATS, render_plot
from helion_pallas.perf.explanation.recording import RecordingTimeline
from helion_pallas.perf.explanation.report import format_report, format_title
from helion_pallas.perf.explanation.roofline import Floor, Roofline
from helion_pallas.perf.explanation.tracks import Track, to_chrome_trace
from helion_pallas.perf.jaxprs import get_callee
from helion_pallas.perf.model import MACHINES, Estimate
from helion_pallas.perf.trial import Trial
from helion_pallas.perf.xla_traffic import XlaValue
from helion_pallas.targets.pallas.debug_info import find_module

_HBM_SATURATION_FRACTION = 0.8


@dataclass(frozen=True)
class Explanation:
    """The analysis of one call on one chip. `str` gives the report. Nothing in it is measured.

    Attributes:
        lines: The modelled time of each source line, the most expensive first.
        kernels: The schedule, DMAs and VMEM use of each kernel.
        floor: The roofline bound: the compulsory bytes and useful FLOPs, or None if unknown.
        no_floor: The reason why `floor` is None, or an empty string.
        tracks: The modelled timeline, with a track for each core, MXU and array's DMAs.
        hbm_seconds: The time for which DMAs and XLA's operations occupy HBM.
        simulated_fraction: 1, unless a kernel has too many iterations to simulate. Its figures are
            then extrapolated from this fraction of them.
    """

    name: str
    lines: Sequence[LineCost] = field(repr=False)
    kernels: Sequence[KernelReport] = field(repr=False)
    counts: Counts
    estimate: Estimate
    floor: Floor | None
    no_floor: str = field(repr=False)
    tracks: Sequence[Track] = field(repr=False)
    hbm_seconds: float = field(repr=False)
    simulated_fraction: float = field(repr=False)

    @property
    def roofline_seconds(self) -> float | None:
        """The time for `floor` at the chip's peak rates, or None if it is unknown."""
        if self.floor is None:
            return None
        return get_chip(self.estimate.chip).compute_roofline_seconds(*self.floor)

    @property
    def bound(self) -> str:
        """The bottleneck: `HBM bandwidth` if HBM is saturated, else the largest estimated part."""
        parts = self.estimate.parts
        largest_part = max(parts, key=parts.__getitem__)
        is_saturated = self.hbm_seconds > _HBM_SATURATION_FRACTION * self.estimate.seconds
        if is_saturated and largest_part != "XLA outside kernels":
            return "HBM bandwidth"
        return largest_part

    def __str__(self) -> str:
        return format_report(self)

    def save_picture(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Plot the timeline to `path`, as PNG, SVG or PDF according to its suffix."""
        suffix = get_plot_suffix(path)
        times = self.estimate.seconds, self.roofline_seconds
        _write_file(path, render_plot(format_title(self), self.tracks, *times, suffix), overwrite)

    def save_trace(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the timeline to `path` in Chrome's trace format, which Perfetto opens."""
        _write_file(path, to_chrome_trace(format_title(self), self.tracks), overwrite)


def explain(
    function: Any,
    *args: Any,
    target: str = f"tpu:{DEFAULT_CHIP}",
    config: Config | None = None,
    **kwargs: Any,
) -> Explanation:
    """Analyse `function(*args, **kwargs)` for the TPU that `target` names. It needs no TPU.

    `function` is a Helion kernel, or a function that takes `target` and `config` by keyword, as the
    examples do. Integer arrays are taken by value. Others may be `jax.ShapeDtypeStruct`s.
    """
    if not target.startswith(("tpu", "interpret")):
        raise ValueError(
            f"only a TPU is modelled, so target must name one, as 'tpu:v6e' does; got {target!r}"
        )
    trial = Trial(function, args, kwargs, target)
    assert trial.chip
    traced = _trace_trial(trial, config or Config(), trial.chip)
    recording, roofline = RecordingTimeline(MACHINES[trial.chip.name]), Roofline()
    library_equations: set[JaxprEqn] = set()

    def on_equation(eqn: JaxprEqn, operands: Sequence[XlaValue]) -> None:
        if eqn in library_equations:
            return
        recording.current_eqn = eqn
        if (callee := get_callee(eqn)) is None:
            return
        debug_info = callee.debug_info
        module = find_module(debug_info.func_filename)
        if module and debug_info.func_name == module.entry:
            named_operands = zip(debug_info.arg_names or (), operands, strict=False)
            values = {name: np.asarray(x.value) for name, x in named_operands if x.is_known}
            roofline.add_program(module.traced_program, [*map(values.get, module.parameters)])
        elif Path(debug_info.func_filename or "").is_relative_to(Path(jax.__file__).parent):
            # JAX caches these equations, so their tracebacks may be those of another call.
            library_equations.update(walk_nested_equations(eqn))

    try:
        estimate = recording.simulate(traced, on_equation, recording.extrapolate_kernel)
    except ValueError as error:
        raise ValueError(f"{trial.name} compiles, but cannot be explained: {error}") from error
    if not recording.kernel_totals:
        raise ValueError(f"{trial.name} launches no kernel for these arguments")
    for totals in recording.kernel_totals.values():
        if not find_module(totals.kernel.file):
            roofline.set_unknown(f"{totals.kernel.name} has no Helion source")
    reports = build_kernel_reports(recording.kernel_totals.values(), trial.chip)
    counts, tracks = recording.build_counts(), recording.build_tracks()
    diagnoser = Diagnoser(recording.machine, reports, counts, roofline)
    lines = diagnoser.build_line_costs(attribute_time(recording))
    kernels = list(reports.values())
    return Explanation(
        trial.name,
        lines,
        kernels,
        counts,
        estimate,
        roofline.floor,
        roofline.error,
        tracks,
        recording.get_hbm_seconds(),
        recording.simulated_fraction,
    )


def get_plot_suffix(path: str | os.PathLike[str]) -> str:
    """Return the suffix of `path`, or raise `ValueError` if it is not a plot format."""
    if (suffix := Path(path).suffix.lower()) not in FORMATS:
        raise ValueError(f"a picture's name must end in {' or '.join(FORMATS)}; got {str(path)!r}")
    return suffix


def _trace_trial(trial: Trial, config: Config, chip: Chip) -> TracedFunction:
    """Trace `trial` with its integer arrays as constants, so that their values are validated."""
    leaves, tree = jax.tree.flatten(trial.arguments)
    arrays = {i: x for i, x in enumerate(leaves) if hasattr(x, "shape") and not np.isscalar(x)}
    if any(str(x.dtype) == "torch.float64" for x in arrays.values()):
        raise ValueError("no kernel takes float64 tensors; pass float32 or bfloat16")
    integer_values = {
        i: contents for i, x in arrays.items() if (contents := describe_array(x)[1]) is not None
    }
    # At least one argument must be a tracer, or the call would try to run on a TPU.
    to_trace = {i: x for i, x in arrays.items() if i not in integer_values} or arrays

    def run_trial(traced: dict[int, Any]) -> Any:
        merged_leaves = dict(enumerate(leaves)) | integer_values | traced
        return trial.run(config, *jax.tree.unflatten(tree, merged_leaves.values()))

    return trace_function(run_trial, [to_trace], chip)


def _write_file(path: str | os.PathLike[str], contents: bytes, overwrite: bool) -> None:
    with Path(path).open("wb" if overwrite else "xb") as stream:
        stream.write(contents)

"""The implementation of each subcommand. Each docstring is also that subcommand's help text."""

import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import helion_pallas as hp
from helion_pallas.command.kernel_file import Call
from helion_pallas.perf.explanation.report import format_time
from helion_pallas.perf.trial import Trial, get_helion_kernel

type Action = Callable[[Call, Namespace], None]


def run_explain(call: Call, options: Namespace) -> None:
    """Show the schedule on a TPU, its DMAs and VMEM, its waste, and what bounds its time."""
    explanation = hp.explain(
        call.function, *call.arguments, target=options.target, config=options.config
    )
    print(explanation)
    for path, save in (
        (options.picture, explanation.save_picture),
        (options.trace, explanation.save_trace),
    ):
        if path:
            save(path, overwrite=options.force)
            _report_written_file(path)


def run_emit(call: Call, options: Namespace) -> None:
    """Print the generated module, which runs without this package."""
    if get_helion_kernel(call.function) is None:
        raise ValueError("emit needs the @helion.kernel itself, and not a function that calls it")
    source = hp.compile(call.function, options.target, options.config).source(*call.arguments)
    if options.output is None:
        sys.stdout.write(source)
        return
    with options.output.open("w" if options.force else "x", encoding="utf-8") as stream:
        stream.write(source)
    _report_written_file(options.output)


def run_tune(call: Call, options: Namespace) -> None:
    """Search for the fastest config. Times are measured, or modelled if no TPU is attached."""
    arguments = _move_to_target_device(call.arguments, options.target)
    tuning = hp.tune(call.function, *arguments, target=options.target, config=options.config)
    print(tuning)
    if options.output:
        tuning.save(options.output)
        _report_written_file(options.output)


def run_bench(call: Call, options: Namespace) -> None:
    """Time one call, with the default config and with a tuning. An absent TPU is modelled."""
    trial = Trial(
        call.function, _move_to_target_device(call.arguments, options.target), {}, options.target
    )
    label = f"{trial.name} on {trial.target}"
    default_seconds = trial.get_seconds(hp.Config())
    print(
        f"{label}: {format_time(default_seconds)} ({trial.method}) with the default config",
        flush=True,
    )
    if options.config:
        tuned_seconds = trial.get_seconds(options.config)
        print(
            f"{label}: {format_time(tuned_seconds)} ({trial.method}) with {options.config}, "
            f"{default_seconds / tuned_seconds:.2f}x the speed"
        )


def _move_to_target_device(arguments: Sequence[Any], target: str) -> Sequence[Any]:
    if target != "triton" or not torch.cuda.is_available():
        return arguments
    return [x.cuda() if isinstance(x, torch.Tensor) else x for x in arguments]


def _report_written_file(path: Path) -> None:
    print(f"Wrote {path}", file=sys.stderr)

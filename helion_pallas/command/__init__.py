"""The `helion-pallas` command: explain, emit, tune and bench a kernel file."""

import argparse
import errno
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import helion_pallas as hp
from helion_pallas.chips import DEFAULT_CHIP
from helion_pallas.command import actions
from helion_pallas.command.kernel_file import SAMPLE_FUNCTION, filter_traceback, load_call
from helion_pallas.command.lengths import read_lengths
from helion_pallas.perf.explanation import get_plot_suffix
from helion_pallas.runtime.target import TARGETS

_PROGRAM = "helion-pallas"
_KERNEL_FILE_HELP = f"""\
A kernel file has a function `{SAMPLE_FUNCTION}`, which returns the kernel and then its arguments:

    def {SAMPLE_FUNCTION}(lengths=(100, 20, 700)):
        offsets = torch.tensor([0, *itertools.accumulate(lengths)])
        x = torch.randn(sum(lengths), 8, 128, dtype=torch.bfloat16)
        return my_kernel, x, x, x, offsets
"""


def main(argv: Sequence[str] | None = None) -> None:
    options = _build_parser().parse_args(argv)
    try:
        _run_command(options)
    except BrokenPipeError:  # As after `| head`. Redirect stdout, or its final flush fails too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (hp.CompileError, ValueError, TypeError, NotImplementedError) as error:
        _exit_with_error(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


def _exit_with_error(message: str) -> None:
    sys.exit(f"{_PROGRAM}: {message}")


def _run_command(options: argparse.Namespace) -> None:
    file, function = _split_file_argument(options.kernel)
    columns = [*map(_split_file_argument, options.lengths)]
    _check_outputs(options, inputs=[file, *(path for path, _ in columns)])
    lengths = [read_lengths(path, column) for path, column in columns]
    for name, values in zip(options.lengths, lengths, strict=True):
        if len(values) != len(lengths[0]):
            raise ValueError(
                f"{name} has {len(values)} lengths, but {options.lengths[0]} has {len(lengths[0])}"
            )
        summary = f"{len(values):,} lengths from {min(values):,} to {max(values):,}"
        print(f"{name}: {summary}, {sum(values):,} in all", file=sys.stderr)
    tuning = hp.Tuning.load(options.tuning) if options.tuning else None
    default_target = tuning.target if tuning else options.default_target
    options.target = options.target or default_target
    if tuning and options.target.replace("interpret", "tpu") != tuning.target:
        print(f"Note: {options.tuning} was tuned for {tuning.target}.", file=sys.stderr)
    options.config = tuning.config if tuning else None
    with filter_traceback(file):
        with redirect_stdout(sys.stderr):  # Keep what the kernel file prints out of stdout.
            call = load_call(file, function or SAMPLE_FUNCTION, lengths)
        options.action(call, options)


def _split_file_argument(text: str) -> tuple[Path, str | None]:
    """Split `FILE` or `FILE:NAME` into the path and the name, which may be None."""
    file, colon, name = text.rpartition(":")
    return (Path(file), name) if colon and not Path(text).exists() else (Path(text), None)


def _check_outputs(options: argparse.Namespace, inputs: Sequence[Path]) -> None:
    """Check that each output path can be written, before the command's work, which may be slow."""
    used_paths = {path.resolve() for path in inputs}
    for option in ("output", "picture", "trace"):
        if (path := getattr(options, option, None)) is None:
            continue
        if option == "picture":
            get_plot_suffix(path)
        if path.resolve() in used_paths:
            raise ValueError(f"{path} is named twice. Give --{option} a file of its own.")
        used_paths.add(path.resolve())
        if path.is_dir():
            raise IsADirectoryError(errno.EISDIR, "it is a directory, and not a file", path)
        if not path.parent.is_dir():
            raise FileNotFoundError(errno.ENOENT, "there is no such directory", path.parent)
        if path.exists() and not options.force:
            raise FileExistsError(errno.EEXIST, "it exists. Pass --force to replace it.", path)


def _build_parser() -> argparse.ArgumentParser:
    help_options: dict[str, Any] = {
        "epilog": _KERNEL_FILE_HELP,
        "formatter_class": argparse.RawDescriptionHelpFormatter,
    }
    parser = argparse.ArgumentParser(_PROGRAM, description=hp.__doc__, **help_options)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, action: actions.Action, target: str, **outputs: str) -> None:
        """Add a subcommand. `outputs` maps the name of each output option to its help text."""
        summary = action.__doc__
        command = subparsers.add_parser(name, help=summary, description=summary, **help_options)
        command.set_defaults(action=action, default_target=target)
        command.add_argument(
            "kernel",
            metavar="FILE.py[:FUNCTION]",
            help="a kernel file, or an example's name such as jagged_gdpa",
        )
        command.add_argument(
            "--lengths",
            action="append",
            default=[],
            metavar="FILE[:COLUMN]",
            help=f"a text, CSV or .npy file; repeat it for each parameter of `{SAMPLE_FUNCTION}`",
        )
        command.add_argument(
            "--target",
            choices=TARGETS,
            metavar="TARGET",
            help=f"one of {', '.join(TARGETS)} (default: the tuning's, or {target})",
        )
        command.add_argument(
            "--tuning", type=Path, metavar="FILE", help="a config that `tune` saved"
        )
        for option, help_text in outputs.items():
            flags = ["-o", "--output"] if option == "output" else [f"--{option}"]
            command.add_argument(*flags, type=Path, metavar="FILE", help=help_text)
        if outputs:
            command.add_argument("--force", action="store_true", help="replace files that exist")

    tpu = f"tpu:{DEFAULT_CHIP}"
    add_command(
        "explain",
        actions.run_explain,
        tpu,
        picture="draw the timeline: .png, .svg or .pdf",
        trace="save the timeline for Perfetto",
    )
    add_command("emit", actions.run_emit, tpu, output="write it to this file")
    add_command("tune", actions.run_tune, tpu, output="save the tuning, as JSON")
    add_command("bench", actions.run_bench, "auto")
    return parser

"""The command-line options and report file that `gpu_check` and `tpu_check` share."""

import argparse
import datetime
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path


def create_parser(module: str, description: str | None) -> argparse.ArgumentParser:
    """Return a parser for `python -m benchmarks.<module>`, with `--rehearse` and `--report`."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=description)
    parser.add_argument("--rehearse", action="store_true", help="do a dry run in an interpreter")
    default_name = f"{module.replace('_', '-')}-{datetime.datetime.now():%Y-%m-%d-%H%M%S}.md"
    parser.add_argument(
        "--report", type=Path, default=Path(default_name), help="the report file to create"
    )
    return parser


def require_new_file(parser: argparse.ArgumentParser, report_path: Path) -> None:
    """Exit with a usage error if `report_path` exists."""
    if report_path.exists():
        parser.error(f"{report_path} exists; choose another --report")


def format_code_block(text: str) -> str:
    """Indent `text` as a Markdown code block."""
    return "\n    " + text.replace("\n", "\n    ")


def write_report(report_path: Path, lines: Iterable[str], failures: Sequence[str]) -> None:
    """Write `lines` to `report_path` and to stdout, then exit with an error if any case failed.

    Each line is flushed, so a crash keeps the earlier ones. Iterating over `lines` may append to
    `failures`.
    """
    with report_path.open("x", encoding="utf-8") as file:
        for line in lines:
            for stream in (file, sys.stdout):
                print(line, file=stream, flush=True)
    print(f"\nWrote {report_path}.")
    if failures:
        sys.exit(f"Failed cases: {len(failures)}")

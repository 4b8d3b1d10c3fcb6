"""Result tables, which a benchmark prints as Markdown and, with `--csv`, saves as CSV."""

import argparse
import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

DATA_DIRECTORY = Path(__file__).parents[2] / "docs" / "data"


class Table(NamedTuple):
    """The schema of a table. A cell is a label or one plain number, whose unit is in the header."""

    name: str
    """The CSV file's name, without the suffix."""
    columns: Sequence[str]
    label_widths: Sequence[int] = ()
    """The printed widths of the first columns. The other columns are as wide as their headers."""

    def report_rows(self, rows: Iterable[Sequence[str]], csv_directory: Path | None) -> None:
        """Print each of `rows` when it is computed, then write them all to `csv_directory`.

        If computing a row raises, an existing CSV file is unchanged.
        """
        print(f"\n{self._format_row(self.columns)}")
        print(self._format_row(["---"] * len(self.columns)))
        computed_rows = []
        for row in rows:
            print(self._format_row(row), flush=True)
            computed_rows.append(row)
        if csv_directory is not None:
            csv_directory.mkdir(parents=True, exist_ok=True)
            with (csv_directory / f"{self.name}.csv").open("w", encoding="utf-8") as file:
                csv.writer(file, lineterminator="\n").writerows([self.columns, *computed_rows])

    def _format_row(self, row: Sequence[str]) -> str:
        cells = [cell.rjust(len(column)) for cell, column in zip(row, self.columns, strict=True)]
        for index, width in enumerate(self.label_widths):
            cells[index] = row[index].ljust(width)
        return f"| {' | '.join(cells)} |"


def create_table_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the option `--csv`, whose value is `csv_directory`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--csv",
        dest="csv_directory",
        metavar="DIRECTORY",
        nargs="?",
        type=Path,
        const=DATA_DIRECTORY,
        help="also write each table as CSV to DIRECTORY (docs/data if omitted), replacing its file",
    )
    return parser


def reject_partial_csv(parser: argparse.ArgumentParser, csv_directory: Path | None) -> None:
    """Exit with a usage error if a run of a subset of the rows would replace a full table."""
    if csv_directory is not None and csv_directory.resolve() == DATA_DIRECTORY.resolve():
        parser.error("docs/data holds full tables: run every case, or pass --csv another directory")


def format_microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.0f}"

"""Format Markdown tables incrementally, so that each row appears as soon as it is computed."""

from collections.abc import Iterable, Iterator, Sequence


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Yield the header of a Markdown table, then one line for each of `rows`."""
    yield f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}"
    for row in rows:
        yield f"| {' | '.join(row)} |"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for line in format_table(header, rows):
        print(line, flush=True)

"""The tables of docs/conformance.md, made from the corpus and the recorded outcomes."""

import inspect
import re
from collections import Counter, defaultdict

import helion.language as hl

from benchmarks.common.markdown import format_table
from tests.conformance.backends import TARGET_BACKENDS
from tests.conformance.corpus import CASES
from tests.conformance.outcomes import Outcome, read_outcomes

COLUMNS = [*TARGET_BACKENDS, "helion-pallas", "helion-triton"]
# Names that kernels use without writing `hl.name`.
USAGE_REGEXES = {
    "Tile": r"hl\.tile\(",
    "subscript": r"None\]",
    **{f"tile_{x}": rf"\bt\w?\.{x}\b" for x in ("begin", "block_size", "end", "id", "index")},
}
HEADINGS = {
    Outcome.CORRECT: "Correct",
    Outcome.PLAIN_ONLY: "Correct on a plain batch, silently incorrect on another",
    Outcome.INCORRECT: "Silently incorrect on a plain batch",
    Outcome.REJECTED: "Rejected or crashed",
    Outcome.INTERPRETER: "Inconclusive",
}


def list_language_names():
    public = {name: x for name, x in vars(hl).items() if not name.startswith("_")}
    names = (
        name
        for name, x in public.items()
        if callable(x) and getattr(x, "__module__", "").startswith("helion.language")
    )
    return sorted(names, key=str.lower)


def find_kernels_using(name):
    regex = USAGE_REGEXES.get(name, rf"hl\.{name}\b")
    return [x for x, case in CASES.items() if re.search(regex, _get_source(case.kernel.fn))]


def _get_source(function):
    return inspect.getsource(function).partition("def ")[2]


def _format_support_table(heading, kernels_by_label):
    outcomes = defaultdict(dict, read_outcomes())

    def format_row(label, names):
        cells = (
            _format_correct_count([outcomes[x].get(column) for x in names]) for column in COLUMNS
        )
        return [label, str(len(names)), *cells]

    return format_table(
        [heading, "Kernels", *_quote_names(COLUMNS)],
        (format_row(*x) for x in kernels_by_label.items()),
    )


def _format_correct_count(outcomes):
    return str(outcomes.count(Outcome.CORRECT)) if outcomes and all(outcomes) else "-"


def _quote_names(names):
    return [f"`{x}`" for x in names]


def _format_totals():
    outcomes = defaultdict(dict, read_outcomes())
    counts = [Counter(outcomes[x].get(column) or None for x in CASES) for column in COLUMNS]
    headings = HEADINGS | ({None: "Not yet recorded"} if any(x[None] for x in counts) else {})
    rows = ([heading, *(str(x[outcome]) for x in counts)] for outcome, heading in headings.items())
    return format_table([f"Of {len(CASES)} kernels", *_quote_names(COLUMNS)], rows)


def format_tables():
    """Return each Markdown table, keyed by the name in its marker comment on the page."""
    tagged = defaultdict(list)
    for case in CASES.values():
        for tag in case.tags:
            tagged[tag].append(case.name)
    lines_by_name = {
        "totals": _format_totals(),
        "features": _format_support_table("Feature", dict(sorted(tagged.items()))),
        "names": _format_support_table(
            "Name", {f"`hl.{x}`": find_kernels_using(x) for x in list_language_names()}
        ),
    }
    return {name: "\n".join(lines) for name, lines in lines_by_name.items()}

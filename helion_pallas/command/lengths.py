"""Read sequence lengths from a text, CSV or `.npy` file.

A list holds only lengths, blank lines and comments. In a table, every row after the header is a
record and must have a valid length.
"""

import csv
import io
import json
import re
from decimal import Decimal
from pathlib import Path

import numpy as np

_MAX_TOKEN_COUNT = 2**31 - 1  # Offsets are int32.
# Matches a length, or what may be a mistyped or missing one. A row with such a cell is not a
# header.
_VALUE = re.compile(r"\W?\w?\d\S*|nan|inf|null|none|#?n/?a|#[\w/]+[!?]", re.I)
_THOUSANDS = re.compile(r"\b[1-9]\d{0,2}([.,'_\s])\d{3}(\1\d{3})*\b")

# Cells by their location in the file, such as "line 3".
type Rows = dict[str, list[str]]


def read_lengths(path: Path, column: str | None = None) -> list[int]:
    """Return the lengths in the file at `path`, or raise `ValueError` with the invalid line.

    `column` is a name in the header, or a number from 1. The default is the column whose name ends
    in `len` or `length`, or else the only one that holds numbers.
    """
    try:
        rows = _read_array(path) if path.suffix.lower() == ".npy" else _read_text(path, column)
        lengths = [_parse_length(*cell) for cell in _select_cells(rows, column, path)]
        if not 0 < sum(lengths) <= _MAX_TOKEN_COUNT:
            raise ValueError(f"the lengths must add up to between 1 and {_MAX_TOKEN_COUNT:,}")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path}: {error}") from None
    return lengths


def _read_array(path: Path) -> Rows:
    with path.open("rb") as stream:
        array = np.lib.format.read_array(stream, allow_pickle=False).squeeze()
    if array.dtype.kind not in "iuf" or array.ndim > 2:
        raise ValueError(f"it must hold a vector of lengths; got {array.dtype}{list(array.shape)}")
    matrix = array if array.ndim == 2 else array.reshape(-1, 1)
    return {f"entry {i}": [f"{x:.17g}" for x in row] for i, row in enumerate(matrix.tolist())}


def _read_text(path: Path, column: str | None) -> Rows:
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data), errors="replace").rstrip("\x1a\r\n ")
    lines = {
        f"line {number}": line.strip()
        for number, line in enumerate(io.StringIO(text, newline=None), 1)
        if line.strip() and (not line.lstrip().startswith("#") or _VALUE.fullmatch(line.strip()))
    }
    body = "\n".join(lines.values())
    if printed := re.fullmatch(r"[\w.]*\(?\[([^][]*)\][^][\n]*", body):  # As in `tensor([1, 2])`.
        return {f"entry {i}": [x] for i, x in enumerate(printed[1].replace(",", " ").split())}
    if re.fullmatch(r"\d[^\t;,| ]*", body):
        return {location: [line] for location, line in lines.items()}
    if column is None and re.fullmatch(r"\d.*", body):
        if ambiguous := re.search(r"(?<![\d,])\d{1,3},\d{3}(?!,?\d)|\d+,0\d\d", body):
            raise ValueError(f"{next(iter(lines))}: {ambiguous[0]!r} may be one length or several")
        items = re.split(r" *[\t;,| ] *", body.rstrip(","))
        return {f"entry {i}": [x] for i, x in enumerate(items)}
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))

    def count_split_rows(delimiter: str) -> int:
        return sum(len(x) > 1 and _has_value(x) for x in _parse_csv(text, delimiter).values())

    return _parse_csv(text, max("\t;,| ", key=count_split_rows), strict=True)


def _parse_csv(text: str, delimiter: str, strict: bool = False) -> Rows:
    stream = io.StringIO(text, newline=None)
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=strict)
    rows, location = {}, "line 1"
    try:
        for cells in reader:
            rows[location] = [cell.strip() for cell in cells]
            location = f"line {reader.line_num + 1}"
    except csv.Error:
        raise ValueError(f"{location} has an unmatched quote") from None
    return rows


def _has_value(cells: list[str]) -> bool:
    return any(map(_VALUE.fullmatch, cells))


def _find_columns(names: list[str], column: str | None) -> list[int]:
    pattern = r"len(gth)?s?\b" if column is None else f"^{re.escape(column)}$"
    return [i for i, name in enumerate(names) if re.search(pattern, name, re.I)]


def _split_header(rows: Rows, column: str | None) -> tuple[list[str], Rows]:
    """Return the names in the header, if there is one, and the records. Titles are dropped."""
    table = list(rows.values())
    # pandas writes this header for an unnamed Series.
    is_header = [x == ["", "0"] or bool(column and _find_columns(x, column)) for x in table[:1]]
    first = next((i for i in range(sum(is_header), len(table)) if _has_value(table[i])), None)
    if first is None:
        raise ValueError("it holds no numbers")
    column_count = len(table[first])
    full_rows = [i for i in range(first + 1) if len(table[i]) >= column_count]

    def rank_header(i: int) -> tuple[bool, bool]:
        is_title = table[i][0].startswith("#") or not table[i + 1]
        return not _find_columns(table[i], column), is_title

    header = min((i for i in full_rows[:-1] if table[i][-1]), key=rank_header, default=None)
    names, start = ([], full_rows[0]) if header is None else (table[header], header + 1)
    # Concatenated files repeat the header. In a single column, an empty row is a missing length.
    remaining = list(rows.items())[start:]
    return names, {
        location: cells
        for location, cells in remaining
        if (cells != names or not names) and (any(cells) or column_count == 1)
    }


def _select_cells(rows: Rows, column: str | None, path: Path) -> list[tuple[str, str]]:
    """Return the location and the text of each length."""
    names, records = _split_header(rows, column)
    first = next(filter(_has_value, records.values()))
    for location, cells in records.items():
        if len(cells) > len(names or first) or (not names and 0 < len(cells) < len(first)):
            raise ValueError(f"{location} has {len(cells)} values. Remove any thousands separator.")
        if any(re.fullmatch(r"(grand |sub)?(total|sum|mean|average):?", x, re.I) for x in cells):
            raise ValueError(f"{location} sums up other lines. Remove it.")
    numeric = [i for i, x in enumerate(first) if _VALUE.fullmatch(x) and names[i : i + 1] != [""]]
    matches = _find_columns(names, column) or (numeric if column is None else [])
    if column and column.isdecimal():
        matches = [i for i in range(len(first)) if i + 1 == int(column)]
    if len(matches) != 1:
        choices = " or ".join(repr(f"{path}:{names[i] if names else i + 1}") for i in numeric)
        raise ValueError(
            f"{next(iter(records))} has several columns. Write {choices}, or remove any thousands "
            "separator."
        )
    (index,) = matches
    return [(location, "".join(cells[index : index + 1])) for location, cells in records.items()]


def _parse_length(location: str, text: str) -> int:
    is_decimal = re.fullmatch(r"\+?\d+([.,]\d*)?(e[-+]?\d{1,2})?", text, re.I)
    number = Decimal(text.replace(",", ".")) if is_decimal else None
    is_integer = number is not None and number == int(number)
    if _THOUSANDS.fullmatch(text):
        digits = re.sub(r"\D", "", text)
        if is_integer:
            raise ValueError(f"{location}: {text!r} may be {text[:-4]} or {digits}. Write digits.")
        if text[-4] != "." or text.count(".") > 1:  # A number like 1.234 is more often a fraction.
            return int(digits)
    if number is None or not is_integer:
        raise ValueError(f"{location}: {text[:40]!r} is not a length. Write a whole number.")
    return int(number)

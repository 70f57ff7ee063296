"""Judge whether a first row names the columns. Only evidence can spare the user a warning."""

import collections
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...columns.names import loose
from ...columns.text import CURRENCY_SIGNS, is_missing

_COLUMNS_TO_JUDGE_BY, _ROWS_TO_JUDGE_BY, _CHARACTERS_TO_JUDGE_BY = 50, 100, 80
_NUMBER = re.compile(rf"[<>{CURRENCY_SIGNS}]?[+-]?[.,]?\d[\d.,]*(e[+-]?\d+)?%?", re.I)
_USUAL_NAME = re.compile(
    r"(\w*_)?(id|name|label|class|target|text|date|path)|age|sex|gender|file(name)?|category"
    r"|sentence|question|outcome|diagnosis|patient|subject|sample|gene|country|city|code|value"
    r"|review|sentiment"
)


def may_be_data(row: list[str], columns: list[pa.ChunkedArray]) -> bool:
    """Weigh each cell against its column: is it one more value, or something else?"""
    row, columns = row[:_COLUMNS_TO_JUDGE_BY], columns[:_COLUMNS_TO_JUDGE_BY]
    below = [
        [cell[:_CHARACTERS_TO_JUDGE_BY].strip() for cell in column[:_ROWS_TO_JUDGE_BY].to_pylist()]
        for column in columns
    ]
    numbered = [at for at, cell in enumerate(row) if _NUMBER.fullmatch(cell)]
    if not numbered and any(map(_names_numbers, row, below, columns)):
        return False  # though another name may be one of its column's values, as "dead" is
    series = _is_series([row[at] for at in numbered], [below[at] for at in numbered])
    weights = [
        1 if series and at in numbered else _weight(cell, below[at], columns[at])
        for at, cell in enumerate(row)
    ]
    # A word that the row repeats, such as a code for "not done", speaks for a header only once.
    return sum(min(w, w / row.count(cell)) for w, cell in zip(weights, row, strict=True)) <= 0


def repeated_at(row: list[str], columns: list[pa.ChunkedArray]) -> int | None:
    """Find a header again among the rows, as where files were joined end to end."""
    if len(set(row)) < 2 or any(map(_NUMBER.fullmatch, row)):
        return None
    if (at := pc.index(columns[-1], row[-1]).as_py()) < 1:
        return None
    again = [column[at].as_py().strip('\ufeff" ') for column in columns]
    has_numbers = any(_NUMBER.fullmatch(column[at - 1].as_py()) for column in columns)
    return at if again == row and has_numbers else None


def _names_numbers(cell: str, below: list[str], column: pa.ChunkedArray) -> bool:
    values = [value for value in below if not is_missing(value)]
    numeric = len(values) >= 10 and all(map(_NUMBER.fullmatch, values))
    return numeric and _weight(cell, below, column) > 0


def _weight(cell: str, below: list[str], column: pa.ChunkedArray) -> float:
    """Above 0 for a name, and below 0 for a value."""
    if is_missing(cell):
        return 0
    values, start = [v for v in below if not is_missing(v)], cell[:_CHARACTERS_TO_JUDGE_BY]
    if _NUMBER.fullmatch(cell):
        return -2 if _could_be_among(cell, values) else -1
    recurs = start in values or pc.index(column, cell).as_py() >= 0
    if recurs or ("9" in _shape(start) and _shape(start) in map(_shape, values)):
        return -2
    if not any(map(str.isalpha, start)):
        return 0
    usual = 4 * bool(_USUAL_NAME.fullmatch(loose(start)))
    numeric = 2 * sum(1 for value in values if _NUMBER.fullmatch(value)) > len(values)
    if usual or numeric:
        return usual + numeric
    counts = collections.Counter(values)
    categories = len(values) >= 10 and 10 * list(counts.values()).count(1) < len(values)
    styles = set(map(_style, values))
    return 0.25 * (categories or (len(styles) == 1 < len(values) and _style(start) not in styles))


def _shape(cell: str) -> str:
    """What two dates, or two ids, have in common."""
    return re.sub(r"\d+", "9", cell)


def _style(cell: str) -> tuple[bool, ...]:
    """Whether a cell has digits, is a sentence, and starts with a capital."""
    return "9" in _shape(cell), cell.count(" ") > 2, cell[:1].isupper()


def _is_series(cells: list[str], below: list[list[str]]) -> bool:
    """Numbers can be names, but then they run in order, as years and wavelengths do."""
    if len(cells) < 3 or not _in_order(cells):
        return False
    if len(cells) >= 8 and not any(map(_in_order, list(zip(*below, strict=True))[:5])):
        return True
    return not any(map(_could_be_among, cells, below))


def _in_order(cells: list[str] | tuple[str, ...]) -> bool:
    steps = np.diff(_numbers(list(cells)))
    return len(steps) == len(cells) - 1 and bool((steps > 0).all() or (steps < 0).all())


def _could_be_among(cell: str, below: list[str]) -> bool:
    numbers, own = _numbers(below), _numbers([cell])
    if not numbers or not own:
        return True
    low, high = min(numbers), max(numbers)
    margin = max(high - low, 1, 0 if len(numbers) >= 5 else 3 * max(high, -low))
    return low - margin <= own[0] <= high + margin


def _numbers(cells: list[str]) -> list[float]:
    plain = (re.fullmatch(r"-?\d{0,15}[.,]?\d{1,20}(e[+-]?\d\d?)?", cell, re.I) for cell in cells)
    return [float(match[0].replace(",", ".")) for match in plain if match]

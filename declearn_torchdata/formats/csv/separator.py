"""Choose the separator of delimited text."""

import collections
import dataclasses
import re

from ...columns.text import as_number, is_missing
from ...errors import DataError, option, show, warn
from ..table_options import WHITESPACE, TableOptions
from .records import Delimited, Record

_SEPARATORS = ",;\t|"


def delimit(data: bytearray, name: str, options: TableOptions) -> Delimited:
    """Take the given separator, or the one that splits most of the first records to one width."""
    if not options.skip_rows and (stated := re.match(rb"sep=([,;\t|])\r?\n", data)):  # for Excel
        options = dataclasses.replace(options, sep=options.sep or stated[1].decode(), skip_rows=1)
    fallback = next(sep for sep in _SEPARATORS if sep != options.decimal)
    text = Delimited(data, name, options.sep or fallback, options.quote, options.skip_rows)
    if options.sep:
        return text.at_whitespace() if options.sep in WHITESPACE else text
    scores = {
        sep: score
        for sep in _SEPARATORS
        if (score := _score(dataclasses.replace(text, sep=sep), options.decimal))
    }
    best = [sep for sep, score in scores.items() if score == max(scores.values())]
    text = dataclasses.replace(text, sep=best[0] if best else fallback)
    head, fits = text.readable_head(), bool(best) and scores[text.sep][0]
    if text.sep == "\t" and (fits or len({len(record.cells) for record in head}) == 1):
        if _starts_with_spaced_numbers(head):
            _advise_whitespace(text)
    elif not fits and _is_spaced(text):
        if not _may_be_one_column(text, head):
            return text.at_whitespace()
        _advise_whitespace(text)
    if len(best) > 1:
        raise DataError(
            f"{name} could be split on {show(best[0])} or on {show(best[1])}. "
            f"Pass {option('sep', best[0])} or {option('sep', best[1])}."
        )
    return text


def _score(text: Delimited, decimal: str) -> tuple[bool, int, float, bool, int] | None:
    head = text.readable_head()
    widths = collections.Counter(len(r.cells) for r in head if len(r.cells) > 1)
    if not widths or (text.sep == decimal and len(head[0].cells) == 1):
        return None
    first, (width, count) = head[0], widths.most_common(1)[0]
    # The header weighs most: cells can hold lists or decimal commas, and names rarely do.
    header_fits = 1 < first.width <= width <= len(first.cells) + 1
    # Without a header, `1,5;2,5` splits evenly both ways, and into numbers one way.
    numbers = sum(map(_is_number, first.cells)) / len(first.cells)
    return header_fits and 2 * count > len(head), count, numbers, text.sep != decimal, width


def _is_spaced(text: Delimited) -> bool:
    """Spaces also stand between the words of one column, so they must set numbers apart."""
    start = text.data[: text.data.find(b"\n", 2**20) + 1 or None]
    spaced = dataclasses.replace(text, data=start).at_whitespace()
    if not (head := spaced.readable_head()):
        return False
    width, count = collections.Counter(record.width for record in head).most_common(1)[0]
    rows = [record.cells[:width] for record in head[1:] or head if record.width == width]
    if width == 1 or 4 * count < 3 * (len(head) - 1):
        return False
    numeric = sum(all(map(_is_number, cells[-5:])) for cells in zip(*rows, strict=True))
    row_names = head[0].width == width - 1 and spaced.starts_quoted(head[0])
    return row_names or numeric >= (1 if head[0].width == width else 3)


def _may_be_one_column(text: Delimited, head: list[Record]) -> bool:
    """`Total cost` above `1 200` is as likely to be one column as two."""
    lines = [record.raw[0].strip() for record in head]
    if not lines or any("  " in line or "\t" in line for line in lines):
        return False
    return len(lines[0].split()) <= 2 and not text.starts_quoted(head[0])


def _starts_with_spaced_numbers(head: list[Record]) -> bool:
    """Columns that are aligned with spaces may have a tab among them."""
    words = [record.cells[0].split() for record in head]
    if len(counts := set(map(len, words))) != 1 or counts.pop() < 2:
        return False
    return all(_is_number(word) for row in words[1:] or words for word in row)


def _advise_whitespace(text: Delimited) -> None:
    warn(
        f"The spaces in {text.name} are read as part of its values. If they separate columns, pass "
        f"{option('sep', 'whitespace')}. If they do not, pass {option('sep', text.sep)}."
    )


def _is_number(cell: str) -> bool:
    return is_missing(cell) or as_number(cell.replace(",", ".").lstrip("0") or "0") is not None

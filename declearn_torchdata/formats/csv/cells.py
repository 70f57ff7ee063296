"""Split delimited text into named columns of text, each row with its line number."""

import array
import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...errors import DataError, option, show, show_some, warn
from ..table_options import TableOptions
from .first_row import may_be_data, repeated_at
from .records import RECORDS_TO_JUDGE_BY, Delimited, Record
from .separator import delimit

MAX_COLUMNS = 100_000
MAX_ROW_BYTES = 16 * 2**20
_QUOTED_START = re.compile(rb'"(?<![^\t\n]")[^"\t\n]+" *[^"\s]')  # as in: "Never", she said


class TextColumns(NamedTuple):
    names: list[str]
    columns: list[pa.ChunkedArray]
    lines: np.ndarray  # on which each row starts
    has_row_names: bool  # in the first column


def read_cells(data: bytearray, name: str, options: TableOptions) -> TextColumns:
    limit = csv.field_size_limit(MAX_ROW_BYTES)
    try:
        return _split(delimit(data, name, options), options)
    finally:
        csv.field_size_limit(limit)


def _split(text: Delimited, options: TableOptions) -> TextColumns:
    has_header, records = options.header is not False, text.records()
    head = list(itertools.islice(records, RECORDS_TO_JUDGE_BY))
    above = has_header + options.units_row
    if not (body := head[above:]):
        only = f" If its only row is data, pass {option('header', False)}." * (len(head) == 1)
        raise DataError(f"{text.name} has no data rows.{only * (options.header is None)}")
    first = head[0] if has_header else body[0]
    unnamed = has_header and _lacks_a_name(text, first, body, options)
    if not unnamed and len(head) > 1:
        _refuse_title(head if has_header else body, text.name, options)
    width = first.width + 1 if unnamed else len(first.cells)
    if width > MAX_COLUMNS:
        raise DataError(f"{text.name} has more than {MAX_COLUMNS} columns, which is the limit.")
    start = body[0].end - sum(len(line.encode()) for line in body[0].raw)
    columns, lines = _parse_as_is(text, start, width) or _parse_tidied(
        text, itertools.chain(body, records), first, width, first.width + unnamed, options
    )
    _warn_of_lost_quotes(text)

    header = ([""] * unnamed + [cell.strip() for cell in first.cells])[:width]
    least = max(len(options.names or ()), (first.width + unnamed) * has_header)
    while len(columns) > least and _blank(columns[-1]).all():  # trailing separators
        del header[-1], columns[-1]
    if has_header and (again := repeated_at(header, columns)):
        warn(
            f"Line {lines[again]} of {text.name} repeats the header, and is served like any other. "
            "If files were joined, keep the first header alone."
        )
    elif options.header is None and may_be_data(header, columns):
        warn(
            f"The first row of {text.name} is taken as its header, but it looks like data: "
            f"{show_some(header, 4)}. If it is, pass {option('header', False)} to keep that row, "
            f"and name the columns with {option('names', [...])}. If it is the header, pass "
            f"{option('header', True)}."
        )
    names = header if has_header else [f"column_{at + 1}" for at in range(len(columns))]
    row_names = unnamed and len(options.names or ()) != len(columns)
    if options.names is not None:
        names = [""] * row_names + list(options.names)
    if len(names) != len(columns):
        raise DataError(
            f"{text.name} has {len(columns)} columns, but {option('names', [...])} lists "
            f"{len(names) - row_names}. List one name for each column, in order."
        )
    if row_names:
        names[0] = "row_names"
    return TextColumns(names, columns, lines, row_names)


def _lacks_a_name(
    text: Delimited, header: Record, body: list[Record], options: TableOptions
) -> bool:
    """R's write.table starts each row with its name, and leaves that column out of the header."""
    width = len(header.cells) - (text.sep == " " and header.width < len(header.cells))
    if header.width < width or max(record.width for record in body) != width + 1:
        return False
    if any(len(record.cells) <= width for record in body):
        return False
    if len(options.names or ()) == width + 1:
        return True
    distinct = len({record.cells[0] for record in body}) == len(body)
    # Between commas, "Ann",55,5 may hold a decimal comma, so only R's own row numbers will do.
    named = distinct and (text.sep != "," or all(record.cells[0].isdigit() for record in body))
    if named and all(map(text.starts_quoted, [header, *body])):
        return width > 1 or not body[0].raw[0].rstrip().endswith(text.quote or "")
    if width == 1:
        return False  # a title, more likely
    found = f"The rows of {text.name} have one more field than its header."
    listed = ["id", *map(str.strip, header.cells[:width])]
    names = option("names", listed[:20] + [...] * (len(listed) > 20))
    # One decimal comma in each row looks the same, and in a study one row must not decide it.
    if not distinct or text.sep == "," or options.cell_by_cell:
        raise DataError(
            f"{found} If they start with row names, name every column, as in {names}. If line "
            f"{header.line} is a title, pass {option('skip_rows', body[0].line - 1)}. A value "
            f"with {show(text.sep)} in it, such as a decimal comma, needs quotes."
        )
    warn(f"{found} The first is taken as row names. To settle it, name every column: {names}.")
    return True


def _refuse_title(head: list[Record], name: str, options: TableOptions) -> None:
    first = head[0]
    usual = collections.Counter(record.width for record in head[1:] or head).most_common(1)[0][0]
    could_be_a_row = len(first.cells) >= usual
    if first.width >= usual or (
        could_be_a_row if options.header is False else 1 < first.width == usual - 1
    ):
        return
    below = next(record for record in head if record.width >= usual)
    comma = f" If it is the header of numbers like 1,5, pass {option('decimal', ',')}."
    raise DataError(
        f"Line {first.line} of {name} fills {first.width} column(s), but the rows below have "
        f"{usual}. If it is a title, pass {option('skip_rows', below.line - 1)}."
        + f" If it is a row of data, pass {option('header', False)}." * could_be_a_row
        + comma * (usual == 2)
    )


def _parse_as_is(
    text: Delimited, start: int, width: int
) -> tuple[list[pa.ChunkedArray], np.ndarray] | None:
    """Parse a body that is one full row per line. Return None for one that needs tidying."""
    data, sep, stop = text.data, text.sep, len(text.data)
    while data[stop - 1] in b"\r\n":
        stop -= 1
    if b" " in data and (
        data.startswith(b" ", start)
        or any(data.find(f"{c} ".encode(), start) >= 0 for c in (sep, "\n"))
    ):
        return None
    try:
        columns = _parse(memoryview(data)[start:stop], sep, text.quote, width)
    except pa.ArrowInvalid:
        return None
    count = len(columns[0])
    if count != data.count(b"\n", start, stop) + 1 or (start and data[start - 1] != ord("\n")):
        return None
    blank = _blank(columns[0])
    for column in columns[1:]:
        if not blank.any():
            break
        blank &= _blank(column)
    return None if blank.any() else (columns, np.arange(count) + data.count(b"\n", 0, start) + 1)


def _parse_tidied(
    text: Delimited,
    records: Iterator[Record],
    first: Record,
    width: int,
    least: int,
    options: TableOptions,
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """Rewrite records without their stray spaces and separators, and parse those."""
    tidy = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", newline="")
    writer = csv.writer(tidy)
    lines, merged, separator = array.array("q"), [], _separator_like(first, text.sep)
    for record in records:
        if len(record.cells) < least or record.width > width:
            raise _misfit(text, record, first, least)
        if len(record.raw) > 1 and _spans_rows(record, separator, least):
            merged.append(record)
        writer.writerow((record.cells + [""] * (width - len(record.cells)))[:width])
        lines.append(record.line)
    if merged:
        doubt = (
            f"A quote on line {merged[0].line} of {text.name} joins {len(merged[0].raw)} lines "
            f"into one row, though each looks like a row of its own ({len(merged)} such place(s) "
            f"in all). If quotes are part of the text, pass {option('quote', None)}."
        )
        if options.doubts_quotes:  # one person's quotes must not swallow other persons' rows
            raise DataError(f"{doubt} If that is one cell, pass {option('quote', text.quote)}.")
        warn(doubt)
    return _parse(tidy.detach().getbuffer(), ",", '"', width), np.array(lines)


def _misfit(text: Delimited, record: Record, first: Record, width: int) -> DataError:
    fix = f"If the table does not start on line {first.line}, pass {option('skip_rows', ...)}."
    if text.quote and text.quote in record.raw[0] and record.raw[0].count(text.sep) == width - 1:
        fix = f"If its quotes are part of the text, pass {option('quote', None)}."
    elif text.sep == "\t" and len(record.raw[0].split()) == width:
        fix = f"If any run of spaces or tabs is one separator, pass {option('sep', 'whitespace')}."
    return DataError(
        f"Line {record.line} of {text.name} has {len(record.cells)} fields, but the table has "
        f"{width} columns. Correct or remove that line; a value with {show(text.sep)} in it, such "
        f"as a decimal comma, needs quotes. {fix}"
    )


def _separator_like(first: Record, sep: str) -> re.Pattern[str]:
    """A mark before a space is prose, unless the file spaces its separators."""
    mark = re.escape(sep)
    is_plain = sep.isspace() or f"{sep} " in first.raw[0]
    return re.compile(mark if is_plain else rf"{mark}(?=\S)")


def _spans_rows(record: Record, separator: re.Pattern[str], width: int) -> bool:
    """Two stray quotes make one valid cell of all that lies between them, separators included.

    Its record then has enough separators for two rows, and most of its later lines for one each.
    """
    counts = [len(separator.findall(line)) for line in record.raw if line.strip()]
    fits = [count >= max(width - 2, 1) for count in counts[1:]]  # the last cell may be empty
    return width > 1 and sum(counts) >= 2 * (width - 1) and 2 * sum(fits) > len(fits)


def _warn_of_lost_quotes(text: Delimited) -> None:
    if text.sep == "\t" and text.quote == '"' and (found := _QUOTED_START.search(text.data)):
        line = text.data.count(b"\n", 0, found.start()) + 1
        if line > text.skip_rows:
            warn(
                f"A value on line {line} of {text.name} goes on after its closing quote, and is "
                f"read without its quotes. To keep them, pass {option('quote', None)}."
            )


def _parse(body: memoryview, sep: str, quote: str | None, width: int) -> list[pa.ChunkedArray]:
    names = list(map(str, range(width)))
    return pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(body)),
        pyarrow.csv.ReadOptions(column_names=names, block_size=MAX_ROW_BYTES),
        pyarrow.csv.ParseOptions(delimiter=sep, quote_char=quote or False, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), check_utf8=False
        ),
    ).columns


def _blank(cells: pa.ChunkedArray) -> np.ndarray:
    return np.array(pc.equal(pc.utf8_trim_whitespace(cells), ""))

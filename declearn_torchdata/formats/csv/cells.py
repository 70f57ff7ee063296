"""Split delimited text into a header and columns of text, each row with its line number."""

import array
import collections
import contextlib
import csv
import io
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...errors import DataError, option, show
from ..table_options import TableOptions

MAX_COLUMNS = 100_000
MAX_ROW_BYTES = 16 * 2**20
_SEPARATORS = ",;\t|"
_RECORDS_TO_JUDGE_BY = 30


class _Record(NamedTuple):
    line: int
    cells: list[str]
    end: int  # offset in the file

    @property
    def width(self) -> int:
        """The number of cells, less the empty ones at the end."""
        width = len(self.cells)
        while not self.cells[width - 1].strip():
            width -= 1
        return width


def read_cells(
    data: bytearray, name: str, options: TableOptions
) -> tuple[list[str], list[pa.ChunkedArray], np.ndarray]:
    """Return the column names, their cells, and the line on which each row starts."""
    limit = csv.field_size_limit(MAX_ROW_BYTES)
    try:
        sep = options.sep or _separator(data, name, options.decimal, options.skip_rows)
        records = _records(data, name, sep, options.skip_rows)
        head = list(itertools.islice(records, _RECORDS_TO_JUDGE_BY))
        body = head[1 + options.units_row :]
        if not body:
            raise DataError(f"{name} has no data rows.")
        _refuse_title(head, name)
        header = head[0]
        if len(header.cells) > MAX_COLUMNS:
            raise DataError(f"{name} has more than {MAX_COLUMNS} columns, which is the limit.")
        start = head[options.units_row].end
        parsed = _parse_as_is(data, start, sep, len(header.cells))
        columns, lines = parsed or _parse_tidied(itertools.chain(body, records), header, name, sep)
    finally:
        csv.field_size_limit(limit)
    names = [cell.strip() for cell in header.cells]
    while not names[-1] and _blank(columns[-1]).all():  # trailing separators
        del names[-1], columns[-1]
    return names, columns, lines


def _records(data: bytearray, name: str, sep: str, skip_rows: int) -> Iterator[_Record]:
    """Yield the records that are not blank."""
    end, raw = 0, list[str]()

    def lines() -> Iterator[str]:
        nonlocal end
        for number, line in enumerate(io.TextIOWrapper(pa.BufferReader(data), "utf-8", newline="")):
            end += len(line.encode())
            if number >= skip_rows:
                raw.append(line)
                yield line

    line = skip_rows + 1
    try:
        for cells in csv.reader(lines(), delimiter=sep, skipinitialspace=True):
            if len(raw) > 1 or cells and cells[-1].endswith(("\n", "\r")):
                # A stray quote can swallow the rows below it, so these quotes must be exact.
                next(csv.reader(raw, delimiter=sep, skipinitialspace=True, strict=True))
            if any(map(str.strip, cells)):
                yield _Record(line, cells, end)
            line += len(raw)
            raw.clear()
    except csv.Error as error:
        raise DataError(
            f"Line {line} of {name} cannot be split ({error}). Check its quotes, or the "
            f"separator: {option('sep', ...)}."
        ) from None


def _separator(data: bytearray, name: str, decimal: str, skip_rows: int) -> str:
    """Choose the separator that splits most of the first records to one width."""
    scores = {}
    for sep in _SEPARATORS:
        head: list[_Record] = []
        with contextlib.suppress(DataError):  # the records before a bad one still count
            head += itertools.islice(_records(data, name, sep, skip_rows), _RECORDS_TO_JUDGE_BY)
        widths = collections.Counter(len(r.cells) for r in head if len(r.cells) > 1)
        if widths and not (sep == decimal and len(head[0].cells) == 1):
            width, count = widths.most_common(1)[0]
            # The header weighs most: cells can hold lists or decimal commas, and names rarely do.
            header_fits = head[0].width <= width <= len(head[0].cells) + 1 and head[0].width > 1
            scores[sep] = (header_fits and 2 * count > len(head), count, sep != decimal, width)
    best = [sep for sep, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise DataError(
            f"{name} could be split on {show(best[0])} or on {show(best[1])}. "
            f"Pass {option('sep', best[0])} or {option('sep', best[1])}."
        )
    return best[0] if best else next(sep for sep in _SEPARATORS if sep != decimal)


def _refuse_title(head: list[_Record], name: str) -> None:
    usual = collections.Counter(record.width for record in head[1:]).most_common(1)[0][0]
    if head[0].width >= usual or 1 < head[0].width == usual - 1:
        return
    header = next(record for record in head if record.width >= usual)
    comma = f" If it is the header of numbers like 1,5, pass {option('decimal', ',')}."
    raise DataError(
        f"Line {head[0].line} of {name} names {head[0].width} column(s), but the rows below have "
        f"{usual}. If it is a title above the header, pass {option('skip_rows', header.line - 1)}."
        + (comma if usual == 2 else "")
    )


def _parse_as_is(
    data: bytearray, start: int, sep: str, width: int
) -> tuple[list[pa.ChunkedArray], np.ndarray] | None:
    """Parse a body that is one full row per line. Return None for one that needs tidying."""
    stop = len(data)
    while data[stop - 1] in b"\r\n":
        stop -= 1
    if b" " in data and any(data.find(f"{mark} ".encode(), start - 1) >= 0 for mark in (sep, "\n")):
        return None
    try:
        columns = _parse(memoryview(data)[start:stop], sep, width)
    except pa.ArrowInvalid:
        return None
    count = len(columns[0])
    if count != data.count(b"\n", start, stop) + 1 or data[start - 1] != ord("\n"):
        return None
    blank = _blank(columns[0])
    for column in columns[1:]:
        if not blank.any():
            break
        blank &= _blank(column)
    return None if blank.any() else (columns, np.arange(count) + data.count(b"\n", 0, start) + 1)


def _parse_tidied(
    records: Iterator[_Record], header: _Record, name: str, sep: str
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """Rewrite records without their stray spaces and separators, and parse those."""
    width, named = len(header.cells), header.width
    tidy = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", newline="")
    writer = csv.writer(tidy, delimiter=sep)
    lines = array.array("q")
    for record in records:
        if len(record.cells) < named or record.width > width:
            above = f" If the header is not line {header.line}, pass {option('skip_rows', ...)}."
            raise DataError(
                f"Line {record.line} of {name} has {len(record.cells)} fields, but the header has "
                f"{named}. Correct or remove that line; a value with {show(sep)} in it, such as a "
                f"decimal comma, needs quotes.{above}"
            )
        writer.writerow((record.cells + [""] * (width - len(record.cells)))[:width])
        lines.append(record.line)
    return _parse(tidy.detach().getbuffer(), sep, width), np.array(lines)


def _parse(body: memoryview, sep: str, width: int) -> list[pa.ChunkedArray]:
    names = list(map(str, range(width)))
    return pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(body)),
        pyarrow.csv.ReadOptions(column_names=names, block_size=MAX_ROW_BYTES),
        pyarrow.csv.ParseOptions(delimiter=sep, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), check_utf8=False
        ),
    ).columns


def _blank(cells: pa.ChunkedArray) -> np.ndarray:
    return np.array(pc.equal(pc.utf8_trim_whitespace(cells), ""))

"""Read one sheet of an Excel workbook into a `Table`."""

import csv
import dataclasses
import io
import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import pyarrow as pa

from ..columns.names import loose
from ..errors import DataError, option, show, show_some, warn
from ..sources.table import Table
from .csv.reading import read_csv
from .excel_sheet import Sheet, load_sheet
from .table_file import TableFile
from .table_options import TableOptions
from .typed_cells import cell_column, spell, typed_table, whole_as_integers

_HEAD_ROWS = 50
_TOTALS = ("total", "total:", "totals", "grand total", "sum", "average", "mean")


@dataclasses.dataclass(frozen=True)
class _AsText(TableFile):
    """The top of a sheet, as the CSV file that Excel would save."""

    text: bytes

    @property
    def size(self) -> int:
        return len(self.text)

    def open(self) -> pa.NativeFile:
        return pa.BufferReader(self.text)


def read_excel(file: TableFile, options: TableOptions) -> Table:
    sheet = load_sheet(file, options)
    rows = {
        number: row
        for number, row in sheet.rows.items()
        if number > options.skip_rows and any(map(_is_filled, row))
    }
    for numbers, (at, *_) in sheet.merged:  # only the first cell stores the value
        for number in numbers:
            if number in rows and not _is_filled(rows[number][at]):
                rows[number][at] = sheet.rows[numbers[0]][at]
    names, first = _header(rows, file, options)
    lines = [number for number in rows if number >= first]
    _check_merged(sheet, lines, names, file)
    cells = list(itertools.chain.from_iterable(map(rows.__getitem__, lines)))
    width = len(rows[first])
    columns = [_column(cells[position::width], options.decimal) for position in range(width)]
    if loose(label := next(filter(_is_filled, rows[lines[-1]]))) in _TOTALS:
        warn(
            f"Line {lines[-1]} of {file.title} starts with {show(label)}, and is served like any "
            "other. If it sums up the rows above, delete it."
        )
    while len(columns) > len(names) and columns[-1].null_count == len(lines):
        del columns[-1]  # only a title reached this far
    names += [""] * (len(columns) - len(names))
    untyped = range(len(names))
    return typed_table(names, columns, file, options, untyped=untyped, lines=np.array(lines))


def _is_filled(value: Any) -> bool:
    return not isinstance(value, str) or bool(value.strip())


def _check_merged(sheet: Sheet, lines: list[int], names: list[Any], file: TableFile) -> None:
    for numbers, positions in sheet.merged:
        if numbers[-1] < lines[0] or not _is_filled(sheet.rows[numbers[0]][positions[0]]):
            continue
        if numbers[0] < lines[0]:
            raise DataError(
                f"The header of {file.title} is merged down to line {numbers[-1]}. To take the "
                f"names from that line, pass {option('skip_rows', numbers[-1] - 1)}."
            )
        if any(names[positions[0] + 1 : positions.stop]):
            raise DataError(
                f"Line {numbers[0]} of {file.title} has a cell that is merged across the columns "
                f"{show_some(names[positions[0] : positions.stop])}. Unmerge it, and give each "
                "column its own value. If the line is a heading or a note, delete it."
            )


def _header(
    rows: dict[int, list[Any]], file: TableFile, options: TableOptions
) -> tuple[list[Any], int]:
    """Return the names and the first row of data, by the very rules and advice of CSV."""
    text, line = io.StringIO(), 1
    for number, row in itertools.islice(rows.items(), _HEAD_ROWS):
        text.write("\n" * (number - line))
        cells = (" ".join((_spell(value, options.decimal) or "").splitlines()) for value in row)
        csv.writer(text, delimiter="\t", lineterminator="\n").writerow(cells)
        line = number + 1
    head = _AsText(file.place, text.getvalue().encode())
    table = read_csv(head, dataclasses.replace(options, sep="\t", numeric=(), text=()))
    assert table._lines is not None
    return list(table._index.names), int(table._lines[0])


def _column(values: Sequence[Any], decimal: str) -> pa.Array:
    column = cell_column(
        [None if v == "" else v for v in values] if "" in values else values, decimal
    )
    if isinstance(column, list):  # dates and times, which are text in CSV too
        return pa.array([_spell(value, decimal) for value in column], pa.large_string())
    return whole_as_integers(column)


def _spell(value: Any, decimal: str) -> str | None:
    if not isinstance(value, timedelta):
        return spell(value, decimal)
    if value.days < 0 and value == timedelta(value.days):  # a code, such as -99
        return str(value.days)
    hours, rest = divmod(abs(value), timedelta(hours=1))
    return f"{'-' * (value.days < 0)}{hours}{str(rest)[1:]}"

"""Read one sheet of an Excel workbook into a `Table`."""

import csv
import dataclasses
import io
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..columns.names import NameIndex, loose
from ..errors import DataError, OptionError, option, show, show_some, warn
from ..sources.files import naming_damage
from ..sources.table import Table
from .csv.reading import read_csv
from .excel_size import WorkbookSize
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
    sheet = _load_sheet(file, options)
    rows = {  # by their number in the sheet
        number: row
        for number, row in enumerate(sheet.to_python(), (sheet.start or [0])[0] + 1)
        if number > options.skip_rows and any(map(_is_filled, row))
    }
    names, first = _header(rows, file, options)
    lines = [number for number in rows if number >= first]
    cells, width = list(itertools.chain.from_iterable(map(rows.__getitem__, lines))), sheet.width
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


def _load_sheet(file: TableFile, options: TableOptions) -> Any:
    try:
        import python_calamine as calamine
    except ImportError:
        raise ImportError(
            'Reading Excel needs python-calamine: run pip install ".[excel]" in the checkout.'
        ) from None
    options.check_size(file.size, file.title)
    with file.open() as stream:
        content = stream.read()
    try:
        with naming_damage(file.title):
            size = WorkbookSize(content, file.title, options)
            book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
            filled = {}
            for name in _candidates(book, options.sheet):
                size.check_sheet(name)
                if (sheet := book.get_sheet_by_name(name)).height:
                    options.check_size(8 * sheet.height * sheet.width, file.title)
                    filled[name] = sheet
                if len(filled) > 1:
                    raise DataError(
                        f"{file.title} has several sheets: {show_some(book.sheet_names, 12)}. "
                        f"Choose one, such as {option('sheet', next(iter(filled)))}."
                    )
    except calamine.CalamineError as error:
        raise DataError(
            f"{file.title} cannot be read as a workbook ({error}). Open it in Excel, and save it "
            "as .xlsx with no password."
        ) from None
    if not filled:
        raise DataError(f"{file.title} has no data rows.")
    return filled.popitem()[1]


def _candidates(book: Any, wanted: str | int | None) -> list[str]:
    names = book.sheet_names
    if wanted is None:
        sheets = book.sheets_metadata
        return [sheet.name for sheet in sheets if sheet.typ == type(sheet.typ).WorkSheet]
    if isinstance(wanted, bool) or not isinstance(wanted, str | int):
        raise OptionError(f"sheet must be a name, or a position from 0, not {show(wanted)}.")
    # A command line cannot tell the sheet "2024" from a position, so either is tried.
    if str(wanted).isdecimal() and int(wanted) < len(names) and wanted not in names:
        return [names[int(wanted)]]
    return [names[NameIndex(names, "sheet").find(str(wanted))]]


def _header(
    rows: dict[int, list[Any]], file: TableFile, options: TableOptions
) -> tuple[list[Any], int]:
    """Return the names and the first row of data, by the very rules and advice of CSV."""
    text, line = io.StringIO(), 1
    for number, row in itertools.islice(rows.items(), _HEAD_ROWS):
        text.write("\n" * (number - line))
        cells = (" ".join((spell(value, options.decimal) or "").splitlines()) for value in row)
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
        return pa.array([spell(value, decimal) for value in column], pa.large_string())
    return whole_as_integers(column)

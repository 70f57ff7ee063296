"""Load one sheet's cells through calamine, and mend the times that it misreads."""

import dataclasses
import io
import zipfile
from datetime import date, time, timedelta
from typing import Any

from ..columns.names import NameIndex
from ..errors import DataError, OptionError, option, show, show_some
from ..sources.files import naming_damage
from .excel_parts import CLOCK, DATE, ELAPSED, NUMBER, WorkbookParts
from .excel_size import check_sheet_size
from .table_file import TableFile
from .table_options import TableOptions

_XLS = bytes.fromhex("d0cf11e0")  # its theme is a zip, so is_zipfile alone would be fooled
_FIRST_YEAR = 1910  # a clock's format on an earlier day shows a duration, and not a moment


@dataclasses.dataclass(frozen=True)
class Sheet:
    rows: dict[int, list[Any]]  # by their number in the sheet
    merged: list[tuple[range, range]]  # the numbers of rows, and positions in a row


def load_sheet(file: TableFile, options: TableOptions) -> Sheet:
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
            parts = None
            if not content.startswith(_XLS) and zipfile.is_zipfile(io.BytesIO(content)):
                parts = WorkbookParts(content, file.title)
                options.check_size(parts.size, file.title)
                content = parts.restyled({CLOCK: DATE})
            sheet = _choose(calamine.load_workbook(io.BytesIO(content)), parts, file, options)
            (top, left), rows = sheet.start, sheet.to_python()
            if parts is None:
                _refuse_lost_times(rows, top, file, options)
            elif early := _early_cells(rows):
                plain = io.BytesIO(parts.restyled({CLOCK: ELAPSED, DATE: NUMBER}))
                stored = calamine.load_workbook(plain).get_sheet_by_name(sheet.name).to_python()
                for row, at in early:
                    rows[row][at] = _mended(rows[row][at], stored[row][at])
    except calamine.CalamineError as error:
        raise DataError(
            f"{file.title} cannot be read as a workbook ({error}). Open it in Excel, and save it "
            "as .xlsx with no password."
        ) from None
    merged = [
        (
            range(r + 1, min(last, sheet.end[0]) + 2),
            range(c - left, min(end, sheet.end[1]) - left + 1),
        )
        for (r, c), (last, end) in sheet.merged_cell_ranges or ()
        if top <= r <= sheet.end[0] and left <= c <= sheet.end[1]
    ]
    return Sheet(dict(enumerate(rows, top + 1)), merged)


def _choose(book: Any, parts: WorkbookParts | None, file: TableFile, options: TableOptions) -> Any:
    filled = []
    for name in _candidates(book, options.sheet):
        xml = b""
        if parts:  # the grid of an .xls is small
            xml = parts.sheet(name)
            check_sheet_size(xml, parts.read("sharedStrings.xml"), file.title, options)
        if (sheet := book.get_sheet_by_name(name)).height:
            options.check_size(8 * sheet.height * sheet.width, file.title)
            filled.append((sheet, xml))
        if len(filled) > 1:
            raise DataError(
                f"{file.title} has several sheets: {show_some(book.sheet_names, 12)}. "
                f"Choose one, such as {option('sheet', filled[0][0].name)}."
            )
    if not filled:
        raise DataError(f"{file.title} has no data rows.")
    sheet, xml = filled[0]
    if parts:
        parts.check_formulas(xml, options.skip_rows)
    return sheet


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


def _early_cells(rows: list[list[Any]]) -> list[tuple[int, int]]:
    """Find the small numbers that calamine made times or dates of, whatever their format shows."""
    return [
        (number, at)
        for at, column in enumerate(zip(*rows, strict=True))
        if not set(map(type, column)) <= {float, str}
        for number, value in enumerate(column)
        if type(value) is time or (isinstance(value, date) and value.year < _FIRST_YEAR)
    ]


def _mended(value: date | time, stored: object) -> Any:
    if isinstance(stored, timedelta):
        return value if stored.days == 0 else stored
    return stored if isinstance(stored, int | float) and stored <= 0 else value  # a code


def _refuse_lost_times(
    rows: list[list[Any]], top: int, file: TableFile, options: TableOptions
) -> None:
    """An .xls cannot be restyled. Times among dates are then codes, or the dates are durations."""
    skipped = max(options.skip_rows - top, 0)
    for column in zip(*rows[skipped:], strict=True):
        if time in (kinds := list(map(type, column))) and any(isinstance(v, date) for v in column):
            raise DataError(
                f"Line {top + skipped + kinds.index(time) + 1} of {file.title} has a time in a "
                "column that also has dates. In an .xls file, that may be a code such as -99, or "
                "a duration beside longer ones. Save the file as .xlsx, which tells them apart."
            )

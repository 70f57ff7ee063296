"""Read a CSV, TSV or Parquet file into a `Table`."""

import codecs
import dataclasses
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from ..columns.names import NameIndex
from ..columns.text import as_number
from ..errors import (
    DataError,
    MissingFileError,
    OptionError,
    option,
    show,
    show_some,
    warn,
    whole_number,
)
from ..sources.frames import from_arrow
from ..sources.sharing import file_fingerprint
from ..sources.table import Table
from .csv.cells import read_cells
from .csv.numbers import NumberFormat

MAX_TABLE_BYTES = 8 * 2**30
_READ_BYTES = 2**24
_SPREADSHEETS = (".xls", ".xlsx", ".xlsm", ".ods")
_OTHER_FORMATS = (".json", ".jsonl", ".ndjson", ".npy", ".npz", ".pkl", ".pt", ".zip")


@dataclasses.dataclass(frozen=True)
class TableFile:
    """A path, and the options of `read_table`."""

    path: Path
    sep: str | None
    decimal: str
    encoding: str
    skip_rows: int
    thousands: str | None
    units_row: bool
    numeric: Sequence[str]
    text: Sequence[str]
    max_bytes: int

    def __post_init__(self) -> None:
        whole_number("skip_rows", self.skip_rows, least=0)
        for name in ("sep", "decimal", "thousands"):
            mark = getattr(self, name)
            if mark is not None and (
                not isinstance(mark, str) or len(mark) != 1 or mark in '"\r\n'
            ):
                raise OptionError(f"{name} must be one character, not {show(mark)}.")
        if self.sep is not None and not self.sep.isascii():
            raise OptionError(f"sep must be an ASCII character, not {show(self.sep)}.")
        if self.thousands == self.decimal:
            raise OptionError(f"thousands and decimal are both {show(self.decimal)}: set both.")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise OptionError(f"{show(self.encoding)} is not an encoding.") from None

    @property
    def _name(self) -> str:
        return show(os.fspath(self.path))

    def read(self) -> Table:
        if not self.path.is_file():
            raise MissingFileError(f"There is no table file at {self._name}.")
        suffix = self.path.suffix.lower()
        if suffix in _SPREADSHEETS:
            raise DataError(f"{self._name} is a spreadsheet. Save it as CSV first.")
        if suffix in _OTHER_FORMATS:
            raise DataError(
                f"{self._name} is not a CSV, TSV or Parquet file. Save it as one first."
            )
        try:
            table = self._parquet() if suffix in (".parquet", ".pq") else self._text()
        except (OSError, pa.ArrowException) as error:
            raise DataError(f"{self._name} cannot be read: {error}") from None
        if not len(table):
            raise DataError(f"{self._name} has no data rows.")
        table.stored_as = os.path.realpath(self.path), file_fingerprint(self.path)
        return table

    def _check_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise DataError(
                f"{self._name} expands to more than {self.max_bytes} bytes. If that is expected, "
                "raise read_table's max_bytes."
            )

    def _parquet(self) -> Table:
        with pyarrow.parquet.ParquetFile(self.path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            # Runs of equal values take almost no bytes in the file, so count cells as well.
            cells = file.metadata.num_rows * file.metadata.num_columns
            self._check_size(max(cells, sum(group.total_byte_size for group in groups)))
            table = file.read()
        return from_arrow(table, self.path.name)

    def _utf8(self) -> bytearray:
        compression = "gzip" if self.path.suffix.lower() == ".gz" else None
        decoder = codecs.getincrementaldecoder(self.encoding)()
        data = bytearray()
        self._check_size(self.path.stat().st_size)
        with pa.input_stream(os.fspath(self.path), compression=compression) as stream:
            try:
                while block := stream.read(_READ_BYTES):
                    data += decoder.decode(block).encode()
                    self._check_size(len(data))
                decoder.decode(b"", final=True)
            except UnicodeError:
                raise self._wrong_encoding() from None
        if b"\0" in data[:8]:  # UTF-16 without a byte-order mark is valid UTF-8
            raise self._wrong_encoding()
        if data.startswith(codecs.BOM_UTF8):
            del data[:3]
        return data

    def _wrong_encoding(self) -> DataError:
        return DataError(
            f"{self._name} is not {self.encoding} text. Pass its encoding, such as "
            f"{option('encoding', 'cp1252')} or {option('encoding', 'utf-16')}."
        )

    def _text(self) -> Table:
        names, columns, lines = read_cells(
            self._utf8(), self._name, self.sep, self.decimal, self.skip_rows, self.units_row
        )
        index = NameIndex(names, "column")
        forced, kept = (
            set(map(index.find, [listed] if isinstance(listed, str) else listed))
            for listed in (self.numeric, self.text)
        )
        number_format = NumberFormat(self.decimal, self.thousands)
        written = {}

        def convert(position: int) -> None:
            cells = columns[position]
            numbers = number_format.parse(cells, forced=position in forced)
            if numbers is None and position in forced:
                row = number_format.first_failure(cells)
                raise DataError(
                    f"Line {lines[row]} of {self._name}, column {show(names[position])} holds "
                    f"{show(cells[row].as_py())}, not a number. Correct it, or check "
                    f"{option('decimal', ...)} and {option('thousands', ...)}."
                )
            if isinstance(numbers, pa.ChunkedArray):
                written[position] = cells
            columns[position] = cells if numbers is None else numbers

        for position in sorted(forced):  # these can fail, so they run in order
            convert(position)
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            list(pool.map(convert, set(range(len(names))) - forced - kept))
        pa.default_memory_pool().release_unused()
        numeric_names = [
            name
            for name, column in zip(names, columns, strict=True)
            if isinstance(column, np.ndarray) or not pa.types.is_string(column.type)
        ]
        if _look_like_values(numeric_names):
            warn(
                f"The header of {self._name} looks like data: {show_some(names, 4)}. If it is, "
                "that row is not served: add a line of column names above it."
            )
        return Table(names, columns, file=self.path.name, lines=lines, written=written)


def _look_like_values(names: list[str]) -> bool:
    """Numbers can be names, but then they count columns or run in order, as wavelengths do."""
    numbers = [number for number in map(as_number, names) if number is not None]
    if not names or len(numbers) < len(names):
        return False
    steps = np.diff(numbers)
    in_order = len(numbers) > 2 and ((steps > 0).all() or (steps < 0).all())
    return not (in_order or numbers == list(range(len(numbers))))

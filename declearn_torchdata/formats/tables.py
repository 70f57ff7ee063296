"""Choose a table file's reader by its suffix."""

from pathlib import Path

import pyarrow as pa

from ..errors import DataError, MissingFileError
from ..sources.table import Table
from .csv.reading import read_csv
from .parquet import read_parquet
from .table_file import TableFile
from .table_options import TableOptions

MAX_TABLE_BYTES = 8 * 2**30
_READERS = {".parquet": read_parquet, ".pq": read_parquet}  # any other suffix is delimited text
_SPREADSHEETS = (".xls", ".xlsx", ".xlsm", ".ods")
_OTHER_FORMATS = (".json", ".jsonl", ".ndjson", ".npy", ".npz", ".pkl", ".pt", ".zip")


def read_table_file(file: TableFile, options: TableOptions) -> Table:
    name, suffix = file.title, file.path.suffix.lower()
    if isinstance(file.place, Path) and not file.place.is_file():
        raise MissingFileError(f"There is no table file at {name}.")
    if suffix in _SPREADSHEETS:
        raise DataError(f"{name} is a spreadsheet. Save it as CSV first.")
    if suffix in _OTHER_FORMATS:
        raise DataError(f"{name} is not a CSV, TSV or Parquet file. Save it as one first.")
    try:
        table = _READERS.get(suffix, read_csv)(file, options)
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{name} cannot be read: {error}") from None
    if not len(table):
        raise DataError(f"{name} has no data rows.")
    table.stored_as = file.identity
    return table

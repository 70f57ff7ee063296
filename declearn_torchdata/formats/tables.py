"""Choose a table file's reader by its suffix."""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ..errors import DataError, MissingFileError, OptionError, option, warn
from ..sources.table import Table
from .csv.reading import read_csv
from .excel import read_excel
from .feather import read_feather
from .json_lines import read_json_lines
from .parquet import PARQUET_SUFFIXES, is_parquet, read_parquet
from .parquet_folder import is_parquet_folder as is_parquet_folder
from .parquet_folder import read_parquet_folder
from .sqlite import read_sqlite
from .stats import STATS_READERS, read_stats
from .table_file import TableFile
from .table_options import TableOptions
from .text import compression_of, format_suffix


class _Format(NamedTuple):
    name: str
    read: Callable[[TableFile, TableOptions], Table]
    options: str = ""  # those that apply, beside those for numbers, text and max_bytes
    suffixes: str = ""


_LAYOUT = "skip_rows units_row header names"
_TEXT = _Format("delimited text", partial(read_csv, is_whole=True), f"{_LAYOUT} sep encoding quote")
_FOLDER = _Format("a folder of Parquet files", read_parquet_folder)
_JSON = _Format("JSON Lines", read_json_lines, "encoding skip_rows", ".jsonl .ndjson")
_PARQUET = _Format("Parquet", read_parquet, "", " ".join(PARQUET_SUFFIXES))
_FORMATS = [
    _JSON,
    _PARQUET,
    _Format("Feather", read_feather, "", ".feather .arrow .arrows .ipc"),
    _Format("an Excel workbook", read_excel, f"{_LAYOUT} sheet", ".xlsx .xlsm .xls"),
    _Format("SQLite", read_sqlite, "query", ".sqlite .sqlite3 .db .db3"),
    _Format("Stata, SAS or SPSS data", read_stats, "encoding", " ".join(STATS_READERS)),
]
_BY_SUFFIX = {suffix: kind for kind in _FORMATS for suffix in kind.suffixes.split()}
_OTHER_FORMATS = (".json", ".npy", ".npz", ".pkl", ".pt", ".zip", ".ods", ".xlsb", ".rds", ".rdata")
# An option of the first kind says which data to read, so going on without it would be wrong.
_CHOOSING = ("sheet", "query", "names", "header")
_SPELLING = ("sep", "encoding", "quote", "skip_rows", "units_row")
_DEFAULTS = {name: getattr(TableOptions, name) for name in _CHOOSING + _SPELLING}


def read_table_file(file: TableFile, options: TableOptions) -> Table:
    try:
        if file.on_disk is None:
            options.check_size(file.size, file.title)
        kind = _format_of(file)
        options = _applicable(options, kind, file.title)
        table = kind.read(file, options)
    except MissingFileError:
        raise
    except MemoryError:
        raise DataError(
            f"{file.title} does not fit in this computer's free memory. Export fewer columns or "
            "rows, or use a computer with more memory."
        ) from None
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{file.title} cannot be read: {error}") from None
    if not len(table):
        raise DataError(f"{file.title} has no data rows.")
    table.stored_as = file.identity, options.sheet, options.query
    return table


def _format_of(file: TableFile) -> _Format:
    if isinstance(file.place, Path) and file.place.is_dir():
        return _FOLDER
    if isinstance(file.place, Path) and not file.place.is_file():
        raise MissingFileError(f"There is no table file at {file.title}.")
    if is_parquet(file):
        return _PARQUET
    suffix = format_suffix(file)
    if suffix in _OTHER_FORMATS:
        lines = " If each line is one JSON object, name it .jsonl." * (suffix == ".json")
        raise DataError(
            f"{file.title} is not a CSV, Excel or Parquet file, nor another table that read_table "
            f"knows. Save it as one first.{lines}"
        )
    kind = _BY_SUFFIX.get(suffix, _TEXT)
    if compression_of(file) and kind not in (_TEXT, _JSON):
        raise DataError(f"{file.title} is {kind.name}, compressed. Decompress it first.")
    return kind


def _applicable(options: TableOptions, kind: _Format, title: str) -> TableOptions:
    used = kind.options.split()
    used += ["header"] * (options.header is True)  # such a format names its columns anyway
    unused = {k: v for k, v in _DEFAULTS.items() if k not in used and getattr(options, k) != v}
    for name in unused:
        # An OptionError may reach the server, so it does not name the file.
        message = f"{option(name, ...)} does not apply to {kind.name}"
        if name in _CHOOSING:
            raise OptionError(f"{message}. Remove it.")
        warn(f"{message}, so it has no effect on {title}.")
    return dataclasses.replace(options, **unused)

"""Read a folder of Parquet parts, as Spark, Hive and Arrow write them, into one `Table`."""

import os
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..errors import DataError, MissingFileError, show, show_some, warn
from ..sources.arrow_types import expanded_bytes, plain_array
from ..sources.frames import arrow_notes
from ..sources.table import Table
from .parquet import PARQUET_SUFFIXES, is_parquet, load_parquet
from .table_file import TableFile
from .table_options import TableOptions
from .typed_cells import typed_table

_NOTES = (".md", ".txt", ".json", ".crc")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
# These keep a log of which files count, beside files that no longer do.
_LOGS = {
    "_delta_log": "Delta",
    ".hoodie": "Hudi",
    "metadata/*.metadata.json*": "Iceberg",
    "snapshot/snapshot-*": "Paimon",
}


def is_parquet_folder(path: str | os.PathLike[str]) -> bool:
    """Tell a table from a folder of images, even one that has a Parquet file among them."""
    if not os.path.isdir(path):
        return False
    files = _data_files(Path(path))
    return bool(_log_in(Path(path))) or (
        (first := next(files, None)) is not None and _is_part(first) and all(map(_is_part, files))
    )


def read_parquet_folder(folder: TableFile, options: TableOptions) -> Table:
    root = Path(folder.path)
    files = sorted(_data_files(root), key=_natural_order)
    # The folder may be a partition of such a table, or may hold one.
    around = {root.resolve(), *(path.parent.resolve() for path in files)}
    for place in sorted(around.union(*(inner.parents for inner in around))):
        if kind := _log_in(place):
            raise DataError(
                f"{folder.title} has files of the {kind} table at {show(str(place))}, which also "
                "hold rows that were since deleted or changed. Export it as plain Parquet first."
            )
    if not (paths := list(filter(_is_part, files))):
        raise MissingFileError(f"There is no table file at {folder.title}, nor Parquet file in it.")
    if others := [path.name for path in files if not _is_part(path)]:
        warn(f"In {folder.title}, what is not Parquet is left out: {show_some(others, 3)}.")
    parts, spent, partitions = list[pa.Table](), 0, set[str]()
    for path in paths:
        try:
            part = load_parquet(TableFile(path), options, spent)
        except (OSError, pa.ArrowException) as error:
            raise DataError(f"{show(str(path))} cannot be read: {error}") from None
        for key, value in _partition(path.relative_to(root)).items():
            if key not in part.column_names:  # some writers keep it in the parts as well
                options.check_size(spent + len(part) * len(value or ""), folder.title)
                part = part.append_column(key, pa.repeat(pa.scalar(value, pa.string()), len(part)))
                partitions.add(key)
        if parts and (odd := _data_names(part) ^ _data_names(parts[0])):
            raise DataError(
                f"{show(str(path))} and {show(str(paths[0]))} are not parts of one table: only one "
                f"has {show_some(sorted(odd))}. Give each table a folder of its own."
            )
        options.check_size(spent := spent + sum(map(expanded_bytes, part.columns)), folder.title)
        parts.append(part)
    notes = {name: note for part in parts[::-1] for name, note in arrow_notes(part).items()}
    if any(part.schema != parts[0].schema for part in parts):  # such as text beside categories
        parts = [pa.table(list(map(plain_array, p.columns)), p.column_names) for p in parts]
    table = pa.concat_tables(parts, promote_options="permissive")
    names = table.column_names
    untyped = [names.index(key) for key in partitions]
    return typed_table(names, table.columns, folder, options, untyped=untyped, notes=notes)


def _log_in(folder: Path) -> str | None:
    return next((kind for log, kind in _LOGS.items() if any(folder.glob(log))), None)


def _data_names(part: pa.Table) -> set[str]:
    """pandas stores an unnamed index only in the parts where it is not a plain range."""
    return {name for name in part.column_names if not name.startswith("__index_level_")}


def _data_files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith(".") or (path.name.startswith("_") and "=" not in path.name):
            continue
        if path.is_dir():
            yield from _data_files(path)
        elif path.suffix.lower() not in _NOTES:
            yield path


def _is_part(path: Path) -> bool:
    return (
        is_parquet(TableFile(path)) if path.is_file() else path.suffix.lower() in PARQUET_SUFFIXES
    )


def _natural_order(path: Path) -> tuple[list[Any], str]:
    """Put part-2 before part-10, as they were written."""
    pieces = re.split(r"([0-9]+)", path.as_posix())
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], path.as_posix()


def _partition(path: Path) -> dict[str, str | None]:
    pairs = (
        map(urllib.parse.unquote, name.split("=", 1)) for name in path.parent.parts if "=" in name
    )
    return {key: None if value == _NO_VALUE else value for key, value in pairs}

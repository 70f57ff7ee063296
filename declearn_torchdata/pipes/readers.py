"""The functions that start a Pipe from files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..formats.archives.base import MAX_EXPANDED_BYTES, MAX_FILES, Limits
from ..formats.archives.listing import find_files
from ..formats.image_classes import ImageFolder
from ..formats.images import MAX_PIXELS, check_image_options
from ..formats.table_file import TableFile
from ..formats.table_options import TableOptions
from ..formats.tables import MAX_TABLE_BYTES, read_table_file
from ..sources.files import File
from .pipe import Pipe


def read_table(
    path: str | os.PathLike[str] | File,
    *,
    sep: str | None = None,
    decimal: str = ".",
    encoding: str = "utf-8",
    skip_rows: int = 0,
    thousands: str | None = None,
    units_row: bool = False,
    numeric: Sequence[str] = (),
    text: Sequence[str] = (),
    max_bytes: int = MAX_TABLE_BYTES,
    header: bool | None = None,
    names: Sequence[str] | None = None,
    quote: str | None = '"',
    sheet: str | int | None = None,
    query: str | None = None,
) -> Pipe:
    """Read a table as a Pipe of dict rows, from a path or from an item of `list_files`.

    The suffix gives the format: Parquet (or a folder of its parts), Feather, Excel, JSON Lines,
    SQLite, Stata, SAS or SPSS. Any other file is delimited text, such as CSV or TSV. That and JSON
    Lines may be compressed. docs/formats.md says which options apply to each format.

    In text, a column is numeric if each of its cells is a number or missing. Otherwise it stays
    text, as does a column with an id such as `007`.

    Parameters
    ----------
    sep:
        The separator. By default, whichever of comma, semicolon, tab and bar fits the file.
        `"whitespace"` stands for any run of spaces and tabs.
    decimal, thousands:
        The marks inside numbers that are written as text.
    encoding:
        The file's text encoding.
    skip_rows:
        How many lines above the header to skip.
    units_row:
        Skip the row under the header.
    numeric:
        Columns of text to read as numbers, despite currency signs or leading zeros.
    text:
        Columns to serve as text even if they look like numbers, such as codes.
    max_bytes:
        A file that expands to more is refused.
    header, names:
        With `header=False`, the first row is data, and `names` lists the columns' names.
    quote:
        The character that encloses a cell, or None if quotes are ordinary characters.
    sheet:
        The name of an Excel sheet, or its position from 0. By default, the only one with cells.
    query:
        A SELECT to run on an SQLite database. By default, its only table is read.
    """
    marks = sep, decimal, encoding, skip_rows, thousands, bool(units_row), numeric, text
    options = TableOptions(*marks, max_bytes, header, names, quote, sheet, query)
    file = TableFile(path if isinstance(path, File) else Path(path).expanduser())
    return Pipe(read_table_file(file, options))


def list_files(
    root: str | os.PathLike[str],
    pattern: str = "*",
    *,
    max_files: int = MAX_FILES,
    max_bytes: int = MAX_EXPANDED_BYTES,
) -> Pipe:
    """List the files below a folder, or in a tar or a zip, sorted by path.

    Each item has `.path`, `.open()` and `.read_bytes()`. Hidden files and links are left out.

    Parameters
    ----------
    pattern:
        Matched against the end of each path, as `PurePath.match` does, in any letter case.
    max_files, max_bytes:
        A root with more entries, or an archive that expands to more bytes, is refused.
    """
    return Pipe(find_files(root, pattern, Limits(max_files, max_bytes)))


def image_folder(
    root: str | os.PathLike[str],
    *,
    classes: Sequence[Any] | str | None = None,
    mode: str = "RGB",
    size: tuple[int, int] | None = None,
    value_range: tuple[float, float] | None = None,
    max_pixels: int = MAX_PIXELS,
    max_files: int = MAX_FILES,
    max_bytes: int = MAX_EXPANDED_BYTES,
) -> Pipe:
    """Read a folder or an archive with one folder per class, as `(uint8 image, class index)`.

    Parameters
    ----------
    classes:
        The folder names in the order of their indices, the same at every site. Without them, the
        folders that hold images are numbered in sorted order, which can differ between sites.
        `"infer"` does the same, and reports the names in the specs.
    mode, size, value_range, max_pixels:
        As in `decode_image`.
    max_files, max_bytes:
        As in `list_files`.
    """
    check_image_options(mode, size, value_range)
    options = {"mode": mode, "size": size, "value_range": value_range, "max_pixels": max_pixels}
    return Pipe(ImageFolder(find_files(root, "*", Limits(max_files, max_bytes)), classes, options))

"""The functions that start a Pipe from files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..formats.archives.base import MAX_EXPANDED_BYTES, MAX_FILES, Limits
from ..formats.archives.listing import find_files
from ..formats.image_options import MAX_PIXELS
from ..formats.table_file import TableFile
from ..formats.table_options import MAX_TABLE_BYTES, TableOptions
from ..formats.tables import read_table_file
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
    """Read a table as a `Pipe` whose samples are dicts, one for each row.

    The suffix gives the format: Parquet (or a folder of its parts), Feather, Excel, JSON Lines,
    SQLite, Stata, SAS or SPSS. Any other file is delimited text, such as CSV or TSV. That and JSON
    Lines may be compressed. docs/reference/formats.md says which options apply to each format.

    In text, a column is numeric if each of its cells is a number or missing. Otherwise it stays
    text, as does a column with an id such as `007`.

    Parameters
    ----------
    path:
        The path of the file, or an item of `list_files`.
    sep:
        The separator. By default, it is whichever of comma, semicolon, tab and bar fits the file.
        `"whitespace"` stands for any run of spaces and tabs.
    decimal, thousands:
        The marks inside numbers that are written as text.
    encoding:
        The file's text encoding.
    skip_rows:
        The number of lines to skip above the header.
    units_row:
        If true, the row under the header is skipped.
    numeric:
        The columns of text to read as numbers, despite currency signs or leading zeros.
    text:
        The columns to serve as text even if they look like numbers, such as codes.
    max_bytes:
        A file that expands to more bytes than this is refused.
    header, names:
        With `header=False`, the first row is data, and `names` lists the columns' names.
    quote:
        The character that encloses a cell, or None if quotes are ordinary characters.
    sheet:
        The name of an Excel sheet, or its position from 0. By default, the only sheet that has
        cells is read.
    query:
        A SELECT to run on an SQLite database. By default, its only table is read.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("visits.csv").write_text("id;weight\\n007;61,5\\n012;80\\n")
    >>> list(dt.read_table("visits.csv", decimal=","))
    [{'id': '007', 'weight': 61.5}, {'id': '012', 'weight': 80.0}]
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
    """List the files below a folder, or in a tar or a zip, as a `Pipe` sorted by path.

    Each item has `.path`, `.open()` and `.read_bytes()`. Hidden files and links are left out.

    Parameters
    ----------
    root:
        The path of the folder or the archive.
    pattern:
        A pattern that is matched against the end of each path, as `PurePath.match` does, in any
        letter case. It is an error if no file matches.
    max_files, max_bytes:
        A root with more entries, or an archive that expands to more bytes, is refused.

    Examples
    --------
    >>> import zipfile
    >>> with zipfile.ZipFile("notes.zip", "w") as archive:
    ...     archive.writestr("ward/b.txt", "stable")
    ...     archive.writestr("ward/a.txt", "fever")
    >>> [(str(file.path), file.read_bytes()) for file in dt.list_files("notes.zip", "*.txt")]
    [('ward/a.txt', b'fever'), ('ward/b.txt', b'stable')]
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
    """Read a folder of images, with one subfolder for each class, as a `Pipe`.

    Each sample is a pair of a uint8 `(C, H, W)` image and the index of its class. An image is
    decoded when it is read.

    Parameters
    ----------
    root:
        The path of the folder, or of a tar or a zip of it.
    classes:
        The subfolders' names in the order of their indices. Give the same list at every site.
        Without it, the folders that hold images are numbered in sorted order, which can differ
        between sites. `"infer"` does the same, and reports the names in the specs.
    mode, size, value_range, max_pixels:
        These are as in `decode_image`.
    max_files, max_bytes:
        These are as in `list_files`.

    Examples
    --------
    >>> import os
    >>> from PIL import Image
    >>> os.makedirs("pets/dog")
    >>> Image.new("RGB", (64, 48)).save("pets/dog/rex.png")
    >>> image, label = dt.image_folder("pets", classes=["cat", "dog"], size=(32, 32))[0]
    >>> image.shape, label
    (torch.Size([3, 32, 32]), 1)
    """
    from ..formats.image_classes import ImageFolder  # these load Pillow, which a table does without
    from ..formats.images import check_image_options

    check_image_options(mode, size, value_range)
    options = {"mode": mode, "size": size, "value_range": value_range, "max_pixels": max_pixels}
    return Pipe(ImageFolder(find_files(root, "*", Limits(max_files, max_bytes)), classes, options))

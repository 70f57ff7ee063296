"""Read the files of Stata, SAS and SPSS into a `Table`.

Labelled values stay codes, which mean the same at sites that label them in different languages.
Codes that the file declares missing, such as 99 for "refused", are missing values.
"""

from typing import Any

import pyarrow as pa

from ..errors import DataError, option
from ..sources.files import File
from ..sources.table import Table
from .table_file import TableFile
from .table_options import TableOptions
from .typed_cells import typed_table, whole_as_integers

STATS_READERS = {
    ".dta": "read_dta",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
    ".sav": "read_sav",
    ".zsav": "read_sav",
}


def read_stats(file: TableFile, options: TableOptions) -> Table:
    options.check_size(file.size, file.title)
    _, about = _read(file, options, metadataonly=True)
    row_bytes = sum(max(8, width) for width in about.variable_storage_width.values()) or 8
    options.check_size(row_bytes * (about.number_rows or 0), file.title)
    # Some files do not say how many rows they have. One row too many shows that they are too long.
    most = 0 if about.number_rows else min(options.max_bytes // row_bytes + 1, 2**31 - 1)
    if file.path.suffix.lower() == ".xpt":  # which is never compressed
        most = 0
        _check_whole_xport(file, sum(about.variable_storage_width.values()))
    cells, _ = _read(file, options, row_limit=most)
    columns = [whole_as_integers(pa.array(values)) for values in cells.values()]
    size = sum(column.nbytes for column in columns)
    options.check_size(max(size, row_bytes * max(map(len, columns), default=0)), file.title)
    return typed_table(list(cells), columns, file, options)


def _check_whole_xport(file: TableFile, row_bytes: int) -> None:
    """XPORT has no count of rows, but blanks pad its last row to a multiple of 80 bytes."""
    with file.open() as stream:
        while (record := stream.read(80)) and not record.startswith(b"HEADER RECORD*******OBS"):
            pass
        stream.seek(file.size - (file.size - stream.tell()) % max(row_bytes, 1))
        rest = stream.read()
    if file.size % 80 or rest.strip(b" \0"):
        raise DataError(f"{file.title} is cut short: its last row is not whole. Copy it again.")


def _read(file: TableFile, options: TableOptions, **how: Any) -> Any:
    try:
        import pyreadstat
    except ImportError:
        raise ImportError(
            'Reading Stata, SAS or SPSS needs pyreadstat: run pip install ".[stats]" in the '
            "checkout."
        ) from None
    read = getattr(pyreadstat, STATS_READERS[file.path.suffix.lower()])
    encoding = None if options.encoding == "utf-8" else options.encoding  # else the file's own
    place = file.place.open() if isinstance(file.place, File) else str(file.place)
    try:
        return read(place, output_format="dict", encoding=encoding, **how)
    except (
        pyreadstat.ReadstatError,
        pyreadstat.PyreadstatError,
        ValueError,
        OverflowError,
    ) as error:
        raise DataError(
            f"{file.title} cannot be read: {error}. Export it again or, if its text is at fault, "
            f"pass its encoding, such as {option('encoding', 'cp1252')}."
        ) from None

"""Read the files of Stata, SAS and SPSS into a `Table`.

Labelled values stay codes, which mean the same at sites that label them in different languages.
Codes that the file declares missing, such as 99 for "refused", are missing values.
"""

import codecs
import re
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from ..errors import DataError, option, show, warn
from ..sources.files import File
from ..sources.table import Table
from .stats_dates import with_dates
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
_AS_BYTES = "ISO-8859-1"  # in which each byte is the character of the same number
_XPORT_HEADER = b"HEADER RECORD*******"


def read_stats(file: TableFile, options: TableOptions) -> Table:
    options.check_size(file.size, file.title)
    suffix, decode = file.path.suffix.lower(), _decoder(file, options)
    encoding = _AS_BYTES if decode else None
    _, about = _read(file, encoding=encoding, metadataonly=True)
    row_bytes = sum(max(8, width) for width in about.variable_storage_width.values()) or 8
    options.check_size(row_bytes * (about.number_rows or 0), file.title)
    # Some files do not say how many rows they have. One row too many shows that they are too long.
    most = 0 if about.number_rows else min(options.max_bytes // row_bytes + 1, 2**31 - 1)
    if suffix == ".xpt":  # which is never compressed
        most = 0
        _check_xport(file, sum(about.variable_storage_width.values()))
    cells, _ = _read(file, encoding=encoding, row_limit=most, disable_datetime_conversion=True)
    names, columns, size = [], [], 0
    for name, values in cells.items():
        is_text = about.readstat_variable_types[name] == "string"
        try:
            if decode and is_text and about.variable_storage_width[name]:  # a strL has no width
                texts = {text: text and decode(text.encode(_AS_BYTES)) for text in set(values)}
                values = [texts[text] for text in values]
            names.append(decode(name.encode(_AS_BYTES)) if decode else name)
        except UnicodeError:
            raise _wrong_encoding(f"Column {show(name)} of {file.title}") from None
        column, display = whole_as_integers(pa.array(values)), about.original_variable_types[name]
        size += column.nbytes
        options.check_size(max(size, row_bytes * len(column)), file.title)
        if re.match("%-?tb", display or ""):
            warn(
                f"Column {show(name)} of {file.title} counts the days of a business calendar, and "
                "is read as that count. To get dates, convert it in Stata with dofb()."
            )
        columns.append(with_dates(column, display, suffix))
    return typed_table(names, columns, file, options)


def _decoder(file: TableFile, options: TableOptions) -> Callable[[bytes], str] | None:
    """Return None where ReadStat can be left to decode the text.

    It knows encodings by other names than Python, and in Hebrew and Vietnamese it moves the last
    letter of each text to the next.
    """
    if (encoding := options.encoding) == "utf-8":  # the default, which yields to the file's own
        if file.path.suffix.lower() == ".dta":
            with file.open() as stream:
                is_unicode = re.search(rb"<release>1(1[89]|2)", stream.read(40))
            return None if is_unicode else _from_old_stata
        encoding = _read(file, metadataonly=True)[1].file_encoding or ""
        if not encoding.endswith(("1255", "1258")):
            return None
    # A text that was cut to its column's width may end in part of a character.
    return lambda text: codecs.getincrementaldecoder(encoding)().decode(text)


def _from_old_stata(text: bytes) -> str:
    """Before version 14, Stata kept whatever bytes it was given, and named no encoding."""
    try:
        return text.decode()
    except UnicodeError:
        return text.decode("cp1252")


def _wrong_encoding(place: str) -> DataError:
    return DataError(
        f"{place} has text in another encoding. Pass the one that it was saved in, such as "
        f"{option('encoding', 'cp1252')}."
    )


def _check_xport(file: TableFile, row_bytes: int) -> None:
    """XPORT has no count of rows, but blanks pad its last row to a multiple of 80 bytes."""
    with file.stream() as stream:
        while (record := stream.read(80)) and not record.startswith(_XPORT_HEADER + b"OBS"):
            pass
        start = stream.tell()
        while block := stream.read(80 * 2**16):
            if _XPORT_HEADER + b"MEMB" in block:  # which ReadStat would take for more rows
                raise DataError(
                    f"{file.title} holds several data sets. Export each to a file of its own."
                )
        stream.seek(file.size - (file.size - start) % max(row_bytes, 1))
        rest = stream.read()
    if file.size % 80 or rest.strip(b" \0"):
        raise DataError(f"{file.title} is cut short: its last row is not whole. Copy it again.")


def _read(file: TableFile, **how: Any) -> Any:
    try:
        import pyreadstat
    except ImportError:
        raise ImportError(
            'Reading Stata, SAS or SPSS needs pyreadstat: run pip install ".[stats]" in the '
            "checkout."
        ) from None
    read = getattr(pyreadstat, STATS_READERS[file.path.suffix.lower()])
    place = file.place.open() if isinstance(file.place, File) else str(file.place)
    try:
        return read(place, output_format="dict", **how)
    except (
        pyreadstat.ReadstatError,
        pyreadstat.PyreadstatError,
        ValueError,
        OverflowError,
    ) as error:
        is_text = isinstance(error, UnicodeError) or re.search("encoding|character set", str(error))
        if is_text and not how.get("encoding"):
            raise _wrong_encoding(file.title) from None
        fix = "Check that its suffix is right, and copy or export it again"
        if is_text and file.path.suffix.lower() == ".dta":
            fix = "A long string (strL) must be UTF-8: drop it, or use Stata's unicode translate"
        with file.open() as stream:
            if stream.read(14) == b"**COMPRESSED**":
                fix = "PROC CPORT wrote it, and only SAS reads that. Use the XPORT engine"
        raise DataError(f"{file.title} cannot be read: {error}. {fix}.") from None

"""Read delimited text, gzipped or not, into a `Table`."""

import codecs
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from ...columns.names import NameIndex
from ...columns.text import as_number
from ...errors import DataError, option, show, show_some, warn
from ...sources.table import Table
from ..table_file import TableFile
from ..table_options import TableOptions
from .cells import read_cells
from .numbers import NumberFormat

_READ_BYTES = 2**24


def read_csv(file: TableFile, options: TableOptions) -> Table:
    name = file.title
    names, columns, lines = read_cells(_utf8(file, name, options), name, options)
    index = NameIndex(names, "column")
    forced, kept = (
        set(map(index.find, [listed] if isinstance(listed, str) else listed))
        for listed in (options.numeric, options.text)
    )
    number_format = NumberFormat(options.decimal, options.thousands)
    written = {}

    def convert(position: int) -> None:
        cells = columns[position]
        numbers = number_format.parse(cells, forced=position in forced)
        if numbers is None and position in forced:
            row = number_format.first_failure(cells)
            raise DataError(
                f"Line {lines[row]} of {name}, column {show(names[position])} holds "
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
        key
        for key, column in zip(names, columns, strict=True)
        if isinstance(column, np.ndarray) or not pa.types.is_string(column.type)
    ]
    if _look_like_values(numeric_names):
        warn(
            f"The header of {name} looks like data: {show_some(names, 4)}. If it is, "
            "that row is not served: add a line of column names above it."
        )
    return Table(
        names,
        columns,
        file=file.path.name,
        lines=lines,
        written=written,
        marks=(options.decimal, options.thousands),
    )


def _utf8(file: TableFile, name: str, options: TableOptions) -> bytearray:
    compression = "gzip" if file.path.suffix.lower() == ".gz" else None
    decoder = codecs.getincrementaldecoder(options.encoding)()
    data = bytearray()
    options.check_size(file.size, name)
    try:
        with pa.input_stream(file.open(), compression=compression) as stream:
            while block := stream.read(_READ_BYTES):
                data += decoder.decode(block).encode()
                options.check_size(len(data), name)
        decoder.decode(b"", final=True)
        if b"\0" in data[:8]:  # UTF-16 without a byte-order mark is valid UTF-8
            raise UnicodeError
    except UnicodeError:
        raise DataError(
            f"{name} is not {options.encoding} text. Pass its encoding, such as "
            f"{option('encoding', 'cp1252')} or {option('encoding', 'utf-16')}."
        ) from None
    if data.startswith(codecs.BOM_UTF8):
        del data[:3]
    return data


def _look_like_values(names: list[str]) -> bool:
    """Numbers can be names, but then they count columns or run in order, as wavelengths do."""
    numbers = [number for number in map(as_number, names) if number is not None]
    if not names or len(numbers) < len(names):
        return False
    steps = np.diff(numbers)
    in_order = len(numbers) > 2 and ((steps > 0).all() or (steps < 0).all())
    return not (in_order or numbers == list(range(len(numbers))))

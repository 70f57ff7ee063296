"""Read delimited text, compressed or not, into a `Table`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from ...columns.names import NameIndex
from ...columns.text import as_number
from ...errors import DataError, option, show, show_some, warn
from ...sources.table import Table
from ..table_file import TableFile
from ..table_options import TableOptions
from ..text import read_utf8
from .cells import read_cells
from .numbers import NumberFormat


def read_csv(file: TableFile, options: TableOptions) -> Table:
    name = file.title
    names, columns, lines = read_cells(read_utf8(file, options), name, options)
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


def _look_like_values(names: list[str]) -> bool:
    """Numbers can be names, but then they count columns or run in order, as wavelengths do."""
    numbers = [number for number in map(as_number, names) if number is not None]
    if not names or len(numbers) < len(names):
        return False
    steps = np.diff(numbers)
    in_order = len(numbers) > 2 and ((steps > 0).all() or (steps < 0).all())
    return not (in_order or numbers == list(range(len(numbers))))

"""Read delimited text, compressed or not, into a `Table`."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from ...columns.names import NameIndex
from ...errors import DataError, show
from ...sources.info import FieldInfo
from ...sources.table import Table
from ..table_file import TableFile
from ..table_options import TableOptions
from ..text import read_utf8
from .advice import how_to_read
from .cells import read_cells
from .numbers import NumberFormat


def read_csv(file: TableFile, options: TableOptions) -> Table:
    name = file.title
    names, columns, lines, has_row_names = read_cells(read_utf8(file, options), name, options)
    index = NameIndex(names, "column")
    forced, kept = (
        set(map(index.find, [listed] if isinstance(listed, str) else listed))
        for listed in (options.numeric, options.text)
    )
    number_format = NumberFormat(options.decimal, options.thousands)
    written = {}

    def convert(position: int) -> None:
        cells = columns[position]
        if position in forced:
            cells = number_format.with_one_mark(cells)
        numbers = number_format.parse(cells, forced=position in forced)
        if numbers is None and position in forced:
            row = number_format.first_failure(cells)
            text = columns[position][row].as_py()
            raise DataError(
                f"Line {lines[row]} of {name}, column {show(names[position])} holds "
                f"{show(text)}, not a number. {how_to_read(text.strip())}."
            )
        if isinstance(numbers, pa.ChunkedArray):
            written[position] = columns[position]
        columns[position] = cells if numbers is None else numbers

    for position in sorted(forced):  # these can fail, so they run in order
        convert(position)
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        list(pool.map(convert, set(range(len(names))) - forced - kept))
    pa.default_memory_pool().release_unused()
    return Table(
        names,
        columns,
        file=file.path.name,
        lines=lines,
        written=written,
        notes={names[0]: FieldInfo(is_index=True)} if has_row_names else None,
        marks=(options.decimal, options.thousands),
    )

"""Read delimited text, compressed or not, into a `Table`."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from ...sources.info import FieldInfo
from ...sources.table import Table
from ..table_file import TableFile
from ..table_options import TableOptions
from ..text import read_utf8
from .cells import read_cells
from .conversion import Conversion
from .stray_rows import warn_of_stray_rows


def read_csv(file: TableFile, options: TableOptions, *, is_whole: bool = False) -> Table:
    cells = read_cells(read_utf8(file, options), file.title, options)
    if is_whole:  # and not the top of a sheet
        warn_of_stray_rows(cells, file.title)
    names, columns, lines, has_row_names = cells
    conversion = Conversion(names, columns, file, options, lines)

    def convert(position: int) -> None:
        conversion.convert(position, columns[position])

    for position in sorted(conversion.forced):  # these can fail, so they run in order
        convert(position)
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        list(pool.map(convert, set(range(len(names))) - conversion.forced - conversion.kept))
    pa.default_memory_pool().release_unused()
    return conversion.table({names[0]: FieldInfo(is_index=True)} if has_row_names else None)

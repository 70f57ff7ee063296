"""Read a Parquet file into a `Table`."""

import pyarrow.parquet

from ..sources.frames import from_arrow
from ..sources.table import Table
from .table_file import TableFile
from .table_options import TableOptions


def read_parquet(source: TableFile, options: TableOptions) -> Table:
    with source.open() as stream, pyarrow.parquet.ParquetFile(stream) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        # Runs of equal values take almost no bytes in the file, so count cells as well.
        cells = file.metadata.num_rows * file.metadata.num_columns
        size = max(cells, sum(group.total_byte_size for group in groups))
        options.check_size(size, source.title)
        return from_arrow(file.read(), source.path.name)

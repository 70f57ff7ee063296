"""Read a Parquet file into a `Table`."""

from pathlib import Path

import pyarrow.parquet

from ..errors import show
from ..sources.frames import from_arrow
from ..sources.table import Table
from .table_options import TableOptions


def read_parquet(path: Path, options: TableOptions) -> Table:
    with pyarrow.parquet.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        # Runs of equal values take almost no bytes in the file, so count cells as well.
        cells = file.metadata.num_rows * file.metadata.num_columns
        size = max(cells, sum(group.total_byte_size for group in groups))
        options.check_size(size, show(str(path)))
        return from_arrow(file.read(), path.name)

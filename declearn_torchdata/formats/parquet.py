"""Read a Parquet file into a `Table`."""

import functools
import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from ..sources.arrow_times import periods_as_times
from ..sources.arrow_types import expanded_bytes
from ..sources.frames import arrow_notes
from ..sources.table import Table
from .table_file import TableFile
from .table_options import TableOptions
from .text import COMPRESSIONS
from .typed_cells import typed_table

PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
_WIDTHS = {"BOOLEAN": 1, "INT_8": 1, "UINT_8": 1, "INT_16": 2, "UINT_16": 2, "INT32": 4, "FLOAT": 4}
# In nanoseconds, which are the default, Spark's dates after 2262 would wrap around.
_open = functools.partial(
    pq.ParquetFile, page_checksum_verification=True, coerce_int96_timestamp_unit="us"
)


def is_parquet(file: TableFile) -> bool:
    """Hive gives its files no suffix, and pandas names the compression inside: x.parquet.gzip."""
    suffix = file.path.suffix.lower()
    if suffix not in ("", ".snappy", *COMPRESSIONS):
        return suffix in PARQUET_SUFFIXES
    with file.open() as stream:
        # A text may start with PAR1 too, but no control character follows it there.
        return re.match(rb"PAR1[\0-\x08\x0e-\x1f]", stream.read(5)) is not None


def read_parquet(file: TableFile, options: TableOptions) -> Table:
    table = load_parquet(file, options)
    return typed_table(table.column_names, table.columns, file, options, notes=arrow_notes(table))


def load_parquet(file: TableFile, options: TableOptions, spent: int = 0) -> pa.Table:
    """Read a file if it fits in `max_bytes`, less what was `spent` on other parts."""
    with file.open() as stream:
        parquet = _open(stream)
        for size in _sizes(stream, parquet.metadata, options.max_bytes - spent):
            options.check_size(spent := spent + size, file.title)
        return periods_as_times(parquet.read())


def _sizes(stream: pa.NativeFile, about: pq.FileMetaData, room: int) -> Iterator[int]:
    """Yield parts of the size in memory, where a repeated value takes its full room each time."""
    leaves = [about.schema.column(position) for position in range(about.num_columns)]
    widths = [
        leaf.length or _WIDTHS.get(leaf.converted_type) or _WIDTHS.get(leaf.physical_type, 8)
        for leaf in leaves
    ]
    texts, at_worst = [], 0
    for number in range(about.num_row_groups):
        group = about.row_group(number)
        for position, (leaf, width) in enumerate(zip(leaves, widths, strict=True)):
            chunk = group.column(position)
            size = max(chunk.num_values * width, chunk.total_uncompressed_size)
            at_worst += size
            yield size
            shares = any("DICT" in how or how == "DELTA_BYTE_ARRAY" for how in chunk.encodings)
            if shares and leaf.physical_type == "BYTE_ARRAY":
                texts.append((number, chunk))
                at_worst += chunk.num_values * chunk.total_uncompressed_size
    if at_worst <= room:
        return
    for number, chunk in texts:  # the metadata does not say how long they are
        path, rows = chunk.path_in_schema, max(1, about.row_group(number).num_rows)
        by_prefix = any(how.startswith("DELTA") for how in chunk.encodings)
        reader = _open(stream, metadata=about, read_dictionary=None if by_prefix else [path])
        step = min(rows, max(1, room // chunk.total_uncompressed_size)) if by_prefix else rows
        yield -max(chunk.num_values * 8, chunk.total_uncompressed_size)  # counted above
        for batch in reader.iter_batches(step, [number], [path], use_threads=False):
            yield sum(map(expanded_bytes, batch.columns))

"""Read Feather, which is Arrow's own format, as a file or as a stream, into a `Table`."""

import struct
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.feather

from ..errors import DataError
from ..sources.arrow_times import periods_as_times
from ..sources.arrow_types import expanded_bytes
from ..sources.frames import arrow_notes
from ..sources.table import Table
from .table_file import TableFile
from .table_options import TableOptions
from .typed_cells import typed_table


def read_feather(file: TableFile, options: TableOptions) -> Table:
    options.check_size(file.size, file.title)
    with file.open() as stream:
        content = stream.read_buffer()
    magic = bytes(memoryview(content)[:6])
    if magic.startswith(b"FEA1"):  # the first version, which has no compression
        table = pyarrow.feather.read_table(pa.BufferReader(content))
    else:
        is_file = magic == b"ARROW1"
        try:
            messages = _messages(content) if is_file else pa.ipc.MessageReader.open_stream(content)
            options.check_size(sum(map(_inflated_bytes, messages)), file.title)
        except (struct.error, EOFError):
            raise DataError(f"{file.title} is damaged or cut short. Copy it again.") from None
        table = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(content).read_all()
    table.validate(full=True)  # Arrow trusts a file's offsets, and a damaged one would crash it
    options.check_size(sum(map(expanded_bytes, table.columns)), file.title)
    table = periods_as_times(table)
    return typed_table(table.column_names, table.columns, file, options, notes=arrow_notes(table))


# pyarrow tells a buffer's size only by inflating it, so the sizes are read from the metadata. The
# numbers of the fields are those of File.fbs and Message.fbs in Arrow's specification.


def _messages(content: pa.Buffer) -> Iterator[pa.ipc.Message]:
    (length,) = struct.unpack_from("<I", content, len(content) - 10)
    footer = _follow(content, len(content) - 10 - length)
    for blocks in (2, 3):  # dictionaries, then record batches
        for offset, _, _ in _structs(content, _field(content, footer, blocks), "<qqq"):
            yield pa.ipc.read_message(content.slice(min(max(offset, 0), len(content))))


def _inflated_bytes(message: pa.ipc.Message) -> int:
    about = message.metadata
    batch = _field(about, _follow(about, 0), 2)
    if message.type == "dictionary":
        batch = _field(about, batch, 1)
    if message.type == "schema" or not _field(about, batch, 3):  # no compression
        return len(message.body or b"")
    body, buffers = message.body, _structs(about, _field(about, batch, 2), "<qq")
    return sum(max(size, *struct.unpack_from("<q", body, at)) for at, size in buffers if size)


def _follow(data: pa.Buffer, at: int) -> int:
    return at + struct.unpack_from("<I", data, at)[0]


def _field(data: pa.Buffer, table: int, number: int) -> int:
    """Return where a field of a FlatBuffers table leads, or 0 if the table lacks it."""
    layout = table - struct.unpack_from("<i", data, table)[0]
    (size,), slot = struct.unpack_from("<H", data, layout), 4 + 2 * number
    offset = struct.unpack_from("<H", data, layout + slot)[0] if slot < size else 0
    return offset and _follow(data, table + offset)


def _structs(data: pa.Buffer, vector: int, layout: str) -> Iterator[tuple[int, ...]]:
    size = vector and struct.unpack_from("<I", data, vector)[0] * struct.calcsize(layout)
    return struct.iter_unpack(layout, memoryview(data)[vector + 4 : vector + 4 + size])

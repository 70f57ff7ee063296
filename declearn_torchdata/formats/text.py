"""Turn a text file, compressed or not, into UTF-8 of a bounded size."""

import codecs
import contextlib
import lzma
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from ..errors import DataError, option
from .table_file import TableFile
from .table_options import TableOptions

COMPRESSIONS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bgz": "gzip",
    ".bz2": "bz2",
    ".xz": "xz",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
    ".br": "brotli",
}
_READ_BYTES = 2**24


def compression_of(file: TableFile) -> str | None:
    """The compression that the file's last suffix stands for."""
    return COMPRESSIONS.get(file.path.suffix.lower())


def format_suffix(file: TableFile) -> str:
    """The suffix that names the format: `.jsonl` for both `a.jsonl` and `a.JSONL.gz`."""
    return (file.path.with_suffix("") if compression_of(file) else file.path).suffix.lower()


def read_utf8(file: TableFile, options: TableOptions) -> bytearray:
    """Decompress and decode the file, stopping as soon as it passes `max_bytes`."""
    decoder = codecs.getincrementaldecoder(options.encoding)()
    data = bytearray()
    options.check_size(file.size, file.title)
    try:
        with file.open() as raw, _inflating(raw, file) as stream:
            while block := stream.read(_READ_BYTES):
                data += decoder.decode(block).encode()
                options.check_size(len(data), file.title)
        decoder.decode(b"", final=True)
        if b"\0" in data[:8]:  # UTF-16 without a byte-order mark is valid UTF-8
            raise UnicodeError
    except UnicodeError:
        raise DataError(
            f"{file.title} is not {options.encoding} text. Pass its encoding, such as "
            f"{option('encoding', 'cp1252')} or {option('encoding', 'utf-16')}."
        ) from None
    if data.startswith(codecs.BOM_UTF8):
        del data[:3]
    return data


@contextlib.contextmanager
def _inflating(raw: pa.NativeFile, file: TableFile) -> Iterator[Any]:
    is_xz = (compression := compression_of(file)) == "xz"  # which Arrow lacks
    try:
        with lzma.open(raw) if is_xz else pa.input_stream(raw, compression=compression) as stream:
            yield stream
    except (lzma.LZMAError, EOFError) as error:
        raise DataError(f"{file.title} cannot be read: {error}.") from None

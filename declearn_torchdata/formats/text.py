"""Turn a text file, compressed or not, into UTF-8 of a bounded size."""

import codecs

import pyarrow as pa

from ..errors import DataError, option
from .table_file import TableFile
from .table_options import TableOptions

_COMPRESSIONS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bgz": "gzip",
    ".bz2": "bz2",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
    ".br": "brotli",
}
_READ_BYTES = 2**24


def compression_of(file: TableFile) -> str | None:
    """Arrow's name for the compression that the file's last suffix stands for."""
    return _COMPRESSIONS.get(file.path.suffix.lower())


def format_suffix(file: TableFile) -> str:
    """The suffix that names the format: `.jsonl` for both `a.jsonl` and `a.JSONL.gz`."""
    return (file.path.with_suffix("") if compression_of(file) else file.path).suffix.lower()


def read_utf8(file: TableFile, options: TableOptions) -> bytearray:
    """Decompress and decode the file, stopping as soon as it passes `max_bytes`."""
    decoder = codecs.getincrementaldecoder(options.encoding)()
    data = bytearray()
    options.check_size(file.size, file.title)
    try:
        with pa.input_stream(file.open(), compression=compression_of(file)) as stream:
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

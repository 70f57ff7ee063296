"""Turn a text file, compressed or not, into UTF-8 of a bounded size."""

import codecs
import itertools
import lzma
import re
from collections.abc import Iterator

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
_MEASURE_FROM = 2**28  # a file that expands to more is measured before the rest is held
_SIGNATURES = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or name it .xlsx",
    rb"\xd0\xcf\x11\xe0": "an Office document. If it is a workbook, name it .xls",
    rb"\x1f\x8b": "compressed. Add .gz to its name",
    rb"BZh\d1AY": "compressed. Add .bz2 to its name",
    rb"\xfd7zXZ": "compressed. Add .xz to its name",
    rb"\x28\xb5\x2f\xfd": "compressed. Add .zst to its name",
    rb".{257}ustar(\0|  \0)": "a tar archive. Unpack it",
    rb"PAR1[\0-\x08\x0e-\x1f]": "Parquet. Name it .parquet",
    rb"ARROW1\0": "Feather. Name it .feather",
    rb"SQLite format 3\0": "an SQLite database. Name it .db",
    rb"\$FL[23]@": "SPSS data. Name it .sav",
    rb"<stata_dta>": "Stata data. Name it .dta",
    rb"HEADER RECORD\*{7}": "a SAS transport file. Name it .xpt",
    rb"%PDF-|\{\\rtf|(\xef\xbb\xbf)?\s*(?i:<\?xml|<!doctype|<html|<table)": (
        "a document or a web page. Export its table as CSV"
    ),
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the data with git lfs pull",
}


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
        for number, block in enumerate(_blocks(file)):
            if not number:
                _check_signature(block, file)
            elif number == _MEASURE_FROM // _READ_BYTES and compression_of(file):
                for size in itertools.accumulate(map(len, _blocks(file))):
                    options.check_size(size, file.title)
            data += decoder.decode(block).encode()
            options.check_size(len(data), file.title)
        decoder.decode(b"", final=True)
        if b"\0" in data[:8]:  # UTF-16 without a byte-order mark is valid UTF-8
            raise UnicodeError
    except UnicodeError:
        raise DataError(
            f"{file.title} is not {options.encoding} text. {_encoding_advice(file)}."
        ) from None
    if b"\0" in data and (zeros := re.search(rb"\n\0\0|\0\0\Z", data)):
        line = data.count(b"\n", 0, zeros.end()) + 1
        raise DataError(
            f"Line {line} of {file.title} holds zero bytes, which are not text. The file is "
            "damaged, or was not written to its end. Copy or export it again."
        )
    if data.startswith(codecs.BOM_UTF8):
        del data[:3]
    if data.endswith(b"\x1a"):  # with which DOS programs end a file
        del data[-1]
    return data


def _check_signature(start: bytes, file: TableFile) -> None:
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, start, re.S):
            raise DataError(f"{file.title} is not a table in plain text, but {kind}.")


def _encoding_advice(file: TableFile) -> str:
    start = next(_blocks(file))[:4096]
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        wide = "utf-32" if start.startswith(codecs.BOM_UTF32_LE) else "utf-16"
        return f"Pass its encoding, which seems to be {option('encoding', wide)}"
    if b"\0\0" in start:
        return "It is not a table that can be read. Export it as CSV or Parquet"
    wide = "utf-16-be" if start.find(b"\0") % 2 == 0 else "utf-16-le"
    return f"Pass its encoding, such as {option('encoding', wide if 0 in start else 'cp1252')}"


def _blocks(file: TableFile) -> Iterator[bytes]:
    is_xz = (compression := compression_of(file)) == "xz"  # which Arrow lacks
    try:
        with (
            file.open() as raw,
            lzma.open(raw) if is_xz else pa.input_stream(raw, compression=compression) as stream,
        ):
            while block := stream.read(_READ_BYTES):
                yield block
    except (lzma.LZMAError, EOFError) as error:
        raise DataError(f"{file.title} cannot be read: {error}.") from None

"""A zip archive."""

import contextlib
import os
import stat
import struct
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO

from ...errors import DataError, show
from ...sources.files import Member
from .base import Archive


class Zip(Archive):
    def _scan(self) -> Iterator[Member]:
        with self._open() as file, zipfile.ZipFile(file) as archive:
            infos = archive.infolist()
            _check_complete(file, infos)
        self.limits.check(self.path, len(infos), sum(info.file_size for info in infos))
        for info in infos:
            if info.flag_bits & 1:
                raise DataError(f"{show(str(self.path))} is encrypted. Extract it first.")
            name = _name(info).replace("\\", "/")
            if not name.endswith("/"):
                position = (
                    info.header_offset,
                    info.compress_type,
                    info.compress_size,
                    info.file_size,
                    info.CRC,
                )
                yield Member(name, None if stat.S_ISLNK(info.external_attr >> 16) else position)

    def size(self, name: str, position: Sequence[int]) -> int:
        return position[3]

    def read(self, name: str, position: Sequence[int]) -> bytes:
        info = zipfile.ZipInfo(name)
        offset, info.compress_type, info.compress_size, info.file_size, info.CRC = position
        with self._open() as file:
            file.seek(offset + 26)  # the lengths of the local header's name and extra field
            file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
            return zipfile.ZipExtFile(file, "r", info).read(info.file_size + 1)


def _check_complete(file: IO[bytes], infos: list[zipfile.ZipInfo]) -> None:
    """zipfile lists only the last of several joined zips, and does not count its entries."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - 2**17))
    tail = file.read()
    (count,) = struct.unpack_from("<H", tail, tail.rfind(b"PK\x05\x06", 0, -18) + 10)
    first = min((info.header_offset for info in infos), default=0)
    if first or count not in (len(infos) % 2**16, 2**16 - 1):
        raise zipfile.BadZipFile(
            "its index leaves out some files, so it is damaged or is several zips in one"
        )


def _name(info: zipfile.ZipInfo) -> str:
    """Linux and macOS write UTF-8 without the flag that says so, which zipfile takes for CP437."""
    if not info.flag_bits & 0x800:
        with contextlib.suppress(UnicodeError):
            return info.filename.encode("cp437").decode()
    return info.filename

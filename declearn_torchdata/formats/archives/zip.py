"""A zip archive."""

import os
import stat
import struct
import zipfile
from collections.abc import Iterator, Sequence

from ...errors import DataError, show
from ...sources.files import Member
from .base import Archive


class Zip(Archive):
    def _scan(self) -> Iterator[Member]:
        with self._open() as file, zipfile.ZipFile(file) as archive:
            infos = archive.infolist()
        self.limits.check(self.path, len(infos), sum(info.file_size for info in infos))
        for info in infos:
            if info.flag_bits & 1:
                raise DataError(f"{show(str(self.path))} is encrypted. Extract it first.")
            name = info.filename.replace("\\", "/")
            if not name.endswith("/"):
                position = (
                    info.header_offset,
                    info.compress_type,
                    info.compress_size,
                    info.file_size,
                    info.CRC,
                )
                yield Member(name, None if stat.S_ISLNK(info.external_attr >> 16) else position)

    def read(self, name: str, position: Sequence[int]) -> bytes:
        info = zipfile.ZipInfo(name)
        offset, info.compress_type, info.compress_size, info.file_size, info.CRC = position
        with self._open() as file:
            file.seek(offset + 26)  # the lengths of the local header's name and extra field
            file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
            return zipfile.ZipExtFile(file, "r", info).read(info.file_size + 1)

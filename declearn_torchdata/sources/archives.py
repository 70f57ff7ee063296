"""Folders, tars and zips behind one interface: list the files once, read any by position."""

import abc
import bz2
import contextlib
import dataclasses
import gzip
import lzma
import os
import stat
import struct
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ..errors import DataError, MissingFileError, show
from .base import each_row
from .sharing import Shared, file_fingerprint
from .texts import TextSource

MAX_FILES = 10_000_000
MAX_EXPANDED_BYTES = 64 * 2**30
_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError)


class Member(NamedTuple):
    name: str
    position: tuple[int, ...] | None  # None for what is not a regular file, such as a link


@dataclasses.dataclass(frozen=True)
class Limits:
    max_files: int
    max_bytes: int

    def check(self, root: Path, files: int = 0, size: int = 0) -> None:
        for name, found, unit in [("max_files", files, "entries"), ("max_bytes", size, "bytes")]:
            if found > getattr(self, name):
                raise DataError(
                    f"{show(str(root))} holds more than {getattr(self, name)} {unit}. "
                    f"If that is expected, raise {name}."
                )


class Container(abc.ABC):
    def __init__(self, path: Path, limits: Limits) -> None:
        self.path, self.limits = path, limits

    @abc.abstractmethod
    def members(self) -> Iterator[Member]: ...

    @abc.abstractmethod
    def read(self, name: str, position: Sequence[int]) -> bytes: ...

    @abc.abstractmethod
    def stamp(self, names: Iterator[str]) -> Iterator[Any]: ...


def is_hidden(part: str) -> bool:
    return (part.startswith(".") and part != "..") or part == "__MACOSX"


class _Folder(Container):
    def members(self) -> Iterator[Member]:
        waiting, count = [""], 0
        while waiting:
            prefix = waiting.pop()
            with os.scandir(self.path / prefix) as entries:
                for entry in entries:
                    if (count := count + 1) > self.limits.max_files:
                        self.limits.check(self.path, count)
                    if is_hidden(entry.name):
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append(f"{prefix}{entry.name}/")
                    else:
                        regular = entry.is_file(follow_symlinks=False)
                        yield Member(prefix + entry.name, () if regular else None)

    def read(self, name: str, position: Sequence[int]) -> bytes:
        with open(f"{self.path}/{name}", "rb", buffering=0) as file:
            return file.read()

    def stamp(self, names: Iterator[str]) -> Iterator[Any]:
        return (file_fingerprint(f"{self.path}/{name}") for name in names)


class _Archive(Container):
    """Each read opens the file anew: a handle shared by forked workers returns wrong bytes."""

    def __init__(self, path: Path, limits: Limits) -> None:
        super().__init__(path, limits)
        self._indexed = file_fingerprint(path)
        self._index: tuple[TextSource, Shared] | None = None

    @abc.abstractmethod
    def _scan(self) -> Iterator[Member]: ...

    def members(self) -> Iterator[Member]:
        """List from an index that is made once, and kept flat."""
        if self._index is None:
            found = list(self._scan())
            irregular = (-1,) * max((len(member.position or ()) for member in found), default=0)
            positions = np.array([member.position or irregular for member in found], np.int64)
            self._index = TextSource.of(member.name for member in found), Shared(positions)
            return iter(found)
        names, positions = self._index[0], self._index[1].array
        listed = zip(each_row(names), map(tuple, positions.tolist()), strict=True)
        return (Member(name, at if at and at[0] >= 0 else None) for name, at in listed)

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with open(self.path, "rb") as file:
            status = os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) != self._indexed[:2]:
                raise DataError(
                    f"{show(str(self.path))} changed after it was listed. List it again."
                )
            yield file

    def stamp(self, names: Iterator[str]) -> Iterator[Any]:
        yield self._indexed, file_fingerprint(self.path)


class _Tar(_Archive):
    def _scan(self) -> Iterator[Member]:
        with self._open() as file, tarfile.open(fileobj=file, mode="r:") as tar:
            total = 0
            for count, info in enumerate(iter(tar.next, None), start=1):
                tar.members.clear()  # type: ignore[attr-defined]  # tarfile would keep them all
                total += info.size
                self.limits.check(self.path, count, total)
                if not info.isdir():
                    regular = info.isfile() and not info.issparse()
                    yield Member(info.name, (info.offset_data, info.size) if regular else None)
            # tarfile takes a damaged or missing header for the end of the archive.
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is cut short or corrupt")

    def read(self, name: str, position: Sequence[int]) -> bytes:
        offset, size = position
        with self._open() as file:
            file.seek(offset)
            return file.read(size)


class _CompressedTar(_Tar):
    """Expanded once into one private temporary file, since gzip cannot seek backwards."""

    def __init__(self, path: Path, limits: Limits, opener: Any) -> None:
        super().__init__(path, limits)
        self._opener = opener
        self._expand()

    def _expand(self) -> None:
        handle, self._plain = tempfile.mkstemp(prefix="declearn-torchdata-", suffix=".tar")
        remove = weakref.finalize(self, _remove_if_owner, self._plain, os.getpid())
        try:
            with open(handle, "wb") as plain, super()._open() as raw, self._opener(raw) as packed:
                while block := packed.read(2**20):
                    plain.write(block)
                    self.limits.check(self.path, size=plain.tell())
        except BaseException:
            remove()
            raise

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        if not os.path.exists(self._plain):  # the process that we were pickled in has ended
            self._expand()
        with open(self._plain, "rb") as file:
            yield file


def _remove_if_owner(path: str, owner: int) -> None:
    if os.getpid() == owner:
        Path(path).unlink(missing_ok=True)


class _Zip(_Archive):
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


_in_use: weakref.WeakValueDictionary[Any, Container] = weakref.WeakValueDictionary()


def open_container(path: Path, limits: Limits) -> Container:
    if path.is_dir():
        return _Folder(path, limits)
    if not path.is_file():
        raise MissingFileError(f"There is no folder or archive at {show(str(path))}.")
    key = (path, file_fingerprint(path), limits)
    if (archive := _in_use.get(key)) is None:
        archive = _in_use[key] = _open_archive(path, limits)
    return archive


def _open_archive(path: Path, limits: Limits) -> Container:
    with open(path, "rb") as file:
        magic = file.read(6)
    if magic.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _Zip(path, limits)
    for prefix, opener in _COMPRESSIONS.items():
        if magic.startswith(prefix):
            return _CompressedTar(path, limits, opener)
    return _Tar(path, limits)


@contextlib.contextmanager
def naming_damage(what: str) -> Iterator[None]:
    """Turn the libraries' many errors into one that names the file."""
    try:
        yield
    except MissingFileError:
        raise
    except (*_DAMAGE, NotImplementedError, struct.error) as error:
        raise DataError(f"{what} cannot be read: {error}.") from None

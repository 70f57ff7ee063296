"""The files of a folder or an archive, in one fixed order."""

import abc
import contextlib
import io
import lzma
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import numpy as np

from ..errors import DataError, MissingFileError, show
from .base import Lineage, Source, each_row
from .sharing import Shared
from .texts import TextSource

_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError)


class Member(NamedTuple):
    name: str
    position: tuple[int, ...] | None  # None for what is not a regular file, such as a link


class Container(abc.ABC):
    """Lists its files once, and reads any by position."""

    path: Path

    @abc.abstractmethod
    def members(self) -> Iterator[Member]: ...

    @abc.abstractmethod
    def read(self, name: str, position: Sequence[int]) -> bytes: ...

    @abc.abstractmethod
    def size(self, name: str, position: Sequence[int]) -> int: ...

    def on_disk(self, name: str) -> Path | None:
        """The file's own path, which it lacks in an archive."""
        return None

    @abc.abstractmethod
    def fingerprint(self, names: Iterable[str]) -> Iterator[object]: ...


class File:
    """A file in a folder or an archive."""

    __slots__ = ("_container", "_name", "_position")

    def __init__(self, container: Container, name: str, position: list[int]) -> None:
        self._container, self._name, self._position = container, name, position

    @property
    def path(self) -> PurePosixPath:
        """The path below the root that was listed."""
        return PurePosixPath(self._name)

    def read_bytes(self) -> bytes:
        try:
            return self._container.read(self._name, self._position)
        except Exception:
            with naming_damage(show(self._name)):
                raise

    def open(self) -> IO[bytes]:
        """Return the content as a seekable binary file."""
        return io.BytesIO(self.read_bytes())

    def _size(self) -> int:
        """The length of the content, which is known without reading it."""
        return self._container.size(self._name, self._position)

    def _on_disk(self) -> Path | None:
        return self._container.on_disk(self._name)

    def _fingerprint(self) -> tuple[object, ...]:
        return self._name, *self._container.fingerprint([self._name])

    def __repr__(self) -> str:
        return f"File({self._name!r})"


class FileSource(Source):
    def __init__(self, container: Container, members: list[Member]) -> None:
        self._container = container
        self.names = TextSource.of(member.name for member in members)
        self._positions = Shared(np.array([member.position for member in members], np.int64))

    def __len__(self) -> int:
        return len(self.names)

    def rows(self, indices: np.ndarray) -> list[Any]:
        places = zip(self.names.rows(indices), self._positions.array[indices].tolist(), strict=True)
        return [File(self._container, name, position) for name, position in places]

    def lineage(self, indices: np.ndarray) -> Lineage:
        root = self._container.path.resolve().as_posix()
        yield "files", np.array([hash(f"{root}/{name}") for name in self.names.rows(indices)])

    def origin(self, index: int) -> str | None:
        return f"file {show(self.names.rows(np.array([index]))[0])}"

    def fingerprint(self) -> Iterator[Any]:
        yield from self.names.fingerprint()
        with naming_damage(show(str(self._container.path))):
            yield from self._container.fingerprint(each_row(self.names))


@contextlib.contextmanager
def naming_damage(what: str) -> Iterator[None]:
    """Turn the libraries' many errors into one that names the file."""
    try:
        yield
    except MissingFileError:
        raise
    except (*_DAMAGE, NotImplementedError, struct.error, UnicodeDecodeError) as error:
        raise DataError(f"{what} cannot be read: {error}.") from None

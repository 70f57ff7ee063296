"""A tar archive, plain or compressed."""

import bz2
import contextlib
import gzip
import lzma
import os
import tarfile
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from ...sources.files import Member
from .base import Archive, Limits

Opener = Callable[[IO[bytes]], Any]
COMPRESSIONS: dict[bytes, Opener] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


class Tar(Archive):
    def _scan(self) -> Iterator[Member]:
        with self._open() as file, tarfile.open(fileobj=file, mode="r:") as tar:
            total = 0
            stored: dict[str, tuple[int, int] | None] = {}
            for count, info in enumerate(iter(tar.next, None), start=1):
                tar.members.clear()  # type: ignore[attr-defined]  # tarfile would keep them all
                total += info.size
                self.limits.check(self.path, count, total)
                if not info.isdir():
                    regular = info.isfile() and not info.issparse()
                    # tar stores a file that has two names once, and the second as a hard link.
                    shared = stored.get(info.linkname) if info.islnk() else None
                    stored[info.name] = (info.offset_data, info.size) if regular else shared
                    yield Member(info.name, stored[info.name])
            # tarfile takes a damaged or missing header for the end of the archive.
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is cut short or corrupt")
            while block := file.read(2**20):
                if block.count(0) != len(block):
                    raise tarfile.ReadError(
                        "it goes on after its end mark, so it is damaged or is several tars in "
                        "one. Extract it with tar --ignore-zeros"
                    )

    def size(self, name: str, position: Sequence[int]) -> int:
        return position[1]

    def read(self, name: str, position: Sequence[int]) -> bytes:
        offset, size = position
        with self._open() as file:
            file.seek(offset)
            return file.read(size)


class CompressedTar(Tar):
    """Expanded once into one private temporary file, since gzip cannot seek backwards."""

    def __init__(self, path: Path, limits: Limits, opener: Opener) -> None:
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

"""What the containers share: limits on their size, and an archive's index."""

import abc
import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from ...errors import DataError, show
from ...sources.base import each_row
from ...sources.files import Container, Member
from ...sources.sharing import Shared, file_fingerprint
from ...sources.texts import TextSource

MAX_FILES = 10_000_000
MAX_EXPANDED_BYTES = 64 * 2**30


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


class Archive(Container):
    """Each read opens the file anew: a handle shared by forked workers returns wrong bytes."""

    def __init__(self, path: Path, limits: Limits) -> None:
        self.path, self.limits = path, limits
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

    def fingerprint(self, names: Iterable[str]) -> Iterator[object]:
        yield self._indexed, file_fingerprint(self.path)

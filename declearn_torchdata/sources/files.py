"""The files of a folder or an archive, in one fixed order."""

import fnmatch
import io
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from ..errors import DataError, OptionError, show, show_some, warn
from .archives import Container, Limits, Member, is_hidden, naming_damage, open_container
from .base import Lineage, Source
from .sharing import Shared
from .texts import TextSource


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

    def _stamp(self) -> Any:
        return self._name, *self._container.stamp(iter([self._name]))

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
            yield from self._container.stamp(iter(self.names.rows(np.arange(len(self)))))


def find_files(root: str | os.PathLike[str], pattern: str, limits: Limits) -> FileSource:
    matches = _matcher(pattern)
    path, name = Path(root).expanduser().absolute(), show(os.fspath(root))
    members: dict[str, Member] = {}
    others: list[str] = []
    left_out = []
    with naming_damage(f"{name}, as a folder, a tar or a zip,"):
        container = open_container(path, limits)
        for member in container.members():
            parts = [part for part in member.name.split("/") if part not in ("", ".")]
            if not parts or any(map(is_hidden, parts)):
                continue
            relative = "/".join(parts)
            key = unicodedata.normalize("NFC", relative)  # macOS spells accents otherwise
            linked_folder = member.position is None and "." not in parts[-1]
            if not (linked_folder or matches(key.split("/"))):
                others = others if len(others) > 3 else [*others, relative]
            elif member.position is None or ".." in parts:
                left_out.append(relative)
            elif key in members:
                raise DataError(f"{name} holds {show(relative)} twice. Keep one of the two.")
            else:
                members[key] = Member(relative, member.position)
    links = f"Links and paths that lead outside are left out: {show_some(sorted(left_out), 3)}."
    if not members:
        held = (
            f"It holds files such as {show_some(others)}." if others else "It has no visible file."
        )
        raise DataError(f"No file in {name} matches {show(pattern)}. {links if left_out else held}")
    if left_out:
        warn(f"In {name}: {links}")
    return FileSource(container, [members[key] for key in sorted(members)])


def _matcher(pattern: str) -> Callable[[list[str]], bool]:
    """Match a path's last parts, as `PurePath.match` does, in any letter case."""
    text = unicodedata.normalize("NFC", pattern) if isinstance(pattern, str) else ""
    wanted = PurePosixPath(text).parts
    if not wanted or wanted[0] == "/":
        raise OptionError("pattern must be one relative pattern such as '*.png' or 'images/*'.")
    tests = [re.compile(fnmatch.translate(part), re.IGNORECASE).match for part in reversed(wanted)]
    return lambda parts: (
        len(parts) >= len(tests)
        and all(test(part) for test, part in zip(tests, reversed(parts), strict=False))
    )

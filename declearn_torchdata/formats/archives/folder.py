"""A folder on disk."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ...sources.files import Container, Member
from ...sources.sharing import file_fingerprint
from .base import Limits


def is_hidden(part: str) -> bool:
    return (part.startswith(".") and part != "..") or part == "__MACOSX"


class Folder(Container):
    def __init__(self, path: Path, limits: Limits) -> None:
        self.path, self.limits = path, limits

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

    def size(self, name: str, position: Sequence[int]) -> int:
        return os.path.getsize(f"{self.path}/{name}")

    def on_disk(self, name: str) -> Path:
        return self.path / name

    def fingerprint(self, names: Iterable[str]) -> Iterator[object]:
        return (file_fingerprint(f"{self.path}/{name}") for name in names)

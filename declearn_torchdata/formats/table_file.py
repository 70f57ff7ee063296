"""A table's file, wherever it is: on disk, or an item of `list_files`."""

import dataclasses
import functools
import os
from collections.abc import Hashable
from pathlib import Path, PurePath

import pyarrow as pa

from ..errors import show
from ..sources.files import File
from ..sources.sharing import file_fingerprint


@dataclasses.dataclass(frozen=True)
class TableFile:
    place: Path | File

    @property
    def path(self) -> PurePath:
        return self.place if isinstance(self.place, Path) else self.place.path

    @property
    def title(self) -> str:
        return show(str(self.path))

    @functools.cached_property
    def _content(self) -> bytes:
        return self.place.read_bytes()

    @property
    def size(self) -> int:
        return self.place.stat().st_size if isinstance(self.place, Path) else len(self._content)

    @property
    def identity(self) -> Hashable:
        """Equal for two reads of one unchanged file."""
        if isinstance(self.place, Path):
            return os.path.realpath(self.place), file_fingerprint(self.place)
        return repr(self.place._fingerprint())

    def open(self) -> pa.NativeFile:
        on_disk = isinstance(self.place, Path)
        return pa.OSFile(str(self.place)) if on_disk else pa.BufferReader(self._content)

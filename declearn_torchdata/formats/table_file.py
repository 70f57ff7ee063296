"""A table's file, as Arrow reads it."""

import functools
import os
from collections.abc import Hashable
from pathlib import Path

import pyarrow as pa

from ..sources.sharing import file_fingerprint
from .stored_file import StoredFile


class TableFile(StoredFile):
    @functools.cached_property
    def _content(self) -> bytes:
        return self.place.read_bytes()

    @property
    def identity(self) -> Hashable:
        """Equal for two reads of one unchanged file."""
        if isinstance(self.place, Path):
            return os.path.realpath(self.place), file_fingerprint(self.place)
        return repr(self.place._fingerprint())

    def open(self) -> pa.NativeFile:
        path = self.on_disk
        return pa.OSFile(os.fsencode(path)) if path else pa.BufferReader(self._content)

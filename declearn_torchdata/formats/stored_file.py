"""A file to decode, wherever it is: on disk, or an item of `list_files`."""

import dataclasses
import io
from pathlib import Path, PurePath
from typing import BinaryIO

from ..errors import show
from ..sources.files import File


@dataclasses.dataclass(frozen=True)
class StoredFile:
    place: Path | File

    @property
    def path(self) -> PurePath:
        return self.place if isinstance(self.place, Path) else self.place.path

    @property
    def title(self) -> str:
        return show(str(self.path))

    @property
    def on_disk(self) -> Path | None:
        """None in an archive, whose files are read whole as they are opened."""
        return self.place if isinstance(self.place, Path) else self.place._on_disk()

    @property
    def size(self) -> int:
        return self.place.stat().st_size if isinstance(self.place, Path) else self.place._size()

    def stream(self) -> BinaryIO:
        return path.open("rb") if (path := self.on_disk) else io.BytesIO(self.place.read_bytes())

"""Find a source's named fields, and read one of them alone."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ..columns.names import NameIndex
from ..columns.tree import dicts_in, pick
from ..columns.types import Columns, ObjectColumn, Path
from .base import FIRST_ROW, Source, locate
from .combine import View, Zip
from .info import FieldInfo
from .table_columns import AS_WRITTEN, LazyColumn


class _Picked(Source):
    def __init__(self, source: Source, path: Path) -> None:
        self.children, self._path = (source.select([path]),), path

    def __len__(self) -> int:
        return len(self.children[0])

    def take(self, indices: np.ndarray) -> Columns:
        return pick(self.children[0].take(indices), self._path, locate(self, indices))

    def rows(self, indices: np.ndarray) -> list[Any]:
        return pick(ObjectColumn(self.children[0].rows(indices)), self._path, locate(self, indices))


def column_of(source: Source, path: Path) -> Source:
    """Return a source of one field of each sample, which reads as little else as it can."""
    while path and isinstance(source, Zip) and (part := source.part(path[0])) is not None:
        source, path = part, path[1:]
    if path and isinstance(source, View):
        return View(column_of(source.children[0], path), source.indices)
    return _Picked(source, path) if path else source


def column_as_written(source: Source, path: Path) -> Source:
    """Return that field as its file spells it, where the table has kept the text."""
    return column_of(source.select([(*path, AS_WRITTEN)]), path)


def as_arrow(column: Source) -> pa.Array | pa.ChunkedArray | None:
    """Return a table's column as its file spells it, where that needs no Python for each cell."""
    if type(column) is View:
        cells = as_arrow(column.children[0])
        return None if cells is None else cells.take(column.indices)
    return column.as_arrow() if isinstance(column, LazyColumn) else None


def dicts_of(source: Source, first: Columns = None) -> Iterator[tuple[Path, list[Hashable]]]:
    """Yield where each dict of a sample is, and its keys, from the left.

    For a part whose structure is not declared, they are those of the `first` row.
    """
    waiting: list[tuple[Path, FieldInfo]] = [((), source.info.sample)]
    while waiting:
        path, info = waiting.pop()
        if info.container is dict:
            yield path, list(info.parts)
        elif info.container is tuple:
            waiting += [((*path, key), part) for key, part in reversed(list(info.parts.items()))]
        elif info.container is None and info.dtype is None and len(source):
            where = locate(source, FIRST_ROW)
            row = (
                column_of(source, path).take(FIRST_ROW)
                if first is None
                else pick(first, path, where)
            )
            yield from dicts_in(row[0] if isinstance(row, ObjectColumn) else row, path)


def find_field(source: Source, name: Any) -> Path | None:
    """Return the path of the leftmost field that `name` means, if there is one."""
    for path, keys in dicts_of(source):
        if (index := NameIndex(keys)).matches(name):
            return *path, keys[index.find(name)]
    return None

"""Named columns of one length."""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import pyarrow as pa

from ..columns.names import NameIndex, loose
from ..errors import DataError, option, show
from .arrays import ArraySource, TensorSource
from .base import Lineage
from .combine import Zip
from .info import PLAIN_MARKS, FieldInfo, Marks, SourceInfo
from .sparse import SparseSource
from .table_columns import LazyColumn


class Table(Zip):
    """Rows are dicts. `notes` has the label names of columns, and says which were an index.

    For a text file, `lines` holds each row's line number, and `written` the original text of
    numeric columns in which words such as "none" were read as missing.
    """

    def __init__(
        self,
        names: Sequence[Hashable],
        columns: Sequence[Any],
        *,
        file: str | None = None,
        lines: np.ndarray | None = None,
        written: Mapping[int, pa.Array] | None = None,
        notes: Mapping[Hashable, FieldInfo] | None = None,
        marks: Marks = PLAIN_MARKS,
    ) -> None:
        for name, column in zip(names, columns, strict=True):
            if isinstance(column, str | Mapping) or not isinstance(column, Sized):
                raise DataError(
                    f"Column {show(name)} must be a list or an array, with one value per row."
                )
            if len(column) != len(columns[0]):
                raise DataError(
                    f"Column {show(name)} has {len(column)} rows, but {show(names[0])} has "
                    f"{len(columns[0])}. Give every column the same length."
                )
        keys, texts = _distinct(names), map((written or {}).get, range(len(names)))
        super().__init__(list(map(LazyColumn, keys, columns, texts)), dict, keys)
        self._index = NameIndex(names, "column")  # a repeated name is ambiguous
        self.stored_as: Hashable = object()  # equal for two tables that were read from one file
        self._file, self._lines, self._notes, self._marks = file, lines, notes or {}, marks

    def __len__(self) -> int:
        return len(self.children[0]) if self.children else 0

    @functools.cached_property
    def info(self) -> SourceInfo:
        parts = {}
        for key, column in zip(self.keys, self.children, strict=True):
            note = self._notes.get(key, FieldInfo())
            parts[key] = dataclasses.replace(
                column.info.sample,
                tabular=True,
                label_names=note.label_names,
                is_index=note.is_index,
                marks=self._marks,
            )
        mapped = any(column.info.mapped for column in self.children)
        return SourceInfo(FieldInfo.holding(dict, parts), columnar=True, mapped=mapped)

    def header_hint(self, name: Any) -> str:
        """Look for a column's name among the first rows of a text file."""
        if self._lines is None:
            return ""
        for index, row in enumerate(self.rows(np.arange(min(len(self), 10)))):
            if loose(name) in map(loose, row.values()):
                line = int(self._lines[index])
                fix = f"if the lines above it are a title, pass {option('skip_rows', line - 1)}"
                if line == 1:
                    fix = f"if that is the header, pass {option('header', True)}"
                return f"That name is on line {line}: {fix}."
        return ""

    def lineage(self, indices: np.ndarray) -> Lineage:
        yield self.stored_as, indices
        # Slices of a frame share the memory of its numbers, and not of its text.
        for column in self.children if self._file is None else ():
            if isinstance(numbers := column.select([]), ArraySource | TensorSource | SparseSource):
                yield from numbers.lineage(indices)
                return

    def origin(self, index: int) -> str | None:
        if self._file is None:
            return None
        place = f"row {index + 1}" if self._lines is None else f"line {self._lines[index]}"
        return f"{place} of {show(self._file)}"

    def fingerprint(self) -> Iterator[Any]:
        return iter(())


def _distinct(names: Sequence[Hashable]) -> list[Hashable]:
    """Number repeated names, so that a dict row loses no column."""
    taken, seen, keys = set(names), collections.Counter[Hashable](), []
    for name in names:
        seen[name] += 1
        key = name
        while seen[name] > 1 and key in taken:
            key = f"{key} ({seen[name]})"
        keys.append(key)
    return keys

"""One of a site's tables, by the study's names for its columns."""

import ast
import dataclasses
import functools
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa

from ..columns.names import loose
from ..errors import DataError, on_command_line, option, show
from ..schema.catalogue import Catalogue
from ..sources.base import Source, name_row
from ..sources.fields import column_of, find_field
from .column import Column, cells_of
from .evaluation import Evaluator
from .local import Local

_ROWS_AT_ONCE = 2**20


class RawTable:
    """A linked table has a `name`. A site's entry for NAME.COLUMN comes before that for COLUMN."""

    def __init__(self, source: Source, entries: Mapping[str, Local], name: str = "") -> None:
        self.source, self._entries, self._name = source, entries, name
        self._catalogue = Catalogue(source)
        self._cells: dict[object, pa.Array] = {}

    def __len__(self) -> int:
        return len(self.source)

    def local(self, name: str) -> Local:
        if own := self._entries.get(loose(f"{self._name}.{name}")):
            return own
        shared = self._entries.get(loose(name), Local())
        is_elsewhere = self._name and not self._catalogue.matching(shared.column)
        return dataclasses.replace(shared, column=None) if is_elsewhere else shared

    def key(self, name: str, local: Local | None = None) -> str:
        column = (local or self.local(name)).column
        try:
            return self._catalogue.find(name if column is None else column)  # type: ignore[return-value]
        except DataError as error:
            full = f"{self._name}.{name}".removeprefix(".")
            pair = {full: "COLUMN" if on_command_line.get() else ...}
            fix = f"If the data has another name for it, pass {option('columns', pair)}."
            raise DataError(f"The schema has {show(full)}. {error} {fix}") from None

    def column(self, name: str, local: Local | None = None) -> Column:
        local = local or self.local(name)
        path = find_field(self.source, key := self.key(name, local))
        assert path
        title = f"column {show(key)}" + f" of the table {show(self._name)}" * bool(self._name)
        marks, source = self.source.info.sample.at(path).marks, self.source
        if key not in self._cells:
            self._cells[key] = cells_of(column_of(source, path), marks[0] or ".", title)

        def place(row: int) -> str:
            return f"In {name_row(source, row)}, {title}"

        return Column(self._cells[key], name, place, marks, local)


def passing(
    test: ast.expr, rows: np.ndarray, column_in: Callable[..., Column]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows for which a test is true, and those that a missing value leaves unknown.

    Of `A and B`, B reads only the rows that pass A, since the others may hold anything.
    """
    parts = test.values if isinstance(test, ast.BoolOp) and type(test.op) is ast.And else [test]
    kept, unknown = [], []
    for chunk in np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1):
        for part in parts:
            found = Evaluator(functools.partial(column_in, rows=chunk), len(chunk)).number(part)
            unknown.append(chunk[np.isnan(found)])
            chunk = chunk[np.abs(found) > 0]
        kept.append(chunk)
    return np.concatenate(kept), np.concatenate(unknown)

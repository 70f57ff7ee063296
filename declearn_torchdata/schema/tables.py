"""Convert the used columns of a table once, into tensors to gather from."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..columns.stacking import Stacker
from ..columns.tree import leaves
from ..columns.types import Columns, ErrorLocation, ObjectColumn, bare, is_scalar
from ..columns.vocabulary import Classes, Vocabulary
from ..errors import DataError, option, show, warn
from ..sources.arrays import store_column
from ..sources.base import Source, name_row
from ..sources.combine import Zip
from ..sources.rows import RowSource
from ..sources.table import Table
from .fields import Field, Rules, fields_of
from .gaps import fill_gaps, find_gaps
from .selection import Selection

_stack = Stacker("array", "promote")


class EncodedTable:
    """Some `rows` of a table as `(x, y, w)` samples. `kept` says which of them had no gap."""

    def __init__(self, table: Table, rows: np.ndarray, selection: Selection) -> None:
        self._table, self._rows = table, rows
        self._fills: dict[Hashable, float] = {}
        self._filled: dict[Hashable, int] = {}
        self._had_gaps: Collection[Hashable] = ()
        self.kept = np.arange(len(rows))
        rules = Rules(tabular=True, gap_advice=True)
        self.fields = selection.fields(table.keys, table, table.find, self._example, rules)
        self.classes = selection.declared_classes()
        self._coded = {field.key for field in fields_of(self.fields.x) if field.categories}
        if self.classes is not None:
            self._coded |= {field.key for field in fields_of(self.fields.y)}
        if selection.infers_classes:
            self.classes = Classes.infer(self._column(self.fields.label_key))
        if selection.missing == "drop":
            self._drop_gaps()
        elif selection.missing != "error":
            self._choose_fills(selection.missing)
        dtype = selection.dtype or torch.float32
        self.source = _store(self.fields.encode(self._column, self._place, self.classes, dtype))
        if self._filled:
            total = sum(self._filled.values())
            warn(f"Filled {total} missing value(s): {_per_column(self._filled)}.")

    @property
    def _place(self) -> ErrorLocation:
        return ErrorLocation(lambda row: name_row(self._table, int(self._rows[row])))

    def _example(self, key: Hashable) -> Columns:
        return self._table.column(key).take(self._rows[:16])

    def _column(self, key: Hashable) -> Columns:
        values = self._table.column(key, as_written=key in self._coded).take(self._rows)
        if key in self._fills and isinstance(values, ObjectColumn):
            values = self._fill(key, values)
        column = _stack(values, ErrorLocation(self._place.name_row, f"column {show(key)}"), 1)
        if column is None:
            return values
        if self.classes is not None and key in (field.key for field in fields_of(self.fields.y)):
            column = self._as_labels(key, column, self.classes)
        return self._fill(key, column) if key in self._fills else column

    def _as_labels(self, key: Hashable, column: Any, classes: Classes) -> Any:
        """Undo what the table's library did to labels."""
        numbers = bare(column)
        if not isinstance(numbers, torch.Tensor) or numbers.ndim > 1:
            return column
        names = self._table.label_names.get(key)
        if names and classes.are_names and all(map(classes.candidates, names)):
            return ObjectColumn(names[code] if code >= 0 else None for code in numbers.tolist())
        classes.check_numbering(names or (), key)
        # pandas turns integers into floats when one is missing.
        whole = all(isinstance(label, int) for label in classes.labels)
        if key in self._had_gaps and whole and torch.equal(numbers, numbers.round()):
            return numbers.long()
        return column

    def _fill(self, key: Hashable, column: Any) -> Any:
        gaps = find_gaps(column)
        if gaps is not None and isinstance(column, ObjectColumn) and not is_scalar(column):
            # One number cannot stand in for a whole sequence.
            gaps &= np.array([isinstance(row, list) for row in column])
        if gaps is None or not gaps.any():
            return column
        column, count = fill_gaps(column, gaps, self._fills[key])
        self._filled[key] = self._filled.get(key, 0) + count
        return column

    def _used(self) -> Iterator[tuple[Field, Vocabulary | None]]:
        yield from ((field, field.categories) for field in fields_of(self.fields.x))
        yield from ((field, self.classes) for field in fields_of(self.fields.y))
        yield from ((field, None) for field in fields_of(self.fields.w))

    def _drop_gaps(self) -> None:
        dropped = np.zeros(len(self._rows), bool)
        counts = {}
        for field, vocabulary in self._used():
            if (gaps := find_gaps(self._column(field.key), vocabulary)) is not None:
                dropped |= gaps
                counts[field.key] = int(gaps.sum())
        if dropped.all():
            raise DataError(
                f"Every row has a missing value: {_per_column(counts)}. Leave such columns out "
                f"with {option('x', [...])}."
            )
        if counts:
            warn(
                f"Dropped {int(dropped.sum())} of {len(dropped)} rows for missing values: "
                f"{_per_column(counts)}."
            )
        self._had_gaps = counts
        self.kept = np.flatnonzero(~dropped)
        self._rows = self._rows[self.kept]

    def _choose_fills(self, missing: Any) -> None:
        if isinstance(missing, Mapping):
            self._fills = {self._table.find(name): value for name, value in missing.items()}
        else:  # a made-up label or weight must be asked for by name
            numeric = [field for field in fields_of(self.fields.x) if not field.categories]
            self._fills = {field.key: missing for field in numeric}


def _per_column(counts: Mapping[Hashable, int]) -> str:
    listed = [f"{count} in {show(key)}" for key, count in counts.items()]
    return ", ".join(listed[:8]) + (", and more" if len(listed) > 8 else "")


def _store(columns: Columns) -> Source:
    if isinstance(columns, tuple | list):
        rows = len(next(leaves(columns)))
        parts = [RowSource([None] * rows) if part is None else _store(part) for part in columns]
        return Zip(parts, type(columns))
    return store_column(columns)

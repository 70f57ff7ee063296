"""Windows over a table: cut only the used columns, and find their gaps before any batch."""

import dataclasses
from collections.abc import Hashable

import numpy as np

from ..batching.collator import field_getters
from ..columns.stacking import Stacker
from ..columns.types import Columns, ErrorLocation
from ..columns.vocabulary import Vocabulary
from ..errors import show
from ..pipes.rolling import Windows
from ..sources.base import FIRST_ROW, Source, locate
from ..sources.combine import unwrap_view
from ..sources.table import Table
from .fields import Field, Fields, Rules, fields_of
from .gaps import find_gaps, refuse_gaps
from .selection import Selection


@dataclasses.dataclass
class WindowedTable:
    source: Source
    windows: Windows
    picked: np.ndarray | None
    table: Table

    @classmethod
    def of(cls, source: Source) -> "WindowedTable | None":
        windows, picked = unwrap_view(source)
        if not isinstance(windows, Windows):
            return None
        table, _ = unwrap_view(windows.children[0])
        return cls(source, windows, picked, table) if isinstance(table, Table) else None

    def resolve(self, selection: Selection, rules: Rules) -> tuple[Fields, Source]:
        """Return the fields, and a source of those alone."""
        table = self.table
        fields = selection.fields(table.keys, table, table.find, self._example, rules)
        features, targets = fields_of(fields.x), [*fields_of(fields.y), *fields_of(fields.w)]
        picked = np.arange(len(self.windows)) if self.picked is None else self.picked
        rows = self.windows.rows_in_windows(picked)
        for field in features:
            self._refuse_gaps(field, rows, field.categories)
        if not selection.infers_classes:  # which words are classes is not known yet
            rows = self.windows.rows_in_targets(picked)
            for field in targets:
                self._refuse_gaps(field, rows, selection.declared_classes())
        used = dict.fromkeys(field.key for field in features + targets)
        return fields, self.source.keep(list(used))

    def _example(self, key: Hashable) -> Columns:
        source = self.source.keep([key])
        where = locate(source, FIRST_ROW)
        return field_getters(source.take(FIRST_ROW), where, Stacker("array"), windows=True)[0](key)

    def _refuse_gaps(self, field: Field, rows: np.ndarray, vocabulary: Vocabulary | None) -> None:
        series = self.windows.children[0]
        column = series.keep([field.key]).take(rows)[field.key]
        if (gaps := find_gaps(column, vocabulary)) is not None:
            where = ErrorLocation(locate(series, rows).name_row, f"column {show(field.name)}")
            refuse_gaps(column, gaps, where, offer_option=False)

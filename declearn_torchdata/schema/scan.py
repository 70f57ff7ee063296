"""Read named fields over a whole source: to check them, to drop rows, or to encode them once."""

import collections
import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..columns.tree import pick
from ..columns.types import Columns, Path
from ..errors import DataError, option, warn
from ..pipes.rolling import Windows
from ..sampling.global_rng import seeded_globals
from ..sources.base import Source, index_chunks, locate
from ..sources.combine import unwrap_view
from ..sources.table_columns import AS_WRITTEN
from .encode import from_columns
from .fields import Fetched, Field
from .findings import Findings, per_field

_SCALAR_ROWS, _OTHER_ROWS = 2**16, 128


class NothingLeft(DataError):
    """Every row would be dropped."""


def fetch(source: Source, fields: Sequence[Field], rows: np.ndarray, findings: Findings) -> Fetched:
    """Fetch stored columns one at a time, so that a wide table is never held twice."""
    where, selectors = locate(source, rows), [path for field in fields for path in field.selectors]
    if not source.info.columnar:
        with seeded_globals(int(rows[0])):
            return from_columns(source.select(selectors).take(rows), where, findings)
    wanted = set(selectors)

    def get(path: Path) -> Columns:
        written = (*path, AS_WRITTEN)
        return pick(source.select([written if written in wanted else path]).take(rows), path, where)

    return Fetched(get, where, findings)


class _Series(NamedTuple):
    """The rows that hold some fields. Sample `i` has `size` of them, from `starts[i]` on."""

    source: Source
    fields: list[Field]
    rows: np.ndarray
    starts: np.ndarray
    size: int

    def chunks(
        self, findings: Findings, most: int = _SCALAR_ROWS
    ) -> Iterator[tuple[np.ndarray, Fetched]]:
        light = self.source.info.columnar and not any(field.is_array for field in self.fields)
        for chunk in index_chunks(
            len(self.rows), min(most, _SCALAR_ROWS if light else _OTHER_ROWS)
        ):
            yield self.rows[chunk], fetch(self.source, self.fields, self.rows[chunk], findings)


def _series(source: Source, fields: Sequence[Field]) -> Iterator[_Series]:
    """Under windows, go by the rows of the series: each is read once, and has a line of its own."""
    base, picked = unwrap_view(source)
    if not isinstance(base, Windows):
        yield _Series(source, list(fields), every := np.arange(len(source)), every, 1)
        return
    series, skip = base.children[0], len(base.spans) - 1
    for part, (offset, size) in enumerate(base.spans):
        if own := [field for field in fields if not skip or field.path[0] == part]:
            own = [_within(field, skip) for field in own]
            rows, starts = base.covered(picked, offset, size), base.first_rows(picked) + offset
            yield _Series(series, own, rows, starts, size)


def _within(field: Field, levels: int) -> Field:
    """Return a field, and those that it is made of, as they are found `levels` down their paths."""
    parts: Any = {k: _within(v, levels) for k, v in vars(field).items() if isinstance(v, Field)}
    return dataclasses.replace(field, path=field.path[levels:], **parts)


def each_chunk(
    source: Source, fields: Sequence[Field], findings: Findings
) -> Iterator[tuple[Field, Fetched]]:
    for series in _series(source, fields):
        for _, fetched in series.chunks(findings):
            yield from ((field, fetched) for field in series.fields)


def complete_rows(source: Source, fields: Sequence[Field]) -> tuple[np.ndarray, set[Hashable]]:
    """Return the samples that miss none of these fields, and the names of fields that some miss."""
    dropped, counts = np.zeros(len(source), bool), collections.Counter[Hashable]()
    for series in _series(source, fields):
        missing = np.zeros(len(series.source) + 1, bool)  # shifted by one, for the running count
        # Batch code could spread one row's NaN, and so have the rows beside it dropped.
        for rows, fetched in series.chunks(Findings(), 1 if source.info.batched else _SCALAR_ROWS):
            for field in series.fields:
                with contextlib.suppress(DataError):  # which encoding reports, among the others
                    found = field.missing_rows(fetched)
                    missing[rows[found] + 1] = True
                    counts[field.name] += len(found)
        before = missing.cumsum()
        dropped |= before[series.starts + series.size] > before[series.starts]
    if dropped.all():
        raise NothingLeft(
            f"Every row has a missing value: {per_field(+counts)}. Leave such columns out with "
            f"{option('x', [...])}."
        )
    if count := int(dropped.sum()):
        warn(f"Dropped {count} of {len(dropped)} rows for missing values: {per_field(+counts)}.")
    return np.flatnonzero(~dropped), set(+counts)

"""A field that is made of a person's rows in another table."""

import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..columns.dates import SECONDS_A_DAY
from ..columns.names import loose
from ..errors import show, warn
from ..pipes.persons import identities, warn_if_rounded
from ..schema.expression import parse
from ..schema.rules import Rule
from .column import Column
from .local import Local
from .raw_table import RawTable, passing

_DAYS = 2**30  # more than any date has on either side of 1970
_DATE_FIX = 'For the earliest or latest date, name it in order too, with take = "first" or "last"'
_REDUCTIONS = {"min": np.minimum, "max": np.maximum, "mean": np.add}


class Persons:
    """`codes` has the position in `ids` of each row of the main table."""

    def __init__(self, codes: np.ndarray, ids: Sequence[Hashable]) -> None:
        self.codes, self.ids = codes, ids

    def of(self, other: Column) -> np.ndarray:
        """Return the position of each id of another table, or -1."""
        theirs = identities(other.cells)
        found = pc.index_in(theirs, pa.array(self.ids, theirs.type)).fill_null(-1).to_numpy()
        strangers = theirs.take(np.flatnonzero(found < 0)[:10_000])
        warn_if_rounded(strangers.unique().to_pylist(), other.name)
        return found.astype(np.int64)


class Linked:
    """The rows that pass `where` and have a value, sorted by person and then by `order`."""

    def __init__(
        self, name: str, rule: Rule, local: Local, table: RawTable, person: str, persons: Persons
    ) -> None:
        self._rule, self._table, self._own = rule, table, local
        rows = np.arange(len(table))
        if rule.where:
            rows = passing(parse(rule.where), rows, self._column)[0]
        codes = persons.of(table.column(person).take(rows))
        rows, codes = rows[codes >= 0], codes[codes >= 0]
        if not len(rows):
            warn(
                f"No row of the table {show(rule.table)} counts for {show(name)}. Check that it "
                "has the same ids as the main table, and the spellings that where asks for."
            )
        if rule.column:
            has_value = ~self._column(rule.column, rows).missing()
            rows, codes = rows[has_value], codes[has_value]
        self._keys = codes * 2 * _DAYS
        if rule.order:
            column = self._column(rule.order, rows)
            order = column.dates(on_clock=True) if rule.within else column.order()
            if rule.within:
                rows, codes, order = (part[~np.isnan(order)] for part in (rows, codes, order))
                self._keys = codes * 2 * _DAYS + _day(order)
            ranked = ranking(codes, order, rule.take == "last")
        else:
            ranked = codes.argsort(kind="stable")
        self._rows, self._keys = rows[ranked], self._keys[ranked]

    def values(self, persons: np.ndarray, dates: np.ndarray | None) -> Column:
        """Return a value for each main row, from its person and the date that `of` names."""
        rule, first = self._rule, persons * 2 * _DAYS
        low, high = first, first + 2 * _DAYS - 1
        if rule.within and dates is not None:
            low, high = (first + _day(dates) + int(days) for days in rule.within)
        starts, ends = self._keys.searchsorted(low), self._keys.searchsorted(high, "right")
        counts = np.where(np.isnan(0 if dates is None else dates), np.nan, ends - starts)
        if rule.take in ("count", "any"):
            return Column.of_numbers(counts if rule.take == "count" else np.sign(counts))
        assert rule.column
        if rule.take in ("first", "last"):
            picked = np.where(counts > 0, starts if rule.take == "first" else ends - 1, -1)
            return self._column(rule.column, np.append(self._rows, -1)[picked])
        # In this order, the gaps between the spans, which are reduced too, add up to one pass.
        order, totals = starts.argsort(), np.empty(len(starts))
        numbers = np.append(self._column(rule.column, self._rows).numbers(_DATE_FIX), 0)
        spans = np.column_stack([starts, ends])[order].ravel()
        with np.errstate(all="ignore"):
            totals[order] = _REDUCTIONS[str(rule.take)].reduceat(numbers, spans)[::2]
            return Column.of_numbers(totals / (counts if rule.take == "mean" else np.sign(counts)))

    def _column(self, name: str, rows: np.ndarray) -> Column:
        rule, local = self._rule, self._table.local(name)
        if loose(name) == loose(rule.column):  # what the site says of the field comes first
            own = {key: v for key, v in vars(self._own).items() if v != getattr(Local(), key)}
            column = self._table.column(name, dataclasses.replace(local, **own)).under(rule)
            column = column.listing(rule)
        else:
            column = self._table.column(name).dated(rule.date_format)
        return column.take(rows)


def ranking(persons: np.ndarray, order: np.ndarray, is_last_wanted: bool) -> np.ndarray:
    """Sort by person and then by order. Ties keep the file's order, and gaps are least wanted."""
    return np.lexsort((np.nan_to_num(order, nan=-np.inf if is_last_wanted else np.inf), persons))


def _day(seconds: np.ndarray) -> np.ndarray:
    days = np.nan_to_num(seconds) // SECONDS_A_DAY
    return days.clip(-_DAYS / 2, _DAYS / 2).astype(np.int64) + _DAYS

"""A column as a site wrote it, read as numbers, dates or text. Each cell is read on its own."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..columns.dates import seconds_of, unread_date
from ..columns.names import loose
from ..columns.text import BOOLEANS, BOUND, MISSING_WORDS, as_number, is_missing, spellings_of
from ..columns.types import ObjectColumn, is_scalar, plain
from ..errors import DataError, show
from ..formats.csv.numbers import NumberFormat
from ..formats.typed_cells import spell
from ..schema.rules import Rule
from ..sources.arrow_times import python_values
from ..sources.base import Source, each_row
from ..sources.fields import as_arrow
from ..sources.info import PLAIN_MARKS, Marks
from .local import Local

_ISO_DATE = r"^[12]\d{3}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?$"
_MIDNIGHT = re.compile(r"(?<=^\d{4}-\d\d-\d\d)[ t]00:00(:00(\.0+)?)?$")
_DATE_FIX = "Use a date through days(START, END), or compare it with one like '2020-12-31'"
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


@dataclasses.dataclass(frozen=True)
class Column:
    """`cells` are numbers, timestamps or text. `place` names the cell at a position.

    `merged` gives the category that a spelling stands for.
    """

    cells: pa.Array | pa.ChunkedArray
    name: str = ""
    place: Callable[[int], str] = str
    marks: Marks = PLAIN_MARKS
    local: Local = Local()
    missing_codes: Sequence[Any] = ()
    censored: bool = False
    merged: Mapping[Hashable, Hashable] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_numbers(cls, values: np.ndarray, **about: Any) -> "Column":
        return cls(pa.array(values, pa.float64(), mask=~np.isfinite(values)), **about)

    def under(self, rule: Rule) -> "Column":
        codes, censored = [*self.missing_codes, *rule.missing_codes], self.censored or rule.censored
        return dataclasses.replace(self, missing_codes=codes, censored=censored).dated(
            rule.date_format
        )

    def listing(self, rule: Rule) -> "Column":
        levels = list(rule.categories or rule.classes or ())
        merged = {key_of(value): key_of(levels[code]) for value, code in rule.spellings() if levels}
        return dataclasses.replace(self, merged=merged)

    def key(self, value: Any) -> Hashable:
        """Return the `key_of` a cell, under the file's own marks."""
        decimal, thousands = self.marks[0] or ".", self.marks[1]
        if thousands and isinstance(value, str):
            grouped = rf"[+-]?\d{{1,3}}({re.escape(thousands)}\d{{3}})+({re.escape(decimal)}\d*)?"
            value = value.replace(thousands, "") if re.fullmatch(grouped, value.strip()) else value
        return key_of(value, decimal)

    def dated(self, date_format: str | None) -> "Column":
        """The site's own format comes first."""
        local = dataclasses.replace(self.local, date_format=self.local.date_format or date_format)
        return dataclasses.replace(self, local=local)

    def take(self, rows: np.ndarray) -> "Column":
        """A position of -1 gives a missing cell."""
        cells, place = self.cells.take(pa.array(rows, mask=rows < 0)), self.place
        return dataclasses.replace(self, cells=cells, place=lambda at: place(int(rows[at])))

    @functools.cached_property
    def _distinct(self) -> tuple[pa.Array, np.ndarray]:
        """Return each text once, as the study spells it or null, and each cell's slot."""
        encoded = pc.dictionary_encode(self.cells, null_encoding="encode")
        encoded = encoded.combine_chunks() if isinstance(encoded, pa.ChunkedArray) else encoded
        texts, slots, decimal = encoded.dictionary, encoded.indices.to_numpy(), self.marks[0] or "."
        if pa.types.is_integer(texts.type):
            texts = texts.cast(pa.string())
        elif not _is_text(texts.type):
            texts = pa.array(
                [_spelt(value, decimal) for value in python_values(texts)], pa.string()
            )
        if self.local.values:
            ours = {self.key(own): spell(one, decimal) for own, one in self.local.values.items()}
            texts = pa.array([ours.get(self.key(t or ""), t) for t in texts.to_pylist()], "string")
        if self.missing_codes:
            words = pa.array(map(loose, self.missing_codes), texts.type)
            is_code = pc.is_in(_loose(texts), words).to_numpy(zero_copy_only=False)
            is_code |= np.isin(self._parsed(texts)[0], self._number_codes)
            if self._date_codes:
                is_code |= np.isin(self._seconds(texts, on_clock=True), self._date_codes)
            texts = pc.if_else(is_code, None, texts)
        return texts, slots

    @property
    def _number_codes(self) -> list[float]:
        numbers = (BOOLEANS.get(loose(code), as_number(code)) for code in self.missing_codes)
        return [one for number in numbers if number is not None for one in spellings_of(number)]

    @property
    def _date_codes(self) -> list[float]:
        spelt = self.local.date_format
        dates = (seconds_of(code, spelt, on_clock=True) for code in self.missing_codes)
        return [seconds for seconds in dates if not np.isnan(seconds)]

    def texts(self) -> pa.Array:
        texts, slots = self._distinct
        return texts.take(slots)

    def map(self, function: Callable[[str | None], Any], dtype: type) -> np.ndarray:
        texts, slots = self._distinct
        return np.array(list(map(function, texts.to_pylist())), dtype)[slots]

    def missing(self) -> np.ndarray:
        """A listed category, such as "none", is an answer."""
        if _is_number(self.cells.type) and not (self.local.values or self._date_codes):
            return np.isnan(self.numbers_and_words()[0])
        if not (_is_text(self.cells.type) or self.local.values or self.missing_codes):
            return pc.is_null(self.cells).to_numpy(zero_copy_only=False)
        texts, slots = self._distinct
        return _are_missing(texts, MISSING_WORDS.difference(self.merged))[slots]

    def numbers(self, date_fix: str = _DATE_FIX) -> np.ndarray:
        """Return them in the study's unit, with NaN for a missing one."""
        values, is_word = self.numbers_and_words()
        fix = "Correct it, or list it in missing_codes or in this site's values"
        if is_word.any():
            cell = str(self.cells[int(is_word.argmax())].as_py())
            if re.match(BOUND, cell):
                fix = "To count it as its bound, give its field censored = true in the schema"
            elif seconds_of(cell, self.local.date_format) > -np.inf:
                fix = date_fix
        self._refuse(is_word, "which is no number", fix)
        return values

    def numbers_and_words(self) -> tuple[np.ndarray, np.ndarray]:
        if _is_number(self.cells.type) and not self.local.values:
            values = pc.cast(self.cells, pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            values = np.where(np.isin(values, self._number_codes), np.nan, values)
            is_word = np.zeros(len(values), bool)
        else:
            texts, slots = self._distinct
            texts = pc.replace_substring_regex(texts, BOUND, "") if self.censored else texts
            values, is_word = (part[slots] for part in self._parsed(texts))
        with np.errstate(all="ignore"):
            values = values * self.local.factor + self.local.offset
        return np.where(np.isfinite(values), values, np.nan), is_word

    def _parsed(self, texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        for word, number in BOOLEANS.items():
            texts = pc.if_else(pc.equal(_loose(texts), word), str(number), texts)
        marks = NumberFormat(self.marks[0] or ".", self.marks[1])
        return marks.parse_each(
            pa.chunked_array([texts.fill_null("")]), forced=False, has_ids=False
        )

    def dates(self, *, on_clock: bool = False) -> np.ndarray:
        """Return seconds since 1970, or NaN. A calendar's days are those `on_clock`, not UTC's."""
        if pa.types.is_timestamp(kind := self.cells.type) and not self.local.values:
            cells = pc.local_timestamp(self.cells) if on_clock and kind.tz else self.cells
            ticks = pc.cast(cells, pa.int64()).to_numpy(zero_copy_only=False)
            seconds = ticks / _PER_SECOND[kind.unit]
        else:
            texts, slots = self._distinct
            seconds = self._seconds(texts, on_clock=on_clock)[slots]
        missing = self.missing()
        self._refuse(np.isnan(seconds) & ~missing, *unread_date(self.name, self.local.date_format))
        return np.where(missing, np.nan, seconds)

    def _seconds(self, texts: pa.Array, *, on_clock: bool) -> np.ndarray:
        seconds = _quick_dates(texts, spelt := self.local.date_format)
        rest = np.flatnonzero(np.isnan(seconds) & ~_are_missing(texts))
        seconds[rest] = [
            seconds_of(text, spelt, on_clock=on_clock) for text in texts.take(rest).to_pylist()
        ]
        return seconds

    def order(self) -> np.ndarray:
        """Return dates or else numbers, and refuse a column that has both."""
        head = self.take(np.flatnonzero(~self.missing())[:1])
        are_dates = self.local.date_format or head.numbers_and_words()[1].any()
        return self.dates() if are_dates else self.numbers()

    def _refuse(self, bad: np.ndarray, case: str, fix: str) -> None:
        if bad.any():
            found = f"{self.place(at := int(bad.argmax()))} holds {show(self.cells[at].as_py())}"
            raise DataError(f"{found}, {case}; {bad.sum()} of {len(bad)} rows do. {fix}.")


def key_of(value: Any, decimal: str = ".") -> Hashable:
    """Return a value without its spelling, so that 1, "1.0" and "True" are one."""
    number = as_number(value.replace(decimal, ".") if isinstance(value, str) else value)
    if number is None or not abs(number) < 2**53:
        return BOOLEANS.get(loose(value), _MIDNIGHT.sub("", loose(value)))
    return number


def cells_of(column: Source, decimal: str, title: str) -> pa.Array | pa.ChunkedArray:
    cells = as_arrow(column)
    if cells is not None and pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("ms"))
    if cells is not None and cells.type == pa.float32():
        cells = _as_typed(cells)
    is_usual = (_is_text, _is_number, pa.types.is_timestamp)
    if cells is not None and any(test(cells.type) for test in is_usual):
        return cells
    if not is_scalar(values := ObjectColumn(each_row(column))):
        raise DataError(f"The {title} holds lists, and only single values can be computed with.")
    return pa.array([_spelt(value, decimal) for value in values], pa.large_string())


def _as_typed(cells: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """In 32 bits, 1.2 is a little over the 1.2 of a rule. A whole number may be an id."""
    typed = cells.cast(pa.large_string()).cast(pa.float64())
    return pc.if_else(pc.equal(pc.floor(cells), cells), cells.cast(pa.float64()), typed)


def _spelt(value: Any, decimal: str) -> str | None:
    if isinstance(value, np.datetime64):  # which would turn into a bare number
        value = value.astype("M8[us]")
    elif isinstance(value, np.float32) and not value.is_integer():
        value = float(str(value))
    elif isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    value = plain(value)
    return None if not isinstance(value, str) and is_missing(value) else spell(value, decimal)


def _quick_dates(texts: pa.Array, spelt: str | None) -> np.ndarray:
    """Read the usual spellings at once, as `seconds_of` does. The others are left as NaN."""
    with contextlib.suppress(ValueError):
        if not spelt:
            usual = pc.if_else(pc.match_substring_regex(texts, _ISO_DATE), texts, None)
            ticks = usual.cast(pa.timestamp("us")).cast(pa.int64())
            return ticks.to_numpy(zero_copy_only=False) / 1e6
        if re.fullmatch(r"(%[YmdHMS][-./: T])+%[YmdHMS]", spelt):
            import pandas as pd  # late, since it is slow to import

            usual = pc.if_else(pc.match_substring_regex(texts, r"^\d[-\d./: T]*$"), texts, None)
            dates = pd.to_datetime(usual.to_pandas(), format=spelt, errors="coerce")
            return (dates - pd.Timestamp(0, unit="s")).dt.total_seconds().to_numpy(copy=True)
    return np.full(len(texts), np.nan)


def _loose(texts: pa.Array) -> pa.Array:
    return pc.utf8_lower(pc.utf8_trim_whitespace(texts))


def _are_missing(texts: pa.Array, spellings: frozenset[str] = MISSING_WORDS) -> np.ndarray:
    words = pa.array(sorted({"", *spellings}), texts.type)
    return pc.is_in(_loose(texts).fill_null(""), words).to_numpy(zero_copy_only=False)


def _is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)

"""The fields that a Schema declares: quantities, days, categories, classes and their weights."""

import dataclasses
import functools
import math
import re
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ..columns.cells import Cells
from ..columns.dates import SECONDS_A_DAY, seconds_of, unread_date
from ..columns.names import loose
from ..columns.text import BOOLEANS, BOUND, ZERO_PADDED, as_number, spellings_of
from ..columns.tree import leaves, map_leaves
from ..columns.types import Column, ErrorLocation, ObjectColumn, Path, Ragged, bare, plain
from ..errors import show
from ..formats.csv.numbers import NumberFormat
from ..sources.info import MIXED_MARKS, PLAIN_MARKS, Marks
from ..sources.table_columns import AS_WRITTEN
from .coded import Category, Label
from .fields import Fetched, Field, stacked
from .findings import Findings, Reading
from .rules import ANY_LENGTH, Rule


@dataclasses.dataclass(frozen=True, kw_only=True)
class Declared(Field):
    """A field with a rule. Under windows, its rows have more axes than the rule's shape."""

    rule: Rule
    windowed: bool = False
    marks: Marks = PLAIN_MARKS

    def read(self, fetched: Fetched) -> tuple[Column, ErrorLocation]:
        column, where = super().read(fetched)
        if self.marks not in (PLAIN_MARKS, MIXED_MARKS) and isinstance(column, ObjectColumn):
            column = self._read_by_marks(column)
        shape = self.rule.shape
        fillable = shape and ANY_LENGTH not in shape and self.missing == "fill"
        if fillable and shape and isinstance(column, ObjectColumn):
            absent = set(Cells.of(column, where).absent)
            blank = np.full(shape, np.nan)
            column = ObjectColumn(
                blank if row in absent or value is None else value
                for row, value in enumerate(column)
            )
        return column, where

    def _read_by_marks(self, column: ObjectColumn) -> ObjectColumn:
        """One word keeps a file's whole column as text. Its numbers must still read alike."""
        texts = [text for text in dict.fromkeys(leaves(list(column))) if isinstance(text, str)]
        respelt = NumberFormat(*self.marks).respelt(pa.array(texts, pa.string()), forced=False)
        numbers = dict(zip(texts, map(_number, respelt.to_pylist()), strict=True))
        verbatim = {loose(value) for value in self.rule.listed_texts}

        def read(value: Any) -> Any:
            number = numbers.get(value, math.nan) if isinstance(value, str) else math.nan
            return value if math.isnan(number) or loose(value) in verbatim else number

        return ObjectColumn(map_leaves(read, list(column)))

    def number(self, value: Any) -> float:
        """Text that other marks left unread is no number, though a point may make it look so."""
        doubtful = self.marks != PLAIN_MARKS and isinstance(value, str) and "." in value
        return math.nan if doubtful else _number(value)

    def find_missing(self, cells: Cells) -> np.ndarray:
        missing, codes = super().find_missing(cells), self.rule.missing_codes
        if not codes:
            return missing
        numbers = [n for code in map(_number, codes) if code == code for n in spellings_of(code)]
        if isinstance(values := cells.values, torch.Tensor):
            exact = values if values.is_floating_point() else values.double()
            return missing | torch.isin(exact, exact.new_tensor(numbers)).cpu().numpy()
        words = set(map(loose, codes))
        return missing | cells.map(lambda v: self.number(v) in numbers or loose(v) in words, bool)

    def settle_missing(self, reading: Reading) -> Reading:
        self._check_shape(reading)
        return super().settle_missing(reading)

    def _check_shape(self, reading: Reading) -> None:
        rows, declared = reading.cells.rows, np.array(self.rule.shape or (), np.int64)
        shapes = rows.shapes if isinstance(rows, Ragged) else np.array([rows[1:]], np.int64)
        extra = shapes.shape[1] - len(declared)
        wrong = np.ones(len(shapes), bool)
        if extra == 0 or (extra > 0 and self.windowed):
            wrong = ((shapes[:, extra:] != declared) & (declared != ANY_LENGTH)).any(axis=1)
        count = len(rows) if isinstance(rows, Ragged) else rows[0]
        bad = np.flatnonzero(np.broadcast_to(wrong, count))
        if self.rule.shape and not shapes.shape[1]:  # no array at all is a missing one
            bad = bad[~reading.missing[bad]]
        if len(bad := np.setdiff1d(bad, reading.cells.absent) if len(bad) else bad):
            found = shapes[min(bad[0], len(shapes) - 1)].tolist()
            said = f"shape {declared.tolist()}" if self.rule.shape else "single values"
            case = f"has shape {found}, but the schema declares {said}"
            reading.note_rows("shape", bad, lambda: (case, "Correct the data, or its shape"))

    def missing_fix(self, first: bool) -> str:
        ways = '"drop"' if self.role == "y" else '"drop", "fill" or "flag"'
        return f"Correct the data, or set missing to {ways} for {show(self.name)} in the schema"


def _number(value: Any) -> float:
    """Read a value of a field that is declared to be a quantity. NaN means that it is none."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return math.nan
    value = value.replace("\N{MINUS SIGN}", "-") if isinstance(value, str) else plain(value)
    if isinstance(value, str) and ZERO_PADDED.fullmatch(value.strip()):
        return float(value)
    if isinstance(value, str) and loose(value) in BOOLEANS:
        return BOOLEANS[loose(value)]
    number: Any = as_number(value) if isinstance(value, str) else value
    return float(number) if hasattr(number, "__float__") else math.nan


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantity(Declared):
    def find_missing(self, cells: Cells) -> np.ndarray:
        """Infinity is missing, whether it is a float or is spelt out."""
        missing = super().find_missing(cells)
        return missing | np.isinf(cells.map(self.number, np.float64)) if cells.has_text else missing

    def convert(self, reading: Reading) -> Any:
        cells, rule = reading.cells, self.rule
        if isinstance(cells.values, list) and not cells.holds_plain_numbers:
            numbers = cells.map(self.number, np.float64)
            if (unread := np.isnan(numbers)).any():
                is_text = unread & cells.map(lambda value: isinstance(value, str), bool)
                if is_text.any():
                    return self.note_text(is_text, reading)
                fix = "Correct it; a date can be used through days"
                return reading.note("kind", unread, lambda v: (f"holds {show(v)}, no number", fix))
            cells = dataclasses.replace(cells, values=torch.from_numpy(numbers), untyped=False)
        column = stacked(cells, reading.where)
        if rule.shape and (rule.range, rule.centre, rule.scale) == (None, None, None):
            return self.cast(column, reading.where)  # such as token ids, which stay integers
        values: Any = Cells.of(column, reading.where).values
        values, missing = values.double(), torch.from_numpy(reading.missing).to(values.device)
        self.check(values, reading)
        if rule.range:
            clipped = values.clamp(*rule.range)
            outside = int(((clipped != values) & ~missing).sum())
            bounds = f"{list(rule.range)} {rule.unit or ''}".strip()
            reading.findings.count_outside(self.title, bounds, outside, int((~missing).sum()))
            values = (clipped - rule.range[0]).log1p_() if rule.log else clipped
        centre, scale = rule.scaling
        scaled = (values - centre).div_(scale).masked_fill_(missing, 0)
        return self.cast(cells.fold(scaled), reading.where)

    def check(self, values: torch.Tensor, reading: Reading) -> None:
        """Note the numbers that cannot be right, before any is clipped."""

    def text_fix(self, texts: list[Any]) -> str:
        if any(re.match(BOUND, text) for text in texts):
            return (
                "To count such cells as their bound, give the field censored = true in the schema"
            )
        listing = "categories" if self.role == "x" else "classes"
        return f"In the schema, list it in missing_codes, or declare {listing}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Date(Declared):
    """Seconds since 1970, with NaN for a missing date."""

    @property
    def selectors(self) -> list[Path]:
        return [(*self.path, AS_WRITTEN)]

    def find_missing(self, cells: Cells) -> np.ndarray:
        missing, dates = (
            super().find_missing(cells),
            set(map(self._seconds, self.rule.missing_codes)),
        )
        if dates := {seconds for seconds in dates if seconds == seconds}:
            missing |= cells.map(lambda value: self._seconds(value) in dates, bool)
        return missing

    def settle_missing(self, reading: Reading) -> Reading:
        return reading

    def convert(self, reading: Reading) -> Any:
        seconds = reading.cells.map(self._seconds, np.float64)
        unread = np.isnan(seconds) & ~reading.missing
        case, fix = unread_date(self.name, self.rule.date_format)
        reading.note("date", unread, lambda value: (f"holds {show(value)}, {case}", fix))
        seconds[unread], seconds[reading.missing] = 0, np.nan
        return reading.cells.fold(torch.from_numpy(seconds))

    def _seconds(self, value: Any) -> float:
        return seconds_of(value, self.rule.date_format)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Days(Quantity):
    start: Date
    end: Date

    def find_missing(self, cells: Cells) -> np.ndarray:
        return cells.missing()  # the codes are those of the two dates

    @property
    def selectors(self) -> list[Path]:
        return self.start.selectors + self.end.selectors

    def read(self, fetched: Fetched) -> tuple[Column, ErrorLocation]:
        start, end = (date.encode_or_raise(fetched) for date in (self.start, self.end))
        return (end - start) / SECONDS_A_DAY, ErrorLocation(fetched.where.name_row, self.title)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeclaredCategory(Declared, Category):
    @property
    def feature_names(self) -> list[str]:
        return self.rule.feature_names(str(self.name))

    @functools.cached_property
    def _category_of_spelling(self) -> np.ndarray:
        return np.array([code for _, code in self.rule.spellings()], np.int64)

    def unknown_fix(self) -> str:
        merged = 'categories = { F = ["F", "W"], M = ["M"] }'
        return f"{super().unknown_fix()}. A table merges spellings, as in {merged}"

    def codes(self, reading: Reading) -> np.ndarray:
        listed = len(self.rule.categories or ())
        if self.rule.other:
            codes = reading.cells.map(self.vocabulary.position, np.int64)
            self.note_unknown((codes < 0) & reading.cells.map(self.is_declared, bool), reading)
        else:
            codes = super().codes(reading)
        unlisted = listed if self.rule.other else -1
        codes = np.where(codes < 0, unlisted, self._category_of_spelling[codes])
        codes[reading.missing] = listed + self.rule.other if self.missing == "flag" else -1
        return codes


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeclaredLabel(Declared, Label):
    """Integers may be positions in a list of names, but true and false are not."""

    from_table: bool = False  # whose integers are a site's own codes, in any order

    @functools.cached_property
    def _positions(self) -> range:
        are_names = isinstance(self.rule.classes, list) and not self.vocabulary.spells_numbers
        return range(len(self.labels) if are_names else 0)

    def _is_position(self, value: Any) -> bool:
        value = plain(value)
        return not isinstance(value, bool) and as_number(value) in self._positions

    def position(self, value: Any) -> int:
        return int(float(value)) if self._is_position(value) else super().position(value)

    def convert(self, reading: Reading) -> Any:
        may_guess = self.from_table and self._positions
        if may_guess and reading.cells.map(self._is_position, bool)[~reading.missing].any():
            classes = enumerate(self.class_names[:2])
            table = ", ".join(f"{show(name)} = [{code}]" for code, name in classes)
            reading.findings.guesses[self.title] = (
                f"The numbers in {self.title} are taken as positions in its classes, so 0 means "
                f"{show(self.class_names[0])}. To settle it, give each class its codes, as in "
                f"classes = {{ {table} }}."
            )
        return super().convert(reading)

    def by_name(self, cells: Cells) -> bool:
        values = cells.values
        flags = (
            values.dtype == torch.bool
            if isinstance(values, torch.Tensor)
            else bool in map(type, values)
        )
        return flags or not isinstance(self.rule.classes, list) or super().by_name(cells)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Derived(Field):
    """A second output of the field `of`, which itself reports what is wrong with the data."""

    of: Field

    @property
    def selectors(self) -> list[Path]:
        return self.of.selectors


class MissingFlag(Derived):
    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name} (missing)"]

    def encode_or_raise(self, fetched: Fetched) -> Any:
        cells = Cells.of(*self.of.read(fetched._replace(findings=Findings())))
        return cells.fold(torch.from_numpy(self.of.find_missing(cells)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassWeight(Derived):
    rule: Rule

    @functools.cached_property
    def _weights(self) -> torch.Tensor:
        return torch.tensor(self.rule.class_weights(), dtype=self.dtypes.floats)

    def encode_or_raise(self, fetched: Fetched) -> Any:
        labels = self.of.encode_or_raise(fetched._replace(findings=Findings()))
        cells = Cells.of(bare(labels), fetched.where)
        codes = torch.as_tensor(cells.values).long().clamp(0, len(self._weights) - 1)
        return cells.fold(self._weights.to(codes.device)[codes])

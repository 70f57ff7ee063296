"""Judge what a column of an export holds, and which entry of a schema would serve it."""

import contextlib
import datetime
import decimal
import enum
import functools
import math
import re
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ...columns.cells import Cells
from ...columns.names import loose
from ...columns.text import BOOLEANS, BOUND, ZERO_PADDED, is_missing
from ...columns.types import plain
from ...errors import DataError, option, show, show_some
from ...formats.csv.advice import explain_text
from ...formats.csv.numbers import NumberFormat
from ...formats.images import IMAGE_SUFFIXES
from ...schema.catalogue import Catalogue
from ...schema.coded import infer_classes
from ...schema.declared import Quantity
from ...schema.findings import Findings
from ...schema.rules import Rule
from ...schema.scan import fetch
from ...sources.base import Source, each_row, spread_indices
from ...sources.fields import column_as_written
from .meanings import Meaning, meaning_of

Entry = dict[str, Any]

_MAX_CATEGORIES, _MAX_CLASSES, _MAX_CODES, _MAX_MARKS = 30, 50, 10, 5
_FEWEST_PERSONS = 5  # a rarer value could identify a patient
_SENTINELS = {0, -1, -9, 999.9} | {sign * (10**n - 1) for n in range(2, 8) for sign in (1, -1)}
_PICTURES = (*IMAGE_SUFFIXES, ".dcm")
_TOKEN = re.compile(r"(?=\D*\d)[\w-]+|[\w+/=-]{16,}")
_HASH = re.compile("[0-9a-fA-F-]{10,}")
_DAYS = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%Y/%m/%d"]
_DAYS += ["%d/%m/%y", "%m/%d/%y", "%d-%b-%Y", "%d-%b-%y", "%d%b%Y", "%d %b %Y", "%b %d %Y", "%Y-%m"]
DATE_FORMATS = [day + time for day in _DAYS for time in ("", " %H:%M", " %H:%M:%S")]
A_DATE, AN_IMAGE, A_NOTE = "a date", "paths to images", "free text, in sentences"
_FEWEST_WORDS = 5  # of a usual note, which is more than a name has


class Role(enum.Enum):
    """An id names a row or its owner, a code names a class, and a quantity measures."""

    ID, CODE, QUANTITY = range(3)


class DraftColumn:
    """A column's distinct `values`, with their `numbers` and `counts`, and each row's code."""

    def __init__(self, name: str, key: Hashable, source: Source, catalogue: Catalogue) -> None:
        self.name, self.key, self.doubts = name, key, list[str]()
        self.letters = re.sub("[^a-z]", "", loose(key))
        self.meaning, self._source = meaning_of(key), source
        if catalogue.is_index(key) and self.meaning is not Meaning.PERSON:
            self.meaning = Meaning.ID
        self.values: Any = np.empty(0)
        self.codes, self.numbers = np.empty(0, np.int64), np.empty(0)
        self._missing = np.empty(0, bool)
        self._bounds: dict[int, float] = {}  # of the values such as "<0.5"
        self._is_readable = False
        with contextlib.suppress(DataError):  # an unreadable column is left out, with a reason
            self._read(source, catalogue)
        self.counts = np.bincount(self.codes, minlength=len(self.values))
        self.has_gaps, self.distinct = bool(self._missing.any()), int((~self._missing).sum())
        self._words = np.isnan(self.numbers) & ~self._missing
        self._words[list(self._bounds)] = False
        self.repeats = bool((self.counts[~self._missing] > 1).any())

    def _read(self, source: Source, catalogue: Catalogue) -> None:
        """Read as a schema's field does, so that the draft fits what will be served."""
        bare = catalogue.field(self.key, self.key, "x", None)
        field = bare.into(Quantity, rule=Rule(), marks=catalogue.info(bare.path).marks)
        self._path = field.path
        if field.is_array:
            return
        cells = Cells.of(*field.read(fetch(source, [field], np.arange(len(source)), Findings())))
        if cells.holds_plain_numbers:
            values = cells.values if isinstance(cells.values, list) else cells.values.double().cpu()
            self.values, self.codes = np.unique(np.asarray(values, float), return_inverse=True)
            self.numbers, self._missing = self.values.copy(), ~np.isfinite(self.values)
        else:
            code_of: dict[Any, int] = {}
            try:
                self.codes = np.array([code_of.setdefault(v, len(code_of)) for v in cells.values])
            except TypeError:  # such as sets
                return
            self.values = list(code_of)
            self.numbers = np.array([field.number(value) for value in self.values], float)
            self._missing = np.array([is_missing(value) for value in self.values])
            self._read_bounds(NumberFormat(*field.marks))
        self.numbers[self._missing | np.isinf(self.numbers)] = np.nan
        self._is_readable = cells.rows == (len(source),)

    def _read_bounds(self, marks: NumberFormat) -> None:
        """Where some cells are censored, read every text as `censored = true` will."""
        texts = {at: value for at, value in enumerate(self.values) if isinstance(value, str)}
        if censored := {at for at, text in texts.items() if re.match(BOUND, text)}:
            bare = pa.chunked_array([[re.sub(BOUND, "", text) for text in texts.values()]])
            for at, number in zip(texts, marks.parse_each(bare, forced=False)[0], strict=True):
                if not math.isfinite(number):
                    self.numbers[at] = np.nan
                elif at in censored:
                    self._bounds[at] = number

    def as_feature(self, persons: np.ndarray) -> Entry | str:
        """Return the column's entry in the schema, or why it has none."""
        if unfit := self._unfit or (self.role is Role.ID and "an id"):
            return unfit
        if self.distinct == 1 and not self.has_gaps:
            return "constant"
        if self.role is Role.QUANTITY:
            return self._quantity("flag")
        if self.is_scattered:
            if np.median([len(str(value).split()) for value in self._sample]) >= _FEWEST_WORDS:
                return A_NOTE
            return "free text, or too many different values"
        listed, holders, has_gaps = self._listed(persons)
        common = sorted(np.argsort(-holders, kind="stable")[:_MAX_CATEGORIES])
        fewest = min(_FEWEST_PERSONS, max(2, len(np.unique(persons)) // 10))
        common = [listed[at] for at in common if holders[at] >= fewest]
        if not common:
            return "each value is rare, and could identify a patient"
        entry: Entry = {"categories": common}
        if len(common) < len(listed):
            entry["other"] = True
        return entry | {"missing": "flag"} if has_gaps else entry

    def as_target(self, persons: np.ndarray) -> Entry:
        unfit = self._unfit
        if not unfit and self._is_quantity:
            return self._quantity("drop")
        if not unfit:
            listed, holders, has_gaps = self._listed(persons)
            if len(listed) == 1 and has_gaps:
                return self._marked_or_blank(listed)
            if 2 <= len(listed) <= _MAX_CLASSES:
                if holders.min() < _FEWEST_PERSONS:
                    self.doubts += [
                        "a class is so rare that it could identify a patient. Merge classes, as in "
                        "classes = { no = [0], yes = [1, 2] }."
                    ]
                return {"classes": listed, "missing": "drop"} if has_gaps else {"classes": listed}
            unfit = "constant" if len(listed) < 2 else f"more than {_MAX_CLASSES} different texts"
        raise DataError(
            f"{show(self.name)} cannot be the target: {unfit}. Name a column of classes or of "
            f"numbers with {option('y', ...)}."
        )

    def _marked_or_blank(self, marks: list[Any]) -> Entry:
        written = each_row(column_as_written(self._source, self._path))
        gaps = {loose(value) for value in written if is_missing(value)}
        if "" not in gaps:
            raise DataError(
                f"{show(self.name)} cannot be the target: it has one value, and gaps. If a gap "
                "means no, fill the gaps in the export."
            )
        self.doubts += ["a blank is taken for the other class. Check that it never means unknown."]
        entry = {"classes": {"blank": [""], "filled": marks}}
        return entry | {"missing": "drop"} if len(gaps) > 1 else entry

    @property
    def is_filled(self) -> np.ndarray:
        return ~self._missing[self.codes]

    @property
    def present(self) -> np.ndarray:
        """The number of each row that has one."""
        numbers = self.numbers[self.codes]
        return numbers[~np.isnan(numbers)]

    @property
    def marks(self) -> list[str]:
        """The texts among its numbers."""
        unread = [self.values[at] for at in np.flatnonzero(np.isnan(self.numbers))]
        return sorted({mark.strip() for mark in unread if isinstance(mark, str)} - {""})

    @functools.cached_property
    def is_measure(self) -> bool:
        """Tell whether it holds numbers, even if so few that they could be codes."""
        numbers = np.unique(self.numbers[~np.isnan(self.numbers)])
        return not self._unfit and len(numbers) > 2 and self._words.sum() <= _MAX_MARKS

    @property
    def could_count(self) -> bool:
        return self.is_measure and self.present.min() in (0, 1) and not (self.present % 1).any()

    @functools.cached_property
    def _sample(self) -> list[Any]:
        present = np.flatnonzero(~self._missing)
        picked = present[spread_indices(len(present), 50)] if len(present) else []
        return [_simple(self.values[at]) for at in picked]

    @functools.cached_property
    def _unfit(self) -> str | None:
        if not self._is_readable:
            return "its name is repeated, or it does not hold one value per row"
        if not self.distinct:
            return "empty"
        if self.date_format is not None:
            return A_DATE
        if 2 * sum(loose(v).endswith(_PICTURES) for v in self._sample) > len(self._sample):
            return AN_IMAGE
        words = [self.values[at] for at in np.flatnonzero(self._words)]
        if not all(isinstance(word, str) for word in words):
            return "neither numbers nor text"
        if words and self.distinct > _MAX_CODES:
            cause, fix = explain_text(words[0], self._words, self.key, "")
            if cause.startswith("a number"):
                return f"{cause}. {fix}"
        return None

    @functools.cached_property
    def date_format(self) -> str | None:
        """The format that reads most values, if they are dates. ISO dates need none."""
        values = [value for value in self._sample if not isinstance(value, float)]
        texts = [text for value in values if re.search(r"\d", text := str(value).strip())]
        if 2 * len(texts) <= len(self._sample):
            return None
        formats = ["", *DATE_FORMATS]
        if all(re.fullmatch(r"(19|20)\d{6}", text) for text in texts):
            formats = ["%Y%m%d"]
        elif not self._words.any():
            return None
        read = {spelt: sum(_is_date(text, spelt) for text in texts) for spelt in formats}
        best = max(read, key=read.__getitem__)
        return best if 2 * read[best] > len(self._sample) else None

    @functools.cached_property
    def role(self) -> Role | None:
        """Go by the name where it is clear, and otherwise by the values."""
        if self._unfit:
            return None
        match self.meaning:
            case Meaning.PERSON | Meaning.PLACE | Meaning.ID:
                return Role.ID
            case Meaning.CODE:
                return Role.CODE
            case Meaning.STAY | Meaning.ID_OR_CODE:  # visit_number and sex_id have few values
                return Role.ID if self.distinct > _MAX_CODES else Role.CODE
        if self.distinct > _MAX_CODES and self._is_serial:
            return Role.ID
        return Role.QUANTITY if self._is_quantity else Role.CODE

    @property
    def _is_serial(self) -> bool:
        """Tell whether the values look handed out: row numbers, long numbers or pseudonyms."""
        texts = [str(value).strip() for value in self._sample]
        if not self._is_quantity:
            return all(map((_TOKEN if self.is_scattered else _HASH).fullmatch, texts))
        if not (self.is_scattered and all(map(str.isdecimal, texts))):
            return False
        if not self.repeats:
            counts_up = (np.diff(self.present) > 0).all() or np.ptp(self.present) < self.distinct
            if counts_up or self.meaning is Meaning.ID_OR_NUMBER:
                return True
        is_rounded = 2 * sum(text.endswith("0") for text in texts) > len(texts)  # as counts are
        return (
            not is_rounded and len(set(map(len, texts))) == 1 and len(texts[0]) >= 5 + self.repeats
        )

    @functools.cached_property
    def is_scattered(self) -> bool:
        """Tell whether a list of categories would miss most rows."""
        counts = np.sort(self.counts[~self._missing])
        commonest = counts[-_MAX_CATEGORIES:]
        return len(counts) > _MAX_CODES and 2 * commonest[commonest > 1].sum() < counts.sum()

    @functools.cached_property
    def _is_quantity(self) -> bool:
        is_number = ~np.isnan(self.numbers)
        numbers = np.unique(self.numbers[is_number])
        are_codes = len(numbers) <= min(_MAX_CODES, len(self.codes) / 2) and all(
            n in _SENTINELS or (n.is_integer() and 0 <= n <= 20) for n in numbers.tolist()
        )
        padded = any(isinstance(v, str) and ZERO_PADDED.fullmatch(v.strip()) for v in self._sample)
        mostly = self.counts[~self._missing & ~self._words].sum() > self.counts[self._words].sum()
        few_marks = self._words.sum() <= _MAX_MARKS
        return len(numbers) > 2 and mostly and few_marks and not (are_codes or padded)

    def _listed(self, persons: np.ndarray) -> tuple[list[Any], np.ndarray, bool]:
        """Return the values, one spelling each; how many persons have each; and if some lack it."""
        # True is 1 in a database, and a declared 1 matches both.
        values = [BOOLEANS.get(loose(value), _simple(value)) for value in self.values]
        if any(isinstance(value, str) and not is_missing(value) for value in values):
            values = list(map(_simple, self.values))
        by_count = [values[at] for at in np.argsort(-self.counts, kind="stable")]
        listed = infer_classes([Cells(by_count, (len(values),))])
        codes = np.array([listed.position(value) for value in values])[self.codes]
        size = len(listed.values)
        pairs = np.unique((persons * size + codes)[codes >= 0])
        return listed.values, np.bincount(pairs % size, minlength=size), bool((codes < 0).any())

    def _quantity(self, missing: str) -> Entry:
        bounds_of_rows = np.repeat(list(self._bounds.values()), self.counts[list(self._bounds)])
        numbers = np.append(self.present, bounds_of_rows).clip(-1e50, 1e50)
        for sentinel in _sentinels(numbers):
            numbers = numbers[numbers != sentinel] if sentinel else numbers  # 0 is often real
            self.doubts += [
                f"{sentinel} is read as a number, but may stand for a missing value. If it does, "
                f'set missing = "{missing}", missing_codes = [{sentinel}].'
            ]
        entry: Entry = {"range": (bounds := _widened(numbers.min(), numbers.max()))}
        if (skew := _skew(numbers)) > 2 and abs(_skew(np.log1p(numbers - bounds[0]))) < skew / 2:
            entry["log"] = True
        if self.has_gaps or self._words.any():
            entry["missing"] = missing
        if self._bounds:
            entry["censored"] = True
        if marks := sorted({*self.marks} - {self.values[at].strip() for at in self._bounds}):
            entry["missing_codes"] = marks
            self.doubts += [f"{show_some(marks)} among its numbers is taken for a missing value."]
        return entry


def _sentinels(numbers: np.ndarray) -> Iterator[Any]:
    """Yield each extreme that is a usual code for a missing value, and lies apart from the rest."""
    for extreme in {float(numbers.min()), float(numbers.max())} & _SENTINELS:
        rest = numbers[numbers != extreme]
        if len(np.unique(rest)) > 2 and (abs(extreme) > 99 or len(numbers) - len(rest) > 1):
            spread = np.ptp(np.quantile(rest, [0.1, 0.9] if extreme else [0.25, 0.75]))
            if extreme < 0 <= rest.min() or np.abs(rest - extreme).min() > max(spread, 1):
                yield _simple(extreme)


def round_step(least: float) -> float:
    """Return the first of ..., 0.5, 1, 2, 5, 10, ... that reaches `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next((n * power for n in (1, 2, 5) if n * power >= least), 10 * power)


def _widened(low: float, high: float) -> list[Any]:
    """Return round bounds beyond the extremes, each of which is one patient's. Zero stays one."""
    span = max(high - low, abs(high) / 1000, 1e-50)
    step = round_step(span / 5)
    first, last = math.floor((low - span / 10) / step), math.ceil((high + span / 10) / step)
    first = max(first, 0) if low >= 0 else first
    return [_simple(float(f"{n * step:.12g}")) for n in (first, last)]


def _skew(numbers: np.ndarray) -> float:
    return float(np.mean(((numbers - numbers.mean()) / (numbers.std() or 1)) ** 3))


def _is_date(text: str, spelt: str) -> bool:
    with contextlib.suppress(ValueError):
        if spelt:
            return bool(datetime.datetime.strptime(text, spelt))
        return text[4:5] == "-" and bool(datetime.datetime.fromisoformat(text))
    return False


def _simple(value: Any) -> Any:
    """Return a value as a study lists it: a whole number has no point."""
    if isinstance(value, decimal.Decimal) and value.is_finite():
        return str(value)
    value = value if isinstance(value, np.datetime64) else plain(value)
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**63
    return int(value) if is_whole else value

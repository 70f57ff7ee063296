"""Draft a study from one export. The draft may be shared, so its comments quote no count."""

import contextlib
import datetime
import decimal
import functools
import math
import re
import textwrap
import tomllib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .. import storage
from ..columns.cells import Cells
from ..columns.names import NameIndex, as_names, loose
from ..columns.text import BOOLEANS, ZERO_PADDED, is_missing
from ..columns.types import plain
from ..errors import DataError, OptionError, option, printable, show, show_some, warn
from ..formats.csv.advice import explain_text
from ..pipes.persons import person_codes
from ..pipes.pipe import Pipe
from ..schema.catalogue import Catalogue
from ..schema.coded import infer_classes
from ..schema.declared import Quantity
from ..schema.findings import Findings
from ..schema.identifiers import looks_like_an_id
from ..schema.rules import Rule
from ..schema.scan import fetch
from ..sources.adapt import as_source
from ..sources.base import Source, spread_indices
from .charts import round_step
from .file import Study

Entry = dict[str, Any]

_MOST_CATEGORIES, _MOST_CLASSES, _MOST_CODES, _MOST_MARKS = 30, 50, 10, 5
_FEWEST_PERSONS = 5  # a rarer value could identify a patient
_SENTINELS = {0, -1, -9, 999.9} | {sign * (10**n - 1) for n in range(2, 8) for sign in (1, -1)}
_PATIENT = re.compile(
    r"(u?subj(ect)?|pat(ient)?|person|participant|nhs)(u?id|identifier|no|nr|nbr|num(ber)?|code)"
    r"|(id|no|num)?(patient|subject|person|participant)|mrn|ipp|eid|seqn"
)
_NO_PATIENT = re.compile("site|hosp|cent(re|er)|clinic|ward|doctor|provider|zip|post|diag|type")
_DAYS = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%Y/%m/%d"]
_DAYS += ["%d/%m/%y", "%m/%d/%y", "%d-%b-%Y", "%d-%b-%y", "%d%b%Y", "%d %b %Y", "%b %d %Y", "%Y-%m"]
_DATE_FORMATS = [day + time for day in _DAYS for time in ("", " %H:%M", " %H:%M:%S")]
_AN_ID, _A_DATE = "an id", "a date"
_PRIVATE = (
    "The ranges, categories, classes and missing codes of this draft were read from the data. A "
    "study file is public, and no epsilon covers it: if the data is private, replace them with "
    "public ones (from the protocol, a data dictionary or a textbook) before you share it."
)
_STUDY = """\
{private}
format = "{format}"
version = {version}

name = {name}
sites = {sites}  # every site that takes part

[schema]
{person}

# "fill" lets another site have gaps where this data has none. Remove it to refuse them.
[schema.x]
{x}

[schema.y]
{y}

[model]
kind = "linear"  # or "mlp"

[training]
rounds = 10
held_out = 0.2  # the share of persons kept aside to measure the model

[privacy]
epsilon = 3.0  # for all that leaves a site; lower is more private
delta = 1e-5
"""


def draft(
    rows: Pipe,
    y: str,
    *,
    name: str,
    person: str | None = None,
    exclude: Sequence[str] = (),
    sites: Sequence[str] = ("site1", "site2"),
    columns: Mapping[str, str] | None = None,
) -> str:
    """Return a commented study, as TOML, whose schema serves `rows`. Warn of what needs a look.

    `columns` goes from the names that the study is to have to those of the data.
    """
    if not len(source := as_source(rows)):
        raise DataError("The data has no rows to draft a study from.")
    catalogue = Catalogue(source)
    renamed = {catalogue.find(own): new for new, own in (columns or {}).items()}
    new_names, taken = NameIndex(renamed.values()), set(map(loose, renamed.values()))
    found = {
        key: _Column(renamed.get(key, str(key)), key, source, catalogue)
        for key in catalogue.keys
        if key in renamed or loose(key) not in taken
    }

    def find(wanted: str) -> _Column:
        at = new_names.matches(wanted)
        return found[list(renamed)[at[0]] if at else catalogue.find(wanted)]

    target, excluded = find(y), set(map(find, as_names(exclude)))
    others = [column for column in found.values() if column is not target]
    owner = find(person) if person else _likely_person(others)
    if owner is target:
        raise OptionError(f"{show(y)} cannot be both the target and the person. Change one.")
    on_person = _about_person(owner, named=bool(person))
    if owner and owner.has_gaps and not person:
        owner = None
    persons = person_codes(source, owner.key)[0] if owner else np.arange(len(source))

    entries = {target: target.as_target(persons)}
    left_out = {}
    for column in (column for column in others if column is not owner):
        entry = "excluded" if column in excluded else column.as_feature(persons)
        if isinstance(entry, str):
            left_out[column] = entry
        else:
            entries[column] = entry | {"missing": entry.get("missing", "fill")}
    reasons = {column: f"{show(column.name)}: {why}" for column, why in left_out.items()}
    if len(entries) == 1:
        listed = "".join(f"\n- {reason}" for reason in reasons.values())
        raise DataError(f"No column can be a feature. Draft from a fuller export.{listed}")

    target_line, *features = (_line(column, entry) for column, entry in entries.items())
    if left_out:
        features += ["\n# Left out:", *(_comment(f"- {reason}") for reason in reasons.values())]
        features += _days_example([column for column, why in left_out.items() if why == _A_DATE])
    text = _STUDY.format(
        **storage.header("study"),
        private=_comment(f"WARNING. {_PRIVATE}"),
        name=_toml(name),
        sites=_toml(as_names(sites)),
        person=_comment(on_person)
        + (f"\nperson = {_toml(owner.name)}" if owner else '\n# person = "patient_id"'),
        x="\n".join(features),
        y=target_line,
    )
    Study.of(tomllib.loads(text), name="The draft")
    if unasked := [reason for column, reason in reasons.items() if column not in excluded]:
        warn("Left out of the study:" + "".join(f"\n- {reason}" for reason in unasked))
    doubts = [f"{show(column.name)}: {doubt}" for column in entries for doubt in column.doubts]
    for message in [*doubts, *[on_person] * (not person), _PRIVATE]:
        warn(message)
    return text


class _Column:
    """A column's distinct `values`, with their `numbers` and `counts`, and each row's code."""

    def __init__(self, name: str, key: Hashable, source: Source, catalogue: Catalogue) -> None:
        self.name, self.key, self.doubts = name, key, list[str]()
        self._letters = re.sub("[^a-z]", "", loose(key))
        self.is_patient = bool(_PATIENT.fullmatch(self._letters))
        self.values: Any = np.empty(0)
        self.codes, self.numbers = np.empty(0, np.int64), np.empty(0)
        self._missing = np.empty(0, bool)
        self._is_readable = self._named_id = False
        with contextlib.suppress(DataError):  # an unreadable column is left out, with a reason
            self._read(source, catalogue)
        self.counts = np.bincount(self.codes, minlength=len(self.values))
        self.has_gaps, self.distinct = bool(self._missing.any()), int((~self._missing).sum())
        self._words = np.isnan(self.numbers) & ~self._missing

    def _read(self, source: Source, catalogue: Catalogue) -> None:
        """Read as a schema's field does, so that the draft fits what will be served."""
        bare = catalogue.field(self.key, self.key, "x", None)
        field = bare.into(Quantity, rule=Rule(), marks=catalogue.info(bare.path).marks)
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
        self.numbers[self._missing | np.isinf(self.numbers)] = np.nan
        unnamed = catalogue.is_index(self.key) or re.fullmatch(r"\s*|Unnamed: \d+", str(self.key))
        self._named_id = bool(unnamed or self.is_patient or looks_like_an_id(bare, source))
        self._is_readable = cells.rows == (len(source),)

    def as_feature(self, persons: np.ndarray) -> Entry | str:
        """Return the column's entry in the schema, or why it has none."""
        if unfit := self._unfit or (self.is_id and _AN_ID):
            return unfit
        if self.distinct == 1 and not self.has_gaps:
            return "constant"
        if self._is_quantity:
            return self._quantity("flag")
        if self._is_scattered:
            return "free text, or too many different values"
        listed, holders, has_gaps = self._listed(persons)
        common = sorted(np.argsort(-holders, kind="stable")[:_MOST_CATEGORIES])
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
            if 2 <= len(listed) <= _MOST_CLASSES:
                if holders.min() < _FEWEST_PERSONS:
                    self.doubts += [
                        "a class is so rare that it could identify a patient. Merge classes, as in "
                        "classes = { no = [0], yes = [1, 2] }."
                    ]
                return {"classes": listed, "missing": "drop"} if has_gaps else {"classes": listed}
            unfit = "constant" if len(listed) < 2 else f"more than {_MOST_CLASSES} different texts"
        raise DataError(
            f"{show(self.name)} cannot be the target: {unfit}. Name a column of classes or of "
            f"numbers with {option('y', ...)}."
        )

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
            return _A_DATE
        words = [self.values[at] for at in np.flatnonzero(self._words)]
        if not all(isinstance(word, str) for word in words):
            return "neither numbers nor text"
        if words and self.distinct > _MOST_CODES:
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
        formats = ["", *_DATE_FORMATS]
        if all(re.fullmatch(r"(19|20)\d{6}", text) for text in texts):
            formats = ["%Y%m%d"]
        elif not self._words.any():
            return None
        read = {spelt: sum(_is_date(text, spelt) for text in texts) for spelt in formats}
        best = max(read, key=read.__getitem__)
        return best if 2 * read[best] > len(self._sample) else None

    @functools.cached_property
    def is_id(self) -> bool:
        """Besides those that say so: row numbers, and many codes of one length on few rows each."""
        if self._unfit or self._named_id or not self._is_scattered:
            return self._named_id and not self._unfit
        texts = list(map(str, self._sample))
        if self._is_quantity:
            if len(self.values) == len(self.codes) and (np.diff(self.numbers) == 1).all():
                return True
            is_rounded = 2 * sum(text.endswith("0") for text in texts) > len(texts)  # as counts are
            if is_rounded or not all(re.fullmatch(r"\d{6,}", text) for text in texts):
                return False
        return len(set(map(len, texts))) == 1 and all(re.match(r"(?!.*\s)\D*\d", t) for t in texts)

    @property
    def may_be_person(self) -> bool:
        """An id that repeats, though not as much as that of a ward would."""
        rows = int(self.counts[~self._missing].sum())
        repeats = max(rows / 100, _MOST_CODES) < self.distinct < rows
        return self.is_id and (self.is_patient or repeats and not _NO_PATIENT.search(self._letters))

    @functools.cached_property
    def _is_scattered(self) -> bool:
        """Tell whether a list of categories would miss most rows."""
        counts = np.sort(self.counts[~self._missing])
        commonest = counts[-_MOST_CATEGORIES:]
        return len(counts) > _MOST_CODES and 2 * commonest[commonest > 1].sum() < counts.sum()

    @functools.cached_property
    def _is_quantity(self) -> bool:
        is_number = ~np.isnan(self.numbers)
        numbers = np.unique(self.numbers[is_number])
        are_codes = len(numbers) <= min(_MOST_CODES, len(self.codes) / 2) and all(
            n in _SENTINELS or (n.is_integer() and 0 <= n <= 20) for n in numbers.tolist()
        )
        padded = any(isinstance(v, str) and ZERO_PADDED.fullmatch(v.strip()) for v in self._sample)
        mostly = self.counts[is_number].sum() > self.counts[self._words].sum()
        few_marks = self._words.sum() <= _MOST_MARKS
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
        numbers = self.numbers[self.codes]
        numbers = numbers[~np.isnan(numbers)].clip(-1e50, 1e50)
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
        unread = [self.values[at] for at in np.flatnonzero(np.isnan(self.numbers))]
        if marks := sorted({mark.strip() for mark in unread if isinstance(mark, str)} - {""}):
            entry["missing_codes"] = marks
            self.doubts += [f"{show_some(marks)} among its numbers is taken for a missing value."]
        return entry


def _likely_person(columns: Sequence[_Column]) -> _Column | None:
    candidates = [column for column in columns if column.may_be_person]
    return max(candidates, key=lambda column: (column.is_patient, column.distinct), default=None)


def _about_person(owner: _Column | None, named: bool) -> str:
    if owner and named:
        return "All the rows of a person are protected together."
    if owner and not owner.has_gaps:
        return (
            f"{show(owner.name)} is taken for the patient's id, so that all the rows of a patient "
            "are protected together. Check that it is."
        )
    fix = f"fill the gaps in {show(owner.name)}, and " if owner else ""
    return (
        "NO PERSON IS SET, so epsilon protects one row, and a patient with several rows is "
        f"protected less. Unless each patient has one row, {fix}set person to the patient's id."
    )


def _sentinels(numbers: np.ndarray) -> Iterator[Any]:
    """Yield each extreme that is a usual code for a missing value, and lies apart from the rest."""
    for extreme in {float(numbers.min()), float(numbers.max())} & _SENTINELS:
        rest = numbers[numbers != extreme]
        if len(np.unique(rest)) > 2 and (abs(extreme) > 99 or len(numbers) - len(rest) > 1):
            spread = np.ptp(np.quantile(rest, [0.1, 0.9] if extreme else [0.25, 0.75]))
            if extreme < 0 <= rest.min() or np.abs(rest - extreme).min() > max(spread, 1):
                yield _simple(extreme)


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


def _days_example(dates: Sequence[_Column]) -> list[str]:
    if not dates:
        return []
    names = [column.name for column in dates[:2]] + ["another date"] * (len(dates) == 1)
    spelt = {"date_format": dates[0].date_format} if dates[0].date_format else {}
    entry = {"days": names, **spelt, "range": [0, 365], "missing": "flag"}
    return ["# The days from one date to another can be a feature:", f"# days = {_toml(entry)}"]


def _line(column: _Column, entry: Entry) -> str:
    is_bare = re.fullmatch(r"[\w-]+", column.name, re.ASCII)
    line = f"{column.name if is_bare else _toml(column.name)} = {_toml(entry)}"
    if "other" in entry:
        line += "  # rare values could identify a patient"
    return "\n".join(
        [*(_comment(f"{show(column.name)}: {doubt}") for doubt in column.doubts), line]
    )


def _comment(text: str) -> str:
    """Wrap between words, but keep whole a setting that may be copied."""
    lines = textwrap.wrap(printable(text).replace(" = ", "\0=\0"), 98, break_on_hyphens=False)
    return "\n".join(f"# {line}" for line in lines).replace("\0", " ")


def _toml(value: Any) -> str:
    """Spell a value on one line, with nothing in it that a terminal would act on."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(part)}" for key, part in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if not isinstance(value, str):
        return str(value).lower()
    text = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return '"' + "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text) + '"'

"""What a Schema may say of a field, and the checks that list everything wrong with one."""

import dataclasses
import datetime
import difflib
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..columns.names import loose
from ..columns.text import as_number
from ..columns.vocabulary import Vocabulary
from ..errors import OptionError, show, show_some
from .expression import names_in, parse

ANY_LENGTH = -1
MAX_AXES = 8
_LINKING = ("column", "where", "take", "order", "within", "of")
_OF_FILES = ("image", "volume", "size", "mode", "window", "text", "encoder", "sha256")
DERIVING = ("years", "formula", "table", *_LINKING, "censored", *_OF_FILES)
_TAKES = ("first", "last", "min", "max", "mean", "count", "any")
_MODES = ("L", "LA", "RGB", "RGBA", "CMYK")
_KINDS = ("categories", "classes", "time", "count")


@dataclasses.dataclass(frozen=True)
class Rule:
    """One entry of `x` or `y`. docs/topics/tables.md explains each key."""

    range: Sequence[float] | None = None
    centre: float | None = None
    scale: float | None = None
    log: bool = False
    unit: str | None = None
    missing: str = "error"
    missing_codes: Sequence[float | str] = ()
    categories: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None
    other: bool = False
    days: Sequence[str] | None = None
    date_format: str | None = None
    shape: Sequence[int] | None = None
    classes: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None
    weights: str | Sequence[float] | Mapping[str, float] | None = None
    per: float | None = None
    reference: Any = None
    time: str | None = None
    event: Sequence[Any] | None = None
    horizon: float | None = None
    count: bool = False
    exposure: str | None = None
    years: Sequence[str] | None = None
    formula: str | None = None
    table: str | None = None
    column: str | None = None
    where: str | None = None
    take: str | None = None
    order: str | None = None
    within: Sequence[int] | None = None
    of: str | None = None
    censored: bool = False
    image: bool = False
    volume: bool = False
    size: Sequence[int] | None = None
    mode: str = "RGB"
    window: Sequence[float] | None = None
    text: bool = False
    encoder: str | None = None
    sha256: str | None = None

    def __post_init__(self) -> None:
        if self.is_file and self.size and not self.encoder:
            object.__setattr__(self, "shape", [len(self.mode) if self.image else 1, *self.size])

    @property
    def is_file(self) -> bool:
        """Whether a cell only stands for the array that is served."""
        return self.image or self.volume or self.text

    @property
    def is_derived(self) -> bool:
        """Whether the main table has no column for it. `days` is read where it is served."""
        return bool(self.years or self.formula or self.table)

    @property
    def inputs(self) -> list[str]:
        """The fields, or the main table's columns, that it is made of."""
        named = names_in(parse(self.formula)) if self.formula else ()
        return [*named, *(self.days or self.years or ()), *filter(None, [self.of])]

    @property
    def linked_inputs(self) -> list[str]:
        named = names_in(parse(self.where)) if self.where else ()
        return [*named, *filter(None, [self.column, self.order])]

    @property
    def kind(self) -> str:
        """One of number, array, categories, classes, time and count."""
        marks = {"array": self.shape or self.encoder} | {key: getattr(self, key) for key in _KINDS}
        return next((kind for kind, mark in marks.items() if mark), "number")

    @property
    def levels(self) -> list[str]:
        """The name of each code that a category, a class or an event may have."""
        more = ["other"] * self.other + ["missing"] * (self.missing == "flag")
        listed = list(map(str, self.categories or self.classes or ()))
        return ["no event", "event"] if self.time else listed + more * bool(self.categories)

    def columns(self, name: str) -> list[str]:
        """Return the columns that the field is read from, by the schema's names for them."""
        return [*(self.days or [name]), *filter(None, [self.time, self.exposure])]

    @property
    def is_quantity(self) -> bool:
        return self.categories is None and self.classes is None

    @property
    def scaling(self) -> tuple[float, float]:
        """The centre and the scale. Without them, the range maps to [-1, 1]."""
        low, high = self.range or (-1, 1)
        if self.log:
            low, high = 0, math.log1p(high - low)
        centre = (low + high) / 2 if self.centre is None else self.centre
        return centre, self.scale or (high - low) / 2

    @property
    def class_names(self) -> list[str]:
        return list(map(str, self.classes or ()))

    @property
    def listed_texts(self) -> list[str]:
        return [value for value, _ in self.spellings() if isinstance(value, str)]

    def feature_names(self, name: str) -> list[str]:
        """Return the names of the columns that a field without a shape is served as."""
        own = [f"{name.strip()}={value}" for value in self.categories or ()] or [name]
        more = ["other"] * self.other + ["missing"] * (self.missing == "flag")
        return own + [f"{name} ({kind})" for kind in more]

    @property
    def listing(self) -> str:
        """The key that `spellings` come from."""
        return "categories" if self.categories else "classes" if self.classes else "event"

    def spellings(self) -> list[tuple[Any, int]]:
        """Return each value that a cell may have, with the position of its class or category."""
        groups = self.categories or self.classes or self.event or ()
        if not isinstance(groups, Mapping):
            return [(value, code) for code, value in enumerate(groups)]
        listed = [(v, code) for code, values in enumerate(groups.values()) for v in values]
        taken = {loose(value) for value, _ in listed}
        names = enumerate(groups)  # a group's own name, unless it could be taken for a code
        return listed + [(n, c) for c, n in names if loose(n) not in taken and as_number(n) is None]

    def class_weights(self) -> list[float]:
        """The largest is 1, since clipping would cancel any weight above it."""
        given: Any = self.weights
        if isinstance(given, str):
            given = [1.0] * len(self.class_names)
        elif isinstance(given, Mapping):
            given = [given[name] for name in self.class_names]
        return [weight / max(given) for weight in given]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_value(value: Any) -> bool:
    return isinstance(value, str | bool) or _is_number(value)


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool)


def _list_of(test: Callable[[Any], bool], length: int | None = None) -> Callable[[Any], bool]:
    def check(values: Any) -> bool:
        fits = isinstance(values, list) and len(values) > 0 and length in (None, len(values))
        return fits and all(map(test, values))

    return check


def _is_listing(value: Any) -> bool:
    merged = isinstance(value, dict) and all(map(_list_of(_is_value), value.values()))
    return (merged or _list_of(_is_value)(value)) and len(value) > 0


def _is_classes(value: Any) -> bool:
    return _is_listing(value) and len(value) > 1


def _is_weights(value: Any) -> bool:
    numbers = list(value.values()) if isinstance(value, dict) else value
    positive = _list_of(lambda weight: _is_number(weight) and weight >= 0)
    return value == "balanced" or (positive(numbers) and max(numbers) > 0)


def _is_shape(value: Any) -> bool:
    sizes = _list_of(lambda size: type(size) is int and (size > 0 or size == ANY_LENGTH))
    return sizes(value) and len(value) <= MAX_AXES


def is_date_format(value: Any) -> bool:
    try:
        datetime.datetime.strptime(datetime.datetime.now(datetime.UTC).strftime(value), value)
    except (TypeError, ValueError, re.error):
        return False
    return "%" in value


_KEYS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "range": (lambda v: _list_of(_is_number, 2)(v) and v[0] < v[1], "[low, high], with low < high"),
    "centre": (_is_number, "a number"),
    "scale": (lambda value: _is_number(value) and value > 0, "a number above 0"),
    "log": (_is_flag, "true or false"),
    "unit": (_is_text, "a text"),
    "missing": (lambda v: v in ("error", "drop", "fill", "flag"), "error, drop, fill or flag"),
    "missing_codes": (lambda v: v == [] or _list_of(_is_value)(v), "a list of numbers or texts"),
    "categories": (_is_listing, "a list of texts or numbers, or a table of a list for each"),
    "other": (_is_flag, "true or false"),
    "days": (_list_of(_is_text, 2), "the names of two date columns"),
    "date_format": (is_date_format, 'a format such as "%d/%m/%Y"'),
    "shape": (_is_shape, f"a list of up to {MAX_AXES} sizes, with -1 for an axis that varies"),
    "classes": (_is_classes, "a list of two classes or more, or a table of a list for each"),
    "weights": (_is_weights, '"balanced", or a number of 0 or more for each class'),
    "per": (lambda value: _is_number(value) and value > 0, "a number above 0"),
    "reference": (_is_value, "one of the categories or classes"),
    "time": (_is_text, "the name of the column of follow-up times"),
    "event": (_list_of(_is_value), "a list of the values that mean an event, such as [1]"),
    "horizon": (lambda value: _is_number(value) and value > 0, "a time above 0"),
    "count": (_is_flag, "true or false"),
    "exposure": (_is_text, "the name of a column, such as that of the years followed"),
    "years": (_list_of(_is_text, 2), "the names of two date columns"),
    "formula": (_is_text, 'a text such as "weight / (height / 100) ** 2"'),
    "table": (_is_text, "the name of another table"),
    "column": (_is_text, "the name of a column of that table"),
    "where": (_is_text, "a text such as \"test == 'crea'\""),
    "take": (lambda value: value in _TAKES, f"one of {', '.join(_TAKES)}"),
    "order": (_is_text, "the name of a column of that table's dates"),
    "within": (
        lambda v: _list_of(lambda n: type(n) is int and abs(n) <= 10**6, 2)(v) and v[0] <= v[1],
        "the first and the last day, such as [-30, 0]",
    ),
    "of": (_is_text, "the name of a column of dates"),
    "censored": (_is_flag, "true or false"),
    "image": (_is_flag, "true or false"),
    "volume": (_is_flag, "true or false"),
    "text": (_is_flag, "true or false"),
    "encoder": (_is_text, 'a folder, or a name such as "facebook/dinov2-small"'),
    "sha256": (lambda v: _is_text(v) and bool(re.fullmatch("[0-9a-f]{64}", v)), "64 hex digits"),
    "size": (_list_of(lambda side: type(side) is int and 0 < side <= 4096), "sides of up to 4096"),
    "mode": (lambda value: value in _MODES, f"one of {', '.join(_MODES)}"),
    "window": (
        lambda v: _list_of(_is_number, 2)(v) and v[0] < v[1],
        "[low, high], with low < high",
    ),
}
_OF_QUANTITIES = ("range", "centre", "scale", "log", "days", "years", "censored", "image", "volume")
_NEEDS = [  # a key, and those of which it needs one
    *[("log", "range"), ("other", "categories"), ("weights", "classes"), ("table", "take")],
    *[(key, "table") for key in _LINKING],
    *[("within", "of"), ("within", "order"), ("of", "within"), ("mode", "image")],
    *[
        ("image", "size", "encoder"),
        ("text", "encoder"),
        ("encoder", "image", "text"),
        ("sha256", "encoder"),
        ("volume", "size"),
        ("size", "image", "volume"),
        ("window", "image", "volume"),
    ],
    ("date_format", "days", "years", "formula", "table"),
]
_APART = [("days", "years", "formula", "table"), ("text", "image", "volume")]
_OF_ANY_OUTCOME = ("unit", "missing", "missing_codes", "date_format", "formula", "table", *_LINKING)
_OF_DERIVED = (*_OF_ANY_OUTCOME[:1], *_OF_ANY_OUTCOME[2:], "days", "years", "censored")
_OUTCOMES = {  # the keys that each needs, those that it may have, and an example
    ("time", "event", "horizon"): ((), 'time = "days_followed", event = [1], horizon = 1825'),
    ("count",): (("exposure", "range"), 'count = true, range = [0, 100], exposure = "years"'),
}


def unknown_key(key: Any, known: Sequence[str]) -> str:
    near = difflib.get_close_matches(loose(key), known, 1)
    offer = f"Did you mean {show(near[0])}?" if near else f"The keys are: {', '.join(known)}."
    return f"there is no key {show(key)}. {offer}"


def problems_of(entry: Any, role: str) -> Iterator[str]:
    """Yield what is wrong with one entry of `x`, `y` or `derived`."""
    if not isinstance(entry, dict):
        yield f"it must be a table such as {{ range = [0, 100] }}, not {show(entry)}."
        return
    valid = {}
    for key, value in entry.items():
        if key not in (known := _OF_DERIVED if role == "derived" else list(_KEYS)):
            yield unknown_key(key, known)
        elif not _KEYS[key][0](value):
            yield f"{key} must be {_KEYS[key][1]}, not {show(value)}."
        elif value is not False or key == "reference":
            valid[key] = value
    for key, *needed in _NEEDS:
        if key in valid and not any(entry.get(one, False) is not False for one in needed):
            yield f"{key} needs {' or '.join(needed)}."
    yield from _source_problems(valid)
    yield from _conflicts(valid, role)
    stated = [key for key in _KEYS if entry.get(key, False) is not False]
    yield from _outcome_problems(stated, Rule(**valid), role)
    yield from _effect_problems(stated, Rule(**valid), role)
    yield from _listing_problems(Rule(**valid))


def _source_problems(entry: Mapping[str, Any]) -> Iterator[str]:
    pairs = [("shape", key) for key in ("years", "formula", "table", "censored")]
    if "encoder" in entry:  # whose shape is that of its vectors
        pairs = [("encoder", key) for key in ("categories", *_OF_QUANTITIES[:-2])]
    else:
        pairs += [("shape", "image"), ("shape", "volume")]
    for keys in [*_APART, *pairs]:
        if len(clash := [key for key in keys if key in entry]) > 1:
            yield f"{clash[0]} cannot go with {clash[1]}: keep one of the two."
    for key in entry.keys() & {"formula", "where"}:
        try:
            parse(entry[key])
        except OptionError as error:
            yield f"{key} {error}"
    if entry.get("take", "any") not in ("count", "any") and "column" not in entry:
        yield f"take = {show(entry['take'])} needs column."
    sides = "[depth, height, width]" if "volume" in entry else "[height, width]"
    if "size" in entry and len(entry["size"]) != sides.count(",") + 1:
        yield f"size must be {sides}."
    elif math.prod(entry.get("size", ())) > 512**3:
        yield "size must hold no more voxels than [512, 512, 512]."


def _conflicts(entry: Mapping[str, Any], role: str) -> Iterator[str]:
    listing, other = ("categories", "classes") if role == "x" else ("classes", "categories")
    if other in entry:
        yield f"a field of {role} has {listing}, and not {other}."
    elif listing in entry and (clash := [key for key in _OF_QUANTITIES if key in entry]):
        yield f"{listing} cannot go with {', '.join(clash)}: keep one of the two."
    if "shape" in entry and (clash := [key for key in ("categories", "days") if key in entry]):
        yield f"shape cannot go with {clash[0]}: keep one of the two."
    if role == "y" and "encoder" in entry:
        yield "an encoder makes features: move the field to x."
    if role == "y" and entry.get("missing") in ("fill", "flag"):
        yield 'a label is never made up: missing must be "error" or "drop".'
    elif entry.keys() & {"shape", "size", "encoder"} and entry.get("missing") == "flag":
        yield 'a field with a shape has no flag: missing must be "error", "drop" or "fill".'


def _outcome_problems(stated: Sequence[str], rule: Rule, role: str) -> Iterator[str]:
    for needed, (optional, example) in _OUTCOMES.items():
        if not (own := [key for key in stated if key in needed + optional and key != "range"]):
            continue
        if role == "x":
            yield f"{own[0]} is for an outcome: move the field to y, or remove {', '.join(own)}."
        elif absent := [key for key in needed if key not in stated]:
            yield f"{own[0]} needs {' and '.join(absent)}, as in {{ {example} }}."
        elif clash := [key for key in stated if key not in needed + optional + _OF_ANY_OUTCOME]:
            yield f"{needed[0]} cannot go with {', '.join(clash)}: keep one of the two."
    if rule.count and rule.range and rule.range[0] != 0:
        yield "the range of a count must start at 0, as in range = [0, 100]."


def _effect_problems(stated: Sequence[str], rule: Rule, role: str) -> Iterator[str]:
    if "per" in stated and (role, rule.kind) != ("x", "number"):
        yield "per gives the step of an effect, so it is for a single number in x. Remove it."
    if rule.reference is None:
        return
    if listed := list(rule.categories or rule.classes or ()):
        if str(rule.reference) not in map(str, listed):
            found = show(rule.reference)
            yield f"reference must be one of {show_some(listed)}, spelt alike, and not {found}."
    elif "categories" not in stated and "classes" not in stated:
        yield "reference needs categories or classes. List them, or remove it."


def _listing_problems(rule: Rule) -> Iterator[str]:
    values = [value for value, _ in rule.spellings()]
    if not values:
        return
    try:
        declared = Vocabulary(values, rule.listing)
    except ValueError as error:
        yield str(error)
        return
    if both := [code for code in rule.missing_codes if declared.candidates(code)]:
        yield f"{show_some(both)} is in both {declared.noun} and missing_codes."
    weights, names = rule.weights, rule.class_names
    unnamed = isinstance(weights, dict) and weights.keys() != set(names)
    if names and (unnamed or (isinstance(weights, list) and len(weights) != len(names))):
        yield f"weights must give one number to each of {show_some(names)}."

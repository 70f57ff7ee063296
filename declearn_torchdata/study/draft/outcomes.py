"""Tell a time to an event, or a count with an exposure, by the columns' names and values."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...columns.names import loose
from ...errors import option, show, show_some
from ...schema.rules import Rule
from .columns import DraftColumn, Entry, round_step

_SPAN = "time|days?|weeks?|months?|years?|yrs|duration"
_EXPOSURE = re.compile(f"exposure({_SPAN})?|(p|person|patient)({_SPAN})|({_SPAN})atrisk|py")
_FOLLOW_UP = re.compile(
    f"({_SPAN})?(of)?(follow(ed|up)|lenfol)({_SPAN})?|(fu|surv(ival)?|os|event)({_SPAN})"
    f"|({_SPAN})(toevent|observed|survived)|tte"
)
_EVENT = re.compile("death|dead|died|event|status|stat$|cens|relaps|recur|progress|fail|^d?os$")
_COUNT = re.compile(
    r"^(n|nb|num|number)[\W_]|count(?!r|y)|"
    "(visit|admission|event|case|episode|seizure|fall|exacerbation|infection|attack|death)s"
)
_NO_EVENT = re.compile(r"(\d\W*)?(alive|living|censor\w*|no(ne|t)?\b.*|n|false|event.free)")
_MOST_STATES = 3
_BEYOND_CHANCE = 10  # rows of each class


class Outcome(NamedTuple):
    """`beside` are the columns of follow-up that would give the outcome away."""

    entry: Entry
    beside: Sequence[DraftColumn] = ()


def follow_ups_of(column: DraftColumn, others: Sequence[DraftColumn]) -> list[DraftColumn]:
    """Return the columns whose names say that they hold this outcome's time followed."""
    stem = re.sub("event|status", "", column.letters) or column.letters
    patterns: list[Any] = [f"{stem}({_SPAN})|({_SPAN})(to|until)?{stem}"]
    if _COUNT.search(loose(column.key)) or _EVENT.search(column.letters):
        patterns += [_FOLLOW_UP, "time|duration", _EXPOSURE]
    return [span for pattern in patterns for span in _spans(pattern, column, others)]


def _spans(pattern: Any, column: DraftColumn, others: Sequence[DraftColumn]) -> list[DraftColumn]:
    spans = (other for other in others if other is not column and other.is_measure)
    return [span for span in spans if re.fullmatch(pattern, span.letters)]


def as_outcome(column: DraftColumn, others: Sequence[DraftColumn], persons: np.ndarray) -> Outcome:
    entry, beside = column.as_target(persons), follow_ups_of(column, others)
    exposures = _spans(_EXPOSURE, column, others)
    says_count, says_event = _COUNT.search(loose(column.key)), _EVENT.search(column.letters)
    if isinstance(entry.get("classes"), dict):  # as an event, a blank would be missing
        return Outcome(entry, beside)
    states = len(entry.get("classes", ()))
    is_status = states == 2 or (0 < states <= _MOST_STATES and says_event and not says_count)
    if is_status and beside and (event := _events(column, entry["classes"])):
        times = beside[0].present
        step = round_step(max(typical := float(np.quantile(times, 0.9)), 1e-9) / 5)
        entry = {"time": beside[0].name, "event": event}
        entry["horizon"] = _tidy(max(math.floor(typical / step), 1) * step)
        meaning = f"{show_some(event)} is taken for an event, and any other value for censoring"
    elif column.could_count and (beside := [*exposures, *beside * bool(says_count)]):
        step = round_step(max((most := float(column.present.max())) / 5, 1))
        entry = {"count": True, "range": [0, math.ceil(math.ceil(1.1 * most / step) * step)]}
        entry["exposure"], meaning = beside[0].name, "it is taken for a count"
    else:
        return Outcome(entry)
    names = list(dict.fromkeys(span.name for span in beside))
    column.doubts = [
        f"{meaning}, with {show(beside[0].name)} as the time followed. Check that this is so. "
        f"If not, edit it, or draft again with {option('exclude', names)}."
    ]
    if marks := sorted({*column.marks, *beside[0].marks}) if "count" in entry else beside[0].marks:
        entry["missing_codes"] = marks
    if marks or column.has_gaps or beside[0].has_gaps:
        entry["missing"] = "drop"
    return Outcome(entry, beside)


def repeats_outcome(column: DraftColumn, target: DraftColumn) -> bool:
    """Tell whether a column holds the target's two classes, under whatever names."""
    if not (column.distinct == target.distinct == 2) or column.has_gaps or target.has_gaps:
        return False
    counts = np.unique(column.codes * len(target.values) + target.codes, return_counts=True)[1]
    return len(counts) == 2 and counts.min() >= _BEYOND_CHANCE


def _events(column: DraftColumn, classes: Sequence[Any]) -> list[Any]:
    if not any(isinstance(value, str) for value in classes):
        return [classes[0] if column.letters in ("censored", "alive") else classes[-1]]
    events = [value for value in classes if not _NO_EVENT.fullmatch(str(loose(value)))]
    if len(events) == len(classes):
        return []
    return [v for v in classes if v not in events] if column.letters == "censored" else events


def _tidy(number: float) -> float:
    return int(rounded) if (rounded := float(f"{number:.12g}")).is_integer() else rounded


def analyses_for(outcomes: Mapping[str, Entry]) -> Iterator[tuple[str, Entry]]:
    """Yield named tables. One class or number needs none, since a prediction is the default."""
    rules = {name: Rule(**entry) for name, entry in outcomes.items()}
    predictable = [name for name, rule in rules.items() if rule.kind in ("classes", "number")]
    if len(rules) == len(predictable) == 1:
        return
    groups = [name for name, rule in rules.items() if rule.classes]
    yield "baseline", {"kind": "describe"} | ({"by": groups[0]} if groups else {})
    for number, (name, rule) in enumerate(rules.items(), 1):
        suffix = f"_{number}" * (len(rules) > 1)
        if rule.horizon:
            times = [_tidy(rule.horizon * part / 4) for part in (1, 2, 3, 4)]
            yield f"curves{suffix}", {"kind": "survival", "y": name, "times": times}
        if len(rule.class_names) <= 2:
            yield f"effects{suffix}", {"kind": "regression", "y": name}
    yield "model", {"kind": "prediction", "y": [*predictable, *rules][0]}

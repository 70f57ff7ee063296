"""The terms of a regression: each one's name, its feature, and the unit of its effect."""

import itertools
import math
import re
from typing import NamedTuple

import numpy as np

from ...privacy.core.queries.model import MAX_FEATURE, Features
from ...schema.rules import Rule
from ...schema.schema import rules_of
from ..definition import Study
from .scaling import Statistics

_SHOWS = 2.5  # standard deviations of the noise, by which a share of missing values must show


class Term(NamedTuple):
    """`share` is None for a number. `unit` is what its feature moves by, for one `per`."""

    name: str
    feature: int
    share: float | None
    unit: float = 1


def fields_in(entry: str, study: Study) -> list[str]:
    """An entry of `x` is a field, or an interaction such as "age*sex"."""
    return [entry] if entry in study.fields else [part.strip() for part in re.split("[*:]", entry)]


class Terms:
    """A level that is not declared, such as a missing value, is fitted only if it shows."""

    def __init__(
        self, study: Study, entries: list[str], statistics: Statistics, sizes: list[float]
    ):
        parts = [fields_in(entry, study) for entry in entries]
        names = list(dict.fromkeys(itertools.chain(*parts)))
        fitted, crossed = rules_of(statistics.schema, "x"), {n for p in parts if p[1:] for n in p}
        numbers = [name for name in names if study.fields[name][1].kind == "number"]
        flags = [name for name in numbers if fitted[name].missing == "flag"]
        levels = {name: study.fields[name] for name in names if name not in numbers}
        self.notes = ["A number's effect is per unit, unless another step is given."] * bool(
            numbers
        )
        self.unfitted: list[str] = []
        self._least = _SHOWS * statistics.share_noise
        by_field: dict[str, list[Term]] = {name: [] for name in names}
        scaling = np.array([(0, 1), *(fitted[name].scaling for name in numbers)], float)
        for at, name in enumerate(numbers, 1):
            rule = fitted[name]
            if name in crossed and not rule.log:  # a reader must be told where it is taken
                digits = 1 - math.floor(math.log10(2 * scaling[at, 1]))
                scaling[at, 0] = round(scaling[at, 0], digits)
            unit = math.log(2) if rule.log else rule.per or 1
            by_field[name].append(Term(name, at, None, unit / scaling[at, 1]))
            self._note(name, rule, scaling[at, 0] if name in crossed else None)
        features = itertools.count(1 + len(numbers))
        extras = {
            n: self._if_shown(f"{n}=missing", next(features), statistics.shares[f"x.{n}"][0])
            for n in flags
        }
        for name, (key, rule) in levels.items():
            shares = statistics.shares.get(key, np.maximum(sizes, 1) / np.maximum(sizes, 1).sum())
            reference, listed = (
                rule.levels.index(str(rule.reference)) if rule.reference is not None else 0,
                len(rule.categories or ()),
            )
            for code, (level, share) in enumerate(zip(rule.levels, shares, strict=True)):
                term = Term(f"{name}={level}", next(features), float(share))
                if code != reference:
                    by_field[name] += [term] if code < listed else self._if_shown(*term[:2], share)
            joins = ", which includes values with no term of their own" * (
                rule.missing == "fill" or len(by_field[name]) < len(shares) - 1
            )
            self.notes.append(f"{name} is compared with {rule.levels[reference]}{joins}.")
        width, self.pairs = next(features), list[tuple[int, int]]()
        self.listed = [term for name in names for term in by_field[name] + extras.get(name, [])]
        for first, second in {frozenset(part): part for part in parts if part[1:]}.values():
            for a, b in itertools.product(by_field[first], by_field[second]):
                share = None if a.share is None or b.share is None else a.share * b.share
                self.listed.append(
                    Term(f"{a.name}:{b.name}", width + len(self.pairs), share, a.unit * b.unit)
                )
                self.pairs.append((a.feature, b.feature))
        rest = width - len(scaling)
        self.features = Features(
            tuple(f"x.{name}" for name in numbers),
            tuple(f"x.{name}" for name in flags),
            tuple((key, len(rule.levels)) for key, rule in levels.values()),
            np.pad(scaling[:, 0], (0, rest)),
            np.pad(scaling[:, 1], (0, rest), constant_values=1),
            np.full(width, MAX_FEATURE),
        )
        self.selection = np.eye(width + len(self.pairs))[[0, *(t.feature for t in self.listed)]]

    def shares_a_reference(self) -> np.ndarray:
        """Say, for each two coefficients, whether they are levels of one field."""
        fields = [
            None,
            *(t.share is not None and re.sub("=[^:]*", "", t.name) for t in self.listed),
        ]
        return np.array([[bool(one) and one == other for one in fields] for other in fields])

    def first_whitening(self) -> np.ndarray:
        """Centre and scale each level by its share. The constant comes first, and stays 1."""
        whitening = np.eye(1 + len(self.listed))
        for at, term in enumerate(self.listed, 1):
            if term.share is not None:
                least = min(self._least / _SHOWS + 0.005, 0.5)
                share = float(np.clip(term.share, least, 1 - least))
                whitening[at, [0, at]] = np.array([-share, 1]) / math.sqrt(share * (1 - share))
        return whitening

    def _if_shown(self, name: str, feature: int, share: float) -> list[Term]:
        if share > self._least:
            return [Term(name, feature, share)]
        self.unfitted.append(name)
        return []

    def _note(self, name: str, rule: Rule, centre: float | None) -> None:
        low = rule.range[0] if rule.range else 0
        if rule.log:
            shift = f" {'+' if low < 1 else '-'} {abs(1 - low):g}" * (low != 1)
            self.notes.append(f"The effect of {name} is for a doubling of {name}{shift}.")
        elif rule.per or rule.unit:
            unit = rule.unit or "unit" + "s" * (rule.per not in (None, 1))
            self.notes.append(f"The effect of {name} is per {rule.per or 1:g} {unit}.")
        if centre is not None:
            at = math.expm1(centre) + low if rule.log else centre
            self.notes.append(
                f"A field that interacts with {name} has its own effect at {name} = {at:g}."
            )
        if rule.missing == "fill":
            self.notes.append(f"A missing {name} counts as a usual one.")

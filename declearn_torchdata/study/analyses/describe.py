"""`kind = "describe"`: the baseline table of a paper, for all persons and for each group."""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from ...errors import show, show_some
from ...privacy.core.curator import MAX_VALUES
from ...privacy.core.queries.counts import Groups
from ...privacy.core.queries.summary import Summary
from ...schema.rules import Rule
from ...schema.schema import rules_of
from ..ask import Ask
from ..definition import SITE, Study
from ..methods.distribution import Axis, Distribution
from ..methods.groups import grouping, grouping_problems
from ..methods.ratios import count, proportion
from ..results import Estimate, Figure, Result
from .base import BY, Analysis, Context

_ROUGH_SHARE = 0.2
_MAX_BINS = 100
_NUMBERS, _CODES = ("number", "count"), ("categories", "classes")
_NONE = Figure(0.0, 0.0, 0.0)


class Describe(Analysis):
    title = "Baseline characteristics"
    by: str | None = BY
    x: list[str] | None = Field(None, min_length=1, description="a list of the names of fields")

    def method(self, study: Study) -> str:
        return (
            "Numbers were described by their mean, standard deviation and quartiles, and "
            "categories by their shares, among the persons with a value"
            + f", overall and by {self.by}" * bool(self.by)
            + ". Quartiles were interpolated in a histogram, and far outliers were winsorised."
        )

    def problems(self, study: Study) -> Iterator[str]:
        found = list(grouping_problems(study, self.by))
        fit = [n for n, (_, rule) in study.fields.items() if rule.kind in _NUMBERS or rule.levels]
        for name in dict.fromkeys(self.x or ()):
            if name not in fit:
                why = "neither a number nor a category" if name in study.fields else "no field"
                found.append(f"x has {show(name)}, which is {why}. Choose among {show_some(fit)}.")
        if len(set(self.x or ())) < len(self.x or ()):
            found.append("x names a field twice. Keep one.")
        yield from found
        if not found:
            sizes = [
                len(study.fields[name][1].levels) or _MAX_BINS + 6 for name in self._names(study)
            ]
            if (sum(sizes) + len(sizes) + 1) * grouping(study, self.by).groups.size > MAX_VALUES:
                yield "the table is too large. List fewer fields in x, or make fewer groups."

    def run(self, ask: Ask, context: Context) -> Result:
        study, fitted = context.study, context.statistics.schema
        groups, names, _ = grouping(study, self.by)
        fields = {name: study.fields[name] for name in self._names(study)}
        axes = {
            name: Axis(key, rules_of(fitted, key[0])[name])
            for name, (key, rule) in fields.items()
            if not rule.levels
        }
        codes = {name: grouping(study, name).groups for name in fields if name not in axes}
        share = 1 - _ROUGH_SHARE * bool(axes)
        noise_std = ask.noise_std(share) * (2 * len(axes) + len(codes) + 1) ** 0.5
        bins = int(np.clip(0.8 * (ask.weight / len(names) / noise_std) ** (2 / 3), 4, _MAX_BINS))
        numbers = _first_look(ask, axes, bins) if axes else {}
        query = Summary(
            groups,
            tuple(number.moments for number in numbers.values()),
            (Groups(), *codes.values()),
            tuple(number.axis.histogram(number.edges, groups) for number in numbers.values()),
        )
        blocks, noise_std = _blocks(ask, query, share)
        moments, persons = {name: next(blocks).reshape(4, -1).T for name in numbers}, next(blocks)
        counts = {name: next(blocks).reshape(len(names), -1) for name in (*codes, *numbers)}
        members = {"all": slice(None)} | {name: slice(n, n + 1) for n, name in enumerate(names)}
        rows = []
        for group, own in members.items():
            noise = noise_std * len(names[own]) ** 0.5
            rows.append(Estimate("persons", "", group, count(persons[own].sum(), noise)))
            for name, (_, rule) in fields.items():
                cells = counts[name][own].sum(axis=0)
                if name in numbers:
                    sums = moments[name][own].sum(axis=0)
                    found = numbers[name].figures(sums, cells, noise)
                    missing = Distribution.missing(sums, noise)
                    rows += [Estimate(measure, name, group, at) for measure, at in found.items()]
                elif name != self.by or group == "all":
                    shares = _shares(rule, cells, noise).items()
                    rows += [Estimate("share", f"{name}={k}", group, at) for k, at in shares]
                    missing = _share(cells, -1, noise)
                else:
                    continue
                missing = missing if _may_be_missing(rule) else _NONE
                rows.append(Estimate("missing", name, group, missing))
        return Result(rows, [note for name in numbers for note in _cut(name, numbers[name])])

    def _names(self, study: Study) -> list[str]:
        kinds = {name: rule.kind for name, (key, rule) in study.fields.items() if key != SITE}
        return self.x or [name for name, kind in kinds.items() if kind in _NUMBERS + _CODES]


def _blocks(ask: Ask, query: Summary, share: float) -> tuple[Iterator[np.ndarray], float]:
    """Return the sums of each block in persons, and the noise on each."""
    sums = ask(query, share)
    sizes = [4] * len(query.moments) + [codes.size for codes in query.categories]
    sizes += [len(histogram.edges) + 1 for histogram in query.histograms]
    ends = np.cumsum(sizes[:-1], dtype=int) * query.groups.size
    return iter(np.split(sums.values / query.weight, ends)), sums.noise_std / query.weight


def _first_look(ask: Ask, axes: dict[str, Axis], bins: int) -> dict[str, Distribution]:
    histograms = tuple(axis.histogram(axis.edges, Groups()) for axis in axes.values())
    blocks, noise_std = _blocks(ask, Summary(Groups(), (), (), histograms), _ROUGH_SHARE)
    return {n: Distribution(a, next(blocks), noise_std, ask.weight, bins) for n, a in axes.items()}


def _may_be_missing(rule: Rule) -> bool:
    return rule.missing in ("fill", "flag")


def _shares(rule: Rule, counts: np.ndarray, noise_std: float) -> dict[str, Figure]:
    present = counts[: len(counts) - _may_be_missing(rule)]
    levels = rule.levels[: len(present)]
    return {level: _share(present, n, noise_std) for n, level in enumerate(levels)}


def _share(counts: np.ndarray, cell: int, noise_std: float) -> Figure:
    return proportion(counts[cell], counts.sum(), noise_std**2, (len(counts) - 1) * noise_std**2)


def _cut(name: str, number: Distribution) -> Iterator[str]:
    low, high = number.window
    if low > number.axis.low or high < number.axis.high:
        yield f"The mean and SD of {name} take its values as lying from {low:.4g} to {high:.4g}."

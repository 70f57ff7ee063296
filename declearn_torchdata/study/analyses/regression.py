"""`kind = "regression"`: odds, hazard and rate ratios, or mean differences, with intervals."""

import math
from collections.abc import Iterator

import numpy as np
from pydantic import Field

from ...errors import show, show_some
from ...privacy.core.queries.counts import Groups, Histogram
from ...privacy.core.queries.regression import Hazard, Mean, Odds, Rate
from ...schema.rules import Rule
from ...schema.schema import rules_of
from ..ask import Ask
from ..definition import SITE, Study
from ..methods.intervals import Z
from ..methods.newton import Newton, Start
from ..methods.outcome import shown_shares
from ..methods.rows_per_person import rows_in_words
from ..methods.scaling import Statistics
from ..methods.terms import Terms, fields_in
from ..results import Estimate, Figure, Result
from .base import OUTCOME, Analysis, Context, outcome_of, outcome_problems, share_of

MAX_TERMS = 200
_MOSTLY, _FARTHEST = 0.75, 1e6  # a share of the persons, and a number of scales
_START_SHARE = 0.03
_MAX_SPANS = 30
_MODELS = {
    "classes": ("odds_ratio", "Odds ratios", "logistic regression"),
    "time": ("hazard_ratio", "Hazard ratios", "a piecewise-exponential proportional hazards model"),
    "count": ("rate_ratio", "Rate ratios", "Poisson regression"),
    "number": ("difference", "Mean differences", "linear regression"),
}


class Regression(Analysis):
    title = "Regression"
    weighs_rows = True
    share: float = share_of(3)
    y: str | None = OUTCOME
    x: list[str] | None = Field(
        None, min_length=1, description='a list of fields, such as ["age", "site", "age*sex"]'
    )

    def entries(self, study: Study) -> list[str]:
        fields = rules_of(study.schema, "x").items()
        return self.x or [name for name, rule in fields if rule.kind in ("number", "categories")]

    def method(self, study: Study) -> str:
        name, rule = outcome_of(study, self.y)
        _, measures, model = _MODELS[rule.kind]
        return (
            f"{measures} for {name} were estimated in all persons by {model} on "
            f"{', '.join(self.entries(study))}, each adjusted for the others, with unusual rows "
            "weighed down. Their sandwich intervals allow for the privacy noise, for "
            "overdispersion and for several rows per person."
        )

    def problems(self, study: Study) -> Iterator[str]:
        yield from (found := list(outcome_problems(study, self.y, tuple(_MODELS))))
        if not found and len(outcome_of(study, self.y)[1].class_names) > 2:
            yield "odds ratios need two classes. Merge some: classes = { no = [0], yes = [1, 2] }."
        usable = {SITE: study.fields[SITE][1]} | rules_of(study.schema, "x")
        usable = {name: r for name, r in usable.items() if r.kind in ("number", "categories")}
        count = 0
        for entry in self.entries(study):
            names = fields_in(entry, study)
            if odd := [name for name in names if name not in usable]:
                yield f"x has {show(odd[0])}, which is not one of {show_some(usable, 20)}."
            elif len(set(names)) != len(names) or len(names) > 2:
                yield f'x has {show(entry)}, but an interaction is of two fields, as in "age*sex".'
            elif logged := [name for name in names if usable[name].log and usable[name].per]:
                yield f"{show(logged[0])} has log, so its effect is per doubling. Remove per."
            else:
                count += math.prod(max(len(usable[name].levels) - 1, 1) for name in names)
        if count > MAX_TERMS or not self.entries(study):
            yield f"it has {count} terms, and takes from 1 to {MAX_TERMS}. List the fields in x."

    def run(self, ask: Ask, context: Context) -> Result:
        study, statistics = context.study, context.statistics
        name, rule = outcome_of(study, self.y)
        sizes = [ask.sites.sizes.get(site, 0) for site in study.sites]
        terms = Terms(study, self.entries(study), statistics, sizes)
        start = _STARTS[rule.kind](ask.part(_START_SHARE), name, statistics)
        rest = ask.part(1 - _START_SHARE * (rule.kind != "classes"))
        solution, measure = Newton(rest, terms, start).solve(), _MODELS[rule.kind][0]
        found = dict.fromkeys(terms.unfitted, (0.0, math.inf))
        for term, value, error in zip(terms.listed, *solution, strict=True):
            found[term.name] = value * term.unit, error * term.unit
        table = []
        for name in [*(term.name for term in terms.listed), *terms.unfitted]:
            value, error = found[name]
            ends = np.array(
                [value if error < math.inf else math.nan, value - Z * error, value + Z * error]
            )
            with np.errstate(over="ignore"):
                ends = ends * start.family.scale if isinstance(start.family, Mean) else np.exp(ends)
            table.append(Estimate(measure, name, "all", Figure(*ends.tolist())))
        notes = [" ".join(terms.notes)]
        if unknown := [term for term, (_, error) in found.items() if error == math.inf]:
            notes.append(f"The data cannot support {', '.join(unknown)} through the noise.")
        return Result(table, notes + [rows_in_words(ask.max_rows)] * (study.unit == "person"))


def _rule(statistics: Statistics, name: str) -> Rule:
    return rules_of(statistics.schema, "y")[name]


def _odds(ask: Ask, name: str, statistics: Statistics) -> Start:
    rule = _rule(statistics, name)
    event = 1 if rule.reference is None else 1 - rule.levels.index(str(rule.reference))
    risk = statistics.class_shares(f"y.{name}")[event]
    rare, intercept = min(risk, 1 - risk), math.log(risk / (1 - risk))
    events = ask.weight * rare / (1 - rare)
    return Start(Odds(f"y.{name}", event), intercept, events, min(0.35 + rare, 0.6), 1 - rare)


def _mean(ask: Ask, name: str, statistics: Statistics) -> Start:
    rule = _rule(statistics, name)
    (centre, scale), low = rule.scaling, rule.range[0] if rule.log and rule.range else None
    if low is not None:
        centre, scale = math.expm1(centre) + low, math.exp(centre) * math.expm1(scale)
    offsets = np.sinh(0.4 * np.arange(-30, 31))
    values, (least, most) = centre + scale * offsets, rule.range or (-math.inf, math.inf)
    offsets, values = (part[(values > least) & (values < most)] for part in (offsets, values))
    found = ask(Histogram(f"y.{name}", values if low is None else np.log1p(values - low)), 1)
    above, below = found.values[:0:-1].cumsum(), found.values[:-1].cumsum()
    few = 2 * ask.noise_std(1 / _START_SHARE)
    ends = np.r_[(least - centre) / scale, offsets, (most - centre) / scale]
    near = found.values[(ends[:-1] > -0.5) & (ends[1:] < 0.5)].sum()
    alike = float(np.clip((near - 2 * found.noise_std) / ask.weight, 0, 1))
    worst = max(
        min(_reach(offsets[::-1], above, found.noise_std, few, alike), (most - centre) / scale),
        min(_reach(-offsets, below, found.noise_std, few, alike), (centre - least) / scale),
    )
    worst = min(worst, _FARTHEST)
    return Start(Mean(f"y.{name}", low, centre, scale, 0), 0, ask.weight, 1, worst)


def _reach(
    distances: np.ndarray, beyond: np.ndarray, noise_std: float, few: float, alike: float
) -> float:
    """Follow a tail from the last point that shows to where a `few` persons would be beyond it.

    A residual must not be cut short of that, or a skewed outcome's difference is not one of means.
    The more persons are `alike`, as when most costs are 0, the more of the mean lies in the tail.
    If they are most, and the tail's fall does not show, only the field's range can bound it.
    """
    shows = (beyond > 3 * noise_std * np.sqrt(np.arange(1, len(beyond) + 1))) & (distances > 0)
    if not shows.any():
        return math.inf if alike > _MOSTLY else 0
    last = int(shows.argmax())
    inner = min(
        last + int(np.append(beyond[last:] > 3 * beyond[last], True).argmax()), len(beyond) - 1
    )
    if alike > _MOSTLY and distances[inner] <= 0:
        return math.inf
    decay = (distances[last] - max(distances[inner], 0)) / math.log(
        max(beyond[inner] / beyond[last], 2)
    )
    reach = distances[last] + decay * math.log(max(beyond[last] / few, 1))
    return float(reach * (1 + 2 * max(alike - 0.5, 0)))


def _rate(ask: Ask, name: str, statistics: Statistics) -> Start:
    """Neither a count's size nor an exposure's unit is known, so both are looked for."""

    def rough_mean(key: str, edges: np.ndarray) -> float:
        return float(np.append(edges, edges[-1]) @ shown_shares(ask, key, edges, 0.5))

    rule = _rule(statistics, name)
    count = 0.8 * rough_mean(f"y.{name}", np.append(0, 2.0 ** np.arange(0, 20, 1.5)))
    count = float(np.clip(count, min(ask.noise_std() / ask.weight, 1), (rule.range or (0, 1e9))[1]))
    exposure = 0.7 * rough_mean(f"exposure.{name}", 4.0 ** np.arange(-5, 12)) or 1
    family = Rate(f"y.{name}", f"exposure.{name}", 1, 0)
    intercept = math.log(count / (exposure if rule.exposure else 1))
    return Start(family, intercept, ask.weight * min(2 * count, 1), 1, count)


def _hazard(ask: Ask, name: str, statistics: Statistics) -> Start:
    """Cut the follow-up into spans with about as many events each, and guess a rate for each."""
    horizon = _rule(statistics, name).horizon or 1
    bins = int(np.clip(math.sqrt(ask.weight / ask.noise_std()), 3, 64))
    grid = horizon * np.linspace(0, 1, bins + 1) ** 2
    found = ask(Histogram(f"time.{name}", grid[1:-1], Groups(f"y.{name}", 2)), 1)
    counts = found.values.reshape(2, -1)
    events, sizes = max(counts[1].sum(), found.noise_std, 1), np.diff(grid) / horizon
    smooth = counts.clip(0) + found.noise_std * sizes * math.sqrt(bins) / 2 + 1e-9
    event_curve, exit_curve = (
        np.append(0, c.cumsum() / c.sum()) for c in (smooth[1], smooth.sum(0))
    )
    count = int(np.clip(events / (20 * ask.noise_std(1 / _START_SHARE) + 5), 2, _MAX_SPANS))
    ends = np.interp(np.arange(count + 1) / count, event_curve, grid)
    followed = np.append(0, (np.diff(grid) * (1 - (exit_curve[1:] + exit_curve[:-1]) / 2)).cumsum())
    rates = (
        events / count / ask.weight / np.diff(np.interp(ends, grid, followed)).clip(1e-9 * horizon)
    )
    family = Hazard(f"y.{name}", f"time.{name}", ends[1:], rates, 2)
    bend = float(np.clip(2.5 * events / ask.weight, 0.7, 1.5))
    return Start(family, 0, events, bend, spans=np.full(count, 1 / count))


_STARTS = {"classes": _odds, "number": _mean, "count": _rate, "time": _hazard}

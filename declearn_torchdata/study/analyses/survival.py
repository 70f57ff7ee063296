"""`kind = "survival"`: a curve for each group, its summaries, and a comparison of the groups."""

import math
from collections.abc import Iterator
from typing import Annotated

import numpy as np
from pydantic import Field

from ...errors import show
from ...privacy.core.queries.counts import Groups, Histogram
from ...privacy.core.queries.follow_up import COUNT_WEIGHT, OFFSET_WEIGHT, FollowUp
from ..ask import Ask
from ..definition import Study
from ..methods.groups import grouping, grouping_problems
from ..methods.life_table import LifeTable
from ..methods.ratios import count
from ..results import Estimate, Figure, Result
from .base import BY, OUTCOME, Analysis, Context, outcome_of, outcome_problems

_LAYOUT_SHARE, _CURVE_SHARE, _AT_RISK_SHARE = 0.04, 0.86, 0.1
_MAX_TIMES = 30


class Survival(Analysis):
    title = "Survival"
    needs_statistics = False
    y: str | None = OUTCOME
    by: str | None = BY
    times: list[Annotated[float, Field(gt=0)]] | None = Field(
        None,
        min_length=1,
        max_length=_MAX_TIMES,
        description=f"a list of up to {_MAX_TIMES} times above 0, such as [365, 730]",
    )

    def method(self, study: Study) -> str:
        name, rule = outcome_of(study, self.y)
        compared = (
            f" Each group of {self.by} was compared with the reference by a Mantel-Haenszel hazard "
            "ratio and by the difference in restricted mean survival."
        )
        return (
            f"Survival ({name}) up to {_term(rule.horizon or 0)} ({rule.time}) was estimated by a "
            "life table, with pointwise intervals from Greenwood's variance plus that of the noise."
        ) + compared * bool(self.by)

    def problems(self, study: Study) -> Iterator[str]:
        yield from grouping_problems(study, self.by)
        if found := list(outcome_problems(study, self.y, ("time",))):
            yield from found
            return
        name, rule = outcome_of(study, self.y)
        if self.by == name:
            yield f"by is {show(name)}, the outcome itself. Choose a field known at the start."
        if (last := max(self.times or [0])) > (horizon := rule.horizon or 0):
            yield (
                f"times has {_term(last)}, beyond the horizon of {show(name)}, which is "
                f"{_term(horizon)}. Remove that time, or raise the horizon."
            )

    def run(self, ask: Ask, context: Context) -> Result:
        name, rule = outcome_of(context.study, self.y)
        groups, names, reference = grouping(context.study, self.by)
        time, horizon = f"time.{name}", float(rule.horizon or 0)
        times = np.unique(np.array(self.times or _round_times(horizon), float))
        ends = _bin_ends(ask, time, horizon, times, groups.size)
        sums = ask(FollowUp(time, f"y.{name}", ends, groups), _CURVE_SHARE)
        counts, offsets = (
            part.reshape(groups.size, -1)
            for part in np.split(sums.values, [-len(ends) * len(names)])
        )
        noises = sums.noise_std / COUNT_WEIGHT, sums.noise_std / OFFSET_WEIGHT
        tables = [
            LifeTable(ends, own / COUNT_WEIGHT, shifts / OFFSET_WEIGHT, noises)
            for own, shifts in zip(counts, offsets, strict=True)
        ]
        rows, curves, notes = [], [], []
        for group, table, at_risk in zip(
            names, tables, _at_risk(ask, time, times, groups), strict=True
        ):
            points = dict(zip(table.edges, table.survival, strict=True))
            curves += [Estimate("survival", _term(t), group, at) for t, at in points.items()]
            rows += [Estimate("survival", _term(t), group, points[t]) for t in times]
            rows += [Estimate("at_risk", _term(t), group, at) for t, at in at_risk]
            summaries = {"median": table.median(), "restricted_mean": table.restricted_mean()}
            if table is not (other := tables[reference]):
                summaries["hazard_ratio"] = table.hazard_ratio(other)
                summaries["restricted_mean_difference"] = _difference(
                    summaries["restricted_mean"], other.restricted_mean()
                )
            rows += [Estimate(measure, "", group, found) for measure, found in summaries.items()]
            if table.known < len(ends):
                notes.append(
                    f"In the group {group}, too few are at risk after time "
                    f"{table.edges[table.known]:g} to show through the noise, so its band opens."
                )
        notes += [f"Groups are compared with {names[reference]}."] * (len(names) > 1)
        return Result(rows, notes, curves=curves)


def _term(time: float) -> str:
    return np.format_float_positional(time, trim="-")


def _round_times(horizon: float) -> list[float]:
    """Return up to five round times and the horizon. A horizon in years of days gets years."""
    years = horizon / 365
    unit = 365 if years >= 2 and abs(years - round(years)) < 0.001 * years else 1
    power = 10.0 ** math.floor(math.log10(horizon / unit / 5.1))
    step = next(n * power for n in (1, 2, 5, 10) if 5.1 * n * power * unit >= horizon)
    step = max(step, 1) * unit if unit > 1 else step
    return [float(f"{n * step:.6g}") for n in range(1, 6) if n * step < 0.95 * horizon] + [horizon]


def _bin_ends(ask: Ask, time: str, horizon: float, times: np.ndarray, groups: int) -> np.ndarray:
    """Space the bins half by persons and half by time. More bins mean less bias, but more noise."""
    bins = int(np.clip(0.5 * (ask.weight / groups / ask.noise_std(_CURVE_SHARE)) ** 0.5, 6, 60))
    grid = horizon * np.linspace(0, 1, 17) ** 2
    rough = ask(Histogram(time, np.nextafter(grid[1:], 0)), _LAYOUT_SHARE)
    mass = (rough.values[:-1] - rough.noise_std).clip(0) + rough.noise_std * np.diff(grid) / horizon
    place = (np.append(0, mass.cumsum()) / mass.sum() + grid / horizon) * bins / 2
    fixed, free = np.append(times, horizon), np.arange(1, bins)
    free = free[np.abs(free[:, None] - np.interp(fixed, grid, place)).min(axis=1) > 0.5]
    spans = np.interp(free[:, None] + [-0.5, 0.5], place, grid)
    return np.union1d(fixed, [_roundest(low, high) for low, high in spans.tolist()])


def _roundest(low: float, high: float) -> float:
    """Times tie at round numbers, and a tie on an edge is counted exactly."""
    digits = range(-math.ceil(math.log10(high)), 330)
    return next(end for n in digits if low <= (end := round((low + high) / 2, n)) <= high)


def _at_risk(
    ask: Ask, time: str, times: np.ndarray, groups: Groups
) -> Iterator[list[tuple[float, Figure]]]:
    """Yield each group's persons who are followed at least until 0 and until each time."""
    sums = ask(Histogram(time, np.nextafter(times, 0), groups), _AT_RISK_SHARE)
    for own in sums.values.reshape(groups.size, -1):
        yield [
            (start, count(own[n:].sum(), sums.noise_std * (len(own) - n) ** 0.5))
            for n, start in enumerate([0, *times])
        ]


def _difference(one: Figure, other: Figure) -> Figure:
    """Combine the margins of two independent figures, as Newcombe does."""
    value = one.value - other.value
    below = math.hypot(one.value - one.low, other.high - other.value)
    above = math.hypot(one.high - one.value, other.value - other.low)
    return Figure(value, value - below, value + above)

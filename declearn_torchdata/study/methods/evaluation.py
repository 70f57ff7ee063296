"""Measure a model, in everybody and in each subgroup.

Whether a figure is shown follows from earlier counts and the noise's size, and never from the sums
that it is made of. Otherwise the figures that are shown would be a biased choice.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from ...privacy.core.queries.counts import Groups
from ...privacy.core.queries.evaluation import (
    COUNT_WEIGHT,
    Errors,
    Placements,
    Risks,
    Scores,
    Timing,
    Totals,
)
from ...privacy.core.queries.predictors import Constant, Predictor
from ...privacy.core.queries.targets import Classes, Counts, Quantity, Target
from ..ask import Ask, NoisySum
from ..definition import SITE
from ..results import Estimate, Figure
from . import intervals
from .groups import Grouping
from .risk_table import RiskTable, with_ends
from .scaling import Statistics

Figures = dict[tuple[str, str], Figure | None]  # by measure and term
_EDGES_SHARE, _CAP_SHARE = 0.04, 0.12
_SUBGROUPS = 0.6  # the budget for one field's subgroups, over that for everybody
_BINS = (4, 32)
_USUAL_ERRORS = 3  # in the target's scales
_FEWEST = 5  # persons, and also standard deviations of the noise on their count


class Evaluation:
    """`table`, `curves`, `cap` and `sites` are filled by `run`. An error counts up to `cap`."""

    def __init__(self, ask: Ask, statistics: Statistics, target: Target, model: Predictor) -> None:
        self._ask, self._statistics, self._target, self._model = ask, statistics, target, model
        self.table, self.curves = list[Estimate](), list[Estimate]()
        self.cap: float | None = None

    def point(self, share: float) -> tuple[Figure | None, tuple[str, ...]]:
        """Return a point of a learning curve, and the sites that it is from."""
        sums = self._ask(Errors(self._model, self._target, cap := self._usual_cap), share)
        figure = next(iter(self._of_errors(sums, cap).values()))
        return figure if _shows(sums.weight, sums.noise_std) else None, sums.sites

    def run(
        self, share: float, by: Sequence[Grouping] = (), thresholds: Sequence[float] = ()
    ) -> None:
        ask, target = self._ask.part(share), self._target
        is_risk = isinstance(target, Classes) and len(target.weights) == 2
        if is_risk:
            edges, ask = self._find_edges(ask), ask.part(1 - _EDGES_SHARE)
        elif not isinstance(target, Classes):
            self.cap, ask = self._find_cap(ask, target), ask.part(1 - _CAP_SHARE)
        # A field whose groups are all too small to be shown gets no budget.
        paid = [one for one in by if any(self._are_shown(_part(ask, one, len(by)), one))]
        found: list[Figures] = []
        for grouping in [everybody := Grouping(Groups(), ["all"]), *by]:
            own = _part(ask, grouping, len(paid))
            if grouping not in (everybody, *paid):
                found = [dict.fromkeys(found[0])] * len(grouping.names)
            elif is_risk:
                found = self._risks(own, grouping, edges, thresholds)
            else:
                found = self._errors(own, grouping.groups)
            shown = self._are_shown(own, grouping)
            for name, figures, is_shown in zip(grouping.names, found, shown, strict=True):
                self.table += [
                    Estimate(*key, name, one if is_shown else None) for key, one in figures.items()
                ]

    def _are_shown(self, ask: Ask, grouping: Grouping) -> list[bool]:
        sizes = self._sizes(grouping.groups)
        return [_shows(ask.weight * size, ask.noise_std(0.3)) for size in sizes]

    def _sizes(self, groups: Groups) -> np.ndarray:
        """Return each group's share of the persons, as known before. A site that left has none."""
        sites = self._ask.sites
        sizes = np.array([sites.sizes.get(name, 0) for name in sites.names])
        is_there = np.array([name not in self._ask.absent for name in sites.names])
        if groups.field != SITE:
            sizes = self._statistics.shares.get(str(groups.field), np.ones(groups.size))
            sizes = np.append(sizes, 1 - sizes.sum())[: groups.size]  # the rest have no level
            is_there = np.ones(groups.size)
        return is_there * sizes.clip(0) / max(sizes.clip(0).sum(), 1e-9)

    def _errors(self, ask: Ask, groups: Groups) -> list[Figures]:
        target, cap = self._target, self.cap or 1
        has_totals = isinstance(target, Counts) or (
            isinstance(target, Quantity) and target.log and target.range[0] >= 0
        )
        own = _by_group(
            ask(Errors(self._model, target, cap, groups), 0.75 - 0.25 * has_totals), groups
        )
        plain = _by_group(ask(Errors(self._baseline, target, cap, groups), 0.25), groups)
        found = [self._of_errors(sums, cap) for sums in own]
        for figures, sums in zip(found, plain, strict=True):
            (measure, _), figure = next(iter(self._of_errors(sums, cap).items()))
            figures[f"baseline_{measure}", ""] = figure
        if has_totals and not isinstance(target, Classes):
            totals = _by_group(ask(Totals(self._model, target, cap, groups), 0.25), groups)
            for figures, sums in zip(found, totals, strict=True):
                figures["observed_expected", ""] = intervals.observed_expected(sums)
        return found

    def _of_errors(self, sums: NoisySum, cap: float) -> Figures:
        if isinstance(self._target, Classes) and self._target.censoring:
            return {("brier", ""): intervals.mean(sums, intervals.MEAN)}
        if isinstance(self._target, Classes):
            right = intervals.mean(sums._replace(values=sums.values[::2]), np.array([1, 0]))
            return {("accuracy", ""): right}
        square = intervals.mean(sums, intervals.SQUARE)
        mae = Figure(*(cap * end for end in intervals.mean(sums, intervals.MEAN, square.high)))
        return {("mae", ""): mae, ("rmse", ""): Figure(*(cap * end**0.5 for end in square))}

    def _risks(
        self, ask: Ask, grouping: Grouping, edges: np.ndarray, thresholds: Sequence[float]
    ) -> list[Figures]:
        model, target, groups, outcome = (
            self._model,
            self._target,
            grouping.groups,
            self._statistics.outcome,
        )
        assert isinstance(target, Classes)
        step = min(round(groups.size ** (2 / 3)), (len(edges) - 1) // 2)
        edges = np.union1d(edges[step // 2 :: step], special.logit(thresholds))
        histogram = ask(Risks(model, target, edges, groups), 0.4)
        cells = histogram.values.reshape(2, groups.size, 2, -1).swapaxes(0, 1)
        shares = np.array([list(map(_tidied, own[0])) for own in cells])
        lines = np.array([[1 - _cumulative(own[1]), _cumulative(own[0])] for own in shares])
        query = Placements(model, target, with_ends(edges), np.vstack(list(lines)), groups)
        placements = _by_group(ask(query, 0.51), groups)
        if outcome and target.censoring:
            cuts = np.array([np.interp(0.5, _cumulative(own[1]), query.edges) for own in shares])
            last = _by_group(
                ask(Timing(model, target, outcome.middle, cuts, groups), 0.09), groups, 1
            )
        else:
            last = _by_group(ask(Errors(model, target, 1, groups), 0.09), groups)
        classes, found = self._statistics.class_shares(target.field), []
        for n, (name, size) in enumerate(zip(grouping.names, self._sizes(groups), strict=True)):
            own = placements[n]
            variance = 3 * own.noise_std**2 if own.sites == histogram.sites else math.inf
            totals = own.values.reshape(3, 2).sum(axis=0), variance
            table = RiskTable(
                edges, cells[n], histogram.noise_std, totals, outcome.doubt if outcome else 0
            )
            auc = intervals.auc(histogram.noise_std / COUNT_WEIGHT, shares[n], own)
            prevalence, rare = table.prevalence(), own.weight * size * classes.min()
            ranking = {"auc": auc, "calibration_slope": table.slope()}
            if target.censoring:
                figures: Figures = {}
                ranking["c_index"] = intervals.c_index(auc, prevalence, last[n])
            else:
                figures = self._of_errors(last[n], 1)
                rest = Figure(1 - prevalence.value, 1 - prevalence.high, 1 - prevalence.low)
                figures["baseline_accuracy", ""] = prevalence if classes.argmax() else rest
            is_shown = _shows(rare, own.noise_std)
            figures |= {
                (measure, ""): one if is_shown else None for measure, one in ranking.items()
            }
            figures["observed_expected", ""] = table.observed_expected() if is_shown else None
            figures |= {("prevalence", ""): prevalence, ("brier", ""): table.brier()}
            figures["baseline_brier", ""] = intervals.variance_of(prevalence)
            for threshold in thresholds:
                for measure, one in table.at_threshold(special.logit(threshold)).items():
                    figures[measure, f"{threshold:g}"] = one if is_shown else None
            points = int(np.clip(rare / (4 * histogram.noise_std + 10), 3, 10))
            self.curves += [
                Estimate("calibration", repr(risk), name, one)
                for risk, one in table.calibration(points)
                if is_shown
            ]
            found.append(figures)
        return found

    @property
    def _baseline(self) -> Constant:
        """It gives everybody the commonest class, or about the usual amount."""
        outcome, target = self._statistics.outcome, self._target
        if isinstance(target, Classes):
            return Constant(np.log(self._statistics.class_shares(target.field)))
        if outcome:
            return Constant(np.array([outcome.log_rate]))
        assert isinstance(target, Quantity) and isinstance(
            here := self._statistics.target(target.field[2:]), Quantity
        )
        return Constant(np.array([(here.centre - target.centre) / target.scale]))

    @property
    def _usual_cap(self) -> float:
        """An error that few should pass, as far as the target's scale tells."""
        if isinstance(target := self._target, Classes):
            return 1.0
        if isinstance(target, Counts):
            return max(target.mean * target.bound, 1)
        ends = target.in_own_unit(target.centre + target.scale * _USUAL_ERRORS * np.arange(-1, 2))
        return max(float(np.diff(ends).max()), (target.range[1] - target.range[0]) * 1e-9)

    def _find_cap(self, ask: Ask, target: Quantity | Counts) -> float:
        """Return a bound that is well above every error that shows through the noise."""
        edges = self._usual_cap * 2.0 ** np.arange(-1, 8)
        counts = ask(Scores(self._model, target, edges), _CAP_SHARE)
        tops = np.append(2 * edges, math.inf)[counts.values > 3 * counts.noise_std + 0.5]
        widest = 4 * edges[-1] if isinstance(target, Counts) else target.range[1] - target.range[0]
        return float(min(tops.max(initial=self._usual_cap), widest))

    def _find_edges(self, ask: Ask) -> np.ndarray:
        assert isinstance(target := self._target, Classes)
        bins = int(np.clip((0.4 * ask.weight / ask.noise_std(0.1)) ** (2 / 3), *_BINS))
        levels = (
            1 - np.cos(np.linspace(0, np.pi, bins + 1)[1:-1])
        ) / 2  # a rare class is at an end
        masses = np.log(self._statistics.class_shares(target.field) * target.weights.clip(1e-9))
        edges = masses[1] - masses[0] + 1.2 * special.logit(levels)
        for _ in range(2):  # move the edges to where the scores are
            found = ask(Scores(self._model, target, edges), _EDGES_SHARE / 2)
            counts = np.maximum(found.values, 0) + found.noise_std / 4
            edges = np.interp(levels, _cumulative(counts / counts.sum()), with_ends(edges))
        return edges


def _part(ask: Ask, grouping: Grouping, fields: int) -> Ask:
    field = grouping.groups.field
    own = ask.part((_SUBGROUPS if field else 1) / (1 + _SUBGROUPS * fields))
    return dataclasses.replace(own, own_noise=own.own_noise or field == SITE)


def _shows(persons: float, noise_std: float) -> bool:
    return persons >= _FEWEST * max(noise_std, 1)


def _by_group(sums: NoisySum, groups: Groups, blocks: int = 3) -> list[NoisySum]:
    values = sums.values.reshape(blocks, groups.size, -1)
    return [sums._replace(values=values[:, n].ravel()) for n in range(groups.size)]


def _cumulative(shares: np.ndarray) -> np.ndarray:
    return np.append(0, shares.cumsum())


def _tidied(counts: np.ndarray) -> np.ndarray:
    """Return the nearest shares that are not negative, for the same total."""
    total, falling = max(counts.sum(), 1), np.sort(counts)[::-1]
    cut = ((falling.cumsum() - total) / np.arange(1, len(counts) + 1)).max()
    return np.maximum(counts - cut, 0) / total

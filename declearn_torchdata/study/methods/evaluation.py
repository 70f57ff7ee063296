"""Measure a model on the held-out persons.

Whether a figure is shown follows from earlier counts and the noise's size, and never from the sums
that it is made of. Otherwise the figures that are shown would be a biased choice.
"""

import math

import numpy as np

from ...privacy.core.queries.evaluation import Errors, Placements, Scores
from ...privacy.core.queries.model import Classes, Network, OwnModel, Quantity
from ..ask import Ask, NoisySum
from ..results import Estimate, Figure, Round
from . import intervals
from .scaling import Statistics

Model = Network | OwnModel
_CURVE_SHARE = 0.12
_TWO_CLASSES = {"errors": 0.16, "edges": 0.05, "histogram": 0.12, "placements": 0.55}
_ERROR_HISTOGRAM = 0.13
_BINS = (4, 32)
_USUAL_ERRORS = 3  # in the target's scales
_FEWEST = 5  # persons, and also standard deviations of the noise on their count


class Evaluation:
    def __init__(
        self, ask: Ask, statistics: Statistics, y: str, rounds: int, points: int = 10
    ) -> None:
        self._ask, self._statistics, self._target = ask, statistics, statistics.target(y)
        points = min(rounds, points)
        self.curve_rounds = [-(-rounds * point // points) for point in range(1, points + 1)]
        self._sums: list[NoisySum] = []

    def measured(self, trained: Round, model: Model) -> Round:
        """Add a point of the curve. A site that is missing from it is missing from the round."""
        found = self._errors(model, self._usual_cap, _CURVE_SHARE / len(self.curve_rounds))
        sites = tuple(site for site in trained.sites if site in self._sums[-1].sites)
        return Round(sites, True, next(iter(found.values())))

    def in_words(self, point: Figure | None) -> str:
        if point and isinstance(self._target, Quantity):
            return f"held-out error about {point.value:.3g}"
        return f"held-out accuracy about {point.value:.0%}" if point else ""

    def results(self, model: Model) -> tuple[list[Estimate], float | None, tuple[str, ...]]:
        """Return the table, the cap on an error, and the sites that are in all of it."""
        self._sums, target, cap = [], self._target, None
        if isinstance(target, Quantity):
            cap = self._cap(model, target)
            found = self._errors(model, cap, 1 - _CURVE_SHARE - _ERROR_HISTOGRAM)
        elif len(target.weights) == 2:
            found = self._errors(model, 1, _TWO_CLASSES["errors"])
            found["auc"] = self._auc(model, target)
        else:
            found = self._errors(model, 1, 1 - _CURVE_SHARE)
        sites = set.intersection(*(set(one.sites) for one in self._sums))
        return [Estimate(name, "", "all", one) for name, one in found.items()], cap, tuple(sites)

    def _sum(self, query: Errors | Scores | Placements, share: float) -> NoisySum:
        self._sums.append(self._ask(query, share))
        return self._sums[-1]

    def _errors(self, model: Model, cap: float, share: float) -> dict[str, Figure | None]:
        sums = self._sum(Errors(model, self._target, cap), share)
        is_shown = sums.weight >= _FEWEST * max(sums.noise_std, 1)
        if isinstance(self._target, Classes):
            right = intervals.mean(sums._replace(values=sums.values[::2]), np.array([1, 0]))
            return {"accuracy": right if is_shown else None}
        square = intervals.mean(sums, intervals.SQUARE)
        mae = Figure(*(cap * end for end in intervals.mean(sums, intervals.MEAN, square.high)))
        rmse = Figure(*(cap * end**0.5 for end in square))
        return {"mae": mae if is_shown else None, "rmse": rmse if is_shown else None}

    @property
    def _usual_cap(self) -> float:
        """An error that few should pass, as far as the target's scale tells."""
        if isinstance(target := self._target, Classes):
            return 1.0
        ends = target.in_own_unit(target.centre + target.scale * _USUAL_ERRORS * np.arange(-1, 2))
        return max(float(np.diff(ends).max()), (target.range[1] - target.range[0]) * 1e-9)

    def _cap(self, model: Model, target: Quantity) -> float:
        """Return a bound that is well above every error that shows through the noise."""
        edges = self._usual_cap * 2.0 ** np.arange(-1, 8)
        counts = self._sum(Scores(model, target, edges), _ERROR_HISTOGRAM)
        tops = np.append(2 * edges, math.inf)[counts.values > 3 * counts.noise_std + 0.5]
        return float(min(tops.max(initial=self._usual_cap), target.range[1] - target.range[0]))

    def _auc(self, model: Model, target: Classes) -> Figure | None:
        ask, classes = self._ask, self._statistics.class_shares(target.field)
        bins = int(np.clip((0.4 * ask.weight / ask.noise_std(0.1)) ** (2 / 3), *_BINS))
        levels = (
            1 - np.cos(np.linspace(0, np.pi, bins + 1)[1:-1])
        ) / 2  # a rare class is at an end
        masses = np.log(classes * target.weights.clip(1e-9))
        edges = masses[1] - masses[0] + 1.2 * np.log(levels / (1 - levels))
        for _ in range(2):  # move the edges to where the scores are
            found = self._sum(Scores(model, target, edges), _TWO_CLASSES["edges"] / 2)
            counts = np.maximum(found.values.reshape(2, -1).sum(axis=0), 0) + found.noise_std / 4
            edges = np.interp(levels, _cumulative(counts / counts.sum()), _with_ends(edges))
        histogram = self._sum(Scores(model, target, edges), _TWO_CLASSES["histogram"])
        shares = np.array(list(map(_tidied, histogram.values.reshape(2, -1))))
        lines = np.array([1 - _cumulative(shares[1]), _cumulative(shares[0])])
        query = Placements(model, target, _with_ends(edges), lines)
        sums = self._sum(query, _TWO_CLASSES["placements"])
        if sums.weight * classes.min() < max(_FEWEST, _FEWEST * sums.noise_std):
            return None
        return intervals.auc(histogram, shares, sums)


def _cumulative(shares: np.ndarray) -> np.ndarray:
    return np.append(0, shares.cumsum())


def _with_ends(edges: np.ndarray) -> np.ndarray:
    reach = (edges[-1] - edges[0]) / 2
    return np.concatenate([[edges[0] - reach], edges, [edges[-1] + reach]])


def _tidied(counts: np.ndarray) -> np.ndarray:
    """Return the nearest shares that are not negative, for the same total."""
    total, falling = max(counts.sum(), 1), np.sort(counts)[::-1]
    cut = ((falling.cumsum() - total) / np.arange(1, len(counts) + 1)).max()
    return np.maximum(counts - cut, 0) / total

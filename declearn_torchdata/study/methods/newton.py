"""Solve a regression's score equations through noise, and find the covariance of the solution.

The covariates are whitened by the noisy information, so that the noise is as small beside every
term's sampling error as it can be. The last few Newton steps are averaged. The covariance is a
sandwich, with the noise's variance added to its filling.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...privacy.core.queries import Query
from ...privacy.core.queries.regression import (
    Hazard,
    Information,
    Mean,
    Odds,
    Rate,
    Regression,
    Score,
    ScoreSpread,
)
from ..ask import Ask, NoisySum
from .terms import Terms

Family = Odds | Mean | Rate | Hazard
_EARLY_SCORES, _EARLY_INFORMATION, _SPREAD = 0.1, 0.07, 0.07  # shares of the budget
_LAST_STEPS = 4
_LONGEST_STEP = 1.0  # of the linear predictor, in the root of its mean square
_PRIOR_SD = 1.5  # of a coefficient that the data cannot tell, as far as it blurs the other terms
_UNSUPPORTED = 1.3  # the standard error beyond which an interval has no ends


class Start(NamedTuple):
    """`events` is about how many rows' worth of information there is.

    `worst` is a usual row's largest residual, or for a rate its mean.
    `bend` is a high curvature ÷ the worst residual, and `spans` is each span's share of the events.
    """

    family: Family
    intercept: float
    events: float
    bend: float
    worst: float = 1
    spans: np.ndarray = np.zeros(0)


class Solution(NamedTuple):
    """An error is infinite where the data cannot support the term."""

    coefficients: np.ndarray
    errors: np.ndarray


class Newton:
    """Bounds are as loose as the noise allows, since tight ones move away from the pooled fit.

    `_ratio` is the privacy noise ÷ the sampling noise under tight bounds. From it follow `_room`,
    the usual rows' lengths at which a row is weighed down, and `_sds`, where a residual is cut.
    """

    def __init__(self, ask: Ask, terms: Terms, start: Start) -> None:
        self._ask, self._terms, self._start = ask, terms, start
        self._whitening = terms.first_whitening()
        self._size = size = len(self._whitening)
        self._coefficients = np.eye(size)[0] * start.intercept
        self._ratio = ratio = ask.noise_std() * math.sqrt(size / max(start.events, 1))
        self._family, self._worst, self._bend = start.family, start.worst, start.bend
        self._room = float(np.clip(0.48 / math.sqrt(ratio), 0.6, 12))
        self._sds = float(np.clip(1.3 * ratio**-0.4, 1.3, 16))
        if isinstance(start.family, Hazard):
            self._family = dataclasses.replace(start.family, bound=max(2.0, 2 * self._room))
        elif not isinstance(start.family, Odds):
            self._room = float(np.clip(0.45 * ratio**-0.28, 0.6, 6))
            self._set_spread(1)
        ranks = start.spans.cumsum() - start.spans / 2 - 0.5
        self._trend = ranks / math.sqrt(start.spans @ ranks**2 or 1)
        self._is_early, self._usual_residual = True, 0.4  # in parts of the worst

    def solve(self) -> Solution:
        # With little noise, stopping short costs more, and loose bounds need fresh information.
        rounds, steps = (2, 2) if self._ratio > 0.1 else (7, 1)
        for _ in range(rounds):
            self._whiten(_EARLY_INFORMATION / rounds)
            for _ in range(steps):
                self._step(_EARLY_SCORES / rounds / steps, 1)
        # Under heavy noise, it is the information's own that decides whether an interval has ends.
        on_information = float(np.clip(0.3 * self._ratio + 0.04, 0.1, 0.38))
        on_scores = 1 - _EARLY_SCORES - _EARLY_INFORMATION - _SPREAD - on_information
        self._is_early = False
        first = self._measure(on_information * 0.4)
        points, scores = [], []
        for turn in range(1, _LAST_STEPS + 1):
            points.append(self._coefficients)
            scores.append(self._step(on_scores / _LAST_STEPS, 1 / turn))
        self._information = 0.4 * first + 0.6 * self._measure(on_information * 0.6)
        self._information_noise *= math.sqrt(0.6)
        return self._concluded(np.mean(points, axis=0), np.mean(scores, axis=0))

    @property
    def _radius(self) -> float:
        return self._room * self._worst * math.sqrt(self._size + 1.5 * self._beside**2)

    @property
    def _reach(self) -> float:
        return 1.3 * self._bend * math.sqrt(self._size * max(self._room, 1))

    @property
    def _beside(self) -> float:
        if isinstance(self._family, Hazard):
            return 0.3 * math.sqrt(self._size)
        return (
            0.35 * math.sqrt(self._size) * (self._is_early and not isinstance(self._family, Odds))
        )

    def _model(self) -> Regression:
        terms = self._terms
        matrix = np.vstack([self._coefficients, self._whitening]) @ terms.selection
        bounds = self._family, self._radius, self._reach, self._beside
        return Regression(terms.features, tuple(terms.pairs), matrix, *bounds)

    def _measure(self, share: float) -> np.ndarray:
        """Return the information, with its row for the trend over time."""
        reach = self._reach
        found = self._sum(Information(self._model(), self._trend), share)
        self._information = found.values.reshape(-1, self._size) * reach
        self._information_noise = found.noise_std * reach
        return self._information

    def _square(self) -> np.ndarray:
        return (self._information[:-1] + self._information[:-1].T) / 2

    def _profile(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the information that is left beside a trend in the baseline, and its overlap."""
        square, along = self._square(), self._information[-1] * (len(self._trend) > 1)
        overlap = along / max(square[0, 0], 8 * self._information_noise)
        return square - np.outer(overlap, along), overlap

    @property
    def _blur(self) -> float:
        """About the most that the noise moves an eigenvalue of the information."""
        return self._information_noise * math.sqrt(2 * self._size)

    def _whiten(self, share: float) -> None:
        self._measure(share)
        steady = _with_eigenvalues(
            self._square(), lambda found: found.clip(self._blur / 2) + self._blur / 4
        )
        change = np.linalg.inv(np.linalg.cholesky(steady / steady[0, 0]))
        self._whitening = change @ self._whitening
        self._information = np.vstack(
            [np.eye(self._size) * steady[0, 0], change @ self._information[-1]]
        )

    def _prior(self) -> np.ndarray:
        """The covariance of the prior. A field's levels all move with its reference."""
        prior = (np.eye(self._size) + self._terms.shares_a_reference()) * _PRIOR_SD**2
        prior[0, 0] *= 1000
        return prior

    def _sum(self, query: Query, share: float, max_rows: int | None = None) -> NoisySum:
        """Scale a sum up to all sites, so that one without some of them fits the others."""
        found = dataclasses.replace(self._ask, max_rows=max_rows or self._ask.max_rows)(
            query, share
        )
        gain = max(self._ask.weight / max(found.weight, 1e-3), 1) if self._ask.absent else 1
        return found._replace(values=found.values * gain, noise_std=found.noise_std * gain)

    def _step(self, share: float, rate: float) -> np.ndarray:
        found = self._sum(Score(self._model()), share)
        score, beside = np.split(found.values, [self._size])
        information, overlap = self._profile()
        self._score_noise = found.noise_std**2 * np.eye(self._size)
        if isinstance(self._family, Hazard):
            by_span = beside / self._beside
            self._move_baseline(by_span, found.noise_std / self._beside, rate)
            score = score - overlap * (self._trend @ by_span)
            self._score_noise += (
                np.outer(overlap, overlap)
                * (self._trend**2).sum()
                * (found.noise_std / self._beside) ** 2
            )
        elif self._beside and beside[1] > 6 * found.noise_std:
            self._usual_residual = (max(beside[0], 0) + found.noise_std) / beside[1]
            self._set_spread(1.3 * self._sds * self._usual_residual)
        floor = max(self._blur / 2, found.noise_std / 2)
        steady = _with_eigenvalues(information, lambda values: values.clip(floor))
        move = rate * np.linalg.solve(steady, score)
        change = self._whitening.T @ move
        longest = max(np.linalg.norm(move), np.abs(change[1:]).max(initial=0) / 2)
        self._coefficients = self._coefficients + change / max(longest / _LONGEST_STEP, 1)
        return score

    def _move_baseline(self, by_span: np.ndarray, noise_std: float, rate: float) -> None:
        assert isinstance(self._family, Hazard)
        spans = self._start.spans
        expected = spans * max(self._square()[0, 0], self._blur)
        moves = (by_span - spans * by_span.sum()) * expected / (expected**2 + 4 * noise_std**2)
        rates = self._family.rates * np.exp(rate * moves.clip(-1, 1))
        self._family = dataclasses.replace(self._family, rates=rates)

    def _set_spread(self, factor: float) -> None:
        """Bound a residual by its standard deviation, which seems `factor` times the last guess."""
        factor, family = float(np.clip(factor, 0.3, 2)), self._family
        if isinstance(family, Mean):
            self._worst = max((family.bound or self._sds) * factor, self._start.worst)
            self._family = dataclasses.replace(family, bound=self._worst)
            self._bend = 1.6 / self._worst
        elif isinstance(family, Rate):
            mean = self._start.worst
            spread = max((1 + family.dispersion * mean) * factor**2, 1)
            self._family = dataclasses.replace(
                family, dispersion=(spread - 1) / mean, bound=self._sds
            )
            self._worst = 1 + self._sds * math.sqrt(spread * mean)
            self._bend = 2.5 * mean / self._worst

    def _filling(self) -> np.ndarray:
        """The score's sampling variance is a multiple of the information, and what else shows."""
        # Under loose bounds a usual score is short, and its square would drown in the noise.
        gain = max(self._room / self._usual_residual / 12, 1)
        found = self._sum(ScoreSpread(self._model(), self._ask.max_rows, gain), _SPREAD, max_rows=1)
        found = NoisySum(found.values / gain**2, found.noise_std / gain**2, found.weight)
        spread, size = found.values.reshape(self._size, -1), self._size
        shape = _with_eigenvalues(self._square(), lambda values: values.clip(1e-9))
        multiple = max(np.trace(spread) + found.noise_std * math.sqrt(size) / 2, 0) / np.trace(
            shape
        )
        beyond = (spread + spread.T) / 2 - multiple * shape
        noise = (
            (found.noise_std**2 + (multiple * self._information_noise) ** 2) * size * (size + 1) / 2
        )
        beyond *= max(1 - noise / max((beyond**2).sum(), 1e-300), 0)
        trend = self._square() - self._profile()[0]
        return _with_eigenvalues(multiple * (shape - trend) + beyond, lambda values: values.clip(0))

    def _concluded(self, point: np.ndarray, score: np.ndarray) -> Solution:
        blur, whitening = 0.6 * self._blur, self._whitening
        # Noise spreads eigenvalues apart, and one that it could have made tells nothing.
        information = self._profile()[0]
        sure = _with_eigenvalues(
            information, lambda found: (found - blur**2 / found.clip(blur)).clip(0)
        )
        steady = _with_eigenvalues(information, lambda found: found.clip(self._blur / 2))
        move = np.linalg.solve(steady, score)
        unsure = (move @ move) * self._information_noise**2 * np.eye(self._size)
        filling = self._filling() + self._score_noise / _LAST_STEPS + unsure
        prior = self._prior()
        precision = sure @ np.linalg.solve(filling, sure) + whitening @ np.linalg.solve(
            prior, whitening.T
        )
        covariance = whitening.T @ np.linalg.inv(precision) @ whitening
        # No term's own interval leans on its prior.
        variances = 1 / np.maximum(1 / covariance.diagonal() - 1 / prior.diagonal(), 1e-6)
        # A long last step shows that the steps had not settled, as under separation.
        last = whitening.T @ move
        errors = np.sqrt(variances + (last / 3) ** 2)
        return Solution((point + last)[1:], np.where(errors > _UNSUPPORTED, np.inf, errors)[1:])


def _with_eigenvalues(matrix: np.ndarray, change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    values, axes = np.linalg.eigh(matrix)
    return axes * change(values) @ axes.T

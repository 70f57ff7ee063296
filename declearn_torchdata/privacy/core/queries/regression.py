"""The sums of a regression: its score, its information, and the spread of persons' scores.

As in `fitting.py`, a row's weight follows from its covariates alone, which biases no estimate.
"""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

from ..rows import Rows
from ..sums import Block, Dense, Outer, add_up, squares
from .model import Features, product, snap
from .public import Public


class Residuals(NamedTuple):
    """`worst` and `steepest` hold under any outcome. A hazard has values for each span of time."""

    values: np.ndarray
    worst: np.ndarray
    curvature: np.ndarray
    steepest: np.ndarray | float
    by_span: np.ndarray
    expected_by_span: np.ndarray


def _bounded(errors: np.ndarray, worst: np.ndarray, curvature: np.ndarray | float) -> Residuals:
    none = np.zeros((0, len(errors)))
    counted = curvature * (abs(errors) <= worst)
    return Residuals(errors.clip(-worst, worst), worst, counted, curvature, none, none)


@dataclasses.dataclass(frozen=True)
class Odds(Public):
    field: str
    event: int
    kind: Literal["odds"] = "odds"

    def residuals(self, linear: np.ndarray, rows: Rows) -> Residuals:
        risk = 1 / (1 + np.exp(-linear))
        errors = (rows.codes(self.field) == self.event) - risk
        return _bounded(errors, np.maximum(risk, 1 - risk), risk * (1 - risk))


@dataclasses.dataclass(frozen=True)
class Mean(Public):
    """The mean is in units of `scale` from `centre`. With `log_from`, the field's log is undone."""

    field: str
    log_from: float | None
    centre: float
    scale: float
    bound: float
    kind: Literal["mean"] = "mean"

    def residuals(self, linear: np.ndarray, rows: Rows) -> Residuals:
        values = rows.numbers([self.field])[0]
        values = values if self.log_from is None else np.expm1(values) + self.log_from
        errors = (values - self.centre) / self.scale - linear
        return _bounded(errors, np.full(len(rows), self.bound), 1)


@dataclasses.dataclass(frozen=True)
class Rate(Public):
    """A residual counts up to 1 plus `bound` standard deviations of a negative binomial."""

    field: str
    exposure: str
    dispersion: float
    bound: float
    kind: Literal["rate"] = "rate"

    def residuals(self, linear: np.ndarray, rows: Rows) -> Residuals:
        counts, exposures = rows.numbers([self.field, self.exposure])
        means = exposures * np.exp(linear)
        worst = 1 + self.bound * np.sqrt(means + self.dispersion * means**2)
        return _bounded(counts - means, worst, means)


@dataclasses.dataclass(frozen=True)
class Hazard(Public):
    """A constant rate in each span. Follow-up ends where `bound` events are expected."""

    field: str
    time: str
    ends: np.ndarray
    rates: np.ndarray
    bound: float
    kind: Literal["hazard"] = "hazard"

    def residuals(self, linear: np.ndarray, rows: Rows) -> Residuals:
        times, risks, ends = rows.numbers([self.time])[0], np.exp(linear), np.sort(self.ends)
        starts, widths = np.append(0, ends[:-1])[:, None], np.diff(ends, prepend=0)[:, None]
        so_far = ((times - starts).clip(0, widths) * self.rates[:, None]).cumsum(axis=0) * risks
        expected = np.diff(np.minimum(so_far, self.bound), axis=0, prepend=0)
        is_seen = (rows.codes(self.field) == 1) & (so_far[-1] <= self.bound)
        events = is_seen & (ends[:-1].searchsorted(times) == np.arange(len(ends))[:, None])
        most = np.minimum(risks * (widths[:, 0] * self.rates).sum(), self.bound)
        total = add_up(expected)
        return Residuals(
            is_seen - total, np.maximum(most, 1), total, most, events - expected, expected
        )


@dataclasses.dataclass(frozen=True)
class Regression(Public):
    """The features, and then the products of `pairs` of them, are what `matrix` multiplies.

    Its first row has the coefficients, and the others whiten. A row is weighed down until its score
    is at most `radius` long, and its information `radius` × `reach`. `beside` is the weight of what
    goes with a row's score: its spans, or its residual's size.
    """

    features: Features
    pairs: tuple[tuple[int, int], ...]
    matrix: np.ndarray
    family: Odds | Mean | Rate | Hazard
    radius: float
    reach: float
    beside: float
    matrices = ("matrix",)

    def of(self, rows: Rows) -> tuple[np.ndarray, Residuals, np.ndarray]:
        """Return the whitened covariates, the residuals, and each row's weight ÷ `radius`."""
        features = self.features.of(rows)
        if self.pairs:
            features = np.vstack(
                [features, *(snap(features[a] * features[b]) for a, b in self.pairs)]
            )
        linear, whitened = np.split(product(self.matrix, features), [1])
        residuals = self.family.residuals(linear[0], rows)
        length = np.sqrt(squares(whitened) + np.square(self.beside) * 1.5)
        size = np.maximum(residuals.worst, residuals.steepest * length / self.reach) * length
        return whitened, residuals, 1 / np.maximum(size, self.radius)


@dataclasses.dataclass(frozen=True)
class Score(Public):
    model: Regression
    kind: Literal["score"] = "score"

    def contribute(self, rows: Rows) -> list[Block]:
        whitened, residuals, weights = self.model.of(rows)
        sizes = np.array([np.abs(residuals.values), residuals.worst]) * 0.85
        beside = residuals.by_span if len(residuals.by_span) else sizes
        return [
            Outer((residuals.values * weights)[None], whitened),
            Dense(beside * weights * self.model.beside),
        ]


@dataclasses.dataclass(frozen=True)
class Information(Public):
    """The score's derivative ÷ `reach`. A last row has that along a `trend` over the spans."""

    model: Regression
    trend: np.ndarray
    kind: Literal["information"] = "information"

    def contribute(self, rows: Rows) -> list[Block]:
        whitened, residuals, weights = self.model.of(rows)
        along = add_up(residuals.expected_by_span * self.trend[:, None])
        left = np.vstack([residuals.curvature * whitened, along])
        return [Outer(left * (weights / self.model.reach), whitened)]


@dataclasses.dataclass(frozen=True)
class ScoreSpread(Public):
    """The square of each person's whole score, which allows for overdispersion and for clusters."""

    model: Regression
    max_rows: int
    gain: float
    kind: Literal["score_spread"] = "score_spread"

    def contribute(self, rows: Rows) -> list[Block]:
        whitened, residuals, weights = self.model.of(rows)
        weights = weights * self.gain / np.maximum(rows.rows_of_person, self.max_rows)
        scores = rows.by_person(whitened * (residuals.values * weights))
        return [Outer(scores, scores)]

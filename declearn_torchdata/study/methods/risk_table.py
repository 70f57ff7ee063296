"""What one group's histogram of predicted risks tells: calibration, the Brier score and thresholds.

Each figure is a ratio of two linear forms of the cells, so its noise is known, and its interval
keeps the values that a test would not reject. A form has the shape of the cells: the counts and
then the offsets, for each class and each bin.
"""

import math
from typing import Any

import numpy as np
from scipy import special

from ...privacy.core.queries.evaluation import COUNT_WEIGHT, OFFSET_WEIGHT
from ..results import Figure
from .intervals import Z
from .ratios import fieller

_SLOPES = 1 + np.sinh(np.linspace(-3, 3, 301)) / 2
_BEND = 0.12  # of the slope, by which it may differ over the risks that the noise hides
_UNSEEN = 1.5  # events added to a variance, so that having none does not mean certainty


def with_ends(edges: np.ndarray) -> np.ndarray:
    reach = (edges[-1] - edges[0]) / 2
    return np.concatenate([[edges[0] - reach], edges, [edges[-1] + reach]])


def _spread(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    shares = weights / weights.sum(axis=1, keepdims=True)
    return (shares * (values - (shares @ values)[:, None]) ** 2).sum(axis=1) + 1e-12


class RiskTable:
    """`totals` is a second count of each class, with its variance. `doubt` is that of a factor on
    the weight of the events, as a standard deviation.
    """

    def __init__(
        self,
        edges: np.ndarray,
        sums: np.ndarray,
        noise_std: float,
        totals: tuple[np.ndarray, float],
        doubt: float,
    ) -> None:
        weights = np.array([COUNT_WEIGHT, OFFSET_WEIGHT])[:, None, None]
        self._edges, self._cells, self._doubt = edges, sums / weights, doubt
        self._noises = (noise_std / weights) ** 2
        self._gain = 1 / (len(edges) + 1 + totals[1] / self._noises.flat[0])
        self._cells[0] += self._gain * (totals[0] - self._cells[0].sum(axis=1))[:, None]
        ends = np.r_[0, special.expit(edges), 1]
        self._middles, self._halves = (ends[1:] + ends[:-1]) / 2, np.diff(ends) / 2
        self._persons, self._events = self._form(1), self._form([[0], [1]])
        self._expected = self._form(self._middles, self._halves)
        self._risks = self._usual_risks()

    def prevalence(self) -> Figure:
        return self._proportion(self._events, self._persons)

    def at_threshold(self, logit: float) -> dict[str, Figure]:
        """A risk at or over the threshold, which must be an edge, counts as a positive."""
        is_over, others = np.append(-math.inf, self._edges) >= logit, self._persons - self._events
        return {
            "sensitivity": self._proportion(self._events * is_over, self._events),
            "specificity": self._proportion(others * ~is_over, others),
            "ppv": self._proportion(self._events * is_over, self._persons * is_over),
        }

    def observed_expected(self) -> Figure:
        (others, events), risks = self._cells[0].clip(0), self._risks
        sampling = events.sum() + _UNSEEN, -2 * events @ risks, (events + others) @ risks**2
        return self._ratio(self._events, self._expected, sampling, math.inf)

    def brier(self) -> Figure:
        """Within a bin, the square is its tangent plus a variance, of which half may be wrong."""
        gaps, off_middle = self._risks - [[0], [1]], self._middles - self._risks
        within = np.minimum(self._halves**2 / 3, (self._halves - np.abs(off_middle)) ** 2)
        form = self._form(gaps**2 + 2 * gaps * off_middle + within, 2 * gaps * self._halves)
        counts = self._cells[0].clip(0) + 1e-9
        size = (counts * gaps**4).sum() / (counts * gaps**2).sum()
        persons, binning = counts.sum(), counts.sum(axis=0) @ within / 2
        return self._ratio(form, self._persons, (binning**2, persons * size, -persons), 1)

    def slope(self) -> Figure:
        """Invert the score test for the slope of a logistic regression on the logit of the risk.

        A bin counts less where the noise outweighs its information. That moves the slope if the
        calibration curve is bent, so the interval widens with the range of risks that is lost.
        """
        counts, logits, slopes = (
            self._cells[0].sum(axis=0).clip(1e-9),
            special.logit(self._risks),
            _SLOPES[:, None],
        )
        share = np.clip(self._value(self._events) / counts.sum(), 1e-4, 1 - 1e-4)
        low, high = np.full_like(slopes, -200), np.full_like(slopes, 200)
        for _ in range(20):  # find the intercept that goes with each slope
            chances = special.expit((middle := (low + high) / 2) + slopes * logits)
            is_over = (chances @ counts > share * counts.sum())[:, None]
            low, high = np.where(is_over, low, middle), np.where(is_over, middle, high)
        information = counts * chances * (1 - chances) + 1e-12
        tilts = slopes * chances * (1 - chances) / (self._risks * (1 - self._risks))
        fitted = (chances + tilts * (self._middles - self._risks))[:, None]
        offsets = (tilts * self._halves)[:, None].repeat(2, axis=1)
        residuals = np.stack([np.array([[0], [1]]) - fitted, -offsets], axis=1)
        weights = information / (information + (residuals**2 * self._noises).sum(axis=(1, 2)))
        weights = np.cbrt(weights)  # which costs little precision, and halves that move
        centres = (weights * information) @ logits / (weights * information).sum(axis=1)
        levers = weights * (logits - centres[:, None])
        forms = residuals * levers[:, None, None]
        variance = self._noise(forms, forms) + (levers**2 * information).sum(axis=1)
        spreads = [_spread(logits, one) for one in (weights * information, information)]
        unseen = np.abs(1 - spreads[0] / spreads[1]) * slopes[:, 0]
        variance += (_BEND * unseen * ((levers * information) @ logits)) ** 2
        scores = self._value(forms) / np.sqrt(variance + 1e-300)
        # Far from the estimate the test has no power, so the interval ends at its first rejection.
        roots = np.flatnonzero((scores[:-1] > 0) & (scores[1:] <= 0))
        if not len(roots):
            return Figure(float(_SLOPES[np.abs(scores).argmin()]), -math.inf, math.inf)
        at = roots[np.abs(_SLOPES[roots] - 1).argmin()]
        value = float(np.interp(0, -scores[at : at + 2], _SLOPES[at : at + 2]))
        rejected = _SLOPES[np.abs(scores) > Z]
        ends = (
            rejected[rejected < value].max(initial=-math.inf),
            rejected[rejected > value].min(initial=math.inf),
        )
        return Figure(value, *map(float, ends))

    def calibration(self, points: int) -> list[tuple[float, Figure]]:
        """Return the mean predicted risk and the share of events, in groups of about one size."""
        counts = self._cells[0].sum(axis=0).clip(1e-9)
        groups = ((counts.cumsum() - counts / 2) / counts.sum() * points).astype(int)
        return [
            (
                float(np.average(self._risks, weights=counts * is_in)),
                self._proportion(self._events * is_in, self._persons * is_in),
            )
            for is_in in (groups == group for group in np.unique(groups))
        ]

    def _usual_risks(self) -> np.ndarray:
        """Return each bin's mean risk. Noise draws it to where the bin's neighbours suggest."""
        edges, (counts, offsets) = self._edges, self._cells.sum(axis=1)
        logits = np.r_[2 * edges[0] - edges[1], edges, 2 * edges[-1] - edges[-2]]
        guess = special.expit((logits[1:] + logits[:-1]) / 2)
        prior = (np.diff(special.expit(logits)) / 4 * counts.clip(0)) ** 2
        leaning = (self._middles - guess) ** 2 * self._noises.flat[0]
        trust = prior / (prior + 2 * (self._halves**2 * self._noises.flat[1] + leaning) + 1e-300)
        risks = guess + trust * (self._middles + self._halves * offsets / counts.clip(1e-9) - guess)
        low, high = self._middles - self._halves, self._middles + self._halves
        return risks.clip(low + (guess - low) / 20, high - (high - guess) / 20).clip(
            1e-12, 1 - 1e-12
        )

    def _form(self, counts: Any, offsets: Any = 0) -> np.ndarray:
        return np.array([np.zeros(self._cells.shape[1:]) + part for part in (counts, offsets)])

    def _value(self, form: np.ndarray) -> Any:
        return (form * self._cells).sum(axis=(-3, -2, -1))

    def _noise(self, one: np.ndarray, other: np.ndarray) -> Any:
        by_class = [form[..., 0, :, :].sum(axis=-1) for form in (one, other)]
        known = self._gain * self._noises.flat[0] * (by_class[0] * by_class[1]).sum(axis=-1)
        by_events = [self._doubt * self._value(form * [[0], [1]]) for form in (one, other)]
        return (
            (one * other * self._noises).sum(axis=(-3, -2, -1))
            - known
            + by_events[0] * by_events[1]
        )

    def _ratio(self, top: np.ndarray, bottom: np.ndarray, sampling: Any, most: float) -> Figure:
        noise = self._noise(top, top), -2 * self._noise(top, bottom), self._noise(bottom, bottom)
        variance: Any = np.add(noise, sampling).tolist()
        return fieller(self._value(top), self._value(bottom), variance, 0, most)

    def _proportion(self, part: np.ndarray, whole: np.ndarray) -> Figure:
        persons = max(self._value(whole), 0)
        return self._ratio(part, whole, (0, persons, -persons), 1)

"""A survival curve, its summaries and a hazard ratio, from one group's noisy counts.

Intervals come from the delta method. A cell's variance is its count, which gives Greenwood's
formula, plus that of its noise. Counts are not cut at 0 first, since that would bias their sums.
"""

import math

import numpy as np

from ..results import Figure
from .intervals import Z
from .ratios import fieller, figure

_SEEN = 3  # deviations of its noise, below which a number at risk is lost
_STEP = 1e-4  # of a person, for derivatives
_UNSEEN = 2  # persons added to each variance, so that having no event does not mean certainty
_MISPLACED = 0.3  # of the censorings around a bin, which may be on the wrong side of its events


class LifeTable:
    """`counts` and `offsets` are one group's part of a `FollowUp`, with the noise of each."""

    def __init__(
        self, ends: np.ndarray, counts: np.ndarray, offsets: np.ndarray, noises: tuple[float, float]
    ) -> None:
        bins, cells = len(ends), np.concatenate([counts, offsets])
        self.edges = np.append(0, ends)
        self._variances = np.append(counts.clip(0) + noises[0] ** 2, [noises[1] ** 2] * bins)
        # The first row is as released. Each other row has one cell moved, for its derivative.
        moved = cells + _STEP * np.eye(len(cells) + 1, len(cells), -1)
        events, censored, rest, shifts = np.split(moved, [bins, 2 * bins, 2 * bins + 1], axis=1)
        at_risk = rest + (events + censored)[:, ::-1].cumsum(axis=1)[:, ::-1]
        least = np.maximum(_SEEN * noises[0] * np.sqrt(2 * np.arange(bins, 0, -1) + 1), 0.5)
        self.known = int(np.append(at_risk[0] < least, True).argmax())  # bins before it is lost
        at_risk = np.maximum(at_risk, np.maximum(least / _SEEN, 0.5))
        hazards = events / at_risk
        hazards[:, self.known :] = hazards[:, self.known :].clip(0, 1)
        # The time at risk under a constant hazard, which stays right when most die within a bin.
        rates = -np.log1p(-hazards.clip(1e-6, 0.99))
        self._events, self._exposure = events, at_risk * -np.expm1(-rates) / rates
        self._curve = np.hstack([np.ones((len(moved), 1)), (1 - hazards).cumprod(axis=1)])
        heights = self._curve[:, 1:] + self._curve[:, :-1] * (1 + shifts / at_risk)
        self._areas = np.hstack([0 * rest, (heights / 2 * np.diff(self.edges)).cumsum(axis=1)])
        around = np.convolve(censored[0], [0.5, 0.5])[:bins] / at_risk[0]
        self._binning = _MISPLACED * np.abs(np.append(0, (hazards[0] * around).cumsum()))
        self.survival = self._band()

    def median(self) -> Figure:
        """Its interval runs between edges, and so holds however the times lie within a bin."""
        curve, low, high = np.array(self.survival).T
        edges = np.append(self.edges, math.inf)
        first, last = (np.append(end <= 0.5, True).argmax() for end in (low, high))
        value = np.interp(-0.5, -curve, self.edges, right=math.inf)
        return figure(float(value), edges[first - 1], edges[last], 0, math.inf)

    def restricted_mean(self) -> Figure:
        known, horizon = self.known, self.edges[-1]
        # Where the curve is lost, it may fall to 0 at once or stay level.
        fallen = self._areas[:, known]
        level = fallen + self._curve[:, known] * (horizon - self.edges[known])
        binning = np.trapezoid(
            (self._binning * self._curve[0])[: known + 1], self.edges[: known + 1]
        )
        low, high = Z * np.hypot(self._deviations(np.column_stack([fallen, level])), binning)
        ends = min(fallen[0], horizon) - low, max(level[0], 0) + high
        return figure(self._areas[0, -1], *ends, 0, horizon)

    def hazard_ratio(self, reference: "LifeTable") -> Figure:
        """Return the Mantel-Haenszel ratio of the two groups' rates, over the bins."""
        bins = min(self.known, reference.known)

        def sums(own: slice, other: slice) -> np.ndarray:
            exposure, others = self._exposure[own, :bins], reference._exposure[other, :bins]
            part = exposure / np.maximum(exposure + others, 1e-9)
            sides = self._events[own, :bins] * (1 - part), reference._events[other, :bins] * part
            return np.column_stack([side.sum(axis=1) for side in sides])

        by_own, by_other = sums(slice(None), slice(1)), sums(slice(1), slice(None))
        spread = self._covariance(by_own) + reference._covariance(by_other)
        top, bottom = by_own[0]
        ratio = fieller(top, bottom, (spread[0, 0], -2 * spread[0, 1], spread[1, 1]), 0, math.inf)
        if bottom > 0:
            return ratio
        return ratio._replace(value=math.inf if top > 0 else 1.0)

    def _band(self) -> list[Figure]:
        curve = _falling(self._curve[0].clip(0, 1))
        margins = Z * np.hypot(self._deviations(self._curve), self._binning * curve)
        low, high = curve - margins, curve + margins
        low[self.known + 1 :], high[self.known + 1 :] = 0, high[self.known]
        points = zip(curve, _falling(low.clip(0, 1)), _falling(high.clip(0, 1)), strict=True)
        return [figure(*point, 0, 1) for point in points]

    def _covariance(self, values: np.ndarray) -> np.ndarray:
        slopes = (values[1:] - values[0]) / _STEP
        return slopes.T * self._variances @ slopes + np.diag(_UNSEEN * (slopes**2).max(axis=0))

    def _deviations(self, values: np.ndarray) -> np.ndarray:
        return np.sqrt(np.diag(self._covariance(values)))


def _falling(values: np.ndarray) -> np.ndarray:
    return (np.minimum.accumulate(values) + np.maximum.accumulate(values[::-1])[::-1]) / 2

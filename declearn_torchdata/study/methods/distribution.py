"""A number's mean, standard deviation and quartiles, from a rough look and then a closer one."""

import math
from statistics import NormalDist

import numpy as np

from ...privacy.core.queries.counts import Groups, Histogram
from ...privacy.core.queries.summary import Moments
from ...schema.rules import Rule
from ..results import Figure
from .intervals import Z
from .ratios import fieller, figure, proportion

_SEEN = 3  # deviations of its noise, beyond which a count is taken as real
_ROUGH_STEP = 0.35  # of the first bins, on a scale that is linear at first and then logarithmic
_LEAST_REACH = 3.2  # scales on each side of the median that are never cut
_QUARTILES = {"median": 0.5, "q1": 0.25, "q3": 0.75}


class Axis:
    """A field in its natural units, with first bins that widen away from its centre."""

    def __init__(self, key: str, rule: Rule) -> None:
        self.key, self.log = key, rule.log
        centre, scale = rule.scaling
        self.low, self.high = rule.range or (-math.inf, math.inf)
        if rule.kind == "count":
            centre, scale = self.low, 1
        elif rule.log:
            centre = min(max(centre, 0), math.log1p(self.high - self.low))
            centre, scale = math.expm1(centre) + self.low, scale * math.exp(centre)
        ends = np.array(rule.range or (centre - 100 * scale, centre + 100 * scale), float)
        scale = max(scale, 1e-4 * (ends[1] - ends[0]))
        first, last = np.arcsinh((ends - centre) / scale)
        steps = np.linspace(first, last, max(math.ceil((last - first) / _ROUGH_STEP), 8) + 1)
        self.edges = np.concatenate([ends[:1], centre + scale * np.sinh(steps[1:-1]), ends[1:]])

    def histogram(self, edges: np.ndarray, groups: Groups) -> Histogram:
        inner = edges[1:-1]
        return Histogram(self.key, np.log1p(inner - self.low) if self.log else inner, groups)


class Distribution:
    """It takes its window and its `bins` of equal mass from the counts in the axis's first bins."""

    def __init__(
        self, axis: Axis, rough: np.ndarray, noise_std: float, persons: float, bins: int
    ) -> None:
        self.axis, edges = axis, axis.edges
        is_seen = rough > _SEEN * noise_std
        is_near = np.convolve(is_seen, [1, 1, 1], "same") > 0
        mass = rough.clip(0) * (is_near | ~is_seen.any()) + 1e-3 * noise_std
        cdf = np.append(0, mass.cumsum()) / mass.sum()
        q1, median, q3 = np.interp([0.25, 0.5, 0.75], cdf, edges)
        self.window, self._blindness = edges[[0, -1]], min(20 * noise_std / max(persons, 1), 2)
        if is_seen.any():
            scale = (q3 - q1) / 1.35
            seen = edges[[_first_seen(rough, noise_std), -1 - _first_seen(rough[::-1], noise_std)]]
            reach = np.arcsinh(np.maximum(np.abs(seen - median) / scale, 1))
            reach = np.sinh(np.minimum(reach * _stretch(_SEEN * noise_std, persons), 30))
            reach = scale * np.maximum(reach, _LEAST_REACH)
            self.window = (median + reach * [-1, 1]).clip(edges[0], edges[-1])
        self.middle, self.half = float(self.window.mean()), float(np.diff(self.window)[0] / 2)
        inner = np.interp(np.arange(1, bins) / bins, cdf, edges).clip(*self.window)
        self.edges = np.unique(np.concatenate([edges[[0, -1]], self.window, inner]))
        points = np.interp(np.linspace(0, 1, 2001)[1::2], cdf, edges).clip(*self.window)
        squares = (points - points.mean()) ** 2
        # One person at the window's far end stands for the tail that the noise hides.
        fourth = (squares**2).mean() + np.abs(self.window - median).max() ** 4 / max(persons, 1)
        self._kurtosis = max(fourth / max(squares.mean() ** 2, 1e-200), 3)

    @property
    def moments(self) -> Moments:
        origin = self.axis.low if self.axis.log else 0
        return Moments(self.axis.key, self.middle - origin, self.half, self.axis.log)

    def figures(self, sums: np.ndarray, counts: np.ndarray, noise_std: float) -> dict[str, Figure]:
        quartiles = {name: self._quantile(q, counts, noise_std) for name, q in _QUARTILES.items()}
        return self._mean_and_sd(sums, counts, noise_std) | quartiles

    @staticmethod
    def missing(sums: np.ndarray, noise_std: float) -> Figure:
        return proportion(sums[3], sums[1:] @ [2**0.5, 1, 1], noise_std**2, 3 * noise_std**2)

    def _mean_and_sd(
        self, sums: np.ndarray, counts: np.ndarray, noise_std: float
    ) -> dict[str, Figure]:
        total, squares = sums[:2] * 2**0.5
        persons = squares + sums[2]
        noise, n = noise_std**2, max(persons, 1)
        m = min(max(total / n, -1), 1)
        about_mean, a, b = squares - 2 * m * total + m * m * persons, 1 + m * m, m * m
        sampled = max(about_mean, 0) + noise_std + 1
        mean = fieller(total, persons, (2 * noise + sampled, 0, 3 * noise), -1, 1)
        variance = (2 * a * a + b * b + 8 * b) * noise, -2 * (2 * a + b) * noise
        spread = fieller(
            about_mean, persons, (*variance, 3 * noise + n * (self._kurtosis - 1)), 0, 1
        )
        doubt = ((mean.high - mean.low) / 2) ** 2 / 2  # of the mean, around which it is taken
        # Those who prove to lie beyond the window may be anywhere up to the end of the range.
        # A few who do not show may lie a little beyond it, the more so if the first look was poor.
        beyond, gaps = counts[[0, -1]], np.abs(self.edges[[0, -1]] - self.window) / self.half
        is_proven = beyond > _SEEN * noise_std
        beyond = np.where(is_proven, beyond + Z * noise_std, self._blindness * noise_std) / n
        gaps = np.where(is_proven, gaps, np.minimum(gaps, 2))
        shifts = np.array([0, -beyond[0] * gaps[0], beyond[1] * gaps[1]])
        most = spread.high + doubt + beyond @ (gaps * (gaps + 2 * np.array([1 + m, 1 - m])))
        deviations = self.half * np.sqrt([spread.value, max(spread.low - doubt, 0), most])
        low, high = self.axis.low, self.axis.high
        means = self.middle + self.half * (np.array(mean) + shifts)
        if persons < _SEEN * noise_std * 3**0.5:
            means[1:], deviations[1:] = (low, high), (0, math.inf)
        return {
            "mean": figure(means[0], means[1], means[2], low, high),
            "sd": figure(deviations[0], deviations[1], deviations[2], 0, (high - low) / 2),
        }

    def _quantile(self, level: float, counts: np.ndarray, noise_std: float) -> Figure:
        """Its interval runs between edges, and so holds however the values lie within a bin."""
        below, total, cells = (
            np.append(0, counts.cumsum()),
            counts.sum(),
            np.arange(len(counts) + 1),
        )
        noise = noise_std**2 * (cells * (1 - level) ** 2 + cells[::-1] * level**2)
        excess = (below - level * total) / np.sqrt(noise + level * (1 - level) * max(total, 0))
        ends = np.concatenate([[self.axis.low], self.edges[1:-1], [self.axis.high]])
        low = ends[np.append(excess[1:-1] > -Z, True).argmax()]
        high = ends[-1 - np.append(excess[-2:0:-1] < Z, True).argmax()]
        rising = np.maximum.accumulate(below) + np.minimum.accumulate(below[::-1])[::-1]
        value = float(np.interp(level * total, rising / 2, self.edges.clip(*self.window)))
        return figure(value, low, high, self.axis.low, self.axis.high)


def _first_seen(counts: np.ndarray, noise_std: float) -> int:
    """Return the first bin that shows through the noise, alone or with the two before it."""
    runs = np.convolve(counts, np.ones(3) / 3**0.5)[: len(counts)]
    return int((np.maximum(counts, runs) > _SEEN * noise_std).argmax())


def _stretch(hidden: float, persons: float) -> float:
    """The more of a tail the noise hides, the further the window goes beyond what is seen."""
    last, seen = (
        -NormalDist().inv_cdf(min(count / max(persons, 10), 0.3)) for count in (1, max(hidden, 1))
    )
    return float((last / seen) ** 0.7)

"""From noisy counts to figures, each with a 95% interval for the noise and the sampling."""

import math
from typing import NamedTuple

import numpy as np

from ..privacy.statistics import NoisySum

_Z = 1.96
_WIDEST = 0.4  # of an interval of accuracy or AUC that still says something
_WIDEST_RATIO = 3  # of the ends of an error's interval
_CANDIDATES = np.linspace(0, 1, 10_001) ** 2  # finer near 0, where a small error lies


class Figure(NamedTuple):
    value: float
    low: float
    high: float

    def within(self, width: float) -> "Figure | None":
        return self if self.high - self.low <= width else None


def accuracy(counts: NoisySum) -> Figure | None:
    """`counts` are the persons who were classed rightly, and wrongly."""
    found = _mean(counts, np.array([1, 0]))
    return found and found.within(_WIDEST)


def errors(parts: NoisySum, cap: float) -> tuple[Figure | None, Figure | None]:
    """Return the mean and the root mean square, from sums of (e², e - e², 1 - e) in `cap`s."""
    square = _mean(parts, np.array([1, 0, 0]))
    mean = _mean(parts, np.array([1, 1, 0]), square.high if square else 1)

    def in_units(figure: Figure | None, power: float) -> Figure | None:
        if not figure or figure.high**power > _WIDEST_RATIO * figure.low**power:
            return None
        return Figure(*(cap * end**power for end in figure))

    return in_units(mean, 1), in_units(square, 0.5)


def _mean(sums: NoisySum, worth: np.ndarray, most_square: float = 1) -> Figure | None:
    """Keep each mean from 0 to 1 that a test would not reject, as Wilson and Fieller do."""
    persons = sums.values.sum()
    if persons <= _Z * sums.deviation * math.sqrt(len(worth)):
        return None
    gaps = worth - _CANDIDATES[:, None]
    spread = np.maximum(np.minimum(_CANDIDATES, most_square) - _CANDIDATES**2, 0)
    variance = sums.deviation**2 * (gaps**2).sum(axis=1) + persons * spread
    kept = _CANDIDATES[(gaps @ sums.values) ** 2 <= _Z**2 * variance]
    if not len(kept):
        return None
    low, high = float(kept[0]), float(kept[-1])
    return Figure(float(np.clip(worth @ sums.values / persons, low, high)), low, high)


def auc(counts: NoisySum) -> Figure | None:
    """`counts` are those of the first class by rising score, and then those of the second."""
    first, second = counts.values.reshape(2, -1)
    sizes = first.sum(), second.sum()
    if min(sizes) <= 3 * counts.deviation * math.sqrt(len(first)) or min(sizes) < 10:
        return None
    first, second = first / sizes[0], second / sizes[1]
    ranks = 1 - second.cumsum() + second / 2, first.cumsum() - first / 2
    value = float(second @ ranks[1])
    noise = sum(((r - value) ** 2).sum() / size**2 for r, size in zip(ranks, sizes, strict=True))
    sampling = sum(
        np.maximum(shares, 0) @ (r - value) ** 2 / size
        for shares, r, size in zip((first, second), ranks, sizes, strict=True)
    )
    # Two persons in one bin count as a tie, though they could be in either order.
    reach = _Z * math.sqrt(counts.deviation**2 * noise + sampling) + max(first @ second, 0) / 2
    found = Figure(value, value - reach, value + reach).within(_WIDEST)
    return found and Figure(*np.clip(found, 0, 1).tolist())

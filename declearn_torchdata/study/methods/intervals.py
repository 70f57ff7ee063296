"""From noisy sums to figures, each with a 95% interval for the noise and the sampling.

An interval keeps each value that a test would not reject, as Wilson's and Fieller's do. A person
weighs at most 1, so taking the total weight for the number of persons allows for several rows.
"""

import math
from collections.abc import Callable

import numpy as np

from ..ask import NoisySum
from ..results import Figure
from .ratios import Z as Z
from .ratios import fieller, figure

MEAN, SQUARE = np.array([0, 0.5, 1]), np.array([0, 0, 1])  # what each of three moments is worth
_CANDIDATES = (1 - np.cos(np.linspace(0, np.pi, 4001))) / 2  # finer near the ends
_COPULA = 0.02  # by which concordance at the medians may differ from that over all pairs
_LEAST_SPREAD = 0.2  # of the most that values from 0 to 1 can have


def _not_rejected(value: float, variance: Callable[[np.ndarray], np.ndarray]) -> Figure:
    value = float(np.clip(value, 0, 1))
    kept = _CANDIDATES[(_CANDIDATES - value) ** 2 <= Z**2 * variance(_CANDIDATES)]
    return Figure(value, float(kept.min(initial=value)), float(kept.max(initial=value)))


def _noise(worth: np.ndarray, means: np.ndarray, noise_std: float) -> np.ndarray:
    return noise_std**2 * ((worth[:, None] - means) ** 2).sum(axis=0)


def mean(sums: NoisySum, worth: np.ndarray, most_square: float = 1) -> Figure:
    """Return the mean of values from 0 to 1, whose square's mean is at most `most_square`."""
    weight = max(sums.values.sum(), 1e-6)

    def variance(means: np.ndarray) -> np.ndarray:
        spread = np.maximum(np.minimum(means, most_square) - means**2, 0)
        return _noise(worth, means, sums.noise_std) / weight**2 + spread / weight

    return _not_rejected(worth @ sums.values / weight, variance)


def auc(histogram_noise: float, shares: np.ndarray, placements: NoisySum) -> Figure:
    """Correct the AUC of two rough histograms by each class's mean placement among the other.

    What is left of the histograms' errors is their product. `shares` are their tidied counts.
    """
    moments = placements.values.reshape(3, 2).T
    weights = np.maximum(moments.sum(axis=1), 1e-6)
    means, squares = moments @ MEAN / weights, moments @ SQUARE / weights
    value = means.sum() - shares[1] @ (shares[0].cumsum() - shares[0] / 2)
    usual, doubts = means.clip(0.01, 0.99), placements.noise_std / weights
    spreads = ((squares - means**2 + doubts / 2) / (usual * (1 - usual))).clip(_LEAST_SPREAD, 1)
    rough = np.minimum(histogram_noise / weights, 1 / shares.shape[1]).prod()
    left = (shares.shape[1] * rough) ** 2 + (shares[0] @ shares[1]) ** 4 / 4

    def variance(aucs: np.ndarray) -> np.ndarray:
        noise = (_noise(MEAN, m + aucs - value, d) for m, d in zip(means, doubts, strict=True))
        return sum(noise) + (spreads / weights).sum() * aucs * (1 - aucs) + left

    return _not_rejected(value, variance)


def variance_of(share: Figure) -> Figure:
    """Return p(1 - p), which is the Brier score of giving everybody the risk p."""
    value, *ends = (p * (1 - p) for p in share)
    return Figure(value, min(ends), 0.25 if share.low < 0.5 < share.high else max(ends))


def observed_expected(totals: NoisySum) -> Figure:
    """The squared gaps are the sampling variance at a ratio of 1, and are scaled up beyond it."""
    (observed, expected, gaps), noise = totals.values * 2**0.5, 2 * totals.noise_std**2
    gaps = max(gaps, 0) + noise**0.5
    return fieller(observed, expected, (noise + gaps, 0, noise), 0, math.inf)


def c_index(auc: Figure, risk: Figure, timing: NoisySum) -> Figure:
    """Join the pairs of an event and none, whose concordance is the AUC, to those of two events.

    Among those, Yule's coefficient at the medians stands for Kendall's τ, as under normal laws.
    """
    cells = timing.values.clip(0) + 0.5 + timing.noise_std / 2
    root = math.sqrt(cells[1] * cells[2] / (cells[0] * cells[3]))
    among = root / (1 + root)
    spread = math.sqrt((1 / cells + (timing.noise_std / cells) ** 2).sum()) / 8
    part, least, most = (p / (2 - p) for p in risk)
    value = auc.value + part * (among - auc.value)
    others = part * Z * math.hypot(spread, _COPULA), (most - least) / 2 * (among - auc.value)
    low, high = (math.hypot((1 - part) * (end - auc.value), *others) for end in auc[1:])
    return figure(value, value - low, value + high, 0, 1)

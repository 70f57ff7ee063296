"""What must be known of a time or a count before a model can predict it."""

import dataclasses
import math

import numpy as np

from ...privacy.core.queries import FollowUp, Histogram
from ...privacy.core.queries.follow_up import COUNT_WEIGHT
from ...privacy.core.queries.targets import Censoring, Classes, Counts
from ...schema.schema import rules_of
from ..ask import Ask
from .scaling import Outcome, Statistics

_SHARE = 0.06
_BINNING = 0.15  # of one bin's censoring, by which the weights may be off within it
_MOST_LOST = 0.9  # of those at risk, in one bin


def with_outcome(ask: Ask, statistics: Statistics, y: str) -> tuple[Ask, Statistics]:
    """Return what is left to ask with, and statistics whose `target` works for any outcome."""
    if not ((rule := rules_of(statistics.schema, "y")[y]).horizon or rule.count):
        return ask, statistics
    own, rest = ask.part(_SHARE), ask.part(1 - _SHARE)
    outcome = _risk(own, y, rule.horizon) if rule.horizon else _rate(own, y, bool(rule.exposure))
    rest = dataclasses.replace(rest, mean_weight=rest.mean_weight * outcome.weight)
    return rest, dataclasses.replace(statistics, outcome=outcome)


def _risk(ask: Ask, y: str, horizon: float) -> Outcome:
    """Weigh each person by the inverse of their chance to be followed for as long as they were.

    That chance is a life table of the censorings, which are taken to be independent of the risk
    (Graf and others, 1999, "Assessment and comparison of prognostic classification schemes").
    """
    bins = int(np.clip(math.sqrt(ask.weight / ask.noise_std()) / 1.5, 3, 40))
    edges = np.linspace(0, horizon, bins + 1)
    found = ask(FollowUp(f"time.{y}", f"y.{y}", edges[1:]), 1)
    counts, noise_std = found.values[: 2 * bins + 1] / COUNT_WEIGHT, found.noise_std / COUNT_WEIGHT
    events, lost, rest = counts[:bins], counts[bins:-1], max(counts[-1], noise_std)
    at_risk = np.maximum(rest + (events + lost)[::-1].cumsum()[::-1] - events, rest)
    # A censoring is counted at its nearest edge, so this is the chance at each bin's middle.
    hazards = (lost / at_risk).clip(-0.5, _MOST_LOST)
    followed = np.r_[(1 - hazards[0]) ** -0.5, 1, (1 - hazards).cumprod()]
    worth = followed.min() / followed
    times = np.r_[0, (edges[1:] + edges[:-1]) / 2, horizon]
    weighed = np.maximum(events * worth[1:-1], 0) + noise_std / bins
    earlier, total = weighed.cumsum() / weighed.sum(), weighed.sum() + rest * worth[-1]
    doubt = math.hypot(
        np.linalg.norm(earlier * noise_std / (at_risk * (1 - hazards))),
        _BINNING * np.abs(hazards).mean(),
    )
    risk = float(np.clip(max(events @ worth[1:-1], noise_std) / total, 1e-4, 0.99))
    target = Classes(f"y.{y}", np.ones(2), Censoring(f"time.{y}", times, worth, float(worth[-1])))
    middle = float(np.interp(0.5, np.append(0, earlier), edges))
    return Outcome(target, np.array([1 - risk, risk]), min(total / ask.weight, 1), doubt, middle)


def _rate(ask: Ask, y: str, has_exposure: bool) -> Outcome:
    edges = np.unique(np.floor(np.append(0, 2.0 ** np.arange(0, 20, 0.75))))
    shares = shown_shares(ask, f"y.{y}", edges, 1 - 0.3 * has_exposure)
    counts = np.r_[0, (edges[1:] + edges[:-1] + 1) / 2, edges[-1]]
    mean = max(float(shares @ counts), min(ask.noise_std() / ask.weight, 1))
    spread, exposure = math.sqrt(max(shares @ (counts - mean) ** 2, mean)) / mean, 1.0
    if has_exposure:
        edges = 2.0 ** np.arange(-10, 22)
        exposure = 0.7 * shown_shares(ask, f"exposure.{y}", edges, 0.3) @ np.r_[edges, edges[-1]]
    target = Counts(f"y.{y}", f"exposure.{y}", mean, spread)
    return Outcome(target, log_rate=math.log(mean / (exposure or 1)))


def shown_shares(ask: Ask, field: str, edges: np.ndarray, share: float) -> np.ndarray:
    """Return a histogram's shares, without the bins that are lost in the noise."""
    found = ask(Histogram(field, edges), share)
    shown = found.values * (found.values >= min(3 * found.noise_std, found.values.max()))
    return shown.clip(0) / max(shown.sum(), 1e-9)

"""The epsilon of DP-SGD's steps. Opacus is imported late, since a study's sums do without it."""

import contextlib
import functools
import math
import warnings
from collections.abc import Iterable, Iterator

import numpy as np

from . import pld
from .terms import Steps

BOUNDING_ACCOUNTANTS = ("rdp", "prv")  # "gdp" is an approximation that can fall below the truth
OPACUS_MARGIN = 0.01  # what Opacus's PRV accountant adds to its estimate
NOISE_RANGE = (1e-3, 1e7)  # beyond it, the accountants' arithmetic fails

_CHEAP_GRID = 400_000  # points that Opacus handles in about 0.2 s
_CLOSE = 1.028


def epsilon_of(history: Iterable[Steps], delta: float, accountant: str) -> float:
    """Return an upper bound on epsilon. It is quickest when only the last entry has changed."""
    return _epsilon(merged(history), delta, accountant)


def merged(history: Iterable[Steps]) -> tuple[Steps, ...]:
    """Join like entries, which leaves epsilon as it is. The last entry stays last."""
    counts: dict[tuple[float, float], int] = {}
    for noise, rate, steps in history:
        if steps:
            key = min(noise, NOISE_RANGE[1]), rate
            counts[key] = counts.pop(key, 0) + steps
    return tuple(Steps(*key, steps) for key, steps in counts.items())


@functools.lru_cache(maxsize=256)
def _epsilon(history: tuple[Steps, ...], delta: float, accountant: str) -> float:
    if not history:
        return 0.0
    if min(entry.noise_multiplier for entry in history) < NOISE_RANGE[0]:
        return math.inf
    tight = pld.epsilon(history, delta) if accountant == "prv" else None
    if tight is None:
        return _by_rdp(history, delta)
    if len(history) == 1 and tight + OPACUS_MARGIN <= _CLOSE * tight:
        # Where it costs little, give the very figure that users get from Opacus.
        theirs = by_opacus(history[0], delta, tight, _CHEAP_GRID)
        if theirs is not None and tight <= theirs <= _CLOSE * tight:
            return theirs
    return tight


def by_opacus(entry: Steps, delta: float, about: float, most_points: int) -> float | None:
    """Ask Opacus's PRV accountant for an epsilon near `about`, if its grid will be small."""
    from opacus.accountants import PRVAccountant

    reach = 3 + 1.5 * about + 3 / entry.noise_multiplier + 0.5 / entry.noise_multiplier**2
    spacing = OPACUS_MARGIN / math.sqrt(entry.steps * math.log(12_000 / delta) / 2)
    if 2 * reach / spacing > most_points:
        return None
    accountant = PRVAccountant()
    accountant.history = [tuple(entry)]
    with quiet(), contextlib.suppress(ValueError, RuntimeError, OverflowError):
        epsilon = float(accountant.get_epsilon(delta))
        return epsilon if math.isfinite(epsilon) else None
    return None


def _by_rdp(history: tuple[Steps, ...], delta: float) -> float:
    from opacus.accountants import RDPAccountant
    from opacus.accountants.analysis import rdp

    with quiet():
        total = sum(_rdp_of_step(noise, rate) * steps for noise, rate, steps in history)
        orders = RDPAccountant.DEFAULT_ALPHAS
        return max(0.0, float(rdp.get_privacy_spent(orders=orders, rdp=total, delta=delta)[0]))


@functools.lru_cache(maxsize=4096)
def _rdp_of_step(noise: float, rate: float) -> np.ndarray:
    from opacus.accountants import RDPAccountant
    from opacus.accountants.analysis import rdp

    orders = RDPAccountant.DEFAULT_ALPHAS
    return rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=orders)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Opacus warns when its bound could be tighter, and takes log(0) at a rate of 1."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Optimal order is")
        yield

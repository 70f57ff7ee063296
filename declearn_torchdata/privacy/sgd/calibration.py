"""The noise at which a plan spends its budget."""

import functools
import math
from collections.abc import Callable

from opacus.accountants.utils import get_noise_multiplier

from ...errors import PrivacyError, warn
from ..core.accounting import pld
from ..core.accounting.bounds import NOISE_RANGE, OPACUS_MARGIN, by_opacus, epsilon_of, quiet
from ..core.accounting.terms import Budget, Steps

_AFFORDABLE_GRID = 1_500_000  # points that Opacus handles in about 1 s and 250 MB


def calibrate(
    budget: Budget, rate: float, steps: int, accountant: str, *, as_opacus_reports: bool = False
) -> float:
    """Return the noise multiplier at which `steps` spend the budget, and no more.

    The spending is that of `epsilon_of`, or with `as_opacus_reports` that of Opacus's own
    `get_epsilon`, which is higher by about 0.01 under "prv".
    """
    try:
        if accountant != "prv":
            return _by_opacus_search(budget, rate, steps, accountant)
        noise, is_tight = _by_prv(budget, rate, steps, as_opacus_reports)
    except (ValueError, RuntimeError, OverflowError) as error:
        raise PrivacyError(
            f"The {accountant} accountant finds no noise that meets {budget} in {steps} steps "
            f"({error}). Change the budget or the accountant."
        ) from None
    if not is_tight:
        warn(
            f"The prv accountant cannot resolve {budget} over {steps} steps, so the noise follows "
            "the looser rdp bound. The budget holds. A larger delta, a smaller epsilon or fewer "
            "steps would let prv choose."
        )
    return noise


def _tolerance(epsilon: float) -> float:
    return 0.01 * max(1, epsilon / 100)


@functools.lru_cache(maxsize=256)
def _by_opacus_search(budget: Budget, rate: float, steps: int, accountant: str) -> float:
    with quiet():
        return get_noise_multiplier(
            target_epsilon=budget.epsilon,
            target_delta=budget.delta,
            sample_rate=rate,
            steps=steps,
            accountant=accountant,
            epsilon_tolerance=_tolerance(budget.epsilon),
        )


@functools.lru_cache(maxsize=256)
def _by_prv(budget: Budget, rate: float, steps: int, as_opacus: bool) -> tuple[float, bool]:
    epsilon, delta = budget
    if as_opacus and epsilon <= OPACUS_MARGIN:
        raise ValueError(f"Opacus reports no epsilon below {OPACUS_MARGIN}")

    def tight(noise: float, delta: float = delta) -> float | None:
        return pld.epsilon((Steps(noise, rate, steps),), delta)

    def reported(noise: float, delta: float = delta) -> float:
        return epsilon_of([Steps(noise, rate, steps)], delta, "prv")

    def quickly(noise: float, delta: float = delta) -> float:
        bound = tight(noise, delta)
        return reported(noise, delta) if bound is None else bound

    def opacus_reports(noise: float) -> float:
        # Opacus's estimate errs by at most its margin, and by a thousandth of delta, twice.
        bound = quickly(noise, 0.998 * delta)
        theirs = by_opacus(Steps(noise, rate, steps), delta, bound, _AFFORDABLE_GRID)
        return bound + 2 * OPACUS_MARGIN if theirs is None else theirs

    # Start from the central limit, and come close before asking Opacus, which is slow.
    tail = -2 * math.log(delta)
    shift = math.sqrt(tail + 2 * epsilon) - math.sqrt(tail)
    noise = max(math.log1p((shift / rate) ** 2 / steps), 1e-12) ** -0.5
    if as_opacus or epsilon > 0.4:
        noise = _search(quickly, epsilon - OPACUS_MARGIN, noise)
    noise = _search(opacus_reports if as_opacus else reported, epsilon, noise)
    return noise, tight(noise) is not None


def _search(spends: Callable[[float], float], epsilon: float, noise: float) -> float:
    """Return a noise that was seen to spend at most `epsilon`, and nearly that."""
    tolerance = min(_tolerance(epsilon), 0.005 * epsilon)
    low, high = NOISE_RANGE
    slope, last = -1.5, None  # of log epsilon against log noise, which is nearly straight
    for turn in range(60):
        spent = spends(noise)
        if epsilon - tolerance < spent <= epsilon:
            return noise
        low, high = (low, noise) if spent <= epsilon else (noise, high)
        if high < low * (1 + 1e-6):  # the bound jumps here, from one method to another
            break
        x, y = math.log(noise), math.log(max(spent, 1e-12) / (epsilon - tolerance / 2))
        if last and (y - last[1]) * (x - last[0]) < 0:
            slope = (y - last[1]) / (x - last[0])
        last = x, y
        noise *= math.exp(max(-1.0, min(2.0, -y / slope)))
        if turn > 10 or not low < noise < high:
            noise = math.sqrt(low * high)
    if high == NOISE_RANGE[1]:
        raise ValueError("the budget is too low")
    return high

"""Gaussian differential privacy (Dong, Roth and Su, 2022, arXiv 1905.02383).

Noise of standard deviation 1/μ, on a sum that one person moves by a norm of at most 1, is μ-GDP.
The squares of μ add up over releases, and μ converts to (ε, δ) with no loss.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy


def delta_of(mu: float, epsilon: Any) -> Any:
    present, absent = (scipy.special.log_ndtr(half - epsilon / mu) for half in (mu / 2, -mu / 2))
    return -np.exp(present) * np.expm1(np.minimum(epsilon + absent - present, 0))


@functools.lru_cache(maxsize=256)
def epsilon_of(mu: float, delta: float) -> float:
    if not mu or delta_of(mu, 0) <= delta:
        return 0.0
    return boundary(lambda epsilon: delta_of(mu, epsilon) <= delta, mu * (mu + 40), 0)


@functools.lru_cache(maxsize=256)
def mu_of(epsilon: float, delta: float) -> float:
    return boundary(lambda mu: delta_of(mu, epsilon) <= delta, 0, epsilon + 40)


def boundary(holds: Callable[[float], bool], safe: float, unsafe: float, turns: int = 50) -> float:
    """Return the nearest value to `unsafe` at which `holds` was seen to hold, or else `safe`."""
    for _ in range(turns):
        middle = (safe + unsafe) / 2
        safe, unsafe = (middle, unsafe) if holds(middle) else (safe, middle)
    return safe

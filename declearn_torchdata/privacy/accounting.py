"""Opacus's accountants, asked about the rate and the steps that really run."""

import contextlib
import math
import numbers
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opacus.accountants import create_accountant
from opacus.accountants.utils import get_noise_multiplier

from ..errors import PrivacyError

BOUNDING_ACCOUNTANTS = ("rdp", "prv")  # "gdp" is an approximation that can fall below the truth


class Budget(NamedTuple):
    epsilon: float
    delta: float

    @classmethod
    def parse(cls, value: Any, name: str) -> "Budget":
        pair = isinstance(value, Sequence) and len(value) == 2
        if pair and all(isinstance(number, numbers.Real) for number in value):
            budget = cls(float(value[0]), float(value[1]))
            if 0 < budget.epsilon < math.inf and 0 < budget.delta < 1:
                return budget
        raise PrivacyError(f"{name} must be (epsilon, delta), with epsilon > 0 and 0 < delta < 1.")

    def __str__(self) -> str:
        return f"(epsilon={self.epsilon:g}, delta={self.delta:g})"


class Steps(NamedTuple):
    """A number of like steps of DP-SGD: one entry of an accountant's history."""

    noise_multiplier: float
    sample_rate: float
    steps: int


def calibrate(budget: Budget, rate: float, steps: int, accountant: str) -> float:
    """Return the noise multiplier at which `steps` spend the budget, and no more."""
    try:
        with _quiet():
            return get_noise_multiplier(
                target_epsilon=budget.epsilon,
                target_delta=budget.delta,
                sample_rate=rate,
                steps=steps,
                accountant=accountant,
                epsilon_tolerance=0.01 * max(1, budget.epsilon / 100),
            )
    except (ValueError, RuntimeError, OverflowError) as error:
        raise PrivacyError(
            f"The {accountant} accountant finds no noise that meets {budget} in {steps} steps "
            f"({error}). Change the budget or the accountant."
        ) from None


def epsilon_of(history: Sequence[Steps], delta: float, accountant: str) -> float:
    tally = create_accountant(accountant)
    tally.history = [tuple(entry) for entry in history if entry.steps]
    with _quiet():
        return float(tally.get_epsilon(delta)) if tally.history else 0.0


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Opacus warns when its bound could be tighter, which leaves it a bound."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimal order is")
        yield

"""What accounting speaks of: budgets, steps and totals."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....errors import PrivacyError, show


def is_between(value: Any, low: float = 0, high: float = math.inf) -> bool:
    """Say whether `value` is a number strictly between the two."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return real and low < value < high


def positive(name: str, value: Any, below: float = math.inf) -> float:
    """Return `value` as a float, or refuse it."""
    if not is_between(value, 0, below):
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise PrivacyError(f"{name} must be a number above 0 and {limit}, not {show(value)}.")
    return float(value)


class Budget(NamedTuple):
    epsilon: float
    delta: float

    @classmethod
    def parse(cls, value: Any, name: str) -> "Budget":
        pair = isinstance(value, Sequence) and len(value) == 2
        if pair and is_between(value[0]) and is_between(value[1], 0, 1):
            return cls(float(value[0]), float(value[1]))
        raise PrivacyError(f"{name} must be (epsilon, delta), with epsilon > 0 and 0 < delta < 1.")

    def __str__(self) -> str:
        return f"(epsilon={self.epsilon:g}, delta={self.delta:g})"


class Steps(NamedTuple):
    """A number of like steps of DP-SGD: one entry of an accountant's history."""

    noise_multiplier: float
    sample_rate: float
    steps: int


class Spent(tuple[float, float]):
    """The pair `(epsilon, delta)`, which also knows the `unit` it protects: "row" or "person"."""

    unit: str

    def __new__(cls, epsilon: float, delta: float, unit: str) -> "Spent":
        self = super().__new__(cls, (float(epsilon), float(delta)))
        self.unit = unit
        return self

    def __getnewargs__(self) -> tuple[float, float, str]:
        return self.epsilon, self.delta, self.unit

    def __reduce_ex__(self, protocol: Any) -> Any:
        """`torch.load` refuses a class of ours, so under `torch.save`'s protocol it is a tensor."""
        if protocol != 2:
            return super().__reduce_ex__(protocol)
        import torch

        pair = torch.tensor(self, dtype=torch.float64)
        vars(pair).update(epsilon=self.epsilon, delta=self.delta, unit=self.unit)
        return pair.__reduce_ex__(protocol)

    @property
    def epsilon(self) -> float:
        return self[0]

    @property
    def delta(self) -> float:
        return self[1]

    def __repr__(self) -> str:
        return f"{super().__repr__()} per {self.unit}"

"""All that an analysis can do: ask the sites for a noisy sum."""

import dataclasses
from typing import NamedTuple, Protocol

import numpy as np

from ..privacy.core.queries import Query
from ..privacy.core.rows import Side
from .messages import LocalSteps

COUNT_SHARE = 0.015


class NoisySum(NamedTuple):
    """`noise_std` is that of each value. `weight` is about that of all the rows in the sum.

    `weight_std` is that of the noise on the weight.
    """

    values: np.ndarray
    noise_std: float
    weight: float
    sites: tuple[str, ...] = ()
    weight_std: float = 0


class Sites(Protocol):
    """The coordinator, as analyses see it. Shares are of the whole study's budget."""

    names: list[str]
    sizes: dict[str, float]  # the noisy counts of persons
    mu: float

    def sum(
        self, query: Query, share: float, side: Side, max_rows: int, own_noise: bool
    ) -> NoisySum: ...

    def noise_variance(self, own_noise: bool) -> float: ...

    def train(
        self, steps: dict[str, LocalSteps], say_in_mean: dict[str, float]
    ) -> tuple[np.ndarray, tuple[str, ...]]: ...

    def begin(self, title: str) -> None: ...

    def end(self, *words: str) -> None: ...


@dataclasses.dataclass(frozen=True)
class Ask:
    """It may spend `budget`, on the persons of `side`, whose rows weigh `mean_weight` a head.

    With `own_noise`, each site adds all of its own, even in a study that shares it.
    """

    sites: Sites
    budget: float
    side: Side = "all"
    max_rows: int = 1
    mean_weight: float = 1
    own_noise: bool = False
    absent: set[str] = dataclasses.field(default_factory=set)  # from any of its sums

    def __call__(self, query: Query, share: float) -> NoisySum:
        """Spend a share of this budget. The shares of all calls must add up to at most 1."""
        found = self.sites.sum(query, share * self.budget, self.side, self.max_rows, self.own_noise)
        self.absent.update(set(self.sites.names) - set(found.sites))
        weight_std = (len(found.sites) / COUNT_SHARE) ** 0.5 / self.sites.mu * self.mean_weight
        return found._replace(weight=found.weight * self.mean_weight, weight_std=weight_std)

    def part(self, share: float) -> "Ask":
        return dataclasses.replace(self, budget=share * self.budget)

    def of_side(self, side: Side, persons: float) -> "Ask":
        """Each side has the whole budget. `persons` is its share of them."""
        return dataclasses.replace(self, side=side, mean_weight=persons * self.mean_weight)

    def noise_std(self, share: float = 1) -> float:
        return (
            self.sites.noise_variance(self.own_noise) / (share * self.budget)
        ) ** 0.5 / self.sites.mu

    @property
    def weight(self) -> float:
        return max(sum(self.sites.sizes.values()), 1) * self.mean_weight

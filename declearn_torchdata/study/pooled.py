"""A quick stand-in for the sites, on made-up rows. Its noise is seeded, so it protects nobody."""

import numpy as np

from ..privacy.core.budget import MIN_SHARE
from ..privacy.core.curator import exact_sum
from ..privacy.core.queries import Query
from ..privacy.core.rows import Rows, Side
from ..privacy.core.sums import GRID
from .ask import COUNT_SHARE, NoisySum
from .definition import Study
from .messages import LocalSteps


class PooledSites:
    """The real queries and bounds on all rows at once, with the noise of all the study's sites.

    Each row stands for `copies` rows. `spent` adds up the shares asked for, on whichever side, and
    `spent_by_stage` has its value at the end of each stage.
    """

    def __init__(
        self,
        study: Study,
        columns: dict[str, np.ndarray],
        draws: np.random.Generator,
        persons: np.ndarray | None = None,
        *,
        copies: float = 1,
        mu: float | None = None,
    ) -> None:
        persons = np.arange(len(next(iter(columns.values())))) if persons is None else persons
        # A model's own code is not run, so its outputs are made up too.
        counts = np.bincount(persons)[persons]
        rows = Rows(columns, persons, counts, lambda _, own: np.sin(own.persons)[None])
        is_held_out = (persons * 0.6180339887498949) % 1 < study.held_out  # spread evenly
        self._sides = {
            "all": rows,
            "trained": rows.take(~is_held_out),
            "held_out": rows.take(is_held_out),
        }
        self._study, self._draws, self._copies = study, draws, copies
        self.names, self.mu = study.sites, mu or study.mu
        self.spent, self.spent_by_stage = 0.0, list[float]()
        each, std = copies * len(np.unique(persons)) / len(self.names), COUNT_SHARE**-0.5 / self.mu
        self.sizes = {site: each + draws.normal(0, std) for site in self.names}

    def sum(
        self, query: Query, share: float, side: Side, max_rows: int, own_noise: bool = False
    ) -> NoisySum:
        self.spent += share
        total = exact_sum(self._sides[side], query, max_rows) / GRID * self._copies
        std = (self.noise_variance(own_noise) / max(share, MIN_SHARE)) ** 0.5 / self.mu
        noisy = total + self._draws.normal(0, std, len(total))
        return NoisySum(noisy, std, max(sum(self.sizes.values()), 0), tuple(self.sizes))

    def noise_variance(self, own_noise: bool) -> float:
        return self._study.noise_variance(len(self.sizes), own_noise)

    def train(
        self, steps: dict[str, LocalSteps], say_in_mean: dict[str, float]
    ) -> tuple[np.ndarray, tuple[str, ...]]:
        raise TypeError("A study's own model is trained at real sites only.")

    def begin(self, title: str) -> None:
        pass

    def end(self, *words: str) -> None:
        self.spent_by_stage.append(self.spent)

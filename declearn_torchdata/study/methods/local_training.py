"""Train a study's own torch model: local steps of DP-SGD at each site, and then their average."""

import math

import numpy as np

from ...privacy.core.queries.model import OwnModel
from ...schema.schema import rules_of
from ..ask import Ask
from ..definition import Study
from ..messages import LocalSteps
from ..models import build_model, trainable_weights
from .scaling import Statistics

_STEPS = (50, 400)
_WEIGHT_NOISE = 0.3  # what a run's noise adds to each weight
_STABLE_RATE = 0.5
_SMALL_SITE = 100  # persons for each unit of noise, below which an update is mostly noise


class LocalTraining:
    """The rate is as high as the noise allows, and then falls, which averages the noise out."""

    def __init__(
        self, ask: Ask, study: Study, statistics: Statistics, rounds: int, start: np.ndarray | None
    ) -> None:
        self._ask, self._done = ask, 0
        self._persons = 1 - study.held_out
        first = trainable_weights(build_model(study)[0]) if start is None else start
        self.model = OwnModel(statistics.estimate, first)
        sum_of_rates = _WEIGHT_NOISE * ask.weight / ask.noise_std()
        steps = math.ceil(np.clip(sum_of_rates / _STABLE_RATE, *_STEPS) / max(rounds, 1))
        factors = np.minimum(2 * np.linspace(1, 0, max(rounds, 1) * steps, endpoint=False), 1)
        rate = min(sum_of_rates / factors.sum(), _STABLE_RATE)
        self._rates = (rate * factors * self._persons / ask.mean_weight).reshape(-1, steps)
        has_arrays = any(rule.shape for rule in rules_of(study.schema, "x").values())
        self._largest_batch = 512 if has_arrays else 4096
        self.plan = {"steps_per_round": steps, "clip_norm": 1.0, "learning_rate": rate}
        self.batch_sizes: dict[str, int] = {}

    def round(self) -> tuple[str, ...]:
        ask, rates, self._done = self._ask, self._rates[self._done], self._done + 1
        sizes = {site: max(round(n * self._persons), 1) for site, n in ask.sites.sizes.items()}
        self.batch_sizes = {site: min(size, self._largest_batch) for site, size in sizes.items()}
        common = self.model, self._done, ask.budget, self._rates.size
        steps = {
            site: LocalSteps(*common, sizes[site], batch, ask.max_rows, (*rates,))
            for site, batch in self.batch_sizes.items()
        }
        small = min(sum(sizes.values()) / len(sizes), _SMALL_SITE / ask.sites.mu)
        mean, sites = ask.sites.train(steps, {s: n * min(n, small) for s, n in sizes.items()})
        self.model = OwnModel(self.model.estimate, mean)
        return sites

    def state(self) -> dict[str, np.ndarray]:
        return {"weights": self.model.weights}

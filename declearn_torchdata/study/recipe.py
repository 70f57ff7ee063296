"""How a study splits its budget and trains, chosen from public figures alone."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from ..privacy.core.accounting import Budget, calibrate
from ..privacy.sgd.trainer import PrivateTrainer
from ..schema.schema import rules_of
from .file import Study
from .models import TableModel, row_length
from .scaling import Scaling, site_weights

_STATISTICS_SHARE = 0.1
_EVALUATION_SHARES = (0.02, 0.15)
_FINEST_SCORE = 0.003  # noise on a held-out score, below which budget is better spent on training
_STEPS = (50, 400)
_OUTPUT_NOISE = 0.5  # what a run's noise adds to a built-in model's output, in logits or scales
_WEIGHT_NOISE = 0.3  # and to each weight of any other model
_NEWTON_SHARE = 0.2  # of a Newton step along one weight, which leaves room for correlated features
_OWN_MODEL_RATE = 0.5


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Federated averaging, at a rate that is constant for half of the run and then falls to 0.

    Shares are of μ², where 1/μ is the noise at which one release spends the whole budget.
    """

    statistics_share: float
    evaluation_share: float
    rounds: int
    steps_per_round: int
    clip_norm: float
    learning_rate: float  # as high as the noise allows; `rate_for` lowers it to a stable one
    trained_share: float  # of the persons, by which held-out ones make a mean gradient smaller
    largest_batch: int
    small_site: float  # the persons below which a site's update is mostly noise

    @classmethod
    def of(cls, study: Study, sizes: Sequence[int]) -> "Recipe":
        """Plan a study from its sites' public counts of persons."""
        noise = calibrate(Budget(study.epsilon, study.delta), 1.0, 1, "prv")
        on_mean = noise * math.sqrt(len(sizes)) / sum(sizes)
        statistics = _STATISTICS_SHARE * bool(Scaling(study.schema).stages)
        evaluation = 0.0
        if study.held_out:
            needed = (on_mean / study.held_out / _FINEST_SCORE) ** 2
            evaluation = float(np.clip(needed, *_EVALUATION_SHARES))
        trained = 1 - study.held_out
        # The noise on the mean of all the run's gradients, in clip norms, whatever their number.
        on_gradient = on_mean / math.sqrt(1 - statistics - evaluation) / trained
        if study.factory is None:
            length, is_quantity = row_length(study.schema), study.target[1].is_quantity
            # Errors count in full up to half of this. A low bound biases a skewed quantity's mean.
            bound = np.clip(0.25 / math.sqrt(on_gradient * length), 1.5, 16)
            clip_norm, on_weight = float(bound) if is_quantity else 1.0, _OUTPUT_NOISE / length
            stable = _NEWTON_SHARE * length / (2 if is_quantity else 0.5)
        else:
            clip_norm, on_weight, stable = 1.0, _WEIGHT_NOISE, _OWN_MODEL_RATE
        sum_of_rates = on_weight / (on_gradient * clip_norm)
        steps = math.ceil(np.clip(sum_of_rates / stable, *_STEPS) / study.rounds)
        has_arrays = any(rule.shape for rule in rules_of(study.schema, "x").values())
        return cls(
            statistics_share=statistics,
            evaluation_share=evaluation,
            rounds=study.rounds,
            steps_per_round=steps,
            clip_norm=clip_norm,
            learning_rate=sum_of_rates / float(_schedule(study.rounds, steps).sum()),
            trained_share=trained,
            largest_batch=512 if has_arrays else 4096,
            small_site=100 * noise,
        )

    def batch_size(self, persons: int) -> int:
        return min(persons, self.largest_batch)

    def rate_for(self, module: nn.Module) -> float:
        stable = _OWN_MODEL_RATE
        if isinstance(module, TableModel):
            stable = _NEWTON_SHARE / float(module.curvature)
        return min(self.learning_rate, stable)

    def train(self, module: nn.Module, trainer: PrivateTrainer, round: int) -> int:
        """Take a site's steps of one round, and return how many the plan still allowed."""
        rate = self.rate_for(module) / self.trained_share
        factors = _schedule(self.rounds, self.steps_per_round)[min(max(round, 1), self.rounds) - 1]
        taken = 0
        for taken in trainer.gradients(min(self.steps_per_round, trainer.steps_left)):
            with torch.no_grad():
                for weight in module.parameters():
                    if weight.requires_grad and weight.grad is not None:
                        weight.sub_(weight.grad, alpha=rate * factors[taken - 1])
        return taken

    def average(self, weights: np.ndarray, replies: list[tuple[int, np.ndarray]]) -> np.ndarray:
        """Pool each site's `(persons, weights)`. With no reply, the `weights` stay as they were."""
        if not replies:
            return weights
        shares = site_weights([persons for persons, _ in replies], self.small_site)
        mean = sum(share * own for share, (_, own) in zip(shares, replies, strict=True))
        return np.asarray(mean, weights.dtype)


def _schedule(rounds: int, steps: int) -> np.ndarray:
    """Return the rate's factor at each step of each round. Its fall averages the noise out."""
    left = np.linspace(1, 0, rounds * steps, endpoint=False)
    return np.minimum(2 * left, 1).reshape(rounds, steps)

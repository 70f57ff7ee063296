"""How a study splits its budget and trains, chosen from public figures alone."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from ..privacy.accounting import Budget, calibrate
from ..privacy.trainer import PrivateTrainer
from .file import Study
from .scaling import Scaling, site_weights

State = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Shares are of μ², where 1/μ is the noise at which one release spends the whole budget."""

    statistics_share: float
    evaluation_share: float
    rounds: int
    steps_per_round: int
    clip_norm: float
    learning_rate: float
    largest_batch: int
    drowned: float

    @classmethod
    def of(cls, study: Study, sizes: Sequence[int]) -> "Recipe":
        noise = calibrate(Budget(study.epsilon, study.delta), 1.0, 1, "prv")
        pooled = noise * math.sqrt(len(sizes)) / sum(sizes)
        evaluation = study.held_out and np.clip(
            (pooled / (0.003 * study.held_out)) ** 2, 0.02, 0.15
        )
        return cls(
            statistics_share=0.15 * bool(Scaling(study.schema).stages),
            evaluation_share=float(evaluation),
            rounds=study.rounds,
            steps_per_round=-(-50 // study.rounds),
            clip_norm=1.0,
            learning_rate=0.5 / (1 - study.held_out),
            largest_batch=4096,
            drowned=100 * noise,
        )

    def batch_size(self, persons: int) -> int:
        return min(persons, self.largest_batch)

    def train(self, module: nn.Module, trainer: PrivateTrainer, round: int) -> int:
        """Take a site's steps of one round, and return how many the plan still allowed."""
        optimiser = torch.optim.SGD(module.parameters(), self.learning_rate)
        taken = 0
        for _ in trainer.gradients(min(self.steps_per_round, trainer.steps_left)):
            optimiser.step()
            taken += 1
        return taken

    def start(self, weights: np.ndarray) -> State:
        return {"weights": weights.copy(), "model": weights.copy()}

    def advance(self, state: State, round: int, replies: list[tuple[int, np.ndarray]]) -> State:
        """Return the `weights` to send out next, and the best `model` so far."""
        if not replies:
            return dict(state)
        shares = site_weights([persons for persons, _ in replies], self.drowned)
        weights = sum(share * own for share, (_, own) in zip(shares, replies, strict=True))
        averaged = max(round - self.rounds // 2, 1)
        model = state["model"] + (weights - state["model"]) / averaged
        kind = state["weights"].dtype
        return {"weights": np.asarray(weights, kind), "model": model.astype(kind)}

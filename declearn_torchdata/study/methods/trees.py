"""Boosted trees, whose splits are drawn at random and whose leaves come from noisy sums.

Searching for splits would cost more budget than it wins (Maddock and others, 2022, arXiv
2210.02910). A site walks all trees for every sum, so each sum fills several, and there are only
as many sums as the linear model takes.
"""

import math

import numpy as np
import torch
from scipy.linalg import hadamard
from scipy.special import expit, logit
from torch import nn

from ...privacy.core.queries.forest import Cuts, Forest, Leaves, Subsets
from ...privacy.core.queries.targets import Classes
from ...schema.rules import Rule
from ...schema.schema import Schema, rules_of
from ..ask import Ask
from ..definition import Study
from .scaling import Statistics

_STEPS, _TREES, _DEPTH = 30, 300, 3  # with `_SPLITS`, they fix the shapes in a run's weights
_EMPHASIS = (0.3, 1, 0.4, 0.15)  # on the total, a main effect, a pair of splits, and all three
_GAINS = (0.97, 0.3)  # of the residuals and of the curvature, which together fill a norm of 1
_MOMENTUM, _AVERAGED = 0.85, 0.3
_LONGEST_STEP = 3  # in logits, or in the target's scales
_SAMPLING = 2  # counted as noise, so that a large ε does not overfit a small table
_CAUTION = 6
_MOST_FAVOURED = 10  # times the chance to be drawn of a field that shows no effect
_SPLITS = 32  # of each field, from which the trees draw
_FAR = 1e6  # scales from the centre, where a flag puts a missing number


def _layout(rounds: int) -> tuple[int, int]:
    """Return the steps in a round, and the trees in a step."""
    steps = math.ceil(_STEPS / rounds)
    return steps, math.ceil(_TREES / (steps * rounds))


class TreeModel(nn.Module):
    """A split weighs its field's features by a column of `sides`, and compares with a threshold.

    `trees` has a split for each level. They are numbered through one field after another.
    """

    sides: torch.Tensor
    thresholds: torch.Tensor
    trees: torch.Tensor
    leaves: torch.Tensor

    def __init__(self, study: Study, outputs: int) -> None:
        super().__init__()
        rules, count = rules_of(study.schema, "x"), math.prod(_layout(study.rounds)) * study.rounds
        self.widths = [len(rule.feature_names(name)) for name, rule in rules.items()]
        self.register_buffer("sides", torch.zeros(sum(self.widths), _SPLITS))
        self.register_buffer("thresholds", torch.zeros(len(rules), _SPLITS))
        self.register_buffer("trees", torch.zeros(count, _DEPTH, dtype=torch.int64))
        self.register_buffer("leaves", torch.zeros(count * 2**_DEPTH, outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        fields = x.to(self.sides.dtype).split(self.widths, dim=1)
        values = [one @ own for one, own in zip(fields, self.sides.split(self.widths), strict=True)]
        answers = (torch.cat(values, dim=1) > self.thresholds.flatten()).to(torch.int32)
        cells = torch.arange(len(self.trees), dtype=torch.int32, device=x.device)
        for level in self._levels().unbind(1):
            cells = 2 * cells + answers.index_select(1, level)
        return nn.functional.embedding(cells, self.leaves).sum(dim=1)

    def forest(self, schema: Schema, count: int | None = None) -> Forest:
        """Return the first `count` trees, or all. `schema` has the fitted centres and scales."""
        used, trees = np.unique(self._levels()[:count].numpy(), return_inverse=True)
        splits: list[Cuts | Subsets] = []
        for field, (name, rule) in enumerate(rules_of(schema, "x").items()):
            if not len(own := used[used // _SPLITS == field] % _SPLITS):
                continue
            sides = self.sides.split(self.widths)[field].double().numpy()[:, own]
            thresholds = self.thresholds[field].double().numpy()[own]
            if rule.categories:
                splits.append(Subsets(f"x.{name}", (sides > thresholds).T * 1.0))
            else:
                missing, (centre, scale) = sides[1:].sum(axis=0) > thresholds, rule.scaling
                splits.append(Cuts(f"x.{name}", centre + scale * thresholds, missing * 1.0))
        leaves = self.leaves[: len(trees) << _DEPTH].double().numpy().T
        return Forest(tuple(splits), trees.astype(float), leaves)

    def _levels(self) -> torch.Tensor:
        return self.trees.clamp(0, self.thresholds.numel() - 1)  # they may come from anyone


def _splits_of(rule: Rule, width: int, draws: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the sides and the thresholds of one field."""
    if rule.categories:
        halves = np.arange(width)[:, None].repeat(_SPLITS, axis=1) % 2 == 0
        return draws.permuted(halves, axis=0), np.full(_SPLITS, 0.5)
    ends = np.array([-1, 1]) * np.inf
    if rule.range:
        (middle, half), (centre, scale) = Rule(range=rule.range, log=rule.log).scaling, rule.scaling
        ends = (middle + np.sign(ends) * half - centre) / scale
    low, high = expit(ends / 0.7).clip(1e-9, 1 - 1e-9)
    thresholds = 0.7 * logit(low + (high - low) * (np.arange(_SPLITS) + 0.5) / _SPLITS)
    return np.vstack([np.ones(_SPLITS), np.resize([_FAR, -_FAR], _SPLITS)])[:width], thresholds


def _codes() -> np.ndarray:
    """Spell a leaf by the contrasts between a tree's sides, as a column of norm 1.

    With a plain histogram, the finest interaction would get as much of the budget as a main effect.
    """
    orders = [contrast.bit_count() for contrast in range(2**_DEPTH)]
    parts = np.take(_EMPHASIS, orders)
    return hadamard(2**_DEPTH) * np.sqrt(parts / parts.sum())[:, None]


class TreeFit:
    """Damped Newton steps with momentum, of which the last are averaged.

    Both only change how much each tree counts, so the result is still one forest.
    """

    def __init__(
        self, ask: Ask, study: Study, statistics: Statistics, rounds: int, start: np.ndarray | None
    ) -> None:
        self._ask, self._schema, self._draws = ask, statistics.schema, np.random.default_rng(0)
        offset, bend = self._choose_target(statistics, study.target[0])
        self._module = module = TreeModel(study, len(offset))
        rules = rules_of(self._schema, "x").values()
        fields = list(zip(rules, module.widths, strict=True))
        sides, thresholds = zip(*(_splits_of(*one, self._draws) for one in fields), strict=True)
        module.sides[:] = torch.tensor(np.vstack(sides))
        module.thresholds[:] = torch.tensor(np.array(thresholds))
        self._richness = np.sqrt([np.clip(n - 1, 1, 4) if r.categories else 4 for r, n in fields])
        self._signal, self._tries = np.zeros(len(fields)), np.full(len(fields), 2)
        shape = len(module.trees), 2**_DEPTH, len(offset)
        self._now, self._velocity, self._mean = np.zeros((3, *shape))
        self._now[0] = offset
        (self._per_round, self._count), self._taken = _layout(rounds), 0
        self._steps = self._per_round * rounds
        # All steps together add noise of about `allowed` to an output. More rows take more out.
        noise = math.hypot(ask.noise_std(), _SAMPLING)
        allowed = (ask.weight / noise) ** 0.25 / _CAUTION
        brake = self._steps / (1 - _MOMENTUM) * noise / allowed
        self._damping = brake + ask.weight * bend / 2**_DEPTH / 2
        self.plan = {"steps_per_round": self._per_round, "trees": len(self._now), "depth": _DEPTH}
        self.batch_sizes = {
            site: max(round(size * (1 - study.held_out)), 0)
            for site, size in ask.sites.sizes.items()
        }

    @property
    def model(self) -> Forest:
        return self._with(self._mean).forest(self._schema, self._taken * self._count)

    def state(self) -> dict[str, np.ndarray]:
        return {name: part.numpy() for name, part in self._with(self._mean).state_dict().items()}

    def round(self) -> tuple[str, ...]:
        """Return the sites that took part in every step."""
        sites = [self._take_step() for _ in range(self._per_round)]
        return tuple(site for site in sites[0] if all(site in others for others in sites))

    def _choose_target(self, statistics: Statistics, y: str) -> tuple[np.ndarray, float]:
        """Return the outputs to start from, and a row's usual curvature there, as it is weighed."""
        noise = self._ask.noise_std() * math.sqrt(2**_DEPTH / self._ask.weight)
        self._target = target = statistics.target(y, float(np.clip(noise**-0.5, 1, 4)))
        if isinstance(target, Classes):
            masses = statistics.class_shares(target.field) * target.weights.clip(1e-9)
            chances, logits = masses / masses.sum(), np.log(masses)
            offset = np.diff(logits) if len(logits) == 2 else logits - logits.max()
            worst = (target.weights * (1 - chances)).max()
            return offset, masses.sum() * (chances * (1 - chances)).max() / max(worst, 1e-3)
        log_rate = statistics.outcome.log_rate if statistics.outcome else 0
        return np.array([log_rate]), 1 / target.bound

    def _take_step(self) -> tuple[str, ...]:
        count, codes, self._taken = self._count, _codes(), self._taken + 1
        new = slice((self._taken - 1) * count, self._taken * count)
        # A field is drawn more often once it has shown an effect, which costs no budget.
        favour = np.sqrt(1 + 3 * self._signal.clip(0) / self._tries)
        odds = self._richness * favour.clip(1, _MOST_FAVOURED)
        fields = self._draws.choice(len(odds), (count, _DEPTH), p=odds / odds.sum())
        splits = fields * _SPLITS + self._draws.integers(_SPLITS, size=fields.shape)
        self._module.trees[new] = torch.tensor(splits)
        model = self._with(self._now).forest(self._schema, new.stop)
        query = Leaves(model, self._target, count, codes / count**0.5, _GAINS)
        found = self._ask(query, 1 / self._steps)
        sums = found.values.reshape(count, 2**_DEPTH, 2, -1).transpose(2, 3, 0, 1)
        mains = sums[0][..., 2 ** np.arange(_DEPTH)[::-1]] / found.noise_std
        np.add.at(self._signal, fields, (mains**2).mean(axis=0) - 1)
        np.add.at(self._tries, fields, 1)
        slopes, bends = (part * count**0.5 / gain for part, gain in zip(sums, _GAINS, strict=True))
        steps = slopes @ codes / ((bends @ np.linalg.inv(codes).T).clip(0) + self._damping)
        steps /= 1.5 if len(steps) > 1 else 1  # since classes that move together overshoot
        self._velocity *= min(1 - 3 / (self._taken + 2), _MOMENTUM)  # early steps are long enough
        self._velocity[new] = steps.clip(-_LONGEST_STEP, _LONGEST_STEP).transpose(1, 2, 0) / count
        self._now += self._velocity
        averaged = max(self._taken - int((1 - _AVERAGED) * self._steps), 1)
        self._mean += (self._now - self._mean) / averaged
        return found.sites

    def _with(self, leaves: np.ndarray) -> TreeModel:
        self._module.leaves = torch.tensor(leaves, dtype=torch.float32).flatten(0, 1)
        return self._module

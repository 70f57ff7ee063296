"""Boosted trees, whose splits are drawn at random and whose leaves come from noisy sums.

Searching for splits would cost more budget than it wins (Maddock and others, 2022, arXiv
2210.02910). Each sum fills several trees, and the number of sums is fixed, so a site's time is
linear in the number of trees although it walks all of them for every sum.
"""

import math

import numpy as np
import torch
from scipy.special import expit, logit
from torch import nn

from ...privacy.core.queries.forest import Cuts, Forest, Leaves, Subsets
from ...privacy.core.queries.targets import Classes, Counts
from ...schema.rules import Rule
from ...schema.schema import Schema, rules_of
from ..ask import Ask
from ..definition import Study
from .scaling import Statistics

_SUMS, _TREES, _DEPTH = 40, 320, 4
_SPLITS = 32  # of each field, from which the trees draw
_FAR = 1e6  # scales from the centre, where a flag puts a missing number


def _layout(rounds: int) -> tuple[int, int]:
    """Return the sums in a round, and the trees in a sum."""
    sums = math.ceil(_SUMS / rounds)
    return sums, math.ceil(_TREES / (sums * rounds))


class TreeModel(nn.Module):
    """A split weighs its field's features by a row of `sides`, and compares that with a threshold.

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
        """Return the first `count` trees, or all, for sites. `schema` has the centres and scales."""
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


class TreeFit:
    def __init__(
        self, ask: Ask, study: Study, statistics: Statistics, rounds: int, start: np.ndarray | None
    ) -> None:
        self._ask, self._schema, self._draws = ask, statistics.schema, np.random.default_rng(0)
        self._target = target = statistics.target(study.target[0], 1.5)
        offset, self._bend = np.zeros(1), 1 / 1.5
        if isinstance(target, Classes):
            masses = statistics.class_shares(target.field) * target.weights.clip(1e-9)
            chances, logits = masses / masses.sum(), np.log(masses)
            offset = np.diff(logits) if len(logits) == 2 else logits - logits.max()
            self._bend = masses.sum() * (chances * (1 - chances)).max()
        if isinstance(target, Counts) and statistics.outcome:
            offset, self._bend = offset + statistics.outcome.log_rate, 1 / target.bound
        self._module = module = TreeModel(study, len(offset))
        fields = zip(rules_of(self._schema, "x").values(), module.widths, strict=True)
        sides, thresholds = zip(*(_splits_of(*one, self._draws) for one in fields), strict=True)
        module.sides[:] = torch.tensor(np.vstack(sides))
        module.thresholds[:] = torch.tensor(np.array(thresholds))
        self._trees = module.trees.numpy()
        self._leaves = module.leaves.numpy().reshape(len(self._trees), -1, len(offset))
        self._leaves[0] += offset
        (self._per_round, self._count), self._grown = _layout(study.rounds), 0
        self.plan = {"steps_per_round": self._per_round, "trees": len(self._trees), "depth": _DEPTH}
        self.batch_sizes = {
            site: max(round(size * (1 - study.held_out)), 0)
            for site, size in ask.sites.sizes.items()
        }

    @property
    def model(self) -> Forest:
        return self._module.forest(self._schema, self._grown)

    def state(self) -> dict[str, np.ndarray]:
        return {name: values.numpy() for name, values in self._module.state_dict().items()}

    def round(self) -> tuple[str, ...]:
        """Return the sites that took part in every sum."""
        sites = [self._grow() for _ in range(self._per_round)]
        return tuple(site for site in sites[0] if all(site in others for others in sites))

    def _grow(self) -> tuple[str, ...]:
        count, new = self._count, slice(self._grown, self._grown + self._count)
        self._trees[new] = self._draws.integers(
            self._module.thresholds.numel(), size=(count, _DEPTH)
        )
        self._grown += count
        query = Leaves(self.model, self._target, count, 0.0, (0.95, 0.3))
        found = self._ask(query, count / len(self._trees))
        sums = found.values.reshape(count, -1, 2**_DEPTH).transpose(0, 2, 1) * count**0.5
        noise = found.noise_std * count**0.5
        bends = (sums[..., -1:] / 0.3).clip(0) + found.weight * self._bend / 8 + 8 * noise
        self._leaves[new] += (sums[..., :-1] / bends).clip(-2, 2) / count
        return found.sites

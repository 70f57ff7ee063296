"""What a site counts to judge a model, and how the server chooses what to ask for.

`curve` follows the persons trained on. `histogram` and `score` are of the held-out ones: for two
classes the histogram gives the AUC, and for a quantity it shows how large errors get.
"""

import dataclasses
import functools
import math

import numpy as np
import torch
from torch import nn

from ..privacy.statistics import NoisySum
from ..schema.rules import Rule
from ..schema.schema import Schema, rules_of
from .file import Study
from .models import input_shapes
from .outputs import outputs_apart, probabilities, quantities

MAX_BINS = 100
_CURVE_POINTS = 10
_MAX_PERSONS = {"curve": 20_000, "histogram": 200_000, "score": 200_000}
_ERROR_BINS = 10
_USUAL_ERRORS = 3  # in the target's scales
_MADE_UP_VALUES = 2**20


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """`study` has the fitted schema, and `persons` is the public count at all sites."""

    study: Study
    persons: int

    @functools.cached_property
    def _target(self) -> Rule:
        return self.study.target[1]

    @property
    def _classes(self) -> int:
        return len(self._target.class_names)

    @property
    def curve_rounds(self) -> list[int]:
        rounds = self.study.rounds
        points = min(rounds, _CURVE_POINTS) if self.study.held_out else 0
        return [-(-rounds * point // points) for point in range(1, points + 1)]

    @property
    def releases(self) -> dict[str, tuple[int, float]]:
        """How often each release is made, and its part of the evaluation's budget."""
        if not self.study.held_out:
            return {}
        histogram = {0: 0.15, 2: 0.5}.get(self._classes, 0)
        planned = {
            "curve": (len(self.curve_rounds), 0.2),
            "histogram": (1, histogram),
            "score": (1, 0.8 - histogram),
        }
        return {name: plan for name, plan in planned.items() if plan[1]}

    def rate(self, release: str) -> float:
        """Past some number of persons, more of them take time and add nothing."""
        side = 1 - self.study.held_out if release == "curve" else self.study.held_out
        return min(1.0, _MAX_PERSONS[release] / (side * self.persons))

    @property
    def score_size(self) -> int:
        return 2 if self._classes else 3

    def histogram_size(self, edges: np.ndarray) -> int:
        return (len(edges) + 1) * max(self._classes, 1)

    def scores(self, output: torch.Tensor, y: torch.Tensor, cap: float) -> np.ndarray:
        """Each row's entries add up to 1, so that their noisy total counts the persons."""
        if self._classes:
            right = probabilities(output).argmax(dim=1) == y.flatten()
            return torch.stack([right, ~right], dim=1).numpy()
        error = (self._errors(output, y) / cap).nan_to_num(1).clamp(0, 1)
        return torch.stack([error**2, error - error**2, 1 - error], dim=1).numpy()

    def histogram(self, output: torch.Tensor, y: torch.Tensor, edges: np.ndarray) -> np.ndarray:
        values = _logits(output) if self._classes else self._errors(output, y)
        cells = np.sort(edges).searchsorted(values.numpy())
        if self._classes:
            cells += (len(edges) + 1) * y.flatten().long().numpy()
        return cells[:, None] == np.arange(self.histogram_size(edges))

    def _errors(self, output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return (quantities(output, self._target) - quantities(y, self._target)).abs()

    @property
    def usual_cap(self) -> float:
        """An error that few should pass, as far as the target's scale tells."""
        if self._classes:
            return 1.0
        ends = quantities(torch.tensor([-_USUAL_ERRORS, 0, _USUAL_ERRORS]), self._target)
        return max(float(ends.diff().max()), self._widest_error * 1e-9)

    @property
    def _widest_error(self) -> float:
        low, high = self._target.range or (0, 1)
        return high - low

    def edges(self, module: nn.Module, deviation: float) -> np.ndarray:
        """Choose the histogram's bins from the model and public figures."""
        if not self._classes:
            return self.usual_cap * 2.0 ** np.arange(-1, _ERROR_BINS - 2)
        # Finer bins leave fewer ties and gather more noise. This many make the two alike.
        persons = self.persons * self.study.held_out * self.rate("histogram")
        bins = int(np.clip((0.35 * persons / deviation) ** (2 / 3), 4, MAX_BINS))
        logits = _logits(outputs_apart(module, _made_up_rows(self.study.schema))).nan_to_num(
            0, 0, 0
        )
        return np.quantile(logits.numpy(), np.arange(1, bins) / bins)

    def cap(self, edges: np.ndarray, counts: NoisySum) -> float:
        """Return a bound that is well above every error that shows through the noise."""
        if self._classes:
            return 1.0
        tops = np.append(2 * edges, math.inf)[counts.values > 3 * counts.deviation + 0.5]
        return float(min(tops.max(initial=self.usual_cap), self._widest_error))


def _logits(output: torch.Tensor) -> torch.Tensor:
    output = output.double()
    return output[:, 0] if output.shape[1] == 1 else output[:, 1] - output[:, 0]


def _made_up_rows(schema: Schema) -> list[torch.Tensor]:
    """Rows with the means and scales that a fitted schema serves."""
    shapes, draws = input_shapes(schema), torch.Generator().manual_seed(0)
    count = min(max(_MADE_UP_VALUES // sum(map(math.prod, shapes)), 64), 4096)
    inputs: list[list[torch.Tensor]] = []
    scalars: list[torch.Tensor] = []
    for name, rule in rules_of(schema, "x").items():
        if rule.shape:
            values = torch.randn(count, *rule.shape, generator=draws)
            inputs.append([values])
            continue
        inputs += [scalars] * (not scalars)
        block = torch.zeros(count, len(rule.feature_names(name)))
        if rule.categories:
            block.scatter_(1, torch.randint(len(rule.categories), (count, 1), generator=draws), 1)
        else:
            block[:, 0] = torch.randn(count, generator=draws)
        scalars.append(block)
    return [torch.cat(parts, dim=1) for parts in inputs]

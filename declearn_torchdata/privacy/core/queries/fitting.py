"""The derivatives of a built-in model's likelihood.

Clipping a gradient would weigh a row by its label, which biases the model. So a row is weighed by
the largest gradient that it could have under any label. With a large `radius`, every weight is 1.
"""

import dataclasses
from typing import Literal

import numpy as np

from ..rows import Rows
from ..sums import Block, OneHot, Outer, add_up, squares
from .model import Forward, Network, product, snap
from .public import Public
from .targets import Residuals, Target


def _weights(model: Network, run: Forward, residuals: Residuals, radius: float) -> np.ndarray:
    inputs = squares(run.features) + sum(gains**2 for _, gains in run.lookups)
    through_hidden = add_up(squares(model.last)[:, None] * (run.hidden > 0))
    slope = np.sqrt(inputs * (1 + through_hidden) + squares(run.hidden))
    return 1 / np.maximum(residuals.worst * slope, radius)


def _by_input(model: Network, run: Forward, left: np.ndarray, power: int) -> list[Block]:
    pairs = zip(model.lookups, run.lookups, strict=True)
    return [OneHot(at, len(one.gains), left * gains**power) for one, (at, gains) in pairs]


@dataclasses.dataclass(frozen=True)
class Gradient(Public):
    """The gradient ÷ `radius`, for the model's `first`, each of its lookups, and its `last`."""

    model: Network
    target: Target
    radius: float
    kind: Literal["gradient"] = "gradient"

    def contribute(self, rows: Rows) -> list[Block]:
        run = self.model.forward(rows)
        residuals = self.target.residuals(run.outputs, rows)
        weights = _weights(self.model, run, residuals, self.radius)
        hidden = product(self.model.last.T, snap(residuals.values.copy())) * (run.hidden > 0)
        units = np.vstack([residuals.values, hidden]) * weights
        last = [Outer(units[: len(run.outputs)], run.hidden)] * bool(len(run.hidden))
        return [Outer(units, run.features), *_by_input(self.model, run, units, 1), *last]


@dataclasses.dataclass(frozen=True)
class Curvature(Public):
    """The Hessian ÷ (`radius` × `reach`), for each output alone. A lookup gives its diagonal."""

    model: Network
    target: Target
    radius: float
    reach: float
    kind: Literal["curvature"] = "curvature"

    def contribute(self, rows: Rows) -> list[Block]:
        run = self.model.forward(rows)
        residuals = self.target.residuals(run.outputs, rows)
        bends = residuals.curvature * _weights(self.model, run, residuals, self.radius) / self.reach
        blocks = [Outer(bend * run.features, run.features) for bend in bends]
        return [*blocks, *_by_input(self.model, run, bends, 2)]

"""Sums that measure a model."""

import dataclasses
from typing import Literal

import numpy as np

from ..rows import Rows
from ..sums import Block, Dense, OneHot
from .counts import counted
from .model import Classes, Network, OwnModel, Quantity
from .public import Public


def _moments(values: np.ndarray) -> np.ndarray:
    """For values from 0 to 1: three parts that add up to 1, and give the mean and its square's."""
    return np.array([(1 - values) ** 2, 2 * values * (1 - values), values**2])


def _logits(outputs: np.ndarray) -> np.ndarray:
    return np.nan_to_num(outputs[0] if len(outputs) == 1 else outputs[1] - outputs[0])


@dataclasses.dataclass(frozen=True)
class Errors(Public):
    """The moments of each error, in units of `cap`. A wrong class is an error of 1."""

    model: Network | OwnModel
    target: Classes | Quantity
    cap: float
    kind: Literal["errors"] = "errors"

    def contribute(self, rows: Rows) -> list[Block]:
        errors = self.target.errors(self.model.outputs(rows), rows) / self.cap
        return [Dense(_moments(np.nan_to_num(errors, nan=1).clip(0, 1)))]


@dataclasses.dataclass(frozen=True)
class Scores(Public):
    """A histogram of a quantity's errors, or one of the logits in each of two classes."""

    model: Network | OwnModel
    target: Classes | Quantity
    edges: np.ndarray
    kind: Literal["scores"] = "scores"

    def contribute(self, rows: Rows) -> list[Block]:
        outputs, edges, bins = self.model.outputs(rows), np.sort(self.edges), len(self.edges) + 1
        if isinstance(self.target, Quantity):
            return [counted(edges.searchsorted(self.target.errors(outputs, rows)), bins)]
        cells = edges.searchsorted(_logits(outputs)) + bins * rows.codes(self.target.field)
        return [counted(cells, 2 * bins)]


@dataclasses.dataclass(frozen=True)
class Placements(Public):
    """For each of two classes, the moments of a logit's placement among the other class.

    `placements` has a row for each class, with a value for each edge.
    """

    model: Network | OwnModel
    target: Classes
    edges: np.ndarray
    placements: np.ndarray
    kind: Literal["placements"] = "placements"
    matrices = ("placements",)

    def contribute(self, rows: Rows) -> list[Block]:
        logits, labels = _logits(self.model.outputs(rows)), rows.codes(self.target.field)
        if not (np.diff(self.edges) > 0).all():  # or NumPy's search would recall the row before
            raise ValueError("the edges must rise")
        first, second = (np.interp(logits, self.edges, line) for line in self.placements)
        return [OneHot(labels, 2, _moments(np.where(labels, second, first)))]

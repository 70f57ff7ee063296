"""Sums that measure a model, in each of some groups."""

import dataclasses
from typing import Literal

import numpy as np
from scipy import special

from ..rows import Rows
from ..sums import Block, OneHot
from .counts import Groups
from .predictors import Predictor
from .public import Public
from .targets import Classes, Counts, Quantity, Target, interpolated

COUNT_WEIGHT, OFFSET_WEIGHT = 12 / 13, 5 / 13  # their squares add up to 1


def _moments(values: np.ndarray) -> np.ndarray:
    """For values from 0 to 1: three parts that add up to 1, and give the mean and its square's."""
    return np.array([(1 - values) ** 2, 2 * values * (1 - values), values**2])


def _logits(outputs: np.ndarray) -> np.ndarray:
    return np.nan_to_num(outputs[0] if len(outputs) == 1 else outputs[1] - outputs[0])


def _class_and_group(target: Classes, groups: Groups, rows: Rows) -> np.ndarray:
    return (rows.codes(target.field) == 1) + 2 * groups.of(rows)


@dataclasses.dataclass(frozen=True)
class Errors(Public):
    """The moments of each error, in units of `cap`."""

    model: Predictor
    target: Target
    cap: float
    groups: Groups = Groups()
    kind: Literal["errors"] = "errors"

    def contribute(self, rows: Rows) -> list[Block]:
        errors = self.target.errors(self.model.outputs(rows), rows) / self.cap
        values = _moments(np.nan_to_num(errors, nan=1).clip(0, 1)) * self.target.row_weights(rows)
        return [OneHot(self.groups.of(rows), self.groups.size, values)]


@dataclasses.dataclass(frozen=True)
class Totals(Public):
    """The observed and the predicted amount, as shares of `cap`, and their gap squared."""

    model: Predictor
    target: Quantity | Counts
    cap: float
    groups: Groups = Groups()
    kind: Literal["totals"] = "totals"

    def contribute(self, rows: Rows) -> list[Block]:
        amounts = np.array(self.target.amounts(self.model.outputs(rows), rows)) / self.cap
        observed, expected = np.nan_to_num(amounts).clip(0, 1)
        values = np.array([observed, expected, (observed - expected) ** 2]) / 2**0.5
        return [OneHot(self.groups.of(rows), self.groups.size, values)]


@dataclasses.dataclass(frozen=True)
class Scores(Public):
    """A histogram of the logits for two classes, or else of the errors."""

    model: Predictor
    target: Target
    edges: np.ndarray
    kind: Literal["scores"] = "scores"

    def contribute(self, rows: Rows) -> list[Block]:
        outputs, target = self.model.outputs(rows), self.target
        scores = _logits(outputs) if isinstance(target, Classes) else target.errors(outputs, rows)
        cells = np.sort(self.edges).searchsorted(scores)
        return [OneHot(cells, len(self.edges) + 1, target.row_weights(rows)[None])]


@dataclasses.dataclass(frozen=True)
class Risks(Public):
    """For each of two classes, a histogram of the predicted risk. A bin includes its lower edge.

    A second block has where the risks lie in their bins, from -1 to 1. `edges` are logits.
    """

    model: Predictor
    target: Classes
    edges: np.ndarray
    groups: Groups = Groups()
    kind: Literal["risks"] = "risks"

    def contribute(self, rows: Rows) -> list[Block]:
        logits, edges = _logits(self.model.outputs(rows)), np.sort(self.edges)
        own, ends = edges.searchsorted(logits, "right"), np.r_[0, special.expit(edges), 1]
        offsets = 2 * (special.expit(logits) - ends[own]) / np.diff(ends)[own] - 1
        values = [
            np.full(len(rows), COUNT_WEIGHT),
            OFFSET_WEIGHT * np.nan_to_num(offsets).clip(-1, 1),
        ]
        cells = own + (bins := len(edges) + 1) * _class_and_group(self.target, self.groups, rows)
        return [
            OneHot(
                cells, 2 * bins * self.groups.size, np.array(values) * self.target.row_weights(rows)
            )
        ]


@dataclasses.dataclass(frozen=True)
class Placements(Public):
    """For each of two classes, the moments of a logit's placement among the other class.

    `placements` has a row for each group and class, with a value for each edge.
    """

    model: Predictor
    target: Classes
    edges: np.ndarray
    placements: np.ndarray
    groups: Groups = Groups()
    kind: Literal["placements"] = "placements"
    matrices = ("placements",)

    def contribute(self, rows: Rows) -> list[Block]:
        if len(self.placements) != 2 * self.groups.size:
            raise ValueError("each group needs two lines")
        logits, cells = (
            _logits(self.model.outputs(rows)),
            _class_and_group(self.target, self.groups, rows),
        )
        values = _moments(interpolated(logits, self.edges, self.placements, cells))
        return [OneHot(cells, len(self.placements), values * self.target.row_weights(rows))]


@dataclasses.dataclass(frozen=True)
class Timing(Public):
    """The events, by whether they come after `time`, and have a logit over their group's cut."""

    model: Predictor
    target: Classes
    time: float
    cuts: np.ndarray
    groups: Groups = Groups()
    kind: Literal["timing"] = "timing"

    def contribute(self, rows: Rows) -> list[Block]:
        if not self.target.censoring or len(self.cuts) != self.groups.size:
            raise ValueError("timing needs a time, and a cut for each group")
        group, time = self.groups.of(rows), rows.numbers([self.target.censoring.time])[0]
        cells = (_logits(self.model.outputs(rows)) > self.cuts[group]) + 2 * (time > self.time)
        values = self.target.row_weights(rows) * (rows.codes(self.target.field) == 1)
        return [OneHot(cells + 4 * group, 4 * self.groups.size, values[None])]

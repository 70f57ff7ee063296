"""Boosted trees as a site evaluates them, and the sums from which new trees get their leaves.

A tree asks the same question all along one level, so a row's leaf is its answers, read as bits.
A site keeps nothing from one query to the next.
"""

import dataclasses
from typing import Literal

import numpy as np

from ..rows import Rows
from ..sums import Block, OneHot, add_up
from .public import Public
from .targets import Target

MAX_TREES, MAX_DEPTH, MAX_SPLITS = 2**11, 8, 2**13


@dataclasses.dataclass(frozen=True)
class Cuts(Public):
    """Splits that ask whether a number is above a threshold. `missing` answers for a NaN."""

    field: str
    thresholds: np.ndarray
    missing: np.ndarray

    def __len__(self) -> int:
        return len(self.thresholds)

    def answers(self, rows: Rows) -> np.ndarray:
        values = rows.numbers([self.field])
        return (values > self.thresholds[:, None]) | (
            np.isnan(values) & (self.missing[:, None] > 0)
        )


@dataclasses.dataclass(frozen=True)
class Subsets(Public):
    """Splits that ask whether a category is among some levels. A row with no level is not."""

    field: str
    members: np.ndarray
    matrices = ("members",)

    def __len__(self) -> int:
        return len(self.members)

    def answers(self, rows: Rows) -> np.ndarray:
        padded = np.pad(self.members > 0, [(0, 0), (1, 1)])
        return padded.take(rows.codes(self.field) + 1, axis=1, mode="clip")


@dataclasses.dataclass(frozen=True)
class Forest(Public):
    """A row of `trees` has the number of a split for each level, counting through `splits`.

    `leaves` has a row for each output, with the leaves of one tree after another.
    """

    splits: tuple[Cuts | Subsets, ...]
    trees: np.ndarray
    leaves: np.ndarray
    matrices = ("trees", "leaves")

    def __post_init__(self) -> None:
        super().__post_init__()
        (count, depth), splits = self.trees.shape, sum(map(len, self.splits))
        if not (0 < count <= MAX_TREES and 0 < depth <= MAX_DEPTH and splits <= MAX_SPLITS):
            raise ValueError(
                f"a forest has up to {MAX_TREES} trees of depth {MAX_DEPTH}, "
                f"and {MAX_SPLITS} splits"
            )
        if not (
            np.isin(self.trees, range(splits)).all() and self.leaves.shape[1] == count << depth
        ):
            raise ValueError("a tree needs a split for each level, and a value for each leaf")

    def forward(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's leaf in each tree, and its outputs."""
        answers = np.vstack([one.answers(rows) for one in self.splits]).view(np.uint8)
        cells = np.zeros((len(self.trees), len(rows)), np.uint8)
        for level in self.trees.T.astype(int):
            cells += cells
            cells += answers[level]
        tables = self.leaves.reshape(len(self.leaves), len(cells), 2 ** self.trees.shape[1])
        outputs = np.zeros((len(tables), len(rows)))
        for tree, own in enumerate(cells):
            outputs += tables[:, tree].take(own, axis=1, mode="clip")
        return cells, outputs

    def outputs(self, rows: Rows) -> np.ndarray:
        return self.forward(rows)[1]


@dataclasses.dataclass(frozen=True)
class Leaves(Public):
    """For each of the last `count` trees, by leaf: the residuals, and then the curvature.

    As in a `Gradient`, a row is weighed by the largest residual that it could have under any label.
    The two parts are multiplied by `gains`, and divided by the root of `count`.
    """

    model: Forest
    target: Target
    count: int
    radius: float
    gains: tuple[float, float]
    kind: Literal["leaves"] = "leaves"

    def contribute(self, rows: Rows) -> list[Block]:
        if not 0 < self.count <= len(self.model.trees):
            raise ValueError("the trees must be among those of the forest")
        cells, outputs = self.model.forward(rows)
        errors, worst, curvature = self.target.residuals(outputs, rows)
        values = np.vstack([errors * self.gains[0], add_up(curvature) * self.gains[1]])
        values /= np.maximum(worst, self.radius) * self.count**0.5
        size = 2 ** self.model.trees.shape[1]
        return [OneHot(own.astype(int), size, values) for own in cells[-self.count :]]

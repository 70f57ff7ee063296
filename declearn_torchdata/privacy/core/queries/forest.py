"""Boosted trees as a site evaluates them, and the sums from which new trees get their leaves.

A tree asks the same question all along one level, so a row's leaf is its answers, read as bits.
A site keeps nothing from one query to the next.
"""

import dataclasses
from typing import Literal

import numpy as np

from ..rows import Rows
from ..sums import Block, Outer
from .public import Public
from .targets import Target

MAX_TREES, MAX_DEPTH, MAX_SPLITS = 2**11, 8, 2**13
_MAX_FILLED = 2**8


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

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.members.shape[1]:
            raise ValueError("a category needs a level")

    def __len__(self) -> int:
        return len(self.members)

    def answers(self, rows: Rows) -> np.ndarray:
        levels = rows.codes(self.field)
        return (self.members > 0).take(levels, axis=1, mode="clip") & (levels >= 0)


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

    @property
    def widest(self) -> int:
        return len(self.leaves)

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
    """The residuals and the curvature, each times its gain, in the leaves of the last trees.

    A row's leaf in each of `count` trees is spelt as its column of `codes`. As in a `Gradient`, the
    row is weighed by the largest residual that it could have under any label.
    """

    model: Forest
    target: Target
    count: int
    codes: np.ndarray
    gains: tuple[float, float]
    kind: Literal["leaves"] = "leaves"
    matrices = ("codes",)

    def contribute(self, rows: Rows) -> list[Block]:
        trees, depth = self.model.trees.shape
        most = min(trees, _MAX_FILLED >> depth)
        if not (0 < self.count <= most and self.codes.shape == (2**depth,) * 2):
            raise ValueError(f"a sum fills up to {_MAX_FILLED} leaves, with a code for each")
        cells, outputs = self.model.forward(rows)
        errors, worst, curvature = self.target.residuals(outputs, rows)
        values = np.vstack([errors * self.gains[0], curvature * self.gains[1]]) / worst
        codes = [self.codes.take(own, axis=1, mode="clip") for own in cells[-self.count :]]
        return [Outer(np.vstack(codes), values)]

"""Sums that need no model."""

import dataclasses
from typing import ClassVar, Literal

import numpy as np

from ..rows import STAGE, Rows
from ..sums import Block, Dense, OneHot
from .model import Vector
from .public import Public


def counted(cells: np.ndarray, size: int, value: float = 1) -> OneHot:
    return OneHot(cells, size, np.full((1, len(cells)), float(value)))


@dataclasses.dataclass(frozen=True)
class Count(Public):
    kind: Literal["count"] = "count"

    def contribute(self, rows: Rows) -> list[Block]:
        return [Dense(np.ones((1, len(rows))))]


@dataclasses.dataclass(frozen=True)
class Stages(Public):
    """A histogram of how many of the cohort's rules the screened persons passed."""

    size: int
    kind: Literal["stages"] = "stages"

    def contribute(self, rows: Rows) -> list[Block]:
        return [counted(rows.codes(STAGE), self.size)]


@dataclasses.dataclass(frozen=True)
class RowsPerPerson(Public):
    """A histogram of how many rows persons have. A bin includes its upper edge."""

    edges: np.ndarray
    kind: Literal["rows_per_person"] = "rows_per_person"

    def contribute(self, rows: Rows) -> list[Block]:
        return [counted(np.sort(self.edges).searchsorted(rows.rows_of_person), len(self.edges) + 1)]


@dataclasses.dataclass(frozen=True)
class Spread(Public):
    """Each number, seen through a window and put on a circle of `radius`. Then each share.

    A share is a field, its count of categories or 0 for "is missing", and its weight.
    """

    numbers: tuple[str, ...]
    centres: np.ndarray
    windows: np.ndarray
    radius: float
    shares: tuple[tuple[str, int, float], ...]
    kind: Literal["spread"] = "spread"

    def contribute(self, rows: Rows) -> list[Block]:
        seen = (rows.numbers(self.numbers) - self.centres[:, None]) / self.windows[:, None]
        height = 2 * self.radius / (1 + seen * seen)
        points = np.nan_to_num(np.concatenate([height - self.radius, height * seen]))
        shares = [
            counted(rows.codes(field), size, weight)
            if size
            else Dense(np.isnan(rows.numbers([field])) * weight)
            for field, size, weight in self.shares
        ]
        return [Dense(points), *shares]


@dataclasses.dataclass(frozen=True)
class Offsets(Public):
    """How far a vector's direction is from its centre, in units of `radius`. Then a count."""

    COUNT: ClassVar[float] = 0.4

    vector: Vector
    radius: float
    kind: Literal["offsets"] = "offsets"

    def contribute(self, rows: Rows) -> list[Block]:
        offsets, is_there = self.vector.offsets(rows)
        return [Dense(offsets / self.radius), Dense(is_there[None] * self.COUNT)]


@dataclasses.dataclass(frozen=True)
class Groups(Public):
    """A row's group is its code, and a row with none is in the last. With no field there is one."""

    field: str | None = None
    size: int = 1

    def of(self, rows: Rows) -> np.ndarray:
        if self.size < 1:
            raise ValueError("there must be a group")
        return rows.codes(self.field) % self.size if self.field else np.zeros(len(rows), int)


@dataclasses.dataclass(frozen=True)
class Histogram(Public):
    """For each group, the rows in each bin of a number. A bin includes its upper edge."""

    field: str
    edges: np.ndarray
    groups: Groups = Groups()
    kind: Literal["histogram"] = "histogram"

    def contribute(self, rows: Rows) -> list[Block]:
        return [self.counts(rows)]

    def counts(self, rows: Rows) -> OneHot:
        values, bins = rows.numbers([self.field])[0], len(self.edges) + 1
        cells = np.sort(self.edges).searchsorted(values) + bins * self.groups.of(rows)
        return counted(np.where(np.isnan(values), -1, cells), bins * self.groups.size)

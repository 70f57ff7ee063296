"""The sums of a baseline table."""

import dataclasses
from typing import Literal

import numpy as np

from ..rows import Rows
from ..sums import Block, OneHot
from .counts import Groups, Histogram, counted
from .public import Public


@dataclasses.dataclass(frozen=True)
class Moments(Public):
    """A number as t, cut to [-1, 1], and then as (t/√2, t²/√2, 1 - t², is missing)."""

    field: str
    middle: float
    half: float
    log: bool = False

    def of(self, rows: Rows) -> np.ndarray:
        values = rows.numbers([self.field])[0]
        t = (((np.expm1(values) if self.log else values) - self.middle) / self.half).clip(-1, 1)
        return np.nan_to_num(np.array([t / 2**0.5, t * t / 2**0.5, 1 - t * t, np.isnan(t)]))


@dataclasses.dataclass(frozen=True)
class Summary(Public):
    """Blocks of one weight: each group's `moments` and `categories`, and then the `histograms`."""

    groups: Groups
    moments: tuple[Moments, ...]
    categories: tuple[Groups, ...]
    histograms: tuple[Histogram, ...]
    kind: Literal["summary"] = "summary"

    @property
    def weight(self) -> float:
        return max(len(self.moments) + len(self.categories) + len(self.histograms), 1) ** -0.5

    def contribute(self, rows: Rows) -> list[Block]:
        group, size = self.groups.of(rows), self.groups.size
        blocks = [OneHot(group, size, moments.of(rows)) for moments in self.moments]
        blocks += [counted(c.of(rows) + c.size * group, c.size * size) for c in self.categories]
        blocks += [histogram.counts(rows) for histogram in self.histograms]
        return [block._replace(values=block.values * self.weight) for block in blocks]

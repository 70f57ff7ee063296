"""The counts of a life table."""

import dataclasses
from typing import Literal

import numpy as np

from ..rows import Rows
from ..sums import Block, OneHot
from .counts import Groups, counted
from .public import Public

COUNT_WEIGHT, OFFSET_WEIGHT = 0.96, 0.28  # their squares add up to 1


@dataclasses.dataclass(frozen=True)
class FollowUp(Public):
    """The bins run from 0 to each of `ends` in turn, and include their end.

    Each group has its events by bin, its censorings by the nearest end, and the rest who reach the
    last end. A second block has where the events lie in their bins, from -1 to 1.
    """

    time: str
    event: str
    ends: np.ndarray
    groups: Groups = Groups()
    kind: Literal["follow_up"] = "follow_up"

    def contribute(self, rows: Rows) -> list[Block]:
        time, is_event = rows.numbers([self.time])[0], rows.codes(self.event) == 1
        ends, bins, group = np.sort(self.ends), len(self.ends), self.groups.of(rows)
        starts, last = np.append(0, ends[:-1]), ends[-1]
        own = ends[:-1].searchsorted(time)
        offset = (2 * (time - starts[own]) / (ends - starts)[own] - 1).clip(-1, 1)
        nearest = own - (offset < 0) + (time >= last)
        cells = np.where(is_event, own, bins + nearest) + (2 * bins + 1) * group
        cells = np.where(is_event | (nearest >= 0), cells, -1)
        events = np.where(is_event, own + bins * group, -1)
        return [
            counted(cells, (2 * bins + 1) * self.groups.size, COUNT_WEIGHT),
            OneHot(events, bins * self.groups.size, OFFSET_WEIGHT * offset[None]),
        ]

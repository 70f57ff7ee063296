"""The budget that pays for a shared sum again, when a site drops out of it."""

import math

import numpy as np

from .definition import Study
from .progress import Progress

_PIECE = 0.025  # of the budget, which is the most that one drop-out costs
_MOST_PIECES = 4
_LEAST_THRIFT = 0.25


def planned_reserve(study: Study) -> float:
    may_leave = (len(study.sites) - study.min_sites) * bool(study.honest_sites)
    return _PIECE * min(may_leave, _MOST_PIECES)


class Reserve:
    """Once it is used up, `thrift` shrinks later shares.

    `is_there` says, of the sites that were known at the last drop-out, which are in later rosters.
    """

    def __init__(self, progress: Progress, planned: float) -> None:
        self._progress, self._planned = progress, planned
        stored = progress.load("reserve") if progress.has("reserve") else {}
        pairs = zip(stored.get("sites", ()), stored.get("is_there", ()), strict=True)
        self.is_there = {str(site): bool(is_there) for site, is_there in pairs}
        self._spare, self.thrift = map(float, stored.get("state", [planned, 1]))

    def pieces(self, share: float) -> int:
        """A large sum is asked for in pieces, whose mean is as precise."""
        return math.ceil(share / _PIECE) if self._planned else 1

    def pay(self, lost: float, left: float, is_there: dict[str, bool]) -> bool:
        """Change the roster after a lost sum, unless too little would be left for the study."""
        over = max(lost - self._spare, 0)
        if (thrift := self.thrift * (left / (left + over) if over else 1)) < _LEAST_THRIFT:
            return False
        self.is_there, self._spare, self.thrift = is_there, max(self._spare - lost, 0), thrift
        roster = {"sites": np.array([*is_there]), "is_there": np.array([*is_there.values()])}
        self._progress.save("reserve", roster | {"state": np.array([self._spare, thrift])})
        return True

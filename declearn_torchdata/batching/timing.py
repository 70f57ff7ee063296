"""Measure where a batch's time goes, and what caching would gain."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..pipes.mapping import Map, Transform
from ..sources.base import walk
from ..sources.files import FileSource
from ..sources.rows import RowSource
from .plan import BatchPlan

_MAX_BATCHES = 200


@dataclasses.dataclass
class Timing:
    """Seconds spent on `rows` rows."""

    rows: int = 0
    fetching: float = 0.0
    transforms: float = 0.0
    collation: float = 0.0

    @property
    def total(self) -> float:
        return self.fetching + self.transforms + self.collation

    @property
    def rows_per_second(self) -> float:
        return self.rows / self.total


def time_stages(plan: BatchPlan, batch_size: int, seconds: float) -> Timing:
    timing, rng = Timing(), np.random.default_rng(0)
    with _clocked_transforms(plan, timing):
        for _ in itertools.takewhile(lambda _: timing.total < seconds, range(_MAX_BATCHES)):
            indices = rng.choice(len(plan), batch_size, replace=False)
            before, start = timing.transforms, time.perf_counter()
            fetched = plan.fetch(indices)
            middle = time.perf_counter()
            plan.collate(fetched, indices)
            timing.collation += time.perf_counter() - middle
            timing.fetching += middle - start - (timing.transforms - before)
            timing.rows += batch_size
    return timing


def reads_row_by_row(plan: BatchPlan) -> bool:
    return any(isinstance(part, RowSource | FileSource | Map) for part in walk(plan.source))


@contextlib.contextmanager
def _clocked_transforms(plan: BatchPlan, timing: Timing) -> Iterator[None]:
    def clocked(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(item: Any) -> Any:
            start = time.perf_counter()
            result = function(item)
            timing.transforms += time.perf_counter() - start
            return result

        return call

    steps = {step: step.functions for step in walk(plan.source) if isinstance(step, Transform)}
    for step, functions in steps.items():
        step.functions = list(map(clocked, functions))
    try:
        yield
    finally:
        for step, functions in steps.items():
            step.functions = functions

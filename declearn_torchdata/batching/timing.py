"""Measure where a batch's time goes, and what caching would gain."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..cache.building import cache_in_memory
from ..pipes.mapping import Map, Transform
from ..schema.selection import Selection
from ..sources.base import walk
from ..sources.combine import View
from ..sources.files import FileSource
from ..sources.rows import RowSource
from .reader import Reader

_MOST_BATCHES = 200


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


def time_stages(reader: Reader, batch_size: int, seconds: float) -> Timing:
    timing, rng = Timing(), np.random.default_rng(0)
    with _clocked_transforms(reader, timing):
        for _ in itertools.takewhile(lambda _: timing.total < seconds, range(_MOST_BATCHES)):
            indices = rng.choice(len(reader), batch_size, replace=False)
            before, start = timing.transforms, time.perf_counter()
            fetched = reader.fetch(indices)
            middle = time.perf_counter()
            reader.collate(fetched, indices)
            timing.collation += time.perf_counter() - middle
            timing.fetching += middle - start - (timing.transforms - before)
            timing.rows += batch_size
    return timing


def reads_row_by_row(reader: Reader) -> bool:
    return any(isinstance(part, RowSource | FileSource | Map) for part in walk(reader.source))


def time_cached(reader: Reader, selection: Selection, batch_size: int, seconds: float) -> Timing:
    """Cache one batch's worth of rows, and time serving those."""
    cached = cache_in_memory(View(reader.source, np.arange(batch_size)))
    return time_stages(Reader(cached, reader.collator.collate_fn, selection), batch_size, seconds)


@contextlib.contextmanager
def _clocked_transforms(reader: Reader, timing: Timing) -> Iterator[None]:
    def clocked(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(item: Any) -> Any:
            start = time.perf_counter()
            result = function(item)
            timing.transforms += time.perf_counter() - start
            return result

        return call

    steps = {step: step.function for step in walk(reader.source) if isinstance(step, Transform)}
    for step, function in steps.items():
        step.function = clocked(function)
    try:
        yield
    finally:
        for step, function in steps.items():
            step.function = function

"""Windows over a series, cut when they are read."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from ..columns.tree import map_leaves, unstack
from ..columns.types import Columns, ObjectColumn, Path, bare
from ..errors import DataError, show_some, warn, whole_number
from ..sources.arrays import ArraySource, TensorSource
from ..sources.base import Lineage, Source, over
from ..sources.combine import View, Zip
from ..sources.info import FieldInfo, SourceInfo
from ..sources.sharing import Shared
from ..sources.table_columns import LazyColumn
from .calls import codes_of
from .mapping import stacked


class Windows(Source):
    """Samples are `size` consecutive rows, or a pair of those and the next `horizon`."""

    def __init__(self, source: Source, size: int, step: int, horizon: int, by: Any) -> None:
        self._size, self._step = whole_number("size", size), whole_number("step", step)
        self._horizon = whole_number("horizon", horizon, least=0)
        span = self._size + self._horizon
        self._starts: Shared | None = None
        self._count = len(range(0, len(source) - span + 1, self._step))
        if by is not None:
            source, starts = _starts_within_groups(source, by, span, self._step)
            self._starts, self._count = Shared(starts), len(starts)
        if not self._count:
            what = f"the series has {len(source)}" if by is None else "no group has as many"
            raise DataError(f"rolling needs {span} rows for one window, but {what}. Lower size.")
        self.children = (source,)

    @functools.cached_property
    def info(self) -> SourceInfo:
        below = self.children[0].info

        def over_time(size: int) -> FieldInfo:
            def with_axis(_: Path, field: FieldInfo) -> FieldInfo:
                shape = (size, *(field.shape or ())) if field.is_fixed else None
                return dataclasses.replace(field, shape=shape, untyped=False)

            return below.sample.map(with_axis)

        parts: Any = {at: over_time(size) for at, (_, size) in enumerate(self.spans)}
        sample = FieldInfo.holding(tuple, parts) if self._horizon else parts[0]
        overlap = below.overlap * -(-(self._size + self._horizon) // self._step)
        return SourceInfo.over([below], sample, windowed=True, overlap=overlap)

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The offset and the size of the window, and of the horizon if there is one."""
        return [(0, self._size), (self._size, self._horizon)][: 1 + bool(self._horizon)]

    def __len__(self) -> int:
        return self._count

    def first_rows(self, indices: np.ndarray) -> np.ndarray:
        return indices * self._step if self._starts is None else self._starts.array.take(indices)

    def covered(self, indices: np.ndarray, offset: int, size: int) -> np.ndarray:
        """Return, once each, the rows of the series that a span of these samples holds."""
        starts = self.first_rows(indices) + offset
        edges = np.zeros(len(self.children[0]) + 1, np.int32)
        edges[starts] += 1  # a repeated start counts once, both here and below
        edges[starts + size] -= 1
        return np.flatnonzero(edges.cumsum(out=edges))

    def select(self, paths: Sequence[Path]) -> Source:
        in_series = [path[1:] for path in paths] if self._horizon else paths
        return over(self, [self.children[0].select(in_series)])

    def lineage(self, indices: np.ndarray) -> Lineage:
        """Rows that windows merely share count once. A window that is repeated counts again."""
        distinct, first = np.unique(indices, return_index=True)
        shared = self.covered(distinct, 0, self._size + self._horizon)
        repeated = self.first_rows(np.delete(indices, first))
        return self.children[0].lineage(np.concatenate([shared, repeated]))

    def take(self, indices: np.ndarray) -> Columns:
        source, starts = self.children[0], self.first_rows(indices)
        windows = _cut(source, starts, self._size)
        if not self._horizon:
            return windows
        return windows, _cut(source, starts + self._size, self._horizon)

    def rows(self, indices: np.ndarray) -> list[Any]:
        return unstack(self.take(indices), len(indices))

    def origin(self, index: int) -> str | None:
        first = self.children[0].origin(int(self.first_rows(np.array([index]))[0]))
        return first and f"the window from {first}"

    def fingerprint(self) -> Iterator[Any]:
        yield (
            "rolling",
            self._size,
            self._step,
            self._horizon,
            self._starts and self._starts.fingerprint(),
        )


def _cut(source: Source, starts: np.ndarray, size: int) -> Columns:
    """Gather `size` rows from each start. Stored numbers are seen through overlapping strides."""
    if isinstance(source, TensorSource):
        windows = source.tensor.unfold(0, size, 1).movedim(-1, 1)
        return windows.index_select(0, torch.from_numpy(starts).to(windows.device))
    if isinstance(source, ArraySource):
        array = source.store.array
        shape = (len(array) - size + 1, size, *array.shape[1:])
        strided = as_strided(array, shape, (array.strides[0], *array.strides), writeable=False)
        return bare(source.as_column(strided[starts]))
    if isinstance(source, LazyColumn):
        return _cut(source.converted, starts, size)
    if isinstance(source, Zip):
        return source.pack([_cut(part, starts, size) for part in source.children])

    def fold(column: Any) -> Any:
        if isinstance(column, ObjectColumn):
            return ObjectColumn(
                column[first : first + size] for first in range(0, len(column), size)
            )
        return column if column is None else column.unflatten(0, (len(starts), size))

    return map_leaves(fold, stacked(source, (starts[:, None] + np.arange(size)).ravel()))


def _starts_within_groups(
    source: Source, by: Any, span: int, step: int
) -> tuple[Source, np.ndarray]:
    """Bring each group's rows together, in their own order, and find where windows start."""
    codes, keys = codes_of(source, by, "rolling")
    if (codes[1:] < codes[:-1]).any():
        source = View(source, codes.argsort(kind="stable"))
    sizes = np.bincount(codes)
    counts = np.maximum((sizes - span) // step + 1, 0)
    if counts.any() and not counts.all():
        short = [keys[code] for code in np.flatnonzero(counts == 0)]
        warn(f"rolling: {len(short)} group(s) are too short for a window: {show_some(short)}.")
    starts = np.arange(counts.sum()) * step
    starts += (sizes.cumsum() - sizes - (counts.cumsum() - counts) * step).repeat(counts)
    return source, starts

"""Tell when two samples are the same stored row. Copies of a row cannot be told."""

import dataclasses
import numbers
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from declearn.dataset import InMemoryDataset
from declearn.dataset.torch import TorchDataset as DeclearnTorchDataset

from ..dataset import TorchDataset
from ..pipes.mapping import Transform
from ..pipes.rolling import Windows
from ..schema.fields import fields_of
from ..sources.adapt import as_source
from ..sources.arrays import ArraySource, TensorSource
from ..sources.base import Source
from ..sources.combine import Concat, View, unwrap_view
from ..sources.files import FileSource
from ..sources.rows import RowSource
from ..sources.table import Table

# A store, and a number for each row within it.
Marks = Iterator[tuple[Hashable, np.ndarray]]
_SCALARS = (str, bytes, numbers.Number, np.generic, type(None))


def share_rows(train: TorchDataset, valid: Any) -> bool:
    if isinstance(valid, TorchDataset | DeclearnTorchDataset):
        held_out = valid.dataset
    elif isinstance(valid, InMemoryDataset) and hasattr(valid.data, "__array__"):
        held_out = valid.data
    else:
        return False
    if held_out is train.dataset:
        return True
    sources = as_source(train.dataset), as_source(held_out)  # alive while ids are compared
    ours, theirs = map(_Tracer(_features(train), whole_windows=True).by_store, sources)
    return any(np.isin(ours[store], theirs[store]).any() for store in ours.keys() & theirs.keys())


def most_copies(data: TorchDataset) -> int:
    """Return how often the most repeated row appears."""
    source = as_source(data.dataset)
    if not isinstance(source, View | Concat | Transform):
        return 1
    stores = _Tracer(_features(data), whole_windows=False).by_store(source)
    return max(int(np.unique(rows, return_counts=True)[1].max()) for rows in stores.values())


def _features(data: TorchDataset) -> list[Hashable]:
    fields = data._reader.fields
    return [field.key for field in fields_of(fields.x)] if fields else []


@dataclasses.dataclass
class _Tracer:
    """Follows samples down to where their first input is stored."""

    features: Sequence[Hashable]
    whole_windows: bool  # or else a window is known by its first row

    def by_store(self, source: Source) -> dict[Hashable, np.ndarray]:
        found: dict[Hashable, list[np.ndarray]] = {}
        for store, rows in self._trace(source, np.arange(len(source))):
            found.setdefault(store, []).append(rows)
        return {store: np.concatenate(parts) for store, parts in found.items()}

    def _trace(self, source: Source, rows: np.ndarray) -> Marks:
        if not len(rows):
            return
        if source.stored_as is not None:
            yield source.stored_as, rows
        elif isinstance(source, View):
            yield from self._trace(source.base, source.indices[rows])
        elif isinstance(source, Windows):
            read = source.first_rows(rows)
            if self.whole_windows:
                read = np.concatenate([source.rows_in_windows(rows), source.rows_in_targets(rows)])
            yield from self._trace(source.children[0], read)
        elif isinstance(source, Concat):
            for part, local in source.by_part(rows)[0]:
                yield from self._trace(part, local)
        elif isinstance(source, Transform) and (keys := _range_under(source, rows)) is not None:
            yield _name_of(source.function), keys  # only the function makes a number a record
        elif source.children and len(source.children[0]) == len(source):
            yield from self._trace(source.children[0], rows)
        else:
            yield from _marks(self._numeric_column(source), rows)

    def _numeric_column(self, source: Source) -> Source:
        """Slices of a table share the memory of its numbers, and not of its text."""
        if not isinstance(source, Table):
            return source
        keys = [key for key in self.features if key in source.keys] or source.keys
        columns = map(source.column, keys)
        return next((c for c in columns if isinstance(c, ArraySource | TensorSource)), source)


def _marks(source: Source, rows: np.ndarray) -> Marks:
    if isinstance(source, TensorSource) and (tensor := source.tensor).stride(0):
        yield "memory", tensor.data_ptr() + tensor.stride(0) * tensor.element_size() * rows
    elif isinstance(source, ArraySource) and (array := source.store.array).strides[0]:
        yield "memory", array.ctypes.data + array.strides[0] * rows
        if source.store.file is not None:
            path, offset = source.store.file
            yield ("mapped", os.path.realpath(path)), offset + array.strides[0] * rows
    elif isinstance(source, FileSource):
        yield "files", _integers(map(hash, source.full_paths()))[rows]
    elif not isinstance(source, RowSource):
        yield id(source), rows
    elif type(source.dataset) not in (list, tuple):
        yield id(source.dataset), rows
    elif all(isinstance(item, str | os.PathLike) for item in source.dataset) and os.path.exists(
        source.dataset[0]
    ):
        yield "files", _integers(hash(os.path.abspath(path)) for path in source.dataset)[rows]
    elif any(isinstance(item, _SCALARS) for item in source.dataset):  # equal ones share an object
        yield id(source.dataset), rows
    else:
        yield "objects", _integers(map(id, source.dataset))[rows]


def _range_under(step: Transform, rows: np.ndarray) -> np.ndarray | None:
    base, picked = unwrap_view(step.children[0])
    if not (isinstance(base, RowSource) and isinstance(span := base.dataset, range)):
        return None
    return span.start + span.step * (rows if picked is None else picked[rows])


def _name_of(function: Any) -> Hashable:
    """A method is a new object each time that it is looked up."""
    return id(getattr(function, "__self__", None)), id(getattr(function, "__func__", function))


def _integers(values: Iterable[int]) -> np.ndarray:
    return np.fromiter(values, np.int64)

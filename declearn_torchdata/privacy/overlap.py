"""Tell when two samples are the same stored row. Copies of a row cannot be told."""

import os
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from declearn.dataset.torch import TorchDataset as DeclearnTorchDataset

from ..collate.fields import fields_of
from ..dataset import TorchDataset
from ..pipes.mapping import Transform
from ..pipes.rolling import Windows
from ..sources.adapt import as_source
from ..sources.arrays import ArraySource, TensorSource
from ..sources.base import Source
from ..sources.combine import Concat, View, unwrap_view
from ..sources.files import FileSource
from ..sources.rows import RowSource
from ..sources.table import Table

# Stores in which a row is known by its address, its object or its path, whatever holds it.
_MEMORY, _OBJECTS, _FILES = range(3)
_RECORDS = (tuple, list, dict, torch.Tensor, np.ndarray, os.PathLike)


def share_rows(train: TorchDataset, valid: Any) -> bool:
    if not isinstance(valid, TorchDataset | DeclearnTorchDataset):
        return False
    if valid.dataset is train.dataset:
        return True
    sources = [as_source(data.dataset) for data in (train, valid)]  # alive while ids are compared
    ours, theirs = (_identities(source, _features(train)) for source in sources)
    return any(
        np.isin(ours[1][ours[0] == store], theirs[1][theirs[0] == store]).any()
        for store in np.intersect1d(ours[0], theirs[0])
    )


def most_copies(data: TorchDataset) -> int:
    """Return how often the most repeated row appears."""
    source = as_source(data.dataset)
    if not isinstance(source, View | Concat | Transform):
        return 1
    stores, rows = _identities(source, _features(data))
    return max(
        int(np.unique(rows[stores == store], return_counts=True)[1].max())
        for store in np.unique(stores)
    )


def _features(data: TorchDataset) -> list[Hashable]:
    fields = data._reader.fields
    return [field.key for field in fields_of(fields.x)] if fields else []


def _identities(source: Source, features: Sequence[Hashable]) -> np.ndarray:
    """Return a (store, row) pair per sample, as two arrays."""
    positions = np.arange(len(source))
    if source.stored_as is not None:
        return _in_store(hash(source.stored_as), positions)
    if isinstance(source, View):
        return _identities(source.base, features)[:, source.indices]
    if isinstance(source, Windows):
        return _identities(source.children[0], features)[:, source.first_rows(positions)]
    if isinstance(source, Concat):
        return np.concatenate([_identities(part, features) for part in source.children], axis=1)
    if isinstance(source, Transform) and (numbers := _range_under(source)) is not None:
        # A range holds no record: the function says which one a number means.
        function = source.function
        return _in_store(
            hash(function) if isinstance(function, Hashable) else id(function), numbers
        )
    if source.children and len(source.children[0]) == len(source):
        return _identities(source.children[0], features)
    if isinstance(source, Table):
        columns = map(source.column, [key for key in features if key in source.keys] or source.keys)
        stored = next((c for c in columns if isinstance(c, ArraySource | TensorSource)), None)
        return _in_store(id(source), positions) if stored is None else _identities(stored, ())
    return _leaf_identities(source, positions)


def _leaf_identities(source: Source, positions: np.ndarray) -> np.ndarray:
    if isinstance(source, TensorSource) and (tensor := source.tensor).stride(0):
        stride = tensor.stride(0) * tensor.element_size()
        return _in_store(_MEMORY, tensor.data_ptr() + stride * positions)
    if isinstance(source, ArraySource) and (array := source.store.array).strides[0]:
        path, start = source.store.file or (None, array.ctypes.data)
        store = _MEMORY if path is None else hash(os.path.realpath(path))
        return _in_store(store, start + array.strides[0] * positions)
    if isinstance(source, FileSource):
        return _in_store(_FILES, map(hash, source.full_paths()))
    if not isinstance(source, RowSource):
        return _in_store(id(source), positions)
    if type(source.dataset) in (list, tuple) and all(
        isinstance(r, _RECORDS) for r in source.dataset
    ):
        return _in_store(_OBJECTS, map(id, source.dataset))
    return _in_store(id(source.dataset), positions)


def _range_under(step: Transform) -> np.ndarray | None:
    base, picked = unwrap_view(step.children[0])
    if not (isinstance(base, RowSource) and isinstance(span := base.dataset, range)):
        return None
    return span.start + span.step * (np.arange(len(span)) if picked is None else picked)


def _in_store(store: int, rows: Iterable[int]) -> np.ndarray:
    numbers = rows if isinstance(rows, np.ndarray) else np.fromiter(rows, np.int64)
    return np.stack([np.full(len(numbers), store), numbers])

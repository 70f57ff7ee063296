"""Tell when two samples are the same stored row. Copies of a row cannot be told."""

from typing import Any

import numpy as np
from declearn.dataset.torch import TorchDataset as DeclearnTorchDataset

from ..dataset import TorchDataset
from ..pipes.mapping import Transform
from ..sources.adapt import as_source
from ..sources.arrays import ArraySource, TensorSource
from ..sources.base import Source
from ..sources.combine import Concat, View, Zip
from ..sources.rows import RowSource
from ..sources.table import Table


def share_rows(train: TorchDataset, valid: Any) -> bool:
    if not isinstance(valid, TorchDataset | DeclearnTorchDataset):
        return False
    if valid.dataset is train.dataset:
        return True
    sources = [as_source(data.dataset) for data in (train, valid)]  # alive while ids are compared
    ours, theirs = map(_identities, sources)
    return any(
        np.isin(ours[1][ours[0] == store], theirs[1][theirs[0] == store]).any()
        for store in np.intersect1d(ours[0], theirs[0])
    )


def most_copies(data: TorchDataset) -> int:
    """Return how often the most repeated row appears."""
    source = as_source(data.dataset)
    if not isinstance(source, View | Concat | Transform):
        return 1
    stores, rows = _identities(source)
    return max(
        int(np.unique(rows[stores == store], return_counts=True)[1].max())
        for store in np.unique(stores)
    )


def _identities(source: Source) -> np.ndarray:
    """Return a (store, row) pair per sample, as two arrays. Memory is store 0, by address."""
    if isinstance(source, View):
        return _identities(source.base)[:, source.indices]
    if isinstance(source, Concat):
        return np.concatenate(list(map(_identities, source.children)), axis=1)
    if isinstance(source, Zip | Transform):
        return _identities(source.children[0])
    if isinstance(source, Table) and isinstance(
        first := source.column(source.keys[0]), ArraySource
    ):
        return _identities(first)
    store, start, stride = id(source.dataset if isinstance(source, RowSource) else source), 0, 1
    if isinstance(source, TensorSource) and (tensor := source.tensor).stride(0):
        store, start, stride = 0, tensor.data_ptr(), tensor.stride(0) * tensor.element_size()
    elif isinstance(source, ArraySource) and (array := source.store.array).strides[0]:
        store, start, stride = 0, array.ctypes.data, array.strides[0]
    return np.stack([np.full(len(source), store), start + stride * np.arange(len(source))])

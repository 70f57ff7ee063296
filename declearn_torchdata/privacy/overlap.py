"""Tell when two samples are the same stored row. Copies of a row cannot be told."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from declearn.dataset import InMemoryDataset
from declearn.dataset.torch import TorchDataset as DeclearnTorchDataset

from ..dataset import TorchDataset, plan_of
from ..schema.encode import NamedSchema
from ..sources.adapt import as_source
from ..sources.base import Source


def share_rows(train: TorchDataset, valid: Any) -> bool:
    if isinstance(valid, TorchDataset):
        held_out = _used_fields(valid)
    elif isinstance(valid, DeclearnTorchDataset):
        held_out = as_source(valid.dataset)
    elif isinstance(valid, InMemoryDataset) and hasattr(valid.data, "__array__"):
        held_out = as_source(valid.data)
    else:
        return False
    if getattr(valid, "dataset", None) is train.dataset:
        return True
    ours, theirs = _by_store(trained := _used_fields(train)), _by_store(held_out)
    del trained  # alive until here, since some stores are known by their address
    return any(np.isin(ours[store], theirs[store]).any() for store in ours.keys() & theirs.keys())


def most_copies(data: TorchDataset) -> int:
    """Return how often the most repeated row appears."""
    stores = _by_store(_used_fields(data)).values()
    return max(int(np.unique(rows, return_counts=True)[1].max()) for rows in stores)


def _used_fields(data: TorchDataset) -> Source:
    source, schema = as_source(data.dataset), plan_of(data).schema
    return source.select(schema.selectors) if isinstance(schema, NamedSchema) else source


def _by_store(source: Source) -> dict[Hashable, np.ndarray]:
    found: dict[Hashable, list[np.ndarray]] = {}
    for store, rows in source.lineage(np.arange(len(source))):
        found.setdefault(store, []).append(rows)
    return {store: np.concatenate(parts) for store, parts in found.items()}

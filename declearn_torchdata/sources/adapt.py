"""Choose the fastest source that gives exactly what a dataset's own indexing would."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from ..columns.sparse import is_sparse
from ..columns.stacking import NUMERIC_KINDS
from ..errors import DataError, DataTypeError, show_some
from .arrays import ArraySource, TensorSource
from .base import Source
from .combine import Concat, View, Zip
from .frames import as_table, declared_features
from .huggingface import hugging_face_source
from .rows import RowSource, StreamSource
from .sparse import sparse_source
from .table import Table
from .table_columns import is_a

MAX_WRAPPERS = 200


class HasSource:
    """The base of `Pipe`, which this layer cannot import."""

    _source: Source


def as_source(dataset: Any, depth: int = 0) -> Source:
    if depth > MAX_WRAPPERS:
        raise DataError(
            f"Datasets are wrapped more than {MAX_WRAPPERS} levels deep. Join many at once with "
            "one ConcatDataset."
        )
    if isinstance(dataset, Source):
        return dataset
    if isinstance(dataset, HasSource) and _indexing_is_ours(dataset):
        return dataset._source
    if type(dataset) in (torch.Tensor, torch.nn.Parameter) and _gatherable(dataset):
        return TensorSource(dataset)
    if type(dataset) in (np.ndarray, np.memmap) and dataset.ndim:
        if dataset.dtype.kind in NUMERIC_KINDS:
            return ArraySource(dataset)
    if is_stock(dataset, torch_data.TensorDataset) and dataset.tensors:
        return Zip([as_source(tensor) for tensor in dataset.tensors])
    if is_stock(dataset, torch_data.Subset):
        return _subset(dataset, depth)
    if is_stock(dataset, torch_data.ConcatDataset):
        return Concat([as_source(part, depth + 1) for part in dataset.datasets])
    if is_stock(dataset, torch_data.StackDataset):
        parts = dataset.datasets
        if isinstance(parts, dict):
            return Zip([as_source(part, depth + 1) for part in parts.values()], dict, list(parts))
        return Zip([as_source(part, depth + 1) for part in parts])
    return _other(dataset)


def _other(dataset: Any) -> Source:
    kind = type(dataset).__name__
    if isinstance(dataset, str | bytes | os.PathLike):
        raise DataTypeError("A path is not a dataset: use read_table, image_folder or list_files.")
    if isinstance(dataset, np.ma.MaskedArray) and np.ma.is_masked(dataset):
        raise DataError("The array has masked values, which a tensor cannot. Call .filled() first.")
    if isinstance(dataset, torch_data.DataLoader):
        raise DataTypeError(
            "A DataLoader yields batches, and sampling needs single samples. Pass its .dataset."
        )
    if kind == "DatasetDict":
        raise DataTypeError(f"Pick one split of this DatasetDict: {show_some(dataset)}.")
    if is_sparse(dataset):
        return sparse_source(dataset)
    if is_a(dataset, "datasets", "Dataset"):
        return hugging_face_source(dataset)
    if isinstance(dataset, Mapping) and all(isinstance(key, str) for key in dataset):
        return _mapping_table(dict(dataset))
    if (table := as_table(dataset)) is not None:
        return table
    if kind == "Series" and type(dataset).__module__.startswith(("pandas", "polars")):
        return as_source(dataset.to_numpy())  # pandas would index by label
    indexable = hasattr(dataset, "__getitem__")
    if isinstance(dataset, torch_data.IterableDataset) or (
        isinstance(dataset, Iterable) and not indexable
    ):
        return StreamSource(dataset)
    if not (indexable and _has_length(dataset)):
        raise DataTypeError(
            f"A {kind} cannot be sampled: a dataset needs __getitem__ and a length (__len__). "
            "Add them, or materialise a stream once with Pipe(stream).cache()."
        )
    return RowSource(dataset, declared_features(dataset))


def _mapping_table(columns: dict[str, Any]) -> Table:
    sparse = {name: sparse_source(column) for name, column in columns.items() if is_sparse(column)}
    return Table(list(columns), list((columns | sparse).values()))


def _has_length(dataset: Any) -> bool:
    try:
        len(dataset)
    except (TypeError, NotImplementedError):
        return False
    return True


def _gatherable(tensor: torch.Tensor) -> bool:
    special = tensor.is_nested or tensor.is_quantized
    return not special and tensor.layout == torch.strided and tensor.ndim > 0


_INDEXING = ("__getitem__", "__getitems__", "__len__")


def is_stock(dataset: Any, kind: type) -> bool:
    """Match `kind`, and subclasses that leave its indexing alone."""
    return (
        isinstance(dataset, kind)
        and "__getitems__" not in vars(dataset)
        and all(getattr(type(dataset), m, None) is getattr(kind, m, None) for m in _INDEXING)
    )


def _indexing_is_ours(pipe: HasSource) -> bool:
    ours = next(kind for kind in type(pipe).__mro__ if HasSource in kind.__bases__)
    return is_stock(pipe, ours)


def _subset(subset: Any, depth: int) -> Source:
    picked = subset.indices
    indices = np.array(picked.cpu().numpy() if isinstance(picked, torch.Tensor) else picked)
    if indices.ndim != 1 or indices.dtype.kind not in "iu" or not _has_length(subset.dataset):
        return RowSource(subset)
    source = as_source(subset.dataset, depth + 1)
    if indices.min(initial=0) >= 0 and indices.max(initial=0) < len(source):
        return View(source, indices.astype(np.int64, copy=False))
    if source.info.runs_user_code:  # what such an index means is the user's business
        return RowSource(subset)
    outside = (indices < -len(source)) | (indices >= len(source))
    if outside.any():
        raise DataError(
            f"A Subset has the index {indices[outside][0]}, but its dataset has only "
            f"{len(source)} samples. Correct its indices."
        )
    return View(source, indices.astype(np.int64) % len(source))

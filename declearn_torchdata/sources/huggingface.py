"""A Hugging Face dataset: gathered from its Arrow table, unless its rows differ from that."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from .base import Source
from .frames import declared_features, from_arrow
from .rows import RowSource
from .table import Table

_ARRAY_FORMATS = ("torch", "numpy")


def hugging_face_source(dataset: Any) -> Source:
    form = dataset.format
    if form["type"] == "custom" or form["format_kwargs"] or _decodes(dataset.features):
        return RowSource(dataset, declared_features(dataset))
    shown = None if form["output_all_columns"] else form["columns"]
    stored, features = dataset.with_format("arrow", columns=shown)[:], dataset.features.to_dict()
    if form["type"] not in _ARRAY_FORMATS:
        return from_arrow(stored, features=features)
    fields = [
        f.with_type(_widened(f.type)) if f.name in form["columns"] else f for f in stored.schema
    ]
    widened = stored.cast(pa.schema(fields, stored.schema.metadata))
    return _FormattedTable(from_arrow(widened, features=features), dataset)


class _FormattedTable(Table):
    """Batches are gathered from the table, and single rows are formatted by the dataset."""

    _dataset: Any

    def __init__(self, table: Table, dataset: Any) -> None:
        vars(self).update(vars(table), _dataset=dataset)

    def rows(self, indices: np.ndarray) -> list[Any]:
        rows = map(self._dataset.__getitem__, indices.tolist())
        return [{key: row[key] for key in self.keys} for row in rows]

    def fingerprint(self) -> Iterator[Any]:
        yield self._dataset.format["type"], self._dataset.format["columns"]


def _decodes(feature: Any) -> bool:
    """Look for an image, a sound or the like, however deep in lists and dicts."""
    if isinstance(feature, Mapping | list):
        return any(map(_decodes, feature.values() if isinstance(feature, Mapping) else feature))
    if hasattr(feature, "feature"):
        return _decodes(feature.feature)
    return bool(getattr(feature, "decode", False))


def _widened(kind: pa.DataType, *, listed: bool = False) -> pa.DataType:
    """These formats give int64 for lists of any integers, such as token ids."""
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        inner = _widened(kind.value_type, listed=True)
        return kind if inner == kind.value_type else pa.large_list(inner)
    return pa.int64() if listed and pa.types.is_integer(kind) and kind.bit_width < 64 else kind

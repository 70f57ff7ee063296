"""Recognise the tables of pandas, Polars, Arrow and NumPy, without importing any."""

import json
import sys
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from .info import FieldInfo, LabelNames
from .table import Table
from .table_columns import is_a


def as_table(data: Any) -> Table | None:
    if is_a(data, "polars", "DataFrame"):
        return Table(data.columns, data.get_columns())
    if is_a(data, "pandas", "DataFrame"):
        return Table(list(data.columns), [series for _, series in data.items()])
    if isinstance(data, np.ndarray) and data.dtype.names:
        data = {name: data[name] for name in data.dtype.names}
    if isinstance(data, pa.Table | pa.RecordBatch):
        return from_arrow(data)
    if isinstance(data, dict | np.lib.npyio.NpzFile) and all(isinstance(k, str) for k in data):
        return Table(list(data), list(data.values()))
    return None


def from_arrow(data: Any, features: Any = None) -> Table:
    return Table(data.column_names, data.columns, notes=arrow_notes(data, features))


def arrow_notes(data: Any, features: Any = None) -> dict[Hashable, FieldInfo]:
    """Keep what pandas and Hugging Face note in a schema: the index, and the names of labels."""
    exported = json.loads((data.schema.metadata or {}).get(b"huggingface", "{}"))
    notes = _class_labels(features or exported.get("info", {}).get("features", {}))
    index = (data.schema.pandas_metadata or {}).get("index_columns", [])
    for name in data.column_names:
        if name in index or name.startswith("__index_level_"):
            notes[name] = FieldInfo(is_index=True)
    return notes


def declared_features(data: Any) -> FieldInfo:
    """Return the label names of a Hugging Face dataset, whose transform may change its labels."""
    kind: Any = getattr(sys.modules.get("datasets"), "Dataset", ())
    features = data.features.to_dict() if isinstance(data, kind) else {}
    return FieldInfo.made_from([FieldInfo.holding(dict, _class_labels(features))])


def _class_labels(features: Mapping[str, Any]) -> dict[Hashable, FieldInfo]:
    found: dict[Hashable, FieldInfo] = {}
    for key, feature in features.items():
        while isinstance(feature, list) or "feature" in feature:  # lists of labels
            feature = feature[0] if isinstance(feature, list) else feature["feature"]
        if feature.get("_type") == "ClassLabel":
            found[key] = FieldInfo(label_names=(LabelNames(tuple(feature["names"]), "stored"),))
    return found

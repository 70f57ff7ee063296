"""Stored columns, with what is known of the source that they came from."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from ..columns.types import Columns, Path
from ..sources.base import Lineage, Source, walk
from ..sources.combine import Rearranged
from ..sources.info import PLAIN_MARKS, FieldInfo, LabelNames, SourceInfo
from ..sources.labels import folder_names_at
from ..sources.rows import StreamSource


class Cached(Rearranged):
    """`made_from` is kept to trace rows by. It stays behind when a cache goes to a worker."""

    made_from: Source | None = None

    def __init__(self, columns: Source, known: SourceInfo, store: Hashable) -> None:
        self.children, self._known = (columns,), known
        self._store = store or object()
        self.filled_in_batches = known.batched  # by the user's code, which may have mixed rows

    @classmethod
    def of(cls, source: Source, columns: Source, store: Hashable = None) -> "Cached":
        def noted(path: Path, field: FieldInfo) -> FieldInfo:
            known = source.info.sample.at(path)
            # Names that a table stored are checked against the classes, and never recoded.
            names = tuple(names._replace(certain=False) for names in known.label_names)
            if known.folder_classes and field.shape == ():
                names = (kept,) if (kept := folder_names_at(columns, path, source)) else names
            return dataclasses.replace(known, label_names=names)

        earlier = (part.filled_in_batches for part in walk(source) if isinstance(part, Cached))
        sample, batched = columns.info.sample.map(noted), source.info.batched or any(earlier)
        known = dataclasses.replace(source.info, sample=sample, batched=batched)
        cached = cls(columns, known, store)
        cached.made_from = None if isinstance(source, StreamSource) else source
        return cached

    @classmethod
    def from_traits(cls, traits: dict[str, Any], columns: Source, store: Hashable) -> "Cached":
        """Open a cache whose source is not at hand."""

        def noted(path: Path, _: FieldInfo) -> FieldInfo:
            key, folder = path[-1] if path else None, traits["folder_classes"]
            stored = traits.get("label_names", {}).get(key)
            names = [LabelNames(tuple(stored), "stored", certain=False)] if stored else []
            if folder:
                certain = list(path) == traits.get("folder_labels", [1])
                names.append(LabelNames(tuple(folder[0]), folder[1], certain))
            return FieldInfo(
                label_names=tuple(names),
                tabular=traits["tabular"] and list(path) not in traits.get("not_tabular", ()),
                marks=tuple(traits.get("marks", {}).get(key, PLAIN_MARKS)),
                words_lost=key in traits.get("words_lost", ()),
                is_index=key in traits.get("index_keys", ()),
            )

        sample = columns.info.sample.map(noted)
        known = SourceInfo(
            sample,
            windowed=traits["windowed"],
            overlap=traits["overlap"],
            batched=traits.get("batched", False),
        )
        return cls(columns, known, store)

    def traits(self) -> dict[str, Any]:
        """Return what a manifest must remember, beyond the samples."""
        sample = self.info.sample
        fields, folder = list(sample.fields()), sample.folder_classes
        names = [(path, names) for path, field in fields for names in field.label_names]
        return {
            "tabular": sample.tabular,
            "not_tabular": [path for path, field in fields if sample.tabular and not field.tabular],
            "windowed": self.info.windowed,
            "batched": self.filled_in_batches,
            "overlap": self.info.overlap,
            "folder_classes": folder and folder[:2],
            "folder_labels": next((path for path, found in names if found.certain), None),
            "marks": {path[-1]: f.marks for path, f in fields if f.marks != PLAIN_MARKS},
            "words_lost": [path[-1] for path, field in fields if field.words_lost],
            "index_keys": [path[-1] for path, field in fields if field.is_index],
            "label_names": {
                path[-1]: found.names for path, found in names if found.how == "stored"
            },
        }

    @functools.cached_property
    def info(self) -> SourceInfo:
        def declare(path: Path, field: FieldInfo) -> FieldInfo:
            stored: Any = {"dtype": field.dtype, "shape": field.shape, "untyped": field.untyped}
            return dataclasses.replace(self._known.sample.at(path), container=None, **stored)

        columns, known = self.children[0].info, self._known
        return SourceInfo(
            columns.sample.map(declare),
            columnar=True,
            mapped=columns.mapped,
            lists_vary=known.lists_vary,
            windowed=known.windowed,
            overlap=known.overlap,
        )

    def __len__(self) -> int:
        return len(self.children[0])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"made_from": None}

    def take(self, indices: np.ndarray) -> Columns:
        return self.children[0].take(indices)

    def rows(self, indices: np.ndarray) -> list[Any]:
        return self.children[0].rows(indices)

    def lineage(self, indices: np.ndarray) -> Lineage:
        yield self._store, indices
        if self.made_from is not None:
            yield from self.made_from.lineage(indices)

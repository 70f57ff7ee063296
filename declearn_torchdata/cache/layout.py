"""Turn the layout that the writers describe into a source."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ..columns.types import Columns
from ..sources.arrays import ArraySource, RaggedSource
from ..sources.base import FolderClasses, Source, index_keys_of, overlap_of, walk
from ..sources.combine import Zip
from ..sources.rows import RowSource
from ..sources.sharing import Shared
from ..sources.texts import TextSource
from .writers import Layout

Loader = Callable[[Any], np.ndarray]


def traits_of(source: Source) -> dict[str, Any]:
    """Return what a cache must remember of a source, beyond its samples."""
    return {
        "tabular": any(part.tabular for part in walk(source)),
        "windowed": any(part.windowed for part in walk(source)),
        "overlap": overlap_of(source),
        "folder_classes": source.folder_classes,
        "index_keys": index_keys_of(source),
        "label_names": {k: names for part in walk(source) for k, names in part.label_names.items()},
    }


class Cached(Source):
    """Stored columns, with the traits of the source that they came from."""

    def __init__(self, layout: Layout, load: Loader, traits: dict[str, Any]) -> None:
        self._columns = _build(layout, load)
        self.children = (self._columns,)
        self.dense = self._columns.dense
        self.tabular, self.overlap = traits["tabular"], traits["overlap"]
        self.windowed = traits["windowed"]
        self.index_keys = traits.get("index_keys", ())
        self.label_names = traits.get("label_names", {})
        self._classes = traits["folder_classes"] and FolderClasses(*traits["folder_classes"])

    def __len__(self) -> int:
        return len(self._columns)

    def take(self, indices: np.ndarray) -> Columns:
        return self._columns.take(indices)

    def rows(self, indices: np.ndarray) -> list[Any]:
        return self._columns.rows(indices)

    def field(self, key: Any) -> Source:
        return self._columns.field(key)

    @property
    def folder_classes(self) -> FolderClasses | None:
        return self._classes


def _build(layout: Layout, load: Loader) -> Source:
    kind = layout["kind"]
    if kind in ("dict", "tuple", "list"):
        parts = [_build(field, load) for field in layout["fields"]]
        if kind == "tuple" and layout["keys"]:
            return _NamedZip(parts, tuple, layout["keys"])
        return Zip(parts, {"dict": dict, "tuple": tuple, "list": list}[kind], layout["keys"])
    if kind == "numbers":
        return _numbers(layout, load)
    if kind == "text":
        return TextSource(load(layout["data"]), load(layout["ends"]), layout["rows"])
    if kind == "lists":
        return _Lists(_build(layout["entries"], load), load(layout["ends"]))
    if kind == "optional":
        present = layout["present"] and _build(layout["present"], load)
        return _Optional(present, load(layout["absent"]), layout["count"])
    return RowSource(layout["values"])


def _numbers(layout: Layout, load: Loader) -> Source:
    values, count, rows = load(layout["values"]), layout["count"], layout["rows"]
    dtype = layout["bits_of"] and getattr(torch, layout["bits_of"])
    if layout["shapes"] is None:
        return ArraySource(values.reshape(count, *layout["shape"]), rows, dtype)
    shapes = load(layout["shapes"]).reshape(count, -1)
    if shapes.min() < 0 or shapes.prod(axis=1).sum() != len(values):
        raise ValueError("the shapes do not add up to the values")
    return RaggedSource(values, shapes, rows, dtype)


@functools.cache
def _named_tuple(names: tuple[str, ...]) -> Any:
    def reduce(sample: Any) -> Any:  # a class made at run time cannot be pickled by name
        return _named_sample, (names, tuple(sample))

    base = collections.namedtuple("Sample", names, rename=True)  # type: ignore[misc]
    return type("Sample", (base,), {"__slots__": (), "__reduce__": reduce})


def _named_sample(names: tuple[str, ...], items: Any) -> Any:
    return _named_tuple(names)(*items)


class _NamedZip(Zip):
    def pack(self, items: Any) -> Any:
        return _named_sample(tuple(self.keys), items)

    def take(self, indices: np.ndarray) -> Columns:
        return self.pack(super().take(indices))


class _Optional(Source):
    """A field that is None in the `absent` rows."""

    def __init__(self, present: Source | None, absent: np.ndarray, count: int) -> None:
        self._present, self._absent, self._count = present, Shared(absent), count

    def __len__(self) -> int:
        return self._count

    def rows(self, indices: np.ndarray) -> list[Any]:
        absent = self._absent.array
        before = absent.searchsorted(indices)
        has_value = absent[np.minimum(before, len(absent) - 1)] != indices
        if self._present is None or not has_value.any():
            return [None] * len(indices)
        values = iter(self._present.rows((indices - before)[has_value]))
        return [next(values) if found else None for found in has_value.tolist()]

    def stamp(self) -> Iterator[Any]:
        yield self._absent.stamp()
        for part in walk(self._present) if self._present is not None else ():
            yield from part.stamp()


class _Lists(Source):
    """Lists whose entries lie end to end; list `i` stops at `ends[i]`."""

    def __init__(self, entries: Source, ends: np.ndarray) -> None:
        self.children, self._ends = (entries,), Shared(ends)

    def __len__(self) -> int:
        return len(self._ends)

    def rows(self, indices: np.ndarray) -> list[Any]:
        ends = self._ends.array
        spans = (np.arange(ends[i - 1] if i else 0, ends[i]) for i in indices.tolist())
        return [self.children[0].rows(span) if len(span) else [] for span in spans]

    def stamp(self) -> Iterator[Any]:
        yield self._ends.stamp()

"""Turn the layout that the writers describe into a source."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ..sources.arrays import ArraySource, RaggedSource
from ..sources.base import Source, walk
from ..sources.combine import Zip
from ..sources.rows import RowSource
from ..sources.sharing import Shared
from ..sources.sparse import SparseSource
from ..sources.texts import TextSource
from .writers import Layout

Loader = Callable[[Any], np.ndarray]


def build_columns(layout: Layout, load: Loader) -> Source:
    kind = layout["kind"]
    if kind in ("dict", "tuple", "list"):
        parts = [build_columns(field, load) for field in layout["fields"]]
        if kind == "tuple" and layout["keys"]:
            return Zip(
                parts, functools.partial(_named_sample, tuple(layout["keys"])), layout["keys"]
            )
        return Zip(parts, {"dict": dict, "tuple": tuple, "list": list}[kind], layout["keys"])
    if kind == "numbers":
        return _numbers(layout, load)
    if kind == "sparse":
        return _sparse(layout, load)
    if kind == "text":
        return TextSource(load(layout["data"]), load(layout["ends"]), layout["rows"])
    if kind == "lists":
        return _Lists(build_columns(layout["entries"], load), load(layout["ends"]))
    if kind == "optional":
        present = layout["present"] and build_columns(layout["present"], load)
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


def _sparse(layout: Layout, load: Loader) -> Source:
    data, indices, indptr = load(layout["data"]), load(layout["indices"]), load(layout["ends"])
    # Wider offsets would make SciPy copy the indices to match.
    indptr = np.append(0, indptr).astype(indices.dtype if len(data) < 2**31 else np.int64)
    source = SparseSource(data, indices, indptr, layout["width"])
    source.matrix.check_format()  # SciPy would follow a damaged index outside its memory
    return source


@functools.cache
def _named_tuple(names: tuple[str, ...]) -> Any:
    def reduce(sample: Any) -> Any:  # a class made at run time cannot be pickled by name
        return _named_sample, (names, tuple(sample))

    base = collections.namedtuple("Sample", names, rename=True)  # type: ignore[misc]
    return type("Sample", (base,), {"__slots__": (), "__reduce__": reduce})


def _named_sample(names: tuple[str, ...], items: Any) -> Any:
    return _named_tuple(names)(*items)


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

    def fingerprint(self) -> Iterator[Any]:
        yield self._absent.fingerprint()
        for part in walk(self._present) if self._present is not None else ():
            yield from part.fingerprint()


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

    def fingerprint(self) -> Iterator[Any]:
        yield self._ends.fingerprint()

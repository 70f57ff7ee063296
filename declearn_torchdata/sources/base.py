"""The contract that every kind of storage, and every step of a Pipe, fulfils."""

import abc
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from ..columns.types import Columns, ErrorLocation, ObjectColumn, Path
from .info import FieldInfo, SourceInfo

FIRST_ROW = np.zeros(1, np.int64)
_ROWS_PER_READ = 256

# Pairs of a store and of numbers for rows within it. One row may be known to several stores.
Lineage = Iterator[tuple[Hashable, np.ndarray]]


class Source(abc.ABC):
    """A length, and random access to rows.

    Indices are a non-empty int64 array, within range. Once stacked, `take` and `rows` give the
    same values, dtypes and structure, and writing into either leaves our own storage alone.
    """

    children: Sequence["Source"] = ()

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def rows(self, indices: np.ndarray) -> list[Any]:
        """Return a list of samples."""

    def take(self, indices: np.ndarray) -> Columns:
        """Return a batch of columns. Sources that can gather override this."""
        return ObjectColumn(self.rows(indices))

    @functools.cached_property
    def info(self) -> SourceInfo:
        """Declare the samples. `dense = True` is short for "as in the first row's tensors"."""
        below = [child.info for child in self.children]
        sample = FieldInfo.made_from([info.sample for info in below])
        if getattr(self, "dense", False) and len(self):
            sample = FieldInfo.of_tensors(self.take(FIRST_ROW))
        return SourceInfo.over(below, sample, columnar=False)

    def select(self, paths: Sequence[Path]) -> "Source":
        """Return a source that has these fields at these paths, and as few others as it can."""
        return self

    def lineage(self, indices: np.ndarray) -> Lineage:
        """Tell which stored rows these samples are made of. Copies of a row cannot be told."""
        if self.children and len(self.children[0]) == len(self):
            return self.children[0].lineage(indices)
        return iter([(id(self), indices)])

    def origin(self, index: int) -> str | None:
        """Name the file, or the line of a file, that a row comes from."""
        return self.children[0].origin(index) if self.children else None

    def fingerprint(self) -> Iterator[Any]:
        """Yield whatever changes the samples, children apart.

        It is hashed into stored caches, so changing what it yields rebuilds the users' caches.
        """
        return self.stamp()

    def stamp(self) -> Iterator[Any]:
        """The released name of `fingerprint`, which a subclass may override instead."""
        yield len(self)


def over(source: Source, children: Sequence[Source]) -> Any:
    """Return the same step over other sources of the same lengths."""
    other = object.__new__(type(source))
    vars(other).update(vars(source), children=tuple(children))
    vars(other).pop("info", None)
    return other


def name_row(source: Source, index: int) -> str:
    origin = source.origin(index)
    return f"sample {index}" + (f" ({origin})" if origin else "")


def locate(source: Source, indices: np.ndarray) -> ErrorLocation:
    return ErrorLocation(lambda row: name_row(source, int(indices[row])))


def walk(source: Source) -> Iterator[Source]:
    yield source
    for child in source.children:
        yield from walk(child)


def index_chunks(length: int, size: int) -> Iterator[np.ndarray]:
    for first in range(0, length, size):
        yield np.arange(first, min(first + size, length))


def spread_indices(length: int, most: int) -> np.ndarray:
    """Return up to `most` indices, evenly spaced from the first row to the last."""
    return np.unique(np.linspace(0, length - 1, most).astype(np.int64))


def each_row(source: Source) -> Iterator[Any]:
    """Yield every sample. A user's code runs only for the samples that are asked for."""
    step = 1 if source.info.runs_user_code else _ROWS_PER_READ
    for indices in index_chunks(len(source), step):
        yield from source.rows(indices)

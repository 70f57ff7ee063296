"""The contract that every kind of storage, and every step of a Pipe, fulfils."""

import abc
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..columns.names import NameIndex, dicts_in
from ..columns.types import Columns, ErrorLocation, ObjectColumn
from ..errors import DataError, show

FIRST_ROW = np.zeros(1, np.int64)
_ROWS_PER_READ = 256


class FolderClasses(NamedTuple):
    """The names behind an image folder's integer labels."""

    names: list[str]
    how: str  # "declared", "inferred" on request, or "guessed", which the specs do not report


class Source(abc.ABC):
    """A length, and random access to rows.

    Indices are a non-empty int64 array, within range. Once stacked, `take` and `rows` give the
    same values, dtypes and structure, and writing into either leaves our own storage alone.
    """

    children: Sequence["Source"] = ()
    dense = False  # `take` gives nothing but tensors, each of one row shape
    tabular = False  # a table, whose features default to float32
    batched = False  # runs the user's code on a whole batch at once
    lists_vary = False  # samples hold lists of items, and not of inputs
    windowed = False  # made of windows over a series
    overlap = 1  # how many samples this step can put one reading in
    index_keys: Sequence[Hashable] = ()  # fields that were a DataFrame's index
    label_names: Mapping[Hashable, list[str]] = {}  # by field, the names behind integer labels
    stored_as: Hashable = None  # equal for two sources that read the same rows from disk

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def rows(self, indices: np.ndarray) -> list[Any]:
        """Return a list of samples."""

    def take(self, indices: np.ndarray) -> Columns:
        """Return a batch of columns. Sources that can gather override this."""
        return ObjectColumn(self.rows(indices))

    @property
    def runs_user_code(self) -> bool:
        return any(child.runs_user_code for child in self.children)

    @property
    def folder_classes(self) -> FolderClasses | None:
        return next(filter(None, (child.folder_classes for child in self.children)), None)

    def origin(self, index: int) -> str | None:
        """Name the file, or the line of a file, that a row comes from."""
        return self.children[0].origin(index) if self.children else None

    def field(self, key: Any) -> "Source":
        """Return a source of one field of each sample, which reads as little else as it can."""
        return _Field(self, key)

    def keep(self, keys: Sequence[Hashable]) -> "Source":
        """Return a source whose samples have these fields, and as few others as it can manage."""
        return self

    def stamp(self) -> Iterator[Any]:
        """Yield what a cache must compare to know that this source, children apart, is the same.

        Stamps are hashed into stored caches, so changing one rebuilds the users' caches.
        """
        yield len(self)


class _Field(Source):
    def __init__(self, source: Source, key: Any) -> None:
        self.children = (source,)
        self._key = key

    def __len__(self) -> int:
        return len(self.children[0])

    def rows(self, indices: np.ndarray) -> list[Any]:
        picked = []
        for index, sample in zip(indices.tolist(), self.children[0].rows(indices), strict=True):
            try:
                picked.append(_entry(sample, self._key))
            except (KeyError, IndexError, TypeError):
                raise DataError(
                    f"{name_row(self, index)} has no field {show(self._key)}. Name a key of dict "
                    "samples or a position in tuples, or pass one value per sample."
                ) from None
        return picked


def _entry(sample: Any, key: Any) -> Any:
    """Look a name up loosely, and inside the tuples that join, zip and rolling make."""
    if not isinstance(sample, tuple | list) and not hasattr(sample, "keys"):
        raise KeyError(key)
    if isinstance(key, str) and not (hasattr(sample, "keys") and key in sample):
        for part in dicts_in(sample):
            if (index := NameIndex(part)).matches(key):
                return part[index.names[index.find(key)]]
    return sample[key]


def name_row(source: Source, index: int) -> str:
    origin = source.origin(index)
    return f"sample {index}" + (f" ({origin})" if origin else "")


def locate(source: Source, indices: np.ndarray) -> ErrorLocation:
    return ErrorLocation(lambda row: name_row(source, int(indices[row])))


def walk(source: Source) -> Iterator[Source]:
    yield source
    for child in source.children:
        yield from walk(child)


def overlap_of(source: Source) -> int:
    """Return the most samples that windows can put one reading in."""
    return source.overlap * max(map(overlap_of, source.children), default=1)


def index_keys_of(source: Source) -> list[Hashable]:
    return [key for part in walk(source) for key in part.index_keys]


def index_chunks(length: int, size: int) -> Iterator[np.ndarray]:
    for first in range(0, length, size):
        yield np.arange(first, min(first + size, length))


def spread_indices(length: int, most: int) -> np.ndarray:
    """Return up to `most` indices, evenly spaced from the first row to the last."""
    return np.unique(np.linspace(0, length - 1, most).astype(np.int64))


def each_row(source: Source) -> Iterator[Any]:
    """Yield every sample. A user's code runs only for the samples that are asked for."""
    step = 1 if source.runs_user_code else _ROWS_PER_READ
    for indices in index_chunks(len(source), step):
        yield from source.rows(indices)

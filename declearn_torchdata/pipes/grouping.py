"""Group consecutive items into lists."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import whole_number
from ..sources.base import Lineage, Source
from ..sources.info import FieldInfo, SourceInfo


class Groups(Source):
    def __init__(self, source: Source, size: int) -> None:
        self.children = (source,)
        self._size = whole_number("size", size)

    @functools.cached_property
    def info(self) -> SourceInfo:
        below = self.children[0].info
        sample = FieldInfo.made_from([below.sample])
        return SourceInfo.over([below], sample, columnar=False, lists_vary=True)

    def __len__(self) -> int:
        return -(-len(self.children[0]) // self._size)

    def rows(self, indices: np.ndarray) -> list[Any]:
        source, size = self.children[0], self._size
        firsts = (indices * size).tolist()
        return [source.rows(np.arange(first, min(first + size, len(source)))) for first in firsts]

    def lineage(self, indices: np.ndarray) -> Lineage:
        rows = (indices[:, None] * self._size + np.arange(self._size)).ravel()
        return self.children[0].lineage(rows[rows < len(self.children[0])])

    def origin(self, index: int) -> str | None:
        return self.children[0].origin(index * self._size)

    def fingerprint(self) -> Iterator[Any]:
        yield "batch", self._size

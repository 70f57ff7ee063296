"""Group consecutive items into lists."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import whole_number
from ..sources.base import Source


class Groups(Source):
    lists_vary = True

    def __init__(self, source: Source, size: int) -> None:
        self.children = (source,)
        self._size = whole_number("size", size)

    def __len__(self) -> int:
        return -(-len(self.children[0]) // self._size)

    def rows(self, indices: np.ndarray) -> list[Any]:
        source, size = self.children[0], self._size
        firsts = (indices * size).tolist()
        return [source.rows(np.arange(first, min(first + size, len(source)))) for first in firsts]

    def origin(self, index: int) -> str | None:
        return self.children[0].origin(index * self._size)

    def stamp(self) -> Iterator[Any]:
        yield "batch", self._size

"""Sources made of others: some of one's rows, several side by side, several end to end."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..columns.names import NameIndex, dicts_in
from ..columns.tree import leaves, map_leaves
from ..columns.types import Columns, ObjectColumn
from ..errors import DataError
from .base import FIRST_ROW, Source, each_row
from .sharing import Shared


class View(Source):
    """The rows of a source that an index array picks."""

    def __init__(self, source: Source, indices: np.ndarray) -> None:
        if isinstance(source, View):
            indices = source.indices[indices]
            source = source.base
        self.base: Source = source
        self.children = (source,)
        self.dense = source.dense
        self._indices = Shared(np.ascontiguousarray(indices, dtype=np.int64))

    @property
    def indices(self) -> np.ndarray:
        return self._indices.array

    def __len__(self) -> int:
        return len(self._indices)

    def take(self, indices: np.ndarray) -> Columns:
        return self.base.take(self._indices.array.take(indices))

    def rows(self, indices: np.ndarray) -> list[Any]:
        return self.base.rows(self._indices.array.take(indices))

    def origin(self, index: int) -> str | None:
        return self.base.origin(int(self.indices[index]))

    def field(self, key: Any) -> Source:
        return View(self.base.field(key), self.indices)

    def keep(self, keys: Sequence[Hashable]) -> Source:
        return View(self.base.keep(keys), self.indices)

    def stamp(self) -> Iterator[Any]:
        yield "view", self._indices.stamp()


def unwrap_view(source: Source) -> tuple[Source, np.ndarray | None]:
    """Return the source under a view and the rows picked, or the source itself and None."""
    return (source.base, source.indices) if isinstance(source, View) else (source, None)


class Zip(Source):
    """Sources of one length, side by side in a tuple, a list, or a dict with `keys`."""

    def __init__(
        self, parts: Sequence[Source], container: type = tuple, keys: Sequence[Any] = ()
    ) -> None:
        self.children = tuple(parts)
        self.container, self.keys = container, list(keys)
        self.dense = all(part.dense for part in parts)

    def __len__(self) -> int:
        return len(self.children[0])

    def pack(self, items: Any) -> Any:
        if self.container is dict:
            return dict(zip(self.keys, items, strict=True))
        return self.container(items)

    def take(self, indices: np.ndarray) -> Columns:
        columns = [part.take(indices) for part in self.children]
        return tuple(columns) if self.container is tuple else self.pack(columns)

    def rows(self, indices: np.ndarray) -> list[Any]:
        columns = [part.rows(indices) for part in self.children]
        return list(map(self.pack, zip(*columns, strict=True)))

    def origin(self, index: int) -> str | None:
        origins = filter(None, (part.origin(index) for part in self.children))
        return ", ".join(dict.fromkeys(origins)) or None

    def field(self, key: Any) -> Source:
        if self.container is dict:
            return self.children[NameIndex(self.keys).find(key)]
        if isinstance(key, int) and -len(self.children) <= key < len(self.children):
            return self.children[key]
        if isinstance(key, str) and len(self):
            for part in self.children:  # read only the side of a join that has the field
                if any(NameIndex(fields).matches(key) for fields in dicts_in(next(each_row(part)))):
                    return part.field(key)
        return super().field(key)

    def stamp(self) -> Iterator[Any]:
        yield "zip", len(self.children), self.keys


class Concat(Source):
    """Sources end to end. They are gathered if their rows are alike, and else read as rows."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self.children = tuple(parts)
        self._starts = np.cumsum([0, *map(len, parts)])
        named = [part.folder_classes.names for part in parts if part.folder_classes]
        if any(names != named[0] for names in named):
            raise DataError(
                "These image folders number their classes differently. Pass the same classes to "
                "each image_folder."
            )
        filled = [part for part in parts if len(part)]
        self.dense = all(part.dense for part in filled) and len(set(map(_layout, filled))) == 1

    def __len__(self) -> int:
        return int(self._starts[-1])

    def by_part(self, indices: np.ndarray) -> tuple[list[tuple[Source, np.ndarray]], np.ndarray]:
        """Return each part's own indices, and where each row lands once those are joined."""
        owners = self._starts.searchsorted(indices, side="right") - 1
        order = owners.argsort(kind="stable")
        owners = owners[order]
        local = indices[order] - self._starts[owners]
        edges = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(order)]
        spans = zip(edges, edges[1:], strict=False)
        return [(self.children[owners[a]], local[a:b]) for a, b in spans], order.argsort()

    def take(self, indices: np.ndarray) -> Columns:
        if not self.dense:
            return ObjectColumn(self.rows(indices))
        requests, landing = self.by_part(indices)
        pieces = [part.take(local) for part, local in requests]
        if len(pieces) == 1:
            return pieces[0]
        joined = map(torch.cat, zip(*map(leaves, pieces), strict=True))
        positions = torch.from_numpy(landing)
        return map_leaves(lambda t: next(joined).index_select(0, positions.to(t.device)), pieces[0])

    def rows(self, indices: np.ndarray) -> list[Any]:
        requests, landing = self.by_part(indices)
        rows = [row for part, local in requests for row in part.rows(local)]
        return [rows[position] for position in landing.tolist()]

    def origin(self, index: int) -> str | None:
        ((part, local),), _ = self.by_part(np.array([index]))
        return part.origin(int(local[0]))

    def stamp(self) -> Iterator[Any]:
        yield "concat", self._starts.tolist()


def _layout(source: Source) -> str:
    first = source.take(FIRST_ROW)
    return repr(map_leaves(lambda tensor: (tensor.shape, tensor.dtype, tensor.device), first))

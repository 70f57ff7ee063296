"""Sources made of others: some of one's rows, several side by side, several end to end."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..columns.names import NameIndex
from ..columns.tree import leaves, map_leaves
from ..columns.types import Columns, ObjectColumn, Path, Untyped, bare
from ..errors import DataError
from .base import Lineage, Source, over
from .info import FieldInfo, SourceInfo
from .sharing import Shared


class Rearranged(Source):
    """A step that changes which rows there are, and leaves each row as it is."""

    def select(self, paths: Sequence[Path]) -> Source:
        return over(self, [child.select(paths) for child in self.children])


class View(Rearranged):
    """The rows of a source that an index array picks."""

    def __init__(self, source: Source, indices: np.ndarray) -> None:
        if isinstance(source, View):
            indices, source = source.indices[indices], source.children[0]
        self.children = (source,)
        self._indices = Shared(np.ascontiguousarray(indices, dtype=np.int64))

    @property
    def indices(self) -> np.ndarray:
        return self._indices.array

    def __len__(self) -> int:
        return len(self._indices)

    @functools.cached_property
    def info(self) -> SourceInfo:
        return SourceInfo.over([below := self.children[0].info], below.sample)

    def take(self, indices: np.ndarray) -> Columns:
        return self.children[0].take(self._indices.array.take(indices))

    def rows(self, indices: np.ndarray) -> list[Any]:
        return self.children[0].rows(self.indices[indices])

    def lineage(self, indices: np.ndarray) -> Lineage:
        return self.children[0].lineage(self.indices[indices])

    def origin(self, index: int) -> str | None:
        return self.children[0].origin(int(self.indices[index]))

    def fingerprint(self) -> Iterator[Any]:
        yield "view", self._indices.fingerprint()


def unwrap_view(source: Source) -> tuple[Source, np.ndarray]:
    """Return the source under a view, or the source itself, and the rows that are picked."""
    if isinstance(source, View):
        return source.children[0], source.indices
    return source, np.arange(len(source))


class Zip(Source):
    """Sources of one length, side by side in a dict with `keys`, or in what `container` makes."""

    def __init__(
        self,
        parts: Sequence[Source],
        container: Callable[..., Any] = tuple,
        keys: Sequence[Any] = (),
    ) -> None:
        self.children = tuple(parts)
        self.container, self.keys = container, list(keys)
        self._index = NameIndex(keys)

    def __len__(self) -> int:
        return len(self.children[0])

    @functools.cached_property
    def info(self) -> SourceInfo:
        below = [part.info for part in self.children]
        keys = self.keys if self.container is dict else range(len(below))
        container = self.container if isinstance(self.container, type) else tuple
        parts = {key: info.sample for key, info in zip(keys, below, strict=True)}
        return SourceInfo.over(below, FieldInfo.holding(container, parts))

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

    def part(self, key: Any) -> Source | None:
        if self.container is dict:
            return self.children[self._index.find(key)]
        count = len(self.children)
        return self.children[key] if isinstance(key, int) and -count <= key < count else None

    def select(self, paths: Sequence[Path]) -> Source:
        wanted: dict[Any, list[Path]] = {}
        for path in paths:
            if not path or self.part(path[0]) is None:
                return self
            wanted.setdefault(path[0], []).append(path[1:])
        keys = list(wanted) if self.container is dict else sorted(wanted)
        parts = zip(keys, map(self.part, keys), strict=True)
        chosen = over(self, [part.select(wanted[key]) for key, part in parts if part is not None])
        chosen.container, chosen.keys, chosen._index = dict, keys, NameIndex(keys)
        return chosen

    def lineage(self, indices: np.ndarray) -> Lineage:
        """A sample is known by its first part that is more than a row number.

        Other parts count where they pick rows of that one, as in pairs of samples.
        """
        parts = [p for p in self.children if not isinstance(getattr(p, "dataset", None), range)]
        first, *others = parts or self.children
        others = [part for part in others if part.children]
        yield from first.lineage(indices)
        stored = list(first.lineage(np.arange(len(first)))) if others else []
        for store, rows in (found for part in others for found in part.lineage(indices)):
            for _, own in (entry for entry in stored if entry[0] == store):
                yield store, rows[np.isin(rows, own)]

    def origin(self, index: int) -> str | None:
        origins = filter(None, [part.origin(index) for part in self.children])
        return ", ".join(dict.fromkeys(origins)) or None

    def fingerprint(self) -> Iterator[Any]:
        yield "zip", len(self.children), self.keys


class Concat(Rearranged):
    """Sources end to end. They are gathered if their rows are alike, and else read as rows."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self.children = tuple(parts)
        self._starts = np.cumsum([0, *map(len, parts)])
        if len({found.names for part in parts if (found := part.info.sample.folder_classes)}) > 1:
            raise DataError(
                "These image folders number their classes differently. Pass the same classes to "
                "each image_folder."
            )

    def __len__(self) -> int:
        return int(self._starts[-1])

    @functools.cached_property
    def info(self) -> SourceInfo:
        below = [part.info for part in self.children if len(part)]
        samples = [info.sample for info in below]
        # Equal dicts may differ in their order, which `take` relies on.
        alike = samples and all(
            s == samples[0] and _order(s) == _order(samples[0]) for s in samples
        )
        return SourceInfo.over(below, samples[0] if alike else FieldInfo.made_from(samples))

    def _by_part(self, indices: np.ndarray) -> tuple[list[tuple[Source, np.ndarray]], np.ndarray]:
        """Return each part's own indices, and where each row lands once those are joined."""
        owners = self._starts.searchsorted(indices, side="right") - 1
        order = owners.argsort(kind="stable")
        owners = owners[order]
        local = indices[order] - self._starts[owners]
        edges = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(order)]
        spans = zip(edges, edges[1:], strict=False)
        return [(self.children[owners[a]], local[a:b]) for a, b in spans], order.argsort()

    def take(self, indices: np.ndarray) -> Columns:
        if not self.info.sample.is_fixed:
            return ObjectColumn(self.rows(indices))
        requests, landing = self._by_part(indices)
        pieces = [part.take(local) for part, local in requests]
        if len(pieces) == 1:
            return pieces[0]
        fields, positions = zip(*map(leaves, pieces), strict=True), torch.from_numpy(landing)

        def join(like: torch.Tensor | Untyped) -> torch.Tensor | Untyped:
            rows = torch.cat(list(map(bare, next(fields))))
            rows = rows.index_select(0, positions.to(rows.device))
            return Untyped(rows) if isinstance(like, Untyped) else rows

        return map_leaves(join, pieces[0])

    def rows(self, indices: np.ndarray) -> list[Any]:
        requests, landing = self._by_part(indices)
        rows = [row for part, local in requests for row in part.rows(local)]
        return [rows[position] for position in landing.tolist()]

    def lineage(self, indices: np.ndarray) -> Lineage:
        for part, local in self._by_part(indices)[0]:
            yield from part.lineage(local)

    def origin(self, index: int) -> str | None:
        ((part, local),), _ = self._by_part(np.array([index]))
        return part.origin(int(local[0]))

    def fingerprint(self) -> Iterator[Any]:
        yield "concat", self._starts.tolist()


def _order(sample: FieldInfo) -> list[Path]:
    return [path for path, _ in sample.fields()]

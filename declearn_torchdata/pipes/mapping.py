"""Steps that run a user's function lazily: on each item, or on whole batches."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..columns.stacking import NUMERIC_KINDS, Stacker
from ..columns.tree import children, is_branch, map_leaves, rebuild, snapshot, unstack
from ..columns.types import Columns, ObjectColumn, Ragged, bare, to_tensor
from ..errors import DataError
from ..sampling.global_rng import seeded_globals
from ..sources.base import Lineage, Source, locate, name_row, walk
from ..sources.combine import unwrap_view
from ..sources.info import FieldInfo, SourceInfo
from ..sources.labels import OneToOne
from ..sources.rows import RowSource
from ..sources.table import Table
from .calls import Function, call_each, step_error, step_name


class Transform(OneToOne):
    """Runs the user's `functions` in turn. It declares nothing that they could have changed."""

    step: str

    def __init__(self, source: Source, function: Function) -> None:
        self.children, self.functions = (source,), [function]
        self._names = [step_name(self.step, function)]

    @functools.cached_property
    def info(self) -> SourceInfo:
        below = self.children[0].info
        sample = FieldInfo.made_from([below.sample])
        batched = below.batched or isinstance(self, MapBatches)
        return SourceInfo.over(
            [below], sample, columnar=False, runs_user_code=True, batched=batched
        )

    def lineage(self, indices: np.ndarray) -> Lineage:
        base, picked = unwrap_view(self.children[0])
        if not (isinstance(base, RowSource) and isinstance(span := base.dataset, range)):
            return super().lineage(indices)
        # Only the function makes a number a record. A method is a new object at each look-up.
        first = self.functions[0]
        store = id(getattr(first, "__self__", None)), id(getattr(first, "__func__", first))
        return iter([(store, span.start + span.step * picked[indices])])

    def fingerprint(self) -> Iterator[Any]:
        return (self.step for _ in self.functions)


class Map(Transform):
    step = "map"

    def __init__(self, source: Source, function: Function) -> None:
        super().__init__(source, function)
        if isinstance(source, Map):  # a run of maps is one step, so it can be of any length
            self.children = source.children
            self.functions[:0], self._names[:0] = source.functions, source._names
        # A function that edits its sample must not edit the list or table that holds it.
        self._copies = not self.children[0].info.runs_user_code and any(
            isinstance(part, RowSource | Table) for part in walk(self)
        )

    def rows(self, indices: np.ndarray) -> list[Any]:
        rows = self.children[0].rows(indices)
        if self._copies:
            rows = list(map(snapshot, rows))
        for name, function in zip(self._names, self.functions, strict=True):
            rows = list(call_each(name, function, self, zip(indices.tolist(), rows, strict=True)))
        return rows


class MapBatches(Transform):
    step = "map_batches"

    def __init__(self, source: Source, function: Function) -> None:
        super().__init__(source, function)
        # For each list in the output, by its position: does it have one entry per row?
        self._per_row: dict[tuple[Any, ...], bool] = {}

    def take(self, indices: np.ndarray) -> Columns:
        batch = stacked(self.children[0], indices)
        try:
            result = self.functions[0](batch)
        except Exception as error:
            where = (
                f"the batch of {len(indices)} that starts with {name_row(self, int(indices[0]))}"
            )
            raise step_error(self._names[0], where, error) from error
        return self._as_columns(result, indices, ())

    def rows(self, indices: np.ndarray) -> list[Any]:
        return unstack(self.take(indices), len(indices))

    def _lists_rows(self, node: list[Any], indices: np.ndarray, path: tuple[Any, ...]) -> bool:
        """Tell a list with one entry per row from a list of several inputs."""
        count = len(indices)
        if len(node) != count or not all(_rows_in(entry) == count for entry in node):
            self._per_row[path] = len(node) == count
        elif path not in self._per_row:  # it could be either, but not at another batch size
            self._per_row[path] = False
            with seeded_globals(0):
                self.take(np.append(indices, indices[0]))
        return self._per_row[path]

    def _as_columns(self, node: Any, indices: np.ndarray, path: tuple[Any, ...]) -> Columns:
        count = len(indices)
        if isinstance(node, Mapping):
            node = dict(node)
        elif isinstance(node, np.ndarray):
            node = (
                to_tensor(node) if node.dtype.kind in NUMERIC_KINDS else ObjectColumn(node.tolist())
            )
        elif type(node) is list and self._lists_rows(node, indices, path):
            node = ObjectColumn(node)
        if is_branch(node):
            parts = [self._as_columns(part, indices, (*path, key)) for key, part in children(node)]
            return rebuild(node, parts)
        if node is not None and _rows_in(node) != count:
            found = "no batch axis" if _rows_in(node) is None else f"{_rows_in(node)} rows"
            raise DataError(
                f"{self._names[0]} was given {count} rows and returned a {type(node).__name__} "
                f"with {found}. Return one row for each; to leave some out, use filter."
            )
        return node


def _rows_in(column: Any) -> int | None:
    has_axis = isinstance(column, torch.Tensor | np.ndarray) and column.ndim > 0
    return len(column) if has_axis or isinstance(column, ObjectColumn) else None


def stacked(source: Source, indices: np.ndarray) -> Columns:
    """Return a batch as a user's code should see it: tensors, or lists where rows differ."""
    columns = source.take(indices)
    if source.info.dense:
        return columns
    columns = Stacker("sequence")(columns, locate(source, indices))
    return map_leaves(_for_user, columns)


def _for_user(column: Any) -> Any:
    column = bare(column)
    return ObjectColumn(column.unbind()) if isinstance(column, Ragged) else column

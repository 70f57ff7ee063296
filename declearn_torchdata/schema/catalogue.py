"""The named fields that a source offers: as it declares them, or else as its first rows show."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from ..cache.cached import Cached
from ..columns.names import NameIndex, loose
from ..columns.stacking import Stacker
from ..columns.text import as_number
from ..columns.tree import dicts_in, pick
from ..columns.types import IN_BATCH, Columns, ObjectColumn, Path, is_scalar
from ..columns.vocabulary import Vocabulary
from ..errors import DataError, DataTypeError, option, show, show_some
from ..pipes.mapping import MapBatches
from ..pipes.rolling import Windows
from ..sampling.global_rng import seeded_globals
from ..sources.base import FIRST_ROW, Source, locate, walk
from ..sources.fields import dicts_of
from ..sources.info import FieldInfo
from ..sources.labels import folder_names_at
from ..sources.table import Table
from ..sources.table_columns import AS_WRITTEN
from .dtypes import Dtypes
from .fields import Field

_EXAMPLE_ROWS = 16  # of stored columns, whose first values may be missing


class Catalogue:
    def __init__(self, source: Source) -> None:
        self._source, self._sample = source, source.info.sample
        self._first = None
        if source.info.runs_user_code:
            with seeded_globals(0):
                self._first = source.take(FIRST_ROW)
        # A sample may be a tuple of dicts, as from a join. A name then means the leftmost field.
        self._paths: dict[Hashable, list[Path]] = {}
        for path, keys in dicts_of(source, self._first):
            for key in keys:
                self._paths.setdefault(key, []).append((*path, key))
        if not self._paths:
            raise DataTypeError(
                "x, y and w name the fields of dict samples, and these samples have none. Leave "
                "them out, or make dicts with Pipe.map. For MONAI's lists of crops, pass its "
                "list_data_collate as collate_fn."
            )
        self.keys = list(self._paths)
        self._index = NameIndex(self.keys, "column" if self._sample.tabular else "field")

    def find(self, name: Any) -> Hashable:
        """Return the key of the field that `name` means."""
        parts = () if self._index.matches(name) else walk(self._source)
        hint = next((part.header_hint(name) for part in parts if isinstance(part, Table)), "")
        return self.keys[self._index.find(name, hint)]

    def matching(self, name: Any) -> list[Hashable]:
        return [key for key in self.keys if loose(key) == loose(name)]

    def info(self, path: Path) -> FieldInfo:
        """Return what is declared of a field, when it is read as its file spells it."""
        return self._source.select([(*path, AS_WRITTEN)]).info.sample.at(path)

    def is_index(self, key: Hashable) -> bool:
        return self._sample.at(self._paths[key][0]).is_index

    def field(self, name: Any, key: Hashable, role: str, dtype: torch.dtype | None) -> Field:
        windowed = self._source.info.windowed
        path = self._paths[key][-1 if windowed and role != "x" else 0]  # targets are the horizon's
        info = self._source.select([path]).info.sample.at(path)
        example = self._example(path) if info.shape is None else None
        is_array = not is_scalar(example) if info.shape is None else bool(info.shape)
        found = getattr(example, "dtype", info.dtype)
        wide = found == torch.float64 or (found is None and not _is_text(example))
        if wide and dtype is None and not info.tabular and self._was_untyped(key):
            dtype = torch.float32
        return Field(
            name=name,
            title=f"{'column' if info.tabular else 'field'} {show(name)}",
            role=role,
            path=path,
            is_array=is_array,
            checked=info.tabular or not is_array,
            dtypes=Dtypes.of(info, role, is_array and not windowed, dtype),
        )

    def _was_untyped(self, key: Hashable) -> bool:
        """Steps that stack rows hold Python's floats as float64, which is no choice of the user's.

        A field that such a step made is judged by the floating fields that it was given.
        """
        kinds = self._kinds_before_stacking
        if key in kinds:
            return kinds[key] is not np.float64
        return float in kinds.values() and np.float64 not in kinds.values()

    @functools.cached_property
    def _kinds_before_stacking(self) -> dict[Hashable, type]:
        """Tell which fields were Python's integers, Python's floats, or float64."""
        found: dict[Hashable, type] = {}
        for source in _before_stacking(self._source):
            with seeded_globals(0):
                rows = ObjectColumn(source.rows(FIRST_ROW))
            for path, keys in dicts_in(rows[0]):
                for key in keys:
                    (value,) = pick(rows, (*path, key), IN_BATCH)
                    while isinstance(value, list) and value:
                        value = value[0]
                    if type(value) in (int, float):
                        found[key] = type(value)
                    elif str(getattr(value, "dtype", "")).endswith("float64"):
                        found[key] = np.float64
        return found

    def _example(self, path: Path) -> Columns:
        rows = np.arange(min(len(self._source), _EXAMPLE_ROWS))
        where = locate(self._source, rows)
        columns = self._source.select([path]).take(rows) if self._first is None else self._first
        column = pick(columns, path, where)
        return Stacker("array", "promote")(column, where.child(str(path[-1])), 1)

    def stored_names(self, field: Field, declared: Vocabulary, *, partly: bool) -> Sequence[str]:
        """Return the names by which to read a field's integers, or refuse a doubtful numbering.

        Names are used if all of them are declared or, with `partly`, any.
        """
        found = self._sample.at(field.path).label_names
        stored = [names for names in found if names.how == "stored" and declared.are_names]
        for names, _, certain in stored:
            at = list(map(declared.candidates, names))
            if certain and (any(at) if partly else all(at)):
                return names
            moved = any(found and code not in found for code, found in enumerate(at))
            spelt = any(
                f and as_number(names[code]) not in (None, code) for code, f in enumerate(at)
            )
            if (moved or spelt) and not _is_text(self._example(field.path)):
                raise DataError(
                    f"The dataset numbers the classes of {show(field.name)} as {show_some(names)}. "
                    f"Declare {declared.noun} in that order, or turn the labels into their names."
                )
        return ()


def check_folder_order(source: Source, path: Path, classes: Vocabulary) -> None:
    """Refuse classes that name an image folder's labels in another order."""
    folder = source.info.sample.at(path).folder_classes
    if folder is None or not classes.are_names:
        return
    declared, folders = list(map(loose, classes.values)), list(map(loose, folder.names))
    renamed = not folder.certain and not set(folders) & set(declared)
    if folders != declared[: len(folders)] and not renamed and folder_names_at(source, path):
        raise DataError(
            f"The image folder numbers its classes as {show_some(folder.names)}. "
            f"Pass {option('classes', classes.values)} to image_folder instead."
        )


def _before_stacking(source: Source) -> list[Source]:
    """Return the sources whose rows the lowest `map_batches` or `rolling` steps stack."""
    below = [source.made_from] if isinstance(source, Cached) else source.children
    found = [lowest for child in below if child is not None for lowest in _before_stacking(child)]
    return found or list(source.children) * isinstance(source, MapBatches | Windows)


def _is_text(column: Columns) -> bool:
    rows = column if isinstance(column, list) else []
    return any(isinstance(row, str) or _is_text(row) for row in rows)

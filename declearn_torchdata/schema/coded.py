"""Fields whose values are looked up in a list: categories of a feature, and classes of a label."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..columns.cells import Cells
from ..columns.names import loose
from ..columns.text import is_missing
from ..columns.types import Column, ErrorLocation, ObjectColumn, Path, Ragged, bare, plain
from ..columns.vocabulary import Vocabulary
from ..errors import DataError, show, show_some
from ..sources.table_columns import AS_WRITTEN
from .fields import Fetched, Field, stacked
from .findings import Reading

_ALSO_CLASSES = ("none", "-")  # among text labels, these are answers and not missing values


class OneHot(NamedTuple):
    codes: torch.Tensor  # -1 sets no feature
    width: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Coded(Field):
    vocabulary: Vocabulary
    stored_names: Sequence[str] = ()  # what the stored integers stand for

    @property
    def selectors(self) -> list[Path]:
        return [(*self.path, AS_WRITTEN)]

    def read(self, fetched: Fetched) -> tuple[Column, ErrorLocation]:
        column, where = super().read(fetched)
        if not self.stored_names:
            return column, where
        names = dict(enumerate(self.stored_names)) | {-1: None}

        def spell(value: Any) -> Any:
            value = value.tolist() if hasattr(value, "tolist") else value
            return list(map(spell, value)) if isinstance(value, list) else names.get(value, value)

        rows = bare(column)
        return ObjectColumn(map(spell, rows.unbind() if isinstance(rows, Ragged) else rows)), where

    def find_missing(self, cells: Cells) -> np.ndarray:
        """A word such as "none" is a value where it was declared as one."""
        missing = cells.missing()
        if missing.any() and isinstance(cells.values, list):
            missing &= ~cells.map(lambda v: isinstance(v, str) and self.is_declared(v), bool)
        return missing

    def is_declared(self, value: Any) -> bool:
        return bool(self.vocabulary.candidates(value))

    def note_unknown(self, unknown: np.ndarray, reading: Reading) -> None:
        declared = self.vocabulary

        def word(value: Any) -> tuple[str, str]:
            if found := declared.candidates(value):
                could_be = show_some(declared.values[position] for position in found)
                fix = f"Spell it as in {declared.noun}; read_table's text option keeps a spelling"
                return f"holds {show(value)}, which could be any of {could_be}", fix
            among = f"{declared.noun} ({show_some(declared.values, 12)})"
            return f"holds {show(value)}, which is not in {among}", self.unknown_fix()

        reading.note("unknown", unknown & ~reading.missing, word)

    def unknown_fix(self) -> str:
        return "Correct it, or declare it at every site"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Category(Coded):
    @property
    def feature_names(self) -> list[str]:
        return [f"{str(self.name).strip()}={value}" for value in self.vocabulary.values]

    def codes(self, reading: Reading) -> np.ndarray:
        codes = reading.cells.map(self.vocabulary.position, np.int64)
        self.note_unknown(codes < 0, reading)
        return codes

    def convert(self, reading: Reading) -> OneHot:
        codes = reading.cells.fold(torch.from_numpy(self.codes(reading)))
        if isinstance(codes, Ragged):
            raise DataError(
                f"{self.title} varies in length, so it cannot have categories. Encode it with "
                "Pipe.map."
            )
        return OneHot(codes, len(self.feature_names))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Label(Coded):
    """Text classes encode text labels and name integer ones. Numeric classes only check.

    With `by_spelling`, numbers are matched to classes such as "1", "2" and "3a", so that they code
    alike at a site with no "3a".
    """

    labels: Sequence[Any]  # what each value of the vocabulary is served as
    class_names: Sequence[str] = ()
    by_spelling: bool = True

    @classmethod
    def of(cls, field: Field, classes: Vocabulary, **options: Any) -> "Label":
        names = list(map(str, classes.values)) if classes.are_names else []
        labels = range(len(names)) if names else classes.values
        return field.into(cls, vocabulary=classes, labels=labels, class_names=names, **options)

    @functools.cached_property
    def _labels(self) -> torch.Tensor:
        return torch.tensor(self.labels)

    @functools.cached_property
    def _sorted_labels(self) -> dict[torch.dtype, np.ndarray]:
        return {}

    def by_name(self, cells: Cells) -> bool:
        if cells.has_text or not self.class_names:
            return cells.has_text
        first = plain(cells.values[0]) if len(cells.values) else None
        if isinstance(first, bool) and any(map(self.is_declared, (True, False))):
            return True
        return self.by_spelling and self.vocabulary.spells_numbers

    def position(self, value: Any) -> int:
        return self.vocabulary.position(value)

    def _unknown(self, values: Any) -> np.ndarray:
        """Check numbers that are served as they are, at a cost that follows the batch."""
        dtype = values.dtype if values.is_floating_point() else torch.float64
        if dtype not in self._sorted_labels:
            rounded = torch.tensor(self.labels, dtype=torch.float64).to(dtype)
            self._sorted_labels[dtype] = np.sort(rounded.double().numpy())
        known, found = self._sorted_labels[dtype], values.detach().double().cpu().numpy()
        return known.take(known.searchsorted(found), mode="clip") != found

    def convert(self, reading: Reading) -> Any:
        cells, where = reading.cells, reading.where
        if self.by_name(cells):
            codes = cells.map(self.position, np.int64)
            self.note_unknown(codes < 0, reading)
            return self.cast(cells.fold(self._labels[torch.from_numpy(codes)]), where)
        column = stacked(cells, where)
        self.note_unknown(self._unknown(Cells.of(column, where).values), reading)
        if self.class_names and self.by_spelling:
            return bare(column).to(torch.int64)
        return self.cast(column, where)


def infer_classes(labels: Iterable[Cells]) -> Vocabulary:
    """Take the sorted labels as classes. Of several spellings, the commonest stands."""
    counts = collections.Counter[Any]()
    for cells in labels:
        values = cells.values
        counts.update(map(plain, values) if isinstance(values, list) else values.unique().tolist())
    spelling: dict[Any, Any] = {}
    for value, _ in counts.most_common():
        if not is_missing(value) or (isinstance(value, str) and loose(value) in _ALSO_CLASSES):
            spelling.setdefault(loose(value), value.strip() if isinstance(value, str) else value)
    found = list(spelling.values())
    return Vocabulary(
        sorted(found, key=loose if any(isinstance(v, str) for v in found) else None), "classes"
    )

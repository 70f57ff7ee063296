"""Declared classes and categories: the same code for the same value at every site."""

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ..errors import DataError, OptionError, option, show, show_some
from .names import NameIndex, loose
from .text import as_number, is_missing
from .tree import is_branch, unstack
from .types import ErrorLocation, ObjectColumn, Ragged, bare, is_scalar

_ALSO_CLASSES = ("none", "-")  # among text labels, these are answers and not gaps


def plain(value: Any) -> Any:
    """Turn NumPy and torch scalars into Python's, which hash by value and survive the wire."""
    if isinstance(value, np.generic) or getattr(value, "shape", None) == ():
        return value.item()
    return value


class Vocabulary:
    """An ordered list of values, matched whatever their letter case or outer spaces."""

    def __init__(self, values: Iterable[Any], noun: str) -> None:
        if isinstance(values, str | set | frozenset) or not isinstance(values, Iterable):
            raise OptionError(f"{noun} must be an ordered list, not a {type(values).__name__}.")
        self.values = [plain(value) for value in values]
        self.noun = noun
        if not self.values or not all(isinstance(v, str | int | float) for v in self.values):
            raise DataError(f"{noun} must list at least one value, each a text or a number.")
        if repeated := [v for v, count in collections.Counter(self.values).items() if count > 1]:
            raise DataError(f"{noun} lists {show_some(repeated)} more than once.")
        self._names = NameIndex(self.values, "declared value")
        self._by_number: dict[float, list[int]] = {}
        for position, value in enumerate(self.values):
            if (number := as_number(value)) is not None:
                self._by_number.setdefault(number, []).append(position)

    @property
    def spells_numbers(self) -> bool:
        return bool(self._by_number)

    def candidates(self, value: Any) -> list[int]:
        if value is None:
            return []
        number = as_number(value)
        by_number = [] if number is None else self._by_number.get(number, [])
        # A number has lost its spelling, so "250" and "250.0" are both candidates for it.
        return (
            (self._names.matches(value) or by_number)
            if isinstance(value, str)
            else (by_number or self._names.matches(value))
        )

    def codes(self, column: Any, where: ErrorLocation) -> torch.Tensor | Ragged:
        """Return each value's position in the list, in the column's shape."""
        column = bare(column)
        if is_branch(column):
            raise DataError(f"{where.field} holds several fields, so it cannot have {self.noun}.")
        if is_scalar(column):
            rows = column.tolist() if torch.is_tensor(column) else list(map(plain, column))
            return self._flat_codes(rows, where)
        arrays = [np.asarray(row, dtype=object) for row in unstack(column, len(column))]
        if len({array.ndim for array in arrays}) > 1:
            raise DataError(f"{where.field} mixes single values and lists. Make each row a list.")
        layout = Ragged.packed(torch.empty(0), np.array([array.shape for array in arrays]))
        owners = ErrorLocation(lambda at: where.name_row(layout.row_of(at)), where.field)
        codes = self._flat_codes([plain(value) for array in arrays for value in array.flat], owners)
        if any(layout.varying):
            return dataclasses.replace(layout, values=codes)
        return codes.view(len(arrays), *arrays[0].shape)

    def _flat_codes(self, rows: list[Any], where: ErrorLocation) -> torch.Tensor:
        code_of = {}
        for value in dict.fromkeys(rows):
            found = self.candidates(value)
            if len(found) != 1:
                self.refuse(value, found, where.at(rows.index(value)))
            code_of[value] = found[0]
        return torch.from_numpy(np.fromiter(map(code_of.__getitem__, rows), np.int64, len(rows)))

    def refuse(self, value: Any, found: Sequence[int], where: str) -> None:
        if found:
            candidates = show_some(self.values[position] for position in found)
            raise DataError(
                f"{where} holds {show(value)}, which could be any of {candidates}. "
                f"Spell it exactly as in {self.noun}; read_table's text option keeps a spelling."
            )
        raise DataError(
            f"{where} holds {show(value)}, which is not in {self.noun} "
            f"({show_some(self.values, 12)}). Correct it, or declare it at every site."
        )


class Classes(Vocabulary):
    """Text classes encode text labels and name integer ones. Numeric classes only check."""

    def __init__(self, values: Iterable[Any]) -> None:
        super().__init__(values, "classes")
        self.are_names = any(isinstance(value, str) for value in self.values)

    @classmethod
    def infer(cls, labels: Any) -> "Classes":
        """Take the sorted labels as classes. Of several spellings, the commonest stands."""
        labels = bare(labels)
        if isinstance(labels, Ragged):
            labels = labels.compact().values
        if isinstance(labels, torch.Tensor):
            return cls(value for value in labels.unique().tolist() if value == value)
        spelling: dict[str, Any] = {}
        flat = (v for row in labels or [] for v in (row if isinstance(row, list) else [row]))
        for value, _ in collections.Counter(map(plain, flat)).most_common():
            if not is_missing(value) or (isinstance(value, str) and loose(value) in _ALSO_CLASSES):
                spelling.setdefault(
                    loose(value), value.strip() if isinstance(value, str) else value
                )
        found = list(spelling.values())
        return cls(sorted(found, key=loose if any(isinstance(v, str) for v in found) else None))

    @property
    def labels(self) -> list[Any]:
        """The values that labels take in a batch."""
        return list(range(len(self.values))) if self.are_names else self.values

    def check_numbering(self, names: Sequence[str], field: Hashable) -> None:
        """Refuse integer labels whose own names are declared at other positions."""
        found = map(self.candidates, names)
        if self.are_names and any(at and code not in at for code, at in enumerate(found)):
            raise DataError(
                f"The dataset numbers the classes of {show(field)} as {show_some(names)}. Declare "
                "classes in that order, or renumber them with its align_labels_with_mapping."
            )

    def encode(self, column: Any, where: ErrorLocation, *, named: bool = False) -> Any:
        """Return labels as a batch should hold them, refusing any that was not declared."""
        if column is None:
            raise DataError(
                f"classes were given, but there are no labels. Pass {option('y', ...)}."
            )
        numbers = bare(column)
        # In a named field, the classes "1", "2" and "3a" must code alike at a site with no "3a".
        spelt_out = named and self.are_names and self.spells_numbers
        if getattr(numbers, "dtype", None) == torch.bool:
            spelt_out = self.are_names and bool(self.candidates(True) or self.candidates(False))
        if isinstance(numbers, ObjectColumn) or spelt_out:
            codes = self.codes(column, where)
            if self.are_names:
                return codes
            if isinstance(codes, Ragged):
                return dataclasses.replace(codes, values=torch.tensor(self.values)[codes.values])
            return torch.tensor(self.values)[codes]
        if not isinstance(numbers, torch.Tensor | Ragged):
            raise DataError(f"{where.field} holds several fields, so it cannot have classes.")
        if isinstance(numbers, Ragged):
            numbers = numbers.compact()
        flat = numbers.values if isinstance(numbers, Ragged) else numbers.reshape(-1)
        declared = torch.tensor(self.labels, dtype=torch.float64, device=flat.device)
        if flat.is_floating_point():
            declared = declared.to(flat.dtype).double()
        unknown = ~torch.isin(flat.double(), declared)
        if unknown.any():
            first = int(unknown.nonzero()[0])
            if isinstance(numbers, Ragged):
                row = numbers.row_of(first)
            else:
                row = first // (len(flat) // len(numbers))
            self.refuse(flat[first].item(), [], where.at(row))
        return numbers.to(torch.int64) if named and self.are_names else column

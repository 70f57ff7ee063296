"""A column as one flat run of values, so that a rule for one value serves rows of any shape."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..errors import DataError
from .stacking import Stacker
from .text import is_missing
from .types import Column, ErrorLocation, ObjectColumn, Ragged, Untyped, bare, is_scalar

NUMBER_TYPES = {int, float, bool, type(None)}


@dataclasses.dataclass(frozen=True)
class Cells:
    values: torch.Tensor | list[Any]
    rows: Ragged | tuple[int, ...]  # how the values fold back into rows
    untyped: bool = False
    absent: Sequence[int] = ()  # rows that are missing whole, in a field of arrays

    @classmethod
    def of(cls, column: Column, where: ErrorLocation) -> "Cells":
        if isinstance(column, ObjectColumn) and is_scalar(column):
            return cls(column, (len(column),))
        absent = []
        if isinstance(column, ObjectColumn):
            absent = [row for row, value in enumerate(column) if is_missing(value)]
            rows = ObjectColumn([] if is_missing(row) else _unmasked(row) for row in column)
            column = Stacker("array", "promote")(rows, where, 1)
        stacked, untyped = bare(column), isinstance(column, Untyped)
        if isinstance(stacked, torch.Tensor):
            return cls(stacked.reshape(-1), stacked.shape, untyped, absent)
        if isinstance(stacked, Ragged):
            return cls((packed := stacked.compact()).values, packed, untyped, absent)
        arrays = [np.asarray(row, dtype=object) for row in stacked]
        axes = max(array.ndim for array in arrays)
        if any(array.size and array.ndim != axes for array in arrays):
            raise DataError(f"{where.field} mixes single values and lists. Make each row a list.")
        shapes = np.array([array.shape if array.size else (0,) * axes for array in arrays])
        packed = Ragged.packed(torch.empty(0), shapes)
        values = [value for array in arrays for value in array.flat]
        layout = packed if any(packed.varying) else (len(arrays), *shapes[0].tolist())
        return cls(values, layout, absent=absent)

    def map(self, function: Callable[[Any], Any], dtype: type) -> np.ndarray:
        """Apply `function` to each value, and only once to equal ones."""
        values = self.values
        if isinstance(values, torch.Tensor):
            wide = values.detach().double() if values.is_floating_point() else values
            distinct, slots = np.unique(wide.cpu().numpy(), return_inverse=True)
            return np.fromiter(map(function, distinct.tolist()), dtype)[slots]
        if set(map(type, values)) <= NUMBER_TYPES | {str}:
            function = functools.lru_cache(None, typed=True)(function)  # since 0 == False
        return np.fromiter(map(function, values), dtype)

    def missing(self) -> np.ndarray:
        """Return which values are missing or not finite."""
        values = self.values
        if isinstance(values, list):
            if self.holds_plain_numbers:
                return ~np.isfinite(np.array(values, np.float64))
            return self.map(is_missing, bool)
        if not values.is_floating_point() or values.sum().isfinite():  # the usual case, in one pass
            return np.zeros(len(values), bool)
        return ~values.isfinite().cpu().numpy()

    def filled(self, chosen: np.ndarray, fill: float) -> "Cells":
        if not chosen.any():
            return self
        if isinstance(values := self.values, torch.Tensor):
            values = values.masked_fill(torch.from_numpy(chosen).to(values.device), fill)
        else:
            values = [fill if gone else v for v, gone in zip(values, chosen.tolist(), strict=True)]
        return dataclasses.replace(self, values=values)

    @property
    def holds_plain_numbers(self) -> bool:
        return not isinstance(self.values, list) or set(map(type, self.values)) <= NUMBER_TYPES

    @property
    def has_text(self) -> bool:
        kinds = set(map(type, self.values)) if isinstance(self.values, list) else ()
        return any(issubclass(kind, str) for kind in kinds)

    def row_of(self, positions: Any) -> Any:
        if isinstance(self.rows, Ragged):
            return self.rows.starts.searchsorted(positions, side="right") - 1
        return positions // max(1, math.prod(self.rows[1:]))

    def rows_with(self, chosen: np.ndarray) -> np.ndarray:
        """Return the rows that hold any of the chosen values."""
        return np.unique(self.row_of(np.flatnonzero(chosen)))

    def fold(self, values: torch.Tensor) -> torch.Tensor | Ragged:
        """Give one new number per value the shape of the rows."""
        if isinstance(self.rows, Ragged):
            return dataclasses.replace(self.rows, values=values)
        return values.view(self.rows)


def _unmasked(row: Any) -> Any:
    """Spell masked entries as missing values, since NumPy would hand out what lies under them."""
    if isinstance(row, np.ma.MaskedArray):
        return row.filled(np.nan) if row.dtype.kind == "f" else row.tolist()
    return list(map(_unmasked, row)) if isinstance(row, list | tuple) else row
